"""One choice of an answer: what the ranks need to make it, and what its tokens mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import llguidance

from raypar.llm.completion import AnswerText, Completion
from raypar.serve.openai.protocol import ChatCompletionRequest, GenerationRequest
from raypar.serve.openai.tokenization import ServedTokenizer
from raypar.serve.openai.tool_parsers import AutoCallParser, ParsedText, TextParser

if TYPE_CHECKING:
    from raypar.nn import Answer
    from raypar.nn.inference.adapter_mix import Adapter


class ScoredToken(NamedTuple):
    """A token with its log-probability, and those of the likeliest tokens at its place."""

    token: int
    logprob: float | None  # Nothing predicts a prompt's first token.
    top: dict[int, float]
    offset: int = 0  # Where it starts in the choice's text.


class ChoiceDelta(NamedTuple):
    """What one token has added to a choice."""

    choice: int
    said: ParsedText
    scored: Sequence[ScoredToken]
    finish_reason: str | None
    version: str
    made: int = 1  # Tokens. A request may ask only to score its prompt.


class TokenizedPrompt(NamedTuple):
    """A prompt as the engine takes it, with what `echo` needs to show it again."""

    tokens: list[int]
    echo: str | None  # The text that the answer is to start with.
    offsets: list[int]  # Of the tokens, in that text.
    max_new_tokens: int
    inputs: dict[str, Any] | None = None  # Its images.


class GrammarGuide(NamedTuple):
    """A grammar for the whole answer, or for what follows each `trigger` in it."""

    matcher: llguidance.LLMatcher
    trigger: str | None = None


class Choice(Completion):
    """One of the `n` completions of a prompt, which sends each piece of its text on."""

    def __init__(
        self,
        index: int,
        request: GenerationRequest,
        prompt: TokenizedPrompt,
        seed: int,
        adapter: Adapter | None,
        model: ServedTokenizer,
        reader: TextParser,
        guide: GrammarGuide | None,
        send: Callable[[ChoiceDelta | Exception], None],
    ) -> None:
        options = {
            **request.sampling(),
            "max_new_tokens": prompt.max_new_tokens,
            "seed": seed,
            "inputs": prompt.inputs,
            "stop_tokens": model.end_tokens,
        }
        super().__init__(
            prompt.tokens, options, adapter, guide.matcher.deep_copy() if guide and not guide.trigger else None
        )
        self.is_streamed = request.stream
        self.grammar_field = "response_format" if request.response_format else "tools"
        self._index = index
        self._request = request
        self._prompt = prompt
        self._model = model
        self._reader = reader
        self._guide = guide
        self._unguided = ""  # The end of the text since the last trigger's grammar ended.
        self._send = send
        self._has_called = False
        self._to_score = len(prompt.tokens) if prompt.echo is not None and request.top is not None else 0
        self._echoed: list[ScoredToken] = []
        self._text = AnswerText(
            model,
            [request.stop] if isinstance(request.stop, str) else request.stop,
            () if isinstance(request, ChatCompletionRequest) or model.facts.decoder_start else prompt.tokens,
            model.special if isinstance(reader, AutoCallParser) else (),  # A model's format for calls may need them.
        )

    @property
    def needs_each_token(self) -> bool:
        return self._guide is not None  # Any token may complete the trigger.

    def arguments(self) -> dict[str, Any]:
        if self._to_score:
            self._echoed = [ScoredToken(self._prompt.tokens[0], None, {})]
        return {**super().arguments(), "echo": bool(self._to_score)}

    def take(self, new: Answer, version: str) -> None:
        tops = new.top_logprobs or [{}] * len(new.tokens)
        scored = list(map(ScoredToken, new.tokens, new.logprobs, tops))
        missing = self._to_score and self._to_score - len(self._echoed)
        for token in scored[:missing]:
            self._echoed.append(token._replace(offset=self._prompt.offsets[len(self._echoed)]))
        for token in scored[missing:]:
            if self.wanted:
                self._add(token._replace(offset=len(self._prompt.echo or "") + self._text.stream.length), version)
        if new.finish_reason and not scored[missing:]:
            self._say("", [], "length", version)

    def fail(self, error: Exception) -> None:
        self.wanted = False
        self._send(error)

    def _add(self, new: ScoredToken, version: str) -> None:
        was_guided, stream = self.is_guided, self._text.stream
        is_complete = self._append(new.token)
        is_end = has_ended = new.token in self._model.end_tokens
        if not (self._guide and self._guide.trigger):
            has_ended |= is_complete
        elif not was_guided:
            self._look_for(self._guide, new.token)
        is_full = len(self.tokens) >= self._prompt.max_new_tokens
        text = "" if is_end else stream.add(new.token)
        text += stream.finish() if has_ended or is_full else ""
        reason = "stop" if has_ended or stream.stopped else "length" if is_full else None
        self._say(text, [] if is_end and isinstance(self._request, ChatCompletionRequest) else [new], reason, version)

    def _look_for(self, guide: GrammarGuide, token: int) -> None:
        """Turn the grammar on once its trigger has appeared in the text."""
        text = self._unguided + self._model.decoder(self._model.special)([token])
        _, found, rest = text.partition(guide.trigger or "")
        self._unguided = "" if found else text[-len(guide.trigger or "") :]
        if found:
            self._matcher = guide.matcher.deep_copy()
            self._matcher.consume_tokens(self._model.tokens.tokenize_str(rest.strip()))

    def _say(self, text: str, scored: list[ScoredToken], reason: str | None, version: str) -> None:
        """Parse new text for calls and reasoning, and send the result to the request."""
        said = self._reader.read(text, reason is not None)
        content = self._text.cleaned(said.content)
        if len(self.tokens) <= 1:
            content, scored = (self._prompt.echo or "") + content, self._echoed + scored
            self._to_score = 0
        self._has_called |= bool(said.calls)
        if said.calls and isinstance(self._request, ChatCompletionRequest) and not self._request.parallel_tool_calls:
            reason = "stop"
        if reason is not None:
            self.wanted = False
        reason = "tool_calls" if reason == "stop" and self._has_called else reason
        self._send(ChoiceDelta(self._index, said._replace(content=content), scored, reason, version, bool(self.tokens)))
