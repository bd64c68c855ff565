"""Tells training, validation and test data by their names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from meshwright.terminal import counted, warn

_SPLITS = {
    "train": re.compile(r"(?<![a-z])(train(ing)?|data_batch)(?![a-z])"),
    "validation": re.compile(r"(?<![a-z])(val|valid|validation|dev)(?![a-z])"),
    "test": re.compile(r"(?<![a-z])(test(ing)?|t10k)(?![a-z])"),
}


def split_of(text: str) -> str | None:
    return next((split for split, pattern in _SPLITS.items() if pattern.search(text.lower())), None)


def grouped(files: Sequence[Path], keys: Sequence[str | None]) -> dict[str | None, list[Path]]:
    groups: dict[str | None, list[Path]] = {}
    for file, key in zip(files, keys, strict=True):
        groups.setdefault(key, []).append(file)
    return groups


class Tree:
    """Files in folders that name their split, their class, or first the one and then the other."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        # Archives often unpack into one folder, which is no class.
        base = Path(os.path.commonpath([each.parent for each in files] or [root]))
        base = base.parent if base != root and all(each.parent == base for each in files) else base
        parts = [each.parts[len(base.parts) :] for each in files]
        tops = {each[0]: split_of(each[0]) for each in parts if len(each) > 1}
        depth = int(bool(tops) and all(tops.values()))
        self._above = len(base.parts) + depth
        self.has_classes = len({each[depth] for each in parts if len(each) > depth + 1}) > 1
        self.splits = grouped(files, [tops.get(each[0]) if depth else None for each in parts])

    def class_of(self, file: Path) -> str | None:
        return next(iter(file.parts[self._above : -1]), None)


def drop_unsplit(splits: dict[str | None, list[Path]], name: str) -> None:
    """Beside splits, files that belong to none are left out."""
    if len(splits) > 1 and (others := splits.pop(None, None)):
        warn(f"{name}: skipped {counted(len(others), 'file')} of no split, such as {others[0].name}.")
