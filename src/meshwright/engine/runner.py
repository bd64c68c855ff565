"""The device's side of the engine: holds the KV cache, feeds a step through the model, and reads tokens off it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.engine import programs
from meshwright.engine.request import GREEDY, Request, Sampling, Token
from meshwright.engine.sampling import Settings, choose, penalise
from meshwright.engine.shapes import Chunk, Shapes
from meshwright.errors import MeshwrightError
from meshwright.models.decoder.config import LayerSpec
from meshwright.models.decoder.model import Block, Decoder
from meshwright.parallel import debugging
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
        self._model = model
        self._ends = programs.without_blocks(model)
        self._config = model.config
        self._execution = execution
        self._num_spelled = num_spelled
        self._stages = {stage: model.config.layers[stage.start : stage.stop] for stage in programs.stages(model.config)}
        self._run_stage = programs.stage_program(execution.platform)
        self._caches: dict[range, list[Any]] = {}

    def clear(self) -> None:
        self._caches = {}

    def _empty_caches(self, specs: Sequence[LayerSpec]) -> list[Any]:
        caches = programs.abstract_caches(specs, self.shapes.num_pages, self._execution)
        return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype, device=each.sharding), caches)

    def _block(self, layer: int) -> Block:
        if isinstance(self._model.blocks, tuple):
            return self._model.blocks[layer]
        # A training run may hold its layers stacked, and has no room for a second copy of them all.
        return programs.layer_of(*self._model.stack_of(layer))

    def _feed(self, chunks: Sequence[Chunk], size: int) -> jax.Array:
        self._caches = self._caches or {stage: self._empty_caches(specs) for stage, specs in self._stages.items()}
        x, paging = programs.embed(self._ends, *self.shapes.lay_out(chunks, size), self._execution)
        for stage, specs in self._stages.items():
            blocks = [self._block(layer) for layer in stage]
            x, self._caches[stage] = self._run_stage(
                blocks, self._caches[stage], x, paging, self._ends.relative_embedding, specs, self._execution
            )
        return x

    def step(self, chunks: Sequence[Chunk], size: int, logit_positions: Sequence[LogitPosition]) -> list[Token]:
        debugging.before_step()
        x = self._feed(chunks, size)
        if not logit_positions:
            x.block_until_ready()  # Or a long prompt would queue all its steps ahead of a cancellation.
        num_rows = self.shapes.rows(size)
        queued = [
            self._read(x, logit_positions[at : at + num_rows], num_rows)
            for at in range(0, len(logit_positions), num_rows)
        ]
        return [token for fetch in queued for token in fetch()]

    def _read(self, x: jax.Array, logit_positions: Sequence[LogitPosition], num_rows: int) -> Callable[[], list[Token]]:
        """Queues the work, and gives the function that waits for it."""
        places = np.zeros(num_rows, np.int32)
        settings = np.zeros((len(Settings._fields), num_rows), np.float32)
        Settings(*settings).top_p[:] = 1  # So that the unused rows ask for no filter.
        for row, each in enumerate(logit_positions):
            places[row] = each.place
            how = each.sampling
            top_k = min(how.top_k, self._config.vocab_size)
            filters = min(how.temperature, 1e20), top_k, how.top_p, how.min_p
            settings[:, row] = *filters, each.uniform, each.forced, each.request.num_alternatives, how.filter_first
        logits = programs.read_logits(self._ends, x, places, self._execution)
        samples = bool(Settings(*settings).temperature.any())
        chosen = choose(logits, self._penalised(logits, logit_positions), settings, self._num_spelled, samples)
        whole = logits if any(each.request.distributions for each in logit_positions) else None

        def fetch() -> list[Token]:
            (ids, logprobs, log_totals, top_ids, top_logprobs), rows = jax.device_get((chosen, whole))
            if not np.isfinite(logprobs[: len(logit_positions)]).all():
                raise MeshwrightError(
                    "The model's output is not finite.", "Its weights are damaged; fetch or train them again."
                )
            tokens = []
            for row, (_, request, *_) in enumerate(logit_positions):
                count = min(request.num_alternatives, self._config.vocab_size)
                top = dict(zip(top_ids[row, :count].tolist(), top_logprobs[row, :count].tolist(), strict=True))
                everything = rows[row, : self._config.vocab_size] - log_totals[row] if request.distributions else None
                tokens.append(Token(int(ids[row]), float(logprobs[row]), top, everything))
            return tokens

        return fetch

    def _penalised(self, logits: jax.Array, logit_positions: Sequence[LogitPosition]) -> jax.Array:
        wanted = [
            (row, each) for row, each in enumerate(logit_positions) if each.sampling.penalties != GREEDY.penalties
        ]
        if not wanted:
            return logits
        history = np.full((len(logits), self.shapes.context), logits.shape[1], np.int32)
        prompt_lengths = np.zeros(len(logits), np.int32)
        penalties = np.tile(np.array(GREEDY.penalties, np.float32), (len(logits), 1))
        for row, each in wanted:
            history[row, : len(each.history)] = each.history
            prompt_lengths[row] = len(each.request.prompt)
            penalties[row] = each.sampling.penalties
        return penalise(logits, history, prompt_lengths, penalties)

    def warm_up(self, done: Callable[[int], None]) -> None:
        """Runs every program at every size, on padding, so that no request will wait for the compiler."""
        kinds = [GREEDY, Sampling(1), Sampling(0, presence_penalty=1), Sampling(1, presence_penalty=1)]
        for count, size in enumerate(self.shapes.sizes, 1):
            hidden = self._feed([], size)
            num_rows = self.shapes.rows(size)
            for sampling in kinds:
                self._read(hidden, [LogitPosition(0, Request([0], 1, sampling))], num_rows)()
            done(count)
