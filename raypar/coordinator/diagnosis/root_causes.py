"""The wording of failures: the cause, the rank and the remedy."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from raypar.coordinator.diagnosis.mismatches import Mismatch
from raypar.coordinator.diagnosis.wait_graph import Wait
from raypar.errors import CollectiveMismatch, RankDied, RankError, RankTimeout, RayparError
from raypar.layout.geometry import Geometry
from raypar.protocol.commands import Failure
from raypar.protocol.startup import RankInfo
from raypar.rpc.actors import ray_reason
from raypar.util.messages import RESTART, fold, folded_stacks, headline, name_ranks

E = TypeVar("E", bound=RayparError)
LAST_LINES = 20
_CRASH_NOISE = re.compile(r"logging\.cc:|@ +0x|^Extension modules|^raypar:[ {]")


class RootCauses:
    """Makes the errors that callers get."""

    def __init__(self, layout: Geometry, infos: Sequence[RankInfo], after_death: str = RESTART) -> None:
        self._after_death = after_death
        self._layout = layout
        self._infos = infos
        self._axes = [axis for axis in ("tp", "cp", "dp", "pp", "ep") if getattr(layout, axis) > 1]

    def who(self, rank: int) -> str:
        """Name a rank with its coordinates and its node."""
        info = self._infos[rank]
        coords = self._layout.coords(rank)
        return f"{rank} ({''.join(f'{axis}={getattr(coords, axis)}, ' for axis in self._axes)}node {info.node})"

    def raised(self, failures: Mapping[int, Failure]) -> RankError:
        """Make the error of the rank that raised first, with the others attached.

        The caller unpickles their causes, since that may import torch.
        """
        first, *others = (self._one(rank, failures[rank]) for rank in sorted(failures, key=lambda r: failures[r].at))
        message = str(first)
        for summary, ranks in fold((other.rank, failures[other.rank].summary) for other in others).items():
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

    def timed_out(self, what: str, stacks: Mapping[int, str], remedy: str) -> RankTimeout:
        """Make the error for ranks that are late. `stacks` has theirs."""
        late = list(stacks)
        message = f"Rank {self.who(late[0])} is late. {what}\n{folded_stacks(stacks)}{remedy}"
        return RankTimeout(message, rank=late[0], missing=late, stacks=dict(stacks))

    def died(self, rank: int, error: Exception, output: Sequence[str]) -> RankDied:
        """Make the error for a rank whose process has ended.

        `output` is the end of its standard output and then of its standard error, if its node could be reached.
        """
        info = self._infos[rank]
        reason = _crash_reason(output[-1] if output else "") or ray_reason(str(error))
        lines = "".join(output).splitlines()
        tail = [line for line in lines if line.strip() and not _CRASH_NOISE.search(line)][-LAST_LINES:]
        last = "Its last output:\n" + "\n".join(f"  {line[:1000]}" for line in tail) + "\n" if tail else ""
        message = f"Rank {self.who(rank)}, process {info.pid}, died: {reason}\n{last}{self._after_death}"
        return RankDied(message, rank=rank, node=info.node, reason=reason)

    def describe_loss(self, rank: int, why: str) -> str:
        return f"Rank {self.who(rank)} was lost: {why.rstrip('.')}. Its process was ended. {self._after_death}"

    def given_up(self, rank: int, why: str, root_cause: RayparError | None) -> RankDied:
        """Make the error for a rank that raypar has killed, because it could not go on."""
        first = "" if root_cause is None else f"\nThe first cause: {headline(root_cause)}"
        return RankDied(self.describe_loss(rank, why) + first, rank=rank, node=self._infos[rank].node, reason=why)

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


def with_notes(error: E, notes: Iterable[str]) -> E:
    """Return the same error with more lines in its message."""
    return type(error)("\n".join([str(error), *filter(None, notes)]), **vars(error))


def describe_wait(wait: Wait, laggards: Sequence[int]) -> str:
    """Say which rank waits in what, and for whom."""
    text = f"Rank {wait.rank} has waited {wait.seconds:.0f} s in {wait.record}"
    if not laggards:
        return f"{text}. All its peers have issued it, so the transport itself is slow or stuck."
    text += f" for {name_ranks(wait.missing)}"
    if wait.missing != list(laggards):
        text += f", held up in turn by {name_ranks(laggards)}"
    return f"{text}."


def _crash_reason(stderr: str) -> str | None:
    """Read from a dead rank's standard error how it ended, if that shows."""
    found = re.findall(r"Fatal Python error: (.+)|os\._exit (with status \d+)", stderr)
    if not found:
        return None
    crash, status = found[-1]
    return f"it crashed ({crash})." if crash else f"it exited {status}."
