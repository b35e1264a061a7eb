"""Cutting a model down to one stage's layers, and running a part of its unchanged forward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from raypar.errors import RayparError, UsageError, describe_exception
from raypar.layout.shares import partition_layers
from raypar.nn.checks import guards
from raypar.nn.collectives.pipeline_p2p import Activations
from raypar.nn.layers.attention_interface import avoid_cudnn_attention
from raypar.nn.models.families import is_transformers
from raypar.nn.models.lora import admit_peft
from raypar.nn.models.outline import Outline, outline_of, traced_outline
from raypar.nn.models.placeholders import NOT_HERE, RemoteModule, parts_of
from raypar.nn.models.stage_pass import OUT_OF_ORDER, CannotCut, StageEnded, StagePass
from raypar.nn.models.trial_model import results_in
from raypar.nn.shards.info import info_of, rank_of, update_info
from raypar.nn.shards.inventory import is_dtensor, is_fsdp, slots_by_tensor
from raypar.util.attributes import replaced


class Stages:
    """This rank's stage of a model: which layers it holds, and how to run only those.

    Making it cuts the model down. `stages_of` does so once for each model.
    """

    def __init__(self, model: nn.Module, to_device: bool) -> None:
        avoid_cudnn_attention()
        me = rank_of(model)
        self.me = me
        self._stage = me.coords.pp
        self._pp = me.size("pp")
        vpp = me.layout.vpp or 1
        self.count = self._pp * vpp
        self._title = type(model).__name__
        outline = traced_outline(model) if self.count > 1 else outline_of(model) or Outline((), (), {}, {})
        if outline is None:
            raise UsageError(
                f"raypar cannot find the layers of a {self._title}. Put them in a torch.nn.ModuleList; or use a layout "
                "with pp=1."
            )
        if outline.refusal:
            raise self._entangled(outline.refusal)
        self._model = model
        self._outline = outline
        self._checked: set[object] = set()  # The chunks that have run soundly, each with the calls that it replayed.
        count = len(outline.layers)
        if self.count > max(1, count):
            raise UsageError(f"{count} layers cannot fill {self.count} stages. Use a smaller pp or vpp.")
        partition = partition_layers(count, self._pp, vpp) if count else [[range(0)]]
        self.chunks = {turn * self._pp + self._stage: layers for turn, layers in enumerate(partition[self._stage])}
        homes = homes_of(outline, partition)

        self.names: dict[str, tuple[str, ...]] = {}  # All the names of each tied tensor, by any of them.
        self.tied: dict[str, list[int]] = {}  # For each parameter that is on several stages, those stages.
        for tensor, places in slots_by_tensor(model).items():
            names = tuple(path for path, _, _ in places)
            if len(names) > 1:
                self.names |= dict.fromkeys(names, names)
            stages = stages_holding(names, homes, self._pp)
            if len(stages) > 1 and isinstance(tensor, nn.Parameter):
                self.tied[names[0]] = sorted(stages)
        for path, stages in homes.items():
            is_deep = path in outline.places or not outline.is_certain
            is_weightless = path in outline.places and isinstance(model.get_submodule(path), nn.Dropout)
            if self._stage not in stages and not is_weightless:
                model.set_submodule(path, RemoteModule(parts_of(model.get_submodule(path), is_deep)))
        # Only a stage need fit on the device, so the program could not have moved the model there.
        if to_device and all(parameter.is_cpu and not is_dtensor(parameter) for parameter in model.parameters()):
            model.to(me.device)
        self._lists = [model.get_submodule(path)._modules for path in outline.lists]
        update_info(model, stages=self, rank=me, outline=None)
        if self._pp > 1:
            for holder in {model, *map(model.get_submodule, outline.lists)}:
                guards.protect(holder, "pp")
        admit_peft()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for layer in self.layers if self._pp > 1 else ():
            guards.protect(layer, "pp")  # A copy of the model is a part too.

    @property
    def layers(self) -> list[nn.Module]:
        """All of the model's, with placeholders for those of other stages."""
        return [layer for table in self._lists for layer in table.values() if layer is not None]

    @property
    def called_layers(self) -> list[nn.Module]:
        """This stage's layers that the model's forward pass is sure to call, each as a whole."""
        layers = self.layers
        own = (layers[at] for chunk in self.chunks.values() for at in chunk)
        return [layer for layer in own if type(layer).forward is not nn.Module.forward]

    def rename(self, new: Mapping[str, str]) -> None:
        """Take note that tied tensors have been given new names."""
        self.names = {
            new.get(key, key): tuple(new.get(name, name) for name in names) for key, names in self.names.items()
        }
        self.tied = {new.get(name, name): stages for name, stages in self.tied.items()}

    def counts_here(self, name: str) -> bool:
        """Whether this is the first stage that holds a parameter, and so the one that counts it."""
        return name not in self.tied or self.tied[name][0] == self._stage

    def run(self, chunk: int, earlier: Activations | None, forward: Callable[[], Any]) -> Any:
        """Call `forward` so that only this chunk runs. Returns its `Activations`, or after the last the model's output."""
        if self.count == 1:
            return forward()
        weights = (parameter for parameter in self._model.parameters() if parameter.is_floating_point())
        like = next(weights, torch.empty(0))
        unknown = nn.Parameter(torch.full((), torch.nan, dtype=like.dtype, device=self.me.device), requires_grad=False)
        this_pass = StagePass(self._outline, self.chunks[chunk], earlier, unknown, not is_transformers(self._model))
        is_new = not self._outline.is_certain and (chunk, this_pass.replayed) not in self._checked
        try:
            with this_pass.installed(self._model), self._returning_at_end():
                output = forward()
            this_pass.require_all_replayed()
        except StageEnded as ended:
            output = ended.args[0]
        except CannotCut as error:
            raise self._entangled(str(error)) from None
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if is_new and (why := _fault_of_the_cut(error)):
                raise self._entangled(why) from error
            raise
        if chunk < self.count - 1 and not isinstance(output, Activations):
            raise self._entangled(OUT_OF_ORDER)
        if is_new and not self._has_nan(earlier):
            if earlier and self._has_nan(output):
                raise self._entangled("its modules use more of the earlier ones' work than their outputs")
            self._checked.add((chunk, this_pass.replayed))
        return output

    def _returning_at_end(self) -> contextlib.AbstractContextManager[None]:
        """Have a model under FSDP return its stage's output. FSDP's hooks would not run after an exception."""
        if not is_fsdp(self._model):
            return contextlib.nullcontext()
        return replaced(self._model, "forward", functools.partial(_until_end, self._model.forward))

    def _has_nan(self, output: Any) -> bool:
        tensors = output.tensors if isinstance(output, Activations) else results_in(output, self._model)
        return any(tensor.isnan().any() for tensor in tensors)

    def _entangled(self, why: str) -> UsageError:
        return UsageError(f"A {self._title} cannot be cut into stages: {why}. Or use a layout with pp=1.")


def _until_end(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except StageEnded as ended:
        return ended.args[0]


def _fault_of_the_cut(error: Exception) -> str | None:
    """Why a stage's first run failed, unless the placeholders cannot be the cause."""
    if str(error) == NOT_HERE:
        return "it calls a module on another stage than the one that has its weights"
    if isinstance(error, RayparError | torch.OutOfMemoryError | dist.DistError):
        return None
    return f"running one stage gave {describe_exception(error)}"


def homes_of(outline: Outline, partition: list[list[range]]) -> dict[str, set[int]]:
    """By a module's path, the stages that keep it."""
    stage_of = {at: stage for stage, chunks in enumerate(partition) for chunk in chunks for at in chunk}
    homes = {path: {stage_of[at]} for at, path in enumerate(outline.layers)}
    return homes | {path: {stage_of[at] for at in places} for path, places in outline.places.items()}


def stages_holding(names: tuple[str, ...], homes: dict[str, set[int]], pp: int) -> set[int]:
    """Return the stages that hold a tensor with these names."""
    return {stage for name in names for stage in _home_of(name, homes) or range(pp)}


def _home_of(name: str, homes: dict[str, set[int]]) -> set[int] | None:
    """Return the stages that hold the module around a parameter; None if all do."""
    while name and name not in homes:
        name = name.rpartition(".")[0]
    return homes.get(name)


def stages_of(model: nn.Module, to_device: bool = True) -> Stages:
    """Return a model's `Stages`, and cut the model down if that has not been done."""
    return info_of(model).stages or Stages(model, to_device)
