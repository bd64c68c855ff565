"""What callers see of an engine, whether it is one or a set of replicas."""

import abc
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from meshwright.engine.request import Delta, Request
from meshwright.engine.sequence import Deliver, SequenceState
from meshwright.engine.shapes import Shapes
from meshwright.errors import PromptTooLongError

if TYPE_CHECKING:
    from meshwright.engine.engine import Engine


class Serving(abc.ABC):
    """Any thread may submit, cancel and step."""

    shapes: Shapes  # Of each replica.
    context: int

    @property
    @abc.abstractmethod
    def replicas(self) -> Sequence["Engine"]: ...

    @abc.abstractmethod
    def submit(self, request: Request, deliver: Deliver) -> SequenceState:
        """`deliver` gets each delta of the reply, or the error that ended it, on the thread that steps."""

    @abc.abstractmethod
    def step(self) -> None: ...

    @property
    def max_running(self) -> int:
        return self.shapes.max_batch * len(self.replicas)

    def check_fits(self, request: Request) -> None:
        scores_only = not (request.max_tokens or request.pooling)
        if len(request.prompt) - scores_only > self.context:  # A last token is scored without being fed.
            raise PromptTooLongError(
                f"The prompt has {len(request.prompt):,} tokens, and the KV cache has room for {self.context:,}.",
                "Shorten it, or make room for the KV cache with --quantize int8 or more devices.",
            )

    def stream(self, requests: Iterable[Request]) -> Iterator[tuple[int, Delta]]:
        """Deltas as they come, each with the index of its request. Requests are taken as there is room."""
        events: deque[tuple[int, Delta | BaseException]] = deque()
        sequences: dict[int, SequenceState] = {}
        pending = enumerate(requests)

        def deliver(index: int, event: Delta | BaseException) -> None:
            events.append((index, event))

        try:
            while True:
                for index, request in itertools.islice(pending, 2 * self.max_running - len(sequences)):
                    sequences[index] = self.submit(request, functools.partial(deliver, index))
                if not sequences:
                    return
                if not events:
                    self.step()
                while events:
                    index, event = events.popleft()
                    if isinstance(event, BaseException):
                        raise event
                    if event.finish_reason:
                        del sequences[index]
                    yield index, event
        finally:
            for sequence in sequences.values():
                sequence.over = True

    def complete(self, requests: Iterable[Request]) -> Iterator[Delta]:
        """Each request's whole reply, in the order of the requests."""
        deltas: dict[int, list[Delta]] = defaultdict(list)
        due = 0
        for index, delta in self.stream(requests):
            deltas[index].append(delta)
            while deltas[due] and deltas[due][-1].finish_reason:
                yield Delta.joined(deltas.pop(due))
                due += 1
