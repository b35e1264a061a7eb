"""The ranks' output under a cell, kept up to date while it runs."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from typing import Any

from IPython.display import display

from raypar.notebook import wire
from raypar.notebook.folded_output import Lines, folded, label
from raypar.notebook.slices import slices_picture
from raypar.protocol.calls import Output

MOST_PICTURES = 50
MOST_PICTURE_BYTES = 32 << 20


class Screen:
    """Stands in for a call's `Echo`. A rank's text goes in one block until it shows a picture, and then in the next."""

    def __init__(self, live: bool, mark: str) -> None:
        self._mark = mark.encode()
        self._live = live  # A terminal cannot change what it has shown, so it gets everything at the end.
        self._section: Counter[int] = Counter()
        self._unread: dict[int, bytes] = {}  # The start of a picture.
        self._texts: defaultdict[int, defaultdict[int, Lines]] = defaultdict(lambda: defaultdict(Lines))
        self._pictures: dict[tuple[int, str], dict[int, wire.Bundle]] = {}
        self._changed: dict[Any, None] = {}
        self._handles: dict[Any, Any] = {}

    def write(self, rank: int, output: Output) -> None:
        # The order between the two streams is lost. Errors go first, so that a cell's result is last.
        for number, data in sorted(output, reverse=True):
            if number != 1:
                self._add_text(rank, number, data)
                continue
            data = self._unread.pop(rank, b"") + data
            at = 0
            while (start := data.find(self._mark, at)) >= 0 and (end := data.find(b"\n", start)) >= 0:
                self._add_text(rank, 1, data[at:start])
                self._add_rich(rank, data[start + len(self._mark) : end])
                at = end + 1
            self._add_text(rank, 1, data[at:] if start < 0 else data[at:start])
            if start >= 0:
                self._unread[rank] = data[start:]

    def show(self) -> None:
        if self._live:
            self.flush()

    def flush(self) -> None:
        changed, self._changed = self._changed, {}
        for key in changed:
            if isinstance(key, int):
                self._put(
                    key, {"text/plain": folded({rank: lines.shown() for rank, lines in self._texts[key].items()})}
                )
            elif wire.SLICES in (first := next(iter(self._pictures[key].values()))):
                svg, words = slices_picture({rank: bundle[wire.SLICES] for rank, bundle in self._pictures[key].items()})
                self._put(key, {"image/svg+xml": svg, "text/plain": words})
            else:
                self._put((key, "label"), {"text/plain": f"[{label(self._pictures[key])}]"})
                if key not in self._handles:
                    self._put(key, first)

    def _add_text(self, rank: int, number: int, data: bytes) -> None:
        if data:
            self._texts[self._section[rank]][rank].add(number, data)
            self._changed[self._section[rank]] = None

    def _add_rich(self, rank: int, data: bytes) -> None:
        too_large = {"text/plain": f"... an output of {len(data) >> 20} MiB is cut here ..."}
        bundle: wire.Bundle = wire.unpack(data) if len(data) <= MOST_PICTURE_BYTES else too_large
        if bundle.keys() <= {"text/plain"}:
            self._texts[self._section[rank]][rank].end_line(1)
            return self._add_text(rank, 1, f"{bundle.get('text/plain', '')}\n".encode(errors="replace"))
        key = self._section[rank], bundle[wire.SLICES]["title"] if wire.SLICES in bundle else json.dumps(bundle)
        if key not in self._pictures and len(self._pictures) >= MOST_PICTURES:
            return self._add_text(rank, 1, f"... a picture is cut here: a cell shows {MOST_PICTURES} ...\n".encode())
        self._pictures.setdefault(key, {})[rank], self._changed[key] = bundle, None
        self._section[rank] += 1

    def _put(self, key: Any, bundle: wire.Bundle) -> None:
        if key in self._handles:
            self._handles[key].update(bundle, raw=True)
        else:
            self._handles[key] = display(bundle, raw=True, display_id=True)
