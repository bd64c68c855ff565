"""TFRecord files of token ids, and the index files that list them, without TensorFlow.

A frame is a 64-bit length, its checksum, the record, and the record's checksum. A record is a
`tf.train.Example` with one list of integers, `text`.
"""

import functools
import io
import itertools
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import google_crc32c
import numpy as np
from google.protobuf import message

from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.buckets import is_url, locate, open_binary, reaching
from meshwright.io.files import read_text
from meshwright.io.protobuf import ProtoField, message_class

MAX_RECORD_BYTES = 2**24
_MAX_INDEX_BYTES = 2**24
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
FRAME_BYTES = _HEADER.size + _FOOTER.size
_FETCH_AGAIN = "Fetch the file again, or write it again with: meshwright tokenize"


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


@functools.cache
def _example_class() -> Any:
    """As much of TensorFlow's schema as is needed. On the wire, a map is a list of entries."""
    return message_class(
        {
            "Example": [ProtoField(name="features", number=1, type_name="Features")],
            "Features": [ProtoField(name="entries", number=1, type_name="Entry", label="LABEL_REPEATED")],
            "Entry": [
                ProtoField(name="key", number=1, type="TYPE_STRING"),
                ProtoField(name="feature", number=2, type_name="Feature"),
            ],
            "Feature": [ProtoField(name="int64_list", number=3, type_name="Int64List")],
            "Int64List": [ProtoField(name="value", number=1, type="TYPE_INT64", label="LABEL_REPEATED")],
        }
    )


def to_record(tokens: Sequence[int]) -> bytes:
    entry = {"key": "text", "feature": {"int64_list": {"value": tokens}}}
    return _example_class()(features={"entries": [entry]}).SerializeToString()


def to_frame(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return length + _FOOTER.pack(_checksum(length)) + record + _FOOTER.pack(_checksum(record))


def to_tokens(record: bytes, vocab_size: int, place: str, account: Account | None = None) -> np.ndarray:
    try:
        features = {entry.key: entry.feature for entry in _example_class().FromString(record).features.entries}
    except message.DecodeError as error:
        raise InputError(f"{place} is not a tf.train.Example.", _FETCH_AGAIN) from error
    if "text" not in features or not features["text"].HasField("int64_list"):
        raise InputError(
            f"{place} has no list of integers named 'text', among {', '.join(map(repr, features)) or 'no features'}.",
            "Write token ids with: meshwright tokenize",
        )
    if account:
        account.close_fields(features, ["text"])
    tokens = np.array(features["text"].int64_list.value, np.int64)
    if (outside := tokens[(tokens < 0) | (tokens >= vocab_size)]).size:
        raise InputError(
            f"{place} holds the token {outside[0]}, and the model's vocabulary runs from 0 to {vocab_size - 1}.",
            "Tokenise with the model's own tokenizer, or correct n_vocab.",
        )
    return tokens


class _Inflating(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._stream = zlib.decompressobj(47)  # 47 takes ZLIB's header or GZIP's.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            ended = self._stream.eof
            data = (self._stream.unused_data if ended else self._stream.unconsumed_tail) or self._file.read(2**16)
            if ended and not data:
                return 0
            if ended:
                self._stream = zlib.decompressobj(47)
            if part := self._stream.decompress(data, len(buffer)):
                buffer[: len(part)] = part
                return len(part)
            if not data:
                raise zlib.error("it is cut off")


def is_compressed(path: Path) -> bool:
    """Told from the content. The original goes by `zstd` in the path, which it takes to mean ZLIB."""
    with open_binary(path, 2**12) as file:
        head = file.read(_HEADER.size)
    is_frame = len(head) == _HEADER.size and _HEADER.unpack(head)[1] == _checksum(head[:8])
    is_zlib = len(head) > 1 and head[0] % 16 == 8 and int.from_bytes(head[:2]) % 31 == 0
    return not is_frame and (is_zlib or head.startswith(b"\x1f\x8b"))


def read_frames(file: IO[bytes], name: str, first: int = 1) -> Iterator[tuple[str, bytes]]:
    """Each record, checked, with its place for messages."""
    for number in itertools.count(first):
        place = f"{name}, record {number:,}"
        try:
            header = file.read(_HEADER.size)
            if not header:
                return
            length, length_sum = _HEADER.unpack(header)
            if length_sum != _checksum(header[:8]):
                other = ", or this is not a TFRecord file" if number == 1 else ""
                raise InputError(f"{place} is corrupt: its length fails the checksum{other}.", _FETCH_AGAIN)
            if length > MAX_RECORD_BYTES:
                raise InputError(f"{place} is over the limit of {MAX_RECORD_BYTES:,} bytes.", "Write shorter records.")
            record = file.read(length)
            (record_sum,) = _FOOTER.unpack(file.read(_FOOTER.size))
        except struct.error as error:
            raise InputError(f"{place} is cut off: the file ends inside it.", _FETCH_AGAIN) from error
        except zlib.error as error:
            raise InputError(f"{place} is corrupt: the compressed stream is broken ({error}).", _FETCH_AGAIN) from error
        if record_sum != _checksum(record):
            raise InputError(f"{place} is corrupt: it fails its checksum.", _FETCH_AGAIN)
        yield place, record


def read_file(path: Path) -> Iterator[tuple[str, bytes]]:
    with reaching(path), open_binary(path) as file:
        yield from read_frames(io.BufferedReader(_Inflating(file)) if is_compressed(path) else file, str(path))


def read_index(index: Path) -> list[Path]:
    """A relative path starts at the working directory, as in the original, or else at the index's folder."""
    if index.stat().st_size > _MAX_INDEX_BYTES:
        raise InputError(
            f"{index} is over the limit of {_MAX_INDEX_BYTES:,} bytes for an index.", "List a path a line."
        )
    files = []
    for number, line in enumerate(read_text(index).splitlines(), 1):
        if not (name := line.strip().strip('"')) or name.startswith("#"):
            continue
        places = [locate(name)] if is_url(name) else [locate(name), index.parent / name]
        with reaching(places[0]):
            found = next((place for place in places if len(name) < 1024 and place.is_file()), None)
        if found is None:
            raise InputError(
                f"{index}, line {number}: there is no file {name[:300]}.",
                "List one .tfrecords file a line, on this machine or in a gs:// bucket that you can read.",
            )
        files.append(found)
    if not files:
        raise InputError(f"{index} lists no files.", "List one .tfrecords file a line.")
    return files
