"""Ranks what a log matched: the first real failure comes before its echoes, and before warnings."""

import dataclasses
from dataclasses import dataclass
from typing import get_args

from meshwright.diagnose.catalogue import Cause, Level, causes
from meshwright.diagnose.failures import Failure, Gravity
from meshwright.diagnose.log_lines import Line
from meshwright.diagnose.scan import Hit, Scan

_RANKS = {level: 2 * index for index, level in enumerate(get_args(Level))}
_ONLY_LOGGED = _RANKS["broad"] + 1  # A cause that was a warning, not an exception.
_INDIRECT = ("sign", "echo")
_MESSAGE_LINES = 4
_PASTED_CHARS = 600  # With no more than this around it, a line was pasted as the error.


@dataclass(frozen=True)
class Candidate:
    cause: Cause
    hits: list[Hit]  # The one that says most comes first.
    details: list[Hit]
    is_in_passing: bool = False  # It was a warning or an ordinary line of a log, or the program went on after it.

    @property
    def line(self) -> Line:
        return self.hits[0].line

    @property
    def rank(self) -> int:
        return max(_RANKS[self.cause.level], _ONLY_LOGGED if self.is_in_passing else 0)

    def accounts_for(self, failure: Failure) -> bool:
        """A message may run over several lines, but an abort or an echo just below it does not explain it."""
        reach = 1 if self.cause.level == "warning" else 1 + len(failure.continuation)
        if self.cause.level in ("root", "broad"):
            reach = max(reach, _MESSAGE_LINES)
        return any(0 <= hit.line.number - failure.line.number < reach for hit in self.hits)

    def failure_among(self, failures: list[Failure]) -> Failure:
        """The one that it explains, or else its own line."""
        own = Failure(self.line, Gravity.MENTIONED if self.line.is_quiet else Gravity.LOGGED)
        return min(filter(self.accounts_for, failures), key=lambda each: each.gravity, default=own)


def candidates_in(found: Scan) -> list[Candidate]:
    errors = [each for each in found.failures if each.gravity is not Gravity.MENTIONED]
    candidates = []
    for cause in causes().values():
        hits = sorted(found.hits[cause.id, "match"], key=lambda hit: (hit.line.is_quiet, hit.line.number))
        if hits and (found.hits[cause.id, "needs"] or not cause.needs) and not found.hits[cause.id, "cancelled_by"]:
            candidate = Candidate(cause, hits, found.hits[cause.id, "details"])
            is_log = bool(errors) or len(candidate.line.before + candidate.line.after) > _PASTED_CHARS
            is_ordinary = is_log and not any(candidate.accounts_for(each) for each in errors if not each.was_survived)
            candidates.append(dataclasses.replace(candidate, is_in_passing=candidate.line.is_quiet or is_ordinary))
    return candidates


def ranked(candidates: list[Candidate]) -> list[Candidate]:
    # Hosts' logs are often joined one after another, so the clock says more than the order.
    timed = {each.rank: all(other.line.time for other in candidates if other.rank == each.rank) for each in candidates}

    def order(each: Candidate) -> tuple[object, ...]:
        matched = sum(hit.template.num_fixed_characters for hit in each.hits)
        return each.rank, timed[each.rank] and each.line.time, each.line.number, not each.cause.needs, -matched

    ordered = sorted(candidates, key=order)
    for candidate in list(ordered):
        underlying = [each for each in ordered if each.cause.id in candidate.cause.yields_to]
        if underlying and ordered.index(underlying[0]) > ordered.index(candidate):
            ordered.remove(underlying[0])
            ordered.insert(ordered.index(candidate), underlying[0])
    kept: list[Candidate] = []
    for candidate in ordered:  # One line has one cause.
        if not {hit.line.number for hit in candidate.hits} <= {hit.line.number for each in kept for hit in each.hits}:
            kept.append(candidate)
    return kept


def unexplained(failures: list[Failure], candidates: list[Candidate]) -> list[Failure]:
    """The likeliest root first."""

    def order(each: Failure) -> tuple[object, ...]:
        has_code = bool(each.status or each.vendor_code)
        says_less = each.is_from_the_runtime if each.gravity is Gravity.RAISED else not has_code
        return each.gravity, each.is_wrapper, each.was_handled, says_less, each.is_relayed

    return sorted((each for each in failures if not any(one.accounts_for(each) for one in candidates)), key=order)


def outweighs(unknown: Failure, known: list[Candidate]) -> bool:
    """A warning accounts for no exception, and an echo only for the runtime's own that come after it."""
    if unknown.is_wrapper or min(each.rank for each in known) < _ONLY_LOGGED:
        return False
    level = known[0].cause.level
    is_before_its_echo = level in _INDIRECT and unknown.line.number < known[0].line.number
    if unknown.gravity is not Gravity.RAISED:
        has_code = bool(unknown.status or unknown.vendor_code)
        return unknown.gravity is Gravity.LOGGED and has_code and is_before_its_echo
    return level == "warning" or not unknown.is_from_the_runtime or is_before_its_echo
