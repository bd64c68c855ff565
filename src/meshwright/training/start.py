"""From a config to the loop: claims the run's folder, and has the task prepare the run."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from meshwright.config.fields import LATEST_READING
from meshwright.config.load import flattened, revised
from meshwright.config.run import RunConfig
from meshwright.errors import InputError, suggest
from meshwright.io.buckets import is_url, locate
from meshwright.kernels.tuning import TUNING
from meshwright.models.loader import ModelLoader
from meshwright.parallel import hosts
from meshwright.parallel.cluster import job_id
from meshwright.parallel.devices import Hardware
from meshwright.parallel.mesh import parse_mesh
from meshwright.store.follower import FollowedRun, check_shared
from meshwright.store.run_folder import OWN_FOLDERS, RunFolder
from meshwright.training.metrics import check_wandb
from meshwright.training.run import TrainResult, run_training, shared_settings
from meshwright.training.setup import Callback, RunSetup
from meshwright.training.task import Task
from meshwright.training.validation import PREFIX


def start(
    task: type[Task],
    config: RunConfig,
    loader: ModelLoader,
    out: str | Path | None,
    overwrite: bool,
    hardware: Hardware,
    callbacks: Sequence[Callback] = (),
) -> TrainResult:
    hosts.agree(shared_settings(config) | {"--overwrite": overwrite, "having callbacks": bool(callbacks)})
    with contextlib.ExitStack() as stack:
        with hosts.together():
            run = task.find_run(config, out)
            _check(task, config, run, hardware)
            run = run if hosts.is_leader() else FollowedRun(run)
            stack.enter_context(run.claimed(task.foreign_run_marker))
        check_shared(run)
        with hosts.together():
            if overwrite and job_id() and run.job() == job_id():
                overwrite = False  # This is a restart, and the folder holds this job's own work.
            # A checkpoint holds its layers stacked or separate, so a run keeps its first choice.
            stored = run.read()[0].compute.scan if run.exists() and not overwrite else None
            scan = TUNING[hardware.platform].scan_layers if stored is None else stored
            setup = prepare(task, config, loader, None if overwrite else run, scan)
        return run_training(dataclasses.replace(setup, callbacks=callbacks), hardware, run, overwrite)


def prepare(task: type[Task], config: RunConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
    """`run` is where it will train, unless what that holds is to be overwritten."""
    if run and run.has_begun():
        config = _with_kept_choices(config, run.read()[0])
    setup = task.prepare(config, loader, run, scan)
    _check_can_choose_best(setup)
    if config.data.reading < LATEST_READING:
        setup.notes.append(
            f"This run keeps the reading of its data that it began with under an earlier release "
            f"(data.reading={config.data.reading}). A new run may read the same files differently, and names all that "
            f"it leaves out: compare with data.reading={LATEST_READING}, --show-batch and no --out."
        )
    return setup


def _with_kept_choices(config: RunConfig, stored: RunConfig) -> RunConfig:
    """The warm-up and the gap between validations follow from a run's first length, and stay when it is extended."""
    kept = {"data.reading": stored.data.reading, "validate_every": config.validate_every or stored.validate_every}
    if config.optimizer.warmup_steps is None:
        kept["optimizer.warmup_steps"] = stored.optimizer.warmup_steps
    return revised(config, kept)


def _check_can_choose_best(setup: RunSetup) -> None:
    config = setup.task.config
    metrics = setup.validation_metrics
    if not (config.patience or config.best_by) or config.best_metric in metrics:
        return
    if not metrics:
        raise InputError(
            f"{'--patience' if config.patience else 'best_by'} needs held-out data, and this run has none.",
            "Give it more data, a higher data.validation_fraction, or a data.validation_path.",
        )
    names = [each.removeprefix(PREFIX) for each in metrics]
    raise InputError(
        f"best_by is {config.best_by!r}, which this run does not measure.", suggest(str(config.best_by), names)
    )


def _check(task: type[Task], config: RunConfig, run: RunFolder, hardware: Hardware) -> None:
    if config.mesh:
        parse_mesh(config.mesh, len(hardware.devices))
    if not task.wandb_is_optional:
        check_wandb(config)
    settings = flattened(config.model_dump())
    for key in ("model.path", "model.tokenizer", "data.chat_template", "distill.teacher"):
        if settings.get(key):
            _check_apart(settings[key], run, shares_folder=task.foreign_run_marker is not None)


def _check_apart(read: str, run: RunFolder, shares_folder: bool) -> None:
    """Another program's checkpoint may lie in the run's folder, as a run never writes to one."""
    if is_url(read) != is_url(run.location):
        return
    path = locate(read).resolve()
    folder = run.location.resolve()
    is_foreign = shares_folder and path.parent == folder and path.name not in OWN_FOLDERS
    if path.is_relative_to(folder) and not is_foreign:
        raise InputError(f"{read} would be both read and written.", "Give --out a new folder.")
