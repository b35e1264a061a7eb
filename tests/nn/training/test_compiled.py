import copy

import pytest
import torch

import raypar
from raypar import nn
from tests import architectures
from tests.faults import Injected
from tests.helpers import beyond_the_sample
from tests.nn.oracle import assert_same_step, close, on_device, own_rows, text, tiny


def adapted(model, **options):
    import peft

    return peft.get_peft_model(
        model, peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, **options)
    )


@pytest.mark.parametrize(
    ("layout", "name", "options"),
    [
        ("tp=2,pp=2", "qwen3", {}),
        ("tp=2,cp=2", "mistral", {"sequence_parallel", "lora"}),
        ("tp=2,dp=2", "llama", {"sequence_parallel", "fully_shard", "checkpointing"}),
    ],
)
def test_a_layer_is_one_graph(world, long, layout, name, options):
    def train():
        torch.compiler.reset()
        whole, graphs = tiny(name, num_hidden_layers=4), []
        inner = model = on_device(
            nn.tensor_parallel(copy.deepcopy(whole), sequence_parallel="sequence_parallel" in options)
        )
        if "lora" in options:
            whole, model = adapted(whole), adapted(model)
            nn.reshard(whole, model)
        if "checkpointing" in options:
            inner.train().gradient_checkpointing_enable()
        pipeline = nn.pipeline(nn.fully_shard(model) if "fully_shard" in options else model, microbatches=1)
        backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
        for layer in inner.model.layers:
            layer.compile(backend=backend, fullgraph=True)
        counts = []
        for batch in (text(4, 7), text(4, 7, seed=2), text(4, 9), text(4, 11))[: 4 if long else 2]:
            (loss := whole(**batch).loss).backward()
            close(pipeline.step(own_rows(batch)), loss.item())
            counts.append(sum("silu" in graph.print_readable(False) for graph in graphs))
        assert_same_step(model, whole)
        return counts

    # One for the first length, and one for all others. With LoRA, the first layer's input needs no gradient.
    for counts in world.with_layout(layout).run(train):
        assert counts == [count * (1 + ("lora" in options)) for count in (1, 1, 2, 2)[: len(counts)]]


def test_an_adapters_dropout_keeps_uneven_ranks_in_step_within_one_graph(world):
    def run():
        torch.compiler.reset()
        model = adapted(on_device(nn.tensor_parallel(tiny("qwen2", num_hidden_layers=2))), lora_dropout=0.5).train()
        for layer in model.get_base_model().model.layers:
            layer.compile(backend="eager", fullgraph=True)
        return [nn.pipeline(model)(text()).cpu() for _ in range(2)]

    first, second, *_ = world.run(run)
    assert first[0].equal(second[0]) and not first[0].equal(first[1])


@pytest.mark.parametrize(("layout", "how"), [("dp=2,pp=2", "wrapped"), ("tp=2,dp=2", "in place")])
def test_a_pipeline_runs_a_compiled_model_compiled(world, layout, how):
    def train():
        torch.compiler.reset()
        whole, graphs = tiny("qwen2", num_hidden_layers=2), []
        model = on_device(nn.tensor_parallel(copy.deepcopy(whole)))
        options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward}
        pipeline = nn.pipeline(
            torch.compile(model, **options) if how == "wrapped" else model.compile(**options) or model
        )
        counts = []
        for _ in range(3):
            (loss := whole(**text(4)).loss).backward()
            close(pipeline.step(own_rows(text(4))), loss.item())
            counts.append(len(graphs))
        assert_same_step(model, whole)
        assert counts[1] == counts[2] and any("silu" in graph.code for graph in graphs)

    world.with_layout(layout).run(train)


class Compiled:
    def __init__(self, backend):
        torch.compiler.reset()
        self.backend = backend
        self.whole = tiny("qwen2", num_hidden_layers=2)
        self.model = on_device(nn.tensor_parallel(copy.deepcopy(self.whole), sequence_parallel=True))
        self.pipeline = nn.pipeline(self.model, compile=True)

    def step(self, failing=None):
        if raypar.current().rank == failing:
            raise Injected("injected")
        for each in (self.model, self.whole):
            each.zero_grad()
        (loss := self.whole(**text(4)).loss).backward()
        with torch.compiler.set_stance(force_backend=self.backend):
            close(self.pipeline.step(own_rows(text(4))), loss.item())
        assert_same_step(self.model, self.whole)
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("backend", ["aot_eager", beyond_the_sample(None)])
def test_compile_true_outlives_a_failed_call_and_compiles_nothing_anew(world, backend):
    """With no backend forced, inductor compiles C++ for minutes."""
    before = world.run(lambda: torch._dynamo.utils.counters["stats"]["unique_graphs"])
    trainer = world.spawn(Compiled, backend)
    graphs = trainer.step()
    with pytest.raises(raypar.RankError, match="injected"):
        trainer.step(failing=1)
    assert trainer.step() == graphs != before


def test_a_model_whose_first_pass_is_watched_for_direct_reads_compiles(world):
    def train():
        torch.compiler.reset()
        whole = architectures.tiny("gemma2", num_hidden_layers=2, attn_implementation="eager")
        model = on_device(nn.tensor_parallel(copy.deepcopy(whole)))
        (loss := whole(**text(4)).loss).backward()
        with torch.compiler.set_stance(force_backend="aot_eager"):
            close(nn.pipeline(model, compile=True).step(own_rows(text(4))), loss.item())
        assert_same_step(model, whole)

    world.with_layout("tp=2,dp=2").run(train)
