"""Tokenises a source once, as a stream, into a cache that is keyed by content.

The cache's format version is that of the reading, `data.reading`. Version 2 also stores the reader's account.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.config.language import EXAMPLE_SETTINGS, PREFERENCE_COLUMNS, DataConfig
from meshwright.data.text.examples import Example, ExampleReader, size_of
from meshwright.data.text.packing import ID_BITS, TRAINED, pack, to_pieces
from meshwright.data.text.sources import TextSource
from meshwright.data.v1 import text as v1
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.cache import cached_folder
from meshwright.io.file_types import format_of
from meshwright.io.files import read_json, write_json
from meshwright.io.terminal import abbreviated, progress
from meshwright.text.tokenizer import Tokenizer

_WORD = np.dtype("<u4")


@dataclass(frozen=True)
class PackedSource:
    name: str
    sequences: np.ndarray  # Memory-mapped.
    digest: str  # Of the sequences, so the same tokens from another kind of file count as the same data.
    highest_id: int
    counts: Counter[str]
    account: Account

    @property
    def longest_exchange(self) -> int:
        """In tokens, of the examples that a shorter sequence would cut. Plain text goes on in the next sequence."""
        return self.counts["longest_exchange"]

    def notes(self) -> list[str]:
        """Whatever was guessed, cut or skipped, in words."""
        limit = f"the sequence length of {self.sequences.shape[1] - 1}"
        wording = {
            "without_reply": "skipped for having no reply",
            "cut_before_reply": f"skipped, as the prompt alone fills {limit}; raise --seq-len",
            "cut_in_reply": f"cut at {limit}, losing part of the replies; raise --seq-len",
        }
        account = Account()
        account.merge(self.account)
        for key, fate in wording.items():
            account.tally("", "example", fate, count=self.counts[key])
        return account.notes(self.name)


def tokenise(source: TextSource, tokenizer: Tokenizer, seq_len: int, data: DataConfig) -> PackedSource:
    def build(folder: Path) -> None:
        _write(folder, source, tokenizer, seq_len + 1, data)

    folder = cached_folder("tokens", _key(source, tokenizer, seq_len, data), build, _is_whole)
    index = read_json(folder / "index.json")
    account = Account()
    account.merge(source.account)
    account.merge(Account.from_json(index.get("account", {})))
    shape = (index["num_rows"], index["width"])
    sequences = np.memmap(folder / "rows.u32", _WORD, "r", shape=shape) if shape[0] else np.zeros(shape, _WORD)
    result = PackedSource(
        source.name, sequences, index["digest"], index["highest_id"], Counter(index["counts"]), account
    )
    if not len(sequences):
        if not result.counts["examples"]:
            raise InputError(
                " ".join([f"{source.name} is empty: it holds no text to train on.", *result.notes()]),
                "Check that it is the file you meant.",
            )
        raise InputError(
            " ".join([f"{source.name} leaves no token to train on.", *result.notes()]),
            "Give each example a reply (a completion, or a message of the role assistant) within --seq-len.",
        )
    return result


def _key(source: TextSource, tokenizer: Tokenizer, seq_len: int, data: DataConfig) -> str:
    described: list[Any] = [data.reading, tokenizer.fingerprint, seq_len]
    if data.reading == 1:
        described.append(data.columns.model_dump(include=set(v1.COLUMNS)))
    else:
        names = [path.name for path in source.files] if len(source.files) > 1 else []  # The notes hold these.
        settings = data.model_dump(include=set(EXAMPLE_SETTINGS), exclude={"columns": set(PREFERENCE_COLUMNS)})
        described += [settings, source.wanted, names]
    digest = hashlib.sha256(json.dumps(described, default=str).encode())
    for path in source.files:
        try:
            with path.open("rb") as file:
                digest.update(f"{format_of(path)}".encode() + hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.", "Check that it is yours to read.") from error
    return digest.hexdigest()


def _is_whole(folder: Path) -> bool:
    try:
        index = read_json(folder / "index.json")
        with (folder / "rows.u32").open("rb") as sequences:
            digest = hashlib.file_digest(sequences, "sha256").hexdigest()
            return digest == index["digest"] and sequences.tell() == index["num_rows"] * index["width"] * _WORD.itemsize
    except (InputError, OSError, KeyError, TypeError):
        return False


def _write(folder: Path, source: TextSource, tokenizer: Tokenizer, width: int, data: DataConfig) -> None:
    counts: Counter[str] = Counter()
    account = Account()
    if data.reading == 1:
        unread = v1.V1ExampleReader(tokenizer, data.columns).read(source)
    else:
        unread = ExampleReader(tokenizer, data, account).read(source)
    digest = hashlib.sha256()
    num_sequences = 0
    highest_id = 0
    total_bytes = sum(path.stat().st_size for path in source.files)
    num_chars = 0

    def examples() -> Iterator[Example]:
        nonlocal num_chars
        for example in unread:
            num_chars += size_of(example)
            yield example

    with (folder / "rows.u32").open("wb") as file, progress("Tokenising", total_bytes) as update:
        for sequence in pack(to_pieces(examples(), tokenizer, width, counts), width):
            words = sequence.astype(_WORD, copy=False).tobytes()
            file.write(words)
            digest.update(words)
            num_sequences += 1
            highest_id = max(highest_id, int((sequence & ID_BITS).max()))
            counts["trained_tokens"] += int(np.count_nonzero(sequence & TRAINED))
            if num_sequences % 256 == 0:
                update(
                    min(num_chars, 0.99 * total_bytes),
                    f"{source.name}: {abbreviated(num_sequences * width)} tokens so far",
                )
    index = {"width": width, "num_rows": num_sequences, "digest": digest.hexdigest(), "highest_id": highest_id}
    index |= {"counts": dict(+counts), "account": account.to_json()}
    write_json(folder / "index.json", {"format_version": data.reading, **index})
