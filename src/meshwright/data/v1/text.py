"""Text, prompts and chats: what was not recognised was dropped, and special tokens' texts became those tokens."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshwright.config.language import Columns
from meshwright.data import tfrecords
from meshwright.data.tables.fields import plain_name
from meshwright.data.text.examples import Example, Exchange, Tokens, split_documents
from meshwright.data.text.exchanges import joined
from meshwright.data.text.shapes import Pair
from meshwright.data.text.sources import TextSource
from meshwright.data.v1.files import format_of
from meshwright.data.v1.records import read_records
from meshwright.errors import InputError, at_place
from meshwright.text import chat, tokenizer
from meshwright.text.blocks import in_blocks, read_blocks
from meshwright.text.messages import Chat, Message

_OTHER_NAMES = {"conversations": "messages", "conversation": "messages", "response": "completion", "tools": "tools"}
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


COLUMNS = ("text", "prompt", "completion", "messages")


class _V1ChatTemplate(chat.ChatTemplate):
    def _changed_reply(self, message: Message) -> Message:
        return message | super()._changed_reply(message)


class V1Tokenizer(tokenizer.Tokenizer):
    _template_class = _V1ChatTemplate

    def _add_listed_tokens(self, folder: Path, settings: dict[str, Any], num_embeddings: Any) -> bool:
        return False


class V1ExampleReader:
    def __init__(self, words: tokenizer.Tokenizer, columns: Columns) -> None:
        self._tokenizer = words
        self._separator = re.compile(re.escape(words.eos_text))
        given = {kind: name.strip().lower() for kind, name in columns.model_dump(include=set(COLUMNS)).items()}
        self._chosen = {kind for kind, name in given.items() if name != kind}
        usual = _OTHER_NAMES | {kind: kind for kind in given}
        self._kinds = {name: kind for name, kind in usual.items() if kind not in self._chosen}
        self._kinds |= {given[kind]: kind for kind in sorted(self._chosen)}

    def read(self, source: TextSource) -> Iterator[Example]:
        for path in source.files:
            if format_of(path) in ("text", None):
                yield from split_documents(read_blocks(path), self._separator)
            elif format_of(path) == "tfrecords":
                for place, frame in tfrecords.read_file(path):
                    yield Tokens(tfrecords.to_tokens(frame, 2**30, place).tolist())
            else:
                for place, record in read_records(path, {*self._kinds, *map(plain_name, self._kinds)}):
                    with at_place(f"{path}, {place}: "):
                        yield from self._from_fields(self._fields(record))

    def _fields(self, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict):
            return {"messages" if isinstance(record, list) else "text": record}
        fields: dict[str, Any] = {}
        for name, value in record.items():
            if (kind := self._kinds.get(name.strip().lower())) and fields.get(kind) is None:
                fields[kind] = value
        return fields

    def _from_fields(self, fields: dict[str, Any]) -> Iterator[Example]:
        chosen = self._chosen | ({"completion"} if "prompt" in self._chosen else set())
        kinds = ("messages", "completion", "text") if "prompt" in fields else ("messages", "text")
        present = (kind for kind in kinds if (kind in chosen or not chosen) and fields.get(kind) not in (None, "", []))
        kind = next(present, None)
        if kind == "text":
            yield from split_documents(in_blocks(str(fields["text"])), self._separator)
        elif kind == "messages":
            yield self._chat([], fields["messages"], fields.get("tools"))
        elif kind and isinstance(fields["prompt"], list):
            yield self._chat(fields["prompt"], fields["completion"], fields.get("tools"))
        elif kind:
            yield joined(Pair("" if fields["prompt"] is None else str(fields["prompt"]), str(fields["completion"])))

    def _chat(self, context: list[Any], turns: Any, tools: Any) -> Exchange:
        if context and isinstance(turns, str):
            turns = [{"role": "assistant", "content": turns}]
        try:
            tools = json.loads(tools or "null") if isinstance(tools, str) else tools
            messages = list(map(_read_message, context + (json.loads(turns) if isinstance(turns, str) else turns)))
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            raise InputError("this is not a chat.", "Put back the data that the run began with.") from error
        trained = [index for index in range(len(context), len(messages)) if messages[index]["role"] == "assistant"]
        rendered = self._tokenizer.chat.with_replies(Chat(messages, tools or None), trained)
        return Exchange(rendered.text, rendered.replies, True)


def _read_message(given: Message) -> Message:
    message = {key.strip().lower(): value for key, value in given.items() if value is not None}
    role = message.get("role", message.get("from")).strip().lower()  # type: ignore[union-attr]
    content = message.get("content", message.get("value", ""))
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    return message | {"role": _ROLES.get(role, role), "content": str(content)}
