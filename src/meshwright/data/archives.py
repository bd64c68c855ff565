"""Streams the files of a tar archive, compressed or not, and refuses one that points outside itself."""

import contextlib
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, NamedTuple

from xopen import xopen

from meshwright.errors import InputError, first_line
from meshwright.io.buckets import open_binary


class Member(NamedTuple):
    path: PurePosixPath
    size: int
    content: IO[bytes]  # Good until the next member is asked for.


@contextlib.contextmanager
def unpacking(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each decompressor has an error class of its own.
        raise InputError(
            f"Cannot unpack {path}: {first_line(error)}.", "If it is cut off or damaged, fetch it again."
        ) from error


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Iterator[Member]]:
    with unpacking(path), open_binary(path) as raw, xopen(raw, "rb", threads=0) as stream:
        yield members(stream, str(path))
        while stream.read(2**20):  # A compressor's checksum comes after the last file.
            pass


def members(stream: IO[bytes], place: str) -> Iterator[Member]:
    """The plain files, without the hidden ones that macOS adds."""
    with tarfile.open(fileobj=stream, mode="r|*", bufsize=2**16) as archive:
        while (entry := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # Or it would keep a record of every file.
            spelled = PureWindowsPath(entry.name)  # This reads both kinds of separator.
            escapes = spelled.anchor or ".." in spelled.parts
            if escapes or not (entry.isfile() or entry.isdir()):
                raise InputError(
                    f"{place} holds {entry.name!r}, "
                    + ("a path that escapes the archive." if escapes else "a link or device, which could escape it."),
                    "Do not trust this archive. If it is your own, pack it again with plain files and relative paths.",
                )
            content = archive.extractfile(entry)
            if content and not spelled.name.startswith("."):
                yield Member(PurePosixPath(*spelled.parts), entry.size, content)
