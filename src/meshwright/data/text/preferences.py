"""Reads records of a chosen and a rejected reply, or of one reply with a label."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshwright.config.language import Columns, DataConfig
from meshwright.data.tables.fields import Fields, as_text, plain_name
from meshwright.data.tables.records import read_records
from meshwright.data.text.exchanges import Renderer
from meshwright.data.text.packing import STARTS, to_pieces
from meshwright.data.text.reading import RecordReader
from meshwright.data.text.shapes import (
    BESIDE_A_PROMPT,
    KNOWN_NAMES,
    MESSAGES,
    Instruction,
    Shape,
    ShapeReader,
    as_fields,
    as_messages_if_so,
    asking_names,
)
from meshwright.data.text.sources import find_source
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.file_types import has_named_fields
from meshwright.text.messages import read_messages
from meshwright.text.tokenizer import Tokenizer

_LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "no", "bad", "undesirable"), False),
}
_SHAPES = (
    "Give each record a prompt with a chosen and a rejected reply, or with a completion and a label; or name your "
    "fields, as in --set data.columns.chosen=good --set data.columns.rejected=bad"
)


class Judged(NamedTuple):
    """Each sequence is a prompt and a reply, as the words of `packing`. Of a pair, the chosen one comes first."""

    place: str
    sequences: tuple[np.ndarray, ...]
    labels: tuple[bool, ...]
    is_chat: bool


def holds_only_pairs(data: DataConfig) -> bool:
    """Whether the first record has a chosen and a rejected reply, and nothing that supervised training could take."""
    pair = plain_name(data.columns.chosen), plain_name(data.columns.rejected)
    shapes = ShapeReader(data, makes_chats=True)
    with contextlib.suppress(InputError):  # Training will say what is wrong.
        path = find_source(data.path[0], splits=data.splits).files[0]
        if not has_named_fields(path):
            return False
        for _, record in read_records(path, {*shapes.names, *pair}, Account(), data.quoted):
            fields = as_fields(record, frozenset(map(plain_name, data.ignore)))
            return all(map(fields.has, pair)) and not _has_shape(shapes, fields)
    return False


def _has_shape(shapes: ShapeReader, fields: Fields) -> bool:
    try:
        shapes.read(fields)
    except InputError:
        return False
    return True


class PreferenceReader(RecordReader[Judged]):
    def __init__(self, tokenizer: Tokenizer, data: DataConfig, account: Account) -> None:
        assert data.seq_len
        self._tokenizer = tokenizer
        self._seq_len = data.seq_len
        self._renderer = Renderer(tokenizer, data, account)
        self._chosen = plain_name(data.columns.chosen)
        self._rejected = plain_name(data.columns.rejected)
        self._label = plain_name(data.columns.label)
        self._prompt = plain_name(data.columns.prompt)
        self._labelled = ShapeReader(data, self._renderer.makes_chats)
        # Each side of a pair is read as a record of its own, in the usual names.
        self._sides = ShapeReader(data.model_copy(update={"columns": Columns()}), self._renderer.makes_chats)
        super().__init__(
            data, account, {*KNOWN_NAMES, *self._labelled.names, self._chosen, self._rejected, self._label}
        )

    def _from_text(self, path: Path) -> Iterator[Judged]:
        raise InputError(f"{path} has no records, and so no replies to compare.", _SHAPES)

    def from_record(self, fields: Fields) -> Iterator[Judged]:
        labels: tuple[bool, ...] = (True, False)
        if fields.has(self._chosen) and fields.has(self._rejected):
            sides = [(self._sides.read(each), each) for each in self._sides_of(fields)]
        elif fields.has(self._label):
            sides = [(self._labelled.read(fields), fields)] if fields.find(self._label) else []
            labels = (self._read_label(fields),) if sides else ()
        else:
            raise InputError(f"there is no preference among the fields {fields}.", _SHAPES)
        if not sides or any(shape is None for shape, _ in sides):
            self._account.skip("record", "with an empty or missing prompt, reply or label", self._place)
        elif judged := self._tokenised(sides, labels):
            fields.close(self._account)
            yield judged

    def _read_label(self, fields: Fields) -> bool:
        text = as_text(fields.take(self._label), "label").strip()
        if text.lower() not in _LABELS:
            raise InputError(f"the label is {text[:40]!r}.", "Give true for a wanted reply, and false for another.")
        return _LABELS[text.lower()]

    def _sides_of(self, fields: Fields) -> list[Fields]:
        """The chosen and the rejected reply, each with the prompt. Neither, if one is empty."""
        replies = [as_messages_if_so(fields.take(name)) for name in (self._chosen, self._rejected)]
        if any(reply is None or (isinstance(reply, str) and not reply.strip()) for reply in replies):
            return []
        shared = {name: fields.take(name) for name in BESIDE_A_PROMPT if fields.find(name)}
        are_chats = any(isinstance(reply, list) for reply in replies)
        if fields.find(self._prompt):
            shared["prompt"] = self._take_prompt(fields)
        elif asking := asking_names(fields):
            parts = {name: as_text(fields.take(name), name) for name in asking}
            shared |= {"prompt": "\n\n".join(parts.values())} if are_chats else parts
        elif not all(isinstance(reply, list) and len(reply) > 1 for reply in replies) and fields.find(*MESSAGES):
            shared["prompt"] = self._as_messages(fields.take(*MESSAGES))
        elif fields.has(self._prompt) and not are_chats:
            return []
        else:
            shared["prompt"], replies = self._common_start(*replies)
        return [Fields({**shared, "completion": reply}) for reply in replies]

    def _take_prompt(self, fields: Fields) -> Any:
        prompt = as_messages_if_so(fields.take(self._prompt))
        more = fields.take(plain_name(self._data.columns.input)) if self._data.columns.input else None
        return f"{prompt}\n\n{as_text(more, 'input')}" if more and isinstance(prompt, str) else prompt

    def _as_messages(self, value: Any) -> list[Any]:
        return read_messages(value, {name.lower(): role.lower() for name, role in self._data.roles.items()})

    def _common_start(self, chosen: Any, rejected: Any) -> tuple[Any, list[Any]]:
        """Where there is no prompt, each side holds it: as its first messages, or its first words."""
        if isinstance(chosen, list) and isinstance(rejected, list):
            chosen, rejected = self._as_messages(chosen), self._as_messages(rejected)
            both = zip(chosen[:-1], rejected[:-1], strict=False)
            length = next((index for index, (one, other) in enumerate(both) if one != other), None)
            length = min(len(chosen), len(rejected)) - 1 if length is None else length
        else:
            if self._data.chat:
                problem = "the record has no prompt, so its text cannot be cut into the turns of a chat."
                raise InputError(problem, "Give the replies as lists of messages, or leave out data.chat.")
            chosen, rejected = as_text(chosen, "chosen reply"), as_text(rejected, "rejected reply")
            common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
            length = len(common[: max(0, *map(common.rfind, " \n"))].rstrip(" "))  # To the end of a word.
        if not length:
            raise InputError("the record has no prompt, and its two replies do not begin alike.", _SHAPES)
        self._account.guess("a record without a prompt takes for one the start that its two replies share")
        return chosen[:length], [chosen[length:], rejected[length:]]

    def _tokenised(self, sides: list[tuple[Shape | None, Fields]], labels: tuple[bool, ...]) -> Judged | None:
        exchanges = []
        for shape, fields in sides:
            if shape is None or isinstance(shape, str):
                raise InputError("the record is plain text, without a prompt and a reply.", _SHAPES)
            if isinstance(shape, Instruction) and len(sides) == 2:  # For a note, in the record's own names.
                shape = shape._replace(fields=shape.fields.replace("completion", f"{self._chosen}, {self._rejected}"))
            exchanges.append(self._renderer.exchange(shape, fields, self._place))
        counts: Counter[str] = Counter()
        sequences = tuple(each & ~STARTS for each in to_pieces(exchanges, self._tokenizer, self._seq_len + 1, counts))
        limit = f"the sequence length of {self._seq_len}"
        if counts["cut_before_reply"]:
            self._account.skip("record", f"whose prompt alone fills {limit} (raise --seq-len)", self._place)
        elif len(sequences) < len(sides):
            self._account.skip("record", "without a reply by the assistant", self._place)
        elif len(sequences) == 2 and np.array_equal(*sequences):
            self._account.skip("pair", "whose two replies are the same, as far as they fit", self._place)
        else:
            fate = f"at {limit} (raise --seq-len)"
            self._account.tally("cut the replies of", "record", fate, [self._place], bool(counts["cut_in_reply"]))
            return Judged(self._place, sequences, labels, exchanges[0].is_chat)
        return None
