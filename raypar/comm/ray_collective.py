"""Ray collective, in both directions: names for users' `ray.util.collective` calls, and a carrier for torch's groups.

Ray's own backends do not serve. Its Gloo sits on torch's default group and makes no subgroups. Its NCCL meets through
a named actor that can outlive the group, and cannot be aborted. So raypar registers a backend of its own.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from ray.util import collective
from ray.util.collective import backend_registry, types
from ray.util.collective.collective_group.base_collective_group import BaseGroup
from torch import Tensor

from raypar.comm.collectives import Collectives, copy_elements
from raypar.patches import ray_internals
from raypar.patches.private_names import require_private_names
from raypar.patches.torch_internals import c10d

BACKEND = "RAYPAR"


class Carrier(Protocol):
    """What moves the tensors of a Ray collective group. Ranks are those within the group."""

    def all_reduce(self, tensor: Tensor, op: dist.ReduceOp) -> None: ...
    def reduce(self, tensor: Tensor, root: int, op: dist.ReduceOp) -> None: ...
    def broadcast(self, tensor: Tensor, root: int) -> None: ...
    def all_gather(self, outputs: list[Tensor], input: Tensor) -> None: ...
    def reduce_scatter(self, output: Tensor, inputs: list[Tensor], op: dist.ReduceOp) -> None: ...
    def send(self, tensor: Tensor, peer: int) -> None: ...
    def receive(self, tensor: Tensor, peer: int) -> None: ...
    def batch(self) -> contextlib.AbstractContextManager[None]:
        """Sends and receives within this run together, so their order cannot deadlock."""


def open_group(name: str, rank: int, size: int, carrier: Carrier, barrier: Callable[[], None] | None = None) -> str:
    """Register a group with Ray collective under `name`, with `carrier` to move its tensors. Returns the name."""
    require_private_names("ray collective")
    if not collective.is_backend_available(BACKEND):
        backend_registry.register_collective_backend(BACKEND, RayGroup)
    if not collective.is_group_initialized(name):
        collective.init_collective_group(size, rank, BACKEND, name)
    handle = collective.get_group_handle(name)
    handle.carrier = carrier
    handle.wait_for_all = barrier
    return name


class RayGroup(BaseGroup):  # type: ignore[misc]
    """The backend that raypar registers with Ray collective.

    Takes torch tensors, numpy arrays and CuPy arrays, and copies none of them.
    """

    carrier: Carrier
    wait_for_all: Callable[[], None]

    @classmethod
    def backend(cls) -> str:
        return BACKEND

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def allreduce(self, tensors: Sequence[Any], options: Any) -> None:
        op = _op(options)
        with _shared(tensors) as (tensor,):
            self.carrier.all_reduce(tensor, op)

    def reduce(self, tensors: Sequence[Any], options: Any) -> None:
        with _shared(tensors) as (tensor,):
            self.carrier.reduce(tensor, options.root_rank, _op(options))

    def broadcast(self, tensors: Sequence[Any], options: Any) -> None:
        with _shared(tensors) as (tensor,):
            self.carrier.broadcast(tensor, options.root_rank)

    def allgather(self, lists: Sequence[Sequence[Any]], tensors: Sequence[Any], options: Any) -> None:
        with _shared([*tensors, *lists[0]]) as (input, *outputs):
            self.carrier.all_gather(outputs, input)

    def reducescatter(self, tensors: Sequence[Any], lists: Sequence[Sequence[Any]], options: Any) -> None:
        with _shared([*tensors, *lists[0]]) as (output, *inputs):
            self.carrier.reduce_scatter(output, inputs, _op(options))

    def send(self, tensors: Sequence[Any], options: Any) -> None:
        with _shared(tensors) as (tensor,):
            self.carrier.send(tensor, options.dst_rank)

    def recv(self, tensors: Sequence[Any], options: Any) -> None:
        with _shared(tensors) as (tensor,):
            self.carrier.receive(tensor, options.src_rank)

    def barrier(self, options: Any = None) -> None:
        self.wait_for_all()


class TorchCarrier:
    """Carries a Ray collective group on a torch process group."""

    def __init__(self, group: dist.ProcessGroup, wait: Callable[[dist.Work], None] | None = None) -> None:
        """`wait` waits for a collective."""
        self._group = group
        self._wait = wait or _wait
        self._batch: list[dist.Work] | None = None

    def all_reduce(self, tensor: Tensor, op: dist.ReduceOp) -> None:
        self._wait(self._group.allreduce([tensor], _options(c10d.AllreduceOptions, reduceOp=op)))

    def reduce(self, tensor: Tensor, root: int, op: dist.ReduceOp) -> None:
        self._wait(self._group.reduce([tensor], _options(c10d.ReduceOptions, reduceOp=op, rootRank=root)))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._wait(self._group.broadcast([tensor], _options(c10d.BroadcastOptions, rootRank=root)))

    def all_gather(self, outputs: list[Tensor], input: Tensor) -> None:
        self._wait(self._group.allgather([outputs], [input], _options(c10d.AllgatherOptions)))

    def reduce_scatter(self, output: Tensor, inputs: list[Tensor], op: dist.ReduceOp) -> None:
        self._wait(self._group.reduce_scatter([output], [inputs], _options(c10d.ReduceScatterOptions, reduceOp=op)))

    def send(self, tensor: Tensor, peer: int) -> None:
        self._message(self._group.send([tensor.contiguous()], peer, 0))

    def receive(self, tensor: Tensor, peer: int) -> None:
        self._message(self._group.recv([tensor], peer, 0))

    def barrier(self) -> None:
        self._wait(self._group.barrier(_options(c10d.BarrierOptions)))

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        works = self._batch = list[dist.Work]()
        try:
            yield
        finally:
            self._batch = None
        for work in works:
            work.wait()

    def _message(self, work: dist.Work) -> None:
        _wait(work) if self._batch is None else self._batch.append(work)


class ThroughRay(Collectives):
    """A torch ProcessGroup's methods, made of `ray.util.collective` calls. Each returns when its work is queued."""

    def __init__(self, rank: int, size: int, carrier: Carrier) -> None:
        super().__init__(rank, size)
        self._carrier = carrier
        self._name = open_group(f"raypar-{uuid.uuid4().hex}", rank, size, carrier)

    def allreduce(self, tensors: list[Tensor], opts: c10d.AllreduceOptions) -> None:
        # collective.allreduce keeps its op on a class, where another thread's call could change it.
        options = types.AllReduceOptions()
        options.reduceOp = opts.reduceOp
        for tensor in tensors:
            collective.get_group_handle(self._name).allreduce([tensor], options)

    def reduce(self, tensors: list[Tensor], opts: c10d.ReduceOptions) -> None:
        collective.reduce(tensors[0], opts.rootRank, self._name, opts.reduceOp)

    def broadcast(self, tensors: list[Tensor], opts: c10d.BroadcastOptions) -> None:
        collective.broadcast(tensors[0], opts.rootRank, self._name)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.AllgatherOptions) -> None:
        self._require(outputs[0], inputs[0])
        input = inputs[0].data.reshape(outputs[0][self._me].shape)
        collective.allgather(outputs[0], input, self._name)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: c10d.ReduceScatterOptions
    ) -> None:
        self._require(inputs[0], outputs[0])
        collective.reducescatter(outputs[0], inputs[0], self._name, opts.reduceOp)

    def transfer(self, transfers: Iterable[tuple[bool, Tensor, int]]) -> None:
        """Run these together. Each is whether to send, the tensor, and the peer."""
        with self._carrier.batch():
            for is_send, tensor, peer in transfers:
                (collective.send if is_send else collective.recv)(tensor, peer, self._name)

    def close(self) -> None:
        ray_internals.forget_collective_group(self._name)

    def _exchange(self, receives: Mapping[int, Tensor], sends: Mapping[int, Tensor]) -> None:
        """Ray collective has no all-to-all, gather or scatter, so they are sends and receives."""
        if self._me in sends:
            copy_elements(receives[self._me], sends[self._me])
        # Empty ones go too, so that NCCL connects all these pairs at the first use.
        transfers = [(True, tensor.contiguous(), peer) for peer, tensor in sends.items() if peer != self._me]
        transfers += [(False, tensor, peer) for peer, tensor in receives.items() if peer != self._me]
        self.transfer(transfers)


@contextlib.contextmanager
def _shared(arrays: Sequence[Any]) -> Iterator[list[Tensor]]:
    """Tensors on the arrays' own memory. For CuPy's, the work is queued on CuPy's current stream."""
    with contextlib.ExitStack() as stack:
        if not isinstance(arrays[0], Tensor | np.ndarray) and (stream := types.cp.cuda.get_current_stream().ptr):
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream)))
        yield [
            array
            if isinstance(array, Tensor)
            else torch.from_numpy(array)
            if isinstance(array, np.ndarray)
            else torch.from_dlpack(array)
            for array in arrays
        ]


def _op(options: Any) -> Any:
    op = options.reduceOp
    return dist.ReduceOp(getattr(dist.ReduceOp, op.name)) if isinstance(op, types.ReduceOp) else op


def _options(make: Any, **values: Any) -> Any:
    options = make()
    for name, value in {"asyncOp": False, **values}.items():
        setattr(options, name, value)
    return options


def _wait(work: dist.Work | None) -> None:
    if work is not None:
        work.wait()
