"""Splits a reply into its reasoning, its content and its tool calls, as it comes.

The result does not depend on how the text is cut into pieces. A call is given out once it is whole, and what looked
like a call and is none goes into the content, so nothing is lost.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from meshwright.text.replies.formats import HARMONY, PYTHON_TAG, CallFormat, ReasoningFormat
from meshwright.text.replies.tools import Call, Tool

# Where the prompt leaves the model: free to reason or not, inside its reasoning, past that, or inside its answer.
Phase = Literal["start", "reasoning", "answer", "continuing"]
_MOST_CLOSINGS = 4


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[Call] = field(default_factory=list)

    @classmethod
    def joined(cls, pieces: Sequence["Parts"]) -> "Parts":
        calls = [call for each in pieces for call in each.tool_calls]
        return cls("".join(each.reasoning for each in pieces), "".join(each.content for each in pieces), calls)


class ReplyParser:
    """Each state is a method that reads what it can of the held text, and gives the next state, or None to wait."""

    def __init__(
        self,
        calls: CallFormat | None = None,
        tools: Mapping[str, Tool] | None = None,
        reasoning: ReasoningFormat | None = None,
        phase: Phase = "start",
        trims: bool = False,
    ) -> None:
        """With `trims`, white space at the start is dropped even where no reasoning comes first."""
        self._format = calls
        self._tools = tools or {}
        self._reasoning = reasoning
        self._trims = trims or phase == "reasoning"
        self._state = self._first_state(phase)
        self._held = ""
        self._before_block = ""  # The white space and the opening before a block of calls.
        self._block_ends: list[int] = []  # After each closing mark that was tried as its end.
        self._has_content = False
        self._parts = Parts()
        self._is_last = False
        self.num_calls = 0

    def _first_state(self, phase: Phase) -> Callable[[], object]:
        states = {"start": self._at_start, "reasoning": self._in_reasoning, "answer": self._at_answer}
        return states.get(phase, self._in_content)

    def add(self, text: str, is_last: bool = False) -> Parts:
        """What has now become certain."""
        self._held += text
        self._is_last = is_last
        self._parts = Parts()
        while callable(following := self._state()):
            self._state = following
        return self._parts

    def _may_begin(self, marker: str) -> bool:
        return not self._is_last and marker.startswith(self._held.lstrip())

    def _trim(self) -> None:
        if self._trims:
            self._held = self._held.lstrip()
            self._trims = not self._held

    def _up_to(self, *markers: str) -> tuple[str, str]:
        """The text that is certain to come before a marker, and then the marker with any white space before it."""
        self._trim()
        held = self._held
        if found := [(held.index(each), each) for each in markers if each in held]:
            start, marker = min(found)
            text = held[:start].rstrip()
            self._held = held[start + len(marker) :]
            return text, held[len(text) : start] + marker
        if not self._is_last:
            starts = range(max(0, len(held) - max(map(len, markers))), len(held))
            begun = (start for start in starts if any(each.startswith(held[start:]) for each in markers))
            held = held[: next(begun, len(held))].rstrip()
        self._held = self._held[len(held) :]
        return held, ""

    def _say(self, text: str) -> None:
        self._parts.content += text
        self._has_content |= bool(text)

    def _take_calls(self, block: str) -> bool:
        assert self._format
        calls = self._format.read(block, self._tools)
        self._parts.tool_calls += calls
        self.num_calls += len(calls)
        return bool(calls)

    def _at_start(self) -> object:
        if self._reasoning and self._held.lstrip().startswith(self._reasoning.opening):
            self._held = self._held.lstrip().removeprefix(self._reasoning.opening)
            self._trims = True
            return self._in_reasoning
        return None if self._reasoning and self._may_begin(self._reasoning.opening) else self._at_answer

    def _in_reasoning(self) -> object:
        assert self._reasoning
        text, marker = self._up_to(self._reasoning.closing)
        self._parts.reasoning += text
        self._trims |= bool(marker)
        return self._at_answer if marker else None

    def _at_answer(self) -> object:
        if not self._tools or not self._format or self._format.opening:
            return self._in_content
        if self._held.lstrip().startswith(("{", PYTHON_TAG)):
            return self._in_bare_calls
        return None if self._may_begin(PYTHON_TAG) else self._in_content

    def _in_bare_calls(self) -> object:
        if self._is_last and not self._take_calls(self._held.lstrip().removeprefix(PYTHON_TAG)):
            return self._in_content
        return None

    def _in_content(self) -> object:
        if not (self._tools and self._format and self._format.opening):
            self._trim()
            self._say(self._held)
            self._held = ""
            return None
        text, self._before_block = self._up_to(self._format.opening)
        self._say(text.rstrip() if self.num_calls else text)
        self._block_ends = []
        return self._in_calls if self._before_block else None

    def _in_calls(self) -> object:
        """An argument may hold the closing mark, so a block ends at the first of a few up to which it can be read."""
        assert self._format
        closing = self._format.closing
        ends = self._block_ends
        while closing and len(ends) < _MOST_CLOSINGS and (end := self._held.find(closing, *ends[-1:])) >= 0:
            ends.append(end + len(closing))
            if self._take_calls(self._held[:end]):
                self._held = self._held[ends[-1] :]
                self._trims = not self._has_content
                return self._in_content
        if len(ends) < _MOST_CLOSINGS and (not self._is_last or self._take_calls(self._held)):
            return None
        end = ends[0] if ends else len(self._held)
        self._say(self._before_block + self._held[:end])
        self._held = self._held[end:]
        return self._in_content


class HarmonyParser(ReplyParser):
    """gpt-oss's reply is a series of messages. Each has a header that names its channel, and a call's its tool."""

    _ENDS = ("<|end|>", "<|call|>", "<|return|>")

    def _first_state(self, phase: Phase) -> Callable[[], object]:
        self._header = ""
        return self._in_message if phase == "continuing" else self._in_header

    def _in_header(self) -> object:
        self._header, found, rest = self._held.partition("<|message|>")
        if not found:
            if self._is_last and not self._held.lstrip().startswith(("<|", "to=")):  # It has ignored the format.
                self._say(self._held)
            return None
        self._held = rest
        return self._in_call if "to=" in self._header else self._in_message

    def _in_message(self) -> object:
        text, marker = self._up_to(*self._ENDS)
        if "<|channel|>analysis" in self._header:
            self._parts.reasoning += text
        else:
            self._say(text)
        return self._in_header if marker else None

    def _in_call(self) -> object:
        body, *rest = re.split("|".join(map(re.escape, self._ENDS)), self._held, maxsplit=1)
        if not (rest or self._is_last):
            return None
        recipient = self._header.partition("to=")[2].removeprefix("functions.")
        if not (self._tools and self._take_calls(f"{recipient}<|message|>{body}")):
            self._say(body)
        self._held = "".join(rest)
        return self._in_header


def parser_for(calls: CallFormat) -> type[ReplyParser]:
    return HarmonyParser if calls is HARMONY else ReplyParser
