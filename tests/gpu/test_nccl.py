"""What raypar's design assumes of NCCL and CUDA, on communicators that raypar's recovery knows nothing of.

On a GPU these check the assumptions, and print what they measure. On the simulated device they check only the model.
"""

import contextlib
import statistics
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.distributed as dist

import raypar
from raypar.comm.cuda import runtime
from raypar.comm.cuda.torch_nccl import TorchCommunicator
from tests.gpu.worlds import ones

ABORT_SECONDS = 20


def connect(name):
    me = raypar.current()
    store = dist.PrefixStore(name, dist.group.WORLD.get_group_store())
    communicator = TorchCommunicator(store, me.rank, me.world_size, me.device, None)
    communicator.connect()
    assert all_reduce(communicator, ones())[0].item() == me.world_size
    return communicator


def all_reduce(communicator, value):
    options = dist.AllreduceOptions()
    options.asyncOp = False
    communicator.collectives.allreduce([value], options)
    return value


def in_thread(function):
    threads = ThreadPoolExecutor(1)
    future = threads.submit(function)
    threads.shutdown(wait=False)
    return future


def alone_on_the_first_rank(worlds, count, scenario):
    """Rank 0 runs `scenario` with that many communicators. Rank 1 takes no part, so its collectives stay stuck."""

    def run(name):
        communicators = [connect(f"{name}/{number}") for number in range(count)]
        result = None if dist.get_rank() else scenario(*communicators)
        dist.barrier(raypar.current().host_group("dp"))
        if dist.get_rank():
            wait([in_thread(each.abort) for each in communicators])
        return result

    return worlds.fresh("dp=2").run(run, uuid.uuid4().hex)[0]


@pytest.mark.parametrize("ranks", [2, 4])
def test_processes_on_one_gpu_connect_if_each_has_its_own_host_id(worlds, ranks):
    def run(name):
        first = connect(f"{name}/first")
        free, began = torch.cuda.mem_get_info()[0], time.perf_counter()
        communicator = connect(f"{name}/further")
        cost = time.perf_counter() - began, free - torch.cuda.mem_get_info()[0]
        samples = []
        for _ in range(9):
            began = time.perf_counter()
            assert all_reduce(communicator, ones())[0].item() == ranks
            samples.append(time.perf_counter() - began)
        first.close()
        communicator.close()
        return statistics.median(samples), *cost

    with worlds.launch(f"dp={ranks}", ranks_per_gpu=ranks) as world:
        found = world.run(run, uuid.uuid4().hex)
        assert world.run(torch.cuda.device_count) == [1] * ranks
    seconds, connecting, size = found[0]
    print(f"\n{ranks} processes: a small all-reduce takes {seconds * 1e3:.1f} ms.", end=" ")
    print(f"A further communicator takes {connecting:.2f} s, and {size / ranks / 2**20:.0f} MiB for each.")


def test_stuck_communicators_can_be_aborted_together(worlds):
    def scenario(first, second):
        for communicator in (first, second):
            all_reduce(communicator, ones())
        began = time.monotonic()
        aborts = [in_thread(second.abort)]
        has_waited = not wait(aborts, 1).done
        aborts.append(in_thread(first.abort))
        assert not wait(aborts, ABORT_SECONDS).not_done
        return has_waited, time.monotonic() - began - has_waited

    has_waited, seconds = alone_on_the_first_rank(worlds, 2, scenario)
    print(f"\nOne abort alone {'waits for' if has_waited else 'ends without'} the other. Both end in {seconds:.2f} s.")


def _fill_the_launch_queue(value):
    for _ in range(5000):
        value.add_(1)


HOST_WAITS = {
    "item": lambda value: value[0].item(),
    "empty_cache": lambda value: (torch.empty(1 << 26, device=value.device) is None, torch.cuda.empty_cache()),
    "a kernel's loading": lambda value: value.cummin(0),
    "a full launch queue": _fill_the_launch_queue,
}


@pytest.mark.parametrize("where", HOST_WAITS)
def test_an_abort_wakes_a_host_that_waits(worlds, where):
    def scenario(communicator):
        value, is_aborting = ones().add_(1), threading.Event()
        abort = in_thread(lambda: (time.sleep(1), is_aborting.set(), communicator.abort()))
        HOST_WAITS[where](all_reduce(communicator, value))
        torch.cuda.synchronize()
        assert is_aborting.is_set()
        abort.result(ABORT_SECONDS)

    alone_on_the_first_rank(worlds, 1, scenario)


def test_an_abort_waits_until_a_graph_is_reset(worlds):
    def scenario(communicator):
        value, graph = ones(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            all_reduce(communicator, value)
        abort = in_thread(communicator.abort)
        has_waited = not wait([abort], 2).done
        graph.reset()
        abort.result(ABORT_SECONDS)
        return has_waited

    assert alone_on_the_first_rank(worlds, 1, scenario)


@pytest.mark.parametrize("is_relaxed", [True, False])
def test_another_threads_query_spoils_a_capture_unless_it_is_relaxed(worlds, is_relaxed):
    def capture():
        def query():
            if is_relaxed:
                runtime.allow_polling_during_capture()
            with contextlib.suppress(RuntimeError):
                event.query()

        value, event = ones().add_(1), torch.cuda.current_stream().record_event()
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                value.add_(1)
                in_thread(query).result()
        except RuntimeError:
            return "spoiled"
        return "whole"

    with worlds.launch("dp=1") as world:  # A spoiled capture leaves torch unfit for other tests.
        assert world.run(capture) == ["whole" if is_relaxed else "spoiled"]
