"""CUDA's streams, events and graphs. A stream is a thread, and a kernel is a function that it runs."""

import collections
import contextlib
import itertools
import os
import threading
import time
import traceback
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

changed = threading.Condition()  # Guards all of the model's state.
streams = weakref.WeakValueDictionary()
graphs = weakref.WeakSet()
sticky = []  # The error after which every call fails. (CUDA Runtime API, cudaErrorAssert.)
in_use = collections.Counter()  # The storages that queued kernels will read or write.
capturing = []  # The graph that is being captured, if any, and its thread.
_local = threading.local()
_handles = itertools.count()
_aten = torch.ops.aten
_QUEUEABLE = {_aten.add_, _aten.sub_, _aten.mul_, _aten.div_, _aten.addcmul_, _aten.addcdiv_, _aten.lerp_}


def wait_until(ready):
    with changed:
        changed.wait_for(ready)


class Stream:
    """Launches return at once, and kernels run in their order. (CUDA Programming Guide, "Streams".)"""

    def __init__(self, device=None, priority=0):
        self.device, self.cuda_stream = torch.device("cpu"), next(_handles)
        self.launched = self.finished = 0
        self._queue = collections.deque()
        self.timed = collections.deque()  # Events that are yet to be reached: their places, and lists for their times.
        streams[self.cuda_stream] = self

    def launch(self, kernel, tensors=()):
        storages = [_storage(each) for each in tensors]
        with changed:
            in_use.update(storages)
            self._queue.append((kernel, storages, list(tensors)))
            self.launched += 1
            if len(self._queue) == 1:
                threading.Thread(target=self._run, daemon=True).start()

    def query(self):
        _raise_sticky()
        return self.finished == self.launched

    def synchronize(self):
        self.record_event().synchronize()

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def _run(self):
        while True:
            try:
                with torch.inference_mode(), torch._C._AutoDispatchBelowADInplaceOrView():
                    self._queue[0][0]()
            except BaseException:
                traceback.print_exc()
                os._exit(70)  # A fault of the model must not pass for one of raypar's.
            with changed:
                for storage in self._queue.popleft()[1]:
                    in_use[storage] -= 1
                    if not in_use[storage]:
                        del in_use[storage]
                self.finished += 1
                while self.timed and self.timed[0][0] <= self.finished:
                    self.timed.popleft()[1][0] = time.monotonic()
                changed.notify_all()
                if not self._queue:
                    return


class Event:
    _place = None

    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing

    def record(self, stream=None):
        stream = stream or current_stream()
        with changed:
            self._place = stream, stream.launched
            self._time = [time.monotonic()]
            if not _is_past(self._place):
                stream.timed.append((stream.launched, self._time))

    def elapsed_time(self, end):
        # Both must have been recorded with timing, and have ended. (CUDA Runtime API, cudaEventElapsedTime.)
        if not (self._is_timed and end._is_timed and self.query() and end.query()):
            raise RuntimeError("CUDA error: invalid resource handle, or device not ready")
        return 1000 * (end._time[0] - self._time[0])

    def query(self):
        # Any thread's query spoils a capture, unless that thread is in relaxed mode.
        # (CUDA Runtime API, cudaThreadExchangeStreamCaptureMode.)
        if capturing and not getattr(_local, "relaxed", False):
            capturing[0].spoiled = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        _raise_sticky()
        return _is_past(self._place)

    def wait(self, stream=None):
        if not _is_past(place := self._place):
            (stream or current_stream()).launch(lambda: wait_until(lambda: _is_past(place)))

    def synchronize(self):
        place = self._place
        wait_until(lambda: _is_past(place))
        _raise_sticky()


class Graph:
    """Holds only NCCL's kernels. Other operations run as they are captured, and not when it is replayed."""

    def __init__(self):
        self.launches, self.spoiled = [], False  # Pairs of a communicator and a function.
        graphs.add(self)

    def capture_begin(self):
        capturing[:] = self, threading.get_ident()

    def capture_end(self):
        capturing.clear()
        if self.spoiled:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        for _, launch in self.launches:
            launch(current_stream())

    def reset(self):
        with changed:
            self.launches = []
            changed.notify_all()


class CUDAGraph(Graph):
    """As in torch, a subclass of the native one."""


class StreamOrder(TorchDispatchMode):
    """Makes torch's operations follow the current stream, where that matters: on tensors that queued kernels use.

    Simple arithmetic in place is queued. For anything else the host waits, and then computes. An operation on a tensor
    that only *another* stream is writing does not wait, and reads what happens to be there.
    """

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Else the first operation imports torch.compile, which takes seconds.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # DTensor and the like come back with their plain tensors.
        kwargs = kwargs or {}
        if func is _aten._assert_async.default:
            return current_stream().launch(lambda: args[0] or sticky.append("device-side assert triggered"), args)
        if in_use and not func.is_view:
            tensors = list(_tensors((*args, *kwargs.values())))
            if any(_storage(each) in in_use for each in tensors):
                if func.overloadpacket in _QUEUEABLE:
                    current_stream().launch(lambda: func(*args, **kwargs), tensors)
                    return args[0]
                current_stream().synchronize()
        return func(*args, **kwargs)


def current_stream(device=None):
    return getattr(_local, "stream", _default)


def set_stream(stream):
    _local.stream = stream


@contextlib.contextmanager
def on_stream(stream):
    before = current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(before)


@contextlib.contextmanager
def capture(graph):
    synchronize()
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def is_capturing():
    return bool(capturing) and capturing[1] == threading.get_ident()


def synchronize(device=None):
    for stream in list(streams.values()):
        stream.synchronize()


def future_after(stream, outputs):
    """A future for CPU tensors cannot order streams when it is waited for, so that is done now."""
    stream.record_event().wait()
    future = torch.futures.Future()
    future.set_result(list(outputs))
    return future


def install():
    from raypar.comm.cuda import runtime

    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        CUDAGraph=CUDAGraph,
        graph=capture,
        current_stream=current_stream,
        set_stream=set_stream,
        stream=on_stream,
        synchronize=synchronize,
        _sleep=lambda cycles: current_stream().launch(lambda: time.sleep(cycles / 2e9)),
        is_current_stream_capturing=is_capturing,
    )
    torch._C._cuda_getCurrentRawStream = lambda index: current_stream().cuda_stream
    runtime.allow_polling_during_capture = lambda: setattr(_local, "relaxed", True)
    runtime.future_after = future_after
    for name in ("tolist", "numpy"):  # These read memory without an operation.
        setattr(torch.Tensor, name, _after_stream(getattr(torch.Tensor, name)))
    StreamOrder().__enter__()


def _after_stream(read):
    def wrapper(tensor, *args, **kwargs):
        if in_use and type(tensor) is torch.Tensor and _storage(tensor) in in_use:
            current_stream().synchronize()
        return read(tensor, *args, **kwargs)

    return wrapper


def _raise_sticky():
    if sticky:
        raise RuntimeError(f"CUDA error: {sticky[0]}")


def _is_past(place):
    return place is None or place[0].finished >= place[1]


def _tensors(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
            yield value


def _storage(tensor):
    return torch._C._storage_id(tensor)


_default = Stream()
