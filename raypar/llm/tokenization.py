"""A language model's text: prompts to tokens, tokens to text and bytes, and grammars over them."""

from __future__ import annotations

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from raypar.errors import UsageError
from raypar.llm import images
from raypar.llm.errors import BadRequest
from raypar.storage.downloads import local_copy
from raypar.util.extras import require_extra

if TYPE_CHECKING:
    import llguidance


class ChatPrompt(NamedTuple):
    """A chat as the model takes it."""

    text: str
    tokens: list[int]
    inputs: dict[str, Any] | None  # What the processor has made of its images.


class ModelTokenizer:
    """A model's tokenizer and chat template."""

    def __init__(
        self, name: str, tokenizer: Any, vocabulary: int, end_tokens: Collection[int], processor: Any = None
    ) -> None:
        """A model that takes images has a `processor`."""
        self.name = name
        self.processor = processor
        if processor is not None:
            tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.end_tokens = {*end_tokens, tokenizer.eos_token_id} - {None}
        self.special = {
            number: added.content for number, added in tokenizer.added_tokens_decoder.items() if added.special
        }
        # SentencePiece spells what it has no piece for in these, and decodes a whole run of them at once.
        self.byte_tokens = {tokenizer.backend_tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)} - {None}

    def encode(self, text: str) -> tuple[list[int], list[int]]:
        """A prompt's tokens, and where each starts in it."""
        encoded = self.tokenizer(text, verbose=False, return_offsets_mapping=True)
        ends = [0, *itertools.accumulate((end for _, end in encoded.offset_mapping), max)]
        # An offset may leave out the space that its token starts with.
        starts = [
            min(start, before) if end else before
            for (start, end), before in zip(encoded.offset_mapping, ends, strict=False)
        ]
        return list(encoded.input_ids), starts

    def decoder(self, shown: Collection[int]) -> Callable[[list[int]], str]:
        """Return a function from tokens to text. It leaves out the special tokens, except those that are `shown`."""

        def decode(ids: list[int]) -> str:
            kept = [token for token in ids if token in shown or token not in self.special]
            return str(self.tokenizer.backend_tokenizer.decode(kept, skip_special_tokens=False))

        return decode

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tokens"}

    def chat(self, messages: Any, tools: Any, variables: Mapping[str, Any]) -> ChatPrompt:
        """Apply the template. A special token's text in a message stays text, so no user can forge a turn."""
        from jinja2 import TemplateError

        if not self.tokenizer.chat_template:
            raise BadRequest(f"{self.name} has no chat template. Give it a plain text as the prompt.", "messages")
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters
        reserved = {"messages", "conversations", "self", *parameters, *self.tokenizer.special_tokens_map}
        if wrong := variables.keys() & reserved:
            raise BadRequest(f"chat_template_kwargs cannot set {min(wrong)}.", "chat_template_kwargs")
        messages, has_images = (
            images.in_parts(messages) if self.processor else (images.as_texts(messages, self.name), False)
        )
        self._require_plain([messages, tools, variables], has_images)
        options = {"tools": tools, "add_generation_prompt": True, **variables}
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
            if has_images:
                how = {"chat_template": self.tokenizer.chat_template, "return_dict": True, "return_tensors": "pt"}
                inputs = dict(self.processor.apply_chat_template(messages, tokenize=True, **how, **options))
                return ChatPrompt(text, inputs.pop("input_ids")[0].tolist(), inputs)
            how = {"sanitize_control_tokens": True, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
            return ChatPrompt(text, self.tokenizer.apply_chat_template(messages, **how, **options), None)
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise BadRequest(f"The model's chat template refuses these messages: {error}", "messages") from None

    def template_mentions(self, word: str) -> bool:
        return word in str(self.tokenizer.chat_template)

    def _require_plain(self, value: Any, has_images: bool) -> None:
        """Refuse a special token's text where it would become that token.

        transformers keeps only values from that, and not keys, which a template may show too. A processor keeps nothing.
        """
        keys = (
            [key for key in value if isinstance(key, str) and not key.isidentifier()] if isinstance(value, dict) else []
        )
        for text in [value] if has_images and isinstance(value, str) else keys:
            if any(token in text for token in self._control_tokens):
                what = "The key" if keys else "In a chat with images, the text"
                raise BadRequest(
                    f"{what} {text[:100]!r} has the text of one of the model's special tokens.", "messages"
                )
        for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
            self._require_plain(inner, has_images)

    @functools.cached_property
    def _control_tokens(self) -> list[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        return [
            token.content
            for token in added
            if token.special or (token.content.strip() and self.template_mentions(token.content))
        ]

    def matcher(self, grammar: str, field: str) -> llguidance.LLMatcher:
        """Compile a grammar for this vocabulary."""
        require_extra("serve", "llguidance")
        import llguidance

        matcher = llguidance.LLMatcher(self.tokens, llguidance.LLMatcher.grammar_from_lark(grammar), log_level=0)
        if matcher.is_error():
            raise BadRequest(f"This schema cannot be enforced: {matcher.get_error().splitlines()[0][:300]}", field)
        return matcher

    @functools.cached_property
    def tokens(self) -> llguidance.LLTokenizer:
        """The vocabulary, as llguidance has it. It takes about a second to make."""
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self.tokenizer, max(self.vocabulary, len(self.tokenizer)), sorted(self.end_tokens))

    def bytes_of(self, token: int) -> bytes:
        return self.special[token].encode() if token in self.special else self.tokens.decode_bytes([token])


def required(text: ModelTokenizer | None) -> ModelTokenizer:
    """Return a model's tokenizer, or say that it has none."""
    if text is None:
        raise UsageError("This model has no tokenizer, so it takes and gives only token ids. Give LLM a tokenizer=.")
    return text


def image_processor(name: str, revision: str | None) -> Any:
    """Return the processor of a model that takes images and text, or None if it has none."""
    import transformers

    try:
        processor = transformers.AutoProcessor.from_pretrained(local_copy(name), revision=revision)
    except (OSError, ValueError, ImportError) as error:
        warnings.warn(f"{name} will take no images, since its processor does not load: {error}", stacklevel=2)
        return None
    return processor if hasattr(processor, "image_processor") and hasattr(processor, "tokenizer") else None
