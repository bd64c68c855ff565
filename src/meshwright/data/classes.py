"""Turns labels into class numbers."""

import re
from collections.abc import Sequence

import numpy as np

from meshwright.errors import InputError, suggest
from meshwright.io.account import Account

_MOST_RELABELLED = 0.05  # A smaller share is noise in the labels, not a second label for each example.


def _is_number(label: str) -> bool:
    return label.isascii() and label.isdigit() and len(label) < 10


def _distinct(given: Sequence[str | None]) -> list[str]:
    labels = {each for each in given if each is not None}
    return sorted(labels, key=lambda each: (int(each), each)) if all(map(_is_number, labels)) else sorted(labels)


def classes_of(given: Sequence[str | None], name: str) -> tuple[list[str], list[str]]:
    """The class names, and a note if two differ only by case."""
    names = _distinct(given)
    first = dict[str, str]()
    if len(names) < 2:
        raise InputError(f"{name} has only the class {names[0]!r}.", "A classifier needs two or more.")
    clashes = [(other, each) for each in names if (other := first.setdefault(each.casefold().strip(), each)) != each]
    account = Account()
    account.tally(
        "has", "class name", "differing only in case or spaces", [f"{a!r} and {b!r}" for a, b in clashes], len(clashes)
    )
    return names, account.notes(name)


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


def check_single_labels(examples: Sequence[tuple[str, str]], name: str, account: Account) -> None:
    """Refuses data that gives its examples several labels each. `examples` are names, with their labels."""
    labels = {label for each, label in examples if f"/{label}/" not in each}  # A folder is one class, by any name.
    fix = "Keep one label for each."
    for label in sorted(labels):
        parts = [part.strip() for part in label.split(",")]
        # A comma may also part a class's synonyms, as in ImageNet, or a number's thousands.
        is_list = len(parts) > 1 and not label.replace(",", "").isdigit() and not labels.isdisjoint(parts)
        if is_list or re.search(r"\S\s*[;|]\s*\S|[^\d\s],[^\d\s]|^\[.*,.*\]$", label):
            raise InputError(
                f"{name} has the label {label!r}, which looks like several, and a classifier takes one an example.",
                f"{fix} If it is one class, rename it, or for images list the classes in data.class_names.",
            )
    first: dict[str, str] = {}
    torn = list(dict.fromkeys(each for each, label in examples if first.setdefault(each, label) != label))
    if len(torn) > _MOST_RELABELLED * len(first):
        raise InputError(f"{name} lists {torn[0]} with several labels, and a classifier takes one an example.", fix)
    account.tally("lists", "example", "again with another label, and trains on both", torn, len(torn))
