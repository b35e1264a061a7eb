"""The real coordinator and call runner, with more simulated workers than a machine can hold real ones."""

import sys
from concurrent.futures import CancelledError

import pytest

import raypar
from raypar.coordinator import group_states
from raypar.util.sources import Origin, origin_of
from tests import simulation
from tests.helpers import beyond_the_sample
from tests.simulation import FAULTS, run_fault, simulated, step

pytestmark = pytest.mark.filterwarnings("ignore::raypar.SlowRankWarning")


@pytest.mark.parametrize("size", [16, 512, beyond_the_sample(4096)])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_right_rank_is_blamed(fault, size, long):
    for seed in range(10 if size == 16 or (long and size == 512) else 1):
        assert run_fault(size, fault, seed) < 120


def test_a_healthy_call_costs_only_heartbeats_even_with_a_straggler():
    with simulated(4096) as world:
        call = world.caller()
        call(step(seconds=0))
        world.messages.clear()
        began = world.clock.now
        assert len(call(step(7, simulation.straggles))) == 4096
        assert world.messages.keys() == {"Heartbeat"}
        assert world.messages["Heartbeat"] <= 500 * (world.clock.now - began)


@pytest.mark.parametrize("size", [16, 1024])
def test_the_lease_passes_between_callers_although_some_ranks_answer_late(size):
    with simulated(size) as world:
        for rank in (3, 11):
            world.workers[rank].latency = 0.6
        callers = [world.caller(), world.caller()]
        for turn in range(4):
            assert len(callers[turn % 2](step(seconds=0.1))) == size
        assert list(world.started.values()) == [size] * 4  # No call ran twice, or on only some ranks.
        assert world.messages["Dump"] == 0


def give_up_after(world, seconds):
    deadline = world.clock.now + seconds

    def tick():
        if world.clock.now > deadline:
            raise CancelledError

    return tick


def test_a_cancelled_call_is_stopped_even_if_the_request_to_cancel_it_is_lost():
    with simulated(16) as world:
        call, began = world.caller(), world.clock.now
        with pytest.raises(CancelledError):
            call(step(seconds=10**6), tick=give_up_after(world, 1))
        assert len(call(step(seconds=0))) == 16 and world.clock.now - began < 3


def test_a_failure_in_the_call_of_a_caller_that_is_gone_does_not_block_the_next_caller():
    with simulated(16) as world:
        with pytest.raises(CancelledError):
            world.caller()(step(5, simulation.skips), tick=give_up_after(world, 1))
        assert len(world.caller()(step(seconds=0))) == 16


def test_the_states_through_a_failure_and_a_death_are_logged(caplog):
    caplog.set_level("INFO", "raypar.coordinator")
    with simulated(16) as world:
        call = world.caller()
        with pytest.raises(raypar.RankError):
            call(step(5, simulation.raises))
        assert world.supervisor.state == group_states.Idle()
        for _ in range(2):
            with pytest.raises(raypar.RankDied, match="Rank 9"):
                call(step(9, simulation.dies))
    logged = [each.split()[4].rstrip(":") for each in caplog.messages if each.startswith("The worker group is")]
    assert logged == ["leased", "aborting", "idle", "leased", "aborting", "broken"]
    assert "Call 1 of lease 4294967297 failed: Rank 5 (tp=5, dp=0, node n0) raised" in caplog.text


def lines_run(function, *args):
    """How many lines of raypar's own code it runs."""
    count = 0

    def trace_line(frame, event, arg):
        nonlocal count
        count += 1
        return trace_line

    sys.settrace(lambda frame, *_: trace_line if origin_of(frame.f_code.co_filename) is Origin.OTHER_RAYPAR else None)
    try:
        function(*args)
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("fault", [simulation.skips, simulation.dies, beyond_the_sample(simulation.disagrees)])
def test_work_grows_no_faster_than_the_number_of_ranks(fault):
    assert lines_run(run_fault, 480, fault) <= 12 * lines_run(run_fault, 48, fault)
