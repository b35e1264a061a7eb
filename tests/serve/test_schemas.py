"""Requests' bodies and calls of tools, with no server."""

import json
import tracemalloc

import pytest
import transformers
from openai.types import completion_create_params
from openai.types.chat import ChatCompletionStreamOptionsParam
from openai.types.chat import completion_create_params as chat_create_params

from raypar.serve import schemas
from raypar.serve.language import Language
from raypar.serve.schemas import Chat, Completion
from raypar.serve.tools import Auto
from raypar.serve.web import Refusal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
REFUSED = {"audio", "moderation", "reasoning_effort", "web_search_options"}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def read(schema, fields):
    return schema.read(json.dumps(fields).encode())


@pytest.mark.parametrize(
    ("schema", "theirs"),
    [
        (Chat, chat_create_params.CompletionCreateParamsStreaming),
        (Completion, completion_create_params.CompletionCreateParamsStreaming),
        (schemas.StreamOptions, ChatCompletionStreamOptionsParam),
    ],
)
def test_each_of_openais_fields_is_honoured_ignored_or_refused_on_purpose(schema, theirs):
    assert set(theirs.__annotations__) <= {*schema.model_fields, *schemas.IGNORED, *schemas.NEUTRAL, *REFUSED}


def test_options_that_ask_for_nothing_are_taken_and_the_others_named():
    idle = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "service_tier": "auto", "logprobs": False}
    idle |= {"safety_identifier": "a", "prompt_cache_key": "b", "stream_options": {"include_obfuscation": False}}
    assert read(Chat, HELLO | idle) == read(Chat, HELLO)
    for name in (*REFUSED, "store", "functions", "modalities"):
        with pytest.raises(Refusal, match=f"'{name}' is not supported"):
            read(Chat, HELLO | {name: ["audio"]})


@pytest.mark.parametrize(
    ("schema", "fields"),
    [
        (Completion, {"prompt": [None] * 200_000}),
        (Completion, {"prompt": [[None] * 200_000]}),
        (Completion, {"prompt": "a", "stop": [None] * 200_000}),
        (Completion, {"prompt": "a", "logit_bias": {f"x{at}": 0 for at in range(50_000)}}),
        (Completion, {"prompt": "a"} | {f"x{at}": 0 for at in range(50_000)}),
        (Chat, {"messages": [{}] * 200_000}),
        (Chat, {"messages": [{"role": "user", "content": [None] * 200_000}]}),
    ],
)
def test_a_body_with_many_faults_is_refused_at_the_first(schema, fields):
    body = json.dumps({"model": "m", **fields}).encode()
    with pytest.raises(Refusal) as caught:
        schema.read(body)
    assert caught.value.__context__.error_count() < 10
    tracemalloc.start()
    try:
        with pytest.raises(Refusal):
            schema.read(body)
        assert tracemalloc.get_traced_memory()[1] < 30 * len(body)
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def language():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = "{% if tools %}{{ tools | tojson }} <tool_call>{% endif %}{{ messages | tojson }}"
    return Language("m", transformers.AutoConfig.from_pretrained(MODEL), tokenizer, 100, [])


def test_tools_calls_and_their_results_reach_the_template(language):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "2"}]
    tools, _, messages = language.chat_prompt(read(Chat, HELLO | {"messages": turns, "tools": [TOOL]})).partition(
        "<tool_call>"
    )
    asked, answered = json.loads(messages)
    assert (json.loads(tools), asked["tool_calls"][0]["function"]["arguments"]) == ([TOOL], {"a": 1})
    assert answered == turns[1]


CALL = '<tool_call>\n{"name": "add", "arguments": {"a": "é"}}\n</tool_call>'


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("It is 1 < 2.", "It is 1 < 2.", 0),
        (f"Wait.\n{CALL}\n{CALL}", "Wait.", 2),
        ("So <tool_call>{oops}</tool_call> no", "So <tool_call>{oops}</tool_call> no", 0),
        (CALL[:30], CALL[:30], 0),
    ],
)
def test_calls_are_found_however_the_text_is_cut_and_broken_ones_stay_text(language, text, content, calls, size):
    reader = Auto(read(Chat, HELLO | {"tools": [TOOL]}), "", language)
    said = [reader.read(text[at : at + size], at + size >= len(text)) for at in range(0, len(text), size)]
    assert "".join(each.content for each in said).rstrip() == content
    found = [call["function"] for each in said for call in each.calls]
    assert found == [{"name": "add", "arguments": '{"a": "é"}'}] * calls
