"""The tensors in a safetensors file, read only when asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from meshwright.errors import InputError

FLOATS = ("F64", "F32", "F16", "BF16")
MISMATCH = "The weights and config.json do not belong together; fetch both again."


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, index: Sequence[slice]) -> np.ndarray:
        """Without an index, all of it."""
        # Opened for each read: while the file is mapped, every page read counts as our memory.
        with safe_open(self.file, "numpy") as file:
            return file.get_slice(self.name)[tuple(index)] if index else file.get_tensor(self.name)

    def sample(self) -> bytes:
        return self.read([slice(max(0, rows // 2 - 2), rows // 2 + 1) for rows in self.shape[:1]]).tobytes()


def headers(path: Path) -> list[StoredTensor]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [
                StoredTensor(path, name, tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()
            ]
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}).",
            "Download it again. In a git clone, run: git lfs pull",
        ) from error
