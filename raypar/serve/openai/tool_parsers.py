"""Finding the calls of tools, and the reasoning, in an answer's text, as it comes."""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raypar.llm.grammars import JsonForm
from raypar.serve.openai.protocol import ChatCompletionRequest, FunctionDefinition
from raypar.serve.openai.tokenization import ServedTokenizer
from raypar.serve.web import Refusal

CALL_TAG = "<tool_call>"
# transformers' response template for the commonest formats: reasoning, and a call's JSON, each between two tags.
TAGGED: dict[str, Any] = {
    "start_anchor": CALL_TAG,
    "fields": {
        "content": {"content": "text"},
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}


class ParsedText(NamedTuple):
    """A stretch of an answer, sorted into content, reasoning and calls."""

    content: str = ""
    reasoning: str = ""
    calls: Sequence[dict[str, Any]] = ()


class TextParser:
    """Parses an answer that can call no tool."""

    def read(self, text: str, is_last: bool) -> ParsedText:
        return ParsedText(text)


class RequiredCallParser(TextParser):
    """Parses an answer that a grammar makes one call of. If it is cut short, it is returned as text."""

    def __init__(self) -> None:
        self._text = ""

    def read(self, text: str, is_last: bool) -> ParsedText:
        self._text += text
        try:
            return ParsedText(calls=[_call(json.loads(self._text))]) if is_last else ParsedText()
        except ValueError:
            return ParsedText(self._text)


class AutoCallParser(TextParser):
    """Parses an answer in the model's own format. From a call that is malformed on, the rest is returned as text."""

    def __init__(self, request: ChatCompletionRequest, prompt: str, model: ServedTokenizer) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        template = _response_template(model)
        if request.may_call_tools and template is None and not model.template_mentions(CALL_TAG):
            told = f"How {model.name} writes a call is unknown: its tokenizer has no response_template."
            raise Refusal(400, f"{told} Only a required call can be made.", "tools")
        if template is None:
            template = TAGGED
            prompt = f"{CALL_TAG}<think>" if prompt.rstrip().endswith("<think>") else ""
        unwanted = {"tool_calls"} if not request.may_call_tools else set()
        unwanted |= set() if has_reasoning(model) else {"reasoning_content"}
        fields = {name: field for name, field in template["fields"].items() if name not in unwanted}
        self._parser = ResponseParser({**template, "fields": fields}, prompt, tools=request.tools_for_template())
        self._unsent = ""
        self._is_after_reasoning = False

    def read(self, text: str, is_last: bool) -> ParsedText:
        if self._parser is None:
            return ParsedText(text)
        self._unsent += text
        try:
            events = self._parser.feed(text) + (self._parser.finalize()[1] if is_last else [])
            closed = (
                event["value"] for event in events if (event["type"], event["field"]) == ("region_close", "tool_calls")
            )
            calls = [_call(event["function"]) for event in closed]
        except (ValueError, LookupError, TypeError):
            self._parser = None
            return ParsedText(self._unsent)
        chunks = [event for event in events if event["type"] == "region_chunk" and event["field"] != "tool_calls"]
        for chunk in chunks:
            self._unsent = self._unsent.partition(chunk["text"])[2] if chunk["text"] else self._unsent
        self._unsent = "" if calls else self._unsent
        content = "".join(chunk["text"] for chunk in chunks if chunk["field"] == "content")
        reasoning = "".join(chunk["text"] for chunk in chunks if chunk["field"] != "content")
        if self._is_after_reasoning or reasoning:  # The blank line between the two belongs to neither.
            content = content.lstrip()
            self._is_after_reasoning = not content
        return ParsedText(content, reasoning, calls)


def form_of(function: FunctionDefinition, end: str = "}") -> JsonForm:
    """Describe a call of this function, for a grammar."""
    schema = function.parameters or {"additionalProperties": False}
    return JsonForm(f'{{"name": {json.dumps(function.name)}, "arguments": ', {"type": "object", **schema}, end)


def tagged_forms(request: ChatCompletionRequest, model: ServedTokenizer) -> list[JsonForm]:
    """What may follow `CALL_TAG` where the model decides on calls. It is empty if nothing is to be enforced."""
    functions = request.allowed_functions()
    if len(functions) == len(request.tools) and not any(function.strict for function in functions):
        return []
    field = (_response_template(model) or TAGGED)["fields"].get("tool_calls", {})
    if field.get("content") != "json" or CALL_TAG not in field.get("open", field.get("open_pattern", "")):
        told = f"strict and allowed_tools cannot be enforced in the way that {model.name} writes its calls."
        raise Refusal(400, f"{told} Leave them out, or require a call.", "tools")
    any_arguments = {"parameters": {"type": "object"}}
    return [
        form_of(function if function.strict else function.model_copy(update=any_arguments), "}\n")
        for function in functions
    ]


def has_reasoning(model: ServedTokenizer) -> bool:
    """Whether the model writes reasoning that is to be kept apart from its answer."""
    fields = (_response_template(model) or TAGGED)["fields"]
    others = [field for name, field in fields.items() if name not in ("content", "tool_calls")]
    return any(field.get("open") != "<think>" or model.template_mentions("think>") for field in others)


def _response_template(model: ServedTokenizer) -> Any:
    from transformers.cli.serving.utils import get_response_template

    return get_response_template(model.tokenizer, model.config)


def _call(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    named = {"name": str(function["name"]), "arguments": text}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": named}
