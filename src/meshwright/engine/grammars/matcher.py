"""Compiles grammars for one vocabulary, and follows a reply through one."""

import functools
import re
import types
from collections.abc import Sequence

import llguidance
import numpy as np

from meshwright.errors import OptionError
from meshwright.text.replies.formats import marks_of
from meshwright.text.tokenizer import Tokenizer

_MOST_REMEMBERED = 16
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Grammar:
    def __init__(self, start: llguidance.LLMatcher, option: str) -> None:
        self._start = start
        self._option = option

    def matcher(self) -> "Matcher":
        return Matcher(self._start.deep_copy(), self._option)

    def after(self, tokens: Sequence[int]) -> "Grammar":
        """For a reply that goes on from these."""
        start = self._start.deep_copy()
        if not start.consume_tokens(list(tokens)):
            raise OptionError(self._option, f"The message to continue does not fit {self._option}.", "Correct it.")
        return Grammar(start, self._option)


class Matcher:
    def __init__(self, state: llguidance.LLMatcher, option: str) -> None:
        self._state = state
        self._option = option

    def mask(self, drafted: Sequence[int] = ()) -> np.ndarray:
        """A bit for each token that may come next, after those `drafted`."""
        self._state.consume_tokens(list(drafted))
        bits = self._state.compute_bitmask()
        self._state.rollback(len(drafted))
        return np.frombuffer(bits, np.uint32)

    def allowed_start(self, tokens: list[int]) -> list[int]:
        return tokens[: self._state.validate_tokens(tokens)]

    def advance(self, token: int) -> bool:
        """Whether the reply is now complete, and can have nothing more."""
        self._state.consume_token(token)
        self.check()
        return self._state.is_stopped()

    def check(self) -> None:
        """Past one of its limits, llguidance allows only a stop. That must not pass for the reply's end."""
        if self._state.is_error():
            problem = f"The reply could not be held to {self._option}: {_reason(self._state.get_error())}"
            raise OptionError(self._option, problem, "Simplify it.")


class Compiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        """Special tokens, and those that mark reasoning and calls, are kept out of all text."""
        in_marks = marks_of(tokenizer.template_source or "", tokenizer.added_tokens)
        added = tokenizer.added_tokens
        special = {text: added[text] for text in added if text in tokenizer.control.texts or text in in_marks}
        self.markers = {text: token for text, token in special.items() if text in in_marks}
        self.compile = functools.lru_cache(_MOST_REMEMBERED)(self._compile)

        spellings = tokenizer.spell_all()
        vocabulary = types.SimpleNamespace(
            is_tokenizer_wrapper=True,
            tokens=spellings,
            eos_token_id=tokenizer.eos,
            bos_token_id=None,
            special_token_ids=list(special.values()),
        )
        stops = [each for each in tokenizer.stop_ids if each < len(spellings)]
        self._vocabulary = llguidance.LLTokenizer(vocabulary, eos_token=stops)  # type: ignore[arg-type]

    def _compile(self, text: str, option: str, subject: str | None = None) -> Grammar:
        start = llguidance.LLMatcher(self._vocabulary, text, log_level=0, limits=_LIMITS)
        if not start.is_error():
            start.compute_bitmask()  # Some faults show only now.
        if start.is_error():
            problem = f"A reply cannot be held to {subject or option}: {_reason(start.get_error())}"
            raise OptionError(option, problem, "Correct or simplify that part.")
        return Grammar(start, option)


def _reason(error: str) -> str:
    """Without the place in the grammar that we wrote, and its quotation."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d+ )?\||\s*\^+$", line)]
    reason = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: |json-schema:///", "", " ".join(lines))
    reason = re.sub(r"\. Enable 'coerce_one_of' .*? anyOf", " where branches may overlap (anyOf is)", reason)
    return f"{reason[:400].strip().rstrip('.')}."
