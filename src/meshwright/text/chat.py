"""Renders chats with a model's own template, and finds the replies in the result.

Stock templates do not mark replies, and some rewrite earlier turns as a chat grows. So a reply starts
where the prompt for it ends, and runs to the template's end-of-turn token.
"""

import contextlib
import datetime
import functools
import hashlib
import json
import os
import re
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from meshwright.errors import InputError
from meshwright.text.messages import MESSAGE_FIELDS, Chat, Message

Span = tuple[int, int]

_MARK = "\ue000reply\ue001"
# In training, templates that print today's date get this one, so that the same data always gives the same tokens.
_TRAINING_DAY = datetime.date(2025, 1, 1)
_NO_SPACE = dict.fromkeys(map(ord, string.whitespace))
_PROBING_TOOL = {"description": "A tool.", "parameters": {"type": "object", "properties": {}, "required": []}}
_RESERVED = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")


class RenderedChat(NamedTuple):
    text: str
    replies: list[Span]
    num_shortened: int  # Replies of which the template left something out.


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
        environment.globals.update(special_tokens, raise_exception=_refuse)
        # transformers' own tag for marking replies has nothing to tell us.
        source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template, line {error.lineno}: {error.message}", "Correct the template."
            ) from error
        self.variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
        self._added_tokens = added_tokens
        self._special_names = frozenset(special_tokens)
        self._words = frozenset(re.findall(r"\w+", source))
        self._omissions: dict[str, list[str]] = {}

    def mentions(self, word: str) -> bool:
        """Whether the template could know a role, a field or a variable of this name."""
        return word in self._words

    def render(self, chat: Chat, *, prompt: bool = False, day: datetime.date = _TRAINING_DAY) -> str:
        """With `prompt`, the text ends where the next reply would begin."""
        if taken := [name for name in chat.variables if name in _RESERVED or name in self._special_names]:
            raise InputError(f"chat_template_kwargs cannot set {taken[0]!r}.", "Leave it out.")
        given = {"messages": chat.messages, "tools": chat.tools, "add_generation_prompt": prompt}
        try:
            return self._template.render({**chat.variables, **given, "strftime_now": day.strftime})
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, LookupError, RecursionError) as error:
            raise InputError(
                f"the chat template refuses these messages ({error}).", "Reshape them as it asks."
            ) from error

    @functools.cached_property
    def end_of_turn(self) -> str:
        probe = self.render(Chat([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]))
        after = probe.partition(_MARK)[2]
        found = [(after.index(token), -len(token), token) for token in self._added_tokens if token in after]
        if not found:
            raise InputError(
                "the chat template ends a reply with none of this tokenizer's special tokens, "
                "so the model could not learn to stop.",
                "Use a template that writes {{ eos_token }} after each reply: --set data.chat_template=FILE",
            )
        return min(found)[2]

    @functools.cached_property
    def turn_tokens(self) -> dict[str, int]:
        """The added tokens that open and close turns, with their counts in a chat of three or four turns.

        Not every tokenizer marks them as special.
        """
        turns = [{"role": role, "content": "Hello"} for role in ("system", "user", "assistant", "user")]
        for messages in (turns, turns[1:]):
            with contextlib.suppress(InputError):
                text = self.render(Chat(messages))
                return {token: text.count(token) for token in self._added_tokens if token in text}
        return {}

    @functools.cached_property
    def _wants_text_arguments(self) -> bool:
        """Most templates write a call's arguments as JSON themselves. Some expect them as text, as OpenAI has them."""

        def writes_json(arguments: Any) -> bool:
            call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
            messages: list[Message] = [
                {"role": "user", "content": "Hello"},
                {"role": "assistant", "content": "", "tool_calls": [call]},
            ]
            with contextlib.suppress(InputError):
                text = self.render(Chat(messages))
                return '{"key": "value"}' in text and '{{"key"' not in text  # Gemma 4's adds braces of its own.
            return False

        return writes_json('{"key": "value"}') and not writes_json({"key": "value"})

    def adapted(self, chat: Chat) -> Chat:
        """With the arguments of its tool calls in the form that this template takes."""
        if not any("tool_calls" in each for each in chat.messages) or not self._wants_text_arguments:
            return chat

        def as_text(function: Message) -> Message:
            arguments = function["arguments"]
            return function | {"arguments": arguments if isinstance(arguments, str) else _to_json(arguments)}

        return chat._replace(messages=[_with_functions(each, as_text) for each in chat.messages])

    def omissions(self, chat: Chat) -> list[str]:
        """What the template has no place for, in words. It is found by rendering a mark in the place of each part."""
        shape = [(each["role"], bool(each["content"]), len(each.get("tool_calls", ()))) for each in chat.messages]
        key = hashlib.sha256(repr((shape, bool(chat.tools), sorted(chat.variables.items()))).encode()).hexdigest()
        if key not in self._omissions:
            if len(self._omissions) > 1000:
                self._omissions.clear()
            self._omissions[key] = self._find_omissions(chat)
        return self._omissions[key]

    def unread_fields(self, chat: Chat) -> list[str]:
        """The fields of its messages, beside the usual ones, that make no difference to the text."""
        whole = functools.cache(lambda: self.render(chat))

        def matters(name: str) -> bool:
            without = [{key: value for key, value in each.items() if key != name} for each in chat.messages]
            with contextlib.suppress(InputError):
                return self.render(chat._replace(messages=without)) != whole()
            return True

        names = dict.fromkeys(name for message in chat.messages for name in message if name not in MESSAGE_FIELDS)
        return [name for name in names if not (self.mentions(name) and matters(name))]

    def _find_omissions(self, chat: Chat) -> list[str]:
        parts: list[str] = []

        def mark(part: str) -> str:
            parts.append(part)
            return f"MeshwrightPart{len(parts) - 1}End"

        def marked(message: Message) -> Message:
            if "tool_calls" in message:  # Many templates drop the words beside a call, which is counted elsewhere.
                return _with_functions(message, lambda function: function | {"name": mark("tool calls")})
            content = message["content"] and mark(f"messages of the role {message['role'][:40]!r}")
            return message | {"content": content}

        messages = list(map(marked, chat.messages))
        tools = chat.tools and [{"type": "function", "function": _PROBING_TOOL | {"name": mark("a list of tools")}}]
        text = self.render(Chat(messages, tools, chat.variables))
        found = set(map(int, re.findall(r"MeshwrightPart(\d+)End", text)))
        return list(dict.fromkeys(part for index, part in enumerate(parts) if index not in found))

    def with_replies(self, chat: Chat, trained: Sequence[int]) -> RenderedChat:
        """The chat's text, and the span of each of the `trained` messages, with its end-of-turn token."""
        text = self.render(chat)
        num_shortened = 0
        replies: list[Span] = []
        for index in trained:
            start, end_of_content = self._locate(text, chat, index)
            stop = text.find(self.end_of_turn, end_of_content)
            if stop < 0 or (replies and start < replies[-1][1]):
                raise InputError(
                    f"the chat template gives message {index + 1} no turn of its own.",
                    "Put a user's message between replies, or use another template: --set data.chat_template=FILE",
                )
            replies.append((start, stop + len(self.end_of_turn)))
            kept = text[start:stop].translate(_NO_SPACE)
            written = (chat.messages[index].get(key) for key in ("content", "reasoning_content"))
            num_shortened += any(str(part).translate(_NO_SPACE) not in kept for part in written if part)
        return RenderedChat(text, replies, num_shortened)

    def _changed_reply(self, message: Message) -> Message:
        """Without its calls too, as some templates write those alone, and ignore the content."""
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": _MARK}

    def _locate(self, text: str, chat: Chat, index: int) -> Span:
        """Where a reply starts, and a place from which the next end-of-turn token is its own."""
        messages = chat.messages
        content = messages[index]["content"].strip()
        earlier = chat._replace(messages=messages[:index])
        before = self.render(earlier, prompt=True) if index else None
        if before is not None and text.startswith(before) and before != self.render(earlier):
            start = len(before)
            quotes_the_token = self.end_of_turn in content and content in text[start:]
            return start, text.index(content, start) + len(content) if quotes_the_token else start
        # The prompt says nothing of where the reply is, so see what changes when the reply does.
        changed = self._changed_reply(messages[index])
        other = self.render(chat._replace(messages=[*messages[:index], changed, *messages[index + 1 :]]))
        start = _shared_length(text, other)
        end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
        # Llama 2 writes a space after the prompt, and the model has to produce it.
        if before is not None and text.startswith(before) and not text[len(before) : start].strip():
            start = min(start, len(before))
        return start, end


def _with_functions(message: Message, change: Callable[[Message], Message]) -> Message:
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [call | {"function": change(call["function"])} for call in message["tool_calls"]]}
