"""Plain SVG: no script, style sheet or background, so it shows anywhere and in any theme."""

from __future__ import annotations

import colorsys
import re
from collections.abc import Sequence
from html import escape

GREY = "#78818c"  # Readable on white and on black.
INK = "#14181d"  # On the coloured boxes, which are all light.
BLANK = "#cdd2d8"
LETTER = 6.7  # The width of one, at the size of 11.


class Drawing:
    """An SVG image that grows to hold what is drawn on it."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._width = self._height = 0.0

    def text(
        self,
        x: float,
        y: float,
        words: str,
        *,
        size: int = 11,
        bold: bool = False,
        anchor: str = "start",
        fill: str = GREY,
    ) -> None:
        look = f'font-size="{size}" fill="{fill}" text-anchor="{anchor}"' + ' font-weight="bold"' * bold
        self._parts.append(f'<text x="{x:g}" y="{y:g}" {look}>{_plain(words)}</text>')
        self._reach(x + len(words) * LETTER * size / 11 * {"start": 1, "middle": 0.5, "end": 0}[anchor], y + 4)

    def box(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        fill: str,
        label: str = "",
        tip: str = "",
        faint: bool = False,
    ) -> None:
        place = f'x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="{min(3, width / 5):.1f}"'
        edge = f' stroke="{GREY}" stroke-opacity="0.6"' * (fill == "none") + ' opacity="0.2"' * faint
        self._parts.append(
            f'<rect {place} fill="{fill}"{edge}' + (f"><title>{_plain(tip)}</title></rect>" if tip else "/>")
        )
        self._reach(x + width, y + height)
        if label:
            self.text(x + width / 2, y + height / 2 + 4, label, anchor="middle", fill=INK)

    def line(self, points: Sequence[tuple[float, float]], stroke: str) -> None:
        """Join points that lie within what is drawn already. A single one shows as a dot."""
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in (*points, points[-1]))
        look = f'stroke="{stroke}" stroke-width="{1.5 if len(points) > 1 else 4}" stroke-linecap="round"'
        self._parts.append(f'<polyline points="{path}" fill="none" {look}/>')

    def finish(self, description: str) -> str:
        """Return the image's text. `description` is for screen readers."""
        width, height = round(self._width + 2), round(self._height + 2)
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            f'font-family="ui-monospace, Menlo, Consolas, monospace" role="img" aria-label="{_plain(description)}">\n'
            + "\n".join(self._parts)
            + "\n</svg>\n"
        )

    def _reach(self, x: float, y: float) -> None:
        self._width, self._height = max(self._width, x), max(self._height, y)


def colour(index: int) -> str:
    """Return the colour of the group with this number.

    Steps of the golden angle, so that neighbours differ however many there are.
    """
    return shade(0.58 + index * 0.381966, 0.72 - 0.07 * (index // 5 % 2))


def shade(hue: float, lightness: float) -> str:
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in colorsys.hls_to_rgb(hue % 1, lightness, 0.68))


def _plain(words: str) -> str:
    """Escape text for XML, and blank the characters that XML forbids."""
    return escape(re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", words))
