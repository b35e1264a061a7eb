"""Whole nodes that die, drain and come back. They are Ray nodes on this one machine, and each has room for two ranks."""

import functools

import openai
import pytest
import ray
import torch
from ray import serve
from ray.cluster_utils import Cluster
from ray.core.generated import autoscaler_pb2

import raypar
from tests.helpers import beyond_the_sample, eventually, free_port, is_running
from tests.serve.tools import worlds
from tests.state.test_transactions import Counter, ask
from tests.state.training import (
    Trainer,
    assert_one_processes_weights,
    assert_same_bits,
    batch_of,
    in_one_process,
    losses,
    unbroken,
)

MODEL = "distilbert/distilgpt2"
pytestmark = pytest.mark.filterwarnings("ignore::raypar.PlacementWarning")


@pytest.fixture
def cluster(shared):
    shared.stop()
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        grow(cluster)
        grow(cluster)
        ray.init(cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def grow(cluster, cpus=2):
    cluster.add_node(num_cpus=cpus, object_store_memory=200 << 20)


def kill_node_of(cluster, rank):
    (node,) = (each for each in cluster.worker_nodes if each.node_id == rank.node_id)
    cluster.remove_node(node, allow_graceful=False)
    eventually(lambda: not is_running(rank.pid))  # A worker outlives its raylet for a moment, and may still answer.


def free_cpus():
    return ray.available_resources().get("CPU", 0)


def test_two_nodes_die_one_after_the_other_and_a_third_is_drained(cluster, faults):
    with raypar.launch("tp=2,pp=2", on_death="replace") as world:
        expected, weights = unbroken(world, faults, 16)
        trainer = world.spawn(Trainer, faults)
        found = losses(trainer, range(4))
        for first in (0, 2):
            before = world.ranks
            kill_node_of(cluster, before[first])
            queued = trainer.step.submit(batch_of(5 + 2 * first - 1))
            grow(cluster)  # Until now there was no room.
            found += [queued.result(200)[0], *([trainer.evaluate(batch_of(-4))[0]] if first == 0 else [])]
            found += losses(trainer, range(5 + 2 * first, 8 + 2 * first))
            assert [old.pid == new.pid for old, new in zip(before, world.ranks, strict=True)] == [first == 2] * 2 + [
                first == 0
            ] * 2
        grow(cluster)
        leaving = world.ranks[0].node_id
        deaths = sum(each.kind == "death" for each in world.events)
        reason = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION
        assert ray._raylet.GcsClient(address=cluster.address).drain_node(leaving, reason, b"spot", 2**62)[0]
        eventually(lambda: world.run(int) and all(each.node_id != leaving for each in world.ranks), 120)
        found += losses(trainer, range(12, 16))
        assert sum(each.kind == "death" for each in world.events) == deaths and "draining" in str(world.events[-1])
        assert_same_bits((found, trainer.weights()), (expected, weights))


@pytest.mark.parametrize(
    ("whole", "left"), [("tp=4", "tp=3"), beyond_the_sample("tp=2,dp=2", "tp=2"), beyond_the_sample("pp=3", "pp=2")]
)
def test_a_world_shrinks_when_a_node_dies_and_grows_back(cluster, faults, whole, left):
    class Seldom(Trainer):
        pass

    with raypar.launch(whole, on_death="shrink") as world:
        trainer = world.spawn(raypar.stateful(every=100)(Seldom), faults, dropout=0.0)
        found = [trainer.step(batch_of(step))[0] for step in range(3)]
        if left == "tp=3":
            grow(cluster, 1)
        kill_node_of(cluster, world.ranks[0])
        found += [trainer.step(batch_of(step))[0] for step in range(3, 6)]
        assert world.layout == raypar.Layout.parse(left)
        grow(cluster)
        eventually(lambda: world.run(int) and world.layout == raypar.Layout.parse(whole), 120)
        found += [trainer.step(batch_of(step))[0] for step in range(6, 9)]
        expected, weights = in_one_process(9)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
        assert_one_processes_weights(world, trainer, weights)
        assert [each.kind for each in world.events][-3:] == ["death", "resize", "resize"]


@pytest.mark.parametrize("layout", ["tp=2,dp=2", beyond_the_sample("tp=4")])
def test_a_served_replica_shrinks_and_its_streams_go_on(cluster, layout):
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": (port := free_port())})
    try:
        options = {"layout": layout, "on_death": "shrink", "cpus_per_rank": 1, "device": "cpu"}
        serve.run(raypar.serve.application({"model": MODEL, **options}), name="shrinking")
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=200)
        stream = functools.partial(
            client.completions.create, model=MODEL, prompt="Once upon", max_tokens=80, temperature=0, stream=True
        )
        expected = "".join(each.choices[0].text for each in stream())
        streams = [stream(), stream()]
        firsts = [next(each) for each in streams]
        (world,) = worlds("shrinking")
        replicas_node = ask(world, lambda _: ray.get_runtime_context().get_node_id())
        kill_node_of(cluster, next(each for each in world.ranks if each.node_id != replicas_node))
        for first, rest in zip(firsts, streams, strict=True):
            assert "".join(each.choices[0].text for each in (first, *rest)) == expected
        assert worlds("shrinking")[0].layout == raypar.Layout(tp=2)
    finally:
        serve.shutdown()


@pytest.mark.long
def test_state_that_cannot_shrink_waits_for_room_and_is_not_lost(cluster):
    with raypar.launch("dp=3", on_death="shrink") as world:
        counter = world.spawn(Counter)
        counter.add(raypar.per_rank([1, 2, 3]))
        kill_node_of(cluster, world.ranks[0])
        with pytest.raises(raypar.RankError, match="count differs between ranks"):
            counter.read()
        grow(cluster)
        eventually(lambda: world._session.client.summary().options.layout.dp == 3, 120)
        assert counter.read() == [1, 2, 3]


@pytest.mark.parametrize("on_death", ["raise", "replace"])
@pytest.mark.long
def test_a_smaller_world_frees_its_room_and_a_larger_one_must_fit(cluster, faults, on_death):
    with raypar.launch("dp=3", on_death=on_death) as world:
        trainer = world.spawn(Trainer, faults, dropout=0.0)
        found = [trainer.step(batch_of(0))[0]]
        with pytest.raises(raypar.PlacementError, match="no room for dp=5"):
            world.resize("dp=5")
        world.resize("dp=1")
        eventually(lambda: free_cpus() == 3)
        found += [trainer.step(batch_of(step))[0] for step in (1, 2)]
        torch.testing.assert_close(found, in_one_process(3)[0], rtol=1e-5, atol=0)
    eventually(lambda: free_cpus() == 4)
