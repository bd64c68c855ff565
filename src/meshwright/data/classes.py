"""Turns labels into class numbers."""

from collections.abc import Sequence

import numpy as np

from meshwright.errors import InputError, suggest


def _is_number(label: str) -> bool:
    return label.isascii() and label.isdigit() and len(label) < 10


def _distinct(given: Sequence[str | None]) -> list[str]:
    labels = {each for each in given if each is not None}
    return sorted(labels, key=lambda each: (int(each), each)) if all(map(_is_number, labels)) else sorted(labels)


def classes_of(given: Sequence[str | None], name: str) -> tuple[list[str], list[str]]:
    """The class names, and a note if two differ only by case."""
    names, first = _distinct(given), dict[str, str]()
    if len(names) < 2:
        raise InputError(f"{name} has only the class {names[0]!r}.", "A classifier needs two or more.")
    clashes = [(other, each) for each in names if (other := first.setdefault(each.casefold(), each)) != each]
    return names, [f"{name}: {one!r} and {other!r} count as two classes." for one, other in clashes[:3]]


def class_numbers(given: Sequence[str | None], classes: Sequence[str], name: str, nameless: bool = False) -> np.ndarray:
    """Labels match classes by name, or else count from 0. A `nameless` model's classes may also be matched by order."""
    labels = _distinct(given)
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
    return np.array([numbers[str(each)] for each in given], np.int32)
