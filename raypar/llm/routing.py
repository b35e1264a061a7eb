"""Which dp replica a request goes to: the one that has its prefix's pages, unless that has much more work."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence

BLOCK_TOKENS = 16
MOST_BLOCKS = 1 << 16  # That are remembered for each replica.
MOST_LOAD = (
    1.25  # For its prefix, a request goes to a replica that has so many times the fewest requests, and `SLACK` more.
)
SLACK = 2


class PrefixRouter:
    """Remembers which starts of sequences each replica has read."""

    def __init__(self, replicas: int) -> None:
        self._known: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(replicas)]

    def choose(self, tokens: Sequence[int], adapter: str, loads: Sequence[int], most: int) -> int:
        """Return a replica for these tokens, among those that have fewer than `most` requests."""
        if len(loads) == 1:
            return 0
        limit = min(most - 1, min(loads) * MOST_LOAD + SLACK)
        blocks = list(_blocks(tokens, adapter))

        def merit(replica: int) -> tuple[int, int]:
            known = self._known[replica]
            return next((at for at, block in enumerate(blocks) if block not in known), len(blocks)), -loads[replica]

        return max((replica for replica, load in enumerate(loads) if load <= limit), key=merit)

    def note(self, replica: int, tokens: Sequence[int], adapter: str) -> None:
        """Take note that a replica has read these tokens, or is about to."""
        if len(self._known) > 1:
            known = self._known[replica]
            for block in reversed(list(_blocks(tokens, adapter))):  # So that a prefix loses its end first.
                known[block] = None
                known.move_to_end(block)
            while len(known) > MOST_BLOCKS:
                known.popitem(last=False)


def _blocks(tokens: Sequence[int], adapter: str) -> Iterator[int]:
    """Hash each block of tokens, with all before it."""
    block = hash(adapter)
    for stop in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        yield (block := hash((block, *tokens[stop - BLOCK_TOKENS : stop])))
