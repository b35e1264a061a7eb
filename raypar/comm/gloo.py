"""Gloo as a transport that can be formed late and aborted."""

from __future__ import annotations

import contextlib
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from raypar.comm import wire
from raypar.comm.generation import Generation
from raypar.comm.operation import Operation
from raypar.comm.records import GroupInfo
from raypar.comm.store import GenerationStore

FORMING = timedelta(seconds=30)  # All members are known to be there by then.
NEVER = timedelta(days=24)  # The coordinator keeps the time, since it can say who is late.
WATCH = timedelta(seconds=0.25)
UNUSED_TAG = 0x7261


def gloo_backend(store: dist.Store, index: int, size: int, host: str, timeout: timedelta) -> Any:
    """Make a Gloo backend on the node's own address. Torch's choice, the host name's, is often loopback."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    interfaces = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
    options._devices = [gloo.create_device(interface=name) for name in interfaces] or [
        gloo.create_device(hostname=host)
    ]
    options._threads = 2 * len(options._devices)
    options._timeout = timeout
    return gloo(store, index, size, options)


def plain_group(store: dist.Store, backend: Any, kind: Any, devices: tuple[str, ...]) -> Any:
    """Put a backend in one of torch's own groups, which has the coalesced operations that a backend lacks."""
    group: Any = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(kind)
    for device in devices:
        group._register_backend(torch.device(device), kind, backend)
    return group


class GlooTransport:
    """Runs one collective at a time, to its end. The members have agreed on each beforehand."""

    def __init__(self, generation: Generation, group: GroupInfo, through_ray: bool) -> None:
        self._generation, self._group, self._through_ray = generation, group, through_ray
        self._index = group.members.index(generation.site.rank)
        # With a little grace after an abort, peers that had all begun to connect also all finish.
        self._store = GenerationStore(generation, f"{group.key}/gloo", grace=1.0)
        self._inner: Any = None
        self._front: Any = None  # The same, or Ray collective on top of it.
        self._busy = False

    def run(self, operation: Operation) -> None:
        inner = self._front or self._form()
        self._busy = True
        try:
            self._generation.check()
            work = getattr(inner, operation.method)(*operation.args)
            if work is not None:
                self._wait(work)
        except RuntimeError as error:
            self._generation.check()
            if "transport/" in str(error):  # Gloo names its source file. This is a lost peer, not a bad argument.
                self._generation.fail(str(error))
            raise
        finally:
            self._busy = False

    def abort(self) -> None:
        # Gloo's own abort() does nothing. A receive that times out closes the connections, which wakes the collective.
        inner = self._inner
        for peer in range(len(self._group.members)):
            if self._busy and inner is not None and peer != self._index:
                with contextlib.suppress(RuntimeError):
                    inner.recv([torch.empty(1)], peer, UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        if self._front is not self._inner:
            self._front.close()
        self._front = self._inner = None
        self._store.clear()

    def _wait(self, work: dist.Work) -> None:
        """Now and then a collective sleeps through the closing of its connections. It is then left behind."""
        was_aborted = False
        while True:
            try:
                work.wait(WATCH)
                return
            except RuntimeError as error:
                if "Operation timed out" not in str(error):
                    raise
            if was_aborted:
                wire.background(_outlast, work, self._inner)
                self._generation.check()
            if was_aborted := self._generation.aborted:
                self.abort()

    def _form(self) -> Any:
        size, host = len(self._group.members), self._generation.site.host

        def connect() -> Any:
            backend = gloo_backend(self._store, self._index, size, host, FORMING)
            backend.set_timeout(NEVER)
            return plain_group(self._store, backend, dist.ProcessGroup.BackendType.GLOO, ("cpu", "cuda"))

        self._front = self._inner = self._generation.unless_aborted(connect, "Gloo could not connect")
        if self._through_ray:
            from raypar.comm.ray_collective import ThroughRay, TorchCarrier

            self._front = ThroughRay(self._index, size, TorchCarrier(self._inner, self._wait))
        return self._front


def _outlast(work: dist.Work, group: Any) -> None:
    """Hold on to a group while its collective runs. Whichever thread let go of it last would wait for that."""
    with contextlib.suppress(RuntimeError):
        work.wait()
