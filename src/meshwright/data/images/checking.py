"""Decodes every image once before any long work, to name and leave out those that cannot be read."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from meshwright.data.images.decoding import DAMAGED_EXIF
from meshwright.data.images.stored_image import StoredImage, decode
from meshwright.errors import InputError, Unreadable
from meshwright.io.account import Account
from meshwright.io.cache import cache_folder
from meshwright.io.files import read_cached_json, write_json
from meshwright.io.terminal import counted, progress

FORMAT_VERSION = 2
T = TypeVar("T")
R = TypeVar("R")
_POOL = ThreadPoolExecutor(thread_name_prefix="meshwright-decode")


class Checked(NamedTuple):
    images: list[StoredImage]
    unreadable: dict[str, str]  # Why, by name.
    digest: str  # Of the readable images' bytes.
    account: Account

    def notes(self, name: str) -> list[str]:
        return skipped(self.unreadable, "image", name) + self.account.notes(name)


def skipped(unreadable: dict[str, str], noun: str, name: str) -> list[str]:
    """A note that counts them and names the first, if there are any."""
    account = Account()
    account.skip(f"unreadable {noun}", "", *(f"{each} ({reason})" for each, reason in unreadable.items()))
    return account.notes(name)


def each_of(work: Callable[[T], R], items: Iterable[T], encoded: bool) -> list[R]:
    """Pillow's decoders run in parallel. For bare pixels, threads would only wait for each other."""
    return list(_POOL.map(work, items) if encoded else map(work, items))


def check(images: Sequence[StoredImage], name: str, may_all_fail: bool = False) -> Checked:
    """What it finds is kept until a file's size or time changes."""
    if all(each.pixels is not None for each in images):
        digest = hashlib.sha256()
        for each in images:
            digest.update(each.read())
        return Checked(list(images), {}, digest.hexdigest(), Account())
    record = cache_folder("pictures") / f"{_key(images)}.json"
    found = read_cached_json(record)
    if not found:
        write_json(record, found := _examine(images, name))
    reasons = {int(index): reason for index, reason in found["unreadable"].items()}
    checked = Checked(
        [each for index, each in enumerate(images) if index not in reasons],
        {images[index].name: reason for index, reason in reasons.items()},
        found["digest"],
        Account.from_json(found["account"]),
    )
    if not (checked.images or may_all_fail):
        raise InputError(f"No image can be read. {checked.notes(name)[0]}", "Check the files, and the paths to them.")
    return checked


def _key(images: Sequence[StoredImage]) -> str:
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, images[0].cache_label, len(images)]).encode())
    for file, group in itertools.groupby(images, lambda each: each.file):
        digest.update(repr((file, [(each.start, each.size) if file else each.read() for each in group])).encode())
        with contextlib.suppress(OSError, ValueError):
            stat = file and file.stat()
            digest.update(repr(stat and (stat.st_size, stat.st_mtime_ns, stat.st_mode)).encode())
    return digest.hexdigest()[:32]


def _examine(images: Sequence[StoredImage], name: str) -> dict[str, Any]:
    def examine(image: StoredImage) -> tuple[bytes, list[str]] | Unreadable:
        remarks: list[str] = []
        try:
            decode(image, roughly=True, remarks=remarks)
        except Unreadable as error:
            return Unreadable(image.name, error.reason)  # Without the traceback, which holds the image.
        return hashlib.sha256(image.read()).digest(), remarks

    digest = hashlib.sha256()
    unreadable = dict[str, str]()
    account = Account()
    with progress("Checking", len(images)) as update:
        for start in range(0, len(images), 256):
            update(start, f"{name}: {start:,} of {counted(len(images), 'image')}")
            for index, result in enumerate(each_of(examine, images[start : start + 256], encoded=True), start):
                if isinstance(result, Unreadable):
                    unreadable[str(index)] = result.reason
                    continue
                digest.update(result[0])
                for remark in result[1]:
                    # A phone's whole album may have the same fault, and its images are all used.
                    account.tally("has", "image", remark, [images[index].name] if remark != DAMAGED_EXIF else [])
    found = {"digest": digest.hexdigest(), "unreadable": unreadable, "account": account.to_json()}
    return {"format_version": FORMAT_VERSION, **found}
