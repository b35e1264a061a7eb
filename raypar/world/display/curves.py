"""Drawing reports as curves, and keeping a notebook's picture of them up to date."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from raypar.layout.svg import Drawing, shade

WIDTH, HEIGHT, LEFT, TOP, COLUMNS = 280, 130, 70, 46, 3
MOST_PANELS = 24
REDRAW_SECONDS = 0.5
Points = list[tuple[float, float]]


def curves(reports: Iterable[Any]) -> str:
    """Draw a panel for each number that has been reported: against `step`, or else in the order of arrival."""
    series: defaultdict[str, defaultdict[int, Points]] = defaultdict(lambda: defaultdict(list))  # By name, then rank.
    for report in reports:
        numbers = {
            name: value for name, value in report.items() if isinstance(value, int | float) and math.isfinite(value)
        }
        for name in [name for name in numbers if name != "step"]:
            points = series[name][report.rank]
            points.append((numbers.get("step", len(points) + 1), numbers[name]))
    drawing = Drawing()
    if not series:
        drawing.text(0, 12, "No numbers yet. A rank sends them with raypar.report(step=step, loss=loss).")
    for number, (name, by_rank) in enumerate(list(series.items())[:MOST_PANELS]):
        row, column = divmod(number, COLUMNS)
        _panel(drawing, LEFT + column * (LEFT + WIDTH), 18 + row * (TOP + HEIGHT), name, by_rank)
    return drawing.finish(f"Curves of {', '.join(series)}")


class LiveCurves:
    """A picture in a notebook, which is drawn again at most twice a second."""

    def __init__(self, reports: Iterable[Any]) -> None:
        from IPython.display import display

        self._reports = reports
        self._is_due = False
        self._handle: Any = display(self._bundle(), raw=True, display_id=True)

    def redraw_soon(self) -> None:
        if not self._is_due and self._handle is not None:
            self._is_due = True
            timer = threading.Timer(REDRAW_SECONDS, self._redraw)
            timer.daemon = True
            timer.start()

    def _redraw(self) -> None:
        self._is_due = False
        self._handle.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        return {"image/svg+xml": curves(self._reports), "text/plain": repr(self._reports)}


def _panel(drawing: Drawing, left: float, top: float, name: str, by_rank: dict[int, Points]) -> None:
    """Ranks that have reported one step differently get a line each."""
    points = sorted(point for own in by_rank.values() for point in own)
    lines = {0: points} if len({x for x, _ in points}) == len(points) else by_rank
    (first, last), (low, high) = ((min(values), max(values)) for values in zip(*points, strict=True))
    drawing.text(left, top - 6, f"{name[:28]} {points[-1][1]:.4g}", bold=True)
    drawing.box(left, top, WIDTH, HEIGHT, "none")
    for y, value in ((top + 9, high), (top + HEIGHT, low)):
        drawing.text(left - 4, y, f"{value:.4g}", anchor="end")
    drawing.text(left, top + HEIGHT + 13, f"{first:g}")
    drawing.text(left + WIDTH, top + HEIGHT + 13, f"{last:g}", anchor="end")
    for rank, line in lines.items():
        placed = [
            (left + WIDTH * (x - first) / (last - first or 1), top + HEIGHT * (high - y) / (high - low or 1))
            for x, y in _thinned(line)
        ]
        drawing.line(placed, shade(0.58 + rank * 0.381966, 0.5))


def _thinned(points: Points) -> Points:
    """Keep the lowest and the highest of the points in each pixel's width, so that a spike still shows."""
    size = math.ceil(len(points) / WIDTH)
    runs = (points[at : at + size] for at in range(0, len(points), size))
    return [point for run in runs for point in sorted({pick(run, key=lambda point: point[1]) for pick in (min, max)})]
