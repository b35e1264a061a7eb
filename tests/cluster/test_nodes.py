"""Several nodes, with logical GPUs. The ranks compute on the CPU, but reserve GPUs and are told of them as usual."""

import contextlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch
import torch.distributed as dist
from ray.cluster_utils import Cluster
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

import raypar
from raypar.compat import comms
from tests import chaos
from tests.conformance import CHECKS, Groups
from tests.helpers import assert_works, cli, connections, eventually, python, this_ray

VISIBLE = {"a": ["4", "5", "10"], "b": ["GPU-1a2b", "GPU-3c4d", "GPU-5e6f"]}
ON_GPUS = {"device": "cpu", "gpus_per_rank": 1}


@contextlib.contextmanager
def variables(**values):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def cluster(shared):
    shared.stop()
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "num_gpus": 0, "include_dashboard": False})
    try:
        with variables(CUDA_VISIBLE_DEVICES=",".join(VISIBLE["a"])):
            cluster.add_node(num_cpus=4, num_gpus=3, resources={"a": 4, "accelerator_type:H100": 1})
        with variables(CUDA_VISIBLE_DEVICES=",".join(VISIBLE["b"]), RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1"):
            cluster.add_node(num_cpus=4, num_gpus=3, resources={"b": 4})
        ray.init(cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def visible():
    me = raypar.current()
    return os.environ["CUDA_VISIBLE_DEVICES"].split(","), int(os.environ["LOCAL_RANK"]), me.node_rank, me.local_size


def live_groups():
    return [each for each in placement_group_table().values() if each["state"] != "REMOVED"]


def test_ray_asks_for_its_token(cluster):
    code = f"import ray; ray.init({cluster.address!r})"
    assert "AuthenticationError" in python("-c", code, env={**os.environ, "RAY_AUTH_TOKEN": "0" * 64}).stderr


def test_a_world_on_two_nodes(cluster, long):
    @ray.remote(num_cpus=0, num_gpus=1, resources={"a": 1})
    class Stranger:
        def gpu(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    stranger = Stranger.remote()
    taken = ray.get(stranger.gpu.remote())
    with raypar.launch("tp=2,dp=2", name="spread", **ON_GPUS) as world:
        nodes = [rank.node_id for rank in world.ranks]
        assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
        where = world._session.client.coordinator.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
        assert ray.get(where) == ray.get_runtime_context().get_node_id()
        seen = world.run(visible)
        assert [each[1:] for each in seen] == [(0, 0, 2), (1, 0, 2), (0, 1, 2), (1, 1, 2)]
        on_a, on_b = sorted([seen[0][0], seen[2][0]])
        assert (seen[0][0], seen[2][0]) == (seen[1][0], seen[3][0])
        assert (
            on_a == [gpu for gpu in VISIBLE["a"] if gpu != taken] and len(on_b) == 2 and set(on_b) < set(VISIBLE["b"])
        )
        assert world.run(lambda: dist.get_process_group_ranks(comms.LOCAL_PROCESS_GROUP)) == [
            [0, 1],
            [0, 1],
            [2, 3],
            [2, 3],
        ]

        with pytest.raises(raypar.PlacementError) as caught:
            raypar.launch("tp=2", **ON_GPUS)
        for words in (
            "needs 2 × (1 CPU, 1 GPU)",
            "0 of 3 GPU",
            "4 GPU by raypar world 'spread'",
            "1 GPU by other actors",
        ):
            assert words in str(caught.value)
        assert len(live_groups()) == 1

        groups, large = world.spawn(Groups), torch.arange(10**6).view(-1, 4)
        assert [groups.run(name) for name in CHECKS] == [[3, 4, 4, 4]] * len(CHECKS)
        assert torch.equal(world.run(raypar.split(lambda rows: rows + 1), large), large + 1)
        world.run(int)
        assert {each.is_local for each in connections(world).values()} == {False}
        faults = 30 if long else 10
        assert sum(chaos.run(world, faults, seed=2, fatal=False).values()) == faults
    ray.kill(stranger)


@pytest.mark.long
def test_a_tp_group_that_must_cross_nodes_warns_once(cluster):
    with (
        pytest.warns(raypar.PlacementWarning, match="crosses nodes") as told,
        raypar.launch("tp=2", device="cpu", cpus_per_rank=3) as world,
    ):
        assert world.run(torch.get_num_threads) == [3, 3]
    assert len(told) == 1


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"layout": "dp=7"}, raypar.PlacementError, "that is 7 CPU, 7 GPU"),
        ({"layout": "dp=1", "accelerator_type": "T4"}, raypar.PlacementError, "accelerator_type:T4"),
        ({"layout": "dp=2", "gpus_per_rank": 0.5}, raypar.PlacementError, "NCCL refuses"),
        pytest.param(
            {"layout": "dp=1", "accelerator_type": "H100"}, raypar.RayparError, "cannot use CUDA",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA"),
        ),
    ],
)  # fmt: skip
def test_what_cannot_start_says_why_and_holds_nothing(cluster, options, error, words):
    with pytest.raises(error, match=words):
        raypar.launch(**options)
    assert not live_groups()


def test_two_worlds_share_gpus_in_a_given_group(cluster):
    group = placement_group(raypar.bundles("tp=2"), "STRICT_PACK")
    shared = {"device": "cpu", "gpus_per_rank": 0.5, "cpus_per_rank": 0.5, "placement_group": group}
    with (
        raypar.launch("tp=2", **shared) as first,
        raypar.launch("dp=2", runtime_env={"env_vars": {"X": "1"}}, **shared) as second,
    ):
        assert first.run(visible) == second.run(visible) and len(set(first.run(visible)[0][0])) == 2
        assert second.run(os.getenv, "X") == ["1"] * 2
        with pytest.raises(raypar.PlacementError, match="has room for 0"):
            raypar.launch("dp=2", **shared)
    assert len(live_groups()) == 1
    remove_placement_group(group)


def test_launch_in_a_task_and_in_a_tune_trial(cluster, tmp_path):
    from ray import tune

    def in_trial(config):
        with raypar.launch("dp=2", **ON_GPUS) as world:
            homes = world.run(lambda: ray.get_runtime_context().get_placement_group_id())
            inside = homes == [ray.get_runtime_context().get_placement_group_id()] * 2
            world.run(lambda: [(raypar.report(inside=inside, step=step), time.sleep(0.1)) for step in range(1, 999)])

    trainable = tune.with_resources(in_trial, tune.PlacementGroupFactory([{"CPU": 1}, *raypar.bundles("dp=2")]))
    (result,) = tune.Tuner(
        trainable, run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0, stop={"step": 3})
    ).fit()
    assert result.error is None and result.metrics["inside"] and result.metrics["training_iteration"] == 3

    @ray.remote
    def in_task():
        with raypar.launch("dp=1", device="cpu", resources={"b": 1}) as world:
            return world.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"])

    assert ray.get(in_task.remote()) == [""]


@pytest.mark.long
def test_doctor(cluster):
    done = cli("doctor", "--device", "cpu", "--json", env=this_ray())
    report = json.loads(done.stdout.splitlines()[-1])
    assert [node["torch"] for node in report["nodes"]] == [torch.__version__] * 3
    assert [(each["axis"], each["size"], each["correct"]) for each in report["axes"]] == [("dp", 2, True)]
    errors = [each for each in report["findings"] if each["level"] == "error"]  # The GPUs are not real.
    assert (done.returncode, len(errors)) == (1, 2) and all(each["remedy"] for each in errors)


def test_a_removed_node_is_named_and_restart_finds_another(cluster):
    doomed = cluster.add_node(num_cpus=1, resources={"spare": 1})
    with raypar.launch("dp=1", device="cpu", resources={"spare": 1}) as world:
        kept, future = world.spawn(list, "a"), world.submit(time.sleep, 600)
        cluster.remove_node(doomed)
        error = future.exception(120)
        assert isinstance(error, raypar.RankDied) and error.rank == 0 and "node" in error.reason
        with pytest.raises(raypar.PlacementError):
            world.restart()
        cluster.add_node(num_cpus=1, resources={"spare": 1})
        world.restart()
        assert kept.copy() == [["a"]]
        assert_works(world)


@pytest.mark.long
def test_rays_memory_monitor_is_named(cluster):
    # A threshold that this machine is over already, checked seldom enough for the world to start first.
    code = """if True:
        import time, raypar
        from raypar.cluster.embedded import start_embedded
        over = {"memory_usage_threshold": 0.001, "min_memory_free_bytes": -1, "memory_monitor_refresh_ms": 20000}
        start_embedded(_system_config=over)
        try:
            raypar.launch("dp=1", device="cpu").run(time.sleep, 120)
        except raypar.RankDied as error:
            print("REASON", error.reason)
    """
    done = python("-c", code)
    assert "REASON Ray's memory monitor" in done.stdout, done.stdout + done.stderr


def test_an_autoscaler_is_waited_for(cluster):
    from ray.core.generated import autoscaler_pb2

    # The test plays the autoscaler: it reports to Ray what it could add, and adds a node when the launch waits.
    kind = autoscaler_pb2.NodeGroupConfig(name="late", resources={"CPU": 1, "late": 1}, max_count=1)
    client = ray._private.worker.global_worker.gcs_client
    client.report_cluster_config(autoscaler_pb2.ClusterConfig(node_group_configs=[kind]).SerializeToString())
    late = {"device": "cpu", "resources": {"late": 1}}
    with pytest.warns(raypar.PlacementWarning), pytest.raises(raypar.PlacementError, match="1 late"):
        raypar.launch("dp=1", start_timeout=4, **late)
    assert not live_groups()
    with (
        pytest.warns(raypar.PlacementWarning, match="for the autoscaler.*1 late") as told,
        ThreadPoolExecutor(1) as pool,
    ):
        launching = pool.submit(raypar.launch, "dp=1", start_timeout=60, **late)
        eventually(lambda: len(told))
        cluster.add_node(num_cpus=1, resources={"late": 1})
        with launching.result() as world:
            assert_works(world)
