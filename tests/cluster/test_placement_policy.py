"""The decisions of the GPU path, which need no GPU."""

import collections
import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raypar
from raypar import Layout
from raypar.cli import findings
from raypar.cluster import placement_policy
from raypar.comm.cuda.cupy_check import cupy_problem
from raypar.protocol.startup import Location, Setting
from raypar.world.launch import options_for


def options(layout="dp=2", **changes):
    return options_for(Layout.parse(layout), **{"name": "a", **changes})


def assigned(options, placed, nodes=None):
    order = placement_policy.number_ranks(options.layout, placed)
    return list(
        zip(order, placement_policy.assign(options, "cuda", [placed[each] for each in order], nodes or {}), strict=True)
    )


def at(node, *gpus):
    return Location(node, "10.0.0.1", 0, 0.0, gpus, "")  # One address for all, as behind a shared host network.


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 4), st.integers(1, 4), st.lists(st.integers(0, 8), max_size=5), st.randoms(use_true_random=False))
def test_tp_groups_stay_on_a_node_whenever_they_can(tp, dp, free, random):
    chosen = options(f"tp={tp},dp={dp}")
    plan = placement_policy.plan_bundles(chosen.layout, free)
    filled = placement_policy.fill_bundles(chosen.layout, {node: [node] * count for node, count in enumerate(free)})
    assert (plan is None) == (filled is None) == (sum(free) < tp * dp)
    if plan is None:
        return
    # Ray may put each bundle on any node that has room.
    left, packed = list(free), []
    step = tp * dp if plan.strategy == "STRICT_PACK" else plan.per_bundle
    for _ in range(tp * dp // step):
        node = random.choice([node for node, count in enumerate(left) if count >= step])
        left[node] -= step
        packed += [node] * step
    for nodes in (packed, filled):
        counts = collections.Counter()
        placed = [at(str(node), str(counts.update([node]) or 7 + counts[node])) for node in nodes]
        random.shuffle(placed)
        numbered = assigned(chosen, placed)
        assert (placement_policy.split_tp_group([each for _, each in numbered]) is None) == (
            sum(n // tp for n in free) >= dp
        )
        for index, each in numbered:
            assert each.visible_gpus[each.local_rank] == placed[index].gpu_ids[0]
            assert list(each.visible_gpus) == [str(8 + n) for n in range(counts[int(placed[index].node_id)])]
            assert {axis: list(group) for axis, group in each.partition.items()} == {
                axis: chosen.layout.group_of(each.rank, axis) for axis in chosen.layout.coords(0)._fields
            }


@pytest.mark.parametrize(
    ("changes", "has_gpus", "device", "demand"),
    [
        ({}, True, "cuda", {"CPU": 1, "GPU": 1}),
        ({}, False, "cpu", {"CPU": 1}),
        ({"device": "cuda"}, False, "cuda", {"CPU": 1, "GPU": 1}),
        ({"device": "cpu"}, True, "cpu", {"CPU": 1}),
        ({"gpus_per_rank": 0}, True, "cpu", {"CPU": 1}),
        ({"gpus_per_rank": 0.5, "cpus_per_rank": 3}, False, "cuda", {"CPU": 3, "GPU": 0.5}),
        ({"accelerator_type": "H100"}, False, "cuda", {"CPU": 1, "GPU": 1, "accelerator_type:H100": 0.001}),
    ],
)
def test_which_device_and_what_to_reserve(changes, has_gpus, device, demand):
    assert placement_policy.choose_device(options(**changes), has_gpus) == device
    assert placement_policy.rank_demand(options(**changes), device, embedded=False) == demand
    assert raypar.bundles("dp=2", **{**changes, "device": device}) == [demand] * 2


def test_variables_for_nccl():
    node = placement_policy.ClusterNode("n", "", {"CPU": 24, "GPU": 8}, {})
    (_, first), _ = assigned(options(), [at("n", "GPU-b"), at("n", "GPU-a")], {"n": node})
    setting = Setting("cuda", 1, ("host", 5), b"", b"", 0)
    variables = placement_policy.rank_environment(options(), setting, first)
    assert [variables[name] for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")] == ["GPU-a,GPU-b", "3"]
    assert "NCCL_HOSTID" not in variables
    own = options(recover=False, runtime_env={"env_vars": {"OMP_NUM_THREADS": "5"}})
    assert "OMP_NUM_THREADS" not in placement_policy.rank_environment(own, setting, first)


def test_ranks_that_share_gpus():
    shared = dataclasses.replace(options(), layout=raypar.Layout(tp=4), ranks_per_gpu=3)
    demand = placement_policy.rank_demand(shared, "cuda", embedded=False)
    assert demand == {"CPU": 1, "GPU": 0.3333} == raypar.bundles("tp=4", device="cuda", ranks_per_gpu=3)[0]
    assert placement_policy.capacity({"CPU": 64, "GPU": 2}, demand, 3) == 6
    assert placement_policy.plan_bundles(shared.layout, [3, 3], 3) == (1, "PACK")
    placed = [at("n", gpu) for gpu in "7575"]
    setting = Setting("cuda", 1, ("10.0.0.1", 5), b"", b"", 0)
    found = [placement_policy.rank_environment(shared, setting, own) for _, own in assigned(shared, placed)]
    assert [(each["CUDA_VISIBLE_DEVICES"], each["LOCAL_RANK"]) for each in found] == [("5,7", i) for i in "0011"]
    assert len({each["NCCL_HOSTID"] for each in found}) == 4 and "NCCL_SOCKET_IFNAME" not in found[0]
    for bad in ({"ranks_per_gpu": 0}, {"ranks_per_gpu": 1.5}, {"ranks_per_gpu": 2, "gpus_per_rank": 0.5}):
        with pytest.raises(raypar.UsageError, match="ranks_per_gpu"):
            options(**bad)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"device": "gpu"}, "Did you mean 'cuda'"),
        ({"collective_timeout": 0}, "above 0"),
        ({"cpus_per_rank": "2"}, "above 0"),
        ({"gpus_per_rank": 2}, "larger tp"),
        ({"resources": {"GPU": 1}}, "gpus_per_rank"),
        ({"name": "../x"}, "letters"),
        ({"seed": -1}, "seed"),
        ({"collectives": "ray", "recover": False}, "cannot carry"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(changes, words):
    with pytest.raises(raypar.UsageError, match=words):
        raypar.launch("dp=1", **changes)


def test_cupy_must_be_there_and_match_torchs_cuda():
    assert cupy_problem(["numpy", "cupy_cuda13x"], "13.0") is None and cupy_problem(["cupy"], "12.8") is None
    assert "missing" in cupy_problem(["cupy-stubs"], "12.8") and "raypar[cuda12]" in cupy_problem([], "12.8")
    assert "cupy-cuda12x does not match" in cupy_problem(["cupy-cuda12x", "cupy-cuda13x"], "13.0")


def test_the_doctors_findings():
    good = dict.fromkeys(findings.VERSIONS, "1") | {"node": "a", "gpus": 1, "devices": ["H100"], "cupy_problem": None}
    good |= {"shm_bytes": 1 << 34, "interface": "eth0"}
    assert list(findings.about_nodes([good, {**good, "gpus": 0, "cuda": None, "torch": "1+cpu"}], "ray")) == []
    bad = {**good, "node": "b", "torch": "2", "gpus": 2, "shm_bytes": 64 << 20}
    told = [each.what for each in findings.about_nodes([good, bad], "torch")]
    assert [words in what for words, what in zip(("1 on a; 2 on b", "CUDA finds 1", "64 MiB"), told, strict=True)] == [
        True
    ] * 3
    speeds = [{"compute": 1, "link": 1}, {"compute": 9, "link": 20}, {"compute": 1, "link": 8}, {"compute": 1}]
    slow = [each.what for each in findings.about_speeds(speeds, "aabb")]
    assert len(slow) == 2 and slow[0].startswith("Rank 1 (node a)") and "from rank 2 (node b) to rank 3" in slow[1]
