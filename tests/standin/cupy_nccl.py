"""`cupy.cuda.nccl`, a thin binding: addresses in, kernels on the given stream. (cupy_backends/cuda/libs/nccl.pyx.)"""

import sys
import types

import torch

from tests.standin import cuda, nccl

_NAMES = "cupy", "cupy.cuda"
NcclError, get_unique_id, groupStart, groupEnd = nccl.NcclError, nccl.unique_id, nccl.group_start, nccl.group_end
NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = "sum", "prod", "max", "min", "avg"
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_INT64 = torch.int8, torch.uint8, torch.int32, torch.int64
NCCL_FLOAT16, NCCL_BFLOAT16, NCCL_FLOAT32, NCCL_FLOAT64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


class NcclCommunicator:
    def __init__(self, size, identity, rank):
        self._inner = nccl.Communicator(size, identity, rank)

    def allReduce(self, source, target, count, dtype, op, stream):
        self._inner.all_reduce(source, target, count, dtype, op, cuda.stream_of(stream))

    def reduce(self, source, target, count, dtype, op, root, stream):
        self._inner.reduce(source, target, count, dtype, op, root, cuda.stream_of(stream))

    def reduceScatter(self, source, target, count, dtype, op, stream):
        self._inner.reduce_scatter(source, target, count, dtype, op, cuda.stream_of(stream))

    def broadcast(self, source, target, count, dtype, root, stream):
        self._inner.broadcast(source, target, count * dtype.itemsize, root, cuda.stream_of(stream))

    def allGather(self, source, target, count, dtype, stream):
        self._inner.all_gather(source, target, count * dtype.itemsize, cuda.stream_of(stream))

    def send(self, source, count, dtype, peer, stream):
        self._inner.send(source, count * dtype.itemsize, peer, cuda.stream_of(stream))

    def recv(self, target, count, dtype, peer, stream):
        self._inner.recv(target, count * dtype.itemsize, peer, cuda.stream_of(stream))

    def abort(self):
        self._inner.abort()

    def destroy(self):
        if not self._inner.aborted:
            self._inner.destroy()


def admit():
    from raypar.comm.cuda import cupy_check

    cupy_check.require_cupy = lambda: None


def offer():
    """Only raypar's binding is to see it: Ray collective would take a `cupy` for the real one."""
    import raypar.comm.ray_collective  # noqa: F401

    sys.modules.update(dict.fromkeys(_NAMES, types.SimpleNamespace(nccl=sys.modules[__name__], __path__=[])))


def withdraw():
    for name in _NAMES:
        del sys.modules[name]
