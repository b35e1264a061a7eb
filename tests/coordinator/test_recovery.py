"""Failures after which the same processes go on, with the same objects."""

import asyncio
import concurrent.futures
import inspect
import os
import signal
import threading
import time
import warnings
from datetime import timedelta

import pytest
import ray
import torch
import torch.distributed as dist

import raypar
from tests import chaos
from tests.faults import FAULTS, Injected
from tests.helpers import assert_works, eventually, sum_of_ranks
from tests.models import STYLES, Trainer, train_and_compare


@pytest.fixture
def world(world):
    """After every test here, collectives work from the same pids and a model has its weights."""
    pids, model = [rank.pid for rank in world.ranks], world.spawn(Trainer, "tp")
    yield world
    assert_works(world)
    assert [rank.pid for rank in world.ranks] == pids
    torch.testing.assert_close(model.weights(), [Trainer().weights()] * 4)


def stuck_in(world, words):
    return eventually(lambda: (stacks := world.stacks()) and all(words in each for each in stacks[1:]) and stacks)


def wait_for_rank_0():
    time.sleep(600) if dist.get_rank() == 0 else dist.barrier()


class Worker:
    steps = 0

    def __init__(self, fail_on=None):
        if dist.get_rank() == fail_on:
            raise Injected("in the constructor")
        dist.barrier()

    def backward(self, gate):
        while not gate.exists():
            time.sleep(0.01)
        if dist.get_rank() == 1:
            raise Injected("in backward")

    def step(self):
        self.steps += 1
        return self.steps

    def tokens(self, fail_at=None):
        try:
            for step in range(100):
                if (step, dist.get_rank()) == (fail_at, 2):
                    raise Injected("in the stream")
                dist.barrier()
                self.steps += 1
                yield step
        finally:
            self.steps += 100


@pytest.mark.parametrize("name", FAULTS)
def test_fault(world, name):
    fault, culprit = FAULTS[name], list(FAULTS).index(name) % 4
    started = time.monotonic()
    with pytest.raises(fault.error, match=fault.words) as caught:
        world.run(fault.run, culprit, 0.05)
    assert time.monotonic() - started < 25  # Sooner than any mismatch would be found by its age alone.
    error = caught.value
    if fault.error is raypar.RankError:
        assert (error.rank, error.coords, error.node, error.others) == (
            culprit,
            world.layout.coords(culprit),
            "127.0.0.1",
            (),
        )
        assert "faults.py" in error.traceback and "raypar/worker" not in error.traceback
        assert fault.words in f"{type(error.__cause__).__name__}: {error.__cause__}"
    else:
        assert culprit in error.ranks and "faults.py:" in str(error)


def test_a_mismatch_names_each_sides_source_line(world):
    def disagree():
        if dist.get_rank() == 3:
            dist.broadcast(torch.ones(2), 0)
        else:
            dist.all_reduce(torch.ones(2))

    first = inspect.getsourcelines(disagree)[1]
    with pytest.raises(raypar.CollectiveMismatch) as caught:
        world.run(disagree)
    assert (
        caught.value.calls[3]
        == f"called broadcast(float32[2], root rank 0) on world group [0, 1, 2, 3] at {__file__}:{first + 2}"
    )
    assert caught.value.calls[0].endswith(f"{__file__}:{first + 4}")


def test_the_first_of_several_errors_is_raised_and_the_rest_attached(world, tmp_path):
    def two_raise():
        if dist.get_rank() in (0, 1):
            time.sleep(600)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # As if busy in native code.
        try:
            dist.barrier(raypar.current().group("tp"))
            time.sleep(0.15 if dist.get_rank() == 2 else 0.02)
            raise Injected(dist.get_rank())
        finally:
            while signal.sigtimedwait(signal.sigpending(), 0):
                pass
            signal.pthread_sigmask(signal.SIG_SETMASK, [])

    with pytest.raises(raypar.RankError, match="Also raised on rank 2") as caught:
        world.run(two_raise)
    assert [(each.rank, each.__cause__.args) for each in (caught.value, *caught.value.others)] == [(3, (3,)), (2, (2,))]


@pytest.mark.parametrize("style", STYLES)
def test_training_goes_on_after_an_error_in_the_forward_or_backward_pass(world, style):
    trainer, oracle = world.spawn(Trainer, style), Trainer()
    for step, (culprit, where) in enumerate([(1, "backward"), (2, "forward"), (3, "backward")]):
        with pytest.raises(raypar.RankError, match="injected") as caught:
            trainer.backward(step, culprit, where)
        assert (caught.value.rank, caught.value.others) == (culprit, ())
        train_and_compare(trainer, oracle, [])
        train_and_compare(trainer, oracle, [step, step + 10])


@pytest.mark.parametrize("style", ["ddp", "fsdp"])
def test_an_unrelated_error_between_forward_and_backward_changes_nothing(world, style):
    def forward(trainer):
        trainer.loss = trainer.model(torch.full((1, 6), float(raypar.current().coords.dp), device=trainer.device)).sum()

    trainer, oracle = world.spawn(Trainer, style), Trainer()
    world.run(forward, trainer)
    with pytest.raises(raypar.RankError):
        world.run(FAULTS["peers in a barrier"].run, 0)
    world.run(lambda trainer: trainer.loss.backward(), trainer)
    (oracle.model(torch.tensor([[0.0] * 6, [1.0] * 6])).sum() / 2).backward()
    torch.testing.assert_close(trainer.gradients(), [oracle.gradients()] * 4)


def test_a_barrier_against_ddps_backward_pass_is_a_mismatch(world):
    trainer = world.spawn(Trainer, "ddp")
    with pytest.raises(raypar.CollectiveMismatch, match=r"rank 1 waited in all_reduce.* on dp group .*models\.py"):
        world.run(lambda trainer: (dist.get_rank() == 3 or trainer.backward(0), dist.barrier()), trainer)


def test_an_error_in_a_constructor(world):
    with pytest.raises(raypar.RankError, match=r"Rank 2 .* in the constructor"):
        world.spawn(Worker, fail_on=2)


def test_an_error_in_the_middle_of_a_stream(world):
    worker, seen = world.spawn(Worker), []
    with pytest.raises(raypar.RankError, match=r"Rank 2 .* in the stream"):
        seen.extend(step[0] for step in worker.tokens.stream(fail_at=3))
    assert (seen, worker.step()) == ([0, 1, 2], [104] * 4)


def test_a_stream_dropped_half_way(world):
    worker = world.spawn(Worker)
    for step in worker.tokens.stream():
        if step[0] == 4:
            break
    assert worker.step() == [106] * 4


def test_groups_made_after_a_call_that_made_some_on_only_some_ranks(world):
    def make(fail_on):
        if dist.get_rank() == fail_on:
            raise Injected
        group = dist.new_group(backend="gloo")
        dist.all_reduce(total := torch.ones(1), group=group)
        dist.destroy_process_group(group)
        return total.item()

    with pytest.raises(raypar.RankError):
        world.run(make, 1)
    assert world.run(make, None) == [4] * 4


def test_only_the_same_authors_calls_on_the_same_object_are_skipped(world, tmp_path):
    worker, other = world.spawn(Worker), world.spawn(Worker)
    failing = worker.backward.submit(tmp_path / "go")
    skipped = [worker.step.submit(), world.submit(lambda each: each.step(), worker)]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        spared = [pool.submit(worker.step.submit).result(), other.step.submit(), world.submit(lambda: 1)]
    (tmp_path / "go").touch()
    assert [type(each.exception(60)) for each in skipped] == [raypar.CallSkipped] * 2
    assert skipped[0].exception().__cause__ is failing.exception()
    assert [each.result(60) for each in spared] == [[1] * 4] * 3
    assert worker.step() == [2] * 4


def test_asyncio_tasks_are_authors_of_their_own(world, tmp_path):
    worker = world.spawn(Worker)

    async def main():
        mine = [worker.backward.submit(tmp_path / "go"), worker.step.submit()]

        async def neighbour():
            future = worker.step.submit()
            (tmp_path / "go").touch()
            return await future

        return await asyncio.gather(*mine, neighbour(), return_exceptions=True)

    failed, skipped, spared = asyncio.run(main())
    assert (type(failed), type(skipped), spared) == (raypar.RankError, raypar.CallSkipped, [1] * 4)


def test_cancel_of_a_running_and_of_a_queued_call(world):
    worker = world.spawn(Worker)
    running, queued = world.submit(wait_for_rank_0), worker.step.submit()
    stacks = stuck_in(world, "dist.barrier")
    world.check()
    assert "time.sleep(600)" in stacks[0] and running.running() and not queued.running()
    assert queued.cancel() and running.cancel()
    for future in (running, queued):
        with pytest.raises(concurrent.futures.CancelledError):
            future.result(30)
    assert worker.step() == [1] * 4
    assert not concurrent.futures.wait([running, queued], 30).not_done


def test_cancelling_an_awaiting_task_stops_the_call(world):
    async def main():
        await asyncio.wait_for(world.submit(wait_for_rank_0), 0.3)

    with pytest.raises(TimeoutError):
        asyncio.run(main())


@pytest.mark.parametrize("behind_another", [False, True])
def test_ctrl_c(world, behind_another):
    def press():
        stuck_in(world, "wait_for_rank_0")
        os.kill(os.getpid(), signal.SIGINT)

    if behind_another:
        world.submit(time.sleep, 0.2)
    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        world.run(wait_for_rank_0)


def test_a_second_failure_during_recovery(world):
    def fails_again_while_unwinding():
        if dist.get_rank() == 0:
            raise Injected("first")
        try:
            dist.barrier()
        finally:
            try:
                dist.barrier()
            finally:
                raise Injected("second")

    futures = [world.submit(fails_again_while_unwinding), *(world.submit(FAULTS["peers busy"].run, r) for r in (1, 2))]
    assert [(each.exception(60).rank, each.exception().others) for each in futures] == [(0, ()), (1, ()), (2, ())]


def test_the_error_does_not_wait_for_a_rank_that_cannot_be_interrupted(world, tmp_path):
    def deaf():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            dist.barrier()
            while dist.get_rank() and not (tmp_path / "go").exists():
                time.sleep(0.01)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
        raise Injected

    with pytest.raises(raypar.RankError):
        world.run(deaf)
    with pytest.raises(raypar.RankTimeout, match="cannot be interrupted"):
        world.check(timeout=1)
    (tmp_path / "go").touch()


def test_a_caller_that_dies_in_its_call_does_not_block_the_others(world):
    @ray.remote(num_cpus=0)
    class Caller:
        def call(self, world):
            world.run(lambda: time.sleep(1) or (dist.barrier() if dist.get_rank() else 1 / 0))

    caller = Caller.remote()
    caller.call.remote(world)
    stuck_in(world, "time.sleep(1)")
    ray.kill(caller)


@pytest.mark.parametrize("daemon", [True, False])
def test_slow_ranks_and_odd_but_sound_programs_raise_no_alarm(world, daemon):
    def sound():
        me, results = raypar.current(), []
        time.sleep(0.7 * (me.rank == 1))
        # Crossed order is fine when it is asynchronous.
        groups = [me.group("tp"), me.group()][:: 1 if me.rank % 2 else -1]
        results += [dist.barrier(group, async_op=True) for group in groups]
        # One side uses a thread, and is late with it, while its main thread waits for the other side.
        if me.rank == 0:
            helper = threading.Thread(target=lambda: (time.sleep(1), dist.send(torch.ones(1), 1)), daemon=daemon)
            helper.start()
            dist.barrier(me.group("tp"))
            helper.join()
        else:
            me.rank == 1 and dist.recv(torch.ones(1), 0)
            dist.barrier(me.group("tp"))
        return all(work.wait() for work in results)

    with warnings.catch_warnings():
        warnings.simplefilter("error", raypar.SlowRankWarning)
        assert world.run(sound) == [True] * 4


def test_a_long_healthy_call_with_many_messages_is_never_dumped(world):
    def dumps():
        from raypar.comm.flight_recorder import FlightRecorder

        if not hasattr(traffic := FlightRecorder.traffic, "calls"):
            FlightRecorder.traffic = lambda self: FlightRecorder.traffic.calls.append(1) or traffic(self)
            FlightRecorder.traffic.calls = []
        return len(FlightRecorder.traffic.calls)

    def exchange():
        me = dist.get_rank()
        time.sleep(0.6 * (me == 0))
        works = [(dist.irecv if me % 2 else dist.isend)(torch.ones(1), me ^ 1) for _ in range(2000)]
        assert all(work.wait() for work in works)
        dist.barrier()

    before = world.run(dumps)
    world.run(exchange)
    assert world.run(dumps) == before


def test_a_groups_own_timeout_names_the_rank_that_holds_the_others_up(world):
    def chain():
        short = dist.new_group([0, 1], timeout=timedelta(seconds=1))
        if dist.get_rank() == 3:
            time.sleep(600)
        if dist.get_rank() == 1:
            dist.barrier(raypar.current().group("dp"))
        if dist.get_rank() < 2:
            dist.barrier(short)

    with pytest.raises(raypar.RankTimeout, match="for rank 1, held up in turn by rank 3") as caught:
        world.run(chain)
    assert caught.value.missing == [3] and "time.sleep(600)" in caught.value.stacks[3]


def test_a_short_chaos_run(world):
    tally = chaos.run(world, faults=60, seed=1, fatal=False)
    assert sum(tally.values()) == 60


def test_the_next_call_waits_for_a_rank_that_is_slow_to_leave_a_cancelled_one(world, tmp_path):
    def stubborn():
        (tmp_path / str(dist.get_rank())).touch()
        try:
            time.sleep(600)
        finally:
            time.sleep(0.45 * (dist.get_rank() == 1))  # Longer than an abort waits.
            dist.barrier()

    for _ in range(3):
        future = world.submit(stubborn)
        eventually(lambda: len(list(tmp_path.iterdir())) == 4)
        assert future.cancel()
        assert [total for _, total in world.submit(sum_of_ranks).result(60)] == [6] * 4
        for each in tmp_path.iterdir():
            each.unlink()
