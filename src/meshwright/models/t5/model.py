"""The encoder of T5 (Raffel et al. 2020), in its first form and in the gated one of v1.1 and Flan."""

from typing import Annotated, Literal, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int
from pydantic import BaseModel, ConfigDict, Field

from meshwright.kernels.relative import both_ways
from meshwright.nn.encoder import Dropout, EncoderBlock
from meshwright.nn.linear import linear
from meshwright.nn.norm import Norm
from meshwright.nn.sublayers import Hidden
from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis, Execution

Size = Annotated[int, Field(ge=1, le=2**20)]


class T5Config(BaseModel):
    """The keys of transformers' config.json, with its defaults."""

    model_config = ConfigDict(frozen=True)

    vocab_size: Size = 32128
    d_model: Size = 512
    d_kv: Size = 64
    d_ff: Size = 2048
    num_layers: Annotated[int, Field(ge=1, le=256)] = 6
    num_heads: Size = 8
    relative_attention_num_buckets: Annotated[int, Field(ge=4, le=1024)] = 32
    relative_attention_max_distance: Size = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: Literal["relu", "gated-gelu"] = "relu"


def _norm(config: T5Config) -> Norm:
    return Norm.blueprint(Axis("features", config.d_model), "rms", config.layer_norm_epsilon, bias=False, scalar=False)


def _block(config: T5Config) -> EncoderBlock:
    embed = Axis("embed", config.d_model)
    heads = Axis("heads", config.num_heads, config.d_kv)
    mlp = Axis("mlp", config.d_ff)
    gated = config.feed_forward_proj == "gated-gelu"
    return EncoderBlock(
        attention_norm=_norm(config),
        query=linear(embed, heads, bias=False),
        key=linear(embed, heads, bias=False),
        value=linear(embed, heads, bias=False),
        out=linear(heads, embed, bias=False),
        mlp_norm=_norm(config),
        gate=linear(embed, mlp, bias=False) if gated else None,
        up=linear(embed, mlp, bias=False),
        down=linear(mlp, embed, bias=False),
        activation="gelu_tanh" if gated else "relu",
        scale=1,
    )


@module
class T5Encoder:
    embedding: Float[Array, "vocab width"]
    offsets: Float[Array, "buckets heads"]
    blocks: list[EncoderBlock]
    final_norm: Norm
    config: T5Config = static()

    @classmethod
    def blueprint(cls, config: T5Config) -> Self:
        return cls(
            weight(Axis("vocab", config.vocab_size), Axis("embed", config.d_model), table=True),
            weight(
                Axis("positions", config.relative_attention_num_buckets), Axis("heads", config.num_heads), table=True
            ),
            [_block(config)] * config.num_layers,
            _norm(config),
            config,
        )

    def __call__(
        self, tokens: Int[Array, "batch seq"], present: Bool[Array, "batch seq"], execution: Execution
    ) -> Hidden:
        x = execution.constrain(self.embedding[tokens].astype(execution.dtype), "batch", "seq", "embed")
        bias = both_ways(self.offsets, tokens.shape[1], self.config.relative_attention_max_distance)
        for block in self.blocks:
            x = block(x, (present, bias), Dropout(), execution)
        return self.final_norm(x).astype(jnp.float32)
