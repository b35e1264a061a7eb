"""A caller at a terminal. It attaches to a world, and runs each line that it reads."""

import os  # noqa: F401
import pdb
import sys
import time

import torch
import torch.distributed as dist

import raypar


def summed(pause=0.0):
    share = torch.tensor(float(dist.get_rank()))
    breakpoint()
    dist.all_reduce(share)
    print("summed")
    time.sleep(pause)
    return share.item()


def one_stops(pause=0.0):
    share = torch.ones(())
    if dist.get_rank() == 1:
        pdb.set_trace()
        time.sleep(pause)
    dist.all_reduce(share)
    return share.item()


def divides(by):
    large = torch.full([3], float(dist.get_rank()))
    if dist.get_rank() == 1:
        return int(large[0]) // by
    dist.barrier()


@raypar.stateful("count")
class Counter:
    def __init__(self):
        self.count = 0

    def add(self, by):
        self.count += 1
        return self.count // by


world = raypar.attach(sys.argv[1])
while True:
    try:
        print("result", eval(input("caller> ")))
    except EOFError:
        break
    except BaseException as error:
        print("raised", type(error).__name__, str(error).partition("\n")[0])
