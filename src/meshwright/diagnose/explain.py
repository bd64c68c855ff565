"""Ranks what a log matched: the first real failure comes before its echoes, and before warnings."""

import io
from dataclasses import dataclass
from typing import IO, get_args

from meshwright.diagnose.catalogue import Cause, Finding, Level, causes
from meshwright.diagnose.jax_facts import about_name
from meshwright.diagnose.log_lines import Line
from meshwright.diagnose.scan import Hit, Scan, scan
from meshwright.diagnose.tracebacks import Raised, calling_package, own_frame, python_version

_RANKS = {level: 2 * index for index, level in enumerate(get_args(Level))}
_ONLY_LOGGED = _RANKS["broad"] + 1  # A cause that was a warning, not an exception.
_INDIRECT = ("sign", "echo")
_MAX_FINDINGS = 5
_MAX_EVIDENCE = 4
_SHOWN_CHARS = 600
_MESSAGE_LINES = 4


@dataclass(frozen=True)
class Explanation:
    findings: list[Finding]  # The best first. Empty if the cause is not known.
    line: int | None = None  # Of the first finding, or else of the error.
    error: str | None = None  # The innermost exception, if its cause is not known.
    frame: str | None = None  # The last frame of the user's own code before it.
    noticed: tuple[Finding, ...] = ()  # What was recognised, and does not account for that error.


@dataclass(frozen=True)
class _Candidate:
    cause: Cause
    hits: list[Hit]  # The one that says most comes first.
    details: list[Hit]

    @property
    def line(self) -> Line:
        return self.hits[0].line

    @property
    def rank(self) -> int:
        return max(_RANKS[self.cause.level], _ONLY_LOGGED if self.line.is_quiet else 0)

    def finding(self) -> Finding:
        hits = [*self.hits, *(each for each in self.details if abs(each.line.number - self.line.number) < 40)]
        values = {name: value for hit in reversed(hits) for name, value in hit.values.items()}
        lines = list({hit.line.number: hit.line for hit in hits}.values())[:_MAX_EVIDENCE]
        evidence = [_shortened(str(line), self.cause) for line in sorted(lines, key=lambda line: line.number)]
        finding = self.cause.finding(values, evidence)
        if self.cause.about:
            return about_name(finding, self.hits[0].values, calling_package(self.line), python_version(self.line))
        return finding


def _shortened(text: str, cause: Cause | None = None) -> str:
    if len(text) <= _SHOWN_CHARS:
        return text
    openings = (
        text.lower().find(each.partition("{")[0].partition("*")[0].lower()) for each in (cause.match if cause else ())
    )
    start = max(0, min((place for place in openings if place > 0), default=0) - 100)
    return ("..." if start else "") + text[start : start + _SHOWN_CHARS] + "..."


def _candidates(found: Scan) -> list[_Candidate]:
    candidates = []
    for cause in causes().values():
        hits = sorted(found.hits[cause.id, "match"], key=lambda hit: (hit.line.is_quiet, hit.line.number))
        if hits and (found.hits[cause.id, "needs"] or not cause.needs) and not found.hits[cause.id, "cancelled_by"]:
            candidates.append(_Candidate(cause, hits, found.hits[cause.id, "details"]))
    return candidates


def _ranked(candidates: list[_Candidate]) -> list[_Candidate]:
    # Hosts' logs are often joined one after another, so the clock says more than the order.
    timed = {rank: all(each.line.time for each in candidates if each.rank == rank) for rank in range(10)}
    ranked = sorted(
        candidates, key=lambda each: (each.rank, timed[each.rank] and each.line.time, each.line.number, -len(each.hits))
    )
    for candidate in list(ranked):
        underlying = [each for each in ranked if each.cause.id in candidate.cause.yields_to]
        if underlying and ranked.index(underlying[0]) > ranked.index(candidate):
            ranked.remove(underlying[0])
            ranked.insert(ranked.index(candidate), underlying[0])
    kept: list[_Candidate] = []
    for candidate in ranked:  # One line has one cause.
        if not {hit.line.number for hit in candidate.hits} <= {hit.line.number for each in kept for hit in each.hits}:
            kept.append(candidate)
    return kept


def _unexplained(exceptions: list[Raised], candidates: list[_Candidate]) -> list[Raised]:
    """A message may run over several lines, but an abort or an echo just below it does not explain it."""
    spans = [
        (hit.line.number, 1 if each.cause.level in _INDIRECT else _MESSAGE_LINES)
        for each in candidates
        for hit in each.hits
    ]
    unknown = [each for each in exceptions if not any(0 <= line - each.line.number < reach for line, reach in spans)]
    return sorted(unknown, key=lambda each: (each.is_wrapper, each.is_from_the_runtime))


def _outweighs(unknown: Raised, ranked: list[_Candidate]) -> bool:
    """A warning accounts for no exception, and an echo only for the runtime's own that come after it."""
    if unknown.is_wrapper or min(each.rank for each in ranked) < _ONLY_LOGGED:
        return False
    level = ranked[0].cause.level
    came_first = unknown.line.number < ranked[0].line.number
    return level == "warning" or not unknown.is_from_the_runtime or (came_first and level in _INDIRECT)


def explain(file: IO[bytes]) -> Explanation:
    found = scan(file)
    candidates = _candidates(found)
    ranked = _ranked(candidates)[:_MAX_FINDINGS]
    unknown = _unexplained(found.exceptions, candidates)
    findings = [each.finding() for each in ranked]
    if ranked and not (unknown and _outweighs(unknown[0], ranked)):
        frame = own_frame(ranked[0].line)
        return Explanation(findings, ranked[0].line.number, frame=frame and str(frame))
    if not unknown:
        return Explanation([])
    frame = own_frame(unknown[0].line)
    line = unknown[0].line.number
    return Explanation([], line, _shortened(unknown[0].message), frame and str(frame), tuple(findings))


def explain_text(text: str) -> Explanation:
    return explain(io.BytesIO(text.encode(errors="replace")))
