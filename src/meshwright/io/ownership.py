"""Writes into folders that may also hold a user's files, and deletes only what it can prove that it wrote.

The proof is a manifest in the folder, with a checksum of each file. A file that was edited is no longer ours.
"""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from meshwright.io.buckets import (
    check_writable,
    copy_file,
    delete_files,
    files_in,
    is_url,
    move_files,
    names_in,
    open_binary,
    reaching,
)
from meshwright.io.cache import cache_folder
from meshwright.io.files import read_cached_json, scratch_folder, sweep_scratch, write_json
from meshwright.io.terminal import listed, warn

FORMAT_VERSION = 1
MANIFEST = ".meshwright-files.json"


def is_bookkeeping(name: str) -> bool:
    """Whether a path in a folder is the manifest, a scratch folder, or something that was set aside."""
    return name == MANIFEST or re.match(r"(\..*\.partial-[0-9a-f]{8}|\.replaced-\d+)(/|$)", name) is not None


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with reaching(path), open_binary(path) as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def recorded_files(folder: Path) -> dict[str, str]:
    """The checksum of each file that was written here, by name. Empty if there is no manifest."""
    if MANIFEST not in names_in(folder):
        return {}
    return read_cached_json(folder / MANIFEST).get("files", {})


def own_files(folder: Path) -> list[str]:
    """Those that are still as they were written."""
    recorded = recorded_files(folder)
    present = [name for name in files_in(folder) if name in recorded and not (folder / name).is_symlink()]
    return [name for name in present if checksum(folder / name) == recorded[name]]


def set_aside(folder: Path, names: Sequence[str]) -> None:
    """Moves files that are in the way, and cannot be proved ours, to a hidden folder, which no reader takes."""
    if not names:
        return
    taken = names_in(folder)
    aside = next(f".replaced-{number}" for number in itertools.count(1) if f".replaced-{number}" not in taken)
    move_files(folder, folder / aside, names)
    warn(f"Moved {listed(names)} out of the way, into {folder / aside}. Delete that folder if you do not need it.")


@contextlib.contextmanager
def staged(folder: Path, own: Sequence[str] = (), in_the_way: Sequence[str] = ()) -> Iterator[Path]:
    """Yields an empty folder, whose files go into `folder` with their manifest only if the block ends well.

    The files that are our `own` are then deleted, and those `in_the_way` set aside. All others stay.
    """
    if is_url(folder):
        check_writable(folder)
        room = cache_folder("uploads")
    else:
        # A folder that exists may be a mount point or someone's working directory, so it is filled in place.
        room = folder if folder.exists() else folder.parent
        sweep_scratch(folder.parent)
    with scratch_folder(room, folder.name) as staging:
        yield staging
        # The deepest come first, as the files at the top say that the rest is whole.
        names = sorted(files_in(staging), key=lambda name: -name.count("/"))
        checksums = {name: checksum(staging / name) for name in names}
        write_json(staging / MANIFEST, {"format_version": FORMAT_VERSION, "files": checksums})
        if not (is_url(folder) or folder.exists()):
            staging.rename(folder)
            return
        delete_files(folder, own)
        set_aside(folder, _blocking(files_in(folder), names, in_the_way))
        # The manifest goes first, so that after a crash each file that has arrived is known to be ours.
        if is_url(folder):
            with reaching(folder):
                for name in (MANIFEST, *names):
                    copy_file(staging / name, folder / name)
        else:
            move_files(staging, folder, [MANIFEST, *names])


def _blocking(present: Sequence[str], new: Sequence[str], in_the_way: Sequence[str]) -> list[str]:
    """Those `in_the_way`, and those with the place of a new file or of its folder, or in a folder that has."""
    new_files = set(new)
    taken = {*in_the_way, *new_files, *(folder for name in new for folder in _folders_above(name))}
    return [name for name in present if name in taken or not new_files.isdisjoint(_folders_above(name))]


def _folders_above(name: str) -> Iterator[str]:
    return map(str, PurePosixPath(name).parents)
