"""Processes that die, freeze or are late."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
import warnings

import pytest
import ray
import torch
import torch.distributed as dist
from ray.util.placement_group import placement_group_table

import raypar
from raypar.world.discovery import names
from tests.helpers import (
    SCRIPTS,
    assert_works,
    beyond_the_sample,
    cli,
    coordinator_pid,
    eventually,
    is_running,
    this_ray,
)
from tests.models import Trainer, train_and_compare


@pytest.fixture(scope="module")
def pair(shared):
    shared.ray()
    with raypar.launch("dp=2", collective_timeout=8, name="pair") as world:
        yield world


def held_groups(name):
    return [
        each for each in placement_group_table().values() if f":{name}:" in each["name"] and each["state"] != "REMOVED"
    ]


def assert_nothing_is_left(name, pids):
    eventually(lambda: not any(map(is_running, pids)) and name not in names() and not held_groups(name))


def on_rank_1(action):
    return lambda: action() if dist.get_rank() == 1 else dist.barrier()


def test_a_slow_rank_gets_a_warning_and_a_late_one_a_timeout(pair):
    with pytest.warns(raypar.SlowRankWarning, match=r"Rank 0 has waited \d s in barrier\(\) .* for rank 1") as told:
        pair.run(on_rank_1(lambda: time.sleep(5) or dist.barrier()))
    assert len(told) == 1
    with pytest.warns(raypar.SlowRankWarning), pytest.raises(raypar.RankTimeout, match="collective_timeout") as caught:
        pair.run(
            lambda: time.sleep(600) if dist.get_rank() else dist.barrier(dist.new_group(use_local_synchronization=True))
        )
    assert (caught.value.rank, caught.value.missing) == (1, [1]) and "time.sleep(600)" in caught.value.stacks[1]
    assert_works(pair)
    with warnings.catch_warnings():
        warnings.simplefilter("error", raypar.SlowRankWarning)
        pair.run(lambda: time.sleep(9 * dist.get_rank()))  # Nobody waits in a collective, so this is not late.


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        beyond_the_sample(lambda: ctypes.string_at(0), "Segmentation fault"),
    ],
)
def test_a_killed_rank_is_named_and_restart_builds_the_objects_again(pair, action, words):
    class Holder:
        def __init__(self, inner, own):
            self.inner, self.own = inner, own

        def read(self):
            return self.inner, self.own.sum().item(), raypar.current().layout.tp

    trainer, view = pair.spawn(Trainer, "ddp"), pair.with_layout("tp=2")
    holder = view.spawn(Holder, pair.spawn(list, "ab"), raypar.per_rank([torch.ones(10**5), torch.ones(2)]))
    stream, before = pair.stream(iter, range(5)), [rank.pid for rank in pair.ranks]
    next(stream)
    with pytest.raises(raypar.RankDied, match="restart") as caught:
        pair.run(on_rank_1(lambda: print("last words") or action()))
    assert (caught.value.rank, caught.value.node) == (1, "127.0.0.1")
    assert words in caught.value.reason and "last words" in str(caught.value)
    for again in (pair.check, trainer.step):
        with pytest.raises(raypar.RankDied, match=words):
            again()
    pair.restart()
    assert_works(view)
    assert not any(map(is_running, before)) and len(held_groups("pair")) == 1
    assert holder.read() == [(["a", "b"], 10**5, 2), (["a", "b"], 2, 2)]
    train_and_compare(trainer, Trainer(), range(1), size=2)
    with pytest.raises(raypar.RankError, match="a restart ended it"):
        next(stream)


def test_a_death_while_idle_and_then_the_coordinators(pair):
    kept = pair.spawn(list, "a")
    pair.publish("kept", kept)

    @ray.remote(num_cpus=0)
    class Client:
        def __init__(self, kept):
            self.kept = kept

        def read(self):
            return self.kept.copy()

    client = Client.remote(kept)
    assert ray.get(client.read.remote()) == [["a"]] * 2
    pids = [rank.pid for rank in pair.ranks]
    os.kill(pids[0], signal.SIGKILL)
    with pytest.raises(raypar.RankDied, match="Rank 0"):
        eventually(pair.check)
    assert "broken" in cli("status", env=this_ray()).stdout
    os.kill(coordinator_pid(pair), signal.SIGKILL)
    with pytest.raises(raypar.RankDied, match="coordinator"):
        pair.run(int)
    assert_nothing_is_left("pair", pids)
    pair.restart()
    assert_works(pair)
    assert kept.copy() == pair.get("kept").copy() == ray.get(client.read.remote()) == [["a"]] * 2


@pytest.mark.filterwarnings("ignore::raypar.SlowRankWarning")
def test_frozen_ranks_are_named_and_restart_and_close_still_finish(local_ray):
    def hold_the_gil():
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)

    world = raypar.launch("dp=2", name="frozen", collective_timeout=8)
    pids = [rank.pid for rank in world.ranks]
    stuck = world.submit(on_rank_1(hold_the_gil))
    with pytest.raises(raypar.RankTimeout, match=r"(?s)Rank 1 .*holds the GIL.*hold_the_gil"):
        eventually(lambda: world.check(timeout=1))
    world.restart()
    assert isinstance(stuck.exception(30), raypar.RankDied | raypar.RankTimeout)
    assert_works(world)
    pids += [rank.pid for rank in world.ranks]
    os.kill(pids[-1], signal.SIGSTOP)
    with pytest.raises(raypar.RankTimeout, match=r"(?s)Rank 1 .*SIGSTOP"):
        world.check(timeout=1)
    with pytest.raises(raypar.RankTimeout, match="Rank 1"):
        world.run(int)
    started = time.monotonic()
    world.close()
    assert time.monotonic() - started < 30
    assert_nothing_is_left("frozen", pids)


def test_close_ends_a_blocked_call_and_leaves_nothing(local_ray):
    with raypar.launch("dp=2", name="brief") as world:
        pids, handle = [rank.pid for rank in world.ranks], world.spawn(list)
        futures = [world.submit(on_rank_1(lambda: time.sleep(600))), world.submit(int)]
        eventually(lambda: "barrier" in world.stacks()[0])
        with pytest.raises(raypar.UsageError, match="raypar stop brief"):
            raypar.launch("dp=1", name="brief")
    assert not any(map(is_running, pids)) and "brief" not in names() and not held_groups("brief")
    assert [type(each.exception(30)) for each in futures] == [raypar.WorldClosed] * 2
    world.close()
    with pytest.raises(raypar.WorldClosed):
        handle.copy()


@contextlib.contextmanager
def owner(name, mode):
    command = [sys.executable, SCRIPTS / "owner.py", name, mode]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=this_ray()) as process:
        try:
            line = next(each for each in process.stdout if each[0].isdigit())  # Ray prints there of deaths too.
            yield process, [int(pid) for pid in line.split()]
        finally:
            process.kill()


@pytest.mark.parametrize("mode", ["killed", beyond_the_sample("exit"), beyond_the_sample("resumed")])
def test_a_world_ends_with_its_driver(local_ray, mode):
    with owner("owned", mode) as (process, pids):
        assert len(pids) == 2
        if mode == "exit":
            assert process.wait(60) == 0
        else:
            shown = eventually(lambda: "Idle" not in (out := cli("stacks", "owned", env=this_ray()).stdout) and out)
            assert shown.startswith("Ranks [0, 1]:\n") and shown.count("Rank") == 1
    assert_nothing_is_left("owned", pids)


def test_a_detached_world_outlives_its_driver_until_it_is_stopped(local_ray):
    with owner("lasting", "detached") as (_, pids):
        pass
    time.sleep(5)
    listed = cli("status", env=this_ray()).stdout
    assert [line.split()[:5] for line in listed.splitlines() if "lasting" in line] == [
        ["lasting", "ready", "dp=2", "2", "1"]
    ]
    assert all(map(is_running, pids))
    assert "Did you mean 'lasting'" in cli("stop", "lastin", env=this_ray()).stderr
    assert cli("stop", "lasting", env=this_ray()).returncode == 0
    assert_nothing_is_left("lasting", pids)


@pytest.mark.long
def test_a_world_ends_with_the_actor_that_launched_it(local_ray):
    @ray.remote(num_cpus=0)
    class Owner:
        def launch(self):
            self.world = raypar.launch("dp=1", name="inner")
            return self.world.run(os.getpid)

    actor = Owner.remote()
    pids = ray.get(actor.launch.remote())
    ray.kill(actor)
    assert_nothing_is_left("inner", pids)
