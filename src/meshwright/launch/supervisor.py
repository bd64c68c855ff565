"""Watches a job's hosts: merges their logs, starts all again when one fails, and says why it did."""

import collections
import contextlib
import re
import signal
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

from meshwright.diagnose.explain import explain_text
from meshwright.errors import InputError, MeshwrightError
from meshwright.io.signals import on_stop_signals
from meshwright.io.terminal import console, counted, printable, say
from meshwright.launch.process import News, StartFailed
from meshwright.launch.secrets import without_secrets

_POLL_S = 0.1
_GRACE_S = 8
_PAUSE_S = 10  # After a failed start, times the number of that restart.
_SIGNALS_AT_ONCE = 64
_KEPT_LINES = 4000
_PREFIX = r"^\[host (\d+)\] "
_SRUN_KILLED = r"srun: error: \S+: task (\d+): (Killed|Out Of Memory)"


class Host(Protocol):
    def poll(self) -> News: ...

    def ask_to_stop(self) -> None: ...

    def kill(self) -> None: ...


# Starts a command on every host. Each comes with its number, or None if it labels its lines as srun does.
Starter = Callable[[Sequence[str]], Iterator[tuple[int | None, Host]]]


@dataclass
class _Attempt:
    secrets: Mapping[str, str]
    resumed_from: int = 0
    output: list[str] = field(default_factory=list)
    log: collections.deque[str] = field(default_factory=lambda: collections.deque(maxlen=_KEPT_LINES))
    failures: list[tuple[int | None, int]] = field(default_factory=list)  # Hosts and statuses, the first first.

    def hear(self, number: int | None, news: News) -> None:
        output, log = ([without_secrets(line, self.secrets) for line in lines] for lines in (news.output, news.log))
        self.output += [re.sub(r"^ *\d+: ", "", line) if number is None else line for line in output]
        for line in (each for each in log if each.strip() and "[Gloo] Rank" not in each):
            line = re.sub(r"^ *(\d+): ", r"[host \1] ", line) if number is None else f"[host {number}] {line}"
            self.log.append(line)
            if resumed := re.match(_PREFIX + r"Resuming +from step ([\d,]+)", line):
                self.resumed_from = int(resumed[2].replace(",", ""))
            if number is None and (killed := re.match(_SRUN_KILLED, line)):
                self.failures.append((int(killed[1]), -signal.SIGKILL))
            console.print(printable(line))
        if news.status:
            self.failures.append((number, news.status))

    def cause(self) -> tuple[str, str]:
        """The others' errors are echoes of a host that was killed. Otherwise the first to speak is believed."""
        killed = next((each for each in self.failures if -each[1] in (signal.SIGKILL, signal.SIGTERM)), None)
        lines = list(self.log)
        said = [index for index, line in enumerate(lines) if re.match(_PREFIX + "Error: ", line)]
        if killed and killed == self.failures[0]:
            fix = "Unless it was stopped or preempted, it ran out of memory: see `sudo dmesg -T` there."
            return f"Host {killed[0]} was ended by {signal.Signals(-killed[1]).name}.", fix
        if said:
            prefix, _, problem = lines[said[0]].partition("Error: ")
            fixes = (
                line.removeprefix(f"{prefix}Fix: ") for line in lines[said[0] :] if line.startswith(f"{prefix}Fix:")
            )
            return f"{prefix}{problem}", next(fixes, "See the log above.")
        explanation = explain_text("\n".join(lines))
        if explanation.findings and not explanation.error:  # A family's answer says less than the error itself.
            finding = explanation.findings[0]
            hedge = "Likely: " if finding.confidence == "likely" else ""
            return f"{hedge}{finding.title} [{finding.id}]. {finding.cause}\n{finding.evidence[0]}", finding.fix
        number, status = self.failures[0]
        ending = f"{'A host' if number is None else f'Host {number}'} ended with status {status}."
        return f"{ending} {explanation.error or ''}".strip(), "See the log above."


def _at_once(calls: Sequence[Callable[[], None]]) -> None:
    """A host that was preempted takes a whole timeout not to answer."""
    with ThreadPoolExecutor(_SIGNALS_AT_ONCE) as pool:
        list(pool.map(lambda call: call(), calls))


def _watch(hosts: dict[int | None, Host], signals: list[float], secrets: Mapping[str, str]) -> _Attempt:
    attempt = _Attempt(secrets)
    running = dict(hosts)
    asked = False
    deadline = float("inf")
    while running and time.monotonic() < deadline and len(signals) < 2:
        if signals and not asked:
            asked = True
            say("Stopping", "all hosts, after a checkpoint. Ask again to stop at once")
            _at_once([host.ask_to_stop for host in running.values()])
        time.sleep(_POLL_S)
        for number, host in list(running.items()):
            attempt.hear(number, news := host.poll())
            if news.status is not None:
                del running[number]
            if news.status:  # The others get a moment to say what they saw, unless that can only be an echo.
                deadline = min(deadline, time.monotonic() + _GRACE_S * (news.status != -signal.SIGKILL))
    return attempt


def _attempt(start: Starter, command: Sequence[str], secrets: Mapping[str, str]) -> _Attempt:
    signals: list[float] = []  # When each came.
    with contextlib.ExitStack() as stack:
        hosts: dict[int | None, Host] = {}
        stack.callback(lambda: _at_once([host.kill for host in hosts.values()]))
        for number, host in start(command):
            hosts[number] = host
        with on_stop_signals(lambda: signals.append(time.monotonic())):
            attempt = _watch(hosts, signals, secrets)
    if signals and (attempt.failures or len(signals) > 1):
        raise MeshwrightError("Stopped on request.", "Run the same command to resume.")
    return attempt


def supervise(start: Starter, command: Sequence[str], max_restarts: int, secrets: Mapping[str, str]) -> list[str]:
    """Gives the job's standard output. Restarts are counted anew whenever the job is seen to have got further."""
    if "--overwrite" in command:  # The run records this id, and so knows at a restart that the work in it is new.
        command = [*command, "--job-id", uuid.uuid4().hex]
    restarts = 0
    furthest_step = 0
    while True:
        pause_s = 0.0
        try:
            attempt = _attempt(start, command, secrets)
        except StartFailed as error:
            problem, fix = error.problem, error.fix
            pause_s = _PAUSE_S
        else:
            if not attempt.failures:
                return attempt.output
            problem, fix = attempt.cause()
            if any(status == InputError.exit_status for _, status in attempt.failures):
                raise InputError(problem, fix)
            if attempt.resumed_from > furthest_step:
                furthest_step = attempt.resumed_from
                restarts = 0
        if restarts == max_restarts:
            raise MeshwrightError(f"The job failed after {counted(max_restarts, 'restart')}. {problem}", fix)
        restarts += 1
        say("Restarting", f"{restarts} of {max_restarts}. {problem}")
        time.sleep(pause_s * restarts)
