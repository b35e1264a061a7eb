import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import raypar
from tests import standin

DEVICE = "cuda" if standin.is_installed() else "cpu"  # That of the shared Ray's worlds.
ROOT = Path(__file__).parent.parent
SCRIPTS = ROOT / "tests" / "scripts"


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def sum_of_ranks():
    total = torch.tensor([float(dist.get_rank())], device=raypar.current().device)
    dist.all_reduce(total)
    return os.getpid(), total.item()


def assert_works(world):
    """The next collective gives the right answer, from the processes that the world lists."""
    size = world.layout.world_size
    assert world.run(sum_of_ranks) == [(rank.pid, size * (size - 1) / 2) for rank in world.ranks]


def another_caller(world):
    """The same world with a session of its own, as in another process."""
    from raypar.world.coordinator_client import CoordinatorClient
    from raypar.world.session import Session

    own = world._session
    return type(world)(Session(CoordinatorClient(own.options, own.client.coordinator), own.infos), own.shape.layout)


def connections(world):
    """This process's direct connections, by rank."""
    return {rank: each.connection for rank, each in world._session.transactions._runner._state.channel._direct.items()}


def coordinator_pid(world):
    import ray

    return ray.get(world._session.client.coordinator.__ray_call__.remote(lambda _: os.getpid()))


def this_ray():
    """The environment in which a subprocess joins the tests' Ray."""
    import ray

    return {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}


def python(*args, seconds=200, **options):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=seconds, **options)


def cli(*args, **options):
    return python("-m", "raypar", *args, **options)


TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
    "127.0.0.1:0",
    "--local-addr",
    "127.0.0.1",
)


def without_ray(size):
    env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONWARNINGS": "ignore"}
    return python(*TORCHRUN, "--nproc-per-node", size, SCRIPTS / "without_ray.py", env=env, seconds=280)


def beyond_the_sample(*values):
    """A case of a sweep that only `make test-long` runs."""
    return pytest.param(*values, marks=pytest.mark.long)
