"""Weights that a failure has left half updated are refused, until they have been written again."""

import pytest
import torch
import torch.distributed as dist

import raypar
from tests.helpers import sum_of_ranks


class Learner:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(2, 2, device=raypar.current().device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    def step(self, fails_before=(), fails_after=()):
        self.optimizer.zero_grad()
        self.model(self.model.weight.new_ones(2)).sum().backward()
        sum_of_ranks()
        if dist.get_rank() in fails_before:
            self.wait_for_steps()
            raise ArithmeticError
        self.optimizer.step()
        self.wait_for_steps()
        if dist.get_rank() in fails_after:
            raise ArithmeticError
        return self.model.weight[0, 0].item()

    def wait_for_steps(self):
        sum_of_ranks()

    def reset(self):
        self.model.load_state_dict({name: torch.zeros_like(each) for name, each in self.model.state_dict().items()})


def test_a_step_that_only_some_ranks_took_is_refused_until_the_weights_are_loaded(world):
    learner = world.spawn(Learner)
    with pytest.raises(raypar.RankError, match="ArithmeticError"):
        learner.step(fails_before=[1])
    for _ in range(2):
        with pytest.raises(raypar.RankError, match="These weights are torn"):
            learner.step()
    learner.reset()
    assert learner.step() == [pytest.approx(-0.1)] * 4


@pytest.mark.parametrize("failure", [{"fails_before": range(4)}, {"fails_after": [2]}])
def test_a_step_that_all_ranks_took_or_none_tears_nothing(world, failure):
    learner = world.spawn(Learner)
    with pytest.raises(raypar.RankError, match="ArithmeticError"):
        learner.step(**failure)
    assert len(set(learner.step())) == 1
