"""From folders, subtitles and manifests to clips, and from clips to windows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.config.contrastive import ClipAugment, ClipColumns, ClipFormat
from meshwright.data.clips.catalogue import Catalogue, Clip
from meshwright.data.clips.finding import ClipFinder, take_split
from meshwright.data.clips.manifests import seconds_of
from meshwright.data.clips.media import Recording
from meshwright.data.clips.views import Viewer, window
from meshwright.data.clips.words import Vocabulary, commonest
from meshwright.data.columns import TableRules
from meshwright.errors import InputError
from tests.support import clips

SRT = "1\n00:00:01,000 --> 00:00:02,500\nChop the\nonion\n\n2\n00:00:03,000 --> 00:00:04,000\n<i>Salt & stir</i>\n"
VTT = "WEBVTT\n\nNOTE a\n\n00:01.000 --> 00:02.500 align:start\n<v Ann>Chop the onion\n\n"
VTT += "00:03.000 --> 00:04.000\nSalt &amp; stir\n"
SAID = [(1, 2.5, ("Chop the onion", "Salt & stir")), (3, 4, ("Salt & stir", "Chop the onion"))]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Its brightness and its pitch rise for five seconds."""
    frames = np.broadcast_to(np.arange(0, 250, 5, np.uint8)[:, None, None, None], (50, 16, 32, 3)).copy()
    return clips.write(
        tmp_path_factory.mktemp("talk") / "talk.mp4", frames, sound=0.3 * np.sin(np.arange(40000) ** 2 / 1e5)
    )


@pytest.fixture
def folder(recording, tmp_path):
    shutil.copy(recording, tmp_path)
    return tmp_path


def read(path, language=None, narrations=5):
    name, entries = take_split([ClipFinder(str(path), ClipColumns(), TableRules(), None, False)], "all")
    catalogue = Catalogue(entries, name, language)
    return [
        (each.start, round(each.end, 1), each.texts) for each in catalogue.cut(2, narrations, "pictures")
    ], catalogue.notes


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("talk.srt", SRT.encode()),
        ("TALK.SRT", SRT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("talk.mp4.srt", ("\n" + SRT.replace(",", ".")).encode("utf-16")),
        ("talk.en-GB.vtt", VTT.encode()),
        (
            "talk.vtt",
            b"WEBVTT\r\r00:01.000 --> 00:02.500\rChop the onion\r\r00:03.000 --> 00:04.000\rSalt &amp; stir\r",
        ),
        ("list.csv", b"path,start,end,text\ntalk.mp4,1,2.5,Chop the onion\ntalk.mp4,3,4,Salt & stir\n"),
        (
            "list.csv",
            b"My clips\n\nVideo;Start Time;End Time;Caption\ntalk;0:01;2,5;Chop the onion\n"
            b";;;\ntalk;3;00:00:04,000;Salt & stir",
        ),
        (
            "list.jsonl",
            "\n".join(
                json.dumps({"video": "talk.mp4", "start": a, "end": b, "text": c[:1]}) for a, b, c in SAID
            ).encode(),
        ),
    ],
)
def test_subtitles_and_manifests_give_the_same_clips(folder, name, content):
    (folder / name).write_bytes(content)
    assert read(folder) == (SAID, [])


def test_a_video_without_text_is_cut_into_even_clips(folder):
    assert [each[1:] for each in read(folder)[0]] == [(2.5, ()), (5, ())]


def test_a_clip_gets_its_nearest_narrations(folder):
    rows = [f"talk.mp4,{start},{start + 0.1},{start}" for start in (4.5, 0.1, 2.0, 2.2, 1.5, 3.0)]
    (folder / "list.csv").write_text("\n".join(["path,start,end,text", *rows]))
    assert [each[2] for each in read(folder, narrations=3)[0]][::2] == [
        ("0.1", "1.5", "2.0"),
        ("2.0", "2.2", "1.5"),
        ("3.0", "2.2", "2.0"),
    ]


def test_two_languages_need_a_choice(folder):
    (folder / "talk.en-US.srt").write_text(SRT)
    (folder / "talk.de.srt").write_text(SRT.replace("onion", "Zwiebel"))
    with pytest.raises(InputError, match=r"data\.subtitles=de"):
        read(folder)
    assert read(folder, "EN")[0] == SAID


def test_broken_files_and_rows_are_named_and_counted(folder):
    (folder / "bad.mp4").write_text("nothing")
    (folder / "talk.srt").write_bytes(SRT.replace("onion", "jalapeño").encode("cp1252"))
    (folder / "list.csv").write_text("path,start\ntalk.mp4,\nbad.mp4,\ngone.mp4,\ntalk.mp4,9000\n")
    found, (broken, late) = read(folder)
    assert len(found) == 2
    assert all(each in broken for each in ("3 unreadable files", "bad.mp4", "gone.mp4", "talk.srt (not UTF-8"))
    assert "1 clip past the end" in late


@pytest.mark.parametrize("text", ["1,234", "soon", "-1", "nan", "1:2:3:4"])
def test_unclear_times_are_refused(text):
    with pytest.raises(InputError, match="line 2"):
        seconds_of(text, "line 2")


@given(st.integers(0, 10**8))
def test_a_time_is_the_same_however_it_is_written(milliseconds):
    seconds, rest = divmod(milliseconds, 1000)
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02},{rest:03}"
    for text in (
        milliseconds / 1000,
        clock,
        f"{seconds // 60 % 1000}:{seconds % 60}.{rest:03}",
        f"{seconds:,}.{rest:03} s",
    ):
        if seconds < 60_000:
            assert seconds_of(text, "") == pytest.approx(milliseconds / 1000)


@given(st.lists(st.floats(0, 100), min_size=3, max_size=3), st.floats(0.1, 10), st.floats(0, 1))
def test_a_window_overlaps_its_clip_and_its_recording_as_far_as_it_can(times, seconds, place):
    start, end, length = sorted(times)
    first = window(Clip(Path(), start, end, Recording(length, True, True)), seconds, place)
    for low, high in ((start, end), (0, length)):
        assert min(high, first + seconds) - max(low, first) == pytest.approx(min(seconds, high - low), abs=1e-9)


@pytest.mark.parametrize("held", [False, True])
def test_a_random_window_has_the_images_and_the_sound_of_one_moment(recording, held):
    form, clip = (
        ClipFormat(frames=4, frame_rate=5, image_size=8, sample_rate=4000),
        Clip(recording, 0, 5, Recording(5, True, True)),
    )
    viewer = Viewer(form, True, True, 0.5, [clip] * held)
    moments = []
    for seed in range(8):
        frames, sound = viewer.augmented(clip, ClipAugment(crop_min=0.5), np.random.default_rng(seed))
        seen, heard = frames.mean() / 50 + 0.05, np.abs(np.diff(np.sign(sound))).sum() / 4 / 0.8 * 2 * np.pi / 1280
        assert seen == pytest.approx(heard, abs=0.12)
        moments.append(seen)
    assert np.ptp(moments) > 2


def test_words():
    words = commonest(["Stir, STIR the café's pot!", "the 猫"], 4)
    assert words == ["stir", "the", "café"]
    assert Vocabulary(words, 5).encode("The old cafe\u0301 … opens").tolist() == [2, 3, 0, 0, 0]
