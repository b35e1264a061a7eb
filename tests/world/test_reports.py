"""What ranks report reaches the caller once, and while the call still runs."""

import os
import signal
import xml.etree.ElementTree

import pytest
import torch
import torch.distributed as dist

import raypar
from tests.helpers import eventually


def test_reports_come_during_the_call_once_for_all_ranks_that_agree(world, tmp_path):
    def run():
        me = raypar.current()
        for step in (1, 2, 2):
            raypar.report(step=step, loss=torch.tensor(0.5, device=me.device))
        raypar.report(replica=me.coords.dp)
        if me.rank == 3:
            raypar.report({"<b>&": float("nan")}, note="last")
        eventually((tmp_path / "seen").exists)

    world.reports.clear()
    running = world.submit(run)
    eventually(lambda: len(world.reports) == 6)
    (tmp_path / "seen").touch()
    running.result()
    assert [each for each in world.reports if "loss" in each] == [{"step": step, "loss": 0.5} for step in (1, 2, 2)]
    assert sorted(each["replica"] for each in world.reports if "replica" in each) == [0, 1]
    assert [each.rank for each in world.reports if "note" in each] == [3] and len(world.reports) == 6
    assert len(xml.etree.ElementTree.fromstring(world.reports._repr_svg_()).findall("{*}polyline")) == 3
    with pytest.raises(raypar.RankError, match=r"losses is a Tensor of shape \[2\]"):
        world.run(lambda: raypar.report(losses=torch.ones(2)))


def test_neither_a_replay_nor_a_call_that_runs_again_reports_twice(local_ray, tmp_path):
    @raypar.stateful(every=100)
    class Stepper:
        def __init__(self):
            self.steps = 0

        def step(self):
            self.steps += 1
            raypar.report(step=self.steps, pid=os.getpid())
            if self.steps == 3 and not (tmp_path / "killed").exists():
                eventually((tmp_path / "3").exists)
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()

    with raypar.launch(
        "dp=1", on_death="replace", on_report=lambda it: (tmp_path / str(it["step"])).touch(exist_ok=False)
    ) as world:
        stepper = world.spawn(Stepper)
        for _ in range(4):
            stepper.step()
    assert [each["step"] for each in world.reports] == [1, 2, 3, 4] and len(
        {each["pid"] for each in world.reports}
    ) == 2
