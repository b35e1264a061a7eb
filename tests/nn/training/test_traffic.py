"""A step's bytes beside Megatron's formulas, for ring collectives."""

import pytest
import torch

import raypar
from raypar import nn
from tests.nn.meters import traffic
from tests.nn.oracle import on_device, tiny

LAYERS, HIDDEN, HEADS, PAIRS, ROWS, TOKENS = 24, 64, 8, 4, 2, 48
SIZES = {"hidden_size": HIDDEN, "intermediate_size": 128, "num_hidden_layers": LAYERS, "vocab_size": 256}
SIZES |= {"num_attention_heads": HEADS, "num_key_value_heads": PAIRS}


def megatrons(layout, parameters, stage, sequence_parallel, fully_shard):
    """The bytes that a rank sends, with bfloat16 weights and activations, and float32 gradients."""

    def ring(ranks):
        return (ranks - 1) / ranks

    hidden = 2 * ROWS * TOKENS // layout.cp * HIDDEN
    layers, is_first, is_last = LAYERS // layout.pp, stage == 0, stage == layout.pp - 1
    # Each is an all-reduce, or a reduce-scatter and an all-gather: four in a layer, and one at each end.
    sent = 2 * ring(layout.tp) * hidden * (4 * layers + is_first + is_last)
    # The queries, keys, values and outputs, and their gradients, go through an all-to-all.
    sent += 2 * ring(layout.cp) * hidden / layout.tp * (2 + 2 * PAIRS / HEADS) * layers
    sent += hidden / (layout.tp if sequence_parallel else 1) * (2 - is_first - is_last)
    # A reduce-scatter and an all-gather; when fully sharded, those and another all-gather in each microbatch.
    return sent + ring(layout.dp * layout.cp) * parameters * (ROWS * (4 + 2 + 2) if fully_shard else 4 + 2)


@pytest.mark.parametrize(
    ("layout", "sequence_parallel", "fully_shard"),
    [
        ("dp=4", False, False),
        ("tp=4", False, False),
        ("tp=4", True, False),
        ("cp=4", False, False),
        ("tp=2,pp=2", True, False),
        ("tp=2,cp=2", True, False),
        ("dp=2,pp=2", False, False),
        ("tp=2,dp=2", True, True),
    ],
)
def test_a_step_sends_what_megatrons_does(world, layout, sequence_parallel, fully_shard):
    def ratio():
        me = raypar.current()
        model = on_device(nn.tensor_parallel(tiny("qwen2", **SIZES), sequence_parallel=sequence_parallel)).bfloat16()
        pipeline = nn.pipeline(nn.fully_shard(model) if fully_shard else model, microbatches=ROWS)
        optimizer = nn.optimizer(torch.optim.AdamW, model)
        for _ in range(2):
            with traffic() as sent:
                pipeline.step({"input_ids": torch.arange(ROWS * TOKENS).view(ROWS, TOKENS)})
                nn.clip_grad_norm(model, 1.0)
                optimizer.step()
                optimizer.zero_grad()
        if sequence_parallel or me.layout.tp == 1:
            assert sent["all_reduce"] < 0.1 * sent.total()
        return sent.total() / megatrons(me.layout, model.num_parameters(), me.coords.pp, sequence_parallel, fully_shard)

    assert all(0.99 < each <= 1.05 for each in world.with_layout(layout).run(ratio))
