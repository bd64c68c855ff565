"""Decoded stretches of recordings, kept in the cache at training size: each frame as a JPEG, and sound as float16.

A stretch is decoded when it is first wanted. It passes through that form whether or not it could be kept, so training
does not depend on what the cache holds.
"""

import contextlib
import functools
import io
import itertools
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from meshwright.io.cache import cache_folder, cache_key, mark_used
from meshwright.io.files import replacing
from meshwright.io.remembered import file_key

FORMAT_VERSION = 1
BYTES_PER_PIXEL = 0.25  # Of a frame, roughly.
_QUALITY = 90
_Contents = tuple[Sequence[np.ndarray] | np.ndarray | None, np.ndarray | None]  # Frames and sound.


class Stretch(NamedTuple):
    jpegs: list[bytes]
    sound: np.ndarray


def cached_stretch(file: Path, identity: tuple[Any, ...], decode: Callable[[], _Contents]) -> Stretch:
    """`identity` is all that `decode` depends on, beside the file."""
    folder = cache_folder("frames") / cache_key(FORMAT_VERSION, file_key(file))[:32]
    entry = folder / f"{cache_key(*identity)[:32]}.npz"
    _in_use(folder)
    with contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile), np.load(entry) as stored:
        content = stored["jpegs"].tobytes()
        bounds = stored["bounds"].tolist()
        return Stretch([content[start:end] for start, end in itertools.pairwise(bounds)], stored["sound"])

    frames, sound = decode()
    jpegs = [] if frames is None else [_jpeg(each) for each in frames]
    samples = np.zeros(0, np.float16) if sound is None else np.clip(sound, -6e4, 6e4).astype(np.float16)
    with contextlib.suppress(OSError):  # The disk may be full, or read-only.
        folder.mkdir(exist_ok=True)
        with replacing(entry) as stream:
            joined = np.frombuffer(b"".join(jpegs), np.uint8)
            np.savez(stream, jpegs=joined, bounds=np.cumsum([0, *map(len, jpegs)]), sound=samples)
    return Stretch(jpegs, samples)


@functools.lru_cache(2**16)
def _in_use(folder: Path) -> None:
    mark_used(folder)


def _jpeg(frame: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=_QUALITY)
    return file.getvalue()


def opened_frames(jpegs: Sequence[bytes]) -> list[Image.Image]:
    return [Image.open(io.BytesIO(each), formats=["JPEG"]) for each in jpegs]
