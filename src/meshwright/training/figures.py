"""What a report shows beside its curves. The fields are keys of a run's summary.json."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

_MOST_CLASSES = 30
THUMBNAIL_SIDE = 128


@dataclass(frozen=True)
class Gallery:
    title: str
    pictures: list[tuple[str, str]]  # Each a PNG in base64, and its caption.


@dataclass(frozen=True)
class Confusion:
    title: str
    names: list[str]
    counts: list[list[int]]  # A row for each true class, and a column for each guess.


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[list[str]]  # The first is the header.


@dataclass(frozen=True)
class ExpertLoad:
    title: str
    layers: list[int]
    loads: list[list[float]]  # For each layer and expert, its tokens over an even share of them.


Figure = Gallery | Confusion | Table | ExpertLoad


def gallery(title: str, pixels: Iterable[np.ndarray], captions: Iterable[str]) -> Gallery:
    from PIL import Image  # It comes with an extra, which a language model does without.

    thumbnails = []
    for each in pixels:
        image = Image.fromarray(each)
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        file = io.BytesIO()
        image.save(file, "PNG")
        thumbnails.append(base64.b64encode(file.getvalue()).decode())
    return Gallery(title, list(zip(thumbnails, captions, strict=True)))


def confusion(labels: np.ndarray, guesses: np.ndarray, classes: Sequence[str]) -> Confusion:
    """Of every example. Where there are too many classes to show, the least confused share the last row and column."""
    wrong = labels != guesses
    mistakes = np.bincount(np.concatenate([labels[wrong], guesses[wrong]]), minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES])
    names = [classes[each] for each in shown]
    if len(shown) < len(classes):
        names.append(f"the other {len(classes) - len(shown):,}")
    places = np.full(len(classes), len(shown))
    places[shown] = np.arange(len(shown))
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (places[labels], places[guesses]), 1)
    return Confusion(f"Guesses for all {len(labels):,} held-out examples", names, counts.tolist())
