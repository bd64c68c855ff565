"""Hosts of a Cloud TPU, through gcloud. It deletes a TPU only when asked to replace a preempted one."""

import contextlib
import importlib.metadata
import json
import re
import shlex
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from meshwright.errors import InputError, MeshwrightError
from meshwright.io.terminal import counted, memory_size, say
from meshwright.launch.process import Process, host_flags
from meshwright.parallel.cluster import POD_PORT

_RUNTIMES = {"v5litepod": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
_OLDER_RUNTIME = "tpu-ubuntu2204-base"
_POLL_S = 10
_MOST_SENT_BYTES = 2**30
_BUNDLE = "meshwright-job.tar.gz"
_HOME = "meshwright-job"
# The images have Python 3.10, so uv brings a newer one.
_INSTALL = (
    f"mkdir -p {_HOME} && cd {_HOME} && rm -rf code && tar xzf ../{_BUNDLE} && python3 -m pip install --quiet --user uv"
    " && python3 -m uv venv --quiet --allow-existing --python 3.12 env"
    " && python3 -m uv pip install --quiet --python env/bin/python -r requirements.txt"
)
_RUN = f'cd {_HOME}/files && echo $$ > ../pid && PYTHONPATH="$PWD/../code" exec ../env/bin/python -m meshwright'
_SIGNAL = f"! grep -qs meshwright /proc/$(cat {_HOME}/pid)/cmdline || kill -{{}} $(cat {_HOME}/pid)"


@dataclass(frozen=True)
class CloudTpu:
    name: str
    zone: str
    accelerator: str | None
    runtime: str | None
    preemptible: bool
    wait_s: float

    def __post_init__(self) -> None:
        for word in (self.name, self.zone):
            if not re.fullmatch(r"[a-z][a-z0-9-]*", word):
                raise InputError(f"{word!r} is not a TPU's or a zone's name.", "Use lower-case letters, digits and -.")

    def gcloud(self, verb: str, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", "tpu-vm", verb, *words, f"--zone={self.zone}", "--quiet"]

    def ssh(self, worker: int | str, line: str) -> list[str]:
        return self.gcloud("ssh", self.name, f"--worker={worker}", f"--command={line}")

    def _create(self) -> list[str]:
        if not self.accelerator:
            raise InputError(f"There is no TPU {self.name} in {self.zone}.", "To create it, add --type, such as v3-8.")
        kind = self.accelerator.lower().replace("v5e-", "v5litepod-")
        runtime = self.runtime or _RUNTIMES.get(kind.partition("-")[0], _OLDER_RUNTIME)
        flags = [f"--accelerator-type={kind}", f"--version={runtime}", *(["--preemptible"] if self.preemptible else [])]
        return self.gcloud("create", self.name, *flags)

    def _install(self, bundle: str) -> list[list[str]]:
        return [self.gcloud("scp", bundle, f"{self.name}:{_BUNDLE}", "--worker=all"), self.ssh("all", _INSTALL)]

    def commands(self, command: Sequence[str]) -> list[list[str]]:
        """As `start` runs them on a new TPU, except that it gives each worker a connection of its own."""
        describe = self.gcloud("describe", self.name, "--format=json")
        run = self.ssh("all", f"{_RUN} {shlex.join(command)}")
        return [*([self._create()] if self.accelerator else []), describe, *self._install(_BUNDLE), run]

    def _ready(self) -> dict[str, Any]:
        deadline = time.monotonic() + self.wait_s
        while True:
            listed = _call(self.gcloud("describe", self.name, "--format=json"), unless="NOT_FOUND")
            node = json.loads(listed or "{}")
            state = node.get("state")
            if state == "READY":
                return node
            if time.monotonic() > deadline:
                raise MeshwrightError(f"The TPU {self.name} is still {state or 'absent'}.", "Raise --wait.")
            if state is None:
                say("Creating", f"the TPU {self.name}")
                if _call(self._create(), unless="no more capacity") is not None:
                    deadline = max(deadline, time.monotonic() + _POLL_S)
                    continue
            elif state == "PREEMPTED" and self.preemptible:
                say("Replacing", f"the preempted TPU {self.name}")
                replacement = CloudTpu(**vars(self) | _shape_of(node, self))
                _call(self.gcloud("delete", self.name))
                return replacement._ready()
            elif state in ("PREEMPTED", "STOPPED", "TERMINATED"):
                raise MeshwrightError(f"The TPU {self.name} is {state}.", "Start or delete it, or add --preemptible.")
            time.sleep(_POLL_S)

    def start(self, command: Sequence[str]) -> Iterator[tuple[int, Process]]:
        with tempfile.TemporaryDirectory() as folder:
            _pack(Path(folder, _BUNDLE), command)
            addresses = [each["ipAddress"] for each in self._ready()["networkEndpoints"]]
            say("Installing", f"on {counted(len(addresses), 'host')}")
            for step in self._install(f"{folder}/{_BUNDLE}"):
                _call(step)
        for index in range(len(addresses)):
            flags = host_flags(f"{addresses[0]}:{POD_PORT}", len(addresses), index)
            yield index, _TpuVm(self, index, f"{_RUN} {shlex.join([*command, *flags])}")


def _shape_of(node: dict[str, Any], tpu: CloudTpu) -> dict[str, Any]:
    return {"accelerator": tpu.accelerator or node["acceleratorType"], "runtime": tpu.runtime or node["runtimeVersion"]}


class _TpuVm(Process):
    """Ending the connection would leave the program running, so signals go by another."""

    def __init__(self, tpu: CloudTpu, index: int, line: str) -> None:
        super().__init__(tpu.ssh(index, line), {})
        self._tpu = tpu
        self._index = index
        self._killed = False

    def _signal(self, name: str) -> None:
        command = self._tpu.ssh(self._index, _SIGNAL.format(name))
        with contextlib.suppress(subprocess.TimeoutExpired):  # A preempted worker does not answer.
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=20, check=False)

    def ask_to_stop(self) -> None:
        self._signal("TERM")

    def kill(self) -> None:
        super().kill()
        if self._process.returncode and not self._killed:
            self._killed = True
            self._signal("KILL")


def _call(command: Sequence[str], unless: str | None = None) -> str | None:
    """None if it fails in the expected way."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode and not (unless and unless in done.stderr):
        problem = f"gcloud could not {command[4]}: {done.stderr.strip()[-1500:]}"
        raise MeshwrightError(problem, "Check the project, the zone and the quota: gcloud config list")
    return None if done.returncode else done.stdout


_EXTRAS = ("tpu", "gcs", "s3", "vision", "video")


def requirements() -> list[str]:
    """Of this Meshwright on a TPU, with the versions that are installed here."""
    wanted = [Requirement(each) for each in importlib.metadata.requires("meshwright") or ()]
    installed = {each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    lines = []
    for each in wanted:
        if each.marker is None or any(each.marker.evaluate({"extra": extra}) for extra in _EXTRAS):
            extras = f"[{','.join(sorted(each.extras))}]" if each.extras else ""
            lines.append(each.name + extras + (f"=={installed[each.name]}" if each.name in installed else ""))
    return lines


def _pack(bundle: Path, command: Sequence[str]) -> None:
    """This package, and whatever the command names inside the working directory."""
    named = {Path(part) for word in command[1:] for part in (word, word.partition("=")[2]) if 0 < len(part) < 256}
    sent = [path for path in named if not path.is_absolute() and ".." not in path.parts and path.exists()]
    size = sum(file.stat().st_size for path in sent for file in (path, *path.rglob("*")) if file.is_file())
    if size > _MOST_SENT_BYTES:
        raise InputError(f"The command names {memory_size(size)} of local files.", "Put them in a gs:// bucket.")
    listed = bundle.with_name("requirements.txt")
    listed.write_text("\n".join(requirements()), encoding="utf-8")
    with tarfile.open(bundle, "w:gz", dereference=True, compresslevel=1) as archive:
        archive.add(listed, listed.name)
        archive.add(Path(__file__).parents[1], "code/meshwright", filter=_without_caches)
        archive.add(".", "files", recursive=False)
        for path in sent:
            archive.add(path, f"files/{path}")


def _without_caches(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name.endswith("__pycache__") else member
