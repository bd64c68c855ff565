"""Reads the quantised tensors that some models are published in, as the floats that they stand for.

FP8 (DeepSeek-V3) has a float scale for each block of a matrix. MXFP4 (gpt-oss) has a power of two for each 32 inputs.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from meshwright.errors import InputError
from meshwright.store.safetensors_files import FLOATS, MISMATCH, StoredTensor

_FP8_VALUES = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
_FP4_VALUES = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4_VALUES, 16), np.repeat(_FP4_VALUES, 16)], axis=1)  # By byte; the low half first.
_MX_GROUP = 32


class Quantisation(NamedTuple):
    method: str
    block: Sequence[int] | None  # Of FP8, the outputs and inputs that share a scale. Without it, all do.

    @classmethod
    def of(cls, config: Mapping[str, Any], place: str) -> Self | None:
        settings = config.get("quantization_config")
        if not settings:
            return None
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        if method not in ("fp8", "mxfp4"):
            raise InputError(
                f"{place}: the weights are quantised{f' by {method}' if method else ''}.",
                "Use a release of this model that is unquantised, or in FP8 or MXFP4.",
            )
        block = settings.get("weight_block_size", [128, 128])
        is_pair = isinstance(block, list) and len(block) == 2 and all(type(each) is int and each > 0 for each in block)
        if not (block is None or is_pair):
            raise InputError(f"{place}: weight_block_size is {block!r}.", "It should be two positive numbers.")
        return cls(method, block)


@lru_cache(maxsize=4)
def _offsets(file: Path, changed_ns: int) -> dict[str, int]:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    return {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items() if name != "__metadata__"}


def _bytes_of(tensor: StoredTensor) -> np.ndarray:
    """safetensors cannot give NumPy a float of 8 bits. It has checked the header by now."""
    offset = _offsets(tensor.file, tensor.file.stat().st_mtime_ns)[tensor.name]
    return np.memmap(tensor.file, np.uint8, "r", offset, tensor.shape)


def _whole(index: Sequence[slice], num_axes: int) -> tuple[slice, ...]:
    return (*index, *[slice(None)] * (num_axes - len(index)))


@dataclass(frozen=True)
class _Fp8Tensor(StoredTensor):
    scales: StoredTensor
    block: tuple[int, ...]  # For each axis.

    def read(self, index: Sequence[slice]) -> np.ndarray:
        index = _whole(index, len(self.shape))
        grid = [-(-size // length) for size, length in zip(self.shape, self.block, strict=True)]
        scales = self.scales.read(()).astype(np.float32).reshape(grid)
        for axis, (size, part, length) in enumerate(zip(self.shape, index, self.block, strict=True)):
            scales = scales.take(np.arange(size)[part] // length, axis)
        return _FP8_VALUES[_bytes_of(self)[index]] * scales


@dataclass(frozen=True)
class _Mxfp4Tensor(StoredTensor):
    """`[experts, inputs, outputs]`, from pairs that are stored as `[experts, outputs, groups, 16]`."""

    pairs: StoredTensor
    exponents: StoredTensor

    def read(self, index: Sequence[slice]) -> np.ndarray:
        experts, inputs, outputs = _whole(index, 3)
        pairs, exponents = (_bytes_of(each)[experts, outputs] for each in (self.pairs, self.exponents))
        shape = (*exponents.shape[:2], self.shape[1])
        values = np.empty(shape, jnp.bfloat16)  # It holds every such number exactly.
        for own, own_pairs, own_exponents in zip(values, pairs, exponents, strict=True):
            groups = _FP4_PAIRS[own_pairs].reshape(*own_exponents.shape, _MX_GROUP)
            own[:] = np.ldexp(groups, own_exponents.astype(np.int32)[..., None] - 127).reshape(own.shape)
        return values[..., inputs].swapaxes(1, 2)

    def sample(self) -> bytes:
        return self.read([slice(0, 1), slice(None), slice(0, 4)]).tobytes()


def restored_tensors(stored: Mapping[str, StoredTensor], quantisation: Quantisation) -> dict[str, StoredTensor]:
    """Each quantised tensor and its scales become one tensor, under the name that it has in floats."""
    tensors = dict(stored)

    def scales_for(tensor: StoredTensor, name: str) -> StoredTensor:
        if name not in tensors:
            raise InputError(f"{tensor.file}: {tensor.name} is quantised, and its scales are missing.", MISMATCH)
        return tensors.pop(name)

    for name, tensor in stored.items():
        if quantisation.method == "fp8" and tensor.dtype == "F8_E4M3" and len(tensor.shape) >= 2:
            scales = scales_for(tensor, f"{name}_scale_inv")
            block = (*[1] * (len(tensor.shape) - 2), *(quantisation.block or tensor.shape[-2:]))
            grid = tuple(-(-size // length) for size, length in zip(tensor.shape, block, strict=True))
            fits = scales.shape == grid if quantisation.block else np.prod(scales.shape) == np.prod(grid)
            _require(fits and scales.dtype in FLOATS, tensor, scales)
            tensors[name] = _Fp8Tensor(tensor.file, tensor.name, tensor.shape, "F32", scales, block)
            tensors.pop(name.removesuffix("weight") + "activation_scale", None)  # Activations are not quantised here.
        elif quantisation.method == "mxfp4" and name.endswith("_blocks"):
            plain = name.removesuffix("_blocks")
            scales = scales_for(tensor, f"{plain}_scales")
            fits = len(scales.shape) == 3 and tensor.shape == (*scales.shape, _MX_GROUP // 2)
            _require(fits and tensor.dtype == scales.dtype == "U8", tensor, scales)
            num_experts, num_outputs, num_groups = scales.shape
            shape = (num_experts, num_groups * _MX_GROUP, num_outputs)
            tensors[plain] = _Mxfp4Tensor(tensor.file, tensor.name, shape, "BF16", tensors.pop(name), scales)
    return tensors


def _require(fits: bool, tensor: StoredTensor, scales: StoredTensor) -> None:
    if not fits:
        raise InputError(
            f"{scales.file}: {scales.name} is {scales.dtype} {list(scales.shape)}, "
            f"which does not fit the {tensor.dtype} {list(tensor.shape)} that it scales.",
            MISMATCH,
        )
