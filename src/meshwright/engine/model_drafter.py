"""Guesses with a smaller model that has the same tokenizer, and a KV cache of its own."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from meshwright.engine.holding import Holding
from meshwright.engine.pages import Pools
from meshwright.engine.positions import LogitPosition
from meshwright.engine.request import Request, Token
from meshwright.engine.runner import Runner
from meshwright.engine.sequence import SequenceState
from meshwright.engine.shapes import Chunk
from meshwright.engine.speculation import Drafter

_HOPED_RIGHT, _HOPED_WRONG = 3.0, 0.5  # The counts with which it starts, and to which it returns.
_KEPT_AFTER_A_DRAFT = 0.95
_KEPT_AFTER_A_LOOK = 0.9997  # So that a model which did badly is tried again, after about a thousand tokens.


class ModelDrafter(Drafter):
    def __init__(self, runner: Runner, cost: float) -> None:
        self.cost = cost
        self._runner = runner
        self._shapes = runner.shapes
        self._num_right = self._num_wrong = 0.0
        self.clear()

    def clear(self) -> None:
        self._pools = Pools(self._shapes)
        self._holdings: dict[SequenceState, Holding] = {}
        self._runner.clear()

    def warm_up(self) -> None:
        self._runner.warm_up(lambda _: None)

    def forget(self, sequence: SequenceState) -> None:
        if holding := self._holdings.pop(sequence, None):
            holding.release(self._pools)

    def _keep(self, share: float) -> None:
        self._num_right *= share
        self._num_wrong *= share

    def num_unread(self, sequence: SequenceState) -> int:
        holding = self._holdings.get(sequence)
        return len(sequence.tokens) - 1 - (holding.num_computed if holding else 0)

    def chances(self, sequence: SequenceState, most: int) -> list[float]:
        self._keep(_KEPT_AFTER_A_LOOK)
        right = self._num_right + _HOPED_RIGHT
        chance = right / (right + self._num_wrong + _HOPED_WRONG)
        return [chance**depth for depth in range(1, 1 + min(most, self._shapes.context - len(sequence.tokens)))]

    def learn(self, sequence: SequenceState, num_drafted: int, num_right: int) -> None:
        self._keep(_KEPT_AFTER_A_DRAFT)
        self._num_right += num_right
        self._num_wrong += num_right < num_drafted

    def draft(self, counts: Mapping[SequenceState, int]) -> dict[SequenceState, list[int]]:
        """A drafted token's keys are written, and never counted as computed. If it is right, it is fed again."""
        longest_first = sorted(counts, key=lambda each: -counts[each])
        most_behind = self._shapes.sizes[-1] // 2 // len(counts) or 1
        sequences = [each for each in longest_first if self._catch_up(each, counts[each], most_behind)]
        if not sequences:
            return {}
        waits = [self._start(sequences, [self._feed(each, len(each.tokens)) for each in sequences], 0)]
        for ahead in range(1, counts[sequences[0]]):
            going_on = [each for each in sequences if counts[each] > ahead]
            chunks = [
                self._holdings[each].chunk([-1 - row], len(each.tokens) + ahead - 1)
                for row, each in enumerate(going_on)
            ]
            waits.append(self._start(going_on, chunks, ahead))
        steps = [wait() for wait in waits]
        return {each: [step[row].id for step in steps[: counts[each]]] for row, each in enumerate(sequences)}

    def _catch_up(self, sequence: SequenceState, count: int, most_behind: int) -> bool:
        """Whether there is room for it, and for `count` more tokens."""
        holding = self._holdings.setdefault(sequence, Holding(sequence.tokens, self._shapes))
        last = len(sequence.tokens) - 1
        holding.reuse(self._pools, last)
        while holding.can_grow(self._pools, last + count):
            holding.grow(self._pools, last + count)
            if last - holding.num_computed < most_behind:
                return True
            chunk = self._feed(sequence, min(last, holding.num_computed + self._shapes.sizes[-1]))
            self._runner.start([chunk], self._shapes.size_above(len(chunk.tokens)), [])
        self.forget(sequence)
        return False

    def _feed(self, sequence: SequenceState, end: int) -> Chunk:
        """Steps run in order, so these tokens may count as computed as soon as their step is next."""
        holding = self._holdings[sequence]
        start = holding.num_computed
        chunk = holding.chunk(sequence.tokens[start:end], start)
        holding.advance(self._pools, end - start)
        return chunk

    def _start(self, sequences: Sequence[SequenceState], chunks: list[Chunk], ahead: int) -> Callable[[], list[Token]]:
        """With the random numbers that the large model will use, so that the two often draw the same token."""
        positions = []
        place = -1
        for sequence, chunk in zip(sequences, chunks, strict=True):
            place += len(chunk.tokens)
            unpenalised = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
            sampling = dataclasses.replace(sequence.request.sampling, **unpenalised)  # type: ignore[arg-type]
            positions.append(LogitPosition(place, Request((), 0, sampling), (), sequence.uniform(ahead)))
        return self._runner.start(chunks, self._shapes.size_above(place + 1), positions)
