import asyncio
import collections
import concurrent.futures
import functools
import gc
import os
import pickle
import threading
import time

import numpy as np
import psutil
import pytest
import ray
import torch
import torch.distributed as dist

import raypar
from tests.helpers import DEVICE, assert_works, eventually


def rank():
    return raypar.current().rank


class Log:
    def __init__(self, *entries):
        self.entries = list(entries)

    def add(self, entry):
        total = torch.tensor([float(hash(entry))], dtype=torch.float64)
        dist.all_reduce(total, dist.ReduceOp.MAX)
        assert total.item() == float(hash(entry))
        self.entries.append(entry)

    def read(self):
        return self.entries

    def submit(self, fn=None, cls=None, timeout=None):
        return fn, cls, timeout

    @raypar.one_result
    def coords(self):
        return raypar.current().coords

    @raypar.split("rows", "mask")
    def scale(self, factor, rows, mask=None):
        return {"scaled": rows * factor, "both": (rows.numpy(), rows.tolist()), "mask": mask}

    def count(self, limit):
        try:
            for step in range(limit):
                self.entries.append(step)
                yield step
        finally:
            dist.barrier()
            self.entries.append("closed")


def test_run_returns_results_in_rank_order(world):
    def facts():
        me = raypar.current()
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        return me.coords, os.getpid(), me.device.type, [int(os.environ[name]) for name in names], dist.get_rank()

    assert world.run(facts) == [(r.coords, r.pid, DEVICE, [r.rank, r.rank, 4, 4], r.rank) for r in world.ranks]
    assert [r.coords for r in world.ranks] == [world.layout.coords(r) for r in range(4)]


def test_no_name_is_reserved(world):
    assert world.run(lambda fn, self: fn + self, fn=1, self=2) == [3] * 4
    assert world.spawn(Log).submit(fn=1, cls=2, timeout=3) == [(1, 2, 3)] * 4
    assert world.spawn(dict, cls=5).get("cls") == [5] * 4
    with pytest.raises(AttributeError, match="Did you mean 'read'"):
        world.spawn(Log).raed()


def test_threads_and_tasks_get_one_order(world):
    log = world.spawn(Log)

    def from_thread(who):
        for index in range(15):
            log.add((who, index)) if index % 2 else log.add.submit((who, index))

    async def from_tasks():
        await asyncio.gather(*(log.add.submit((who, index)) for who in (4, 5) for index in range(15)))

    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        jobs = [pool.submit(from_thread, who) for who in range(4)] + [pool.submit(asyncio.run, from_tasks())]
        for job in jobs:
            job.result()
    first, *others = log.read()
    assert others == [first] * 3
    assert sorted(first, key=lambda entry: entry[0]) == [(who, index) for who in range(6) for index in range(15)]


def test_other_processes_share_the_order(world):
    log = world.spawn(Log)

    @ray.remote(num_cpus=0)
    def caller(world, log, who):
        world.run(dist.barrier)
        for index in range(25):
            log.add((who, index))

    jobs = [caller.remote(world, log, who) for who in (0, 1)]
    mine = 0
    while len(ray.wait(jobs, num_returns=2, timeout=0)[0]) < 2:
        log.add((2, mine))
        mine += 1
    ray.get(jobs)
    first, *others = log.read()
    assert others == [first] * 3
    assert collections.Counter(who for who, _ in first) == {0: 25, 1: 25, 2: mine}


@pytest.mark.parametrize(("count", "shares"), [(5, [3, 2]), (1, [1, 0]), (0, [0, 0])])
def test_split_returns_every_row_once_and_in_order(world, count, shares):
    rows = list(range(count))
    assert world.run(raypar.split(lambda rows: [-row for row in rows]), rows) == [-row for row in rows]
    assert world.run(raypar.split(join="list")(len), rows) == shares
    assert world.run(raypar.split(join="first")(lambda rows: len(rows)), rows) == shares[0]
    assert world.run(raypar.split(join="list", empty="skip")(lambda rows: len(rows)), rows=rows) == [
        n for n in shares if n
    ]
    batch = torch.arange(count * 2.0).view(count, 2)
    result = world.spawn(Log).scale(3, batch, mask={"a": np.arange(count), "b": rows})
    torch.testing.assert_close(result["scaled"], batch * 3)
    np.testing.assert_array_equal(result["both"][0], batch.numpy())
    assert (result["both"][1], list(result["mask"]["a"]), result["mask"]["b"]) == (batch.tolist(), rows, rows)


def test_split_and_one_result_answer_from_the_last_stage(world):
    pipeline = world.with_layout("dp=2,pp=2")
    assert pipeline.run(raypar.split(lambda rows: [(row, rank()) for row in rows]), ["a", "b", "c"]) == [
        ("a", 2),
        ("b", 2),
        ("c", 3),
    ]
    assert pipeline.spawn(Log).coords() == pipeline.layout.coords(2)
    assert world.run(raypar.one_result(lambda: threading.Lock() if rank() else "first")) == "first"


@pytest.mark.parametrize(
    ("fn", "args", "words"),
    [
        (raypar.split(lambda rows: rows), ("text",), "rows is a str"),
        (raypar.split(lambda rows: rows), (), "got none"),
        (raypar.split("a", "b")(lambda a, b: a), ([1, 2], {"k": [1]}), r"a has 2, b\['k'\] has 1"),
        (raypar.split(lambda rows: {"n": len(rows)}), ([1, 2],), r"\['n'\] cannot be joined.*join=\"list\""),
        (lambda value: value, (raypar.per_rank([1, 2]),), "2 values, but the world has 4"),
        (3, (), "function or class"),
    ],
)
def test_misuse_is_explained(world, fn, args, words):
    with pytest.raises(raypar.UsageError, match=words):
        world.run(fn, *args)


def test_a_share_ships_only_its_own_bytes(world):
    batch = torch.zeros(1000, 256)
    sizes = world.run(raypar.split(join="list")(lambda rows: rows.untyped_storage().nbytes()), batch)
    assert sizes == [batch.nbytes // 2] * 2
    assert world.run(lambda: torch.zeros(10**6)[:2])[0].untyped_storage().nbytes() == 8


def test_common_arguments_are_pickled_once_and_frozen_when_submitted(world):
    pickled = []

    class Counted:
        def __reduce__(self):
            pickled.append(1)
            return int, ()

    small, large = torch.ones(2), np.ones(10**5)
    blocker = world.submit(time.sleep, 0.2)
    future = world.submit(lambda c, a, b: float(a.sum() + b.sum()), Counted(), small, large)
    small[:], large[:] = 0, 0
    assert (future.result(30), len(pickled), blocker.done()) == ([100002.0] * 4, 1, True)


@pytest.mark.parametrize("size", [3, 100_000])
def test_arrays_and_tensors_arrive_writable(world, size):
    def bump(*values):
        for value in values:
            value += 1
        return values

    sent = (
        np.zeros(size),
        torch.zeros(size),
        ray.put(np.zeros(size)),
        raypar.per_rank([ray.put(torch.zeros(size))] * 4),
    )
    for values in world.run(bump, *sent):
        assert [float(each.sum()) for each in bump(*values)] == [2 * size] * 4


def test_every_kind_of_tensor_survives_the_trip(world):
    base = torch.arange(6.0).view(2, 3)
    tensors = [
        base.t(), base.bfloat16(), base.bool(), torch.tensor(1.5), torch.empty(0, 3), base[:1, :1].expand(4, 1),
        torch.complex(base, base).conj(), base.to_sparse(), torch.nn.Parameter(base), base.clone().requires_grad_() * 2,
    ]  # fmt: skip
    arrays = [
        np.array(["a", "bc"]),
        np.array([{}, 1], dtype=object),
        np.array(2.0),
        np.eye(3)[::2].T,
        np.zeros(2, "M8[s]"),
    ]
    back, arrays_back = world.run(lambda *both: both, tensors, arrays)[3]
    torch.testing.assert_close(back, tensors)
    assert [type(each) for each in back] == [type(each) for each in tensors]
    for got, sent in zip(arrays_back, arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)


def test_object_refs_handles_and_per_rank_as_arguments(world):
    late = ray.remote(num_cpus=0)(lambda: time.sleep(0.3) or [1, 2, 3]).remote()
    assert world.run(lambda a, nested: a + ray.get(nested[0]), late, nested=[late]) == [[1, 2, 3] * 2] * 4
    assert world.run(raypar.split(lambda rows: rows), late) == [1, 2, 3]
    log = world.spawn(Log, "abcd", raypar.per_rank(range(4)))
    assert world.run(lambda box: box["log"].entries, {"log": log}) == [["abcd", r] for r in range(4)]
    assert world.run(lambda: log.entries[1]) == [0, 1, 2, 3]


def test_dropping_a_handle_frees_its_objects(world, tmp_path):
    class Mortal:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            (tmp_path / str(rank())).touch()

    handle = world.spawn(Mortal)
    world.run(gc.collect)
    assert not list(tmp_path.iterdir())
    del handle
    eventually(lambda: len(list(tmp_path.iterdir())) == 4)


def test_what_cannot_be_pickled_is_named_and_the_world_goes_on(world):
    lock = threading.Lock()
    with pytest.raises(raypar.SerializationError, match=r"argument 2 of.*lock"):
        world.run(lambda a, b: a, 1, lock)
    with pytest.raises(raypar.SerializationError, match="something that it refers to"):
        world.run(lambda: lock)
    with pytest.raises(raypar.SerializationError, match="rank 2 cannot send back") as caught:
        world.run(lambda: threading.Lock() if rank() == 2 else 0)
    assert caught.value.rank == 2
    with pytest.raises(raypar.SerializationError, match="full_tensor"):
        world.run(lambda: torch.distributed.tensor.zeros(2, device_mesh=raypar.current().mesh["tp"]))
    assert_works(world)


def test_a_stream_interleaves_and_stops_everywhere_at_one_step(world):
    log = world.spawn(Log)
    stream = log.count.stream(100)
    assert [next(stream), log.add(-5), next(stream)] == [[0] * 4, [None] * 4, [1] * 4]
    stream.close()
    assert (list(stream), log.read()) == ([], [[0, -5, 1, "closed"]] * 4)

    async def consume():
        return [step async for step in world.spawn(Log).count.stream(2)]

    assert asyncio.run(consume()) == [[0] * 4, [1] * 4]


def test_a_split_stream_goes_on_while_any_replica_does(world):
    @raypar.split
    def one_by_one(rows):
        yield from ([row] for row in rows)

    assert list(world.stream(one_by_one, [1, 2, 3])) == [[1, 3], [2]]
    with pytest.raises(raypar.CollectiveMismatch, match="ended on rank 0 but not"):
        list(world.stream(lambda: iter(range(rank()))))
    with pytest.raises(raypar.RankError, match="stream"):
        world.run(lambda: (yield))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")])
def test_a_suspended_stream_keeps_its_torch_modes_to_itself(world, mode):
    def modes():
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")

    def steps():
        with mode():
            yield modes()
            yield modes()

    with mode():
        inside = modes()
    with world.stream(steps) as stream:
        assert [next(stream)[0], world.run(modes)[0], next(stream)[0]] == [inside, modes(), inside]
    assert world.run(modes) == [modes()] * 4


def test_futures_time_out_and_chain(world):
    future = world.submit(lambda: time.sleep(0.5) or rank())
    chained = concurrent.futures.Future()
    future.add_done_callback(lambda done: chained.set_result(world.run(rank)))
    queued = world.submit(int)
    with pytest.raises(TimeoutError):
        future.result(0.01)
    assert future.result(30) == chained.result(30) == [0, 1, 2, 3]
    assert queued.result(30) == [0] * 4


def test_async_functions_run_to_their_end(world):
    assert world.run(asyncio.sleep, 0, "done") == ["done"] * 4


def test_with_layout_shares_processes_and_objects_follow_their_world(world):
    def tp_peers():
        return dist.get_process_group_ranks(raypar.current().group("tp"))

    wide = world.with_layout("tp=4")
    holder = wide.spawn(functools.partial, tp_peers)
    assert [r.pid for r in wide.ranks] == [r.pid for r in world.ranks]
    assert world.run(tp_peers) == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert holder() == wide.run(tp_peers) == [[0, 1, 2, 3]] * 4
    wide.close()
    with pytest.raises(raypar.WorldClosed):
        wide.run(int)
    with pytest.raises(raypar.LayoutError, match=r"has 4 ranks, but .* = 2, which is not"):
        world.with_layout("tp=2")


def test_a_rank_cannot_call_its_own_world(world):
    with pytest.raises(raypar.RankError, match="cannot call its own world"):
        world.run(lambda: world.run(int))


def test_output_reaches_the_caller_labelled_and_in_order(world, capsys):
    def speak():
        print("early", rank())
        time.sleep(0.3)
        os.write(1, b"native")
        os.write(2, "é\n".encode())

    world.run(speak)
    out, err = capsys.readouterr()
    for r in range(4):
        assert [line for line in out.splitlines() if line.startswith(f"[rank {r}] ")] == [
            f"[rank {r}] early {r}",
            f"[rank {r}] native",
        ]
        assert f"[rank {r}] é\n" in err


def test_ranks_share_the_cores_and_rest_when_idle(world):
    assert world.run(torch.get_num_threads) == [max(1, int(ray.cluster_resources()["CPU"]) // 4)] * 4
    assert_works(world)
    processes = [psutil.Process(each.pid) for each in world.ranks]
    before = [sum(each.cpu_times()[:2]) for each in processes]
    time.sleep(2)
    assert max(sum(each.cpu_times()[:2]) - was for each, was in zip(processes, before, strict=True)) < 0.4


def test_errors_keep_their_fields_when_pickled(world):
    with pytest.raises(raypar.RankError) as caught:
        world.run(lambda: {}[rank()] if rank() == 3 else None)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.rank, copy.coords, copy.node, str(copy)) == (3, world.layout.coords(3), "127.0.0.1", str(caught.value))
    assert repr(copy.__cause__) == "KeyError(3)"


def test_current_outside_a_rank_says_where_it_works():
    with pytest.raises(raypar.UsageError, match=r"world\.run"):
        raypar.current()
