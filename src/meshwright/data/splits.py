"""Tells training, validation and test data by their names.

A word such as "test" is not enough, as "blood test" may be a class. A name is judged beside the others in its folder.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.file_types import format_of
from meshwright.io.terminal import counted, listed

T = TypeVar("T")
Parts = tuple[str, ...]

_WORDS = {
    "train": r"train(ing)?|data_batch",
    "validation": r"val|valid|validation|dev|eval|evaluation|hold_?out|held_?out",
    "test": r"test(ing)?|t10k",
}
_PATTERNS = {split: re.compile(rf"(?<![a-z])({words})(set|data)?(?![a-z])") for split, words in _WORDS.items()}
# For a folder or for prose, these mean a split only beside another.
_EVERYDAY = ("dev", "eval", "evaluation", "testing")
_FILLER = re.compile(
    r"sets?|split|data|dataset|batch|shard|part|of|files|images?|imgs?|labels?|videos?|clips|audio|idx|ubyte"
    r"|txt|text|jsonl?|ndjson|csv|tsv|xlsx|parquet|tfrecords?|bin|tar|tgz|gz|bz|xz|zstd?"
)
CHOICE = "To take everything as it is, set data.splits=false; to go by those names, data.splits=true."


class _Name(NamedTuple):
    split: str | None
    rest: Parts  # The words that say something else.
    is_plain: bool  # Whether it names a split even on its own.


def _parse(name: str) -> _Name:
    text = re.sub(r"-\d{5}-of-\d{5}.*", "", name.lower())  # The hub adds a hash to its shards' numbers.
    matches = {split: match for split, pattern in _PATTERNS.items() if (match := pattern.search(text))}
    split = next(iter(matches), None) if not text.endswith((".md", ".rst")) else None
    others = _PATTERNS[split].sub(" ", text) if split else text
    rest = tuple(word for word in re.findall(r"[^\W\d_]+", others) if not _FILLER.fullmatch(word))
    is_everyday = split is not None and matches[split][1] in _EVERYDAY and format_of(Path(name)) in (None, "text")
    return _Name(split, rest, split is not None and not rest and not is_everyday)


def mentioned_split(name: str) -> str | None:
    """The split whose word is in a name, whether or not that is what the name means."""
    return _parse(name).split


def marked_split(value: Any) -> str | None:
    """The split that a cell of a `split` column names."""
    return mentioned_split(value) if isinstance(value, str) and len(value) < 32 else None


def with_split(record: Any, name: str) -> Any:
    """A record from a sheet or a list of this name, marked as if by a `split` column."""
    return {"split": name} | record if isinstance(record, dict) else record


def _among(names: Collection[str], may_be_classes: bool) -> dict[str, str]:
    """The split of each name that means one, among the names in one folder."""
    parsed = {name: _parse(name) for name in names}
    by_rest: dict[Parts, set[str | None]] = {}
    for each in parsed.values():
        if each.split or (each.rest and not may_be_classes):
            by_rest.setdefault(each.rest, set()).add(each.split)
    training = [each for each in parsed.values() if each.split == "train"]
    all_count = not may_be_classes and bool(training)
    all_count &= any(each.is_plain for each in training) or all(each.split for each in parsed.values())
    return {
        name: each.split
        for name, each in parsed.items()
        if each.split and (each.is_plain or all_count or len(by_rest[each.rest]) > 1)
    }


def _children(paths: Collection[Parts]) -> dict[Parts, set[str]]:
    children: dict[Parts, set[str]] = {}
    for parts in paths:
        for depth, name in enumerate(parts):
            children.setdefault(parts[:depth], set()).add(name)
    return children


def _first_split(parts: Parts, splits: Mapping[Parts, Mapping[str, str]]) -> str | None:
    found = (splits[parts[:depth]].get(name) for depth, name in enumerate(parts))
    return next(filter(None, found), None)


def grouped(items: Sequence[T], keys: Sequence[str | None]) -> dict[str | None, list[T]]:
    groups: dict[str | None, list[T]] = {}
    for item, key in zip(items, keys, strict=True):
        groups.setdefault(key, []).append(item)
    return groups


def splits_of(names: Sequence[str], choice: bool | None) -> list[str | None]:
    """The split of each data file, given by its path from their common folder. `choice` is `data.splits`."""
    paths = [tuple(name.split("/")) for name in names]
    splits = {parent: _among(each, may_be_classes=False) for parent, each in _children(paths).items()}
    keys = [None if choice is False else _first_split(parts, splits) for parts in paths]
    if choice is None and keys.count(None) > 2 * keys.count("train") > 0:
        raise InputError(
            f"{names[keys.index('train')]} is named as a training split, "
            f"but {counted(keys.count(None), 'other file')} belong to no split.",
            CHOICE,
        )
    return keys


def first_split(present: Collection[str | None], wanted: Sequence[str]) -> list[str | None]:
    """The keys that make up the first `wanted` split that is present. `unsplit` is data that names none."""
    for split in wanted:
        if keys := [key for key in present if split in (key or "unsplit", "all")]:
            return keys
    return []


def skipped_split(split: str | None) -> str:
    """Why something was left out, in the words of a note."""
    return f"of the {split} split" if split else "outside the splits"


class Tree:
    """Images or recordings in folders that name their split, their class, or both."""

    def __init__(self, root: Path, files: Sequence[Path], choice: bool | None, with_classes: bool = True) -> None:
        self._root = root
        self._choice = choice
        self.account = Account()
        folders = {file.parent: file.parent.relative_to(root).parts for file in files}
        self._children = _children(folders.values())
        splits = {
            parent: {} if choice is False else self._split_folders(parent, names, with_classes)
            for parent, names in self._children.items()
        }
        self._splits = {folder: _first_split(parts, splits) for folder, parts in folders.items()}
        unsplit = {
            folder: tuple(name for depth, name in enumerate(parts) if name not in splits[parts[:depth]])
            for folder, parts in folders.items()
        }
        self.nested_example: Parts = ()  # A class, and a folder inside it.
        self._classes = self._class_names(unsplit)
        self.has_classes = len(set(self._classes.values()) - {None}) > 1

    def split_of(self, file: Path) -> str | None:
        return self._splits.get(file.parent)

    def class_of(self, file: Path) -> str | None:
        return self._classes.get(file.parent)

    def _split_folders(self, parent: Parts, names: set[str], with_classes: bool) -> dict[str, str]:
        if parent and names == {parent[-1]} and mentioned_split(parent[-1]):  # An archive unpacked into its own name.
            return {parent[-1]: str(mentioned_split(parent[-1]))}
        splits = _among(names, with_classes)
        others = names - splits.keys()
        if self._choice or not with_classes or not others or len(set(splits.values())) != 1:
            return splits
        # One such name, among others that are not: "train" may be a class, beside "car" and "boat".
        name = min(splits)
        nested = sorted(each for each in names if (*parent, each) in self._children)
        if name not in nested:
            self.account.guess(f"the folder {name} is taken for a class. If it is a split, set data.splits=true")
            return {}
        if splits[name] == "train" and (rivals := [each for each in nested if each in others]):
            place = self._root.joinpath(*parent)
            raise InputError(f"In {place}, {name} could be a split, or a class like {listed(rivals)}.", CHOICE)
        return splits

    def _class_names(self, folders: dict[Path, Parts]) -> dict[Path, str | None]:
        """Archives often unpack into one folder, which is no class."""
        telling = [parts for folder, parts in folders.items() if self._splits[folder] == "train"]
        children = _children(telling or list(folders.values()))
        wrappers: Parts = ()
        while len(names := children.get(wrappers, ())) == 1 and (*wrappers, *names) in children:
            wrappers = (*wrappers, *names)
        classes = {}
        for folder, parts in folders.items():
            inner = parts[len(wrappers) :] if parts[: len(wrappers)] == wrappers[: len(parts)] else parts
            classes[folder] = next(iter(inner), None)
            if inner[1:] and not self.nested_example:
                self.nested_example = inner[:2]
        return classes
