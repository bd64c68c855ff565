"""CoAtNet-0's training speed: the whole `train` command against a bare timm loop. Prints a Markdown table.

The contenders take turns, with the same architecture, float32, AdamW, clipping, stochastic depth and huge pages.
Meshwright decodes and augments JPEG files as it goes, and timm is handed one ready batch. Needs timm.

    python -m benchmarks.classify [--platform gpu --dtype bfloat16 --batch-size 128 --steps 30]
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.measure import measure
from tests.support import images

PEERS = ("timm", "timm, channels last", "timm, channels last, compiled")
AS_IN_THE_PAPER = {"conv_stride_mode": "1x1", "conv_pool_type": "max2", "transformer_pool_type": "max2"}


def run_timm(options: argparse.Namespace) -> None:
    import torch

    device = "cuda" if options.platform == "gpu" else "cpu"
    layout = torch.channels_last if "channels" in options.peer else torch.contiguous_format
    model = images.timm().create_model("coatnet_0_224", num_classes=3, drop_path_rate=0.2, **AS_IN_THE_PAPER)
    model.to(device, memory_format=layout).train()
    forward = torch.compile(model) if "compiled" in options.peer else model
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    pixels = torch.randn(options.batch_size, 3, 224, 224).to(device, memory_format=layout)
    labels = torch.randint(3, (options.batch_size,), device=device)
    for _ in range(options.steps):
        with torch.autocast(device, torch.bfloat16, enabled=options.dtype == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(forward(pixels), labels, label_smoothing=0.1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"loss": loss.item(), "time": time.time()}), flush=True)


def trial(name: str, options: argparse.Namespace, scratch: Path) -> tuple[list[dict[str, Any]], float, float]:
    """Each step's record, the time to the end of the first, and the peak memory."""
    environment = {
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        "MESHWRIGHT_CACHE": str(scratch / "ours"),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "theirs"),
    }
    if name in PEERS:
        measured = measure([sys.executable, "-m", "benchmarks.classify", *sys.argv[1:], "--peer", name], environment)
        lines = measured.output
    else:
        settings = [f"{key}={getattr(options, key)}" for key in ("batch_size", "steps")]
        settings += [f"data.path={scratch}/photos", "data.validation_fraction=0", f"compute.dtype={options.dtype}"]
        flags = ["--out", scratch / "run", "--overwrite", "--platform", options.platform]
        measured = measure([sys.executable, "-m", "meshwright", "train", "coatnet-0", *settings, *flags], environment)
        lines = (scratch / "run/metrics.jsonl").read_text()
    records = list(map(json.loads, lines.splitlines()))
    return records, records[0]["time"] - measured.started, measured.peak_gib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--platform", default="cpu", choices=("cpu", "gpu"))
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--peer", choices=PEERS, help="run only this one, and print its steps")
    options = parser.parse_args()
    if options.peer:
        run_timm(options)
        return
    trials: dict[str, list[Any]] = {name: [] for name in ("Meshwright", *PEERS)}
    with tempfile.TemporaryDirectory() as folder:
        for (name, colour), index in itertools.product(images.COLOURS.items(), range(50)):
            Path(folder, "photos", name).mkdir(parents=True, exist_ok=True)
            images.noisy(colour, index, (500, 375)).save(Path(folder, "photos", name, f"{index}.jpg"), quality=90)
        for name in [*trials] * 2:
            trials[name].append(trial(name, options, Path(folder)))
    print("| | Images/s | Slowest and fastest step | Peak GiB | First step, cold and warm, s | Waiting for input |")
    print("|---" * 6 + "|")
    for name, runs in trials.items():
        pairs = [pair for records, _, _ in runs for pair in itertools.pairwise(records)]
        seconds = [after["time"] - before["time"] for before, after in pairs]
        speeds = [options.batch_size / each for each in seconds]
        waited = "" if name in PEERS else f"{sum(each['input_wait_seconds'] for _, each in pairs) / sum(seconds):.2%}"
        print(
            f"| {name} | {statistics.median(speeds):.2f} | {min(speeds):.2f}, {max(speeds):.2f} "
            f"| {max(each[2] for each in runs):.1f} | {runs[0][1]:.0f}, {runs[1][1]:.0f} | {waited} |"
        )


if __name__ == "__main__":
    main()
