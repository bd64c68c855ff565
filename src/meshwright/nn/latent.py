"""Multi-head latent attention (DeepSeek-V2): every head's key and value are projections of one short vector.

Training expands that vector. The engine caches it as it is, and moves the projections onto the queries and outputs.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshwright.kernels.attention import Pattern, attend, paged
from meshwright.kernels.attention.paged import PAGE_TOKENS, Paging
from meshwright.nn.attention import visible_keys
from meshwright.nn.linear import Linear
from meshwright.nn.norm import Norm
from meshwright.nn.rotary import Rotary
from meshwright.nn.sublayers import Auxiliary, Costs, Hidden, Positions, ResidualStream, per_shard
from meshwright.nn.weights import weight
from meshwright.parallel.sharding import Axis, Execution

_EPSILON = 1e-6  # Of the two inner norms, whatever the model's own is.


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """A key is `key_dim` features from the latent vector, and then a turned part that all heads share."""

    num_heads: int
    query_rank: int | None
    latent_rank: int
    key_dim: int
    value_dim: int
    rotary: Rotary
    scale: float
    bias: bool = False

    @property
    def head_dim(self) -> int:
        """As training's kernels see it, which take queries and values of one width."""
        return max(self.key_dim + self.rotary.width, self.value_dim)

    def blueprint(self, stream: ResidualStream) -> dict[str, Any]:
        def heads(width: int) -> Axis:
            return Axis("heads", self.num_heads, width)

        def expanding(rank: int, width: int) -> Linear:
            return Linear.blueprint(Axis("latent", rank), heads(width), bias=False, std=stream.init_std)

        def norm(rank: int) -> Norm:
            return Norm.blueprint(Axis("latent", rank), "rms", _EPSILON, bias=False, scalar=False)

        query_dim = self.key_dim + self.rotary.width
        weights = {
            "latent": stream.reader(Axis("latent", self.latent_rank + self.rotary.width), self.bias),
            "latent_norm": norm(self.latent_rank),
            "key": dataclasses.replace(expanding(self.latent_rank, self.key_dim), stays_plain=True),
            "value": dataclasses.replace(expanding(self.latent_rank, self.value_dim), stays_plain=True),
            "output": stream.writer(heads(self.value_dim), self.bias),
        }
        if self.query_rank:
            weights["query_latent"] = stream.reader(Axis("latent", self.query_rank), self.bias)
            weights["query_norm"] = norm(self.query_rank)
            weights["query_from_latent"] = expanding(self.query_rank, query_dim)
        else:
            weights["query"] = stream.reader(heads(query_dim), bias=False)
        return weights

    def cache(self, num_pages: int, execution: Execution) -> Any:
        sizes = num_pages, 1, PAGE_TOKENS, self.latent_rank + self.rotary.width
        return weight(*map(Axis, ("pages", "shared", "page", "latent"), sizes))

    def costs(self, hidden_size: int, seq_len: int, model_shards: int) -> Costs:
        heads = per_shard(self.num_heads, model_shards)
        return Costs(
            activations=hidden_size + (self.query_rank or 0) + self.latent_rank + 4 * heads * self.head_dim,
            multiply_adds=visible_keys(seq_len) * self.num_heads * (self.key_dim + self.rotary.width + self.value_dim),
            tpu_padding=3 * heads * (-self.head_dim % 128),
            traded=4 * heads * self.head_dim,
        )

    @jax.named_scope("latent_attention")
    def __call__(
        self, weights: Mapping[str, Any], x: Hidden, positions: Positions, cache: Any, execution: Execution
    ) -> tuple[Hidden, Any, Auxiliary]:
        batch, seq, _ = x.shape
        angles = positions.angles[self.rotary]
        if self.query_rank:
            query = checkpoint_name(weights["query_latent"](x, execution), "attention")
            query = weights["query_from_latent"](weights["query_norm"](query), execution)
        else:
            query = weights["query"](x, execution)
        query = query.reshape(batch, seq, self.num_heads, -1) * self.scale
        query, turned_query = query[..., : self.key_dim], self.rotary(query[..., self.key_dim :], angles)
        both = checkpoint_name(weights["latent"](x, execution), "attention")
        latent = weights["latent_norm"](both[..., : self.latent_rank])
        turned_key = self.rotary(both[:, :, None, self.latent_rank :], angles)

        sequences = positions.sequences
        if isinstance(sequences, Paging):
            query = jnp.concatenate([self._to_latents(query[0], weights["key"]), turned_query[0]], axis=-1)
            cached = jnp.concatenate([latent[0], turned_key[0, :, 0]], axis=-1)
            mixed, cache = paged.attend_latents(query, cached, cache, sequences, execution)
            mixed = self._from_latents(mixed[..., : self.latent_rank], weights["value"])
        else:
            key, value = (
                weights[name](latent, execution).reshape(batch, seq, self.num_heads, -1) for name in ("key", "value")
            )
            key = self._widened(key, jnp.broadcast_to(turned_key, turned_query.shape))
            mixed = attend(
                self._widened(query, turned_query), key, self._widened(value), sequences, Pattern(), execution
            )
            mixed = mixed[..., : self.value_dim]
        return checkpoint_name(weights["output"](mixed.reshape(batch, seq, -1), execution), "attention"), cache, {}

    def _by_head(self, matrix: jax.Array, like: jax.Array) -> jax.Array:
        return matrix.astype(like.dtype).reshape(len(matrix), self.num_heads, -1)

    def _to_latents(self, query: jax.Array, key: Linear) -> jax.Array:
        latents = jnp.einsum("thd,lhd->thl", query, self._by_head(key.merged(), query))
        if bank := key.bank:
            low = jnp.where(bank.mask[:, None], jnp.einsum("thd,rhd->thr", query, self._by_head(bank.up, query)), 0)
            latents += jnp.einsum("thr,rl->thl", low, bank.down)
        return latents

    def _from_latents(self, latents: jax.Array, value: Linear) -> jax.Array:
        values = jnp.einsum("thl,lhd->thd", latents, self._by_head(value.merged(), latents))
        if bank := value.bank:
            low = jnp.where(bank.mask[:, None], jnp.einsum("thl,rl->thr", latents, bank.down), 0)
            values += jnp.einsum("thr,rhd->thd", low, self._by_head(bank.up, latents))
        return values

    def _widened(self, *parts: jax.Array) -> jax.Array:
        joined = jnp.concatenate(parts, axis=-1)
        return jnp.pad(joined, [(0, 0)] * 3 + [(0, self.head_dim - joined.shape[-1])])
