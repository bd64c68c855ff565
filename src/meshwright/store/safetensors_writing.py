"""Writes weights as safetensors, under the names and in the shapes that a tensor map gives."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from meshwright.errors import InputError
from meshwright.io.files import write_json
from meshwright.store.tensor_map import Tensor

METADATA = {"format": "pt"}
_FILE_BYTES = 10**9


def storable(name: str, array: np.ndarray, dtype: Any) -> np.ndarray:
    # safetensors writes the buffer as it lies, so a transposed view has to be copied into C order.
    with np.errstate(over="ignore"):
        result = np.asarray(array, dtype, order="C")
    if not np.isfinite(result).all():
        raise InputError(f"{name} has values that are not finite in {np.dtype(dtype)}.", "Export with --dtype float32.")
    return result


def write_weights(
    folder: Path,
    tensors: Sequence[Tensor],
    fetch: Callable[[Sequence[str]], Mapping[str, np.ndarray]],
    dtype: Any,
    file_bytes: int = _FILE_BYTES,
) -> None:
    """`fetch` is asked for one tensor's parts at a time, kind by kind, so the whole model is never in memory."""
    written: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / str(len(written)), METADATA)
        written.append(list(pending))
        pending.clear()

    def converted(tensor: Tensor) -> np.ndarray:
        arrays = fetch(tensor.parts)
        if tensor.expert is not None:
            arrays = {part: arrays[part][tensor.expert] for part in tensor.parts}
        joined = tensor.join([arrays[part][tuple(map(slice, tensor.shape_of(part)))] for part in tensor.parts])
        return storable(tensor.name, tensor.as_stored(joined), tensor.dtype or dtype)

    for tensor in tensors:
        num_bytes = math.prod(tensor.stored_shape) * np.dtype(tensor.dtype or dtype).itemsize
        if pending and sum(each.nbytes for each in pending.values()) + num_bytes > file_bytes:
            flush()
        pending[tensor.name] = converted(tensor)
        total_bytes += num_bytes
    flush()

    weight_map: dict[str, str] = {}
    for number, names in enumerate(written):
        suffix = f"-{number + 1:05}-of-{len(written):05}" if len(written) > 1 else ""
        file = (folder / str(number)).rename(folder / f"model{suffix}.safetensors")
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read.
        weight_map.update(dict.fromkeys(names, file.name))
    if len(written) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)
