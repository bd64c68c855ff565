"""Which tensor of another library's file holds which of our weights, and reading safetensors through that map."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.errors import InputError
from meshwright.nn.weights import Arrays, Weight, Weights, layer_names
from meshwright.parallel.sharding import sharding_for
from meshwright.store.model_files import ModelFiles
from meshwright.store.safetensors_files import FLOATS, MISMATCH, StoredTensor, headers
from meshwright.store.weight_source import WeightSource


@dataclass(frozen=True)
class Tensor:
    """`parts` are our weights, joined along their last axis: whole, or taking turns with `run` elements of the first.

    With an `expert`, the tensor holds only that entry of their first axis, and `shape` leaves that axis out.
    """

    name: str
    parts: tuple[str, ...]
    shape: tuple[int, ...]  # Of one part, in our orientation, without the vocabulary's padding.
    transposed: bool = False
    run: int = 0
    # Its shape in the file, where that differs in more than the order of the axes, as a convolution's does.
    file_shape: tuple[int, ...] | None = None
    widths: tuple[int, ...] = ()  # Of the parts' last axes, where those may differ.
    expert: int | None = None
    dtype: str | None = None  # That it is always written in.

    @property
    def _num_turns(self) -> int:
        return self.shape[-1] // self.run if self.run else 1

    def shape_of(self, part: str) -> tuple[int, ...]:
        return (*self.shape[:-1], self.widths[self.parts.index(part)]) if self.widths else self.shape

    @property
    def joined_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], sum(self.shape_of(part)[-1] for part in self.parts))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.file_shape is not None:
            return self.file_shape
        shape = self.joined_shape
        return tuple(shape[axis] for axis in np.argsort(self._order(len(shape))))

    @property
    def _axes(self) -> tuple[int, ...]:
        return self._order(len(self.stored_shape))

    def _order(self, num_axes: int) -> tuple[int, ...]:
        """The file's axes, in our order. torch's convolutions have outputs, inputs, rows and columns."""
        axes = tuple(range(num_axes))
        if not self.transposed:
            return axes
        if num_axes == 3 and self.file_shape is None:  # A matrix for each expert.
            return 0, 2, 1
        return (2, 3, 1, 0) if num_axes == 4 else axes[::-1]

    def fits(self, stored: StoredTensor) -> bool:
        return stored.dtype in FLOATS and stored.shape == self.stored_shape

    def as_stored(self, joined: np.ndarray) -> np.ndarray:
        in_our_order = [self.stored_shape[axis] for axis in self._axes]
        return joined.reshape(in_our_order).transpose(np.argsort(self._axes).tolist())

    def join(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Our arrays side by side, still in our orientation."""
        if len(arrays) == 1:
            return arrays[0]
        runs = [array.reshape(*array.shape[:-1], self._num_turns, -1) for array in arrays]
        return np.concatenate(runs, axis=-1).reshape(*arrays[0].shape[:-1], -1)

    def split(self, joined: np.ndarray) -> list[np.ndarray]:
        """The inverse of `join`."""
        rows = joined.shape[:-1]
        runs = [self.shape_of(part)[-1] // self._num_turns for part in self.parts]
        pieces = np.split(joined.reshape(*rows, self._num_turns, -1), np.cumsum(runs[:-1], dtype=int), axis=-1)
        return [piece.reshape(*rows, -1) for piece in pieces]

    def read(self, stored: StoredTensor, part: str, index: Sequence[slice]) -> np.ndarray:
        """A slice of one of the `parts`."""
        place = self.parts.index(part)
        *leading, last = index
        runs = [self.shape_of(each)[-1] // self._num_turns for each in self.parts]
        offset = sum(runs[:place])
        first_turn = last.start // runs[place]
        if self.run:
            columns = slice(first_turn * sum(runs), -(-last.stop // runs[place]) * sum(runs))
        else:
            columns = slice(offset + last.start, offset + last.stop)
        joined = (*leading, columns)

        if self.file_shape is not None:
            values = stored.read(()).transpose(self._axes).reshape(self.joined_shape)[joined]
        else:
            values = stored.read([joined[axis] for axis in np.argsort(self._axes)]).transpose(self._axes)
        if not self.run:
            return values
        rows = values.shape[:-1]
        own = values.reshape(*rows, -1, sum(runs))[..., offset : offset + runs[place]].reshape(*rows, -1)
        skipped = first_turn * runs[place]
        return own[..., last.start - skipped : last.stop - skipped]


class SafetensorsWeights(WeightSource):
    """The files are downloaded at first use. Every name and shape is then checked, from their headers."""

    def __init__(
        self,
        files: ModelFiles,
        tensors: Sequence[Tensor],
        *,
        order: Iterable[str],
        not_weights: str,
        plain_name: Callable[[str], str] = str,
    ) -> None:
        """The fingerprint takes our weights in `order`. `not_weights` is a pattern for the tensors that may be left
        over, and `plain_name` gives one spelling for a name that has several.
        """
        self.files = files
        self.checked_early = not files.repository
        self.reference = files.reference
        self._tensors = tensors
        self._order = list(order)
        self._not_weights = not_weights
        self._plain_name = plain_name

    @functools.cached_property
    def stored(self) -> dict[str, StoredTensor]:
        """By plain name."""
        stored: dict[str, StoredTensor] = {}
        for file in self.files.weight_files():
            for tensor in headers(file):
                stored.setdefault(self._plain_name(tensor.name), tensor)
        return self._as_floats(stored)

    def _as_floats(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        return stored

    def _tensor_map(self) -> Sequence[Tensor]:
        return self._tensors

    @functools.cached_property
    def _parts(self) -> dict[str, list[tuple[Tensor, StoredTensor]]]:
        """For each of our weights its tensor, or one for each expert."""
        unused = dict(self.stored)
        parts: dict[str, list[tuple[Tensor, StoredTensor]]] = {}
        for tensor in self._tensor_map():
            stored = unused.pop(self._plain_name(tensor.name), None)
            if stored is None:
                raise InputError(f"{self.files.folder} lacks the tensor {tensor.name}.", MISMATCH)
            if not tensor.fits(stored):
                raise InputError(
                    f"{stored.file}: {stored.name} is {stored.dtype} {list(stored.shape)}, "
                    f"and the config calls for floats of shape {list(tensor.stored_shape)}.",
                    MISMATCH,
                )
            for part in tensor.parts:
                parts.setdefault(part, []).append((tensor, stored))
        self._check_unused(unused)
        return parts

    def _check_unused(self, unused: dict[str, StoredTensor]) -> None:
        for name, stored in unused.items():
            if not re.fullmatch(self._not_weights, name):
                raise InputError(f"{stored.file} holds {stored.name}, for which the config has no place.", MISMATCH)

    @functools.cached_property
    def sample(self) -> bytes:
        """A few rows of every weight, and of a few experts."""
        pieces = (self._parts[name] for name in self._order)
        return b"".join(stored.sample() for each in pieces for _, stored in each[:: max(1, len(each) // 4)])

    def in_bfloat16(self) -> bool:
        return all(stored.dtype == "BF16" for (_, stored), *_ in self._parts.values() if len(stored.shape) > 1)

    def fingerprint(self) -> str:
        return hashlib.sha256(self.sample).hexdigest()

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        return {
            name: jax.make_array_from_callback(
                spec.shape, sharding_for(spec.axes, mesh), functools.partial(self._shard, name, spec, dtype)
            )
            for name, spec in weights.items()
        }

    def on_host(self, weights: Weights) -> dict[str, np.ndarray]:
        arrays = {}
        for name, spec in weights.items():
            pieces = [
                tensor.read(stored, name, [slice(0, size) for size in tensor.shape_of(name)])
                for tensor, stored in self._parts[name]
            ]
            values = pieces[0] if pieces[0].ndim == len(spec.shape) else np.stack(pieces)
            padding = [(0, padded - size) for padded, size in zip(spec.shape, values.shape, strict=True)]
            arrays[name] = values if values.shape == spec.shape else np.pad(values, padding)
        return arrays

    def _shard(self, name: str, spec: Weight, dtype: Any, index: Any) -> np.ndarray:
        spans = [range(*part.indices(size)) for part, size in zip(index, spec.shape, strict=True)]
        shard = np.zeros([len(span) for span in spans], dtype)
        if spec.stacked:
            names = layer_names(name, spec)
            for target, layer in zip(shard, spans[0], strict=True):
                self._read_into(target, names[layer], spans[1:])
        else:
            self._read_into(shard, name, spans)
        return shard

    def _read_into(self, target: np.ndarray, name: str, spans: Sequence[range]) -> None:
        pieces = self._parts[name]
        if pieces[0][0].expert is None:
            self._read_piece(target, name, spans, *pieces[0])
            return
        for own, expert in zip(target, spans[0], strict=True):
            self._read_piece(own, name, spans[1:], *pieces[expert])

    def _read_piece(
        self, target: np.ndarray, name: str, spans: Sequence[range], tensor: Tensor, stored: StoredTensor
    ) -> None:
        shape = tensor.shape_of(name)
        index = [slice(span.start, min(span.stop, size)) for span, size in zip(spans, shape, strict=True)]
        if any(part.start >= part.stop for part in index):
            return  # Nothing here but the vocabulary's padding.
        values = tensor.read(stored, name, index)
        target[tuple(map(slice, values.shape))] = values
