"""The device's side of the engine: holds the KV cache, feeds a step through the model, and reads tokens off it."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.engine.positions import LogitPosition, history_for, settings_for, steering_for
from meshwright.engine.programs import (
    Choice,
    CompiledSize,
    Feed,
    Programs,
    Read,
    Reading,
    abstract_caches,
    bundle,
    compile_size,
    compile_steering,
    without_blocks,
)
from meshwright.engine.request import MAX_ALTERNATIVES, Token
from meshwright.engine.shapes import MAX_BATCH, Chunk, Shapes
from meshwright.io.terminal import working
from meshwright.kernels import native
from meshwright.kernels.attention.paged import KvCache
from meshwright.kernels.compiling import in_background
from meshwright.models.decoder.model import Decoder
from meshwright.parallel import debugging, hosts
from meshwright.parallel.sharding import Execution


class _Steered(NamedTuple):
    """Names the program that makes a steered choice."""

    num_rows: int


class Runner:
    def __init__(
        self, model: Decoder, execution: Execution, shapes: Shapes, num_spelled: int, load: Callable[[], Decoder]
    ) -> None:
        """`model` has the shapes and shardings of what `load` gives, so programs can compile while weights load."""
        self.shapes = shapes
        self._config = model.config
        self._execution = execution
        programs = Programs(model.config, execution, num_spelled)
        self._compile = functools.partial(compile_size, programs, model, shapes)
        self._compile_steering = functools.partial(compile_steering, programs, shapes)
        self._compiling: dict[int | _Steered, Future[Any]] = {}
        self._load = load
        self._no_history: dict[int, jax.Array] = {}  # By the number of rows.
        self.clear()

    @functools.cached_property
    def _model(self) -> Decoder:
        return self._load()

    @functools.cached_property
    def _weights(self) -> list[jax.Array]:
        return jax.tree.leaves(self._model)

    def unload(self) -> None:
        for name in ("_model", "_weights"):
            vars(self).pop(name, None)

    def clear(self) -> None:
        self._caches: list[Any] = []
        self._choices: Callable[[], list[Choice]] = list  # Of the last step.
        self._no_tokens = self._on_devices(np.zeros(MAX_BATCH, np.int32))

    def _on_devices(self, array: np.ndarray) -> jax.Array:
        return hosts.everywhere(array, self._execution.sharding())

    def _empty_caches(self) -> list[Any]:
        caches = abstract_caches(self._config.layers, self.shapes, self._execution)

        def empty(cache: Any) -> Any:
            # The native kernel ignores what it has not written, but --debug-nans does not.
            zeroed = debugging.runs_stepwise() or not (self._execution.native_products and isinstance(cache, KvCache))
            return jax.tree.map(lambda each: _allocator(each, zeroed)(), cache)

        return list(map(empty, caches))

    def expect(self, *sizes: int, steered: bool = False) -> None:
        """Begins to compile the programs for steps of these sizes."""
        for size in sizes:
            if size not in self._compiling:
                self._compiling[size] = in_background(self._compile, size)
            if steered and (key := _Steered(self.shapes.rows(size))) not in self._compiling:
                self._compiling[key] = in_background(self._compile_steering, key.num_rows)

    def _program(self, key: int | _Steered) -> Any:
        """Waits for all that are expected, so that a reply does not stall after its first token."""
        if not all(each.done() for each in self._compiling.values()):
            with working("Compiling", "the model's steps"):
                wait(self._compiling.values())
        if self._compiling[key].exception():
            return self._compiling.pop(key).result()  # It raises, and the next step tries again.
        return self._compiling[key].result()

    def start(
        self, chunks: Sequence[Chunk], size: int, logit_positions: Sequence[LogitPosition]
    ) -> Callable[[], list[Token]]:
        """Queues a step, and gives the function that waits for its tokens."""
        num_rows = self.shapes.rows(size)
        is_steered = any(each.is_steered for each in logit_positions)
        self.expect(size, steered=is_steered)
        model = self._model
        self._caches = self._caches or self._empty_caches()
        programs = self._program(size)
        debugging.before_step()
        laid_out: Any = self.shapes.lay_out(chunks, size)
        follows = (laid_out[0] < 0).any()
        feed = Feed._make((*laid_out, self._choices()[0].ids if follows else self._no_tokens))

        parts = [logit_positions[at : at + num_rows] for at in range(0, len(logit_positions), num_rows)]
        readings = [self._reading(part, num_rows) for part in parts or [[]]]
        first_readings = [self._without_choice(each) for each in readings] if is_steered else readings
        if programs.whole_step:
            (reading,) = first_readings
            self._caches, read = programs.whole_step(
                self._caches, self._weights, bundle(feed, reading), feed.earlier, reading.history
            )
            reads = [read]
            last = read.choice.table
        else:
            last = self._through_layers(programs, feed)
            reads = [programs.read(without_blocks(model), last, each) for each in first_readings[: len(parts)]]
        steer = self._program(_Steered(num_rows)) if is_steered else None
        config = self._config

        @functools.cache
        def choices() -> list[Choice]:
            """The first call makes the masks, while the device works. By then the step before has ended."""
            if not steer:
                return [each.choice for each in reads]
            return [
                steer(read.logits, reading, steering_for(part, num_rows, config.padded_vocab_size))
                for read, reading, part in zip(reads, readings, parts, strict=True)
            ]

        def tokens() -> list[Token]:
            chosen = choices()
            last.block_until_ready()  # Or a long prompt would queue all its steps ahead of a cancellation.
            by_part = zip(reads, chosen, parts, strict=False)
            return [token for each in by_part for token in _tokens(*each, config.vocab_size)]

        self._choices = choices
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

    def _history(self, logit_positions: Sequence[LogitPosition], num_rows: int) -> jax.Array:
        sizes = num_rows, self.shapes.context, self._config.padded_vocab_size
        if any(each.sampling.penalises for each in logit_positions):
            return self._on_devices(history_for(logit_positions, *sizes))
        if num_rows not in self._no_history:
            self._no_history[num_rows] = self._on_devices(history_for([], *sizes))
        return self._no_history[num_rows]

    def _reading(self, logit_positions: Sequence[LogitPosition], num_rows: int) -> Reading:
        places: Any = np.zeros(num_rows, np.int32)
        places[: len(logit_positions)] = [each.place for each in logit_positions]
        settings: Any = settings_for(logit_positions, num_rows, self._config.vocab_size)
        return Reading(places, settings, self._history(logit_positions, num_rows))

    def _without_choice(self, reading: Reading) -> Reading:
        return self._reading([], len(reading.places))._replace(places=reading.places)

    def warm_up(self, done: Callable[[int], None]) -> None:
        """Compiles every program, so that no request will wait for the compiler, and runs the smallest on padding."""
        self.expect(*self.shapes.sizes, steered=True)
        try:
            _ = self._model
            for count, size in enumerate(self.shapes.sizes, 1):
                self._compiling[size].result()
                self._compiling[_Steered(self.shapes.rows(size))].result()
                done(count)
        finally:  # Or a process that has failed would compile the rest before it could exit.
            self._compiling = {key: each for key, each in self._compiling.items() if not each.cancel()}
        self.start([], self.shapes.sizes[0], [])()


def _tokens(read: Read, choice: Choice, logit_positions: Sequence[LogitPosition], vocab_size: int) -> list[Token]:
    table = np.asarray(choice.table)
    ids, logprobs, log_totals = table[:, :3].T
    top_ids = table[:, 3:-MAX_ALTERNATIVES].astype(int)
    top_logprobs = table[:, -MAX_ALTERNATIVES:]
    tokens = []
    for row, each in enumerate(logit_positions):
        request = each.request
        count = min(request.num_alternatives, vocab_size)
        top = dict(zip(top_ids[row, :count].tolist(), top_logprobs[row, :count].tolist(), strict=True))
        everything = np.asarray(read.logits)[row, :vocab_size] - log_totals[row] if request.distributions else None
        span = slice(each.place + 1 - each.num_pooled, each.place + 1)
        pooled = np.asarray(read.states)[0, span].sum(0, np.float32) if each.num_pooled else None
        tokens.append(Token(int(ids[row]), float(logprobs[row]), top, everything, pooled=pooled))
    return tokens


@functools.lru_cache(maxsize=16)
def _allocator(like: jax.ShapeDtypeStruct, zeroed: bool) -> Callable[[], jax.Array]:
    def allocate() -> jax.Array:
        return jnp.zeros(like.shape, like.dtype) if zeroed else native.call("allocate", like)

    return jax.jit(allocate, out_shardings=like.sharding)
