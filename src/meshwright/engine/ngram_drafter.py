"""Guesses that a text goes on as it did when its last few tokens were last seen, in the prompt or in the reply."""

import itertools
import operator
from collections.abc import Mapping
from dataclasses import dataclass

from meshwright.engine.sequence import SequenceState
from meshwright.engine.speculation import Drafter

_LONGEST_MATCH = 48
_DOUBT = 3.0  # After a match of n tokens, the next is taken to differ with odds of this to n, until a reply shows more.


@dataclass
class _Lookback:
    text: str = ""  # A character for each token, as Python searches text quickly.
    match_length: int = 0
    source: int = 0  # Where the tokens after the match begin.
    num_misses: int = 1
    num_expected_misses: float = 1.0

    def update(self, tokens: list[int]) -> None:
        """Finds the longest end of the text that it has before, and of those the latest."""
        if len(self.text) == len(tokens):
            return
        text = self.text = self.text + "".join(map(chr, tokens[len(self.text) :]))
        length = 0
        self.source = len(text)
        while length < _LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, self.source - 1)) >= 0:
            length += 1
            self.source = start + length
            while length < min(self.source, _LONGEST_MATCH) and text[self.source - length - 1] == text[-length - 1]:
                length += 1
        self.match_length = length

    def chance_of_miss(self, ahead: int, doubt: float) -> float:
        return doubt / (doubt + self.match_length + ahead)


class NgramDrafter(Drafter):
    cost = 0.0

    def __init__(self) -> None:
        self._searches: dict[SequenceState, _Lookback] = {}

    def num_unread(self, sequence: SequenceState) -> int:
        return 0

    def chances(self, sequence: SequenceState, most: int) -> list[float]:
        search = self._searches.setdefault(sequence, _Lookback())
        search.update(sequence.tokens)
        doubt = _DOUBT * search.num_misses / search.num_expected_misses
        each_right = (1 - search.chance_of_miss(ahead, doubt) for ahead in range(most if search.match_length else 0))
        return list(itertools.accumulate(each_right, operator.mul))

    def draft(self, counts: Mapping[SequenceState, int]) -> dict[SequenceState, list[int]]:
        def following(sequence: SequenceState, count: int) -> list[int]:
            source = self._searches[sequence].source
            return list(itertools.islice(itertools.cycle(sequence.tokens[source : source + count]), count))

        return {sequence: following(sequence, count) for sequence, count in counts.items()}

    def learn(self, sequence: SequenceState, num_drafted: int, num_right: int) -> None:
        search = self._searches[sequence]
        checked = range(min(num_drafted, num_right + 1))
        search.num_misses += num_right < num_drafted
        search.num_expected_misses += sum(search.chance_of_miss(ahead, _DOUBT) for ahead in checked)

    def forget(self, sequence: SequenceState) -> None:
        self._searches.pop(sequence, None)

    def clear(self) -> None:
        self._searches.clear()

    def warm_up(self) -> None:
        """It has no programs to compile."""
