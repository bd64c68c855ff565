"""Writes a checkpoint as mesh-transformer-jax reads it."""

import functools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from meshwright.compat.mtj.config import MtjArchitecture
from meshwright.compat.mtj.layout import NUM_FILES, Slot, file_places, moment_scale, shard_counts, slots
from meshwright.compat.mtj.model import as_mtj
from meshwright.compat.mtj.weight_sources import CheckpointWeights, adam_count, load_moment, step_of
from meshwright.errors import InputError
from meshwright.io.files import write_json
from meshwright.io.terminal import progress, warn
from meshwright.models.decoder.export import host_reader, writing
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.hub_export import storable, write_description
from meshwright.models.decoder.weight_sources import DecoderRunWeights
from meshwright.nn.weights import without_layer
from meshwright.store.export_folder import ExportRequest


def export_mtj(model: DecoderModel, request: ExportRequest) -> None:
    recast = as_mtj(model)
    architecture = recast.architecture
    stored = model.weights
    given = stored.config.mtj if isinstance(stored, DecoderRunWeights) else recast.settings
    if isinstance(stored, CheckpointWeights):
        most_shards = stored.state.num_shards
    else:
        most_shards = given.cores_per_replica if given else 8
    usual_shards = max(count for count in shard_counts(architecture) if count <= most_shards)
    num_shards = usual_shards if request.shards is None else request.shards
    _check_shards(architecture, num_shards)

    config = (given or architecture).model_dump(exclude_none=True) | {"cores_per_replica": num_shards}
    config["tpu_size"] = num_shards * (given.replicas if given else 1)  # So that the batch stays as it is.
    config.setdefault("per_replica_batch", 1)
    step = step_of(stored)

    @functools.lru_cache(1)  # The parts are written one after another, and each reader keeps some weights.
    def reader(part: str) -> Callable[[str], np.ndarray]:
        return host_reader(recast, None if part == "weight" else functools.partial(load_moment, recast.weights, part))

    with writing(model, request, needs_tokenizer=False) as (folder, tokenizer):
        if not request.slim and adam_count(stored) is None:
            warn(f"{model.reference} has no float32 Adam moments, so fresh ones are written. --slim leaves them out.")
        write_description(folder, config, tokenizer)
        count = None if request.slim else adam_count(stored) or 0
        write_checkpoint(
            folder / f"step_{step}", architecture, num_shards, reader, jnp.dtype(request.dtype), step, count
        )
        aux = stored.files.aux if isinstance(stored, CheckpointWeights) else {}
        meta = {"step": step, "checkpoints": [step], "aux": {str(step): aux}, "exported_by": "meshwright"}
        write_json(folder / "meta.json", meta)


def _check_shards(model: MtjArchitecture, num_shards: int) -> None:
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
    reader: Callable[[str], Callable[[str], np.ndarray]],
    dtype: Any,
    step: int,
    adam_count: int | None,
) -> None:
    """`reader(part)(name)` gives a weight or a moment, asked for kind by kind. Without `adam_count` it is slim."""
    shards = [folder / f"shard_{number}" for number in range(num_shards)]
    for shard in shards:
        shard.mkdir(parents=True)
        for file in range(NUM_FILES):
            zipfile.ZipFile(shard / f"{file}.npz", "w").close()
    state = slots(model, num_shards, adam_count is not None)
    placed = sorted(
        zip(state, file_places(len(state)), strict=True),
        key=lambda each: (each[0].part, without_layer((each[0].leaf and each[0].leaf.name) or "")),
    )
    with progress("Writing", len(placed)) as update:
        for done, (slot, (file, member)) in enumerate(placed, 1):
            if slot.leaf is None:
                parts = [np.array(adam_count if slot.part == "adam_count" else step, np.int32)] * num_shards
            elif slot.leaf.name is None:
                parts = [np.zeros(slot.shape, np.float32)] * num_shards
            else:
                parts = _split(slot, reader(slot.part)(slot.leaf.name), num_shards)
            for shard in shards:
                array = parts.pop(0)
                if slot.leaf:
                    array = storable(str(slot), array, dtype if slot.part == "weight" else np.float32).reshape(
                        slot.shape
                    )
                _add(shard / f"{file}.npz", member, array)
            update(done, f"{done:,} of {len(placed):,} arrays")
