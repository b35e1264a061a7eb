"""What raypar's own Python adds to a collective on NCCL, with NCCL and CUDA replaced by calls that do nothing."""

import time
from types import SimpleNamespace

import torch
import torch.distributed as dist

import raypar
from raypar.comm.cuda import backend, connection
from raypar.comm.durable import DurableGroup
from raypar.comm.records import GroupInfo
from raypar.comm.router import Router
from tests.bench.common import Result

BUDGET = 5e-6


class Idle(dist.ProcessGroup):
    def allreduce(self, tensors, opts):
        pass


def groups():
    """A durable group of two on the idle backend, and that backend by itself."""
    idle = Idle(0, 2)
    # These stand for native functions, so they are native too.
    torch.cuda.Event = lambda **_: SimpleNamespace(record=id, query=(1).__bool__, elapsed_time=bool)
    torch.cuda.is_current_stream_capturing = bool
    torch._C._cuda_getCurrentRawStream = bool
    torch.cuda.Stream = torch.cuda.current_stream = connection.meet = lambda *args, **kwargs: None
    backend.NcclBackend._communicator = lambda *args: SimpleNamespace(collectives=idle, connect=int)
    fabric = raypar.current().process.groups.fabric
    router = Router(fabric, GroupInfo("idle", "idle", (0, 1)), "nccl", 60)
    return DurableGroup(fabric.site.store, router, "idle"), idle


def contest(rounds=200, each=500):
    tensor, both, samples = torch.zeros(1024), groups(), ([], [])
    for _ in range(rounds):
        for group, taken in zip(both, samples, strict=True):
            started = time.perf_counter()
            for _ in range(each):
                dist.all_reduce(tensor, group=group)
            taken.append((time.perf_counter() - started) / each)
    raypar.current().process.groups.fabric.epoch.recorder.begin_call(None)  # No peer matches those calls.
    return samples


def measure():
    with raypar.launch("dp=1", device="cpu") as world:
        ((ours, theirs),) = world.run(contest)
    allowed = [each + BUDGET for each in theirs]
    yield Result("all-reduce on an NCCL that does nothing", ours, "that backend alone, plus 5 µs", allowed, at_most=1)
