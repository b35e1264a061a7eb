"""Adding up a step's gradients: over its microbatches, and then over all ranks that hold the same weights."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from raypar.errors import UsageError
from raypar.nn.checks.replicas import unequal_tensors
from raypar.nn.collectives import host, mappings
from raypar.nn.collectives.host import device_group
from raypar.nn.models import fsdp, fsdp_hooks
from raypar.nn.models.lora import without_peft
from raypar.nn.shards.info import info_of, rank_of
from raypar.nn.shards.inventory import LocalShard, inventory, is_dtensor, unwrapped
from raypar.nn.training import buckets, wide_gradients
from raypar.nn.training.slices import Slicing, is_sliced, replica_axes, set_local_gradients, slicing_of
from raypar.patches import torch_internals
from raypar.patches.torch_internals import local_part
from raypar.rank import torn
from raypar.rank.context import Rank

# By model, the epoch in which its replicas were found alike. A failure may have left only some ranks with that note.
_compared: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()


class _GradientPath(NamedTuple):
    """The way from one parameter's gradient in a backward pass to its final one."""

    factor: float  # Each term is multiplied by it.
    group: ProcessGroup | None  # The replicas, if their sum has yet to be made.
    slicing: Slicing  # The part of that sum which this rank keeps.
    is_packed: bool  # Whether its slices are copied into a bucket.
    over_etp: bool  # It is an expert's, which all etp ranks hold whole.
    keeps_earlier: bool  # Of the ranks whose terms are summed, only one may begin with an earlier step's gradient.
    is_expert: bool


class GradientSums:
    """The gradients of one step, apart from `.grad` until `finish`.

    With `are_means` the backward passes start from the mean loss, so their gradients go right into those of earlier steps.
    Otherwise they start from summed losses, and are kept apart until they have been divided by the count.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, are_means: bool) -> None:
        if isinstance(model, DistributedDataParallel):
            raise UsageError("DDP reduces its own gradients. Use it, or nn.pipeline and reduce_gradients; not both.")
        self.is_last_pass = False  # Whether the running backward pass is its parameters' last.
        self._me = rank_of(model)
        self._dtype = dtype
        self._are_means = are_means
        fsdp.reshard(model)
        model = without_peft(unwrapped(model))
        _require_equal_start(model, self._me)
        stages = info_of(model).stages
        held = {name: shard for name, shard in inventory(model).items() if shard.tensor.requires_grad}
        self._tied = {name: (on, held.get(name)) for name, on in (stages.tied if stages else {}).items()}
        self._meshes: set[object] = set()  # FSDP's that have been checked, each with the replicas' group.
        self._paths = {
            shard.tensor: self._path_of(shard, not stages or stages.counts_here(name)) for name, shard in held.items()
        }
        self._slicings = {parameter: path.slicing for parameter, path in self._paths.items()}
        self._earlier: dict[Tensor, Tensor] = {}  # This rank's part of the gradients of earlier steps.
        self._has_begun = False  # Whether any of those has gone into this step's.
        self._sums: dict[Tensor, Tensor] = {}  # Of this rank's terms that have not been sent.
        self._final: set[Tensor] = set()  # The parameters whose last pass has come by.
        self._unsent = self._in_buckets(self._paths)
        self._sent: set[Tensor] = set()  # The parameters for which this rank has sent a term.
        self._reduced: dict[Tensor, Tensor] = {}
        self._moving: deque[Any] = deque()

    @property
    def has_earlier(self) -> bool:
        return bool(self._earlier)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """In this block, take each gradient as a backward pass makes it. Call `finish` within it.

        If it raises, `.grad` is left as it was, or else marked as spoilt.
        """
        torn.require_sound_gradients(self._paths)
        self._earlier = {
            parameter: slicing.of(parameter.grad)
            for parameter, slicing in self._slicings.items()
            if parameter.grad is not None
        }
        had_gradients = list(self._earlier)
        try:
            with contextlib.ExitStack() as stack:
                for parameter in self._paths:
                    parameter.grad = None
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(self._take))
                yield
        except BaseException:
            self._abandon(had_gradients)
            raise

    def reduce_stored(self, totals: Tensor) -> list[float]:
        """`finish`, on the gradients that backward passes have left in `.grad`. If it raises, they are spoilt."""
        torn.require_sound_gradients(self._paths)
        had_gradients = [parameter for parameter in self._paths if parameter.grad is not None]
        self._has_begun = True
        try:
            for parameter in had_gradients:
                self._take(parameter)
            return self.finish(totals)
        except BaseException:
            self._abandon(had_gradients)
            raise

    def finish(self, totals: Tensor) -> list[float]:
        """Sum the gradients over the ranks, and put them in `.grad`. It waits for the device once.

        `totals` has this rank's loss and count, which only the last stage may have. Returns their sums over all ranks.
        """
        for parameter in self._paths:
            self._begin(parameter)
        self._send_all(self._unsent)
        summed, used, late = self._tally(totals)
        # A gradient may grow after it has been sent, as under reentrant checkpointing.
        first, self._reduced = self._reduced, {}
        self._send_all(self._in_buckets(late))
        for work in self._moving:
            work.wait()
        for parameter, rest in self._reduced.items():
            first[parameter] += rest
        found = first | self._sums
        gradients = {
            parameter: found[parameter] if parameter in found else torch.zeros_like(local_part(parameter))
            for parameter in used
        }
        self._sum_copies(gradients)
        if not self._are_means and gradients:
            torch_internals.foreach_div_(list(gradients.values()), max(1, summed[1]))
        while self._earlier:
            parameter, earlier = self._earlier.popitem()
            self._has_begun = True
            gradients[parameter] = self._wide(gradients[parameter]).add_(earlier) if parameter in used else earlier
        self._publish(gradients)
        return summed

    def _path_of(self, held: LocalShard, is_first_stage: bool) -> _GradientPath:
        me = self._me
        is_over_tp = held.is_expert and held.shard and not held.shard.experts
        if is_over_tp and me.layout.groups("etp") != me.layout.groups("tp"):
            raise UsageError(f"Experts that are sharded over tp need etp groups equal to tp's, unlike {me.layout}.")
        is_whole_expert = held.is_expert and not held.shard
        # All tp ranks of a share send its tokens to whole experts, which so see each token tp times.
        factor = 1 / me.size("tp") if is_whole_expert else 1.0
        group: ProcessGroup | None = device_group(me, *replica_axes(held))
        assert group is not None
        if is_dtensor(held.tensor):
            if (pair := (held.tensor.device_mesh, group)) not in self._meshes:  # type: ignore[attr-defined]
                fsdp.require_over_replicas(held, group)
                self._meshes.add(pair)
            factor *= group.size()  # FSDP has taken the mean over them.
        if is_dtensor(held.tensor) or group.size() == 1:
            group = None
        slicing = slicing_of(held, me) if is_sliced(held.tensor) else Slicing()
        is_packed = slicing.group is None or buckets.needs_packing(held.tensor, slicing.dim, slicing.group.size())
        over_etp = is_whole_expert and me.size("etp") > 1
        is_first = group is None or slicing.group is not None or not group.rank()
        keeps_earlier = is_first and is_first_stage and not (over_etp and me.coords.etp)
        return _GradientPath(factor, group, slicing, is_packed, over_etp, keeps_earlier, held.is_expert)

    def _in_buckets(self, parameters: Iterable[Tensor]) -> dict[ProcessGroup, deque[list[Tensor]]]:
        """Return each group's buckets, in the order in which a backward pass fills them."""
        by_kind = defaultdict(list)
        order = {parameter: -number for number, parameter in enumerate(parameters)}
        for parameter in reversed(order):
            if (path := self._paths[parameter]).group is not None:
                by_kind[path.group, path.slicing.group is None, path.is_packed].append(parameter)
        by_group: defaultdict[ProcessGroup, list[list[Tensor]]] = defaultdict(list)
        for (group, *_), members in by_kind.items():
            by_group[group] += buckets.buckets_of(members, buckets.bucket_bytes(group))
        return {group: deque(sorted(found, key=lambda bucket: order[bucket[-1]])) for group, found in by_group.items()}

    def _take(self, parameter: Tensor) -> None:
        """Move a parameter's `.grad` into its sum, and send the buckets that are then complete."""
        if (grad := parameter.grad) is None:
            return
        grad, parameter.grad = local_part(grad) if is_dtensor(grad) else grad.detach(), None
        path = self._paths[parameter]
        self._begin(parameter)
        if parameter in self._sums:
            self._sums[parameter] = self._wide(self._sums[parameter]).add_(grad, alpha=path.factor)
        else:  # A single term loses nothing in its own type.
            self._sums[parameter] = grad if path.factor == 1 else self._wide(grad).mul_(path.factor)
        if self.is_last_pass and path.group is not None:
            self._final.add(parameter)
            unsent = self._unsent[path.group]
            while unsent and self._final.issuperset(unsent[0]):
                self._send(unsent.popleft())

    def _begin(self, parameter: Tensor) -> None:
        """Start a parameter's sum from the gradient of earlier steps, so that the two are never held side by side."""
        if self._are_means and parameter in self._earlier:
            self._has_begun = True
            earlier, path = self._earlier.pop(parameter), self._paths[parameter]
            if path.keeps_earlier and path.slicing.group is None:
                self._sums[parameter] = earlier
            elif path.keeps_earlier:
                self._sums[parameter] = earlier.new_zeros(parameter.shape)
                path.slicing.of(self._sums[parameter]).copy_(earlier)

    def _send_all(self, unsent: Mapping[ProcessGroup, deque[list[Tensor]]]) -> None:
        for queue in unsent.values():
            while queue:
                self._send(queue.popleft())

    def _send(self, bucket: list[Tensor]) -> None:
        """Begin to sum a bucket over the replicas. A gradient that this rank lacks counts as zero."""
        while self._moving and self._moving[0].is_completed():
            self._moving.popleft().wait()  # That frees what it has sent.
        self._sent.update(parameter for parameter in bucket if parameter in self._sums)
        terms = [
            self._sums.pop(parameter) if parameter in self._sums else torch.zeros_like(parameter)
            for parameter in bucket
        ]
        path, dtype = self._paths[bucket[0]], wide_gradients.wide_type(bucket[0].dtype, self._dtype)
        assert path.group is not None
        if path.slicing.group is None:
            work, sums = buckets.start_all_reduce(terms, dtype, path.group)
        elif not path.is_packed:
            work, sums = buckets.start_unpacked_reduce_scatter(terms, dtype, path.group)
        else:
            dims = {term: self._slicings[parameter].dim for term, parameter in zip(terms, bucket, strict=True)}
            work, sums = buckets.start_reduce_scatter(dims, dtype, path.group)
        self._moving.append(work)
        self._reduced.update(zip(bucket, sums, strict=True))

    def _tally(self, totals: Tensor) -> tuple[list[float], dict[Tensor, None], list[Tensor]]:
        """Sum `totals` over the ranks. Also return the parameters with a gradient on any, and those with one unsent."""
        me = self._me
        have = self._sent | {
            parameter for parameter, terms in self._sums.items() if not fsdp_hooks.was_idle(parameter) or terms.any()
        }

        def flags(parameters: list[Tensor]) -> list[bool]:
            is_late = [parameter in self._sums and self._paths[parameter].group is not None for parameter in parameters]
            return [parameter in have for parameter in parameters] + is_late

        dense, experts = ([p for p, path in self._paths.items() if path.is_expert is kind] for kind in (False, True))
        tied = [None if held is None else held.tensor for _, held in self._tied.values()]
        own = [parameter in have for parameter in tied] + flags(dense) + flags(experts)
        numbers = torch.cat([totals, host.upload(torch.tensor(own, dtype=totals.dtype, device="cpu"), me.device)])
        sizes = [len(totals), len(tied), 2 * len(dense), 2 * len(experts)]
        mappings.all_reduce(numbers[: sum(sizes[:2])], me.group("pp"))
        mappings.all_reduce(numbers[: sum(sizes[:3])], device_group(me, "dp", "cp"))
        if experts:
            mappings.all_reduce(numbers[sum(sizes[:3]) :], device_group(me, "etp", "edp"))
        summed, of_tied, of_dense, of_experts = (part.tolist() for part in numbers.cpu().split(sizes))
        me.process.raise_if_aborted()  # After an abort the numbers are garbage.
        self._tied = {
            name: entry for (name, entry), is_used in zip(self._tied.items(), of_tied, strict=True) if is_used
        }
        used = {held.tensor for _, held in self._tied.values() if held is not None}
        late = []
        for parameters, counts in ((dense, of_dense), (experts, of_experts)):
            used.update(parameter for parameter, count in zip(parameters, counts, strict=False) if count)
            late += [parameter for parameter, count in zip(parameters, counts[len(parameters) :], strict=True) if count]
        return summed, dict.fromkeys(parameter for parameter in self._paths if parameter in used), late

    def _sum_copies(self, gradients: dict[Tensor, Tensor]) -> None:
        """Sum the gradients of whole experts over etp, and those of tied weights over their stages."""
        me = self._me
        copied = [parameter for parameter in gradients if self._paths[parameter].over_etp]
        for bucket in buckets.buckets_of(copied, buckets.BUCKET_BYTES):
            dtype = wide_gradients.wide_type(bucket[0].dtype, self._dtype)
            terms = [gradients[parameter].to(me.device) for parameter in bucket]
            work, sums = buckets.start_all_reduce(terms, dtype, me.group("etp"))
            work.wait()
            gradients.update((p, total.to(local_part(p).device)) for p, total in zip(bucket, sums, strict=True))
        for stages, held in self._tied.values():
            is_at_ends = stages == me.layout._stages("embedding")
            own = None if held is None else self._wide(gradients[held.tensor]).contiguous()
            total = None if own is None else own.to(me.device)
            if not is_at_ends:  # The stages in between take part too, with zeros.
                forms = mappings.all_objects(None if own is None else (own.shape, own.dtype), me.host_group("pp"))
                shape, dtype = next(filter(None, forms))
                total = torch.zeros(shape, dtype=dtype, device=me.device) if total is None else total
            if total is not None:
                dist.all_reduce(total, group=me.group("embedding" if is_at_ends else "pp"))
            if held is not None and own is not None and total is not None:
                gradients[held.tensor] = total.to(own.device)

    def _abandon(self, had_gradients: list[Tensor]) -> None:
        """Put the gradients of earlier steps back; or if this step's have gone into them, mark them as spoilt."""
        self._sums, self._reduced = {}, {}
        for parameter in self._paths:
            parameter.grad = None
        if not self._has_begun:
            return self._publish(self._earlier)
        self._earlier = {}
        own = {parameter: torch.empty_like(self._slicings[parameter].of(parameter)) for parameter in had_gradients}
        self._publish(own)
        torn.spoil(parameter.grad for parameter in own if parameter.grad is not None)

    def _publish(self, gradients: Mapping[Tensor, Tensor]) -> None:
        # In the model's order, which is the same on all replicas.
        set_local_gradients({p: gradients[p] for p in self._paths if p in gradients}, self._slicings)

    def _wide(self, grad: Tensor) -> Tensor:
        return grad.to(wide_gradients.wide_type(grad.dtype, self._dtype))


def _require_equal_start(model: nn.Module, me: Rank) -> None:
    """Raise unless the replicas have equal weights."""
    if _compared.get(model, -1) == me.process.epoch:
        return
    torn.require_sound(model.parameters())
    if different := unequal_tensors(model, me, "dp", "cp", buffers=False):
        raise UsageError(
            f"The replicas have different weights, such as {next(iter(different))}, so their gradients are not one "
            "process's. Before the first step call nn.tensor_parallel(model, {}), or pass seed= to launch."
        )
    _compared[model] = me.process.epoch
