"""Meeting in the store before a step in which NCCL blocks the host."""

from __future__ import annotations

import contextlib

from raypar.comm.records import Aborted
from raypar.comm.store import EpochStore

GO, OFF = "go", "off"


def meet(store: EpochStore, name: str, size: int) -> None:
    """Return on all `size` ranks, or on none. An abort ends the wait with `Aborted`.

    A rank that is connecting cannot be woken, so none may begin unless all do. The last to arrive says "go", one that
    is aborted says "off", and whichever the store hears first holds for everyone.
    """
    decision = f"{name}/decision"
    if store.add(f"{name}/arrived", 1) == size:
        store.propose(decision, GO)
    with contextlib.suppress(Aborted):
        store.wait([decision])
    if store.propose(decision, OFF) != GO:
        store.epoch.fail("a peer's call failed before NCCL had connected")
