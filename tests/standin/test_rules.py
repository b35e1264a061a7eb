"""The model is as strict as it says. Here both ranks are in one process, each with a stream of its own."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.standin import cuda, nccl


@pytest.fixture
def connect(monkeypatch):
    monkeypatch.setenv("NCCL_RUNTIME_CONNECT", "0")
    made = []

    def connect():
        identity = nccl.unique_id()
        first = pool.submit(nccl.Communicator, 2, identity, 0)
        assert stays_blocked(first.done)
        made.extend([nccl.Communicator(2, identity, 1), first.result()][::-1])
        return made[-2:]

    with ThreadPoolExecutor(4) as pool:
        yield connect
        list(pool.map(nccl.Communicator.abort, made))


def stays_blocked(has_ended):
    time.sleep(0.05)
    return not has_ended()


def all_reduce(communicator, count, stream):
    value = torch.ones(count)
    communicator.all_reduce(nccl.address(value), value.data_ptr(), count, value.dtype, "sum", stream)
    return value


def test_operations_return_before_they_run_and_sizes_are_never_checked(connect):
    (a, b), streams = connect(), (cuda.Stream(), cuda.Stream())
    long = all_reduce(a, 2, streams[0])
    assert stays_blocked(streams[0].query) and long.tolist() == [1, 1]
    short = all_reduce(b, 1, streams[1])
    cuda.synchronize()
    assert long[0] == short[0] == 2 and long[1].isnan()


def test_a_send_holds_its_stream_and_only_a_group_makes_progress_together(connect):
    def exchange(communicator, stream, grouped):
        out, back = torch.full((1,), float(communicator.rank)), torch.full((1,), 9.0)
        for _ in range(grouped):
            nccl.group_start()
        communicator.send(nccl.address(out), 4, 1 - communicator.rank, stream)
        communicator.recv(nccl.address(back), 4, 1 - communicator.rank, stream)
        for _ in range(grouped):
            nccl.group_end()
        return back

    ranks, streams = connect(), (cuda.Stream(), cuda.Stream())
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(exchange, ranks, streams, [True] * 2))
        cuda.synchronize()
        assert torch.cat(got).tolist() == [1, 0]
        list(pool.map(exchange, ranks, streams, [False] * 2))
    assert stays_blocked(lambda: streams[0].query() or streams[1].query())


def test_an_abort_waits_for_other_communicators_and_leaves_garbage_on_both_sides(connect):
    (first, _), (second, peer), stream = connect(), connect(), cuda.Stream()
    values = [all_reduce(first, 1, stream), all_reduce(second, 1, stream), all_reduce(peer, 1, cuda.Stream())]
    with ThreadPoolExecutor(1) as pool:
        aborting = pool.submit(second.abort)
        assert stays_blocked(aborting.done)
        first.abort()
    assert torch.cat(values).isnan().all()
