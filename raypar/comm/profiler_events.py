"""Events for torch's profiler, as its own backends make them: "gloo:all_reduce", with the tensors' shapes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from raypar.comm.work import PendingWork
from raypar.patches import torch_internals

_NAMES = {
    "all_reduce_coalesced": "all_reduce",
    "all_gather_coalesced": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "all_to_all_single": "all_to_all",
}
# torch 2.11 loses an event that another thread ends. A future could carry the profiler's state to that thread, but the
# process would then crash if the operation outlasted the profiler.
_ENDS_IN_ANY_THREAD = torch.__version__ >= "2.13"


def record(backend: str, op: str, tensors: Sequence[torch.Tensor], issue: Callable[[], dist.Work]) -> dist.Work:
    """Issue an operation inside a profiler event.

    The event lasts until the operation has ended; on a GPU or before torch 2.13, until it has been queued.
    """
    if op == "all_reduce" and tensors[0].is_sparse:
        op = "sparse_all_reduce"
    event = torch_internals.begin_profiler_event(f"{backend}:{_NAMES.get(op, op)}", *tensors)

    def end() -> None:
        # The profiler takes an event that ends in another thread as asynchronous, and so not as time on the CPU.
        thread = threading.Thread(target=torch_internals.end_profiler_event, args=(event,), daemon=True)
        thread.start()
        thread.join()

    work = None
    torch_internals.enable_profiler_events(False)  # Else a transport of torch's own would add a second event.
    try:
        work = issue()
        return work
    finally:
        torch_internals.enable_profiler_events(True)
        if not _ENDS_IN_ANY_THREAD:
            torch_internals.end_profiler_event(event)
        elif isinstance(work, PendingWork):
            work.when_ended(end)
        else:
            end()
