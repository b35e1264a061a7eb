"""Moving a package must not silently change which frames are shown, skipped or left uninterrupted."""

import importlib
import json
import runpy

import pytest

from raypar.util.sources import Origin, origin_of


@pytest.mark.parametrize(
    ("module", "origin"),
    [
        ("raypar.worker.executor", Origin.WORKER),
        ("raypar.comm.cpu.shared_memory", Origin.COMM),
        ("raypar.ipc.doorbells", Origin.COMM),
        ("raypar.layout.model", Origin.OTHER_RAYPAR),
        ("torch.distributed", Origin.TORCH),
        ("ray.util.collective.collective", Origin.RAY),
        ("pytest", Origin.LIBRARY),
        ("tests.helpers", Origin.USER),
    ],
)
def test_a_module_has_its_origin(module, origin):
    assert origin_of(importlib.import_module(module).__file__) is origin


def test_pythons_own_frames_and_a_cell():
    functions = (json.loads, importlib._bootstrap._find_and_load, runpy.run_path)
    assert [origin_of(each.__code__.co_filename) for each in functions] == [Origin.PYTHON, Origin.IMPORT, Origin.RUNPY]
    assert origin_of("<cell In[3]>") is origin_of("/home/raypar/worker/train.py") is Origin.USER
