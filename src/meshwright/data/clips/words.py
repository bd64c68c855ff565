"""A vocabulary of whole words, in lower case."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np
from tokenizers import normalizers, pre_tokenizers

_FIRST = 1  # 0 is padding.
_NORMALIZER = normalizers.Sequence([normalizers.NFKC(), normalizers.BertNormalizer(strip_accents=False)])


def words_of(text: str) -> list[str]:
    """Without punctuation. Each Chinese character is a word."""
    clean = _NORMALIZER.normalize_str(text.encode(errors="replace").decode())
    return [
        word for word, _ in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(clean) if any(map(str.isalnum, word))
    ]


def commonest(texts: Iterable[str], vocab_size: int) -> list[str]:
    counts = collections.Counter(word for text in texts for word in words_of(text))
    return sorted(counts, key=lambda word: (-counts[word], word))[: vocab_size - _FIRST]


def table_size(words: Sequence[str]) -> int:
    """Rounded up, so that a mesh can split it."""
    return -(-(len(words) + _FIRST) // 64) * 64


class Vocabulary:
    def __init__(self, words: Sequence[str], length: int) -> None:
        self._ids = {word: index for index, word in enumerate(words, _FIRST)}
        self._length = length

    def encode(self, text: str) -> np.ndarray:
        """Unknown words are left out: a token for them would go untrained wherever the vocabulary has room."""
        ids = [self._ids[word] for word in words_of(text) if word in self._ids][: self._length]
        return np.array(ids + [0] * (self._length - len(ids)), np.int32)

    def unknown(self, text: str) -> list[str]:
        return [word for word in words_of(text) if word not in self._ids]
