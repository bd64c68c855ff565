"""The dense multi-layer perceptron, plain or gated: the usual `FeedForward`."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
from jax.ad_checkpoint import checkpoint_name

from meshwright.nn.sublayers import Auxiliary, Costs, Hidden, ResidualStream, per_shard
from meshwright.parallel.sharding import Axis, Execution

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu", "relu"]
ACTIVATIONS: Mapping[Activation, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
}


@dataclass(frozen=True, kw_only=True)
class Mlp:
    size: int
    activation: Activation
    gated: bool = False
    bias: bool = False

    def blueprint(self, stream: ResidualStream) -> dict[str, Any]:
        inner = Axis("mlp", self.size)
        weights = {"up": stream.reader(inner, self.bias), "down": stream.writer(inner, self.bias)}
        if self.gated:
            weights["gate"] = stream.reader(inner, self.bias)
        return weights

    def costs(self, hidden_size: int, seq_len: int, model_shards: int) -> Costs:
        return Costs(activations=per_shard(self.size, model_shards) * (2 if self.gated else 1))

    @jax.named_scope("mlp")
    def __call__(self, weights: Mapping[str, Any], x: Hidden, execution: Execution) -> tuple[Hidden, Auxiliary]:
        activate = ACTIVATIONS[self.activation]
        up = checkpoint_name(weights["up"](x, execution), "mlp")
        inner = activate(checkpoint_name(weights["gate"](x, execution), "mlp")) * up if self.gated else activate(up)
        return checkpoint_name(weights["down"](inner, execution), "mlp"), {}
