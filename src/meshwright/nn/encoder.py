"""The pre-norm transformer block in which every token sees every other, as in ViT, VATT and T5's encoder."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from meshwright.kernels.attention.bidirectional import attend_all
from meshwright.nn.linear import Linear
from meshwright.nn.mlp import ACTIVATIONS, Activation
from meshwright.nn.norm import Norm
from meshwright.nn.sublayers import Hidden
from meshwright.nn.weights import module, static
from meshwright.parallel.sharding import Execution


@module
class Dropout:
    """Each example has a key of its own, so no mesh or micro-batch changes what it loses."""

    keys: Key[Array, " batch"] | None = None
    rate: float = static(default=0.0)

    def at(self, place: int) -> "Dropout":
        if self.keys is None:
            return self
        return Dropout(jax.vmap(jax.random.fold_in, (0, None))(self.keys, place), self.rate)

    def __call__(self, x: Hidden) -> Hidden:
        if self.keys is None:
            return x
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.rate, x.shape[1:]))(self.keys)
        return jnp.where(kept, x / (1 - self.rate), 0)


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

    def __call__(
        self, x: Hidden, mask: AttentionMask, dropout: Dropout, execution: Execution, first_only: bool = False
    ) -> Float[Array, "batch queries embed"]:
        """With `first_only` it gives the first token alone, which is all that a classifier reads of its last block."""
        present, bias = mask
        queries = slice(1 if first_only else None)
        normed = self.attention_norm(x)
        attended = attend_all(
            self.query(normed[:, queries], execution),
            self.key(normed, execution),
            self.value(normed, execution),
            self.query.axes[1].units,
            present,
            None if bias is None else bias[:, queries],
            scale=self.scale,
        )
        x = x[:, queries] + dropout.at(0)(self.out(attended, execution))

        def mlp(x: jax.Array) -> jax.Array:
            activate = ACTIVATIONS[self.activation]
            normed = self.mlp_norm(x)
            up = self.up(normed, execution)
            return self.down(activate(self.gate(normed, execution)) * up if self.gate else activate(up), execution)

        return x + dropout.at(1)((jax.checkpoint(mlp) if execution.remat == "mlp" else mlp)(x))
