"""Writes a GGUF file one tensor at a time, each in the type that suits it."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.errors import InputError
from meshwright.io.terminal import counted, progress, warn
from meshwright.models.decoder.gguf.tensor import GgufTensor

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0", "q4_0": "Q4_0"}
_BLOCK = 32  # The weights of a row that share a scale.
_FLOAT16_MAX = float(np.finfo(np.float16).max)
# A block's scale is a float16 too.
_LARGEST = {"F16": _FLOAT16_MAX, "Q8_0": 127 * _FLOAT16_MAX, "Q4_0": 8 * _FLOAT16_MAX}


def write_file(
    path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensor], dtype: str
) -> None:
    import gguf  # Here, so that other commands start without it.

    types = _choose_types(tensors, _TYPES[dtype])
    with contextlib.closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "float32" else f"MOSTLY_{_TYPES[dtype]}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, value_type)
        for name, tensor in tensors.items():
            stored_as = gguf.GGMLQuantizationType[types[name]]
            block_size, block_bytes = gguf.GGML_QUANT_SIZES[stored_as]
            num_bytes = math.prod(tensor.shape) // block_size * block_bytes
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), num_bytes, stored_as)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

        with progress("Writing", len(tensors)) as update:
            for done, (name, tensor) in enumerate(tensors.items()):
                update(done, f"{done:,} of {len(tensors):,} tensors")
                values = np.ascontiguousarray(tensor.read(), np.float32)
                _check_range(name, values, types[name])
                writer.write_tensor_data(gguf.quantize(values, gguf.GGMLQuantizationType[types[name]]))


def _choose_types(tensors: Mapping[str, GgufTensor], wanted: str) -> dict[str, str]:
    by_kind = {"exact": "F32", "table": "Q8_0" if wanted == "Q4_0" else wanted, "matrix": wanted}
    types = {name: by_kind[tensor.kind] for name, tensor in tensors.items()}
    ragged = [name for name, tensor in tensors.items() if types[name].startswith("Q") and tensor.shape[-1] % _BLOCK]
    if ragged:
        warn(f"Kept {counted(len(ragged), 'tensor')} in float16, whose rows do not divide into blocks of {_BLOCK}.")
    return types | dict.fromkeys(ragged, "F16")


def _check_range(name: str, values: np.ndarray, stored_as: str) -> None:
    largest = float(np.maximum(values.max(), -values.min()))
    if not math.isfinite(largest):
        raise InputError(f"{name} has values that are not finite.", "Export a checkpoint from before the run diverged.")
    if largest > _LARGEST.get(stored_as, math.inf):
        what = "float16" if stored_as == "F16" else f"the float16 scales of {stored_as}"
        raise InputError(
            f"{name} has a value of size {largest:.3g}, which overflows {what}.",
            "Export with --dtype bfloat16.",
        )
