"""The device's side of the engine: holds the KV cache, feeds a step through the model, and reads tokens off it."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.engine.programs import (
    CompiledSize,
    Feed,
    Programs,
    Read,
    Reading,
    abstract_caches,
    bundle,
    compile_size,
    without_blocks,
)
from meshwright.engine.request import GREEDY, MAX_ALTERNATIVES, Request, Sampling, Token
from meshwright.engine.sampling import Settings
from meshwright.engine.shapes import MAX_BATCH, Chunk, Shapes
from meshwright.errors import MeshwrightError
from meshwright.io.terminal import working
from meshwright.kernels import native
from meshwright.kernels.attention.paged import KvCache
from meshwright.kernels.compiling import in_background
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
    def __init__(
        self, model: Decoder, execution: Execution, shapes: Shapes, num_spelled: int, load: Callable[[], Decoder]
    ) -> None:
        """`model` has the shapes and shardings of what `load` gives, so programs can compile while weights load."""
        self.shapes = shapes
        self._config = model.config
        self._execution = execution
        self._compile = functools.partial(compile_size, Programs(model.config, execution, num_spelled), model, shapes)
        self._compiling: dict[int, Future[CompiledSize]] = {}
        self._load = load
        self._no_history: dict[int, jax.Array] = {}  # By the number of rows.
        self.clear()

    @functools.cached_property
    def _model(self) -> Decoder:
        return self._load()

    @functools.cached_property
    def _weights(self) -> list[jax.Array]:
        return jax.tree.leaves(self._model)

    def clear(self) -> None:
        self._caches: list[Any] = []
        self._earlier = self._on_devices(np.zeros(MAX_BATCH, np.int32))

    def _on_devices(self, array: np.ndarray) -> jax.Array:
        return hosts.everywhere(array, self._execution.sharding())

    def _empty_caches(self) -> list[Any]:
        caches = abstract_caches(self._config.layers, self.shapes, self._execution)

        def empty(cache: Any) -> Any:
            # The native kernel ignores what it has not written, but --debug-nans does not.
            zeroed = debugging.runs_stepwise() or not (self._execution.native_products and isinstance(cache, KvCache))
            return jax.tree.map(lambda each: _allocator(each, zeroed)(), cache)

        return list(map(empty, caches))

    def expect(self, *sizes: int) -> None:
        """Begins to compile the programs for steps of these sizes."""
        for size in sizes:
            if size not in self._compiling:
                self._compiling[size] = in_background(self._compile, size)

    def _programs(self, size: int) -> CompiledSize:
        """Waits for all that are expected, so that a reply does not stall after its first token."""
        if not all(each.done() for each in self._compiling.values()):
            with working("Compiling", "the model's steps"):
                wait(self._compiling.values())
        if self._compiling[size].exception():
            return self._compiling.pop(size).result()  # It raises, and the next step tries again.
        return self._compiling[size].result()

    def start(
        self, chunks: Sequence[Chunk], size: int, logit_positions: Sequence[LogitPosition]
    ) -> Callable[[], list[Token]]:
        """Queues a step, and gives the function that waits for its tokens."""
        self.expect(size)
        model = self._model
        self._caches = self._caches or self._empty_caches()
        programs = self._programs(size)
        debugging.before_step()
        laid_out: Any = self.shapes.lay_out(chunks, size)
        feed = Feed._make((*laid_out, self._earlier))
        num_rows = self.shapes.rows(size)
        parts = [logit_positions[at : at + num_rows] for at in range(0, len(logit_positions), num_rows)]
        if programs.whole_step:
            reading = self._reading(logit_positions, num_rows)
            self._caches, read = programs.whole_step(
                self._caches, self._weights, bundle(feed, reading), feed.earlier, reading.history
            )
            reads = [read]
            last = read.chosen
        else:
            ends = without_blocks(model)
            last = self._through_layers(programs, feed)
            reads = [programs.read(ends, last, self._reading(part, num_rows)) for part in parts]
        if reads:
            self._earlier = reads[0].ids

        def tokens() -> list[Token]:
            last.block_until_ready()  # Or a long prompt would queue all its steps ahead of a cancellation.
            return [token for read, part in zip(reads, parts, strict=False) for token in self._tokens(read, part)]

        return tokens

    def _through_layers(self, programs: CompiledSize, feed: Feed) -> jax.Array:
        model = self._model
        if programs.all_layers:
            self._caches, x = programs.all_layers(self._caches, model, feed)
            return x
        assert isinstance(model.blocks, tuple)
        x, paging = programs.embed(without_blocks(model), feed)
        for layers, stage in programs.stages:
            inputs = model.blocks[layers], x, paging, model.relative_embedding
            self._caches[layers], x = stage(self._caches[layers], *inputs)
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
        if num_rows not in self._no_history:
            self._no_history[num_rows] = self._on_devices(self._blank_history(num_rows))
        arrays: Any = places, settings, self._no_history[num_rows] if history is None else self._on_devices(history)
        return Reading(*arrays)

    def _tokens(self, read: Read, logit_positions: Sequence[LogitPosition]) -> list[Token]:
        vocab_size = self._config.vocab_size
        table = np.asarray(read.chosen)
        ids, logprobs, log_totals = table[:, :3].T
        top_ids = table[:, 3:-MAX_ALTERNATIVES].astype(int)
        top_logprobs = table[:, -MAX_ALTERNATIVES:]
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
        """Compiles every program, so that no request will wait for the compiler, and runs the smallest on padding."""
        self.expect(*self.shapes.sizes)
        try:
            _ = self._model
            for count, size in enumerate(self.shapes.sizes, 1):
                self._compiling[size].result()
                done(count)
        finally:  # Or a process that has failed would compile the rest before it could exit.
            self._compiling = {size: each for size, each in self._compiling.items() if not each.cancel()}
        self.start([], self.shapes.sizes[0], [])()


@functools.lru_cache(maxsize=16)
def _allocator(like: jax.ShapeDtypeStruct, zeroed: bool) -> Callable[[], jax.Array]:
    def allocate() -> jax.Array:
        return jnp.zeros(like.shape, like.dtype) if zeroed else native.call("allocate", like)

    return jax.jit(allocate, out_shardings=like.sharding)
