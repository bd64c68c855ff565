"""The `.npz` files of a mesh-transformer-jax checkpoint, read an array at a time. Nothing is unpickled."""

import contextlib
import io
import math
import threading
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import jax.numpy as jnp
import numpy as np

from meshwright.compat.mtj.layout import NUM_FILES
from meshwright.errors import InputError, first_line
from meshwright.io.buckets import names_in, open_binary, reaching

FETCH_AGAIN = "Copy or unpack the checkpoint again."
_MAX_HEADER_BYTES = 2**12
# NumPy parses a header with `ast`, which is not thread-safe in Python 3.11.
_PARSING = threading.Lock()


class ShardArray(NamedTuple):
    file: Path
    member: str
    shape: tuple[int, ...]
    order: str
    dtype: np.dtype
    offset: int
    crc: int

    def read(self) -> np.ndarray:
        with _opened(self.file) as archive:
            if self.crc != archive.getinfo(self.member).CRC:
                raise ValueError("it has changed since it was opened")
            values = np.frombuffer(archive.read(self.member), self.dtype, offset=self.offset)
            return values.reshape(self.shape, order=self.order)  # type: ignore[call-overload]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    with reaching(path):
        try:
            with open_binary(path, _MAX_HEADER_BYTES) as file, zipfile.ZipFile(file) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
            raise InputError(
                f"{path} is cut off or damaged, and not a whole .npz file ({first_line(error)}).", FETCH_AGAIN
            ) from error


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], str, np.dtype]:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    with _PARSING:
        shape, fortran, dtype = read(stream)
    dtype = np.dtype(jnp.bfloat16) if dtype == np.dtype("V2") else dtype  # NumPy has no name for bfloat16.
    if dtype.kind not in "fiu" and dtype != jnp.bfloat16:
        raise ValueError(f"it holds {dtype}, not numbers")
    return shape, "F" if fortran else "C", dtype


def read_shard(folder: Path) -> list[ShardArray]:
    """Every array of a shard in order, from the headers alone."""
    names = names_in(folder)
    found = []
    if not names:
        raise InputError(f"The shard {folder} is missing.", FETCH_AGAIN)
    for path in (folder / f"{number}.npz" for number in range(NUM_FILES)):
        if path.name not in names:
            raise InputError(f"{path} is missing: each shard has {NUM_FILES} files.", FETCH_AGAIN)
        with _opened(path) as archive:
            for index in range(len(archive.namelist())):
                info = archive.getinfo(f"arr_{index}.npy")
                with archive.open(info) as member:
                    stream = io.BytesIO(member.read(_MAX_HEADER_BYTES))
                shape, order, dtype = _header(stream)
                if stream.tell() + math.prod(shape) * dtype.itemsize != info.file_size:
                    raise ValueError(f"{info.filename} is not the size of its shape")
                found.append(ShardArray(path, info.filename, shape, order, dtype, stream.tell(), info.CRC))
    return found
