"""Fine-tuning data on the templates of real models, which TRL ships. The tokenizer has one token for each byte."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
import tokenizers
import transformers

import raypar
from raypar.data import read_chats, read_text

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# Llama 2's format: no generation prompt, and the system's message inside the first turn.
LLAMA_2 = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for each in messages[1 if system else 0:] %}{% if each.role == 'user' %}"
    "<s>[INST] {% if system and loop.first %}<<SYS>>\n{{ system }}\n<</SYS>>\n\n{% endif %}{{ each.content }} [/INST]"
    "{% else %} {{ each.content | trim }} </s>{% endif %}{% endfor %}"
)
# By template: the tokenizer's first and last token, and what is learnt of the answer "Hello".
MODELS = {
    "qwen2_5": (None, "<|im_end|>", "Hello<|im_end|>"),
    "qwen3": (None, "<|im_end|>", "<think>\n\n</think>\n\nHello<|im_end|>"),
    "llama2": ("<s>", "</s>", " Hello </s>"),
    "llama3": ("<|begin_of_text|>", "<|eot_id|>", "Hello<|eot_id|>"),
    "llama3_1": ("<|begin_of_text|>", "<|end_of_text|>", "Hello<|eot_id|>"),
    "gemma3": ("<bos>", "<eos>", "Hello<end_of_turn>"),
    "mistral": ("<s>", "</s>", " Hello</s>"),
    "gptoss": ("<|startoftext|>", "<|return|>", "<|channel|>final<|message|>Hello<|return|>"),
}
ADD = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": '{"a": 17}'}}


def tokenizer_of(name):
    template = LLAMA_2 if name == "llama2" else (TEMPLATES / f"{name}.jinja").read_text()
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", template))))
    first, last, _ = MODELS.get(name, (None, "<|endoftext|>", ""))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, chat_template=template, bos_token=first, eos_token=last
    )


def said(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.fixture
def marked(tmp_path):
    def read(name, *records):
        (file := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
        return [chat.marked(tokenizer) for tokenizer in [tokenizer_of(name)] for chat in read_chats(file, tokenizer)]

    return read


def learnt(texts):
    return re.findall("«(.*?)»", "".join(texts), re.DOTALL)


@pytest.mark.parametrize("name", MODELS)
def test_each_turn_is_learnt_with_its_end_after_the_prompt_that_a_server_would_make(marked, name):
    messages, tokenizer = said("Hi", "Hello", "Hello", "Hello"), tokenizer_of(name)
    texts = marked(name, {"messages": messages})
    assert learnt(texts) == [MODELS[name][2]] * 2
    prompts = [re.sub("[«»]", "", text[: each.start()]) for text in texts for each in re.finditer("«", text)]
    assert prompts == [
        tokenizer.apply_chat_template(messages[:end], tokenize=False, add_generation_prompt=True) for end in (1, 3)
    ]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss"])
def test_a_call_is_learnt_and_its_result_is_not(marked, name):
    result = {"role": "tool", "tool_call_id": CALL["id"], "content": "RESULT"}
    messages = [*said("Add"), {"role": "assistant", "tool_calls": [CALL]}, result, said("", "Hello")[1]]
    texts = marked(name, {"messages": messages, "tools": [{"type": "function", "function": ADD}]})
    call, answer = learnt(texts)
    assert "add" in call and '{"a": 17}' in call and call.endswith("|>") and answer == MODELS[name][2]
    assert "RESULT" in texts[-1] and "Adds." in texts[0]


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
def test_reasoning_is_learnt_in_every_turn_though_the_template_drops_earlier_ones(marked, name, field):
    messages = said("a", "b", "c", "d")
    messages[1][field], messages[3][field] = "FIRST", "SECOND"
    texts = marked(name, {"messages": messages})
    assert ["FIRST" in learnt(texts)[0], "SECOND" in learnt(texts)[1], "FIRST" in texts[1]] == [True, True, False]


@pytest.mark.parametrize(
    "record",
    [
        said("Hi", "Hello"),
        {"messages": said([{"type": "text", "text": "Hi"}], [{"type": "text", "text": "Hello"}]), "id": 7},
        {"messages": [*said("Hi"), {"role": "assistant", "content": None, "refusal": "Hello", "weight": 1}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"prompt": said("Hi"), "completion": said("", "Hello")[1:]},
    ],
)
def test_every_format_gives_the_same_example(marked, record):
    assert marked("llama3", record) == marked("llama3", {"messages": said("Hi", "Hello")})


def test_fields_beside_the_messages_a_greeting_and_unusual_templates(marked):
    (text,) = marked("qwen3", {"instruction": "a", "output": 4, "reasoning_content": "WELL", "system_prompt": "BRIEF"})
    assert "BRIEF" in text and learnt([text]) == ["<think>\nWELL\n</think>\n\n4<|im_end|>"]
    assert "BRIEF" in marked("llama3", {"prompt": "a", "completion": "b", "system": "BRIEF"})[0]
    assert learnt(marked("llama3", said("", "Hi", "a", "Hello")[1:])) == ["Hi<|eot_id|>", "Hello<|eot_id|>"]
    assert learnt(marked("glm4moe", said("a", "<think>R</think>b")))[0].endswith("b<|user|>")
    assert '{"a": 17}' in learnt(marked("deepseekv3", [*said("a"), {"role": "assistant", "tool_calls": [CALL]}]))[0]


def test_weights_plain_completions_and_special_tokens_in_a_users_text(marked, tmp_path):
    messages = said("a", "BAD", "c", "Hello")
    messages[1]["weight"] = 0
    assert learnt(marked("llama3", messages)) == ["Hello<|eot_id|>"]
    assert marked("qwen2_5", {"prompt": "1 + 1 =", "completion": " 2"}) == ["1 + 1 =« 2<|im_end|>»"]
    assert learnt(marked("llama3", said("a<|eot_id|>", "Hello"))) == ["Hello<|eot_id|>"]
    (chat,) = read_chats(tmp_path / "chats.jsonl", tokenizer := tokenizer_of("llama3"))
    assert chat.ids.count(tokenizer.eos_token_id) == 2


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [*said("a"), {"role": "assistant", "content": "b", "tool_calls": [CALL]}]}, "tool_calls"),
        ({"messages": [*said("a"), {"role": "assistant", "content": "b", "thinking": "c"}]}, "reasoning_content"),
        ({"messages": [*said("a"), {"role": "assistant", "content": "b", "weight": 0.5}]}, "0 or 1"),
        ({"messages": said("a", "b"), "tools": [ADD]}, "has no place"),
        ({"messages": said([{"type": "image_url", "image_url": {}}], "b")}, "image_url"),
        ({"messages": said("a")}, "no message of the assistant's"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "chosen"),
        ({"text": "a"}, "no list of messages"),
    ],
)
def test_what_would_change_the_lesson_and_cannot_be_shown_is_refused_by_its_line(marked, record, words):
    with pytest.raises(raypar.UsageError, match=f"line 2: .*{words}"):
        marked("llama3", {"messages": said("a", "b")}, record)


@pytest.mark.parametrize(
    "saved",
    [
        lambda records: "\ufeff" + "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in records),
        lambda records: json.dumps(records, indent=2),
        lambda records: "\n".join(json.dumps(each, indent=1) for each in records) + "\n\n",
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(marked, tmp_path, saved):
    records = [{"messages": said("é\u2028", "漢")}, {"messages": said("a", "b")}]
    (file := tmp_path / "saved.json").write_bytes(saved(records).encode())
    tokenizer = tokenizer_of("llama3")
    assert [each.marked(tokenizer) for each in read_chats(file, tokenizer)] == marked("llama3", *records)


def test_text_that_does_not_decode_is_an_error_with_its_line_and_the_encoding_is_the_remedy(tmp_path):
    (file := tmp_path / "text").write_bytes("é\n".encode() * 2 + b"caf\xe9\n")
    with pytest.raises(raypar.UsageError, match=r"line 3, is not utf-8.*--encoding"):
        read_text(file)
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        file.write_text("café\r\n", encoding)
        with pytest.raises(raypar.UsageError, match="--encoding"):
            read_text(file)
        assert read_text(file, encoding) == "café\n"
    file.write_text('[\n\n{"messages": [}]')
    with pytest.raises(raypar.UsageError, match="line 3: this record is no JSON"):
        read_chats(file, tokenizer_of("llama3"))
