"""The model is as strict as it says. `test_rules.py` runs these. NCCL's two ranks are here in one process."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tests.helpers import python
from tests.standin import kernels, nccl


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
    value = torch.ones(count, device="cuda")
    communicator.all_reduce(value.data_ptr(), value.data_ptr(), count, value.dtype, "sum", stream)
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
        out, back = torch.tensor([[communicator.rank], [9.0]], device="cuda")
        for _ in range(grouped):
            nccl.group_start()
        communicator.send(out.data_ptr(), 4, 1 - communicator.rank, stream)
        communicator.recv(back.data_ptr(), 4, 1 - communicator.rank, stream)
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


def hold(stream):
    """Keep a stream busy for a tenth of a second."""
    with cuda.stream(stream):
        cuda._sleep(2 * 10**8)


def test_fresh_memory_is_garbage_and_devices_do_not_mix():
    value = torch.empty(3, device="cuda")
    assert value.isnan().all()
    for other in (torch.ones(3), torch.ones(3, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            value + other
    with pytest.raises(RuntimeError, match="generator"):
        value.normal_(generator=torch.Generator())
    with pytest.raises(TypeError, match="numpy"):
        value.numpy()


def test_a_download_that_does_not_block_is_late():
    value = torch.ones(3, device="cuda")
    hold(cuda.current_stream())
    copy = value.to("cpu", non_blocking=True)
    assert copy.is_pinned() and copy.isnan().all()
    cuda.synchronize()
    assert copy.tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_that_is_freed_under_another_stream_is_overwritten(is_recorded):
    value, copy, side = torch.ones(3, device="cuda"), torch.zeros(3, pin_memory=True), cuda.Stream()
    hold(side)
    with cuda.stream(side):
        copy.copy_(value, non_blocking=True)
    if is_recorded:
        value.record_stream(side)
    del value
    cuda.synchronize()
    assert copy.eq(1).all() == is_recorded


def test_pinned_memory_is_rounded_up_and_kept():
    torch._C._host_emptyCache()
    before = cuda.host_memory_stats()["allocated_bytes.current"]
    for _ in range(3):
        torch.empty(600, dtype=torch.uint8, pin_memory=True)
    assert cuda.host_memory_stats()["allocated_bytes.current"] - before == 1024


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_child_cannot_use_the_device():
    cuda.init()
    if not (child := os.fork()):
        try:
            cuda.set_device(0)
        except RuntimeError as error:
            os._exit(3 if "forked subprocess" in str(error) else 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_a_wrong_index_fails_every_later_call():
    code = """
import contextlib, torch
with contextlib.suppress(RuntimeError):
    torch.ones(2, device="cuda")[torch.tensor([2], device="cuda")]
torch.ones(2, device="cuda")"""
    assert "device-side assert" in python("-c", code).stderr


@pytest.mark.parametrize(
    ("backend", "dtype", "heads", "is_masked"),
    [("flash", torch.bfloat16, 2, False), ("cudnn", torch.bfloat16, 2, True), ("efficient", torch.float32, 4, True)],
)
def test_fused_attention_has_the_cpus_outputs_and_gradients(backend, dtype, heads, is_masked):
    def attend(device):
        mask = (torch.rand(5, 5, generator=torch.Generator().manual_seed(0)) < 0.5).to(device) if is_masked else None
        moved = [each.to(device) for each in inputs]
        output = scaled_dot_product_attention(*moved, mask, is_causal=not is_masked, enable_gqa=heads < 4).cpu()
        return output, *torch.autograd.grad(output.square().sum(), inputs)

    torch.manual_seed(0)
    inputs = [torch.randn(2, count, 5, 8, dtype=dtype, requires_grad=True) for count in (4, heads, heads)]
    expected, before = attend("cpu"), kernels.attention_calls[backend]
    with sdpa_kernel(getattr(SDPBackend, f"{backend.upper()}_ATTENTION")):
        tolerance = 0.1 if dtype is torch.bfloat16 else 1e-5
        torch.testing.assert_close(attend("cuda"), expected, rtol=tolerance, atol=tolerance)
    assert kernels.attention_calls[backend] == before + 1
