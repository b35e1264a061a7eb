"""Worlds that change their layout. The oracle is one process, with dropout off."""

import os
import signal

import pytest
import torch

import raypar
from raypar import nn
from raypar.nn.shards.inventory import inventory
from tests.helpers import DEVICE, another_caller, assert_works
from tests.nn import oracle
from tests.state.test_deaths import pids
from tests.state.test_transactions import Counter
from tests.state.training import Trainer, assert_one_processes_weights, batch_of, in_one_process


@pytest.fixture(scope="module")
def elastic(shared):
    shared.ray()
    with raypar.launch("tp=2", on_death="replace") as world:
        yield world


def train_under(world, faults, layouts, before_each=lambda: None, keeps_processes=True):
    """Three steps under each, so that gradients are waiting at every other resize."""
    trainer = world.spawn(Trainer, faults, dropout=0.0)
    found = []
    for index, layout in enumerate(layouts):
        before = pids(world)
        queued = trainer.step.submit(batch_of(3 * index))
        before_each()
        world.resize(layout)
        found += [queued.result()[0], *(trainer.step(batch_of(3 * index + each))[0] for each in (1, 2))]
        assert world.layout == raypar.Layout.parse(layout)
        assert set(before) & set(pids(world)) or not keeps_processes
        assert_works(world)
    expected, weights = in_one_process(len(found))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    assert_one_processes_weights(world, trainer, weights)


@raypar.stateful
class FullySharded:
    def __init__(self, folder):
        self.model = nn.from_pretrained(folder, fully_shard=True)
        self.pipeline = nn.pipeline(self.model)
        self.optimizer = nn.optimizer(torch.optim.SGD, self.model, lr=0.3, momentum=0.9)

    @raypar.split(join="first")
    def step(self, batch):
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.pipeline.step(batch)


def test_fully_sharded_models_outlive_a_kill_and_resizes(elastic, tmp_path):
    (whole := oracle.tiny("llama")).save_pretrained(tmp_path)
    optimizer = torch.optim.SGD(whole.parameters(), lr=0.3, momentum=0.9)
    elastic.resize("dp=2")
    elastic.run(lambda: FullySharded(tmp_path).step(oracle.text()))  # A new process will have no such history.
    trainers = [elastic.spawn(FullySharded, tmp_path) for _ in range(2)]
    for event in (None, None, "kill", None, "tp=2", "cp=2"):
        if event:
            os.kill(pids(elastic)[1], signal.SIGKILL) if event == "kill" else elastic.resize(event)
        optimizer.step()
        optimizer.zero_grad()
        (loss := whole(**oracle.text()).loss).backward()
        oracle.close([trainer.step(oracle.text()) for trainer in trainers], [loss.item()] * 2)


@raypar.stateful()
class FromTheHub:
    def __init__(self, cache):
        self.model = nn.from_pretrained("some/model", cache_dir=cache, local_files_only=True)

    @raypar.one_result
    def norm(self):
        return self.model.model.norm.weight.mean().item()


def test_a_rebuilt_model_is_of_the_same_commit_though_the_hub_has_moved_on(elastic, tmp_path):
    repository, model = tmp_path / "models--some--model", oracle.tiny("llama")
    for digit in (1, 2):
        torch.nn.init.constant_(model.model.norm.weight, digit)
        model.save_pretrained(repository / "snapshots" / (str(digit) * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("1" * 40)
    served = elastic.spawn(FromTheHub, tmp_path)
    (repository / "refs" / "main").write_text("2" * 40)
    elastic.resize("dp=2")
    assert (served.norm(), elastic.spawn(FromTheHub, tmp_path).norm()) == (1, 2)


@raypar.stateful
class Averaging:
    def __init__(self, how):
        self.model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        nn.pipeline(self.model)
        self.how, self.seen = how, torch.zeros(3)
        self.settings = {"step": 0, "accumulation": 8 // raypar.current().layout.dp}
        self.average = [weight.detach().clone() for weight in self.model.parameters()] if how == "early" else None

    def step(self):
        self.settings["step"] += 1
        self.seen += 1
        weights = [weight.detach() for weight in self.model.parameters()]
        if self.how == "early":
            torch._foreach_add_(self.average, weights)
        elif self.how:
            self.average = {
                "late": lambda: [weight.clone() for weight in weights],
                "arrays": lambda: {"best": [weight.cpu().numpy().copy() for weight in weights]},
                "flat": lambda: torch.nn.utils.parameters_to_vector(weights),
            }[self.how]()
        return self.settings, self.seen.tolist()


@pytest.mark.parametrize("how", ["early", "late", "arrays", "flat"])
def test_copies_of_the_parameters_are_not_handed_to_other_layers(elastic, how):
    elastic.resize("dp=2")
    averaging = elastic.spawn(Averaging, how)
    averaging.step()
    with pytest.raises(raypar.RayparError, match="average holds copies of a model's parameters"):
        elastic.resize("pp=2")
    assert averaging.step() == [({"step": 2, "accumulation": 4}, [2, 2, 2])] * 2


def test_items_that_no_call_has_changed_follow_the_layout(elastic):
    elastic.resize("dp=2")
    averaging = elastic.spawn(Averaging, None)
    averaging.step()
    elastic.resize("pp=2")
    assert averaging.step() == [({"step": 2, "accumulation": 8}, [2, 2, 2])] * 2


def test_the_state_follows_the_layout(elastic, faults, long):
    layouts = ["tp=2,dp=2", "dp=3", "tp=3", "tp=2,pp=2", "dp=1"] * long
    train_under(elastic, faults, [*layouts, "dp=2", "pp=2", "tp=2"])
    assert elastic.events[-1].kind == "resize" and "pp=2 became tp=2" in elastic.events[-1].description


def test_a_call_that_was_made_for_the_old_layout_is_cut_anew(elastic):
    @raypar.split
    def mark(rows):
        return [(each, raypar.current().coords.dp) for each in rows["a"]]

    other = another_caller(elastic)
    view = elastic.with_layout("pp=2")
    try:
        elastic.resize("dp=2")
        assert other.run(mark, {"a": list("xyz")}) == [("x", 0), ("y", 0), ("z", 1)] and other.layout.dp == 2
        assert view.run(lambda: raypar.current().coords.pp) == [0, 1]
    finally:
        elastic.resize("tp=2")
    with pytest.raises(raypar.UsageError, match="made for the ranks of dp=2, and the world has become tp=2"):
        other.run(str, raypar.per_rank([1, 2]))


def test_a_resize_that_cannot_work_changes_nothing(elastic, faults):
    before, plain = pids(elastic), elastic.spawn(list, "a")
    counter = elastic.spawn(Counter)
    counter.add(raypar.per_rank([1, 2]))
    with pytest.raises(raypar.UsageError, match="from tp=2 to dp=2: count differs between ranks 0 and 1"):
        elastic.resize("dp=2")
    with counter.drawing.stream() as draws:
        next(draws)
        with pytest.raises(raypar.UsageError, match="a stream on a stateful object is open"):
            elastic.resize("dp=2")
    with pytest.raises(raypar.PlacementError, match="no room for dp=4000"):
        elastic.resize("dp=4000")
    assert (pids(elastic), counter.read(), plain.copy()) == (before, [1, 2], [["a"]] * 2)


@raypar.stateful("rule")
class Ruled:
    def __init__(self):
        self.rule = abs

    def choose(self, factor):
        self.rule = lambda value: factor * value


def test_an_unlisted_attribute_is_built_again_unless_that_would_lose_an_optimizer(elastic):
    @raypar.stateful("model")
    class Late:
        def __init__(self):
            torch.manual_seed(0)
            self.model = raypar.nn.tensor_parallel(torch.nn.Sequential(torch.nn.Linear(2, 4)), {"0": "gather"})
            self.row = self.optimizer = None

    late = elastic.spawn(Late)
    elastic.run(lambda it: setattr(it, "row", it.model[0].weight.data[0]), late)
    elastic.resize("dp=2")
    assert elastic.run(lambda it: (it.row, it.model[0].weight.shape), late) == [(None, (4, 2))] * 2
    elastic.resize("tp=2")
    elastic.run(lambda it: setattr(it, "optimizer", raypar.nn.optimizer(torch.optim.AdamW, it.model)), late)
    with pytest.raises(raypar.UsageError, match=r"cannot be mapped.*optimizer"):
        elastic.resize("dp=2")


def test_stages_may_hold_different_numbers_of_modules(elastic):
    @raypar.stateful
    class Uneven:
        def __init__(self):
            torch.manual_seed(0)
            self.model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
            for layer in self.model:
                layer.kernels = {"rotary": torch.nn.Identity()}  # As transformers' attention has.
            self.pipeline = raypar.nn.pipeline(self.model)

    uneven = elastic.spawn(Uneven)
    expected = elastic.run(lambda it: it.pipeline(torch.ones(1, 2)), uneven)[-1]
    elastic.resize("pp=2")
    found = elastic.run(lambda it: it.pipeline(torch.ones(1, 2)), uneven)[-1]
    elastic.resize("tp=2")
    torch.testing.assert_close(found, expected)


def test_functions_that_differ_between_ranks_are_not_taken_for_equal(elastic):
    (ruled := elastic.spawn(Ruled)).choose(raypar.per_rank([1, 2]))
    with pytest.raises(raypar.UsageError, match="rule differs between ranks 0 and 1"):
        elastic.resize("dp=2")
    assert elastic.run(lambda it: it.rule(3), ruled) == [3, 6]


def test_a_constructor_that_fails_under_the_new_layout_brings_the_old_one_back(elastic):
    class Particular(Counter):
        def __init__(self):
            super().__init__()
            assert raypar.current().layout.tp == 2, "tp must be 2"

    counter = elastic.spawn(Particular)
    counter.add(4)
    with pytest.raises(raypar.RankError, match="tp must be 2") as caught:
        elastic.resize("pp=2")
    assert "goes on as tp=2" in caught.value.__notes__[-1] and counter.add() == [5, 5]


@pytest.mark.long
@pytest.mark.parametrize("point", ["snapshot", "constructor"])
def test_a_kill_in_a_resize(elastic, faults, point):
    train_under(elastic, faults, ["pp=2", "tp=2"], lambda: elastic.run(int) and faults.arm(point, 1))
    assert faults.are_spent()


@pytest.mark.long
def test_a_world_that_does_not_heal_can_be_resized_and_restarted(local_ray, faults):
    with raypar.launch("dp=1") as world:
        plain = world.spawn(list, "a")
        train_under(world, faults, ["tp=2,dp=2", "dp=2"], keeps_processes=DEVICE == "cpu")  # GPUs must be freed.
        with pytest.raises(raypar.RankDied, match="not marked"):
            plain.copy()
        world.restart()
        assert plain.copy() == [["a"]] * 2


@pytest.mark.long
@pytest.mark.parametrize("lora", [False, True])
def test_a_pretrained_model_is_resized_and_its_weights_are_not_read_again(elastic, tmp_path, lora):
    @raypar.stateful("model", "optimizer")
    class Tuner:
        def __init__(self, folder):
            from raypar.nn.models import conversion

            self.reads = []
            read = conversion.ConvertedFiles.read
            conversion.ConvertedFiles.read = lambda files, key, held: self.reads.append(key) or read(files, key, held)
            try:
                self.model = nn.from_pretrained(folder)
                self.first_norm = [
                    each.detach().clone() for name, each in self.model.named_parameters() if "0.input" in name
                ]
                self.reference = nn.from_pretrained(folder)
            finally:
                conversion.ConvertedFiles.read = read
            self.pipeline = nn.pipeline(self.model)
            self.model = adapted(self.model)
            self.optimizer = nn.optimizer(torch.optim.AdamW, self.model, lr=0.01)

        @raypar.split(join="list")
        def step(self, batch):
            self.optimizer.zero_grad()
            loss = self.pipeline.step(batch)
            self.optimizer.step()
            return loss

        @raypar.readonly
        def check(self, whole):
            for name, held in inventory(self.reference).items():
                for offsets, block in held.blocks():
                    assert block.cpu().equal(
                        whole[name][tuple(map(slice, offsets, map(sum, zip(offsets, block.shape, strict=True))))]
                    )
            assert all(each.cpu().equal(whole["model.layers.0.input_layernorm.weight"]) for each in self.first_norm)
            return len(self.reads) - len(inventory(self.reference)) - len(self.first_norm)

    def adapted(model):
        if not lora:
            return model
        import peft

        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))

    whole = oracle.tiny("llama")
    whole.save_pretrained(tmp_path / "model")
    batch = oracle.text()
    tuner = elastic.spawn(Tuner, tmp_path / "model")
    expected = [tuner.step(batch)[0] for _ in range(5)]
    tuner = elastic.spawn(Tuner, tmp_path / "model")
    found = [tuner.step(batch)[0]]
    os.kill(pids(elastic)[0], signal.SIGKILL)
    found.append(tuner.step(batch)[0])
    assert found == expected[:2] and tuner.check(whole.state_dict()) == [0, 0]
    for layout in ("pp=2", "dp=2", "tp=2"):
        elastic.resize(layout)
        found.append(tuner.step(batch)[0])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
