"""What one sequence holds of the cache, and how it shares that with the sequences that start alike.

Full attention keeps a page for every 16 tokens. A layer with a window gives its pages back as it leaves them behind. A
recurrent layer has one state, which sums up all tokens so far and cannot be wound back. So a prefix can be shared only
where a *snapshot* of the state was left: near the end of a prompt, and where two prompts were seen to part.
"""

import bisect
from collections.abc import Iterable, Sequence

from meshwright.engine.pages import Pools, page_key
from meshwright.engine.shapes import Chunk, Shapes
from meshwright.kernels.attention.paged import PAGE_TOKENS

_LEAST_SNAPSHOT_GAIN = 2 * PAGE_TOKENS  # A snapshot ends a step early, so it must save at least this many tokens.


class Holding:
    def __init__(self, tokens: Sequence[int], shapes: Shapes, adapter: int = 0) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self._adapter = adapter
        self._tokens = tokens
        self._shapes = shapes
        self._keys: list[bytes] = []
        self._clear()

    def _clear(self) -> None:
        self.num_computed = 0
        self._pages: list[int] = []
        self._window_pages: list[int] = []
        self._num_left_behind = 0  # Of the window's pages. Their entries stay in the list, and mean nothing.
        self._state: int | None = None
        self._snapshot: int | None = None  # If it has one, its next step reads that in place of its own state.
        self._snapshots_due: set[int] = set()  # After so many tokens.
        self._leader: tuple[Holding, int] | None = None  # Another that will leave a snapshot, and where.

    def _key(self, page: int) -> bytes:
        while len(self._keys) <= page:
            start = len(self._keys) * PAGE_TOKENS
            previous = self._keys[-1] if self._keys else self._adapter.to_bytes(32)
            self._keys.append(page_key(previous, self._tokens[start : start + PAGE_TOKENS]))
        return self._keys[page]

    def _first_seen_page(self, position: int) -> int:
        """By a token there, in a layer with a window."""
        return max(0, position - (self._shapes.window or 0) + 1) // PAGE_TOKENS

    def next_key(self, limit: int) -> bytes | None:
        """Of the page that is to be fed next, unless it is begun, or reaches past `limit` tokens."""
        page, offset = divmod(self.num_computed, PAGE_TOKENS)
        return self._key(page) if not offset and self.num_computed + PAGE_TOKENS <= limit else None

    def num_cached(self, pools: Pools, limit: int) -> int:
        """Of its first `limit` tokens, about how many it would not have to compute."""
        pages = range(limit // PAGE_TOKENS)
        return PAGE_TOKENS * next((page for page in pages if not pools.pages.has(self._key(page))), len(pages))

    def reuse(self, pools: Pools, limit: int) -> None:
        """Skips as far ahead as every kind of layer has in the cache, but not past `limit` tokens."""
        if self.next_key(limit) is None:
            return
        first = matched = usable = self.num_computed // PAGE_TOKENS
        last_lacking = -1  # Of the window's pages.
        while (matched + 1) * PAGE_TOKENS <= limit and pools.pages.has(key := self._key(matched)):
            if self._shapes.window and not pools.window_pages.has(key):
                last_lacking = matched
            matched += 1
            has_state = not self._shapes.is_recurrent or pools.states.has(key)
            if has_state and last_lacking < self._first_seen_page(matched * PAGE_TOKENS):
                usable = matched
        if usable > first:
            self._skip(pools, range(first, usable))
        self._plan_snapshot(matched * PAGE_TOKENS)

    def _skip(self, pools: Pools, pages: range) -> None:
        self.num_computed = pages.stop * PAGE_TOKENS
        own = slice(pages.start, pages.stop)
        pools.pages.release(self._pages[own])
        self._pages[own] = [pools.pages.share(self._key(page)) for page in pages]
        if self._shapes.window:
            self._leave_behind(pools)
            self._window_pages += [0] * (self._num_left_behind - len(self._window_pages))
            seen = slice(max(pages.start, self._num_left_behind), pages.stop)
            pools.window_pages.release(self._window_pages[seen])
            self._window_pages[seen] = [pools.window_pages.share(key) for key in self._keys[seen]]
        if self._shapes.is_recurrent:
            self._drop_snapshot(pools)
            self._snapshot = pools.states.share(self._key(pages.stop - 1))

    def _plan_snapshot(self, position: int) -> None:
        if self._shapes.is_recurrent and position >= self.num_computed + _LEAST_SNAPSHOT_GAIN:
            self._snapshots_due.add(position)

    def plan_snapshots(self, limit: int, others: Iterable[tuple["Holding", int]]) -> None:
        """On joining the `others`, each with its own limit. One of them may compute a common start for both."""
        if not self._shapes.is_recurrent:
            return
        self._plan_snapshot(limit // PAGE_TOKENS * PAGE_TOKENS)
        best = self.num_computed + _LEAST_SNAPSHOT_GAIN - 1
        for other, other_limit in others:
            common = self._common_tokens(other, min(limit, other_limit)) if other.num_computed < other_limit else 0
            if common > max(best, other.num_computed):
                self._leader, best = (other, common), common
        if self._leader:
            self._leader[0]._snapshots_due.add(best)

    def _common_tokens(self, other: "Holding", limit: int) -> int:
        pages = range(limit // PAGE_TOKENS)
        return PAGE_TOKENS * bisect.bisect(pages, False, key=lambda page: self._key(page) != other._key(page))

    @property
    def awaits_snapshot(self) -> bool:
        if self._leader and self.num_computed < self._leader[1] and self._leader[1] in self._leader[0]._due():
            return True
        self._leader = None
        return False

    def _due(self) -> list[int]:
        return [position for position in self._snapshots_due if position > self.num_computed]

    def most_in_one_step(self, wanted: int) -> int:
        return min([wanted, *(position - self.num_computed for position in self._due())])

    def _lacking(self, end: int) -> tuple[int, int, int]:
        """For the tokens up to `end`: of the window's pages, only what the next step may need."""
        soon = min(end, self.num_computed + self._shapes.sizes[-1]) if self._shapes.window else 0
        return (
            max(0, -(-end // PAGE_TOKENS) - len(self._pages)),
            max(0, -(-soon // PAGE_TOKENS) - len(self._window_pages)),
            int(self._shapes.is_recurrent and self._state is None),
        )

    def can_grow(self, pools: Pools, end: int, spare_pages: int = 0) -> bool:
        pages, window_pages, states = self._lacking(end)
        return (
            pages + spare_pages <= pools.pages.num_available
            and window_pages <= pools.window_pages.num_available
            and states <= pools.states.num_available
        )

    def grow(self, pools: Pools, end: int) -> None:
        pages, window_pages, states = self._lacking(end)
        self._pages += [pools.pages.take() for _ in range(pages)]
        self._window_pages += [pools.window_pages.take() for _ in range(window_pages)]
        if states:
            self._state = pools.states.take()

    def prepare_guess(self, pools: Pools, end: int) -> bool:
        """Makes room for tokens up to `end` that may be taken back, if there is any. A state is kept as it is now."""
        needs_state = self._shapes.is_recurrent and self._snapshot is None
        if not self.can_grow(pools, end) or (needs_state and not pools.states.num_available):
            return False
        self.grow(pools, end)
        if needs_state:
            self._snapshot, self._state = self._state, pools.states.take()
        return True

    def chunk(self, tokens: Sequence[int], start: int) -> Chunk:
        """A step may be queued before the one before it has ended. It then reads the state that this one writes."""
        own = -1 if self._state is None else self._state
        read = self._snapshot if self._snapshot is not None and start == self.num_computed else own if start else -1
        return Chunk(tokens, start, self._pages, self._window_pages, (read, own), self._adapter)

    def advance(self, pools: Pools, count: int) -> None:
        for page in range(self.num_computed // PAGE_TOKENS, (self.num_computed + count) // PAGE_TOKENS):
            pools.pages.publish(self._pages[page], self._key(page))
            if self._shapes.window:
                pools.window_pages.publish(self._window_pages[page], self._key(page))
        self.num_computed += count
        if self._shapes.window:
            self._leave_behind(pools)
        self._drop_snapshot(pools)
        if self.num_computed in self._snapshots_due:
            self._leave_snapshot(pools)

    def take_back(self, pools: Pools, num_right: int) -> None:
        """Ends a step that fed wrong tokens after so many. A state has seen those too, so all must be fed again."""
        if not self._shapes.is_recurrent:
            self.advance(pools, num_right)

    def _leave_behind(self, pools: Pools) -> None:
        first_seen = self._first_seen_page(self.num_computed)
        pools.window_pages.release(self._window_pages[self._num_left_behind : first_seen])
        self._num_left_behind = first_seen

    def _leave_snapshot(self, pools: Pools) -> None:
        """Nothing is copied: its state becomes the snapshot, and its next step writes another. That must be free."""
        key = self._key(self.num_computed // PAGE_TOKENS - 1)
        if pools.states.num_available and not pools.states.has(key):
            assert self._state is not None
            pools.states.publish(self._state, key)
            self._snapshot, self._state = self._state, pools.states.take()

    def _drop_snapshot(self, pools: Pools) -> None:
        if self._snapshot is not None:
            pools.states.release([self._snapshot])
            self._snapshot = None

    def release(self, pools: Pools) -> None:
        pools.pages.release(self._pages)
        pools.window_pages.release(self._window_pages[self._num_left_behind :])
        pools.states.release([] if self._state is None else [self._state])
        self._drop_snapshot(pools)
        self._clear()
