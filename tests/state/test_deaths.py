"""Worlds that replace their dead. The oracle is the same run with no fault."""

import ctypes
import gc
import os
import signal
import time

import pytest
import ray
import torch
import torch.distributed as dist

import raypar
from raypar.cluster import snapshot_store_names
from raypar.comm.fabric import Fabric
from tests.helpers import (
    another_caller,
    assert_works,
    beyond_the_sample,
    cli,
    coordinator_pid,
    eventually,
    this_ray,
)
from tests.state.test_transactions import Counter, fail
from tests.state.training import Trainer, assert_same_bits, losses, unbroken


@pytest.fixture(scope="module")
def pair(shared):
    shared.ray()
    with raypar.launch("tp=2", name="healing", on_death="replace", spares=1, collective_timeout=20) as world:
        yield world


def pids(world):
    return [each.pid for each in world.ranks]


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def train_through(world, faults, *blows):
    """Each blow is a list of faults, which go off within six steps."""
    expected, weights = unbroken(world, faults, 6 * len(blows) + 1)
    trainer = world.spawn(Trainer, faults)
    found = losses(trainer, [0])
    for index, blow in enumerate(blows):
        before = pids(world)
        for fault in blow:
            faults.arm(*fault)
        found += losses(trainer, range(6 * index + 1, 6 * index + 7))
        assert faults.are_spent()
        replaced = {rank for rank, (old, new) in enumerate(zip(before, pids(world), strict=True)) if old != new}
        assert replaced == {fault[1] for fault in blow}
    assert_same_bits((found, trainer.weights()), (expected, weights))


def test_a_dead_rank_costs_one_call(pair, faults):
    unmarked = pair.spawn(list)
    pair.with_layout("dp=2").run(lambda: raypar.current().generator("dp").seed())  # The new rank has no such view.
    began = time.time()
    train_through(pair, faults, [("step", 0)])
    death, replacement = pair.events[-2:]
    assert (death.kind, death.ranks, replacement.kind, replacement.ranks) == ("death", (0,), "replacement", (0,))
    assert began < death.time < replacement.time < time.time() and "SIGKILL" in death.description
    assert "deaths" in pair._repr_svg_()
    with pytest.raises(raypar.RankDied, match="list is gone, since it is not marked"):
        unmarked.copy()
    assert_works(pair)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "tp=2,dp=2"])
def test_kills_at_every_point(local_ray, faults, layout):
    with raypar.launch(layout, on_death="replace", spares=1) as world:
        last = world.layout.world_size - 1
        train_through(
            world,
            faults,
            [("forward", last)],
            [("backward", 0, "crash")],
            [("step", last)],
            [("snapshot", 0)],
            [("step", 0), ("replay", last)],
            [("step", last), ("constructor", 0)],
            [("step", 0), ("step", 1)],
        )


@pytest.mark.filterwarnings("ignore::raypar.SlowRankWarning")
@pytest.mark.parametrize(
    ("fault", "words"), [("fork and kill", "forked child"), beyond_the_sample("freeze", "no sign of life")]
)
def test_a_rank_that_does_not_plainly_die(pair, faults, fault, words):
    began = time.monotonic()
    train_through(pair, faults, [("backward", 1, fault)])
    assert time.monotonic() - began < 55 and words in pair.events[-2].description  # The child lives for 60 s.


@pytest.mark.long
def test_a_call_that_always_kills_is_raised_and_others_do_not_run_again(pair, tmp_path):
    def die(*_):
        if dist.get_rank():
            with open(tmp_path / "runs", "a") as file:
                file.write("x")
            kill(os.getpid())

    counter = pair.spawn(Counter)
    counter.add(3)
    with pytest.raises(raypar.RankDied) as caught:
        pair.run(lambda it: die(it.add()), counter)
    assert "twice running" in caught.value.__notes__[0] and (tmp_path / "runs").read_text() == "xx"
    with pytest.raises(raypar.RankDied, match="The world replaces the rank"):
        pair.run(die)
    assert (tmp_path / "runs").read_text() == "xxx" and counter.read() == [3, 3]
    assert "replacement: Rank 1 went to process" in cli("status", env=this_ray()).stdout


@pytest.mark.parametrize("victim", [coordinator_pid, beyond_the_sample(lambda world: pids(world)[1])])
def test_streams_and_others_handles_outlive_a_death(pair, faults, victim):
    expected = [step[0] for step in pair.spawn(Trainer, faults).train.stream(0, 6)]
    trainer, counter = pair.spawn(Trainer, faults), pair.spawn(Counter)
    pair.publish("counter", counter)
    other = another_caller(pair)
    theirs = other.get("counter")
    theirs.add(7)
    found = []
    for step in trainer.train.stream(0, 6):
        found.append(step[0])
        if len(found) == 3:
            kill(victim(pair))
    assert found == expected and theirs.add() == other.get("counter").read() == [8, 8]


@pytest.mark.long
def test_objects_that_are_built_from_one_another_are_restored_together(pair):
    @raypar.stateful("counter", "later", every=1)
    class Pointer:
        def __init__(self, counter, amounts):
            self.counter, self.later, self.amount = counter, None, amounts[0]
            counter.add(100)

        def add(self):
            return self.counter.add(self.amount), self.later.add()

    first = pair.spawn(Counter)
    pointer, second = pair.spawn(Pointer, first, pair.spawn(list, [5])), pair.spawn(Counter)
    pair.run(setattr, pointer, "later", second)
    assert pointer.add() == [(105, 1)] * 2
    kill(pids(pair)[0])
    assert pointer.add() == [(110, 2)] * 2 and (first.read(), second.read()) == ([110] * 2, [2] * 2)


def test_a_link_outlives_a_rank(pair, world):
    def total():
        dist.all_reduce(value := torch.ones(1), group=raypar.current().link("both"))
        return value.item()

    def add_over_link(counter):
        return counter.add(total())

    counter = pair.spawn(Counter)
    raypar.connect(pair, world, "both")
    for count in (6, 12):
        theirs = world.submit(total)
        assert pair.run(add_over_link, counter) == [count] * 2 and theirs.result(60) == [6] * 4
        before = pids(pair)
        kill(before[0])
        eventually(lambda before=before: pids(pair) != before, 60)
        assert counter.read() == [count] * 2  # A replay would wait for the other world.


@pytest.mark.long
def test_a_lost_snapshot_store_is_replaced_and_lost_state_is_an_error(pair):
    def kill_snapshot_store():
        (snapshot_store,) = snapshot_store_names.snapshot_stores_of(pair._session.options.identity).values()
        kill(ray.get(snapshot_store.__ray_call__.remote(lambda _: os.getpid())))
        time.sleep(1)

    counter = pair.spawn(Counter)
    counter.add()
    kill_snapshot_store()
    counter.add()
    kill(pids(pair)[0])
    assert counter.read() == [2, 2]
    kill_snapshot_store()
    kill(pids(pair)[1])
    with pytest.raises(raypar.RankDied, match="Nothing is left to restore Counter from"):
        counter.read()
    assert pair.spawn(Counter).add() == [1, 1]


def test_a_snapshot_store_does_not_grow_with_each_copy_of_the_record(pair):
    def allocated(_):
        class Counts(ctypes.Structure):
            _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))

        (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Counts
        return mallinfo().in_use

    counter, sizes = pair.spawn(Counter), []
    (snapshot_store,) = snapshot_store_names.snapshot_stores_of(pair._session.options.identity).values()
    for copies in (100, 400):
        for _ in range(copies):
            pair._session.client.forget("no such key")
        counter.add()
        sizes.append(ray.get(snapshot_store.__ray_call__.remote(allocated)))
    assert sizes[1] - sizes[0] < 400 * 2048


@pytest.mark.long
def test_a_survivors_old_groups_neither_pile_up_nor_are_used(local_ray):
    def work():
        from torch.distributed.nn import functional

        model = torch.nn.Linear(4, 4)
        optimizer = raypar.nn.optimizer(torch.optim.SGD, model, lr=0.1)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        gc.collect()
        fabrics = sum(type(each) is Fabric for each in gc.get_objects())
        return functional.all_reduce(torch.ones(1)).item(), fabrics

    with raypar.launch("dp=2", on_death="replace") as world:
        found = []
        for deaths in (1, 2):
            world.run(work)
            kill(pids(world)[1])
            eventually(lambda deaths=deaths: len(world.events) == 2 * deaths)
            found.append(world.run(work))
        assert found[0] == found[1] and found[0][0][0] == 2


def test_restart_gives_the_state_back_and_close_leaves_nothing(local_ray):
    with raypar.launch("dp=3") as world:
        identity = world._session.options.identity
        counter, plain = world.spawn(Counter), world.spawn(list, "a")
        for count, victim in enumerate((pids(world)[1], coordinator_pid(world)), 1):
            counter.add()
            fail(counter)
            kill(victim)
            with pytest.raises(raypar.RankDied):
                counter.add()
            world.restart()
            assert counter.read() == [count] * 3 and plain.copy() == [["a"]] * 3
    eventually(lambda: not snapshot_store_names.snapshot_stores_of(identity))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"on_death": "replce"}, "Did you mean 'replace'"),
        ({"spares": 1}, "only with on_death"),
        ({"on_death": "replace", "spares": -1}, "0 or more"),
        ({"on_death": "replace", "recover": False}, "Leave recover=False out"),
        ({"on_death": "replace", "min_dp": 2}, "on_death='shrink'"),
        ({"on_death": "shrink", "min_dp": 3}, "has only dp=2"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, words):
    with pytest.raises(raypar.UsageError, match=words):
        raypar.launch("dp=2", **options)
