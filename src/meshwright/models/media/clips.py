"""What the models of clips share: finding recordings, and taking frames that a program holds."""

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from meshwright.config.contrastive import ClipData
from meshwright.data.clips.catalogue import Catalogue, Clip
from meshwright.data.clips.finding import take_split
from meshwright.data.clips.media import examine
from meshwright.data.clips.opening import labelled_clips, open_clip_sources
from meshwright.data.clips.spread import spread_frames, spread_indices
from meshwright.errors import InputError, Unreadable
from meshwright.io.remembered import file_key
from meshwright.models.media.encoder import Examples, MediaEncoder
from meshwright.models.media.family import MediaFamily
from meshwright.models.media.images import as_image
from meshwright.parallel.sharding import Execution


class Footage(NamedTuple):
    """A clip that is in memory: as many frames as the model takes, or sound at its rate."""

    name: str
    frames: list[Image.Image] | None
    sound: np.ndarray | None = None


def contact_sheet(frames: np.ndarray) -> np.ndarray:
    """Four of the frames, in two rows, with white lines between."""
    four = np.pad(frames[spread_indices(len(frames), 4)], ((0, 0), (0, 1), (0, 1), (0, 0)), constant_values=255)
    return np.vstack([np.hstack(list(row)) for row in (four[:2], four[2:])])[:-1, :-1]


class ClipEncoder(MediaEncoder):
    searched = "video_for_text"
    template = "{}"

    def __init__(self, model: MediaFamily, execution: Execution, data: ClipData, network: Any) -> None:
        super().__init__(model, execution, network)
        self.data = data

    @property
    @abc.abstractmethod
    def seconds(self) -> float:
        """Of the clips that a long recording is cut into."""

    @property
    @abc.abstractmethod
    def num_frames(self) -> int: ...

    @property
    def takes(self) -> tuple[str, ...]:
        """What it can make something of. The first is what it labels."""
        return ("pictures",)

    def catalogue(self, paths: Sequence[str], *splits: str, with_subtitles: bool) -> Catalogue:
        sources = open_clip_sources(paths, self.data, every_file=splits == ("all",))
        name, entries = take_split(sources, *splits)
        catalogue = Catalogue(entries, name, self.data.subtitles, with_subtitles)
        catalogue.notes += [note for source in sources for note in source.notes(catalogue.subtitle_files)]
        return catalogue

    def find(self, paths: Sequence[str], cut: bool) -> Examples:
        catalogue = self.catalogue(paths, "all", with_subtitles=False)
        needs: Any = self.takes[0]
        if cut:
            listed = catalogue.cut(self.seconds, 1, None if len(self.takes) > 1 else needs)
            # A clip that is listed with several texts is embedded once.
            clips = list({(each.file, each.start, each.end): each for each in listed}.values())
        else:
            clips = catalogue.whole(needs)
        return Examples(clips, catalogue.name, catalogue.notes, catalogue.unreadable)

    def find_labelled(self, paths: Sequence[str]) -> Examples:
        catalogue = self.catalogue(paths, "test", "validation", "all", with_subtitles=False)
        clips = labelled_clips(catalogue, "action" if self.takes[0] == "pictures" else "sound")
        return examples_of(catalogue, clips, [each.label for each in clips])

    def whole_file(self, path: Path, name: str) -> Clip:
        recording = examine(path)
        if not any(getattr(recording, f"has_{each}") for each in self.takes):
            raise Unreadable(name, f"it has no {self.takes[0]}")
        return Clip(path, 0, recording.seconds, recording)

    def item_of(self, given: Any, name: str) -> Footage:
        is_array = isinstance(given, np.ndarray)
        if is_array and given.ndim == 1 and given.dtype.kind == "f" and "sound" in self.takes:
            return Footage(name, None, np.nan_to_num(given.astype(np.float32), posinf=0, neginf=0))
        has_frames = given.ndim == 4 if is_array else isinstance(given, list | tuple)
        if not (has_frames and len(given) and "pictures" in self.takes):
            forms = {"pictures": "an array of frames, height, width and channels", "sound": "an array of samples"}
            arrays = ", or ".join(forms[each] for each in self.takes)
            raise InputError(f"{name} is not a clip.", f"Give a path, or {arrays}.")
        return Footage(name, [as_image(given[index], name) for index in spread_indices(len(given), self.num_frames)])

    def key(self, item: Clip | Footage) -> str | None:
        return file_key(item.file, item.start, item.end) if isinstance(item, Clip) else None

    def thumbnail(self, item: Clip, side: int) -> np.ndarray:
        if not item.recording.has_pictures:
            return np.full((side // 2, side, 3), 128, np.uint8)
        frames = list(spread_frames(item, 4, side))
        size = ImageOps.contain(frames[0], (side // 2, side // 2)).size
        return contact_sheet(np.stack([np.asarray(each.resize(size)) for each in frames]))


def examples_of(catalogue: Catalogue, clips: list[Clip], texts: Sequence[str | None]) -> Examples:
    return Examples(clips, catalogue.name, catalogue.notes, catalogue.unreadable, texts, catalogue.fingerprint(clips))


def sentence_pairs(catalogue: Catalogue, clips: list[Clip]) -> Examples:
    return examples_of(catalogue, clips, [each.texts[0] if each.texts else None for each in clips])
