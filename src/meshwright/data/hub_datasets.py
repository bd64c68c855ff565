"""Finds the files of a hub data set's splits, as the `datasets` library does: by its card, or else by their names."""

import glob
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from fsspec.utils import glob_translate

from meshwright.data.splits import grouped, mentioned_split, splits_of
from meshwright.errors import InputError, suggest
from meshwright.io.hub import HubId, download, list_dataset


def _shard_split(path: str) -> str | None:
    """`push_to_hub` writes any split, whatever its name, as data/SPLIT-00000-of-00001.parquet."""
    match = re.fullmatch(r"(?:[^/]+/)?([\w.]+)-\d{5}-of-\d{5}[^/]*", path)
    return match[1] if match and (path.startswith("data/") or mentioned_split(match[1])) else None


class HubDataset:
    """`splits` has the paths of each split's files, by the data set's own name for it."""

    def __init__(self, name: HubId, is_data: Callable[[Path], bool]) -> None:
        self._repository = name.repository
        self._is_data = is_data
        self._snapshot = download(name.repository, name.revision, ["README.md"], "dataset")
        self._paths = sorted(each for each in list_dataset(name.repository, self._snapshot) if "/." not in f"/{each}")
        card = self._snapshot / "README.md"
        metadata = (huggingface_hub.metadata_load(card) if card.exists() else None) or {}
        subsets = {str(each.get("config_name", "default")): each for each in metadata.get("configs") or []}
        folders = {path.partition("/")[0] for path in self._paths if "/" in path}
        folders = {folder for folder in folders if not mentioned_split(folder)}

        words = name.inner.split(":") if name.inner else []
        is_subset = len(words) == 2 or (len(words) == 1 and words[0] in (subsets or folders))
        subset = words.pop(0) if is_subset else None
        self.splits = self._splits(self._described(subsets, subset) if subsets else {"data_dir": subset})
        self.named = words[0] if words else None  # The split that the user asked for.
        if self.named and self.named not in self.splits:
            raise InputError(
                f"The data set {name.repository} has no subset or split {self.named!r}.",
                suggest(self.named, {*subsets, *self.splits}),
            )

    def _described(self, subsets: Mapping[str, Any], wanted: str | None) -> Mapping[str, Any]:
        defaults = (
            key for key, each in subsets.items() if each.get("default") or key == "default" or len(subsets) == 1
        )
        wanted = wanted or next(defaults, "")
        if wanted not in subsets:
            absent = f", and none is {wanted!r}" if wanted else ""
            raise InputError(
                f"The data set {self._repository} has several subsets{absent}.",
                f"Name one as {self._repository}:SUBSET. {suggest(wanted, subsets)}",
            )
        return subsets[wanted]

    def _splits(self, subset: Mapping[str, Any]) -> dict[str, list[str]]:
        folder = str(subset.get("data_dir") or "")
        listed = subset.get("data_files")
        if not listed:
            return self._splits_by_name(folder)
        splits: dict[str, list[str]] = {}
        if isinstance(listed, dict):
            listed = [{"split": split, "path": path} for split, path in listed.items()]
        for entry in [listed] if isinstance(listed, str) else listed:
            split, patterns = ("train", entry) if isinstance(entry, str) else (str(entry["split"]), entry["path"])
            for pattern in [patterns] if isinstance(patterns, str) else patterns:
                splits.setdefault(split, []).extend(self._matching(folder, pattern))
        return {split: sorted(set(paths)) for split, paths in splits.items()}

    def _splits_by_name(self, folder: str) -> dict[str, list[str]]:
        paths = [each for each in self._matching(folder, "**") if self._is_data(Path(each))]
        inner = [posixpath.relpath(each, folder or ".") for each in paths]
        keys = [_shard_split(name) or key for name, key in zip(inner, splits_of(inner, True), strict=True)]
        has_training = any(key and mentioned_split(key) == "train" for key in keys)
        groups = grouped(paths, [key or ("unsplit" if has_training else "train") for key in keys])
        return {str(key): files for key, files in groups.items()}

    def _matching(self, folder: str, pattern: str) -> list[str]:
        """A `*` stays within one folder, and `**` goes through any number."""
        whole = posixpath.normpath(posixpath.join(glob.escape(folder), pattern))
        try:
            return list(filter(re.compile(glob_translate(whole)).match, self._paths))
        except ValueError as error:
            raise InputError(
                f"The card of {self._repository} lists {pattern!r}, which is not a pattern.",
                "Download the data set, and name its files.",
            ) from error

    def find(self, *wanted: str) -> str | None:
        """The data set's name for the first of these splits that it has. One that the user named is all it has."""
        for split in wanted:
            if self.named:
                if split in ("unsplit", "all"):
                    return self.named
                continue
            split = "train" if split == "all" else split
            plain = (name for name in self.splits if name.isalpha() and mentioned_split(name) == split)
            if found := split if split in self.splits else next(plain, None):
                return found
        return None

    def no_split(self, split: str) -> InputError:
        return InputError(
            f"The data set {self._repository} has no {split} split.",
            f"Name one as {self._repository}:SPLIT. Choose from: {', '.join(self.splits) or 'none'}.",
        )

    def download(self, split: str) -> tuple[Path, Sequence[Path]]:
        """The data set's folder in the cache, and the split's files in it."""
        paths = self.splits[split]
        wanted = [glob.escape(each) for each in paths if self._is_data(Path(each))]
        if wanted:
            download(self._repository, self._snapshot.name, wanted, "dataset")
        return self._snapshot, [self._snapshot / each for each in paths]
