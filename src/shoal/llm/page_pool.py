"""`PagePool`: counts the users of a cache's pages, and remembers what the unused ones still hold."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple


class PageKey(NamedTuple):
    """What a page holds: the results for `tokens`, after the earlier tokens that `prefix` is a hash of."""

    prefix: bytes
    tokens: tuple[int, ...]


class PagePool:
    """A pool of KV pages, or of slots for recurrent state.

    A page that is published under a key can be found and shared. When its last user releases it, it stays
    cached until its room is needed, and the least recently used goes first.

    The system gives a page memory only when it is first written, and the lowest free page is taken first.
    Pages from `retained` up are taken only when no cached page is left, so the prefix cache alone never
    makes the pool take more memory than that.
    """

    def __init__(self, size: int, retained: int) -> None:
        self.size, self._retained = size, retained
        self._free = list(range(size))
        self._users = [0] * size
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._keys: dict[int, PageKey] = {}
        self._index: dict[bytes, dict[tuple[int, ...], int]] = {}

    @property
    def cached(self) -> int:
        """The number of pages that have contents and no user."""
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def take(self) -> int:
        """Take a page to write to. One must be available."""
        if self._cached and (not self._free or self._free[0] >= self._retained):
            self._unpublish(page := self._cached.popitem(last=False)[0])
        else:
            page = heapq.heappop(self._free)
            self._retained = max(self._retained, page + 1)
        self._users[page] = 1
        return page

    def share(self, page: int) -> int:
        """Become another user of a page, and return it."""
        self._cached.pop(page, None)
        self._users[page] += 1
        return page

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._keys:
            self._cached[page] = None
        else:
            heapq.heappush(self._free, page)

    def publish(self, page: int, key: PageKey) -> None:
        """Say what a page in use holds now. If another page holds the same, lookups find that one."""
        if key.tokens not in self._index.get(key.prefix, ()):
            self._unpublish(page)
            self._keys[page] = key
            self._index.setdefault(key.prefix, {})[key.tokens] = page

    def is_private(self, page: int) -> bool:
        """Whether a page's one user may overwrite it."""
        return self._users[page] == 1 and page not in self._keys

    def following(self, prefix: bytes) -> Mapping[tuple[int, ...], int]:
        """The published pages that come after a prefix, by their tokens."""
        return self._index.get(prefix, {})

    def best_match(self, key: PageKey) -> tuple[int, int]:
        """The most tokens at the start of `key` that a published page begins with, and that page."""
        pages = self.following(key.prefix)
        if (page := pages.get(key.tokens)) is not None:
            return len(key.tokens), page
        rivals = ((tokens, page) for tokens, page in pages.items() if tokens[0] == key.tokens[0])
        return max(((_common_length(tokens, key.tokens), page) for tokens, page in rivals), default=(0, -1))

    def _unpublish(self, page: int) -> None:
        if key := self._keys.pop(page, None):
            del self._index[key.prefix][key.tokens]
            if not self._index[key.prefix]:
                del self._index[key.prefix]


def _common_length(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    return next((position for position, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))
