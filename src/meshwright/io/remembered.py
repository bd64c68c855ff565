"""Results in the cache by a key for each, so that adding a file to a collection costs only that file's work."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from meshwright.io.cache import cache_key, cached_folder

_LOCK_WAIT_S = 60


def file_key(path: Path, *parts: Any) -> str | None:
    """Changes when the file does. A file that is not there has none."""
    try:
        stat = path.stat()
    except (OSError, ValueError):
        return None
    return ascii((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, *parts))


class Remembered:
    """An SQLite file for each `identity`. Whatever it fails to keep or to give back is worked out again."""

    def __init__(self, kind: str, *identity: Any) -> None:
        self._file = cached_folder(kind, cache_key(*identity), lambda _: None) / "results.sqlite"

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        with contextlib.closing(sqlite3.connect(self._file, _LOCK_WAIT_S)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value BLOB)")
            yield database

    def get(self, keys: Iterable[str | None]) -> dict[str | None, bytes]:
        found: dict[str | None, bytes] = {}
        with self._forgiving(), self._opened() as database:
            for key in filter(None, keys):
                found.update(database.execute("SELECT key, value FROM results WHERE key = ?", [key]))
        return found

    def put(self, results: Mapping[str | None, bytes]) -> None:
        with self._forgiving(), self._opened() as database:
            database.executemany("REPLACE INTO results VALUES (?, ?)", [each for each in results.items() if each[0]])

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError:  # It is locked, or read-only, or the disk is full.
            pass
        except sqlite3.DatabaseError:
            self._file.unlink(missing_ok=True)
