"""The CPU's own suites, on the simulated device. On a shared GPU they would take too long."""

import pytest
import torch
import torch.distributed as dist

import raypar
from tests import chaos
from tests.conformance import CHECKS, Groups
from tests.coordinator.test_recovery import (  # noqa: F401
    test_a_second_failure_during_recovery,
    test_an_error_in_the_middle_of_a_stream,
    test_an_unrelated_error_between_forward_and_backward_changes_nothing,
    test_training_goes_on_after_an_error_in_the_forward_or_backward_pass,
)
from tests.faults import FAULTS, ON_NCCL
from tests.gpu.worlds import ones
from tests.helpers import assert_works, beyond_the_sample
from tests.nn.layers.test_context_and_experts import (  # noqa: F401
    test_dispatch_drops_no_token_when_all_choose_one_expert,
    test_experts_match_one_process_and_are_saved_whole,
)
from tests.nn.training.test_pipeline import (  # noqa: F401
    test_a_bad_batch_costs_only_its_step,
    test_a_sequential_with_its_own_loss_accumulates_over_microbatches_of_any_shape,
    test_a_step_matches_one_process,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The last call was cancelled")


@pytest.fixture
def world(worlds):
    return worlds.get("tp=2,dp=2")


@pytest.mark.parametrize("collectives", ["torch", beyond_the_sample("ray")])
def test_conformance_on_four_ranks(worlds, collectives):
    groups = worlds.get("tp=2,dp=2", collectives).spawn(Groups)
    assert [groups.run(name) for name in CHECKS] == [[3, 4, 4, 4]] * len(CHECKS)


@pytest.mark.parametrize("name", ON_NCCL)
def test_fault(world, name):
    """A third of them meet communicators that have yet to connect."""
    fault, index = FAULTS[name], ON_NCCL.index(name)
    if index % 3:
        world.run(chaos.traffic, 1)
    with pytest.raises(fault.error, match=fault.words) as caught:
        world.run(fault.run, index % 4, 0.05)
    assert index % 4 in ([caught.value.rank] if fault.error is raypar.RankError else caught.value.ranks)
    assert_works(world)


@pytest.mark.parametrize("collectives", ["torch", beyond_the_sample("ray")])
def test_a_short_chaos_run(worlds, collectives, long):
    faults = 150 if long else 15
    assert sum(chaos.run(worlds.get("tp=2,dp=2", collectives), faults, seed=2, fatal=False).values()) == faults


def test_sends_that_wait_for_each_other_get_a_hint(world):
    def crossed():
        peer = dist.get_rank() ^ 1
        works = [dist.isend(ones(1), peer), dist.irecv(ones(1), peer)]
        return [work.wait() for work in works]

    with pytest.raises(raypar.CollectiveMismatch, match=r"(?s)wait for each other.*one batch_isend_irecv"):
        world.run(crossed)


def test_a_busy_device_is_no_deadlock(world):
    def sound():
        tp, value = raypar.current().group("tp"), ones((2, 1))
        dist.barrier(tp), dist.barrier()
        torch.cuda._sleep(6 * 10**9)
        if dist.get_rank() % 2:
            work = dist.all_reduce(value[0], group=tp, async_op=True)
            dist.all_reduce(value[1])
            work.wait()
        else:
            dist.all_reduce(value[1])
            dist.all_reduce(value[0], group=tp)
        return value.flatten().tolist()

    assert world.run(sound) == [[2, 4]] * 4
