"""Which blocks move in a reshard, and the rounds that carry them."""

import collections
import itertools
import math
import random
import types

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from raypar.layout.shares import share_bounds
from raypar.nn.weights import rounds
from raypar.nn.weights.catalog import moves_of
from tests.nn.oracle import on_device

quickly = settings(max_examples=100, derandomize=True, deadline=None)


@quickly
@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_views_of_a_range_of_elements_are_those_elements_and_no_copies(shape, data):
    tensor = torch.arange(math.prod(shape)).view(shape).permute(data.draw(st.permutations(range(len(shape)))))
    start, stop = sorted(data.draw(st.integers(0, tensor.numel())) for _ in range(2))
    views = list(rounds.elements_of(tensor, start, stop))
    assert [each for view in views for each in view.flatten().tolist()] == tensor.flatten()[start:stop].tolist()
    assert all(view.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr() for view in views)


def catalog(ranks, tp, dim, shape, keys):
    """`ranks` hold each key cut into `tp` blocks along `dim`, with as many replicas as they make."""
    holders = collections.defaultdict(list)
    for rank, span in zip(ranks, itertools.cycle(share_bounds(shape[dim], tp))):
        holders[tuple(span if at == dim else (0, size) for at, size in enumerate(shape))].append(rank)
    return types.SimpleNamespace(holders=dict.fromkeys(map(str, range(keys)), holders))


def size(box):
    return math.prod(stop - start for start, stop in box)


@quickly
@given(st.data())
def test_both_ends_list_the_same_moves_and_those_fill_each_block_once(data):
    def side(first):
        tp, dp, dim = (data.draw(st.integers(*span)) for span in ((1, 4), (1, 3), (0, 1)))
        return catalog(range(first, first + tp * dp), tp, dim, (7, 5), 2)

    offered, wanted = side(0), side(data.draw(st.sampled_from([0, 12])))
    moves = [list(moves_of(rank, offered, wanted)) for rank in range(24)]
    for pair in {move[2:] for own in moves for move in own}:
        sent, received = ([move for move in moves[end] if move[2:] == pair] for end in pair)
        assert sent == received
    for key, needers in wanted.holders.items():
        for box, target in ((box, target) for box, targets in needers.items() for target in targets):
            counts = torch.zeros(7, 5)
            for move in (each for each in moves[target] if (each.key, each.target) == (key, target)):
                counts[tuple(itertools.starmap(slice, move.box))] += 1
            assert counts[tuple(itertools.starmap(slice, box))].eq(1).all() and counts.sum() == size(box)


def test_replicas_share_the_sending():
    offered, wanted = catalog(range(32), 8, 0, (64, 8), 80), catalog(range(32, 40), 8, 0, (64, 8), 80)
    assert {sum(size(move.box) for move in moves_of(rank, offered, wanted)) for rank in range(32)} == {80 * 64 // 4}


def test_all_pairs_move_at_once_in_as_many_rounds_as_the_busiest_rank_needs(world):
    def between(source, target):
        dice = random.Random(f"{source} {target}")
        shapes = [(dice.randint(1, 30), dice.randint(1, 30)) for _ in range(6)]
        kinds = torch.float64, torch.bfloat16, torch.uint8
        return [
            on_device(torch.arange(math.prod(each)).view(each).add(source).to(dice.choice(kinds)).T) for each in shapes
        ]

    def transfers(by_peer):
        return {peer: [rounds.Transfer(each, each.dtype) for each in own] for peer, own in by_peer.items()}

    def run():
        me, real, sizes = dist.get_rank(), dist.all_to_all_single, []
        sent = {peer: between(me, peer) for peer in range(4) if peer != me}
        expected = {peer: between(peer, me) for peer in sent}
        received = {peer: [torch.zeros_like(each) for each in own] for peer, own in expected.items()}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rounds, "ROUND_BYTES", 1024)
            patch.setattr(dist, "all_to_all_single", lambda *all, **rest: (sizes.append(all[3]), real(*all, **rest)))
            rounds.exchange(transfers(sent), transfers(received), dist.group.WORLD)
        torch.testing.assert_close(received, expected, rtol=0, atol=0)
        assert all(sum(each) <= 1024 + 3 * rounds.ALIGNMENT and each.count(0) == 1 for each in sizes)
        return len(sizes), max(sum(each.nbytes for own in side.values() for each in own) for side in (sent, received))

    counts, loads = zip(*world.run(run), strict=True)
    assert 5 < counts[0] <= max(loads) // 1024 + 2
