"""What the ranks have reported, each thing once, and who is told of it."""

from __future__ import annotations

import json
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

from raypar.protocol.calls import REPORT, Output
from raypar.world.display.curves import LiveCurves, curves
from raypar.world.display.echo import Sink

MOST_REPORTS = 100_000


class Report(dict[str, Any]):
    """The metrics of one `raypar.report`, by name. It also has the `.rank` that sent it, and the `.time` when it came."""

    rank: int
    time: float


OnReport = Callable[[Report], Any]


class Reports(Sequence[Report]):
    """The last 100,000 reports of this process's calls, from the oldest. A notebook draws them, and keeps drawing."""

    def __init__(self) -> None:
        self.on_report: OnReport | None = None
        self._kept: deque[Report] = deque(maxlen=MOST_REPORTS)
        self._shown: LiveCurves | None = None

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Report]:
        return iter(self._kept.copy())

    @overload
    def __getitem__(self, at: int) -> Report: ...
    @overload
    def __getitem__(self, at: slice) -> list[Report]: ...
    def __getitem__(self, at: int | slice) -> Report | list[Report]:
        return list(self)[at] if isinstance(at, slice) else self._kept[at]

    def __repr__(self) -> str:
        return f"<{len(self)} reports{f', the last {self[-1]}' if self else ''}>"

    def clear(self) -> None:
        """Forget them all, as before a new run."""
        self._kept.clear()

    def _repr_svg_(self) -> str:
        return curves(self)

    def _ipython_display_(self) -> None:
        self._shown = LiveCurves(self)

    def _add(self, report: Report) -> None:
        self._kept.append(report)
        if self._shown is not None:
            self._shown.redraw_soon()
        if self.on_report is not None:
            self.on_report(report)
        elif _is_in_trial():
            sys.modules["ray.tune"].report(dict(report))


class ReportFilter:
    """Takes the reports out of one job's output, over all the times that it is run."""

    def __init__(self, reports: Reports, sink: Sink) -> None:
        self._reports = reports
        self.show, self.flush, self._write = sink.show, sink.flush, sink.write
        self._sent: Counter[tuple[int, int]] = Counter()  # By rank and the hash of the names, in this run of the job.
        self._taken: Counter[tuple[int, int]] = Counter()  # The most in any run.
        self._seen: set[int] = set()

    def begin_run(self) -> None:
        self._sent.clear()

    def write(self, rank: int, output: Output) -> None:
        self._write(rank, [part for part in output if part[0] != REPORT])
        for data in (data for number, data in output if number == REPORT):
            report = Report(json.loads(data))
            self._sent[series := (rank, hash(tuple(report)))] += 1
            if (place := self._sent[series]) > self._taken[series]:
                self._taken[series] = place
                if (key := hash((place, data))) not in self._seen:  # Another rank has reported the same.
                    self._seen.add(key)
                    report.rank, report.time = rank, time.time()
                    self._reports._add(report)


def _is_in_trial() -> bool:
    if "ray.tune" not in sys.modules:
        return False
    from raypar.patches import ray_internals

    return ray_internals.is_in_tune_trial()
