"""The smallest job: launch a layout, and check an all-reduce on every tp group. An error fails the job.

python deploy/jobs/hello.py [LAYOUT]
"""

import sys

import torch
import torch.distributed as dist

import raypar


def sum_of_tp_ranks() -> int:
    me = raypar.current()
    total = torch.tensor(me.rank, device=me.device)
    dist.all_reduce(total, group=me.group("tp"))
    return int(total)


if __name__ == "__main__":
    with raypar.launch(sys.argv[1] if len(sys.argv) > 1 else "tp=2") as world:
        for rank, total in zip(world.ranks, world.run(sum_of_tp_ranks), strict=True):
            print(f"rank {rank.rank} on {rank.node} ({rank.device}): its tp group's ranks add up to {total}")
            assert total == sum(world.layout.group_of(rank.rank, "tp"))
