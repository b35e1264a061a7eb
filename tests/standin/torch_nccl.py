"""torch's ProcessGroupNCCL. Its rules are those of torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp."""

import contextlib
import threading
import types
from datetime import timedelta

import standin_native as native
import torch

from tests.standin import nccl


class Options:
    def __init__(self, is_high_priority_stream=False):
        self.config = types.SimpleNamespace()
        self.is_high_priority_stream = is_high_priority_stream
        self._timeout = timedelta(minutes=10)


class Launch:
    """One operation on its way to a stream."""

    def __init__(self, communicator, stream, outputs):
        self.communicator = communicator
        self.stream = stream
        self.work = stream, list(outputs)  # What `native/backend.h` makes torch's handle of.

    def address(self, tensor):
        if not tensor.is_cuda or not tensor.is_contiguous():
            raise ValueError("Tensors must be CUDA and contiguous")
        if self.stream != torch.cuda.current_stream():
            tensor.record_stream(self.stream)  # torch keeps what runs on a stream of its own alive.
        return tensor.data_ptr()


class Logic:
    """`native/backend.h` calls these methods."""

    def __init__(self, store, rank, size, options=None):
        self.rank, self.size, self.options = rank, size, options or Options()
        self._store = store
        self._routes = {}  # A communicator and its stream, by ranks.
        self._connecting = threading.Lock()
        self._is_eager = self._is_aborted = False
        self._batch = None

    def connect(self):
        self._route()
        self._is_eager = True

    def all_reduce(self, tensors, opts):
        with self._collective(opts, tensors) as on:
            for tensor in tensors:
                at = on.address(tensor)
                on.communicator.all_reduce(at, at, tensor.numel(), *_how(tensor, opts), on.stream)
        return on.work

    def reduce(self, tensor, opts):
        with self._collective(opts, [tensor]) as on:
            at = on.address(tensor)
            on.communicator.reduce(at, at, tensor.numel(), *_how(tensor, opts), opts.rootRank, on.stream)
        return on.work

    def broadcast(self, tensor, opts):
        with self._collective(opts, [tensor]) as on:
            on.communicator.broadcast(on.address(tensor), on.address(tensor), tensor.nbytes, opts.rootRank, on.stream)
        return on.work

    def all_gather(self, outputs, input, opts):
        with self._collective(opts, outputs) as on:
            for root, output in enumerate(outputs):
                on.communicator.broadcast(on.address(input), on.address(output), output.nbytes, root, on.stream)
        return on.work

    def all_gather_into_tensors(self, outputs, inputs, opts):
        with self._collective(opts, outputs) as on:
            for output, input in zip(outputs, inputs, strict=True):
                if output.dtype != input.dtype or output.numel() != self.size * input.numel():
                    raise ValueError("output tensor size must be equal to world_size times input tensor size")
                on.communicator.all_gather(on.address(input), on.address(output), input.nbytes, on.stream)
        return on.work

    def reduce_scatter(self, output, inputs, opts):
        with self._collective(opts, [output]) as on:
            for root, input in enumerate(inputs):
                places = on.address(input), on.address(output)
                on.communicator.reduce(*places, input.numel(), *_how(input, opts), root, on.stream)
        return on.work

    def reduce_scatter_tensors(self, outputs, inputs, opts):
        with self._collective(opts, outputs) as on:
            for output, input in zip(outputs, inputs, strict=True):
                places = on.address(input), on.address(output)
                on.communicator.reduce_scatter(*places, output.numel(), *_how(input, opts), on.stream)
        return on.work

    # These are sends and receives in one group. (torch/csrc/cuda/nccl.cpp.)

    def gather(self, outputs, input, opts):
        return self._exchange(opts, dict(enumerate(outputs)), {opts.rootRank: input})

    def scatter(self, output, inputs, opts):
        return self._exchange(opts, {opts.rootRank: output}, dict(enumerate(inputs)))

    def all_to_all(self, outputs, inputs, opts):
        return self._exchange(opts, dict(enumerate(outputs)), dict(enumerate(inputs)))

    def all_to_all_single(self, output, input, rows_in, rows_out, opts):
        def parts(tensor, rows):
            return tensor.split(rows) if rows else tensor.tensor_split(self.size)

        work = self.all_to_all(parts(output, rows_in), parts(input, rows_out), opts)
        return work and (work[0], [output])

    def barrier(self, opts):
        """Its handle waits for the stream, and so returns as usual after an abort. (WorkNCCL::wait, isBarrierOp_.)"""
        return self.all_reduce([torch.zeros(1, device="cuda")], torch.distributed.AllreduceOptions())

    def send(self, tensor, peer):
        return self._message("send", tensor, peer)

    def recv(self, tensor, peer):
        return self._message("recv", tensor, peer)

    def start_coalescing(self):
        self._batch = []
        nccl.group_start()

    def end_coalescing(self):
        streams, self._batch = self._batch, None
        nccl.group_end()
        return streams[0] if streams else torch.cuda.current_stream(), []

    def abort(self):
        """One communicator after another, and not while one connects. (abortComms; NCCLUtils.cpp, waitReady.)"""
        with self._connecting:
            self._is_aborted = True
        for communicator, _ in list(self._routes.values()):
            communicator.abort()

    def shutdown(self):
        for communicator, _ in self._routes.values():
            communicator.destroy()

    def _route(self, *pair):
        """Communicators are made at their first use. (initNCCLComm.)"""
        if self._is_aborted:
            raise torch.distributed.DistBackendError("NCCL communicator was aborted")
        if pair not in self._routes:
            ranks, key = pair or range(self.size), ":".join(map(str, pair)) or "0"
            if self.rank == ranks[0]:
                self._store.set(key, nccl.unique_id())
            identity = self._store.get(key)
            with self._connecting:
                communicator = nccl.Communicator(len(ranks), identity, ranks.index(self.rank))
                self._routes[pair] = communicator, torch.cuda.Stream()
        return self._routes[pair]

    @contextlib.contextmanager
    def _collective(self, opts, outputs):
        """A blocking one runs on the current stream, and has no handle. (collective.)"""
        communicator, stream = self._route()
        launch = Launch(communicator, stream if opts.asyncOp else torch.cuda.current_stream(), outputs)
        if opts.asyncOp:
            stream.wait_stream(torch.cuda.current_stream())
        else:
            launch.work = None
        with nccl.group():
            yield launch

    def _exchange(self, opts, receives, sends):
        with self._collective(opts, receives.values()) as on:
            for move, tensors in ((on.communicator.send, sends), (on.communicator.recv, receives)):
                for peer, tensor in tensors.items():
                    move(on.address(tensor), tensor.nbytes, peer, on.stream)
        return on.work

    def _message(self, way, tensor, peer):
        """In a batch it takes the whole group's communicator, and else one for the pair. (pointToPoint.)"""
        pair = () if self._batch is not None or self._is_eager else sorted((peer, self.rank))
        on = Launch(*self._route(*pair), [tensor])
        on.stream.wait_stream(torch.cuda.current_stream())
        getattr(on.communicator, way)(on.address(tensor), tensor.nbytes, pair.index(peer) if pair else peer, on.stream)
        if self._batch is None:
            return on.work
        self._batch.append(on.stream)
        return None


def _how(tensor, opts):
    op = opts.reduceOp.op.name.lower().replace("product", "prod")
    if tensor.dtype is torch.bool:
        return torch.uint8, {"sum": "max", "prod": "min"}.get(op, op)
    return tensor.dtype, op


def install():
    kind = native.backend_class(Logic)
    kind.Options = Options
    kind._group_start, kind._group_end = (staticmethod(lambda: None),) * 2  # torch puts only aborts between them.
    kind._set_default_timeout = lambda backend, timeout: setattr(backend.options, "_timeout", timeout)
    c10d = torch._C._distributed_c10d
    c10d.ProcessGroupNCCL = kind
    c10d._DEFAULT_PG_NCCL_TIMEOUT = Options()._timeout
