"""A replay reaches what was committed, or costs that one object. raypar's own functions are safe in it."""

import json

import pytest
import torch

import raypar
from raypar import nn
from tests.state import programs
from tests.state.test_transactions import Counter, fail


@raypar.stateful(every=1000)
class Summer:
    def __init__(self):
        self.model = torch.nn.Linear(1, 1, bias=False).to(raypar.current().device)
        torch.nn.init.zeros_(self.model.weight)
        self.steps = 0

    def add(self, amount=1.0, fails=False):
        self.model.weight.data += amount
        self.steps += 1
        assert not fails

    def add_from(self, path):
        self.add(json.loads(path.read_text()))

    def save(self, folder):
        nn.save(folder, self.model, extra=self.steps)

    def load(self, folder):
        self.steps = nn.load(folder, self.model)

    @raypar.split
    def count(self, rows):
        self.add()
        return 0.5

    @raypar.readonly
    @raypar.one_result
    def read(self):
        return self.steps, self.model.weight.item()


def force_a_restore(summer):
    with pytest.raises(raypar.RankError, match="AssertionError"):
        summer.add(fails=True)


@pytest.mark.parametrize(("text", "why"), [("5", "Summer.model has come out differently"), ("", "JSONDecodeError")])
def test_a_replay_that_differs_or_raises_costs_that_object_alone(world, tmp_path, text, why):
    summer, counter, path = world.spawn(Summer), world.spawn(Counter), tmp_path / "amount"
    path.write_text("1")
    counter.add()
    summer.add_from(path)
    counter.add()
    path.write_text(text)
    force_a_restore(summer)
    for _ in range(2):
        with pytest.raises(raypar.StateLost, match=f"(?s)add_from, call 2 of 3.*{why}"):
            summer.read()
    fail(counter)
    assert counter.add() == [3] * 4 and world.run(int) == [0] * 4


def test_a_load_is_not_read_again_and_a_save_is_not_written_again(world, tmp_path):
    summer, other = world.spawn(Summer), world.spawn(Summer)
    other.add(10.0)
    other.save(tmp_path)
    summer.load(tmp_path)
    summer.add()
    summer.save(tmp_path)
    summer.add()
    world.run(raypar.readonly(lambda it: it.save(tmp_path)), summer)
    force_a_restore(summer)
    assert summer.read() == (3, 12.0)
    other.load(tmp_path)
    assert other.read() == (3, 12.0)


def test_a_call_whose_results_cannot_be_joined_has_changed_nothing(world):
    summer = world.with_layout("dp=4").spawn(Summer)
    with pytest.raises(raypar.RayparError, match="join"):
        summer.count(torch.ones(8))
    assert summer.read() == (0, 0.0)


def test_a_failed_call_that_changed_nothing_costs_no_restore(world):
    counter = world.spawn(Counter)
    counter.add()
    with pytest.raises(raypar.RankError, match="TypeError"):
        counter.add("one")
    assert world.run(raypar.readonly(lambda it: (it.count, it.runs)), counter) == [(1, [False])] * 4


def test_generated_trainers_equal_their_unbroken_runs(local_ray, long):
    for layout, others in (("dp=2", ["dp=1", "tp=2"]), ("tp=2", ["dp=2"]))[: 1 + long]:
        with raypar.launch(layout, on_death="replace") as world:
            tally = programs.run(world, range(60 if long else 8), 0.15, others)
        assert tally["refused"] < tally.total() / 2
