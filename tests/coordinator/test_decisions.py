"""The pure functions behind the coordinator's and the call runner's states."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raypar
from raypar.comm.flight_recorder import FlightRecorder
from raypar.comm.records import GroupInfo, Lane, OpRecord
from raypar.coordinator import group_states
from raypar.coordinator.diagnosis import monitor, wait_graph
from raypar.protocol.calls import CallId, Outcome, Reply
from raypar.protocol.commands import Heartbeat, RecorderDump
from raypar.protocol.leases import CallReport
from raypar.world.dispatch import call_states
from raypar.world.launch import options_for
from tests.coordinator.test_scale import lines_run

CALL = CallId(1, 1)
OPTIONS = options_for(raypar.Layout(dp=2), collective_timeout=60)
ERROR = raypar.RayparError("first")
WORKING, RETURNED = Heartbeat(CALL, True), Heartbeat(CALL)


def stalled(seconds):
    return Heartbeat(CALL, True, stalled_for=seconds)


@pytest.mark.parametrize(
    ("heartbeats", "stuck"),
    [
        ([WORKING, stalled(20)], False),
        ([Heartbeat(), stalled(20)], False),
        ([WORKING, RETURNED], False),
        ([stalled(0.3), stalled(20)], False),
        ([stalled(2), stalled(20)], True),
        ([RETURNED, stalled(0.1)], True),
        ([WORKING, stalled(31)._replace(overdue=True)], True),
        ([WORKING, RETURNED._replace(failed=True)], True),
        ([RETURNED, RETURNED._replace(balance=3)], True),
    ],
)
def test_when_a_call_deserves_a_dump(heartbeats, stuck):
    assert not monitor.has_succeeded(CALL, heartbeats)
    assert monitor.looks_stuck(CALL, heartbeats) == stuck


def test_dumps_grow_rarer_while_they_find_nothing_and_are_prompt_again_after_progress():
    watching, stuck = monitor.CallMonitor(CALL, OPTIONS, 0), [stalled(2)] * 2
    due = [tick for tick in range(600) if watching.is_dump_due(stuck, {}, tick / 20)]
    assert due[:3] == [0, 1, 2] and due[-1] - due[-2] in (20, 21) and len(due) < 50
    assert not watching.is_dump_due([WORKING] * 2, {}, 30) and watching.is_dump_due(stuck, {}, 30)


def snapshot(**fields):
    return RecorderDump(**{"call": CALL, "running": False, "layout": OPTIONS.layout, **fields})


def test_recovery_ends_when_the_last_rank_has_left_and_keeps_what_the_next_lease_needs():
    answers = {0: snapshot(group_count=7), 1: snapshot(running=True), 2: snapshot(communicators=1)}
    state = group_states.on_abort_answers(
        group_states.on_abort(group_states.Leased(1, "a", 1, 0)), range(4), answers, "damage"
    )
    assert state.left == {1, 2, 3} and not group_states.may_run(state, CALL)
    later = {rank: snapshot(group_count=rank) for rank in (1, 2, 3)}
    assert group_states.on_abort_answers(state, range(4), later) == group_states.Idle(7, "damage")


def test_no_order_of_steps_revives_a_broken_group_or_an_ended_lease():
    steps = {
        "revoke": lambda state: group_states.on_revoke(state, CALL),
        "drain": group_states.on_last_call_ended,
        "abort": group_states.on_abort,
        "answer": lambda state: group_states.on_abort_answers(state, [0], {0: snapshot()}),
        "lose": lambda state: group_states.on_loss(state, ERROR),
    }
    for names in itertools.product(steps, repeat=5):
        state = group_states.Leased(1, "a", 1, 0)
        for name in names:
            state = steps[name](state)
        assert (state == group_states.Broken(ERROR)) == ("lose" in names)
        assert not (group_states.may_run(state, CALL) and {"abort", "lose"} & set(names))
        assert not (group_states.may_run(state, CallId(1, 2)) and "revoke" in names)


@pytest.mark.parametrize(
    ("replies", "lost", "report", "ending"),
    [
        ([("returned", 5), ("returned", 2**64 - 5)], 0, None, "Succeeded"),
        ([("returned", 5)], 0, CallReport(finished=True), "Running"),
        ([("returned", 5), ("returned", 0)], 0, CallReport(), "Unbalanced"),
        ([("returned", 5), ("returned", 0)], 0, CallReport(finished=True), "Succeeded"),
        ([("returned", 5), ("returned", 0)], 0, CallReport(ERROR, finished=True), "Failed"),
        ([("failed", 0), ("returned", 0)], 0, CallReport(), "Failing"),
        ([("refused", 0)], 0, CallReport(finished=True, refused=True), "Refused"),
        ([], 2, CallReport(ERROR, finished=True, replaced_for=2), "Refused"),
        ([], 2, CallReport(ERROR, finished=True, replaced_for=0.5), "Failed"),
        ([("returned", 0)], 1, CallReport(finished=True), "ReplyLost"),
    ],
)
def test_how_a_call_ends(replies, lost, report, ending):
    total = call_states.Replies(2).plus([Reply(Outcome(each), balance=balance) for each, balance in replies], lost)
    state = call_states.on_replies(call_states.Running(0.1), total, 1)
    if report is not None:
        state = call_states.on_report(state, report, total, 1, 1, OPTIONS)
    assert type(state).__name__ == ending


NEEDS = st.builds(wait_graph._Need, st.frozensets(st.integers(0, 7), max_size=3), st.booleans())


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(0, 7), NEEDS), st.sets(st.integers(0, 7)))
def test_the_ranks_in_a_deadlock_are_those_that_repeated_passes_find(needs, returned):
    stuck, returned = set(needs), returned - needs.keys()
    for _ in needs:
        stuck = {
            rank
            for rank in stuck
            if needs[rank].ranks & stuck and (not needs[rank].any_one or needs[rank].ranks <= stuck | returned)
        }
    assert wait_graph._never_released(needs, returned) == stuck


@pytest.mark.parametrize("on_device", [False, True])
def test_diagnosis_is_linear_in_the_operations_that_are_open(on_device):
    def work(count):
        snapshots = {}
        for rank, op in enumerate(("send", "recv")):
            recorder = FlightRecorder(rank)
            recorder.begin_call(CALL)
            for _ in range(count):
                group = GroupInfo("world", "world", range(2))
                recorder.open(OpRecord(group, Lane("world", 0, 1, 0), op, "x", 60, waited=True, on_device=on_device))
            snapshots[rank] = snapshot(running=True, traffic=recorder.traffic())
        return lines_run(monitor.CallMonitor(CALL, OPTIONS, 0).diagnose, snapshots, {}, 0)

    assert work(2000) <= 11 * work(200)
