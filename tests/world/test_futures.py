"""A future as an argument, and shares by weight."""

import time

import pytest
import torch

import raypar
from raypar.rpc import actors


@raypar.split
def doubled(rows):
    return {"x": rows * 2}


@raypar.split("batch", "offsets")
def with_replica(batch, offsets):
    return batch["x"] + offsets, [raypar.current().coords.dp] * len(offsets)


@pytest.mark.parametrize(("source", "target"), [("tp=4", "dp=4"), ("dp=4", "tp=2,dp=2"), ("dp=2,pp=2", "tp=4")])
def test_a_future_is_split_as_its_result_would_be_and_does_not_pass_through_the_caller(
    world, source, target, monkeypatch
):
    rows, offsets = torch.arange(7.0 * 20_000).view(7, -1), torch.arange(7.0)[:, None]
    source, target = world.with_layout(source), world.with_layout(target)
    expected = target.run(with_replica, {"x": rows * 2}, offsets)
    fetched, get = [], actors.get
    monkeypatch.setattr(actors, "get", lambda *args: fetched.append(value := get(*args)) or value)
    future = source.submit(doubled, rows)
    assert target.run(lambda nested: float(nested[0]["x"][-1, -1]), [future]) == [2 * 139_999] * 4
    assert not any(isinstance(each, dict) for each in fetched)
    total, replicas = target.run(with_replica, future, offsets)
    assert torch.equal(total, expected[0]) and replicas == expected[1]


def test_a_future_of_each_kind_stands_for_its_result(world):
    futures = [world.submit(mark(lambda: raypar.current().rank)) for mark in (lambda fn: fn, raypar.one_result)]
    assert world.run(lambda *results: results, *futures) == [([0, 1, 2, 3], 0)] * 4
    assert world.spawn(list, futures[0]).pop() == [3] * 4


def test_a_call_is_skipped_if_its_argument_failed_or_was_cancelled(world):
    with pytest.raises(raypar.CallSkipped, match="its argument failed") as caught:
        world.run(print, world.submit(lambda: 1 / 0))
    assert isinstance(caught.value.__cause__, raypar.RankError)
    slow = world.submit(time.sleep, 600)
    waiting = world.submit(print, slow)
    slow.cancel()
    with pytest.raises(raypar.CallSkipped, match="was cancelled"):
        waiting.result(60)


def test_shares_by_weight_come_back_in_order(world):
    class Reader:
        @raypar.split(weights=lambda texts: [len(each) for each in texts])
        def read(self, texts):
            return [(each, raypar.current().coords.dp) for each in texts]

    world.publish("reader", world.spawn(Reader))
    texts = ["x" * 9, "a", "bb", "ccc", "dd"]
    assert world.get("reader").read(texts) == list(zip(texts, [0, 1, 1, 1, 1], strict=True))
