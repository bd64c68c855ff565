"""Which recipe a model belongs to, and which of a run's checkpoints a name means."""

from pathlib import Path

from meshwright.errors import InputError
from meshwright.io.buckets import is_url, locate, names_in
from meshwright.io.hub import hub_id
from meshwright.models.coatnet.config import ARCHITECTURES
from meshwright.models.coatnet.timm import is_timm
from meshwright.models.imagen.config import CASCADES
from meshwright.models.vatt.config import ARCHITECTURES as VATT_ARCHITECTURES
from meshwright.store.bucket_run import open_run
from meshwright.store.model_files import find_model
from meshwright.store.run_folder import RunFolder, is_stage


def find_checkpoint(reference: str | Path) -> tuple[RunFolder, int | None]:
    """The run, which may not exist, and the step if `reference` is RUN/checkpoints/STEP."""
    path = locate(reference)
    if path.name.isdigit() and path.parent.name == "checkpoints" and (run := open_run(path.parent.parent)).exists():
        return run, int(path.name)
    return open_run(reference), None


def checkpoint_of(run: RunFolder, step: int | None) -> tuple[int, str]:
    """The step, by default the latest, and a name for it that is good from any working directory."""
    if str(run.location).startswith("s3://"):
        raise InputError(f"The run {run.location} cannot be read from S3.", "Copy it here, or export it there.")
    steps, location = run.checkpoints.steps(), run.location.resolve()
    if not steps:
        raise InputError(f"The run {run.location} has no checkpoint yet.", "Let it train until it has saved one.")
    if step not in (None, *steps):
        raise InputError(f"The run {run.location} has no checkpoint {step}.", f"It has: {', '.join(map(str, steps))}.")
    return step or steps[-1], str(location / "checkpoints" / str(step) if step else location)


def stage_folder(cascade: Path, stage: int) -> Path:
    """A cascade's folder is the run of its first stage, and holds those of the others."""
    name = f"stage-{stage}"
    return cascade if stage == 1 or cascade.name == name else cascade / name


def recipe_of(reference: str | Path) -> str:
    """By what the model's files say, or for one of our architectures by its exact name. Downloads no weights."""
    (run, _), name = find_checkpoint(reference), str(reference).lower()
    if run.exists():
        return run.read()[0].recipe
    if is_url(reference) or run.path.is_dir():
        if any(open_run(run.location / each).exists() for each in names_in(run.location) if is_stage(each)):
            return "diffusion"
        return "classify" if is_timm(run.path) else "language"
    for recipe, names in (("diffusion", CASCADES), ("contrastive", VATT_ARCHITECTURES), ("classify", ARCHITECTURES)):
        if name in names:
            return recipe
    if run.path.exists() or hub_id(str(reference)) is None:
        return "language"  # It is an archive, or a mistake that the recipe will name.
    return "classify" if is_timm(find_model(str(reference)).folder) else "language"


def gives_embeddings(reference: str | Path) -> bool:
    run, _ = find_checkpoint(reference)
    return run.exists() and getattr(run.read()[0], "task", None) == "pretrain"
