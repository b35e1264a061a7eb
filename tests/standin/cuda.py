"""What `torch.cuda` finds in `torch._C` where there is a GPU. It is put there before `torch.cuda` is imported."""

import os
import threading
import time
import types
import weakref

import standin_native as native
import torch

CUDA = 1  # Among torch's types of device.
PROPERTIES = types.SimpleNamespace(
    name="Simulated device",
    major=9,
    minor=0,
    total_memory=int(os.environ.get("STANDIN_GPU_BYTES", 8 << 30)),
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)
graphs = weakref.WeakSet()
capturing = []  # The graph that is being captured, if any, and its thread.
_thread = threading.local()
_allocator = types.SimpleNamespace()


class Stream(torch._C.Stream):
    def __new__(cls, priority=0, **place):
        if not place:
            torch.cuda.init()
            place = {"stream_id": native.new_stream(priority), "device_index": native.current_device()}
        return super().__new__(cls, **{**place, "device_type": CUDA})

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch._C.Event):
    cuda_event = 0

    def __new__(cls, enable_timing=False, **_):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def query(self):
        # Any thread's query spoils a capture, unless that thread is in relaxed mode.
        # (CUDA Runtime API, cudaThreadExchangeStreamCaptureMode.)
        if capturing and not getattr(_thread, "is_relaxed", False):
            capturing[0].is_spoiled = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        return super().query()

    def elapsed_time(self, end):
        return native.elapsed_time(self, end)  # torch's own takes no subclass.


def _recorder(graph):
    """A mode that notes each operation, to be done again on the same memory."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            def again(_):
                for kept, new in zip(tree_leaves(results), tree_leaves(operation(*args, **kwargs or {})), strict=True):
                    if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)

            results = operation(*args, **kwargs or {})
            if operation.namespace == "aten":
                graph.launches.append((None, again))
            return results

    return Recorder()


class Graph:
    """Holds NCCL's kernels and torch's operations. Unlike on a GPU, torch's also run once as they are captured."""

    def __new__(cls, keep_graph=False):
        graph = super().__new__(cls)
        graph.launches = []  # Pairs of a communicator and a function.
        graph.is_spoiled = False
        graphs.add(graph)
        return graph

    def capture_begin(self, **_):
        capturing[:] = self, threading.get_ident()
        self._recorder = _recorder(self).__enter__()

    def capture_end(self):
        vars(self).pop("_recorder").__exit__(None, None, None)
        capturing.clear()
        if self.is_spoiled:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        with torch.no_grad():
            for _, launch in self.launches:
                launch(torch.cuda.current_stream())

    def pool(self):
        return 0, 0

    def reset(self):
        self.launches = []


def is_capturing():
    return bool(capturing) and capturing[1] == threading.get_ident()


def stream_of(handle):
    return torch.cuda.Stream(stream_id=handle, device_index=native.current_device())


def install():
    vars(torch._C).update(
        _has_cuda=True,
        _cudart=types.SimpleNamespace(cudaMemGetInfo=_free_and_total),
        _cuda_init=_initialize,
        _cuda_isInBadFork=native.is_bad_fork,
        _cuda_getArchFlags=lambda: None,
        _cuda_getDeviceCount=native.device_count,
        _cuda_getDevice=native.current_device,
        _cuda_setDevice=_exchange_device,
        _cuda_exchangeDevice=_exchange_device,
        _cuda_maybeExchangeDevice=lambda device: _exchange_device(device),  # Dynamo tells the two by identity.
        _CudaStreamBase=Stream,
        _CudaEventBase=Event,
        _cuda_getCurrentRawStream=native.current_stream,
        _cuda_getCurrentStream=lambda device: (native.current_stream(device), device, CUDA),
        _cuda_getDefaultStream=lambda device: (0, device, CUDA),
        _cuda_setStream=lambda stream_id, device_index, device_type: native.set_stream(device_index, stream_id),
        _cuda_synchronize=native.synchronize,
        _cuda_set_sync_debug_mode=native.set_sync_debug_mode,
        _cuda_sleep=lambda cycles: native.launch(torch.cuda.current_stream(), lambda: time.sleep(cycles / 2e9), []),
        _CUDAGraph=Graph,
        _graph_pool_handle=lambda: (0, 0),
        _cuda_isCurrentStreamCapturing=is_capturing,
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=lambda device: native.device_bytes(device).reset_peak(),
        _cuda_setMemoryFraction=_set_fraction,
        _cuda_getMemoryFraction=lambda device: _allocator.fraction,
        _cuda_CUDAAllocator_AllocatorState=type("AllocatorState", (), {}),  # The compiler imports these two.
        _set_cached_tensors_enabled=lambda enabled: None,
        _cuda_emptyCache=lambda: None,
        _cuda_hostMemoryStats=lambda: {"allocated_bytes": _current_and_peak(native.pinned_bytes)},
        _host_emptyCache=native.empty_pinned_cache,
        _nccl_version=lambda: 2 << 32 | 30 << 16,
        _nccl_version_suffix=lambda: b"",
    )
    _set_fraction(1.0, 0)
    _admit_storages(torch.UntypedStorage)


def admit_raypar():
    from raypar.comm.cuda import runtime
    from raypar.util import sources

    runtime.allow_polling_during_capture = lambda: setattr(_thread, "is_relaxed", True)  # It calls CUDA's driver.
    # A signal cannot interrupt native code, which this package stands for.
    sources._prefixes().insert(0, (os.path.dirname(__file__), sources.Origin.COMM))
    sources.origin_of.cache_clear()


def _initialize():
    if not native.device_count():
        raise RuntimeError("No CUDA GPUs are available")
    native.initialize()
    torch.cuda.default_generators = tuple(map(native.default_generator, range(native.device_count())))
    torch.cuda._get_device_properties = lambda device: PROPERTIES


def _exchange_device(device):
    if device >= 0:
        torch.cuda.init()
    return native.exchange_device(device)


def _set_fraction(fraction, device):
    _allocator.fraction = fraction
    native.set_capacity(int(fraction * PROPERTIES.total_memory))


def _free_and_total(device):
    """Other processes on the device are not counted."""
    return PROPERTIES.total_memory - native.device_bytes(device).now, PROPERTIES.total_memory


def _memory_stats(device):
    kinds = "allocated_bytes", "reserved_bytes", "active_bytes"
    return {kind: {"all": _current_and_peak(native.device_bytes(device))} for kind in kinds}


def _current_and_peak(gauge):
    return {"current": gauge.now, "peak": gauge.peak}


def _admit_storages(kind):
    """torch's own code for these two is compiled only with CUDA."""
    create, resize = kind.__new__, kind.resize_

    def new(cls, *size, **options):
        if torch.device(options.get("device") or "cpu").type != "cuda":
            return create(cls, *size, **options)
        return torch.empty(size or 0, dtype=torch.uint8, **options).untyped_storage()

    def resize_(storage, size):
        native.resize_storage(storage, size) if storage.is_cuda else resize(storage, size)
        return storage

    kind.__new__, kind.resize_ = staticmethod(new), resize_
