"""Where each rank's time goes, and who holds the others up."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raypar.comm.usage import Times
from raypar.layout.geometry import Geometry
from raypar.protocol.commands import Vitals
from raypar.protocol.startup import RankInfo
from raypar.util.messages import amount_of_bytes, name_ranks, text_table
from raypar.world.display.picture import stats_picture
from raypar.world.stragglers import slow_ranks

MOST_ROWS = 32


class RankStats(NamedTuple):
    """One rank's row of `Stats`."""

    rank: int
    state: str
    computing: float
    waiting: Mapping[str, float]
    memory: int
    excess: float  # As a share of its peers' computing, if it is slow. Otherwise 0.


@dataclass(frozen=True)
class Stats:
    """What `world.stats()` returns. It prints as a table, and a notebook draws it.

    Each of `ranks` has `.rank`, `.state`, `.computing` in seconds, `.waiting` in seconds by axis, and `.memory` in bytes.
    `seconds` is the time in calls that the figures cover, and `pipeline_idle` the share of it in which a stage waits.
    If `nn.pipeline` trains a language model, there are `tokens_per_second`, and `mfu` if the devices' peak is known.
    """

    ranks: Sequence[RankStats]
    seconds: float
    pipeline_idle: float
    tokens_per_second: float | None
    mfu: float | None
    _name: str = field(compare=False)
    _layout: Geometry = field(compare=False)
    _infos: Sequence[RankInfo] = field(compare=False)

    @property
    def slow(self) -> list[int]:
        """The ranks that compute longer than their peers, and so hold them up."""
        return [rank.rank for rank in self.ranks if rank.excess]

    def __repr__(self) -> str:
        return self._text(MOST_ROWS)

    @property
    def _caption(self) -> str:
        return f"over {self.seconds:.1f} s of calls"

    def _shares(self) -> dict[str, list[float]]:
        """By the heading of a column, each rank's share of the time."""
        axes = sorted({axis for rank in self.ranks for axis in rank.waiting})
        columns = {"computing": [rank.computing for rank in self.ranks]}
        columns |= {f"waits: {axis}": [rank.waiting.get(axis, 0.0) for rank in self.ranks] for axis in axes}
        return {heading: [seconds / (self.seconds or 1.0) for seconds in column] for heading, column in columns.items()}

    def _text(self, most_rows: int) -> str:
        shares = self._shares()
        busiest = sorted(self.ranks, key=lambda stats: (-stats.excess, -stats.computing))[:most_rows]
        rows = [
            [
                str(stats.rank),
                stats.state,
                *(f"{column[stats.rank]:.0%}" if self.seconds else "-" for column in shares.values()),
                amount_of_bytes(stats.memory),
                "slow" if stats.excess else "",
            ]
            for stats in sorted(busiest)
        ]
        lines = [f"{self._name}: {self._layout}, {self._caption}"]
        lines.append(text_table(["rank", "state", *shares, "memory", ""], rows))
        if hidden := len(self.ranks) - len(rows):
            lines.append(f"... and {hidden:,} ranks that compute less")
        return "\n".join([*lines, *self._findings()])

    def _repr_svg_(self) -> str:
        vitals = [Vitals(rank.state, rank.memory) for rank in self.ranks]
        return stats_picture(
            self._name, self._layout, self._infos, self._caption, self._shares(), vitals, self.slow, self._findings()
        )

    def _findings(self) -> list[str]:
        """Say in sentences who is slow, and how long the stages are idle."""
        if not self.seconds:
            return ["No call has run yet."]
        found = "No rank holds the others up."
        if slow := self.slow:
            peers = "the other stages, which may have less work" if self._layout.pp == len(self.ranks) else "its peers"
            worst = max(self.ranks, key=lambda stats: stats.excess)
            found = (
                f"Slow: {name_ranks(slow)}. Rank {worst.rank}, on node {self._infos[worst.rank].node}, computes "
                f"{worst.excess:.0%} longer than {peers}."
            )
        lines = [found]
        if self._layout.pp > 1:
            lines.append(f"The pipeline's stages are idle {self.pipeline_idle:.0%} of the time.")
        if self.tokens_per_second:
            of_peak = f", at {self.mfu:.0%} of the devices' peak (MFU)" if self.mfu else ""
            lines.append(f"It trains on {self.tokens_per_second:,.0f} tokens a second{of_peak}.")
        return lines


def summarise(
    name: str,
    layout: Geometry,
    infos: Sequence[RankInfo],
    vitals: Mapping[int, Vitals],
    periods: Mapping[int, Sequence[Times]],
) -> Stats:
    """Make the stats of a world from its ranks' answers.

    `periods` has, for each rank that has answered, its times in the same periods.
    """
    totals = {rank: _total(period) for rank, period in periods.items()}
    seconds = max((total.in_calls for total in totals.values()), default=0.0)
    excesses = slow_ranks(layout, periods)
    ranks = []
    for rank in range(layout.world_size):
        state, memory, _ = vitals.get(rank, Vitals("dead"))
        total = totals.get(rank, Times(0.0, {}))
        ranks.append(RankStats(rank, state, total.computing, total.waiting, memory, excesses.get(rank, 0.0)))
    idle = 0.0
    if layout.pp > 1 and seconds:  # A stage that has returned before the last is idle too.
        idle = (
            statistics.fmean(total.waiting.get("pp", 0.0) + seconds - total.in_calls for total in totals.values())
            / seconds
        )
    tokens = sum(total.tokens for total in totals.values())
    at_peak = sum(total.at_peak for total in totals.values()) / layout.world_size
    rate, mfu = (amount / seconds if amount and seconds else None for amount in (tokens, at_peak))
    return Stats(ranks, seconds, min(idle, 1.0), rate, mfu, name, layout, infos)


def _total(periods: Sequence[Times]) -> Times:
    waiting: defaultdict[str, float] = defaultdict(float)
    for period in periods:
        for axis, seconds in period.waiting.items():
            waiting[axis] += seconds
    tokens, at_peak = sum(period.tokens for period in periods), sum(period.at_peak for period in periods)
    return Times(sum(period.in_calls for period in periods), dict(waiting), tokens, at_peak)
