"""DPO and GRPO steps of `meshwright finetune` against TRL's, side by side on a CPU. Prints a Markdown table.

The two take turns a step at a time, as in `train.py`. A speed is from the total time of all the steps but the
first, in which both warm up. Needs the `peers` extra, and TRL.

    python benchmarks/post_training.py [--only grpo]
"""

import argparse
import contextlib
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

from measure import manual, processor
from train import Contender

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARD = """
def short_words(completions, **kwargs):
    texts = [completion[0]["content"] for completion in completions]
    return [len(text.split()) / (1 + len(text)) for text in texts]
"""
# The examples of a step, and for GRPO the tokens of a reply.
SIZES = {"dpo": (4, 0), "grpo": (16, 48)}
WARM_UP = 1


def write_data(method: str, path: Path) -> None:
    """Prompts of 20 to 80 words, and replies of 10 to 80, from Python's manual."""
    words = manual().split()
    chance = random.Random(0)

    def message(role: str, fewest: int, opening: str = "") -> list[dict[str, str]]:
        start = chance.randrange(len(words) - 80)
        return [{"role": role, "content": opening + " ".join(words[start : start + chance.randint(fewest, 80)])}]

    with path.open("w") as file:
        for _ in range(200):
            record = {"prompt": message("user", 20, "Explain this: ")}
            if method == "dpo":
                record |= {"chosen": message("assistant", 10), "rejected": message("assistant", 10)}
            print(json.dumps(record), file=file)


def contenders(method: str, rank: int, steps: int, scratch: Path) -> dict[str, Contender]:
    batch_size, max_tokens = SIZES[method]
    data = scratch / "data.jsonl"
    write_data(method, data)
    (scratch / "reward.py").write_text(REWARD)
    settings = ["samples.max_tokens=0", "data.validation_fraction=0", "optimizer.lr=1e-6"]
    if method == "grpo":
        settings += [f"reward.max_tokens={max_tokens}", f"reward.functions={scratch}/reward.py:short_words"]
    flags = ["--method", method, "--lora", rank, "--steps", steps, "--batch-size", batch_size, "--platform", "cpu"]
    ours = [sys.executable, "-m", "meshwright", "finetune", MODEL, data, "--out", scratch / "run", "--json", *flags]
    theirs = [sys.executable, Path(__file__).with_name("post_training_trl.py"), MODEL, method, scratch]
    theirs += [batch_size, max_tokens, rank, steps]
    on_cpu = {"CUDA_VISIBLE_DEVICES": ""}
    return {
        "ours": Contender([*ours, *(f"--set={each}" for each in settings)], {}, scratch, scratch / "run/metrics.jsonl"),
        "TRL": Contender([*theirs, "keep"], on_cpu, scratch),
        "TRL, checkpointing": Contender([*theirs, "recompute"], on_cpu, scratch),
    }


def compare(method: str, rank: int, steps: int) -> str:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as afterwards:
        running = contenders(method, rank, steps, Path(folder))
        for each in running.values():
            afterwards.callback(each.process.kill)
        for step in range(1, steps):
            for each in running.values():
                each.run_until(step)
        trials = [each.finish(1) for each in running.values()]
    seconds = [statistics.mean(1 / speed for speed in each.speeds[WARM_UP - 1 :]) for each in trials]
    cells = [f"{step_s:.1f} s, {each.peak_gib:.1f} GiB" for step_s, each in zip(seconds, trials, strict=True)]
    if method == "grpo":
        lengths = [statistics.mean(record["reply_tokens"] for record in each.records[WARM_UP:]) for each in trials]
        print("Tokens in a reply:", *(f"{each:.1f}" for each in lengths), file=sys.stderr)
    name = f"{method.upper()}, {f'LoRA {rank}' if rank else 'full'}"
    return f"| {name} | {' | '.join(cells)} | {min(seconds[1:]) / seconds[0]:.2f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(SIZES))
    parser.add_argument("--ranks", type=int, nargs="+", default=[16], help="0 is full fine-tuning")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    print(processor())
    print("| Step | Meshwright | TRL | TRL, with its default gradient checkpointing | Speed, against the faster |")
    print("|---|---|---|---|---|")
    for method in [options.only] if options.only else SIZES:
        for rank in options.ranks:
            print(compare(method, rank, options.steps), flush=True)


if __name__ == "__main__":
    main()
