"""The few sizes that a step can have, and how the sequences of a step are laid out in arrays of those sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from meshwright.kernels.attention.paged import PAGE_TOKENS, Paging, blocking_for
from meshwright.kernels.tuning import TUNING
from meshwright.models.decoder.config import DecoderConfig
from meshwright.nn.sublayers import Keeps

MAX_BATCH = 256


class Chunk(NamedTuple):
    """The tokens of one sequence that a step feeds, from position `start`."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    window_pages: Sequence[int] = ()
    states: tuple[int, int] = (-1, -1)  # The recurrent state that it reads, if any, and the one that it writes.
    adapter: int = 0


@dataclass(frozen=True)
class Shapes:
    platform: str
    max_batch: int
    context: int
    num_pages: int
    window: int | None = None
    is_recurrent: bool = False
    has_adapters: bool = False

    @classmethod
    def of(
        cls, config: DecoderConfig, platform: str, max_batch: int, cache_tokens: int, has_adapters: bool = False
    ) -> Self:
        num_pages = -(-cache_tokens // PAGE_TOKENS)
        context = min(config.max_positions, num_pages * PAGE_TOKENS)  # One sequence always fits, so the oldest goes on.
        return cls(platform, max_batch, context, num_pages, config.window, config.is_recurrent, has_adapters)

    def cache_size(self, keeps: Keeps) -> int:
        """The pages or the states of a layer that keeps this. What running sequences leave over holds prefixes."""
        if keeps == "state":
            return self.max_batch + max(4, self.max_batch // 4)
        if keeps == "window" and self.window:
            return min(self.num_pages, (self.max_batch + 1) * ((self.window + self.sizes[-1]) // PAGE_TOKENS + 3))
        return self.num_pages

    @property
    def sizes(self) -> tuple[int, ...]:
        tuning = TUNING[self.platform]
        return tuning.step_sizes + tuning.wide_step_sizes if self.max_batch > 64 else tuning.step_sizes

    def rows(self, size: int) -> int:
        """How many tokens of a step can be decoding, and how many logits are read at once."""
        return min(size, next(each for each in self.sizes if each >= max(16, self.max_batch)))

    def size_above(self, num_tokens: int) -> int:
        return next((each for each in self.sizes if each >= num_tokens), self.sizes[-1])

    def size_for(self, num_tokens: int, num_decoding: int) -> int:
        """The next size up, unless it is quicker to leave the end of a prompt for the next step."""
        above = self.size_above(num_tokens)
        below = max(each for each in self.sizes if each <= num_tokens)
        slack = TUNING[self.platform].step_slack
        return below if above - num_tokens > slack and below > num_decoding else above

    def lay_out(self, chunks: Sequence[Chunk], size: int) -> tuple[np.ndarray, Paging]:
        """The chunks' tokens end to end. Chunks of one token are cheapest at the front."""
        tile, kv_block, _ = blocking_for(self.platform)
        tile = min(tile, size)
        num_rows = self.rows(size)
        tokens, positions = np.zeros((2, size), np.int32)
        slots = np.full(size, -1, np.int32)
        table = np.zeros((min(size, self.max_batch), -(-self.context // kv_block) * kv_block // PAGE_TOKENS), np.int32)
        singles: Any = np.full((num_rows, 4), -1, np.int32)
        tiled: Any = np.full((size // tile + len(table), 4), -1, np.int32) if size > num_rows else None
        window_table: Any = np.zeros_like(table) if self.window else None
        spans: Any = np.zeros((len(table), 4), np.int32) if self.is_recurrent else None
        adapters: Any = np.zeros(size, np.int32) if self.has_adapters else None
        begin = num_tiled = 0
        for slot, (chunk_tokens, start, pages, window_pages, states, adapter) in enumerate(chunks):
            end = begin + len(chunk_tokens)
            shift = start - begin
            tokens[begin:end] = chunk_tokens
            positions[begin:end] = range(start, end + shift)
            slots[begin:end] = slot
            table[slot, : len(pages)] = pages
            if self.window:
                window_table[slot, : len(window_pages)] = window_pages
            if self.is_recurrent:
                spans[slot] = begin, len(chunk_tokens), *states
            if adapter:
                adapters[begin:end] = adapter
            if tiled is None or (len(chunk_tokens) == 1 and begin < num_rows):
                singles[begin:end] = [(each, slot, each + shift, each + shift) for each in range(begin, end)]
            else:
                for index in range(begin // tile, (end - 1) // tile + 1):
                    first = max(begin, index * tile)
                    last = min(end, (index + 1) * tile) - 1
                    tiled[num_tiled] = index, slot, first + shift, last + shift
                    num_tiled += 1
            begin = end
        arrays: Any = (positions, slots, table, singles, tiled, window_table, spans, adapters)
        return tokens, Paging(*arrays)
