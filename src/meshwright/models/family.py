"""What a model is, apart from any data and any way of training it. A subclass is a family; an instance, a model."""

import abc
import dataclasses
import hashlib
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.config.fields import Section
from meshwright.config.load import validated, with_changes
from meshwright.io.files import read_json, write_json
from meshwright.nn.adapters import with_adapters
from meshwright.nn.linear import is_adapter
from meshwright.nn.weights import Arrays, Weights, fill, named
from meshwright.parallel.hosts import everywhere
from meshwright.parallel.sharding import sharding_for
from meshwright.store.location import Location
from meshwright.store.run_weights import MergedWeights, RunWeights
from meshwright.store.weight_source import WeightSource, one_device_mesh

if TYPE_CHECKING:
    from meshwright.models.loader import ModelLoader

Description = TypeVar("Description", bound="ModelDescription")


class ModelFamily(abc.ABC):
    recipe: ClassVar[str]  # The `recipe` of its runs' configs.
    extra: ClassVar[tuple[str, ...]] = ()  # The package extra that reading its data needs, and that extra's modules.
    architectures: ClassVar[Collection[str]] = ()  # Its names for models without weights, which no hub is asked for.
    # For messages: what such a model is, what one example is, the commands that take it, and one to try first.
    what: ClassVar[str]
    example: ClassVar[str]
    commands: ClassVar[str]
    first_command: ClassVar[str]

    weights: WeightSource

    @classmethod
    def recognises(cls, location: Location) -> bool:
        return location.recipe == cls.recipe

    @classmethod
    @abc.abstractmethod
    def open(cls, location: Location, loader: "ModelLoader") -> Self:
        """Reads its description and no weights. Of a location that nobody recognises, it says what is wrong."""

    @classmethod
    def builds(cls, config: Any) -> bool:
        """Whether a config that starts from scratch asks for this family."""
        return config.recipe == cls.recipe

    @classmethod
    @abc.abstractmethod
    def fresh(cls, config: Any) -> Self: ...

    @classmethod
    def command_to_try(cls, run: Path) -> str:
        return cls.first_command.format(shlex.quote(str(run)))

    def for_run(self, config: Any) -> Self:
        """With whatever the config changes in a model, such as the size of its inputs."""
        return self

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def blueprint(self) -> Any:
        """The module that does its arithmetic, with a `Weight` in the place of each array."""

    @property
    def head_dims(self) -> list[int]:
        """Of those of an encoder's attention layers that a fused kernel could take."""
        return []

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        return self.weights.load(weights, mesh, dtype)

    @abc.abstractmethod
    def lacks(self, name: str) -> bool:
        """Whether a run must draw this weight afresh, as it does an adapter or a new head."""

    @abc.abstractmethod
    def origin(self) -> dict[str, str]:
        """Fingerprints by which a run knows the model that it began with. Weights are downloaded and checked here."""

    @abc.abstractmethod
    def write_files(self, folder: Path) -> None:
        """Whatever, beside the weights, is needed to use the model."""


class ModelDescription(Section):
    """All of a model but its weights, in our own format. A run keeps it as model/config.json."""

    format_version: Literal[1] = 1
    name: str

    @abc.abstractmethod
    def blueprint(self) -> Any: ...

    @abc.abstractmethod
    def identity(self) -> tuple[str, str]:
        """What must not change when a run resumes: in words, and as JSON. Stored runs hold a hash of the JSON."""

    @property
    @abc.abstractmethod
    def probe_weight(self) -> str:
        """A small weight that any step of training moves."""

    def untrained(self, settings: Any) -> Weights:
        """The weights that a run with this `model` section saves, and does not train."""
        return {}

    def for_training(self, config: Any) -> tuple[Any, Weights]:
        """The blueprint that a run trains, with any adapters, and those of its weights that stay as they are."""
        lora = getattr(config, "lora", None)
        if not (lora and lora.rank):
            return self.blueprint(), self.untrained(config.model)
        blueprint = with_adapters(self.blueprint(), lora.targets, lora.rank, lora.alpha)
        return blueprint, self.untrained(config.model.model_copy(update={"freeze_backbone": True}))


@dataclass(frozen=True)
class DescribedModel(ModelFamily, Generic[Description]):
    """A family whose architecture is described in our own format."""

    interpolation: ClassVar[str] = "bilinear"  # Of position tables, when the size of the input changes.

    description: Description
    weights: WeightSource
    stored: Description | None = None  # As the weights were trained. Fresh ones have none.
    new_head: bool = False

    @classmethod
    def from_run(cls, location: Location, described_by: type[Description], **fields: Any) -> Self:
        file = location.run.model_folder / "config.json"
        description = validated(described_by, read_json(file), str(file))
        blueprint, buffers = description.for_training(location.record[0])
        held = named(blueprint)
        source = MergedWeights if any(map(is_adapter, held)) else RunWeights
        return cls(description, source(location, held, description.probe_weight, buffers), description, **fields)

    @property
    def name(self) -> str:
        return self.description.name

    @property
    def provenance(self) -> str:
        return f"from {self.weights.reference or 'scratch'}"

    def changed(self, **changes: Any) -> Self:
        """With these fields of its description changed. A section changes only the keys that it has."""
        values = with_changes(self.description.model_dump(), changes)
        return dataclasses.replace(self, description=validated(type(self.description), values, self.name))

    def blueprint(self) -> Any:
        return self.description.blueprint()

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        stored = named(self.stored.blueprint()) if self.stored else weights
        resized = {name: stored[name] for name, spec in weights.items() if spec.shape != stored[name].shape}
        arrays = self.weights.load({name: spec for name, spec in weights.items() if name not in resized}, mesh, dtype)
        for name, table in self.weights.load(resized, one_device_mesh(), dtype).items():
            values = self.resized(name, np.asarray(table, np.float32), weights[name].shape)
            arrays[name] = everywhere(values.astype(table.dtype), sharding_for(weights[name].axes, mesh))
        return arrays

    def resized(self, name: str, table: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A table of positions, for inputs of another size."""
        return np.asarray(jax.image.resize(table, shape, self.interpolation, antialias=False))

    def on_devices(self, mesh: Mesh) -> Any:
        blueprint = self.blueprint()
        return fill(blueprint, self.load(named(blueprint), mesh))

    def lacks(self, name: str) -> bool:
        return is_adapter(name) or (self.new_head and name.startswith("head."))

    def origin(self) -> dict[str, str]:
        words, identity = self.description.identity()
        return {"model": self.weights.fingerprint(), words: hashlib.sha256(identity.encode()).hexdigest()}

    def write_files(self, folder: Path) -> None:
        write_json(folder / "config.json", self.description.model_dump())
