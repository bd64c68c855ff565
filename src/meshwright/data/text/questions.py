"""Reads records as prompts for a model to answer, each with what a reward needs to judge the reply."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.config.language import DataConfig
from meshwright.data.tables.fields import Fields, as_text, plain_name
from meshwright.data.text.exchanges import Renderer
from meshwright.data.text.reading import RecordReader
from meshwright.data.text.shapes import (
    KNOWN_NAMES,
    MESSAGES,
    Instruction,
    as_messages_if_so,
    asking_names,
    take_chat,
    take_instruction,
)
from meshwright.errors import InputError, at_place
from meshwright.io.account import Account
from meshwright.io.file_types import format_of, open_text, read_lines
from meshwright.text.messages import Chat, Message, read_messages
from meshwright.text.tokenizer import Tokenizer

# The first of these that a record has is its expected answer.
_ANSWERS = ("answer", "answers", "ground_truth", "expected", "completion", "response", "output", "solution", "chosen")
_SHAPES = "Call it prompt, question or messages, or name yours: --set data.columns.prompt=NAME"


class Question(NamedTuple):
    place: str
    ids: list[int]
    prompt: str | list[Message]  # As the record has it.
    answers: list[str]  # Any of them is right.
    columns: dict[str, Any]
    is_chat: bool


class QuestionReader(RecordReader[Question]):
    """A prompt gets the form that supervised training gives the same record."""

    reads_all_columns = True

    def __init__(
        self,
        tokenizer: Tokenizer,
        data: DataConfig,
        account: Account,
        uses_all_columns: bool,
        is_wanted: Callable[[Fields], bool] | None = None,
    ) -> None:
        """`uses_all_columns` says that a function of the user's is handed them."""
        self._renderer = Renderer(tokenizer, data, account)
        self._uses_all_columns = uses_all_columns
        self._is_wanted = is_wanted
        columns = data.columns
        self._prompt = plain_name(columns.prompt)
        self._messages = MESSAGES if columns.messages == "messages" else (plain_name(columns.messages),)
        self._answers = _ANSWERS if columns.completion == "completion" else (plain_name(columns.completion),)
        self._roles = {name.strip().lower(): role.strip().lower() for name, role in data.roles.items()}
        super().__init__(data, account, {*KNOWN_NAMES, self._prompt, *self._messages, *self._answers})

    def _from_text(self, path: Path) -> Iterator[Question]:
        if format_of(path) == "tfrecords":
            raise InputError(f"{path} holds tokens, and no prompts.", "Give records, or a text with a prompt a line.")
        self._account.guess("each line of a text file is one prompt")
        with open_text(path) as file:
            for number, line in enumerate(read_lines(file, path), 1):
                if line.strip():
                    self._place = f"line {number}"
                    with at_place(f"{path}, {self._place}: "):
                        yield from self.from_record(Fields({self._prompt: line.rstrip()}))

    def from_record(self, fields: Fields) -> Iterator[Question]:
        if self._is_wanted and not self._is_wanted(Fields(fields.as_dict())):
            return
        shape, prompt, last_reply = self._take_prompt(fields)
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            self._account.skip("record", "with an empty prompt", self._place)
            return
        ids = self._renderer.prompt(shape, fields, self._place)
        answers = self._take_answers(fields) or last_reply
        if not self._uses_all_columns:
            fields.close(self._account)
        is_chat = isinstance(shape, Chat) or (isinstance(shape, Instruction) and self._renderer.makes_chats)
        yield Question(self._place, ids, prompt, answers, fields.as_dict(), is_chat)

    def _take_prompt(self, fields: Fields) -> tuple[str | Instruction | Chat, str | list[Message], list[str]]:
        """What is asked; the same as a reward sees it; and the reply with which a chat ended."""
        own = as_messages_if_so(fields.peek(self._prompt))
        if isinstance(own, list) or (own is None and fields.find(*self._messages)):
            given = fields.take(self._prompt) if own else fields.take(*self._messages)
            messages = read_messages(own or given, self._roles)
            has_reply = len(messages) > 1 and messages[-1]["role"] == "assistant"
            last_reply = [_text_of(messages.pop())] if has_reply else []
            return take_chat(fields, messages), messages, last_reply
        if own is not None and (self._prompt != "prompt" or self._is_plain(fields)):
            text = as_text(fields.take(self._prompt), "prompt")
            if self._data.columns.input and (more := fields.take(plain_name(self._data.columns.input))):
                text += ("" if text[-1:].isspace() else "\n\n") + as_text(more, "input")
            if self._data.chat or not self._is_plain(fields):
                return take_chat(fields, [{"role": "user", "content": text}]), text, []
            if self._renderer.makes_chats:
                self._account.guess("its prompts are plain text; data.chat=true would put them in the chat template")
            return text, text, []
        if asking_names(fields):
            instruction = take_instruction(fields)
            return instruction, "\n\n".join(instruction.parts), []
        if fields.has(self._prompt, *self._messages, "question", "instruction"):
            return "", "", []
        raise InputError(f"there is no prompt among the fields {fields}.", _SHAPES)

    def _is_plain(self, fields: Fields) -> bool:
        """A prompt with a completion is text to go on with, and so is one alone where there is no template."""
        has_reply = fields.has("completion", "response") or isinstance(as_messages_if_so(fields.peek("chosen")), str)
        is_pair = has_reply or self._answers != _ANSWERS
        is_instruction = self._prompt == "prompt" and fields.has("answer", "solution", "output")
        return is_pair or not (self._renderer.makes_chats or is_instruction)

    def _take_answers(self, fields: Fields) -> list[str]:
        name = next((each for each in self._answers if fields.find(each)), None)
        if name is None:
            return []
        self._account.guess(f"the expected answer is the field {fields.find(name)!r}")
        value = as_messages_if_so(fields.take(name))
        if isinstance(value, dict) and isinstance(value.get("text"), list):  # As in SQuAD.
            value = value["text"]
        if (
            isinstance(value, list)
            and isinstance(value[-1], dict)
            and not value[-1].keys().isdisjoint(("role", "from"))
        ):
            return [_text_of(read_messages(value, self._roles)[-1])]
        values = value if isinstance(value, list) else [value]
        return [json.dumps(each) if isinstance(each, dict | list) else as_text(each, "answer") for each in values]


def _text_of(reply: Message) -> str:
    return reply["content"] or json.dumps([call["function"] for call in reply.get("tool_calls", ())])
