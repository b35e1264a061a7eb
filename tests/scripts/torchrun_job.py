"""An ordinary torchrun script, which knows nothing of raypar."""

import atexit
import ctypes
import os
import signal
import sys

import torch
import torch.distributed as dist

if __name__ == "__main__":
    dist.init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Works only in the main thread.
    atexit.register(print, "exit handler")
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    print("total", total.item(), sys.argv[1:])
    if dist.get_rank() == 1:
        endings = {"exit": lambda: sys.exit(7), "_exit": lambda: os._exit(9), "crash": lambda: ctypes.string_at(0)}
        endings.get(sys.argv[1], int)()
    dist.barrier()
    dist.destroy_process_group()
    print("initialised", dist.is_initialized())
    dist.init_process_group("gloo")
    dist.barrier()
