"""Hosts on a Ray cluster: one a node, placed together."""

import contextlib
import logging
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from meshwright.errors import InputError, MeshwrightError, first_line
from meshwright.io.terminal import counted, say
from meshwright.launch.process import News, free_port, host_flags, start_host

_ANSWER_S = 60


class _Agent:
    """Runs on a node. Ray shows it only the GPUs or TPU chips that it was given, and its process inherits that."""

    def address(self) -> str:
        return f"{ray.util.get_node_ip_address()}:{free_port()}"

    def start(self, command: Sequence[str], folder: str, variables: Mapping[str, str]) -> None:
        self._process = start_host(command, variables, folder if Path(folder).is_dir() else None)

    def call(self, method: str) -> Any:
        return getattr(self._process, method)()


class _RayHost:
    def __init__(self, agent: Any) -> None:
        self._agent = agent

    def _call(self, method: str) -> Any:
        with contextlib.suppress(ray.exceptions.RayError):
            return ray.get(self._agent.call.remote(method), timeout=_ANSWER_S)
        return News([], ["Its Ray worker or node is gone."], -signal.SIGKILL)

    def poll(self) -> News:
        return self._call("poll")

    def ask_to_stop(self) -> None:
        self._call("ask_to_stop")

    def kill(self) -> None:
        self._call("kill")
        ray.kill(self._agent)


class RayCluster:
    """What it holds on the cluster goes when this process ends, however that happens."""

    def __init__(self, address: str, num_hosts: int | None, secrets: Mapping[str, str], wait_s: float) -> None:
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(
                f"There is no Ray cluster at {address}: {first_line(error)}",
                "Check it with: ray status --address ADDRESS",
            ) from error
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        kind = next((kind for kind in ("TPU", "GPU") if any(node.get(kind) for node in nodes)), "CPU")
        nodes = [node for node in nodes if node.get(kind)]
        self._bundle = {kind: min((node[kind] for node in nodes), default=1), "CPU": 1}
        self._num_hosts = num_hosts or max(1, len(nodes))
        self._secrets = secrets
        self._wait_s = wait_s
        self._group: Any = None

    def start(self, command: Sequence[str]) -> Iterator[tuple[int, _RayHost]]:
        if self._group:
            ray.util.remove_placement_group(self._group)
        say("Placing", f"{counted(self._num_hosts, 'host')}, each on a node of its own")
        self._group = ray.util.placement_group([self._bundle] * self._num_hosts, "STRICT_SPREAD")
        if not self._group.wait(self._wait_s):
            raise MeshwrightError(
                f"In {self._wait_s:g} seconds Ray found no {self._num_hosts} nodes that each have {self._bundle} free.",
                "Add nodes, lower --num-hosts, or raise --wait. The run resumes on any number of hosts.",
            )
        wanted = {
            "num_cpus": 1,
            "num_gpus": self._bundle.get("GPU", 0),
            "resources": {"TPU": self._bundle["TPU"]} if "TPU" in self._bundle else None,
        }
        actor: Any = ray.remote(_Agent)
        agents = [
            actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index), **wanted).remote()
            for index in range(self._num_hosts)
        ]
        try:
            coordinator = ray.get([agent.address.remote() for agent in agents], timeout=self._wait_s)[0]
        except ray.exceptions.RayError as error:
            raise MeshwrightError(
                f"A Ray node could not start its host: {str(error).strip().splitlines()[-1]}",
                "Install the same Meshwright on every node.",
            ) from error
        for index, agent in enumerate(agents):
            flags = host_flags(coordinator, len(agents), index)
            agent.start.remote([*command, *flags], str(Path.cwd()), self._secrets)
            yield index, _RayHost(agent)
