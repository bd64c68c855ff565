"""Reads files as examples: plain text or tokens, which are all trained, and text of which only the replies are."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.config.schema import Columns
from meshwright.data import tfrecords
from meshwright.data.chat import Span, read_messages
from meshwright.data.records import read_records
from meshwright.data.sources import check_text, format_of, open_text
from meshwright.data.tokenizer import Tokenizer
from meshwright.errors import InputError, at_place

BLOCK_CHARS = 2**14
_OTHER_NAMES = {"conversations": "messages", "conversation": "messages", "response": "completion"}
# The last place where a cut changes no token: before a lone space, or else after a lone line break.
_BETWEEN_WORDS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))


class Passage(NamedTuple):
    """A block of a document. A long document comes as many."""

    text: str
    opens: bool
    closes: bool


class Exchange(NamedTuple):
    text: str
    replies: list[Span]
    is_chat: bool  # Its template has written the special tokens.


class Tokens(NamedTuple):
    """A record that is tokenised already. All but its first token is trained."""

    ids: list[int]


Example = Passage | Exchange | Tokens


def size_of(example: Example) -> int:
    return len(example.ids if isinstance(example, Tokens) else example.text)


class ExampleReader:
    def __init__(self, tokenizer: Tokenizer, columns: Columns, counts: Counter[str], vocab_size: int = 2**30) -> None:
        self._tokenizer, self._counts, self._vocab_size = tokenizer, counts, vocab_size
        given = {kind: name.strip().lower() for kind, name in columns.model_dump().items()}
        self._chosen = {kind for kind, name in given.items() if name != kind}
        # Names that the user chose come last, and so win.
        self._kinds = _OTHER_NAMES | {"tools": "tools"} | {kind: kind for kind in given}
        self._kinds = {name: kind for name, kind in self._kinds.items() if kind not in self._chosen}
        self._kinds |= {given[kind]: kind for kind in sorted(self._chosen)}

    def read(self, path: Path) -> Iterator[Example]:
        file_format = format_of(path) or "text"
        if file_format == "text":
            yield from self._documents(read_blocks(path))
        elif file_format == "tfrecords":
            for place, frame in tfrecords.read_file(path):
                yield Tokens(tfrecords.to_tokens(frame, self._vocab_size, place).tolist())
        else:
            for place, record in read_records(path, file_format, self._kinds):
                with at_place(f"{path}, {place}: "):
                    yield from self._from_record(record)

    def _documents(self, blocks: Iterable[str]) -> Iterator[Passage]:
        """The end-of-text token, written out, separates documents."""
        is_open, blank, found = False, "", False
        for block in cut_between_words(blocks):
            *ended, rest = block.split(self._tokenizer.eos_text)
            for text, closes in [*((each, True) for each in ended), (rest, False)]:
                if is_open or text.strip():
                    yield Passage(blank + text, not is_open, closes)
                    is_open, blank, found = not closes, "", True
                else:
                    blank = "" if closes else (blank + text)[-BLOCK_CHARS:]
        if is_open:
            yield Passage("", False, True)
        if not found:
            self._counts["empty"] += 1

    def _from_record(self, record: Any) -> Iterator[Passage | Exchange]:
        fields = self._fields(record)
        present = [kind for kind in ("messages", "completion", "text") if kind in fields]
        if "prompt" not in fields and "completion" in present:
            present.remove("completion")
        chosen = self._chosen | ({"completion"} if "prompt" in self._chosen else set())
        present = [kind for kind in present if kind in chosen or not chosen]
        if not present:
            raise InputError(
                f"there is nothing to train on among the fields {', '.join(map(repr, list(record)[:20]))}.",
                "Use text, or prompt and completion, or messages; or name yours, as in --set data.columns.text=body "
                "or --set data.columns.prompt=question --set data.columns.completion=answer",
            )
        kind = next((kind for kind in present if fields[kind] not in (None, "", [])), None)
        if kind is None:
            self._counts["empty"] += 1
        elif kind == "text":
            yield from self._documents(in_blocks(as_text(fields["text"], "text")))
        elif kind == "messages":
            yield self._chat([], fields["messages"], fields.get("tools"))
        elif isinstance(fields["prompt"], list):
            yield self._chat(fields["prompt"], fields["completion"], fields.get("tools"))
        else:
            prompt, completion = (as_text(fields[name], name) for name in ("prompt", "completion"))
            yield Exchange(prompt + completion, [(len(prompt), len(prompt) + len(completion))], False)

    def _fields(self, record: Any) -> dict[str, Any]:
        if isinstance(record, str | list):
            return {"text" if isinstance(record, str) else "messages": record}
        if not isinstance(record, dict):
            raise InputError(f"{json.dumps(record)} is not a record.", 'Write it as {"text": "..."}.')
        fields: dict[str, Any] = {}
        names: dict[str, str] = {}
        for name, value in record.items():
            kind = self._kinds.get(name.strip().lower())
            if kind is None or (kind in fields and value is None):
                continue
            if fields.get(kind) is not None:
                raise InputError(f"both {names[kind]!r} and {name!r} could be the {kind}.", "Remove or rename one.")
            fields[kind], names[kind] = value, name
        return fields

    def _chat(self, context: Any, turns: Any, tools: Any) -> Exchange:
        if isinstance(tools, str):
            try:
                tools = json.loads(tools or "null")
            except (ValueError, RecursionError) as error:
                raise InputError("the tools are not JSON.", "Write them as a list of function schemas.") from error
        if context and isinstance(turns, str):
            turns = [{"role": "assistant", "content": turns}]
        earlier = read_messages(context)
        chat = self._tokenizer.chat.with_replies(earlier + read_messages(turns), len(earlier), tools or None)
        self._counts["shortened_by_template"] += chat.num_shortened
        return Exchange(as_text(chat.text, "chat"), chat.replies, True)


def as_text(value: Any, name: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise InputError(f"the {name} is a {type(value).__name__}, and should be text.", "Give each record one string.")
    text = "" if value is None else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the {name} holds half a character, {text[error.start]!a}.", "Delete that escape.") from error
    return text


def in_blocks(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK_CHARS] for start in range(0, len(text), BLOCK_CHARS))


def read_blocks(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        line = 1
        while block := file.read(BLOCK_CHARS):
            yield check_text(block, path, line)
            line += block.count("\n")


def cut_between_words(blocks: Iterable[str]) -> Iterator[str]:
    """The same text, in pieces that give the tokens of the whole."""
    held = ""
    for block in blocks:
        match = (_BETWEEN_WORDS[0].match(held) or _BETWEEN_WORDS[1].match(held)) if held else None
        cut = match.end() if match else len(held) if len(held) > 4 * BLOCK_CHARS else 0
        if cut:
            yield held[:cut]
        held = held[cut:] + block
    yield held
