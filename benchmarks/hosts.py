"""Several hosts. Run it from the project's folder, as `python -m benchmarks.hosts WHAT`.

faults [COUNT [SEED]]   a campaign of kills, stops and SIGTERMs, checked against an unbroken run
handshake PYTHON        how soon an odd host is named; PYTHON has Meshwright with another JAX
saving                  how long a checkpoint holds training up
growth                  memory and traffic as the slice grows, by `plan`
"""

import collections
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import meshwright
from benchmarks.plan_accuracy import MODELS, plan
from meshwright.launch.process import free_port, host_flags
from meshwright.store.checkpoints import Checkpoints
from tests.support import tiny
from tests.support.hosts import QUICK, campaign


def _inputs(folder: Path) -> tuple[Path, Path]:
    (folder / "story.txt").write_text(tiny.prose(6000))
    return tiny.save_model(folder / "model", tiny.LLAMA), folder / "story.txt"


def faults(folder: Path, count: str = "50", seed: str = "1") -> None:
    start = time.monotonic()
    done = campaign(*_inputs(folder), folder, int(count), int(seed))
    for column in (0, 1):
        print(dict(collections.Counter(each[column] for each in done)))
    print(f"All checks held, in {time.monotonic() - start:.0f} s.")


def handshake(folder: Path, other_python: str) -> None:
    model, story = _inputs(folder)
    line = f"-m meshwright finetune {model} {story} {QUICK} --steps 2 --out {folder}/run"
    usual = f"{sys.executable} {line}"
    for others in ([], [f"{other_python} {line}"], [usual.replace("1e-3", "2e-3")]):
        coordinator, start = f"127.0.0.1:{free_port()}", time.monotonic()
        hosts = [
            subprocess.Popen([*command.split(), *host_flags(coordinator, 2, index)], stderr=subprocess.PIPE, text=True)
            for index, command in enumerate([usual, *others])
        ]
        logs = [each.communicate()[1] for each in hosts]
        print(f"{time.monotonic() - start:.1f} s", *(each for each in logs[0].splitlines() if "Error" in each))


def saving(folder: Path) -> None:
    """Each save of a real run is timed, and every other one is made to block."""
    _, story = _inputs(folder)
    save, seconds = Checkpoints.save, collections.defaultdict(list)

    def timed(checkpoints: Checkpoints, step: int, *rest: object) -> None:
        start, blocking = time.monotonic(), step % 10 == 5
        save(checkpoints, step, *rest)
        if blocking:
            checkpoints.wait()
        seconds[blocking].append(time.monotonic() - start)

    Checkpoints.save = timed
    settings = {"data.path": str(story), "data.seq_len": 64, "batch_size": 2, "steps": 45, "checkpoint_every": 5}
    settings |= {"samples.max_tokens": 0, "data.validation_fraction": 0}
    meshwright.train("gpt2-124m", out=folder / "run", settings=settings)
    stall, whole = statistics.median(seconds[False]), statistics.median(seconds[True][1:])
    print(f"The loop waits {stall:.3f} s, and {whole:.2f} s for a blocking save: {stall / whole:.1%}")
    steps = [128 / each for each in tiny.metrics(folder / "run", "tokens_per_second")]
    after = [statistics.median(sum(steps[at : at + 5]) for at in range(first, 45, 10)) for first in (10, 15)]
    print(f"The next five steps take {after[0]:.2f} s beside the writer, and {after[1]:.2f} s alone")


def growth(_: Path) -> None:
    print("| Model | Slice | Rows a step | Mesh | GiB a device | GiB sent a device and step |\n" + "|---" * 6 + "|")
    slices = [("GPT-J-6B", f"v3-{n}", 2 * n) for n in (8, 32, 128, 256)]
    for model, target, rows in slices + [("Llama 3 70B", f"v5p-{n}", n // 2) for n in (64, 128, 512)]:
        found = plan(f"{MODELS[model]} batch_size={rows} --on {target}")
        mesh = ",".join(f"{axis}={size}" for axis, size in found["mesh"].items() if size > 1)
        held, sent = found["bytes_per_device"] / 2**30, sum(found["traffic_bytes"].values()) / 2**30
        verdict = "" if found["fits"] else ", too much"
        print(f"| {model} | {target} | {rows} | `{mesh}` | {held:.1f}{verdict} | {sent:.1f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        {each.__name__: each for each in (faults, handshake, saving, growth)}[sys.argv[1]](Path(name), *sys.argv[2:])
