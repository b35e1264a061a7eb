"""Finding the calls of tools in an answer's text, as it comes."""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raypar.serve.language import Language
from raypar.serve.schemas import Chat, Function
from raypar.serve.web import Refusal

# transformers' response template for the commonest format: JSON between two tags.
TAGGED = {
    "start_anchor": "<tool_call>",
    "fields": {
        "content": {"content": "text"},
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}


class Said(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: Sequence[dict[str, Any]] = ()


class Plain:
    """For an answer that can call no tool."""

    def read(self, text: str, is_last: bool) -> Said:
        return Said(text)


class Required(Plain):
    """For an answer that a grammar makes one call of. If it is cut short, it is returned as text."""

    def __init__(self) -> None:
        self._text = ""

    @staticmethod
    def form_of(function: Function) -> tuple[str, Mapping[str, Any], str]:
        schema = function.parameters or {"additionalProperties": False}
        return f'{{"name": {json.dumps(function.name)}, "arguments": ', {"type": "object", **schema}, "}"

    def read(self, text: str, is_last: bool) -> Said:
        self._text += text
        try:
            return Said(calls=[_call(json.loads(self._text))]) if is_last else Said()
        except ValueError:
            return Said(self._text)


class Auto(Plain):
    """For an answer in the model's own format. From a call that is malformed on, the rest is returned as text."""

    def __init__(self, request: Chat, prompt: str, model: Language) -> None:
        from transformers.cli.serving.utils import get_response_template
        from transformers.utils.chat_parsing import ResponseParser

        template = get_response_template(model.tokenizer, model.config)
        if template is None and "<tool_call>" not in str(model.tokenizer.chat_template):
            told = f"How {model.name} writes a call is unknown: its tokenizer has no response_template."
            raise Refusal(400, f"{told} Only a required call can be made.", "tools")
        prefix = prompt if template else ""
        self._parser = ResponseParser(template or TAGGED, prefix, tools=request.tools_for_template())
        self._unsent = ""

    def read(self, text: str, is_last: bool) -> Said:
        if self._parser is None:
            return Said(text)
        self._unsent += text
        try:
            events = self._parser.feed(text) + (self._parser.finalize()[1] if is_last else [])
            closed = (
                each["value"] for each in events if (each["type"], each["field"]) == ("region_close", "tool_calls")
            )
            calls = [_call(each["function"]) for each in closed]
        except (ValueError, LookupError, TypeError):
            self._parser = None
            return Said(self._unsent)
        chunks = [each for each in events if each["type"] == "region_chunk" and each["field"] != "tool_calls"]
        for each in chunks:
            self._unsent = self._unsent.partition(each["text"])[2] if each["text"] else self._unsent
        self._unsent = "" if calls else self._unsent
        content = "".join(each["text"] for each in chunks if each["field"] == "content")
        return Said(content, "".join(each["text"] for each in chunks if each["field"] != "content"), calls)


def _call(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    named = {"name": str(function["name"]), "arguments": text}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": named}
