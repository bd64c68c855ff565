"""Explains a log: by the catalogue if an entry fits, then by the versions, and otherwise by the error's family."""

import dataclasses
import io
import re
from dataclasses import dataclass
from typing import IO

from meshwright.diagnose import ranking, skew
from meshwright.diagnose.catalogue import Cause, Finding
from meshwright.diagnose.checkup import Environment
from meshwright.diagnose.failures import Failure, Gravity
from meshwright.diagnose.families import family_of
from meshwright.diagnose.program import FailedProgram, Project, failed_program
from meshwright.diagnose.ranking import Candidate
from meshwright.diagnose.scan import scan

_MAX_FINDINGS = 5
_MAX_EVIDENCE = 4
_SHOWN_CHARS = 600
_DETAIL_LINES = 40
_ADVISES_UPGRADE = re.compile(r"(?:upgrade|newest|update)[^.]*jax|jax[^.]*upgrade", re.IGNORECASE)


@dataclass(frozen=True)
class ParsedError:
    line: int
    error_class: str | None
    status: str | None
    vendor_code: str | None
    message: str
    package: str | None  # The deepest installed one.
    raised: bool  # Otherwise it was only logged, and the program may have gone on.


@dataclass(frozen=True)
class Explanation:
    findings: list[Finding]  # The best first. Empty if not even the error's family is known.
    line: int | None = None  # Of the first finding, or else of the error.
    error: str | None = None  # The error, if no entry of the catalogue matches it.
    frame: str | None = None  # The last frame of the user's own code before it.
    noticed: tuple[Finding, ...] = ()  # What was recognised, and does not account for that error.
    parsed: ParsedError | None = None
    last_error: ParsedError | None = None  # The log's last exception, if that is another, and nothing explains it.
    instead: str | None = None  # How Meshwright does the failing program's job, if it does.


def _shortened(text: str, cause: Cause | None = None) -> str:
    if len(text) <= _SHOWN_CHARS:
        return text
    openings = (
        text.lower().find(each.partition("{")[0].partition("*")[0].lower()) for each in (cause.match if cause else ())
    )
    start = max(0, min((place for place in openings if place > 0), default=0) - 100)
    return ("..." if start else "") + text[start : start + _SHOWN_CHARS] + "..."


def _parsed(failure: Failure) -> ParsedError:
    return ParsedError(
        line=failure.line.number,
        error_class=failure.error_class,
        status=failure.status,
        vendor_code=failure.vendor_code,
        message=_shortened(failure.message),
        package=failure.package,
        raised=failure.gravity is Gravity.RAISED,
    )


def _of_candidate(candidate: Candidate, program: FailedProgram, is_in_doubt: bool = False) -> Finding:
    near = (each for each in candidate.details if abs(each.line.number - candidate.line.number) < _DETAIL_LINES)
    hits = [*candidate.hits, *near]
    values = {name: value for hit in reversed(hits) for name, value in hit.values.items()}
    lines = list({hit.line.number: hit.line for hit in hits}.values())[:_MAX_EVIDENCE]
    evidence = [_shortened(str(line), candidate.cause) for line in sorted(lines, key=lambda line: line.number)]
    finding = candidate.cause.for_framework(program.framework).finding(values, evidence)
    is_certain = candidate.cause.level == "root" and not candidate.is_in_passing and not is_in_doubt
    return finding if is_certain else dataclasses.replace(finding, confidence="likely")


def _of_family(failure: Failure, program: FailedProgram) -> Finding | None:
    cause = family_of(failure) if failure.gravity is not Gravity.MENTIONED else None
    if cause is None:
        return None
    finding = cause.for_framework(program.framework).finding(evidence=[_shortened(failure.text)])
    return dataclasses.replace(finding, confidence="likely")


def _within_its_project(finding: Finding, project: Project | None) -> Finding:
    """A program that cannot leave its JAX is not told to."""
    if not (project and project.held_to):
        return finding
    is_of_versions = finding.id in skew.OF_VERSIONS
    sentences = re.split(r"(?<=\.) (?=[A-Z`])", finding.fix)
    kept = [each for each in sentences if not is_of_versions and not _ADVISES_UPGRADE.search(each)]
    if kept == sentences:
        return dataclasses.replace(finding, command=None)  # It would install today's releases.
    return dataclasses.replace(finding, fix=" ".join([*kept, project.held_to]), command=project.command)


def explain(file: IO[bytes], environment: Environment | None = None) -> Explanation:
    """Without an environment, it goes by the versions that the log shows."""
    found = scan(file)
    candidates = ranking.candidates_in(found)
    harmless = [each for each in candidates if each.cause.level == "harmless"]
    candidates = [each for each in candidates if each.cause.level != "harmless"]
    known = ranking.ranked(candidates)[:_MAX_FINDINGS]
    unknown = ranking.unexplained(found.failures, candidates)
    is_matched = bool(known) and not (unknown and ranking.outweighs(unknown[0], known))
    failure = known[0].failure_among(found.failures) if is_matched else next(iter(unknown), None)
    line = known[0].line if is_matched else failure and failure.line
    around = f"{line.before}{line.text}{line.after}" if line else ""
    program = failed_program(failure, around, found.head, environment)

    others = [_of_candidate(each, program) for each in known]
    first = None
    if is_matched:
        rivals = (each for each in unknown if each.gravity is Gravity.RAISED and not each.is_wrapper)
        is_in_doubt = any(not each.was_handled and each.line.number < known[0].line.number for each in rivals)
        first = _of_candidate(known[0], program, is_in_doubt)
    elif failure:
        first = _of_family(failure, program)
    if failure and failure.gravity is not Gravity.MENTIONED:
        refined = skew.with_versions(first, failure, program)
        evidence = first.evidence if first else [_shortened(failure.text)]
        first = refined and dataclasses.replace(refined, evidence=evidence)
    if first and failure and (failure.was_handled or failure.is_the_users_own):
        first = dataclasses.replace(first, confidence="likely")
    last = [each for each in found.failures if each.gravity is Gravity.RAISED and not each.is_wrapper][-1:]
    ending = next((each for each in last if each is not failure and each in unknown), None)

    findings = [*filter(None, [first]), *(others[1:] if is_matched else ())]
    noticed = [*(() if is_matched else others), *(_of_candidate(each, program) for each in harmless if not first)]
    frame = failure and failure.own_frame
    return Explanation(
        findings=[_within_its_project(each, program.project) for each in findings],
        line=line.number if line else None,
        error=_shortened(failure.text) if failure and not is_matched else None,
        frame=str(frame) if frame else None,
        noticed=tuple(noticed),
        parsed=_parsed(failure) if failure else None,
        last_error=_parsed(ending) if ending else None,
        instead=program.project.instead if program.project else None,
    )


def explain_text(text: str, environment: Environment | None = None) -> Explanation:
    return explain(io.BytesIO(text.encode(errors="replace")), environment)
