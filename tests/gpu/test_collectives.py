"""torch.distributed's surface, on both bindings, before and after a recovery."""

import gc
import importlib
import statistics
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import raypar
from raypar.comm.cuda import torch_nccl
from tests import conformance
from tests.gpu.worlds import GPUS, ones, total
from tests.models import Trainer, train_and_compare

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module", params=["torch", "ray"])
def collectives(request):
    return request.param


@pytest.fixture
def world(worlds, collectives):
    return worlds.get("dp=2", collectives)


def test_conformance_before_and_after_an_error(world):
    groups = world.spawn(conformance.Groups)
    for _ in range(2):
        assert {name: groups.run(name) for name in conformance.CHECKS} == dict.fromkeys(conformance.CHECKS, [4, 4])  # noqa: RUF024
        assert groups.run("compiled", "aot_eager") == [4, 4]
        assert [world.run(conformance.ray_collective, axes) for axes in ((), ("tp",))] == [[2, 2], [1, 1]]
        with pytest.raises(raypar.RankError, match="ZeroDivisionError"):
            world.run(lambda: total() if dist.get_rank() else 1 / 0)


@pytest.mark.parametrize("style", ["ddp", "fsdp"])
def test_training_goes_on_after_an_error(world, style):
    trainer, oracle = world.spawn(Trainer, style), Trainer()
    train_and_compare(trainer, oracle, [0], size=2)
    with pytest.raises(raypar.RankError, match="injected"):
        trainer.backward(0, 1)
    train_and_compare(trainer, oracle, [1, 2], size=2)


def test_a_group_of_one_makes_no_communicator_and_a_destroyed_group_frees_its_own(world):
    def communicators():
        me, group = raypar.current(), dist.new_group()
        count = lambda: me.process.groups.fabric.connections.live  # noqa: E731
        before = count()
        sums = total(group=me.group("tp")), count() - before, total(group=group), count() - before
        dist.destroy_process_group(group)
        return *sums, count() - before

    assert world.run(communicators) == [(1, 0, 2, 1, 0)] * 2


def test_no_tensor_is_kept_once_its_operation_has_been_waited_for_or_has_ended(world):
    def issue(kept):
        waited, dropped = ones(), ones()
        dist.all_reduce(dropped, async_op=True)
        dist.all_reduce(waited, async_op=True).wait()
        kept += [weakref.ref(waited), weakref.ref(dropped)]
        del waited
        torch.cuda.synchronize()
        return kept[0]() is None

    kept = world.spawn(list)
    assert world.run(issue, kept) == [True] * 2
    assert world.run(lambda kept: gc.collect() * 0 or kept[1]() is None, kept) == [True] * 2


def test_what_nccl_cannot_do_is_refused_and_the_ranks_go_on(world):
    def check():
        with pytest.raises(ValueError, match="cannot receive from any source"):
            dist.recv(ones())
        with pytest.raises(raypar.UsageError, match="recover=False"):
            importlib.import_module("torch.distributed._symmetric_memory").rendezvous(ones(), dist.group.WORLD)
        with ThreadPoolExecutor(1) as pool:  # Any thread is on the rank's device.
            value = pool.submit(lambda: torch.ones(1, device=raypar.current().device.type)).result()
            pool.submit(dist.all_reduce, value).result()
        return value

    assert [(value.item(), value.device.type) for value in world.run(check)] == [(2, "cpu")] * 2


def test_the_cost_beside_plain_nccl(worlds):
    """It prints the ratios, and asserts only the sums: a shared machine's times prove nothing."""

    def contest(size):
        store, device = dist.PrefixStore(f"plain/{size}", dist.group.WORLD.get_group_store()), raypar.current().device
        backend = dist.ProcessGroupNCCL(store, dist.get_rank(), 2, dist.ProcessGroupNCCL.Options())
        plain = torch_nccl.plain_group(store, backend, dist.ProcessGroup.BackendType.NCCL, ("cuda",))
        groups, tensor = [dist.group.WORLD, plain], torch.zeros(size // 4, device=device)
        assert [total(size // 4, group) for group in groups] == [2, 2]
        issuing, whole = [[], []], [[], []]
        for turn in range(16 if GPUS else 2):
            started = time.perf_counter()
            for _ in range(repeats := 2 if size > 2**20 else 20):
                dist.all_reduce(tensor, group=groups[turn % 2])
            issuing[turn % 2].append((time.perf_counter() - started) / repeats)
            torch.cuda.synchronize()
            whole[turn % 2].append((time.perf_counter() - started) / repeats)
        plain.shutdown()
        return [statistics.median(each) * 1e6 for each in (*whole, *issuing)]

    world = worlds.get("dp=2")
    print(
        f"\nAll-reduce on {f'{min(GPUS, 2)} GPU' if GPUS else 'the simulated device, which says nothing about a GPU'}:"
    )
    for name, size in (("4 KiB", 2**12), ("1 MiB", 2**20), ("64 MiB", 2**26 if GPUS else 2**21)):
        ours, theirs, our_host, their_host = world.run(contest, size)[0]
        print(
            f"  {name}: {ours:.0f} µs against plain NCCL's {theirs:.0f}, {ours / theirs:.2f}× (target from 1 MiB: 1.05×);"
            f" on the host {our_host:.0f} against {their_host:.0f} µs"
        )


@pytest.mark.parametrize("blocking", [True, False])
def test_stats_count_the_time_that_a_stream_waits(world, blocking):
    def steps(count):
        for _ in range(count):
            time.sleep(0.1 + 0.05 * dist.get_rank())
            work = dist.all_reduce(value := ones(), async_op=not blocking)
            if work is not None:
                work.wait()
            value.sum().item()

    world.run(steps, 1)
    world.run(steps, 10)
    stats = world.stats(1.4)
    assert stats.slow == [1] and 0.3 < stats.ranks[0].waiting["world"] < 0.7
