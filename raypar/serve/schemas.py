"""The bodies of requests. An option that would change the answer and is not supported is refused, never ignored."""

from __future__ import annotations

import codecs
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from raypar.errors import did_you_mean
from raypar.serve.web import Refusal

Stop = Annotated[str, Field(max_length=256)]
Count = Annotated[int, Field(ge=1)]
# OpenAI's options that clients send unasked, with the values at which they do nothing.
NEUTRAL = MappingProxyType(
    {
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "logit_bias": {},
        "logprobs": False,
        "top_logprobs": 0,
        "best_of": 1,
        "echo": False,
        "suffix": "",
        "tools": [],
        "tool_choice": "none",
        "store": False,
        "response_format": {"type": "text"},
        "modalities": ["text"],
    }
)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return (
            {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            fields = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"The body is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(fields, dict):
            raise Refusal(400, "The body must be a JSON object.")
        try:
            return cls.model_validate({name: value for name, value in fields.items() if not _is_neutral(name, value)})
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])[:100]
            if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
                hint = "" if name in NEUTRAL else did_you_mean(name, cls.model_fields)
                raise Refusal(
                    400, f"The option {name!r} is not supported.{hint}", name, "unsupported_parameter"
                ) from None
            place = ".".join(
                str(each)[:100] for each in first["loc"] if "[" not in str(each) and "str" not in str(each).split("-")
            )
            raise Refusal(400, f"{place}: {first['msg']}.", name) from None


class StreamOptions(Strict):
    include_usage: bool = False


class Generation(Strict):
    model: str
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    metadata: dict[str, str] | None = None


class Completion(Generation):
    prompt: str | Annotated[list[int] | list[str] | list[list[int]], Field(min_length=1)]


class Part(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]
    name: str | None = None
    # A client that puts an answer back into the conversation sends these too.
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    tool_calls: Annotated[list[Any], Field(max_length=0)] = []

    def for_template(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1)]


class Classification(Strict):
    model: str | None = None
    input: str | Annotated[list[str], Field(min_length=1, max_length=1024)]


def _is_neutral(name: str, value: Any) -> bool:
    if name == "logprobs":
        return value is False  # 0 asks for the chosen token's.
    return name in NEUTRAL and bool(NEUTRAL[name] == value)
