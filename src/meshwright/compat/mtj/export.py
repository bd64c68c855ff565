"""Writes a checkpoint as mesh-transformer-jax reads it."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from meshwright.compat.mtj.config import MtjArchitecture
from meshwright.compat.mtj.layout import NUM_FILES, Slot, file_places, moment_scale, shard_counts, slots
from meshwright.errors import InputError
from meshwright.io.terminal import progress
from meshwright.models.decoder.hub_export import storable
from meshwright.nn.weights import stacked_name


def check_shards(model: MtjArchitecture, num_shards: int) -> None:
    if num_shards not in (counts := shard_counts(model)):
        raise InputError(
            f"{model.n_heads} heads and a vocabulary of {model.n_vocab:,} do not divide into {num_shards} shards.",
            f"Give --shards one of: {', '.join(map(str, counts))}.",
        )


def _split(slot: Slot, whole: np.ndarray, num_shards: int) -> list[np.ndarray]:
    leaf = slot.leaf
    assert leaf
    whole = whole.T if leaf.transposed else whole
    if (scale := moment_scale(slot, num_shards)) != 1:
        whole = whole * np.float32(scale)
    if leaf.join in ("rows", "columns"):
        axis = int(leaf.join == "columns")
        unpadded = whole[tuple(slice(size * (num_shards if at == axis else 1)) for at, size in enumerate(leaf.shape))]
        return np.split(unpadded, num_shards, axis)
    whole = whole.reshape(leaf.shape)
    if leaf.join == "first":
        # The others stay as they started, which is how the original's resharding tells a norm from a bias.
        unused = np.full_like(whole, slot.part == "weight" and leaf.label[1] == "scale")
        return [whole, *[unused] * (num_shards - 1)]
    return [whole / np.float32(num_shards) if (leaf.join, slot.part) == ("sum", "weight") else whole] * num_shards


def _add(path: Path, member: str, array: np.ndarray) -> None:
    with zipfile.ZipFile(path, "a") as archive:
        with archive.open(member, "w", force_zip64=True) as file:
            np.lib.format.write_array(file, array.view("V2") if array.dtype == jnp.bfloat16 else array)
        # The original takes the arrays in the order of the listing, whatever their names.
        archive.filelist.sort(key=lambda info: (len(info.filename), info.filename))


def write_checkpoint(
    folder: Path,
    model: MtjArchitecture,
    num_shards: int,
    fetch: Callable[[str, str], np.ndarray],
    dtype: Any,
    step: int,
    adam_count: int | None,
) -> None:
    """`fetch(name, part)` gives a weight or a moment, asked for kind by kind. Without `adam_count` it is slim."""
    shards = [folder / f"shard_{number}" for number in range(num_shards)]
    for shard in shards:
        shard.mkdir(parents=True)
        for file in range(NUM_FILES):
            zipfile.ZipFile(shard / f"{file}.npz", "w").close()
    state = slots(model, num_shards, adam_count is not None)
    placed = sorted(
        zip(state, file_places(len(state)), strict=True),
        key=lambda each: (each[0].part, stacked_name((each[0].leaf and each[0].leaf.name) or "")[0]),
    )
    with progress("Writing", len(placed)) as update:
        for done, (slot, (file, member)) in enumerate(placed, 1):
            if slot.leaf is None:
                parts = [np.array(adam_count if slot.part == "adam_count" else step, np.int32)] * num_shards
            elif slot.leaf.name is None:
                parts = [np.zeros(slot.shape, np.float32)] * num_shards
            else:
                parts = _split(slot, fetch(slot.leaf.name, slot.part), num_shards)
            for shard in shards:
                array = parts.pop(0)
                if slot.leaf:
                    array = storable(str(slot), array, dtype if slot.part == "weight" else np.float32).reshape(
                        slot.shape
                    )
                _add(shard / f"{file}.npz", member, array)
            update(done, f"{done:,} of {len(placed):,} arrays")
