"""Launch to first collective, memory, `with_layout` and recovery, on a running Ray."""

import itertools
import os
import socket
import tempfile
import time

import psutil
import ray

import raypar
from tests.bench.common import Result, timed

ROUNDS = 7


def _remote_code():
    """Defined in here so that it travels by value, and no worker pays for this module's imports."""

    def first_collective():
        import torch
        import torch.distributed as dist

        dist.all_reduce(torch.ones(1))
        return os.getpid()

    class Bare:
        def start(self, rank, size, port):
            import torch.distributed as dist

            dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
            return first_collective()

    def fail():
        import torch.distributed as dist

        dist.barrier()
        if dist.get_rank() == 1:
            raise ValueError(time.time())
        dist.barrier()

    return first_collective, Bare, fail


first_collective, Bare, fail = _remote_code()


def _mebibytes(pids):
    return [psutil.Process(pid).memory_info().rss / 2**20 for pid in pids]


def _bare(size):
    started = time.perf_counter()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    factory = ray.remote(num_cpus=0)(Bare)
    actors = [factory.remote() for _ in range(size)]
    pids = ray.get([actor.start.remote(rank, size, port) for rank, actor in enumerate(actors)])
    outcome = time.perf_counter() - started, _mebibytes(pids)
    for actor in actors:
        ray.kill(actor)
    return outcome


def _ours(size):
    started = time.perf_counter()
    with raypar.launch(f"dp={size}", device="cpu") as world:
        pids = world.run(first_collective)
        return time.perf_counter() - started, _mebibytes(pids)


def _train(size):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    with tempfile.TemporaryDirectory() as folder:
        scaling = ScalingConfig(num_workers=size, resources_per_worker={"CPU": 0.1})
        return timed(
            TorchTrainer(lambda: None, scaling_config=scaling, run_config=RunConfig(storage_path=folder)).fit
        ), []


def measure():
    for size in (2, 4):
        seconds, memory = {}, {}
        for round, way in itertools.product(range(ROUNDS), (_ours, _bare, _train)):
            if way is not _train or round < 2:
                time.sleep(1.5)  # The last round's processes are still ending.
                took, sizes = way(size)
                seconds.setdefault(way, []).append(took)
                memory.setdefault(way, []).extend(sizes)
        name = f"launch to first collective, {size} ranks"
        yield Result(name, seconds[_ours], "bare Ray actors", seconds[_bare], at_most=1.15)
        yield Result(name, seconds[_ours], "`TorchTrainer.fit`", seconds[_train], at_least=3)
    yield Result("memory per rank", memory[_ours], "bare Ray actor", memory[_bare], at_most=1.1, unit="MiB")
    yield from _on_a_running_world(seconds[_ours])


def _on_a_running_world(launches):
    def use_groups():
        import torch
        import torch.distributed as dist

        me = raypar.current()
        for axis in ("tp", "cp", "dp", "pp"):
            if getattr(me.layout, axis) > 1:
                dist.all_reduce(torch.ones(1), group=me.group(axis))

    with raypar.launch("dp=4", device="cpu") as world:
        world.run(use_groups)
        layouts = ("tp=2,dp=2", "cp=2,pp=2", "tp=4", "pp=4", "tp=2,cp=2,order=cp-tp")
        views = [timed(lambda layout=layout: world.with_layout(layout).run(use_groups)) for layout in layouts]
        yield Result("`with_layout` to first collectives, 4 ranks", views, "a launch", launches, at_least=15)
        told, recovered = [], []
        for _ in range(100):
            try:
                world.run(fail)
            except raypar.RankError as error:
                (raised,) = error.__cause__.args
                told.append(time.time() - raised)
                world.run(first_collective)
                recovered.append(time.time() - raised)
        yield Result("a rank's error to the caller, 4 ranks", told, "the limit", [1.0], at_most=1)
        yield Result("a rank's error to the next collective, 4 ranks", recovered, "a launch", launches, at_least=20)
