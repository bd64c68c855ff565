"""From a prompt as people give it (text, token ids or chat messages) to the ids that the model sees."""

from collections.abc import Mapping, Sequence
from typing import Any

from meshwright.errors import InputError, PromptTooLongError
from meshwright.io.terminal import warn
from meshwright.text.messages import Chat, read_messages
from meshwright.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
Variables = Mapping[str, Any] | None

_MAX_WARNINGS = 20


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, allow_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._allow_special_tokens = allow_special_tokens
        self._told: set[str] = set()

    def __call__(self, prompt: Prompt | Chat, context: int, variables: Variables = None) -> list[int]:
        try:
            ids = self._encode(prompt, context, variables or {})
        except UnicodeEncodeError as error:
            raise InputError("The prompt is not UTF-8 text.", "Check its encoding, or the terminal's.") from error
        if not 0 < len(ids) <= context:
            kind = PromptTooLongError if ids else InputError
            raise kind(f"The prompt has {len(ids):,} tokens.", f"Give 1 to {context:,}, the model's context.")
        if outside := [each for each in ids if not 0 <= each < self._vocab_size]:
            raise InputError(
                f"The prompt holds the token id {outside[0]}.",
                f"This model's ids run from 0 to {self._vocab_size - 1}.",
            )
        return ids

    def _encode(self, prompt: Any, context: int, variables: Mapping[str, Any]) -> list[int]:
        tokenizer = self._tokenizer
        if isinstance(prompt, str):
            prompt.encode()
            self._check_length(prompt, context)
            return tokenizer.encode(prompt) or [tokenizer.opening]
        if not isinstance(prompt, Chat):
            if not (len(prompt) and isinstance(prompt[0], Mapping)):
                return [int(each) for each in prompt]
            prompt = Chat(read_messages(list(prompt)))
        chat = prompt._replace(variables={**variables, **prompt.variables})
        text = tokenizer.render_prompt(chat, self._allow_special_tokens)
        self._check_length(text, context)
        chat = tokenizer.chat.adapted(chat)
        for part in tokenizer.chat.omissions(chat):
            self._warn_once(f"The model's chat template has no place for {part}, so the model does not see them.")
        for name in chat.variables:
            if not tokenizer.chat.mentions(name):
                self._warn_once(f"The model's chat template has no variable {name[:80]!r}, so that changes nothing.")
        for name in tokenizer.chat.unread_fields(chat):
            self._warn_once(f"The model's chat template does not read the field {name[:80]!r} of a message.")
        return tokenizer.encode_rendered(text)

    def _check_length(self, text: str, context: int) -> None:
        if self._tokenizer.is_longer(text, context):
            raise PromptTooLongError(
                f"The prompt has more than {context:,} tokens.", f"Give 1 to {context:,}, the model's context."
            )

    def _warn_once(self, text: str) -> None:
        if text not in self._told and len(self._told) < _MAX_WARNINGS:
            self._told.add(text)
            warn(text)
