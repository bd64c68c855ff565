"""A host's process, as the machine that it runs on sees it."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

from meshwright.errors import MeshwrightError
from meshwright.launch.parent_pipe import PARENT_PIPE

_LINE_BYTES = 2**16


class StartFailed(MeshwrightError):
    """The hosts could not be started, for a reason that may have passed by the next try."""


class News(NamedTuple):
    output: list[str]
    log: list[str]
    status: int | None  # Comes only with the last of its lines.


class Process:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str], folder: str | None = None) -> None:
        # In a group of its own, Ctrl-C reaches it only through the launcher, and so only once.
        pipes = subprocess.PIPE
        self._process = subprocess.Popen(
            command,
            env={**os.environ, **variables},
            cwd=folder,
            stdin=pipes,
            stdout=pipes,
            stderr=pipes,
            process_group=0,
        )
        self._lines: list[queue.SimpleQueue[str]] = [queue.SimpleQueue(), queue.SimpleQueue()]
        self._readers = [
            threading.Thread(target=_read, args=pair, daemon=True)
            for pair in zip((self._process.stdout, self._process.stderr), self._lines, strict=True)
        ]
        for reader in self._readers:
            reader.start()

    def poll(self) -> News:
        if (status := self._process.poll()) is not None:
            self._kill_group()  # Whatever it started.
            for reader in self._readers:
                reader.join(1)
        output, log = ([lines.get() for _ in range(lines.qsize())] for lines in self._lines)
        return News(output, log, status)

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._kill_group()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _read(stream: IO[bytes], lines: queue.SimpleQueue[str]) -> None:
    with stream:
        while line := stream.readline(_LINE_BYTES):
            lines.put(line.decode(errors="replace").rstrip("\r\n"))


def start_host(command: Sequence[str], variables: Mapping[str, str], folder: str | None = None) -> Process:
    return Process([sys.executable, "-m", "meshwright", *command], {**variables, PARENT_PIPE: "1"}, folder)


def host_flags(coordinator: str, num_hosts: int, host_id: int) -> list[str]:
    return ["--coordinator", coordinator, "--num-hosts", str(num_hosts), "--host-id", str(host_id)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
