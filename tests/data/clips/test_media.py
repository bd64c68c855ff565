"""Decoding: sound stays in step with pictures, whatever the container."""

import shutil
import subprocess
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from meshwright.data.clips import media
from meshwright.errors import Unreadable
from tests.support import clips

REAL = Path("/usr/share/forensics-samples/original-files")


def counting(path, frame_rate, rate, layout, codecs, seconds=6):
    """The left half's brightness counts frames. The right half flashes, and a beep starts, at each whole second."""
    times = np.arange(int(seconds * frame_rate)) / float(frame_rate)
    frames = np.zeros((len(times), 32, 64, 3), np.uint8)
    frames[:, :, :32] = (np.arange(len(times)) % 16 * 16)[:, None, None, None]
    frames[times % 1 < 0.3, :, 32:] = 255
    moments = np.arange(seconds * rate) / rate
    return clips.write(
        path, frames, frame_rate, 0.5 * np.sin(3000 * moments) * (moments % 1 < 0.3), rate, layout, codecs
    )


@pytest.mark.parametrize(
    ("name", "frame_rate", "rate", "layout", "codecs"),
    [
        ("a.mp4", Fraction(30000, 1001), 44100, "stereo", ("libx264", "aac")),
        ("a.mkv", 12, 48000, "5.1", ("libx264", "flac")),
        ("a.webm", 24, 48000, "stereo", ("libvpx", "libopus")),
        ("a.avi", 15, 11025, "mono", ("mpeg4", "pcm_s16le")),
        ("a.ts", 25, 32000, "stereo", ("libx264", "aac")),
        ("a.mpg", 25, 44100, "mono", ("mpeg2video", "mp2")),
    ],
)
def test_sound_stays_in_step_with_pictures(tmp_path, name, frame_rate, rate, layout, codecs):
    path = counting(tmp_path / name, frame_rate, rate, layout, codecs)
    assert media.examine(path) == (pytest.approx(6, abs=0.15), True, True)
    for start in (0.5, 2.6, 4.45):
        frames = media.read_frames(path, start + np.arange(200) / 200, 32)
        sound = media.read_sound(path, start, 16000, 16000)
        flash, beep = np.argmax(frames[:, 16, 48, 0] > 128) / 200, np.argmax(np.abs(sound) > 0.25) / 16000
        assert -0.012 < flash - beep < 1 / frame_rate + 0.012
        assert start + beep == pytest.approx(np.ceil(start), abs=0.04)
        assert np.abs(sound).max() == pytest.approx(0.5, abs=0.12)
        # Seeking gives what decoding from the start does.
        np.testing.assert_array_equal(frames, media.read_frames(path, [0, *(start + np.arange(200) / 200)], 32)[1:])


def test_a_late_clip_decodes_only_its_own_part(tmp_path, monkeypatch):
    path, decoded, original = counting(tmp_path / "a.mp4", 10, 8000, "mono", ("libx264", "aac"), 60), [], media._decoded
    monkeypatch.setattr(
        media, "_decoded", lambda *given: (decoded.append(each[0]) or each for each in original(*given))
    )
    frames = media.read_frames(path, [50.05, 50.55], 32)
    media.read_sound(path, 50, 8000, 8000)
    assert np.round(frames[:, 16, 16, 0] / 16).tolist() == [500 % 16, 505 % 16]
    assert 48.5 < min(decoded) < max(decoded) < 51.5


@pytest.mark.parametrize(
    "name", ["movie1/VID_20191220_170832.mp4", "movie2/movie-hello.avi", "movie2/movie-hello.mpeg"]
)
def test_real_recordings_decode_as_ffmpegs_command_does(name):
    if not (REAL.exists() and shutil.which("ffmpeg")):
        pytest.skip("needs Debian's ffmpeg and forensics-samples-files")

    def theirs(*output):
        return subprocess.run(["ffmpeg", "-v", "error", "-i", REAL / name, *output, "-"], capture_output=True).stdout

    sound = media.read_sound(REAL / name, 0.8, 4000, 8000)
    whole = np.frombuffer(theirs("-af", "aresample=8000:async=1:first_pts=0", "-ac", "1", "-f", "f32le"), np.float32)
    fits = [np.corrcoef(sound, whole[6400 + lag :][:4000])[0, 1] for lag in range(-80, 81)]  # Within 10 ms.
    assert max(fits) > 0.8
    (frame,) = media.read_frames(REAL / name, [0.8], 48)
    size = f"scale={frame.shape[1]}:{frame.shape[0]}:flags=area"
    expected = theirs("-ss", "0.79", "-frames", "1", "-vf", size, "-pix_fmt", "rgb24", "-f", "rawvideo")
    assert np.abs(np.frombuffer(expected, np.uint8).astype(int) - frame.ravel()).mean() < 4


def test_a_phones_video_is_turned_upright(tmp_path):
    frames = np.zeros((3, 32, 64, 3), np.uint8)
    frames[:, :, :32] = 255
    (frame,) = media.read_frames(clips.write(tmp_path / "a.mp4", frames, turn=-90), [0], 32)
    assert (frame.shape, frame[8, 16, 0] > 200, frame[56, 16, 0] < 50) == ((64, 32, 3), True, True)


def test_sound_before_the_start_and_after_the_end_is_silence(tmp_path):
    path = clips.write(tmp_path / "a.wav", sound=np.full(800, 0.5), layout="stereo", codecs=(None, "pcm_f32le"))
    assert media.read_sound(path, -0.1, 2400, 8000).tolist() == [0] * 800 + [0.5] * 800 + [0] * 800


def test_broken_files_say_why(tmp_path):
    whole = counting(tmp_path / "whole.mkv", 10, 8000, "mono", ("libx264", "flac")).read_bytes()
    files = {
        "cut.mkv": (whole[: len(whole) // 2], "cut short"),
        "empty.mp4": (b"", "unknown format"),
        "page.mp4": (b"<html>Not found</html>", "unknown format"),
        "playlist.mp4": (b"ffconcat version 1.0\nfile whole.mkv\n", "unknown format"),
        "missing.mp4": (None, "No such file"),
    }
    for name, (content, reason) in files.items():
        if content is not None:
            (tmp_path / name).write_bytes(content)
        with pytest.raises(Unreadable, match=f"{name}.*{reason}"):
            media.examine(tmp_path / name)
