"""Which files a folder or a hub data set stood for, and their splits."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub

from meshwright.data.splits import grouped
from meshwright.data.text.sources import TextSource, dataset_named, fetched, find_named_files
from meshwright.errors import InputError
from meshwright.io import file_types
from meshwright.io.buckets import is_url, locate, objects_at
from meshwright.io.hub import HubId, download

_SPLITS = {
    "train": re.compile(r"(?<![a-z])(train(ing)?|data_batch)(?![a-z])"),
    "validation": re.compile(r"(?<![a-z])(val|valid|validation|dev)(?![a-z])"),
    "test": re.compile(r"(?<![a-z])(test(ing)?|t10k)(?![a-z])"),
}


def format_of(path: Path) -> str | None:
    file_format = file_types.format_of(path)
    return None if file_format == "xlsx" else file_format


def find_source(name: str) -> TextSource:
    path = locate(name)
    if source := find_named_files(name):
        return source
    if is_url(name):
        files = [each for each in objects_at(path) if not each.name.startswith(".")]
    else:
        files = list(walk(path)) if path.is_dir() else download_split(dataset_named(name), "train")
    known = [each for each in files if format_of(each) not in (None, "tfrecords")] or list(filter(format_of, files))
    if not known:
        raise InputError(f"{name} holds no data files.", "Put back the data that the run began with.")
    return TextSource(name, str(path) if is_url(name) or path.is_dir() else name, fetched(known))


def walk(root: Path, follow_links: bool = False) -> Iterator[Path]:
    for folder, children, names in os.walk(root, followlinks=follow_links):
        above = (Path(folder).resolve(), *Path(folder).resolve().parents)
        children[:] = sorted(
            child
            for child in children
            if not child.startswith((".", "__MACOSX"))
            and not Path(folder, child, "config.json").exists()
            and Path(folder, child).resolve() not in above
        )
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def split_of(text: str) -> str | None:
    return next((split for split, pattern in _SPLITS.items() if pattern.search(text.lower())), None)


class V1Tree:
    """Files in folders that name their split, their class, or first the one and then the other."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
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


def drop_unsplit(splits: dict[str | None, list[Path]]) -> None:
    if len(splits) > 1:
        splits.pop(None, None)


def download_split(name: HubId, split: str) -> list[Path]:
    """The files of a data set's split: those that its card lists, or else those named so. Only `train` must exist."""
    folder = download(name.repository, name.revision, ["README.md"], "dataset")
    patterns = _listed_in_card(folder / "README.md", name, split)
    guesses = [[f"{split}*", f"*/{split}*", f"*[-_.]{split}*"], *([["*"]] if split == "train" else [])]
    for choice in [patterns] if patterns else guesses:
        choice = [f"{glob.escape(name.inner)}/{each}" for each in choice] if name.inner and not patterns else choice
        download(name.repository, folder.name, choice, "dataset")
        files = [
            path
            for path in sorted(folder.rglob("*"))
            if path.is_file()
            and path.name not in ("README.md", "dataset_infos.json")
            and any(fnmatch.fnmatch(path.relative_to(folder).as_posix(), pattern) for pattern in choice)
        ]
        if files:
            return files
    return []


def _listed_in_card(card: Path, name: HubId, split: str) -> list[str]:
    metadata = huggingface_hub.metadata_load(card) if card.exists() else None
    subsets = {each["config_name"]: each for each in (metadata or {}).get("configs") or []}
    if not subsets:
        return []
    defaults = [key for key, each in subsets.items() if each.get("default") or key == "default" or len(subsets) == 1]
    wanted = name.inner or next(iter(defaults), "")
    files = subsets.get(wanted, {}).get("data_files") or []
    patterns: list[str] = []
    for entry in [files] if isinstance(files, str) else files:
        owner, path = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        if owner == split:
            patterns += [path] if isinstance(path, str) else path
    return patterns
