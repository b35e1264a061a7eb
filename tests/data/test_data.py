import itertools
import random
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import raypar
from raypar import data, nn
from raypar.data import distributed_sampler
from tests.helpers import SCRIPTS, python, this_ray
from tests.nn.oracle import assert_same


def samplers(rows, dp, **options):
    with pytest.MonkeyPatch.context() as patch:
        for replica in range(dp):
            me = types.SimpleNamespace(size={"dp": dp}.get, coords=types.SimpleNamespace(dp=replica))
            patch.setattr(distributed_sampler, "current", lambda me=me: me)
            yield data.sampler(range(rows), **options)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 30), st.integers(1, 5), st.booleans(), st.booleans(), st.integers(0, 8))
def test_the_sampler_is_torchs_over_dp_also_after_resuming(rows, dp, shuffle, drop_last, taken):
    options = {"shuffle": shuffle, "drop_last": drop_last, "seed": 3}
    state = None
    for first, resumed in zip(*(list(samplers(rows, dp, pad=True, **options)) for _ in range(2)), strict=True):
        torchs = DistributedSampler(range(rows), dp, first.rank, **options)
        for each in (first, torchs):
            each.set_epoch(2)
        assert len(first) == len(torchs)
        before = list(itertools.islice(first, taken))
        resumed.load_state_dict(state := state or first.state_dict())
        resumed.set_epoch(2)
        assert before + list(resumed) == list(torchs) == list(resumed)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 30), st.integers(1, 5))
def test_by_default_every_row_comes_once(rows, dp):
    assert sorted(itertools.chain(*samplers(rows, dp))) == list(range(rows))


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(30, 50), st.lists(st.integers(1, 5), min_size=2, max_size=4), st.integers(1, 2))
def test_at_another_dp_no_row_is_lost_or_repeated(rows, sizes, taken):
    seen, state = [], None
    for dp, count in zip([*sizes, sizes[-1] + 1], [taken] * len(sizes) + [None], strict=True):
        replicas = list(samplers(rows, dp, pad=len(set(sizes)) > 1 and rows > 40))
        for each in replicas:
            each.load_state_dict(state) if state else None
            seen += itertools.islice(each, count)
        state = replicas[0].state_dict()
    assert sorted(seen) == list(range(rows))


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_rows_that_workers_have_read_ahead_do_not_count():
    first, second = (next(samplers(40, 1)) for _ in range(2))
    seen = []
    for batch in DataLoader(range(40), 4, sampler=first, num_workers=1, prefetch_factor=4):
        if len(seen := seen + batch.tolist()) == 8:
            break
    second.load_state_dict(first.state_dict())
    assert sorted(seen + list(second)) == list(range(40))
    with pytest.raises(raypar.CheckpointError, match="had rows=40, but this one has rows=41"):
        next(samplers(41, 1)).load_state_dict(first.state_dict())


def model_and_rows():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1))
    return model, TensorDataset(torch.randn(9, 3), torch.randn(9, 1))


def sharded(model):
    return nn.tensor_parallel(model, {"0": "column", "2": "row"})


def test_an_uneven_epoch_from_a_loader_trains_as_one_process_does(world):
    def train():
        (whole, rows), (model, _) = model_and_rows(), model_and_rows()
        loader = DataLoader(rows, 2, sampler=data.sampler(rows, shuffle=False, pad=False))
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (whole, sharded(model))]
        for (inputs, targets), (x, y) in zip(DataLoader(rows, 4), data.batches(loader), strict=True):
            (whole(inputs) - targets).square().mean().backward()
            (model(x) - y).square().sum().backward()
            nn.reduce_gradients(model, len(x))
            for each in optimizers:
                each.step()
                each.zero_grad()
        assert_same(model, whole)
        return len(x)

    assert world.run(train) == [1, 1, 0, 0]


def test_peers_get_one_ranks_items_and_replicas_end_together(world):
    def read(wrap, **options):
        me = raypar.current()
        dice = random.Random(me.rank)
        return list(data.batches((wrap(dice.random()) for _ in range(2 + me.coords.dp)), **options))

    def rolls(rank, count):
        dice = random.Random(rank)
        return [[dice.random()] for _ in range(count)]

    assert world.run(read, lambda each: [each]) == [[*rolls(0, 2), []]] * 2 + [rolls(2, 3)] * 2
    piped = world.with_layout("dp=2,pp=2").run(read, lambda each: [each], drop_last=True)
    assert piped == [rolls(0, 2), rolls(1, 2)] * 2
    assert world.run(lambda: len(read(float, drop_last=True))) == [2] * 4
    with pytest.raises(raypar.RankError, match="its items have no rows"):
        world.run(read, float)


def test_a_readers_peers_have_its_samplers_position(world):
    def positions():
        sampler = data.sampler(range(12))
        found = [sampler.state_dict()["position"] for _ in data.batches(DataLoader(range(12), 2, sampler=sampler))]
        return [*found, sampler.state_dict()["position"]]

    assert world.run(positions) == [[4, 8, 12, 12]] * 4


def test_batches_resume_at_the_same_dp_only(world):
    def resume(state=None):
        items = data.batches(range(5))
        if state is None:
            return list(itertools.islice(items, 2)), items.state_dict()
        items.load_state_dict(state)
        return list(items), list(items)

    first, state = world.run(resume)[0]
    assert first == [0, 1] and world.run(resume, state) == [([2, 3, 4], [0, 1, 2, 3, 4])] * 4
    with pytest.raises(raypar.RankError, match="saved at dp=2, and means nothing at dp=4"):
        world.with_layout("dp=4").run(resume, state)


@pytest.mark.parametrize("fault", ["values", "shape"])
def test_tp_peers_with_different_inputs_are_told_what_to_use(world, fault):
    def forward(calls):
        model, rows = model_and_rows()
        model, tp = sharded(model), raypar.current().coords.tp
        for _ in range(calls):
            model(rows.tensors[0] * (1 + 1e-4 * tp))  # As rounding might leave them.
        model(rows.tensors[0].roll(tp, 0) if fault == "values" else rows.tensors[0][tp:])

    for calls in (0, 15):
        with pytest.raises(raypar.RankError, match=r"different inputs.*raypar\.data\.sampler"):
            world.run(forward, calls)


@pytest.mark.launches
def test_a_ray_dataset_is_shared_among_the_replicas(world):
    done = python(SCRIPTS / "ray_dataset.py", env=this_ray())
    assert done.returncode == 0, done.stderr
