"""The few sizes that a step can have, and how the texts of a step are laid out in arrays of those sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from meshwright.kernels.attention.paged import PAGE_TOKENS, Paging, blocking_for
from meshwright.kernels.tuning import TUNING

MAX_BATCH = 256


class Chunk(NamedTuple):
    """The tokens of one text that a step feeds, from position `start`."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]


@dataclass(frozen=True)
class Shapes:
    platform: str
    max_batch: int
    context: int
    num_pages: int

    @property
    def sizes(self) -> tuple[int, ...]:
        tuning = TUNING[self.platform]
        return tuning.step_sizes + tuning.wide_step_sizes if self.max_batch > 64 else tuning.step_sizes

    def rows(self, size: int) -> int:
        """How many tokens of a step can be decoding, and how many logits are read at once."""
        return min(size, next(each for each in self.sizes if each >= max(16, self.max_batch)))

    def size_for(self, num_tokens: int, num_decoding: int) -> int:
        """The next size up, unless it is quicker to leave the end of a prompt for the next step."""
        above = next((each for each in self.sizes if each >= num_tokens), self.sizes[-1])
        below = max(each for each in self.sizes if each <= num_tokens)
        slack = TUNING[self.platform].step_slack
        return below if above - num_tokens > slack and below > num_decoding else above

    def lay_out(self, chunks: Sequence[Chunk], size: int) -> tuple[np.ndarray, Paging]:
        """The chunks' tokens end to end. Chunks of one token are cheapest at the front."""
        tile, span, _ = blocking_for(self.platform)
        tile, num_rows = min(tile, size), self.rows(size)
        tokens, positions = np.zeros((2, size), np.int32)
        lanes = np.full(size, -1, np.int32)
        table = np.zeros((min(size, self.max_batch), -(-self.context // span) * span // PAGE_TOKENS), np.int32)
        singles: Any = np.full((num_rows, 4), -1, np.int32)
        tiled: Any = np.full((size // tile + len(table), 4), -1, np.int32) if size > num_rows else None
        begin = num_tiled = 0
        for lane, (fed, start, pages) in enumerate(chunks):
            end, shift = begin + len(fed), start - begin
            tokens[begin:end], positions[begin:end], lanes[begin:end] = fed, range(start, end + shift), lane
            table[lane, : len(pages)] = pages
            if tiled is None or (len(fed) == 1 and begin < num_rows):
                singles[begin:end] = [(each, lane, each + shift, each + shift) for each in range(begin, end)]
            else:
                for index in range(begin // tile, (end - 1) // tile + 1):
                    first, last = max(begin, index * tile), min(end, (index + 1) * tile) - 1
                    tiled[num_tiled] = index, lane, first + shift, last + shift
                    num_tiled += 1
            begin = end
        arrays: Any = (positions, lanes, table, singles, tiled)
        return tokens, Paging(*arrays)
