"""Each kind of failure, with NCCL's operations queued, connecting or captured."""

import contextlib
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import raypar
from tests.faults import Injected
from tests.gpu.worlds import GPUS, on_gpus_or_long, ones, options_for, total
from tests.helpers import eventually, is_running

BINDINGS = ("torch", "ray")


class Trainer:
    """A step lowers every weight by 2. Its kernels have all run once, so that none is loaded behind a stuck one."""

    def __init__(self):
        self.weights = torch.nn.Parameter(ones(1 << 16))
        self.optimizer = torch.optim.SGD([self.weights], lr=1.0)
        self.step()

    def backward(self):
        self.weights.grad = ones(1 << 16)
        dist.all_reduce(self.weights.grad)

    def step(self, closure=False):
        if closure:
            self.optimizer.step(self.backward)
        else:
            self.backward()
            self.optimizer.step()

    def values(self):
        return set(self.weights.tolist())


def fails(world, peers, *args, delay=0.5):
    """Rank 1 raises while rank 0 is in `peers`. Returns the error, once the same processes have gone on."""

    def run(*args):
        if dist.get_rank() == 0:
            return peers(*args)
        time.sleep(delay)
        raise Injected("injected")

    with pytest.raises(raypar.RankError, match=r"Rank 1 .* injected") as caught:
        world.run(run, *args)
    assert not caught.value.others
    assert_goes_on(world)
    return str(caught.value)


def assert_goes_on(world):
    assert world.run(lambda: (os.getpid(), total())) == [(rank.pid, 2) for rank in world.ranks]


def swap():
    peer, got = 1 - dist.get_rank(), ones() * 0
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(), peer), dist.P2POp(dist.irecv, got, peer)]):
        work.wait()
    return got.sum().item()


@pytest.mark.parametrize("collectives", BINDINGS)
def test_an_optimizer_step_behind_an_aborted_collective_is_held(worlds, collectives):
    world = worlds.fresh("dp=2", collectives)
    trainer = world.spawn(Trainer)
    for closure in (False, True):
        message = fails(world, lambda trainer, closure: trainer.step(closure), trainer, closure)
        assert "cut short on rank 0. No torch optimizer stepped" in message
        assert trainer.values() == [{-1}] * 2
    trainer.step()
    assert trainer.values() == [{-3}] * 2


@pytest.mark.parametrize("collectives", BINDINGS)
def test_several_communicators_are_stuck_and_the_launch_queue_is_full(worlds, collectives):
    def flood(groups, extra):
        value = ones()
        for _ in range(3000):
            for group in reversed(groups):
                dist.all_reduce(value, group=group)
            for _ in range(extra):  # So that the queue fills at another of the calls.
                value.add_(1)
        return value[0].item()

    world = worlds.fresh("dp=2", collectives)
    groups = world.spawn(lambda: [dist.new_group() for _ in range(3)])
    for extra in (0, 1):
        assert world.run(lambda groups: [total(group=each) for each in groups], groups) == [[2] * 3] * 2
        fails(world, flood, groups, extra, delay=1.0)


def test_a_failure_while_a_peer_connects(worlds):
    def all_to_all():
        dist.all_to_all_single(value := ones(2) * 0, ones(2))
        return value.sum().item()

    world = worlds.fresh("dp=2")
    for first_use in (lambda: total(group=dist.new_group()), swap, all_to_all):
        fails(world, first_use)
    assert world.run(lambda: (swap(), all_to_all())) == [(4, 2)] * 2


@pytest.mark.parametrize("collectives", BINDINGS)
def test_failures_in_a_batch_of_sends(worlds, collectives):
    def refused():
        good = dist.P2POp(dist.isend, ones(), 1 - dist.get_rank())
        with pytest.raises(ValueError, match="only dense tensors"):
            dist.batch_isend_irecv([good, dist.P2POp(dist.irecv, ones().to_sparse(), 1 - dist.get_rank())])
        return total(), swap()

    def half_way():
        with dist.distributed_c10d._coalescing_manager(dist.group.WORLD, raypar.current().device):
            dist.isend(ones(), 1)
            time.sleep(600)

    world = worlds.fresh("dp=2", collectives)
    assert world.run(refused) == [(2, 4)] * 2
    for stuck in (swap, half_way):
        fails(world, stuck)
        assert world.run(swap) == [4, 4]


def test_what_was_aborted_does_not_look_finished_and_what_returned_is_not_aborted(worlds):
    def slow_sum(kept):
        torch.cuda._sleep(2 * 10**9 * dist.get_rank())  # A second, so that the hosts could reply long before.
        kept["sum"] = ones()
        kept["work"] = dist.all_reduce(kept["sum"], async_op=True)

    def stuck(kept):
        kept["cut"] = dist.all_reduce(ones(), async_op=True)
        dist.barrier()
        kept["passed"] = True

    def check(kept):
        assert kept["work"].wait() and kept["work"].is_completed() and kept["sum"].tolist() == [2] * 4
        if dist.get_rank() == 0:
            assert "passed" not in kept and not kept["cut"].is_success() and kept["cut"].exception()
            for ask in (kept["cut"].wait, kept["cut"].is_completed, kept["cut"].get_future):
                with pytest.raises(RuntimeError, match="raypar stopped this collective"):
                    ask()

    world = worlds.fresh("dp=2")
    kept = world.spawn(dict)
    assert_goes_on(world)
    world.run(slow_sum, kept)
    fails(world, stuck, kept, delay=0.1)
    world.run(check, kept)


def test_mismatches_timeouts_and_cancelling(worlds):
    def crossed(groups):
        values = [ones() for _ in groups]
        for group, value in list(zip(groups, values, strict=True))[:: 1 if dist.get_rank() else -1]:
            dist.all_reduce(value, group=group)

    def late():
        group = dist.new_group(timeout=timedelta(seconds=2))
        total(group=group)
        time.sleep(600) if dist.get_rank() else total(group=group)

    world = worlds.fresh("dp=2")
    groups = world.spawn(lambda: [dist.new_group(), dist.new_group()])
    for odd, words in (
        (lambda _: total(4 if dist.get_rank() else 1 << 20), r"(?s)disagree.*updated can no longer be trusted"),
        (lambda _: dist.all_reduce(ones(dtype=torch.int32) if dist.get_rank() else ones()), "no longer be trusted"),
        (lambda _: dist.get_rank() or (dist.all_reduce(ones(), async_op=True) and None), "returned without it"),
        (crossed, "wait for each other"),
    ):
        world.run(lambda groups: [total(group=each) for each in (*groups, None)], groups)
        with pytest.raises(raypar.CollectiveMismatch, match=words):
            world.run(odd, groups)
    with pytest.raises(raypar.RankTimeout, match=r"Rank 1 .* is late"):
        world.run(late)
    assert_goes_on(world)
    future = world.submit(lambda: time.sleep(600) if dist.get_rank() else total())
    eventually(lambda: ".item()" in world.stacks()[0])
    assert future.cancel()
    with pytest.warns(RuntimeWarning, match="last call was cancelled. NCCL operations were cut short on rank 0"):
        assert_goes_on(world)


class Graphed:
    def capture(self, kind=None, seconds=0.0):
        self.value, self.graph = ones(), (kind or torch.cuda.CUDAGraph)()
        total()
        with torch.cuda.graph(self.graph):
            dist.all_reduce(self.value)
            time.sleep(seconds)  # The coordinator looks at the rank meanwhile.

    def replay(self):
        self.graph.replay()
        return self.value[0].item()


def test_a_cuda_graph_is_released_and_the_ranks_go_on(worlds):
    world = worlds.fresh("dp=2")
    graphed = world.spawn(Graphed)
    graphed.capture(seconds=1.0)
    assert (graphed.replay(), graphed.replay()) == ([2, 2], [4, 4])
    assert "the rest of the graph ran on garbage" in fails(world, Graphed.replay, graphed)
    with pytest.raises(raypar.RankError, match="Capture it again"):
        graphed.replay()
    graphed.capture()
    assert graphed.replay() == [2, 2]


def test_an_abort_that_never_ends_costs_the_rank_and_the_caller_gets_the_first_cause(worlds):
    def hide_a_graph(graphed):
        graphed.capture()
        if dist.get_rank() == 0:
            raypar.comm.cuda.graphs._graphs.clear()  # As if another library had captured it.

    world = worlds.fresh("dp=2", collective_timeout=5)
    world.run(hide_a_graph, graphed := world.spawn(Graphed))
    with pytest.raises(raypar.RankError, match=r"(?s)Rank 1 .*ZeroDivisionError.*Rank 0 .* was lost: NCCL's abort did"):
        world.run(lambda: 1 / 0 if dist.get_rank() else total())
    with pytest.raises(raypar.RankDied, match=r"(?s)Rank 0 .* was lost.*first cause: Rank 1 .*ZeroDivisionError"):
        graphed.replay()
    eventually(lambda: not is_running(world.ranks[0].pid))


def test_out_of_memory_is_survived_and_a_sticky_error_or_a_kill_is_reported(worlds):
    def assertion():
        if dist.get_rank():
            torch._assert_async(ones(1) < 0)
            torch.cuda.synchronize()
        return total()

    world = worlds.fresh("dp=2")
    assert_goes_on(world)
    with pytest.raises(raypar.RankError, match=r"Rank 1 .*(out of|allocate) memory"):
        world.run(lambda: total(2**42 if dist.get_rank() else 4))
    assert_goes_on(world)
    with pytest.raises(raypar.RankError, match=r"(?s)Rank 1 .*device-side assert.*Rank 1 .* was lost"):
        world.run(assertion)
    world.restart()
    assert_goes_on(world)
    with pytest.raises(raypar.RankDied, match=r"Rank 1 .* killed"):
        world.run(lambda: os.kill(os.getpid(), signal.SIGKILL) if dist.get_rank() else total())


@on_gpus_or_long
def test_a_failure_in_one_world_reaches_the_other_end_of_a_link(worlds, local_ray):
    def across():
        return total(group=raypar.current().link("weights"))

    if GPUS:
        worlds.close()
    with contextlib.ExitStack() as stack:
        a, b = (stack.enter_context(raypar.launch("dp=1", **options_for(2))) for _ in range(2))
        raypar.connect(a, b, "weights")
        for _ in range(2):
            waiting = a.submit(across)
            assert (b.run(across), waiting.result(60)) == ([2], [2])
            waiting = a.submit(across)
            with pytest.raises(raypar.RankError, match="ZeroDivisionError"):
                b.run(lambda: time.sleep(0.5) or 1 / 0)
            assert "On link 'weights'" in str(waiting.exception(60))
