"""Packs examples into sequences of a fixed width.

A sequence is `seq_len + 1` unsigned 32-bit words. Each holds a token's id, a bit that says that an example
starts here, and a bit that says that the token is a target. Zeros pad the sequence.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from meshwright.data.text.examples import Example, Exchange, Passage, Tokens, size_of
from meshwright.text.blocks import LONG_CHARS
from meshwright.text.tokenizer import Tokenizer

AnyExample = TypeVar("AnyExample", bound=Example)

STARTS = np.uint32(1 << 31)
TRAINED = np.uint32(1 << 30)
ID_BITS = np.uint32((1 << 30) - 1)
_OPEN_SEQUENCES = 64
_BATCH_CHARS = 2**20
_BATCH_EXAMPLES = 4096


def unpack(sequences: np.ndarray) -> dict[str, np.ndarray]:
    """A model's inputs: no example sees another, each counts positions from 0, and none predicts the next."""
    starts = (sequences[..., :-1] & STARTS) != 0
    index = np.arange(starts.shape[-1], dtype=np.int32)
    ids = (sequences & ID_BITS).astype(np.int32)
    return {
        "tokens": ids[..., :-1],
        "targets": ids[..., 1:],
        "mask": ((sequences[..., 1:] & TRAINED) != 0).astype(np.float32),
        "segments": starts.cumsum(-1, dtype=np.int32),
        "positions": index - np.maximum.accumulate(np.where(starts, index, 0), axis=-1),
    }


def pack(pieces: Iterable[np.ndarray], width: int) -> Iterator[np.ndarray]:
    """Best fit among a few open sequences, so that memory does not grow with the data."""
    sequences = np.zeros((_OPEN_SEQUENCES, width), np.uint32)
    used = np.zeros(_OPEN_SEQUENCES, np.int64)
    for piece in pieces:
        if len(piece) == width:
            yield piece
            continue
        fits = used + len(piece) <= width
        best = np.where(fits, used, -1).argmax() if fits.any() else used.argmax()
        if not fits[best]:
            yield sequences[best].copy()
            sequences[best] = 0
            used[best] = 0
        sequences[best, used[best] : used[best] + len(piece)] = piece
        used[best] += len(piece)
    yield from sequences[used > 0]


def to_pieces(
    examples: Iterable[Example], tokenizer: Tokenizer, width: int, counts: Counter[str]
) -> Iterator[np.ndarray]:
    """Tokenises examples into flagged words, at most `width` of them a piece."""
    prefix = np.array(tokenizer.prefix, np.uint32)
    held = prefix
    for batch in batched(examples):
        encoded = iter(tokenizer.encode_passages([each for each in batch if isinstance(each, Passage)]))
        short = [each for each in batch if isinstance(each, Exchange) and len(each.text) <= LONG_CHARS]
        marked = iter(tokenizer.encode_marked([(each.text, each.replies) for each in short]))
        for example in batch:
            if isinstance(example, Exchange):
                counts["examples"] += 1
                tokens = next(marked) if len(example.text) <= LONG_CHARS else _opening_of(example, tokenizer, width)
                yield from _exchange(example, *tokens, tokenizer, width, counts)
                continue
            if isinstance(example, Tokens):
                counts["examples"] += 1
                words = np.array(example.ids, np.uint32) | TRAINED
                yield from (_started(words[start : start + width]) for start in range(0, len(words) - 1, width - 1))
                continue
            ids = next(encoded)
            if example.opens:
                counts["examples"] += 1
                held = prefix[:0]
                ids = tokenizer.with_prefix(ids)
            held = np.concatenate(
                [held, np.array(ids + ([tokenizer.eos] if example.closes else []), np.uint32) | TRAINED]
            )
            # A long document goes on in the next sequence, from the token that was this sequence's last target.
            while len(held) > width:
                yield _started(held[:width])
                held = held[width - 1 - len(prefix) :]
                held[: len(prefix)] = prefix
                held[len(prefix)] &= ID_BITS
            if example.closes and len(held) > 1:
                yield _started(held)


def _opening_of(example: Exchange, tokenizer: Tokenizer, width: int) -> tuple[list[int], np.ndarray]:
    """Enough of a long example's tokens to fill a sequence. If a reply is left over, one more token stands for it."""
    ids: list[int] = []
    marks: list[bool] = []
    for block_ids, block_marks in tokenizer.encode_in_blocks(example.text, example.replies):
        if len(ids) > width:
            num_read = int(np.count_nonzero(np.diff(marks, prepend=False) & marks))
            return [*ids, tokenizer.eos], np.array([*marks, num_read < len(example.replies)])
        ids += block_ids
        marks += block_marks.tolist()
    return ids, np.array(marks)


def _exchange(
    example: Exchange,
    ids: list[int],
    marked: np.ndarray,
    tokenizer: Tokenizer,
    width: int,
    counts: Counter[str],
) -> Iterator[np.ndarray]:
    if not example.is_chat:
        ending = [] if ids[-1:] == [tokenizer.eos] and marked[-1] else [tokenizer.eos]
        whole = tokenizer.with_prefix(ids)
        marked = np.concatenate([np.zeros(len(whole) - len(ids), bool), marked, np.ones(len(ending), bool)])
        ids = whole + ending
    counts["chats"] += example.is_chat
    counts["longest_exchange"] = max(counts["longest_exchange"], len(ids))
    kept = np.flatnonzero(marked[1:width])
    if not kept.size:
        counts["cut_before_reply" if marked[width:].any() else "without_reply"] += 1
        return
    counts["cut_in_reply"] += bool(marked[width:].any())
    length = kept[-1] + 2  # What follows the last target teaches nothing.
    yield _started(np.array(ids[:length], np.uint32) | marked[:length] * TRAINED)


def _started(words: np.ndarray) -> np.ndarray:
    piece = words.copy()
    piece[0] = piece[0] & ID_BITS | STARTS
    return piece


def batched(examples: Iterable[AnyExample]) -> Iterator[list[AnyExample]]:
    batch = []
    size = 0
    for example in examples:
        batch.append(example)
        size += size_of(example)
        if size >= _BATCH_CHARS or len(batch) >= _BATCH_EXAMPLES:
            yield batch
            batch = []
            size = 0
    yield batch
