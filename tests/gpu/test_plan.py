"""A plan's activations, against what the device's allocator counts."""

import pytest

from tests.helpers import beyond_the_sample
from tests.planner.memory import measured_activations
from tests.planner.test_plan import SMALL, TOKENS, row_for, saved

SMALL_GPT2 = {"vocab_size": 2000, "n_embd": 160, "n_inner": 640, "n_layer": 6, "n_positions": 1024}


@pytest.mark.parametrize(
    "name, changes, layout, options",
    [
        ("llama", SMALL, "dp=4", {}),  # Shared heads in float32, for which torch before 2.14 has no fused kernel.
        ("qwen3", SMALL, "tp=2,pp=2", {"dtype": "bfloat16"}),
        ("llama", SMALL, "dp=4", {"dtype": "bfloat16"}),
        ("mistral", SMALL | {"sliding_window": 100}, "dp=4", {"dtype": "bfloat16"}),
        ("gpt2", SMALL_GPT2, "pp=4", {}),
        beyond_the_sample("llama", SMALL, "tp=2,cp=2", {}),
        ("llama", SMALL, "tp=2,dp=2", {"checkpointing": True}),
        beyond_the_sample("mixtral", {}, "dp=2,pp=2,ep=2", {}),
    ],
)
def test_activations_are_within_a_fifth_of_what_ranks_allocate(worlds, tmp_path, name, changes, layout, options):
    row = row_for(layout, saved(name, tmp_path, **changes), train=True, tokens=TOKENS, batch=4, **options)
    measured = worlds.get(layout).run(measured_activations, tmp_path, 4, TOKENS, **options)[row.rank]
    assert row.activations == pytest.approx(measured, rel=0.2)
