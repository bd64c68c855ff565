"""The records of TFRecord files, in their order and by position, read where they lie.

A file is checked from end to end once, and the cache keeps where each record starts. Of a compressed file
it also keeps the records, as such a file cannot be entered in the middle.
"""

import functools
import hashlib
import io
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from meshwright.data import tfrecords
from meshwright.data.text.packing import STARTS, TRAINED
from meshwright.errors import InputError
from meshwright.io.buckets import open_binary, reaching
from meshwright.io.cache import cache_key, cached_folder
from meshwright.io.terminal import counted, progress

FORMAT_VERSION = 1
_SAMPLE_BYTES = 2**16


class RecordFile:
    def __init__(self, path: Path, seq_len: int, vocab_size: int) -> None:
        self.name = str(path)
        self._path = path
        self._seq_len = seq_len
        self._vocab_size = vocab_size

    @functools.cached_property
    def digest(self) -> str:
        """Of the size and both ends, so that it is quick, and survives a move."""
        with reaching(self._path), open_binary(self._path, _SAMPLE_BYTES) as file:
            head = file.read(_SAMPLE_BYTES)
            size = file.seek(0, io.SEEK_END)
            file.seek(max(0, size - _SAMPLE_BYTES))
            return hashlib.sha256(b"%d" % size + head + file.read()).hexdigest()

    @functools.cached_property
    def _folder(self) -> Path:
        modified = self._path.stat().st_mtime
        key = cache_key(FORMAT_VERSION, self.name, self.digest, modified, self._seq_len, self._vocab_size)
        return cached_folder("records", key, self._scan, self._is_whole)

    def _is_whole(self, folder: Path) -> bool:
        """A wrong offset or byte needs no check here: each record is read with its own checksum."""
        try:
            size = (folder / "inflated").stat().st_size or self._path.stat().st_size
            return np.load(folder / "starts.npy", mmap_mode="r")[-1] in (0, size)
        except (OSError, ValueError, EOFError):
            return False

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.load(self._folder / "starts.npy", mmap_mode="r")

    def __len__(self) -> int:
        return len(self._starts) - 1

    def _scan(self, folder: Path) -> None:
        starts = array("q", [0])
        size = self._path.stat().st_size
        compressed = tfrecords.is_compressed(self._path)
        with (folder / "inflated").open("wb") as inflated, progress("Checking", size) as update:
            for place, record in tfrecords.read_file(self._path):
                self._row(place, record)
                starts.append(starts[-1] + len(record) + tfrecords.FRAME_BYTES)
                if compressed:
                    inflated.write(tfrecords.to_frame(record))
                if len(starts) % 1024 == 0:
                    update(min(starts[-1], 0.99 * size), f"{self.name}: {counted(len(starts), 'record')} so far")
        np.save(folder / "starts.npy", starts)

    def _row(self, place: str, record: bytes) -> np.ndarray:
        tokens = tfrecords.to_tokens(record, self._vocab_size, place)
        if len(tokens) != self._seq_len + 1:
            raise InputError(
                f"{place} holds {counted(len(tokens), 'token')}, and a seq of {self._seq_len:,} "
                f"needs {self._seq_len + 1:,}.",
                f"Set seq to {len(tokens) - 1}, or write the file with: meshwright tokenize --seq-len {self._seq_len}",
            )
        words = tokens.astype(np.uint32)
        words[0] |= STARTS
        words[1:] |= TRAINED
        return words

    def rows(self, first: int, count: int) -> list[np.ndarray]:
        """Neighbouring records, in one read."""
        inflated = self._folder / "inflated"
        start, stop = self._starts[[first, first + count]].tolist()
        path = inflated if inflated.stat().st_size else self._path
        with reaching(path), open_binary(path, 1) as file:
            file.seek(start)
            frames = io.BytesIO(file.read(stop - start))
        rows = [self._row(*each) for each in tfrecords.read_frames(frames, self.name, first + 1)]
        if len(rows) != count:
            raise InputError(f"{self.name} has become shorter since the run began.", "Put the file back as it was.")
        return rows


class RecordRows:
    """File after file, from record `skipped` of the first, and then round again.

    Only the files that hold the first `wanted` rows are read.
    """

    def __init__(self, files: Sequence[RecordFile], wanted: int, skipped: int = 0) -> None:
        self._files = files
        self._skipped = skipped
        starts = [0]
        for file in files:
            if starts[-1] >= skipped + wanted:
                break
            starts.append(starts[-1] + len(file))
        self._starts = np.array(starts)
        self.num_files_read = len(starts) - 1
        self.num_rows = starts[-1]
        if wanted and not self.num_rows:
            raise InputError(f"{files[0].name} is empty: it holds no record.", "Check that it is the file you meant.")

    def locate(self, positions: np.ndarray) -> list[tuple[RecordFile, int]]:
        rows = (positions + self._skipped) % self.num_rows
        files = np.searchsorted(self._starts, rows, side="right") - 1
        return [(self._files[file], int(row - self._starts[file])) for file, row in zip(files, rows, strict=True)]

    def read(self, positions: np.ndarray) -> list[np.ndarray]:
        runs: list[tuple[RecordFile, int, int]] = []
        for file, row in self.locate(positions) if len(positions) else ():
            if runs and runs[-1][0] is file and runs[-1][1] + runs[-1][2] == row:
                runs[-1] = (file, runs[-1][1], runs[-1][2] + 1)
            else:
                runs.append((file, row, 1))
        return [row for file, first, count in runs for row in file.rows(first, count)]
