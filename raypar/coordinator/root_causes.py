"""The wording of failures: the cause, the rank and the remedy."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from raypar.comm.records import rank_list
from raypar.coordinator.diagnosis import Mismatch, Wait
from raypar.errors import CollectiveMismatch, RankDied, RankError, RankTimeout, RayparError
from raypar.layout.geometry import Geometry
from raypar.protocol.calls import Failure, RankInfo

RESTART = "world.restart() starts new processes and builds the spawned objects again."


class Cancelled(RayparError):
    """The call was stopped at its caller's wish, or because its caller vanished."""


class Wording:
    def __init__(self, layout: Geometry, infos: Sequence[RankInfo]) -> None:
        self._layout, self._infos = layout, infos
        self._axes = [axis for axis in ("tp", "cp", "dp", "pp", "ep") if getattr(layout, axis) > 1]

    def who(self, rank: int) -> str:
        info, coords = self._infos[rank], self._layout.coords(rank)
        return f"{rank} ({''.join(f'{axis}={getattr(coords, axis)}, ' for axis in self._axes)}node {info.node})"

    def raised(self, failures: Mapping[int, Failure]) -> RankError:
        """The first error, with the others attached. The caller unpickles their causes: that may import torch."""
        first, *others = (self._one(rank, failures[rank]) for rank in sorted(failures, key=lambda r: failures[r].at))
        message = str(first)
        for summary, ranks in fold((each.rank, failures[each.rank].summary) for each in others).items():
            message += f"\nAlso raised on {name_ranks(ranks)}: {textwrap.shorten(summary, 200)}"
        return RankError(message, **{**vars(first), "others": tuple(others)})

    def mismatch(self, found: Mismatch) -> CollectiveMismatch:
        sides = "".join(f"\n  {name_ranks(ranks)} {call}" for call, ranks in fold(found.calls.items()).items())
        return CollectiveMismatch(
            f"{found.headline}:{sides}\nAll ranks of a group must issue the same operations in the same order, with "
            f"matching sizes, dtypes and roots, within one call.{found.hint}",
            ranks=sorted(found.calls),
            calls=found.calls,
        )

    def waiting(self, wait: Wait, late: Sequence[int]) -> str:
        text = f"Rank {wait.rank} has waited {wait.seconds:.0f} s in {wait.record}"
        if not late:
            return f"{text}. All its peers have issued it, so the transport itself is slow or stuck."
        text += f" for {name_ranks(wait.missing)}"
        if sorted(wait.missing) != list(late):
            text += f", held up in turn by {name_ranks(late)}"
        return f"{text}."

    def timed_out(self, what: str, late: Sequence[int], stacks: Sequence[str], remedy: str) -> RankTimeout:
        shown = {rank: stacks[rank] for rank in late}
        message = f"Rank {self.who(late[0])} is late. {what}\n{folded_stacks(shown)}{remedy}"
        return RankTimeout(message, rank=late[0], missing=list(late), stacks=shown)

    def died(self, rank: int, error: Exception, output: Sequence[str]) -> RankDied:
        reason, info = ray_reason(str(error), output[-1] if output else ""), self._infos[rank]
        tail = [line for line in "".join(output).splitlines() if line.strip()][-20:]
        last = "Its last output:\n" + "\n".join(f"  {line[:1000]}" for line in tail) + "\n" if tail else ""
        message = f"Rank {self.who(rank)}, process {info.pid}, died: {reason}\n{last}{RESTART}"
        return RankDied(message, rank=rank, node=info.node, reason=reason)

    def lost(self, rank: int, why: str) -> str:
        return f"Rank {self.who(rank)} was lost: {why.rstrip('.')}. Its process was ended. {RESTART}"

    def ended(self, rank: int, why: str, cause: RayparError | None) -> RankDied:
        first = "" if cause is None else f"\nThe first cause: {str(cause).splitlines()[0]}"
        return RankDied(self.lost(rank, why) + first, rank=rank, node=self._infos[rank].node, reason=why)

    def _one(self, rank: int, failure: Failure) -> RankError:
        info = self._infos[rank]
        return RankError(
            f"Rank {self.who(rank)} raised {failure.summary}\n\n{failure.traceback.rstrip()}",
            rank=rank,
            coords=self._layout.coords(rank),
            node=info.node,
            traceback=failure.traceback,
            packed=failure.exception,
        )


def with_notes(error: RayparError, notes: Iterable[str]) -> RayparError:
    return type(error)("\n".join([str(error), *filter(None, notes)]), **vars(error))


def fold(texts: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    """Group ranks by equal text."""
    folded: defaultdict[str, list[int]] = defaultdict(list)
    for rank, text in sorted(texts):
        folded[text].append(rank)
    return folded


def folded_stacks(stacks: Mapping[int, str]) -> str:
    return "".join(
        f"{name_ranks(ranks).capitalize()}:\n{textwrap.indent(stack, '  ')}"
        for stack, ranks in fold(stacks.items()).items()
    )


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {rank_list(ranks)}"


def ray_reason(from_ray: str, stderr: str = "") -> str:
    if fatal := re.findall(r"Fatal Python error: (.+)|os\._exit (with status \d+)", stderr):
        return f"it crashed ({fatal[-1][0]})." if fatal[-1][0] else f"it exited {fatal[-1][1]}."
    if "low on memory" in from_ray:
        return f"Ray's memory monitor killed it, because its node ran low on memory. {textwrap.shorten(from_ray, 600)}"
    if "connection error code" in from_ray:
        return "it was killed, by SIGKILL or the kernel's out-of-memory killer (see dmesg), or it called os._exit."
    # Ray's first lines only identify the actor.
    return " ".join(line for line in from_ray.splitlines()[1:] if not line.startswith("\t")) or from_ray
