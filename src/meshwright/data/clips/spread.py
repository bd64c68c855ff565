"""A few frames spread evenly over a whole clip, which is how X-CLIP sees one."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from meshwright.data.clips.cache import cached_stretch, opened_frames
from meshwright.data.clips.catalogue import Clip
from meshwright.data.clips.media import frames_at

_SEEK_S = 4  # Frames further apart are each sought, as that is quicker than decoding all between.
_FULL_SIZE = 2160


def _read(clip: Clip, count: int, short_side: int) -> Iterator[np.ndarray]:
    gap = (clip.end - clip.start) / count
    times = [clip.start + (index + 0.5) * gap for index in range(count)]
    groups = [[time] for time in times] if gap > _SEEK_S else [times]
    for group in groups:
        yield from frames_at(clip.file, group, short_side)


def spread_frames(clip: Clip, count: int, short_side: int = _FULL_SIZE) -> Iterator[Image.Image]:
    """What is on screen in the middle of each of `count` equal parts. They come one at a time, as they may be large."""
    return map(Image.fromarray, _read(clip, count, short_side))


def cached_spread_frames(clip: Clip, count: int, short_side: int) -> list[Image.Image]:
    identity = ("spread", clip.start, clip.end, count, short_side)
    stretch = cached_stretch(clip.file, identity, lambda: (list(_read(clip, count, short_side)), None))
    return opened_frames(stretch.jpegs)


def spread_indices(num_frames: int, count: int) -> list[int]:
    """The same choice, of frames that are decoded already."""
    return [(2 * index + 1) * num_frames // (2 * count) for index in range(count)]
