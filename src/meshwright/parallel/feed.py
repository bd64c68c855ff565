"""Puts batches on the devices ahead of the step that needs them."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np

from meshwright.nn.weights import Arrays
from meshwright.training.step import Program
from meshwright.training.task import HostBatch

T = TypeVar("T")
_DEPTH = 2


def place(
    read: Callable[[np.ndarray], HostBatch], positions: range, program: Program, num_micro_batches: int
) -> Arrays:
    """The examples at `positions`, then blanks. A host reads only those that its own devices hold."""
    shape = (num_micro_batches, program.micro_batch_size)
    grid = np.arange(positions.start, positions.start + shape[0] * shape[1]).reshape(shape)

    @functools.cache
    def columns(start: int | None, stop: int | None) -> HostBatch:
        wanted = grid[:, start:stop].ravel()
        real = wanted[wanted < positions.stop]  # Blanks come last.
        batch, blank = read(real), program.objective.blank(len(wanted) - len(real))
        return {
            name: np.concatenate([batch[name], each]).reshape(shape[0], -1, *each.shape[1:])
            for name, each in blank.items()
        }

    def part(name: str, index: tuple[slice, ...] | None) -> np.ndarray:
        assert index is not None
        return columns(index[1].start, index[1].stop)[name]

    return {
        name: jax.make_array_from_callback(
            (*shape, *each.shape[1:]), program.batch_sharding, functools.partial(part, name)
        )
        for name, each in program.objective.blank(0).items()
    }


def prefetched(make: Callable[[int], T], steps: Iterable[int]) -> Iterator[T]:
    with ThreadPoolExecutor(1, "meshwright-feed") as pool:
        pending: collections.deque[Future[T]] = collections.deque()
        for step in steps:
            pending.append(pool.submit(make, step))
            if len(pending) > _DEPTH:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
