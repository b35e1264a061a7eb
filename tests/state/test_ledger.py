"""The log, the interval between snapshots, and cutting a batch anew. None of it needs Ray."""

import asyncio
import random

import numpy as np
import pytest
import torch

import raypar
from raypar.coordinator.state import ledger
from raypar.coordinator.state.commits import Commits
from raypar.coordinator.state.world_record import WorldRecord
from raypar.layout.shares import share_bounds
from raypar.protocol.calls import Access, CallId, Drop, Run, StartStream, StepStream, Task
from raypar.protocol.registry import Recipe, Registry
from raypar.protocol.state import LogEntry, SnapshotPart, Verdict
from raypar.rank.marks import StatefulMark
from raypar.rows.batches import Batch, recut

LAYOUT = raypar.Layout(dp=2)._plain()


def snapshot(every=None, seconds=1.0):
    part = SnapshotPart("", {}, (), frozenset("a"), seconds - ledger.LEAST_SNAPSHOT_SECONDS, 0.0, None)
    return ledger.StateSnapshot(
        LAYOUT, [part] * 2, {"a": Recipe("A", (), frozenset(), LAYOUT, stateful=StatefulMark(("x",), every))}
    )


def entry(number, action, access=Access.WRITE, **fields):
    tasks = [Task(str(number), "dp=2", action)] * 2 if action else ()
    return LogEntry(
        CallId(1, number), "me", access, frozenset("a"), tasks, stream=getattr(action, "key", None), **fields
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_replay_has_every_write_and_open_stream_and_each_starts_from_its_own_generators(seed):
    dice, book = random.Random(seed), ledger.Ledger(snapshot())
    streams, began_with, needed, rng_state = {}, {}, {}, b""
    for number in range(1, 200):
        key = dice.choice([*streams, f"stream {number}"][:3])
        access = streams.get(key, dice.choice([Access.READ, Access.WRITE]))
        action = (
            dice.choice([StepStream(key), StepStream(key), Drop(key)]) if key in streams else StartStream(None, key)
        )
        action, access = dice.choice([(action, access), (Run(None), Access.WRITE), (None, Access.NONE)])
        began_with[number] = rng_state
        left = {} if access is Access.WRITE or dice.random() < 0.5 else {1: (rng_state := str(number).encode())}
        book.add(entry(number, action, access, rng_state=left, size=bool(action)))
        if action:
            needed[number] = key if access is Access.READ else None
        if isinstance(action, StartStream):
            streams[key] = access
        elif isinstance(action, Drop):
            del streams[key]
            needed = {each: stream for each, stream in needed.items() if stream != key}
        replayed, now = [], b""
        for task, _, _, left, _ in book.steps(1, LAYOUT):
            if task:
                assert now == began_with[int(task.name)]
                replayed.append(int(task.name))
            now = left or now
        assert (replayed, now, book.size, book.streams) == (list(needed), rng_state, len(needed), streams.keys())
        assert len(book.log) <= 2 * len(needed) + 1


def calls_until_due(book, seconds=1.0, size=0):
    count = 1
    while not book.is_snapshot_due(call := entry(count, Run(None), seconds=seconds, size=size)):
        book.add(call)
        count += 1
    return count


def test_when_a_snapshot_is_due():
    assert calls_until_due(ledger.Ledger(snapshot(every=70))) == 70
    assert calls_until_due(ledger.Ledger(snapshot(seconds=0.499))) == 34  # It then takes 1.5% of the time.
    assert calls_until_due(ledger.Ledger(snapshot(), between_restores=50)) == 10  # Young's interval is 10 s.
    assert calls_until_due(ledger.Ledger(snapshot(), between_restores=50, since_restore=10**5)) > 60  # That is over.
    assert calls_until_due(ledger.Ledger(snapshot(), streams={"open"})) == ledger.MOST_ENTRIES + 1
    assert calls_until_due(ledger.Ledger(snapshot(every=99)), size=ledger.MOST_BYTES // 4) == 5


def test_a_step_of_a_stream_that_began_before_the_snapshot_cannot_be_logged():
    book = ledger.Ledger(snapshot())
    book.add(entry(1, StartStream(None, "s")))
    assert book.can_log(entry(2, StepStream("s")))
    book.start_from(snapshot())
    assert not book.can_log(entry(3, StepStream("s"))) and book.can_log(entry(3, StepStream("s"), Access.READ))


@pytest.mark.parametrize("seed", range(20))
def test_shares_that_are_cut_anew_are_those_of_the_whole(seed):
    dice = random.Random(seed)
    rows, old, new = dice.randrange(9), dice.randint(1, 5), dice.randint(1, 5)
    fields = [torch.randn(rows, 2), torch.arange(rows)]  # A list, yet not one of rows.
    whole = {"fields": fields, "rows": list(range(rows)), "inner": {"array": np.arange(rows), "nothing": None}}
    batch = Batch({"batch": whole}, old)
    shares = [batch.cut(*each)["batch"] for each in share_bounds(rows, old)]
    found = [recut(shares, "batch", batch.paths(), part, new) for part in range(new)]
    for ours, bounds in zip(found, share_bounds(rows, new), strict=True):
        expected = batch.cut(*bounds)["batch"]
        assert ours["inner"].pop("nothing") is expected["inner"].pop("nothing") is None
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_a_call_of_an_earlier_group_is_refused_even_if_that_groups_id_is_higher():
    async def verdicts():
        record = WorldRecord(LAYOUT, LAYOUT, Registry())
        commits = Commits(record, None, asyncio.Lock(), 5, [], elastic=False)
        return [(await commits.commit_restore(CallId(group << 32, 1), True)).verdict for group in (4, 2**30 - 1, 5)]

    assert asyncio.run(verdicts()) == [Verdict.REFUSED, Verdict.REFUSED, Verdict.ACCEPTED]
