"""Runs a command on the hosts of a Cloud TPU, through gcloud."""

import contextlib
import functools
import itertools
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from meshwright.errors import InputError
from meshwright.io.terminal import counted, say
from meshwright.launch import bundle, gcloud
from meshwright.launch.process import News, Process, StartFailed, host_flags
from meshwright.launch.tpu_node import TpuNode
from meshwright.parallel.cluster import POD_PORT

_BUNDLE = "meshwright-job.tar.gz"
_AGENT = "meshwright-agent.py"
_SECRETS = "meshwright-secrets"
_HOME = "meshwright-job"
_AT_ONCE = 16  # Connections, while installing.
_LOST = 255  # The status of an ssh that could not stay connected.
# The images have Python 3.10, so uv brings a newer one.
_INSTALL = (
    f"cd {_HOME} && rm -rf code && tar xzf ../{_BUNDLE} && python3 -m pip install --quiet --user uv"
    " && python3 -m uv venv --quiet --allow-existing --python 3.12 env"
    " && python3 -m uv pip install --quiet --python env/bin/python -r requirements.txt"
)
_TAKE_SECRETS = f". ./{_SECRETS} && rm {_SECRETS} && "
_RUN = f'cd {_HOME}/files && PYTHONPATH="$PWD/../code" exec ../env/bin/python -m meshwright'


class CloudTpu:
    """Each host has a connection of its own: gcloud's `--worker=all` fails if an ssh agent holds only other keys."""

    def __init__(self, node: TpuNode, secrets: Mapping[str, str], wait_s: float) -> None:
        self._node = node
        self._secrets = secrets
        self._wait_s = wait_s
        launch = uuid.uuid4().hex[:12]
        self._call_names = (f"{launch}-{number}" for number in itertools.count())

    def commands(self, command: Sequence[str]) -> list[list[str]]:
        """As `start` runs them on the first host of a new TPU, less the flags that tell it of the others."""
        node = self._node
        return [
            *([node.create_command()] if node.accelerator else []),
            node.describe_command(),
            self._copy_command(0, _BUNDLE, _AGENT),
            _agent_command(node, 0, "follow", next(self._call_names), _INSTALL),
            *([self._copy_command(0, _SECRETS)] if self._secrets else []),
            _agent_command(node, 0, "follow", next(self._call_names), self._run_line(command)),
        ]

    def start(self, command: Sequence[str]) -> Iterator[tuple[int, Process]]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            bundle.pack(folder / _BUNDLE, command)
            shutil.copy(Path(__file__).with_name("tpu_agent.py"), folder / _AGENT)
            addresses = self._node.addresses(self._wait_s)
            say("Installing", f"on {counted(len(addresses), 'host')}")
            installing = next(self._call_names)
            _on_each(
                len(addresses), lambda host: gcloud.call(self._copy_command(host, folder / _BUNDLE, folder / _AGENT))
            )
            _on_each(len(addresses), lambda host: self._install(host, installing), first_alone=False)
            if self._secrets:
                self._send_secrets(folder / _SECRETS, len(addresses))
        running = next(self._call_names)
        for host in range(len(addresses)):
            flags = host_flags(f"{addresses[0]}:{POD_PORT}", len(addresses), host)
            yield host, _Call(self._node, host, running, self._run_line([*command, *flags]))

    def _copy_command(self, host: int, *files: Path | str) -> list[str]:
        return self._node.command("scp", *map(str, files), f"{self._node.name}:.", f"--worker={host}")

    def _run_line(self, command: Sequence[str]) -> str:
        return f"{_TAKE_SECRETS if self._secrets else ''}{_RUN} {shlex.join(command)}"

    def _send_secrets(self, file: Path, num_hosts: int) -> None:
        file.touch(0o600)  # scp gives the copy the same mode.
        exports = (f"export {name}={shlex.quote(value)}\n" for name, value in self._secrets.items())
        file.write_text("".join(exports), encoding="utf-8")
        _on_each(num_hosts, lambda host: gcloud.call(self._copy_command(host, file)), first_alone=False)

    def _install(self, host: int, call_name: str) -> None:
        call = _Call(self._node, host, call_name, _INSTALL)
        log = []
        while (news := call.poll()).status is None:
            log += news.log
            time.sleep(0.1)
        said = "\n".join([*log, *news.log])
        if refusal := re.search(r"^Error: (.*)\nFix: (.*)", said, re.MULTILINE):
            raise InputError(refusal[1], refusal[2])
        if news.status:
            raise StartFailed(
                f"Host {host} could not install Meshwright: {said[-1500:]}", "Check that the TPU can reach PyPI."
            )


def _on_each(num_hosts: int, work: Callable[[int], object], first_alone: bool = True) -> None:
    """The first connection makes an ssh key, if there is none, and sends it to the project."""
    if first_alone:
        work(0)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(work, range(first_alone, num_hosts)))


def _agent_command(node: TpuNode, host: int, *words: str) -> list[str]:
    line = shlex.join(["python3", _AGENT, *words])
    # A preempted host says nothing, and does not close the connection either.
    return node.command(
        "ssh", node.name, f"--worker={host}", f"--command={line}", "--ssh-flag=-oServerAliveInterval=30"
    )


class _Call(Process):
    """A shell line on a host, as `tpu_agent` tells of it."""

    def __init__(self, node: TpuNode, host: int, name: str, line: str) -> None:
        super().__init__(_agent_command(node, host, "follow", name, line), {})
        self._signal_command = functools.partial(_agent_command, node, host, "send", name)
        self._seen = {"output": 0, "log": 0, "status": 0}
        self._status: int | None = None
        self._is_over = False

    def poll(self) -> News:
        connection = super().poll()
        heard: dict[str, list[str]] = {"output": [], "log": [*connection.log], "status": []}
        for line in connection.output:
            match = re.fullmatch(r"<(output|log|status) (\d+) (.*)>", line, re.DOTALL)
            if match and int(match[2]) > self._seen[match[1]]:
                self._seen[match[1]] = int(match[2])
                heard[match[1]].append(match[3])
        for status in map(int, heard["status"]):
            self._status = 128 - status if status - 128 in (signal.SIGKILL, signal.SIGTERM) else status
            self._is_over = True
        if connection.status is None:
            return News(heard["output"], heard["log"], None)
        return News(heard["output"], heard["log"], _LOST if self._status is None else self._status)

    def _signal(self, name: str) -> None:
        command = self._signal_command(name)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A preempted host does not answer.
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=20, check=False)

    def ask_to_stop(self) -> None:
        self._signal("TERM")

    def kill(self) -> None:
        super().kill()
        if not self._is_over:
            self._is_over = True
            self._signal("KILL")
