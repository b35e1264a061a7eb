"""Reading chats from JSON lines, as token ids whose labels are the assistant's turns."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

IGNORED = -100
FORM = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
_MARK = "\ue000"  # A private character, which shows where a template puts a message.


class Chat(NamedTuple):
    ids: list[int]
    labels: list[int]


def has_chats(path: Path, text: str) -> bool:
    """A JSON file in some other form counts, so that it is refused and not learnt as plain text."""
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return is_json or (text.lstrip().startswith(("{", "[")) and '"role"' in text)


def read_chats(path: Path, text: str, tokenizer: Any) -> list[Chat]:
    if not tokenizer.chat_template:
        raise ValueError(f"{path} has chats, but this model has no chat template. Use an instruction-tuned one.")
    chats = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                chats.append(_tokenized(_messages(json.loads(line, strict=False)), tokenizer))
        except (ValueError, RecursionError, jinja2.TemplateError) as error:
            why = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(f"{path}, line {number}: {why}. Each line is one chat, as in {FORM}") from None
    if not chats:
        raise ValueError(f"{path} is empty. Each line is one chat, as in {FORM}")
    return chats


def _messages(record: Any) -> list[dict[str, Any]]:
    messages = record.get("messages") if isinstance(record, dict) else record
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise ValueError("it has no list of messages")
    for each in messages:
        if each.get("role") not in ("system", "developer", "user", "assistant", "tool"):
            raise ValueError(f"{each.get('role')!r} is not a role, such as system, user or assistant")
        if not isinstance(each.get("content"), str):
            raise ValueError("a message's content is not a string")
    if not any(each["role"] == "assistant" for each in messages):
        raise ValueError("it has no message of the assistant's to learn from")
    return messages


def _tokenized(messages: list[dict[str, Any]], tokenizer: Any) -> Chat:
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    labels = [IGNORED] * len(encoded.input_ids)
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            marked = [*messages[:at], {**message, "content": _MARK * 8}, *messages[at + 1 :]]
            before, _, after = tokenizer.apply_chat_template(marked, tokenize=False).partition(_MARK * 8)
            if not text.endswith(after):
                raise ValueError(f"the model's chat template hides where message {at + 1} ends")
            start, stop = len(before), len(text) - len(after)
            for index, (first, end) in enumerate(encoded.offset_mapping):
                if end > start and first <= stop:  # With the token that ends the turn.
                    labels[index] = encoded.input_ids[index]
    return Chat(encoded.input_ids, labels)
