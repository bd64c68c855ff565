"""VATT's transformer: pre-norm blocks in which every token sees every other."""

from typing import Self

from jaxtyping import Array, Float

from meshwright.models.vatt.config import BackboneShape
from meshwright.nn.encoder import AttentionMask, Dropout, EncoderBlock, run_blocks
from meshwright.nn.linear import linear
from meshwright.nn.norm import Norm, layer_norm
from meshwright.nn.sublayers import Hidden
from meshwright.nn.weights import module
from meshwright.parallel.sharding import Axis, Execution


def _block(shape: BackboneShape, exact_gelu: bool) -> EncoderBlock:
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
        activation="gelu" if exact_gelu else "gelu_tanh",
    )


@module
class Backbone:
    blocks: list[EncoderBlock]
    norm: Norm

    @classmethod
    def blueprint(cls, shape: BackboneShape, exact_gelu: bool) -> Self:
        return cls([_block(shape, exact_gelu)] * shape.layers, layer_norm(shape.width))

    def __call__(
        self, x: Hidden, mask: AttentionMask, dropout: Dropout, execution: Execution
    ) -> Float[Array, "batch 1 width"]:
        dropouts = [dropout.at(index + 1) for index in range(len(self.blocks))]
        return self.norm(run_blocks(self.blocks, x, mask, dropouts, execution, first_only=True))
