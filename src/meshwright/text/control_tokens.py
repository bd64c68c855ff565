"""Keeps the text of a control token, such as <|im_end|>, from becoming that token when a message holds it.

Before a chat is rendered, each such text in it is masked: its first character is swapped for one that Unicode does not
assign. So only the template writes control tokens, and every offset in the result stays true. A tokenizer that knows
the tokens by their masked spellings alone then reads the text with the masks turned round.
"""

import json
import re
from collections.abc import Collection
from typing import Any

import tokenizers

_UNASSIGNED = 0xC0000


def _mask_of(character: str) -> str:
    return chr(_UNASSIGNED + ord(character) % 0x20000)


class ControlTokens:
    def __init__(self, texts: Collection[str]) -> None:
        self.texts = sorted(texts, key=len, reverse=True)
        self._unmasked = {_mask_of(text[0]): text[0] for text in self.texts}
        tokens = "|".join(map(re.escape, self.texts)) or "(?!)"
        masks = "|".join(self._unmasked) or "(?!)"
        self._token = re.compile(tokens)
        self._mask = re.compile(masks)
        self._either = re.compile(f"{masks}|{tokens}")

    def masked(self, value: Any) -> Any:
        """Every text in a value, at any depth."""
        if isinstance(value, str):
            while self._token.search(value):  # More than once only where two tokens overlap.
                value = self._token.sub(self._turned, value)
            return value
        if isinstance(value, dict):
            return {self.masked(key): self.masked(each) for key, each in value.items()}
        return list(map(self.masked, value)) if isinstance(value, list | tuple) else value

    def has_mask(self, text: str) -> bool:
        return not text.isascii() and self._mask.search(text) is not None

    def unmasked(self, text: str) -> str:
        return self._mask.sub(self._turned, text)

    def turned(self, text: str) -> str:
        """With the template's tokens masked, and the messages' as they were written."""
        return self._either.sub(self._turned, text)

    def _turned(self, match: re.Match[str]) -> str:
        return self._unmasked.get(match[0]) or _mask_of(match[0][0]) + match[0][1:]


class LiteralEncoder:
    """Tokenises a text in which control tokens' texts are masked, and gives ordinary tokens for those."""

    def __init__(self, backend: Any, control: ControlTokens) -> None:
        description = json.loads(backend.to_str())
        originals = [each for each in description["added_tokens"] if each["content"] in control.texts]
        for each in originals:
            each["special"] = True
        self._control = control
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        self._backend.encode_special_tokens = True  # It no longer looks for the originals.
        self._ids = {}
        for each in originals:
            flags = {key: each[key] for key in ("single_word", "lstrip", "rstrip", "normalized")}
            self._backend.add_tokens([tokenizers.AddedToken(control.masked(each["content"]), **flags)])
            self._ids[self._backend.token_to_id(control.masked(each["content"]))] = each["id"]
        self._forbidden = {each["id"]: each["content"] for each in originals}

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and where in the text each is."""
        turned = self._control.turned(text)
        encoding = self._backend.encode(turned)
        ids = []
        offsets = []
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            spelling = [self._ids.get(token, token)]
            if token in self._forbidden and self._forbidden[token] in turned[start:stop]:
                # The vocabulary itself has the text as a word, so it is spelt a character at a time.
                spelling = [
                    each.id for letter in self._forbidden[token] for each in self._backend.model.tokenize(letter)
                ]
            ids += spelling
            offsets += [(start, stop)] * len(spelling)
        return ids, offsets
