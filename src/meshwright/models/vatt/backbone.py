"""VATT's transformer: pre-norm blocks in which every token sees every other."""

import functools
from typing import Self

import jax
from jaxtyping import Array, Float

from meshwright.models.vatt.config import BackboneShape
from meshwright.nn.encoder import AttentionMask, Dropout, EncoderBlock
from meshwright.nn.linear import linear
from meshwright.nn.norm import Norm, layer_norm
from meshwright.nn.sublayers import Hidden
from meshwright.nn.weights import module
from meshwright.parallel.sharding import Axis, Execution


def _block(shape: BackboneShape) -> EncoderBlock:
    embed = Axis("embed", shape.width)
    heads = Axis("heads", shape.heads, shape.width // shape.heads)
    mlp = Axis("mlp", shape.mlp)
    gain = (2 * shape.layers) ** -0.5
    return EncoderBlock(
        attention_norm=layer_norm(shape.width),
        query=linear(embed, heads),
        key=linear(embed, heads, bias=False),  # The softmax would cancel one.
        value=linear(embed, heads),
        out=linear(heads, embed, gain=gain),
        mlp_norm=layer_norm(shape.width),
        gate=None,
        up=linear(embed, mlp),
        down=linear(mlp, embed, gain=gain),
        activation="gelu_tanh",
    )


@functools.partial(jax.jit, static_argnums=(4, 5), inline=True)  # Like blocks are traced once.
def _run(
    block: EncoderBlock, x: Hidden, mask: AttentionMask, dropout: Dropout, execution: Execution, last: bool
) -> Float[Array, "batch queries embed"]:
    call = functools.partial(EncoderBlock.__call__, execution=execution, first_only=last)
    return (jax.checkpoint(call) if execution.remat == "full" else call)(block, x, mask, dropout)


@module
class Backbone:
    blocks: list[EncoderBlock]
    norm: Norm

    @classmethod
    def blueprint(cls, shape: BackboneShape) -> Self:
        return cls([_block(shape)] * shape.layers, layer_norm(shape.width))

    def __call__(
        self, x: Hidden, mask: AttentionMask, dropout: Dropout, execution: Execution
    ) -> Float[Array, "batch 1 width"]:
        for index, block in enumerate(self.blocks, 1):
            x = _run(block, x, mask, dropout.at(index), execution, index == len(self.blocks))
        return self.norm(x)


def multiply_adds(shape: BackboneShape, length: int) -> int:
    """Of one sequence's forward pass."""
    a_token = shape.width * (4 * shape.width + 2 * shape.mlp + 2 * length)
    return (shape.layers - 1) * length * a_token + 2 * length * shape.width**2 + a_token
