"""From a prepared recipe to a finished run: checks, compiling, training, the report."""

import collections
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.config import RunConfig
from meshwright.config.load import flattened
from meshwright.files import staged_folder
from meshwright.runtime import hosts
from meshwright.runtime.devices import Hardware, peak_flops
from meshwright.runtime.host_memory import release_freed_memory
from meshwright.terminal import duration, memory_size, say, warn
from meshwright.training.layout import Planner
from meshwright.training.loop import Loop
from meshwright.training.recipe import Recipe, micro_batches_matter
from meshwright.training.report import write_report
from meshwright.training.run_folder import PATH_KEYS, RunFolder


@dataclass(frozen=True)
class TrainResult:
    """Each sample has a `prompt`, and the model's text `before` and `after` training.

    Only a language model has samples and tokens. Others have `examples_per_second`; a classifier, `top1` and `top5`.
    """

    run: Path
    steps: int
    loss: float
    validation_loss_before: float | None
    validation_loss: float | None
    tokens_per_second: float
    samples: list[dict[str, str]]
    notes: list[str]
    examples_per_second: float | None = None
    top1: float | None = None
    top5: float | None = None
    recipe: str = "language"


def shared_settings(config: RunConfig) -> dict[str, Any]:
    """What every host must have alike. Files may lie in different places, and are compared by what they hold."""
    return {key: value for key, value in flattened(config.model_dump()).items() if key not in PATH_KEYS}


def _fingerprints(origin: dict[str, str]) -> dict[str, str]:
    return {f"the {key}'s fingerprint": value[:12] for key, value in origin.items()}


def run_recipe(recipe: Recipe, hardware: Hardware, run: RunFolder, overwrite: bool) -> TrainResult:
    """Starts, resumes or merely reports the run. The caller holds the folder's lock."""
    # A run that never took a step has nothing to lose.
    resuming = run.exists() and not overwrite and (run.checkpoints.latest() is not None or any(run.read_metrics()))
    with hosts.together():
        origin = recipe.origin() if resuming else {}
    hosts.agree(shared_settings(recipe.config) | {"the newest checkpoint": resuming and run.checkpoints.latest()})
    if resuming:
        hosts.agree(_fingerprints(origin))
        run.check_continues(recipe.config, origin, recipe.adjustable)
        if "after" in run.read_summary() and run.checkpoints.latest() == recipe.config.steps:
            say("Finished", f"{run.location} has taken all its steps already")
            write_report(run)
            return _result(run)
    planner = Planner(recipe.objective, recipe.config, hardware)
    planner.check_may_fit()
    facts = recipe.facts | {"Devices": f"{hardware}; {planner.dtype}; {planner.attention} attention"}
    for topic, text in facts.items():
        say(topic, text)
    for note in recipe.notes:
        warn(note)

    if not resuming:
        with hosts.together():
            origin = recipe.origin()  # This downloads the weights, so it comes after the checks.
        hosts.agree(_fingerprints(origin))
    peak = peak_flops(hardware, planner.dtype)
    say("Compiling", "the training step")
    start = time.perf_counter()
    compiled = planner.compile()
    release_freed_memory()
    facts["Mesh"] = f"{compiled.layout}; {memory_size(compiled.bytes_per_device)} a device"
    say("Mesh", f"{facts['Mesh']} (compiled in {duration(time.perf_counter() - start)})")

    if recipe.objective.noise_batch_size and compiled.layout.num_micro_batches == 1:
        warn("The gradient noise scale is left out: with this layout, a step has no micro-batches to compare.")
    notes = list(recipe.notes)
    if micro_batches_matter(recipe.objective) and compiled.layout.num_micro_batches > 1:
        notes.append(
            f"Batch statistics are taken over {compiled.layout.micro_batch_size:,} examples at a time, not the whole "
            f"batch of {recipe.config.batch_size:,}, so another layout would give other results."
        )
        warn(notes[-1])

    with hosts.together():
        if not resuming:
            run.clear()
        run.write(recipe.config, origin)
        if not run.model_folder.exists():
            with staged_folder(run.model_folder) as folder:
                recipe.write_model_files(folder)
        run.update_summary(facts=facts, notes=notes)
        run.publish()
    try:
        Loop(recipe, compiled, run, peak).train()
    finally:
        write_report(run)
        run.publish()
    return _result(run)


def _result(run: RunFolder) -> TrainResult:
    summary = run.read_summary()
    recent: Any = collections.deque(run.read_metrics(), maxlen=100)
    tokens, examples = (
        statistics.median_high(each.get(f"{unit}_per_second", 0.0) for each in recent)
        for unit in ("tokens", "examples")
    )
    before = {each["prompt"]: each["text"] for each in summary["before"]["samples"]}
    return TrainResult(
        run=run.location,
        steps=recent[-1]["step"],
        loss=recent[-1]["loss"],
        validation_loss_before=summary["before"]["validation_loss"],
        validation_loss=recent[-1].get("validation_loss"),
        tokens_per_second=tokens,
        samples=[
            {"prompt": each["prompt"], "before": before.get(each["prompt"], ""), "after": each["text"]}
            for each in summary["after"]["samples"]
        ],
        notes=summary["notes"],
        examples_per_second=examples or None,
        recipe=run.read()[0].recipe,
        top1=recent[-1].get("validation_top1"),
        top5=recent[-1].get("validation_top5"),
    )
