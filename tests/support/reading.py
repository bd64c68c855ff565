"""What the data pipeline makes of files, decoded again."""

import numpy as np

from meshwright.config.language import DataConfig
from meshwright.data.text.cache import tokenise
from meshwright.data.text.packing import ID_BITS, STARTS, TRAINED
from meshwright.data.text.sources import find_source


def read(path, tokenizer, seq_len=256, **settings):
    """`settings` are those of `data`."""
    data = DataConfig(path="unread", **settings)
    return tokenise(find_source(str(path), splits=data.splits), tokenizer, seq_len, data)


def texts(part, tokenizer):
    return [tokenizer.decode((piece & ID_BITS).tolist()) for piece in pieces(part)]


def notes(part):
    return "\n".join(part.notes())


def pieces(part):
    rows = [np.trim_zeros(np.array(row), "b") for row in part.sequences]
    return [piece for row in rows for piece in np.split(row, np.flatnonzero(row & STARTS)[1:])]


def trained_spans(part, tokenizer):
    spans = []
    for piece in pieces(part):
        edges = np.flatnonzero(np.diff(np.r_[False, (piece & TRAINED) != 0, False]))
        ids = (piece & ID_BITS).tolist()
        spans += [tokenizer.decode(ids[start:stop], after=ids[:start]) for start, stop in edges.reshape(-1, 2)]
    return spans
