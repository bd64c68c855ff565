"""Reads files as examples: plain text or tokens, which are all trained, and text of which only the replies are."""

import functools
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from meshwright.config.language import DataConfig
from meshwright.data import tfrecords
from meshwright.data.splits import first_split, marked_split, skipped_split
from meshwright.data.tables.fields import Fields, as_text, plain_name
from meshwright.data.tables.records import read_records
from meshwright.data.text.shapes import Instruction, Pair, Shape, ShapeReader, as_fields, take_chat
from meshwright.data.text.sources import TextSource
from meshwright.errors import InputError, at_place, suggest
from meshwright.io.account import Account
from meshwright.io.file_types import format_of
from meshwright.text.blocks import BLOCK_CHARS, cut_between_words, in_blocks, read_blocks
from meshwright.text.chat import Span
from meshwright.text.messages import ROLES, Chat, Message
from meshwright.text.tokenizer import Tokenizer

_WEIGHTS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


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


def joined(pair: Pair) -> Exchange:
    return Exchange(pair.prompt + pair.completion, [(len(pair.prompt), len(pair.prompt) + len(pair.completion))], False)


class ExampleReader:
    def __init__(self, tokenizer: Tokenizer, data: DataConfig, account: Account, vocab_size: int = 2**30) -> None:
        self._tokenizer = tokenizer
        self._data = data
        self._account = account
        self._vocab_size = vocab_size
        self._makes_chats = tokenizer.template_source is not None if data.chat is None else data.chat
        self._shapes = ShapeReader(data, self._makes_chats)
        self._ignored = frozenset(map(plain_name, data.ignore))
        self._place = ""  # Of the record that is being read, for notes.

    def read(self, source: TextSource) -> Iterator[Example]:
        # Few sources mark the splits of their records, and only those are read an extra time.
        self._kept_splits = functools.cache(lambda: self._choose_splits(source))
        for path in source.files:
            yield from self._read_file(path, path.name if len(source.files) > 1 else "")

    def _read_file(self, path: Path, name: str) -> Iterator[Example]:
        file_format = format_of(path) or "text"
        is_empty = True
        if file_format == "text":
            for passage in split_documents(read_blocks(path), self._document_separator()):
                if is_empty and self._looks_like_header(passage.text):
                    self._account.guess(f"{path.name} is read as prose. If it is a table, name it .tsv or .csv")
                is_empty = False
                yield passage
        elif file_format == "tfrecords":
            for place, frame in tfrecords.read_file(path):
                is_empty = False
                yield Tokens(tfrecords.to_tokens(frame, self._vocab_size, place, self._account).tolist())
        else:
            for place, fields in self._records(path, self._account):
                is_empty = False
                self._place = f"{name}, {place}" if name else place
                with at_place(f"{path}, {place}: "):
                    yield from self._from_record(fields)
        self._account.tally("skipped", "empty file", "", filter(None, [name]), is_empty)

    def _looks_like_header(self, opening: str) -> bool:
        cells = re.split(r"[\t,;]", opening.partition("\n")[0][:1000])
        return len(self._shapes.names.intersection(map(plain_name, cells))) > 1

    def _records(self, path: Path, account: Account) -> Iterator[tuple[str, Fields]]:
        for place, record in read_records(path, self._shapes.names | {"label", "split"}, account, self._data.quoted):
            with at_place(f"{path}, {place}: "):
                fields = as_fields(record, self._ignored)
            yield place, fields

    def _choose_splits(self, source: TextSource) -> list[str | None]:
        """Of the splits that records are marked with, those that are wanted."""
        present: set[str | None] = set()
        for path in source.files:
            if format_of(path) in (None, "text", "tfrecords"):
                present.add(None)
            else:
                present.update(marked_split(fields.peek("split")) for _, fields in self._records(path, Account()))
        if kept := first_split(present, source.wanted):
            return kept
        if len(present) > 1:
            raise InputError(f"no record is of the {source.wanted[0]} split.", "To take all, set data.splits=false.")
        self._account.guess(f"all its records are of the {min(map(str, present))} split, and are used all the same")
        return list(present)

    def _document_separator(self) -> re.Pattern[str]:
        """The end-of-text token, written out. Where that also ends a chat's turns, not if another turn follows."""
        openings = "|".join(map(re.escape, self._tokenizer.turn_openings)) or "(?!)"
        return re.compile(rf"{re.escape(self._tokenizer.eos_text)}(?!\s*(?:{openings}))")

    def _from_record(self, fields: Fields) -> Iterator[Example]:
        if split := marked_split(fields.peek("split")):
            fields.take("split")
            if self._data.splits is not False and split not in self._kept_splits():
                self._account.skip("record", f"{skipped_split(split)} (data.splits=false keeps them)", self._place)
                return
        shape = self._shapes.read(fields)
        if shape is None or (isinstance(shape, str) and not shape.strip()):
            self._account.skip("record", "with an empty or missing text, prompt or reply", self._place)
            return
        # In the files of KTO, this label marks a reply that is not wanted. Beside plain text it may mean anything.
        if not isinstance(shape, str) and (label := str(fields.peek("label")).strip().lower()) in ("true", "false"):
            fields.take("label")
            if label == "false":
                self._account.skip("record", "labelled false (data.ignore=label keeps them)", self._place)
                return
        if (name := self._data.columns.input) and not fields.has(plain_name(name)):
            self._account.tally(f"found no field {name!r} in", "record", "")
        yield from self._examples(shape, fields)
        fields.close(self._account)

    def _examples(self, shape: Shape, fields: Fields) -> Iterator[Example]:
        if self._data.system and isinstance(shape, str | Pair):
            self._account.tally(
                "gives no system prompt to", "record", "of plain text, as that is for chats (see data.chat)"
            )
        if isinstance(shape, str):
            yield from self._document(shape)
        elif isinstance(shape, Pair):
            yield joined(shape)
        elif isinstance(shape, Chat):
            yield self._chat(shape)
        elif self._makes_chats:
            self._account.guess(f"the fields {shape.fields} are read as a chat, in the model's template")
            yield self._chat(take_chat(fields, shape.as_messages()))
        else:
            yield self._under_headings(shape)

    def _document(self, text: str) -> Iterator[Passage]:
        """A record is one example, whatever tokens it holds. It ends with one end-of-text token."""
        if text.rstrip().endswith(self._tokenizer.eos_text):
            text = text.rstrip().removesuffix(self._tokenizer.eos_text)
        for index, block in enumerate(cut_between_words(in_blocks(text))):
            yield Passage(block, index == 0, False)
        yield Passage("", False, True)

    def _under_headings(self, instruction: Instruction) -> Exchange:
        layout = Instruction(["..."] * len(instruction.parts[:2]), None, None, [], "").as_prompt()
        self._account.guess(f"the fields {instruction.fields} are read as plain text. Prompt the model with {layout!r}")
        instruction = instruction._replace(system=instruction.system or self._data.system)
        return joined(Pair(instruction.as_prompt(), instruction.answer or ""))

    def _chat(self, chat: Chat) -> Exchange:
        data = self._data
        template = self._tokenizer.chat
        messages = chat.messages
        if data.system and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": data.system}, *messages]
        trained = [index for index, message in enumerate(messages) if self._is_trained(message)]
        if trained and (num_after := len(messages) - 1 - trained[-1]):
            self._account.tally("has", "message", "after a chat's last trained reply", [self._place], num_after)
        chat = Chat(messages, chat.tools, {**data.chat_template_kwargs, **chat.variables})
        for name in chat.variables:
            if not template.mentions(name):
                self._account.guess(f"the chat template has no variable {name[:80]!r}, so that changes nothing")
        chat = self._tokenizer.prepared(chat, data.allow_special_tokens)
        for part in template.omissions(chat):
            if part != "a list of tools":
                raise InputError(
                    f"the model's chat template has no place for {part}, and would drop them.",
                    "Train with a template that has: --set data.chat_template=chatml, or another model's, or a file.",
                )
            self._account.tally("the chat template leaves out the tools of", "chat", "", [self._place])

        if unread := template.unread_fields(chat):
            for message in chat.messages:
                self._account.close_fields(message, message.keys() - set(unread), "message")
        rendered = template.with_replies(chat, trained)
        if rendered.num_shortened:
            fate = "shortened by the chat template, which drops text such as earlier reasoning"
            self._account.tally("", "message", fate, count=rendered.num_shortened)
        if self._tokenizer.control.has_mask(rendered.text):
            fate = "as plain text (data.allow_special_tokens=true makes them tokens)"
            self._account.tally("reads the special tokens in", "chat", fate, [self._place])
        return Exchange(as_text(rendered.text, "chat"), rendered.replies, True)

    def _is_trained(self, message: Message) -> bool:
        """Also checks that all of the message is understood."""
        role = message["role"]
        is_own = self._data.roles.get(role) == role or (role == "ipython" and self._tokenizer.chat.mentions(role))
        if role not in ROLES and not is_own:
            setting = shlex.quote(f"data.roles.{role[:40]}=ROLE")
            raise InputError(
                f"a message has the role {role[:40]!r}, which is unknown.",
                f"{suggest(role, ROLES)} Correct it, or say what it stands for: --set {setting}",
            )
        for call in message.get("tool_calls", ()):
            if not isinstance(call["function"]["arguments"], dict):
                name = call["function"]["name"]
                raise InputError(f"the arguments of the call to {name!r} are not a JSON object.", "Correct them.")
            self._account.close_fields(call, ("id", "type", "function"), "tool call")
            self._account.close_fields(call["function"], ("name", "arguments"), "tool call")
        weight = _WEIGHTS.get(str(message.get("weight", 1)).strip().lower())
        if weight is None:
            raise InputError(f"a message has the weight {str(message['weight'])[:40]}.", "Give it 0 or 1.")
        if role != "assistant" or not weight:
            return False
        says_something = bool(message["content"].strip() or "tool_calls" in message or message.get("reasoning_content"))
        self._account.tally("does not train on", "message", "with an empty reply", [self._place], not says_something)
        return says_something
