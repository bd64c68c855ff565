"""Opens every recording once before any long work, to learn its length, and to name those that are broken."""

import contextlib
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.data.clips.media import Recording, examine
from meshwright.data.clips.subtitles import Cue, read_cues
from meshwright.data.images.checking import each_of
from meshwright.errors import Unreadable
from meshwright.io.cache import cache_folder
from meshwright.io.files import read_cached_json, write_json
from meshwright.io.terminal import counted, progress

FORMAT_VERSION = 1
_SAMPLED_BYTES = 2**14


class Found(NamedTuple):
    recording: Recording
    cues: list[Cue]
    digest: str  # Of the file's size and its middle.


def check(files: Sequence[tuple[Path, Path | None]], name: str) -> tuple[dict[Path, Found], dict[str, str]]:
    """Takes recordings with their subtitles. Gives what is sound, and why each other file cannot be read.

    What it finds is kept until a file's size or time changes.
    """
    key = hashlib.sha256(repr((FORMAT_VERSION, files)).encode())
    for path in (path for pair in files for path in pair if path):
        with contextlib.suppress(OSError, ValueError):
            stat = path.stat()
            key.update(repr((stat.st_size, stat.st_mtime_ns, stat.st_mode)).encode())
    record = cache_folder("clips") / f"{key.hexdigest()[:32]}.json"
    results = read_cached_json(record).get("files")
    if results is None:
        results = []
        with progress("Checking", len(files)) as update:
            for start in range(0, len(files), 64):
                update(start, f"{name}: {start:,} of {counted(len(files), 'file')}")
                results += each_of(lambda pair: _examine(*pair), files[start : start + 64], encoded=True)
        write_json(record, {"format_version": FORMAT_VERSION, "files": results})
    found = {
        file: Found(Recording(*each["recording"]), [Cue(*cue) for cue in each["cues"]], each["digest"])
        for (file, _), each in zip(files, results, strict=True)
        if "recording" in each
    }
    return found, {name: reason for each in results for name, reason in each["unreadable"].items()}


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
