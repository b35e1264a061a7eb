"""Many adapters on one model, against PEFT's merge of each in one process."""

import copy
import json
import os

import peft
import pytest
import torch

import raypar
from raypar import nn
from raypar.llm.adapter_sources import read_adapter
from tests.nn.inference.test_engine import assert_greedy, prompts_of
from tests.nn.oracle import tiny

GREEDY = {"temperature": 0, "stop_tokens": [], "max_new_tokens": 4}
CONFIGS = {
    "all": {"r": 3, "target_modules": "all-linear", "use_rslora": True},
    "some": {
        "r": 1,
        "target_modules": r".*\.[13]\..*(_proj|c_attn)",
        "rank_pattern": {"v_proj": 5},
        "alpha_pattern": {"o_proj": 2},
    },
}


def adapted(whole, folder, seed=0, **config):
    """Save a random adapter, and return the model with it merged."""
    torch.manual_seed(seed)
    is_conv1d = whole.config.model_type == "gpt2"
    model = peft.get_peft_model(
        copy.deepcopy(whole), peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=is_conv1d, **config)
    )
    model.save_pretrained(folder)
    return model.merge_and_unload()


class Holder:
    def __init__(self, folder, config=None, **options):
        self.model = nn.from_pretrained(folder, **options)
        if config:
            torch.manual_seed(0)
            self.model = peft.get_peft_model(self.model, peft.LoraConfig(init_lora_weights=False, **config))


@pytest.mark.parametrize(
    ("layout", "name", "options"),
    [
        ("tp=2,pp=2", "llama", {}),
        ("tp=4", "llama", {"sequence_parallel": True}),
        ("tp=2,dp=2", "gpt2", {}),
        ("tp=2,dp=2", "phi3", {"fully_shard": True}),
        ("dp=4", "qwen3", {}),
    ],
)
def test_each_answer_of_a_mix_is_that_of_its_adapter_merged(world, tmp_path, layout, name, options):
    (whole := tiny(name)).save_pretrained(tmp_path)
    merged = {None: whole} | {key: adapted(whole, tmp_path / key, **config) for key, config in CONFIGS.items()}
    llm = raypar.LLM(world.with_layout(layout).spawn(Holder, tmp_path, **options))
    for key in CONFIGS:
        llm.load_adapter(key, tmp_path / key)
    prompts, names = prompts_of(20) * 3 + prompts_of(1, 5, 3, 2), [*merged, *merged, "all"]
    answers = llm.generate(prompts, adapter=names, **GREEDY)
    for key, answer in zip(names, answers, strict=True):
        assert_greedy(merged[key], answer.prompt, answer)
    assert len({round(answer.logprobs[0], 3) for answer in answers[:3]}) == 3


def _triple(trainer):
    for layer in trainer.model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scale_layer(3)


def _count_tokens(holder):
    holder.read = []
    holder.model.get_input_embeddings().register_forward_hook(lambda _, args, __: holder.read.append(args[0].numel()))


@pytest.mark.parametrize(("layout", "options"), [("tp=2,pp=2", {}), ("tp=2,dp=2", {"fully_shard": True})])
def test_an_adapter_from_a_trainer_replaces_one_and_the_others_keep_their_pages(world, tmp_path, layout, options):
    (whole := tiny("llama")).save_pretrained(tmp_path / "base")
    holder, (prompt,) = world.with_layout("tp=4").spawn(Holder, tmp_path / "base"), prompts_of(17)
    world.run(_count_tokens, holder)
    llm = raypar.LLM(holder)
    adapted(whole, tmp_path / "first", **CONFIGS["some"])
    for name in "ab":
        llm.load_adapter(name, tmp_path / "first")
    llm.generate([prompt] * 3, adapter=[None, "a", "b"], **GREEDY)

    training = world.with_layout(layout)
    trainer = training.spawn(Holder, tmp_path / "base", CONFIGS["all"], **options)
    training.run(lambda it: nn.export(tmp_path / "second", it.model), trainer)
    llm.load_adapter("b", trainer)
    world.run(lambda it: it.read.clear(), holder)
    *_, answer = llm.generate([prompt] * 3, adapter=[None, "a", "b"], **GREEDY)
    assert world.run(lambda it: it.read[0], holder) == [1 + 1 + 17] * 4
    assert_greedy(peft.PeftModel.from_pretrained(whole, tmp_path / "second").merge_and_unload(), prompt, answer)

    on_trainer = raypar.LLM(trainer)
    before, _ = on_trainer.generate([prompt], **GREEDY), training.run(_triple, trainer)
    llm.load_adapter("b", trainer)
    (own,), (copied,) = on_trainer.generate([prompt], **GREEDY), llm.generate([prompt], adapter="b", **GREEDY)
    assert copied.logprobs == pytest.approx(own.logprobs, abs=1e-4) and (before[0].versions[0], own.versions[0]) == (
        0,
        1,
    )

    llm.drop_adapter("a")
    llm.generate([prompt], **GREEDY)
    assert llm.adapters == ["b"] and world.run(lambda it: len(it._adapters), llm._worker) == [1] * 4
    with pytest.raises(raypar.RankError, match="has no adapter"):
        llm.load_adapter("c", holder)
    for other, words in (
        ({"hidden_size": 72}, "made for another model"),
        ({"num_hidden_layers": 6}, "no linear layer of"),
    ):
        adapted(tiny("llama", **other), tmp_path / "other", **CONFIGS["all"])
        with pytest.raises(raypar.RankError, match=words):
            llm.load_adapter("b", tmp_path / "other")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "norm.weight"),
        ({"lora_bias": True}, "lora_B.bias"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_is_more_than_two_factors_is_refused(tmp_path, config, words):
    peft.get_peft_model(tiny("llama"), peft.LoraConfig(**{"target_modules": ["q_proj"], **config})).save_pretrained(
        tmp_path
    )
    with pytest.raises(raypar.UsageError, match=words):
        read_adapter(tmp_path, "model")


def test_files_as_people_save_them_read_alike_or_name_the_cause(tmp_path):
    adapted(tiny("llama"), tmp_path, **CONFIGS["all"])
    clean, config = read_adapter(tmp_path, "model"), tmp_path / "adapter_config.json"
    settings = json.loads(config.read_text())
    for encoding in ("utf-8-sig", "utf-16"):
        config.write_text(json.dumps(settings, indent=1), encoding, newline="\r\n")
        torch.testing.assert_close(read_adapter(tmp_path, "model").factors, clean.factors)
    config.write_text(json.dumps(settings | {"init_lora_weights": "pissa"}))
    with pytest.raises(raypar.UsageError, match="pissa"):
        read_adapter(tmp_path, "model")
    config.write_text(json.dumps(settings | {"lora_alpha": "16"}))
    with pytest.raises(raypar.CheckpointError, match="Make it a number"):
        read_adapter(tmp_path, "model")
    os.truncate(tmp_path / "adapter_model.safetensors", 500)
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(raypar.CheckpointError, match="Cannot read an adapter"):
            read_adapter(folder, "model")
