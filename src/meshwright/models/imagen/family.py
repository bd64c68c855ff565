"""The stages of an Imagen cascade: a run of ours, or a fresh one. Each stage is a model, with a run of its own."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from meshwright.config.diffusion import MAX_STAGES, DiffusionConfig, DiffusionSampling, Stage
from meshwright.config.fields import Count
from meshwright.config.load import validated, with_changes
from meshwright.errors import InputError, suggest
from meshwright.io.buckets import locate, names_in
from meshwright.io.files import write_json
from meshwright.models.family import DescribedModel, ModelDescription
from meshwright.models.imagen.config import CASCADES, ENCODERS, UNetConfig
from meshwright.models.imagen.unet import UNet
from meshwright.models.loader import ModelLoader
from meshwright.models.t5.hub import T5Files
from meshwright.store.bucket_run import open_run
from meshwright.store.location import Location
from meshwright.store.run_folder import is_stage, stage_folder
from meshwright.store.weight_source import FreshWeights


class ImagenDescription(ModelDescription):
    stage: Stage
    architecture: UNetConfig
    text_width: Count
    encoder_fingerprint: str = ""

    def blueprint(self) -> UNet:
        return UNet.blueprint(self.architecture, self.text_width)

    def identity(self) -> tuple[str, str]:
        return "architecture", self.architecture.model_dump_json()

    @property
    def probe_weight(self) -> str:
        return "final.bias"


@dataclass(frozen=True)
class ImagenModel(DescribedModel[ImagenDescription]):
    recipe = "diffusion"
    extra = ("vision", "PIL", "pillow_heif")
    what = "a diffusion model"
    example = "image"
    commands = "generate, eval, finetune and plan"
    first_command = 'generate {} "PROMPT" --out samples'

    encoder: str = ""
    tokenizer: str | None = None
    sampling: DiffusionSampling = dataclasses.field(default_factory=DiffusionSampling)
    max_tokens: int = 128

    @classmethod
    def recognises(cls, location: Location) -> bool:
        if location.recipe:
            return location.recipe == cls.recipe
        if location.is_folder:  # A later stage may be trained before the first.
            return any(open_run(location.path / name).exists() for name in names_in(location.path) if is_stage(name))
        return location.names_one_of(CASCADES)

    @classmethod
    def open(cls, location: Location, loader: ModelLoader) -> Self:
        """The first stage that is trained."""
        return next(iter(cls.cascade(location.reference).values()))

    @classmethod
    def cascade(cls, reference: str | Path) -> dict[int, Self]:
        """The stages that have a checkpoint, by number."""
        stages = {}
        for number in range(1, MAX_STAGES + 1):
            location = Location(stage_folder(locate(reference), number))
            if location.recipe == cls.recipe and (location.step or location.run.checkpoints.latest()) is not None:
                config, _ = location.record
                assert isinstance(config, DiffusionConfig)
                stages[config.stage] = cls.from_run(
                    location,
                    ImagenDescription,
                    encoder=config.model.encoder,
                    tokenizer=config.model.tokenizer,
                    sampling=config.samples,
                    max_tokens=config.data.max_tokens,
                )
        if not stages:
            raise InputError(
                f"{reference} is not a run with a checkpoint, and no trained Imagen comes with Meshwright.",
                "Train one: meshwright train imagen-tiny data.path=IMAGES --out RUN",
            )
        return stages

    @classmethod
    def fresh(cls, config: DiffusionConfig) -> Self:
        name = config.model.name
        changes = config.model.architecture or {}
        if name not in CASCADES:
            raise InputError(f"There is no cascade {name!r}.", suggest(str(name), CASCADES))
        if config.stage > len(CASCADES[name]) and "small_size" not in changes:
            raise InputError(
                f"{name} has {len(CASCADES[name])} stages, and this is stage {config.stage}.",
                "For another like its last, set model.architecture.small_size and model.architecture.image_size.",
            )
        encoder, text_width = ENCODERS[name]
        values = {
            "name": name,
            "stage": config.stage,
            "architecture": with_changes(CASCADES[name][: config.stage][-1], changes),
            "text_width": T5Files(config.model.encoder).config.d_model if config.model.encoder else text_width,
        }
        description = validated(ImagenDescription, values, "The model")
        if (config.stage == 1) == bool(description.architecture.small_size):
            raise InputError(
                "Every stage but the first enlarges images of a small_size.", "Correct model.architecture."
            )
        return cls(description, FreshWeights(config.seed), encoder=encoder)

    @classmethod
    def command_to_try(cls, run: Path) -> str:
        """A later stage samples only as a part of its cascade."""
        return super().command_to_try(run.parent if is_stage(run.name) else run)

    def for_run(self, config: DiffusionConfig) -> Self:
        path = config.model.path
        stages = self.cascade(path) if path else {config.stage: self}
        if config.stage not in stages:
            raise InputError(f"{path} has no trained stage {config.stage}.", f"Set stage={next(iter(stages))}.")
        stage = stages[config.stage]
        return dataclasses.replace(
            stage, encoder=config.model.encoder or stage.encoder, tokenizer=config.model.tokenizer or stage.tokenizer
        )

    @functools.cached_property
    def encoder_files(self) -> T5Files:
        return T5Files(self.encoder, self.tokenizer)

    def check_encoder(self, files: T5Files) -> None:
        """Another encoder's vectors would give images too, of something else."""
        if self.stored and (
            files.config.d_model != self.stored.text_width or files.fingerprint != self.stored.encoder_fingerprint
        ):
            raise InputError(
                f"{self.weights.reference} was trained with another text encoder than {files.reference} is now.",
                "Name the one that it was trained with: --set model.encoder=MODEL",
            )

    def origin(self) -> dict[str, str]:
        self.check_encoder(self.encoder_files)
        return super().origin() | {"text encoder": self.encoder_files.fingerprint}

    def write_files(self, folder: Path) -> None:
        described = self.description.model_dump() | {"encoder_fingerprint": self.encoder_files.fingerprint}
        write_json(folder / "config.json", described)
