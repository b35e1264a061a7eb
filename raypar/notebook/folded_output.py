"""Several ranks' lines as one text, with equal lines folded together and floods cut."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

KEPT_LINES = 100  # Of a rank's first, and as many of its last.
MOST_LINES = 600  # Of all ranks.
LONGEST_LINE = 2000
_CURSOR_MOVES = re.compile(r"\x1b\[[0-9;?]*[A-HJKhl]")


class Lines:
    """What one rank has written. A carriage return starts its line again, as progress bars expect."""

    def __init__(self) -> None:
        self._first: list[bytes] = []
        self._last: deque[bytes] = deque(maxlen=KEPT_LINES)
        self._count = 0
        self._open: dict[int, bytes] = {}  # By file descriptor.

    def add(self, number: int, data: bytes) -> None:
        *whole, rest = (self._open.pop(number, b"") + data).split(b"\n")
        room = KEPT_LINES - len(self._first)
        self._first += map(_latest, whole[:room])
        self._last += map(_latest, whole[room:][-KEPT_LINES:])
        self._count += len(whole)
        if rest:
            self._open[number] = _latest(rest) + b"\r" * rest.endswith(b"\r")

    def end_line(self, number: int) -> None:
        if number in self._open:
            self.add(number, b"\n")

    def shown(self) -> list[str]:
        cut = self._count - len(self._first) - len(self._last)
        notice = [f"... {cut:,} lines are cut here; Ray's log folder has them all ...".encode()] if cut else []
        return [_text(line) for line in (*self._first, *notice, *self._last, *self._open.values())]


@dataclass(eq=False)
class _FoldedLine:
    text: str
    ranks: list[int] = field(default_factory=list)


def folded(by_rank: Mapping[int, Sequence[str]]) -> str:
    """Join the ranks' lines into one text.

    Each rank's own order is kept. Between the lines that they share, the ranks' own take turns.
    """
    alike = defaultdict(list)
    for rank, lines in sorted(by_rank.items()):
        alike[tuple(lines)].append(rank)
    entries: list[_FoldedLine] = []
    for lines, ranks in alike.items():
        entries = _merged(entries, lines, ranks)
    if len(entries) > MOST_LINES:
        notice = _FoldedLine(f"... {len(entries) - MOST_LINES:,} lines are cut here; Ray's log folder has them all ...")
        entries = [*entries[: MOST_LINES // 2], notice, *entries[-MOST_LINES // 2 :]]
    tags = [f"[{label(entry.ranks)}]" if entry.ranks else "" for entry in entries]
    width = min(16, max(map(len, tags), default=0))
    return "\n".join(f"{tag:{width}} {entry.text}".rstrip() for tag, entry in zip(tags, entries, strict=True))


def label(ranks: Iterable[int]) -> str:
    """
    >>> label([2]), label([0, 1, 2, 3, 6]), label(range(0, 64, 8))
    ('rank 2', 'ranks 0-3, 6', 'ranks 0, 8, ..., 56')
    """
    ordered = sorted(ranks)
    if len(ordered) > 4 and len(steps := {b - a for a, b in itertools.pairwise(ordered)}) == 1 and steps != {1}:
        return f"ranks {ordered[0]}, {ordered[1]}, ..., {ordered[-1]}"
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    listed = ", ".join(words) if len(words) <= 6 else f"{', '.join(words[:4])} and others, {len(ordered)} in all"
    return f"rank{'s' * (len(ordered) > 1)} {listed}"


def _merged(entries: list[_FoldedLine], lines: Sequence[str], ranks: list[int]) -> list[_FoldedLine]:
    """Fold more ranks' lines into those so far."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for index, entry in enumerate(entries):
        places[entry.text].append(index)
    merged: list[_FoldedLine] = []
    own: list[_FoldedLine] = []
    done = 0
    for line in lines:
        later = places[line]
        while later and later[0] < done:
            later.popleft()
        if later:
            index = later.popleft()
            entries[index].ranks += ranks
            merged = [*merged, *_in_turns(entries[done:index] + own), entries[index]]
            own = []
            done = index + 1
        else:
            own.append(_FoldedLine(line, list(ranks)))
    return merged + _in_turns(entries[done:] + own)


def _in_turns(entries: list[_FoldedLine]) -> list[_FoldedLine]:
    """Sort lines by how far their ranks have come. That keeps every rank's order."""
    reached = Counter[int]()
    turns = {}
    for entry in entries:
        turns[entry] = max(reached[rank] for rank in entry.ranks) + 1
        dict.update(reached, dict.fromkeys(entry.ranks, turns[entry]))
    return sorted(entries, key=turns.__getitem__)


def _latest(line: bytes) -> bytes:
    """Return what is left of a line after its last carriage return."""
    return line.rstrip(b"\r").rpartition(b"\r")[2][: 4 * LONGEST_LINE + 4]


def _text(line: bytes) -> str:
    text = _CURSOR_MOVES.sub("", line.rstrip(b"\r").decode(errors="replace"))
    return text if len(text) <= LONGEST_LINE else f"{text[:LONGEST_LINE]} ... the rest of this line is cut"
