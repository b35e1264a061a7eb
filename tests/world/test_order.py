"""Which calls run after a failure or a cancellation, and what long queues and Ctrl-C do to a caller."""

import asyncio
import concurrent.futures
import gc
import os
import pickle
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import ray

import raypar
from tests.helpers import assert_works, eventually


def wait_for(path, *objects):
    while not path.exists():
        time.sleep(0.01)


def test_a_skip_passes_along_a_chain_of_objects(world, tmp_path):
    model, optimizer, scheduler, unrelated = (world.spawn(list) for _ in range(4))
    backward = world.submit(lambda model: wait_for(tmp_path / "go") or 1 / 0, model)
    step = world.submit(lambda model, optimizer: optimizer.append(1), model, optimizer)
    decay = world.submit(lambda optimizer, scheduler: scheduler.append(1), optimizer, scheduler)
    log, other = scheduler.append.submit(2), unrelated.append.submit(3)
    (tmp_path / "go").touch()
    assert [type(each.exception(30)) for each in (step, decay, log)] == [raypar.CallSkipped] * 3
    assert log.exception().__cause__ is backward.exception()
    assert (other.result(30), scheduler.copy()) == ([None] * 4, [[]] * 4)


def test_a_call_is_skipped_until_its_author_has_seen_the_failure(world):
    model = world.spawn(list)
    backward = world.submit(lambda model: 1 / 0, model)
    eventually(backward.done)
    step = model.append.submit("unaware")
    eventually(step.done)
    with pytest.raises(raypar.RankError, match="ZeroDivisionError"):
        backward.result()
    assert type(step.exception()) is raypar.CallSkipped
    assert (model.append("aware"), model.copy()) == ([None] * 4, [["aware"]] * 4)


@pytest.mark.parametrize("started", [False, True])
def test_a_cancel_skips_what_was_queued_before_it_and_not_what_comes_after(world, tmp_path, started):
    model = world.spawn(list)
    blocker = None if started else world.submit(wait_for, tmp_path / "go")
    backward = world.submit(wait_for, tmp_path / "never", model)
    before = model.append.submit("before")
    eventually((blocker or backward).running)
    assert backward.cancel()
    after = model.append.submit("after")
    (tmp_path / "go").touch()
    with pytest.raises(raypar.CallSkipped):
        before.result(30)
    assert isinstance(before.exception().__cause__, concurrent.futures.CancelledError)
    assert (after.result(30), model.copy()) == ([None] * 4, [["after"]] * 4)


def test_a_call_just_after_an_asyncio_timeout_runs(world, tmp_path):
    model = world.spawn(list)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(world.submit(wait_for, tmp_path / "never", model), 0.2)
        await model.append.submit("after")

    asyncio.run(main())
    assert model.copy() == [["after"]] * 4


def test_a_call_from_a_signal_handler_is_refused_and_the_queue_keeps_its_order(world):
    log, refusals = world.spawn(list), []

    def handler(*_):
        log.append.submit("queued")
        try:
            log.append("nested")
        except raypar.UsageError as error:
            refusals.append(error)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        world.run(lambda log: time.sleep(0.6) or log.append("first"), log)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (len(refusals), log.copy()) == (1, [["first", "queued"]] * 4)


def test_copies_of_a_handle_in_one_process_share_its_session(world):
    def session_of(handle):
        return handle._raypar_object.session

    @ray.remote(num_cpus=0)
    class Elsewhere:
        def visit(self, handle):
            handle.append(1)
            session = session_of(handle)
            session.visits = getattr(session, "visits", 0) + 1
            return session.visits

    log, elsewhere = world.spawn(list), Elsewhere.remote()
    assert session_of(pickle.loads(ray.cloudpickle.dumps(log))) is world._session
    assert [ray.get(elsewhere.visit.remote(log)) for _ in range(3)] == [1, 2, 3]


def test_handles_that_are_dropped_together_share_one_garbage_collection(world, tmp_path):
    def collections():
        return gc.get_stats()[2]["collections"]

    handles = [world.spawn(list) for _ in range(100)]
    before = world.run(collections)
    world.submit(wait_for, tmp_path / "go")
    handles.clear()
    (tmp_path / "go").touch()
    assert all(1 <= now - was <= 2 for now, was in zip(world.run(collections), before, strict=True))


def test_a_long_queue_of_large_calls_holds_few_descriptors(world, tmp_path):
    world.submit(wait_for, tmp_path / "go")
    before = psutil.Process().num_fds()
    futures = [world.submit(np.sum, np.full(10_000, float(index))) for index in range(200)]
    held = psutil.Process().num_fds() - before
    (tmp_path / "go").touch()
    assert [each.result(60) for each in futures] == [[10_000.0 * index] * 4 for index in range(200)]
    assert held < 100


def test_ctrl_c_that_lands_in_a_finalizer_is_not_lost(world, monkeypatch):
    from raypar.ipc.interrupts import redeliver_lost_interrupts

    class Interrupted:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)  # pytest has put its own in raypar's place.
    redeliver_lost_interrupts.__wrapped__()
    with pytest.raises(KeyboardInterrupt):
        Interrupted()
        world.run(time.sleep, 20)
    assert_works(world)
