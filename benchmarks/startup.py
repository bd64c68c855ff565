"""How long the commands take to start with warm caches, against another checkout's. Needs the `serve` extra.

The two take turns. Each has a cache of its own, which one run that is not counted fills.

    python benchmarks/startup.py OTHER_CHECKOUT
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import servers
from measure import manual, processor

MODEL = "HuggingFaceTB/SmolLM2-135M"
TOKENS_A_STEP = 4 * 256


def first_token(command: list[Any], scratch: Path) -> dict[str, float]:
    started = time.perf_counter()
    arguments = [*command, "generate", MODEL, "Once upon", "--max-tokens", "8"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout and process.stdout.read(len("Once upon") + 1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    return {"`generate` prints its first token": seconds}


def server_ready(command: list[Any], scratch: Path) -> dict[str, float]:
    with servers.running([*command, "serve", MODEL]) as server:
        return {"The server is ready": server.startup_s}


def short_finetune(command: list[Any], scratch: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=scratch) as run:
        arguments = [*command, "finetune", MODEL, scratch / "text.txt", "--out", run]
        arguments += ["--steps", "9", "--batch-size", "4", "--seq-len", "256"]
        started = time.perf_counter()
        subprocess.run(arguments, check=True, capture_output=True)
        seconds = time.perf_counter() - started
        records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        in_steps = sum(TOKENS_A_STEP / each["tokens_per_second"] for each in records)
    return {"A fine-tune of 9 steps, outside its steps": seconds - in_steps}


def import_jax(command: list[Any], scratch: Path) -> dict[str, float]:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import jax, os; os._exit(0)"], check=True)
    return {"Python imports JAX": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="the fine-tune runs once")
    parser.add_argument("--finetune", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    print(f"On {processor()}.\n\n| Seconds | This checkout | The other | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "text.txt").write_text(manual()[:400_000])
        commands = [
            [
                "env",
                f"PYTHONPATH={checkout / 'src'}",
                f"MESHWRIGHT_CACHE={scratch / name}",
                sys.executable,
                "-m",
                "meshwright",
            ]
            for name, checkout in (("this", Path(__file__).parents[1]), ("other", options.other))
        ]
        for case in (import_jax, first_token, server_ready, short_finetune)[: 3 + options.finetune]:
            num_rounds = 1 + (1 if case is short_finetune else options.rounds)
            rounds = [[case(command, scratch) for command in commands] for _ in range(num_rounds)][1:]
            (name,) = rounds[0][0]
            this, other = (statistics.median(each[name] for each in own) for own in zip(*rounds, strict=True))
            print(f"| {name} | {this:.1f} | {other:.1f} | {this / other:.2f} |", flush=True)


if __name__ == "__main__":
    main()
