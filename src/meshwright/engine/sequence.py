"""One request on its way through the engine."""

from collections.abc import Callable

import numpy as np

from meshwright.engine.detokenizer import TextStream
from meshwright.engine.holding import Holding
from meshwright.engine.pages import Pools
from meshwright.engine.request import Delta, FinishReason, Request, Token
from meshwright.engine.runner import LogitPosition
from meshwright.engine.shapes import Shapes
from meshwright.text.tokenizer import Tokenizer

Deliver = Callable[[Delta | BaseException], None]


class SequenceState:
    def __init__(self, request: Request, deliver: Deliver, tokenizer: Tokenizer, shapes: Shapes) -> None:
        self.request = request
        self.deliver = deliver
        self.tokens = list(request.prompt)
        self.holding = Holding(self.tokens, shapes)
        self.over = False  # Any thread may set this, to cancel.
        self._max_length = min(shapes.context, len(self.tokens) + request.max_tokens)
        self._next_scored = request.score_from or len(self.tokens)
        self._scores: list[Token] = []
        self._num_reused: int | None = None
        self._stop_ids = () if request.ignore_stop_tokens else tokenizer.stop_ids
        self._text = TextStream(tokenizer, self.tokens, request.stop)
        # One number for each token drawn, so nothing else in the batch can change them.
        entropy = [request.seed, request.variant] if request.seed is not None and request.variant else request.seed
        self._random = np.random.default_rng(entropy)

    @property
    def _samples(self) -> bool:
        return len(self.tokens) < self._max_length

    @property
    def _scoring(self) -> bool:
        return self._next_scored < len(self.request.prompt)

    @property
    def num_computed(self) -> int:
        return self.holding.num_computed

    @property
    def num_to_feed(self) -> int:
        """Of its tokens so far, with those that are computed."""
        return len(self.tokens) - (not self._samples)

    @property
    def num_uncomputed(self) -> int:
        return self.num_to_feed - self.num_computed

    @property
    def num_shareable(self) -> int:
        """The tokens before the first whose logits are needed."""
        return (self._next_scored if self._scoring else len(self.tokens)) - 1

    def logit_positions(self, count: int, place: int) -> list[LogitPosition]:
        """For a step that feeds its next `count` tokens, from `place` on."""
        end = self.num_computed + count
        shift = place - self.num_computed - 1
        scored = range(self._next_scored, min(end + 1, len(self.request.prompt)))
        logit_positions = [LogitPosition(each + shift, self.request, forced=self.tokens[each]) for each in scored]
        if end == len(self.tokens):
            logit_positions.append(LogitPosition(end + shift, self.request, self.tokens, self._random.random()))
        return logit_positions

    def goes_on_after(self, count: int) -> bool:
        """Whether a step that feeds `count` tokens chooses one that is fed in turn, unless it is a stop."""
        return not self.over and self.num_computed + count == len(self.tokens) < self._max_length - 1

    def next_logit_position(self, place: int) -> LogitPosition:
        """For the step that feeds that token, which is not yet known."""
        return LogitPosition(place, self.request, (), self._random.random())

    def advance(self, count: int, read: list[Token], pools: Pools) -> None:
        """Takes what that step read."""
        if self._num_reused is None:
            self._num_reused = self.num_computed
        self.holding.advance(pools, count)
        sampled = read.pop() if self.num_computed == len(self.tokens) else None
        self._scores += read
        self._next_scored += len(read)
        if sampled is None:
            self.finish_if_done()
        elif sampled.id in self._stop_ids:
            self._send(self._text.finish(), "stop")
        else:
            self.tokens.append(sampled.id)
            released = self._text.add(sampled)
            if self._text.stopped:
                self._send(released, "stop")
            elif not self._samples:
                self._send(released + self._text.finish(), "length")
            elif released:
                self._send(released, None)

    def finish_if_done(self) -> None:
        if not (self._samples or self._scoring):
            self._send([], "length")

    def _send(self, tokens: list[Token], reason: FinishReason | None) -> None:
        delta = Delta(tokens, reason, self._scores, self._num_reused or 0)
        self._scores = []
        if not self.over:
            if reason:
                self.over = True
            self.deliver(delta)
