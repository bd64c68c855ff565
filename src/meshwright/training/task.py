"""What is optimised. A task is a model and its loss, without data: enough to compile a step for any hardware."""

import abc
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.config.run import FREE_KEYS, RunConfig
from meshwright.errors import InputError
from meshwright.kernels.attention.bidirectional import choose_encoder_kernel
from meshwright.models.family import ModelFamily
from meshwright.models.loader import ModelLoader
from meshwright.nn.batch_norm import is_statistic
from meshwright.nn.weights import Arrays, Copies, Weights, initialise
from meshwright.parallel.devices import Hardware
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import AttentionKernel, Execution, Remat
from meshwright.store.bucket_run import open_run
from meshwright.store.run_folder import RunFolder

if TYPE_CHECKING:
    from meshwright.training.setup import RunSetup

_BUFFER_RATE = 0.1


def not_yet_done(ways: Mapping[str, Any]) -> str:
    """Advice as one list, of the ways whose value says that they are still open."""
    return ", ".join(way for way, is_open in ways.items() if is_open)


class Task(abc.ABC):
    family: ClassVar[type[ModelFamily]]  # The models that it can train.
    config: RunConfig  # With every choice made.
    model: ModelFamily

    # For a task that takes over another program's runs: the keys that may change on resuming, silently or with a
    # warning; the file that marks such a run, whose folder this may share; and whether it can do without W&B.
    free_keys: ClassVar[tuple[str, ...]] = FREE_KEYS
    adjustable_keys: ClassVar[tuple[str, ...]] = ()
    foreign_run_marker: ClassVar[str | None] = None
    wandb_is_optional: ClassVar[bool] = False

    trained: Weights
    frozen: Weights = MappingProxyType({})  # Loaded anew at each start, as a LoRA base or a reference model is.
    # Saved, and not trained. See `after_step`.
    buffers: Weights = MappingProxyType({})

    unit: Literal["tokens", "examples"] = "examples"  # In which targets and speed are counted.
    scores: tuple[str, ...] = ()  # What `loss` measures beside the loss when it validates.
    whole_batch = False  # Whether examples affect each other, so that the batch is best left in one piece.
    gradient_cache = False  # Whether `encode` runs by micro-batch, and `loss` on what it made of the whole batch.
    noise_batch_size: int | None = None  # If the gradient's noise is wanted, the micro-batch to estimate it from.

    # Whether a step's examples are packed into the first rows of its batch. The micro-batches after those are skipped.
    packs = False
    surveys = False  # Whether `loss` needs figures of the whole step. See `survey`.

    # For the planner.
    fill = 1.0  # If it packs, the share of a batch's rows that hold something, on average.
    tokens_per_example: int  # How often an example uses the average weight.
    flops_per_example: float  # Forward and backward, without rematerialisation.
    title: str  # What `plan` calls the model.
    num_experts = 0  # In a layer. The `expert` axis must divide them.
    splits_sequences = False  # Whether it can use the `context` axis.
    seq_len: int | None = None  # For text.
    image_size: int | None = None  # For images and video.
    memory_advice: str  # What to change if a step does not fit. See `not_yet_done`.

    @classmethod
    @abc.abstractmethod
    def abstract(cls, config: Any, loader: ModelLoader) -> "Task":
        """From the config alone, with the choices that a run on an accelerator would make. It reads no data."""

    @classmethod
    @abc.abstractmethod
    def prepare(cls, config: Any, loader: ModelLoader, run: RunFolder | None, scan: bool) -> "RunSetup":
        """Opens the model and the data, and makes every choice that the config leaves open.

        `run` is where it will train, unless that is to be overwritten. `scan` is the default for `compute.scan`.
        """

    @classmethod
    def with_implied_settings(cls, config: Any, loader: ModelLoader) -> Any:
        """With what the model says of the settings that were not given. It is asked before anything else."""
        return config

    @classmethod
    def find_run(cls, config: Any, out: str | Path | None) -> RunFolder:
        if out is None:
            raise InputError("The run needs a folder.", "Add --out runs/NAME")
        return open_run(out)

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike) -> Arrays:
        """These weights as they are before the first step."""
        new = {name: spec for name, spec in weights.items() if self.model.lacks(name)}
        stored = {name: spec for name, spec in weights.items() if name not in new}
        return initialise(new, mesh, self.config.seed) | (self.model.load(stored, mesh, dtype) if stored else {})

    @property
    def identity(self) -> Any:
        """All that `loss` reads beside its arguments. If a task gives this, its compiled step is kept untraced."""
        return None

    @abc.abstractmethod
    def blank(self, num_examples: int) -> HostBatch:
        """Examples that count for nothing, to pad a batch with. They also give a batch's shapes."""

    def count(self, batch: Arrays) -> jax.Array:
        """The number of targets, which the loss is a mean over."""
        return batch["mask"].sum()

    def used_rows(self, batch: Arrays) -> jax.Array:
        """Only for a task that `packs`: whether each row holds anything."""
        raise NotImplementedError

    def survey(self, weights: Arrays, batch: Arrays, execution: Execution) -> Arrays:
        """Only for one that `packs` and `surveys`. In training, `loss` finds the whole step's sums in its batch."""
        raise NotImplementedError

    def origin(self) -> dict[str, str]:
        """Fingerprints of the models that it starts from."""
        return self.model.origin()

    def encode(self, weights: Arrays, batch: Arrays, training: bool, execution: Execution) -> Arrays:
        """Only for a task with a `gradient_cache`."""
        return batch

    @abc.abstractmethod
    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> Arrays:
        """`loss` and any other terms, each summed over targets and times `scale`. Validation passes no key."""

    def after_step(self, buffers: Arrays, terms: Arrays, num_steps: jax.Array) -> tuple[Arrays, Arrays]:
        """The new buffers, and the terms to log, from the terms of the whole step.

        If there is a term of a buffer's name, the buffer is that term's running mean.
        """
        # The first measurements count equally, so nothing is left of the values that the buffers began with.
        pace = jnp.maximum(_BUFFER_RATE, 1 / num_steps.astype(jnp.float32))
        means = {name: each + pace * (terms[name] - each) for name, each in buffers.items() if name in terms}
        return buffers | means, {name: each for name, each in terms.items() if name not in buffers}

    def attention_kernel(self, hardware: Hardware, dtype: str) -> AttentionKernel:
        return choose_encoder_kernel(self.config.compute.attention, hardware, dtype, self.model.head_dims)

    def encoder_size(self, platform: str) -> tuple[int, int]:
        """The parameters and bytes of a text encoder that each host runs over the data, and frees before training."""
        return 0, 0

    @abc.abstractmethod
    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        """An estimate for a device that holds `num_examples`."""

    def copied_bytes(self, mesh: MeshShape, dtype: str, platform: str) -> int:
        """The copies of one layer's weights that a device works on, where they are large."""
        return 0

    def generating_bytes(self, mesh: MeshShape, dtype: str, platform: str) -> int:
        """What a device holds between steps to sample replies: the engine's cache, and any copy of the weights."""
        return 0

    @abc.abstractmethod
    def summed_values(self, remat: Remat) -> int:
        """How many activations of an example are summed over the `model` axis, forward and backward."""

    def exchanged_values(self, mesh: MeshShape, remat: Remat) -> dict[str, int]:
        """For `expert` and `context`, the activations of an example that a device sends, forward and backward."""
        return {}

    def with_lr_scale(self, prefix: str, scale: float | None) -> Weights:
        """The trained weights, of which those under this prefix learn at `scale` times the rate."""
        return {
            name: dataclasses.replace(spec, copies=Copies(pace=scale)) if scale and name.startswith(prefix) else spec
            for name, spec in self.trained.items()
        }

    @property
    def micro_batches_matter(self) -> bool:
        return self.whole_batch and not self.gradient_cache

    @property
    def num_parameters(self) -> int:
        weights = {**self.trained, **self.frozen, **self.buffers}
        return sum(spec.size for name, spec in weights.items() if not is_statistic(name))

    @property
    def num_active_parameters(self) -> int:
        """Without the experts that a token does not choose."""
        return self.num_parameters
