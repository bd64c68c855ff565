"""The device's side of the engine: holds the KV cache, feeds a step through the model, and reads tokens off it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.engine.programs import Feed, Programs, Read, Reading, abstract_caches, compiled, stages, without_blocks
from meshwright.engine.request import GREEDY, Request, Sampling, Token
from meshwright.engine.sampling import Settings
from meshwright.engine.shapes import MAX_BATCH, Chunk, Shapes
from meshwright.errors import MeshwrightError
from meshwright.models.decoder.model import Decoder
from meshwright.parallel import debugging, hosts
from meshwright.parallel.sharding import Execution


class LogitPosition(NamedTuple):
    """A place in a step at which the next token is sampled, or a given one is scored."""

    place: int
    request: Request
    history: Sequence[int] = ()
    uniform: float = 0.0
    forced: int = -1

    @property
    def sampling(self) -> Sampling:
        return self.request.sampling if self.forced < 0 else GREEDY


class Runner:
    def __init__(self, model: Decoder, execution: Execution, shapes: Shapes, num_spelled: int) -> None:
        self.shapes = shapes
        self._model = model.unstacked()
        self._ends = without_blocks(model)
        self._config = config = model.config
        self._execution = execution
        programs = Programs(config, execution, num_spelled)
        self._embed = compiled(programs, "embed")
        self._stages = [
            (slice(each.start, each.stop), compiled(programs, "stage", config.layers[each.start : each.stop]))
            for each in stages(config)
        ]
        self._read = compiled(programs, "read")
        self._whole_step = compiled(programs, "whole_step")
        self._no_history = functools.cache(lambda num_rows: self._on_devices(self._blank_history(num_rows)))
        self.clear()

    def clear(self) -> None:
        self._caches: list[Any] = []
        self._earlier = self._on_devices(np.zeros(MAX_BATCH, np.int32))

    def _on_devices(self, array: np.ndarray) -> jax.Array:
        return hosts.everywhere(array, self._execution.sharding())

    def _empty_caches(self) -> list[Any]:
        caches = abstract_caches(self._config.layers, self.shapes.num_pages, self._execution)
        return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype, device=each.sharding), caches)

    def start(
        self, chunks: Sequence[Chunk], size: int, logit_positions: Sequence[LogitPosition]
    ) -> Callable[[], list[Token]]:
        """Queues a step, and gives the function that waits for its tokens."""
        debugging.before_step()
        self._caches = self._caches or self._empty_caches()
        feed = Feed(*self.shapes.lay_out(chunks, size), self._earlier)
        num_rows = self.shapes.rows(size)
        parts = [logit_positions[at : at + num_rows] for at in range(0, len(logit_positions), num_rows)]
        if size == num_rows:
            reading = self._reading(logit_positions, num_rows)
            self._caches, read = self._whole_step(self._caches, self._model, feed, reading)
            reads = [read]
            last = read.ids
        else:
            last = self._run_stages(feed)
            reads = [self._read(self._ends, last, self._reading(part, num_rows)) for part in parts]
        if reads:
            self._earlier = reads[0].ids

        def wait() -> list[Token]:
            last.block_until_ready()  # Or a long prompt would queue all its steps ahead of a cancellation.
            return [token for read, part in zip(reads, parts, strict=False) for token in self._tokens(read, part)]

        return wait

    def _run_stages(self, feed: Feed) -> jax.Array:
        blocks = self._model.blocks
        assert isinstance(blocks, tuple)
        x, paging = self._embed(self._ends, feed)
        for layers, run in self._stages:
            self._caches[layers], x = run(self._caches[layers], blocks[layers], x, paging, self._ends.relative_embedding)
        return x

    def _blank_history(self, num_rows: int) -> np.ndarray:
        return np.full((num_rows, self.shapes.context), self._config.padded_vocab_size, np.int32)

    def _reading(self, logit_positions: Sequence[LogitPosition], num_rows: int) -> Reading:
        places = np.zeros(num_rows, np.int32)
        settings = np.zeros((len(Settings._fields), num_rows), np.float32)
        unused = Settings(*settings)
        unused.top_p[:] = unused.repetition_penalty[:] = 1  # So that those rows ask for nothing.
        history = None
        for row, each in enumerate(logit_positions):
            places[row] = each.place
            how = each.sampling
            filters = min(how.temperature, 1e20), min(how.top_k, self._config.vocab_size), how.top_p, how.min_p
            choice = each.uniform, each.forced, each.request.num_alternatives, how.filter_first
            settings[:, row] = *filters, *choice, *how.penalties, len(each.request.prompt)
            if how.penalises:
                history = self._blank_history(num_rows) if history is None else history
                history[row, : len(each.history)] = each.history
        arrays: Any = places, settings, self._no_history(num_rows) if history is None else self._on_devices(history)
        return Reading(*arrays)

    def _tokens(self, read: Read, logit_positions: Sequence[LogitPosition]) -> list[Token]:
        vocab_size = self._config.vocab_size
        ids, logprobs, log_totals, top_ids, top_logprobs = jax.device_get(read.chosen)
        if not np.isfinite(logprobs[: len(logit_positions)]).all():
            raise MeshwrightError(
                "The model's output is not finite.", "Its weights are damaged; fetch or train them again."
            )
        tokens = []
        for row, (_, request, *_) in enumerate(logit_positions):
            count = min(request.num_alternatives, vocab_size)
            top = dict(zip(top_ids[row, :count].tolist(), top_logprobs[row, :count].tolist(), strict=True))
            everything = np.asarray(read.logits)[row, :vocab_size] - log_totals[row] if request.distributions else None
            tokens.append(Token(int(ids[row]), float(logprobs[row]), top, everything))
        return tokens

    def warm_up(self, done: Callable[[int], None]) -> None:
        """Runs every program at every size, on padding, so that no request will wait for the compiler."""
        for count, size in enumerate(self.shapes.sizes, 1):
            self.start([], size, [LogitPosition(0, Request([0], 1))])()
            done(count)
