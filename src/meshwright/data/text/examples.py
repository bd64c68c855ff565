"""Reads files as examples: plain text or tokens, which are all trained, and text of which only the replies are."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from meshwright.config.language import DataConfig
from meshwright.data import tfrecords
from meshwright.data.tables.fields import Fields, plain_name
from meshwright.data.text.exchanges import Exchange, Renderer
from meshwright.data.text.reading import RecordReader
from meshwright.data.text.shapes import Pair, ShapeReader
from meshwright.io.account import Account
from meshwright.io.file_types import format_of
from meshwright.text.blocks import BLOCK_CHARS, cut_between_words, in_blocks, read_blocks
from meshwright.text.tokenizer import Tokenizer


class Passage(NamedTuple):
    """A block of a document. A long document comes as many."""

    text: str
    opens: bool
    closes: bool


class Tokens(NamedTuple):
    """A record that is tokenised already. All but its first token is trained."""

    ids: list[int]


Example = Passage | Exchange | Tokens


def size_of(example: Example) -> int:
    return len(example.ids if isinstance(example, Tokens) else example.text)


def split_documents(blocks: Iterable[str], separator: re.Pattern[str]) -> Iterator[Passage]:
    """Documents of nothing but white space are left out."""
    is_open = False
    blank = ""
    for block in cut_between_words(blocks):
        *ended, rest = separator.split(block)
        for text, closes in [*((each, True) for each in ended), (rest, False)]:
            if is_open or text.strip():
                yield Passage(blank + text, not is_open, closes)
                is_open = not closes
                blank = ""
            else:
                blank = "" if closes else (blank + text)[-BLOCK_CHARS:]
    if is_open:
        yield Passage("", False, True)


class ExampleReader(RecordReader[Example]):
    def __init__(self, tokenizer: Tokenizer, data: DataConfig, account: Account, vocab_size: int = 2**30) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._renderer = Renderer(tokenizer, data, account)
        self._shapes = ShapeReader(data, self._renderer.makes_chats)
        super().__init__(data, account, self._shapes.names)

    def _from_text(self, path: Path) -> Iterator[Example]:
        if format_of(path) == "tfrecords":
            for place, frame in tfrecords.read_file(path):
                yield Tokens(tfrecords.to_tokens(frame, self._vocab_size, place, self._account).tolist())
            return
        for number, passage in enumerate(split_documents(read_blocks(path), self._document_separator())):
            if not number and self._looks_like_header(passage.text):
                self._account.guess(f"{path.name} is read as prose. If it is a table, name it .tsv or .csv")
            yield passage

    def _looks_like_header(self, opening: str) -> bool:
        cells = re.split(r"[\t,;]", opening.partition("\n")[0][:1000])
        return len(self._shapes.names.intersection(map(plain_name, cells))) > 1

    def _document_separator(self) -> re.Pattern[str]:
        """The end-of-text token, written out. Where that also ends a chat's turns, not if another turn follows."""
        openings = "|".join(map(re.escape, self._tokenizer.turn_openings)) or "(?!)"
        return re.compile(rf"{re.escape(self._tokenizer.eos_text)}(?!\s*(?:{openings}))")

    def from_record(self, fields: Fields) -> Iterator[Example]:
        shape = self._shapes.read(fields)
        if shape is None or (isinstance(shape, str) and not shape.strip()):
            self._account.skip("record", "with an empty or missing text, prompt or reply", self._place)
            return
        # In the files of KTO, this label marks a reply that is not wanted. Beside plain text it may mean anything.
        if not isinstance(shape, str) and (label := str(fields.peek("label")).strip().lower()) in ("true", "false"):
            fields.take("label")
            if label == "false":
                self._account.skip("record", "labelled false (data.ignore=label keeps them)", self._place)
                self._account.guess("its replies have labels, and --method dpo would learn from the unwanted ones too")
                return
        if not isinstance(shape, str) and str(fields.peek("label")).strip().lower() in ("0", "0.0", "no"):
            fate = "labelled 0 or no (if that marks an unwanted reply, use --method dpo)"
            self._account.tally("trains on", "record", fate, [self._place])
        if (name := self._data.columns.input) and not fields.has(plain_name(name)):
            self._account.tally(f"found no field {name!r} in", "record", "")
        if fields.has("chosen") and fields.has("rejected"):
            self._account.guess("its records also hold a chosen and a rejected reply; --method dpo trains on those")
        if self._data.system and isinstance(shape, str | Pair):
            fate = "of plain text, as that is for chats (see data.chat)"
            self._account.tally("gives no system prompt to", "record", fate)
        if isinstance(shape, str):
            yield from self._document(shape)
        else:
            yield self._renderer.exchange(shape, fields, self._place)
        fields.close(self._account)

    def _document(self, text: str) -> Iterator[Passage]:
        """A record is one example, whatever tokens it holds. It ends with one end-of-text token."""
        if text.rstrip().endswith(self._tokenizer.eos_text):
            text = text.rstrip().removesuffix(self._tokenizer.eos_text)
        for index, block in enumerate(cut_between_words(in_blocks(text))):
            yield Passage(block, index == 0, False)
        yield Passage("", False, True)
