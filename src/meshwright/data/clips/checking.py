"""Opens every recording once before any long work, to learn its length, and to name those that are broken."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.data.clips.media import Recording, examine
from meshwright.data.clips.subtitles import Cue, read_cues
from meshwright.data.images.checking import each_of
from meshwright.errors import Unreadable
from meshwright.io.bucket_copies import origin_of
from meshwright.io.cache import cache_root
from meshwright.io.files import read_cached_json
from meshwright.io.remembered import Remembered, file_key
from meshwright.io.terminal import counted, progress

FORMAT_VERSION = 2
_SAMPLED_BYTES = 2**14


class Found(NamedTuple):
    recording: Recording
    cues: list[Cue]
    digest: str  # Of the file's size and its middle.


def check(files: Sequence[tuple[Path, Path | None]], name: str) -> tuple[dict[Path, Found], dict[str, str]]:
    """Takes recordings with their subtitles. Gives what is sound, and why each other file cannot be read.

    What it finds is kept until a file's size or time changes.
    """
    results = _checked_together(files) or _checked_apart(files, name)
    found = {
        file: Found(Recording(*each["recording"]), [Cue(*cue) for cue in each["cues"]], each["digest"])
        for (file, _), each in zip(files, results, strict=True)
        if "recording" in each
    }
    return found, {origin_of(name): reason for each in results for name, reason in each["unreadable"].items()}


def _checked_together(files: Sequence[tuple[Path, Path | None]]) -> list[dict[str, Any]] | None:
    """The record that an earlier release kept of these very files."""
    key = hashlib.sha256(repr((1, files)).encode())
    for path in (path for pair in files for path in pair if path):
        with contextlib.suppress(OSError, ValueError):
            stat = path.stat()
            key.update(repr((stat.st_size, stat.st_mtime_ns, stat.st_mode)).encode())
    return read_cached_json(cache_root() / "clips" / f"{key.hexdigest()[:32]}.json").get("files")


def _checked_apart(files: Sequence[tuple[Path, Path | None]], name: str) -> list[dict[str, Any]]:
    remembered = Remembered("recordings", FORMAT_VERSION)
    keys = [file_key(file, subtitles and file_key(subtitles)) for file, subtitles in files]
    known = remembered.get(keys)
    results = {row: json.loads(known[key]) for row, key in enumerate(keys) if key in known}
    missing = [row for row in range(len(files)) if row not in results]
    with progress("Checking", len(missing)) as update:
        for start in range(0, len(missing), 64):
            update(start, f"{name}: {start:,} of {counted(len(missing), 'file')}")
            rows = missing[start : start + 64]
            results.update(zip(rows, each_of(lambda row: _examine(*files[row]), rows, encoded=True), strict=True))
            remembered.put({keys[row]: json.dumps(results[row]).encode() for row in rows})
    return [results[row] for row in range(len(files))]


def _examine(file: Path, subtitles: Path | None) -> dict[str, Any]:
    try:
        recording = examine(file)
    except Unreadable as error:
        return {"unreadable": {str(file): error.reason}}
    size = file.stat().st_size
    with file.open("rb") as stream:
        stream.seek(max(0, size - _SAMPLED_BYTES) // 2)
        digest = hashlib.sha256(b"%d " % size + stream.read(_SAMPLED_BYTES)).hexdigest()[:16]
    result = {"recording": recording, "digest": digest, "cues": [], "unreadable": {}}
    try:
        return result | {"cues": read_cues(subtitles) if subtitles else []}
    except Unreadable as error:
        return result | {"unreadable": {str(subtitles): error.reason}}
