"""Hands out the cache's pages and states, and remembers what they hold, so that sequences can share their start."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Sequence

import numpy as np

from meshwright.engine.shapes import Shapes


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by its tokens and all before them."""
    return hashlib.sha256(previous + np.array(tokens, np.int32).tobytes()).digest()


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self._users: Counter[int] = Counter()
        self._idle = OrderedDict.fromkeys(range(num_pages))  # In the order in which they are given up.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return len(self._idle)

    def take(self) -> int:
        page, _ = self._idle.popitem(last=False)
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]
        self._users[page] = 1
        return page

    def has(self, key: bytes) -> bool:
        return key in self._page_of

    def share(self, key: bytes) -> int:
        page = self._page_of[key]
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """The page is full, and will not be written again."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A sequence's end is of no use without its start, so it goes first.
            self._users[page] -= 1
            if not self._users[page]:
                self._idle[page] = None
                self._idle.move_to_end(page, last=page in self._key_of)


class Pools:
    """The layers that keep the same of a sequence share a pool: an entry stands for that place in each one's cache."""

    def __init__(self, shapes: Shapes) -> None:
        self.pages = PagePool(shapes.num_pages)
        self.window_pages = PagePool(shapes.cache_size("window") if shapes.window else 0)
        self.states = PagePool(shapes.cache_size("state") if shapes.is_recurrent else 0)
