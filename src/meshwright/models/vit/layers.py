"""The blueprints of a stack's parts, and attention between two sequences."""

from typing import Self

from jaxtyping import Array, Bool, Float

from meshwright.kernels.attention.bidirectional import attend_all
from meshwright.models.vit.config import StackShape
from meshwright.nn.encoder import ENCODER_ACTIVATIONS, EncoderBlock
from meshwright.nn.linear import Linear, linear
from meshwright.nn.mlp import Activation
from meshwright.nn.norm import Norm
from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis, Execution


def norm(width: int, epsilon: float) -> Norm:
    return Norm.blueprint(Axis("features", width), "layer", epsilon, bias=True, scalar=False)


def block(
    shape: StackShape, *, qkv_bias: bool = True, gated: bool = False, gains: bool = False, causal: bool = False
) -> EncoderBlock:
    embed = Axis("embed", shape.width)
    heads = Axis("heads", shape.heads, shape.width // shape.heads)
    mlp = Axis("mlp", shape.mlp)
    gain = weight(Axis("features", shape.width), mean=1) if gains else None
    return EncoderBlock(
        attention_norm=norm(shape.width, shape.epsilon),
        query=linear(embed, heads, qkv_bias),
        key=linear(embed, heads, qkv_bias),
        value=linear(embed, heads, qkv_bias),
        out=linear(heads, embed),
        mlp_norm=norm(shape.width, shape.epsilon),
        gate=linear(embed, mlp) if gated else None,
        up=linear(embed, mlp),
        down=linear(mlp, embed),
        activation=shape.activation,
        causal=causal,
        attention_gain=gain,
        mlp_gain=gain,
    )


@module
class CrossAttention:
    query: Linear
    key: Linear
    value: Linear
    out: Linear

    @classmethod
    def blueprint(cls, width: int, num_heads: int, qkv_bias: bool = True) -> Self:
        embed = Axis("embed", width)
        heads = Axis("heads", num_heads, width // num_heads)
        reader = linear(embed, heads, qkv_bias)
        return cls(reader, reader, reader, linear(heads, embed))

    def __call__(
        self,
        x: Float[Array, "batch queries width"],
        context: Float[Array, "batch keys width"],
        present: Bool[Array, "batch keys"] | None,
        execution: Execution,
    ) -> Float[Array, "batch queries width"]:
        query = self.query(x, execution)
        key = self.key(context, execution)
        value = self.value(context, execution)
        return self.out(attend_all(query, key, value, self.query.axes[1].units, present), execution)


@module
class ResidualMlp:
    norm: Norm
    up: Linear
    down: Linear
    activation: Activation = static()

    @classmethod
    def blueprint(cls, width: int, inner: int, activation: Activation, epsilon: float) -> Self:
        embed = Axis("embed", width)
        mlp = Axis("mlp", inner)
        return cls(norm(width, epsilon), linear(embed, mlp), linear(mlp, embed), activation)

    def __call__(self, x: Float[Array, "batch seq width"], execution: Execution) -> Float[Array, "batch seq width"]:
        return x + self.down(ENCODER_ACTIVATIONS[self.activation](self.up(self.norm(x), execution)), execution)
