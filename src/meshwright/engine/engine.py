"""Continuous batching: every step gives each reply one token, and fills the rest of its size with prompts."""

import functools
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from meshwright.engine.pages import PagePool
from meshwright.engine.request import Delta, Request
from meshwright.engine.runner import Runner
from meshwright.engine.sequence import Deliver, SequenceState
from meshwright.engine.shapes import Chunk, Shapes
from meshwright.errors import MeshwrightError, PromptTooLongError
from meshwright.kernels.attention.paged import PAGE_TOKENS
from meshwright.models.decoder.model import Decoder
from meshwright.parallel.sharding import Execution
from meshwright.text.tokenizer import Tokenizer


class Engine:
    """Any thread may submit, cancel and step."""

    def __init__(
        self, model: Decoder, tokenizer: Tokenizer, execution: Execution, max_batch: int, cache_tokens: int
    ) -> None:
        num_pages = -(-cache_tokens // PAGE_TOKENS)
        # One text always fits, so the oldest job can always go on.
        self.context = min(model.config.max_positions, num_pages * PAGE_TOKENS)
        self.shapes = Shapes(execution.platform, max_batch, self.context, num_pages)
        self.runner = Runner(model, execution, self.shapes, tokenizer.vocab_size)
        self.tokenizer = tokenizer
        self.pool = PagePool(num_pages)
        self.running: list[SequenceState] = []  # The oldest first.
        self.waiting: deque[SequenceState] = deque()
        self._arrived: deque[SequenceState] = deque()
        self._stepping = threading.Lock()

    @property
    def busy(self) -> bool:
        return bool(self.num_waiting or self.running)

    @property
    def num_waiting(self) -> int:
        return len(self._arrived) + len(self.waiting)

    @property
    def cache_use(self) -> float:
        return 1 - self.pool.num_available / self.shapes.num_pages

    def check_fits(self, request: Request) -> None:
        if len(request.prompt) - (not request.max_tokens) > self.context:  # A last token is scored without being fed.
            raise PromptTooLongError(
                f"The prompt has {len(request.prompt):,} tokens, and the cache has room for {self.context:,}.",
                "Shorten it, or make room for the cache with --quantize int8 or more devices.",
            )

    def submit(self, request: Request, deliver: Deliver) -> SequenceState:
        """`deliver` gets each piece of the reply, or the error that ended it, on the thread that steps."""
        self.check_fits(request)
        job = SequenceState(request, deliver, self.tokenizer, self.context)
        self._arrived.append(job)
        return job

    def step(self) -> None:
        with self._stepping:
            try:
                self._step()
            except BaseException as error:
                self._abandon_all(error)
                raise

    def _step(self) -> None:
        while self._arrived:
            self.waiting.append(self._arrived.popleft())
            self.waiting[-1].finish_if_done()
        self._retire()
        self._make_room()
        self._admit()
        if not self.running:
            return
        size, counts = self._share_out()
        chunks, readings, place = [], [], 0
        for job, count in counts.items():
            chunks.append(Chunk(job.tokens[job.num_fed : job.num_fed + count], job.num_fed, job.pages))
            readings.append(job.readings(count, place))
            place += count
        read = iter(self.runner.step(chunks, size, list(itertools.chain(*readings))))
        for (job, count), own in zip(counts.items(), readings, strict=True):
            job.advance(count, list(itertools.islice(read, len(own))), self.pool)
        self._retire()

    def _retire(self) -> None:
        for job in [each for each in self.running if each.over]:
            self.running.remove(job)
            job.release(self.pool)
        self.waiting = deque(job for job in self.waiting if not job.over)

    def _make_room(self) -> None:
        """When the cache is full the youngest job waits again, and later recomputes what it has lost."""
        for job in self.running:
            job.reuse(self.pool)
            while job in self.running and job.num_pages_lacking > self.pool.num_available:
                self.waiting.appendleft(self.running.pop())
                self.waiting[0].release(self.pool)
            if job in self.running:
                job.pages += [self.pool.take() for _ in range(job.num_pages_lacking)]

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.shapes.max_batch:
            job = self.waiting[0]
            job.reuse(self.pool)
            if job.num_pages_lacking + len(self.running) > self.pool.num_available:  # A spare page for each.
                job.release(self.pool)
                return
            job.pages += [self.pool.take() for _ in range(job.num_pages_lacking)]
            self.running.append(self.waiting.popleft())

    def _share_out(self) -> tuple[int, dict[SequenceState, int]]:
        """The step's size, and how many tokens each job feeds in it."""
        ready, coming = [], set()
        for job in self.running:
            # Of jobs that start alike, one computes each page and the others wait to share it.
            key = job.next_shareable_key()
            if key is None or key not in coming:
                ready.append(job)
            coming.add(key)
        ready.sort(key=lambda job: job.num_unfed > 1)
        wanted = [job.num_unfed for job in ready]
        size = left = self.shapes.size_for(sum(wanted), wanted.count(1))
        counts = {}
        for job, count in zip(ready, wanted, strict=True):
            if left:
                counts[job] = min(count, left)
                left -= counts[job]
        return size, counts

    def _abandon_all(self, error: BaseException) -> None:
        """A step that broke off may have lost or spoilt the cache, so the engine starts afresh."""
        jobs, self.running, self.waiting = [*self.running, *self.waiting], [], deque()
        self.pool = PagePool(self.shapes.num_pages)
        self.runner.clear()
        interrupted = MeshwrightError("Generating was interrupted.", "Ask again.")
        for job in jobs:
            if not job.over:
                job.over = True
                job.deliver(error if isinstance(error, Exception) else interrupted)

    def stream(self, requests: Iterable[Request]) -> Iterator[tuple[int, Delta]]:
        """Pieces as they come, each with the index of its request. Requests are taken as there is room."""
        events: deque[tuple[int, Delta | BaseException]] = deque()
        jobs: dict[int, SequenceState] = {}
        pending = enumerate(requests)

        def deliver(index: int, event: Delta | BaseException) -> None:
            events.append((index, event))

        try:
            while True:
                for index, request in itertools.islice(pending, 2 * self.shapes.max_batch - len(jobs)):
                    jobs[index] = self.submit(request, functools.partial(deliver, index))
                if not jobs:
                    return
                if not events:
                    self.step()
                while events:
                    index, event = events.popleft()
                    if isinstance(event, BaseException):
                        raise event
                    if event.finish_reason:
                        del jobs[index]
                    yield index, event
        finally:
            for job in jobs.values():
                job.over = True

    def complete(self, requests: Iterable[Request]) -> Iterator[Delta]:
        """Each request's whole reply, in the order of the requests."""
        pieces: dict[int, list[Delta]] = defaultdict(list)
        due = 0
        for index, piece in self.stream(requests):
            pieces[index].append(piece)
            while pieces[due] and pieces[due][-1].finish_reason:
                yield Delta.joined(pieces.pop(due))
                due += 1
