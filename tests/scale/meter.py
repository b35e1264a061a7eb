"""Counting what a rank does in one phase, and not what stands in for its peers."""

import collections
import contextlib
import gc
import time

import standin_native as native
import torch

HOLLOW_BYTES = 512 << 10  # The experts that a microbatch's tokens choose take less, and so have values.
events = collections.Counter()  # What `peers` counts.
_left_out = collections.Counter()
_depth = []


def _totals():
    seconds = time.thread_time() - native.kernel_seconds()
    return {"seconds": seconds, "operations": native.kernels(), "waits": native.waits()}


@contextlib.contextmanager
def paused():
    before = _totals()
    _depth.append(None)
    try:
        yield
    finally:
        _depth.pop()
        if not _depth:
            _left_out.update({name: total - before[name] for name, total in _totals().items()})


@contextlib.contextmanager
def with_values():
    """What is allocated in this block is not hollow."""
    native.make_hollow_from(1 << 62)
    try:
        yield
    finally:
        native.make_hollow_from(HOLLOW_BYTES)


def measure(run):
    """Returns the costs of `run`. Seconds are the CPU time of Python and of torch's dispatcher.

    Host bytes are the most that tensors and the process's own memory have grown by. Pinned and device bytes are the peaks.
    """
    gc.collect()
    torch._C._host_emptyCache()
    gauges = native.host_bytes, native.pinned_bytes, native.device_bytes(0)
    for gauge in gauges:
        gauge.reset_peak()
    events.clear()
    _left_out.clear()
    host_tensors, resident, before = native.host_bytes.now, _reset_resident_peak(), _totals()
    run()
    costs = {name: total - before[name] - _left_out[name] for name, total in _totals().items()}
    costs |= {name: costs.get(name, 0) + events[name] for name in ("waits", "collectives", "rounds")}
    host = native.host_bytes.peak - host_tensors + _status("VmHWM") - resident
    return costs | {"host": host, "pinned": gauges[1].peak, "device": gauges[2].peak}


def _reset_resident_peak():
    with open("/proc/self/clear_refs", "w") as stream:
        stream.write("5")
    return _status("VmRSS")


def _status(field):
    with open("/proc/self/status") as stream:
        return next(int(line.split()[1]) << 10 for line in stream if line.startswith(field))
