"""Reads the float32 variables of a TensorFlow checkpoint, without TensorFlow.

PREFIX.index is a LevelDB table, from each variable's name to its place in one of the files PREFIX.data-I-of-N.
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from google.protobuf import message

from meshwright.errors import InputError
from meshwright.io.protobuf import ProtoField, message_class

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_MAX_INDEX_BYTES = 2**26
_FLOAT32 = 1
_FETCH = "Fetch its .index and .data files again, into one folder."


class Variable(NamedTuple):
    name: str
    shape: tuple[int, ...]
    file: Path
    offset: int
    checksum: int

    def read(self) -> np.ndarray:
        size = 4 * math.prod(self.shape)
        if not self.file.is_file() or self.offset + size > self.file.stat().st_size:
            raise InputError(f"{self.file} is missing, or cut off.", _FETCH)
        with self.file.open("rb") as file:
            file.seek(self.offset)
            content = file.read(size)
        crc = google_crc32c.value(content)
        if ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 != self.checksum:
            raise InputError(f"{self.file} is corrupt: {self.name} fails its checksum.", _FETCH)
        return np.frombuffer(content, "<f4").reshape(self.shape)


@functools.cache
def _entry_class() -> Any:
    """As much of TensorFlow's schema as is needed. The header's first field is the number of files."""
    return message_class(
        {
            "Entry": [
                ProtoField(name="dtype", number=1, type="TYPE_INT32"),
                ProtoField(name="shape", number=2, type_name="Shape"),
                ProtoField(name="shard", number=3, type="TYPE_INT32"),
                ProtoField(name="offset", number=4, type="TYPE_INT64"),
                ProtoField(name="checksum", number=6, type="TYPE_FIXED32"),
            ],
            "Shape": [ProtoField(name="axes", number=2, type_name="Axis", label="LABEL_REPEATED")],
            "Axis": [ProtoField(name="size", number=1, type="TYPE_INT64")],
        }
    )


def _varints(data: bytes, at: int, count: int) -> tuple[list[int], int]:
    """With the place after them."""
    numbers = []
    for _ in range(count):
        length = next(index + 1 for index in range(10) if data[at + index] < 128)
        numbers.append(sum((byte & 127) << 7 * index for index, byte in enumerate(data[at : at + length])))
        at += length
    return numbers, at


def _entries(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Of one block. Each key shares a beginning with the one before."""
    if table[offset + size]:
        raise ValueError("it is compressed")
    block = table[offset : offset + size]
    end = size - 4 - 4 * int.from_bytes(block[-4:], "little")
    key = b""
    at = 0
    while at < end:
        (shared, unshared, length), at = _varints(block, at, 3)
        key = key[:shared] + block[at : at + unshared]
        yield key, block[at + unshared : at + unshared + length]
        at += unshared + length


def read_bundle(index: Path) -> dict[str, Variable]:
    try:
        table = index.read_bytes() if index.stat().st_size <= _MAX_INDEX_BYTES else b""
        if not table.endswith(_MAGIC):
            raise ValueError("it does not end as one")
        (_, _, *of_index), _ = _varints(table, len(table) - _FOOTER_BYTES, 4)
        blocks = dict.fromkeys(tuple(_varints(place, 0, 2)[0]) for _, place in _entries(table, *of_index))
        entries = {
            key.decode(): _entry_class().FromString(value) for each in blocks for key, value in _entries(table, *each)
        }
        num_files = entries.pop("").dtype
    except (ValueError, LookupError, StopIteration, RuntimeError, message.DecodeError) as error:
        raise InputError(f"{index} is not the index of a TensorFlow checkpoint ({error}).", _FETCH) from error
    return {
        name: Variable(
            name,
            tuple(axis.size for axis in entry.shape.axes),
            index.with_suffix(f".data-{entry.shard:05}-of-{num_files:05}"),
            entry.offset,
            entry.checksum,
        )
        for name, entry in entries.items()
        if entry.dtype == _FLOAT32
    }
