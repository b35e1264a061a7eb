"""Log-probabilities in the two shapes that OpenAI has for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from raypar.serve.openai.choices import ScoredToken
from raypar.serve.openai.tokenization import ServedTokenizer

LOWEST = -9999.0  # JSON has no infinity.


class LogprobsFormatter:
    """Writes scored tokens as the chat route has them, or as the completions route does."""

    def __init__(self, model: ServedTokenizer) -> None:
        self._bytes_of = model.bytes_of

    def for_chat(self, scored: Sequence[ScoredToken]) -> dict[str, Any]:
        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": _finite(logprob), "bytes": list(self._bytes_of(token))}

        tops = ([entry(*pair) for pair in token.top.items()] for token in scored)
        content = [
            entry(token.token, token.logprob) | {"top_logprobs": top} for token, top in zip(scored, tops, strict=True)
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, scored: Sequence[ScoredToken]) -> dict[str, Any]:
        return {
            "tokens": [self._name(token.token) for token in scored],
            "token_logprobs": [_finite(token.logprob) for token in scored],
            "top_logprobs": [self._by_name(token) for token in scored],
            "text_offset": [token.offset for token in scored],
        }

    def _by_name(self, scored: ScoredToken) -> dict[str, float | None] | None:
        """Return the likeliest tokens by their text, and the chosen one. Of two with one text, the likelier stays."""
        if scored.logprob is None:
            return None
        found: dict[str, float | None] = {}
        for token, logprob in (scored.top | {scored.token: scored.logprob}).items():
            found.setdefault(self._name(token), _finite(logprob))
        return found

    def _name(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, LOWEST)
