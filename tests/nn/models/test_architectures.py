"""A sample of `make test-models`; mixtures of experts over several axes at once; and models that have no plan."""

import copy
import functools

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.nn import functional

import raypar
from raypar import nn
from raypar.nn.models.tensor_files import TensorFiles
from tests import architectures
from tests.nn.oracle import assert_same, assert_same_step, close, on_device, own_rows, text


@pytest.mark.parametrize("name", ["gemma2", "olmo2", "gpt_neox", "granite", "bamba"])
def test_a_sample_of_the_sweep(world, tmp_path, name):
    assert architectures.save(name, tmp_path) is None
    assert world.with_layout("tp=2,pp=2").run(architectures.compare, name, tmp_path) == ["right"] * 4


@pytest.mark.parametrize(
    ("name", "layout", "options", "words"),
    [
        ("dory", "dp=2,pp=2", {}, "each layer once and in order"),
        ("qwen3_next", "tp=4", {"is_packed": True}, "one document into the next"),
        ("qwen4_text", "tp=4", {"sequence_parallel": True}, "hyper_connection is no block"),
    ],
)
def test_what_would_be_wrong_is_refused(world, tmp_path, name, layout, options, words):
    assert architectures.save(name, tmp_path) is None
    with pytest.raises(raypar.RankError, match=words):
        world.with_layout(layout).run(architectures.compare, name, tmp_path, **options)


@pytest.mark.parametrize(
    ("name", "layout", "rows"),
    [
        ("mixtral", "tp=2,dp=2,ep=2", 5),
        ("mixtral", "dp=2,pp=2,ep=2", 1),
        ("qwen3_moe", "tp=2,pp=2,ep=2,etp=1", 3),
        ("deepseek_v3", "tp=2,pp=2", 3),
        ("gpt_oss", "dp=4,ep=2,etp=2", 5),
    ],
)
def test_experts_train_with_their_auxiliary_loss(world, tmp_path, name, layout, rows):
    def train():
        import transformers

        options = {} if name == "deepseek_v3" else {"output_router_logits": True, "router_aux_loss_coef": 2.0}
        whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager", **options)
        model = nn.from_pretrained(tmp_path, **options)
        pipeline, batch = nn.pipeline(model, microbatches=2), text(rows)
        (loss := whole(**batch).loss).backward()
        with torch.no_grad():
            close(pipeline.step(own_rows(batch)), loss.item())
        if name == "mixtral":
            model.train().gradient_checkpointing_enable()
        close(pipeline.step(own_rows(batch)), loss.item())
        assert_same_step(model, whole)
        optimizer = nn.optimizer(torch.optim.SGD, model, lr=10.0, momentum=0.9)
        for each in (optimizer, torch.optim.SGD(whole.parameters(), 10.0)):
            each.step()
        nn.save(tmp_path / "checkpoint", model, optimizer)
        nn.load(tmp_path / "checkpoint", other := architectures.tiny(name, **sizes))
        assert_same(other, whole)
        return {tuple(each.shape) for key, each in model.named_parameters() if key.endswith("experts.down_proj")}

    sizes = dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 5)
    sizes |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 13)
    architectures.tiny(name, **sizes).save_pretrained(tmp_path)
    view = world.with_layout(layout)
    held = {(count, min(shape)) for shapes in view.run(train) for count, *shape in shapes}
    counts, widths = (
        {2, 3} if view.layout.ep == 2 else {5},
        {6, 7} if (view.layout.etp or view.layout.tp) == 2 else {13},
    )
    assert held == {(count, width) for count in counts for width in widths}


def test_the_auxiliary_loss_under_autocast(world):
    def train():
        whole = architectures.tiny("mixtral")
        model = on_device(copy.deepcopy(whole))
        with torch.autocast(raypar.current().device.type, torch.bfloat16):
            loss = nn.pipeline(model, microbatches=2).step(own_rows(text()))
        assert loss == pytest.approx(whole(**text()).loss.item(), rel=0.02)

    world.with_layout("dp=4").run(train)


def test_reentrant_checkpointing_would_lose_the_auxiliary_gradient_and_is_refused(world):
    def train():
        model = architectures.tiny("mixtral").train()
        model.gradient_checkpointing_enable({"use_reentrant": True})
        nn.pipeline(model).step(text())

    with pytest.raises(raypar.RankError, match="use_reentrant=False"):
        world.run(train)


def test_a_rank_reads_only_its_own_experts(world, tmp_path):
    def load():
        read, whole = [], TensorFiles.whole
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TensorFiles, "whole", lambda files, key: read.append(key) or whole(files, key))
            nn.from_pretrained(tmp_path)
        return {int(key.split(".")[-3]) for key in read} - {0}  # The first gives the shape.

    architectures.tiny("mixtral", num_experts=8, num_local_experts=8).save_pretrained(tmp_path)
    assert world.with_layout("dp=4,ep=4").run(load) == [{1}, {2, 3}, {4, 5}, {6, 7}]
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(raypar.RankError, match=r"layers\.1\.mlp\.experts\.gate_up_proj is \[7, .* makes it \[8, "):
        world.with_layout("dp=4,ep=4").run(load)


@pytest.mark.parametrize("layout", ["tp=2,pp=2", "tp=2,dp=2,ep=2"])
def test_lora_goes_on_sharded_experts(world, tmp_path, layout):
    def train():
        import peft

        def adapted(model):
            torch.manual_seed(0)
            config = peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3", "q_proj"], init_lora_weights=False)
            return peft.get_peft_model(model, config)

        (whole := adapted(architectures.tiny("mixtral"))).save_pretrained(own := tmp_path / str(raypar.current().rank))
        nn.load(own, model := adapted(nn.from_pretrained(tmp_path / "base")))
        batch = {"input_ids": (ids := text()["input_ids"]), "labels": ids}
        (loss := whole(**batch).loss).backward()
        close(nn.pipeline(model, microbatches=2).step(own_rows(batch)), loss.item())
        assert_same(model, whole, grads=True)
        nn.export(tmp_path / "adapter", model)
        architectures.assert_same_files(tmp_path / "adapter", own)

    architectures.tiny("mixtral").save_pretrained(tmp_path / "base")
    world.with_layout(layout).run(train)


def test_what_cannot_be_cut_stays_whole_with_one_warning(world):
    def shard():
        import warnings

        whole = architectures.tiny("mixtral", intermediate_size=3, num_local_experts=40)
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = nn.tensor_parallel(copy.deepcopy(whole))
        whole.set_experts_implementation("eager")
        model.set_experts_implementation("eager")
        close(model(**text()).logits, whole(**text()).logits)
        return [str(each.message) for each in caught if "stays whole" in str(each.message)]

    (only,), *others = world.with_layout("tp=4").run(shard)
    assert "experts.gate_up_proj" in only
    assert others == [[]] * 3


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = 4
        self.qkv, self.norm, self.out = torch.nn.Linear(8, 24), torch.nn.LayerNorm(2), torch.nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        return x + self.out(functional.scaled_dot_product_attention(self.norm(q), k, v).transpose(1, 2).flatten(2))


class Own(torch.nn.Module):
    """It has a parameter outside any child, and makes its head before its layers."""

    def __init__(self, skips=False):
        super().__init__()
        torch.manual_seed(0)
        self.skips = skips
        self.places = torch.nn.Parameter(torch.randn(7, 8))
        self.head, self.words, self.first = torch.nn.Linear(8, 37), torch.nn.Embedding(37, 8), torch.nn.LayerNorm(8)
        self.blocks = torch.nn.ModuleList(Block() for _ in range(4))

    def forward(self, ids):
        x = start = self.first(self.words(ids) + self.places[: ids.size(1)])
        for block in self.blocks:
            x = block(x)
        return self.head(x + start if self.skips else x)


@pytest.mark.parametrize("layout", ["pp=4", "dp=2,pp=2,vpp=2", "tp=2,pp=2"])
def test_a_model_with_a_list_of_layers_is_cut_into_stages_or_refused(world, layout):
    def train(skips):
        whole, model, ids = Own(skips), nn.tensor_parallel(Own(skips)), text()["input_ids"]
        (loss := functional.cross_entropy(whole(ids).flatten(0, 1), ids.flatten())).backward()
        close(nn.pipeline(model).step(own_rows({"ids": ids, "labels": ids})), loss.item())
        assert_same_step(model, whole)

    def skip_unseen():
        pipeline = nn.pipeline(model := Own())
        model.skips = True
        pipeline(text()["input_ids"])

    for skips in (False, True):
        world.with_layout(layout).run(train, skips)
    with pytest.raises(raypar.RankError, match="cannot be cut into stages"):
        world.with_layout(layout).run(skip_unseen)


def test_a_plan_is_checked_on_its_first_input(world):
    def run(plan, **options):
        whole, model, ids = on_device(Own()), on_device(Own()), on_device(text()["input_ids"])
        nn.tensor_parallel(model, {f"blocks.*.{name}": style for name, style in plan.items()}, **options)
        for block in model.blocks:
            block.heads = 2
        for each in (model, whole):
            each(ids).square().mean().backward()
        assert_same(model, whole, grads=True)

    def check():
        right = {"qkv": functools.partial(nn.ColumnLinear, parts=3, unit=2), "out": "row", "norm": "shared"}
        run(right)
        with pytest.raises(raypar.UsageError, match=r"blocks\.0\.out gets other values.*ColumnLinear's parts"):
            run(right | {"qkv": "column"})
        with pytest.raises(raypar.UsageError, match=r"blocks\.0\.norm.*'shared'"):
            run({"qkv": right["qkv"], "out": "row"})
        with pytest.raises(AssertionError):
            run(right | {"qkv": "column"}, check=False)
        return dist.get_rank()

    assert world.run(check) == [0, 1, 2, 3]
