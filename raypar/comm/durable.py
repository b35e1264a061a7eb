"""The ProcessGroup that users hold. Its transports can be aborted and formed again underneath it."""

from __future__ import annotations

from datetime import timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from raypar.comm.device import DeviceLine
from raypar.comm.operation import Operation, kind, reduction, shapes, split_elements
from raypar.comm.routing import Router
from raypar.comm.work import Finished

if TYPE_CHECKING:
    _ProcessGroup = Any  # torch's stubs overload every method, in a different way in each version.
else:
    _ProcessGroup = dist.ProcessGroup


class DurableGroup(_ProcessGroup):  # type: ignore[misc]
    """Describes each of torch's operations, and leaves the rest to its router.

    Method and argument names are those that torch's Python and C++ look up.
    """

    def __init__(self, store: dist.Store, router: Router, name: str) -> None:
        members = router.group.members
        super().__init__(members.index(router.fabric.site.rank), len(members))
        self.router = router
        self._name, self._store = name, store

    def allreduce(self, tensors: Any, opts: Any = None, **short: Any) -> dist.Work:
        if type(opts) is c10d.AllreduceOptions and type(tensors) is list and len(tensors) == 1 and not opts.asyncOp:
            seconds, op = opts.timeout.total_seconds(), opts.reduceOp.op  # type: ignore[attr-defined]
            if type(tensors[0]) is Tensor and self.router.repeat_all_reduce(tensors[0], op, seconds):
                return Finished(tensors)
        tensors, opts = _listed(tensors), _options(c10d.AllreduceOptions, opts, **short)
        return self._issue("allreduce", (tensors, opts), tensors, "all_reduce", f"{shapes(tensors)}, {reduction(opts)}")

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        opts = _options(c10d.AllreduceCoalescedOptions, opts)
        details = f"{shapes(tensors)}, {reduction(opts)}"
        return self._issue("allreduce_coalesced", (tensors, opts), tensors, "all_reduce_coalesced", details)

    def broadcast(self, tensors: Any, opts: Any = None, **short: Any) -> dist.Work:
        tensors, opts = _listed(tensors), _options(c10d.BroadcastOptions, opts, **short)
        return self._issue("broadcast", (tensors, opts), tensors, "broadcast", f"{shapes(tensors)}, {self._root(opts)}")

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, **short: Any) -> dist.Work:
        tensors, opts = _listed(tensors), _options(c10d.ReduceOptions, opts, op=op, **short)
        details = f"{shapes(tensors)}, {reduction(opts)}, {self._root(opts)}"
        return self._issue("reduce", (tensors, opts), tensors, "reduce", details)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> dist.Work:
        outputs, inputs = _nested(outputs), _listed(inputs)
        args = (outputs, inputs, _options(c10d.AllgatherOptions, opts, **short))
        return self._issue("allgather", args, outputs[0], "all_gather", shapes(outputs[0]))

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        args, flat = (outputs, inputs, _options(c10d.AllgatherOptions, opts)), [t for each in outputs for t in each]
        return self._issue("allgather_coalesced", args, flat, "all_gather_coalesced", shapes(inputs))

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        args = (output, input, _options(c10d.AllgatherOptions, opts))
        return self._issue("_allgather_base", args, [output], "all_gather_into_tensor", _into([input], [output]))

    def allgather_into_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        method, args = "allgather_into_tensor_coalesced", (outputs, inputs, _options(c10d.AllgatherOptions, opts))
        return self._issue(method, args, outputs, "all_gather_into_tensor_coalesced", _into(inputs, outputs))

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> dist.Work:
        outputs, inputs, opts = _nested(outputs), _listed(inputs), _options(c10d.GatherOptions, opts, **short)
        results = outputs[0] if outputs else inputs
        return self._issue(
            "gather", (outputs, inputs, opts), results, "gather", f"{shapes(inputs)}, {self._root(opts)}"
        )

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> dist.Work:
        outputs, inputs, opts = _listed(outputs), _nested(inputs), _options(c10d.ScatterOptions, opts, **short)
        details = f"{shapes(outputs)}, {self._root(opts)}"
        return self._issue("scatter", (outputs, inputs, opts), outputs, "scatter", details)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> dist.Work:
        outputs, inputs, opts = _listed(outputs), _nested(inputs), _options(c10d.ReduceScatterOptions, opts, **short)
        details = f"{shapes(inputs[0])}, {reduction(opts)}"
        return self._issue("reduce_scatter", (outputs, inputs, opts), outputs, "reduce_scatter", details)

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        opts = _options(c10d.ReduceScatterOptions, opts)
        details = f"{_into([input], [output])}, {reduction(opts)}"
        return self._issue("_reduce_scatter_base", (output, input, opts), [output], "reduce_scatter_tensor", details)

    def reduce_scatter_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        name, opts = "reduce_scatter_tensor_coalesced", _options(c10d.ReduceScatterOptions, opts)
        return self._issue(name, (outputs, inputs, opts), outputs, name, f"{_into(inputs, outputs)}, {reduction(opts)}")

    def alltoall_base(self, output: Tensor, input: Tensor, rows_in: Any, rows_out: Any, opts: Any = None) -> dist.Work:
        args = (output, input, rows_in, rows_out, _options(c10d.AllToAllOptions, opts))
        splits = split_elements(input, rows_out, self.size()), split_elements(output, rows_in, self.size())
        return self._issue("alltoall_base", args, [output], "all_to_all_single", kind(input), self._per_member(splits))

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        args = (outputs, inputs, _options(c10d.AllToAllOptions, opts))
        splits = self._per_member(([each.numel() for each in inputs], [each.numel() for each in outputs]))
        return self._issue("alltoall", args, outputs, "all_to_all", kind(inputs[0]), splits)

    # Torch 2.13's names for the same.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def barrier(self, opts: Any = None, **short: Any) -> dist.Work:
        opts, device = _options(c10d.BarrierOptions, opts, **short), self._own_device()
        if device.type == "cuda":
            opts.device, opts.device_ids = device, [device.index]  # Left to itself, NCCL may guess GPU 0.
        return self.router.collective(Operation("barrier", (opts,), (), device), "barrier", "")

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self.barrier(timeout=timeout).wait()  # Any barrier here names the ranks that it is missing.

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> dist.Work:
        return self.router.message("send", tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> dist.Work:
        return self.router.message("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> dist.Work:
        return self.router.message("recv", tensors, None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self.router.start_batch(device)

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self.router.end_batch(device)

    def shutdown(self) -> None:
        self.router.close()

    def set_timeout(self, timeout: timedelta) -> None:
        self.router.timeout = timeout.total_seconds()

    def _get_backend(self, device: torch.device) -> Any:
        line = self.router.line(torch.device(device))
        return line.inner._get_backend(device) if isinstance(line, DeviceLine) else _HostBackend(self)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(self._own_device().type)]

    def get_group_store(self) -> dist.Store:
        return self._store

    def name(self) -> str:
        return self.router.backend

    _get_backend_name = name

    def getBackendName(self) -> str:
        # This is the name that C++ sees. Told "gloo", DDP's logger would reach for a backend object.
        return f"raypar-{self.router.backend}"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self.router.group.label

    def setGroupDesc(self, description: str) -> None:
        """The label was taken from the same description when the group was made."""

    def __repr__(self) -> str:
        return f"<{self.router.group.label} group of {self.size()} ranks on {self.router.backend}>"

    def _issue(
        self, method: str, args: Any, outputs: list[Tensor], op: str, details: str, splits: Any = None
    ) -> dist.Work:
        device = outputs[0].device if outputs else self._own_device()
        return self.router.collective(Operation(method, args, outputs, device), op, details, splits)

    def _own_device(self) -> torch.device:
        return self.router.fabric.site.device if self.router.backend == "nccl" else torch.device("cpu")

    def _root(self, opts: Any) -> str:
        if not 0 <= opts.rootRank < self.size():
            raise ValueError(f"The root must be one of the group's {self.size()} ranks, not {opts.rootRank}.")
        return f"root rank {self.router.group.members[opts.rootRank]}"

    def _per_member(self, splits: tuple[list[int], list[int]]) -> tuple[list[int], list[int]]:
        if {len(each) for each in splits} != {self.size()}:
            raise ValueError(f"An all-to-all over {self.size()} ranks needs {self.size()} inputs and as many outputs.")
        return splits


class _HostBackend:
    """Stands in for the Gloo backend, which exists only once all members have met and is lost in a recovery."""

    supports_coalescing = supports_splitting = supports_time_estimate = supports_shrinking = False

    def __init__(self, group: DurableGroup) -> None:
        self._group = group
        self.options = SimpleNamespace(_timeout=timedelta(seconds=group.router.timeout), backend="gloo")
        self._set_default_timeout = group.set_timeout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


def _options(make: Any, given: Any, op: Any = None, root: int | None = None, timeout: timedelta | None = None) -> Any:
    """Complete the options of torch's short forms, such as `group.allreduce(tensor, ReduceOp.MAX)`."""
    if isinstance(given, make):
        return given
    options = make()
    for value in (given, op, root, timeout):
        if value is not None:
            name = "rootRank" if isinstance(value, int) else "timeout" if isinstance(value, timedelta) else "reduceOp"
            setattr(options, name, value)
    return options


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _nested(tensors: Any) -> list[list[Tensor]]:
    return [tensors] if tensors and isinstance(tensors[0], Tensor) else tensors


def _into(inputs: list[Tensor], outputs: list[Tensor]) -> str:
    return f"{shapes(inputs)} into {shapes(outputs)}"
