"""Text to one TFRecord file of full rows, as mesh-transformer-jax's `create_finetune_tfrecords.py` makes it.

The shuffles draw from Python's generator in the original's order, so a seed gives the same file. Tokens wait on
disk, and memory holds only where each document starts.
"""

import dataclasses
import itertools
import random
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from meshwright.compat.mtj.documents import read_texts
from meshwright.compat.mtj.wikitext import detokenize
from meshwright.data import tfrecords
from meshwright.data.text.examples import Passage
from meshwright.data.text.packing import batched
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.buckets import check_writable, copy_file, is_url, names_in, reaching
from meshwright.io.cache import cache_folder
from meshwright.io.files import scratch_folder
from meshwright.io.ownership import checksum, set_aside
from meshwright.io.terminal import abbreviated, counted, progress, say
from meshwright.text.blocks import cut_between_words, in_blocks
from meshwright.text.tokenizer import Tokenizer

_TOKEN = np.dtype(np.uint32)
_READ_TOKENS = 2**18


@dataclass(frozen=True)
class Repacking:
    seq_len: int = 2048
    ftfy: bool = False
    wikitext: bool = False
    min_unique_tokens: int = 0
    epochs: int = 1
    seed: int = 10
    preserve_order: bool = False
    verbose: bool = False


@dataclass(frozen=True)
class Repacked:
    path: Path
    sequences: int
    documents: int
    tokens: int  # Of the input, with an end token for each document.
    dropped_tokens: int  # Those after the last full row.
    excluded_sequences: int


def repack(
    files: Sequence[Path], folder: Path, name: str, tokenizer: Tokenizer, how: Repacking, account: Account
) -> Repacked:
    if is_url(folder):
        check_writable(folder)
    else:
        folder.mkdir(parents=True, exist_ok=True)
    room = cache_folder("uploads") if is_url(folder) else folder
    with scratch_folder(room, "tokenize") as scratch:
        result = _Repacker(scratch, tokenizer, how, account).run(files)
        path = folder / f"{name}_{result.sequences}.tfrecords"
        if path.name in names_in(folder) and checksum(path) != checksum(result.path):
            set_aside(folder, [path.name])
        with reaching(path):
            copy_file(result.path, path) if is_url(path) else result.path.replace(path)
    return dataclasses.replace(result, path=path)


def _read(file: IO[bytes], start: int, stop: int) -> Iterator[np.ndarray]:
    for at in range(start, stop, _READ_TOKENS):
        file.seek(at * _TOKEN.itemsize)
        yield np.frombuffer(file.read(min(_READ_TOKENS, stop - at) * _TOKEN.itemsize), _TOKEN)


class _Repacker:
    def __init__(self, scratch: Path, tokenizer: Tokenizer, how: Repacking, account: Account) -> None:
        self._account = account
        self._scratch = scratch
        self._tokenizer = tokenizer
        self._how = how
        self._width = how.seq_len + 1
        self._random = random.Random(how.seed)
        self._num_excluded = 0

    def _shuffled(self, order: array) -> array:
        if not self._how.preserve_order:
            self._random.shuffle(order)
        return order

    def run(self, files: Sequence[Path]) -> Repacked:
        width = self._width
        output = self._scratch / "records"
        starts = self._tokenise([files[index] for index in self._shuffled(array("q", range(len(files))))])
        documents = array("q", range(len(starts) - 1))
        source = self._scratch / "tokens"
        rest = np.zeros(0, _TOKEN)
        num_rows = 0
        total = 0
        with output.open("wb") as records, progress("Writing", starts[-1] // width * self._how.epochs) as update:
            for epoch in range(self._how.epochs):
                rows = self._scratch / f"rows-{epoch % 2}"
                with source.open("rb") as tokens:
                    if epoch and self._how.preserve_order:  # What the last epoch left over shifts this one's rows.
                        pieces: Iterable[np.ndarray] = itertools.chain([rest], _read(tokens, 0, num_rows * width))
                    else:
                        order = self._shuffled(documents)
                        pieces = (piece for each in order for piece in _read(tokens, starts[each], starts[each + 1]))
                    num_rows, rest = self._write_rows(pieces, rows)
                with rows.open("rb") as packed:
                    for row in self._shuffled(array("q", range(num_rows))):
                        ids = np.concatenate(list(_read(packed, row * width, (row + 1) * width)))
                        records.write(tfrecords.to_frame(tfrecords.to_record(ids.tolist())))
                        total += 1
                        update(total, f"{counted(total, 'sequence')} so far")
                source = rows if self._how.preserve_order else source
        if not total:
            raise self._nothing_left(starts[-1])
        return Repacked(output, total, len(documents), starts[-1], len(rest), self._num_excluded)

    def _nothing_left(self, num_tokens: int) -> InputError:
        if self._num_excluded:
            return InputError(
                f"Every sequence has fewer than {self._how.min_unique_tokens} different tokens.",
                "Lower --min-unique-tokens.",
            )
        return InputError(
            f"The input has {counted(num_tokens, 'token')}, and one sequence takes {self._width:,}.",
            "Add text, or lower --seq-len and the config's seq.",
        )

    def _write_rows(self, pieces: Iterable[np.ndarray], path: Path) -> tuple[int, np.ndarray]:
        """How many rows were kept, and the tokens that fill no row."""
        rest = np.zeros(0, _TOKEN)
        count = 0
        least = self._how.min_unique_tokens
        with path.open("wb") as file:
            for piece in pieces:
                tokens = np.concatenate([rest, piece])
                full, rest = np.split(tokens, [len(tokens) // self._width * self._width])
                for row in full.reshape(-1, self._width):
                    if least > 0 and (num_unique := len(np.unique(row))) < least:
                        self._num_excluded += 1
                        if self._how.verbose:
                            say(
                                "Excluded", f"{counted(num_unique, 'different token')}: {self._tokenizer.decode(row)!r}"
                            )
                        continue
                    file.write(row.tobytes())
                    count += 1
        return count, rest

    def _tokenise(self, files: Sequence[Path]) -> array:
        """Writes all documents end to end, and gives the place of each, and of the end."""
        starts = array("q", [0])
        count = 0
        tokenizer = self._tokenizer
        with (self._scratch / "tokens").open("wb") as file, progress("Tokenising", len(files)) as update:
            done = 0

            def passages() -> Iterator[Passage]:
                nonlocal done
                for done, path in enumerate(files):  # noqa: B007
                    if self._how.verbose:
                        say("Reading", str(path))
                    for blocks in read_texts(path, self._account):
                        yield from self._normalised(self._documents(blocks))

            for batch in batched(passages()):
                for passage, ids in zip(batch, tokenizer.encode_passages(batch), strict=True):
                    ids = (tokenizer.with_prefix(ids) if passage.opens else ids) + (
                        [tokenizer.eos] if passage.closes else []
                    )
                    file.write(np.array(ids, _TOKEN).tobytes())
                    count += len(ids)
                    if passage.closes:
                        starts.append(count)
                update(done, f"file {done + 1:,} of {len(files):,}; {abbreviated(count)} tokens so far")
        return starts

    def _documents(self, blocks: Iterable[str]) -> Iterator[Passage]:
        """Splits at the end-of-text token. As in the original, even white space alone is a document."""
        is_open = False
        for block in cut_between_words(blocks):
            *ended, rest = block.split(self._tokenizer.eos_text)
            for text, closes in [*((each, True) for each in ended), (rest, False)]:
                if is_open or text:
                    yield Passage(text, not is_open, closes)
                    is_open = not closes
        if is_open:
            yield Passage("", False, True)

    def _normalised(self, passages: Iterator[Passage]) -> Iterator[Passage]:
        """Quotes pair up across a whole document, so to be normalised it is held whole."""
        if not (self._how.ftfy or self._how.wikitext):
            yield from passages
            return
        import ftfy

        parts = []
        for passage in passages:
            parts.append(passage.text)
            if passage.closes:
                text = "".join(parts)
                parts = []
                text = ftfy.fix_text(text, normalization="NFKC") if self._how.ftfy else text
                blocks = cut_between_words(in_blocks(detokenize(text) if self._how.wikitext else text))
                yield from (Passage(block, index == 0, False) for index, block in enumerate(blocks))
                yield Passage("", False, True)
