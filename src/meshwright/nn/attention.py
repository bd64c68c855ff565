"""Causal self-attention with grouped queries: the usual `Mixer`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from meshwright.kernels.attention import attend, paged
from meshwright.kernels.attention.paged import KvCache, Paging
from meshwright.kernels.attention.plain import Pattern
from meshwright.nn.norm import Norm
from meshwright.nn.rotary import Rotary
from meshwright.nn.sublayers import Auxiliary, Costs, Hidden, Positions, ResidualStream, per_shard
from meshwright.nn.weights import weight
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
        return weights

    def cache(self, num_pages: int, execution: Execution) -> KvCache:
        axes = Axis("pages", num_pages), Axis("heads", self.num_kv_heads), Axis("dim", self.head_dim)
        return KvCache._make(each and weight(*each) for each in paged.cache_axes(*axes, execution))

    def costs(self, hidden_size: int, seq_len: int, model_shards: int) -> Costs:
        heads = per_shard(self.num_heads, model_shards)
        kv_heads = per_shard(self.num_kv_heads, model_shards)
        visible_keys = int(np.minimum(np.arange(1, seq_len + 1), self.window or seq_len).sum())
        return Costs(
            activations=hidden_size + 2 * self.head_dim * (heads + kv_heads),
            multiply_adds=2 * visible_keys * self.num_heads * self.head_dim,
            tpu_padding=3 * heads * (-self.head_dim % 128),
        )

    @jax.named_scope("attention")
    def __call__(
        self, weights: Mapping[str, Any], x: Hidden, positions: Positions, cache: KvCache | None, execution: Execution
    ) -> tuple[Hidden, KvCache | None, Auxiliary]:
        batch, seq, _ = x.shape
        query = weights["query"](x, execution).reshape(batch, seq, -1, self.head_dim)
        key = weights["key"](x, execution).reshape(batch, seq, -1, self.head_dim)
        value = weights["value"](x, execution).reshape(batch, seq, -1, self.head_dim)
        if self.query_key_norm:
            query = _normalised(query, weights["query_norm"])
            key = _normalised(key, weights["key_norm"])
        if self.rotary:
            query = self.rotary(query, positions.angles[self.rotary])
            key = self.rotary(key, positions.angles[self.rotary])
        query *= self.scale or self.head_dim**-0.5
        if self.query_growth:
            rate, length = self.query_growth
            growth = 1 + rate * jnp.log1p((positions.ids // length).astype(jnp.float32))
            query *= growth[:, :, None, None].astype(query.dtype)

        pattern = Pattern(self.window, self.soft_cap)
        sequences = positions.sequences
        if isinstance(sequences, Paging):
            assert cache is not None
            mixed, cache = paged.attend(
                query[0], key[0], value[0], cache, sequences, pattern, execution, positions.bias
            )
        else:
            mixed = attend(query, key, value, sequences, pattern, execution, positions.bias)
        output = weights["output"](mixed.reshape(batch, seq, -1), execution)
        return checkpoint_name(output, "attention"), cache, {}


def _normalised(x: Float[Array, "batch seq heads dim"], norm: Norm) -> Float[Array, "batch seq heads dim"]:
    """Over one head or over all, whichever the norm is as wide as."""
    vectors = checkpoint_name(x, "attention").reshape(*x.shape[:2], -1, max(norm.weight.shape[-1], x.shape[-1]))
    return norm(vectors).reshape(x.shape)
