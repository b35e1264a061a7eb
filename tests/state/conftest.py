import gc

import pytest

from tests.state.training import Faults


@pytest.fixture(scope="module")
def quick_collections():
    """Scanning all that the tests have imported would take two seconds after each."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def no_earlier_objects(quick_collections):
    """A caught error's traceback keeps a test's handles, and a world restores and resizes all its stateful objects."""
    yield
    gc.collect()


@pytest.fixture
def faults(tmp_path):
    (tmp_path / "faults").mkdir()
    return Faults(tmp_path / "faults")
