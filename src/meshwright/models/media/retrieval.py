"""How well sentences and sounds find their own images or videos."""

from typing import TYPE_CHECKING

import numpy as np

from meshwright.errors import InputError

if TYPE_CHECKING:
    from meshwright.models.media.encoder import Examples, MediaEncoder

SCORES_AT_ONCE = 2**24
_TIE = 1e-6


def ranks(queries: np.ndarray, gallery: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Of each query's own row in the gallery, from 1. It loses every tie, so that equal vectors score nothing."""
    found = []
    size = max(1, SCORES_AT_ONCE // len(gallery))
    for start in range(0, len(queries), size):
        scores = queries[start : start + size] @ gallery.T
        found.append((scores >= np.take_along_axis(scores, own[start : start + size, None], 1) - _TIE).sum(1))
    return np.concatenate(found)


def summary(found: np.ndarray) -> dict[str, float]:
    recalls = {f"recall_at_{count}": float((found <= count).mean()) for count in (1, 5, 10)}
    return {**recalls, "median_rank": float(np.median(found)), "queries": len(found)}


class Retrieval:
    """The gallery holds each image or stretch of video once, however many sentences describe it."""

    def __init__(self, encoder: "MediaEncoder", examples: "Examples") -> None:
        self._medium = encoder.model.medium
        keys = [encoder.key(each) or each.name for each in examples.items]
        distinct = dict(zip(keys, examples.items, strict=True))
        items = list(distinct.values())
        values, errors = encoder.encode(items, lambda some, _: encoder.vectors(some.values))
        self.damaged = {items[row].name: reason for row, reason in errors.items()}
        kept = [row for row in range(len(items)) if row not in errors]
        if not kept:
            raise InputError(f"No {self._medium} can be read, such as {items[0].name}.", "Check the files.")
        self.gallery = [items[row] for row in kept]
        self.values = {name: each[kept] for name, each in values.items()}
        self.searched = self.values[encoder.searched]

        distinct_keys = list(distinct)
        rows = {distinct_keys[row]: place for place, row in enumerate(kept)}
        described = [(text, rows[key]) for key, text in zip(keys, examples.texts, strict=True) if text and key in rows]
        self.sentences = [text for text, _ in described]
        self.owners = [row for _, row in described]
        self.text = encoder.queries(self.sentences)

    def scores(self) -> dict[str, dict[str, float]]:
        target = "image" if self._medium == "image" else "video"
        searches = {f"text_to_{target}": (self.text, self.searched, np.array(self.owners))}
        if "audio" in self.values:
            audible = np.flatnonzero(self.values["audio"].any(1))
            searches["audio_to_video"] = (self.values["audio"][audible], self.values["video_for_audio"], audible)
        return {name: summary(ranks(*each)) for name, each in searches.items() if len(each[0])}

    def notes(self) -> list[str]:
        pairs = set(zip(map(str.casefold, self.sentences), self.owners, strict=True))
        repeats = len(pairs) - len({sentence for sentence, _ in pairs})
        noun = self._medium
        note = f"{repeats:,} of the sentences repeat another {noun}'s, and only a sentence's own {noun} counts."
        return [note] if repeats else []
