"""Renders chats with a model's own template, and finds the replies in the result.

Stock templates do not mark replies, and some rewrite earlier turns as a chat grows. So a reply starts
where the prompt for it ends, and runs to the template's end-of-turn token.
"""

import datetime
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from meshwright.errors import InputError

Span = tuple[int, int]
Message = dict[str, Any]

MAX_MESSAGES = 1000
_MARK = "\ue000reply\ue001"
# Templates that print today's date get this one, so that the same data always gives the same tokens.
_DATE = datetime.date(2025, 1, 1)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_SHAPE = 'Write each message as {"role": "user" or "assistant", "content": "..."}.'


class RenderedChat(NamedTuple):
    text: str
    replies: list[Span]
    num_shortened: int  # Replies of which the template left something out.


def read_messages(value: Any) -> list[Message]:
    """Takes OpenAI's shape, ShareGPT's, and either as JSON text in a table's cell."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InputError("the messages are text, and not a JSON list.", _SHAPE) from error
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise InputError("the messages are not a list of objects.", _SHAPE)
    if len(value) > MAX_MESSAGES:
        raise InputError(f"the chat has {len(value):,} messages, and the limit is {MAX_MESSAGES:,}.", "Split it.")
    return [_read_message(each) for each in value]


def _read_message(given: Message) -> Message:
    message = {key.strip().lower(): value for key, value in given.items() if value is not None}
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(role, str) or not isinstance(content, str | int | float):
        raise InputError("a message lacks a role, or its content is not text.", _SHAPE)
    role = role.strip().lower()
    return message | {"role": _ROLES.get(role, role), "content": str(content)}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], added_tokens: Sequence[str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_DATE.strftime)
        # transformers' own tag for marking replies has nothing to tell us.
        source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template, line {error.lineno}: {error.message}", "Correct the template."
            ) from error
        self._added_tokens = added_tokens

    def render(self, messages: Sequence[Message], *, prompt: bool = False, tools: Any = None) -> str:
        """With `prompt`, the text ends where the next reply would begin."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=prompt, tools=tools)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise InputError(
                f"the chat template refuses these messages ({error}).", "Reshape them as it asks."
            ) from error

    @functools.cached_property
    def end_of_turn(self) -> str:
        probe = self.render([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}])
        after = probe.partition(_MARK)[2]
        found = [(after.index(token), -len(token), token) for token in self._added_tokens if token in after]
        if not found:
            raise InputError(
                "the chat template ends a reply with none of this tokenizer's special tokens, "
                "so the model could not learn to stop.",
                "Use a template that writes {{ eos_token }} after each reply: --set data.chat_template=FILE",
            )
        return min(found)[2]

    def with_replies(self, messages: Sequence[Message], first: int = 0, tools: Any = None) -> RenderedChat:
        """The chat's text, and the span of each reply from message `first` on, with its end-of-turn token."""
        text, num_shortened = self.render(messages, tools=tools), 0
        replies: list[Span] = []
        for index, message in enumerate(messages):
            if index < first or message["role"] != "assistant":
                continue
            start, end_of_content = self._locate(text, messages, index, tools)
            stop = text.find(self.end_of_turn, end_of_content)
            if stop < 0 or (replies and start < replies[-1][1]):
                raise InputError(
                    f"the chat template gives message {index + 1} no turn of its own.",
                    "Put a user's message between replies, or use another template: --set data.chat_template=FILE",
                )
            replies.append((start, stop + len(self.end_of_turn)))
            kept = "".join(text[start:stop].split())
            written = (message["content"], message.get("reasoning_content"))
            num_shortened += any("".join(str(part).split()) not in kept for part in written if part)
        return RenderedChat(text, replies, num_shortened)

    def _locate(self, text: str, messages: Sequence[Message], index: int, tools: Any) -> Span:
        """Where a reply starts, and a place from which the next end-of-turn token is its own."""
        content = messages[index]["content"].strip()
        before = self.render(messages[:index], prompt=True, tools=tools) if index else None
        if before is not None and text.startswith(before) and before != self.render(messages[:index], tools=tools):
            start = len(before)
            quotes_the_token = self.end_of_turn in content and content in text[start:]
            return start, text.index(content, start) + len(content) if quotes_the_token else start
        # The prompt says nothing of where the reply is, so see what changes when the reply does.
        marked = [*messages[:index], messages[index] | {"content": _MARK}, *messages[index + 1 :]]
        other = self.render(marked, tools=tools)
        start = _shared_length(text, other)
        end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
        # Llama 2 writes a space after the prompt, and the model has to produce it.
        if before is not None and text.startswith(before) and not text[len(before) : start].strip():
            start = min(start, len(before))
        return start, end
