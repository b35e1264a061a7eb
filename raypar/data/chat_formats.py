"""The formats of fine-tuning data, each read into messages as chat templates take them.

A field that would change what is learnt is honoured or refused. Others, such as an id or a source, are left out.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

Message = dict[str, Any]
REASONING = "reasoning_content", "reasoning", "thinking"  # Templates differ in what they call it.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("function", "observation", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("gpt", "model", "chatgpt", "bot", "function_call"), "assistant"),
    "human": "user",
}
_WEIGHTS = "weight", "loss", "train", "training"
_REFUSED = (
    *("chosen", "rejected", "preferred_output", "non_preferred_output", "label", "labels", "kto_tag"),
    *("image", "images", "audio", "audios", "video", "videos", "loss_mask", "mask", "completion_mask"),
)
_FORMS = "messages, conversations, instruction and output, or prompt and completion"


class Conversation(NamedTuple):
    """A chat, in the form that all formats are read into."""

    messages: list[Message]
    learnt: list[int]  # The indices of the assistant's messages that are to be learnt.
    variables: dict[str, Any]  # For the template, such as `tools`.


class Continuation(NamedTuple):
    """Plain text, which no template is applied to."""

    prompt: str
    completion: str


def read_record(record: Any) -> Conversation | Continuation:
    """Read a record of any known format. Raises a ValueError that says what is wrong with it."""
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise ValueError(f"it is no object with {_FORMS}")
    record = {name: value for name, value in record.items() if value is not None}
    if refused := [name for name in _REFUSED if record.get(name, []) != []]:
        raise ValueError(f"it has {refused[0]}, which fine-tuning on text cannot honour")
    instruction = record.get("system") or record.get("system_prompt")
    thought = {name: record[name] for name in REASONING if record.get(name)}
    if record.get("weight", 1) != 1:
        raise ValueError("it has a weight of its own. Only a message may have one, of 0 or 1")
    given, first_learnt = record.get("messages", record.get("conversations")), 0
    if given is None and "instruction" in record:
        given = _alpaca(record)
    elif given is None and record.keys() >= {"prompt", "completion"}:
        prompt, completion = record["prompt"], record["completion"]
        if isinstance(prompt, str) and isinstance(completion, str) and not instruction and not thought:
            return Continuation(prompt, completion)
        prompt = _as_messages(prompt, "user")
        given, first_learnt = prompt + _as_messages(completion, "assistant"), len(prompt)
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        raise ValueError(f"it has no list of messages. A record has {_FORMS}")
    given = [*given[:-1], *(thought | last for last in given[-1:])]
    system = [{"role": "system", "content": instruction}] if instruction else []
    messages, weights = zip(*map(_message, system + given), strict=True) if given else ((), ())
    learnt = [
        at for at, message in enumerate(messages) if message["role"] == "assistant" and at >= len(system) + first_learnt
    ]
    if not learnt:
        raise ValueError("it has no message of the assistant's to learn from")
    return Conversation(list(messages), [at for at in learnt if weights[at]], _variables(record))


def _alpaca(record: dict[str, Any]) -> list[Any]:
    if not isinstance(answer := record.get("output", record.get("response")), str | int | float):
        raise ValueError("it has an instruction, but no output")
    question = "\n\n".join(str(record[name]) for name in ("instruction", "input", "context") if record.get(name))
    pairs = [*record.get("history", ()), (question, answer if isinstance(answer, str) else json.dumps(answer))]
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _as_messages(given: Any, role: str) -> list[Any]:
    return given if isinstance(given, list) else [{"role": role, "content": given}]


def _message(given: Message) -> tuple[Message, bool]:
    """Return a message in the common form, and whether it is to be learnt. Unknown fields are left in, for the template."""
    rest = {name: value for name, value in given.items() if value is not None and value != []}
    role = rest.pop("role", None) or rest.pop("from", None)
    if not isinstance(role, str) or role not in _ROLES:
        raise ValueError(f"{role!r} is not a role, such as system, user or assistant")
    content = _text(rest.pop("content", rest.pop("value", None)), rest.pop("refusal", None))
    calls = _parsed(rest.pop("tool_calls", []), "tool_calls")
    if "function_call" in rest:
        calls = [rest.pop("function_call")]
    elif role == "function_call":
        calls, content = _parsed(content, "a function_call"), None
    reasoning = next(filter(None, [rest.pop(name, None) for name in REASONING]), None)
    if content is None and not calls and not reasoning:
        raise ValueError("a message has no content")
    weights = [rest.pop(name, 1) for name in _WEIGHTS]
    if any(weight not in (0, 1) for weight in weights):
        raise ValueError("a message's weight must be 0 or 1")
    message = {"role": _ROLES[role], "content": content or "", **rest}
    if calls:
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message | dict.fromkeys(REASONING if reasoning else (), reasoning), all(weights)


def _text(content: Any, refusal: str | None) -> str | None:
    if content is None or isinstance(content, str):
        return content or refusal or content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError("a message's content is neither a string nor a list of parts")
    if other := [part.get("type") for part in content if not isinstance(part.get("text", part.get("refusal")), str)]:
        raise ValueError(f"a message's content has a part of the type {other[0]}, and only text is learnt from")
    return "".join(part.get("text", part.get("refusal")) for part in content)


def _call(given: Any) -> Message:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call names no function")
    arguments = _parsed(function.get("arguments") or {}, "the arguments of a tool call")
    named = {"id": given["id"]} if given.get("id") else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _variables(record: dict[str, Any]) -> dict[str, Any]:
    variables = dict(record.get("chat_template_kwargs", {}))
    variables |= {name: record[name] for name in ("documents", "reasoning_effort") if record.get(name)}
    if tools := _parsed(record.get("tools") or record.get("functions") or [], "tools"):
        variables["tools"] = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return variables


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"there is no JSON in {what}") from None
