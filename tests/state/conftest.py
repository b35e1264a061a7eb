import pytest

from tests.state.training import Faults


@pytest.fixture
def faults(tmp_path):
    (tmp_path / "faults").mkdir()
    return Faults(tmp_path / "faults")
