"""Cuts long texts into blocks, since a tokenizer needs a hundred times a text's size in memory."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from meshwright.io.file_types import check_text, open_text

BLOCK_CHARS = 2**14
LONG_CHARS = 2**17  # An example with more is tokenised in blocks.
# The last place where a cut changes no token: before a lone space, or else after a lone line break.
_BETWEEN_WORDS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))


def in_blocks(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK_CHARS] for start in range(0, len(text), BLOCK_CHARS))


def read_blocks(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        line = 1
        while block := file.read(BLOCK_CHARS):
            yield check_text(block, path, line)
            line += block.count("\n")


def cut_between_words(blocks: Iterable[str]) -> Iterator[str]:
    """The same text, in pieces that give the tokens of the whole."""
    held = ""
    for block in blocks:
        match = (_BETWEEN_WORDS[0].match(held) or _BETWEEN_WORDS[1].match(held)) if held else None
        cut = match.end() if match else len(held) if len(held) > 4 * BLOCK_CHARS else 0
        if cut:
            yield held[:cut]
        held = held[cut:] + block
    yield held
