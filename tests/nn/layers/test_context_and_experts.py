import pytest
import torch
from torch.nn import functional

import raypar
from raypar import nn
from tests.nn.oracle import assert_same, assert_same_step, close, on_device, own_rows


@pytest.mark.parametrize("length", [7, 2, 0])
def test_a_sequence_comes_back_as_it_was(world, length):
    def check():
        whole = on_device(torch.arange(2.0 * length).view(2, length)).requires_grad_()
        share = nn.split_sequence(whole)
        back = nn.gather_sequence(share)
        assert torch.equal(back, whole)
        (back * whole.detach()).sum().backward()
        close(nn.split_sequence(whole.grad), 4 * share.detach())  # The four ranks' losses add up.
        return share.size(1)

    sizes = world.with_layout("cp=4").run(check)
    assert sum(sizes) == length and max(sizes) - min(sizes) <= 1


class Attention(torch.nn.Module):
    def __init__(self, heads, pairs):
        super().__init__()
        torch.manual_seed(0)
        self.sizes, self.qkv = [heads, pairs, pairs], torch.nn.Linear(5, (heads + 2 * pairs) * 4)

    def forward(self, x, attend):
        return attend(*self.qkv(x).unflatten(-1, (sum(self.sizes), 4)).transpose(1, 2).split(self.sizes, 1))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("layout", "rows", "length", "heads", "pairs"),
    [("cp=2,dp=2", 3, 7, 9, 3), ("cp=2,dp=2", 1, 7, 3, 3), ("cp=4", 2, 3, 5, 1), ("cp=4", 2, 9, 2, 2)],
)
def test_ulysses_attention_matches_one_process(world, layout, rows, length, heads, pairs, causal):
    def check():
        whole, sharded, x = Attention(heads, pairs), on_device(Attention(heads, pairs)), torch.randn(rows, length, 5)
        expected = whole(
            x, lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=causal, enable_gqa=True)
        )
        (expected.square().sum() / (rows * length)).backward()
        own = nn.split_sequence(own_rows(on_device(x)))
        got = sharded(own, lambda *qkv: nn.ulysses_attention(*qkv, causal=causal))
        close(got, nn.split_sequence(own_rows(expected), dim=2))
        got.square().sum().backward()
        tokens = nn.reduce_gradients(sharded, own.shape[:2].numel())
        assert_same_step(sharded, whole)
        return tokens

    assert world.with_layout(layout).run(check) == [rows * length] * 4


def test_a_share_that_runs_nothing_gets_the_others_gradients(world):
    def check():
        whole, sharded, x = Attention(1, 1), Attention(1, 1), torch.randn(2, 5)
        whole.unused, sharded.unused = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        on_device(sharded)
        whole.qkv(x).sum(1).mean().backward()
        if len(own_rows(x)):
            sharded.qkv(own_rows(on_device(x))).sum().backward()
        nn.reduce_gradients(sharded, len(own_rows(x)))
        assert_same_step(sharded, whole)
        return sharded.unused.weight.grad

    assert world.with_layout("dp=4").run(check) == [None] * 4


def _expert(number):
    torch.manual_seed(number)
    return torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.GELU(), torch.nn.Linear(7, 4))


class Mixture(torch.nn.Module):
    """Top 2 of 5 experts, of which the last two are never chosen: at ep=2 that is all of one rank's."""

    def __init__(self, sharded):
        super().__init__()
        torch.manual_seed(9)
        self.before, self.router = torch.nn.Linear(4, 4), torch.nn.Linear(4, 3)
        self.experts = nn.Experts(5, _expert) if sharded else torch.nn.ModuleList(map(_expert, range(5)))

    def forward(self, x):
        x = self.before(x)
        weights, choices = self.router(x).softmax(-1).topk(2)
        if isinstance(self.experts, nn.Experts):
            return self.experts(x, choices, weights)
        everything = torch.stack([each(x) for each in self.experts], -2)
        return (everything * x.new_zeros(*x.shape[:-1], 5).scatter(-1, choices, weights)[..., None]).sum(-2)


@pytest.mark.parametrize(
    ("layout", "rows", "plan"),
    [
        ("dp=4,ep=2", 9, None),
        ("dp=4,ep=4", 3, None),  # One share is empty.
        ("tp=2,dp=2,ep=2", 5, None),
        ("tp=2,dp=2,ep=2,etp=1", 5, None),
        ("tp=2,dp=2,ep=2", 5, {"experts.*.0": "column", "experts.*.2": "row"}),
    ],
)
def test_experts_match_one_process_and_are_saved_whole(world, tmp_path, layout, rows, plan):
    def check():
        whole, sharded = Mixture(False), Mixture(True).to(raypar.current().device)
        if plan:
            nn.tensor_parallel(sharded, plan)
        x = torch.randn(rows, 3, 4, generator=torch.Generator().manual_seed(1))
        expected, got = whole(x), sharded(own_rows(x).to(raypar.current().device))
        close(got, own_rows(expected))
        expected.square().sum((1, 2)).mean().backward()
        got.square().sum().backward()
        nn.reduce_gradients(sharded, len(got))
        assert_same_step(sharded, whole)
        nn.save(tmp_path, sharded)
        blank = Mixture(False).apply(lambda each: getattr(each, "reset_parameters", int)())
        nn.load(tmp_path, blank)
        assert_same(blank, whole)
        return [int(each) for each in sharded.experts]

    held = world.with_layout(layout).run(check)
    assert {number for each in held for number in each} == set(range(5)) and max(map(len, held)) <= 3


def test_dispatch_drops_no_token_when_all_choose_one_expert(world):
    def check():
        def full(value):
            return on_device(torch.full((6, 1), value))

        tokens = full(float(raypar.current().rank))
        with pytest.raises(raypar.UsageError, match="chose expert 5, but they are numbered 0 to 4"):
            nn.dispatch(tokens, full(5), 5)
        sent = nn.dispatch(tokens, full(4), 5)
        close(nn.combine([rows + 1 for rows in sent.inputs.values()], sent, full(2.0)), 2 * (tokens + 1))
        return {number: len(rows) for number, rows in sent.inputs.items()}

    assert world.with_layout("dp=4,ep=4").run(check) == [{0: 0, 1: 0}, {2: 0}, {3: 0}, {4: 24}]
