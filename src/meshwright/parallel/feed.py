"""Puts batches on the devices ahead of the step that needs them."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding

T = TypeVar("T")
HostBatch = dict[str, np.ndarray]
_DEPTH = 2


def place(
    read: Callable[[np.ndarray], HostBatch], indices: np.ndarray, sharding: NamedSharding
) -> dict[str, jax.Array]:
    """The examples at `indices`, whose last axis is sharded. A host reads only those that its own devices hold."""
    read_columns = functools.cache(lambda start, stop: read(indices[..., start:stop]))

    def shard(index: Any) -> HostBatch:
        columns = index[indices.ndim - 1]
        return read_columns(columns.start, columns.stop)

    def field(name: str, shape: tuple[int, ...]) -> jax.Array:
        return jax.make_array_from_callback(shape, sharding, lambda index: shard(index)[name])

    first = shard(next(iter(sharding.addressable_devices_indices_map(indices.shape).values())))
    return {name: field(name, indices.shape + each.shape[indices.ndim :]) for name, each in first.items()}


def prefetched(make: Callable[[int], T], steps: Iterable[int]) -> Iterator[T]:
    with ThreadPoolExecutor(1, "meshwright-feed") as pool:
        pending: collections.deque[Future[T]] = collections.deque()
        for step in steps:
            pending.append(pool.submit(make, step))
            if len(pending) > _DEPTH:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
