"""The ProcessGroup that users hold. Its transports can be aborted and formed again underneath it."""

from __future__ import annotations

from datetime import timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from raypar.comm.backend import Operation
from raypar.comm.collectives import Collectives, split_elements
from raypar.comm.records import Splits
from raypar.comm.router import Router
from raypar.comm.signatures import into, kind, reduction, shapes
from raypar.comm.work import FinishedWork
from raypar.errors import UsageError
from raypar.patches.torch_internals import c10d

if TYPE_CHECKING:
    _ProcessGroup = Any  # torch's stubs overload every method, in a different way in each version.
else:
    _ProcessGroup = dist.ProcessGroup


class DurableGroup(_ProcessGroup):  # type: ignore[misc]
    """Describes each of torch's operations, and leaves the rest to its router.

    Method and argument names are those that torch's Python and C++ look up.
    """

    # Torch asks a backend for these, and where there is no backend of its own the group answers.
    supports_coalescing = supports_splitting = supports_time_estimate = supports_shrinking = False
    supports_reconfigure = supports_window = False

    def __init__(self, store: dist.Store, router: Router, name: str) -> None:
        members = router.group.members
        super().__init__(members.index(router.fabric.site.rank), len(members))
        self.router = router
        self._name = name
        self._store = store

    def allreduce(self, tensors: Any, opts: Any = None, **short: Any) -> dist.Work:
        if type(opts) is not c10d.AllreduceOptions or type(tensors) is not list:
            tensors = _listed(tensors)
            opts = _options(c10d.AllreduceOptions, opts, **short)
        op = reduction(opts.reduceOp)
        blocking = not opts.asyncOp
        seconds = opts.timeout.total_seconds()
        is_plain = blocking and len(tensors) == 1 and type(tensors[0]) is Tensor
        if is_plain and self.router.planned_all_reduce(tensors[0], op, seconds):
            return FinishedWork(tensors)
        operation = Operation(lambda on, out, _: on.allreduce(out, opts), tensors, [], blocking, op)
        return self.router.collective(operation, "all_reduce", f"{shapes(tensors)}, {op}", seconds)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        opts = _options(c10d.AllreduceCoalescedOptions, opts)
        operation = Operation(lambda on, out, _: on.allreduce_coalesced(out, opts), tensors, [], not opts.asyncOp)
        return self._reducing(operation, opts, "all_reduce_coalesced", shapes(tensors))

    def broadcast(self, tensors: Any, opts: Any = None, **short: Any) -> dist.Work:
        tensors = _listed(tensors)
        opts = _options(c10d.BroadcastOptions, opts, **short)
        operation = Operation(lambda on, out, _: on.broadcast(out, opts), tensors, [], not opts.asyncOp)
        operation.writes = opts.rootRank != self.rank()
        return self._issue(operation, opts, "broadcast", f"{shapes(tensors)}, {self._root(opts)}")

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, **short: Any) -> dist.Work:
        tensors = _listed(tensors)
        opts = _options(c10d.ReduceOptions, opts, op=op, **short)
        operation = Operation(lambda on, out, _: on.reduce(out, opts), tensors, [], not opts.asyncOp)
        operation.reduce_op = reduction(opts.reduceOp)
        operation.writes = opts.rootRank == self.rank()
        details = f"{shapes(tensors)}, {operation.reduce_op}, {self._root(opts)}"
        return self._issue(operation, opts, "reduce", details)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> dist.Work:
        outputs = _nested(outputs)
        inputs = _listed(inputs)
        opts = _options(c10d.AllgatherOptions, opts, **short)
        operation = Operation(lambda on, out, of: on.allgather([out], of, opts), outputs[0], inputs, not opts.asyncOp)
        return self._issue(operation, opts, "all_gather", shapes(outputs[0]))

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        opts = _options(c10d.AllgatherOptions, opts)
        flat = [tensor for output in outputs for tensor in output]

        def gather(on: Collectives, out: list[Tensor], of: list[Tensor]) -> dist.Work | None:
            parts = iter(out)
            return on.allgather_coalesced([[next(parts) for _ in output] for output in outputs], of, opts)

        operation = Operation(gather, flat, inputs, not opts.asyncOp)
        return self._issue(operation, opts, "all_gather_coalesced", shapes(inputs))

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        opts = _options(c10d.AllgatherOptions, opts)
        operation = Operation(
            lambda on, out, of: on._allgather_base(out[0], of[0], opts), [output], [input], not opts.asyncOp
        )
        return self._issue(operation, opts, "all_gather_into_tensor", into([input], [output]))

    def allgather_into_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        opts = _options(c10d.AllgatherOptions, opts)
        operation = Operation(
            lambda on, out, of: on.allgather_into_tensor_coalesced(out, of, opts), outputs, inputs, not opts.asyncOp
        )
        return self._issue(operation, opts, "all_gather_into_tensor_coalesced", into(inputs, outputs))

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> dist.Work:
        outputs = _nested(outputs)
        inputs = _listed(inputs)
        opts = _options(c10d.GatherOptions, opts, **short)
        if outputs:
            operation = Operation(lambda on, out, of: on.gather([out], of, opts), outputs[0], inputs, not opts.asyncOp)
        else:
            operation = Operation(lambda on, own, _: on.gather([], own, opts), inputs, [], not opts.asyncOp)
            operation.writes = False
        operation.pattern = f"to {opts.rootRank}"
        return self._issue(operation, opts, "gather", f"{shapes(inputs)}, {self._root(opts)}")

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        opts = _options(c10d.GatherOptions, opts)
        parts = [list(output.data.view(self.size(), *input.shape))] if opts.rootRank == self.rank() else []
        return self.gather(parts, [input], opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> dist.Work:
        outputs = _listed(outputs)
        inputs = _nested(inputs)
        opts = _options(c10d.ScatterOptions, opts, **short)
        parts = inputs[0] if inputs else []
        operation = Operation(
            lambda on, out, of: on.scatter(out, [of] if of else [], opts), outputs, parts, not opts.asyncOp
        )
        operation.pattern = f"from {opts.rootRank}"
        return self._issue(operation, opts, "scatter", f"{shapes(outputs)}, {self._root(opts)}")

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> dist.Work:
        outputs = _listed(outputs)
        inputs = _nested(inputs)
        opts = _options(c10d.ReduceScatterOptions, opts, **short)
        operation = Operation(
            lambda on, out, of: on.reduce_scatter(out, [of], opts), outputs, inputs[0], not opts.asyncOp
        )
        return self._reducing(operation, opts, "reduce_scatter", shapes(inputs[0]))

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        opts = _options(c10d.ReduceScatterOptions, opts)
        operation = Operation(
            lambda on, out, of: on._reduce_scatter_base(out[0], of[0], opts), [output], [input], not opts.asyncOp
        )
        return self._reducing(operation, opts, "reduce_scatter_tensor", into([input], [output]))

    def reduce_scatter_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        opts = _options(c10d.ReduceScatterOptions, opts)
        operation = Operation(
            lambda on, out, of: on.reduce_scatter_tensor_coalesced(out, of, opts), outputs, inputs, not opts.asyncOp
        )
        return self._reducing(operation, opts, "reduce_scatter_tensor_coalesced", into(inputs, outputs))

    def alltoall_base(self, output: Tensor, input: Tensor, rows_in: Any, rows_out: Any, opts: Any = None) -> dist.Work:
        opts = _options(c10d.AllToAllOptions, opts)
        operation = Operation(
            lambda on, out, of: on.alltoall_base(out[0], of[0], rows_in, rows_out, opts),
            [output],
            [input],
            not opts.asyncOp,
        )
        sent, expected = split_elements(input, rows_out, self.size()), split_elements(output, rows_in, self.size())
        return self._all_to_all(operation, opts, "all_to_all_single", kind(input), sent, expected)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        opts = _options(c10d.AllToAllOptions, opts)
        operation = Operation(lambda on, out, of: on.alltoall(out, of, opts), outputs, inputs, not opts.asyncOp)
        sent, expected = [tensor.numel() for tensor in inputs], [output.numel() for output in outputs]
        return self._all_to_all(operation, opts, "all_to_all", kind(inputs[0]), sent, expected)

    # Newer torch's names for the same.
    gather_into_tensor = gather_single
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def barrier(self, opts: Any = None, **short: Any) -> dist.Work:
        opts = _options(c10d.BarrierOptions, opts, **short)
        return self.router.barrier(not opts.asyncOp, opts.timeout.total_seconds())

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self.barrier(timeout=timeout).wait()  # Any barrier here names the ranks that it is missing.

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> dist.Work:
        return self.router.message("send", tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> dist.Work:
        return self.router.message("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> dist.Work:
        return self.router.message("recv", tensors, None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self.router.start_batch()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self.router.end_batch()

    def shutdown(self) -> None:
        self.router.close()

    def set_timeout(self, timeout: timedelta) -> None:
        self.router.timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

    @property
    def options(self) -> SimpleNamespace:
        return SimpleNamespace(_timeout=timedelta(seconds=self.router.timeout), backend=self.router.backend)

    def _get_backend(self, device: torch.device) -> c10d.Backend | DurableGroup:
        return self.router.native_backend(torch.device(device)) or self

    get_backend = _get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(self.router.device.type)]

    def _unsupported(self, *args: object, **kwargs: object) -> NoReturn:
        raise UsageError(
            "A durable group has no splitting, merging, reconfiguring, windows or hooks. "
            "Use dist.new_group, or launch with recover=False for torch's own groups."
        )

    split_group = merge_remote_group = reconfigure = get_reconfigure_handle = new_window = _unsupported
    register_abort_hook = register_pre_hook = register_post_hook = _unsupported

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

    def _issue(self, operation: Operation, opts: Any, op: str, details: str, splits: Splits = None) -> dist.Work:
        """Hand an operation to the router. `details` is what the members must agree on."""
        return self.router.collective(operation, op, details, opts.timeout.total_seconds(), splits)

    def _reducing(self, operation: Operation, opts: Any, op: str, details: str) -> dist.Work:
        operation.reduce_op = reduction(opts.reduceOp)
        return self._issue(operation, opts, op, f"{details}, {operation.reduce_op}")

    def _all_to_all(
        self, operation: Operation, opts: Any, op: str, details: str, sent: list[int], expected: list[int]
    ) -> dist.Work:
        if not len(sent) == len(expected) == self.size():
            raise ValueError(f"An all-to-all over {self.size()} ranks needs {self.size()} inputs and as many outputs.")
        operation.pattern = "all to all"
        return self._issue(operation, opts, op, details, (sent, expected))

    def _root(self, opts: Any) -> str:
        """Check the root, and describe it by its global rank."""
        if not 0 <= opts.rootRank < self.size():
            raise ValueError(f"The root must be one of the group's {self.size()} ranks, not {opts.rootRank}.")
        return f"root rank {self.router.group.members[opts.rootRank]}"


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
