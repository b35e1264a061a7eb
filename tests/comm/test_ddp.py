"""What torch's own tests check only on GPUs, and the options of its groups."""

import copy
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import raypar

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def two_models():
    torch.manual_seed(0)
    whole = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    whole.to(raypar.current().device)
    return whole, DistributedDataParallel(copy.deepcopy(whole))


def step(model, ranks, divisor=1):
    model.zero_grad()
    (model(torch.tensor([[1.0, rank] for rank in ranks], device=raypar.current().device)).sum() / divisor).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def test_ddps_join_takes_uneven_inputs(world):
    def train():
        whole, model = two_models()
        with model.join():
            for _ in range(1 + dist.get_rank()):
                step(model, [dist.get_rank()])
        for first in range(4):
            step(whole, range(first, 4), divisor=4)
        assert_close(model.module.state_dict(), whole.state_dict())

    world.run(train)


def test_ddp_under_torch_compile(world):
    def train():
        whole, model = two_models()
        compiled = torch.compile(model, backend="aot_eager")
        for _ in range(3):
            step(compiled, [dist.get_rank()])
            step(whole, range(4), divisor=4)
        assert_close(model.module.state_dict(), whole.state_dict())

    world.run(train)


def test_new_groups_options(world):
    def sums():
        rank = dist.get_rank()
        if rank == 0:
            raypar.current().group("cp", "pp")  # Now this rank has one group more than its peers.
        groups = [
            dist.new_group([rank % 2, rank % 2 + 2], use_local_synchronization=True),
            dist.new_group(pg_options=dist.ProcessGroupGloo._Options(), group_desc="mine", backend="cpu:gloo"),
            dist.new_subgroups(2)[0],
        ]
        totals = [torch.tensor(rank) for _ in groups]
        for total, group in zip(totals, groups, strict=True):
            dist.all_reduce(total, group=group)
        return [int(each) for each in totals], groups[1].group_desc

    assert world.run(sums) == [(totals, "mine") for totals in ([2, 6, 1], [4, 6, 1], [2, 6, 5], [4, 6, 5])]


def test_init_process_groups_timeout_holds_until_the_group_is_destroyed(world):
    def wait(seconds):
        time.sleep(seconds * (dist.get_rank() == 1))
        dist.barrier()

    world.run(lambda: dist.init_process_group("gloo", timeout=timedelta(seconds=0.5)))
    try:
        with pytest.raises(raypar.RankTimeout, match=r"Rank 1 .* is late"):
            world.run(wait, 600)
    finally:
        world.run(lambda: dist.destroy_process_group())
    world.run(wait, 1.5)
