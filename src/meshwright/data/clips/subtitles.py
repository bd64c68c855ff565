"""SubRip and WebVTT files, and which of them belongs to a recording."""

import html
import re
from pathlib import Path
from typing import NamedTuple

from meshwright.data.clips.media import opened
from meshwright.errors import InputError, Unreadable

MAX_BYTES = 2**25
SUBTITLE_SUFFIXES = (".srt", ".vtt")
_MARKUP = re.compile(r"</?[a-zA-Z\d][^<>]{0,200}>|\{\\[^{}]{0,200}\}")


class Cue(NamedTuple):
    start: float
    end: float
    text: str


def read_cues(path: Path) -> list[Cue]:
    if path.stat().st_size > MAX_BYTES:
        raise Unreadable(str(path), f"larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        content = path.read_bytes()
        cues = []
    except OSError as error:
        raise Unreadable(str(path), str(error.strerror)) from error
    # WebVTT allows lines to end in a bare CR, but FFmpeg then loses the first cue.
    with opened(path, "srt,webvtt", content if b"\n" in content else content.replace(b"\r", b"\n")) as container:
        for packet in container.demux():
            try:
                text = " ".join(html.unescape(_MARKUP.sub("", bytes(packet).decode())).split())
            except UnicodeDecodeError as error:
                raise Unreadable(str(path), "not UTF-8 text") from error
            if text and packet.duration:
                start = float(packet.pts * packet.time_base)
                cues.append(Cue(start, start + float(packet.duration * packet.time_base), text))
    return cues


class Subtitles:
    """Finds talk.srt, talk.mp4.srt or talk.en.vtt beside talk.mp4. Each folder is listed once."""

    def __init__(self, language: str | None) -> None:
        self._language = language and language.lower()
        self._folders: dict[Path, dict[str, dict[str, Path]]] = {}

    def _in(self, folder: Path) -> dict[str, dict[str, Path]]:
        """By the recording's name, and then by language."""
        if folder not in self._folders:
            found = self._folders[folder] = {}
            for file in sorted(folder.iterdir()) if folder.is_dir() else ():
                if file.suffix.lower() in SUBTITLE_SUFFIXES and file.is_file():
                    found.setdefault(file.stem.lower(), {}).setdefault("", file)
                    if tagged := re.fullmatch(r"(.+)\.([a-z]{2,3}(?:[-_]\w{2,8})*)", file.stem.lower()):
                        found.setdefault(tagged[1], {}).setdefault(tagged[2], file)
        return self._folders[folder]

    def beside(self, recording: Path) -> Path | None:
        known = self._in(recording.parent)
        files = known.get(recording.stem.lower(), {}) | known.get(recording.name.lower(), {})
        if self._language:
            dialects = (file for tag, file in files.items() if re.split("[-_]", tag)[0] == self._language)
            return files.get(self._language) or next(dialects, None) or files.get("")
        if "" not in files and len(files) > 1:
            raise InputError(
                f"{recording} has subtitles in {', '.join(files)}.",
                f"Choose a language: data.subtitles={next(iter(files))}",
            )
        return files.get("") or next(iter(files.values()), None)
