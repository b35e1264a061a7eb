"""The spawned objects and open streams of one rank."""

from __future__ import annotations

import gc
from typing import Any, TypeVar

from raypar.errors import UsageError
from raypar.rank.stream import RankStream

T = TypeVar("T")


class SpawnedObjects:
    """This rank's instances and generators, by their keys."""

    def __init__(self) -> None:
        self._by_key: dict[str, Any] = {}
        self._has_garbage = False

    def add(self, key: str, value: T) -> T:
        self._by_key[key] = value
        return value

    def get(self, key: str) -> Any:
        if key not in self._by_key:
            raise UsageError(
                "This object or stream is gone: a restart ended it, or could not build it again. So does a rank's "
                "death, unless it is a stateful object or a stream on one that began after the last snapshot."
            )
        return self._by_key[key]

    def keys(self) -> frozenset[str]:
        return frozenset(self._by_key)

    def drop(self, key: str, collect: bool) -> None:
        """Let go of an object, or close a stream.

        Models are full of cycles, so only a full collection frees their memory. That can take 0.2 s.
        """
        if isinstance(self._by_key.get(key), RankStream):
            self._by_key.pop(key).close()
        elif self._by_key.pop(key, None) is not None:
            self._has_garbage = True
        if collect and self._has_garbage:
            self._has_garbage = False
            gc.collect()
