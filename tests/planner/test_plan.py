"""A plan's figures, against what real ranks then hold and send."""

import json

import pytest
import torch

import raypar
from raypar import nn
from tests import architectures
from tests.helpers import beyond_the_sample, cli, this_ray
from tests.nn.meters import traffic
from tests.nn.oracle import tiny
from tests.planner.memory import tokens

LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}
SMALL = {"vocab_size": 2000, "hidden_size": 144, "intermediate_size": 400, "num_hidden_layers": 6}
TOKENS = 512


def row_for(layout, *args, **options):
    """With no room at all, every layout is listed."""
    layout = raypar.Layout.parse(layout)
    rows = raypar.plan(*args, devices=layout.world_size, memory="1MiB", **options).rows
    return next(each for each in rows if each.layout == layout)


def saved(name, folder, **changes):
    (architectures.tiny if name in ("mixtral", "gemma2") else tiny)(name, **changes).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "name, layout, dtype",
    [
        ("llama", "tp=2,dp=2", "bfloat16"),
        beyond_the_sample("llama", "tp=4", "float32"),
        ("llama", "cp=2,pp=2", "bfloat16"),
        ("gpt2", "tp=2,pp=2", "float32"),
        ("mixtral", "tp=2,dp=2,ep=2", "bfloat16"),
        beyond_the_sample("mixtral", "dp=4,ep=2", "float32"),
        beyond_the_sample("phi3", "pp=4", "bfloat16"),
        beyond_the_sample("gemma2", "tp=2,pp=2", "bfloat16"),
    ],
)
def test_weights_gradients_and_optimizer_state_are_exact(world, tmp_path, name, layout, dtype):
    def held():
        model = nn.from_pretrained(tmp_path, dtype=dtype)
        pipeline, optimizer = nn.pipeline(model, microbatches=2), nn.optimizer(torch.optim.AdamW, model)
        pipeline.step(tokens(2, 8))
        optimizer.step()
        state = [each for slots in optimizer.state.values() for each in slots.values()]
        parameters = list(model.parameters())
        return [sum(each.nbytes for each in it) for it in (parameters, [each.grad for each in parameters], state)]

    row = row_for(layout, saved(name, tmp_path), train=True, dtype=dtype, tokens=4096)
    assert world.with_layout(layout).run(held)[row.rank] == [row.weights, row.gradients, row.optimizer]


@pytest.mark.parametrize(
    "layout, options",
    [
        ("tp=4", {}),
        ("cp=2,dp=2", {}),
        ("tp=2,dp=2", {"sequence_parallel": True, "fully_shard": True}),
        beyond_the_sample("dp=4", {}),
        beyond_the_sample("pp=4", {}),
    ],
)
def test_the_bytes_sent_are_those_of_a_real_step(world, tmp_path, layout, options):
    def sent():
        model = nn.from_pretrained(tmp_path, **options)
        rows = 4 // raypar.current().layout.dp
        pipeline, optimizer = nn.pipeline(model, microbatches=rows), nn.optimizer(torch.optim.AdamW, model)
        pipeline.step(tokens(rows, 8))
        with traffic() as counted:
            pipeline.step(tokens(rows, TOKENS))
            optimizer.step()
        return counted.total()

    row = row_for(layout, saved("qwen2", tmp_path, **SMALL), train=True, tokens=TOKENS, batch=4, **options)
    assert row.sent == pytest.approx(max(world.with_layout(layout).run(sent)), rel=0.05)


def test_a_fully_sharded_ranks_shares_are_exact(world, tmp_path):
    def held():
        model = nn.from_pretrained(tmp_path, dtype="bfloat16", fully_shard=True)
        optimizer = nn.optimizer(torch.optim.AdamW, model)
        nn.pipeline(model).step(tokens(2, 8))
        optimizer.step()
        local = [[each.to_local() for each in (parameter, parameter.grad)] for parameter in model.parameters()]
        state = [each for slots in optimizer.state.values() for each in slots.values()]
        return [sum(each.nbytes for each in it) for it in (*zip(*local, strict=True), state)]

    row = row_for("tp=2,dp=2", saved("llama", tmp_path), train=True, dtype="bfloat16", fully_shard=True)
    assert world.with_layout("tp=2,dp=2").run(held)[row.rank] == [row.weights, row.gradients, row.optimizer]


def test_it_says_which_options_would_make_a_model_fit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"num_hidden_layers": 8}))
    options = {"devices": 2, "memory": "80GiB", "tokens": 4096, "train": True}
    plan = raypar.plan(tmp_path, **options)
    assert plan.layout is None and "One would with offload" in str(plan)
    assert all(raypar.plan(tmp_path, **options, **dict.fromkeys(names, True)).layout for names in plan.remedies)


def test_the_cache_is_what_the_engine_needs(world, tmp_path):
    def most_tokens(size):
        return nn.Engine(nn.from_pretrained(tmp_path), size)._capacity

    row = row_for("tp=2,pp=2", saved("llama", tmp_path, **SMALL), tokens=TOKENS, batch=3)
    assert world.with_layout("tp=2,pp=2").run(most_tokens, row.cache) == [3 * TOKENS] * 4
    assert row.gradients == row.optimizer == row.snapshots == 0


def test_a_70b_config_needs_no_weights_and_no_ray(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    plan = raypar.plan(
        tmp_path / "config.json", devices=32, memory="80 GiB", tokens=4096, train=True, checkpointing=True
    )
    by_layout = {str(each.layout): each for each in plan.rows}
    assert by_layout["dp=32"].weights == 2 * 70_553_706_496 and not by_layout["dp=32"].fits
    assert plan.layout == plan.rows[0].layout and plan.rows[0].total < 72 << 30
    assert str(plan).endswith(f'raypar.launch("{plan.layout}")') and "70.6B" in str(plan)
    assert raypar.plan(tmp_path, devices=8, memory=80 << 30).layout == raypar.Layout(tp=8)
    # Four nodes would keep four times 14 bytes of each parameter, and eight have room.
    assert not plan.rows[0].snapshots_fit and "fits, but not its snapshots" in str(plan)
    assert raypar.plan(tmp_path, devices=64, memory="80 GiB", train=True, checkpointing=True).rows[0].snapshots_fit


@pytest.mark.parametrize(
    "options, words",
    [
        ({"memory": "80"}, "with its unit"),
        ({"memory": "plenty"}, "with its unit"),
        ({"devices": 0}, "devices"),
        ({"devices": 10**9}, "ranks"),
        ({"tokens": 1}, "tokens"),
        ({"dtype": "int8"}, "floating type"),
        ({"checkpointing": True}, "only in training"),
        ({"devices": 37, "batch": 1}, "larger batch"),
    ],
)
def test_what_cannot_be_planned_is_refused(tmp_path, options, words):
    with pytest.raises(raypar.RayparError, match=words):
        raypar.plan(saved("llama", tmp_path), **{"devices": 2, "memory": "1GiB"} | options)


def test_a_config_that_makes_no_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"hidden_act": "SILU"}))
    with pytest.raises(raypar.UsageError, match=r"Cannot build the model.*'SILU'"):
        raypar.plan(tmp_path, devices=8, memory="80GiB")


@pytest.mark.launches
def test_the_command_says_when_nothing_fits_or_the_config_is_broken(tmp_path):
    done = cli("plan", saved("llama", tmp_path), "--devices", 2, "--memory", "1MiB", "--train")
    assert done.returncode == 1 and "too large" in done.stdout and "Try more devices" in done.stdout
    (tmp_path / "config.json").write_text("{")
    done = cli("plan", tmp_path, "--devices", 2, "--memory", "1GiB")
    assert done.returncode == 2 and "Cannot read the config" in done.stderr and "Traceback" not in done.stderr


def test_measuring_times_the_best_and_a_layout_out_of_memory_is_a_row(local_ray, tmp_path):
    """Each of two replicas would need all 900 MiB of weights."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "vocab_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | sizes | {"num_hidden_layers": 14, "dtype": "float32"}))
    plan = raypar.plan(tmp_path, devices=2, memory="750MiB", tokens=8, measure={"device": "cpu"})
    outcomes = {str(each.layout): each.problem or each.seconds > 0 for each in plan.rows}
    assert outcomes == {"tp=2": True, "pp=2": True, "dp=2": "out of memory"}, plan
    assert plan.layout == min(plan.rows[:2], key=lambda each: each.seconds).layout and "out of memory" in str(plan)


@pytest.mark.long
def test_the_command_measures_training(local_ray, tmp_path):
    options = "--devices", 2, "--memory", "2GiB", "--tokens", 32, "--train", "--checkpointing", "--measure"
    done = cli("plan", saved("llama", tmp_path), *options, env=this_ray())
    assert done.returncode == 0 and done.stdout.count(" s\n") == 3 and "raypar.launch(" in done.stdout, done
