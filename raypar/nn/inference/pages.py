"""Which pages of the key-value cache are in use, and which hold a prefix that another request could share."""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence

PAGE_TOKENS = 8
FLASH_PAGE_TOKENS = 256  # FlashAttention takes no smaller page.


def key_after(previous: bytes, tokens: array[int]) -> bytes:
    """Return the key of a full page, from the key of the page before it.

    The key of a full page stands for its own tokens and all before them.
    """
    return hashlib.blake2b(previous + tokens.tobytes(), digest_size=16).digest()


class PageAllocator:
    """Hands out the cache's pages, and lets requests with the same prefix share them.

    A full page that nobody uses keeps its contents until its room is needed.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._untouched = 0  # The pages from this one on have never been used, so on a CPU they take no memory yet.
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # Unused and full, the longest unused first.
        self._users: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.count - len(self._users)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def find(self, key: bytes) -> int | None:
        """The page with this key, if it is here."""
        return self._by_key.get(key)

    def has_room(self, shared: Sequence[int], more: int) -> bool:
        """Whether a request can have these pages, and `more` new ones."""
        return more + sum(page in self._idle for page in shared) <= self.free

    def share(self, pages: Sequence[int]) -> None:
        """Count one more user of each of these pages."""
        for page in pages:
            self._idle.pop(page, None)
        self._users.update(pages)

    def take(self) -> int:
        """Return a new page. One must be free."""
        self._users[page := self._new()] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a page that has just been filled to later requests with the same prefix."""
        if key not in self._by_key:
            self._by_key[key] = page
            self._keys[page] = key

    def release(self, pages: Sequence[int]) -> None:
        """Give up one request's use of these pages."""
        for page in reversed(pages):  # So that a prefix loses its end first.
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._empty.append(page)

    def _new(self) -> int:
        """Take an empty page, or else evict the prefix that has been unused for longest."""
        if self._empty:
            return self._empty.pop()
        if self._untouched < self.count:
            self._untouched += 1
            return self._untouched - 1
        page, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(page)]
        return page
