"""Float8 and MXFP4 checkpoints, against transformers' own loading of them; and an adapter's folder."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import raypar
from raypar import nn
from raypar.nn.models import tensor_files
from tests import architectures
from tests.nn.oracle import assert_same, close, text, tiny


def _rewrite(folder, change, quantization):
    tensors = safetensors.torch.load_file(file := folder / "model.safetensors")
    safetensors.torch.save_file(
        {new: value for key, old in tensors.items() for new, value in change(key, old).items()}, file
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def _float8(folder, block):
    """Returns the weights as they are meant, worked out block by block."""
    meant = {}

    def change(key, weight):
        meant[key] = weight
        if "_proj.weight" not in key:
            return {key: weight}
        scales = torch.rand(*(-(-size // block) for size in weight.shape)) / 100 + 0.01
        each = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: len(weight), : weight.size(1)]
        meant[key] = (values := (weight / each).to(torch.float8_e4m3fn)).float() * each
        return {key: values, f"{key}_scale_inv": scales}

    _rewrite(folder, change, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block] * 2})
    return meant


def _loads_as(folder, whole):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_files, "READ_BYTES", 1000)
        assert_same(model := nn.from_pretrained(folder, dtype=torch.bfloat16), whole, compare=_equal)
    assert not hasattr(model.config, "quantization_config")


def _equal(found, expected, msg):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=msg)


@pytest.mark.parametrize(
    ("name", "layout", "block"), [("qwen3_moe", "tp=2,dp=2,ep=2", 16), ("deepseek_v3", "tp=2,pp=2", 20)]
)
def test_float8_is_widened_also_where_the_last_block_is_short(world, tmp_path, name, layout, block):
    architectures.tiny(name).save_pretrained(plain := tmp_path / "plain")
    architectures.tiny(name).save_pretrained(tmp_path)
    safetensors.torch.save_file(_float8(tmp_path, block), plain / "model.safetensors")
    world.with_layout(layout).run(
        lambda: _loads_as(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.bfloat16))
    )


def test_mxfp4_is_widened_as_transformers_does_it(world, tmp_path):
    def change(key, weight):
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {key: weight}
        shape = len(weight), weight.size(2), weight.size(1) // 32
        blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(118, 124, shape)
        return {f"{key}_blocks": blocks.byte(), f"{key}_scales": scales.byte()}

    def check():
        options = {"dtype": torch.bfloat16, "quantization_config": transformers.Mxfp4Config(dequantize=True)}
        _loads_as(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options))

    architectures.tiny("gpt_oss", intermediate_size=64).save_pretrained(tmp_path)
    _rewrite(tmp_path, change, {"quant_method": "mxfp4"})
    world.with_layout("tp=2,dp=2,ep=2").run(check)


def test_other_quantizations_and_missing_scales_are_refused(world, tmp_path):
    for method, words in (("gptq", "quantized with gptq"), ("fp8", "has no .*_scale_inv")):
        tiny("qwen2").save_pretrained(tmp_path)
        _rewrite(tmp_path, lambda key, weight: {key: weight.to(torch.float8_e4m3fn)}, {"quant_method": method})
        with pytest.raises(raypar.RankError, match=words):
            world.run(nn.from_pretrained, tmp_path)


@pytest.mark.parametrize(("layout", "options"), [("tp=2,pp=2", {}), ("dp=4", {"fully_shard": True})])
def test_an_adapters_folder_loads_with_its_base(world, tmp_path, layout, options):
    import peft

    tiny("qwen2").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    whole = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config).eval()
    whole.save_pretrained(tmp_path / "adapter")
    found = world.with_layout(layout).run(
        lambda: nn.pipeline(nn.from_pretrained(tmp_path / "adapter", **options)).step(text())
    )
    close(found, [whole(**text()).loss.item()] * 4)
