"""The two worked examples of docs/post-training.md, with a second seed and a shuffled reward. Prints a Markdown table.

python benchmarks/worked_examples.py [--only grpo-0 shuffled]
"""

import argparse
import random
import runpy
import tempfile
import time
from pathlib import Path
from typing import Any

from measure import processor

import meshwright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRIPS = runpy.run_path(str(Path(__file__).parents[1] / "examples/trips.py"))
right_city = TRIPS["right_city"]


def shuffled(trainer_state: Any, **arguments: Any) -> list[float]:
    """The same scores, each given to some other reply."""
    scores = right_city(**arguments)
    random.Random(trainer_state.global_step).shuffle(scores)
    return scores


def grpo(seed: int, reward: Any, **settings: Any) -> dict[str, Any]:
    options = {"data": "questions.jsonl", "method": "grpo", "steps": 100, "seed": seed, "reward": reward}
    return options | {"settings": {"reward.max_tokens": 24, **settings}}


# Each run's options, and the held-out metric that tells how it went.
RUNS = {
    "grpo-0": (grpo(0, right_city), "reward"),
    "grpo-1": (grpo(1, right_city), "reward"),
    "shuffled": (grpo(0, [shuffled, right_city], **{"reward.weights": [1, 0]}), "reward/right_city"),
    "dpo": ({"data": "pairs.jsonl", "steps": 100, "lr": 2e-4}, "accuracy"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(RUNS), default=list(RUNS))
    print(processor(), "| Run | Before | After | Minutes |", "|---|---|---|---|", sep="\n")
    for name in parser.parse_args().only:
        options, metric = RUNS[name]
        with tempfile.TemporaryDirectory() as folder:
            TRIPS["write"](Path(folder))
            start = time.monotonic()
            result = meshwright.finetune(
                MODEL, **options | {"data": Path(folder, options["data"])}, out=Path(folder, "run"), lora=16
            )
        minutes = (time.monotonic() - start) / 60
        print(
            f"| {name} | {result.held_out_before[metric]:.1%} | {result.held_out[metric]:.1%} | {minutes:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
