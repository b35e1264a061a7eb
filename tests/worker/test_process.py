"""A rank is an ordinary Python process."""

import gzip
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import raypar
from raypar.cluster.environment import environment_for
from raypar.errors import pickle_exception, unpickle_exception
from raypar.world.launch import options_for
from tests.helpers import SCRIPTS, eventually, python, this_ray


def test_which_variables_reach_the_ranks(monkeypatch):
    own = {"HF_HOME": "/models", "HF_TOKEN": "secret", "NCCL_DEBUG": "INFO", "TORCH_LOGS": "dynamo"}
    monkeypatch.setattr(os, "environ", own | {"CUDA_VISIBLE_DEVICES": "0", "NCCL_SOCKET_IFNAME": "a", "HOME": "/"})
    assert environment_for(None, None, shares_files=True) == own
    chosen = environment_for({"HF_TOKEN": "other"}, {"env_vars": {"NCCL_DEBUG": "WARN"}}, shares_files=False)
    assert chosen == {"HF_TOKEN": "other", "TORCH_LOGS": "dynamo"}
    assert "secret" not in repr(options_for(raypar.Layout()))
    for bad in ({"A": 1}, {"A=secret": ""}, {"RANK": "secret"}, {"LD_PRELOAD": "secret"}, ["A=secret"]):
        with pytest.raises(raypar.UsageError) as caught:
            environment_for(bad, None, shares_files=True)
        assert "secret" not in str(caught.value)


def test_a_script_has_its_settings_its_children_and_a_clean_exit(local_ray, tmp_path):
    env = {**this_ray(), "HF_TOKEN": "secret"}
    done = python("ordinary.py", "--out", tmp_path, cwd=SCRIPTS, env=env)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["[rank 0] at exit"] and "secret" not in done.stderr
    assert (tmp_path / "log.csv").read_text() == "step\nfinalised\n" and (tmp_path / "thread").exists()
    assert gzip.decompress((tmp_path / "global.gz").read_bytes()) == b"kept"


def test_sigterm_reaches_the_script_and_gives_it_time(local_ray, tmp_path):
    command = [sys.executable, "-m", "raypar", "run", "--layout", "dp=2", "preempted.py", tmp_path]
    with subprocess.Popen(command, cwd=SCRIPTS, env=this_ray(), stderr=subprocess.PIPE, text=True) as job:
        try:
            eventually(lambda: job.poll() is not None or len(list(tmp_path.glob("ready-*"))) == 2, 120)
        finally:
            job.send_signal(signal.SIGTERM)
        assert job.wait(60) == 143, job.stderr.read()
    assert (tmp_path / "saved").read_text() == "[0, 1, 4]"


def modes():
    weight = torch.ones(1, 1)
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), weight.dtype, weight.device.type


def test_a_failed_call_leaves_no_mode_behind_even_on_ranks_where_it_returned(world):
    def change(fail):
        torch.set_grad_enabled(False)
        torch.autocast("cpu").__enter__()
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        if dist.get_rank() == 1:
            time.sleep(0.2)
            raise ValueError("late")

    with pytest.raises(raypar.RankError, match="late"):
        world.run(change, True)
    assert world.run(modes) == [(True, False, torch.float32, "cpu")] * 4
    world.run(torch.set_default_dtype, torch.float64)
    try:
        with pytest.raises(raypar.RankError):
            world.run(lambda: 1 / 0)
        assert world.run(modes) == [(True, False, torch.float64, "cpu")] * 4
    finally:
        world.run(torch.set_default_dtype, torch.float32)


class SlowOptimizer(torch.optim.Optimizer):
    def __init__(self):
        super().__init__([torch.zeros(()) for _ in range(10)], {})

    def step(self, began):
        began.touch()
        for each in self.param_groups[0]["params"]:
            time.sleep(0.1)
            each.add_(1)

    def steps(self, began):
        self.step(began / str(dist.get_rank()))
        time.sleep(600)

    def weights(self):
        return [int(each) for each in self.param_groups[0]["params"]]


def test_an_interrupt_waits_for_the_optimizers_step(world, tmp_path):
    optimizer = world.spawn(SlowOptimizer)
    running = optimizer.steps.submit(tmp_path)
    eventually(lambda: len(list(tmp_path.iterdir())) == 4)
    running.cancel()
    assert optimizer.weights() == [[1] * 10] * 4


class Refused(Exception):
    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status = status


def test_an_exception_with_a_constructor_of_its_own_travels():
    error = unpickle_exception(pickle_exception(Refused(status=404)))
    assert (type(error), error.status, str(error)) == (Refused, 404, "status 404")
