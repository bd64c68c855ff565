"""Turns labels into class numbers."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshwright.data.pictures.checking import Checked, check
from meshwright.data.pictures.picture import Listing, Picture
from meshwright.errors import InputError, suggest
from meshwright.terminal import counted


class Labelled(NamedTuple):
    pictures: list[Picture]
    labels: np.ndarray

    def subset(self, rows: np.ndarray) -> "Labelled":
        return Labelled([self.pictures[each] for each in rows], self.labels[rows])

    def fingerprint(self, checked: Checked) -> str:
        return hashlib.sha256(checked.digest.encode() + self.labels.astype("<i4").tobytes()).hexdigest()


def check_labelled(listing: Listing, name: str) -> tuple[Checked, list[str]]:
    """The readable pictures that have a label, and what to say of the others."""
    without = [each for each in listing.pictures if each.label is None]
    if len(without) == len(listing.pictures):
        raise InputError(
            f"The pictures of {name} have no labels.",
            "Put each class in a folder of its own, or list them in a CSV with the header path,label. "
            "To name another column: data.columns.label=NAME",
        )
    checked = check([each for each in listing.pictures if each.label is not None], name)
    notes = [
        f"{name}: skipped {counted(len(without), 'picture')} with no label, such as {each.name}."
        for each in without[:1]
    ]
    return checked, notes + checked.notes(name)


def _is_number(label: str) -> bool:
    return label.isascii() and label.isdigit() and len(label) < 10


def _distinct(pictures: Sequence[Picture]) -> list[str]:
    labels = {each.label for each in pictures if each.label is not None}
    return sorted(labels, key=lambda each: (int(each), each)) if all(map(_is_number, labels)) else sorted(labels)


def classes_of(pictures: Sequence[Picture], name: str) -> tuple[list[str], list[str]]:
    """The class names, and a note if two differ only by case."""
    names, first = _distinct(pictures), dict[str, str]()
    if len(names) < 2:
        raise InputError(f"{name} has only the class {names[0]!r}.", "A classifier needs two or more.")
    clashes = [(other, each) for each in names if (other := first.setdefault(each.casefold(), each)) != each]
    return names, [f"{name}: {one!r} and {other!r} count as two classes." for one, other in clashes[:3]]


def numbered(pictures: Sequence[Picture], classes: Sequence[str], name: str, nameless: bool = False) -> Labelled:
    """Labels match classes by name, or else count from 0. A `nameless` model's classes may also be matched by order."""
    labels = _distinct(pictures)
    by_name = {each.casefold(): index for index, each in enumerate(classes)} | {
        each: index for index, each in enumerate(classes)
    }
    numbers = {each: by_name.get(each, by_name.get(each.casefold(), -1)) for each in labels}
    unknown = [each for each in labels if numbers[each] < 0]
    counts = nameless or not any(map(_is_number, classes))
    if unknown and counts and all(_is_number(each) and int(each) < len(classes) for each in labels):
        numbers = {each: int(each) for each in labels}
    elif unknown and nameless and len(labels) == len(classes):
        numbers = {each: index for index, each in enumerate(labels)}
    elif unknown:
        raise InputError(
            f"{name} has the label {unknown[0]!r}, which is none of the {len(classes):,} classes.",
            suggest(unknown[0], classes) if len(classes) <= 40 else "Use the classes' names, or their numbers from 0.",
        )
    return Labelled(list(pictures), np.array([numbers[str(each.label)] for each in pictures], np.int32))
