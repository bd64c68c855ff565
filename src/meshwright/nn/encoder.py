"""The pre-norm transformer block of every encoder: ViT, DINOv2, CLIP, SigLIP, X-CLIP, VATT and T5's."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from meshwright.kernels.attention.bidirectional import attend_all, attend_fused, can_fuse
from meshwright.nn.linear import Linear
from meshwright.nn.mlp import ACTIVATIONS, Activation
from meshwright.nn.norm import Norm
from meshwright.nn.sublayers import Hidden
from meshwright.nn.weights import module, static
from meshwright.parallel.sharding import Execution


@jax.jit  # An export to ONNX knows this and the next by their names.
def gelu(x: jax.Array) -> jax.Array:
    """JAX's own goes through `erfc`, which a CPU takes much longer over."""
    y = x.astype(jnp.float32)
    return (0.5 * y * (1 + jax.lax.erf(y * 0.5**0.5))).astype(x.dtype)


@jax.jit
def gelu_tanh(x: jax.Array) -> jax.Array:
    return ACTIVATIONS["gelu_tanh"](x)


ENCODER_ACTIVATIONS: Mapping[Activation, Callable[[jax.Array], jax.Array]] = {
    **ACTIVATIONS,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
}


@module
class Dropout:
    """Each example has a key of its own, so no mesh or micro-batch changes what it loses."""

    keys: Key[Array, " batch"] | None = None
    rate: float = static(default=0.0)

    def at(self, place: int) -> "Dropout":
        if self.keys is None:
            return self
        return Dropout(jax.vmap(jax.random.fold_in, (0, None))(self.keys, place), self.rate)

    def repeated(self, count: int) -> "Dropout":
        """For a batch in which each example has become `count` rows."""
        if self.keys is None:
            return self
        return Dropout(jax.vmap(lambda key: jax.random.split(key, count))(self.keys).ravel(), self.rate)

    def __call__(self, x: Hidden) -> Hidden:
        if self.keys is None:
            return x
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.rate, x.shape[1:]))(self.keys)
        return jnp.where(kept, x / (1 - self.rate), 0)


@module
class DropPath:
    """Stochastic depth: a factor for each example, block and branch."""

    factors: Float[Array, "batch ..."]

    def at(self, place: int) -> "DropPath":
        return DropPath(self.factors[:, place])

    def __call__(self, x: Hidden) -> Hidden:
        return x * self.factors[:, None, None].astype(x.dtype)


Dropping = Dropout | DropPath
# Which keys are not padding, and a bias on each score.
AttentionMask = tuple[Bool[Array, "batch seq"] | None, Float[Array, "heads seq seq"] | None]


@module
class EncoderBlock:
    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    mlp_norm: Norm
    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation = static()
    scale: float | None = static(default=None)  # Of the scores. By default, one over the root of a head's width.
    causal: bool = static(default=False)
    attention_gain: Float[Array, " embed"] | None = None  # This and the next are LayerScale's.
    mlp_gain: Float[Array, " embed"] | None = None

    def __call__(
        self, x: Hidden, mask: AttentionMask, dropout: Dropping, execution: Execution, first_only: bool = False
    ) -> Float[Array, "batch queries embed"]:
        """With `first_only` it gives the first token alone, which is all that a classifier reads of its last block."""
        queries = slice(1 if first_only else None)
        attended = self._attend(self.attention_norm(x), queries, mask, execution)
        x = x[:, queries] + dropout.at(0)(scaled(attended, self.attention_gain))

        def mlp(x: jax.Array) -> jax.Array:
            activate = ENCODER_ACTIVATIONS[self.activation]
            normed = self.mlp_norm(x)
            up = self.up(normed, execution)
            return self.down(activate(self.gate(normed, execution)) * up if self.gate else activate(up), execution)

        mixed = (jax.checkpoint(mlp) if execution.remat == "mlp" else mlp)(x)
        return x + dropout.at(1)(scaled(mixed, self.mlp_gain))

    def _attend(self, x: Hidden, queries: slice, mask: AttentionMask, execution: Execution) -> jax.Array:
        present, bias = mask
        query = self.query(x[:, queries], execution)
        key = self.key(x, execution)
        value = self.value(x, execution)
        num_heads = self.query.axes[1].units
        options: Any = {"scale": self.scale, "causal": self.causal}
        if present is None and bias is None and can_fuse(query.shape[1], execution):
            return self.out(attend_fused(query, key, value, num_heads, execution, **options), execution)
        bias = None if bias is None else bias[:, queries]
        return self.out(attend_all(query, key, value, num_heads, present, bias, **options), execution)


def scaled(x: jax.Array, gain: jax.Array | None) -> jax.Array:
    return x if gain is None else x * gain.astype(x.dtype)[None, None]


def run_blocks(
    blocks: Sequence[Any],
    x: Hidden,
    mask: AttentionMask,
    dropouts: Sequence[Dropping],
    execution: Execution,
    first_only: bool = False,
) -> Float[Array, "batch queries embed"]:
    for index, (block, dropout) in enumerate(zip(blocks, dropouts, strict=True), 1):
        x = _run(block, x, mask, dropout, execution, first_only and index == len(blocks))
    return x


@functools.partial(jax.jit, static_argnums=(4, 5), inline=True)  # Like blocks are traced once.
def _run(
    block: Any, x: Hidden, mask: AttentionMask, dropout: Dropping, execution: Execution, first_only: bool
) -> Float[Array, "batch queries embed"]:
    call = functools.partial(type(block).__call__, execution=execution, first_only=first_only)
    return (jax.checkpoint(call) if execution.remat == "full" else call)(block, x, mask, dropout)
