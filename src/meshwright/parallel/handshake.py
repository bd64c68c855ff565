"""Before JAX starts, every host shows its versions to host 0, on the port that JAX then takes over.

JAX cannot do this itself: when a host is missing or of another release, it aborts without naming it.
"""

import contextlib
import importlib.metadata
import json
import platform
import socket
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from meshwright import __version__
from meshwright.errors import InputError, MeshwrightError
from meshwright.parallel.cluster import Membership

_PACKAGES = ("jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin", "optax", "orbax-checkpoint")
_CARD_BYTES = 2**14
_CARD_S = 3
_NAMED = 8


def differences(facts: Sequence[Mapping[str, Any]], names: Sequence[str]) -> list[str]:
    """A sentence for each way in which hosts depart from most. In a tie, the first host is taken to be right."""
    found = []
    for key in dict.fromkeys(key for each in facts for key in each):
        values = [json.dumps(each.get(key)) for each in facts]
        usual, *unusual = (value for value, _ in Counter(values).most_common())
        for value in unusual:
            odd = ", ".join([name for name, each in zip(names, values, strict=True) if each == value][:_NAMED])
            found.append(f"{key} is {value[:80]} on {odd}, and {usual[:80]} on {names[values.index(usual)]}")
    return found


def _card(member: Membership) -> dict[str, Any]:
    versions = {"--num-hosts": member.num_hosts, "meshwright": __version__}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"id": member.host_id, "name": platform.node(), "versions": versions}


def call_roll(member: Membership, limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    verdict = _answer(member, deadline) if member.host_id else _call(member, deadline)
    if verdict:
        kind = InputError if verdict["lasting"] else MeshwrightError
        raise kind(verdict["problem"], verdict["fix"])


def _call(member: Membership, deadline: float) -> dict[str, Any]:
    cards = [_card(member)]
    _, port = member.address
    with contextlib.ExitStack() as stack:
        callers = []
        try:
            family = socket.AF_INET6 if ":" in listening_address(member) else socket.AF_INET
            server = socket.create_server((listening_address(member), port), family=family, backlog=member.num_hosts)
        except OSError as error:
            raise MeshwrightError(
                f"Host 0 cannot listen on port {port}: {error.strerror}.", "Stop the earlier run, or use another port."
            ) from error
        with server, contextlib.suppress(TimeoutError):
            while len(cards) < member.num_hosts:
                server.settimeout(max(0.01, deadline - time.monotonic()))
                caller = stack.enter_context(server.accept()[0])
                caller.settimeout(_CARD_S)
                with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Anything may knock on a port.
                    card = _receive(caller)
                    cards.append({"id": int(card["id"]), "name": card["name"], "versions": dict(card["versions"])})
                    callers.append(caller)
        verdict = _judge(sorted(cards, key=lambda card: card["id"]), member)
        for caller in callers:
            with contextlib.suppress(OSError):
                _send(caller, verdict)
    return verdict


def listening_address(member: Membership) -> str:
    """Every interface, as other hosts may know this one by another address; but loopback for a loopback coordinator."""
    name = member.address[0]
    if name == "localhost" or name.startswith("127."):
        return name.replace("localhost", "127.0.0.1")
    return name if name == "::1" else "::" if ":" in name else "0.0.0.0"


def _judge(cards: Sequence[Mapping[str, Any]], member: Membership) -> dict[str, Any]:
    names = [f"host {card['id']} ({card['name']})" for card in cards]
    counts = Counter(card["id"] for card in cards)
    if found := differences([card["versions"] for card in cards], names):
        problem = f"The hosts differ: {'; '.join(found[:4])}."
        fix = "Install and pass the same on every host."
    elif twice := [host_id for host_id, count in counts.items() if count > 1]:
        problem = f"Two processes say that they are host {twice[0]}."
        fix = "Give each its own --host-id."
    elif missing := [f"host {each}" for each in range(member.num_hosts) if each not in counts]:
        more = f" and {len(missing) - _NAMED} more" if len(missing) > _NAMED else ""
        problem = f"The job is missing {', '.join(missing[:_NAMED])}{more} of its {member.num_hosts} hosts."
        fix = f"See that host's log, and that it can reach {member.coordinator}. --join-timeout allows more time."
        return {"problem": problem, "fix": fix, "lasting": False}
    else:
        return {}
    return {"problem": problem, "fix": fix, "lasting": True}


def _answer(member: Membership, deadline: float) -> dict[str, Any]:
    limit_s = deadline - time.monotonic()
    while True:
        try:
            with socket.create_connection(member.address, timeout=_CARD_S) as host:
                host.settimeout(limit_s + _CARD_S)  # Host 0 may have only just begun to wait.
                _send(host, _card(member))
                return _receive(host)
        except (OSError, ValueError) as error:
            if time.monotonic() > deadline:
                raise MeshwrightError(
                    f"The job is missing host 0: nothing answers at {member.coordinator} ({error}).",
                    "See that host's log, and check the address. --join-timeout allows more time.",
                ) from error
            time.sleep(0.2)


def _send(peer: socket.socket, value: Any) -> None:
    peer.sendall(json.dumps(value).encode() + b"\n")


def _receive(peer: socket.socket) -> Any:
    with peer.makefile("rb") as stream:
        return json.loads(stream.readline(_CARD_BYTES))
