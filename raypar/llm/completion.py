"""One answer in the making: what the ranks need to go on with it, and where it ends."""

from __future__ import annotations

import abc
import time
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raypar.llm.detokenizer import Detokenizer
from raypar.llm.errors import BadRequest
from raypar.llm.tokenization import ModelTokenizer

if TYPE_CHECKING:
    import llguidance

    from raypar.nn import Answer
    from raypar.nn.inference.adapter_mix import Adapter

MOST_MASK_SECONDS = 0.5


class Completion(abc.ABC):
    """A request in the running batch. It keeps all its tokens, so it can go on after a failure of the ranks."""

    is_streamed = False  # Somebody waits for each of its tokens.
    grammar_field = "json_schema"  # The option that an error of its grammar names.

    def __init__(
        self,
        prompt: list[int],
        options: Mapping[str, Any],
        adapter: Adapter | None,
        matcher: llguidance.LLMatcher | None,
    ) -> None:
        """`options` are those of `nn.Engine.add`, with `max_new_tokens`, `stop_tokens` and a seed among them."""
        self.key = 0
        self.wanted = True
        self.prompt = prompt
        self.tokens: list[int] = []  # Those that have been generated.
        self.adapter = adapter
        self._options = options
        self._matcher = matcher

    @property
    def is_guided(self) -> bool:
        """Whether a grammar limits its next token."""
        return self._matcher is not None

    @property
    def needs_each_token(self) -> bool:
        """Whether the ranks must hear from it before each token."""
        return self.is_guided

    def arguments(self) -> dict[str, Any]:
        """Return the arguments for `nn.Engine.add`, to begin or to go on."""
        return {**self._options, "prompt": self.prompt, "answer": self.tokens}

    def allowed(self) -> bytes:
        """Return a bit for each token that the grammar allows next. It may be slow, so it has a thread to itself."""
        assert self._matcher is not None
        began = time.thread_time()
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error() or time.thread_time() - began > MOST_MASK_SECONDS:
            raise self._unenforced(self._matcher.get_error() or f"it takes over {MOST_MASK_SECONDS:g} s for a token")
        return bits

    @abc.abstractmethod
    def take(self, new: Answer, version: Any) -> None:
        """Add the tokens of a turn, as far as they are wanted."""

    @abc.abstractmethod
    def fail(self, error: Exception) -> None:
        """End with an error."""

    def _append(self, token: int) -> bool:
        """Add a token, and say whether it completes the grammar."""
        self.tokens.append(token)
        if (matcher := self._matcher) is None:
            return False
        if not matcher.consume_token(token):
            raise self._unenforced(matcher.get_error())
        self._matcher = None if matcher.is_stopped() else matcher
        return self._matcher is None

    def _unenforced(self, why: str) -> BadRequest:
        return BadRequest(f"This schema could not be enforced: {why.splitlines()[0][:300]}", self.grammar_field)


class AnswerText:
    """The text of an answer's tokens, up to its first stop string."""

    def __init__(
        self, model: ModelTokenizer, stops: Sequence[str], context: Sequence[int], shown: Collection[int] = ()
    ) -> None:
        """The text goes on from the tokens of `context`. Of the special tokens, it has those that are `shown`."""
        # A special token has no text in an answer, but a stop string may need it.
        self._named = {token: text for token, text in model.special.items() if any(text in stop for stop in stops)}
        self.stream = Detokenizer(model.decoder({*shown, *self._named}), stops, context, model.byte_tokens)

    def cleaned(self, text: str) -> str:
        """Take out the special tokens that were in the text only to find a stop string."""
        for special in self._named.values():
            text = text.replace(special, "")
        return text
