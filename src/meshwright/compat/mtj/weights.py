"""Reads a mesh-transformer-jax checkpoint as our weights, one at a time, from any number of shards."""

import hashlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, get_args

import numpy as np

from meshwright.compat.mtj.config import MtjArchitecture, MtjNorm, MtjPositions
from meshwright.compat.mtj.layout import Slot, moment_scale, shard_counts, slots
from meshwright.compat.mtj.shards import FETCH_AGAIN, ShardArray, read_shard
from meshwright.errors import InputError
from meshwright.io.buckets import names_in

_READERS = 8


class ShardedState:
    """Checks every file and shape against the config when it is made."""

    def __init__(self, folder: Path, model: MtjArchitecture) -> None:
        first = read_shard(folder / "shard_0")
        num_present = sum(bool(re.fullmatch(r"shard_\d+", name)) for name in names_in(folder))
        # The shapes say how many shards there are, so a missing last one is noticed too.
        form = _form(model, first)
        if form is None:
            raise _mismatch(folder, model, first, num_present)
        self.num_shards, full = form
        if num_present > self.num_shards:
            raise InputError(
                f"{folder} has {num_present} shards, and the config does not match: by it, shard_0 is one of "
                f"{self.num_shards}.",
                "Use the config that the checkpoint was trained with, and remove shards of other checkpoints.",
            )
        with ThreadPoolExecutor(_READERS) as pool:
            shards = [first, *pool.map(read_shard, (folder / f"shard_{each}" for each in range(1, self.num_shards)))]
        for number, shard in enumerate(shards):
            if [each.shape for each in shard] != [each.shape for each in first]:
                raise InputError(f"{folder / f'shard_{number}'} holds other arrays than shard_0.", FETCH_AGAIN)
        stored = dict(zip(slots(model, self.num_shards, full), zip(*shards, strict=True), strict=True))
        self._parts = {(slot.part, slot.leaf.name): (slot, each) for slot, each in stored.items() if slot.leaf}
        steps = [int(each.read()) for each in stored[Slot("step")]]
        if len(set(steps)) > 1:
            raise InputError(f"The shards of {folder} are from different steps: {steps}.", FETCH_AGAIN)
        self.step = steps[0]
        self.adam_count = int(stored[Slot("adam_count")][0].read()) if full else None
        weights = [(slot, parts) for slot, parts in stored.items() if slot.part == "weight"]
        self.fingerprint = hashlib.sha256(
            str([each.crc for _, parts in weights for each in parts]).encode()
        ).hexdigest()
        for slot, parts in weights:
            if slot.leaf and slot.leaf.join == "own":
                _require_equal(slot, parts)

    def read_into(self, target: np.ndarray, name: str, part: str) -> None:
        """`part` is `weight`, `mu` or `nu`. Rows of `target` past the vocabulary are left alone."""
        slot, shards = self._parts[part, name]  # type: ignore[index]
        leaf = slot.leaf
        scale = moment_scale(slot, self.num_shards)
        assert leaf
        target = target.T if leaf.transposed else target
        if leaf.join not in ("rows", "columns"):
            # The copies of a summed bias get equal gradients, so one has the moments of all.
            together = leaf.join == "mean" or (leaf.join == "sum" and part == "weight")
            copies = np.array([each.read().astype(np.float64) for each in shards[: None if together else 1]])
            target[...] = (copies.mean(0) if leaf.join == "mean" else copies.sum(0)) / scale
            return

        def place(number: int) -> None:
            values = shards[number].read()
            index = [slice(size) for size in leaf.shape]
            size = leaf.shape[axis := int(leaf.join == "columns")]
            index[axis] = slice(number * size, (number + 1) * size)
            target[tuple(index)] = values if scale == 1 else values.astype(np.float32) / scale

        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(place, range(self.num_shards)))


def _require_equal(slot: Slot, shards: tuple[ShardArray, ...]) -> None:
    first = shards[0].read()
    for each in shards[1:]:
        if gap := np.abs(each.read().astype(np.float32) - first.astype(np.float32)).max():
            raise InputError(
                f"{each.file}: the layer norms are desynchronised. With layernorm-desync each shard normalises with "
                f"its own weights, and here {slot} differs from shard 0's by up to {gap:.3g}. No unsharded model "
                "computes the same function.",
                "Use a checkpoint that was trained with norm=layernorm, or one whose shards agree.",
            )


def _form(model: MtjArchitecture, shard: list[ShardArray]) -> tuple[int, bool] | None:
    """The number of shards, and whether the optimiser is there, with which the model has these arrays."""
    shapes = [each.shape for each in shard]
    full = bool(shard) and shard[0].shape == ()
    for count in shard_counts(model):
        if (model.n_vocab // count, model.d_model) in shapes and [s.shape for s in slots(model, count, full)] == shapes:
            return count, full
    return None


def _near_configs(model: MtjArchitecture, shard: list[ShardArray], num_shards: int) -> Iterator[dict[str, Any]]:
    """Changes of one key."""
    sizes = sorted({size * times for each in shard for size in each.shape for times in (1, num_shards)})[:32]
    # A layer has 9 or 10 arrays, and three times as many with the optimiser.
    depths = sorted({(len(shard) // times - more) // each for times in (1, 3) for each in (9, 10) for more in (5, 6)})
    choices: dict[str, Any] = {"layers": depths, "d_model": sizes, "n_vocab": sizes, "seq": sizes}
    choices |= {"norm": get_args(MtjNorm), "pe": get_args(MtjPositions)}
    for key, values in choices.items():
        for value in values:
            if value and value != getattr(model, key) and _form(model.model_copy(update={key: value}), shard):
                yield {key: value}


def _mismatch(folder: Path, model: MtjArchitecture, shard: list[ShardArray], num_shards: int) -> InputError:
    expected = slots(model, num_shards, bool(shard) and shard[0].shape == ())
    detail = f"shard_0 holds {len(shard)} arrays, and the config calls for {len(expected)}"
    if len(expected) == len(shard):
        differing = (each for each in zip(expected, shard, strict=True) if each[0].shape != each[1].shape)
        detail = next(
            (
                f"{stored.member} in {stored.file} has the shape {list(stored.shape)}, "
                f"and the config calls for {slot} of {list(slot.shape)}"
                for slot, stored in differing
            ),
            f"{model.n_heads} heads do not divide among {num_shards} shards",
        )
    changes = [f"{key} = {value!r}" for each in _near_configs(model, shard, num_shards) for key, value in each.items()]
    hint = f" The shapes would fit {' or '.join(changes)}." if changes else ""
    return InputError(
        f"The config does not match the weights in {folder}: {detail}.",
        f"Use the config that the checkpoint was trained with.{hint}",
    )
