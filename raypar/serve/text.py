"""Turning tokens into text as they come, never cutting a character or a stop string."""

from __future__ import annotations

from collections.abc import Callable, Sequence

CONTEXT_TOKENS = 4  # Whether a token starts with a space can depend on those before it.
UNFINISHED = "\ufffd"


class Text:
    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str], prompt: Sequence[int] = ()) -> None:
        self.stopped = False
        self._decode = decode
        self._stops = [each for each in stops if each]
        self._tokens = list(prompt[-CONTEXT_TOKENS:])
        self._read = len(self._tokens)  # The text of these tokens is known.
        self._held = ""

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._tokens.append(token)
        return self._release(final=False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(final=True)

    def _release(self, final: bool) -> str:
        known = self._decode(self._tokens[: self._read])
        whole = self._decode(self._tokens)
        new = whole[len(known if whole.startswith(known) else known.rstrip(UNFINISHED)) :]
        certain = new if final else new.rstrip(UNFINISHED)
        text = self._held + certain
        if ends := [(at + len(each), at) for each in self._stops if (at := text.find(each)) >= 0]:
            self.stopped = True
            return text[: min(ends)[1]]
        if not new or certain != new:
            return self._held if final else ""
        self._tokens = self._tokens[self._read :]
        self._read = len(self._tokens)
        starts = range(max(0, len(text) - max(map(len, self._stops), default=0)), 0 if final else len(text))
        cut = next((at for at in starts if any(each.startswith(text[at:]) for each in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]
