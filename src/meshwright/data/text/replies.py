"""Packs prompts with their replies into rows, so that a prompt is computed once for all the replies in its row.

A row holds each token once. Attention needs every reply straight after its own prompt, so it sees the row *spread* out,
with the prompt repeated. Everything else in a model works on one token at a time, and never sees the repeats.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from meshwright.data.text.packing import ID_BITS, TRAINED

_ROW_MULTIPLE = 128  # A TPU's fused attention needs this.
_LEAST_ROW = 256
_OPEN_ROWS = 16


class Group(NamedTuple):
    """Sequences, as the words of `packing`, that begin with the same prompt."""

    sequences: Sequence[np.ndarray]
    values: Mapping[str, Sequence[float]]  # Numbers that go with each sequence, such as its advantage.


@dataclass(frozen=True)
class RowShape:
    width: int
    spread: int  # How many times as wide a row may be when it is spread out. With 1, no prompt is shared.

    @classmethod
    def holding(cls, num_tokens: int, spread: int, num_in_a_step: int) -> Self:
        """Wide enough to be quick, unless a whole step has fewer tokens than that."""
        width = max(num_tokens, min(_LEAST_ROW, num_tokens * num_in_a_step))
        return cls(-(-width // _ROW_MULTIPLE) * _ROW_MULTIPLE, spread)

    @property
    def num_slots(self) -> int:
        """The most replies in a row."""
        return min(128, self.width // 4)

    def blank(self, num_rows: int, values: Sequence[str]) -> dict[str, np.ndarray]:
        """`slots` gives each token its reply, or -1. `filled` and the `values` are by slot."""
        by_token = ("tokens", "targets", "positions", "places")
        spread = np.zeros((num_rows, self.spread * self.width), np.int32)
        return {
            **{name: np.zeros((num_rows, self.width), np.int32) for name in by_token},
            "mask": np.zeros((num_rows, self.width), np.float32),
            "slots": np.full((num_rows, self.width), -1, np.int32),
            "sources": spread,
            # Each token of padding is a segment of its own, which costs attention least.
            "segments": spread + np.arange(spread.shape[1], dtype=np.int32),
            **{name: np.zeros((num_rows, self.num_slots), np.float32) for name in ("filled", *values)},
        }


def prompt_length(sequence: np.ndarray) -> int:
    return int(np.flatnonzero(sequence & TRAINED)[0])


def num_shared(sequences: Sequence[np.ndarray]) -> int:
    """The prompt's last token is not among them, as its target differs from reply to reply."""
    length = min(map(prompt_length, sequences)) - 1
    differs = np.any([each[:length] != sequences[0][:length] for each in sequences], axis=0)
    return int(differs.argmax()) if differs.any() else length


def packed_length(sequences: Sequence[np.ndarray], shares: bool) -> int:
    repeats = num_shared(sequences) * (len(sequences) - 1) if shares else 0
    return sum(len(each) - 1 for each in sequences) - repeats


@dataclass
class _PackedRow:
    length: int = 0
    spread_length: int = 0
    replies: list[tuple[int, int]] = field(default_factory=list)  # Each by its group, and its number in that.
    groups: set[int] = field(default_factory=set)


def pack_groups(
    groups: Sequence[Group], shape: RowShape, values: Sequence[str], together: bool, num_rows: int | None = None
) -> dict[str, np.ndarray]:
    """With `together`, a group lies in consecutive slots of one row. Blank rows fill the batch up to `num_rows`."""
    shared = [num_shared(each.sequences) if shape.spread > 1 else 0 for each in groups]
    rows = _assign(groups, shared, shape, together)
    batch = shape.blank(num_rows or len(rows), values)
    for index, row in enumerate(rows):
        _fill({name: array[index] for name, array in batch.items()}, row, groups, shared)
    return batch


def _assign(groups: Sequence[Group], shared: Sequence[int], shape: RowShape, together: bool) -> list[_PackedRow]:
    """The longest first, each into the first row with room. Rows that hold its prompt already are tried first."""
    rows: list[_PackedRow] = []
    for group in sorted(range(len(groups)), key=lambda each: -sum(map(len, groups[each].sequences))):
        lengths = [len(each) - 1 for each in groups[group].sequences]
        numbers = list(range(len(lengths)))
        for unit in [numbers] if together else [[each] for each in sorted(numbers, key=lambda each: -lengths[each])]:
            spread_length = sum(lengths[each] for each in unit)
            for row in (*sorted(rows[-_OPEN_ROWS:], key=lambda each: group not in each.groups), _PackedRow()):
                length = spread_length - shared[group] * (len(unit) - (group not in row.groups))
                if (
                    row.length + length <= shape.width
                    and row.spread_length + spread_length <= shape.spread * shape.width
                    and len(row.replies) + len(unit) <= shape.num_slots
                ):
                    break
            else:
                raise AssertionError("A row is chosen to be as wide as the longest example.")
            if not row.replies:
                rows.append(row)
            row.length += length
            row.spread_length += spread_length
            row.replies += [(group, each) for each in unit]
            row.groups.add(group)
    return rows


def _fill(arrays: Mapping[str, np.ndarray], row: _PackedRow, groups: Sequence[Group], shared: Sequence[int]) -> None:
    prompts: dict[int, np.ndarray] = {}  # Where each group's shared tokens lie.
    end = spread_end = 0
    for slot, (group, number) in enumerate(row.replies):
        words = groups[group].sequences[number]
        prompt = prompts.get(group, np.arange(0))
        new = np.arange(len(prompt), len(words) - 1)  # The positions that the row does not yet hold.
        own = end + np.arange(len(new))
        prompts.setdefault(group, own[: shared[group]])
        arrays["tokens"][own] = words[new] & ID_BITS
        arrays["targets"][own] = words[new + 1] & ID_BITS
        arrays["mask"][own] = (words[new + 1] & TRAINED) != 0
        arrays["positions"][own] = new
        arrays["slots"][own] = np.where(arrays["mask"][own], slot, -1)
        arrays["places"][own] = spread_end + new

        spread = slice(spread_end, spread_end + len(words) - 1)
        arrays["sources"][spread] = np.concatenate([prompt, own])
        arrays["segments"][spread] = spread_end
        arrays["filled"][slot] = 1
        for name, values in groups[group].values.items():
            arrays[name][slot] = values[number]
        end += len(new)
        spread_end = spread.stop
