"""One choice of an answer: what the ranks need to make it, and what its tokens mean."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import llguidance

from raypar.serve.openai.detokenizer import Detokenizer
from raypar.serve.openai.protocol import ChatCompletionRequest, GenerationRequest
from raypar.serve.openai.tokenization import ServedTokenizer
from raypar.serve.openai.tool_parsers import AutoCallParser, ParsedText, TextParser
from raypar.serve.web import Refusal

if TYPE_CHECKING:
    from raypar.nn import Answer


MOST_MASK_SECONDS = 0.5


class ScoredToken(NamedTuple):
    """A token with its log-probability, and those of the likeliest tokens at its place."""

    token: int
    logprob: float | None  # Nothing predicts a prompt's first token.
    top: dict[int, float]
    offset: int = 0  # Where it starts in the choice's text.


class ChoiceDelta(NamedTuple):
    """What one step has added to a choice."""

    choice: int
    said: ParsedText
    scored: Sequence[ScoredToken]
    finish_reason: str | None
    version: str


class TokenizedPrompt(NamedTuple):
    """A prompt as the engine takes it, with what `echo` needs to show it again."""

    tokens: list[int]
    echo: str | None  # The text that the answer is to start with.
    offsets: list[int]  # Of the tokens, in that text.
    max_new_tokens: int


class GrammarGuide(NamedTuple):
    """A grammar for the whole answer, or for what follows each `trigger` in it."""

    matcher: llguidance.LLMatcher
    trigger: str | None = None


class Choice:
    """One of the `n` completions of a prompt. It keeps all its tokens, so it can go on after a failure of the ranks."""

    def __init__(
        self,
        index: int,
        request: GenerationRequest,
        prompt: TokenizedPrompt,
        seed: int,
        model: ServedTokenizer,
        reader: TextParser,
        guide: GrammarGuide | None,
        send: Callable[[ChoiceDelta | Exception], None],
    ) -> None:
        self.key = 0
        self.wanted = True
        self.tokens: list[int] = []  # Those that have been generated.
        self._index = index
        self._request = request
        self._prompt = prompt
        self._seed = seed
        self._model = model
        self._reader = reader
        self._guide = guide
        self._matcher = guide.matcher.deep_copy() if guide and not guide.trigger else None
        self._unguided = ""  # The end of the text since the last trigger's grammar ended.
        self._send = send
        self._has_called = False
        self._to_score = len(prompt.tokens) if prompt.echo is not None and request.top is not None else 0
        self._echoed: list[ScoredToken] = []
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        # A special token has no text in an answer, but a stop string or a model's format for calls may need it.
        self._named = {token: text for token, text in model.special.items() if any(text in stop for stop in stops)}
        decode = model.decoder(model.special if isinstance(reader, AutoCallParser) else self._named)
        self._text = Detokenizer(
            decode, stops, () if isinstance(request, ChatCompletionRequest) else prompt.tokens, model.byte_tokens
        )

    @property
    def is_guided(self) -> bool:
        return self._matcher is not None

    def arguments(self) -> dict[str, Any]:
        """Return the arguments for `nn.Engine.add`, to begin or to go on."""
        if self._to_score:
            self._echoed = [ScoredToken(self._prompt.tokens[0], None, {})]
        return {
            **self._request.sampling(),
            "prompt": self._prompt.tokens,
            "answer": self.tokens,
            "max_new_tokens": self._prompt.max_new_tokens,
            "seed": self._seed,
            "stop_tokens": (),
            "echo": bool(self._to_score),
        }

    def allowed(self) -> bytes:
        """Return a bit for each token that the grammar allows next. It may be slow, so it is called off the event loop."""
        assert self._matcher is not None
        began = time.thread_time()
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error() or time.thread_time() - began > MOST_MASK_SECONDS:
            raise self._unenforced(self._matcher.get_error() or f"it takes over {MOST_MASK_SECONDS:g} s for a token")
        return bits

    def take(self, new: Answer, version: str) -> int:
        """Add the new tokens of a step, and send their text on. Returns how many have been generated."""
        tops = new.top_logprobs or [{}] * len(new.tokens)
        scored = list(map(ScoredToken, new.tokens, new.logprobs, tops))
        missing = self._to_score and self._to_score - len(self._echoed)
        for token in scored[:missing]:
            self._echoed.append(token._replace(offset=self._prompt.offsets[len(self._echoed)]))
        if made := scored[missing:]:
            self._add(made[0]._replace(offset=len(self._prompt.echo or "") + self._text.length), version)
        elif new.finish_reason:
            self._say("", [], "length", version)
        return len(made)

    def fail(self, error: Exception) -> None:
        self.wanted = False
        self._send(error)

    def _add(self, new: ScoredToken, version: str) -> None:
        self.tokens.append(new.token)
        is_end = has_ended = new.token in self._model.end_tokens
        if (matcher := self._matcher) is not None:
            if not matcher.consume_token(new.token):
                return self.fail(self._unenforced(matcher.get_error()))
            if matcher.is_stopped():
                self._matcher = None
                has_ended |= not (self._guide and self._guide.trigger)
        elif self._guide and self._guide.trigger:
            self._look_for(self._guide, new.token)
        is_full = len(self.tokens) >= self._prompt.max_new_tokens
        text = "" if is_end else self._text.add(new.token)
        text += self._text.finish() if has_ended or is_full else ""
        reason = "stop" if has_ended or self._text.stopped else "length" if is_full else None
        self._say(text, [] if is_end and isinstance(self._request, ChatCompletionRequest) else [new], reason, version)

    def _look_for(self, guide: GrammarGuide, token: int) -> None:
        """Turn the grammar on once its trigger has appeared in the text."""
        text = self._unguided + self._model.decoder(self._model.special)([token])
        _, found, rest = text.partition(guide.trigger or "")
        self._unguided = "" if found else text[-len(guide.trigger or "") :]
        if found:
            self._matcher = guide.matcher.deep_copy()
            self._matcher.consume_tokens(self._model.tokens.tokenize_str(rest.strip()))

    def _unenforced(self, why: str) -> Refusal:
        field = "response_format" if self._request.response_format else "tools"
        return Refusal(400, f"This schema could not be enforced: {why.splitlines()[0][:300]}", field)

    def _say(self, text: str, scored: list[ScoredToken], reason: str | None, version: str) -> None:
        """Parse new text for calls and reasoning, and send the result to the request."""
        said = self._reader.read(text, reason is not None)
        content = said.content
        for special in self._named.values():
            content = content.replace(special, "")
        if len(self.tokens) <= 1:
            content, scored = (self._prompt.echo or "") + content, self._echoed + scored
            self._to_score = 0
        self._has_called |= bool(said.calls)
        if said.calls and isinstance(self._request, ChatCompletionRequest) and not self._request.parallel_tool_calls:
            reason = "stop"
        self.wanted = reason is None
        reason = "tool_calls" if reason == "stop" and self._has_called else reason
        self._send(ChoiceDelta(self._index, said._replace(content=content), scored, reason, version))
