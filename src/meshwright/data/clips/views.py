"""What a model sees and hears of a clip: a window in time, and a crop.

Stored runs resume through the random draws here, so their order must never change.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from meshwright.config.contrastive import ClipAugment, ClipFormat
from meshwright.data.clips.cache import BYTES_PER_PIXEL, Stretch, cached_stretch, opened_frames
from meshwright.data.clips.catalogue import Clip
from meshwright.data.clips.media import read_frames, read_sound
from meshwright.data.images.augment import random_box

_SILENT = 1e-4
_HELD_BYTES = 2**31
_HELD_RATE = 2  # Frames that are held for each that is shown, so that a window can start between two.
_CACHED_SCALE = 8 / 7  # Of the model's side, as 256 is of 224.
Frames = Sequence[Image.Image]


class View(NamedTuple):
    """None is what the clip lacks, or what was not asked for."""

    frames: np.ndarray | None
    sound: np.ndarray | None  # With a peak of 1.


def window(clip: Clip, seconds: float, place: float) -> float:
    """The start of a window, from the earliest at `place` 0 to the latest at 1.

    It lies within a clip that is longer than itself, and covers one that is shorter.
    """
    first, last = sorted((clip.start, clip.end - seconds))
    slack = clip.recording.seconds - seconds
    first, last = (min(max(each, min(0, slack)), max(0, slack)) for each in (first, last))
    return first + place * (last - first)


def evenly(clip: Clip, seconds: float, most: int) -> list[float]:
    """The places of up to `most` windows that cover a clip. Less than a quarter of a window apart, one is enough."""
    count = min(most, 1 + max(0, math.floor(4 * (clip.end - clip.start - seconds) / seconds)))
    return np.linspace(0, 1, count).tolist() if count > 1 else [0.5]


class Viewer:
    """Each clip is decoded only once if it is `cached`, or if all of `held` fits in 2 GiB of memory."""

    def __init__(
        self,
        form: ClipFormat,
        with_video: bool,
        sound: bool,
        crop_min: float = 1,
        held: Sequence[Clip] = (),
        cached: bool = False,
    ) -> None:
        self._form = form
        self._with_video = with_video
        self._sound = sound
        self._side = math.ceil(form.image_size / math.sqrt(crop_min))
        a_second = with_video * _HELD_RATE * form.frame_rate * 6 * self._side**2 + sound * 4 * form.sample_rate
        seconds = sum(window(each, form.seconds, 1) - window(each, form.seconds, 0) + form.seconds for each in held)
        self.holds_all = 0 < seconds * a_second <= _HELD_BYTES and not cached
        self._whole = functools.cache(self._read_whole)
        self._cached = cached
        cached_side = min(self._side, math.ceil(form.image_size * _CACHED_SCALE))
        self._side = cached_side if cached else self._side
        pixels_a_second = with_video * form.frame_rate * cached_side**2 * 16 / 9
        self.cache_bytes = seconds * (pixels_a_second * BYTES_PER_PIXEL + sound * 2 * form.sample_rate)  # Roughly.

    def _read(self, clip: Clip, start: float, frames: np.ndarray, num_samples: int) -> View:
        """`frames` are counted from `start`, each shown at its middle."""
        times = (start + (frames + 0.5) / self._form.frame_rate).tolist()
        with_video = self._with_video and clip.recording.has_pictures
        sound = self._sound and clip.recording.has_sound
        return View(
            read_frames(clip.file, times, self._side) if with_video else None,
            read_sound(clip.file, start, num_samples, self._form.sample_rate) if sound else None,
        )

    def _read_whole(self, clip: Clip) -> View:
        form = self._form
        first, last = (window(clip, form.seconds, place) for place in (0, 1))
        frames = np.arange(round((last - first) * form.frame_rate * _HELD_RATE) + _HELD_RATE * form.frames)
        return self._read(clip, first, frames / _HELD_RATE, round((last - first) * form.sample_rate) + form.samples)

    def _stretch(self, clip: Clip, index: int) -> Stretch:
        """A recording is cached in stretches of a window's length."""
        form = self._form
        identity = (index, form.frames, form.frame_rate, form.sample_rate, self._side, self._with_video, self._sound)
        decode = functools.partial(self._read, clip, index * form.seconds, np.arange(form.frames), form.samples)
        return cached_stretch(clip.file, identity, decode)

    def _from_cache(self, clip: Clip, place: float) -> tuple[Frames | None, np.ndarray | None]:
        form = self._form
        index, skipped = divmod(round(window(clip, form.seconds, place) * form.frame_rate), form.frames)
        stretches = [self._stretch(clip, index + each) for each in range(2 if skipped else 1)]
        jpegs = [jpeg for each in stretches for jpeg in each.jpegs][skipped:][: form.frames]
        sound = np.concatenate([each.sound for each in stretches])
        sound = sound[round(skipped / form.frames * form.samples) :][: form.samples].astype(np.float32)
        return opened_frames(jpegs) or None, sound if len(sound) else None

    def _look(self, clip: Clip, place: float) -> tuple[Frames | None, np.ndarray | None]:
        if self._cached:
            return self._from_cache(clip, place)
        frames, sound = self._window(clip, place)
        return None if frames is None else [Image.fromarray(each) for each in frames], sound

    def _window(self, clip: Clip, place: float) -> View:
        form = self._form
        start = window(clip, form.seconds, place)
        if not self.holds_all:
            return self._read(clip, start, np.arange(form.frames), form.samples)
        frames, sound = self._whole(clip)
        later = start - window(clip, form.seconds, 0)
        return View(
            None
            if frames is None
            else frames[round(later * form.frame_rate * _HELD_RATE) :: _HELD_RATE][: form.frames],
            None if sound is None else sound[round(later * form.sample_rate) :][: form.samples],
        )

    def cropped(self, frames: Frames, box: tuple[float, float, float, float] | None = None) -> np.ndarray:
        width, height = frames[0].size
        size = self._form.image_size
        left = max(0, width - height) / 2
        top = max(0, height - width) / 2
        box = box or (left, top, width - left, height - top)
        images = (each.resize((size, size), Image.Resampling.BILINEAR, box) for each in frames)
        return np.stack([np.asarray(each) for each in images])

    def plain(self, clip: Clip, place: float = 0.5) -> View:
        frames, sound = self._look(clip, place)
        return View(None if frames is None else self.cropped(frames), levelled(sound))

    def augmented(self, clip: Clip, settings: ClipAugment, random: np.random.Generator) -> View:
        """Colours are changed later, on the devices."""
        place, mirror = random.random(2).tolist()
        frames, sound = self._look(clip, place)
        pixels = None
        if frames is not None:
            size = frames[0].size
            box = random_box(*size, (settings.crop_min, 1), settings.aspect, random) if settings.crop_min < 1 else None
            pixels = self.cropped(frames, box)[:, :, :: -1 if mirror < settings.flip else 1]
        sound = levelled(sound)
        if sound is not None and settings.noise:
            sound = np.clip(sound + settings.noise * random.standard_normal(len(sound), np.float32), -1, 1)
        return View(pixels, sound)


def levelled(sound: np.ndarray | None) -> np.ndarray | None:
    """A track that is silent counts as no track."""
    return None if sound is None or (peak := np.abs(sound).max()) < _SILENT else sound / peak
