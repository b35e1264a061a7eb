"""Two worlds side by side, and one world from two jobs."""

import os
import time

import numpy as np
import psutil
import pytest
import ray
import torch
import torch.distributed as dist

import raypar
from tests.helpers import another_caller, assert_works, python, this_ray


@pytest.fixture(scope="module")
def other(shared):
    shared.ray()
    with raypar.launch("dp=2", name="other", seed=3, resources={"token": 1}) as world:
        yield world


def over_link(count=3):
    link = raypar.current().link("weights")
    total, first = torch.full((count,), float(dist.get_rank(link))), torch.tensor([dist.get_rank(link) + 100])
    dist.all_reduce(total, group=link)
    dist.broadcast(first, 5, link)
    if link.rank() in (0, 4):
        (dist.recv if link.rank() else dist.send)(total, 4 - link.rank(), link)
    return link.rank(), total[0].item(), first.item()


def both(world, other, *args):
    future = world.submit(over_link)
    return other.run(over_link, *args) + future.result(60)


def test_a_link_joins_two_worlds_and_survives_errors_on_either_side(world, other):
    expected = [(rank, 15, 105) for rank in (4, 5, 0, 1, 2, 3)]
    with pytest.raises(raypar.RankError, match=r"raypar\.connect"):
        other.run(over_link)
    for _ in range(2):
        raypar.connect(world, other, "weights")
        assert both(world, other) == expected
    for failing, waiting in ((world, other), (other, world)):
        future = waiting.submit(over_link)
        with pytest.raises(raypar.RankError, match="ZeroDivisionError"):
            failing.run(lambda: over_link() if dist.get_rank() else time.sleep(0.5) or 1 / 0)
        assert "On link 'weights'" in str(future.exception(60))
        assert both(world, other) == expected
        with pytest.raises(raypar.RankError):
            failing.run(lambda: 1 / 0)  # While the other world is idle.
        assert both(world, other) == expected
    future = world.submit(over_link)
    with pytest.raises(raypar.CollectiveMismatch, match=r"two worlds(?s:.*)float32\[4\]"):
        other.run(over_link, 4)
    assert isinstance(future.exception(60), raypar.RayparError)
    assert both(world, other) == expected
    assert_works(world)


def test_refs_pass_results_between_worlds_without_the_caller_reading_them(world, other, monkeypatch):
    fetched, get = [], ray.get
    monkeypatch.setattr(ray, "get", lambda refs, **options: fetched.append(refs) or get(refs, **options))
    future = other.submit(lambda: torch.full((10**6,), dist.get_rank() + 1))
    refs = future.refs()
    assert world.run(lambda tensor: tensor.add_(1).sum().item(), raypar.per_rank(refs * 2)) == [2e6, 3e6] * 2
    assert not any(each in refs for each in fetched if isinstance(each, ray.ObjectRef))
    assert [each.sum() for each in future.result()] == [1e6, 2e6]
    assert ray.get(other.submit(raypar.split(lambda rows: rows), [1, 2, 3]).refs()) == [[1, 2], [3]]


def test_another_job_attaches_and_shares_published_objects(other):
    other.publish("log", other.spawn(list))
    code = """if True:
        import raypar
        world = raypar.attach("other")
        for index in range(20):
            world.get("log").append(("guest", index))
        print("RESULT", world.layout, len(world.ranks))
    """
    done = python("-c", code, env=this_ray())
    assert "RESULT dp=2 2" in done.stdout, done.stderr
    assert other.get("log").copy() == [[("guest", index) for index in range(20)]] * 2
    with pytest.raises(raypar.UsageError, match="Did you mean 'log'"):
        other.get("logs")


@pytest.mark.long
def test_a_detached_world_builds_its_objects_again_after_their_job_is_gone(local_ray):
    code = """if True:
        import numpy, raypar
        world = raypar.launch("dp=1", name="kept", detached=True)
        world.publish("array", world.spawn(numpy.array, numpy.ones(10**6)))
    """
    assert python("-c", code, env=this_ray()).returncode == 0
    with raypar.attach("kept") as world:
        another_caller(world).restart()
        assert [rank.pid for rank in raypar.attach("kept").ranks] == world.run(os.getpid)
        assert world.get("array").sum() == [1e6]


def test_a_seed_makes_ranks_alike(other):
    assert other.run(lambda: (torch.initial_seed(), np.random.get_state()[1][0])) == [(3, 3)] * 2


def test_the_coordinator_has_no_torch_and_everything_listens_on_loopback(other):
    assert not ray.get(
        other._session.client.coordinator.__ray_call__.remote(lambda _: "torch" in __import__("sys").modules)
    )
    assert_works(other)
    processes = [each for each in psutil.Process().children(recursive=True) if each.is_running()]
    assert {rank.pid for rank in other.ranks} < {each.pid for each in processes}
    pids = {each.pid for each in processes}
    listening = {each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN" and each.pid in pids}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}


@pytest.mark.launches
def test_an_embedded_ray_needs_no_settings_to_stay_on_loopback():
    code = """if True:
        import concurrent.futures, time, psutil, raypar, torch, torch.distributed as dist
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # It outlives the thread that launched it, too.
            world = pool.submit(raypar.launch, "dp=1").result()
        time.sleep(1)
        with world:
            world.run(lambda: dist.reduce(torch.ones(1), 0))
            everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
            print({c.laddr.ip.split(":")[-1] for p in everyone for c in p.net_connections() if c.status == "LISTEN"})
            print([p for p in everyone[1:] if "dashboard.py" in " ".join(p.cmdline())])
    """
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME")
    }
    done = python("-c", code, env={**env, "RAY_ADDRESS": "local"})
    assert done.stdout.splitlines()[-2:] == ["{'127.0.0.1'}", "[]"], done.stderr
