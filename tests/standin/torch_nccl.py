"""torch's ProcessGroupNCCL. Its rules are those of torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp."""

import contextlib
import threading
import types
import warnings

import torch
import torch.distributed as dist

from tests.standin import cuda, nccl
from tests.standin.nccl import address


class Work(dist.Work):
    """`wait` orders the streams, and does not block the host. An aborted kernel ends like any other. (WorkNCCL.)"""

    def __init__(self, stream, outputs=()):
        super().__init__()
        self._stream, self._event, self._outputs = stream, stream.record_event(), outputs

    def wait(self, timeout=None):
        self._event.wait()
        return True

    def is_completed(self):
        return self._event.query()

    def get_future(self):
        return cuda.future_after(self._stream, self._outputs)


class ProcessGroupNCCL:
    supports_coalescing = True

    class Options:
        def __init__(self):
            self.config, self.is_high_priority_stream = types.SimpleNamespace(), False

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size = store, rank, size
        self._routes = {}  # A communicator and its stream, by ranks.
        self._connecting = threading.Lock()
        self._eager = self._aborted = False
        self._batch = None

    def name(self):
        return "nccl"

    def eager_connect_single_device(self, device):
        self._route()
        self._eager = True

    def allreduce(self, tensors, opts):
        with self._collective(opts, tensors) as (communicator, stream, result):
            for each in tensors:
                communicator.all_reduce(address(each), address(each), each.numel(), *_how(each, opts), stream)
        return result.work

    allreduce_coalesced = allreduce

    def reduce(self, tensors, opts):
        with self._collective(opts, tensors) as (communicator, stream, result):
            at = address(tensors[0])
            communicator.reduce(at, at, tensors[0].numel(), *_how(tensors[0], opts), opts.rootRank, stream)
        return result.work

    def broadcast(self, tensors, opts):
        with self._collective(opts, tensors) as (communicator, stream, result):
            communicator.broadcast(address(tensors[0]), address(tensors[0]), tensors[0].nbytes, opts.rootRank, stream)
        return result.work

    def allgather(self, outputs, inputs, opts):
        with self._collective(opts, outputs[0]) as (communicator, stream, result):
            for root, each in enumerate(outputs[0]):
                communicator.broadcast(address(inputs[0]), address(each), each.nbytes, root, stream)
        return result.work

    def _allgather_base(self, output, input, opts):
        return self.allgather_into_tensor_coalesced([output], [input], opts)

    def allgather_into_tensor_coalesced(self, outputs, inputs, opts):
        with self._collective(opts, outputs) as (communicator, stream, result):
            for output, input in zip(outputs, inputs, strict=True):
                communicator.all_gather(address(input), address(output), input.nbytes, stream)
        return result.work

    def reduce_scatter(self, outputs, inputs, opts):
        with self._collective(opts, outputs) as (communicator, stream, result):
            for root, each in enumerate(inputs[0]):
                communicator.reduce(address(each), address(outputs[0]), each.numel(), *_how(each, opts), root, stream)
        return result.work

    def _reduce_scatter_base(self, output, input, opts):
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    def reduce_scatter_tensor_coalesced(self, outputs, inputs, opts):
        with self._collective(opts, outputs) as (communicator, stream, result):
            for output, input in zip(outputs, inputs, strict=True):
                communicator.reduce_scatter(address(input), address(output), output.numel(), *_how(input, opts), stream)
        return result.work

    # These are sends and receives in one group. (torch/csrc/cuda/nccl.cpp.)

    def gather(self, outputs, inputs, opts):
        return self._exchange(opts, enumerate(outputs[0] if outputs else ()), [(opts.rootRank, inputs[0])])

    def scatter(self, outputs, inputs, opts):
        return self._exchange(opts, [(opts.rootRank, outputs[0])], enumerate(inputs[0] if inputs else ()))

    def alltoall(self, outputs, inputs, opts):
        return self._exchange(opts, enumerate(outputs), enumerate(inputs))

    def alltoall_base(self, output, input, rows_in, rows_out, opts):
        def parts(tensor, rows):
            return tensor.split(rows) if rows else tensor.tensor_split(self._size)

        return self.alltoall(parts(output, rows_in), parts(input, rows_out), opts)

    def barrier(self, opts):
        """It waits for the stream, and so returns as usual after an abort. (WorkNCCL::wait, isBarrierOp_.)"""
        self.allreduce([torch.zeros(1)], dist.AllreduceOptions()).wait()
        cuda.current_stream().synchronize()

    def send(self, tensors, peer, tag):
        return self._message("send", tensors[0], peer)

    def recv(self, tensors, peer, tag):
        return self._message("recv", tensors[0], peer)

    def _start_coalescing(self, device):
        self._batch = []
        nccl.group_start()

    def _end_coalescing(self, device):
        streams, self._batch = self._batch, None
        nccl.group_end()
        return Work(streams[0] if streams else cuda.current_stream())

    def abort(self):
        """One communicator after another, and not while one connects. (abortComms; NCCLUtils.cpp, waitReady.)"""
        with self._connecting:
            self._aborted = True
        for communicator, _ in list(self._routes.values()):
            communicator.abort()

    def shutdown(self):
        for communicator, _ in self._routes.values():
            communicator.destroy()

    def _route(self, *pair):
        """Communicators are made at their first use. (initNCCLComm.)"""
        if self._aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        if pair not in self._routes:
            ranks, key = pair or range(self._size), ":".join(map(str, pair)) or "0"
            if self._rank == ranks[0]:
                self._store.set(key, nccl.unique_id())
            identity = self._store.get(key)
            with self._connecting:
                self._routes[pair] = nccl.Communicator(len(ranks), identity, ranks.index(self._rank)), cuda.Stream()
        return self._routes[pair]

    @contextlib.contextmanager
    def _collective(self, opts, outputs):
        """A blocking one runs on the current stream, and returns no work. (collective.)"""
        (communicator, stream), result = self._route(), types.SimpleNamespace(work=None)
        if opts.asyncOp:
            cuda.current_stream().record_event().wait(stream)
        with nccl.group():
            yield communicator, stream if opts.asyncOp else cuda.current_stream(), result
        if opts.asyncOp:
            result.work = Work(stream, outputs)

    def _exchange(self, opts, receives, sends):
        with self._collective(opts, ()) as (communicator, stream, result):
            for move, pairs in ((communicator.send, sends), (communicator.recv, receives)):
                for peer, tensor in pairs:
                    move(address(tensor), tensor.nbytes, peer, stream)
        return result.work

    def _message(self, way, tensor, peer):
        """In a batch it takes the whole group's communicator, and else one for the pair. (pointToPoint.)"""
        pair = () if self._batch is not None or self._eager else sorted((peer, self._rank))
        communicator, stream = self._route(*pair)
        cuda.current_stream().record_event().wait(stream)
        getattr(communicator, way)(address(tensor), tensor.nbytes, pair.index(peer) if pair else peer, stream)
        if self._batch is None:
            return Work(stream, [tensor])
        self._batch.append(stream)
        return None


def _how(tensor, opts):
    op = opts.reduceOp.op.name.lower().replace("product", "prod")
    if tensor.dtype is torch.bool:
        return torch.uint8, {"sum": "max", "prod": "min"}.get(op, op)
    return tensor.dtype, op


def install():
    from raypar.comm.cuda import torch_nccl

    dist.ProcessGroupNCCL = ProcessGroupNCCL
    warnings.filterwarnings("ignore", "Attempted to get default timeout for nccl")
    torch.cuda.nccl.version = lambda: (2, 30, 0)
    torch_nccl.plain_group = lambda store, backend, kind, devices: backend  # Torch's group takes only a native backend.
