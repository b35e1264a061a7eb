"""The promises hold on every path for CPU tensors: shared memory, Gloo and Ray collective."""

import functools
import itertools
import os
import resource
import time

import pytest
import ray
import torch
import torch.distributed as dist

import raypar
from raypar.comm.backend import Operation
from raypar.comm.cpu.shared_memory import HALF_BYTES
from raypar.comm.flight_recorder import FlightRecorder
from raypar.comm.records import GroupInfo, Lane, OpRecord
from raypar.coordinator.diagnosis import mismatches
from raypar.coordinator.diagnosis.wait_graph import WaitGraph
from raypar.protocol.commands import RecorderDump
from tests import chaos, conformance
from tests.conformance import CHECKS, Groups
from tests.faults import FAULTS
from tests.helpers import assert_works, connections
from tests.models import STYLES, Trainer, train_and_compare

OPS = dist.ReduceOp
AXES = [(), ("tp",), ("dp",), ("pp",), ("dp", "cp"), ("edp",)]


def used(group):
    backend = group.router._cpu_backend()
    return {"shared": backend._shared is not None, "gloo": type(backend._gloo._front).__name__}


def test_ray_group_on_torchs_collectives(world):
    assert [world.run(conformance.ray_collective, axes)[0] for axes in AXES] == [4, 2, 2, 1, 2, 2]

    def mismatched():
        from ray.util import collective

        collective.allreduce(torch.ones(1 + dist.get_rank()), raypar.current().ray_group("tp"))

    with pytest.raises(raypar.CollectiveMismatch, match=r"test_transports\.py"):
        world.run(mismatched)
    assert world.run(conformance.ray_collective, ("tp",)) == [2] * 4


def test_ray_collective_over_rays_actor_calls(local_ray, long):
    """The plainest path there is: Gloo under Ray collective, and no sockets for calls."""
    before = ray.util.list_named_actors(all_namespaces=True)
    with raypar.launch("tp=2,dp=2", collectives="ray", channel="ray", device="cpu") as world:
        groups = world.spawn(Groups)
        for half in range(2):
            assert [groups.run(name) for name in CHECKS] == [[3, 4, 4, 4]] * len(CHECKS)
            assert [world.run(conformance.ray_collective, axes)[0] for axes in AXES] == [4, 2, 2, 1, 2, 2]
            assert world.run(lambda: used(dist.group.WORLD)) == [{"shared": False, "gloo": "ThroughRay"}] * 4
            assert not connections(world)
            for fault in list(FAULTS.values())[half::2]:
                with pytest.raises(fault.error, match=fault.words):
                    world.run(fault.run, 1)
        for style in STYLES:
            train_and_compare(world.spawn(Trainer, style), Trainer(), range(2))
        faults = 40 if long else 8
        assert sum(chaos.run(world, faults, seed=3, fatal=False).values()) == faults
    assert all(each in before for each in ray.util.list_named_actors(all_namespaces=True))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_shared_memory_reduces_in_rank_order_to_the_same_bits(world, size):
    def on_rank():
        group = dist.new_group(range(size))
        if dist.get_rank() >= size:
            return True
        floats = [(OPS.SUM, torch.add), (OPS.PRODUCT, torch.mul), (OPS.MIN, torch.minimum), (OPS.AVG, torch.add)]
        whole = [
            (OPS.SUM, torch.add),
            (OPS.MAX, torch.maximum),
            (OPS.BAND, torch.bitwise_and),
            (OPS.BXOR, torch.bitwise_xor),
        ]
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int8, torch.int64, torch.bool):
            for count in (5, HALF_BYTES // dtype.itemsize + 3):
                data = (torch.randn(size, count, 2, generator=torch.Generator().manual_seed(count)) * 3).to(dtype)
                for op, combine in floats if dtype.is_floating_point else whole:
                    expected = data[0, :, 0].float() if dtype.itemsize == 2 else data[0, :, 0]
                    for part in data[1:, :, 0]:
                        expected = combine(expected, part)
                    mine = data[dist.get_rank()].clone()
                    dist.all_reduce(mine[:, 0], op, group)  # Every other element, so not contiguous.
                    assert torch.equal(mine[:, 0], (expected / size if op == OPS.AVG else expected).to(dtype)), (
                        dtype,
                        op,
                    )
                    assert torch.equal(mine[:, 1], data[dist.get_rank(), :, 1])
        found = used(group)
        dist.destroy_process_group(group)
        return found == {"shared": True, "gloo": "NoneType"}

    assert world.run(on_rank) == [True] * 4


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_large_all_reduce_goes_in_several_rounds_and_keeps_rank_order(world, size):
    def on_rank():
        group, me = dist.new_group(range(size)), dist.get_rank()
        if me >= size:
            return True
        cases = [(torch.float32, OPS.AVG, torch.add), (torch.int32, OPS.BXOR, torch.bitwise_xor)]
        for extra, (dtype, op, combine) in enumerate(cases):
            count = 2 * HALF_BYTES // 4 + 7 * extra
            base = torch.randn(count, generator=torch.Generator().manual_seed(0)) * 1000
            expected = functools.reduce(combine, (base.roll(rank).to(dtype) for rank in range(size)))
            before, mine, after = torch.full((9,), me), base.roll(me).to(dtype), torch.full((9,), -me)
            for each, its_op in ((before, OPS.MAX), (mine, op), (after, OPS.MIN)):  # They use the same memory.
                dist.all_reduce(each, its_op, group)
            assert torch.equal(mine, expected / size if op == OPS.AVG else expected)
            assert before.tolist() == (-after).tolist() == [size - 1] * 9
        dist.destroy_process_group(group)
        return True

    assert world.run(on_rank) == [True] * 4


def test_shared_memory_moves_more_than_it_holds(world):
    def on_rank():
        me, count = dist.get_rank(), HALF_BYTES // 8 + 11
        data = torch.arange(4 * 4 * count).view(4, 4, count)
        out, own = torch.empty(4, count, dtype=torch.int64), torch.empty(count, dtype=torch.int64)
        dist.all_gather_into_tensor(out.view(-1), data[me, 0])
        dist.reduce_scatter_tensor(own, data[me].view(-1))
        assert torch.equal(out, data[:, 0]) and torch.equal(own, data[:, me].sum(0))
        dist.broadcast(shared := data[me].clone().t(), 2)
        assert torch.equal(shared, data[2].t())
        # Only ranks 0 and 3 have much to say to each other, so the others cannot know how many rounds it takes.
        sizes = [[count if {a, b} == {0, 3} else a for b in range(4)] for a in range(4)]
        received = [torch.empty(sizes[peer][me], dtype=torch.int64) for peer in range(4)]
        dist.all_to_all(received, [data[me, peer, : sizes[me][peer]] for peer in range(4)])
        return all(torch.equal(received[peer], data[peer, me, : sizes[peer][me]]) for peer in range(4))

    names = set(os.listdir("/dev/shm"))
    assert world.run(on_rank) == [True] * 4
    assert set(os.listdir("/dev/shm")) <= names


def test_one_rank_short_of_shared_memory_makes_all_use_gloo(world):
    def on_rank():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20 if dist.get_rank() == 2 else limits[0], limits[1]))
        try:
            group = dist.new_group()
            dist.all_reduce(total := torch.ones(10**6), group=group)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return total.mean().item(), used(group)

    assert world.run(on_rank) == [(4, {"shared": False, "gloo": "ProcessGroup"})] * 4


def test_a_gloo_collective_that_sleeps_through_its_abort_is_left_behind(world):
    def stuck():
        backend = dist.new_group().router._cpu_backend()
        backend._try_sharing = False
        gloo, tensor = backend._gloo, torch.ones(1)
        gloo._form()
        dist.barrier()
        if dist.get_rank() != 1:
            time.sleep(600 if dist.get_rank() else 0.6)  # Longer than one look at the abort flag.
            raise ValueError("elsewhere")
        gloo.abort = lambda: None
        gloo.run(Operation(lambda on, out, _: on.allreduce(out), [tensor], [], True))

    with pytest.raises(raypar.RankError, match="elsewhere"):
        world.run(stuck)
    assert world.submit(int).result(30) == [0] * 4
    assert_works(world)


def on_devices(*programs):
    """Snapshots of ranks whose hosts have queued these (group, signature) pairs, none of which has ended."""
    snapshots = {}
    for rank, program in enumerate(programs):
        recorder = FlightRecorder(rank)
        recorder.begin_call((1, 1))
        for key, signature in program:
            group = GroupInfo(key, key, (0, 1))
            recorder.open(OpRecord(group, Lane(key), "all_reduce", signature, 60, waited=True, on_device=True))
        snapshots[rank] = RecorderDump((1, 1), True, raypar.Layout(dp=2), traffic=recorder.traffic())
    return snapshots


def test_diagnosis_where_the_host_runs_ahead_of_the_device():
    a, b = ("a", "x"), ("b", "x")
    assert WaitGraph(on_devices([a, b], [b, a])).deadlock().ranks.keys() == {0, 1}
    assert WaitGraph(on_devices([a, b], [a, b])).deadlock() is WaitGraph(on_devices([a, b], [])).deadlock() is None
    long_ago = on_devices([("a", "y")] + [a] * 100, [a] * 101)
    for snapshot in long_ago.values():
        snapshot.traffic.pending.clear()
    assert "earlier in this call" in mismatches.disagreement(long_ago).headline


def test_a_repeated_all_reduce_is_exact_whichever_way_each_rank_takes(world):
    """From its third time on, an all-reduce of one shape takes a short way, unless its tensor does not suit that."""

    def check():
        me = raypar.current()
        for group, dtype, op, rows in itertools.product(
            (me.group(), me.group("tp")), (torch.float32, torch.bfloat16), (OPS.SUM, OPS.AVG), (2, 20_001)
        ):
            base = (torch.arange(3.0 * rows) % 7).view(rows, 3)
            ranks = dist.get_process_group_ranks(group)
            for turn in range(6):
                with torch.inference_mode(turn == 4):
                    tensor = base.to(dtype) * (me.rank + turn)
                tensor = tensor.t().contiguous().t() if turn == me.rank else tensor
                expected = base * sum(rank + turn for rank in ranks)
                dist.all_reduce(tensor, op, group)
                assert torch.equal(tensor, (expected / (len(ranks) if op == dist.ReduceOp.AVG else 1)).to(dtype))
            assert group.router.planned_all_reduce(tensor, op.name.lower())

    assert world.run(check) == [None] * 4
    with pytest.raises(raypar.CollectiveMismatch):
        world.run(
            lambda: dist.all_reduce(torch.ones(2, 3), dist.ReduceOp.AVG if dist.get_rank() else dist.ReduceOp.SUM)
        )
    assert world.run(check) == [None] * 4
