"""Continuous batching: every step gives each reply one token, and fills the rest of its size with prompts."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshwright.engine.pages import Pools
from meshwright.engine.request import Request, Token
from meshwright.engine.runner import Runner
from meshwright.engine.sequence import Deliver, SequenceState
from meshwright.engine.serving import Serving
from meshwright.engine.shapes import Shapes
from meshwright.engine.speculation import Drafter, Speculation
from meshwright.errors import MeshwrightError
from meshwright.models.decoder.model import Decoder
from meshwright.nn.adapter_bank import has_banks
from meshwright.parallel.sharding import Execution
from meshwright.text.tokenizer import Tokenizer


class _QueuedStep(NamedTuple):
    """One that the device is working on."""

    counts: dict[SequenceState, int]  # The tokens that each sequence feeds, without those that are drafted.
    num_read: list[int]  # And those that are read for it.
    wait: Callable[[], list[Token]]


class Engine(Serving):
    def __init__(
        self,
        model: Decoder,
        load: Callable[[], Decoder],
        tokenizer: Tokenizer,
        execution: Execution,
        max_batch: int,
        cache_tokens: int,
        drafter: Drafter | None = None,
    ) -> None:
        """`model` has the shapes and shardings of the weights that `load` gives."""
        self.shapes = Shapes.of(model.config, execution.platform, max_batch, cache_tokens, has_banks(model))
        self.speculation = Speculation(drafter, self.shapes) if drafter else None
        self.context = self.shapes.context
        self.runner = Runner(model, execution, self.shapes, tokenizer.vocab_size, load)
        self.tokenizer = tokenizer
        self.pools = Pools(self.shapes)
        self.running: list[SequenceState] = []  # The oldest first.
        self.waiting: deque[SequenceState] = deque()
        self._arrived: deque[SequenceState] = deque()
        self._ahead: _QueuedStep | None = None
        self._stepping = threading.Lock()

    @property
    def replicas(self) -> Sequence["Engine"]:
        return [self]

    def warm_up(self, done: Callable[[int], None]) -> None:
        """Compiles every program. `done` is told how many of the sizes are ready."""
        self.runner.warm_up(done)
        if self.speculation:
            self.speculation.drafter.warm_up()

    def unload(self) -> None:
        """Lets go of the weights, and of the cache that came from them. The next request loads them anew."""
        self.waiting.clear()
        self._arrived.clear()
        self._clear()
        self.runner.unload()

    @property
    def busy(self) -> bool:
        return bool(self.num_waiting or self.running)

    @property
    def num_waiting(self) -> int:
        return len(self._arrived) + len(self.waiting)

    @property
    def cache_use(self) -> float:
        return 1 - self.pools.pages.num_available / self.shapes.num_pages

    def submit(self, request: Request, deliver: Deliver) -> SequenceState:
        self.check_fits(request)
        sequence = SequenceState(request, deliver, self.tokenizer, self.shapes)
        self._arrived.append(sequence)
        return sequence

    def step(self) -> None:
        with self._stepping:
            try:
                self._step()
            except BaseException as error:
                self._abandon_all(error)
                raise

    def _step(self) -> None:
        step = self._ahead or self._start()
        if step is None:
            return
        self._ahead = self._start_after(step)
        read = iter(step.wait())
        own = {
            each: list(itertools.islice(read, count)) for each, count in zip(step.counts, step.num_read, strict=True)
        }
        if broken := [
            each for each, tokens in own.items() if not all(math.isfinite(token.logprob) for token in tokens)
        ]:
            self._start_afresh_without(broken)
            return
        for sequence, count in step.counts.items():
            if not sequence.over:
                num_drafted = len(sequence.drafted)
                num_right = sequence.advance(count, own[sequence], self.pools)
                if self.speculation and num_drafted:
                    self.speculation.record(sequence, num_drafted, num_right)
        self._retire()
        if not self.running:
            self._ahead = None

    def _start(self) -> _QueuedStep | None:
        while self._arrived:
            self.waiting.append(self._arrived.popleft())
            self.waiting[-1].finish_if_done()
        self._retire()
        self._make_room()
        self._admit()
        if not self.running:
            return None
        size, counts = self._schedule()
        if self.speculation:
            size = self.speculation.add_drafts(counts, size, self.pools)
        chunks = []
        logit_positions = []
        place = 0
        for sequence, count in counts.items():
            chunks.append(sequence.chunk(count))
            logit_positions.append(sequence.logit_positions(count, place))
            place += len(chunks[-1].tokens)
        # While the prompts' programs compile, so can the one that will decode their replies.
        replying = sum(sequence.request.max_tokens > 1 for sequence in self.running)
        self.runner.expect(size)
        if replying:
            sizes = [self.shapes.size_for(replying, replying), *(self.speculation.sizes if self.speculation else ())]
            self.runner.expect(*sizes, steered=any(each.request.is_steered for each in self.running))
        wait = self.runner.start(chunks, size, list(itertools.chain(*logit_positions)))
        return _QueuedStep(counts, list(map(len, logit_positions)), wait)

    def _start_after(self, step: _QueuedStep) -> _QueuedStep | None:
        """Queues the next step before this one's tokens are known, if it has nothing to do but feed them.

        A sequence that turns out to have stopped is fed one token too many, into a page that nobody reads.
        """
        going_on = [sequence.goes_on_after(count) for sequence, count in step.counts.items()]
        if len(going_on) < len(self.running) or not all(going_on) or set(step.num_read) != {1}:
            return None
        can_admit = self.num_waiting and len(self.running) < self.shapes.max_batch
        # Penalties are counted from the tokens so far, which the host sends.
        if can_admit or any(sequence.request.sampling.penalises for sequence in step.counts):
            return None
        if self.speculation and self.speculation.plan(dict.fromkeys(step.counts, 1)):
            return None
        for sequence, count in step.counts.items():
            # The window's pages are held for one step ahead, which a step of the largest size has used up.
            if count == self.shapes.sizes[-1] and self.shapes.window:
                return None
            if not sequence.holding.can_grow(self.pools, len(sequence.tokens) + 1):
                return None
            sequence.holding.grow(self.pools, len(sequence.tokens) + 1)
        chunks = [each.holding.chunk([-1 - row], len(each.tokens)) for row, each in enumerate(step.counts)]
        logit_positions = [each.next_logit_position(row) for row, each in enumerate(step.counts)]
        wait = self.runner.start(chunks, self.shapes.size_for(len(chunks), len(chunks)), logit_positions)
        return _QueuedStep(dict.fromkeys(step.counts, 1), step.num_read, wait)

    def _retire(self) -> None:
        for sequence in [each for each in self.running if each.over]:
            self.running.remove(sequence)
            self._release(sequence)
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.over)

    def _release(self, sequence: SequenceState) -> None:
        sequence.holding.release(self.pools)
        if self.speculation:
            self.speculation.drafter.forget(sequence)

    def _make_room(self) -> None:
        """When the KV cache is full the youngest sequence waits again, and later recomputes what it has lost."""
        for sequence in self.running:
            holding = sequence.holding
            holding.reuse(self.pools, sequence.num_shareable)
            while sequence in self.running and not holding.can_grow(self.pools, sequence.num_to_feed):
                self.waiting.appendleft(self.running.pop())
                self._release(self.waiting[0])
            if sequence in self.running:
                holding.grow(self.pools, sequence.num_to_feed)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.shapes.max_batch:
            sequence = self.waiting[0]
            holding = sequence.holding
            holding.reuse(self.pools, sequence.num_shareable)
            if not holding.can_grow(self.pools, sequence.num_to_feed, spare_pages=len(self.running)):
                holding.release(self.pools)
                return
            holding.grow(self.pools, sequence.num_to_feed)
            others = ((each.holding, each.num_shareable) for each in self.running)
            holding.plan_snapshots(sequence.num_shareable, others)
            self.running.append(self.waiting.popleft())

    def _schedule(self) -> tuple[int, dict[SequenceState, int]]:
        """The step's size, and how many tokens each sequence feeds in it."""
        ready = []
        coming = set()
        for sequence in self.running:
            # Of sequences that start alike, one computes each page and the others wait to share it.
            key = None if self.shapes.is_recurrent else sequence.holding.next_key(sequence.num_shareable)
            if (key is None or key not in coming) and not sequence.holding.awaits_snapshot:
                ready.append(sequence)
            coming.add(key)
        ready.sort(key=lambda sequence: sequence.num_uncomputed > 1)
        wanted = [sequence.holding.most_in_one_step(sequence.num_uncomputed) for sequence in ready]
        size = left = self.shapes.size_for(sum(wanted), wanted.count(1))
        counts = {}
        for sequence, count in zip(ready, wanted, strict=True):
            if left:
                counts[sequence] = min(count, left)
                left -= counts[sequence]
        return size, counts

    def _start_afresh_without(self, broken: Sequence[SequenceState]) -> None:
        """What they wrote could spoil whoever takes their pages next. The others, with other adapters, go on."""
        for sequence in broken:
            fix = "Its weights, or its adapter's, are damaged; fetch or train them again."
            sequence.fail(MeshwrightError("The model's output is not finite.", fix))
        for sequence in reversed(self.running):
            self._release(sequence)
            sequence.drafted = []
            self.waiting.appendleft(sequence)
        self._clear()
        self._retire()

    def _clear(self) -> None:
        self.running = []
        self._ahead = None
        self.pools = Pools(self.shapes)
        self.runner.clear()
        if self.speculation:
            self.speculation.drafter.clear()

    def _abandon_all(self, error: BaseException) -> None:
        """A step that broke off may have lost or spoilt the KV cache, so the engine starts afresh."""
        sequences = [*self.running, *self.waiting]
        self.waiting = deque()
        self._clear()
        interrupted = MeshwrightError("Generating was interrupted.", "Ask again.")
        for sequence in sequences:
            sequence.fail(error if isinstance(error, Exception) else interrupted)
