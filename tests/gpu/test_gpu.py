"""The conformance and recovery suites on NCCL and CuPy, on every GPU of this machine."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

import raypar
from tests import conformance
from tests.helpers import without_ray
from tests.models import Trainer, train_and_compare

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="torch finds no GPU on this machine")


def test_durable_nccl_groups_without_ray():
    done = without_ray(GPUS)
    print(done.stdout)
    assert done.stdout.count("PASSED False") == GPUS, done.stderr


@pytest.fixture(scope="module", params=["torch", "ray"])
def world(request):
    for needed in ["ray", *["cupy"] * (request.param == "ray")]:
        pytest.importorskip(needed)
    with raypar.launch(f"dp={GPUS}", device="cuda", collectives=request.param) as world:
        yield world


def on_gpu(count=4):
    return torch.ones(count, device=raypar.current().device)


def total(count=4):
    dist.all_reduce(value := on_gpu(count))
    return value[0].item()


@pytest.mark.parametrize("name", conformance.CHECKS)
def test_conformance_before_and_after_an_error(world, name):
    groups = world.spawn(conformance.Groups)
    before = groups.run(name)
    with pytest.raises(raypar.RankError, match="ZeroDivisionError"):
        world.run(lambda: total() if dist.get_rank() else 1 / 0)
    assert groups.run(name) == before


def test_ray_group_on_cupy(world):
    if not importlib.util.find_spec("cupy"):
        pytest.skip("CuPy is not installed")
    assert world.run(conformance.ray_collective, ("dp",)) == [GPUS] * GPUS


def test_every_thread_is_bound_and_results_come_back_on_the_cpu(world):
    def in_a_thread():
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.cuda.current_device).result(), on_gpu()

    assert [(index, value.device.type) for index, value in world.run(in_a_thread)] == [(r, "cpu") for r in range(GPUS)]


@pytest.mark.skipif(8 % max(GPUS, 1), reason="the batch has 8 rows")
@pytest.mark.parametrize("style", ["ddp", "fsdp"])
def test_training_goes_on_after_an_error(world, style):
    trainer = world.spawn(Trainer, style)
    with pytest.raises(raypar.RankError, match="injected"):
        trainer.backward(0, GPUS - 1)
    train_and_compare(trainer, Trainer(), range(2), size=GPUS)


def test_out_of_memory_keeps_the_world(world):
    with pytest.raises(raypar.RankError, match="OutOfMemoryError"):
        world.run(lambda: total(2**42 if dist.get_rank() == 0 else 4))
    assert world.run(total) == [GPUS] * GPUS


@pytest.mark.skipif(GPUS < 2, reason="a mismatch needs two GPUs")
@pytest.mark.parametrize("odd", [lambda: None, lambda: total(2**20), lambda: dist.broadcast(on_gpu(), 0)])
def test_mismatches(world, odd):
    with pytest.raises(raypar.CollectiveMismatch):
        world.run(lambda: total() if dist.get_rank() else odd())
    assert world.run(total) == [GPUS] * GPUS
