"""Turning tokens into text as they come, never cutting a character or a stop string."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

CONTEXT_TOKENS = 4  # Whether a token starts with a space can depend on those before it.
LONGEST_CHARACTER = 4  # In tokens.
UNFINISHED = "\ufffd"


class Detokenizer:
    """Decodes a stream of tokens, in pieces that add up to what the tokenizer makes of them all together.

    A run of `byte_tokens` is held back until it ends, since one wrong byte makes the tokenizer replace all of it.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stops: Sequence[str],
        prompt: Sequence[int] = (),
        byte_tokens: Collection[int | None] = (),
    ) -> None:
        self.stopped = False
        self.length = 0  # Of the text of all whole characters so far, held back or not.
        self._decode = decode
        self._byte_tokens = byte_tokens
        self._stops = [stop for stop in stops if stop]
        contexts = [list(prompt[-CONTEXT_TOKENS - more :]) for more in range(LONGEST_CHARACTER)]
        self._tokens = next(
            (context for context in contexts if not decode(context).startswith(UNFINISHED)), contexts[0]
        )
        self._read = len(self._tokens)  # The text of these tokens is known.
        self._read_length = 0
        self._is_in_run = False
        self._held = ""

    def add(self, token: int) -> str:
        """Take a token, and return the text that is now certain."""
        self._tokens.append(token)
        # A special token has no text here, and does not end a run.
        self._is_in_run = token in self._byte_tokens or (self._is_in_run and not self._decode([token, token]))
        return self._release(final=False)

    def finish(self, tokens: Sequence[int] = ()) -> str:
        """Take any last tokens, and return all the text that is left."""
        self._tokens += tokens
        return "" if self.stopped else self._release(final=True)

    def _release(self, final: bool) -> str:
        known = self._decode(self._tokens[: self._read])
        whole = self._decode(self._tokens)
        if whole.startswith(known := known if whole.startswith(known) else known.rstrip(UNFINISHED)):
            new = whole[len(known) :]
        else:  # A wrong byte has spoilt the run that the prompt ends in. That part is not the answer's.
            new = self._decode(self._tokens[self._read :])
        certain = new if final else new.rstrip(UNFINISHED)
        self.length = max(self.length, self._read_length + len(certain))
        text = self._held + certain
        if ends := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(ends)[1]]
        if not final and (not new or certain != new or self._is_in_run):
            return ""
        self._tokens = self._tokens[self._read :]
        self._read = len(self._tokens)
        self._read_length = self.length
        starts = range(max(0, len(text) - max(map(len, self._stops), default=0)), 0 if final else len(text))
        cut = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]
