"""Decodes a stretch of a video or sound file, through PyAV. Times are seconds from the file's start."""

import contextlib
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from meshwright.errors import Unreadable, first_line

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".ogv")
SUFFIXES = (*VIDEO_SUFFIXES, ".flv", ".wmv", ".3gp", ".ogg", ".wav", ".mp3", ".flac", ".m4a", ".aac", ".opus", ".aiff")
MAX_PIXELS = 2**26
MAX_SECONDS = 100 * 3600
# Not playlists, which would make FFmpeg open other files, or the network.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,ogg,flv,asf,wav,mp3,flac,aac,aiff"
_LEAD_S = 0.25  # Of sound, decoded early so that the codec and the resampler have settled.
_GAP_S = 0.02  # A smaller jump in sound's timestamps is only their rounding.
_LATE_S = 1e-3  # The same for a frame.


class Recording(NamedTuple):
    seconds: float
    has_pictures: bool
    has_sound: bool


def is_media(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@contextlib.contextmanager
def opened(path: Path, containers: str = _CONTAINERS, content: bytes | None = None) -> Iterator[Any]:
    options = {"format_whitelist": containers, "protocol_whitelist": "file"}
    source = str(path.absolute()) if content is None else io.BytesIO(content)
    try:
        with av.open(source, "r", container_options=options, metadata_errors="replace") as container:
            yield container
    except Unreadable:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        unknown = isinstance(error, av.InvalidDataError | av.ArgumentError | av.EOFError)
        reason = getattr(error, "strerror", None) or first_line(error)
        raise Unreadable(str(path), "damaged, or of an unknown format" if unknown else reason) from error


def _video_of(container: Any) -> Any:
    """A song's cover is not a video."""
    moving = (each for each in container.streams.video if not each.disposition & av.stream.Disposition.attached_pic)
    return next(moving, None)


def _decoded(container: Any, stream: Any) -> Iterator[tuple[float, Any]]:
    origin = (container.start_time or 0) / av.time_base
    time = None
    # AVI has no times for showing frames; FFmpeg's guesses are out of order where there are B-frames.
    by_order = container.format.name == "avi" and stream.type == "video"
    for packet in container.demux(stream):
        for frame in packet.decode() if packet.size or packet.dts is None else ():
            stamp = frame.dts if by_order or frame.pts is None else frame.pts
            if stamp is not None:
                time = float(stamp * stream.time_base) - origin
            if time is not None:
                yield time, frame
                time += frame.samples / frame.rate if stream.type == "audio" else 1 / float(stream.guessed_rate or 25)


@contextlib.contextmanager
def _from(path: Path, kind: str, start: float) -> Iterator[tuple[Any, Iterator[tuple[float, Any]]]]:
    """The stream, and its frames from one at or before `start`. Some containers seek too far, so this backs off."""
    for lead in itertools.chain([0], (2**power for power in itertools.count())):
        with opened(path) as container:
            stream = _video_of(container) if kind == "video" else container.streams.best("audio")
            if stream is None or stream.codec_context is None:
                raise ValueError(f"it has no {kind} that can be decoded")
            stream.codec_context.thread_count = 1  # Clips are decoded side by side.
            if start <= lead:
                yield stream, _decoded(container, stream)
                return
            target = start - lead + (container.start_time or 0) / av.time_base
            try:
                container.seek(math.floor(target / stream.time_base), stream=stream)
                frames = _decoded(container, stream)
                first = next(frames, None)
            except av.FFmpegError:
                continue
            # In a program stream, the first frames after a seek may carry their neighbours' times.
            latest = start - 1 if container.format.name == "mpeg" else start + _LATE_S
            if first and first[0] <= latest and (kind == "audio" or first[1].key_frame):
                yield stream, itertools.chain([first], frames)
                return


def read_frames(path: Path, times: Sequence[float], short_side: int) -> np.ndarray:
    return np.stack(list(frames_at(path, times, short_side)))


def frames_at(path: Path, times: Sequence[float], short_side: int) -> Iterator[np.ndarray]:
    """What is on screen at each of these rising times: upright, in RGB, and shrunk to at most `short_side`."""
    with _from(path, "video", times[0]) as (stream, frames):
        shown = next(frames, None)
        following = next(frames, None)
        if shown is None:
            raise ValueError("it has no frames")
        width = shown[1].width * float(stream.sample_aspect_ratio or 1)
        height = shown[1].height
        if width * height > MAX_PIXELS:
            raise ValueError(f"its frames are larger than the limit of {MAX_PIXELS:,} pixels")
        scale = min(1, short_side / min(width, height))
        turns = round(shown[1].rotation / 90)
        size = {"width": max(1, round(width * scale)), "height": max(1, round(height * scale))}
        convert = av.video.reformatter.VideoReformatter().reformat
        pixels = None
        for time in times:
            while following and following[0] <= time + _LATE_S:
                shown = following
                following = next(frames, None)
                pixels = None
            if pixels is None:
                pixels = convert(shown[1], format="rgb24", interpolation="AREA", threads=1, **size).to_ndarray()
            yield np.rot90(pixels, turns)


def _stretches(frames: Iterator[tuple[float, Any]], stop: float) -> Iterator[tuple[float, list[Any]]]:
    """Sound with no gap and no change of format in it, and when it starts."""
    start = 0.0
    expected = 0.0
    setup = None
    stretch = list[Any]()
    for time, frame in itertools.takewhile(lambda each: each[0] < stop, frames):
        own = (frame.rate, frame.layout.name, frame.format.name)
        if own != setup or abs(time - expected) > _GAP_S:
            if stretch:
                yield start, stretch
            start = time
            expected = time
            setup = own
            stretch = []
        stretch.append(frame)
        expected += frame.samples / frame.rate
    if stretch:
        yield start, stretch


def read_sound(path: Path, start: float, count: int, rate: int) -> np.ndarray:
    """`count` samples of the channels' mean, with silence where the file has none."""
    sound = np.zeros(count, np.float32)
    with _from(path, "audio", start - _LEAD_S) as (_, frames):
        for time, stretch in _stretches(frames, start + count / rate + _GAP_S):
            resampler = av.AudioResampler("flt", rate=rate)
            offset = round((time - start) * rate)
            parts = [part for frame in (*stretch, None) for part in resampler.resample(frame)]
            if parts:
                mono = np.concatenate([each.to_ndarray().reshape(each.samples, -1) for each in parts]).mean(1)
                wanted = mono[max(0, -offset) : max(0, count - offset)]
                sound[max(0, offset) : max(0, offset) + len(wanted)] = wanted
    return np.nan_to_num(sound, posinf=0, neginf=0)


def examine(path: Path) -> Recording:
    """Decodes the start and finds the end. Damage in between shows only when a clip reaches it."""
    with opened(path) as container:
        video = _video_of(container)
        sound = container.streams.best("audio")
        if video is None and sound is None:
            raise ValueError("it has neither video nor sound")
        origin = (container.start_time or 0) / av.time_base
        promised = (container.duration or 0) / av.time_base
        end = 0.0
        if promised > 10:
            container.seek(round((origin + promised - 5) * av.time_base))
        for packet in container.demux(*filter(None, (video, sound))):
            if packet.size and (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base) - origin)
        # A download that broke off keeps its header. Bare MP3 and AAC only guess their length from the bit rate.
        if end < promised - max(0.5, 0.01 * promised) and container.format.name not in ("mp3", "aac"):
            raise ValueError(f"it is cut short of its {promised:.1f} s")
        if not 0 < end <= MAX_SECONDS:
            raise ValueError(f"it is longer than the limit of {MAX_SECONDS // 3600} hours" if end else "it is empty")
    if video is not None:
        read_frames(path, [0], 16)
    if sound is not None:
        read_sound(path, 0, 16, 8000)
    return Recording(end, video is not None, sound is not None)
