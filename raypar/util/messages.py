"""Phrases that messages share, wherever they are made."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

RESTART = "world.restart() starts new processes and builds the spawned objects again."
HEALS = "The world replaces the rank, and restores its stateful objects."


def rank_list(ranks: Sequence[int]) -> str:
    """Format ranks as a list, with the middle of a long one left out."""
    if len(ranks) <= 8:
        return str(list(ranks))
    return f"[{ranks[0]}, {ranks[1]}, {ranks[2]}, ..., {ranks[-1]}] ({len(ranks)} ranks)"


def name_ranks(ranks: Sequence[int]) -> str:
    """Return "rank 3" or "ranks [0, 1]"."""
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {rank_list(ranks)}"


def fold(texts: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    """Group ranks by equal text."""
    folded: defaultdict[str, list[int]] = defaultdict(list)
    for rank, text in sorted(texts):
        folded[text].append(rank)
    return folded


def folded_stacks(stacks: Mapping[int, str]) -> str:
    """Format the stacks of many ranks, with each distinct one shown once."""
    return "".join(
        f"{name_ranks(ranks).capitalize()}:\n{textwrap.indent(stack, '  ')}"
        for stack, ranks in fold(stacks.items()).items()
    )


def amount_of_bytes(count: int) -> str:
    """Format a size in KiB, MiB or GiB."""
    if count < 2**20:
        return f"{count / 2**10:.0f} KiB"
    return f"{count / 2**30:.1f} GiB" if count >= 1000 * 2**20 else f"{count / 2**20:.0f} MiB"


def text_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format rows as aligned text. The first column is aligned to the left, and the others to the right."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
    return "\n".join("  ".join(cells).rstrip() for cells in aligned)


def headline(error: BaseException) -> str:
    """Return the first line of an error's message."""
    return str(error).partition("\n")[0]
