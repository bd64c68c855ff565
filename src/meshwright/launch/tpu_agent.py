"""Runs a shell line once on a TPU's host, and prints what it says. It outlives the connection that started it.

gcloud runs its command again when a connection drops. So a line has a name, and a second call with that name only
prints again, from the start. Each printed line has a number, by which the launcher knows what it has seen.

This file is sent alone and run by the host's own Python, so it uses only the standard library of Python 3.8.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

_CALLS = Path("meshwright-job/calls")
_LINE_BYTES = 2**16 - 64  # With its label, a line stays within what the launcher reads at once.
_KEEPER = 'sh -c "echo \\$\\$ > $1/pid; $2"; echo $? > $1/status'
_KILLED = 128 + signal.SIGKILL
_BAD_INPUT = 2


def follow(name: str, line: str) -> None:
    """A name is the launch's id, a dash and a number."""
    folder = _CALLS / name
    _CALLS.mkdir(parents=True, exist_ok=True)
    with (_CALLS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            _start(folder, line if _make_way(name) else _refusal())
    print(flush=True)  # A dropped connection may have left half a line.
    with (folder / "output").open("rb") as output, (folder / "log").open("rb") as log:
        while True:
            has_ended = not _is_running(folder)
            for label, file in (("output", output), ("log", log)):
                while text := file.readline(_LINE_BYTES):
                    if not (text.endswith(b"\n") or has_ended or len(text) == _LINE_BYTES):
                        file.seek(-len(text), os.SEEK_CUR)
                        break
                    _tell(label, file.tell(), text.rstrip(b"\r\n"))
            if has_ended:
                _tell("status", 1, (folder / "status").read_bytes().strip() or b"%d" % _KILLED)
                return
            time.sleep(0.1)


def _tell(label: str, position: int, text: bytes) -> None:
    sys.stdout.buffer.write(b"<%s %d %s>\n" % (label.encode(), position, text))
    sys.stdout.buffer.flush()


def _start(folder: Path, line: str) -> None:
    folder.mkdir()
    (folder / "status").touch()
    with (
        (folder / "output").open("w") as output,
        (folder / "log").open("w") as log,
        (folder / "lock").open("w") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)  # The line inherits it, and so holds it for as long as it runs.
        keeper = subprocess.Popen(
            ["sh", "-c", _KEEPER, "sh", str(folder), line],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    (folder / "group").write_text(str(keeper.pid))


def _is_running(folder: Path) -> bool:
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _make_way(name: str) -> bool:
    """Ends what this launch left running. False if another launch is running here."""
    launch = name.partition("-")[0]
    for folder in filter(Path.is_dir, _CALLS.iterdir()):
        if folder.name.partition("-")[0] == launch:
            send(folder.name, "KILL")
        elif _is_running(folder):
            return False
        else:
            shutil.rmtree(folder)
    return True


def _refusal() -> str:
    problem = "Error: An earlier launch is still running on this TPU."
    fix = "Fix: Let it finish. To make it save and stop, run on each host: python3 meshwright-agent.py stop"
    return f"echo '{problem}' >&2; echo '{fix}' >&2; exit {_BAD_INPUT}"


def send(name: str, signal_name: str) -> None:
    folder = _CALLS / name
    if not (folder.is_dir() and _is_running(folder)):
        return
    if signal_name == "KILL":
        os.killpg(int((folder / "group").read_text()), signal.SIGKILL)
    else:
        os.kill(int((folder / "pid").read_text()), signal.SIGTERM)


def stop() -> None:
    for folder in _CALLS.iterdir():
        send(folder.name, "TERM")


if __name__ == "__main__":
    verb, *arguments = sys.argv[1:]
    if verb == "follow":
        follow(*arguments)
    elif verb == "send":
        send(*arguments)
    else:
        stop()
