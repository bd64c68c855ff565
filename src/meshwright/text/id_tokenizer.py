"""Stands in for the tokenizer of a model that has none: a text is its token ids, written out as numbers."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from meshwright.errors import InputError
from meshwright.io.files import write_json
from meshwright.text.tokenizer import Tokenizer

_END = "<|endoftext|>"


class IdTokenizer(Tokenizer):
    def __init__(self, vocab_size: int, model: str) -> None:
        # The end token lies past the model's vocabulary, so nothing stops a text early.
        words = {str(token): token for token in range(vocab_size)} | {_END: vocab_size}
        with tempfile.TemporaryDirectory() as name:
            tokenizers.Tokenizer(tokenizers.models.WordLevel(words, _END)).save(str(Path(name, "tokenizer.json")))
            write_json(Path(name, "tokenizer_config.json"), {"eos_token": _END})
            super().__init__(Path(name))
        self.folder = None
        self._model = model

    @property
    def opening(self) -> int:
        return 0

    def _refusal(self) -> InputError:
        return InputError(
            f"{self._model} has no tokenizer.json, so it reads only token ids, such as '5 17 3'.",
            "Borrow a tokenizer with --tokenizer MODEL, or when training with the setting model.tokenizer=MODEL.",
        )

    def encode_many(self, texts: Sequence[str], *, opening: bool) -> list[list[int]]:
        words = [re.findall(r"[^\s,\[\]]+", text) for text in texts]
        if not all(re.fullmatch(r"[0-9]{1,9}", word) for each in words for word in each):
            raise self._refusal()
        return [list(map(int, each)) for each in words]

    def encode_rendered(self, text: str, opening: bool = True) -> list[int]:
        return self.encode_many([text], opening=opening)[0]

    def encode_marked(self, texts: Sequence[Any], opening: bool = True) -> list[tuple[list[int], np.ndarray]]:
        if texts:
            raise self._refusal()
        return []
