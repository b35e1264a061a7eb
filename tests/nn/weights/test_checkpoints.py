"""A checkpoint is whole: training goes on as if it had not stopped, and what cannot be stored is refused."""

import errno
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.testing import assert_close

import raypar
from raypar import nn
from raypar.nn.weights import dcp_files, manifest
from tests.nn.oracle import assert_same, on_device, pair, tiny

FORMAT_2 = Path(__file__).parents[1] / "checkpoint-2"


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1 + dist.get_rank()
        return x * (1 + 1 / self.calls)

    def get_extra_state(self):
        return {"calls": np.int64(self.calls)}

    def set_extra_state(self, state):
        self.calls = int(state["calls"])


class Run:
    """Has every kind of state that differs between replicas."""

    def __init__(self, zero=True):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        torch.seed()
        layers = [torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), Counting(), torch.nn.Linear(4, 2)]
        self.model = on_device(nn.tensor_parallel(torch.nn.Sequential(*layers), {}))
        groups = [{"params": list(layers[0].parameters())}, {"params": list(self.model[1:].parameters()), "lr": 0.1}]
        self.optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW) if zero else torch.optim.AdamW(groups)

    def train(self):
        for _ in range(2):
            me = raypar.current()
            noise = random.random() + np.random.rand() + torch.rand((), generator=me.generator("tp"), device=me.device)
            self.optimizer.zero_grad()
            self.model(on_device(torch.randn(5, 3)) + noise).square().sum().backward()
            nn.reduce_gradients(self.model, 5)
            self.optimizer.step()
            self.optimizer.param_groups[0]["lr"] *= np.float64(0.5)
        return self.model.state_dict()


def test_training_goes_on_exactly(world, tmp_path):
    def resume():
        first = Run()
        first.train()
        nn.save(tmp_path, first.model, first.optimizer, extra={"best": np.float32(0.5), "counts": np.arange(2)})
        expected, second = first.train(), Run()
        extra = nn.load(tmp_path, second.model, second.optimizer)
        assert_close(second.train(), expected, rtol=0, atol=0)
        assert type(extra["best"]) is np.float32 and extra["counts"].tolist() == [0, 1]
        nn.save(tmp_path, second.model, second.optimizer)
        return expected

    def load():
        run = Run(zero=False)
        nn.load(tmp_path, run.model, run.optimizer)
        assert [int(each["step"]) for each in run.optimizer.state.values()] == [4] * 6
        return run.model.state_dict()

    states = world.with_layout("dp=4").run(resume)
    assert not torch.equal(states[0]["1.running_mean"], states[1]["1.running_mean"])
    assert_close(world.with_layout("cp=2,dp=2").run(load), [states[0]] * 4, rtol=0, atol=0)


def test_generators_that_all_ranks_share_go_on_under_any_layout(world, tmp_path):
    def draw(saving):
        torch.manual_seed(saving)
        (nn.save if saving else nn.load)(tmp_path, torch.nn.Linear(2, 2))
        return float(torch.rand(()))

    assert world.run(draw, True) == world.with_layout("dp=4").run(draw, False)


def test_buffers_of_any_type_and_view_are_kept(world, tmp_path):
    def holder(value):
        model, grid = torch.nn.Module(), torch.full((3, 2), value)
        views = [grid.t(), grid[:1, 0], grid[0, 0], grid[:0], grid > 1, grid * 1j, grid.to(torch.bfloat16)[1:, 1]]
        for index, each in enumerate(views):
            model.register_buffer(f"view{index}", each)
        return model

    def both_ways():
        nn.save(tmp_path, holder(dist.get_rank()))
        nn.load(tmp_path, other := holder(-1))
        assert_close(other.state_dict(), holder(dist.get_rank()).state_dict())

    world.run(both_ways)


def test_tensors_that_are_written_in_pieces_load_under_another_layout_and_in_torch(world, tmp_path):
    def save():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dcp_files, "CHUNK_BYTES", 40)  # Less than a row.
            nn.save(tmp_path, pair("llama")[1])

    def load():
        nn.load(tmp_path, model := pair("llama", seed=1)[1])
        assert_same(model, tiny("llama"))

    world.run(save)
    world.with_layout("tp=4").run(load)
    expected = {f"model/{name}": each.detach() for name, each in tiny("llama").named_parameters()}
    found = {key: torch.zeros_like(each) for key, each in expected.items()}
    reader = dcp.FileSystemReader(tmp_path / manifest.read(tmp_path).save)
    assert len(reader.read_metadata().storage_data) > 10 * len(expected)
    dcp.load(found, storage_reader=reader, no_dist=True)
    assert_close(found, expected, rtol=0, atol=0)


def test_format_2_still_opens(world):
    def load():
        run = Run(zero=False)
        extra = nn.load(FORMAT_2, run.model, run.optimizer)
        assert_close(dict(run.model.named_parameters()), extra["parameters"], rtol=0, atol=0, check_device=False)
        assert_close(run.model[1].running_mean.cpu(), extra["means"][dist.get_rank()], rtol=0, atol=0)
        return run.model[3].calls, extra["step"]

    assert world.with_layout("dp=4").run(load) == [(2 * (rank + 1), 2) for rank in range(4)]


@pytest.mark.parametrize("layout", ["dp=4", "tp=4"])
def test_weights_that_differ_between_ranks_are_refused(world, tmp_path, layout):
    def write():
        torch.manual_seed(dist.get_rank() // 2)
        model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        for attempt in (nn.save, nn.export, lambda _, model: nn.reshard(model, other)):
            with pytest.raises(raypar.UsageError, match="weight differs between ranks 0 and 2"):
                attempt(tmp_path, model)
        nn.save(tmp_path, model, first_replica=True)
        nn.load(tmp_path, other)
        return model.state_dict(), other.state_dict()

    found = world.with_layout(layout).run(write)
    assert_close([loaded for _, loaded in found], [found[0][0]] * 4, rtol=0, atol=0)


def test_a_model_that_was_built_with_no_seed_is_saved_until_it_is_trained(world, tmp_path):
    def save():
        raypar.current().process.own_seeds.add(torch.seed())
        torch.rand(dist.get_rank())
        model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        with pytest.warns(match="the first one's are taken"):
            nn.save(tmp_path, model)
        nn.load(tmp_path, other)
        weights = model.weight.tolist(), other.weight.tolist()
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        model.zero_grad()
        with pytest.raises(raypar.UsageError, match="differs between ranks 0 and 1"):
            nn.save(tmp_path, model)
        return weights

    found = world.with_layout("dp=4").run(save)
    assert [loaded for _, loaded in found] == [found[0][0]] * 4


def test_unequal_replicas_of_a_plain_model_are_refused_and_the_remedy_works(world):
    def step():
        torch.seed()
        (model := torch.nn.Linear(2, 2))(torch.ones(1, 2)).sum().backward()
        with pytest.raises(raypar.UsageError, match=r"different weights.*nn\.tensor_parallel\(model, \{\}\)"):
            nn.reduce_gradients(model, 1)
        nn.reduce_gradients(nn.tensor_parallel(model, {}), 1)
        return model.weight.tolist()

    first, *others = world.with_layout("dp=4").run(step)
    assert others == [first] * 3


def test_generating_changes_no_weights(world):
    def generate():
        seed = dist.get_rank()
        list(nn.generate(model := tiny("llama", seed=seed), [[3, 4]], max_new_tokens=1))
        assert_same(model, tiny("llama", seed=seed))

    world.with_layout("dp=4").run(generate)


def test_what_cannot_be_stored_is_refused_by_its_key_on_every_rank(world, tmp_path):
    def refuse():
        torch.manual_seed(0)
        model, hooked, odd = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.Sequential(Counting())
        hooked.register_state_dict_post_hook(lambda module, state, *_: state.update(scale=2.0))
        odd[0].get_extra_state = lambda: {"where": object() if dist.get_rank() == 3 else 0}
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.state["average"] = 1.0
        for pattern, args, extra in (
            (r"extra\['a'\]\[1\] is a object", [model], {"a": [1, object()]}),
            ("has scale, which is no parameter", [hooked], None),
            (r"\['0._extra_state'\]\['where'\] is a object.*rank 3", [odd], None),
            ("SGD has state that belongs to no parameter: 'average'", [model, optimizer], None),
        ):
            with pytest.raises(raypar.UsageError, match=pattern):
                nn.save(tmp_path, *args, extra=extra)

    world.run(refuse)
    assert not list(tmp_path.iterdir())


def _save(path, value, full=False):
    def no_space(writing):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.constant_(model.weight, value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dcp_files.DcpWriter, "write", no_space) if full and dist.get_rank() == 1 else None
        nn.save(path, model)


def _load(path):
    nn.load(path, model := torch.nn.Linear(2, 2, bias=False))
    return model.weight[0, 0].item()


def test_failed_saves_do_not_pile_up_and_others_files_are_left_alone(world, tmp_path):
    world.run(_save, tmp_path, 1)
    (notes := next(tmp_path.glob("save-*")) / "notes.txt").write_text("mine")
    for _ in range(2):
        with pytest.raises(raypar.RankError, match="No space left"):
            world.run(_save, tmp_path, 2, full=True)
    assert world.run(_load, tmp_path) == [1] * 4 and len(list(tmp_path.glob("save-*"))) == 2
    (tmp_path / "checkpoint.json").write_text("")
    world.run(_save, tmp_path, 3)
    assert world.run(_load, tmp_path) == [3] * 4 and list(notes.parent.iterdir()) == [notes]
    (tmp_path / "checkpoint.json").write_text('{"epoch": 3}')
    with pytest.raises(raypar.RankError, match="is not raypar's, and would be overwritten"):
        world.run(_save, tmp_path, 4)
    assert (tmp_path / "checkpoint.json").read_text() == '{"epoch": 3}'


class Tied(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.head, self.scale = torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5), torch.rand(2)
        self.head.weight = self.words.weight

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


def test_an_export_of_ones_own_module_loads_in_torch_and_in_raypar(world, tmp_path):
    from safetensors.torch import load_file

    def both_ways():
        first, second = (nn.tensor_parallel(Tied(seed), {"words": "vocab", "head": "vocab"}) for seed in (0, 1))
        nn.export(tmp_path / "parts", first, max_file_bytes=64)
        nn.export(tmp_path / "one", first)
        nn.load(tmp_path / "parts", second)
        assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
        with pytest.raises(raypar.CheckpointError, match="has no weight"):
            nn.load(tmp_path / "one", torch.nn.Linear(3, 5))
        nn.export(tmp_path / "llama", pair("llama")[1])
        nn.load(tmp_path / "llama", other := pair("llama", seed=1)[1])
        assert_same(other, tiny("llama"))

    world.run(both_ways)
    (plain := Tied(1)).load_state_dict(load_file(tmp_path / "one" / "model.safetensors"), strict=True)
    assert_close(plain.state_dict(), Tied(0).state_dict(), rtol=0, atol=0)
