"""Causal self-attention with grouped queries: the usual `Mixer`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from meshwright.kernels.attention import attend, paged
from meshwright.kernels.attention.paged import KvCache, Paging
from meshwright.kernels.attention.plain import Pattern
from meshwright.nn.norm import Norm, unit_rms
from meshwright.nn.rotary import Rotary
from meshwright.nn.sublayers import Auxiliary, Costs, Hidden, Keeps, Positions, ResidualStream, per_shard
from meshwright.nn.weights import exact_weight, weight
from meshwright.parallel.sharding import Axis, Execution


@dataclass(frozen=True, kw_only=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float | None = None  # By default, one over the root of `head_dim`.
    window: int | None = None
    rotary: Rotary | None = None
    soft_cap: float | None = None
    query_key_norm: bool = False
    norm_across_heads: bool = False  # Whether that norm takes all heads as one vector (OLMo 2).
    # With (b, n), a query at position p is scaled by 1 + b log(1 + floor(p / n)), as in Llama 4.
    query_growth: tuple[float, int] | None = None
    query_key_value_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False  # A sigmoid gate on each feature of each head (Qwen3-Next).
    sinks: bool = False  # A learnt score for each head, of a key without a value (gpt-oss).
    value_norm: bool = False  # It goes with `query_key_norm`, and has no scale (Gemma 4).
    keys_as_values: bool = False  # Whether one projection gives both, before their norms.
    # A layer that borrows has no keys and values of its own. It is handed the cache of one that lends, which in
    # training is just that layer's keys and values.
    sharing: Literal["lends", "borrows"] | None = None

    @property
    def keeps(self) -> Keeps:
        return "window" if self.window else "all"

    def blueprint(self, stream: ResidualStream) -> dict[str, Any]:
        heads = Axis("heads", self.num_heads, self.head_dim)
        kv_heads = Axis("heads", self.num_kv_heads, self.head_dim)
        weights: dict[str, Any] = {
            "query": stream.reader(heads, self.query_key_value_bias),
            "key": stream.reader(kv_heads, self.query_key_value_bias),
            "value": stream.reader(kv_heads, self.query_key_value_bias),
            "output": stream.writer(heads, self.output_bias),
        }
        if self.query_key_norm and self.norm_across_heads:
            weights |= {"query_norm": stream.norm(heads), "key_norm": stream.norm(kv_heads)}
        elif self.query_key_norm:
            weights["query_norm"] = weights["key_norm"] = stream.norm(Axis("dim", self.head_dim))
        if self.output_gate:
            weights["output_gate"] = weights["query"]
        if self.sinks:
            weights["sinks"] = exact_weight(Axis("heads", self.num_heads))
        absent = ["key", "value", "key_norm"] if self.sharing == "borrows" else ["value"] * self.keys_as_values
        return {name: part for name, part in weights.items() if name not in absent}

    def cache(self, num_pages: int, execution: Execution) -> KvCache | None:
        if self.sharing == "borrows":
            return None
        axes = Axis("pages", num_pages), Axis("heads", self.num_kv_heads), Axis("dim", self.head_dim)
        return KvCache._make(each and weight(*each) for each in paged.cache_axes(*axes, execution))

    def costs(self, hidden_size: int, seq_len: int, model_shards: int) -> Costs:
        heads = per_shard(self.num_heads, model_shards)
        kv_heads = per_shard(self.num_kv_heads, model_shards)
        return Costs(
            activations=hidden_size + self.head_dim * ((2 + self.output_gate) * heads + 2 * kv_heads),
            multiply_adds=2 * visible_keys(seq_len, self.window) * self.num_heads * self.head_dim,
            tpu_padding=3 * heads * (-self.head_dim % 128),
            traded=2 * self.head_dim * (heads + kv_heads),
        )

    @jax.named_scope("attention")
    def __call__(
        self, weights: Mapping[str, Any], x: Hidden, positions: Positions, cache: Any, execution: Execution
    ) -> tuple[Hidden, Any, Auxiliary]:
        batch, seq, _ = x.shape
        query = weights["query"](x, execution).reshape(batch, seq, -1, self.head_dim)
        query = self._placed(query, weights.get("query_norm"), positions)
        query *= self.scale or self.head_dim**-0.5
        if self.query_growth:
            rate, length = self.query_growth
            growth = 1 + rate * jnp.log1p((positions.ids // length).astype(jnp.float32))
            query *= growth[:, :, None, None].astype(query.dtype)

        pattern = Pattern(self.window, self.soft_cap)
        sequences = positions.sequences
        own = None if self.sharing == "borrows" else self._keys_and_values(weights, x, positions, execution)
        per_head = positions.bias, weights.get("sinks")
        if isinstance(sequences, Paging):
            key, value = (own[0][0], own[1][0]) if own else (None, None)
            mixed, cache = paged.attend(query[0], key, value, cache, sequences, pattern, execution, *per_head)
        else:
            lent = own or cache
            mixed = attend(query, lent[0], lent[1], sequences, pattern, execution, *per_head)
            cache = lent if self.sharing else None
        mixed = mixed.reshape(batch, seq, -1)
        if self.output_gate:
            mixed *= jax.nn.sigmoid(checkpoint_name(weights["output_gate"](x, execution), "attention"))
        return checkpoint_name(weights["output"](mixed, execution), "attention"), cache, {}

    def _keys_and_values(
        self, weights: Mapping[str, Any], x: Hidden, positions: Positions, execution: Execution
    ) -> tuple[jax.Array, jax.Array]:
        key = weights["key"](x, execution).reshape(*x.shape[:2], -1, self.head_dim)
        value = key if self.keys_as_values else weights["value"](x, execution).reshape(key.shape)
        if self.value_norm:
            value = unit_rms(checkpoint_name(value, "attention"), weights["key_norm"].epsilon)
        return self._placed(key, weights.get("key_norm"), positions), value

    def _placed(self, x: jax.Array, norm: Norm | None, positions: Positions) -> jax.Array:
        """Queries or keys, normalised and turned."""
        x = _normalised(x, norm) if norm else x
        return self.rotary(x, positions.angles[self.rotary]) if self.rotary else x


def visible_keys(seq_len: int, window: int | None = None) -> int:
    """Summed over a sequence's queries."""
    return int(np.minimum(np.arange(1, seq_len + 1), window or seq_len).sum())


def _normalised(x: Float[Array, "batch seq heads dim"], norm: Norm) -> Float[Array, "batch seq heads dim"]:
    """Over one head or over all, whichever the norm is as wide as."""
    vectors = checkpoint_name(x, "attention").reshape(*x.shape[:2], -1, max(norm.weight.shape[-1], x.shape[-1]))
    return norm(vectors).reshape(x.shape)
