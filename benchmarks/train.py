"""Meshwright's `finetune` command against transformers on torch, side by side. Prints a Markdown table.

On a CPU the contenders take turns a step at a time, each stopped while another runs, as a shared machine's speed drifts
within a minute. On a GPU they take turns a run at a time. Compile caches start empty. A speed is the median of every
step but the first. Needs the `peers` extra.

    python benchmarks/train.py
    python benchmarks/train.py --platform gpu --dtype bfloat16 --tokens 16384 --steps 20
    python benchmarks/train.py --platform gpu --dtype bfloat16 --tokens 16384 --steps 20 --preset llama-1b
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from measure import processor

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


class Contender:
    """A process that writes a line of JSON as each step ends: to `log`, or else to its standard output."""

    def __init__(self, command: list[Any], environment: dict[str, str], scratch: Path, log: Path | None = None) -> None:
        self._output = Path(tempfile.mkstemp(dir=scratch)[1])
        self._errors = self._output.with_suffix(".errors")
        self._log = log or self._output
        self._started = time.time()
        with self._output.open("w") as output, self._errors.open("w") as errors:
            arguments = list(map(str, command))
            self.process = subprocess.Popen(arguments, env=os.environ | environment, stdout=output, stderr=errors)
        self._pauses: list[tuple[float, float]] = []
        self._stop()

    def _stop(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        self._stopped = time.time()

    def _resume(self) -> None:
        self._pauses.append((self._stopped, time.time()))
        self.process.send_signal(signal.SIGCONT)

    def run_until(self, step: int) -> None:
        self._resume()
        while not (self._log.exists() and self._log.read_text().count("\n") >= step):
            if self.process.poll() is not None:
                raise SystemExit(f"{self.process.args} failed:\n{self._errors.read_text()}")
            time.sleep(0.05)
        self._stop()

    def finish(self, tokens: int) -> Trial:
        self._resume()
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = os.waitstatus_to_exitcode(status)
        if self.process.returncode:
            raise SystemExit(f"{self.process.args} failed:\n{self._errors.read_text()}")
        records = list(map(json.loads, self._log.read_text().splitlines()))
        times = [self._running_time(each["time"]) for each in records]
        on_device = json.loads(self._output.read_text().splitlines()[-1]).get("peak_device_bytes")
        speeds = [tokens / (after - before) for before, after in itertools.pairwise(times)]
        return Trial(speeds, times[0], (on_device or usage.ru_maxrss * 1024) / 2**30, records)

    def _running_time(self, moment: float) -> float:
        return moment - self._started - sum(end - start for start, end in self._pauses if end <= moment)


def ours(start: list[Any], seq_len: int, options: argparse.Namespace, scratch: Path) -> Contender:
    settings = [*QUIET, f"steps={options.steps}", f"batch_size={options.tokens // seq_len}", f"data.seq_len={seq_len}"]
    settings.append(f"compute.dtype={options.dtype}")
    if start[0] == "finetune":
        settings = [f"--set={each}" for each in settings]
    program = ["-c", ON_GPU] if options.platform == "gpu" else ["-m", "meshwright"]
    flags = ["--out", scratch / "run", "--json", "--platform", options.platform]
    command = [sys.executable, *program, *start, *settings, *flags]
    return Contender(command, {"MESHWRIGHT_CACHE": str(scratch / "ours")}, scratch, scratch / "run/metrics.jsonl")


def theirs(model: str, rank: int, seq_len: int, mode: str, options: argparse.Namespace, scratch: Path) -> Contender:
    arguments = [model, options.tokens // seq_len, seq_len, options.steps, rank, options.dtype, mode]
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(scratch / "theirs"), "TRITON_CACHE_DIR": str(scratch / "triton")}
    if options.platform == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return Contender(
        [sys.executable, Path(__file__).with_name("train_transformers.py"), *arguments], environment, scratch
    )


def compare(model: str, rank: int, seq_len: int, text: Path, options: argparse.Namespace) -> tuple[str, float]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as afterwards:
        contenders = [
            ours(["finetune", model, text, "--lora", rank], seq_len, options, Path(folder)),
            *(theirs(model, rank, seq_len, mode, options, Path(folder)) for mode in ("eager", "compile")),
        ]
        for each in contenders:
            afterwards.callback(each.process.kill)
        for step in range(1, options.steps) if options.platform == "cpu" else ():
            for each in contenders:
                each.run_until(step)
        trials = [each.finish(options.tokens) for each in contenders]
    print(model, rank, seq_len, [[round(speed) for speed in each.speeds] for each in trials], file=sys.stderr)
    speeds = [statistics.median(each.speeds) for each in trials]
    ratio = speeds[0] / max(speeds[1:])
    cells = [
        f"{model.rpartition('/')[2]}, {'LoRA' if rank else 'full'}, {seq_len}",
        " / ".join(f"{each:,.0f}" for each in speeds),
        f"{ratio:.2f}x",
        " / ".join(f"{each.peak_gib:.2f}" for each in trials),
        " / ".join(f"{each.first_step_s:.0f}" for each in trials),
    ]
    return f"| {' | '.join(cells)} |", ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--platform", default="cpu", choices=("cpu", "gpu"))
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--ranks", nargs="+", type=int, default=(0, 16), help="0 is full tuning")
    parser.add_argument("--seq-lens", nargs="+", type=int, default=(256, 1024))
    parser.add_argument("--tokens", type=int, default=1024, help="tokens a step")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--preset", help="measure this preset alone, from random weights, at 2,048 tokens a row")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        words = ["lamp", "keeper", "north", "the", "of", "water", "rang", "bell", "grey", "until"]
        text.write_text(" ".join(random.Random(0).choices(words, k=50 * options.tokens)))
        if options.preset:
            trial = ours(["train", options.preset, f"data.path={text}"], 2048, options, Path(folder)).finish(
                options.tokens
            )
            share = statistics.median(each["share_of_peak"] for each in trial.records[1:])
            print(f"{options.preset}: {statistics.median(trial.speeds):,.0f} tokens/s, {share:.1%} of peak")
            return
        print(f"On {processor()}. Triples are Meshwright / eager / torch.compile.\n")
        print("| Case | Tokens/s | Against the faster | Peak GiB | First step, s |\n" + "|---" * 5 + "|")
        ratios = []
        for model, rank, seq_len in itertools.product(options.models, options.ranks, options.seq_lens):
            row, ratio = compare(model, rank, seq_len, text, options)
            print(row, flush=True)
            ratios.append(ratio)
        print(f"\nThe geometric mean is {statistics.geometric_mean(ratios):.2f}x.")


if __name__ == "__main__":
    main()
