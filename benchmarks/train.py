"""Meshwright's `finetune` command against transformers on torch, side by side. Prints a Markdown table.

The contenders take turns. Those that compile run twice: with empty compile caches, then with them warm.
A speed is the median of every step but each run's first. Needs the `peers` extra.

    python benchmarks/train.py
    python benchmarks/train.py --platform gpu --dtype bfloat16 --tokens 16384 --steps 20
    python benchmarks/train.py --platform gpu --dtype bfloat16 --tokens 16384 --steps 20 --preset llama-1b
"""

import argparse
import itertools
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from measure import Measured, measure

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
QUIET = ("samples.max_tokens=0", "data.validation_fraction=0")
# Runs the command as its script does, then reports the most that the device held.
ON_GPU = """
import json, sys, jax
from meshwright.cli.main import run
status = run(sys.argv[1:])
print(json.dumps({"peak_device_bytes": jax.devices()[0].memory_stats()["peak_bytes_in_use"]}))
sys.exit(status)
"""


class Trial(NamedTuple):
    speeds: list[float]
    first_step_s: float
    peak_gib: float
    records: list[dict[str, Any]]


def trial(measured: Measured, records: list[dict[str, Any]], tokens: int) -> Trial:
    times = [each["time"] for each in records]
    on_device = json.loads(measured.output.splitlines()[-1]).get("peak_device_bytes")
    speeds = [tokens / (after - before) for before, after in itertools.pairwise(times)]
    return Trial(speeds, times[0] - measured.started, on_device / 2**30 if on_device else measured.peak_gib, records)


def ours(start: list[Any], seq_len: int, options: argparse.Namespace, scratch: Path) -> Trial:
    settings = [*QUIET, f"steps={options.steps}", f"batch_size={options.tokens // seq_len}", f"data.seq_len={seq_len}"]
    settings.append(f"compute.dtype={options.dtype}")
    if start[0] == "finetune":
        settings = [f"--set={each}" for each in settings]
    program = ["-c", ON_GPU] if options.platform == "gpu" else ["-m", "meshwright"]
    flags = ["--out", scratch / "run", "--overwrite", "--json", "--platform", options.platform]
    measured = measure(
        [sys.executable, *program, *start, *settings, *flags], {"MESHWRIGHT_CACHE": str(scratch / "ours")}
    )
    lines = (scratch / "run/metrics.jsonl").read_text().splitlines()
    return trial(measured, list(map(json.loads, lines)), options.tokens)


def theirs(model: str, rank: int, seq_len: int, mode: str, options: argparse.Namespace, scratch: Path) -> Trial:
    arguments = [model, options.tokens // seq_len, seq_len, options.steps, rank, options.dtype, mode]
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(scratch / "theirs"), "TRITON_CACHE_DIR": str(scratch / "triton")}
    if options.platform == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    measured = measure([sys.executable, Path(__file__).with_name("train_transformers.py"), *arguments], environment)
    return trial(measured, list(map(json.loads, measured.output.splitlines())), options.tokens)


def speed(trials: list[Trial]) -> float:
    return statistics.median(each for one in trials for each in one.speeds)


def share_of_peak(trials: list[Trial]) -> float:
    """Against the peak that the command itself published or measured, in the same minutes."""
    return statistics.median(each["share_of_peak"] for one in trials for each in one.records[1:])


def compare(model: str, rank: int, seq_len: int, text: Path, options: argparse.Namespace) -> str:
    trials: dict[str, list[Trial]] = {"ours": [], "eager": [], "compile": []}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("ours", "compile", "eager", "ours", "compile"):
            trials[name].append(
                ours(["finetune", model, text, "--lora", rank], seq_len, options, Path(folder))
                if name == "ours"
                else theirs(model, rank, seq_len, name, options, Path(folder))
            )
            print(model, rank, seq_len, name, [round(each) for each in trials[name][-1].speeds], file=sys.stderr)
    speeds = {name: speed(each) for name, each in trials.items()}
    # Our larger run against their smaller.
    memory = [(max if name == "ours" else min)(one.peak_gib for one in each) for name, each in trials.items()]
    cells = [
        f"{model.rpartition('/')[2]}, {'LoRA' if rank else 'full'}, {seq_len}",
        " / ".join(f"{each:,.0f}" for each in speeds.values()),
        f"{speeds['ours'] / max(speeds['eager'], speeds['compile']):.2f}x",
        " / ".join(f"{each:.2f}" for each in memory),
        *(" / ".join(f"{each[run].first_step_s:.0f}" for each in trials.values()) for run in (0, -1)),
        f"{share_of_peak(trials['ours']):.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--platform", default="cpu", choices=("cpu", "gpu"))
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--ranks", nargs="+", type=int, default=(0, 16), help="0 is full tuning")
    parser.add_argument("--seq-lens", nargs="+", type=int, default=(256, 1024))
    parser.add_argument("--tokens", type=int, default=1024, help="tokens a step")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--preset", help="measure this preset alone, from random weights, at 2,048 tokens a row")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        words = ["lamp", "keeper", "north", "the", "of", "water", "rang", "bell", "grey", "until"]
        text.write_text(" ".join(random.Random(0).choices(words, k=50 * options.tokens)))
        if options.preset:
            trials = [ours(["train", options.preset, f"data.path={text}"], 2048, options, Path(folder))]
            print(f"{options.preset}: {speed(trials):,.0f} tokens/s, {share_of_peak(trials):.1%} of peak")
            return
        print("Triples are Meshwright / eager / torch.compile.\n")
        print("| Case | Tokens/s | Against the faster | Peak GiB | First step, cold, s | Warm, s | Share of peak |")
        print("|---" * 7 + "|")
        for model, rank, seq_len in itertools.product(options.models, options.ranks, options.seq_lens):
            print(compare(model, rank, seq_len, text, options), flush=True)


if __name__ == "__main__":
    main()
