"""What the tasks share that weigh whole replies: their rows, and the reference model."""

from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from meshwright.config.language import LanguageConfig
from meshwright.config.load import revised
from meshwright.data.text.replies import RowShape
from meshwright.errors import InputError
from meshwright.kernels.attention.shared import SharedPrefixes
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.model import Decoder
from meshwright.models.loader import ModelLoader
from meshwright.nn.attention import Attention
from meshwright.nn.latent import LatentAttention
from meshwright.nn.weights import Arrays, Weights, fill, named
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Execution, Remat
from meshwright.tasks.next_token.task import NextToken

_REFERENCE = "reference."


def shares_prompts(model: DecoderModel) -> bool:
    """A recurrent layer would have to copy its state for each reply."""
    return all(isinstance(layer.mixer, Attention | LatentAttention) for layer in model.config.layers)


class ReplyTask(NextToken):
    """The reference is the model as the run began. Under LoRA that is the base, with its adapters left out."""

    unit: Literal["tokens", "examples"] = "examples"
    packs = True
    values: ClassVar[tuple[str, ...]]  # The numbers that a batch has for each reply.

    def __init__(self, model: DecoderModel, config: LanguageConfig, rows: RowShape, has_reference: bool) -> None:
        super().__init__(model, config, rows.width)
        self.rows = rows
        self._reference = Decoder.blueprint(
            model.config, scan=bool(config.compute.scan), quantize=config.model.quantize
        )
        own = named(self._reference) if has_reference else {}
        self._reference_names = {name: name if name in self.frozen else _REFERENCE + name for name in own}
        self.frozen = {**self.frozen, **{self._reference_names[name]: spec for name, spec in own.items()}}
        if has_reference:
            self.flops_per_example *= 3 / 2 if config.lora.rank else 4 / 3

    @classmethod
    def with_implied_settings(cls, config: LanguageConfig, loader: ModelLoader) -> LanguageConfig:
        config = super().with_implied_settings(config, loader)
        experts = config.experts
        if experts.balance not in (None, "none") or experts.loss_weight or experts.bias_rate:
            raise InputError(f"The method {cls.method} does not balance experts.", "Leave out experts.*.")
        if config.model.path is None:
            raise InputError(f"The method {cls.method} tunes a trained model.", "Give the config a model.path.")
        return config

    @staticmethod
    def unbalanced(config: LanguageConfig, model: DecoderModel) -> LanguageConfig:
        return revised(config, {"experts.balance": "none"}) if model.config.num_experts else config

    @property
    def identity(self) -> Any:
        return super().identity and (super().identity, self.rows)

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike) -> Arrays:
        plain = super().load({name.removeprefix(_REFERENCE): spec for name, spec in weights.items()}, mesh, dtype)
        return {name: plain[name.removeprefix(_REFERENCE)] for name in weights}

    def blank(self, num_examples: int) -> HostBatch:
        return self.rows.blank(num_examples, self.values)

    def used_rows(self, batch: Arrays) -> jax.Array:
        return batch["filled"][..., 0] > 0

    def count(self, batch: Arrays) -> jax.Array:
        return batch["filled"].sum()

    def policy_logprobs(
        self, weights: Arrays, batch: Arrays, key: jax.Array | None, execution: Execution, temperature: float = 1.0
    ) -> Float[Array, "batch seq"]:
        model, key = self.policy(weights, key)
        return self._logprobs(model, batch, key, execution, temperature)

    def reference_logprobs(
        self, weights: Arrays, batch: Arrays, execution: Execution, temperature: float = 1.0
    ) -> Float[Array, "batch seq"]:
        model = fill(self._reference, {name: weights[held] for name, held in self._reference_names.items()})
        return self._logprobs(model, batch, None, execution, temperature)

    def _logprobs(
        self, model: Decoder, batch: Arrays, key: jax.Array | None, execution: Execution, temperature: float
    ) -> jax.Array:
        """Of each target, and 0 where there is none."""
        segments: Any = batch["segments"]
        if self.rows.spread > 1:
            segments = SharedPrefixes(segments, batch["sources"], batch["places"])
        dropout = self.config.dropout
        hidden, _ = model(
            batch["tokens"], execution, positions=batch["positions"], segments=segments, dropout=dropout, key=key
        )
        return model.head.log_probabilities(hidden, batch["targets"], execution, temperature) * batch["mask"]

    def by_reply(self, values: Float[Array, "batch seq"], batch: Arrays) -> Float[Array, "batch slots"]:
        """Sums over each reply's tokens."""
        return jnp.where(self._is_in_slot(batch), values[:, :, None], 0).sum(1)

    def by_token(self, values: Float[Array, "batch slots"], batch: Arrays) -> Float[Array, "batch seq"]:
        """Gives each token its reply's value."""
        return jnp.where(self._is_in_slot(batch), values[:, None], 0).sum(2)

    def _is_in_slot(self, batch: Arrays) -> jax.Array:
        return batch["slots"][:, :, None] == jnp.arange(self.rows.num_slots)[None, None]

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        """With the queries, keys, values and outputs of the spread rows."""
        widths = [2 * each.head_dim * (each.num_heads + each.num_kv_heads) for each in self.model.config.attentions]
        kept = max(widths, default=0) if remat == "full" else sum(widths)
        repeats = num_examples * self.rows.width * (self.rows.spread - 1) // (mesh.context * mesh.model)
        own = super().activation_bytes(num_examples, mesh, remat, dtype, platform)
        return own + repeats * kept * jnp.dtype(dtype).itemsize
