"""A communicator on torch's own ProcessGroupNCCL."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from types import MappingProxyType
from typing import cast

import torch
import torch.distributed as dist

from raypar.comm.backend import NEVER
from raypar.comm.collectives import Collectives, plain_group
from raypar.comm.cuda.communicator import NcclTransfer
from raypar.patches.torch_internals import c10d

UNIQUE_ID = "0"  # The key under which torch shares NCCL's id for a backend's first communicator.

# Recovery decides when a communicator is aborted and when a process ends, so torch's watchdog must do neither.
ENVIRONMENT = MappingProxyType(
    {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "TORCH_NCCL_BLOCKING_WAIT": "0",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    }
)


class TorchCommunicator:
    """A `Communicator` on torch's ProcessGroupNCCL.

    It is blocking, as torch's are by default. A non-blocking one costs a thread per call, and is no easier to abort.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, given: c10d.ProcessGroupNCCL.Options | None
    ) -> None:
        options = dist.ProcessGroupNCCL.Options()
        if given is not None:
            options.config = given.config
            options.is_high_priority_stream = given.is_high_priority_stream
        options.config.blocking = 1
        options._timeout = NEVER
        self.native = dist.ProcessGroupNCCL(store, rank, size, options)
        self._store = store
        self._device = device
        self._group = plain_group(store, self.native, dist.ProcessGroup.BackendType.NCCL, ("cuda",))
        self.collectives = cast(Collectives, self._group)
        self._aborted = False

    def connect(self) -> None:
        self.native.eager_connect_single_device(self._device)

    def exchange(self, transfers: Sequence[NcclTransfer]) -> None:
        self._group._start_coalescing(self._device)
        try:
            for is_send, tensor, peer in transfers:
                (self._group.send if is_send else self._group.recv)([tensor], peer, 0)
        except BaseException:
            # An NCCL group that is left open swallows all of this thread's later operations.
            with contextlib.suppress(RuntimeError):
                self._group._end_coalescing(self._device)
            raise
        self._group._end_coalescing(self._device).wait()  # Torch sends on a stream of its own.

    def abort(self) -> None:
        self._aborted = True
        self._group.abort()

    def close(self) -> None:
        if not self._aborted:
            self._group.shutdown()
        with contextlib.suppress(RuntimeError):  # The rank that serves the store may be gone.
            self._store.delete_key(UNIQUE_ID)
