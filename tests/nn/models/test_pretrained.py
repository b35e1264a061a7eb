"""`from_pretrained` gives the model that transformers gives for the same arguments and files."""

import json

import pytest

import raypar
from raypar import nn
from tests.nn.oracle import assert_same, tiny


def compare(name, **options):
    import transformers

    expected, model = (
        transformers.AutoModelForCausalLM.from_pretrained(name, **options),
        nn.from_pretrained(name, **options),
    )
    assert_same(model, expected)
    assert len(list(model.parameters())) == len(list(expected.parameters())) and model.dtype == expected.dtype
    assert model.generation_config.eos_token_id == expected.generation_config.eos_token_id


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_options_choose_the_same_files(world, tmp_path):
    cached = tmp_path / "cache" / "models--example--tiny"
    tiny("llama").save_pretrained(tmp_path)
    tiny("llama", seed=1, eos_token_id=5).save_pretrained(tmp_path / "best", max_shard_size="20KB")
    tiny("llama", seed=2).save_pretrained(tmp_path, variant="ema")
    tiny("llama", seed=3).save_pretrained(cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    world.run(compare, tmp_path, subfolder="best", dtype="auto")
    world.run(compare, tmp_path, variant="ema", torch_dtype="float64")
    world.run(compare, "example/tiny", cache_dir=cached.parent, local_files_only=True)


def test_a_head_of_its_own_and_the_files_type_win_over_the_config(world, tmp_path):
    tiny("llama", tie_word_embeddings=False).bfloat16().save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True, dtype=None)
    world.run(compare, tmp_path)


@pytest.mark.parametrize("option", ["device_map", "gguf_file", "ignore_mismatched_sizes", "key_mapping", "config"])
def test_an_option_that_is_not_honoured_is_an_error(world, tmp_path, option):
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(raypar.RankError, match=f"UsageError.* has no {option}, nor does raypar"):
        world.run(nn.from_pretrained, tmp_path, **{option: "auto"})
