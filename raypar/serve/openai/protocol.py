"""OpenAI's request bodies, with every sampling option that clients can send.

An option that would change the answer and is not supported is refused, never ignored.
"""

from __future__ import annotations

import abc
import codecs
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from raypar.errors import did_you_mean
from raypar.serve.web import Refusal

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # An error for each of many items would take seconds and gigabytes.
Stop = Annotated[str, Field(max_length=256)]
Count = Annotated[int, Field(ge=1)]
Top = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
MOST_BIASES = 1024
# OpenAI's options that clients send unasked, with the values at which they do nothing, on either route.
NEUTRAL: Mapping[str, Sequence[Any]] = MappingProxyType(
    {
        "top_logprobs": [0],
        "best_of": [1],
        "echo": [False],
        "suffix": [""],
        "tools": [[]],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "store": [False],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "verbosity": ["medium"],
    }
)
# These are about accounts, speed or privacy at OpenAI, and never change an answer.
IGNORED = frozenset(
    {
        "user",
        "metadata",
        "service_tier",
        "safety_identifier",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "prompt_cache_breakpoint",
        "include_obfuscation",
        # The openai package adds these to an answer, as other forms of its content and its arguments.
        "parsed",
        "parsed_arguments",
    }
)


class StrictModel(BaseModel):
    """A part of a request in which an unknown field is an error."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """Leave out nulls, the ignored fields, and all unknown fields but the first, which is enough to refuse."""
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None and name not in IGNORED}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        first_unknown = next((name for name in given if name not in known), None)
        return {name: value for name, value in given.items() if name in known or name == first_unknown}

    @classmethod
    def read(cls, body: bytes) -> Self:
        """Parse a body, or refuse it with the name of the field that is wrong."""
        try:
            fields = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"The body is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(fields, dict):
            raise Refusal(400, "The body must be a JSON object.")
        try:
            return cls.model_validate({name: value for name, value in fields.items() if not _is_neutral(name, value)})
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            name = str(first["loc"][0])[:100]
            if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
                hint = "" if name in NEUTRAL else did_you_mean(name, cls.model_fields)
                raise Refusal(
                    400, f"The option {name!r} is not supported.{hint}", name, "unsupported_parameter"
                ) from None
            place = ".".join(
                str(step)[:100] for step in first["loc"] if "[" not in str(step) and "str" not in str(step).split("-")
            )
            raise Refusal(400, f"{place}: {first['msg']}.", name) from None


class StreamOptions(StrictModel):
    include_usage: bool = False


class JsonSchema(StrictModel):
    name: str = ""
    description: str = ""
    rules: Annotated[dict[str, Any], Field(alias="schema")] = {}
    strict: bool = True  # It is enforced either way.


class ResponseFormat(StrictModel):
    type: Literal["json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted(self) -> dict[str, Any]:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise Refusal(400, 'A json_schema and the type "json_schema" go together.', "response_format")
        return self.json_schema.rules if self.json_schema else {"type": "object"}


class GenerationRequest(StrictModel):
    """The options that the completions route and the chat route share."""

    model: str
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0  # Other servers' clients send 0 or -1 for no limit.
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=16)] = []
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > MOST_BIASES:
            raise ValueError(f"it takes up to {MOST_BIASES:,} tokens")
        return biases

    @property
    @abc.abstractmethod
    def top(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no log-probabilities at all."""

    def sampling(self) -> dict[str, Any]:
        """Return the sampling options as `nn.Engine.add` takes them."""
        return {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k if self.top_k > 0 else None,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "top_logprobs": self.top or 0,
        }


class CompletionRequest(GenerationRequest):
    prompt: str | Annotated[Items[int] | Items[str] | Items[Items[int]], Field(min_length=1)]
    echo: bool = False
    logprobs: Top | None = None
    tool_choice: Literal["none", "auto"] = "none"

    @property
    def top(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> Sequence[str | list[int]]:
        given: Any = self.prompt
        return [given] if isinstance(given, str) or isinstance(given[0], int) else list(given)


class ImageUrl(StrictModel):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"  # The model's processor chooses the size.


class ImagePart(StrictModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class ContentPart(StrictModel):
    type: Literal["text", "refusal"]
    text: str

    @model_validator(mode="wrap")
    @classmethod
    def _refusal_as_text(cls, fields: Any, validate: Callable[[Any], Self]) -> Self:
        is_refusal = isinstance(fields, dict) and fields.keys() == {"type", "refusal"}
        return validate({"type": fields["type"], "text": fields["refusal"]} if is_refusal else fields)


class FunctionCall(StrictModel):
    name: str
    arguments: str


class ToolCall(StrictModel):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = 0  # A client that has joined a stream's pieces leaves it in.

    def for_template(self) -> dict[str, Any]:
        try:
            arguments = from_json(self.function.arguments or "{}")
        except ValueError as error:
            raise Refusal(400, f"The arguments of a tool call are not valid JSON: {error}.", "messages") from None
        return {"id": self.id, "type": self.type, "function": {"name": self.function.name, "arguments": arguments}}


class ChatMessage(StrictModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[ContentPart | ImagePart] | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    # A client that puts an answer back into the conversation sends these too.
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None

    def for_template(self, knows_developer: bool) -> dict[str, Any]:
        reasoning = self.reasoning_content or self.reasoning
        if self.content is None and not (self.tool_calls or self.refusal or reasoning):
            raise Refusal(400, "A message needs content or tool_calls.", "messages")
        given = [self.content] if isinstance(self.content, str) else self.content or []
        parts = [
            part.model_dump() if isinstance(part, ImagePart) else {"type": "text", "text": getattr(part, "text", part)}
            for part in (*given, *[self.refusal] * bool(self.refusal))
        ]
        extras = {
            "name": self.name,
            "tool_calls": [tool_call.for_template() for tool_call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning),  # Templates differ in its name.
        }
        role = "system" if self.role == "developer" and not knows_developer else self.role
        return {"role": role, "content": parts} | {name: value for name, value in extras.items() if value}


class FunctionDefinition(StrictModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False  # A required call keeps to its schema either way.


class ToolDefinition(StrictModel):
    type: Literal["function"]
    function: FunctionDefinition
    _given: dict[str, Any] = PrivateAttr()  # A template may show it as JSON, in the client's order.

    @model_validator(mode="wrap")
    @classmethod
    def _keep(cls, fields: Any, validate: Callable[[Any], Self]) -> Self:
        tool = validate(fields)
        tool._given = fields
        return tool


class AllowedToolList(StrictModel):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[ToolDefinition], Field(max_length=128)]


class AllowedTools(StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedToolList


class ChatCompletionRequest(GenerationRequest):
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: Annotated[Items[ToolDefinition], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | ToolDefinition | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def top(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    @property
    def may_call_tools(self) -> bool:
        """Whether the model itself decides that."""
        return bool(self.tools) and self._mode == "auto"

    @property
    def must_call_tools(self) -> bool:
        return self._mode == "required"

    def allowed_functions(self) -> list[FunctionDefinition]:
        """Return the functions that the answer may call."""
        named = [self.tool_choice] if isinstance(self.tool_choice, ToolDefinition) else self.tools
        if isinstance(self.tool_choice, AllowedTools):
            named = self.tool_choice.allowed_tools.tools
        known = {tool.function.name: tool.function for tool in self.tools}
        if not named or any(tool.function.name not in known for tool in named):
            raise Refusal(400, "tool_choice asks for a call, but tools has no such function.", "tool_choice")
        return [known[tool.function.name] for tool in named]

    def tools_for_template(self) -> list[dict[str, Any]] | None:
        return [tool._given for tool in self.tools if self._mode != "none"] or None

    @property
    def _mode(self) -> str:
        choice = self.tool_choice
        return (
            choice
            if isinstance(choice, str)
            else "required"
            if isinstance(choice, ToolDefinition)
            else choice.allowed_tools.mode
        )


class ClassificationRequest(StrictModel):
    model: str | None = None
    input: str | Annotated[Items[str], Field(min_length=1, max_length=1024)]


Texts = Annotated[Items[str], Field(min_length=1, max_length=2048)]
TokenIds = Annotated[Items[int], Field(min_length=1)]


class EmbeddingRequest(StrictModel):
    model: str | None = None
    input: str | Texts | TokenIds | Annotated[Items[TokenIds], Field(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    prompt_name: str | None = None


class Document(StrictModel):
    text: str


class RerankRequest(StrictModel):
    model: str | None = None
    query: str
    documents: Annotated[Items[str | Document], Field(min_length=1, max_length=2048)]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True


def _is_neutral(name: str, value: Any) -> bool:
    """Whether an option that is not supported has a value at which it does nothing."""
    if name == "logprobs":
        return value is False  # 0 asks for the chosen token's.
    return value in NEUTRAL.get(name, ())
