"""Turning what a caller gives `LLM` into requests for the running batch."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raypar.llm.completion import AnswerText
from raypar.llm.errors import BadRequest
from raypar.llm.grammars import JsonForm, grammar_of
from raypar.llm.tokenization import ModelTokenizer, required
from raypar.llm.turns import ModelFacts
from raypar.llm.whole_answer import WholeAnswer
from raypar.nn.inference.adapter_mix import Adapter

if TYPE_CHECKING:
    import llguidance

# The options that a model's generation_config may set, with their values where it does not.
_CONFIGURED = {"temperature": 1.0, "top_p": 1.0, "top_k": None, "min_p": 0.0, "repetition_penalty": 1.0}


class RequestOptions:
    """The options that some prompts share, settled once. The ranks check the values of those for sampling."""

    def __init__(
        self,
        facts: ModelFacts,
        text: ModelTokenizer | None,
        *,
        stop: str | Sequence[str] | None = (),
        json_schema: Any = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stop_tokens: Iterable[int] | None = None,
        logit_bias: Mapping[int, float] | None = None,
        **sampling: Any,
    ) -> None:
        self._facts = facts
        self._text = text
        self._for_chats = tools, chat_template_kwargs or {}
        self._stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(text, str) for text in self._stops):
            raise BadRequest("stop takes texts. Give token ids as stop_tokens.")
        if self._stops:
            required(text)
        self._matcher = None if json_schema is None else _matcher_for(json_schema, required(text))
        config = facts.generation_config
        options: dict[str, Any] = {name: config.get(name, default) for name, default in _CONFIGURED.items()}
        options |= {"temperature": 0.0} if config.get("do_sample") is False else {}
        options |= _numbers(sampling)
        options["top_k"] = None if options["top_k"] in (0, -1) else options["top_k"]  # Both mean no limit elsewhere.
        ends = (text or facts).end_tokens if stop_tokens is None else plain(stop_tokens)
        ends = set(map(plain, ends)) if isinstance(ends, Iterable) else {ends}
        if not all(isinstance(plain(token), int) for token in (*ends, *(logit_bias or ()))):
            raise BadRequest("stop_tokens and logit_bias take token ids, as whole numbers. Give texts as stop.")
        self._options = options | {"stop_tokens": ends, "logit_bias": logit_bias}

    def request(
        self, prompt: Any, max_new_tokens: int | None, seed: int | None, adapter: Adapter | None
    ) -> WholeAnswer:
        """Tokenize a prompt, and make its request."""
        prompt, facts = plain(prompt), self._facts
        is_chat = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
        inputs = None
        if is_chat:
            _, tokens, inputs = required(self._text).chat(list(prompt), *self._for_chats)
        elif any(self._for_chats):
            raise BadRequest("tools and chat_template_kwargs are for a chat, and this prompt is none.")
        elif isinstance(prompt, Mapping):
            inputs = dict(prompt)
            ids = plain(inputs.pop("input_ids", facts.decoder_start))
            tokens = _token_ids(ids[0] if len(ids) == 1 and isinstance(ids[0], list) else ids, facts)
        else:
            tokens = required(self._text).encode(prompt)[0] if isinstance(prompt, str) else _token_ids(prompt, facts)
        if not 0 < len(tokens) < facts.capacity:
            raise BadRequest(
                f"It has {len(tokens):,} tokens, but this model and its cache take 1 to {facts.capacity - 1:,}."
            )
        most = min(facts.generation_config.get("max_new_tokens", facts.capacity), facts.room_after(len(tokens)))
        options = self._options | {"max_new_tokens": most, "seed": secrets.randbits(63), "inputs": inputs}
        options |= _numbers({"max_new_tokens": max_new_tokens, "seed": seed})
        text = (
            AnswerText(self._text, self._stops, () if is_chat or facts.decoder_start else tokens)
            if self._text
            else None
        )
        matcher = self._matcher and self._matcher.deep_copy()
        return WholeAnswer(tokens, options, adapter, matcher, text, bool(self._stops))


def plain(value: Any) -> Any:
    """Return an array or a tensor as a list or a number, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _numbers(options: Mapping[str, Any]) -> dict[str, int | float]:
    """Return the options that were given, once all are known to be numbers."""
    given = {name: plain(value) for name, value in options.items() if value is not None}
    for name, value in given.items():
        if not isinstance(value, int | float):
            raise BadRequest(f"{name} takes a number, not {value!r:.80}.")
    return given


def _matcher_for(json_schema: Any, text: ModelTokenizer) -> llguidance.LLMatcher:
    schema = json_schema.model_json_schema() if hasattr(json_schema, "model_json_schema") else json_schema
    if not isinstance(schema, Mapping):
        raise BadRequest("json_schema takes a JSON schema as a dict, or a pydantic class.")
    return text.matcher(grammar_of([JsonForm("", schema, "")], "json_schema"), "json_schema")


def _token_ids(prompt: Any, facts: ModelFacts) -> list[int]:
    tokens = list(map(plain, prompt)) if isinstance(prompt, Sequence) else [None]
    if not all(isinstance(token, int) and 0 <= token < facts.vocabulary for token in tokens):
        raise BadRequest(
            f"A prompt is a text, a list of messages, a list of token ids below {facts.vocabulary:,}, or a "
            "processor's result for one sample."
        )
    return tokens  # type: ignore[return-value]
