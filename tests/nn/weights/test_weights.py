"""Loading, checkpoints, export and live re-layout."""

import fractions
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import raypar
from raypar import nn
from raypar.nn.shards.inventory import inventory
from raypar.nn.weights import manifest, rounds
from tests.nn.oracle import assert_same, close, on_device, own_rows, pair, text, text_for, tiny

FORMAT_1 = Path(__file__).parents[1] / "checkpoint-1"


class Trainer:
    def __init__(self, seed=0, lr=0.01, **changes):
        self.model = pair("llama", seed=seed, **changes)[1]
        self.pipeline = nn.pipeline(self.model)
        self.optimizer = _adam(self.model, lr)

    @raypar.one_result
    def steps(self, *seeds):
        losses = []
        for seed in seeds:
            self.optimizer.zero_grad()
            losses.append(self.pipeline.step(own_rows(text(seed=seed))))
            self.optimizer.step()
        return losses

    def save(self, path, extra=None):
        nn.save(path, self.model, self.optimizer, extra=extra)

    def load(self, path):
        return nn.load(path, self.model, self.optimizer)

    def digest(self):
        return sum(float(each.detach().double().sum()) for each in self.model.parameters())


def _adam(model, lr):
    kinds = [[each for each in model.parameters() if each.ndim == ndim] for ndim in (1, 2)]
    return torch.optim.AdamW([{"params": kinds[0], "weight_decay": 0.0}, {"params": kinds[1]}], lr, eps=1e-5)


@pytest.fixture(scope="module")
def losses():
    """Of four steps in one process."""
    model, found = tiny("llama"), []
    optimizer = _adam(model, 0.01)
    for seed in range(4):
        optimizer.zero_grad()
        (loss := model(**text(seed=seed)).loss).backward()
        optimizer.step()
        found.append(loss.item())
    return pytest.approx(found, rel=1e-4)


def test_training_goes_on_under_any_other_layout(world, tmp_path, losses):
    found = []
    for step, layout in enumerate(["tp=2,pp=2", "tp=4", "dp=2,pp=2,vpp=2", "cp=2,dp=2"]):
        trainer = world.with_layout(layout).spawn(Trainer, seed=step, lr=1.0 if step else 0.01)
        if step:
            assert trainer.load(tmp_path) == [{"step": step}] * 4
        found += trainer.steps(step)
        trainer.save(tmp_path, {"step": step + 1})
    assert found == losses
    assert len(list(tmp_path.iterdir())) == 2


def test_training_goes_on_through_live_changes_of_layout(world, losses):
    def move(old, new):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rounds, "ROUND_BYTES", 4096)
            nn.reshard((old.model, old.optimizer), (new.model, new.optimizer))

    found, last = [], None
    for step, layout in enumerate(["dp=4", "tp=2,pp=2", "tp=4", "pp=4"]):
        trainer = world.with_layout(layout).spawn(Trainer, seed=step, lr=1.0 if step else 0.01)
        if last:
            world.run(move, last, trainer)
        found += trainer.steps(step)
        last = trainer
    assert found == losses
    with pytest.raises(raypar.RankError, match=r"The source does not fit this model: it has no model.layers.5"):
        world.run(move, last, world.spawn(Trainer, num_hidden_layers=6))


@pytest.mark.launches
def test_weights_cross_to_a_connected_world(world):
    with raypar.launch("tp=3") as other:
        raypar.connect(world, other, "weights")
        source, target = world.with_layout("dp=2,pp=2").spawn(Trainer, seed=3), other.spawn(Trainer, seed=4)
        sending = world.submit(lambda it: nn.reshard(it.model, None, link="weights"), source)
        other.run(lambda it: nn.reshard(None, it.model, link="weights"), target)
        sending.result()
        other.run(lambda it: assert_same(it.model, tiny("llama", seed=3)), target)
        assert target.steps(0) == pytest.approx(source.steps(0), rel=1e-5)


def test_a_save_that_is_killed_leaves_the_previous_one(local_ray, tmp_path):
    def layer(value):
        model = torch.nn.Linear(3, 5)
        torch.nn.init.constant_(model.weight, value)
        return nn.ColumnLinear(model)

    def save_and_die():
        manifest.stamp = lambda file: os.kill(os.getpid(), signal.SIGKILL)  # Its data is written, and not committed.
        nn.save(tmp_path, layer(2))

    def load():
        nn.load(tmp_path, model := layer(0))
        return model.weight.unique().tolist()

    with raypar.launch("tp=2") as world:
        world.run(lambda: nn.save(tmp_path, layer(1)))
        with pytest.raises(raypar.RankDied):
            world.run(save_and_die)
        assert len(list(tmp_path.glob("save-*"))) == 2
        world.restart()
        assert world.run(load) == [[1], [1]]
        world.run(lambda: nn.save(tmp_path, layer(3)))
        assert world.run(load) == [[3], [3]] and len(list(tmp_path.glob("save-*"))) == 1


def _flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def _edit(folder, **changes):
    file = folder / "checkpoint.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def test_a_bad_checkpoint_is_explained_and_changes_nothing(world, tmp_path):
    good, bad, trainer = tmp_path / "good", tmp_path / "bad", world.spawn(Trainer, seed=1)
    world.spawn(Trainer).save(good)
    before = trainer.digest()

    def refused(words, call, *args):
        with pytest.raises(raypar.RankError, match=words) as caught:
            call(*args)
        assert isinstance(caught.value.__cause__, raypar.CheckpointError | raypar.UsageError)

    for harm, words in (
        (lambda: _flip(next(bad.glob("*/__3_*"))), "has changed since it was written"),
        (lambda: _flip(next(bad.glob("*/.metadata"))), "has changed since it was written"),
        (lambda: os.truncate(next(bad.glob("*/__1_*")), 10), "has 10 bytes instead of"),
        (lambda: next(bad.glob("*/rest.pt")).unlink(), "rest.pt is missing"),
        (lambda: (bad / "checkpoint.json").unlink(), "Its first save did not finish"),
        (lambda: os.truncate(bad / "checkpoint.json", 30), "checkpoint.json is damaged"),
        (lambda: _edit(bad, version=3), "version 3, and this raypar reads 2"),
        (lambda: _edit(bad, save="../good"), "damaged at save"),
        (lambda: shutil.rmtree(bad), "There is no folder"),
    ):
        shutil.rmtree(bad, ignore_errors=True)
        shutil.copytree(good, bad)
        harm()
        refused(words, trainer.load, bad)
    refused(r"gate_proj.weight is \[23, 36\], not \[24, 36\]", world.spawn(Trainer, intermediate_size=24).load, good)
    refused("which has no model.layers.4", world.spawn(Trainer, num_hidden_layers=4).load, good)
    sgd = lambda model: torch.optim.SGD(model.parameters())  # noqa: E731
    refused("optimizer is AdamW, not SGD", world.run, lambda it: nn.load(good, it.model, sgd(it.model)), trainer)
    refused("Make it after sharding", world.run, lambda it: nn.save(good, it.model, sgd(tiny("llama"))), trainer)
    refused("pass its state_dict", trainer.save, good, {"share": fractions.Fraction(1, 3)})
    assert trainer.digest() == before
    trainer.load(good)
    assert trainer.digest() != before


def stored_model():
    """What the stored checkpoints of each format version hold, after one step at tp=2."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    model.load_state_dict({"0.weight": torch.arange(6.0).view(3, 2), "0.bias": torch.zeros(3)})
    return model


def test_format_1_opens(world):
    def check():
        model = stored_model()
        optimizer = torch.optim.Adam(model.parameters())
        assert nn.load(FORMAT_1, model, optimizer) == {"step": 1}
        close(model[0].weight.detach(), torch.arange(6.0).view(3, 2) - 0.5)
        close(optimizer.state[model[0].bias]["exp_avg"], torch.full((3,), 0.1))
        return optimizer.param_groups[0]["lr"], int(optimizer.state[model[0].bias]["step"])

    assert world.run(check) == [(0.5, 1)] * 4


@pytest.mark.parametrize(("name", "most"), [("llama", 20_000), ("phi3", 2**30), ("gpt2", 2**30), ("bert", 20_000)])
def test_a_model_is_read_in_slices_and_exported_whole(world, tmp_path, name, most):
    whole, batch = tiny(name).eval(), text_for(name)
    whole.save_pretrained(tmp_path / "in", max_shard_size=most)

    def check():
        model = nn.from_pretrained(tmp_path / "in")
        assert_same(model, tiny(name), compare=assert_close)
        nn.export(tmp_path / "out", model, max_file_bytes=2**30 + 20_000 - most)  # Replaced by the next.
        nn.export(tmp_path / "out", model, max_file_bytes=most)
        return nn.pipeline(model)(batch)

    close(world.with_layout("tp=2,pp=2").run(check)[-1], whole(**batch).logits.detach())
    again, report = type(whole).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_close(again.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert (tmp_path / "out" / "model.safetensors").exists() == (most == 2**30)
    assert (tmp_path / "out" / "model.safetensors.index.json").exists() == (most != 2**30)


def test_loading_changes_the_head_and_the_type_and_explains_bad_files(world, tmp_path):
    tiny("bert").save_pretrained(tmp_path)

    def check():
        import transformers

        kind = transformers.AutoModelForSequenceClassification
        with pytest.warns(UserWarning, match="no weights for bert.pooler.dense.weight.*classifier.bias"):
            model = nn.from_pretrained(tmp_path, kind=kind, num_labels=3, dtype="float64")
        assert_same(nn.from_pretrained(tmp_path, kind=transformers.AutoModelForMaskedLM), tiny("bert"))
        assert {each.tensor.dtype for each in inventory(model).values()} == {torch.float64}
        for options, words in (({"num_hidden_layers": 6}, "lack 16 of the model's"), ({"vocab_size": 40}, r"is \[37")):
            with pytest.raises(raypar.CheckpointError, match=words):
                nn.from_pretrained(tmp_path, **options)
        with pytest.raises(raypar.UsageError, match="has no hiden_size"):
            nn.from_pretrained(tmp_path, hiden_size=4)
        return model(on_device(text()["input_ids"])).logits.tolist()

    first, *others = world.run(check)
    assert len(first[0]) == 3 and others == [first] * 3
    os.truncate(tmp_path / "model.safetensors", 5000)
    with pytest.raises(raypar.RankError, match="damaged or incomplete"):
        world.run(nn.from_pretrained, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(raypar.RankError, match="reads only safetensors"):
        world.run(nn.from_pretrained, tmp_path)
