"""VATT's transformer: pre-norm blocks in which every token sees every other."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from meshwright.kernels.attention.bidirectional import attend_all
from meshwright.models.coatnet.blocks import layer_norm, linear
from meshwright.models.vatt.config import BackboneShape
from meshwright.nn.linear import Linear
from meshwright.nn.norm import Norm
from meshwright.nn.weights import module, static
from meshwright.parallel.sharding import Axis, Execution

Tokens = Float[Array, "batch seq width"]


@module
class Dropout:
    """Each example has a key of its own, so no mesh or micro-batch changes what it loses."""

    keys: Key[Array, " batch"] | None = None
    rate: float = static(default=0.0)

    def at(self, place: int) -> "Dropout":
        if self.keys is None:
            return self
        return Dropout(jax.vmap(jax.random.fold_in, (0, None))(self.keys, place), self.rate)

    def __call__(self, x: Tokens) -> Tokens:
        if self.keys is None:
            return x
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.rate, x.shape[1:]))(self.keys)
        return jnp.where(kept, x / (1 - self.rate), 0)


class Context(NamedTuple):
    """What text adds to attention."""

    present: Bool[Array, "batch seq"] | None = None
    bias: Float[Array, "heads seq seq"] | None = None


@module
class Block:
    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    num_heads: int = static()

    @classmethod
    def blueprint(cls, shape: BackboneShape) -> Self:
        embed, mlp, gain = Axis("embed", shape.width), Axis("mlp", shape.mlp), (2 * shape.layers) ** -0.5
        heads = Axis("heads", shape.heads, shape.width // shape.heads)
        return cls(
            layer_norm(shape.width),
            linear(embed, heads),
            linear(embed, heads, bias=False),  # The softmax would cancel one.
            linear(embed, heads),
            linear(heads, embed, gain=gain),
            layer_norm(shape.width),
            linear(embed, mlp),
            linear(mlp, embed, gain=gain),
            shape.heads,
        )

    def __call__(self, x: Tokens, context: Context, dropout: Dropout, execution: Execution, last: bool) -> Tokens:
        """Nothing reads the `last` block's other tokens, so it gives only the first."""
        y, wanted = self.attention_norm(x), slice(1 if last else None)
        query, key, value = self.query(y[:, wanted], execution), self.key(y, execution), self.value(y, execution)
        bias = None if context.bias is None else context.bias[:, wanted]
        attended = attend_all(query, key, value, self.num_heads, context.present, bias)
        x = x[:, wanted] + dropout.at(0)(self.out(attended, execution))

        def mlp(x: Tokens) -> Tokens:
            return self.down(jax.nn.gelu(self.up(self.mlp_norm(x), execution)), execution)

        return x + dropout.at(1)((jax.checkpoint(mlp) if execution.remat == "mlp" else mlp)(x))


@functools.partial(jax.jit, static_argnums=(4, 5), inline=True)  # Like blocks are traced once.
def _run(block: Block, x: Tokens, context: Context, dropout: Dropout, execution: Execution, last: bool) -> Tokens:
    call = functools.partial(Block.__call__, execution=execution, last=last)
    return (jax.checkpoint(call) if execution.remat == "full" else call)(block, x, context, dropout)


@module
class Backbone:
    blocks: list[Block]
    norm: Norm

    @classmethod
    def blueprint(cls, shape: BackboneShape) -> Self:
        return cls([Block.blueprint(shape)] * shape.layers, layer_norm(shape.width))

    def __call__(
        self, x: Tokens, context: Context, dropout: Dropout, execution: Execution
    ) -> Float[Array, "batch 1 width"]:
        for index, block in enumerate(self.blocks, 1):
            x = _run(block, x, context, dropout.at(index), execution, index == len(self.blocks))
        return self.norm(x)


def multiply_adds(shape: BackboneShape, length: int) -> int:
    """Of one sequence's forward pass."""
    a_token = shape.width * (4 * shape.width + 2 * shape.mlp + 2 * length)
    return (shape.layers - 1) * length * a_token + 2 * length * shape.width**2 + a_token
