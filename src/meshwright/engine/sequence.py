"""One request on its way through the engine."""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from meshwright.engine.detokenizer import TextStream
from meshwright.engine.holding import Holding
from meshwright.engine.pages import Pools
from meshwright.engine.positions import LogitPosition
from meshwright.engine.request import Delta, FinishReason, Request, Token
from meshwright.engine.shapes import Chunk, Shapes
from meshwright.errors import InputError
from meshwright.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from meshwright.engine.grammars.matcher import Matcher

Deliver = Callable[[Delta | BaseException], None]


class SequenceState:
    def __init__(self, request: Request, deliver: Deliver, tokenizer: Tokenizer, shapes: Shapes) -> None:
        self.request = request
        self.deliver = deliver
        self.tokens = list(request.prompt)
        self.holding = Holding(self.tokens, shapes, request.adapter)
        self.drafted: list[int] = []  # Guesses at its next tokens, which the step under way checks.
        self.over = False  # Any thread may set this, to cancel.
        self._max_length = min(shapes.context, len(self.tokens) + request.max_tokens)
        self._next_scored = request.score_from or len(self.tokens)
        self._scores: list[Token] = []
        self._num_reused: int | None = None
        self._next_pooled = len(self.tokens) - 1 if request.pooling == "last" else 0
        self._pooled: Any = np.float32(0)
        ignores_stops = request.ignore_stop_tokens and not request.grammar  # A grammar allows one only as its end.
        self._stop_ids = {*request.stop_tokens, *(() if ignores_stops else tokenizer.stop_ids)}
        self._text = TextStream(tokenizer, self.tokens, request.stop)
        # One number for each token drawn, so nothing else in the batch can change them.
        entropy = [request.seed, request.variant] if request.seed is not None and request.variant else request.seed
        self._random = np.random.default_rng(entropy)
        self._uniforms: list[float] = []

    @functools.cached_property
    def _matcher(self) -> "Matcher | None":
        return self.request.grammar.matcher() if self.request.grammar else None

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
        return len(self.tokens) - (not (self._samples or self.request.pooling))

    @property
    def num_uncomputed(self) -> int:
        return self.num_to_feed - self.num_computed

    @property
    def num_shareable(self) -> int:
        """The tokens before the first whose logits or hidden state are needed."""
        if self.request.pooling:
            return self._next_pooled
        return (self._next_scored if self._scoring else len(self.tokens)) - 1

    @property
    def most_to_draft(self) -> int:
        """Tokens may be guessed once all but its last are computed."""
        is_decoding = self.num_computed == len(self.tokens) - 1 > 0 and not (self._scoring or self.request.pooling)
        return max(0, self._max_length - len(self.tokens) - 1) if is_decoding else 0

    def draft(self, tokens: list[int]) -> None:
        """Its next step feeds those of these that could be its next, and checks them."""
        tokens = list(itertools.takewhile(lambda each: each not in self._stop_ids, tokens))
        self.drafted = self._matcher.allowed_start(tokens) if self._matcher else tokens

    def uniform(self, ahead: int) -> float:
        """The random number for the token that is so far past its next."""
        index = len(self.tokens) - len(self.request.prompt) + ahead
        while len(self._uniforms) <= index:
            self._uniforms.append(self._random.random())
        return self._uniforms[index]

    def chunk(self, count: int) -> Chunk:
        start = self.num_computed
        return self.holding.chunk(self.tokens[start : start + count] + self.drafted, start)

    def logit_positions(self, count: int, place: int) -> list[LogitPosition]:
        """For a step that feeds its next `count` tokens, from `place` on, and then those that are drafted."""
        request = self.request
        end = self.num_computed + count
        shift = place - self.num_computed - 1
        if request.pooling:
            num_pooled = end - self._next_pooled
            return [LogitPosition(end + shift, request, forced=0, num_pooled=num_pooled)] if num_pooled > 0 else []
        scored = range(self._next_scored, min(end + 1, len(request.prompt)))
        positions = [LogitPosition(each + shift, request, forced=self.tokens[each]) for each in scored]
        for ahead in range(1 + len(self.drafted) if end == len(self.tokens) else 0):
            before = self.drafted[:ahead]
            history = self.tokens + before if request.sampling.penalises else ()
            mask = self._mask_after(before)
            positions.append(LogitPosition(end + shift + ahead, request, history, self.uniform(ahead), mask=mask))
        return positions

    def _mask_after(self, drafted: list[int]) -> Callable[[], np.ndarray] | None:
        return functools.partial(self._matcher.mask, drafted) if self._matcher else None

    def goes_on_after(self, count: int) -> bool:
        """Whether a step that feeds `count` tokens chooses one that is fed in turn, unless it is a stop."""
        return not self.over and self.num_computed + count == len(self.tokens) < self._max_length - 1

    def next_logit_position(self, place: int) -> LogitPosition:
        """For the step that feeds that token, which is not yet known."""
        return LogitPosition(place, self.request, (), self.uniform(1), mask=self._mask_after([]))

    def advance(self, count: int, read: list[Token], pools: Pools) -> int:
        """Takes what that step read, and gives the number of drafted tokens that were right."""
        if self._num_reused is None:
            self._num_reused = self.num_computed
        if self.request.pooling:
            self.holding.advance(pools, count)
            self._pool(read)
            return 0

        drafted, self.drafted = self.drafted, []
        num_scored = len(read) - (1 + len(drafted) if self.num_computed + count == len(self.tokens) else 0)
        self._scores += read[:num_scored]
        self._next_scored += num_scored
        num_right = 0
        for token, guess in itertools.zip_longest(read[num_scored:], drafted):
            self._take(token)
            if self.over or token.id != guess:
                break
            num_right += 1
        if num_right == len(drafted):
            self.holding.advance(pools, count + num_right)
        else:
            self.holding.take_back(pools, count + num_right)
        self.finish_if_done()
        return num_right

    def _take(self, token: Token) -> None:
        is_stop = token.id in self._stop_ids
        is_complete = False
        if self._matcher:
            try:
                self._matcher.check()
                is_complete = not is_stop and self._matcher.advance(token.id)
            except InputError as error:
                self.fail(error)
                return
        if is_stop:
            self._send(self._text.finish(), "stop", stop_token=token.id)
            return
        self.tokens.append(token.id)
        released = self._text.add(token)
        if self._text.stopped:
            self._send(released, "stop")
        elif is_complete or not self._samples:
            self._send(released + self._text.finish(), "stop" if is_complete else "length")
        elif released:
            self._send(released, None)

    def _pool(self, read: list[Token]) -> None:
        for token in read:
            self._pooled += token.pooled
            self._next_pooled = self.num_computed
        if self.num_computed == len(self.tokens):
            self._send([], "length", embedding=self._pooled / (np.linalg.norm(self._pooled) or 1))

    def finish_if_done(self) -> None:
        if not (self._samples or self._scoring or self.request.pooling):
            self._send([], "length")

    def fail(self, error: BaseException) -> None:
        if not self.over:
            self.over = True
            self.deliver(error)

    def _send(self, tokens: list[Token], reason: FinishReason | None, **ending: Any) -> None:
        delta = Delta(tokens, reason, self._scores, self._num_reused or 0, **ending)
        self._scores = []
        if not self.over:
            if reason:
                self.over = True
            self.deliver(delta)
