"""The rank context without Ray."""

from __future__ import annotations

import os
import secrets
import socket

import torch
import torch.distributed as dist

from raypar.comm.groups import Groups
from raypar.errors import UsageError
from raypar.layout.model import Layout, as_layout
from raypar.patches import torch_internals
from raypar.rank import launchers, setup, state
from raypar.rank.context import Rank
from raypar.rank.cuda_sync import guard_optimizers
from raypar.rank.launchers import LauncherInfo
from raypar.rank.process import RankProcess
from raypar.rank.rendezvous import Rendezvous

TIMEOUT = 600.0


def init(
    layout: Layout | str | None = None,
    *,
    device: str = "auto",
    collective_timeout: float = TIMEOUT,
    seed: int | None = None,
) -> Rank:
    """Make this process a rank without Ray, and return what `raypar.current()` now returns. Call it on every rank.

    It works under torchrun, mpirun and srun, and in plain Python as a world of one. It takes over a default process
    group that exists. Called again, or in a launched world, it only changes the layout.

    Args:
        layout: By default the current one, or else `dp` over all ranks.
        device: "cuda", "cpu", or "auto": CUDA if this process sees a GPU.
        collective_timeout: The process groups' timeout, in seconds.
        seed: Seeds `random`, numpy and torch alike on every rank, and `current().generator`.
    """
    launchers.require_device(device)
    known = live_rank()
    (rank, size) = place()
    if layout is None:
        layout = known.layout if known and known.world_size == size else Layout(dp=size)
    layout = as_layout(layout)
    holder = "The world" if known or dist.is_initialized() else f"The {launch().launcher or 'plain Python'} job"
    layout._require_size(size, holder)  # Before meeting anyone, so that every rank fails by itself.
    process = known.process if known else join(rank, size, device, collective_timeout, seed)
    if device not in ("auto", process.device.type):
        raise UsageError(f"This rank already runs on {process.device}, so it cannot move to {device}.")
    if seed is not None:
        setup.seed_everything(seed)
    if known is None or known.layout != layout or seed is not None:
        known = Rank(process.narrowed(size, seed), layout)
    state.set_current(known)
    return known


def live_rank() -> Rank | None:
    """The current rank, unless the program has destroyed its process groups."""
    rank = state.current_or_none()
    return rank if rank and rank.process.groups.is_alive(rank.process.groups.world) else None


def launch() -> LauncherInfo:
    """What the launcher said. Joining sets torchrun's variables, so they are read only until then."""
    meeting = state.meeting()
    return meeting.launch if meeting else launchers.read_launch(os.environ)


def place() -> tuple[int, int]:
    """This process's rank and the number of ranks, before or after joining."""
    if known := live_rank():
        known.process.groups.reveal()
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else launch()[1:3]


def meet(as_launch: LauncherInfo | None = None, timeout: float = TIMEOUT) -> Rendezvous:
    """Return this process's rendezvous with its peers, and make it at the first use."""
    meeting = state.meeting()
    if meeting is None or (as_launch and meeting.launch != as_launch):
        meeting = Rendezvous(as_launch or launch(), timeout)
        state.set_meeting(meeting)
    return meeting


def join(rank: int, size: int, device: str = "auto", timeout: float = TIMEOUT, seed: int | None = None) -> RankProcess:
    """Form the default group with the other ranks of this size, or take over the one that exists."""
    if adopted := dist.is_initialized():
        base = torch_internals.distributed._get_default_store()
        device = ("cuda" if "nccl" in dist.get_backend_config() else "cpu") if device == "auto" else device
    else:
        base = meet(timeout=timeout).store
        device = ("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device
    # Each new set of groups needs fresh keys. They are counted per rank and size, so ranks that sat out agree.
    store = dist.PrefixStore(f"raypar/{size}/{base.add(f'raypar/seat/{size}/{rank}', 1)}", base)
    node = os.environ.get("GROUP_RANK") if "TORCHELASTIC_RUN_ID" in os.environ else None
    store.set(f"node/{rank}", f"{secrets.randbits(63)} {node or socket.gethostname()}")
    seeds, nodes = zip(
        *(line.split(b" ", 1) for line in store.multi_get([f"node/{r}" for r in range(size)])), strict=True
    )
    neighbours = tuple(peer for peer in range(size) if nodes[peer] == nodes[rank])
    local_rank = neighbours.index(rank)
    node_rank = list(dict.fromkeys(nodes)).index(nodes[rank])
    index = 0
    if device == "cuda" and torch.cuda.is_available():
        index = launchers.gpu_index(local_rank, len(neighbours), torch.cuda.device_count(), os.environ)
    groups = Groups(bound := setup.bind_device(device, index), timeout)
    if adopted:
        groups.adopt()
    else:
        if len(set(nodes)) == 1 and (loopback := setup.interface_of("127.0.0.1")):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        groups.start(store, rank, size)
        host, port = meet().address
        variables = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": index if device == "cuda" else local_rank}
        variables |= {"LOCAL_WORLD_SIZE": len(neighbours), "GROUP_RANK": node_rank}
        if launch().launcher != "torchrun":
            os.environ.update(
                {name: str(value) for name, value in variables.items()}, MASTER_ADDR=host, MASTER_PORT=str(port)
            )
    if groups.backend == "nccl":
        guard_optimizers()
    return RankProcess(rank, neighbours, node_rank, bound, int(seeds[0]) if seed is None else seed, groups)
