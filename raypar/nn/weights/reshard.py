"""Moving blocks of tensors straight from the ranks that hold them to those that need them."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import nn
from torch.distributed import ProcessGroup

from raypar.errors import UsageError
from raypar.nn.checks.replicas import agree
from raypar.nn.collectives import mappings
from raypar.nn.models import adapter_files
from raypar.nn.models.lora import is_peft
from raypar.nn.shards.info import rank_of
from raypar.nn.shards.inventory import LocalShard
from raypar.nn.weights.catalog import Catalog, moves_of, view_of
from raypar.nn.weights.rounds import Transfer, exchange
from raypar.nn.weights.state import MODEL, ModelState, require_fit
from raypar.rank import torn
from raypar.rank.state import current

Side = nn.Module | tuple[nn.Module, torch.optim.Optimizer] | None


def reshard(source: Side, target: Side, *, link: str | None = None, merge: bool = False) -> None:
    """Copy one model's weights into another that is sharded differently. Call it on every rank.

    The two are on the same ranks, under layouts from `with_layout`. Or they are in two connected worlds: then both
    name the `link`, and each passes None for the other's side. `(model, optimizer)` pairs move the optimizer's too.
    With `merge`, a PEFT source gives a plain target its weights with the adapter added in.
    """
    if (source is None) + (target is None) != (link is not None):
        raise UsageError("Pass a source and a target; or across a link, this world's side and None for the other's.")
    group = current().link(link) if link is not None else current().group()
    old, new = _state(source), _state(target)
    if merge and old:
        if not is_peft(old.module) or old.has_optimizer:
            raise UsageError("merge=True is for a model from peft.get_peft_model, without its optimizer.")
        old.held = {MODEL + name: shard for name, shard in adapter_files.merged(old.module).items()}
    settings = mappings.merged(old.describe() if old else {}, group)
    extra_states = mappings.merged(old.extra_states() if old else {}, group)
    offer = ReshardPlan(agree(old.held, rank_of(old.module)).held if old else {}, group)
    answers = mappings.all_objects(new and (new.mismatch(offer.forms, settings), list(new.held)), group)
    if not offer.forms or not any(answers):
        raise UsageError(f"Both worlds of link {link!r} passed the same side. One passes the source, one the target.")
    require_fit("The source", offer.forms, filter(None, answers))
    if new:
        new.expect(offer.forms)
    with torn.updating(new.module.parameters() if new else (), "nn.reshard"):
        offer.deliver(new.held if new else {})
        if settings:
            with contextlib.ExitStack() as stack:
                offer.deliver(stack.enter_context(new.across_types(offer.forms)) if new else {})
        if new:
            new.adopt(settings)
            new.set_extra_states(extra_states)


class ReshardPlan:
    """What the ranks of a group hold between them. All of them make it, and deliver it, together."""

    def __init__(self, held: Mapping[str, LocalShard], group: ProcessGroup) -> None:
        self._group = group
        self._offered = Catalog(held, group, owned=True)
        self.forms = self._offered.forms

    def deliver(self, wanted: Mapping[str, LocalShard]) -> None:
        """Fill this rank's `wanted` tensors."""
        me = self._group.rank()
        needs = Catalog(wanted, self._group, owned=False)
        sent: defaultdict[int, list[Transfer]] = defaultdict(list)
        received: defaultdict[int, list[Transfer]] = defaultdict(list)
        for key, box, source, target in moves_of(me, self._offered, needs):
            if source == target:
                view_of(needs.own[key], box).copy_(view_of(self._offered.own[key], box))
            elif source == me:
                sent[target].append(Transfer(view_of(self._offered.own[key], box), self.forms[key].dtype))
            else:
                received[source].append(Transfer(view_of(needs.own[key], box), self.forms[key].dtype))
        exchange(sent, received, self._group)


def _state(side: Side) -> ModelState | None:
    return None if side is None else ModelState(*side) if isinstance(side, tuple) else ModelState(side)
