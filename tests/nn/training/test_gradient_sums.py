"""Gradients over microbatches, steps and replicas: their precision, their memory, and what a failure leaves."""

import contextlib
import copy

import pytest
import torch

import raypar
from raypar import nn
from raypar.nn.training import buckets
from raypar.nn.training.slices import ScatteredGradient
from tests.faults import Injected
from tests.nn.meters import Memory, Operations
from tests.nn.oracle import assert_same, assert_same_step, close, on_device, own_rows, pair, text, tiny


def squares(output, batch):
    return (output - batch[1]).float().square().sum(), len(output)


def stack(width=16, layers=1):
    torch.manual_seed(0)
    return on_device(torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(layers))))


@pytest.mark.parametrize("how", ["plain", "optimizer", "fully_shard", "steps"])
def test_the_error_of_16_bit_gradients_does_not_grow_with_the_microbatches(world, how):
    def error(**options):
        model = stack().bfloat16()
        x = torch.randn(1024, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
        exact = copy.deepcopy(model).float()
        squares(exact(on_device(x.float())), (x, 3))[0].div(len(x)).backward()
        nn.fully_shard(model) if how == "fully_shard" else None
        nn.optimizer(torch.optim.SGD, model) if how == "optimizer" else None
        pipeline = nn.pipeline(model, microbatches=1 if how == "steps" else 256, loss=squares, **options)
        batches = own_rows(x).split(1 if how == "steps" else 256)
        for rows in batches:
            pipeline.step((rows, torch.full_like(rows, 3)))
        grad = model[0].weight.grad
        grad = (grad.full_tensor() if how == "fully_shard" else grad).float() / len(batches)
        return float((grad - exact[0].weight.grad).norm() / grad.norm())

    wide, narrow = world.with_layout("dp=4").run(lambda: (error(), error(grad_dtype=None)))[0]
    assert wide < 1.5e-3 and narrow > 4 * wide


def test_small_float16_gradients_do_not_underflow(world):
    def train():
        model, x = stack().half(), torch.ones(4096, 16).half()
        nn.pipeline(model, loss=lambda output, _: (output.float().sum() * 2**-16, len(output))).step(x)
        close(model[0].weight.grad.float(), torch.full((16, 16), 2.0**-16), atol=0)

    world.with_layout("dp=4").run(train)


def test_a_gradient_keeps_the_strides_of_its_weight(world):
    def train():
        torch.manual_seed(0)
        model = on_device(torch.nn.Conv2d(3, 4, 2)).to(memory_format=torch.channels_last)
        model(on_device(torch.randn(1, 3, 4, 4))).sum().backward()
        nn.reduce_gradients(model, 1)
        assert model.weight.grad.stride() == model.weight.stride()

    world.with_layout("dp=4").run(train)


def test_a_plain_optimizer_takes_wide_gradients_and_logprobs_add_up_in_them(world):
    def train():
        model = pair("llama")[1].bfloat16()
        pipeline, optimizer = nn.pipeline(model, microbatches=2), torch.optim.AdamW(model.parameters(), fused=True)
        before = model.lm_head.weight.clone()
        pipeline.step(own_rows(text()))
        assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}
        optimizer.step()
        optimizer.step(lambda: optimizer.zero_grad() or pipeline.step(own_rows(text())))
        assert not before.equal(model.lm_head.weight)

        optimizer.zero_grad()
        nn.logprobs(model, text()).sum().backward()
        once = model.lm_head.weight.grad.float()
        for _ in range(6):
            nn.logprobs(model, text()).sum().backward()
        close(model.lm_head.weight.grad, 7 * once, rtol=1e-6, atol=0)

    world.run(train)


@pytest.mark.parametrize("layout", ["dp=4", "dp=2,pp=2,vpp=2", "tp=2,cp=2"])
@pytest.mark.parametrize("own_loss", [False, True])
def test_scattered_gradients_add_up_over_steps_and_are_read_whole(world, layout, own_loss):
    def loss(logprobs, batch):
        return -logprobs.sum(), batch["labels"][:, 1:].ne(-100).sum()

    def train():
        whole, model = pair("llama")
        pipeline = nn.pipeline(model, **({"loss": loss, "logprobs": True} if own_loss else {}))
        ours, theirs = nn.optimizer(torch.optim.SGD, model, lr=1.0), torch.optim.SGD(whole.parameters(), lr=1.0)
        for reads in (False, True):
            for rows in (3, 5, 1):
                whole(**text(rows, seed=rows)).loss.backward()
                pipeline.step(own_rows(text(rows, seed=rows)))
            assert all(isinstance(parameter.grad, ScatteredGradient) for parameter in model.parameters())
            if reads:
                assert_same_step(model, whole)
                for parameter in (*model.parameters(), *whole.parameters()):
                    parameter.grad.data *= 50
            close(nn.clip_grad_norm(model, 0.3), torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.3))
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
            assert_same(model, whole)

    def train_with_large_slices():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(buckets, "LEAST_UNPACKED_BYTES", 256)
            patch.setattr(buckets, "MOST_BUCKET_BYTES", 16 << 10)
            train()

    world.with_layout(layout).run(train if own_loss else train_with_large_slices)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_accumulating_over_steps_holds_one_set_of_gradients(world, microbatches):
    def peaks():
        model = stack(256, 32)
        pipeline = nn.pipeline(model, microbatches=microbatches, loss=squares if microbatches == 1 else None)
        batch = torch.randn(2, 256), torch.randint(256, (2, 1) if microbatches == 1 else (2,))
        with Memory() as memory:
            for _ in range(3):
                pipeline.step(batch)
        return memory.peak / sum(parameter.nbytes for parameter in model.parameters())

    assert all(1 <= peak < 1.2 for peak in world.with_layout("pp=4").run(peaks))


def test_a_failed_step_leaves_earlier_gradients_or_has_them_refused(world):
    def fail(grad):
        raise Injected("injected")

    def train():
        whole, model = pair("llama")
        pipeline, optimizer = nn.pipeline(model), nn.optimizer(torch.optim.SGD, model, lr=1.0)
        batch, weight = own_rows(text()), model.model.layers[2].mlp.up_proj.weight
        with weight.register_hook(fail), pytest.raises(Injected):
            pipeline.step(batch)
        assert all(parameter.grad is None for parameter in model.parameters())

        pipeline.step(batch)
        whole(**text()).loss.backward()
        with model.model.norm.register_forward_pre_hook(lambda *_: fail(None)), pytest.raises(Injected):
            pipeline.step(batch)
        assert_same(model, whole, grads=True)

        with weight.register_hook(fail), pytest.raises(Injected):
            pipeline.step(batch)
        for use in (optimizer.step, lambda: pipeline.step(batch)):
            with pytest.raises(raypar.UsageError, match="Call zero_grad"):
                use()
        optimizer.zero_grad()
        pipeline.step(batch)
        assert_same_step(model, whole)

    world.run(train)


@raypar.stateful
class Accumulating:
    def __init__(self, fully_shard):
        self.model = pair("llama")[1].bfloat16()
        self.pipeline = nn.pipeline(nn.fully_shard(self.model) if fully_shard else self.model, microbatches=2)
        self.optimizer = nn.optimizer(torch.optim.AdamW, self.model, lr=0.01)

    @raypar.split(join="first")
    def add(self, batch, fails=False):
        loss = self.pipeline.step(batch)
        if fails and raypar.current().rank == 1:
            raise Injected("injected")
        return loss

    def step(self):
        norm = float(nn.clip_grad_norm(self.model, 1.0))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


@pytest.mark.parametrize("fully_shard", [False, True])
def test_wide_slices_of_gradients_are_rolled_back(world, fully_shard):
    def run(fails):
        trainer, found = world.spawn(Accumulating, fully_shard), []
        for seed in range(2):
            found.append(trainer.add(text(seed=seed)))
            for _ in range(2 * fails):  # The second is undone from the snapshot that the first has brought about.
                with pytest.raises(raypar.RankError, match="injected"):
                    trainer.add(text(seed=9), fails=True)
            found += [trainer.add(text(seed=5)), trainer.step()[0]]
        return found

    assert run(fails=True) == run(fails=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_clipping_and_the_optimizer_take_no_more_operations_for_more_parameters(world, dtype):
    def count(layers):
        model = on_device(
            nn.tensor_parallel(tiny("llama", num_hidden_layers=layers, num_key_value_heads=9, intermediate_size=24))
        ).to(dtype)
        pipeline, optimizer = nn.pipeline(model), nn.optimizer(torch.optim.AdamW, model)
        for meter in (contextlib.nullcontext(), operations := Operations()):
            pipeline.step(own_rows(text()))
            with meter:
                nn.clip_grad_norm(model, 1.0)
                optimizer.step()
        assert operations.counts["_fused_adamw_"] == 1
        return operations.counts

    for few, many in world.run(lambda: (count(1), count(6))):
        assert few == many
