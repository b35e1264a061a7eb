"""Chats as token ids, labelled with what the model's own template makes of each of the assistant's turns."""

from __future__ import annotations

import bisect
import inspect
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raypar.data.chat_formats import REASONING, Continuation, Conversation, Message, read_record
from raypar.data.files import read_text, records_in
from raypar.errors import UsageError
from raypar.patches import transformers_internals

IGNORED = -100
_END = "RAYPAR0END0OF0MESSAGE"  # Shows where a template puts a message.
_KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "name", "id", *REASONING}


class Chat(NamedTuple):
    """One example. A token that is learnt is its own label, and any other has -100, as transformers takes them."""

    ids: list[int]
    labels: list[int]

    def marked(self, tokenizer: Any) -> str:
        """Its text, with what is learnt between «these marks»."""
        runs = itertools.groupby(zip(self.ids, self.labels, strict=True), lambda pair: pair[1] != IGNORED)
        texts = ((is_learnt, tokenizer.decode([token for token, _ in run])) for is_learnt, run in runs)
        return "".join(f"«{text}»" if is_learnt else text for is_learnt, text in texts)


def read_chats(path: str | os.PathLike[str], tokenizer: Any, *, encoding: str = "utf-8") -> list[Chat]:
    """Read JSON lines, or one JSON array, of chats. It needs no rank.

    A record is in OpenAI's fine-tuning format, ShareGPT's or Alpaca's, or has a prompt and a completion. One that the
    template cannot show in full is an error that names its line. A record makes several examples if the template shows
    a turn differently once others follow it, as those do that drop earlier reasoning.
    """
    from jinja2 import TemplateError

    chats: list[Chat] = []
    for line, record in records_in(read_text(path, encoding), path):
        try:
            chats += [_tokenized(example, tokenizer) for example in _examples(read_record(record), tokenizer)]
        except (ValueError, TypeError, LookupError, TemplateError) as error:
            raise UsageError(f"{path}, line {line}: {str(error).rstrip('.')}.") from None
    if not chats:
        raise UsageError(f"{path} has nothing to learn from.")
    return chats


@dataclass
class _Example:
    """The text of one training example."""

    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)  # Of what is learnt.


def _examples(record: Conversation | Continuation, tokenizer: Any) -> list[_Example]:
    """Render a record. A chat gives several examples if its template rewrites earlier turns."""
    if isinstance(record, Continuation):
        starts = tokenizer("").input_ids[:1] == [tokenizer.bos_token_id] and not record.prompt.startswith(
            tokenizer.bos_token
        )
        prompt = (tokenizer.bos_token if starts else "") + record.prompt
        text = prompt + record.completion.removesuffix(tokenizer.eos_token or "") + (tokenizer.eos_token or "")
        return [_Example(text, [(len(prompt), len(text))])]
    template = _Template(tokenizer, record)
    examples = [_Example()]
    for at in record.learnt:
        prompt, turn = template.turn(at)
        if not prompt.startswith(examples[-1].text):
            examples.append(_Example())
        examples[-1].text = prompt + turn
        examples[-1].spans.append((len(prompt), len(prompt + turn)))
    if record.learnt:
        template.require_shown(prompt, record.learnt[-1])
    return [example for example in examples if example.spans]


class _Template:
    """A model's chat template, applied to the turns of one conversation."""

    def __init__(self, tokenizer: Any, conversation: Conversation) -> None:
        templates = transformers_internals.chat_templates()
        if not tokenizer.chat_template:
            raise ValueError("it is a chat, but this model has no chat template. Use an instruction-tuned one")
        self._tokenizer = tokenizer
        self._source: str = tokenizer.get_chat_template(None, conversation.variables.get("tools"))
        self._control_tokens = tokenizer._get_control_tokens(self._source)
        pattern, _ = templates._get_control_token_patterns(self._control_tokens)
        # A special token's text stays text, as the server has it; but the assistant's own are what it is to write.
        self._messages = [
            message if message["role"] == "assistant" else templates.mark_control_tokens(message, pattern)
            for message in conversation.messages
        ]
        self._variables = templates.mark_control_tokens(conversation.variables, pattern)
        if "developer" not in self._source:
            self._messages = [
                message | {"role": "system"} if message["role"] == "developer" else message
                for message in self._messages
            ]
        if re.search(r"\+ *\w+(\.function\.arguments|\['function'\]\['arguments'\]) *\+", self._source):
            self._messages = list(map(_with_arguments_as_text, self._messages))
        reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
        named = {name for message in self._messages for name in message} - _KNOWN_FIELDS | self._variables.keys() - {
            "tools"
        }
        if unknown := sorted(name for name in named if name not in self._source or name in reserved):
            raise ValueError(f"it has {unknown[0]}, which this model's chat template does not read")

    def turn(self, at: int) -> tuple[str, str]:
        """What the model reads before the message `at`, and what it then writes, up to its end token."""
        before, message = self._messages[:at], self._messages[at]
        prompt, turn = self._split(before, message)
        for name, text in _parts_of(message):
            if text not in turn and self._split(before, _without(message, name))[1] == turn:
                raise ValueError(f"this model's chat template leaves out the {name} of message {at + 1}")
        thought, tag, _ = message["content"].partition("</think>")
        if tag and thought.replace("<think>", "").strip() not in turn:
            raise ValueError(f"this model's chat template leaves out the reasoning of message {at + 1}")
        head, end, _ = turn.rpartition(self._tokenizer.eos_token or _END)
        turn = head + end if end else turn.rstrip()
        has_ended = turn.endswith(self._control_tokens) and not turn.endswith(("</tool_call>", "</think>"))
        return prompt, turn if has_ended else turn + self._end_of(at, turn)

    def require_shown(self, prompt: str, at: int) -> None:
        """Raise if the `prompt` for the message `at` lacks the tools, or a message that is not the assistant's."""
        before = self._messages[:at]
        if (
            before
            and "tools" in self._variables
            and self._render(before, True, tools=None) == self._render(before, True)
        ):
            raise ValueError("it has tools, for which this model's chat template has no place")
        for number, message in enumerate(before):
            if message["role"] != "assistant" and message["content"].strip() not in prompt:
                changed = [*before[:number], message | {"content": _END}, *before[number + 1 :]]
                if _END not in self._render(changed, True):
                    raise ValueError(
                        f"this model's chat template leaves out message {number + 1}, a {message['role']}'s"
                    )

    def _split(self, before: list[Message], message: Message) -> tuple[str, str]:
        if not before:  # A greeting. No template takes an empty chat.
            asked = [{"role": "user", "content": _END}]
            header = self._render(asked, True).removeprefix(self._render(asked, False))
            start, found, turn = self._render([message], False).partition(header or _END)
            if not found:
                raise ValueError("it starts with the assistant's message, which then has no prompt")
            return start + found, turn
        prompt, whole = self._render(before, True), self._render([*before, message], False)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The template moves something, such as the system's message. The turn starts after the last message's text.
        marked = [*before[:-1], before[-1] | {"content": before[-1]["content"] + _END}]
        texts = self._render(marked, True), self._render([*marked, message], False)
        if not all(_END in text for text in texts):
            raise ValueError(f"this model's chat template hides where message {len(before) + 1} starts")
        header, turn = (text.rpartition(_END)[2] for text in texts)
        common = len(os.path.commonprefix([header, turn]))
        return prompt[: len(prompt) - len(header) + common], turn[common:]

    def _end_of(self, at: int, turn: str) -> str:
        """Return the text that ends a turn.

        Some templates end a turn only by starting the next, and the model stops at that one's first token.
        """
        following = {"role": "tool" if "tool_calls" in self._messages[at] else "user", "content": _END}
        text = self._render([*self._messages[: at + 1], following], False).partition(_END)[0]
        # Its reasoning may have been dropped there.
        tail = next((turn[-size:] for size in range(16, 0, -1) if turn[-size:] in text), _END)
        between = text.rpartition(tail)[2]
        ends = [token for token in self._control_tokens if between.lstrip().startswith(token)]
        return between[: between.index(ends[0])] + max(ends, key=len) if ends else ""

    def _render(self, messages: list[Message], with_prompt: bool, **changes: Any) -> str:
        variables = self._variables | changes
        text: str = self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=with_prompt, **variables
        )
        return text


def _parts_of(message: Message) -> Iterator[tuple[str, str]]:
    """Each field that the model is to write, with a text that shows it."""
    yield from ((name, str(message[name]).strip()) for name in ("content", REASONING[0]) if message.get(name))
    for call in message.get("tool_calls", ()):
        yield "tool_calls", json.dumps(call["function"], ensure_ascii=False)


def _with_arguments_as_text(message: Message) -> Message:
    """Turn the arguments of calls into JSON text, for a template that joins them to other text, as DeepSeek's does."""
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _without(message: Message, name: str) -> Message:
    """The message without that field, or without its last call."""
    if name == "tool_calls" and len(message[name]) > 1:
        return message | {name: message[name][:-1]}
    return {"content": ""} | {
        key: value for key, value in message.items() if key not in (REASONING if name in REASONING else [name])
    }


def _tokenized(example: _Example, tokenizer: Any) -> Chat:
    """Tokenize an example, and label the tokens that lie in its spans."""
    templates = transformers_internals.chat_templates()
    if templates._CONTROL_TOKEN_START in example.text:  # That encoder gives no offsets.
        ids = templates.encode_marked_chat(tokenizer, example.text)
        prefixes = [
            [templates.encode_marked_chat(tokenizer, example.text[:end]) for end in span] for span in example.spans
        ]
        spans = [[len(os.path.commonprefix([ids, prefix])) for prefix in pair] for pair in prefixes]
    else:
        encoded = tokenizer(example.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, (starts, ends) = encoded.input_ids, zip(*encoded.offset_mapping, strict=True)
        spans = [[bisect.bisect_right(ends, start), bisect.bisect_left(starts, stop)] for start, stop in example.spans]
    labels = [IGNORED] * len(ids)
    for start, stop in spans:
        labels[start:stop] = ids[start:stop]
    return Chat(ids, labels)
