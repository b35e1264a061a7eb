"""The direct channel, and the trace."""

import json
import math
import pickle
import random
import socket
import time

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import raypar
from raypar.ipc import busy_wait, sockets
from raypar.protocol.payloads import INLINE_BYTES
from raypar.rpc.connection import HELLO, MOST_BYTES
from raypar.rpc.functions import FunctionPickler
from tests import perfetto
from tests.helpers import another_caller, assert_works, connections, eventually, python


def test_calls_use_unix_sockets_and_go_on_when_those_break(world):
    counter = world.spawn(list)
    for step in range(6):
        assert_works(world)
        assert_works(world)
        assert [each.is_local for each in connections(world).values()] == [True] * 4
        connection = connections(world)[step % 4]
        future = world.submit(lambda each: time.sleep(0.1) or each.append(1), counter) if step % 2 else None
        time.sleep(0.03)
        sockets.hang_up(connection.socket)  # While idle, or in the middle of a call.
        future.result(30) if future else counter.append(1)
    assert counter.copy() == [[1] * 6] * 4


@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_values_of_every_size_arrive(world, monkeypatch, shared_memory):
    monkeypatch.setenv("RAYPAR_SHARED_MEMORY", shared_memory)
    for size in (0, 1, *(edge + step for edge in (INLINE_BYTES, MOST_BYTES) for step in range(-75, 5))):
        data = random.Random(size).randbytes(size)
        assert world.run(bytes, data) == [data] * 4


def test_a_connection_goes_with_its_lease_or_its_caller(world):
    def sockets_of_rank_0():
        return len(psutil.Process(world.ranks[0].pid).net_connections("unix"))

    counts = []
    for _ in range(5):
        other = another_caller(world)
        assert [other.run(int) for _ in range(2)] == [[0] * 4] * 2
        counts.append(sockets_of_rank_0())
    assert counts[-1] <= counts[0]
    for connection in connections(other).values():
        connection.close()  # As when its process dies.
    eventually(lambda: sockets_of_rank_0() < counts[-1])
    assert_works(world)


def test_a_wait_spins_only_after_a_quick_one_and_rests_after_a_lost_time_slice(monkeypatch):
    clock, log = [100.0], []
    monkeypatch.setattr(busy_wait, "monotonic", lambda: clock[0])
    pacer = busy_wait.AdaptiveSpin()

    def wait(seconds):
        def taking(name):
            clock[0] += seconds
            return log.append(name) or True

        assert pacer.wait(lambda _: taking("spin"), lambda _: taking("sleep"), math.inf)
        return log.pop()

    assert [wait(each) for each in (0.1, 1e-5, 1e-5, 0.01, 1e-5)] == ["sleep", "sleep", "spin", "spin", "sleep"]
    clock[0] += busy_wait.MOST_REST_SECONDS
    assert wait(1e-5) == "spin"


def test_a_closed_port_means_rays_path(world, monkeypatch):
    copy = another_caller(world)
    acquire = copy._session.client.acquire
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoints = [sockets.Address("far", *closed.getsockname(), "")] * 4
        monkeypatch.setattr(copy._session.client, "acquire", lambda *args: acquire(*args)._replace(endpoints=endpoints))
        assert copy.run(len, np.ones(10**6)) == [10**6] * 4 and not connections(copy)
    assert_works(world)


@pytest.mark.parametrize("node", ["own", "far"])
def test_a_wrong_secret_is_turned_away_before_anything_is_unpickled(world, tmp_path, node):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    assert_works(world)
    lease, data = world._session.transactions._runner._state.channel.lease, pickle.dumps(Touch())
    endpoint = lease.endpoints[0]
    greeting = bytes(16) + HELLO.pack(lease.id, 0) + len(data).to_bytes(4) + data
    with (
        sockets.dial(endpoint, endpoint.node if node == "own" else "", greeting) as peer,
        pytest.raises(ConnectionError),
    ):
        sockets.read(peer, 1)
    assert_works(world)
    assert not (tmp_path / "touched").exists()


def test_a_function_is_pickled_once_and_never_stale(world):
    space = {"__name__": "__main__", "factor": 2}
    exec("def helper(): return 1\ndef scaled(offset=0): return repr(factor * helper() + offset)", space)
    pickled = FunctionPickler()
    assert pickled.get(space["scaled"]) is pickled.get(space["scaled"]) is not None
    assert [world.run(space["scaled"])[0] for _ in range(2)] == ["2", "2"]
    space["factor"] = 2.0
    assert world.run(space["scaled"])[0] == "2.0"
    exec("def helper(): return 10", space)
    assert world.run(space["scaled"])[0] == "20.0"
    space["scaled"].__defaults__ = (1,)
    assert world.run(space["scaled"])[0] == "21.0"
    exec("def bump():\n global factor\n factor += 1\n return factor", space)
    assert [world.run(space["bump"])[0] for _ in range(2)] == [3, 3]
    items = []
    for value in (1, True, 0.0, -0.0, *range(1100)):
        assert world.run(lambda: repr(value))[3] == repr(value)  # noqa: B023
    for count in range(3):
        assert world.run(lambda: items.append(0) or len(items))[0] == count + 1
        items.append(0)


def test_large_values_stay_their_own_when_shared_memory_is_used_again(world):
    def segments(pid):
        maps = psutil.Process(pid).memory_maps(grouped=False)
        return sum("memfd:raypar" in each.path and each.size > 0 for each in maps)

    snapshot_store, sent = world.spawn(list), [torch.full((10**6,), float(n)) for n in range(3)]
    results = [
        (snapshot_store.append(each), world.run(raypar.split(lambda rows: rows), each), snapshot_store.copy()[0])[1:]
        for each in sent
    ]
    for count, (joined, kept) in enumerate(results):
        torch.testing.assert_close((joined, kept), (sent[count], sent[: count + 1]))
    eventually(lambda: not world._session.pool._free and segments(None) == 0)


def test_aliases_and_cycles_survive(world):
    tensor, loop = torch.ones(1), []
    loop.append(loop)
    assert world.run(lambda a, b, c: a is b and c[0] is c, tensor, tensor, loop) == [True] * 4


def test_a_trace_shows_who_waited_for_whom_even_after_an_error(world, tmp_path):
    def late():
        dist.barrier()
        time.sleep(0.3 * (dist.get_rank() == 3))
        dist.all_reduce(torch.ones(1), group=raypar.current().group("dp"))

    with pytest.raises(raypar.RankError), world.trace(tmp_path / "t.json"):
        world.run(late)
        world.run(lambda: 1 / 0)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    spans = {(each["pid"], each["name"]): each for each in events if each["ph"] == "X"}
    assert set(spans) >= {(rank, name) for rank in range(4) for name in ("late", "barrier", "all_reduce")}
    assert not {each["tid"] for each in spans.values()} & set(range(4))
    waited = spans[1, "all_reduce"]["args"]
    assert waited["waited for rank"] == 3 and waited["waited (ms)"] > 100 and "test_channel.py" in waited["detail"]
    assert world.run(lambda: dist.group.WORLD.router.fabric.epoch.recorder.trace) == [None] * 4

    errors, slices, arrows = perfetto.query(
        tmp_path / "t.json",
        "select name from stats where severity != 'info' and value",
        """select process.name, thread.name, slice.name from slice join thread_track on track_id = thread_track.id
        join thread using (utid) join process using (upid)""",
        """select source.name, extract_arg(waiter.arg_set_id, 'args.waited for rank') from flow
        join slice source on source.id = slice_out join slice target on target.id = slice_in
        join slice waiter on waiter.id = target.parent_id""",
    )
    assert errors == [] and len(slices) == sum(each["ph"] == "X" for each in events)
    assert ("rank 1 on 127.0.0.1", "dp group", "all_reduce") in slices
    assert ("all_reduce", 3) in arrows and len(arrows) == sum(each["ph"] == "s" for each in events)


def test_ray_client_uses_rays_path(local_ray):
    from ray.util.client.server import server

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    code = f"""if True:
        import numpy, pytest, ray, raypar, torch.distributed as dist
        ray.init("ray://127.0.0.1:{port}")
        with raypar.launch("dp=2") as world:
            kept = world.spawn(list, "a")
            pytest.raises(raypar.RankError, world.run, lambda: dist.barrier() if dist.get_rank() else 1 / 0)
            doubled = world.run(raypar.split(lambda rows: rows * 2), numpy.ones(10**5)).sum()
            print("RESULT", doubled, list(world.stream(iter, kept)), world.run(abs, ray.put(-1)))
        left_open = raypar.launch("dp=1")
    """
    serving = server.serve("127.0.0.1", port, lambda *args, **kwargs: None)
    try:
        done = python("-c", code)
    finally:
        serving.stop(0)
    assert "RESULT 200000.0 [['a', 'a']] [1, 1]" in done.stdout and "Traceback" not in done.stderr, done.stderr
