"""What fine-tuning needs, each beside the same in one process."""

import copy
import itertools
import math
import random
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

import raypar
from raypar import nn
from raypar.layout.shares import share_of
from raypar.nn.collectives import mappings
from raypar.nn.shards.inventory import inventory
from raypar.nn.training import buckets
from raypar.nn.training.optimizer import MASTER
from raypar.nn.weights import dcp_files, manifest
from tests import architectures
from tests.faults import Injected
from tests.helpers import eventually
from tests.nn.oracle import assert_same, assert_same_step, close, on_device, own_rows, pair, text, tiny


def logprobs_of(whole, batch):
    ids, mask = batch["input_ids"], batch["attention_mask"]
    logits = whole(input_ids=ids, attention_mask=mask).logits
    return functional.pad(logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0], (1, 0)) * mask


@pytest.mark.parametrize(("layout", "rows"), [("tp=2,pp=2,vpp=2", 3), ("tp=2,cp=2", 3), ("dp=2,pp=2", 1)])
def test_dpo_through_logprobs(world, layout, rows):
    def losses(score, chosen, rejected):
        return -functional.logsigmoid(0.1 * (score(chosen).sum(1) - score(rejected).sum(1)))

    def train():
        whole, model = pair("llama")
        chosen, rejected = text(rows), text(rows, 5, seed=2)
        with torch.no_grad():
            close(nn.logprobs(model, own_rows(chosen)), own_rows(logprobs_of(whole, chosen)))
        losses(lambda it: logprobs_of(whole, it), chosen, rejected).mean().backward()
        own = losses(lambda it: nn.logprobs(model, it), own_rows(chosen), own_rows(rejected))
        own.sum().backward()
        nn.reduce_gradients(model, len(own))
        assert_same_step(model, whole)

    world.with_layout(layout).run(train)


@pytest.mark.parametrize("layout", ["tp=2,pp=2", "cp=2,dp=2"])
def test_grpo_with_extra_keys_shared_tokens_and_checkpointing(world, layout):
    def loss(logprobs, batch):
        ratio = (logprobs - batch["old"]).exp()
        return -(ratio * batch["advantage"][:, None] * batch["attention_mask"]).sum(), batch["attention_mask"].sum()

    def train():
        whole = tiny("qwen3")
        model = nn.tensor_parallel(copy.deepcopy(whole), sequence_parallel=True)
        pipeline = nn.pipeline(model, microbatches=3, loss=loss, logprobs=True)
        model.train().gradient_checkpointing_enable()
        batch = text() | {"advantage": torch.arange(5.0) - 1, "old": -3 - torch.rand(5, 7)}
        total, count = loss(logprobs_of(whole, batch), batch)
        (total / count).backward()
        close(pipeline.step(own_rows(batch)), (total / count).item())
        assert_same_step(model, whole)

    world.with_layout(layout).run(train)


@pytest.mark.parametrize(("name", "length"), [("gpt2", 7), ("llama", 3)])
def test_norms_see_only_a_share_of_the_tokens(world, name, length):
    def train():
        whole, batch = tiny(name), text(length=length)
        model = on_device(nn.tensor_parallel(copy.deepcopy(whole), sequence_parallel=True))
        seen = []
        norm = model.transformer.h[2].ln_2 if name == "gpt2" else model.model.layers[2].input_layernorm
        norm.register_forward_pre_hook(lambda _, args: seen.append(args[0].size(1)))
        for each in (model, whole):
            each(**(batch if each is whole else on_device(batch))).loss.backward()
        assert_same_step(model, whole)
        with pytest.raises(raypar.UsageError, match="share of the hidden states"):
            model(**on_device(batch), output_hidden_states=True)
        with pytest.raises(raypar.UsageError, match="intermediate is no block"):
            nn.tensor_parallel(tiny("bert"), sequence_parallel=True)
        return seen

    assert world.with_layout("tp=4").run(train) == ([[2], [2], [2], [1]] if length == 7 else [[1], [1], [1], [0]])


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_stages_pass_on_only_a_share_of_the_tokens(world, name):
    def train():
        whole = tiny(name) if name == "gpt2" else architectures.tiny(name)
        model = on_device(nn.tensor_parallel(copy.deepcopy(whole), sequence_parallel=True))
        (loss := whole(**text()).loss).backward()
        close(nn.pipeline(model, microbatches=3).step(text()), loss.item())
        assert_same_step(model, whole)

    world.with_layout("tp=2,pp=2,vpp=2").run(train)


@pytest.mark.parametrize(("layout", "name"), [("tp=2,cp=2", "mistral"), ("tp=2,pp=2", "gpt2")])
def test_packed_documents_train_as_if_each_had_its_row(world, layout, name):
    def train():
        (whole, model), ids = pair(name), text(1, 12)["input_ids"].clamp(min=3)
        documents = ids[:, 1:7], ids[:, 7:10]
        expected = sum(whole(input_ids=each, labels=each).loss * (each.size(1) - 1) for each in documents) / 7
        expected.backward()
        mask = torch.tensor([[0] + [1] * 9 + [0] * 2])
        batch = {"input_ids": ids, "position_ids": torch.tensor([[0, *range(6), *range(3), 0, 0]])}
        close(nn.pipeline(model).step(batch | {"attention_mask": mask}), expected.item())
        assert_same_step(model, whole)

    world.with_layout(layout).run(train)


def test_gradients_are_sent_while_the_backward_pass_runs(world):
    def train():
        (whole, model), events = pair("llama"), []
        pipeline = nn.pipeline(model, microbatches=2)
        model.train().gradient_checkpointing_enable({"use_reentrant": True})
        first = model.model.layers[0].mlp.up_proj.weight
        first.register_hook(lambda _: events.append("first layer"))
        all_reduce = dist.all_reduce
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(buckets, "MOST_BUCKET_BYTES", 8 << 10)
            patch.setattr(dist, "all_reduce", lambda *a, **k: events.append(k.get("async_op")) or all_reduce(*a, **k))
            pipeline.step(own_rows(text(3)))
        whole(**text(3)).loss.backward()
        assert_same_step(model, whole)
        return "first layer" in events[events.index(True) :]

    assert world.with_layout("dp=4").run(train) == [True, True, True, False]  # The last replica has no rows.


class Training:
    """bfloat16 weights. The gradients are given, so that no rounding of theirs hides a fault."""

    def __init__(self, sharded=True, **options):
        self.model = (pair("llama")[1] if sharded else tiny("llama")).bfloat16()
        if sharded:
            nn.pipeline(self.model)
            self.optimizer = nn.optimizer(torch.optim.AdamW, self.model, lr=1e-3, **options)
        else:
            self.masters = [torch.nn.Parameter(each.detach().float()) for each in self.model.parameters()]
            self.optimizer = torch.optim.AdamW(self.masters, lr=1e-3)

    def step(self, number):
        masters = getattr(self, "masters", [])
        for parameter in self.model.parameters():
            parameter.grad = (parameter.detach() * number).sin()
        for master, parameter in zip(masters, self.model.parameters(), strict=False):
            master.grad = parameter.grad.float()
        self.optimizer.step()
        for master, parameter in zip(masters, self.model.parameters(), strict=False):
            parameter.data.copy_(master)


def test_a_shared_optimizer_with_masters_resumes_under_any_layout(world, tmp_path):
    def train(first):
        ours, whole = Training(), Training(sharded=False)
        for number in range(first):
            whole.step(number)
        if first:
            nn.load(tmp_path, ours.model, ours.optimizer)
        for number in range(first, first + 3):
            ours.step(number)
            whole.step(number)
        assert_same(ours.model, whole.model, compare=lambda *both, msg: close(*both, rtol=0, atol=0, msg=msg))
        nn.save(tmp_path, ours.model, ours.optimizer)
        slots = [each for state in ours.optimizer.state.values() for each in state.values() if each.ndim]
        return sum(each.nbytes for each in slots) / (12 * whole.model.num_parameters())

    assert max(world.with_layout("dp=4").run(train, 0)) <= 0.3
    for turn, layout in enumerate(("tp=2,dp=2", "pp=2,cp=2", "tp=4"), 1):
        world.with_layout(layout).run(train, 3 * turn)


def test_float32_weights_become_the_masters_of_a_bfloat16_model_and_back(world, tmp_path):
    def assert_masters(model, optimizer):
        held = {name: optimizer.slice_of(each) for name, each in inventory(model).items()}
        for name, parameter in model.named_parameters():
            for block in held[name]._replace(tensor=optimizer.state[parameter][MASTER]).blocks():
                assert block.data.cpu().equal(exact[name][block.place]), name

    def go_on():
        whole, wide = pair("llama")
        source = wide, nn.optimizer(torch.optim.AdamW, wide)
        nn.save(tmp_path, *source)
        loaded, moved = (pair("llama", seed=1)[1].bfloat16() for _ in range(2))
        nn.load(tmp_path, loaded, first := nn.optimizer(torch.optim.AdamW, loaded))
        nn.reshard(source, (moved, second := nn.optimizer(torch.optim.AdamW, moved)))
        assert_masters(loaded, first)
        assert_masters(moved, second)

        loaded.model.norm.weight.detach().fill_(3)  # Its master is now out of date.
        whole.model.norm.weight.detach().fill_(3)
        nn.save(tmp_path, loaded, first)
        plain, shared = (pair("llama", seed=2)[1] for _ in range(2))
        nn.load(tmp_path, plain, torch.optim.AdamW(plain.parameters()))
        nn.reshard((loaded, first), (shared, nn.optimizer(torch.optim.AdamW, shared)))
        for each in (plain, shared):
            assert_same(each, whole, compare=lambda *both, msg: close(*both, rtol=0, atol=0, msg=msg))

    exact = tiny("llama").state_dict()
    world.run(go_on)


def test_a_bfloat16_parameter_that_has_not_stepped_is_rolled_back_saved_and_loaded(world, tmp_path):
    def run():
        def step(model, optimizer, *layers):
            optimizer.zero_grad()
            for parameter in (each for layer in layers for each in model[layer].parameters()):
                parameter.grad = parameter.detach().cos()
            optimizer.step()

        def build():
            torch.manual_seed(0)
            model = on_device(torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Linear(3, 2))).bfloat16()
            return model, nn.optimizer(torch.optim.AdamW, model, lr=0.1)

        plain, rolled, resumed = build(), build(), build()
        rolled[1].load_state_dict(copy.deepcopy(rolled[1].state_dict()))
        for each in (plain, rolled):
            step(*each, 0)
        nn.save(tmp_path, *rolled)
        nn.load(tmp_path, *resumed)
        for each in (plain, rolled, resumed):
            step(*each, 0, 1)
            close(each[0].state_dict(), plain[0].state_dict(), rtol=0, atol=0)

    world.with_layout("dp=4").run(run)


@pytest.mark.parametrize("ranks", [3, 4])
def test_slices_of_any_shape_are_gathered(world, ranks):
    def gather():
        group, dice, wholes, tensors = dist.new_group(range(ranks)), random.Random(0), [], {}
        if dist.get_rank() >= ranks:
            return
        for _ in range(60):
            shape = [dice.randint(1, 9) for _ in range(dice.randint(1, 3))]
            whole = on_device(torch.arange(1, math.prod(shape) + 1).view(shape).to(dice.choice(kinds)))
            whole = whole.transpose(0, -1) if dice.random() < 0.3 else whole
            dim, own = dice.randrange(whole.ndim), torch.zeros_like(whole)
            share = share_of(whole.shape[dim], ranks, group.rank())
            own.narrow(dim, *share).copy_(whole.narrow(dim, *share))
            wholes.append(whole)
            tensors[own] = dim
        buckets.all_gather_slices(tensors, group)
        close(list(tensors), wholes, rtol=0, atol=0)

    kinds = torch.float32, torch.bfloat16
    world.run(gather)


class Failing:
    """A step lowers every weight by 1. In it, the last rank raises at one of its collectives."""

    def __init__(self, dtype):
        self.model = torch.nn.Linear(8, 8, bias=False, dtype=dtype, device=raypar.current().device)
        torch.nn.init.zeros_(self.model.weight)
        self.optimizer = nn.optimizer(torch.optim.SGD, self.model, lr=1.0)
        self.step()

    def step(self):
        self.model.weight.grad = torch.ones_like(self.model.weight)
        try:
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()

    def failing_step(self, collective, after, takes_part):
        module = mappings if collective == "all_gather_into" else dist
        real, calls = getattr(module, collective), itertools.count()

        def failing(*args, **kwargs):
            if next(calls) == after and dist.get_rank() == dist.get_world_size() - 1:
                if takes_part:
                    real(*args, **kwargs)
                time.sleep(0.3)  # The others go as far as they can.
                raise Injected("injected")
            return real(*args, **kwargs)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, collective, failing)
            self.step()

    def values(self):
        return set(self.model.weight.flatten().tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_shared_optimizers_step_is_not_begun_without_a_replica_and_is_torn_if_cut_short(world, dtype):
    trainer = world.with_layout("dp=4").spawn(Failing, dtype)
    with pytest.raises(raypar.RankError, match="injected"):
        trainer.failing_step("all_reduce", 0, takes_part=False)
    trainer.step()
    assert trainer.values() == [{-2}] * 4
    for collective, takes_part in (("all_gather_into", False), ("all_reduce", True)):
        trainer = world.with_layout("dp=4").spawn(Failing, dtype)
        with pytest.raises(raypar.RankError, match="injected"):
            trainer.failing_step(collective, 0, takes_part)
        with pytest.raises(raypar.RankError, match="These weights are torn"):
            trainer.step()


def test_a_shared_optimizer_refuses_gradients_that_are_not_reduced(world):
    def train():
        whole, model = pair("llama")
        optimizer, batch = nn.optimizer(torch.optim.SGD, model, lr=1.0), on_device(own_rows(text()))
        model(**batch).loss.backward()
        for _ in range(2):
            with pytest.raises(raypar.UsageError, match="reduce_gradients"):
                optimizer.step()
        assert_same(model, whole)
        nn.reduce_gradients(model, 1)
        optimizer.step()

    world.run(train)


def test_a_shared_optimizer_works_with_the_usual_tools(world, tmp_path):
    def train():
        whole, model = pair("llama")

        def groups(it):
            by_ndim = [[each for each in it.parameters() if each.ndim == ndim] for ndim in (1, 2)]
            return [{"params": by_ndim[0], "weight_decay": 0.0}, {"params": by_ndim[1]}]

        ours = nn.optimizer(torch.optim.SGD, model, params=groups(model), lr=0.1, momentum=0.9, weight_decay=0.1)
        theirs = torch.optim.SGD(groups(whole), lr=0.1, momentum=0.9, weight_decay=0.1)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (ours, theirs)]
        for _ in range(2):
            nn.pipeline(model).step(own_rows(text()))
            whole(**text()).loss.backward()
            for each in (ours, theirs, *schedulers):
                each.step()
            ours.zero_grad()
            theirs.zero_grad()
            ours.load_state_dict(copy.deepcopy(ours.state_dict()))
        assert_same(model, whole)
        nn.save(tmp_path, model, ours)
        plain = torch.optim.SGD(groups(other := tiny("llama")))
        nn.load(tmp_path, other, plain)
        close(plain.state_dict()["state"], theirs.state_dict()["state"])
        with pytest.raises(raypar.UsageError, match="state of an ordinary optimizer"):
            ours.load_state_dict(theirs.state_dict())
        with pytest.raises(raypar.UsageError, match="Adafactor is not elementwise"):
            nn.optimizer(torch.optim.Adafactor, tiny("llama"))

        narrow = Training()
        narrow.model.model.norm.weight.data.fill_(5)  # As loading weights does, once the masters are made.
        narrow.step(1)
        assert narrow.model.model.norm.weight.eq(5).all()

    world.with_layout("tp=2,dp=2").run(train)


def test_a_save_in_the_background_has_the_weights_of_its_moment(world, tmp_path):
    def train():
        (whole, model), gate, stamp = pair("llama"), threading.Event(), manifest.stamp
        nn.save(tmp_path, model, extra=1)
        with pytest.MonkeyPatch.context() as patch:
            write = dcp_files.DcpWriter.write
            patch.setattr(dcp_files.DcpWriter, "write", lambda writing: gate.wait(60) and write(writing))
            saving = nn.save(tmp_path, model, extra=2, wait=False)
            for parameter in model.parameters():
                parameter.data.zero_()
            assert not saving.done()
            gate.set()
            assert nn.load(tmp_path, model) == 2
            saving.result()
            assert_same(model, whole)

            patch.setattr(manifest, "stamp", lambda file: 1 / 0 if dist.get_rank() == 2 else stamp(file))
            saving = nn.save(tmp_path, model, extra=3, wait=False)
            for _ in range(2):
                with pytest.raises(raypar.CheckpointError, match=r"ZeroDivisionError.*on rank 2"):
                    saving.result()
        assert nn.load(tmp_path, model) == 2
        return manifest.read(tmp_path).save

    before = world.run(train)
    assert world.run(lambda: nn.save(tmp_path, tiny("llama"), extra=4, wait=False)) == [None] * 4
    eventually(lambda: manifest.read(tmp_path).save != before[0])  # With no further call.
    assert world.run(lambda: nn.load(tmp_path, tiny("llama"))) == [4] * 4
    assert len(list(tmp_path.glob("save-*"))) == 1
