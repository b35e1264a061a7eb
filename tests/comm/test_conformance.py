import copy

import pytest
import torch
import torch.distributed as dist

import raypar
from tests.conformance import CHECKS, Groups
from tests.models import Trainer, batch, train_and_compare
from tests.nn.oracle import assert_same, close

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def fail_in_a_barrier(world):
    with pytest.raises(raypar.RankError, match="ZeroDivisionError"):
        world.run(lambda: dist.barrier() if dist.get_rank() else 1 / 0)


def pipeline_matches_one_process():
    whole = torch.nn.Sequential(*Trainer().layers, *Trainer().layers)
    model, classes = copy.deepcopy(whole), torch.arange(8) % 6
    (expected := torch.nn.functional.cross_entropy(whole(batch(0)), classes)).backward()
    close(raypar.nn.pipeline(model, microbatches=3).step((batch(0), classes)), expected.item())
    assert_same(model, whole, grads=True)


@pytest.mark.parametrize("name", CHECKS)
def test_durable_groups_before_and_after_an_error(world, name):
    groups = world.spawn(Groups)
    assert groups.run(name) == [3, 4, 4, 4]
    fail_in_a_barrier(world)
    assert groups.run(name) == [3, 4, 4, 4]


def test_compiled_collectives_before_and_after_an_error(world):
    groups = world.spawn(Groups)
    assert groups.run("compiled", "aot_eager") == [3, 4, 4, 4]
    fail_in_a_barrier(world)
    assert groups.run("compiled", "aot_eager") == [3, 4, 4, 4]


def test_torchs_own_groups_pass_the_same_checks_and_need_a_restart_after_an_error(local_ray):
    with raypar.launch("dp=2", recover=False) as world:
        assert world.run(lambda: type(raypar.current().group("dp")) is dist.ProcessGroup) == [True] * 2
        groups, trainer = world.spawn(Groups), world.spawn(Trainer, "fsdp")
        for name in CHECKS:
            assert groups.run(name) == [4, 4]
        assert world.with_layout("pp=2,vpp=2").run(pipeline_matches_one_process) == [None] * 2
        fail_in_a_barrier(world)
        with pytest.raises(raypar.RayparError, match=r"recover=False.*restart"):
            world.run(int)
        world.restart()
        train_and_compare(trainer, Trainer(), range(2), size=2)
