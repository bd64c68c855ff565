"""From a prepared setup to a finished run: checks, compiling, training, the report."""

import collections
import contextlib
import shutil
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.config.load import flattened
from meshwright.config.run import PATH_KEYS, RunConfig
from meshwright.errors import InputError, MeshwrightError, first_line
from meshwright.io.buckets import is_url
from meshwright.io.ownership import staged
from meshwright.io.terminal import counted, duration, memory_size, say, warn, working
from meshwright.kernels.compiling import in_background
from meshwright.nn.weights import Arrays
from meshwright.parallel import hosts
from meshwright.parallel.cluster import job_id
from meshwright.parallel.devices import Hardware, peak_flops
from meshwright.parallel.host_memory import release_freed_memory
from meshwright.store.best import BEST, Standing
from meshwright.store.run_folder import RunFolder
from meshwright.training.costs import Layout
from meshwright.training.loop import Loop
from meshwright.training.planner import CompiledStep, Planner
from meshwright.training.report import write_report
from meshwright.training.setup import RunSetup
from meshwright.training.task import Task
from meshwright.training.validation import PREFIX, held_out_figures


@dataclass(frozen=True)
class TrainResult:
    """Each sample has a `prompt`, and the model's text `before` and `after` training.

    Only a language model has samples and tokens. Others have `examples_per_second`; a classifier, `top1` and `top5`.
    A sample also has the `expected` text, if the data has one. `held_out_before` and `held_out` have every held-out
    metric by name. At `best_step` the metric `best_by` was `best_value`; `best` names that checkpoint, if kept.
    `stopped` says why the run took fewer steps than it was set.
    """

    run: Path
    steps: int
    loss: float | None  # None only if a finished run's metrics.jsonl has been lost.
    validation_loss_before: float | None
    validation_loss: float | None
    tokens_per_second: float
    samples: list[dict[str, str]]
    notes: list[str]
    examples_per_second: float | None = None
    top1: float | None = None
    top5: float | None = None
    recipe: str = "language"
    held_out_before: dict[str, float] = field(default_factory=dict)
    held_out: dict[str, float] = field(default_factory=dict)
    best: Path | None = None
    best_step: int | None = None
    best_by: str | None = None
    best_value: float | None = None
    stopped: str | None = None
    chat: bool = False  # Whether it was trained on chats.


def shared_settings(config: RunConfig) -> dict[str, Any]:
    """What every host must have alike. Files may lie in different places, and are compared by what they hold."""
    return {key: value for key, value in flattened(config.model_dump()).items() if key not in PATH_KEYS}


def _agreed_origin(setup: RunSetup) -> dict[str, str]:
    with hosts.together():
        origin = setup.origin()
    hosts.agree({f"the {key}'s fingerprint": value[:12] for key, value in origin.items()})
    return origin


def run_training(setup: RunSetup, hardware: Hardware, run: RunFolder, overwrite: bool) -> TrainResult:
    """Starts, resumes or merely reports the run. The caller holds the folder's lock."""
    config = setup.task.config
    resuming = not overwrite and run.has_begun()
    hosts.agree(shared_settings(config) | {"the newest checkpoint": resuming and run.checkpoints.latest()})
    if resuming:
        origin = _agreed_origin(setup)
        run.check_continues(config, origin, setup.task.free_keys, setup.task.adjustable_keys)
        if _is_finished(run, config):
            say("Finished", run.read_summary().get("stopped") or f"{run.location} has taken all its steps already")
            write_report(run)
            return _result(run)

    planner = Planner(setup.task, hardware)
    planner.check_may_fit()
    facts = setup.facts | {"Devices": f"{hardware}; {planner.dtype}; {planner.attention} attention"}
    for topic, text in facts.items():
        say(topic, text)
    for note in setup.notes:
        warn(note)
    if not resuming:
        origin = _agreed_origin(setup)  # This downloads the weights, so it comes after the checks.

    peak = peak_flops(hardware, planner.dtype)
    say("Compiling", "the training step")
    start = time.perf_counter()
    compiled, loaded = _compile_and_load(planner, setup.task, resuming)
    release_freed_memory()
    facts["Devices"] = f"{hardware}; {planner.dtype}; {planner.attention} attention"  # A kernel may have given way.
    facts["Mesh"] = f"{compiled.layout}; {memory_size(compiled.bytes_per_device)} a device"
    say("Mesh", f"{facts['Mesh']} (compiled in {duration(time.perf_counter() - start)})")
    notes = setup.notes + _warn_of_layout(setup.task, compiled.layout)

    with hosts.together():
        if hosts.is_leader():
            _check_room(run, compiled, config, resuming)
    with hosts.together():
        if not resuming:
            run.clear()
        endings = run.endings_before(config) if resuming else {}
        run.write(config, origin | endings | ({"job": job} if (job := job_id()) else {}))
        if not (run.model_folder / "config.json").exists():
            with staged(run.model_folder) as folder:
                setup.task.model.write_files(folder)
        # If the process is killed, no earlier report then speaks for it.
        _report(run, facts=facts, notes=notes, chat=setup.chats, after=None, ending=None, stopped=None)

    try:
        Loop(setup, compiled, run, peak, loaded).train()
    except BaseException as error:
        with contextlib.suppress(OSError):  # On a full disk, the first error is the one to tell.
            _report(run, ending=_ending(error))
        raise
    _report(run)
    return _result(run)


def _compile_and_load(planner: Planner, task: Task, resuming: bool) -> tuple[CompiledStep, Arrays]:
    """Where the layout is all but certain, the starting weights are loaded meanwhile."""
    likely = planner.candidates[0]
    execution = planner.program(likely).execution
    loaded: Arrays = {}
    with working("Compiling", "the training step"):
        compiling = in_background(planner.compile)
        if planner.surely_fits(likely) and hosts.count() == 1:
            loaded = task.load(task.frozen, execution.mesh, execution.dtype)
            loaded |= {} if resuming else task.load({**task.trained, **task.buffers}, execution.mesh, jnp.float32)
        compiled = compiling.result()
    return compiled, loaded if compiled.layout.mesh == likely.mesh else {}


def _warn_of_layout(task: Task, layout: Layout) -> list[str]:
    """Gives the warnings that belong in the report too."""
    if task.noise_batch_size and layout.num_micro_batches == 1:
        warn("The gradient noise scale is left out: with this layout, a step has no micro-batches to compare.")
    if not task.micro_batches_matter or layout.num_micro_batches == 1:
        return []
    note = (
        f"Batch statistics are taken over {layout.micro_batch_size:,} examples at a time, not the whole "
        f"batch of {task.config.batch_size:,}, so another layout would give other results."
    )
    warn(note)
    return [note]


def _report(run: RunFolder, **summary: Any) -> None:
    run.update_summary(**summary)
    run.link_best(run.best_step())
    write_report(run)
    run.publish()


def _is_finished(run: RunFolder, config: RunConfig) -> bool:
    """A run whose last checkpoint is damaged is not: it resumes from the one before."""
    step = run.checkpoints.latest()
    if step is None or "after" not in run.read_summary():
        return False
    if step != config.steps and not Standing(config, run.read_metrics(), step).is_out_of_patience:
        return False
    try:
        with hosts.together():
            run.checkpoints.verify(step)
    except InputError:
        return False
    return True


def _check_room(run: RunFolder, compiled: CompiledStep, config: RunConfig, resuming: bool) -> None:
    if is_url(run.location) or (resuming and run.checkpoints.latest() == config.steps):
        return
    folders = run.checkpoints.folders
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(compiled.program.abstract_state()))
    if resuming:
        folders.sweep()
    disk = shutil.disk_usage(folders.folder if folders.folder.exists() else run.path)
    room = disk.free + folders.size()
    if disk.total and (disk.free if resuming else room) < needed:  # Some mounted stores report no size at all.
        raise MeshwrightError(
            f"A checkpoint takes {memory_size(needed)}, and the disk of {run.location} is too full for one.",
            "Free some disk space, or choose another --out.",
        )
    most_held = config.keep_checkpoints + config.keep_best + 1
    if disk.total and room < most_held * needed:
        warn(
            f"The disk has room for only {counted(room // needed, 'checkpoint')} of {memory_size(needed)}, "
            f"and the run may hold {most_held} at once."
        )


def _ending(error: BaseException) -> dict[str, str]:
    """Why the run did not finish, for its report."""
    if isinstance(error, KeyboardInterrupt):
        return {"cause": "Interrupted.", "fix": "Run the same command to resume."}
    if isinstance(error, MeshwrightError):
        return {"cause": error.problem, "fix": error.fix}
    cause = f"Failed with {type(error).__name__}: {first_line(error)}"
    return {"cause": cause, "fix": "Give the run's log to: meshwright explain"}


def _result(run: RunFolder) -> TrainResult:
    config, _ = run.read()
    assert config.steps
    summary = run.read_summary()
    recent = collections.deque(run.read_metrics(), maxlen=100)
    tokens, examples = (
        statistics.median_high([each.get(f"{unit}_per_second", 0.0) for each in recent] or [0.0])
        for unit in ("tokens", "examples")
    )
    steps = run.checkpoints.latest() or config.steps
    last = recent[-1] if recent and recent[-1]["step"] == steps else {}
    if not last:
        warn(f"{run.location / 'metrics.jsonl'} lacks the last step, so its loss is not known. The model is whole.")
    before = summary.get("before", {})
    earlier = {each["prompt"]: each["text"] for each in before.get("samples", [])}
    best = run.standing()
    return TrainResult(
        run=run.location,
        steps=steps,
        loss=last.get("loss"),
        validation_loss_before=before.get("validation_loss"),
        validation_loss=last.get("validation_loss"),
        tokens_per_second=tokens,
        samples=[
            {"prompt": each["prompt"], "before": earlier.get(each["prompt"], ""), "after": each["text"]}
            | ({"expected": each["expected"]} if "expected" in each else {})
            for each in summary["after"]["samples"]
        ],
        notes=summary["notes"],
        examples_per_second=examples or None,
        recipe=config.recipe,
        top1=last.get("validation_top1"),
        top5=last.get("validation_top5"),
        held_out_before=held_out_figures(before),
        held_out=held_out_figures(last),
        best=run.location / BEST if best.step in run.checkpoints.steps() else None,
        best_step=best.step,
        best_by=best.metric.removeprefix(PREFIX) if best.step else None,
        best_value=best.value,
        stopped=summary.get("stopped"),
        chat=summary.get("chat", False),
    )
