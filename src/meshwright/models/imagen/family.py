"""Where a stage of a cascade comes from: a name, or a run."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from jax.sharding import Mesh

from meshwright.config import DiffusionConfig
from meshwright.config.diffusion import MAX_STAGES, Sampling, Stage
from meshwright.config.fields import Count, Section
from meshwright.config.load import validated, with_changes
from meshwright.errors import InputError, suggest
from meshwright.io.buckets import locate
from meshwright.io.files import read_json
from meshwright.models.imagen.config import CASCADES, ENCODERS, UNetConfig
from meshwright.models.imagen.unet import UNet
from meshwright.models.loader import find_checkpoint, recipe_of, stage_folder
from meshwright.models.t5.hub import T5Files
from meshwright.nn.weights import Arrays, Weight, initialise, named
from meshwright.registry import wrong_kind
from meshwright.store.run_weights import StoredWeights


class Description(Section):
    """All of a stage but its weights. A run keeps it as model/config.json."""

    format_version: Literal[1] = 1
    name: str
    stage: Stage
    architecture: UNetConfig
    text_width: Count
    encoder_fingerprint: str = ""

    def blueprint(self) -> UNet:
        return UNet.blueprint(self.architecture, self.text_width)


@dataclasses.dataclass(frozen=True)
class Source:
    description: Description
    encoder: str
    tokenizer: str | None = None
    stored: StoredWeights | None = None
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    max_tokens: int = 128

    def fingerprint(self) -> str:
        return self.stored.fingerprint("final.bias") if self.stored else "fresh"

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, seed: int = 0) -> Arrays:
        return self.stored.load(weights, mesh) if self.stored else initialise(weights, mesh, seed)

    def check_encoder(self, files: T5Files) -> None:
        """Another encoder's vectors would give pictures too, of something else."""
        if self.stored and (
            files.config.d_model != self.description.text_width
            or files.fingerprint != self.description.encoder_fingerprint
        ):
            raise InputError(
                f"{self.stored.reference} was trained with another text encoder than {files.reference} is now.",
                "Name the one that it was trained with: --set model.encoder=MODEL",
            )


def _trained(reference: str | Path) -> Source | None:
    run, step = find_checkpoint(reference)
    if not run.exists() or (step is None and run.checkpoints.latest() is None):
        return None
    config, _ = run.read()
    if not isinstance(config, DiffusionConfig):
        raise wrong_kind(reference, config.recipe, "a diffusion model")
    place = run.model_folder / "config.json"
    described = validated(Description, read_json(place), str(place))
    stored = StoredWeights(run, step, named(described.blueprint()), ())
    model = config.model
    return Source(described, str(model.encoder), model.tokenizer, stored, config.samples, config.data.max_tokens)


def open_cascade(reference: str | Path) -> dict[int, Source]:
    """The stages that have a checkpoint, by number."""
    places = [stage_folder(locate(reference), stage) for stage in range(1, MAX_STAGES + 1)]
    stages = {each.description.stage: each for each in map(_trained, places) if each}
    if not stages and recipe_of(reference) != "diffusion" and locate(reference).exists():
        raise wrong_kind(reference, recipe_of(reference), "a diffusion model")
    if not stages:
        raise InputError(
            f"{reference} is not a run with a checkpoint, and no trained Imagen comes with Meshwright.",
            "Train one: meshwright train imagen-tiny data.path=PICTURES --out RUN",
        )
    return stages


def source_of(config: DiffusionConfig) -> Source:
    model = config.model
    if model.path:
        stages = open_cascade(model.path)
        if config.stage not in stages:
            raise InputError(f"{model.path} has no trained stage {config.stage}.", f"Set stage={next(iter(stages))}.")
        found = stages[config.stage]
        return dataclasses.replace(
            found, encoder=model.encoder or found.encoder, tokenizer=model.tokenizer or found.tokenizer
        )
    if model.name not in CASCADES:
        raise InputError(f"There is no cascade {model.name!r}.", suggest(str(model.name), CASCADES))
    cascade, (encoder, width) = CASCADES[model.name], ENCODERS[model.name]
    if config.stage > len(cascade) and "small_size" not in (model.architecture or {}):
        raise InputError(
            f"{model.name} has {len(cascade)} stages, and this is stage {config.stage}.",
            "For another like its last, set model.architecture.small_size and model.architecture.image_size.",
        )
    values = {
        "name": model.name,
        "stage": config.stage,
        "architecture": with_changes(cascade[: config.stage][-1], model.architecture),
        "text_width": T5Files(model.encoder).config.d_model if model.encoder else width,
    }
    described = validated(Description, values, "The model")
    if (config.stage == 1) == bool(described.architecture.small_size):
        raise InputError("Every stage but the first enlarges pictures of a small_size.", "Correct model.architecture.")
    return Source(described, model.encoder or encoder, model.tokenizer)
