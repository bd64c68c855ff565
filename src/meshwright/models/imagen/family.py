"""The stages of a diffusion cascade: fresh, from a run, from an export, or from diffusers. Each stage is a model."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from meshwright.config.diffusion import ConditionedOn, DiffusionConfig, DiffusionSampling, Stage
from meshwright.config.fields import Count, Section, Whole
from meshwright.config.load import flattened, validated, with_changes
from meshwright.errors import InputError, suggest
from meshwright.io.account import Account
from meshwright.io.buckets import names_in
from meshwright.io.files import read_json, write_json
from meshwright.models.family import DescribedModel, ModelDescription
from meshwright.models.imagen.blocks import LORA_KINDS
from meshwright.models.imagen.config import CASCADES, ENCODERS, UNetConfig
from meshwright.models.imagen.hub_pipeline import IF_TOKENS, is_from_diffusers, read_pipeline
from meshwright.models.imagen.hub_tensors import PART_NAMES, hub_weights
from meshwright.models.imagen.prompts import ClassTable
from meshwright.models.imagen.unet import UNet
from meshwright.models.loader import ModelLoader
from meshwright.models.t5.hub import T5Files
from meshwright.nn.adapters import Adaptable, with_adapters
from meshwright.nn.linear import is_adapter
from meshwright.nn.weights import Weights, named
from meshwright.store.bucket_run import open_run
from meshwright.store.location import Location
from meshwright.store.run_folder import is_stage
from meshwright.store.run_weights import AdapterWeights, RunWeights
from meshwright.store.tensor_map import SafetensorsWeights, Tensor
from meshwright.store.weight_source import FreshWeights

EXPORT_TYPE = "meshwright-diffusion"
UNET_LAYERS = Adaptable(("down", "middle", "up"), LORA_KINDS, {PART_NAMES[kind]: kind for kind in LORA_KINDS})


class ImagenDescription(ModelDescription):
    stage: Stage
    architecture: UNetConfig
    text_width: Whole  # Of the encoder's vectors, or 0 if it reads no text.
    encoder_fingerprint: str = ""
    class_names: list[str] | None = None  # By default, their numbers.
    diffusers_files: dict[str, dict[str, Any]] | None = None  # The configs that it came with, by path, for an export.

    def blueprint(self) -> UNet:
        return UNet.blueprint(self.architecture, self.text_width)

    def identity(self) -> tuple[str, str]:
        return "architecture", self.architecture.identity() + (json.dumps(self.class_names) if self.class_names else "")

    @property
    def probe_weight(self) -> str:
        return "final.bias"

    def for_training(self, config: DiffusionConfig) -> tuple[UNet, Weights]:
        """Beside adapters, only the table of classes is trained."""
        lora = config.lora
        plain = self.blueprint()
        if not lora.rank:
            return plain, {}
        assert lora.targets and lora.alpha
        adapted = with_adapters(plain, lora.targets, lora.rank, lora.alpha, UNET_LAYERS)
        return adapted, {name: spec for name, spec in named(plain).items() if name != "classes"}


class Usage(Section):
    """What a stage is used with, beside its weights."""

    encoder: str = ""
    tokenizer: str | None = None
    max_tokens: Count = 128
    conditioning: ConditionedOn | None = None  # What it was last trained on, if that was not captions.
    sampling: DiffusionSampling = DiffusionSampling()


def own_tensors(unet: UNet) -> list[Tensor]:
    """An export in our own format has our names and shapes."""
    return [Tensor(name, (name,), spec.shape) for name, spec in named(unet).items()]


@dataclass(frozen=True)
class ImagenModel(DescribedModel[ImagenDescription]):
    recipe = "diffusion"
    extra = ("vision", "PIL", "pillow_heif")
    architectures = CASCADES
    what = "a diffusion model"
    example = "image"
    commands = "generate, eval, finetune, export, serve and plan"
    first_command = 'generate {} "PROMPT" --out samples'

    usage: Usage = dataclasses.field(default_factory=Usage)
    notes: tuple[str, ...] = ()  # On what was left out in reading its files.

    @classmethod
    def recognises(cls, location: Location) -> bool:
        if location.recipe:
            return location.recipe == cls.recipe
        return any(open_run(each.path).exists() or cls._is_stored(each) for each in _with_later_stages(location))

    @staticmethod
    def _is_stored(location: Location) -> bool:
        return location.description.get("model_type") == EXPORT_TYPE or is_from_diffusers(location)

    @classmethod
    def open(cls, location: Location, loader: ModelLoader) -> Self:
        """The first stage that is trained."""
        return next(iter(cls._stages_at(location).values()))

    @classmethod
    def cascade(cls, reference: str | Path) -> dict[int, Self]:
        """The stages that have weights, by number. A later stage may be trained before the first."""
        return cls._stages_at(Location(reference))

    @classmethod
    def _stages_at(cls, location: Location) -> dict[int, Self]:
        places = [] if location.names_one_of(CASCADES) else _with_later_stages(location)
        stages = {stage.description.stage: stage for stage in map(cls._stage_at, places) if stage}
        if not stages:
            raise InputError(
                f"{location.reference} is not a run with a checkpoint, and no trained Imagen comes with Meshwright.",
                "Train one, or name a pipeline of diffusers, such as google/ddpm-cifar10-32.",
            )
        return stages

    @classmethod
    def _stage_at(cls, location: Location) -> Self | None:
        if location.recipe:
            is_trained = location.recipe == cls.recipe and (location.step or location.run.checkpoints.latest())
            return cls._of_run(location) if is_trained else None
        if location.description.get("model_type") == EXPORT_TYPE:
            return cls._of_export(location)
        return cls._of_pipeline(location) if is_from_diffusers(location) else None

    @classmethod
    def _of_run(cls, location: Location) -> Self:
        config, _ = location.record
        assert isinstance(config, DiffusionConfig)
        file = location.run.model_folder / "config.json"
        description = validated(ImagenDescription, read_json(file), str(file))
        blueprint, frozen = description.for_training(config)
        held = {name: spec for name, spec in named(blueprint).items() if name not in frozen}
        weights = RunWeights(location, held, description.probe_weight)
        if frozen:
            probe = next(name for name in held if name.endswith(".lora_b"))
            weights = AdapterWeights(location, held, probe, lambda base: cls.cascade(base)[config.stage].weights)
        usage = Usage(
            encoder=config.model.encoder or "",
            tokenizer=config.model.tokenizer,
            max_tokens=config.data.max_tokens,
            conditioning=config.model.conditioning,
            sampling=config.samples,
        )
        return cls(description, weights, description, usage=usage)

    @classmethod
    def _of_export(cls, location: Location) -> Self:
        values = {key: value for key, value in location.description.items() if key != "model_type"}
        usage = validated(Usage, values.pop("usage", {}), location.reference)
        description = validated(ImagenDescription, values, location.reference)
        unet = description.blueprint()
        weights = SafetensorsWeights(location.files, own_tensors(unet), order=named(unet), not_weights="")
        return cls(description, weights, description, usage=usage)

    @classmethod
    def _of_pipeline(cls, location: Location) -> Self:
        place = location.reference
        account = Account()
        pipeline = read_pipeline(location, account)
        name = Path(place.partition("@")[0]).resolve().name
        description = validated(ImagenDescription, {"name": name, **pipeline.description}, place)
        encoder = location.files.reference if pipeline.has_encoder else ""
        usage = Usage(encoder=encoder, max_tokens=IF_TOKENS, sampling=pipeline.sampling)
        weights = hub_weights(pipeline.unet_files, description.blueprint())
        return cls(description, weights, description, usage=usage, notes=tuple(account.notes(place)))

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
        if given := changes.keys() & {"num_classes", "diffusers"}:
            raise InputError(f"model.architecture.{min(given)} follows from the data or the model.", "Leave it out.")
        text_width = 0
        if config.model.conditioning in (None, "captions"):
            text_width = T5Files(config.model.encoder).config.d_model if config.model.encoder else ENCODERS[name].width
        values = {
            "name": name,
            "stage": config.stage,
            "architecture": with_changes(CASCADES[name][: config.stage][-1], changes),
            "text_width": text_width,
        }
        description = validated(ImagenDescription, values, "The model")
        if (config.stage == 1) == bool(description.architecture.small_size):
            raise InputError(
                "Every stage but the first enlarges images of a small_size.", "Correct model.architecture."
            )
        return cls(description, FreshWeights(config.seed), usage=Usage(encoder=ENCODERS[name].name))

    @classmethod
    def command_to_try(cls, run: Path) -> str:
        """A later stage samples only as a part of its cascade."""
        command = super().command_to_try(run.parent if is_stage(run.name) else run)
        config, _ = open_run(run).read()
        return command.replace(' "PROMPT"', " -n 8") if config.model.conditioning else command  # type: ignore[union-attr]

    def for_run(self, config: DiffusionConfig) -> Self:
        path = config.model.path
        stage = self
        if path and config.stage != self.description.stage:
            stages = self.cascade(path)
            if config.stage not in stages:
                raise InputError(f"{path} has no trained stage {config.stage}.", f"Set stage={next(iter(stages))}.")
            stage = stages[config.stage]
        return stage.with_encoder(config.model.encoder, config.model.tokenizer)

    def with_encoder(self, encoder: str | None, tokenizer: str | None = None) -> Self:
        changes = {"encoder": encoder or self.usage.encoder, "tokenizer": tokenizer or self.usage.tokenizer}
        return dataclasses.replace(self, usage=self.usage.model_copy(update=changes))

    def implied_settings(self) -> dict[str, Any]:
        """What a run that starts from this model takes over, unless its config says otherwise."""
        if self.architecture.diffusers:
            sampling = self.usage.sampling.model_dump(exclude={"prompts", "negative"})
            return {"data.max_tokens": self.usage.max_tokens, **flattened(sampling, "samples.")}
        return {"samples.sampler": "edm"} if self.architecture.schedule == "edm" else {}

    @property
    def architecture(self) -> UNetConfig:
        return self.description.architecture

    @functools.cached_property
    def head_dims(self) -> list[int]:
        return self.blueprint().head_dims

    @property
    def reads_text(self) -> bool:
        return self.description.text_width > 0

    @functools.cached_property
    def classes(self) -> ClassTable | None:
        count = self.architecture.num_classes
        names = self.description.class_names
        return ClassTable(list(map(str, range(count))) if names is None else names, count) if count else None

    @property
    def takes_prompt(self) -> bool:
        return self.reads_text or bool(self.classes and self.classes.names)

    @property
    def can_guide(self) -> bool:
        """Whether it predicts both with a prompt and without."""
        return self.takes_prompt and (self.classes is None or self.classes.has_no_class)

    def with_classes(self, labels: Sequence[str]) -> Self:
        """Able to read these labels too, or with none to do without a class. It keeps the classes that it has."""
        known = self.classes or ClassTable([], 1)
        if all(known.find(label) is not None for label in labels or [""]):
            return self
        names = [*known.names, *(label for label in labels if known.find(label) is None)]
        model = self.changed(architecture={"num_classes": len(names) + 1}, class_names=names)
        return dataclasses.replace(model, new_head=self.classes is None)

    def resized(self, name: str, table: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A new class starts as no class at all or, if the model has no row for that, as the mean of the others."""
        assert self.stored
        num_named = len(table) if self.stored.class_names is None else len(self.stored.class_names)
        start = table[-1] if num_named < len(table) else table.mean(0)
        return np.concatenate([table[:num_named], np.tile(start, (shape[0] - num_named, 1))])

    def lacks(self, name: str) -> bool:
        return is_adapter(name) or (self.new_head and name == "classes")

    @functools.cached_property
    def encoder_files(self) -> T5Files:
        if not self.usage.encoder:
            raise InputError(f"{self.name} came without its text encoder.", "Name one: --set model.encoder=MODEL")
        return T5Files(self.usage.encoder, self.usage.tokenizer)

    @property
    def encoder_parameters(self) -> int:
        if not self.reads_text:
            return 0
        usual = {each.name: each.num_parameters for each in ENCODERS.values()}
        return usual.get(self.usage.encoder) or self.encoder_files.num_parameters

    def check_encoder(self, files: T5Files) -> None:
        """Another encoder's vectors would give images too, of something else. diffusers records no fingerprint."""
        stored = self.stored
        if stored and (
            files.config.d_model != stored.text_width
            or (stored.encoder_fingerprint and files.fingerprint != stored.encoder_fingerprint)
        ):
            raise InputError(
                f"{self.weights.reference} was trained with another text encoder than {files.reference} is now.",
                "Name the one that it was trained with: --set model.encoder=MODEL",
            )

    def origin(self) -> dict[str, str]:
        if not self.reads_text:
            return super().origin()
        self.check_encoder(self.encoder_files)
        return super().origin() | {"text encoder": self.encoder_files.fingerprint}

    def write_files(self, folder: Path) -> None:
        fingerprint = self.encoder_files.fingerprint if self.reads_text else ""
        write_json(folder / "config.json", self.description.model_dump() | {"encoder_fingerprint": fingerprint})


def _with_later_stages(location: Location) -> list[Location]:
    names = names_in(location.path) if location.is_folder else []
    return [location, *(Location(location.path / name) for name in names if is_stage(name))]
