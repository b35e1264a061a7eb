"""Gloo as a transport that can be formed late and aborted."""

from __future__ import annotations

import contextlib
import os
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from raypar.comm.backend import NEVER, Operation
from raypar.comm.collectives import Collectives, plain_group
from raypar.comm.epoch import Epoch
from raypar.comm.records import GroupInfo
from raypar.comm.store import EpochStore
from raypar.ipc import sockets

FORMING = timedelta(seconds=30)  # The handshake has shown that all members are there before Gloo connects.
WATCH = timedelta(seconds=0.25)
UNUSED_TAG = 0x7261


def gloo_backend(store: dist.Store, index: int, size: int, host: str, timeout: timedelta) -> dist.ProcessGroupGloo:
    """Make a Gloo backend on the node's own address. Torch's choice, the host name's, is often loopback."""
    gloo: Any = dist.ProcessGroupGloo  # Torch's stubs lack its options.
    options = gloo._Options()
    interfaces = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
    options._devices = [gloo.create_device(interface=name) for name in interfaces] or [
        gloo.create_device(hostname=host)
    ]
    options._threads = 2 * len(options._devices)
    options._timeout = timeout
    return cast(dist.ProcessGroupGloo, gloo(store, index, size, options))


class GlooTransport:
    """Runs one collective at a time, to its end. The members have agreed on each beforehand."""

    def __init__(self, epoch: Epoch, group: GroupInfo, through_ray: bool) -> None:
        self._epoch = epoch
        self._group = group
        self._through_ray = through_ray
        self._index = group.members.index(epoch.site.rank)
        # With a little grace after an abort, peers that had all begun to connect also all finish.
        self._store = EpochStore(epoch, f"{group.key}/gloo", grace=1.0)
        self._inner: dist.ProcessGroup | None = None
        self._front: Collectives | None = None  # Operations go here: `_inner`, or Ray collective on top of it.
        self._closing = contextlib.ExitStack()
        self._busy = False

    def run(self, operation: Operation) -> None:
        inner = self._front or self._form()
        self._busy = True
        try:
            self._epoch.check()
            operation.run(inner, self._wait)
        except RuntimeError as error:
            self._epoch.check()
            if "transport/" in str(error):  # Gloo names its source file. This is a lost peer, not a bad argument.
                self._epoch.fail(str(error))
            raise
        finally:
            self._busy = False

    def abort(self) -> None:
        """Wake the collective that is running, if any."""
        # Gloo's own abort() does nothing. A receive that times out closes the connections, which wakes the collective.
        inner = self._inner
        for peer in range(len(self._group.members)):
            if self._busy and inner is not None and peer != self._index:
                with contextlib.suppress(RuntimeError):
                    inner.recv([torch.empty(1)], peer, UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        self._closing.close()
        self._front = self._inner = None
        self._store.clear()

    def _wait(self, work: dist.Work) -> None:
        """Wait for a collective, or until the epoch is aborted.

        Now and then a collective sleeps through the closing of its connections. It is then left behind.
        """
        was_aborted = False
        while True:
            try:
                work.wait(WATCH)
                return
            except RuntimeError as error:
                if "Operation timed out" not in str(error):
                    raise
            if was_aborted:
                sockets.background(_outlast, work, self._inner)
                self._epoch.check()
            if was_aborted := self._epoch.aborted:
                self.abort()

    def _form(self) -> Collectives:
        """Connect Gloo, in a way that an abort can end."""
        size = len(self._group.members)
        host = self._epoch.site.host

        def connect() -> dist.ProcessGroup:
            backend = gloo_backend(self._store, self._index, size, host, FORMING)
            backend.set_timeout(NEVER)
            return plain_group(self._store, backend, dist.ProcessGroup.BackendType.GLOO, ("cpu", "cuda"))

        self._inner = self._epoch.unless_aborted(connect, "Gloo could not connect")
        self._front = cast(Collectives, self._inner)
        if self._through_ray:
            from raypar.comm.ray_collective import ThroughRay, TorchCarrier

            self._front = ThroughRay(self._index, size, TorchCarrier(self._inner, self._wait))
            self._closing.callback(self._front.close)
        return self._front


def _outlast(work: dist.Work, group: dist.ProcessGroup) -> None:
    """Hold on to a group while its collective runs. Whichever thread let go of it last would wait for that."""
    with contextlib.suppress(RuntimeError):
        work.wait()
