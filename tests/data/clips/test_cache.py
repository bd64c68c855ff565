"""Clips that are cached at training size."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshwright
from meshwright.config.contrastive import ClipFormat
from meshwright.data.clips.catalogue import Clip
from meshwright.data.clips.media import examine
from meshwright.data.clips.views import Viewer
from meshwright.io.cache import cache_root
from tests.support import clips

FORM = ClipFormat(frames=4, frame_rate=10, image_size=16, sample_rate=8000)


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    """Each frame is brighter than the one before, and the sound rises."""
    frames = np.broadcast_to((8 * np.arange(30, dtype=np.uint8))[:, None, None, None], (30, 48, 64, 3)).copy()
    sound = 0.5 * np.sin(np.arange(24000) ** 2 * 1e-5)
    file = clips.write(tmp_path_factory.mktemp("clock") / "a.mov", frames, sound=sound, codecs=("libx264", "pcm_s16le"))
    return Clip(file, 0, examine(file).seconds, examine(file))


@given(st.integers(0, 26))
def test_a_window_has_the_frames_and_the_sound_that_the_file_has_there(clock, first):
    direct, cached = (Viewer(FORM, True, True, cached=each).plain(clock, first / 26) for each in (False, True))
    np.testing.assert_allclose(cached.frames.astype(int), direct.frames, atol=2)
    np.testing.assert_allclose(cached.sound, direct.sound, atol=2e-3)


def test_a_file_is_decoded_once_and_neither_damage_nor_a_change_goes_unnoticed(clock, tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    clip = clock._replace(file=shutil.copy(clock.file, tmp_path / "a.mov"))
    viewer = Viewer(FORM, True, True, cached=True)
    first = viewer.plain(clip)
    with monkeypatch.context() as patch:
        patch.setattr("meshwright.data.clips.views.read_frames", None)
        np.testing.assert_array_equal(viewer.plain(clip).frames, first.frames)
    for entry in (cache_root() / "frames").rglob("*.npz"):
        entry.write_bytes(entry.read_bytes()[:-100])
    np.testing.assert_array_equal(viewer.plain(clip).sound, first.sound)
    clips.write(clip.file, np.full((30, 48, 64, 3), 255, np.uint8), sound=np.ones(24000) / 2)
    assert viewer.plain(clip).frames.min() > 250


def test_clips_that_do_not_fit_in_memory_are_cached_and_a_run_keeps_its_choice(walls, tmp_path, monkeypatch):
    def train():
        result = clips.train(walls, tmp_path / "run", {"steps": 2})
        return json.loads((result.run / "config.json").read_text())["data"]["cache"]

    with monkeypatch.context() as patch:
        patch.setattr("meshwright.data.clips.views._HELD_BYTES", 1)
        assert train() is True
    assert train() is True
    assert meshwright.evaluate(tmp_path / "run", walls, cpu_devices=1).examples == 4
