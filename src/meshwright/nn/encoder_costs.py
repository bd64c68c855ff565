"""What stacks of encoder blocks cost for one example, in arithmetic and memory."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from meshwright.kernels.attention.bidirectional import KEPT_SCORES
from meshwright.parallel.sharding import Remat


class StackSizes(Protocol):
    @property
    def layers(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def mlp(self) -> int: ...
    @property
    def heads(self) -> int: ...


class EncoderPass(NamedTuple):
    """An example sends `count` sequences of this length through a stack."""

    shape: StackSizes
    length: int
    count: int = 1  # type: ignore[assignment]
    first_only: bool = False  # Whether the last block gives its first token alone.
    trained: bool = True  # Whether gradients pass through it.

    @property
    def multiply_adds(self) -> int:
        """Of the forward pass."""
        shape = self.shape
        a_token = shape.width * (4 * shape.width + 2 * shape.mlp + 2 * self.length)
        last = 2 * self.length * shape.width**2 + a_token if self.first_only else self.length * a_token
        return self.count * ((shape.layers - 1) * self.length * a_token + last)


def summed_values(passes: Sequence[EncoderPass], remat: Remat) -> int:
    """The activations that are summed over the `model` axis, forward and backward."""
    num_passes = 3 if remat == "full" else 2
    return num_passes * sum(2 * each.shape.layers * each.shape.width * each.length * each.count for each in passes)


def activation_bytes(passes: Sequence[EncoderPass], model_shards: int, remat: Remat, value_bytes: int) -> int:
    """What the backward pass keeps of each layer, and one layer's work."""
    kept = 0
    largest = 0
    for shape, length, count, _, trained in passes:
        scores = 4 * shape.heads * length**2 // model_shards
        attention = value_bytes * length * (4 * shape.width + 4 * shape.width // model_shards)
        attention += scores * (length**2 <= KEPT_SCORES)
        mlp = value_bytes * length * 3 * shape.mlp // model_shards
        layer = {"none": attention + mlp, "mlp": attention, "full": value_bytes * length * shape.width}[remat]
        kept += count * shape.layers * layer * trained
        largest = max(largest, count * (attention + mlp + 3 * scores))
    return kept + largest
