"""Turning a placed process into a rank."""

from __future__ import annotations

import os
import socket

import torch

from raypar.comm import torch_adapters
from raypar.comm.cuda.cupy_check import require_cupy
from raypar.comm.epoch import RankSite
from raypar.comm.fabric import Fabric
from raypar.comm.groups import Groups
from raypar.comm.store import open_store
from raypar.protocol.options import LaunchOptions
from raypar.protocol.startup import Assignment, Location, Setting
from raypar.rank import setup
from raypar.rank.context import Rank
from raypar.rank.cuda_sync import guard_optimizers
from raypar.rank.process import RankProcess
from raypar.worker.debugger import redirect_set_trace


def install_patches(options: LaunchOptions) -> None:
    """Replace the functions of torch.distributed and pdb that a rank needs replaced."""
    setup.adopt_default_group()
    redirect_set_trace()
    if options.recover:
        torch_adapters.admit_durable_groups()


def become_rank(
    options: LaunchOptions, setting: Setting, own: Assignment, here: Location, store_socket: socket.socket | None
) -> Rank:
    """Bind the device, seed the generators, and make this process a rank.

    Start torch.distributed. The rank that has the `store_socket` serves the rendezvous store.
    """
    install_patches(options)
    size = options.layout.world_size
    timeout = options.collective_timeout
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", own.threads)))
    device = setup.bind_device(setting.device, int(os.environ["LOCAL_RANK"]))
    if options.collectives == "ray" and device.type == "cuda":
        require_cupy()
    if options.seed is not None:
        setup.seed_everything(options.seed)
    store = open_store(*setting.store, store_socket, max(options.start_timeout, timeout))
    fabric = None
    if options.recover:
        fabric = Fabric(
            RankSite(own.rank, device, here.address, setting.secret, store, here.node_id), timeout, options.collectives
        )
    elif interface := setup.interface_of(here.address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)  # Else Gloo listens wherever the host name points.
    groups = Groups(device, timeout, fabric)
    groups.start(store, own.rank, size)
    share = options.gpus_per_rank or 1 / options.ranks_per_gpu
    process = RankProcess(
        own.rank, own.neighbours, own.node_rank, device, setting.seed, groups, options.identity, share
    )
    if groups.backend == "nccl":
        guard_optimizers()
        # By default a GPU's backward pass runs on a thread of autograd's, which no signal can interrupt and no stack or
        # debugger shows. That thread gains nothing where a process has one GPU.
        torch.autograd.set_multithreading_enabled(False)
    return Rank(process, options.layout, own.partition)
