"""The cache folder's limit."""

import os
import time

import pytest

from meshwright import InputError
from meshwright.io.cache import cache_folder, cached_folder, trim

HOUR = 3600


@pytest.fixture(autouse=True)
def small_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setenv("MESHWRIGHT_CACHE_GIB", str(250_000 / 2**30))


def entry(kind, name, hours_ago, inside=None):
    path = cache_folder(kind) / name
    file = path / inside if inside else path
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(bytes(100_000))
    os.utime(path, (time.time() - hours_ago * HOUR,) * 2)
    return path


def test_the_entries_used_longest_ago_go_and_what_is_not_ours_stays():
    ours = [
        entry("tokens", "a" * 32, 4, "rows.u32"),
        entry("compiled", f"jit_step-{'0' * 64}-cache", 3),
        entry("programs", "b" * 32, 2),
        entry("buckets", "c" * 32, 1, "model.safetensors"),
    ]
    others = [
        entry("tokens", "notes", 9, "mine.txt"),
        entry("unpacked", "d" * 32, 9, "shard"),
        entry("mine", "e" * 32, 9),
    ]
    trim()
    assert [each.exists() for each in ours] == [False, False, True, True]
    assert all(each.exists() for each in others)


def test_what_a_live_process_has_used_stays_even_over_the_limit(monkeypatch):
    used, unused = (entry("tokens", letter * 32, hours, "rows.u32") for letter, hours in (("a", 9), ("b", 1)))
    assert cached_folder("tokens", used.name, build=None) == used
    monkeypatch.setenv("MESHWRIGHT_CACHE_GIB", "0")
    trim()
    assert (used.exists(), unused.exists()) == (True, False)


def test_a_process_that_has_ended_holds_nothing_back(monkeypatch):
    kept = entry("programs", "a" * 32, 1)
    (cache_folder("users") / f"{int(time.time()) - 5 * HOUR}-{'f' * 32}.lock").touch()
    monkeypatch.setenv("MESHWRIGHT_CACHE_GIB", "0")
    trim()
    assert not kept.exists() and not list(cache_folder("users").iterdir())


@pytest.mark.parametrize("limit", ["20GB", "-1", "nan"])
def test_a_limit_that_is_no_number_is_refused(limit, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE_GIB", limit)
    with pytest.raises(InputError, match="MESHWRIGHT_CACHE_GIB"):
        trim()


def test_a_cache_that_is_a_file_is_named(tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    with pytest.raises(InputError, match="is a file"):
        cache_folder("tokens")
