"""Other libraries' tools are right on a sharded model, or refuse it and say what to use."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, prune

import raypar
from raypar import nn
from raypar.nn.training import pipeline as pipelining
from tests.architectures import assert_same_files
from tests.nn.oracle import assert_same, assert_same_step, close, on_device, own_rows, pair, text, tiny


@pytest.mark.parametrize("layout", ["tp=2,dp=2", "dp=2,pp=2"])
def test_tools_refuse_a_part_and_take_a_whole_model(world, tmp_path, layout):
    def attempt():
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def save_only_the_optimizer(model):
            (optimizer := torch.optim.AdamW(model.parameters())).step()
            dcp.save(optimizer.state_dict(), checkpoint_id=folder / "optimizer", no_dist=True)

        whole, model = pair("llama")
        nn.pipeline(model).step(text())
        whole(**text()).loss.backward()
        folder = tmp_path / str(dist.get_rank())
        for remedy, tool in (
            ("nn.clip_grad_norm", lambda it: torch.nn.utils.clip_grad_norm_(it.parameters(), 1)),
            ("nn.clip_grad_norm", lambda it: torch.nn.utils.get_total_norm(each.grad for each in it.parameters())),
            ("nn.export", lambda it: it.save_pretrained(folder)),
            ("nn.export", lambda it: copy.deepcopy(it).save_pretrained(folder)),
            ("nn.export", lambda it: get_model_state_dict(it, options=StateDictOptions(full_state_dict=True))),
            ("nn.save", save_only_the_optimizer),
            ("nn.save", lambda it: dcp.save({"model": it.state_dict()}, checkpoint_id=folder / "dcp", no_dist=True)),
            ("nn.load", lambda it: dcp.load({"model": it}, checkpoint_id=folder / "dcp", no_dist=True)),
            ("not elementwise", lambda it: torch.optim.LBFGS(it.parameters(), max_iter=1).step(lambda: 0.0)),
            ("process_group=", DistributedDataParallel),
            ("process_group=", lambda it: ZeroRedundancyOptimizer(it.parameters(), torch.optim.SGD)),
            ("Resize the whole", lambda it: it.resize_token_embeddings(40, mean_resizing=False)),
            ("mesh=", fully_shard),
        ):
            with pytest.raises(raypar.UsageError, match=remedy):
                tool(model)
            tool(whole)

    world.with_layout(layout).run(attempt)


class Descent(torch.optim.Optimizer):
    def __init__(self, params, direction):
        super().__init__(params, {"direction": direction})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(self.defaults["direction"](parameter.grad))


def by_whole_norm(grad):
    dist.all_reduce(square := grad.square().sum(), group=raypar.current().group("tp"))
    return grad / square.sqrt()


def test_an_optimizer_by_matrix_is_refused_over_tp_even_on_a_copy(world):
    def step():
        model = copy.deepcopy(nn.tensor_parallel(torch.nn.Sequential(torch.nn.Linear(2, 4, False)), {"0": "vocab"}))
        model(torch.ones(2)).sum().backward()
        for kind in (torch.optim.Muon, torch.optim.Adafactor, lambda it: Descent(it, lambda grad: grad / grad.norm())):
            with pytest.raises(raypar.UsageError, match=r"(Muon|Adafactor|Descent) is not elementwise"):
                kind(model.parameters()).step()
        for direction in (torch.sign, torch.randn_like, by_whole_norm):
            Descent(model.parameters(), direction).step()

    world.run(step)


@pytest.mark.parametrize("layout", ["tp=4", "tp=2,pp=2"])
def test_an_overflow_on_one_rank_makes_all_skip_the_step(world, layout):
    def step():
        model, scaler = pair("llama")[1], torch.amp.GradScaler(raypar.current().device.type, init_scale=8.0)
        nn.pipeline(model).step(text())
        scaler.scale(on_device(torch.ones(())))
        weight = next(each for name, each in model.named_parameters() if "up_proj" in name)
        weight.grad[0, 0] = torch.inf if dist.get_rank() == 3 else 1
        before = weight.clone()
        scaler.step(torch.optim.SGD(model.parameters(), 1.0))
        scaler.update()
        return scaler.get_scale(), weight.equal(before)

    assert world.with_layout(layout).run(step) == [(4.0, True)] * 4


def test_hooks_are_kept_whole_tensors_load_and_computed_weights_are_refused(world):
    def shard(model):
        return nn.tensor_parallel(model, {"0": "column", "1": "row"})

    def check():
        torch.manual_seed(0)
        whole, model, normed = (torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.Linear(5, 2)) for _ in range(3))
        hook = model[1].register_forward_hook(lambda module, args, output: 2 * output)
        shard(model).load_state_dict(whole.state_dict())
        close(model(torch.ones(2)), 2 * whole(torch.ones(2)))
        hook.remove()
        close(model(torch.ones(2)), whole(torch.ones(2)))
        parametrizations.weight_norm(normed[1])
        prune.l1_unstructured(model[0], "weight", 0.5)
        for attempt in (lambda: shard(normed), lambda: model(torch.ones(2))):
            with pytest.raises(raypar.UsageError, match="computes its weight from other parameters"):
                attempt()

    world.run(check)


def test_transformers_own_sampling_draws_the_first_ranks_tokens(world):
    def sample():
        whole, model = pair("llama")
        options = {"do_sample": True, "min_new_tokens": 8, "max_new_tokens": 8}
        me = raypar.current()
        torch.manual_seed(me.rank - me.coords.tp)
        prompt = on_device(torch.tensor([[3, 5]]))
        expected = on_device(whole).generate(prompt, **options)
        torch.manual_seed(me.rank)
        assert model.generate(prompt, **options).tolist() == expected.tolist()

    world.run(sample)


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(2, 4), torch.nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.up(x.to(self.up.weight.dtype) + self.up.weight.new_zeros(2))
        return self.down(hidden) if self.training else functional.linear(hidden, self.down.weight.data)


def test_a_module_that_reads_a_childs_weight_is_right_or_refused(world):
    def evaluate():
        torch.manual_seed(0)
        whole = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 6, 0.0, batch_first=True), 2).eval()
        model = nn.tensor_parallel(copy.deepcopy(whole), {"layers.*.linear1": "column", "layers.*.linear2": "row"})
        rows, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
        with torch.no_grad():
            for _ in range(2):
                close(*(each(rows, src_key_padding_mask=padding)[~padding] for each in (model, whole)))
        reader = nn.tensor_parallel(Reader(), {"up": "column", "down": "row"})
        for _ in range(2):
            with pytest.raises(raypar.UsageError, match=r"computes with down\.weight without calling"):
                reader.eval()(torch.ones(2))

    world.run(evaluate)


def test_a_pipeline_finds_a_replica_that_has_drifted(world):
    def train():
        model = pair("llama")[1]
        pipeline = nn.pipeline(model)
        nn.check_replicas(model)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pipelining, "STEPS_PER_CHECK", 2)
            pipeline.step(text())
            model.model.norm.weight.data[0] += 1e-6 * (dist.get_rank() == 3)
            with pytest.raises(raypar.UsageError, match=r"model\.norm\.weight differs between ranks 0 and 3"):
                pipeline.step(text())

    world.run(train)


class Accumulating:
    def __init__(self):
        self.model = pair("llama")[1]
        self.pipeline = nn.pipeline(self.model, microbatches=2, loss=self.loss)
        self.losses_left = 3

    def loss(self, logits, batch):
        self.losses_left -= 1
        assert self.losses_left >= 0
        return logits.square().sum(), len(logits)

    def step(self):
        self.pipeline.step(own_rows(text()))

    def grads(self):
        return [each.grad for each in self.model.parameters()]


def test_a_failed_step_leaves_the_gradients_from_before_it(world):
    trainer = world.with_layout("dp=2,pp=2").spawn(Accumulating)
    trainer.step()
    before = trainer.grads()
    with pytest.raises(raypar.RankError, match="AssertionError"):
        trainer.step()
    torch.testing.assert_close(trainer.grads(), before, rtol=0, atol=0)


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    options = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


@pytest.mark.parametrize(
    ("layout", "name"), [("tp=4", "llama"), ("tp=2,pp=2", "phi3"), ("dp=2,pp=2", "llama"), ("tp=2,cp=2", "gpt2")]
)
def test_lora_trains_and_exports_as_in_one_process(world, tmp_path, layout, name):
    def train():
        import peft
        import transformers

        whole, folder = with_lora(tiny(name)), tmp_path / str(dist.get_rank())
        whole.save_pretrained(folder)
        nn.pipeline(base := pair(name)[1])
        nn.load(folder, model := with_lora(base))
        nn.pipeline(second := pair(name)[1])
        assert_same(peft.PeftModel.from_pretrained(second, folder), whole)
        (loss := whole(**text()).loss).backward()
        close(nn.pipeline(model, microbatches=2).step(own_rows(text())), loss.item())
        assert_same(model, whole, grads=True)
        close(nn.clip_grad_norm(model, 0.1), torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.1))
        for each in (model, whole):
            torch.optim.SGD(each.parameters(), 1.0).step()
        nn.export(tmp_path / "adapter", model)
        nn.export(tmp_path / "merged", model, merge=True)
        nn.save(tmp_path / "checkpoint", model)
        nn.load(tmp_path / "checkpoint", other := with_lora(tiny(name, seed=2)))
        for each in (
            peft.PeftModel.from_pretrained(tiny(name), tmp_path / "adapter"),
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
            other,
        ):
            close(each(**text()).logits, whole(**text()).logits)
        expected = whole.generate(torch.tensor([[3, 4]]), max_new_tokens=3, min_new_tokens=3)[0, 2:].tolist()
        assert [token for (token,) in nn.generate(model, [[3, 4]], max_new_tokens=3, stop_tokens=())] == expected

    world.with_layout(layout).run(train)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize("layout", ["tp=2,dp=2", "tp=2,pp=2"])
@pytest.mark.parametrize(
    ("name", "targets"), [("qwen2", ["embed_tokens", "lm_head"]), ("llama", ["lm_head"]), ("gpt2", ["wte", "wpe"])]
)
def test_lora_goes_on_embeddings_and_heads_tied_or_not(world, tmp_path, layout, name, targets):
    def train():
        import peft

        whole = with_lora(tiny(name), target_modules=targets)
        nn.save(tmp_path / "start", whole)
        nn.pipeline(base := pair(name)[1])
        nn.load(tmp_path / "start", model := with_lora(base, target_modules=targets))
        (loss := whole(**text()).loss).backward()
        close(nn.pipeline(model, microbatches=2).step(own_rows(text())), loss.item())
        assert_same(model, whole, grads=True)
        nn.export(tmp_path / "adapter", model)
        whole.save_pretrained(own := tmp_path / str(dist.get_rank()))
        assert_same_files(tmp_path / "adapter", own)
        close(peft.PeftModel.from_pretrained(tiny(name), tmp_path / "adapter")(**text()).logits, whole(**text()).logits)

    world.with_layout(layout).run(train)


@pytest.mark.filterwarnings("ignore:.*bias")
@pytest.mark.parametrize(
    ("layout", "options", "is_shared_out"), [("tp=4", {"lora_bias": True}, False), ("tp=2,dp=2", {"bias": "all"}, True)]
)
def test_lora_with_biases(world, tmp_path, layout, options, is_shared_out):
    def train():
        import peft

        whole, model = (with_lora(each, target_modules=["q_proj", "k_proj"], **options) for each in pair("qwen2"))
        nn.reshard(whole, model := nn.fully_shard(model) if is_shared_out else model)
        whole(**text()).loss.backward()
        nn.pipeline(model).step(own_rows(text()))
        torch.optim.SGD(whole.parameters(), 1.0).step()
        nn.optimizer(torch.optim.SGD, model, lr=1.0).step()
        nn.export(tmp_path, model)
        close(peft.PeftModel.from_pretrained(tiny("qwen2"), tmp_path)(**text()).logits, whole(**text()).logits)

    world.with_layout(layout).run(train)


def test_a_hot_swap_takes_this_ranks_parts(world, tmp_path):
    def swap():
        from peft.utils.hotswap import hotswap_adapter

        (whole := with_lora(tiny("qwen2"), r=2)).save_pretrained(folder := tmp_path / str(dist.get_rank()))
        nn.pipeline(base := pair("qwen2")[1])
        hotswap_adapter(model := with_lora(base), str(folder), "default", torch_device="cpu")
        close(nn.pipeline(model).step(text()), whole(**text()).loss.item())

    world.with_layout("tp=2,pp=2").run(swap)


@pytest.mark.parametrize(
    "options", [{"layers_to_transform": [4], "target_modules": ["v_proj"]}, {"target_modules": r".*\.0\.mlp\.up_proj"}]
)
def test_lora_may_leave_a_stage_without_an_adapter(world, tmp_path, options):
    def train():
        import peft

        nn.pipeline(base := pair("qwen2")[1])
        with pytest.raises(ValueError, match="not found in the base model"):
            with_lora(base, target_modules=["misspelt"])
        whole, model = with_lora(tiny("qwen2"), **options), with_lora(base, **options)
        nn.save(tmp_path / "start", whole)
        nn.load(tmp_path / "start", model)
        (loss := whole(**text()).loss).backward()
        close(nn.pipeline(model).step(text()), loss.item())
        assert_same_step(model, whole)
        torch.optim.SGD(whole.parameters(), 10.0, 0.9).step()
        (optimizer := nn.optimizer(torch.optim.SGD, model, lr=10.0, momentum=0.9)).step()
        nn.save(tmp_path / "checkpoint", model, optimizer)
        nn.load(tmp_path / "checkpoint", model, optimizer)
        nn.export(tmp_path / "adapter", model)
        exported = peft.PeftModel.from_pretrained(tiny("qwen2"), tmp_path / "adapter")
        close(exported(**text()).logits, whole(**text()).logits)

    world.with_layout("tp=2,pp=2").run(train)


def test_lora_with_dropout_and_no_seed_keeps_tp_peers_equal(world):
    def train():
        import peft

        model = pair("llama")[1]
        torch.seed()
        config = peft.LoraConfig(r=2, lora_dropout=0.5, target_modules=["q_proj", "o_proj", "lm_head"])
        model = peft.get_peft_model(model, config).train()
        for _ in range(3):
            model.zero_grad()
            model(**on_device(text())).loss.backward()
            nn.reduce_gradients(model, 1)
            torch.optim.SGD(model.parameters(), 1.0).step()
        for options in ({"use_dora": True}, {"init_lora_weights": "pissa"}, {"modules_to_save": ["lm_head"]}):
            with pytest.raises(raypar.UsageError, match=next(iter(options))):
                with_lora(pair("llama")[1], **options)
        with pytest.raises(raypar.UsageError, match=r"nn\.export"):
            model.save_pretrained("never")
        with pytest.raises(raypar.UsageError, match="Shard the model first"):
            nn.tensor_parallel(with_lora(tiny("llama")))
        (added := pair("llama")[1]).add_adapter(config)
        with pytest.raises(raypar.UsageError, match="not from add_adapter"):
            nn.export("never", added)
        return model.model.model.layers[0].self_attn.q_proj.lora_A["default"].weight.tolist()

    first, *others = world.run(train)
    assert others == [first] * 3
