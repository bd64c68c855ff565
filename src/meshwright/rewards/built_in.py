"""The rewards that need no code. Each scores one reply from 0 to 1."""

import json
import re
from collections import Counter
from collections.abc import Callable
from fractions import Fraction

_NUMBER = re.compile(
    r"""
    (?:(?<![\w)])-)?                                    # A sign, unless it is a subtraction.
    (?:\d{1,3}(?:,\d{3})+(?!\d) | \d+ | (?<!\w)(?=\.\d))  # The whole part, which may have commas or be left out.
    (?:\.\d+)?
    (?:[eE][-+]?\d{1,3}(?!\d) | /[1-9]\d*)?
    """,
    re.VERBOSE,
)
_MOST_DIGITS = 1000


def without_reasoning(reply: str) -> str:
    return reply.rpartition("</think>")[2]


def exact_match(reply: str, answer: str) -> float:
    return float(reply.split() == answer.split())


def f1(reply: str, answer: str) -> float:
    """Of their words, whatever the order and the letter case."""
    ours, theirs = (Counter(re.findall(r"\w+", each.casefold())) for each in (reply, answer))
    total = ours.total() + theirs.total()
    return 2 * (ours & theirs).total() / total if total else exact_match(reply, answer)


def last_number(text: str) -> Fraction | None:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    if not found or len(found[-1]) > _MOST_DIGITS:
        return None
    numerator, _, denominator = found[-1].replace(",", "").partition("/")
    return Fraction(numerator) / int(denominator or 1)


def is_ambiguous(text: str) -> bool:
    """Whether `last_number` could misread an answer that a spreadsheet wrote: 0,5 or 1 200, or (3) or 3- for -3."""
    has_decimal_comma = re.search(r"\d,(\d{1,2}|\d{4,})\D*$", text[-200:])
    return bool(has_decimal_comma or re.fullmatch(r"\([\d.,]+\)|[\d.,]+-|-?\d{1,3}(\s\d{3})+(\.\d+)?", text.strip()))


def number(reply: str, answer: str) -> float:
    found = last_number(reply)
    return float(found is not None and found == last_number(answer))


def valid_json(reply: str) -> float:
    """An object or an array. A bare number is valid too, and a model would learn to give nothing else."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return float(isinstance(json.loads(reply, parse_constant=refuse), dict | list))
    except (ValueError, RecursionError):
        return 0.0


AGAINST_THE_ANSWER: dict[str, Callable[[str, str], float]] = {"exact_match": exact_match, "f1": f1, "number": number}
