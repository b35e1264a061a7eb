"""Nothing good is replaced by something worse, and loading runs no code."""

import concurrent.futures
import functools
import itertools
import json
import os
import pickle
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import raypar
from raypar import nn
from raypar.nn.weights import dcp_files, export_folder, manifest
from tests import architectures
from tests.helpers import ROOT
from tests.nn.oracle import assert_same, own_rows, pair, text, tiny


def constant(value):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
    for each in model.parameters():
        torch.nn.init.constant_(each, value)
    return model


def values_in(path):
    nn.load(path, model := constant(0))
    return {value for each in model.parameters() for value in each.flatten().tolist()}


@pytest.mark.parametrize("write", [nn.save, nn.export])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_replace_nothing_but_can_be_kept_apart(world, tmp_path, write, bad):
    def run():
        whole, model = pair("qwen2")
        write(tmp_path / "good", model)
        if raypar.current().coords.tp == 1:
            model.lm_head.weight.data[0, 0] = bad
        with pytest.raises(raypar.CheckpointError, match=r"lm_head\.weight is not finite on rank 1"):
            write(tmp_path / "good", model)
        write(tmp_path / "diverged", model)
        nn.load(tmp_path / "good", model)
        assert_same(model, whole)

    world.run(run)


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("old_bytes", "new_bytes"), list(itertools.product((16, 32, 999), repeat=2)))
def test_an_export_that_is_cut_short_at_any_point_is_the_old_or_the_new(world, tmp_path, old_bytes, new_bytes):
    def run():
        def counted(limit, original, *args, **kwargs):
            if next(calls) >= limit:  # A killed process does not clean up either.
                raise Killed
            return original(*args, **kwargs)

        folder = tmp_path / str(dist.get_rank())
        for limit in range(99):
            publish(folder, 1, old_bytes)
            (folder / "notes.txt").write_text("mine")
            calls = itertools.count()
            with pytest.MonkeyPatch.context() as patch:
                for name in ("replace", "unlink", "link", "rmdir"):
                    patch.setattr(os, name, functools.partial(counted, limit, getattr(os, name)))
                try:
                    publish(folder, 2, new_bytes)
                    break
                except Killed:
                    pass
            assert values_in(folder) in ({1}, {2})
        assert limit and values_in(folder) == {2} and (folder / "notes.txt").exists()
        assert {each.name for each in folder.iterdir()} == {"notes.txt", *os.listdir(tmp_path / f"2-{new_bytes}")}

    def publish(folder, value, most):
        with export_folder.drafting(folder) as draft:
            for file in (tmp_path / f"{value}-{most}").iterdir():
                (draft / file.name).write_bytes(file.read_bytes())

    def export():
        for value, most in ((1, old_bytes), (2, new_bytes)):
            nn.export(tmp_path / f"{value}-{most}", constant(value), max_file_bytes=most)

    world.run(export)
    world.run(run)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_neox"])
def test_an_export_has_the_published_names_and_one_with_the_modules_names_still_loads(world, tmp_path, name):
    def run():
        nn.export(tmp_path / "export", model := nn.from_pretrained(tmp_path / "published"), max_file_bytes=100_000)
        for folder in ("export", "released"):
            for each in model.parameters():
                each.data.zero_()
            nn.load(tmp_path / folder, model)
            assert_same(model, whole := architectures.tiny(name))
            assert_same(nn.from_pretrained(tmp_path / folder), whole)

    (whole := architectures.tiny(name)).save_pretrained(tmp_path / "published")
    whole.config.save_pretrained(tmp_path / "released")
    save_file(whole.state_dict(), tmp_path / "released/model.safetensors", {"format": "pt"})
    world.with_layout("tp=2,pp=2").run(run)
    architectures.assert_same_files(tmp_path / "export", tmp_path / "published")


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("model.layers.1.mlp.up_proj.weight_scale_inv", "weight_scale_inv, for which its config makes no place"),
        ("model.layers.1.mlp.up_proj.bias", "up_proj.bias, for which"),
        ("model.layers.5.mlp.up_proj.weight", "layers.5.mlp.up_proj.weight, for which"),
        ("lm_head.weight", "lack 1 of the model's weights, such as lm_head.weight"),
    ],
)
def test_a_tensor_too_many_or_too_few_in_a_models_files_is_refused(world, tmp_path, key, words):
    tiny("qwen2").save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    if tensors.pop(key, None) is None:
        tensors[key] = torch.ones(23)
    save_file({name: each.clone() for name, each in tensors.items()}, file, {"format": "pt"})
    with pytest.raises(raypar.RankError, match=words):
        world.run(nn.from_pretrained, tmp_path)


def test_each_stage_gets_its_own_scheduler_back_and_another_pp_must_choose(world, tmp_path):
    def build():
        nn.pipeline(model := pair("qwen2")[1]).step(own_rows(text()))
        groups = [{"params": [each], "lr": 0.01 * each.numel()} for each in model.parameters()]
        return model, torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.SGD(groups), 10)

    def save():
        model, scheduler = build()
        nn.save(tmp_path, model, extra=scheduler.state_dict())
        assert nn.load(tmp_path, model) == scheduler.state_dict()
        return scheduler.state_dict()

    def load(**options):
        return nn.load(tmp_path, build()[0], **options)

    first, _, last, _ = world.with_layout("dp=2,pp=2").run(save)
    assert first != last
    assert world.with_layout("tp=2,pp=2").run(load) == [first, first, last, last]
    with pytest.raises(raypar.RankError, match=r"differed over pp.*extra_from=0"):
        world.run(load)
    assert world.run(load, extra_from=2) == [last] * 4


class Payload:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.mark.parametrize("name", [dcp_files.METADATA, manifest.REST, manifest.own_file(0)])
def test_loading_runs_no_code_from_any_file(world, tmp_path, name):
    world.run(nn.save, tmp_path, constant(1))
    listed = manifest.read(tmp_path)
    file, payload = tmp_path / listed.save / name, Payload(tmp_path / "ran")
    file.write_bytes(pickle.dumps(payload)) if name == dcp_files.METADATA else torch.save({"extra": payload}, file)
    told = json.loads((tmp_path / manifest.NAME).read_text())
    told["files"][name] = manifest.stamp(file).model_dump()
    (tmp_path / manifest.NAME).write_text(json.dumps(told))
    with pytest.raises(raypar.RankError, match=r"CheckpointError.*plain data"):
        world.run(values_in, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_url_is_no_local_path(world, tmp_path):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            for function in (nn.save, nn.export):
                function(Path(f"file://{tmp_path}/{function.__name__}"), constant(1))
                assert values_in(f"file://{tmp_path}/{function.__name__}") == {1}
            with pytest.raises(raypar.UsageError, match="Leave out simplecache::"):
                nn.save("simplecache::s3://bucket", constant(1))
            with pytest.raises(raypar.CheckpointError, match="Protocol not known"):
                nn.load(Path("s4://bucket/run"), constant(1), missing_ok=True)

    world.run(run)
    assert sorted(os.listdir(tmp_path)) == ["export", "save"]


def test_the_last_few_saves_are_kept_listed_and_chosen(world, tmp_path):
    def load(**options):
        return nn.load(tmp_path, model := constant(0), **options), model[0].weight[0, 0].item()

    assert nn.checkpoints(tmp_path / "none") == [] and world.run(load, missing_ok=True) == [(None, 0)] * 4
    for value, keep, expected in (
        (1, 3, [1]),
        (2, None, [1, 2]),
        (3, None, [1, 2, 3]),
        (4, None, [2, 3, 4]),
        (5, 2, [4, 5]),
    ):
        world.run(nn.save, tmp_path, constant(value), extra=value, keep=keep)
        assert [each.extra for each in nn.checkpoints(tmp_path)] == expected
        assert len(list(tmp_path.glob("save-*"))) == len(expected)
    first = nn.checkpoints(tmp_path)[0]
    assert [world.run(load, which=which)[0] for which in (first, 0, -2, -1)] == [(4, 4)] * 3 + [(5, 5)]
    with pytest.raises(raypar.RankError, match="its index in that list of 2, not 5"):
        world.run(load, which=5)
    (tmp_path / manifest.NAME).write_text("{")
    with pytest.raises(raypar.RankError, match="is damaged"):
        world.run(load, missing_ok=True)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_an_earlier_release_is_kept_beside_new_ones(world, tmp_path, version):
    shutil.copytree(ROOT / "tests" / "nn" / f"checkpoint-{version}", tmp_path, dirs_exist_ok=True)
    [old] = nn.checkpoints(tmp_path)
    world.run(nn.save, tmp_path, constant(1), keep=2)
    assert repr(nn.checkpoints(tmp_path)[0]) == repr(old) and old.time is None
    assert (
        manifest.read(tmp_path / old.name).files == manifest.read(ROOT / "tests" / "nn" / f"checkpoint-{version}").files
    )


def test_a_constructor_that_found_nothing_finds_nothing_when_it_runs_again(local_ray, tmp_path):
    @raypar.stateful(rebuilt=["first"])
    class Resuming:
        def __init__(self):
            self.model = constant(0)
            self.first = nn.load(tmp_path, self.model, missing_ok=True)

    with raypar.launch("dp=1") as world:
        resuming = world.spawn(Resuming)
        world.run(raypar.readonly(lambda it: nn.save(tmp_path, it.model, extra=7)), resuming)
        world.restart()
        assert world.run(raypar.readonly(lambda it: it.first), resuming) == [None]


def save_slowly(path, value, seconds, fails=False):
    def write(writing, original=dcp_files.DcpWriter.write):
        time.sleep(seconds)
        if fails:
            raise OSError("The disk is full")
        return original(writing)

    dcp_files.DcpWriter.write = write
    nn.save(path, constant(value), wait=False)


def test_closing_waits_for_a_save_in_the_background_or_raises_and_saves_do_not_spoil_each_other(
    world, local_ray, tmp_path
):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        slow, failing = threads.map(raypar.launch, ["dp=1"] * 2)
    with slow, failing:
        slow.run(save_slowly, tmp_path, 1, 7)  # Longer than a rank waits for its threads as it ends.
        world.run(nn.save, tmp_path, constant(2))
        assert world.run(values_in, tmp_path) == [{2}] * 4
        failing.run(save_slowly, tmp_path, 3, 0.5, fails=True)
        with pytest.raises(raypar.CheckpointError, match="The disk is full"):
            failing.close()
    assert world.run(values_in, tmp_path) == [{1}] * 4


def test_copies_that_differ_in_one_bit_are_not_saved_from_cpus(world, tmp_path):
    def run():
        torch.manual_seed(0)
        model = torch.nn.Linear(300, 300)
        if dist.get_rank() == 3:
            model.weight.data[123, 45] = model.weight.data[123, 45].nextafter(torch.tensor(1.0))
        with pytest.raises(raypar.UsageError, match="weight differs"):
            nn.save(tmp_path, model)

    world.run(run)
