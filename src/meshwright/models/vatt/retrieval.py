"""How well sentences and sounds find their own videos."""

from collections.abc import Sequence

import numpy as np

from meshwright.data.clips.catalogue import Clip
from meshwright.models.vatt.encoding import encode_clips, encode_sentences
from meshwright.models.vatt.model import Vatt
from meshwright.parallel.sharding import Execution

_SCORES_AT_ONCE = 2**24
_TIE = 1e-6


def ranks(queries: np.ndarray, gallery: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Of each query's own row in the gallery, from 1. It loses every tie, so that equal vectors score nothing."""
    found = []
    size = max(1, _SCORES_AT_ONCE // len(gallery))
    for start in range(0, len(queries), size):
        scores = queries[start : start + size] @ gallery.T
        found.append((scores >= np.take_along_axis(scores, own[start : start + size, None], 1) - _TIE).sum(1))
    return np.concatenate(found)


def summary(found: np.ndarray) -> dict[str, float]:
    recalls = {f"recall_at_{count}": float((found <= count).mean()) for count in (1, 5, 10)}
    return {**recalls, "median_rank": float(np.median(found)), "queries": len(found)}


class Retrieval:
    """The gallery holds each stretch of video once, however many sentences describe it."""

    def __init__(
        self, model: Vatt, words: Sequence[str], clips: Sequence[Clip], num_views: int, execution: Execution
    ) -> None:
        distinct = list({each[:3]: each for each in clips}.values())
        values, damaged = encode_clips(model, distinct, num_views, execution)
        self.damaged = [clip for clip, lost in zip(distinct, damaged, strict=True) if lost]
        self.gallery = [clip for clip, lost in zip(distinct, damaged, strict=True) if not lost]
        self.values = {name: each[~damaged] for name, each in values.items()}
        rows = {each[:3]: row for row, each in enumerate(self.gallery)}
        described = [each for each in clips if each.texts and each[:3] in rows]
        self.sentences = [each.texts[0] for each in described]
        self.owners = [rows[each[:3]] for each in described]
        self.text = encode_sentences(model, words, self.sentences, execution)

    def scores(self) -> dict[str, dict[str, float]]:
        audible = np.flatnonzero(self.values["audio"].any(1))
        searches = {
            "text_to_video": (self.text, self.values["video_for_text"], np.array(self.owners)),
            "audio_to_video": (self.values["audio"][audible], self.values["video_for_audio"], audible),
        }
        return {name: summary(ranks(*each)) for name, each in searches.items() if len(each[0])}

    def notes(self) -> list[str]:
        pairs = set(zip(map(str.casefold, self.sentences), self.owners, strict=True))
        repeats = len(pairs) - len({sentence for sentence, _ in pairs})
        return (
            [f"{repeats:,} of the sentences repeat another clip's, and only a sentence's own clip counts."]
            if repeats
            else []
        )
