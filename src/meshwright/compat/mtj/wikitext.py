"""Undoes WikiText's spacing, with the result that mesh-transformer-jax's detokeniser gives."""

import re

_FIRST = [
    ("s '", "s'"),
    *((f" @{mark}@ ", mark) for mark in "-,."),
    *((f" {mark} ", f"{mark} ") for mark in ":;.!?,"),
]
_PAIRS = ("()", "[]", "{}", '""', "''")
_LAST = [
    *((" ".join("=" * depth), "=" * depth) for depth in (4, 3, 2)),
    *((" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")),
]


def _tighten(text: str, opening: str, closing: str) -> str:
    # Searching only up to the last closing mark keeps unclosed ones from costing a pass each.
    end = text.rfind(closing) + 1
    pair = re.compile(f"{re.escape(opening)}([^{re.escape(closing)}]*){re.escape(closing)}")
    return pair.sub(lambda match: opening + match[1].strip() + closing, text[:end]) + text[end:]


def detokenize(text: str) -> str:
    for spaced, tight in _FIRST:
        text = text.replace(spaced, tight)
    for pair in _PAIRS:
        text = _tighten(text, pair[0], pair[1])
    for spaced, tight in _LAST:
        text = text.replace(spaced, tight)
    return text
