"""Turns tokens into text as they come, holding back half a character and the start of a stop string."""

import codecs
import dataclasses
from collections.abc import Sequence

from meshwright.engine.request import Token
from meshwright.text.tokenizer import Tokenizer


def spell_out(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """The characters that each token completes."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(tokenizer.spell(each)) for each in ids]


class TextStream:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._held: list[Token] = []
        self.stopped = False
        # A prompt of ids may end inside a character, which the reply then completes or abandons.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoder.decode(b"".join(map(tokenizer.spell, prompt[-4:])))
        self._inherited = self._mid_character

    @property
    def _mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def _decode(self, spelling: bytes, final: bool = False) -> str:
        text = self._decoder.decode(spelling, final)
        if text and self._inherited:
            text = text.removeprefix("\ufffd")
            self._inherited = False
        return text

    def add(self, token: Token) -> list[Token]:
        """The tokens, with their text, that are now certain to be part of the reply."""
        self._held.append(dataclasses.replace(token, text=self._decode(self._tokenizer.spell(token.id))))
        text = "".join(each.text for each in self._held)
        if found := [text.index(each) for each in self._stop if each in text]:
            self.stopped = True
            return self._cut(min(found))
        certain = next(
            (start for start in range(len(text)) if any(each.startswith(text[start:]) for each in self._stop)),
            len(text),
        )
        count = length = 0
        for index, each in enumerate(self._held[: -1 if self._mid_character else None]):
            length += len(each.text)
            if length <= certain and each.text:
                count = index + 1
        released = self._held[:count]
        self._held = self._held[count:]
        return released

    def _cut(self, length: int) -> list[Token]:
        kept = []
        for each in self._held:
            if length > 0:
                kept.append(dataclasses.replace(each, text=each.text[:length]))
            length -= len(each.text)
        self._held = []
        return kept

    def finish(self) -> list[Token]:
        """All that was held back."""
        if self._held:
            last = self._held.pop()
            self._held.append(dataclasses.replace(last, text=last.text + self._decode(b"", final=True)))
        return self._held
