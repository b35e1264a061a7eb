"""Programs as people write them for GPUs: with DDP, loader workers, bfloat16, and their own imports."""

import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist

import raypar
from raypar import nn
from tests.gpu.worlds import ones
from tests.helpers import eventually
from tests.nn.oracle import pair, text


@pytest.mark.parametrize("on_autograds_thread", [False, True])
def test_ddp_averages_gradients_and_its_collectives_name_the_users_line(worlds, on_autograds_thread):
    def gradient():
        me = raypar.current()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, device=me.device))
        with torch.autograd.set_multithreading_enabled(on_autograds_thread):
            model(ones((1, 3)) + me.rank).sum().backward()
        return model.module.weight.grad.tolist(), me.process.groups.fabric.epoch.recorder.traffic().recent[-1].file

    assert worlds.get("dp=2").run(gradient) == [([[1.5] * 3], __file__)] * 2


def test_a_loaders_forked_workers_and_its_pinning_thread_deliver(worlds):
    def batches():
        loader = torch.utils.data.DataLoader(range(4), 2, num_workers=2, pin_memory=True, timeout=30)
        return [(batch.is_pinned(), batch.to(raypar.current().device, non_blocking=True).tolist()) for batch in loader]

    assert worlds.get("dp=2").run(batches) == [[(True, [0, 1]), (True, [2, 3])]] * 2


def copied_late(value):
    result = ones() * value
    torch.cuda._sleep(4 * 10**8)
    return result.to("cpu", non_blocking=True)


@raypar.stateful("offloaded", every=1)
class Offloading:
    def __init__(self):
        self.offloaded = None

    def offload(self, value):
        self.offloaded = copied_late(value)
        assert value > 0

    def read(self):
        return self.offloaded.tolist()


def test_a_copy_to_the_host_that_does_not_block_has_arrived_before_it_is_sent_or_stored(worlds):
    world = worlds.get("dp=2")
    assert [each.tolist() for each in world.run(copied_late, 3)] == [[3] * 4] * 2
    offloading = world.spawn(Offloading)
    offloading.offload(5)
    with pytest.raises(raypar.RankError):
        offloading.offload(-1)
    assert offloading.read() == [[5] * 4] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_optimizer_follows_its_model_to_the_gpu(worlds, tmp_path, dtype):
    def train():
        def build():
            torch.manual_seed(0)
            model = torch.nn.Linear(4, 3, dtype=dtype)
            optimizer = nn.optimizer(torch.optim.AdamW, model, lr=0.1)
            return model.to(raypar.current().device), optimizer

        def step(model, optimizer):
            for parameter in model.parameters():
                parameter.grad = parameter.detach().cos()
            optimizer.step()

        first, resumed = build(), build()
        before = first[0].weight.clone()
        step(*first)
        assert (before - first[0].weight).min() > 0.09
        nn.save(tmp_path, *first)
        nn.load(tmp_path, *resumed)
        step(*first)
        step(*resumed)
        assert first[0].weight.equal(resumed[0].weight)

    worlds.get("dp=2").run(train)


def test_a_backward_pass_shows_in_the_stacks_and_can_be_cancelled(worlds):
    def stuck_hook(grad):
        time.sleep(600)

    def backward():
        (value := ones(requires_grad=True) * 2).register_hook(stuck_hook)
        value.sum().backward()

    world = worlds.get("dp=2")
    before, future = world.run(os.getpid), world.submit(backward)
    eventually(lambda: all(re.search(r"(?s)in backward.*in stuck_hook", stack) for stack in world.stacks()))
    assert future.cancel()
    assert world.submit(os.getpid).result(20) == before


def test_training_and_scoring_do_not_take_cudnns_attention(worlds):
    def kernels():
        model = pair("llama", hidden_size=72)[1].bfloat16()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            nn.pipeline(model).step(text())
            padded_left = {name: text()[name].flip(1) for name in ("input_ids", "attention_mask")}  # It needs a mask.
            nn.logprobs(model, padded_left).sum().backward()
        names = " ".join(each.name for each in profile.events())
        return set(re.findall(r"_scaled_dot_product_(\w+)_attention\b", names))

    assert worlds.get("dp=2").run(kernels) == [{"efficient", "flash"}] * 2


def test_engines_on_one_gpu_leave_each_other_room_and_take_only_what_requests_need(worlds):
    def sizes():
        model = pair("llama")[1]
        before, engine = torch.cuda.memory_allocated(), nn.Engine(model)
        nn.rollout(engine, [[3, 4, 5]], n=8, max_new_tokens=20)
        total, cache = torch.cuda.mem_get_info()[1], engine._cache
        return cache.most_pages * cache._page_bytes / total, (torch.cuda.memory_allocated() - before) / total

    with worlds.launch("dp=2", ranks_per_gpu=2) as world:
        assert all(0.35 < most <= 0.45 and taken < 0.01 for most, taken in world.run(sizes))


USERS_MODULE = """
import os

import raypar
import torch
from torch.distributed import P2POp, batch_isend_irecv, get_world_size, init_process_group, irecv, isend

RANK = int(os.environ.get("RANK", -1))


@raypar.stateful("calls")
class Swapper:
    def __init__(self):
        init_process_group("nccl", world_size=raypar.current().world_size)
        self.calls = 0

    def swap(self):
        self.calls += 1
        out, back = torch.full((2, 1), float(RANK), device=raypar.current().device)
        peer = get_world_size() - 1 - RANK
        for work in batch_isend_irecv([P2POp(isend, out, peer), P2POp(irecv, back, peer)]):
            work.wait()
        return self.calls, back.item()
"""


@pytest.mark.parametrize("folder", ["project", pytest.param("site-packages", marks=pytest.mark.long)])
def test_what_a_module_imports_by_name_works_in_a_spare_and_in_a_survivor(worlds, tmp_path, monkeypatch, folder):
    """A spare loads an installed package before it is a rank, and the user's own modules only after that."""
    source = USERS_MODULE
    if folder == "site-packages":
        source = source.replace("float(RANK)", "float(raypar.current().rank)").replace(
            "- RANK", "- raypar.current().rank"
        )
    (tmp_path / folder).mkdir()
    (tmp_path / folder / f"swapping_in_{folder[:4]}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path / folder)
    with worlds.launch("dp=2", ranks=3, on_death="replace", spares=1) as world:
        swapper = world.spawn(__import__(f"swapping_in_{folder[:4]}").Swapper)
        assert swapper.swap() == [(1, 1), (1, 0)]
        eventually(lambda: spares_are_ready(world), 60)
        os.kill(world.ranks[1].pid, signal.SIGKILL)
        assert swapper.swap() == [(2, 1), (2, 0)]
        assert world.run(dist.get_world_size) == [2, 2]


def spares_are_ready(world):
    import ray

    def have_imported(coordinator):
        pool = coordinator._world.pool
        return bool(pool.modules and pool.spares) and all(each.modules == len(pool.modules) for each in pool.spares)

    return ray.get(world._session.client.coordinator.__ray_call__.remote(have_imported))
