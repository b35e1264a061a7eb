"""Durable groups with no Ray: conformance, training and recovery. Run it under torchrun.

A thread plays the coordinator.
"""

import os
import sys
import threading

import torch
import torch.distributed as dist

from raypar import Layout
from raypar.comm.epoch import RankSite
from raypar.comm.fabric import Fabric
from raypar.comm.groups import Groups
from raypar.comm.store import open_store
from raypar.rank import setup, state
from raypar.rank.context import Rank
from raypar.rank.ddp_reset import DdpReset
from raypar.rank.process import RankProcess
from tests import conformance, models

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = setup.bind_device("cpu", rank)
store = dist.PrefixStore("test", open_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), None, 120))
fabric = Fabric(RankSite(rank, device, "127.0.0.1", bytes(16), store, "here"), 120, "torch")
groups, repairs = Groups(device, 120, fabric), DdpReset()
groups.start(store, rank, size)
state.set_current(Rank(RankProcess(rank, range(size), 0, device, 0, groups), Layout(dp=size)))
held, trainers, oracle = conformance.Groups(), [models.Trainer(style) for style in ("ddp", "fsdp")], models.Trainer()
oracle.backward(0)

for epoch in range(1, 4):
    for name in conformance.CHECKS:
        held.run(name)
    held.run("compiled", "aot_eager")
    for trainer in trainers:
        trainer.backward(0)
        torch.testing.assert_close(trainer.gradients(), oracle.gradients(), check_device=False)
    dist.barrier()
    coordinator = threading.Timer(1, fabric.epoch.abort)
    coordinator.start()
    try:
        trainers[epoch % 2].backward(1, culprit=size - 1)
        dist.barrier()
        fabric.epoch.check()
    except (ArithmeticError, RuntimeError):
        coordinator.join()
    else:
        sys.exit("the backward pass should have failed")
    groups.renew(epoch, groups.count)
    store.set(f"renewed/{epoch}/{rank}", "")
    store.wait([f"renewed/{epoch}/{peer}" for peer in range(size)])
    repairs.after_failure()

dist.barrier()
os.write(1, f"PASSED {'ray' in sys.modules}\n".encode())
os._exit(0)
