"""A tensor whose shape is known before its values are read, because a GGUF file lists every shape first."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class GgufTensor:
    shape: tuple[int, ...]  # A matrix has its outputs first.
    read: Callable[[], np.ndarray]
    # How coarsely it may be stored: `exact` stays in float32, and a `table` keeps at least 8 bits.
    kind: Literal["matrix", "table", "exact"]

    def changed(self, change: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...] | None = None) -> "GgufTensor":
        return dataclasses.replace(self, shape=shape or self.shape, read=lambda: change(self.read()))

    def reshaped(self, *shape: int) -> "GgufTensor":
        return self.changed(lambda values: values.reshape(shape), shape)

    def transposed(self) -> "GgufTensor":
        *leading, rows, columns = self.shape
        return self.changed(lambda values: values.swapaxes(-1, -2), (*leading, columns, rows))

    def reordered(self, order: np.ndarray, axis: int = 0) -> "GgufTensor":
        return self.changed(lambda values: values.take(order, axis))


def joined(*parts: GgufTensor, num_turns: int = 1) -> GgufTensor:
    """Along the outputs. With `num_turns`, each part is cut into that many runs, and the parts' runs alternate."""
    inputs = parts[0].shape[1:]
    shape = (sum(part.shape[0] for part in parts), *inputs)

    def read() -> np.ndarray:
        runs = [part.read().reshape(num_turns, -1, *inputs) for part in parts]
        return np.concatenate(runs, axis=1).reshape(shape)

    return GgufTensor(shape, read, parts[0].kind)
