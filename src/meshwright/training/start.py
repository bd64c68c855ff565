"""Turns a config into its recipe, and hands that to the loop."""

import contextlib
from pathlib import Path
from typing import Any

from meshwright.compat.mtj.config import MtjConfig
from meshwright.compat.mtj.files import holds_checkpoint
from meshwright.compat.mtj.setup import MtjRecipe
from meshwright.config import AnyConfig, Config, DiffusionConfig, revised
from meshwright.config.fields import LATEST_READING
from meshwright.errors import InputError
from meshwright.io.buckets import is_url, locate, names_in
from meshwright.models.loader import stage_folder
from meshwright.parallel import hosts
from meshwright.parallel.cluster import job_id
from meshwright.parallel.devices import Hardware
from meshwright.parallel.mesh import parse_mesh
from meshwright.registry import part_of
from meshwright.store.bucket_run import open_run
from meshwright.store.follower import FollowedRun, check_shared
from meshwright.store.run_folder import RunFolder
from meshwright.tasks.next_token.batches import LanguageRecipe
from meshwright.tasks.next_token.preview import preview_batch
from meshwright.training.metrics import check_wandb
from meshwright.training.run import TrainResult, run_recipe, shared_settings


def _mtj_of(config: AnyConfig) -> MtjConfig | None:
    return config.mtj if isinstance(config, Config) else None


def find_run(config: AnyConfig, out: str | Path | None) -> RunFolder:
    """For a mesh-transformer-jax config, `out` stands for its `model_dir`, or for a bucket that holds that folder."""
    mtj = _mtj_of(config)
    if mtj is None:
        if out is None:
            raise InputError("The run needs a folder.", "Add --out runs/NAME")
        if str(out).startswith("s3://"):
            raise InputError("Checkpoints cannot be kept in s3://.", "Give --out a folder, or a gs:// bucket.")
        return open_run(
            stage_folder(locate(out), config.stage) if isinstance(config, DiffusionConfig) and config.stage > 1 else out
        )
    if out is None:
        try:
            return open_run(mtj.location)
        except InputError as error:
            raise InputError(error.problem, f"Train into a local folder with --out. Or: {error.fix}") from error
    run, inner = open_run(out), locate(out) / (mtj.model_dir or "").strip("/")
    return open_run(inner) if not run.exists() and "meta.json" in names_in(inner) else run


def open_recipe(config: AnyConfig, scan: bool, run: RunFolder | None) -> Any:
    """`run` is where it will train, unless what that holds is to be overwritten."""
    if run and run.has_begun():
        config = revised(config, {"data.reading": run.read()[0].data.reading})
    if isinstance(config, Config) and config.mtj:
        return MtjRecipe(config, config.mtj, scan, run)
    recipe = (
        LanguageRecipe(config, scan) if isinstance(config, Config) else part_of(config.recipe, "recipe").Recipe(config)
    )
    if config.data.reading < LATEST_READING:
        recipe.notes.append(
            f"This run keeps the reading of its data that it began with under an earlier release "
            f"(data.reading={config.data.reading}). A new run may read the same files differently, and names all that "
            f"it leaves out: compare with data.reading={LATEST_READING}, --show-batch and no --out."
        )
    return recipe


def preview(config: AnyConfig, run: RunFolder | None, step: int) -> dict[str, Any]:
    recipe = open_recipe(config, False, run)
    return preview_batch(recipe, step) if isinstance(recipe, LanguageRecipe | MtjRecipe) else recipe.preview(step)


def start(config: AnyConfig, out: str | Path | None, overwrite: bool, hardware: Hardware) -> TrainResult:
    hosts.agree(shared_settings(config) | {"--overwrite": overwrite})
    with contextlib.ExitStack() as stack:
        with hosts.together():
            run = find_run(config, out)
            _check(config, run, hardware)
            run = run if hosts.is_leader() else FollowedRun(run)
            stack.enter_context(run.claimed(beside_original=_mtj_of(config) is not None))
        check_shared(run)
        with hosts.together():
            if overwrite and job_id() and run.job() == job_id():
                overwrite = False  # This is a restart, and the folder holds this job's own work.
            # On a CPU a scan copies every layer's weights; elsewhere it saves minutes of compiling.
            # A checkpoint holds its layers one way or the other, so a run keeps its first choice.
            stored = run.read()[0].compute.scan if run.exists() and not overwrite else None
            scan = hardware.platform != "cpu" if stored is None else stored
            recipe = open_recipe(config, scan, None if overwrite else run)
        return run_recipe(recipe, hardware, run, overwrite)


def _check(config: AnyConfig, run: RunFolder, hardware: Hardware) -> None:
    if config.mesh:
        parse_mesh(config.mesh, len(hardware.devices))
    if _mtj_of(config) is None:
        check_wandb(config)
    texts = (config.model.tokenizer, config.data.chat_template) if isinstance(config, Config) else ()
    for read in filter(None, (config.model.path, *texts)):
        _check_apart(read, run)


def _check_apart(read: str, run: RunFolder) -> None:
    """An original checkpoint may lie in the run's folder, as a run never writes to one."""
    if is_url(read) != is_url(run.location):
        return
    path, folder = locate(read).resolve(), run.location.resolve()
    if path.is_relative_to(folder) and not (path.parent == folder and holds_checkpoint(path)):
        raise InputError(f"{read} would be both read and written.", "Give --out a new folder.")
