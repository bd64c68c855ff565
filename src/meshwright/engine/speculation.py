"""Speculative decoding: a step feeds guesses at a reply's next tokens, and keeps those that it would have chosen.

Each place draws its token with that place's own random number, whatever was guessed. So the guesses change how many
steps a reply takes, and not its text.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Protocol

from meshwright.engine.pages import Pools
from meshwright.engine.sequence import SequenceState
from meshwright.engine.shapes import Shapes
from meshwright.kernels.tuning import TUNING

MOST_DRAFTED = 15
_HORIZON = 64
_WAITING = 0.1  # As a share of a step: one with guesses cannot be queued ahead, so the device waits for the host.


class Drafter(Protocol):
    cost: float  # Of a step of its own, as a share of the model's step of that size.

    def num_unread(self, sequence: SequenceState) -> int:
        """The tokens that it must first be fed."""

    def chances(self, sequence: SequenceState, most: int) -> list[float]:
        """For each token that it could draft, the chance that it and all before it are right."""

    def draft(self, counts: Mapping[SequenceState, int]) -> dict[SequenceState, list[int]]: ...

    def learn(self, sequence: SequenceState, num_drafted: int, num_right: int) -> None: ...

    def forget(self, sequence: SequenceState) -> None: ...

    def clear(self) -> None: ...

    def warm_up(self) -> None: ...


class Speculation:
    def __init__(self, drafter: Drafter, shapes: Shapes) -> None:
        self.drafter = drafter
        self.sizes = [size for size in shapes.sizes if size == shapes.rows(size)]  # They read logits at every place.
        self.num_drafted = 0
        self.num_right = 0
        self._shapes = shapes
        self._doubling = TUNING[shapes.platform].tokens_to_double_a_step

    def _cost(self, num_tokens: int) -> float:
        return 1 + (self._shapes.size_above(num_tokens) - 1) / self._doubling

    def plan(self, counts: Mapping[SequenceState, int]) -> Counter[SequenceState]:
        """How many tokens to draft for each sequence, so that a step is expected to give the most for its time."""
        num_certain = sum(counts.values())
        room = self.sizes[-1] - num_certain
        offers = [
            (chance, depth, sequence)
            for sequence in counts
            if (most := min(room, MOST_DRAFTED, sequence.most_to_draft)) > 0
            for depth, chance in enumerate(self.drafter.chances(sequence, most), 1)
        ]
        offers.sort(key=lambda offer: -offer[0])
        best_rate = num_certain / self._cost(num_certain)
        best_count = deepest = 0
        expected = float(num_certain)
        num_fed = 0.0  # To the drafter. Its catching up is spread over the tokens that are likely still to come.
        for count, (chance, depth, sequence) in enumerate(offers[:room], 1):
            expected += chance
            deepest = max(deepest, depth)
            num_fed += 1 + (chance + (depth == 1)) * self.drafter.num_unread(sequence) / min(
                sequence.most_to_draft, _HORIZON
            )
            drafting = self.drafter.cost * ((deepest - 1) * self._cost(num_certain) + 1 + num_fed / self._doubling)
            rate = expected / (self._cost(num_certain + count) + drafting + _WAITING)
            if rate > best_rate:
                best_rate, best_count = rate, count
        return Counter(sequence for *_, sequence in offers[:best_count])

    def add_drafts(self, counts: Mapping[SequenceState, int], size: int, pools: Pools) -> int:
        """Gives the step's size with them."""
        wanted = {
            sequence: count
            for sequence, count in self.plan(counts).items()
            if sequence.holding.prepare_guess(pools, len(sequence.tokens) + count)
        }
        if not wanted:
            return size
        for sequence, tokens in self.drafter.draft(wanted).items():
            sequence.draft(tokens)
        return self._shapes.size_above(sum(count + len(each.drafted) for each, count in counts.items()))

    def record(self, sequence: SequenceState, num_drafted: int, num_right: int) -> None:
        self.num_drafted += num_drafted
        self.num_right += num_right
        self.drafter.learn(sequence, num_drafted, num_right)
