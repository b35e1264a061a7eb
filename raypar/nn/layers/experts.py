"""Experts that are shared over ep, and the tokens' way to them and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.layout.grid import DENSE_AXES
from raypar.layout.shares import share_bounds
from raypar.nn.checks import guards, token_ids
from raypar.nn.collectives import mappings
from raypar.nn.rng.seeds import draw_seed, seeded
from raypar.nn.shards.info import rank_of, update_info
from raypar.rank.context import Rank
from raypar.rank.state import current


class Dispatched(NamedTuple):
    """What `dispatch` brought here. Only `inputs` is public: each of this rank's experts' tokens, by its number."""

    rows: Tensor  # All that has arrived, expert by expert.
    counts: Tensor  # Of each own expert's rows. It is on the host, unless there is no other ep rank.
    own: range
    by_expert: Tensor | None  # The order that sorts the arrived rows, unless they are sorted.
    by_target: Tensor  # The order that sorted the rows that left.
    sent: list[int]
    received: list[int]
    choices: torch.Size
    me: Rank

    @property
    def inputs(self) -> dict[int, Tensor]:
        return dict(zip(self.own, self.rows.split_with_sizes(self.counts.tolist()), strict=True))


def dispatch(tokens: Tensor, choices: Tensor, experts: int) -> Dispatched:
    """Send each of `[..., size]` tokens to its `[..., k]` chosen experts, of `experts` in all. None is dropped.

    Each ep rank has a contiguous share of the experts, and gets their tokens as the result's `inputs`.
    """
    return dispatch_as(current(), tokens, choices, experts)


def combine(outputs: Sequence[Tensor], dispatched: Dispatched, weights: Tensor) -> Tensor:
    """Bring back the experts' outputs, given in the order of `inputs`, and sum each token's by its `[..., k]` weights."""
    got, wanted = [len(output) for output in outputs], dispatched.counts.tolist()
    if got != wanted or weights.shape != dispatched.choices:
        raise UsageError(
            f"combine needs outputs of {wanted} rows and weights of {list(dispatched.choices)}, "
            f"not {got} and {list(weights.shape)}."
        )
    return combine_rows(torch.cat(list(outputs)), dispatched, weights.to(outputs[0].dtype))


def combine_rows(outputs: Tensor, dispatched: Dispatched, weights: Tensor) -> Tensor:
    """`combine`, on the outputs of all this rank's experts end to end."""
    rows = outputs if dispatched.by_expert is None else outputs[dispatched.by_expert.argsort()]
    back = mappings.all_to_all(rows, dispatched.received, dispatched.sent, dispatched.me.group("ep"))
    chosen = back[dispatched.by_target.argsort()].view(*dispatched.choices, back.size(-1))
    return (chosen * weights.unsqueeze(-1)).sum(-2)


class Experts(nn.ModuleDict):
    """This rank's share of `count` experts, each built by `make(number)` and named as in a whole `ModuleList`.

    An expert's replicas start with equal weights. `reduce_gradients`, `clip_grad_norm` and checkpoints know them.
    """

    def __init__(self, count: int, make: Callable[[int], nn.Module]) -> None:
        super().__init__()
        me = current()
        self.count = count
        update_info(self, rank=me, holds_experts=True)
        seed = draw_seed(me.generator(*DENSE_AXES))
        for number in range(*expert_bounds(count, me)[me.coords.ep]):
            with seeded(seed + number, me.device):
                self[str(number)] = make(number)
        if me.size("ep") > 1:
            guards.protect(self, "ep")

    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum of its chosen experts' outputs. An expert with no tokens runs on none."""
        dispatched = dispatch_as(rank_of(self), tokens, choices, self.count)
        return combine([self[str(number)](rows) for number, rows in dispatched.inputs.items()], dispatched, weights)


def expert_bounds(experts: int, me: Rank) -> list[tuple[int, int]]:
    """Return each ep rank's first expert, and the end of its share."""
    if experts < me.size("ep"):
        raise UsageError(f"{experts} experts cannot be shared among ep={me.size('ep')} ranks. Use a smaller ep.")
    return share_bounds(experts, me.size("ep"))


def dispatch_as(me: Rank, tokens: Tensor, choices: Tensor, experts: int, is_trusted: bool = False) -> Dispatched:
    """`dispatch`, for the rank `me`. If the choices are trusted to name experts, one ep rank alone need not read them."""
    if tokens.shape[:-1] != choices.shape[:-1] or choices.is_floating_point():
        raise UsageError(
            f"Tokens of {list(tokens.shape)} need whole-number choices of {[*tokens.shape[:-1], 'k']}, "
            f"not {choices.dtype} of {list(choices.shape)}."
        )
    flat = choices.flatten()
    bounds = expert_bounds(experts, me)
    group = me.group("ep")
    own = range(*bounds[me.coords.ep])
    wrong = token_ids.outside(flat, experts)
    # The last entry counts choices that name no expert.
    counts = torch.zeros(experts + 1, dtype=torch.int64, device=flat.device)
    counts.index_add_(0, flat.long().masked_fill(wrong, experts), torch.ones_like(flat, dtype=torch.int64))
    by_target = flat.argsort(stable=True)
    leaving = tokens.reshape(-1, tokens.size(-1))[by_target // choices.size(-1)]
    if is_trusted and len(bounds) == 1:
        return Dispatched(leaving, counts[:-1], own, None, by_target, [len(flat)], [len(flat)], choices.shape, me)
    coming = mappings.all_to_all(counts[:-1], [stop - start for start, stop in bounds], [len(own)] * len(bounds), group)
    # The layer's one wait for the device. No token is dropped or padded, so the shapes depend on the choices.
    known = torch.cat([counts, coming]).cpu()
    going = known[: experts + 1].tolist()
    table = known[experts + 1 :].view(len(bounds), len(own))
    me.process.raise_if_aborted()  # After an abort the counts are garbage, and would size the kernels below.
    if going[-1]:
        raise UsageError(f"A token chose expert {int(flat[wrong][0])}, but they are numbered 0 to {experts - 1}.")
    sent, received = [sum(going[start:stop]) for start, stop in bounds], table.sum(1).tolist()
    arrived = mappings.all_to_all(leaving, sent, received, group)
    numbers = torch.arange(len(own), device=flat.device).repeat(len(bounds))
    by_expert = numbers.repeat_interleave(coming, output_size=sum(received)).argsort(stable=True)
    return Dispatched(arrived[by_expert], table.sum(0), own, by_expert, by_target, sent, received, choices.shape, me)
