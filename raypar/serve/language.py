"""A served language model's text: prompts to tokens, tokens to bytes, and grammars over them."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import llguidance

from raypar.serve.schemas import Chat
from raypar.serve.web import Refusal

# With free whitespace, a model may write nothing else until its limit.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Language:
    def __init__(self, name: str, config: Any, tokenizer: Any, context: int, end_tokens: Collection[int]) -> None:
        self.name = name
        self.config = config
        self.tokenizer = tokenizer
        self.context = context
        self.vocabulary: int = config.get_text_config().vocab_size
        self.end_tokens = {*end_tokens, tokenizer.eos_token_id} - {None}
        self.special = {number: each.content for number, each in tokenizer.added_tokens_decoder.items() if each.special}

    def encode(self, text: str, is_chat: bool) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=not is_chat, verbose=False).input_ids)

    def decoder(self, shown: Collection[int]) -> Callable[[list[int]], str]:
        """It leaves out the special tokens, except those that are `shown`."""

        def decode(ids: list[int]) -> str:
            kept = [each for each in ids if each in shown or each not in self.special]
            return str(self.tokenizer.backend_tokenizer.decode(kept, skip_special_tokens=False))

        return decode

    def chat_prompt(self, request: Chat) -> str:
        from jinja2 import TemplateError

        if not self.tokenizer.chat_template:
            raise Refusal(400, f"{self.name} has no chat template. Use /v1/completions.", "messages")
        messages = [each.for_template() for each in request.messages]
        render = functools.partial(
            self.tokenizer.apply_chat_template, messages, add_generation_prompt=True, tokenize=False
        )
        try:
            text: str = render(tools=request.tools_for_template())
            if request.may_call_tools and text == render():
                told = f"The chat template of {self.name} has no place for tools. Only a required call can be made."
                raise Refusal(400, told, "tools")
        except (TemplateError, TypeError) as error:
            raise Refusal(400, f"The model's chat template refuses these messages: {error}", "messages") from None
        return text

    def matcher(self, alternatives: Sequence[tuple[str, Mapping[str, Any], str]], field: str) -> llguidance.LLMatcher:
        """For text that is any of these: a fixed start, JSON of a schema, and a fixed end."""
        rules = [
            f"form_{at}: {_literal(start)} json_{at} {_literal(end)}\n"
            f"json_{at}: %json {json.dumps({**schema, 'x-guidance': JSON_STYLE})}"
            for at, (start, schema, end) in enumerate(alternatives)
        ]
        grammar = "\n".join([f"start: {' | '.join(f'form_{at}' for at in range(len(rules)))}", *rules])
        matcher = llguidance.LLMatcher(self.tokens, llguidance.LLMatcher.grammar_from_lark(grammar), log_level=0)
        if matcher.is_error():
            raise Refusal(400, f"This schema cannot be enforced: {matcher.get_error().splitlines()[0][:300]}", field)
        return matcher

    @functools.cached_property
    def tokens(self) -> llguidance.LLTokenizer:
        """It takes about a second to make."""
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self.tokenizer, max(self.vocabulary, len(self.tokenizer)), sorted(self.end_tokens))

    def bytes_of(self, token: int) -> bytes:
        return self.special[token].encode() if token in self.special else self.tokens.decode_bytes([token])


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""
