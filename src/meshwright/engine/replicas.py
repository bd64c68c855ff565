"""The `data` axis: a copy of the model on each part of the mesh, and each request sent to one of them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from meshwright.engine.engine import Engine
from meshwright.engine.holding import Holding
from meshwright.engine.request import Request
from meshwright.engine.sequence import Deliver, SequenceState
from meshwright.engine.serving import Serving

_MOST_PULL = 4  # A cached prefix draws a request to a replica that has up to so many more than the others.


class Replicas(Serving):
    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines
        self._threads = ThreadPoolExecutor(len(engines), "replica")
        self.shapes = engines[0].shapes
        self.context = engines[0].context

    @property
    def replicas(self) -> Sequence[Engine]:
        return self._engines

    def submit(self, request: Request, deliver: Deliver) -> SequenceState:
        holding = Holding(request.prompt, self.shapes, request.adapter)

        def burden(engine: Engine) -> tuple[bool, float]:
            load = len(engine.running) + engine.num_waiting
            steps_saved = holding.num_cached(engine.pools, len(request.prompt) - 1) / self.shapes.sizes[-1]
            return load >= self.shapes.max_batch, load - min(steps_saved, _MOST_PULL)

        return min(self._engines, key=burden).submit(request, deliver)

    def step(self) -> None:
        """Of all at once. A server does not wait for the slowest, but steps each on a thread of its own."""
        list(self._threads.map(Engine.step, [each for each in self._engines if each.busy]))
