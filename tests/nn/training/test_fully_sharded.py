import copy

import pytest
import torch

import raypar
from raypar import nn
from raypar.nn.models import tensor_files
from raypar.nn.shards.inventory import is_dtensor
from tests import architectures
from tests.nn.oracle import assert_same, assert_same_step, close, on_device, own_rows, text, text_for, tiny
from tests.nn.training.test_finetuning import logprobs_of


def train_both(model, whole, batches, **options):
    pipeline = nn.pipeline(model, **options)
    ours = nn.optimizer(torch.optim.SGD, model, lr=0.3, momentum=0.9)
    theirs = torch.optim.SGD(whole.parameters(), lr=0.3, momentum=0.9)
    for batch in batches:
        (loss := whole(**batch).loss).backward()
        close(pipeline.step(own_rows(batch)), loss.item())
        with torch.no_grad():
            close(pipeline.step(own_rows(batch)), loss.item())
        assert_same(model, whole, grads=True)
        close(nn.clip_grad_norm(model, 0.5), torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.5))
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model, whole)
    return ours


@pytest.mark.parametrize(
    ("layout", "name", "options"),
    [
        ("dp=4", "llama", {}),
        ("tp=2,dp=2", "qwen3", {"sequence_parallel": True}),
        ("dp=2,pp=2,vpp=2", "gpt2", {}),
        ("cp=2,pp=2", "llama", {"offload": True}),
        ("cp=2,dp=2", "mistral", {}),
        ("dp=2,pp=2", "bert", {}),
    ],
)
def test_training_matches_one_process_and_resumes(world, tmp_path, layout, name, options):
    def train():
        whole, model = tiny(name), nn.from_pretrained(tmp_path / "start", fully_shard=True, **options)
        model.train().gradient_checkpointing_enable() if name == "qwen3" else None
        optimizer = train_both(model, whole, [text_for(name, rows=rows) for rows in (5, 1)], microbatches=2)
        assert all(map(is_dtensor, model.parameters()))
        nn.save(tmp_path / "saved", model, optimizer)
        nn.export(tmp_path / "export", model)
        assert_same(nn.from_pretrained(tmp_path / "export"), whole)

        plain = nn.from_pretrained(tmp_path / "start")
        nn.pipeline(plain)
        nn.load(tmp_path / "saved", plain, other := nn.optimizer(torch.optim.SGD, plain))
        nn.reshard((plain, other), (model, optimizer))
        for each, stepping in ((plain, other), (model, optimizer)):
            nn.pipeline(each).step(own_rows(text_for(name)))
            stepping.step()
        nn.reshard(plain, whole)
        assert_same(model, whole)

    tiny(name).save_pretrained(tmp_path / "start")
    world.with_layout(layout).run(train)


def test_a_rank_reads_and_holds_only_its_share(world, tmp_path):
    def shares():
        read, real = [], tensor_files.TensorFiles.read

        def counting(files, key, held):
            read.extend(block.data.numel() for block in held.blocks())
            real(files, key, held)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tensor_files.TensorFiles, "read", counting)
            model = nn.from_pretrained(tmp_path, dtype=torch.bfloat16, fully_shard=True)
        optimizer = nn.optimizer(torch.optim.AdamW, model)
        nn.pipeline(model, microbatches=2).step(own_rows(text(8)))
        optimizer.step()
        tensors = [tensor.to_local() for parameter in model.parameters() for tensor in (parameter, parameter.grad)]
        tensors += [slot for slots in optimizer.state.values() for slot in slots.values()]
        held = sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})
        return sum(read) / model.num_parameters(), held / ((2 + 4 + 12) * model.num_parameters())

    tiny("llama").save_pretrained(tmp_path)
    assert all(0.2 < share <= 0.3 for both in world.with_layout("dp=4").run(shares) for share in both)


@pytest.mark.parametrize("layout", ["dp=4,ep=2", "dp=4,ep=4", "tp=2,dp=2"])
def test_experts_are_shared_out_over_their_own_replicas(world, tmp_path, layout):
    def train():
        model = nn.from_pretrained(tmp_path, fully_shard=True)
        train_both(model, architectures.tiny("qwen3_moe"), [text(rows) for rows in (5, 2)])

    architectures.save("qwen3_moe", tmp_path)
    world.with_layout(layout).run(train)


@pytest.mark.parametrize(("layout", "is_first"), [("tp=2,dp=2", True), ("dp=2,pp=2", True), ("dp=4", False)])
def test_lora_before_or_after(world, tmp_path, layout, is_first):
    def train():
        import peft

        config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
        torch.manual_seed(0)
        whole = peft.get_peft_model(tiny("qwen2"), copy.deepcopy(config))
        model = peft.get_peft_model(nn.from_pretrained(tmp_path / "base", fully_shard=is_first), config)
        model = model if is_first else nn.fully_shard(model)
        nn.reshard(whole, model)
        train_both(model, whole, [text(), text(1)], microbatches=2)
        with torch.no_grad(), model.disable_adapter():
            close(nn.logprobs(model, text()), logprobs_of(tiny("qwen2"), text()))
        nn.export(tmp_path / "merged", model, merge=True)
        assert_same(nn.from_pretrained(tmp_path / "merged"), whole.merge_and_unload())

    tiny("qwen2").save_pretrained(tmp_path / "base")
    world.with_layout(layout).run(train)


@pytest.mark.parametrize(("layout", "by_hand"), [("dp=2,pp=2", False), ("tp=2,dp=2", True)])
def test_logprobs_and_generation(world, layout, by_hand):
    def train():
        from torch.distributed.fsdp import fully_shard

        whole = tiny("llama")
        model = on_device(nn.tensor_parallel(copy.deepcopy(whole)))
        for unit in (*model.model.layers, model) if by_hand else ():
            fully_shard(unit, mesh=raypar.current().mesh["dp"])
        model = model if by_hand else nn.fully_shard(model)
        first, second = text(1), text(1, 5, seed=2)
        (logprobs_of(whole, first).sum(1) - logprobs_of(whole, second).sum(1)).sigmoid().mean().backward()
        losses = (nn.logprobs(model, own_rows(first)).sum(1) - nn.logprobs(model, own_rows(second)).sum(1)).sigmoid()
        losses.sum().backward()
        nn.reduce_gradients(model, len(losses))
        assert_same_step(model, whole)
        for each in (model, whole):
            each.zero_grad()
        for _ in range(2):
            architectures.generate(model, whole, text(3)["input_ids"] + 0)
            train_both(model, whole, [text()])

    world.with_layout(layout).run(train)


def test_a_module_of_ones_own_with_odd_parameters_and_unequal_numbers_of_microbatches(world):
    class Scaled(torch.nn.Linear):
        def __init__(self):
            super().__init__(5, 5)
            self.scale = torch.nn.Parameter(torch.tensor(1.5))
            self.shift = torch.nn.Parameter(torch.ones(5, dtype=torch.float64))

        def forward(self, x):
            return (super().forward(x) * self.scale + self.shift.float()).tanh()

    def train():
        torch.manual_seed(0)
        whole = torch.nn.Sequential(Scaled(), Scaled(), Scaled())
        whole[2].weight = whole[0].weight
        model = nn.fully_shard(copy.deepcopy(whole))
        x, y = torch.randn(6, 5), torch.randint(5, (6,))
        torch.nn.functional.cross_entropy(whole(x), y).backward()
        nn.pipeline(model).step(list(zip(own_rows(x).split(1), own_rows(y).split(1), strict=True)))
        assert_same_step(model, whole)
        with pytest.raises(raypar.UsageError, match="fully sharded already"):
            nn.fully_shard(model)

    world.with_layout("dp=4").run(train)


def test_fsdp_over_other_ranks_than_the_replicas_is_refused(world):
    def train():
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(on_device(tiny("llama")), mesh=raypar.current().mesh["dp"])
        with pytest.raises(raypar.UsageError, match=r"its replicas are ranks \[0, 1, 2, 3\].*nn.fully_shard"):
            nn.pipeline(model).step(text())

    world.with_layout("cp=2,dp=2").run(train)


@pytest.mark.parametrize("how", ["pipeline", "by hand"])
def test_several_passes_under_one_autocast(world, how):
    def train():
        models = [on_device(tiny("llama")), nn.fully_shard(tiny("llama"))]
        batches = [on_device(text(2, seed=seed + raypar.current().rank)) for seed in (0, 7)]
        for model in models:
            with torch.autocast(raypar.current().device.type, torch.bfloat16):
                if how == "pipeline":
                    nn.pipeline(model).step(batches)
                    continue
                for batch in batches:
                    model(**batch).loss.backward()
            nn.reduce_gradients(model, 2)
        for plain, shared in zip(*(model.parameters() for model in models), strict=True):
            assert (plain.grad - shared.grad.full_tensor()).norm() < 1e-2 * plain.grad.norm()

    world.with_layout("dp=4").run(train)


def test_hooks_numbers_and_edits_of_gradients_and_whole_weights_are_as_in_one_process(world):
    def train():
        whole, model = tiny("llama"), on_device(tiny("llama"))
        torch.nn.init.normal_(model.lm_head.weight)
        for each in (whole, model):
            each.lm_head.weight.register_hook(lambda grad: grad.flip(0))
        nn.fully_shard(model).load_state_dict(whole.state_dict())
        for each in (whole, model):
            each.model.embed_tokens.weight.register_hook(lambda grad: grad * 3)
        whole(**text()).loss.backward()
        nn.pipeline(model, microbatches=2).step(own_rows(text()))
        numbers = []
        for grad in (each.lm_head.weight.grad for each in (model, whole)):
            grad.data = grad.data * 2
            numbers.append([grad.norm().item(), float(grad.max()), bool(grad.eq(grad.max()).any())])
        close(*numbers)
        assert_same(model, whole, grads=True)

    world.with_layout("dp=4").run(train)


@pytest.mark.parametrize("layout", ["dp=4", "tp=2,dp=2"])
def test_replicas_that_use_different_weights_of_a_layer_under_a_plan_of_ones_own(world, layout):
    class Routed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(5, 8), torch.nn.Linear(8, 5)
            self.ways = torch.nn.ModuleDict({name: torch.nn.Linear(5, 5) for name in ("low", "high", "never")})

        def forward(self, x):
            if len(x):
                x = self.ways["high" if x.size(1) == 2 else "low"](x)
            return self.down(self.up(x).tanh())

    def train():
        torch.manual_seed(0)
        whole, me = torch.nn.Sequential(Routed(), Routed()), raypar.current()
        batches = [
            (torch.randn(2, 1 + each % 2, 5), torch.ones(2, 1 + each % 2).long()) for each in range(me.size("dp"))
        ]
        model = nn.fully_shard(nn.tensor_parallel(copy.deepcopy(whole), {"*.up": "column", "*.down": "row"}))
        losses = [torch.nn.functional.cross_entropy(whole(x).mT, y, reduction="none").flatten() for x, y in batches]
        torch.cat(losses).mean().backward()
        nn.pipeline(model).step(batches[me.coords.dp])
        assert model[0].ways["never"].weight.grad is None
        assert_same(model, whole, grads=True)

    world.with_layout(layout).run(train)


@pytest.mark.parametrize(
    ("is_first", "options"),
    [
        (True, {"modules_to_save": ["lm_head", "norm"]}),
        (False, {"modules_to_save": ["lm_head"]}),
        (False, {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}),
    ],
)
def test_adapters_with_copied_modules_or_on_experts_are_trained_and_exported(world, tmp_path, is_first, options):
    def train():
        import peft

        config = peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False, **options)
        torch.manual_seed(0)
        whole = peft.get_peft_model(architectures.tiny("qwen3_moe"), copy.deepcopy(config))
        model = peft.get_peft_model(nn.from_pretrained(tmp_path / "base", fully_shard=is_first), copy.deepcopy(config))
        model = model if is_first else nn.fully_shard(model)
        nn.reshard(whole, model)
        train_both(model, whole, [text()])
        nn.export(tmp_path / "adapter", model)
        loaded = peft.PeftModel.from_pretrained(architectures.tiny("qwen3_moe"), tmp_path / "adapter")
        close(loaded(**text()).logits, whole(**text()).logits)
        if "target_parameters" in options:
            with pytest.raises(raypar.UsageError, match=r"add the adapter, and then call raypar.nn.fully_shard"):
                peft.get_peft_model(nn.from_pretrained(tmp_path / "base", fully_shard=True), config)

    architectures.save("qwen3_moe", tmp_path / "base")
    world.with_layout("dp=4,ep=2").run(train)
