import os

import pytest

from tests import standin
from tests.helpers import ROOT, python


@pytest.mark.launches
def test_the_simulated_device_is_as_strict_as_it_says():
    """The rules need a process that was started on it."""
    done = python("-m", "pytest", standin.HERE / "rules.py", cwd=ROOT, env=os.environ | standin.environment())
    assert done.returncode == 0, done.stdout + done.stderr
