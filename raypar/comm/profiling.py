"""Events for torch's profiler, as its own backends make them: "gloo:all_reduce", with the tensors' shapes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch.autograd import profiler

from raypar.comm.work import Pending

_NAMES = {
    "all_reduce_coalesced": "all_reduce",
    "all_gather_coalesced": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "all_to_all_single": "all_to_all",
}


def is_on() -> bool:
    return bool(profiler._is_profiler_enabled)


def record(backend: str, op: str, tensors: Sequence[torch.Tensor], issue: Callable[[], dist.Work]) -> dist.Work:
    """The event lasts until the operation has ended; on a GPU, until it has been queued."""
    if op == "all_reduce" and tensors[0].is_sparse:
        op = "sparse_all_reduce"
    event = torch.autograd._record_function_with_args_enter(f"{backend}:{_NAMES.get(op, op)}", *tensors)
    # torch 2.11 loses an event that another thread ends, unless a future carries the profiler's state there.
    ended: torch.futures.Future[None] = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut(event, ended)

    def end() -> None:
        # The profiler takes an event that ends in another thread as asynchronous, and so not as time on the CPU.
        thread = threading.Thread(target=ended.set_result, args=(None,), daemon=True)
        thread.start()
        thread.join()

    work = None
    torch.autograd._enable_record_function(False)  # Else a transport of torch's own would add a second event.
    try:
        work = issue()
        return work
    finally:
        torch.autograd._enable_record_function(True)
        work.when_ended(end) if isinstance(work, Pending) else end()
