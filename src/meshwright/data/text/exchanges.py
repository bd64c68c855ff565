"""Writes a prompt with its replies as the text that a model sees, and finds the replies in it."""

import shlex
from typing import NamedTuple

from meshwright.config.language import DataConfig
from meshwright.data.tables.fields import Fields, as_text
from meshwright.data.text.shapes import Instruction, Pair, take_chat
from meshwright.errors import InputError, suggest
from meshwright.io.account import Account
from meshwright.text.chat import Span
from meshwright.text.messages import ROLES, Chat, Message
from meshwright.text.tokenizer import Tokenizer

_WEIGHTS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


class Exchange(NamedTuple):
    text: str
    replies: list[Span]
    is_chat: bool  # Its template has written the special tokens.


def joined(pair: Pair) -> Exchange:
    return Exchange(pair.prompt + pair.completion, [(len(pair.prompt), len(pair.prompt) + len(pair.completion))], False)


class Renderer:
    def __init__(self, tokenizer: Tokenizer, data: DataConfig, account: Account) -> None:
        self._tokenizer = tokenizer
        self._data = data
        self._account = account
        self.makes_chats = tokenizer.template_source is not None if data.chat is None else data.chat

    def exchange(self, shape: Pair | Instruction | Chat, fields: Fields, place: str) -> Exchange:
        """`fields` are those of the shape's record, and `place` is where that stands."""
        if isinstance(shape, Pair):
            return joined(shape)
        if isinstance(shape, Chat):
            return self._chat(shape, place)
        if self.makes_chats:
            return self._chat(self._as_chat(shape, fields), place)
        return joined(Pair(self._under_headings(shape), shape.answer or ""))

    def prompt(self, shape: str | Instruction | Chat, fields: Fields, place: str) -> list[int]:
        """The tokens after which the model is to reply."""
        if isinstance(shape, Instruction):
            shape = self._as_chat(shape, fields) if self.makes_chats else self._under_headings(shape)
        if isinstance(shape, str):
            return self._tokenizer.encode(shape)
        messages = self._with_system(shape.messages)
        for message in messages:
            self._is_trained(message, place)  # For its checks.
        text = self._tokenizer.chat.render(self._prepared(messages, shape, place), prompt=True)
        return self._tokenizer.encode_rendered(self._checked(text, place))

    def _under_headings(self, instruction: Instruction) -> str:
        layout = Instruction(["..."] * len(instruction.parts[:2]), None, None, [], "").as_prompt()
        self._account.guess(f"the fields {instruction.fields} are read as plain text. Prompt the model with {layout!r}")
        return instruction._replace(system=instruction.system or self._data.system).as_prompt()

    def _as_chat(self, instruction: Instruction, fields: Fields) -> Chat:
        self._account.guess(f"the fields {instruction.fields} are read as a chat, in the model's template")
        return take_chat(fields, instruction.as_messages())

    def _chat(self, chat: Chat, place: str) -> Exchange:
        messages = self._with_system(chat.messages)
        trained = [index for index, message in enumerate(messages) if self._is_trained(message, place)]
        if trained and (num_after := len(messages) - 1 - trained[-1]):
            self._account.tally("has", "message", "after a chat's last trained reply", [place], num_after)
        rendered = self._tokenizer.chat.with_replies(self._prepared(messages, chat, place), trained)
        if rendered.num_shortened:
            fate = "shortened by the chat template, which drops text such as earlier reasoning"
            self._account.tally("", "message", fate, count=rendered.num_shortened)
        return Exchange(self._checked(rendered.text, place), rendered.replies, True)

    def _with_system(self, messages: list[Message]) -> list[Message]:
        if self._data.system and not (messages and messages[0]["role"] == "system"):
            return [{"role": "system", "content": self._data.system}, *messages]
        return messages

    def _prepared(self, messages: list[Message], chat: Chat, place: str) -> Chat:
        """These messages, with the chat's tools and variables, ready for the template."""
        data = self._data
        template = self._tokenizer.chat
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
            self._account.tally("the chat template leaves out the tools of", "chat", "", [place])

        if unread := template.unread_fields(chat):
            for message in chat.messages:
                self._account.close_fields(message, message.keys() - set(unread), "message")
        return chat

    def _checked(self, text: str, place: str) -> str:
        if self._tokenizer.control.has_mask(text):
            fate = "as plain text (data.allow_special_tokens=true makes them tokens)"
            self._account.tally("reads the special tokens in", "chat", fate, [place])
        return as_text(text, "chat")

    def _is_trained(self, message: Message, place: str) -> bool:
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
        self._account.tally("does not train on", "message", "with an empty reply", [place], not says_something)
        return says_something
