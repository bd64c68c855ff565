"""Gets a Cloud TPU ready: waits for it, creates it, or replaces it. It is deleted only if it was preempted."""

import json
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from meshwright.errors import InputError, MeshwrightError
from meshwright.io.terminal import say
from meshwright.launch import gcloud
from meshwright.launch.process import StartFailed

_RUNTIMES = {"v5litepod": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
_OLDER_RUNTIME = "tpu-ubuntu2204-base"
_POLL_S = 10


@dataclass
class TpuNode:
    name: str
    zone: str
    accelerator: str | None = None
    runtime: str | None = None
    pricing: str | None = None  # "spot" or "preemptible". Only such a TPU is replaced.
    request: str | None = None  # The name of the queued resource that holds it.
    options: Sequence[str] = ()  # More of gcloud's own, for creating it.

    def __post_init__(self) -> None:
        for word in (self.name, self.zone):
            if not re.fullmatch(r"[a-z][a-z0-9-]*", word):
                raise InputError(f"{word!r} is not a TPU's or a zone's name.", "Use lower-case letters, digits and -.")
        if any(not each.startswith("--") for each in self.options):
            raise InputError("--gcloud takes one of gcloud's options.", "Write it as in: --gcloud=--network=private")
        if re.match(r"(?i)(tpu|v)?7x?-", self.accelerator or ""):
            raise InputError("gcloud's TPU commands do not offer TPU7x.", "Run it on GKE, as docs/tpu.md shows.")
        if self.request and self.pricing == "preemptible":
            raise InputError("A queued resource cannot be preemptible.", "Use --spot with --queued.")

    def command(self, verb: str, *words: str) -> list[str]:
        return gcloud.command(self.zone, "tpu-vm", verb, *words)

    def _on_request(self, verb: str, *words: str) -> list[str]:
        return gcloud.command(self.zone, "queued-resources", verb, str(self.request), *words)

    def create_command(self) -> list[str]:
        if not self.accelerator:
            raise InputError(f"There is no TPU {self.name} in {self.zone}.", "To create it, add --type, such as v3-8.")
        kind = self.accelerator.lower().replace("v5e-", "v5litepod-")
        runtime = self.runtime or _RUNTIMES.get(kind.partition("-")[0], _OLDER_RUNTIME)
        flags = [f"--accelerator-type={kind}", *([f"--{self.pricing}"] if self.pricing else []), *self.options]
        if self.request:
            return self._on_request("create", f"--node-id={self.name}", f"--runtime-version={runtime}", *flags)
        return self.command("create", self.name, f"--version={runtime}", *flags)

    def describe_command(self) -> list[str]:
        return self.command("describe", self.name, "--format=json")

    def delete_command(self) -> list[str]:
        return self._on_request("delete", "--force") if self.request else self.command("delete", self.name)

    def addresses(self, wait_s: float) -> list[str]:
        """Of its hosts, once it is ready."""
        deadline = time.monotonic() + wait_s
        said = None
        while True:
            try:
                node = _described(self.describe_command())
                if node.get("state") == "READY":
                    break
                state = self._advance(node)
            except StartFailed as outage:
                state = f"out of sight, as {outage.problem}"
            if state != said:
                say("Waiting", f"for the TPU {self.name}, which is {state}")
                said = state
            if time.monotonic() > deadline:
                left = f" It stays in the queue until you run: {shlex.join(self.delete_command())}"
                raise MeshwrightError(
                    f"The TPU {self.name} is still {state}.", "Raise --wait." + (left if self.request else "")
                )
            time.sleep(_POLL_S)
        if self.pricing:  # A queued resource's TPU is gone by the time that it is seen to be preempted.
            self._remember(node)
        # A host has an endpoint on each network, and they are listed host by host.
        num_networks = len(node.get("networkConfigs", ())) or 1
        return [each["ipAddress"] for each in node["networkEndpoints"][::num_networks]]

    def _advance(self, node: Mapping[str, Any]) -> str:
        """Takes the next step towards a ready TPU, and says how things stand."""
        state = node.get("state")
        if _was_preempted(node) and self.pricing:
            self.request = None  # Unless the TPU itself names one.
            self._remember(node)
            return self._delete()
        if state in ("PREEMPTED", "TERMINATED", "STOPPED"):
            replace = ", or add --spot or --preemptible to replace it" if _was_preempted(node) else ""
            fix = "Start it." if state == "STOPPED" else f"Delete it{replace}."
            raise MeshwrightError(f"The TPU {self.name} is {state}.", fix)
        if state:
            return state
        if self.request and (request := _described(self._on_request("describe", "--format=json"))):
            return self._follow(request["state"])
        if gcloud.call(self.create_command(), unless=gcloud.NO_CAPACITY) is None:
            return f"not yet created, for lack of capacity in {self.zone}"
        return "ordered"

    def _follow(self, request: Mapping[str, Any]) -> str:
        """When a queued resource is preempted, its TPU is deleted, and the request stays behind as suspended."""
        state = request["state"]
        if state == "SUSPENDED" and self.pricing:
            return self._delete()
        if state in ("SUSPENDED", "FAILED"):
            reason = request.get("failedData", {}).get("error", {}).get("message", "")
            raise MeshwrightError(
                f"The queued resource {self.request} is {state}. {reason}".strip(),
                f"Run this, and then launch again: {shlex.join(self.delete_command())}",
            )
        return state

    def _delete(self) -> str:
        if self.request and _holds_several(_described(self._on_request("describe", "--format=json"))):
            raise MeshwrightError(
                f"The TPU {self.name} was preempted, and its queued resource {self.request} holds other TPUs too.",
                "Replace that yourself, and launch again.",
            )
        say("Replacing", f"the preempted TPU, with: {shlex.join(self.create_command())}")
        gcloud.call(self.delete_command(), unless=gcloud.ABSENT)
        return "being replaced"

    def _remember(self, node: Mapping[str, Any]) -> None:
        """So that its replacement is like it, in all that the user has not said."""
        self.accelerator = self.accelerator or node["acceleratorType"]
        self.runtime = self.runtime or node["runtimeVersion"]
        self.request = node.get("queuedResource", "").rpartition("/")[2] or self.request
        if self.request:
            self.pricing = "spot"
        given = {each.partition("=")[0] for each in self.options}
        self.options = [*self.options, *(each for each in _options_of(node) if each.partition("=")[0] not in given)]


def _described(command: Sequence[str]) -> dict[str, Any]:
    return json.loads(gcloud.call(command, unless=gcloud.ABSENT) or "{}")


def _was_preempted(node: Mapping[str, Any]) -> bool:
    """Only a TPU that can be preempted is known to have been terminated for that reason."""
    scheduling = node.get("schedulingConfig", {})
    can_be = bool(scheduling.get("spot") or scheduling.get("preemptible"))
    return node.get("state") == "PREEMPTED" or (node.get("state") == "TERMINATED" and can_be)


def _holds_several(request: Mapping[str, Any]) -> bool:
    specs = request.get("tpu", {}).get("nodeSpec", ())
    return len(specs) > 1 or any("multisliceParams" in each or "multiNodeParams" in each for each in specs)


def _options_of(node: Mapping[str, Any]) -> list[str]:
    """The options that give a new TPU this one's access. Its metadata stays behind, as that may hold secrets."""
    account = node.get("serviceAccount", {})
    values = {
        "service-account": account.get("email"),
        "scopes": ",".join(account.get("scope", ())),
        "tags": ",".join(node.get("tags", ())),
        "labels": ",".join(f"{key}={value}" for key, value in node.get("labels", {}).items()),
    }
    options = [f"--{name}={value}" for name, value in values.items() if value]
    for disk in node.get("dataDisks", ()):
        mode = "read-only" if disk.get("mode") == "READ_ONLY" else "read-write"
        options.append(f"--data-disk=source={disk['sourceDisk']},mode={mode}")
    if node.get("shieldedInstanceConfig", {}).get("enableSecureBoot"):
        options.append("--shielded-secure-boot")
    return options + _network_options(node)


def _network_options(node: Mapping[str, Any]) -> list[str]:
    def settings(network: Mapping[str, Any]) -> list[str]:
        return [f"{key}={network[key]}" for key in ("network", "subnetwork") if network.get(key)]

    if len(networks := node.get("networkConfigs", ())) > 1:
        external = [f"external-ips={bool(each.get('enableExternalIps'))}".lower() for each in networks]
        return [
            f"--network-config={','.join([*settings(each), ips])}" for each, ips in zip(networks, external, strict=True)
        ]
    network = networks[0] if networks else node.get("networkConfig", {})
    is_internal = network and not network.get("enableExternalIps")
    return [f"--{each}" for each in settings(network)] + (["--internal-ips"] if is_internal else [])
