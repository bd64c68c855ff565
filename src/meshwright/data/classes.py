"""Turns labels into class numbers, or where an example may have several, into a row of classes present."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshwright.errors import InputError, suggest
from meshwright.io.account import Account

_MOST_RELABELLED = 0.05  # A smaller share is noise in the labels, not a second label for each example.
_SEPARATORS = re.compile(r"[;|,]")
Listed = Sequence[tuple[str, str]]  # Each example's name, with its label as it is written.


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
        found = f"only the class {names[0]!r}" if names else "no class"
        raise InputError(f"{name} has {found}.", "A classifier needs two or more.")
    clashes = [(other, each) for each in names if (other := first.setdefault(each.casefold().strip(), each)) != each]
    account = Account()
    account.tally(
        "has", "class name", "differing only in case or spaces", [f"{a!r} and {b!r}" for a, b in clashes], len(clashes)
    )
    return names, account.notes(name)


def distinct_names(names: Sequence[str]) -> list[str]:
    """ImageNet has a bird and a machine called crane. A name that comes again is followed by its number."""
    first = dict[str, int]()
    return [name if first.setdefault(name, index) == index else f"{name} ({index})" for index, name in enumerate(names)]


def with_labels(images_or_clips: Sequence[Any]) -> Listed:
    return [(each.name, str(each.label)) for each in images_or_clips]


def class_numbers(given: Sequence[str | None], classes: Sequence[str], name: str, nameless: bool = False) -> np.ndarray:
    """Labels match classes by name, or else count from 0. A `nameless` model's classes may also be matched by order."""
    labels = _distinct(given)
    by_name = {each.casefold(): index for index, each in enumerate(classes)} | {
        each: index for index, each in enumerate(classes)
    }
    numbers = {each: by_name.get(each, by_name.get(each.casefold(), -1)) for each in labels}
    unknown = [each for each in labels if numbers[each] < 0]
    counts = nameless or not any(map(_is_number, classes))
    is_imagenet = len(classes) == 1000 and all(re.fullmatch(r"n\d{8}", each) for each in labels)  # By WordNet's ids.
    if unknown and counts and all(_is_number(each) and int(each) < len(classes) for each in labels):
        numbers = {each: int(each) for each in labels}
    elif unknown and (nameless or is_imagenet) and len(labels) == len(classes):
        numbers = {each: index for index, each in enumerate(labels)}
    elif unknown:
        raise InputError(
            f"{name} has the label {unknown[0]!r}, which is none of the {len(classes):,} classes.",
            suggest(unknown[0], classes) if len(classes) <= 40 else "Use the classes' names, or their numbers from 0.",
        )
    return np.array([numbers[str(each)] for each in given], np.int32)


def is_multi_label(examples: Listed, stated: bool | None, classes: Sequence[str], account: Account) -> bool:
    """`stated` is the setting `data.multi_label`, and `classes` are any that are known already."""
    labels = {label for each, label in examples if f"/{label}/" not in each}  # A folder is one class, by any name.
    first: dict[str, str] = {}
    torn = list(dict.fromkeys(each for each, label in examples if first.setdefault(each, label) != label))
    reason = None
    if lists := [label for label in sorted(labels.difference(classes)) if _is_list(label, labels.union(classes))]:
        reason = f"the label {lists[0]!r} is taken for several"
    elif not classes and len(torn) > _MOST_RELABELLED * len(first):
        reason = f"{torn[0]} is listed with several labels"
    if stated is None and reason:
        account.guess(f"{reason}, so an example may have any number. For one each, set data.multi_label=false")
    if stated or (stated is None and reason):
        return True
    account.tally("lists", "example", "again with another label, and trains on both", torn, len(torn))
    return False


def _is_list(label: str, labels: set[str]) -> bool:
    parts = [part.strip() for part in label.split(",")]
    # A comma may also separate a class's synonyms, as in ImageNet, or a number's thousands.
    has_classes = len(parts) > 1 and not label.replace(",", "").isdigit() and not labels.isdisjoint(parts)
    return has_classes or bool(re.search(r"\S\s*[;|]\s*\S|[^\d\s],[^\d\s]|^\[(.*,.*)?\]$", label))


def label_sets(examples: Listed, classes: Sequence[str] = ()) -> dict[str, list[str]]:
    """Each example's labels, from all its rows. Where nothing else could give an example two, spaces separate them."""
    is_repeated = len({name for name, _ in examples}) < len(set(examples))
    has_separator = any(_SEPARATORS.search(label) or label.startswith("[") for _, label in examples)
    by_spaces = not (is_repeated or has_separator or any(" " in each for each in classes))
    whole = set(classes)
    found: dict[str, list[str]] = {}
    for name, label in examples:
        is_one = label in whole or f"/{label}/" in name
        found.setdefault(name, []).extend([label] if is_one else label.split() if by_spaces else _parts(label))
    return found


def lost_labels(before: set[str], after: set[str]) -> list[str]:
    """Those that are gone, and are not still among the several labels of some example."""
    kept = {part for label in after for part in _parts(label)}
    return sorted(label for label in before - after if not kept.issuperset(_parts(label)))


def _parts(label: str) -> list[str]:
    if label.startswith("[") and label.endswith("]"):
        with contextlib.suppress(ValueError, RecursionError):
            return [str(each) for each in json.loads(label)]
        label = re.sub(r"'\s+'", "','", label[1:-1])  # As Python prints a list, or NumPy an array.
    return list(filter(None, (part.strip().strip("'\"") for part in _SEPARATORS.split(label))))


def classes_present(sets: Mapping[str, Sequence[str]], classes: Sequence[str], name: str) -> np.ndarray:
    """A row of booleans for each example."""
    present = np.zeros((len(sets), len(classes)), bool)
    rows = np.repeat(np.arange(len(sets)), [len(each) for each in sets.values()])
    present[rows, class_numbers([label for each in sets.values() for label in each], classes, name)] = True
    return present


def encoded_labels(
    examples: Listed, classes: Sequence[str], multi_label: bool, name: str, nameless: bool = False
) -> tuple[list[int], np.ndarray]:
    """Which rows are examples, and their labels. With `multi_label`, the rows of one example become its first."""
    if not multi_label:
        return list(range(len(examples))), class_numbers([label for _, label in examples], classes, name, nameless)
    first_rows = dict[str, int]()
    for row, (example, _) in enumerate(examples):
        first_rows.setdefault(example, row)
    return list(first_rows.values()), classes_present(label_sets(examples, classes), classes, name)


def labels_in(examples: Listed, multi_label: bool) -> list[str]:
    if multi_label:
        return [label for each in label_sets(examples).values() for label in each]
    return [label for _, label in examples]


def label_text(label: np.ndarray, classes: Sequence[str]) -> str:
    """Of a class number, or of a row of classes present."""
    numbers = np.flatnonzero(label).tolist() if label.ndim else [int(label)]
    return "; ".join(classes[each] for each in numbers) or "none"


def class_weights(
    setting: Mapping[str, float] | str | None, labels: np.ndarray, classes: Sequence[str]
) -> np.ndarray | None:
    """How much each class's examples count. With one label each, the weights average 1 over the examples."""
    if setting is None:
        return None
    counts = labels.sum(0) if labels.ndim == 2 else np.bincount(labels, minlength=len(classes))
    if isinstance(setting, str):
        weights = np.maximum(len(labels) - counts if labels.ndim == 2 else 1, 1) / np.maximum(counts, 1)
    else:
        weights = np.ones(len(classes))
        weights[class_numbers(list(setting), classes, "class_weights")] = list(setting.values())
    return (weights if labels.ndim == 2 else weights / weights[labels].mean()).astype(np.float32)
