"""A request of `LLM`'s, whose answer is handed over when it has ended."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, Any

from raypar.llm.completion import AnswerText, Completion
from raypar.nn.inference.adapter_mix import Adapter
from raypar.nn.inference.engine import Answer

if TYPE_CHECKING:
    import llguidance


class WholeAnswer(Completion):
    """Gathers an answer, and resolves its `future` with it. Cancelling that ends the request."""

    def __init__(
        self,
        prompt: list[int],
        options: Mapping[str, Any],
        adapter: Adapter | None,
        matcher: llguidance.LLMatcher | None,
        text: AnswerText | None,
        has_stops: bool,
    ) -> None:
        super().__init__(prompt, options, adapter, matcher)
        self.future: Future[Answer] = Future()
        self.future.add_done_callback(lambda _: setattr(self, "wanted", False))
        self._answer = Answer(self.tokens, prompt=prompt)
        self._text = text
        self._has_stops = has_stops  # Without any, the text is made once, at the end.

    def take(self, new: Answer, version: Any) -> None:
        answer, text, before = self._answer, self._text, len(self.tokens)
        reason = new.finish_reason
        for token in new.tokens:
            has_ended = self._append(token)
            if text and self._has_stops and token not in self._options["stop_tokens"]:
                answer.text += text.stream.add(token)
                has_ended |= text.stream.stopped
            if has_ended:
                reason = "stop"
                break
        count = len(self.tokens) - before
        answer.logprobs += new.logprobs[:count]
        answer.top_logprobs += new.top_logprobs[:count]
        answer.versions += [version] * count
        if reason is None:
            return
        if text:
            unread = (
                [] if self._has_stops else [token for token in self.tokens if token not in self._options["stop_tokens"]]
            )
            answer.text = text.cleaned(answer.text + text.stream.finish(unread))
        answer.finish_reason = "stop" if text and text.stream.stopped else reason
        with contextlib.suppress(InvalidStateError):  # It has been cancelled meanwhile.
            self.future.set_result(answer)

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)
