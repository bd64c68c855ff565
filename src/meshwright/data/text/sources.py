"""Turns what the user named (a file, a folder, a pattern or a hub data set) into the files of the wanted split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from meshwright.config.language import DataConfig
from meshwright.data.folders import close_files, list_files, shown
from meshwright.data.hub_datasets import HubDataset
from meshwright.data.in_memory import name_of
from meshwright.data.splits import first_split, grouped, mentioned_split, skipped_split, splits_of
from meshwright.data.tfrecords import read_index
from meshwright.errors import InputError, at_place
from meshwright.io.account import Account
from meshwright.io.buckets import is_url, locate, mirror, objects_at, reaching
from meshwright.io.file_types import KNOWN, format_of
from meshwright.io.hub import HubId, hub_id

# For each use of data, the splits that serve, best first.
TRAINING = ("train", "unsplit")
VALIDATION = ("validation", "test", "unsplit")
EVALUATION = ("test", "validation", "all")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|citation|data(set)?[ _-]?card)(\.\w+)*"
    r"|(dataset[_-](infos?|dict|metadata)|state|croissant)\.json",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TextSource:
    name: str  # As the user wrote it.
    reference: str  # Good from any working directory.
    files: tuple[Path, ...]
    account: Account = field(default_factory=Account)
    validation: "TextSource | None" = None  # A folder's own validation split, if that was asked for.
    wanted: Sequence[str] = TRAINING  # The splits to take, where records are marked with theirs.


def find_source(
    name: str, wanted: Sequence[str] = TRAINING, splits: bool | None = None, with_validation: bool = False
) -> TextSource:
    """`splits` is the setting `data.splits`. A file or a pattern is taken as it is, whatever its name."""
    path = locate(name)
    account = Account()
    if source := find_named_files(name):
        if wanted == TRAINING and splits is None:
            note_held_out(source.files, source.account)
        return replace(source, wanted=wanted)
    if is_url(name):
        files = objects_at(path)
        hidden = {each for each in files if "/." in f"/{shown(each, path)}"}
        account.skip("hidden file", "", *sorted(shown(each, path) for each in hidden))
        files = [each for each in files if each not in hidden]
    elif path.is_dir():
        files = list_files(path, account)
    else:
        return _from_hub(name, dataset_named(name), wanted)

    files = _data_files(name, path, files, account)
    with at_place(f"{name}: "):
        groups = grouped(files, splits_of([shown(each, path) for each in files], splits))
    keys = first_split(groups, wanted) or first_split(groups, ["all"] if len(groups) == 1 else ())
    if not keys:
        raise InputError(
            f"{name} has no {wanted[0]} split, only {' and '.join(map(str, groups))}.", "Name the files that you want."
        )
    if len(groups) == 1 and keys != [None] and keys[0] not in wanted:
        account.guess(f"all its files are named as the {keys[0]} split, and are used all the same")
    validation = None
    if with_validation and "validation" in groups and "validation" not in keys:
        held_out = _without_token_copies(groups.pop("validation"), path, account)
        validation = TextSource(f"{name} (validation)", str(path), fetched(held_out), wanted=(*VALIDATION, "all"))
        account.guess("its validation split is held out, to validate on")
    in_split = {each for key in keys for each in groups.pop(key)}
    chosen = _without_token_copies([each for each in files if each in in_split], path, account)
    for key, others in groups.items():
        close_files(account, path, others, (), skipped_split(key))
    _note_mixture(chosen, path, account)
    if keys == [None] and wanted == TRAINING and splits is None:
        note_held_out(chosen, account)
    return TextSource(name, str(path), fetched(chosen), account, validation, wanted)


def find_sources(data: DataConfig) -> tuple[list[TextSource], list[TextSource]]:
    """A run's sources to train on, and those that the user names to validate on."""
    with_validation = bool(data.validation_fraction) and not data.validation_path
    training = [find_source(name, TRAINING, data.splits, with_validation) for name in data.path]
    return training, [find_source(name, (*VALIDATION, "all"), data.splits) for name in data.validation_path]


def find_named_files(name: str) -> TextSource | None:
    """A file, an index of TFRecords, or what a pattern matches. None for a folder or a hub data set."""
    path = locate(name)
    if path.suffix.lower() == ".index" or (is_url(name) and format_of(path) == "tfrecords" and "*" not in name):
        files = find_records(name)
        if others := [each for each in files if format_of(each) != "tfrecords"]:
            raise InputError(f"{name} lists {others[0]}, which is not named .tfrecords.", "Rename it.")
        return TextSource(name, str(path), files)
    if is_url(name):
        found = objects_at(path)
        if not found:
            raise InputError(f"There is nothing at {name}.", "Check the address.")
        return TextSource(name, str(path), fetched(found)) if found == [path] or "*" in name else None
    if path.is_dir():
        return None
    if path.exists() and not path.is_file():
        raise InputError(f"{name} is a pipe or a device, and data is read more than once.", "Save it to a file first.")
    files = (path,) if path.is_file() else matching(path)
    return TextSource(name_of(name), str(path), files) if files else None


def note_held_out(files: Sequence[Path], account: Account) -> None:
    """For files that are all taken, though some of them look like another split."""
    held_out = [each.name for each in files if mentioned_split(each.name) in ("validation", "test")]
    if len(held_out) < len(files):
        account.tally("includes", "file", "named like held-out data", held_out, len(held_out))


def matching(pattern: Path) -> tuple[Path, ...]:
    return tuple(filter(Path.is_file, sorted(Path(pattern.anchor).glob(str(pattern.relative_to(pattern.anchor))))))


def fetched(files: Sequence[Path]) -> tuple[Path, ...]:
    """TFRecords in a bucket are read in place. Other files are copied, as tokenising reads them more than once."""
    return tuple(
        mirror([each]) / each.name if is_url(each) and format_of(each) != "tfrecords" else each for each in files
    )


def find_records(name: str) -> tuple[Path, ...]:
    """A TFRecord file, or those that an index lists."""
    path = locate(name)
    with reaching(path):
        if not path.is_file():
            raise InputError(f"There is no file {name}.", "Name a .tfrecords file, or an index that lists one a line.")
        return (path,) if format_of(path) == "tfrecords" else tuple(read_index(path))


def dataset_named(name: str) -> HubId:
    """For a name that is no path on this machine."""
    dataset = hub_id(name)
    if dataset is None or "/" not in dataset.repository or format_of(Path(name)):
        fix = "Check the path. A hub data set is named owner/name."
        if re.fullmatch(r"[\w.]+=.*", name):
            fix = f"If that is a setting, write: --set {name}"
        raise InputError(f"There is no file or folder {name}.", fix)
    return dataset


def _from_hub(name: str, identity: HubId, wanted: Sequence[str]) -> TextSource:
    account = Account()
    dataset = HubDataset(identity, lambda path: bool(format_of(path)) and not _ABOUT_THE_DATA.fullmatch(path.name))
    if not dataset.splits:
        raise InputError(f"{name} holds no data files.", f"{KNOWN}.")
    split = dataset.find(*wanted)
    if split is None:
        raise dataset.no_split(wanted[0])
    account.skip("split", f"other than {split}", *(each for each in dataset.splits if each != split))
    folder, files = dataset.download(split)
    files = _without_token_copies(_data_files(name, folder, files, account), folder, account)
    return TextSource(name, name, tuple(files), account, wanted=("all",) if dataset.named else wanted)


def _data_files(name: str, root: Path, files: Sequence[Path], account: Account) -> list[Path]:
    known = [each for each in files if format_of(each)]
    close_files(account, root, files, set(known), "of other types")
    data = [each for each in known if not _ABOUT_THE_DATA.fullmatch(each.name)]
    close_files(account, root, known, set(data), "about the data")
    if not data:
        raise InputError(
            " ".join([f"{name} holds no data files.", *account.notes(name)]),
            f"{KNOWN}. To read others as text, name them with a pattern: 'code/**/*.py'. "
            "Images and clips need a model of their own kind, not a language model.",
        )
    return data


def _without_token_copies(files: Sequence[Path], root: Path, account: Account) -> list[Path]:
    """Token files often lie beside the text that they were made from."""
    chosen = [each for each in files if format_of(each) != "tfrecords"] or list(files)
    close_files(account, root, files, set(chosen), "of tokens, beside other data")
    return chosen


def _note_mixture(files: Sequence[Path], root: Path, account: Account) -> None:
    """Prose among files of records may be somebody's notes."""
    prose = [shown(each, root) for each in files if format_of(each) == "text"]
    if len(prose) < len(files):
        account.tally("beside its records, reads", "file", "as plain text", prose, len(prose))
