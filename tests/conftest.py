import gc
import os
import signal
import sys

import pytest

from tests import loopback, standin
from tests.tiers import long, pytest_addoption, pytest_collection_modifyitems  # noqa: F401

loopback.confine()
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would tell the hub of each trainer that is made.
# These can be imported only on the simulated device.
collect_ignore_glob = ["standin/[!t]*", "standin/torch_nccl.py", "scale/[mpr]*"]


class Shared:
    """One Ray and one tp=2,dp=2 world for all tests, started again only after a test has ended them.

    Launches take the defaults that users get. So it is Ray's having GPUs, or not, that decides their device.
    """

    world = None
    module = None  # Of the last test that had the world.
    with_gpus = standin.is_installed()

    def ray(self):
        import ray

        from raypar.cluster.embedded import start_embedded

        if not ray.is_initialized():
            start_embedded(resources={"token": 4}, num_gpus=None if self.with_gpus else 0)

    def get(self):
        import raypar

        self.ray()
        if self.world is None or not self.world._is_open():
            self.world = raypar.launch("tp=2,dp=2", name="shared")
        return self.world

    def stop(self):
        if self.world is not None:
            self.world.close()
        if "ray" in sys.modules:
            sys.modules["ray"].shutdown()


@pytest.fixture(scope="session")
def shared():
    shared = Shared()
    yield shared
    shared.stop()


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """Ray Tune leaves a handler of its own behind, and a shell's background jobs start with the signal ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def local_ray(shared):
    shared.ray()


@pytest.fixture
def world(shared, request):
    world = shared.get()
    if shared.module is not request.module:
        shared.module = request.module
        # Ranks collect garbage whenever an object is dropped, and would scan all that earlier tests made them import.
        world.run(lambda: (gc.collect(), gc.freeze()))
    yield world
    try:
        world.check()
    except Exception:
        world.close()  # So that one test's damage fails only that test.
        raise


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """An S3 server, whose credentials are in this process's environment."""
    from tests.storage.s3 import s3_server

    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server
