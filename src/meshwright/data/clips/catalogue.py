"""Cuts recordings into the clips that a model is shown."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from meshwright.data.clips.checking import Found, check
from meshwright.data.clips.manifests import Entry
from meshwright.data.clips.media import Recording
from meshwright.data.clips.subtitles import Subtitles
from meshwright.data.images.checking import skipped
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.bucket_copies import origin_of

Needs = Literal["pictures", "sound"] | None


class Clip(NamedTuple):
    """`texts` are its own sentence, and then those that are nearest to it in its recording."""

    file: Path
    start: float
    end: float
    recording: Recording
    texts: tuple[str, ...] = ()
    label: str | None = None

    @property
    def name(self) -> str:
        whole = self.start == 0 and self.end == self.recording.seconds
        return origin_of(self.file) + ("" if whole else f" {self.start:.1f}-{self.end:.1f} s")


def _with_narrations(clips: list[Clip], count: int) -> list[Clip]:
    """Of one recording's clips."""
    spoken = sorted((each for each in clips if each.texts), key=lambda each: each.start + each.end)
    result = [each for each in clips if not each.texts]
    for index, clip in enumerate(spoken):
        around = spoken[max(0, index - count) : index] + spoken[index + 1 : index + count]
        around.sort(key=lambda each: abs(each.start + each.end - clip.start - clip.end))
        result.append(clip._replace(texts=tuple(each.texts[0] for each in (clip, *around))[:count]))
    return sorted(result, key=lambda each: each.start)


class Catalogue:
    """Every entry is checked against its file. `cut` and `whole` then give clips."""

    def __init__(self, entries: Sequence[Entry], name: str, language: str | None, with_subtitles: bool = True) -> None:
        self.name = name
        self.entries = entries
        subtitles = Subtitles(language)
        bare = {each.file for each in entries if with_subtitles and self._is_bare(each)}
        files = dict.fromkeys(each.file for each in entries)
        beside = {file: subtitles.beside(file) if file in bare else None for file in files}
        self.subtitle_files = list(filter(None, beside.values()))
        self._found, self.unreadable = check(list(beside.items()), name)
        self.notes = skipped(self.unreadable, "file", name)
        if not self._found:
            raise InputError(f"No file can be read. {self.notes[0]}", "Check the files, and the paths to them.")
        self.has_text = any(each.text for each in entries) or any(each.cues for each in self._found.values())
        self.has_pictures = any(each.recording.has_pictures for each in self._found.values())

    @staticmethod
    def _is_bare(entry: Entry) -> bool:
        return entry.start is None and entry.end is None and entry.text is None

    def whole(self, needs: Needs) -> list[Clip]:
        """A clip for each entry."""
        return self._usable([self._clip(each) for each in self.entries if each.file in self._found], needs)

    def cut(self, seconds: float, num_narrations: int, needs: Needs) -> list[Clip]:
        """A bare file becomes a clip for each subtitle, or else stretches of `seconds` or a little more."""
        clips: list[Clip] = []
        by_file: dict[Path, list[Clip]] = {}
        for entry in self.entries:
            if found := self._found.get(entry.file):
                parts = self._parts(entry, found, seconds) if self._is_bare(entry) else [entry]
                clips += map(self._clip, parts)
        for clip in self._usable(clips, needs):
            by_file.setdefault(clip.file, []).append(clip)
        return [clip for clips in by_file.values() for clip in _with_narrations(clips, num_narrations)]

    @staticmethod
    def _parts(entry: Entry, found: Found, seconds: float) -> list[Entry]:
        if found.cues:
            return [Entry(entry.file, *cue, entry.label) for cue in found.cues]
        length = found.recording.seconds
        count = max(1, math.floor(length / seconds))
        return [entry._replace(start=length * (i / count), end=length * ((i + 1) / count)) for i in range(count)]

    def _clip(self, entry: Entry) -> Clip:
        recording = self._found[entry.file].recording
        end = min(entry.end or math.inf, recording.seconds)
        return Clip(
            entry.file, max(0, entry.start or 0), end, recording, (entry.text,) if entry.text else (), entry.label
        )

    def _usable(self, clips: list[Clip], needs: Needs) -> list[Clip]:
        def fault(clip: Clip) -> str | None:
            if needs and not getattr(clip.recording, f"has_{needs}"):
                return f"without {needs}"
            return "past the end of the file" if clip.start >= clip.end else None

        faults: dict[str | None, list[Clip]] = {}
        for clip in clips:
            faults.setdefault(fault(clip), []).append(clip)
        usable = faults.pop(None, [])
        account = Account()
        for why, some in faults.items():
            account.skip("clip", str(why), *(origin_of(clip.file) for clip in some))
        notes = account.notes(self.name)
        if not usable:
            raise InputError(f"No clip is left. {notes[0]}", "Check the files, and that times are in seconds.")
        self.notes += notes
        return usable

    def fingerprint(self, clips: Sequence[Clip]) -> str:
        digest = hashlib.sha256()
        for clip in clips:
            times = f"{clip.start:.2f} {clip.end:.2f}"
            digest.update(ascii((self._found[clip.file].digest, times, clip.texts, clip.label)).encode())
        return digest.hexdigest()
