"""A call on a stateful object changes all ranks' state or none. No process dies here."""

import copy
import random
import tempfile
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import raypar
from tests import models
from tests.helpers import another_caller, beyond_the_sample, eventually
from tests.state import chaos
from tests.state.training import Trainer, assert_same_bits, batch_of, losses, unbroken


@raypar.stateful(every=1000, rebuilt=["runs"])
class Counter:
    def __init__(self):
        self.count = 0
        self.runs = []  # No state, so it shows what has run again.

    def add(self, amount=1, culprit=None):
        self.count += amount
        self.runs.append(raypar.current().replaying)
        print("added", amount)
        dist.barrier()
        if raypar.current().rank == culprit:
            raise ArithmeticError
        return self.count

    @raypar.readonly
    def read(self):
        return self.count

    def counting(self, steps):
        for _ in range(steps):
            self.count += 1
            yield self.count

    @raypar.readonly
    def drawing(self):
        while True:
            yield random.random()


def fail(counter):
    with pytest.raises(raypar.RankError, match="ArithmeticError"):
        counter.add(100, culprit=2)


@pytest.mark.parametrize("layout", ["tp=2,dp=2", "pp=2,dp=2", beyond_the_sample("tp=2,pp=2")])
def test_training_goes_on_bit_for_bit_after_an_error_at_any_point(world, faults, layout):
    view = world.with_layout(layout)
    expected, weights = unbroken(view, faults, 12)
    trainer, found = view.spawn(Trainer, faults), []
    points = {1: "step", 2: "snapshot", 4: "forward", 7: "backward", 9: "step"}
    for step in range(12):
        if step in points:
            faults.arm(points[step], 3, "raise")
            with pytest.raises(raypar.RankError, match="Injected"):
                trainer.step(batch_of(step))
        if step == 4:
            faults.arm("replay", 1, "raise")  # A restore that fails once is tried again.
        found += losses(trainer, [step])
    assert_same_bits((found, trainer.weights()), (expected, weights))


@pytest.mark.parametrize("style", ["ddp", "fsdp+tp"])
def test_torchs_own_parallel_models_are_restored(world, style):
    @raypar.stateful("model", "optimizer", every=2)
    class Marked(models.Trainer):
        def __init__(self, style):
            super().__init__(style)
            make = (
                ZeroRedundancyOptimizer if style == "ddp" else lambda params, kind, **options: kind(params, **options)
            )
            self.optimizer = make(list(self.layers.parameters()), torch.optim.SGD, lr=0.1, momentum=0.9)

        def step_and_fail(self):
            self.step()
            raise ArithmeticError

    oracle = models.Trainer()
    oracle.optimizer = torch.optim.SGD(oracle.layers.parameters(), lr=0.1, momentum=0.9)
    trainer = world.spawn(Marked, style)
    for step in range(3):
        models.train_and_compare(trainer, oracle, [step])
        with pytest.raises(raypar.RankError):
            trainer.backward(9, culprit=1) if step == 1 else trainer.step_and_fail()
    models.train_and_compare(trainer, oracle, [3])


def test_every_kind_of_state_comes_back_and_keeps_its_aliases(world):
    @raypar.stateful("parts", "tensor", "values", "later", "dice", "frozen", every=1)
    class Kinds:
        def __init__(self):
            self.parts = {"norm": torch.nn.BatchNorm1d(2), "rows": raypar.data.sampler(range(20))}
            self.tensor = self.alias = torch.zeros(3)
            self.frozen = torch.nn.Linear(2, 2).requires_grad_(False)
            self.values, self.later, self.dice = [], None, torch.Generator()

        def change(self, fail=False):
            self.parts["norm"](torch.randn(4, 2)).sum().backward()
            self.parts["rows"].set_epoch(self.parts["rows"].epoch + 1)
            me = raypar.current()
            self.tensor += torch.rand(3, generator=self.dice)
            self.tensor += torch.rand(3, generator=me.generator("tp"), device=me.device).cpu()
            self.frozen.weight.data.add_(1)  # Torch does not count this write.
            self.values.append((random.random(), np.random.rand(2), {1: torch.ones(2, dtype=torch.bfloat16)}))
            self.later = self.later or torch.optim.Adam(self.parts["norm"].parameters())
            self.later.step()
            self.parts["norm"].train(not fail)
            assert not fail

        @raypar.readonly
        def read(self):
            norm = self.parts["norm"]
            assert (
                self.alias is self.tensor and self.later.param_groups[0]["params"][0] is norm.weight and norm.training
            )
            own = norm.state_dict(), norm.weight.grad, self.later.state_dict()["state"], self.frozen.weight
            return copy.deepcopy((own, self.parts["rows"].epoch, self.tensor, self.values))

    def run(fails):
        world.run(
            lambda: (random.seed(0), np.random.seed(0), torch.manual_seed(0), raypar.current().generators.clear())[0]
        )
        kinds = world.spawn(Kinds)
        for _ in range(3):
            if fails:
                with pytest.raises(raypar.RankError):
                    kinds.change(fail=True)
            kinds.change()
            world.run(torch.rand, 1)  # A call that is in no log draws from the same generator.
        return kinds.read()

    assert_same_bits(run(fails=True), run(fails=False))


def test_a_replay_knows_that_it_is_one_and_shows_nothing(world, capsys):
    counter = world.spawn(Counter)
    assert counter.add(2) == [2] * 4 and world.run(lambda it, rows: it.add(len(rows)), counter, bytes(200_000))
    fail(counter)
    capsys.readouterr()
    assert counter.read() == [200_002] * 4 and not capsys.readouterr().out
    assert world.run(raypar.readonly(lambda it: it.runs), counter) == [[False, False, False, True, True]] * 4


def test_a_cancel_a_mismatch_and_an_unsendable_result_are_undone_too(world):
    counter = world.spawn(Counter)
    future = world.submit(lambda it: (it.add(), time.sleep(60)), counter)
    eventually(lambda: all("sleep" in each for each in world.stacks()))
    future.cancel()
    with pytest.raises(raypar.CollectiveMismatch):
        world.run(lambda it: it.add() and dist.get_rank() and dist.all_reduce(torch.ones(1)), counter)
    with pytest.raises(raypar.SerializationError):
        world.run(lambda it: it.add() and threading.Lock(), counter)
    assert counter.read() == [0] * 4


def test_the_log_holds_every_callers_calls(world):
    world.publish("counter", world.spawn(Counter))

    def call(index):
        counter = another_caller(world).get("counter")
        seen = []
        for step in range(6):
            fail(counter) if step == index + 2 else seen.append(counter.add()[0])
        return seen

    with ThreadPoolExecutor(3) as pool:
        assert sorted(each for seen in pool.map(call, range(3)) for each in seen) == list(range(1, 16))
    world._session.client.forget(world.get("counter")._raypar_key)


def test_what_cannot_be_replayed_goes_into_a_snapshot(world):
    class Holder:
        def __init__(self, counter):
            self.counter = counter

        def add(self):
            self.counter.add()

    counter, amounts = world.spawn(Counter), world.spawn(list, [5])
    world.run(lambda it, amounts: it.add(amounts.pop()), counter, amounts)
    fail(counter)
    counter.add(world.submit(raypar.one_result(lambda: 10)))
    fail(counter)
    world.spawn(Holder, counter).add()
    fail(counter)
    assert counter.read() == [16] * 4


def test_streams_go_on_through_another_calls_failure(world):
    counter = world.spawn(Counter)
    world.run(lambda: random.seed(3))
    with counter.counting.stream(4) as counts, counter.drawing.stream() as draws:
        seen = []
        for _ in range(3):
            seen.append((next(counts)[0], next(draws)[0]))
            fail(counter)
    dice = random.Random(3)
    assert seen == [(count, dice.random()) for count in (1, 2, 3)]
    fail(counter)
    assert counter.read() == [3] * 4 and world.run(lambda: random.random())[0] == dice.random()


@pytest.mark.parametrize(
    "change",
    [
        "it.steps += 1",
        "it.step(rows)",
        "it.schedule.step()",
        "next(it.model.parameters()).detach().zero_()",
        "next(it.model.parameters()).data.zero_()",
    ],
)
def test_a_readonly_call_that_changes_state_is_refused_and_undone(world, faults, change):
    trainer = world.spawn(Trainer, faults)
    before = trainer.weights()
    with pytest.raises(raypar.RankError, match=r"marked readonly, but changed Trainer\.\w+\. That is undone"):
        world.run(raypar.readonly(lambda it, rows: exec(change, {"it": it, "rows": rows})), trainer, batch_of(0))
    assert_same_bits(trainer.weights(), before)
    assert world.run(raypar.readonly(lambda it: (it.steps, it.schedule.last_epoch)), trainer) == [(0, 0)] * 4


def test_state_that_cannot_be_kept_is_refused(world, faults):
    class Logged:
        def __init__(self):
            self.file = tempfile.TemporaryFile()  # noqa: SIM115

    with pytest.raises(raypar.RankError, match=r"sets no such attribute\. Did you mean 'file'"):
        world.spawn(raypar.stateful("fiel")(type("Marked", (Logged,), {})))
    with pytest.raises(raypar.RankError, match=r"Marked\.file could not come back.*rebuilt=\['file'\]"):
        world.spawn(raypar.stateful(type("Marked", (Logged,), {})))
    world.spawn(raypar.stateful(rebuilt=["file"])(type("Marked", (Logged,), {})))
    expected = unbroken(world, faults, 2)[0]
    trainer = world.spawn(Trainer, faults)
    with pytest.raises(raypar.RankError, match=r"Trainer\.steps could not come back.* generator"):
        world.run(lambda it: setattr(it, "steps", (each for each in range(9))), trainer)
    assert losses(trainer, range(2)) == expected


def test_spawn_says_so_if_snapshots_cannot_fit(world):
    @raypar.stateful("large")
    class Large:
        def __init__(self):
            self.large = torch.empty(1 << 32, dtype=torch.uint8)  # It is never touched, and so takes no memory.

    with pytest.raises(raypar.UsageError, match=r"cannot fit in memory. This rank needs 8.0 GiB.* node's memory is \d"):
        world.spawn(Large)


def test_frozen_weights_are_stored_once_and_a_dropped_object_is_freed(local_ray):
    @raypar.stateful("model", every=1)
    class Adapted:
        def __init__(self):
            self.model = torch.nn.Sequential(torch.nn.Linear(500, 500).requires_grad_(False), torch.nn.Linear(500, 1))
            raypar.current().watched = weakref.ref(self.model)

        def step(self):
            self.model[1].weight.data.add_(1)

    def chunks():
        return ask(
            world, lambda it: it._world.record.ledger.snapshot and it._world.record.ledger.snapshot.parts[0].chunks
        )

    with raypar.launch("tp=2,dp=2") as world:  # The shared one keeps the objects whose handles other tests pickle.
        adapted = world.spawn(Adapted)
        first = chunks()
        adapted.step()
        assert (len(first), len(first.keys() & chunks())) == (3, 1)  # The frozen layer, the other, and the index.
        del adapted
        assert world.run(lambda: vars(raypar.current()).pop("watched")()) == [None] * 4 and not chunks()


def test_objects_that_are_dropped_together_are_all_freed(world):
    counters = [world.spawn(Counter) for _ in range(4)]
    world.run(lambda *its: vars(raypar.current()).update(watched=list(map(weakref.ref, its))), *counters[1:])
    del counters[1:]
    assert world.run(lambda: [each() for each in vars(raypar.current()).pop("watched")]) == [[None] * 3] * 4


def test_what_replicas_share_is_kept_once(world):
    @raypar.stateful
    class Replicated:
        def __init__(self, seed):
            torch.manual_seed(seed)
            self.model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(8)))

    for seeds, copies in (([0] * 4, 2), (range(4), 4)):  # It is not sharded, so each tp rank has a copy.
        held = world.spawn(Replicated, raypar.per_rank(seeds))
        parts = ask(world, lambda it: it._world.record.ledger.snapshot.parts)
        assert sum(sum(each.chunks.values()) for each in parts) == pytest.approx(copies * (8 << 20), rel=0.1)
        del held


def ask(world, question):
    import ray

    return ray.get(world._session.client.coordinator.__ray_call__.remote(question))


@pytest.mark.parametrize(
    "bad", [lambda: raypar.stateful(len), lambda: raypar.stateful(every=0), lambda: raypar.stateful("a")(len)]
)
def test_a_wrong_mark_is_refused(bad):
    with pytest.raises(raypar.UsageError):
        bad()


def test_a_short_chaos_run(world, faults, long):
    count = 200 if long else 15
    assert sum(chaos.run(world, faults, count, deaths=0, seed=1)[0].values()) == count
