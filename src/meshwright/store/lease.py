"""Keeps two jobs from training into one folder of a bucket, which has no locks.

The holder is whoever wrote `.lease-N` with the highest N. It rewrites that object every few seconds. Another job that
sees no change for long enough writes the next number, which a bucket lets only one writer create. Clocks need not
agree, and a holder that was merely paused finds out before it next writes to the run.
"""

import contextlib
import json
import platform
import re
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshwright.errors import InputError, MeshwrightError
from meshwright.io.buckets import delete_files, names_in, reaching
from meshwright.io.terminal import working

_FORMAT_VERSION = 1
_RENEW_S = 10
_LAPSE_S = 60
_LONG_AGO_S = 3600  # More than clocks differ by.


class Lease:
    def __init__(self, folder: Path) -> None:
        self._folder: Any = folder
        self._holder = uuid.uuid4().hex
        self._number: int | None = None

    @contextlib.contextmanager
    def held(self, machine: str) -> Iterator[None]:
        """The caller must know that no other process of this `machine` holds it."""
        self._take(machine)
        is_over = threading.Event()
        renewing = threading.Thread(target=self._renew, args=(machine, is_over), name="meshwright-lease", daemon=True)
        renewing.start()
        try:
            yield
        finally:
            is_over.set()
            renewing.join()
            with contextlib.suppress(MeshwrightError):  # It is another's by now, or it will lapse.
                self.check()
                delete_files(self._folder, [_name(self._number)])
            self._number = None

    def check(self) -> None:
        if self._number is None:
            return
        number, record = self._current()
        if (number, record.get("holder")) != (self._number, self._holder):
            raise InputError(
                f"Another job has taken over {self._folder}, as this one was silent for too long.",
                "Let that one finish, or stop it and run this command again.",
            )

    def _numbers(self) -> list[int]:
        matches = (re.fullmatch(r"\.lease-([1-9][0-9]*)", name) for name in names_in(self._folder))
        return sorted(int(match[1]) for match in matches if match)

    def _current(self) -> tuple[int, dict[str, Any]]:
        """Its number and what it says, or 0 and nothing."""
        for number in self._numbers()[-1:]:
            with reaching(self._folder), contextlib.suppress(FileNotFoundError):
                return number, json.loads(self._folder.fs.cat_file((self._folder / _name(number)).path))
        return 0, {}

    def _take(self, machine: str) -> None:
        number, record = self._current()
        if record and record["machine"] != machine and time.time() - record["time"] < _LONG_AGO_S:
            self._wait_to_lapse(number, record)
        with reaching(self._folder):
            try:
                self._write(number + 1, machine, mode="create")
            except OSError:  # The clients have no one class for a condition that fails.
                if self._current()[0] <= number:
                    raise
        if (record := self._current()[1]).get("holder") != self._holder:
            raise self._taken(record)
        self._number = number + 1
        delete_files(self._folder, [_name(each) for each in self._numbers() if each <= number])

    def _wait_to_lapse(self, number: int, record: dict[str, Any]) -> None:
        deadline = time.monotonic() + _LAPSE_S
        with working("Waiting", f"up to {_LAPSE_S} s, to see whether the job on {record['host']} still trains here"):
            while time.monotonic() < deadline:
                time.sleep(_RENEW_S / 5)
                current = self._current()
                if not current[0]:
                    return
                if current != (number, record):
                    raise self._taken(current[1])

    def _taken(self, record: dict[str, Any]) -> InputError:
        return InputError(
            f"A job on {record.get('host', 'another machine')} is training in {self._folder}.",
            "Let it finish, stop it, or choose another --out.",
        )

    def _renew(self, machine: str, is_over: threading.Event) -> None:
        while not is_over.wait(_RENEW_S):
            with contextlib.suppress(MeshwrightError), reaching(self._folder):  # The next write to the run says so.
                self.check()
                self._write(self._number, machine, mode="overwrite")

    def _write(self, number: int | None, machine: str, mode: str) -> None:
        record = {
            "format_version": _FORMAT_VERSION,
            "holder": self._holder,
            "machine": machine,
            "host": platform.node(),
            "time": time.time(),
        }
        self._folder.fs.pipe_file((self._folder / _name(number)).path, json.dumps(record).encode(), mode=mode)


def _name(number: int | None) -> str:
    return f".lease-{number}"
