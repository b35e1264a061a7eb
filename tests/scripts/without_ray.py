"""Durable groups with no Ray: conformance, training and recovery, then their cost. Run it under torchrun.

It uses GPUs and NCCL if there are any. A thread plays the coordinator.
"""

import os
import statistics
import sys
import threading
import time

import torch
import torch.distributed as dist

from raypar import Layout
from raypar.comm.fabric import Fabric
from raypar.comm.generation import Site
from raypar.comm.groups import Groups
from raypar.comm.store import open_store
from raypar.rank import setup, state
from raypar.rank.context import Process, Rank
from raypar.rank.repair import Repairs
from tests import conformance, models

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = setup.bind_device("cuda" if torch.cuda.is_available() else "cpu", rank)
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
store = dist.PrefixStore("test", open_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), None, 120))
fabric = Fabric(Site(rank, device, "127.0.0.1", bytes(16), store, "here"), 120, "torch")
groups, repairs = Groups(device, 120, fabric), Repairs()
groups.start(store, rank, size)
state.set_current(Rank(Process(rank, range(size), 0, device, 0, groups), Layout(dp=size)))
held, trainers, oracle = conformance.Groups(), [models.Trainer(style) for style in ("ddp", "fsdp")], models.Trainer()
oracle.backward(0)

for generation in range(1, 4):
    for name in conformance.CHECKS:
        held.run(name)
    held.run("compiled", "aot_eager")
    for trainer in trainers:
        trainer.backward(0)
        torch.testing.assert_close(trainer.gradients(), oracle.gradients(), check_device=False)
    dist.barrier()
    coordinator = threading.Timer(1, fabric.generation.abort)
    coordinator.start()
    try:
        trainers[generation % 2].backward(1, culprit=size - 1)
        dist.barrier()
        fabric.generation.check()
    except (ArithmeticError, RuntimeError):
        coordinator.join()
    else:
        sys.exit("the backward pass should have failed")
    groups.renew(generation, groups.count)
    store.set(f"renewed/{generation}/{rank}", "")
    store.wait([f"renewed/{generation}/{peer}" for peer in range(size)])
    repairs.after_failure()

if device.type == "cuda":
    from raypar.comm.gloo import plain_group

    own = dist.PrefixStore("plain", store)
    plain = plain_group(own, dist.ProcessGroupNCCL(own, rank, size), dist.ProcessGroup.BackendType.NCCL, ("cuda",))
    tensor, samples = torch.zeros(1 << 18, device=device), {dist.group.WORLD: [], plain: []}
    for _ in range(50):
        for group, taken in samples.items():
            started = time.perf_counter()
            for _ in range(20):
                dist.all_reduce(tensor, group=group)
            torch.cuda.synchronize()
            taken.append(time.perf_counter() - started)
    ours, theirs = map(statistics.median, samples.values())
    print(f"A durable all-reduce of 1 MiB on {size} GPUs costs {ours / theirs:.2f} times plain NCCL's (target 1.05).")
dist.barrier()
os.write(1, f"PASSED {'ray' in sys.modules}\n".encode())
os._exit(0)
