"""Stateful objects on NCCL: snapshots from the device, and new communicators in the processes that stay."""

import pytest
import torch
import torch.distributed as dist

import raypar
from tests.gpu.worlds import GPUS, on_gpus_or_long, ones, total
from tests.state.training import Faults, Trainer, batch_of, in_one_process, losses, unbroken

# A GPU's kernels need not give the same bits twice.
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5} if GPUS else {"rtol": 0, "atol": 0}


def test_a_failed_step_is_undone(worlds, tmp_path):
    world, faults = worlds.get("tp=2"), Faults(tmp_path)
    expected = unbroken(world, faults, 6)
    trainer = world.spawn(Trainer, faults)
    found = losses(trainer, range(3))
    for point in ("backward", "step"):
        faults.arm(point, 1, "raise")
        with pytest.raises(raypar.RankError, match="Injected"):
            trainer.step(batch_of(3))
    found += losses(trainer, range(3, 6))
    torch.testing.assert_close((found, trainer.weights()), expected, **TOLERANCE)


def test_a_killed_rank_and_one_with_a_sticky_error_are_replaced(worlds, tmp_path):
    def assertion(trainer):
        if dist.get_rank() and not (once := tmp_path / "once").exists():
            once.touch()
            torch._assert_async(ones(1) < 0)
            torch.cuda.synchronize()
        return total()

    world, faults = worlds.fresh("tp=2", on_death="replace"), Faults(tmp_path)
    expected = unbroken(world, faults, 6)
    trainer, survivor = world.spawn(Trainer, faults), world.ranks[0].pid
    faults.arm("step", 1)
    found = losses(trainer, range(4))
    assert world.run(assertion, trainer) == [2, 2]
    found += losses(trainer, range(4, 6))
    torch.testing.assert_close((found, trainer.weights()), expected, **TOLERANCE)
    assert [each.kind for each in world.events] == ["death", "replacement"] * 2 and world.ranks[0].pid == survivor
    world.close()


@on_gpus_or_long
def test_a_resize(worlds, tmp_path):
    world = worlds.fresh("tp=2", on_death="replace")
    trainer, found = world.spawn(Trainer, Faults(tmp_path), dropout=0.0), []
    for step, layout in enumerate(("pp=2", "dp=2", "dp=1", "tp=2")):
        world.resize(layout)
        found.append(trainer.step(batch_of(step))[0])
    torch.testing.assert_close(found, in_one_process(4)[0], rtol=1e-4, atol=0)
    world.close()
