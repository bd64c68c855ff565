"""Tokenises a source once, as a stream, into a cache that is keyed by content."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np

from meshwright.config.schema import Columns
from meshwright.data.examples import Example, ExampleReader, size_of
from meshwright.data.packing import ID_BITS, TRAINED, pack, to_pieces
from meshwright.data.sources import Source, format_of
from meshwright.data.tokenizer import Tokenizer
from meshwright.errors import InputError
from meshwright.files import cache_folder, read_json, staged_folder, write_json
from meshwright.terminal import abbreviated, counted, progress

FORMAT_VERSION = 1
_WORD = np.dtype("<u4")


@dataclass(frozen=True)
class TokenRows:
    name: str
    rows: np.ndarray  # Memory-mapped.
    digest: str  # Of the rows, so the same tokens from another kind of file count as the same data.
    highest_id: int
    counts: Counter[str]

    @property
    def longest_exchange(self) -> int:
        """In tokens, of the examples that a shorter row would cut. Plain text goes on in the next row."""
        return self.counts["longest_exchange"]

    def notes(self) -> list[str]:
        """Whatever was cut or skipped, in words."""
        limit = f"the sequence length of {self.rows.shape[1] - 1}"
        wording = {
            "empty": ("record", "skipped as empty"),
            "without_reply": ("example", "skipped for having no reply"),
            "cut_before_reply": ("example", f"skipped, as the prompt alone fills {limit}; raise --seq-len"),
            "cut_in_reply": ("example", f"cut at {limit}, losing part of the replies; raise --seq-len"),
            "shortened_by_template": (
                "message",
                "shortened by the chat template, which drops text such as earlier reasoning",
            ),
        }
        return [
            f"{self.name}: {counted(self.counts[key], noun)} {fate}."
            for key, (noun, fate) in wording.items()
            if self.counts[key]
        ]


def tokenise(source: Source, tokenizer: Tokenizer, seq_len: int, columns: Columns) -> TokenRows:
    folder = cache_folder("tokens") / _key(source, tokenizer, seq_len, columns)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            for abandoned in folder.parent.glob(f".{folder.name}.partial-*"):
                shutil.rmtree(abandoned)
            with staged_folder(folder) as staging:
                _write(staging, source, tokenizer, seq_len + 1, columns)
    index = read_json(folder / "index.json")
    shape = (index["num_rows"], index["width"])
    rows = np.memmap(folder / "rows.u32", _WORD, "r", shape=shape) if shape[0] else np.zeros(shape, _WORD)
    result = TokenRows(source.name, rows, index["digest"], index["highest_id"], Counter(index["counts"]))
    if not len(rows):
        if not result.counts["examples"]:
            raise InputError(
                f"{source.name} is empty: it holds no text to train on.",
                "Check that it is the file you meant.",
            )
        raise InputError(
            " ".join([f"{source.name} leaves no token to train on.", *result.notes()]),
            "Give each example a reply (a completion, or a message of the role assistant) within --seq-len.",
        )
    return result


def _key(source: Source, tokenizer: Tokenizer, seq_len: int, columns: Columns) -> str:
    described = [FORMAT_VERSION, tokenizer.fingerprint, seq_len, columns.model_dump()]
    digest = hashlib.sha256(json.dumps(described).encode())
    for path in source.files:
        try:
            with path.open("rb") as file:
                digest.update(f"{format_of(path)}".encode() + hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.", "Check that it is yours to read.") from error
    return digest.hexdigest()[:32]


def _is_whole(folder: Path) -> bool:
    try:
        index = read_json(folder / "index.json")
        return (folder / "rows.u32").stat().st_size == index["num_rows"] * index["width"] * _WORD.itemsize
    except (InputError, OSError, KeyError):
        return False


def _write(folder: Path, source: Source, tokenizer: Tokenizer, width: int, columns: Columns) -> None:
    counts: Counter[str] = Counter()
    reader = ExampleReader(tokenizer, columns, counts)
    digest, num_rows, highest_id = hashlib.sha256(), 0, 0
    total_bytes = sum(path.stat().st_size for path in source.files)
    num_chars = 0

    def examples() -> Iterator[Example]:
        nonlocal num_chars
        for path in source.files:
            for example in reader.read(path):
                num_chars += size_of(example)
                yield example

    with (folder / "rows.u32").open("wb") as file, progress("Tokenising", total_bytes) as update:
        for row in pack(to_pieces(examples(), tokenizer, width, counts), width):
            words = row.astype(_WORD, copy=False).tobytes()
            file.write(words)
            digest.update(words)
            num_rows += 1
            highest_id = max(highest_id, int((row & ID_BITS).max()))
            counts["trained_tokens"] += int(np.count_nonzero(row & TRAINED))
            if num_rows % 256 == 0:
                update(
                    min(num_chars, 0.99 * total_bytes),
                    f"{source.name}: {abbreviated(num_rows * width)} tokens so far",
                )
    index = {"width": width, "num_rows": num_rows, "digest": digest.hexdigest(), "highest_id": highest_id}
    write_json(folder / "index.json", {"format_version": FORMAT_VERSION, **index, "counts": dict(+counts)})
