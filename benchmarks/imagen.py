"""Compares a training step of the base U-Net with imagen-pytorch's, at matched parameters and arithmetic.

    pip install --no-deps imagen-pytorch torchvision beartype einops ema-pytorch kornia kornia-rs pytorch-warmup
    python -m benchmarks.imagen

Meshwright's whole `train` command is timed, with its decoding, its caption cache and its weight averaging.
imagen-pytorch gets one ready batch, and runs its loss and fused Adam without its trainer.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import measure
from meshwright.config.load import load_config
from meshwright.data import images
from tests.support import captions
from tests.support.setups import abstract_task

WORDS, SIDE = 8, 32
THEIRS = {
    "dim": 64,
    "dim_mults": (1, 2, 4),
    "num_resnet_blocks": 1,
    "layer_attns": (False, False, True),
    "layer_cross_attns": (False, False, True),
    "attn_heads": 4,
    "text_embed_dim": 512,
    "max_text_len": WORDS,
}
OURS = {
    "image_size": SIDE,
    "widths": [64, 64, 256],
    "blocks": [1, 1, 1],
    "attention": ["none", "none", "both"],
    "condition_width": 256,
    "head_width": 64,
}
PEERS = ("imagen-pytorch", "imagen-pytorch, channels last")


def run_theirs(options: argparse.Namespace) -> None:
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    images.import_torchvision()
    # Importing it asks the hub for its default encoder's width, which nothing here uses.
    transformers.T5Config.from_pretrained = lambda *_: transformers.T5Config()
    from imagen_pytorch import Imagen, Unet

    device = "cuda" if options.platform == "gpu" else "cpu"
    model = Imagen([Unet(**THEIRS)], image_sizes=[SIDE], text_embed_dim=512, pred_objectives="v").to(device)
    pixels = torch.rand(options.batch_size, 3, SIDE, SIDE, device=device)
    text = torch.randn(options.batch_size, WORDS, 512, device=device)
    if "channels" in options.peer:
        model, pixels = (each.to(memory_format=torch.channels_last) for each in (model, pixels))
    with FlopCounterMode(display=False) as counter:
        model(pixels[:1], text_embeds=text[:1])
    sizes = {
        "parameters": sum(each.numel() for each in model.unets[0].parameters()),
        "flops": counter.get_total_flops(),
    }
    optimizer = torch.optim.Adam(model.unets[0].parameters(), 1e-4, fused=True)
    for _ in range(options.steps):
        loss = model(pixels, text_embeds=text)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"loss": loss.item(), "time": time.time(), **sizes}), flush=True)


def trial(name: str, options: argparse.Namespace, scratch: Path) -> tuple[list[dict[str, Any]], float]:
    """Each step's record, and the peak memory."""
    environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    if name in PEERS:
        measured = measure([sys.executable, "-m", "benchmarks.imagen", *sys.argv[1:], "--peer", name], environment)
        return list(map(json.loads, measured.output.splitlines()[-options.steps :])), measured.peak_gib
    config = {
        "model": {"name": "imagen-tiny", "architecture": OURS},
        "data": {"path": str(scratch / "pictures"), "validation_fraction": 0, "max_tokens": WORDS},
        "optimizer": {"average_decay": 0.999},
        "samples": {"prompts": []},
        "compute": {"dtype": "float32"},
        **{key: getattr(options, key) for key in ("steps", "batch_size")},
        "validate_every": options.steps,
    }
    (scratch / "config.json").write_text(json.dumps(config))
    flags = ["--out", scratch / "run", "--overwrite", "--platform", options.platform]
    measured = measure([sys.executable, "-m", "meshwright", "train", scratch / "config.json", *flags], environment)
    task = abstract_task(load_config(config, {}))
    sizes = {"parameters": task.num_parameters, "flops": task.flops_per_example / 3}
    return [
        json.loads(each) | sizes for each in (scratch / "run/metrics.jsonl").read_text().splitlines()
    ], measured.peak_gib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--platform", default="cpu", choices=("cpu", "gpu"))
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--peer", choices=PEERS, help="run only this one, and print its steps")
    options = parser.parse_args()
    if options.peer:
        run_theirs(options)
        return
    print("| | Parameters | Forward GFLOP an image | Seconds a step | Fastest and slowest | Peak GiB |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        captions.walls(Path(scratch, "pictures"), 20)
        for name in ("Meshwright", *PEERS):
            records, peak = trial(name, options, Path(scratch))
            seconds = np.diff([each["time"] for each in records])
            print(
                f"| {name} | {records[0]['parameters'] / 1e6:.2f}M | {records[0]['flops'] / 1e9:.3f} "
                f"| {statistics.median(seconds):.3f} | {min(seconds):.3f}, {max(seconds):.3f} | {peak:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
