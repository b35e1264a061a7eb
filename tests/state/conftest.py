import gc

import pytest

from tests.state.training import Faults


@pytest.fixture(autouse=True)
def no_earlier_objects():
    """A caught error's traceback keeps a test's handles, and a world restores and resizes all its stateful objects."""
    yield
    gc.collect()


@pytest.fixture
def faults(tmp_path):
    (tmp_path / "faults").mkdir()
    return Faults(tmp_path / "faults")
