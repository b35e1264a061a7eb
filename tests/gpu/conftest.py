import signal

import pytest

from tests import standin
from tests.gpu.worlds import GPUS, Worlds

SECONDS = 120
# The most telling first.
ORDER = ("failures", "collectives", "scripts", "state", "models", "nccl", "plan", "jobs", "simulated")
collect_ignore = ["test_simulated.py"] if GPUS else []


def pytest_collection_modifyitems(items):
    places = [index for index, item in enumerate(items) if item.path.parent.name == "gpu"]
    ours = sorted((items[index] for index in places), key=lambda item: ORDER.index(item.path.stem[len("test_") :]))
    for index, item in zip(places, ours, strict=True):
        items[index] = item


@pytest.fixture(scope="package")
def worlds(shared):
    """On a Ray that has the machine's GPUs, or else simulated ones."""
    with pytest.MonkeyPatch.context() as patch:
        shared.stop()
        patch.setattr(shared, "with_gpus", True)
        patch.setenv("USE_HUB_KERNELS", "0")  # transformers would download them.
        for name, value in {}.items() if GPUS or standin.is_installed() else standin.environment().items():
            patch.setenv(name, value)
        worlds = Worlds(shared)
        yield worlds
        worlds.close()
        shared.stop()


@pytest.fixture(autouse=True)
def time_limit(worlds):
    """A GPU machine may have no pytest-timeout. A hang ends the test and its processes, and the next test goes on."""

    def expire(*_):
        worlds.close()
        pytest.fail(f"It took more than {SECONDS} s.")

    if GPUS:
        signal.signal(signal.SIGALRM, expire)
        signal.alarm(SECONDS)
    yield
    if GPUS:
        signal.alarm(0)
