import inspect
import itertools
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import raypar
from raypar.compat import megatron, parallel_state, runtime
from raypar.compat.partition import MegatronAlgorithm, ParallelAlgorithm
from raypar.compat.world_config import WorldConfig
from raypar.testing import Utils, utils
from tests.helpers import assert_works, python, this_ray

# Megatron-Core 0.16 has dropped the first, and never had the second.
ONLY_OURS = {"get_pipeline_model_parallel_split_rank", "get_expert_model_parallel_src_rank"}
GETTERS = [name for name in vars(parallel_state) if name.startswith(("get_", "is_")) and name not in ONLY_OURS]


@pytest.fixture
def world(world):
    yield world
    world.run(utils.reset)


def real():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core import parallel_state
    return parallel_state


def ask_everything(module):
    answers = {}
    for name in GETTERS:
        getter = getattr(module, name)
        flags = [
            flag for flag in inspect.signature(getter).parameters if not flag.startswith(("partial", "independent"))
        ]
        for values in itertools.product(*([0, 1] if flag == "vp_stage" else [False, True] for flag in flags)):
            try:
                answer = getter(**dict(zip(flags, values, strict=True)))
            except AssertionError:
                answer = "not initialized"
            answers[name, values] = (
                dist.get_process_group_ranks(answer) if isinstance(answer, dist.ProcessGroup) else answer
            )
    return answers


def test_signatures_are_megatrons():
    for name in (*GETTERS, "initialize_model_parallel", "set_virtual_pipeline_model_parallel_rank"):
        ours, theirs = (inspect.signature(getattr(each, name)).parameters.values() for each in (parallel_state, real()))
        assert [(p.name, p.default) for p in ours if p.kind is not p.KEYWORD_ONLY] == [
            (p.name, p.default) for p in theirs
        ]


@pytest.mark.parametrize(
    "layout",
    ["tp=2,dp=2,ep=2", "cp=2,dp=2,ep=2,etp=2", "tp=2,pp=2,vpp=2,order=pp-tp", "pp=4,vpp=2,split_rank=2", "cp=2,pp=2"],
)
def test_megatron_agrees_getter_by_getter(world, layout):
    def both():
        layout = raypar.current().layout
        megatron.initialize()
        parallel_state.initialize_model_parallel(
            layout.tp, layout.pp, layout.vpp, context_parallel_size=layout.cp, expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp, order=layout.order, pipeline_model_parallel_split_rank=layout.split_rank,
        )  # fmt: skip
        dist.all_reduce(total := torch.ones(1), group=real().get_data_parallel_group_gloo())
        return ask_everything(parallel_state), ask_everything(real()), total.item()

    view = world.with_layout(layout)
    for ours, theirs, total in view.run(both):
        assert ours == theirs and len(ours) > 70 and total == view.layout.dp


def test_the_life_cycle_of_parallel_state(world):
    def cycle():
        seen = [parallel_state.model_parallel_is_initialized(), parallel_state.get_tensor_model_parallel_world_size()]
        parallel_state.initialize_model_parallel(1, 4, 3, 2)
        parallel_state.set_virtual_pipeline_model_parallel_rank(2)
        seen += [
            parallel_state.is_pipeline_last_stage(ignore_virtual=False),
            parallel_state.is_rank_in_embedding_group(),
        ]
        parallel_state.destroy_model_parallel()
        with pytest.raises(AssertionError, match="not initialized"):
            parallel_state.get_tensor_model_parallel_group()
        with pytest.raises(raypar.LayoutError, match="does not divide the world size 4"):
            parallel_state.initialize_model_parallel(3)
        with pytest.raises(raypar.UsageError, match="use_sharp"):
            parallel_state.initialize_model_parallel(use_sharp=True)
        return seen

    assert world.run(cycle) == [[False, 2, rank == 3, rank != 1] for rank in range(4)]


def test_a_smaller_size_in_a_launched_world_is_a_subgroup_even_after_an_error(world):
    def on_two(fail):
        real()
        Utils.set_world_size(2)
        Utils.initialize_model_parallel(2)
        if Utils.rank == -1:
            return dist.is_initialized()
        assert not (fail and Utils.rank)
        dist.all_reduce(total := torch.ones(1), group=dist.new_group())
        dist.barrier(real().get_tensor_model_parallel_group())
        Utils.destroy_model_parallel()
        return total.item()

    with pytest.raises(raypar.RankError, match="Rank 1"):
        world.run(on_two, True)
    assert world.run(on_two, False) == [2, 2, False, False]
    assert_works(world)
    assert world.run(lambda: dist.barrier(dist.new_group())) == [None] * 4


def test_broadcast_data(world):
    def broadcast(dtype):
        me = raypar.current()
        data = {"a": torch.full((2, me.rank), me.rank), "b": torch.tensor(me.rank), "unused": 1}
        return runtime.mpu.broadcast_data(["b", "a"], None if me.coords.tp else data, dtype), data

    results = world.run(broadcast, torch.int64)
    for rank, (received, _) in enumerate(results):
        torch.testing.assert_close(received, {key: results[rank // 2 * 2][1][key] for key in "ab"})
    with pytest.raises(raypar.RankError, match=r"data\['b'\] is not a torch.float32"):
        world.run(broadcast, torch.float32)
    data = {"a": 1}
    assert runtime.broadcast_data(["a"], data, torch.int64) is data


def test_timers_really_time(world):
    def timed():
        timers, rank = runtime.get_timers(), dist.get_rank()
        assert timers.start("outer", barrier=True) is timers and timers("x").start(1, log=2).stop(3) is timers("x")
        with timers, timers("sleep"):
            time.sleep(0.05 * rank)
        if rank == 3:
            timers("only here").start().stop()
        own = timers.stop("outer")("sleep").elapsed(reset=False)
        return own, timers.stats(reset=True), timers("sleep").elapsed()

    own, stats, after = zip(*world.run(timed), strict=True)
    assert all(seconds >= 0.05 * rank for rank, seconds in enumerate(own)) and after == (0,) * 4
    assert stats[0]["sleep"] == pytest.approx((min(own), max(own), sum(own) / 4))
    assert stats[0]["outer"].max >= stats[0]["total"].max >= max(own) and "only here" in stats[0]


def test_args_and_initialisers():
    with pytest.raises(RuntimeError, match="set_global_args"):
        runtime.get_args()
    torch.manual_seed(0)
    assert runtime.init_method_normal(0.5)(torch.empty(10**5)).std() == pytest.approx(0.5, rel=0.02)
    assert runtime.scaled_init_method_normal(0.5, 8)(torch.empty(10**5)).std() == pytest.approx(0.125, rel=0.02)


@settings(derandomize=True, database=None, deadline=None)
@given(*[st.integers(1, 4)] * 4, st.data())
def test_partition_follows_its_strides(tp, pp, cp, replicas, data):
    dp = cp * replicas
    ep, size, stage = data.draw(st.sampled_from([n for n in range(1, dp + 1) if dp % n == 0])), tp * pp * dp, tp * dp
    algorithm = MegatronAlgorithm(size, tp, pp, dp, cp, ep, unknown=1)
    assert isinstance(algorithm, ParallelAlgorithm) and algorithm.all_expert_parallel_ranks == []
    algorithm.partition()
    algorithm.partition()

    def within_stages(stride):
        return [
            list(range(start + first, start + stage, stride))
            for start in range(0, size, stage)
            for first in range(stride)
        ]

    with_cp = within_stages(tp)
    assert algorithm.all_tensor_model_parallel_ranks == [list(range(first, first + tp)) for first in range(0, size, tp)]
    assert algorithm.all_pipeline_model_parallel_ranks == [list(range(first, size, stage)) for first in range(stage)]
    assert algorithm.all_data_parallel_group_ranks == within_stages(tp * cp)
    assert algorithm.all_data_parallel_group_ranks_with_cp == with_cp
    assert algorithm.all_model_parallel_group_ranks == [[group[index] for group in with_cp] for index in range(dp)]
    assert algorithm.all_expert_parallel_ranks == [group[at : at + ep] for group in with_cp for at in range(0, dp, ep)]
    assert (algorithm.num_data_parallel_groups, algorithm.num_pipeline_model_parallel_groups) == (tp * pp, stage)


@pytest.mark.parametrize(
    "args",
    [(2.0, 2), ("2", 2), (1, True), (2, -2, -1), (4, 1, 1, 4, 3), (4, 1, 1, 4, 1, 3), (4, 2), (0,), (1, 1, 1, 1, 0)],
)
def test_partition_refuses_bad_sizes(args):
    with pytest.raises(RuntimeError, match=r"size"):
        MegatronAlgorithm(*args)


def test_partition_takes_zero_as_one_and_says_so(caplog):
    assert MegatronAlgorithm(2, 0, 2, 0, 1, 0).tensor_model_parallel_size == 1
    assert len(caplog.records) == 3


def test_world_config(world):
    config = WorldConfig(4, 3, rank=9)
    assert (config.size, config.device, config.tensor_parallel_rank, config.pipeline_parallel_rank) == (12, 1, 1, 2)
    assert (config.tensor_parallel_group, config.pipeline_parallel_group) == ([8, 9, 10, 11], [1, 5, 9])
    assert world.run(lambda: (WorldConfig.mpi(2).tensor_parallelism, WorldConfig.mpi(2).device)) == [
        (4, r) for r in range(4)
    ]
    for misfit in (lambda: WorldConfig.mpi(8, 2), lambda: WorldConfig(rank=1), lambda: WorldConfig(gpus_per_node=0)):
        with pytest.raises(raypar.LayoutError):
            misfit()


def test_the_pytest_plugin(local_ray, tmp_path):
    (tmp_path / "test_it.py").write_text("""
import os, pytest, raypar, torch.distributed as dist

@pytest.mark.raypar("tp=2")
@pytest.mark.parametrize("attempt", [0, 1])
def test_passes(tmp_path, attempt):
    (tmp_path.parent / f"pid-{os.getpid()}").touch()

@pytest.mark.raypar("pp=2")
def test_fails():
    assert raypar.current().coords.pp + 40 == 40
    dist.barrier()

@pytest.mark.raypar("dp=2")
class TestClass:
    def test_skips(self):
        pytest.skip("not today")

    def test_reuses_the_world(self, tmp_path):
        assert len(list(tmp_path.parent.glob("pid-*"))) == 2 and (tmp_path.parent / f"pid-{os.getpid()}").exists()
""")
    done = python(
        "-m", "pytest", "-q", "--strict-markers", "--basetemp", tmp_path / "base", cwd=tmp_path, env=this_ray()
    )
    assert "1 failed, 3 passed, 1 skipped" in done.stdout, done.stdout
    assert "Rank 1 (pp=1" in done.stdout and "assert (1 + 40) == 40" in done.stdout
