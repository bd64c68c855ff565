"""What a decoder layer is made of: a mixer, in which tokens see each other, and a feed-forward, in which they do not.

Each is a frozen, hashable *spec*, which holds sizes and no arrays. It describes its weights, its cache and its costs,
and computes with the weights that it is handed. The loop, the planner and the engine know no more of a layer.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Float, Int

from meshwright.kernels.attention.paged import Paging
from meshwright.kernels.relative import DistanceBias
from meshwright.nn.linear import Linear
from meshwright.nn.norm import Norm
from meshwright.nn.rotary import Angles, Rotary
from meshwright.parallel.sharding import Axis, Execution

Hidden = Float[Array, "batch seq embed"]
# Figures for each token, which the decoder sums over its layers. Training logs them all, and adds those whose name
# ends in `_loss` to its loss.
Auxiliary = dict[str, Float[Array, "batch seq"]]


@dataclass(frozen=True)
class ResidualStream:
    """Makes the blueprints of the layers that read from the residual stream, and write to it."""

    embed: Axis
    init_std: float
    num_layers: int
    norm: Callable[[Axis], Norm]

    def reader(self, outputs: Axis, bias: bool) -> Linear:
        return Linear.blueprint(self.embed, outputs, bias=bias, std=self.init_std)

    def writer(self, inputs: Axis, bias: bool) -> Linear:
        """These start smaller, so that depth leaves the size of the stream alone."""
        return Linear.blueprint(inputs, self.embed, bias=bias, std=self.init_std / (2 * self.num_layers) ** 0.5)


@dataclass(frozen=True)
class Positions:
    """Where the tokens of one call stand. Every layer shares it."""

    ids: Int[Array, "batch seq"]  # Within its own text.
    sequences: Int[Array, "batch seq"] | Paging  # Each token's segment in training, or its place in the KV cache.
    angles: Mapping[Rotary, Angles]
    bias: DistanceBias | None


class Costs(NamedTuple):
    activations: int  # The values that one token keeps on a device for the backward pass.
    multiply_adds: int = 0  # Of one sequence's forward pass, beyond the products with weights.
    active_share: float = 1.0  # Of the weights, the share that a token is multiplied with.
    tpu_padding: int = 0  # The values that a TPU adds to `activations` to fill its 128 lanes.


class Mixer(Protocol):
    @property
    def rotary(self) -> Rotary | None:
        """The rotation whose angles it wants in `Positions`."""

    def blueprint(self, stream: ResidualStream) -> dict[str, Any]: ...

    def cache(self, num_pages: int, execution: Execution) -> Any:
        """The blueprint of what it keeps between the engine's steps."""

    def costs(self, hidden_size: int, seq_len: int, model_shards: int) -> Costs: ...

    def __call__(
        self, weights: Mapping[str, Any], x: Hidden, positions: Positions, cache: Any, execution: Execution
    ) -> tuple[Hidden, Any, Auxiliary]:
        """Also gives the new cache. In training there is none."""


class FeedForward(Protocol):
    def blueprint(self, stream: ResidualStream) -> dict[str, Any]: ...

    def costs(self, hidden_size: int, seq_len: int, model_shards: int) -> Costs: ...

    def __call__(self, weights: Mapping[str, Any], x: Hidden, execution: Execution) -> tuple[Hidden, Auxiliary]: ...


def per_shard(units: int, shards: int) -> int:
    """An axis that does not divide evenly is replicated."""
    return units // shards if units % shards == 0 else units
