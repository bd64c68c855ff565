"""Mixers whose memory of a sequence has a fixed size: LFM2's short convolution, and Qwen's gated DeltaNet."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from meshwright.kernels import delta
from meshwright.kernels.attention.paged import Paging
from meshwright.kernels.attention.shared import SharedPrefixes
from meshwright.kernels.taps import convolve, convolve_step
from meshwright.nn.mlp import ACTIVATIONS, Activation
from meshwright.nn.norm import Norm
from meshwright.nn.sublayers import Auxiliary, Costs, Hidden, Keeps, Positions, ResidualStream, per_shard
from meshwright.nn.weights import exact_weight, module, weight
from meshwright.parallel.sharding import Axis, Execution


@module
class Taps:
    """A causal convolution of each channel apart. Its state is the inputs that it still sees."""

    weight: Float[Array, "taps channels"]
    bias: Float[Array, " channels"] | None

    @classmethod
    def blueprint(cls, num_taps: int, channels: Axis, bias: bool = False) -> Self:
        return cls(weight(Axis("taps", num_taps), channels, std=num_taps**-0.5), weight(channels) if bias else None)

    @staticmethod
    def states(count: int, num_taps: int, channels: Axis) -> Any:
        return weight(Axis("states", count), Axis("taps", num_taps - 1), channels)

    def __call__(
        self, x: Float[Array, "batch seq channels"], positions: Positions, states: Any, execution: Execution
    ) -> tuple[Float[Array, "batch seq channels"], Any]:
        if isinstance(positions.sequences, Paging):
            y, states = convolve_step(x[0], self.weight, states, positions.sequences)
            y = y[None]
        else:
            assert not isinstance(positions.sequences, SharedPrefixes)
            y = convolve(x, self.weight, positions.sequences, execution)
        return y if self.bias is None else y + self.bias.astype(y.dtype)[None, None], states


def _projected(weights: Mapping[str, Any], name: str, x: Hidden, execution: Execution) -> jax.Array:
    return checkpoint_name(weights[name](x, execution), "attention")


@dataclass(frozen=True, kw_only=True)
class ShortConvolution:
    """A convolution with a gate before it and a gate after it."""

    width: int
    num_taps: int
    bias: bool = False

    rotary: ClassVar[None] = None
    keeps: ClassVar[Keeps] = "state"

    def blueprint(self, stream: ResidualStream) -> dict[str, Any]:
        channels = Axis("heads", self.width)
        return {
            **dict.fromkeys(("input_gate", "output_gate", "value"), stream.reader(channels, self.bias)),
            "taps": Taps.blueprint(self.num_taps, channels, self.bias),
            "output": stream.writer(channels, self.bias),
        }

    def cache(self, num_states: int, execution: Execution) -> Any:
        return Taps.states(num_states, self.num_taps, Axis("heads", self.width))

    def costs(self, hidden_size: int, seq_len: int, model_shards: int) -> Costs:
        return Costs(activations=hidden_size + 3 * per_shard(self.width, model_shards))

    @jax.named_scope("short_convolution")
    def __call__(
        self, weights: Mapping[str, Any], x: Hidden, positions: Positions, cache: Any, execution: Execution
    ) -> tuple[Hidden, Any, Auxiliary]:
        gated = _projected(weights, "input_gate", x, execution) * _projected(weights, "value", x, execution)
        mixed, cache = weights["taps"](gated, positions, cache, execution)
        mixed *= _projected(weights, "output_gate", x, execution)
        return _projected(weights, "output", mixed, execution), cache, {}


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """Convolves its queries, keys and values, and mixes them by the gated delta rule. Value heads may share a key."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    num_taps: int
    activation: Activation
    norm_epsilon: float

    rotary: ClassVar[None] = None
    keeps: ClassVar[Keeps] = "state"

    def _value_heads(self, width: int = 1) -> Axis:
        """Those that share a key stay on its device."""
        return Axis("heads", self.num_key_heads, self.num_value_heads // self.num_key_heads * width)

    @property
    def _convolved(self) -> dict[str, Axis]:
        keys = Axis("heads", self.num_key_heads, self.key_dim)
        return {"query": keys, "key": keys, "value": self._value_heads(self.value_dim)}

    def blueprint(self, stream: ResidualStream) -> dict[str, Any]:
        heads = self._value_heads()
        gate = dataclasses.replace(stream.reader(heads, bias=False), stays_plain=True)  # Errors in these would add up.
        return {
            **{name: stream.reader(axis, bias=False) for name, axis in self._convolved.items()},
            **{f"{name}_taps": Taps.blueprint(self.num_taps, axis) for name, axis in self._convolved.items()},
            "strength": gate,
            "decay": gate,
            "decay_bias": exact_weight(heads, mean=-4.0, std=1.0),  # A fresh head remembers some tens of tokens.
            "log_decay_rate": exact_weight(heads, std=1.0),
            "norm": Norm.blueprint(Axis("dim", self.value_dim), "rms", self.norm_epsilon, bias=False, scalar=False),
            "output_gate": stream.reader(self._value_heads(self.value_dim), bias=False),
            "output": stream.writer(self._value_heads(self.value_dim), bias=False),
        }

    def cache(self, num_states: int, execution: Execution) -> Any:
        matrix = Axis("key", self.key_dim), Axis("value", self.value_dim)
        return {
            **{name: Taps.states(num_states, self.num_taps, axis) for name, axis in self._convolved.items()},
            "matrices": exact_weight(Axis("states", num_states), self._value_heads(), *matrix),
        }

    def costs(self, hidden_size: int, seq_len: int, model_shards: int) -> Costs:
        key_heads = per_shard(self.num_key_heads, model_shards)
        heads = key_heads * self.num_value_heads // self.num_key_heads
        chunk = delta.CHUNK_TOKENS
        matrix = self.key_dim * self.value_dim
        in_float32 = heads * (6 * self.key_dim + 3 * self.value_dim + 5 * chunk + matrix // chunk)
        return Costs(
            activations=hidden_size + 2 * key_heads * self.key_dim + 3 * heads * self.value_dim,
            multiply_adds=seq_len
            * self.num_value_heads
            * (3 * matrix + chunk * (3 * self.key_dim + 2 * self.value_dim)),
            working=2 * in_float32,
            traded=2 * heads * (self.key_dim + self.value_dim),
        )

    @jax.named_scope("delta_net")
    def __call__(
        self, weights: Mapping[str, Any], x: Hidden, positions: Positions, cache: Any, execution: Execution
    ) -> tuple[Hidden, Any, Auxiliary]:
        batch, seq, _ = x.shape
        cache = dict(cache or {})

        def convolved(name: str, dim: int) -> jax.Array:
            projected = _projected(weights, name, x, execution)
            y, cache[name] = weights[f"{name}_taps"](projected, positions, cache.get(name), execution)
            return ACTIVATIONS[self.activation](y).reshape(batch, seq, -1, dim)

        def direction(name: str, scale: float) -> jax.Array:
            y = convolved(name, self.key_dim).astype(jnp.float32)
            y *= scale * jax.lax.rsqrt(jnp.square(y).sum(-1, keepdims=True) + 1e-6)
            return jnp.repeat(y.astype(x.dtype), self.num_value_heads // self.num_key_heads, axis=2)

        decay, strength = (
            _projected(weights, name, x, execution).astype(jnp.float32) for name in ("decay", "strength")
        )
        rate = jnp.exp(weights["log_decay_rate"])[None, None]
        tokens = delta.DeltaInputs(
            query=direction("query", self.key_dim**-0.5),
            key=direction("key", 1.0),
            value=convolved("value", self.value_dim),
            log_decay=-(rate * jax.nn.softplus(decay + weights["decay_bias"][None, None]))[..., None],
            strength=jax.nn.sigmoid(strength)[..., None],
        )

        sequences = positions.sequences
        if isinstance(sequences, Paging):
            assert sequences.spans is not None
            step = delta.DeltaInputs(*(each[0] for each in tokens))
            mixed, cache["matrices"] = delta.engine_step(
                step, cache["matrices"], sequences.spans, self._value_heads(), execution
            )
        else:
            assert not isinstance(sequences, SharedPrefixes)
            mixed = checkpoint_name(delta.over_sequences(tokens, sequences, execution), "attention")
            cache = None
        gate = jax.nn.silu(_projected(weights, "output_gate", x, execution))
        return _projected(weights, "output", weights["norm"](mixed).reshape(gate.shape) * gate, execution), cache, {}
