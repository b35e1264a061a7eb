"""Reading which ranks a magic is for."""

from __future__ import annotations

import re

from raypar.errors import UsageError
from raypar.layout.model import Layout
from raypar.layout.parser import parse_pairs


def select(text: str, layout: Layout) -> list[int]:
    """Return the ranks that `text` names: all if it is empty, else by numbers, as in `0,2-3`, or by coordinates, as in
    `pp=1`.
    """
    text = text.partition("#")[0].strip()
    if text in ("", "all"):
        return list(range(layout.world_size))
    if "=" in text:
        pairs = [(str(axis), index) for axis, index in parse_pairs(text)]
        if len(dict(pairs)) < len(pairs):
            raise UsageError(f"{text!r} names an axis twice. Give each one index, or list the ranks by number.")
        chosen = set(layout.ranks(**dict(pairs)))
    else:
        chosen = set()
        for word in re.split(r"[\s,]+", re.sub(r"\s*-\s*", "-", text).strip("[](), ")):
            if not (found := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)):
                raise UsageError(f"Cannot read {word[:40]!r} as ranks. Write 0, or 0,2-3, or coordinates such as pp=1.")
            first, last = int(found[1]), int(found[2] or found[1])
            layout.coords(last)
            chosen.update(range(first, last + 1))
    if not chosen:
        raise UsageError(f"No rank of {layout} is at {text!r}.")
    return sorted(chosen)
