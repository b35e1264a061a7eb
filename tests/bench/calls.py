"""Calls to all ranks, beside bare Ray, Ray's compiled graph and Monarch."""

import importlib.util
import json
import subprocess
import sys

import psutil
import ray
import torch
from ray.cluster_utils import Cluster
from ray.dag import InputNode, MultiOutputNode

import raypar
from tests.bench.common import Result, in_turns
from tests.helpers import ROOT


class Worker:
    def empty(self, *_):
        return None

    def echo(self, value):
        return value

    @raypar.split
    def rows(self, value):
        return value


def _actors(size, **options):
    return [ray.remote(num_cpus=0, **options)(Worker).remote() for _ in range(size)]


def _end(actors):
    for actor in actors:
        ray.kill(actor)


def _one_node(size):
    small, large = torch.ones(16), torch.ones(size * 4, 2**22 // size)
    with raypar.launch(f"dp={size}", device="cpu") as world:
        worker, actors = world.spawn(Worker), _actors(size)

        def empty():
            return worker.empty()

        ours, bare = in_turns([empty, lambda: ray.get([each.empty.remote() for each in actors])], 10, 200, warm=30)
        yield Result(f"empty call, {size} ranks", ours, "bare Ray", bare, at_least=6)
        peers = [lambda: worker.echo(small), lambda: ray.get([each.echo.remote(small) for each in actors])]
        echoes, bare = in_turns(peers, 10, 50, warm=10)
        yield Result(f"echo of a 64-byte tensor, {size} ranks", echoes, "bare Ray", bare, at_least=6)

        def scatter():
            # The clone is what a careful user writes: a view would ship the whole batch to every actor.
            shares = [each.rows.remote(share.clone()) for each, share in zip(actors, large.chunk(size), strict=True)]
            return torch.cat(ray.get(shares))

        scatters, bare = in_turns([lambda: worker.rows(large), scatter], 5, 3)
        yield Result(f"scatter and gather of 64 MiB, {size} ranks", scatters, "bare Ray", bare, at_least=2)

        with InputNode() as given:
            graph = MultiOutputNode([each.empty.bind(given) for each in actors]).experimental_compile()
        # Not in turns: an idle graph's actors spin, and would slow the other side.
        (compiled,) = in_turns([lambda: ray.get(graph.execute(0))], 5, 200, warm=30)
        graph.teardown()
        _end(actors)
        yield Result(f"empty call, {size} ranks", ours, "Ray compiled graph", compiled, at_least=2)
        if importlib.util.find_spec("monarch"):
            yield _beside_monarch(empty, size)
        else:
            print("Monarch is left out: pip install torchmonarch", file=sys.stderr)
        if size == 2:
            yield _memory(world, worker)


def _beside_monarch(empty, size):
    ours, theirs, command = [], [], [sys.executable, "-m", "tests.bench.monarch_peer", str(size)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as peer:
        for _ in range(10):
            print(file=peer.stdin, flush=True)
            theirs += json.loads(next(line for line in peer.stdout if line.startswith("samples")).split(" ", 1)[1])
            ours += in_turns([empty], 1, 200, warm=30)[0]
        peer.communicate(timeout=60)
    return Result(f"empty call, {size} ranks", ours, "Monarch", theirs, at_least=4)


def _memory(world, worker):
    def after(calls):
        for index in range(calls):
            worker.echo(index) if index % 2 else world.run(lambda index=index: index)
        return [sum(psutil.Process(pid).memory_info().rss for pid in (None, *(r.pid for r in world.ranks))) / 2**20]

    before = after(5000)
    return Result(
        "memory after 100,000 calls, caller and 2 ranks", after(100_000), "before", before, at_most=1.01, unit="MiB"
    )


def _other_node():
    ray.shutdown()
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        cluster.add_node(num_cpus=4, resources={"far": 8})
        ray.init(cluster.address, log_to_driver=False)
        for size in (2, 4):
            with raypar.launch(f"dp={size}", device="cpu") as world:
                worker, actors = world.spawn(Worker), _actors(size, resources={"far": 1})
                bare = lambda actors=actors: ray.get([each.empty.remote() for each in actors])  # noqa: E731
                ours, theirs = in_turns([worker.empty, bare], 10, 200, warm=30)
                yield Result(f"empty call to another node, {size} ranks", ours, "bare Ray", theirs, at_least=3)
                _end(actors)
    finally:
        ray.shutdown()
        cluster.shutdown()


def measure():
    for size in (2, 4):
        yield from _one_node(size)
    yield from _other_node()
