"""Sleeps stand for computing here, so that four ranks need no four cores."""

import random
import sys
import time
from xml.etree import ElementTree

import pexpect
import pytest
import torch
import torch.distributed as dist

import raypar
from raypar.comm.usage import HISTORY_SECONDS, TICKS_PER_SECOND, Usage
from raypar.nn.training import throughput
from raypar.world.stragglers import PERIODS
from tests.faults import ones
from tests.helpers import DEVICE, cli, eventually, this_ray
from tests.nn.oracle import pair, tiny
from tests.serve.tools import metric

STEP = 0.1


def work(slow, on_gpu=False):
    seconds = STEP * (1.2 if dist.get_rank() == slow else 1)
    torch.cuda._sleep(int(2e9 * seconds)) if on_gpu else time.sleep(seconds)


def steps(slow=None, count=15):
    for _ in range(count):
        work(slow)
        for axis in ("tp", "dp"):
            dist.all_reduce(total := ones(1), group=raypar.current().group(axis))
        total.item()  # A GPU's host would not wait otherwise.


class Layer(torch.nn.Linear):
    def __init__(self, slow):
        super().__init__(2, 2, device=raypar.current().device)
        self.slow = slow

    def forward(self, input):
        work(self.slow, input.is_cuda)
        return super().forward(input)


def stats_of(world, *call):
    world.run(work, None)  # The ranks import this module.
    began = time.monotonic()
    world.run(*call)
    return world.stats(time.monotonic() - began - 1 / TICKS_PER_SECOND)


def test_the_slow_rank_is_named_and_not_those_that_wait_for_it(world):
    kept = world.spawn(ones, 16 << 20)
    stats = stats_of(world, steps, 3)
    del kept
    assert stats.slow == [3] and 0.1 < stats.ranks[3].excess < 0.3
    # Rank 2 waits for it over tp, and passes the delay on to rank 0 over dp.
    assert stats.ranks[2].waiting["tp"] > 0.2 and stats.ranks[0].waiting["dp"] > 0.2
    assert sum(stats.ranks[3].waiting.values()) < 0.1 * stats.seconds
    assert all(each.memory > 50 << 20 and each.state == "idle" for each in stats.ranks)
    assert "Slow: rank 3." in str(stats) and "waits: dp" in str(stats)
    labels = [each.text for each in ElementTree.fromstring(stats._repr_svg_())]
    assert labels.count("slow") == 1 and "waits: tp" in labels
    time.sleep(1)
    assert world.stats(1.5).slow == [3]


def test_a_balanced_world_has_no_slow_rank(world):
    stats = stats_of(world, steps)
    assert stats.slow == [] and stats.pipeline_idle == 0 and "No rank holds" in str(stats)
    assert all(each.computing == pytest.approx(15 * STEP, abs=0.25) for each in stats.ranks)


@pytest.mark.parametrize("layout, slow", [("pp=4", None), ("pp=4", 2), ("pp=2,dp=2", 1)])
def test_a_pipelines_bubble_is_idle_time_and_nobodys_fault(world, layout, slow):
    def build():
        stages = raypar.current().layout.pp
        return raypar.nn.pipeline(torch.nn.Sequential(*(Layer(slow) for _ in range(stages))), microbatches=4)

    def train(pipeline, count):
        for _ in range(count):
            pipeline.step((torch.ones(4, 2), torch.zeros(4, dtype=torch.int64)))

    view = world.with_layout(layout)
    pipeline = view.spawn(build)
    view.run(train, pipeline, 1)
    stats = stats_of(view, train, pipeline, 5)
    assert stats.slow == ([] if slow is None else [slow])
    if slow is None:
        # The bubble is (pp - 1) / (microbatches + pp - 1), or 0.43. The time of the messages adds to it.
        assert 0.4 < stats.pipeline_idle < 3 / 7 + 0.2 and "stages are idle" in str(stats)


def test_a_language_models_tokens_and_share_of_the_peak(world):
    def train():
        model = pair("qwen2", num_hidden_layers=2)[1]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(throughput, "peak_of", lambda device: 1e9)
            for _ in range(3):
                raypar.nn.pipeline(model).step({"input_ids": torch.ones(2, 8, dtype=torch.int64)})

    whole = tiny("qwen2", num_hidden_layers=2)
    time.sleep(0.5)  # So that no earlier test's steps count.
    began = time.monotonic()
    world.run(train)
    stats = world.stats(time.monotonic() - began + 0.2)
    each = 6 * whole.num_parameters(exclude_embeddings=True) + 12 * 2 * 36 * 8
    assert stats.tokens_per_second * stats.seconds == pytest.approx(3 * 2 * 2 * 8)
    assert stats.mfu == pytest.approx(stats.tokens_per_second * each / 4e9, rel=0.1)
    assert "tokens a second, at" in str(stats)


def test_ddps_waits_count(world):
    def train(model):
        for _ in range(15):
            model(ones((1, 2))).sum().backward()
            model.module.bias.grad.tolist()

    model = world.spawn(lambda: torch.nn.parallel.DistributedDataParallel(Layer(1)))
    assert stats_of(world, train, model).slow == [1]


def test_it_answers_during_a_call(world):
    running = world.submit(lambda: time.sleep(60 * (dist.get_rank() == 0)) or dist.barrier())
    try:
        stats = eventually(lambda: (it := world.stats(1)).ranks[1].waiting.get("world", 0) > 0.9 and it)
    finally:
        running.cancel()
    assert stats.slow == [0] and stats.ranks[0].state == "busy"


@pytest.mark.parametrize("seconds", [0, -1, HISTORY_SECONDS + 1, "10", float("nan")])
def test_a_window_that_the_ranks_do_not_have_is_refused(world, seconds):
    with pytest.raises(raypar.UsageError, match="300 s"):
        world.stats(seconds)


@pytest.mark.launches
def test_top_and_rays_metrics_show_it(world):
    running = world.submit(steps, 2, 1000)
    top = pexpect.spawn(sys.executable, ["-m", "raypar", "top", "shared", "--seconds", "2"], env=this_ray(), timeout=60)
    try:
        for _ in range(2):
            top.expect("Slow: rank 2")
        top.sendintr()
        top.expect(pexpect.EOF)
        assert top.wait() == 0
        assert "Slow: rank 2" in cli("top", "shared", "--seconds", 2, env=this_ray()).stdout
        eventually(lambda: metric("raypar_waiting_seconds_total", world="shared", rank="3", axis="tp"), 60)
        assert metric("raypar_computing_seconds_total", world="shared", rank="2") > 0
        assert eventually(lambda: metric("raypar_memory_bytes", world="shared", rank="2")) > (
            50 << 20 if DEVICE == "cpu" else 0
        )
    finally:
        running.cancel()
        top.close(force=True)


@pytest.mark.parametrize("seed", range(5))
def test_the_periods_add_up_to_what_was_recorded_and_old_ones_go(seed):
    dice = random.Random(seed)
    usage = Usage()
    now = start = dice.uniform(0, 1e6)
    in_calls = waiting = 0.0
    while now < start + HISTORY_SECONDS - 20:
        began = now
        usage.begin_call(now, counts=True)
        for _ in range(dice.randrange(4)):
            now += (seconds := dice.expovariate(3))
            usage.add_wait("pipeline host", now - seconds, now)
            usage.add_wait("pipeline", now - seconds / 2, now)
            waiting += seconds
            now += dice.expovariate(3)
        usage.end_call(now)
        in_calls += now - began
        now += dice.expovariate(3)
    periods = usage.periods(start - 1, now, PERIODS, [])
    assert sum(each.in_calls for each in periods) == pytest.approx(in_calls)
    assert sum(each.waiting["pp"] for each in periods) == pytest.approx(waiting)
    usage.begin_call(now, counts=True)
    usage.end_call(now + 1e6)
    assert len(usage._ticks) < 1.2 * HISTORY_SECONDS * TICKS_PER_SECOND
