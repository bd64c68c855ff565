"""The places in a step at which something is read, and the arrays that tell the device what."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshwright.engine.request import GREEDY, MAX_BIASES, Request, Sampling
from meshwright.engine.sampling import Settings, Steering


class LogitPosition(NamedTuple):
    """A place in a step at which the next token is sampled, or a given one is scored."""

    place: int
    request: Request
    history: Sequence[int] = ()
    uniform: float = 0.0
    forced: int = -1
    mask: Callable[[], np.ndarray] | None = None  # To be called once the step before has ended.
    num_pooled: int = 0  # So many hidden states, up to this place, are summed.

    @property
    def sampling(self) -> Sampling:
        return self.request.sampling if self.forced < 0 else GREEDY

    @property
    def is_steered(self) -> bool:
        return self.forced < 0 and self.request.is_steered


def settings_for(positions: Sequence[LogitPosition], num_rows: int, vocab_size: int) -> np.ndarray:
    """The rows of a `Settings`."""
    settings = np.zeros((len(Settings._fields), num_rows), np.float32)
    unused = Settings(*settings)
    unused.top_p[:] = unused.repetition_penalty[:] = 1  # So that those rows ask for nothing.
    for row, each in enumerate(positions):
        how = each.sampling
        filters = min(how.temperature, 1e20), min(how.top_k, vocab_size), how.top_p, how.min_p
        choice = each.uniform, each.forced, each.request.num_alternatives, how.filter_first
        settings[:, row] = *filters, *choice, *how.penalties, len(each.request.prompt)
    return settings


def history_for(positions: Sequence[LogitPosition], num_rows: int, context: int, width: int) -> np.ndarray:
    """`width` is that of the logits, and so past every id."""
    history = np.full((num_rows, context), width, np.int32)
    for row, each in enumerate(positions):
        if each.sampling.penalises:
            history[row, : len(each.history)] = each.history
    return history


def steering_for(positions: Sequence[LogitPosition], num_rows: int, width: int) -> Steering:
    allowed = np.full((num_rows, width // 32), 2**32 - 1, np.uint32)
    biased = np.full((num_rows, MAX_BIASES), width, np.int32)
    biases = np.zeros((num_rows, MAX_BIASES), np.float32)
    for row, each in enumerate(positions):
        if each.mask:
            bits = each.mask()[: width // 32]
            allowed[row, : len(bits)] = bits
        if bias := each.request.logit_bias:
            biased[row, : len(bias)] = list(bias)
            biases[row, : len(bias)] = list(bias.values())
    arrays: Any = allowed, biased, biases
    return Steering(*arrays)
