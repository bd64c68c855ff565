"""Turns sentences into rows of token ids of one length, for a pretrained text encoder."""

import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from meshwright.errors import InputError
from meshwright.io.files import read_optional_json, read_text

_MAX_CHARACTERS = 20_000  # No more is read, as no more could fit in the tokens.
_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")


class SentenceTokenizer:
    def __init__(self, folder: Path, length: int, vocab_size: int) -> None:
        path = folder / "tokenizer.json"
        if not path.exists():
            raise InputError(
                f"{folder} has no tokenizer.json, so the model cannot read text.",
                "Copy that file from the model that this one was made from.",
            )
        try:
            self._tokenizer = Tokenizer.from_str(read_text(path))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{path} is not a tokenizer ({error}).", "Fetch it again.") from error
        if self._tokenizer.get_vocab_size() > vocab_size:
            raise InputError(f"{path} has more tokens than the model's {vocab_size:,}.", "Use its own tokenizer.")
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(length)
        self._tokenizer.encode_special_tokens = True  # The text of one, in a sentence, stays text.
        self._length = length

        settings = read_optional_json(folder / "tokenizer_config.json")
        padding = settings.get("pad_token")
        padding = padding.get("content") if isinstance(padding, dict) else padding
        self._pad_id: int = self._tokenizer.token_to_id(str(padding)) or 0
        # Two steps that the models were trained with, and that their tokenizer.json leaves out in whole or in part.
        self._lower_case = bool(settings.get("do_lower_case"))
        self._bare = settings.get("tokenizer_class") == "SiglipTokenizer"

    def _cleaned(self, sentence: str) -> str:
        text = sentence[:_MAX_CHARACTERS].encode(errors="replace").decode().strip()
        text = text.lower() if self._lower_case else text
        return _PUNCTUATION.sub("", text) if self._bare else text

    def encode(self, sentences: Sequence[str], pad_id: int | None = None) -> np.ndarray:
        """A sentence that is too long keeps its beginning."""
        rows = np.full((len(sentences), self._length), self._pad_id if pad_id is None else pad_id, np.int32)
        for row, sentence in zip(rows, sentences, strict=True):
            ids = self._tokenizer.encode(self._cleaned(sentence)).ids
            row[: len(ids)] = ids
        return rows

    def recipe(self) -> dict[str, Any]:
        """What another program must do beside applying tokenizer.json."""
        return {
            "lower_case": self._lower_case,
            "remove_punctuation": self._bare,
            "length": self._length,
            "pad_id": self._pad_id,
        }

    def notes(self, sentences: Sequence[str]) -> list[str]:
        cut = [each for each in sentences if self._tokenizer.encode(self._cleaned(each)).overflowing]
        note = f"{len(cut):,} of the texts are cut at the model's limit of {self._length} tokens"
        return [f"{note}, such as {cut[0][:60]!r}."] if cut else []
