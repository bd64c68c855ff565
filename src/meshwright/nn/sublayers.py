"""What a decoder layer is made of: a mixer, in which tokens see each other, and a feed-forward, in which they do not.

Each is a frozen, hashable *spec*, which holds sizes and no arrays. It describes its weights, its cache and its costs,
and computes with the weights that it is handed. The loop, the planner and the engine know no more of a layer.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, Int

from meshwright.kernels.attention.paged import Paging
from meshwright.kernels.attention.shared import SharedPrefixes
from meshwright.kernels.relative import DistanceBias
from meshwright.nn.linear import Linear
from meshwright.nn.norm import Norm
from meshwright.nn.rotary import Angles, Rotary
from meshwright.parallel.sharding import Axis, Execution

Hidden = Float[Array, "batch seq embed"]
Segments = Int[Array, "batch seq"] | SharedPrefixes  # Only a model of attention layers alone is given the second.
# Figures for each token, which the decoder sums over its layers. Training logs them all, and adds those whose name
# ends in `_loss` to its loss. A figure with a third axis, such as one over experts, is instead summed over each row's
# tokens and kept by layer: the decoder gives it as `[layers, batch, that axis]`.
Auxiliary = dict[str, Float[Array, "batch seq *experts"]]
# What a mixer keeps of a sequence in the engine: pages of all its tokens, pages of its window, or one recurrent state.
Keeps = Literal["all", "window", "state"]


@dataclass(frozen=True)
class ResidualStream:
    """Makes the blueprints of the layers that read from the residual stream, and write to it."""

    embed: Axis
    init_std: float
    num_layers: int
    norm: Callable[[Axis], Norm]

    def reader(self, outputs: Axis, bias: bool, experts: tuple[Axis, ...] = ()) -> Linear:
        return Linear.blueprint(self.embed, outputs, bias=bias, std=self.init_std, experts=experts)

    def writer(self, inputs: Axis, bias: bool, experts: tuple[Axis, ...] = ()) -> Linear:
        """These start smaller, so that depth leaves the size of the stream alone."""
        std = self.init_std / (2 * self.num_layers) ** 0.5
        return Linear.blueprint(inputs, self.embed, bias=bias, std=std, experts=experts)


@dataclass(frozen=True)
class Positions:
    """Where the tokens of one call stand. Every layer shares it."""

    ids: Int[Array, "batch seq"]  # Within its own text.
    sequences: Segments | Paging  # Each token's segment in training, or its place in the KV cache.
    angles: Mapping[Rotary, Angles]
    bias: DistanceBias | None
    present: Bool[Array, "batch seq"] | None = None  # Where a row has padding, the tokens that are not that.


class Costs(NamedTuple):
    activations: int  # The values that one token keeps on a device for the backward pass.
    multiply_adds: int = 0  # Of one sequence's forward pass, beyond the products with weights.
    active_share: float = 1.0  # Of the weights, the share that a token is multiplied with.
    tpu_padding: int = 0  # The values that a TPU adds to `activations` to fill its 128 lanes.
    working: int = 0  # The values that a token needs only during this layer's own backward pass.
    traded: int = 0  # The values of a token that the forward pass trades along the `context` axis.


class Mixer(Protocol):
    @property
    def rotary(self) -> Rotary | None:
        """The rotation whose angles it wants in `Positions`."""

    def blueprint(self, stream: ResidualStream) -> dict[str, Any]: ...

    def cache(self, num_pages: int, execution: Execution) -> Any:
        """The blueprint of what it keeps between the engine's steps: so many pages, or states. See `keeps`."""

    def costs(self, hidden_size: int, seq_len: int, model_shards: int) -> Costs: ...

    def __call__(
        self, weights: Mapping[str, Any], x: Hidden, positions: Positions, cache: Any, execution: Execution
    ) -> tuple[Hidden, Any, Auxiliary]:
        """Also gives the new cache. In training there is none."""


class FeedForward(Protocol):
    def blueprint(self, stream: ResidualStream) -> dict[str, Any]: ...

    def costs(self, hidden_size: int, seq_len: int, model_shards: int) -> Costs: ...

    def __call__(self, weights: Mapping[str, Any], x: Hidden, execution: Execution) -> tuple[Hidden, Auxiliary]: ...


def keeps(mixer: Mixer) -> Keeps:
    """A mixer that keeps less than all says so in an attribute of this name."""
    return getattr(mixer, "keeps", "all")


def per_shard(units: int, shards: int) -> int:
    """An axis that does not divide evenly is replicated."""
    return units // shards if units % shards == 0 else units
