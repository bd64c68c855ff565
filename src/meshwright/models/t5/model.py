"""The encoder of T5 (Raffel et al. 2020), in its first form and in the gated one of v1.1 and Flan."""

import functools
from typing import Annotated, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int
from pydantic import BaseModel, ConfigDict, Field

from meshwright.kernels.attention.bidirectional import attend_all
from meshwright.kernels.relative import both_ways
from meshwright.nn.linear import Linear
from meshwright.nn.norm import Norm
from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis, Execution

Hidden = Float[Array, "batch seq width"]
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


@module
class Block:
    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    mlp_norm: Norm
    gate: Linear | None
    up: Linear
    down: Linear

    @classmethod
    def blueprint(cls, config: T5Config) -> Self:
        embed, heads, mlp = (
            Axis("embed", config.d_model),
            Axis("heads", config.num_heads, config.d_kv),
            Axis("mlp", config.d_ff),
        )
        linear = functools.partial(Linear.blueprint, bias=False, std=0)
        into, up = linear(embed, heads), linear(embed, mlp)
        gate = up if config.feed_forward_proj == "gated-gelu" else None
        return cls(_norm(config), into, into, into, linear(heads, embed), _norm(config), gate, up, linear(mlp, embed))

    def __call__(self, x: Hidden, present: jax.Array, bias: jax.Array, execution: Execution) -> Hidden:
        y = self.attention_norm(x)
        query, key, value = (each(y, execution) for each in (self.query, self.key, self.value))
        x += self.out(attend_all(query, key, value, len(bias), present, bias, scale=1), execution)
        y = self.mlp_norm(x)
        up = self.up(y, execution)
        return x + self.down(jax.nn.gelu(self.gate(y, execution)) * up if self.gate else jax.nn.relu(up), execution)


@module
class T5Encoder:
    embedding: Float[Array, "vocab width"]
    offsets: Float[Array, "buckets heads"]
    blocks: list[Block]
    final_norm: Norm
    config: T5Config = static()

    @classmethod
    def blueprint(cls, config: T5Config) -> Self:
        return cls(
            weight(Axis("vocab", config.vocab_size), Axis("embed", config.d_model)),
            weight(Axis("positions", config.relative_attention_num_buckets), Axis("heads", config.num_heads)),
            [Block.blueprint(config)] * config.num_layers,
            _norm(config),
            config,
        )

    def __call__(
        self, tokens: Int[Array, "batch seq"], present: Bool[Array, "batch seq"], execution: Execution
    ) -> Hidden:
        x = execution.constrain(self.embedding[tokens].astype(execution.dtype), "batch", "seq", "embed")
        bias = both_ways(self.offsets, tokens.shape[1], self.config.relative_attention_max_distance)
        for block in self.blocks:
            x = block(x, present, bias, execution)
        return self.final_norm(x).astype(jnp.float32)
