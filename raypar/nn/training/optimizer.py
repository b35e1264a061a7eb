"""An optimizer whose state is shared out over the replicas, with master weights."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from raypar.errors import UsageError
from raypar.nn.checks import guards
from raypar.nn.checks.elementwise import is_elementwise
from raypar.nn.checks.fingerprints import SKETCH_SIZE, are_alike, sketch
from raypar.nn.collectives import mappings
from raypar.nn.collectives.host import device_group
from raypar.nn.models import fsdp
from raypar.nn.shards import parts
from raypar.nn.shards.info import rank_of
from raypar.nn.shards.inventory import LocalShard, inventory, is_dtensor
from raypar.nn.training.buckets import all_gather_slices
from raypar.nn.training.master_weights import MasterWeights
from raypar.nn.training.slices import ScatteredGradient, Slicing, mark_sliced, slicing_of
from raypar.patches.torch_internals import local_part
from raypar.rank import torn
from raypar.rank.cuda_sync import settle
from raypar.rank.partial_tensor import without_parts

MASTER = "raypar_master"  # The slot of a parameter's state that has its master weights.
_STEP = "a step of nn.optimizer"
KERNELS = "fused", "foreach"  # The options that choose how torch makes an update, and not what it is.
SHARE = "raypar_share"  # The key of a `state_dict()` that says whose it is.


def optimizer(
    cls: Callable[..., torch.optim.Optimizer],
    model: nn.Module,
    shard: bool = True,
    master_dtype: torch.dtype | None = torch.float32,
    *,
    params: Iterable[Any] | None = None,
    **options: Any,
) -> torch.optim.Optimizer:
    """An optimizer in which each replica updates a slice of every parameter, and sends it to the others.

    Args:
        cls: An elementwise optimizer, such as `torch.optim.AdamW`.
        model: Sharded, cut into stages and on its device already. Its gradients must be reduced before each step.
        shard: Share the state out over dp and cp, and that of experts over their replicas.
        master_dtype: Narrower weights are updated through a copy of this type. With None there is no copy.
        params: Parameters or groups of them, as `cls` takes. By default, all that require a gradient.
        options: For `cls`, such as `lr`. Adam and AdamW are fused, unless you pass `fused` or `foreach`.
    """
    return DistributedOptimizer(cls, model, shard, master_dtype, params, options)


class DistributedOptimizer(torch.optim.Optimizer):
    """What `nn.optimizer` returns: ZeRO-1, with master weights.

    `param_groups` has the model's parameters, and `state` this rank's slices. `inner` makes the updates.
    """

    def __init__(
        self,
        cls: Callable[..., torch.optim.Optimizer],
        model: nn.Module,
        shard: bool,
        master_dtype: torch.dtype | None,
        params: Iterable[Any] | None,
        options: dict[str, Any],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"nn.optimizer takes the model, not a {type(model).__name__}. Pass groups as params=.")
        if master_dtype is not None and not (isinstance(master_dtype, torch.dtype) and master_dtype.is_floating_point):
            raise UsageError(f"master_dtype must be a floating type of torch, or None, not {master_dtype!r}.")
        fsdp.reshard(model)
        self._model = model
        self._me = rank_of(model)
        self._shard = shard
        self._master_dtype = master_dtype
        self._slicings: dict[Tensor, Slicing] = {}
        self._master_weights = MasterWeights()
        self._masters: dict[Tensor, Tensor] = {}  # By parameter.
        self._has_seen_reduced_gradients = False
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # A stage may have nothing to train.
        super().__init__([{"params": trained}] if params is None else list(params) or [{"params": []}], {})
        groups = [self._inner_group(group) for group in self.param_groups]
        is_sliced = bool(self._groups()) or any(map(is_dtensor, self._slicings))
        needs_trial = is_sliced or parts.axes_of(trained) & {"tp", "etp"}
        if needs_trial and not is_elementwise(partial(cls, **options), self._me.device):
            raise UsageError(
                f"{getattr(cls, '__name__', cls)} is not elementwise, so its step on slices is not one process's. "
                "Use an optimizer such as AdamW or SGD, or shard=False on a layout without tp."
            )
        if is_sliced:
            guards.protect_state(self, "dp")
        if not any(key in given for given in (options, *groups) for key in (*KERNELS, "differentiable")):
            options = options | _fastest(cls, model)
        self.inner = cls(groups, **options)
        self._ask_for_slices()
        torn.pair_optimizers(self, self.inner)
        self.defaults = self.inner.defaults
        self._publish()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "inner"):
            self.inner.add_param_group(self._inner_group(self.param_groups[-1]))
            self._ask_for_slices()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update this rank's slices, and gather all replicas' into the weights."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        fsdp.reshard(self._model)
        if groups := self._groups():
            if not self._has_seen_reduced_gradients:
                self._require_reduced_gradients()
            # Experts' replicas may differ in tp too, so only the whole stage takes in both kinds of group.
            self._meet(groups[0] if len(groups) == 1 else device_group(self._me, "tp", "dp", "cp"))
        settle(self._me.process)
        with torn.updating(self._masters, _STEP):
            self._update_slices()
            self._send_slices()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, which only the same rank of the same layout loads. `nn.save` stores the whole."""
        return {**without_parts(super().state_dict()), SHARE: self._whose()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (whose := state_dict.get(SHARE, "an ordinary optimizer")) != self._whose():
            raise UsageError(f"This is the state of {whose}, not of {self._whose()}. Use raypar.nn.save and nn.load.")
        self.load_slices(state_dict)

    @torch.no_grad()
    def load_slices(self, state_dict: dict[str, Any]) -> None:
        """Load a state that has been cut for this rank already."""
        # The inner optimizer would take a parameter that has only its master for one that has stepped.
        state = {key: dict(slots) for key, slots in state_dict["state"].items()}
        saved_masters = {key: slots.pop(MASTER) for key, slots in state.items() if MASTER in slots}
        groups = [
            saved | {key: own[key] for key in KERNELS if key in own}
            for saved, own in zip(state_dict["param_groups"], self.inner.param_groups, strict=True)
        ]
        self._ask_for_slices()
        self._master_weights.arrange(self._own_weights())
        self.inner.load_state_dict({"state": {key: state[key] for key in state if state[key]}, "param_groups": groups})
        keys = (key for group in groups for key in group["params"])
        for key, (parameter, master) in zip(keys, self._masters.items(), strict=True):
            if master.dtype != parameter.dtype:
                master.copy_(saved_masters.get(key, self._slicings[parameter].of(parameter)))
        self._publish()

    def slice_of(self, held: LocalShard) -> LocalShard:
        """The part of a parameter that this rank has the state of."""
        slicing = self._slicings[held.tensor]
        return slicing.place(held, slicing.of(held.tensor.detach()))

    def _own_weights(self) -> list[Tensor]:
        return [slicing.of(parameter) for parameter, slicing in self._slicings.items()]

    @torch.no_grad()
    def _inner_group(self, group: dict[str, Any]) -> dict[str, Any]:
        """Slice a group's parameters, and return the group of their masters for the inner optimizer."""
        held = {shard.tensor: shard for shard in inventory(self._model).values()}
        for parameter in group["params"]:
            if parameter not in held:
                raise UsageError("nn.optimizer takes the model's own parameters, once it is sharded.")
            slicing = self._slicings[parameter] = slicing_of(held[parameter], self._me) if self._shard else Slicing()
            self._masters[parameter] = self._master_weights.add(slicing.of(parameter.detach()), self._master_dtype)
        self._master_weights.arrange(self._own_weights())
        return {**_options(group), "params": [self._masters[parameter] for parameter in group["params"]]}

    def _ask_for_slices(self) -> None:
        """Have gradients reduce-scattered from now on, so that each replica gets only the slices that it updates."""
        for parameter, slicing in self._slicings.items():
            if slicing.group is not None:
                mark_sliced(parameter)

    def _groups(self) -> list[ProcessGroup]:
        """List the process groups that parameters are sliced over."""
        return list(dict.fromkeys(slicing.group for slicing in self._slicings.values() if slicing.group))

    def _require_reduced_gradients(self) -> None:
        """Raise unless all replicas have the same gradients.

        Otherwise each slice would follow one replica's gradient, and the replicas would stay equal all the same.
        """
        for group in self._groups():
            grads = [parameter.grad for parameter, slicing in self._slicings.items() if slicing.group is group]
            if any(isinstance(grad, ScatteredGradient) for grad in grads):  # Only a reduction makes those.
                continue
            total = torch.zeros(SKETCH_SIZE, dtype=torch.float64, device=self._me.device)
            for grad in grads:
                if grad is not None:
                    total += sketch(grad).to(total.device)
            sketches = mappings.all_objects(total.tolist(), group)
            for rank, theirs in zip(dist.get_process_group_ranks(group), sketches, strict=True):
                if not are_alike(sketches[0], theirs):
                    raise UsageError(
                        f"Rank {rank} has other gradients than the first replica, so no step was taken. After the "
                        "backward pass call raypar.nn.reduce_gradients(model, tokens), or use nn.pipeline or DDP."
                    )
        self._has_seen_reduced_gradients = True

    def _meet(self, group: ProcessGroup) -> None:
        """Have the device wait for the group, so that a rank which fails before the step tears nothing.

        Unlike a barrier, a CUDA graph may hold this.
        """
        dist.all_reduce(torch.zeros(1, device=self._me.device), group=group)

    @torch.no_grad()
    def _update_slices(self) -> None:
        for outer, inner in zip(self.param_groups, self.inner.param_groups, strict=True):
            inner.update(_options(outer))
        weights = self._own_weights()
        grads = [None if tensor.grad is None else slicing.of(tensor.grad) for tensor, slicing in self._slicings.items()]
        try:
            self._master_weights.prepare(weights, grads)
            self.inner.step()
        finally:
            self._master_weights.clear_gradients()
        self._publish()
        self._master_weights.copy_into(weights, grads)

    @torch.no_grad()
    def _send_slices(self) -> None:
        for group in self._groups():
            shared = {parameter: slicing.dim for parameter, slicing in self._slicings.items() if slicing.group is group}
            all_gather_slices(shared, group)
        if self._groups():
            settle(self._me.process)  # An abort after this step has ended must find no garbage in the weights.

    def _publish(self) -> None:
        """Show the inner optimizer's settings and state as this one's."""
        for outer, inner in zip(self.param_groups, self.inner.param_groups, strict=True):
            outer.update(_options(inner))
        self.state.clear()
        for parameter, master in self._masters.items():
            copy = {MASTER: master.data} if master.dtype != parameter.dtype else {}
            if state := self.inner.state.get(master, {}) | copy:
                self.state[parameter] = state

    def _whose(self) -> str:
        return f"rank {self._me.rank} of {self._me.layout}"


def _fastest(cls: Callable[..., torch.optim.Optimizer], model: nn.Module) -> dict[str, bool]:
    """Return the option with which one of torch's optimizers updates all parameters in a few operations."""
    held = [shard for shard in inventory(model).values() if shard.tensor.requires_grad]
    is_real = all(shard.tensor.is_floating_point() for shard in held)
    # A CPU's fused kernel rounds a tensor's last elements in another way, so copies of a key-value head would drift apart.
    would_drift = any(shard.shard and shard.shard.copied and local_part(shard.tensor).is_cpu for shard in held)
    if cls in (torch.optim.Adam, torch.optim.AdamW) and is_real and not would_drift:
        return {"fused": True}
    is_torchs = getattr(cls, "__module__", "").startswith("torch.optim.")
    return {"foreach": True} if is_torchs and "foreach" in inspect.signature(cls).parameters else {}


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
