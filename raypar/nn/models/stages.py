"""Cutting a model down to one stage's layers, and running a part of its unchanged forward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raypar.errors import RayparError, UsageError, describe_exception
from raypar.layout.shares import partition_layers
from raypar.nn.checks import guards
from raypar.nn.layers.attention_interface import avoid_cudnn_attention
from raypar.nn.models.lora import admit_peft
from raypar.nn.models.outline import Outline, outline_of, outside
from raypar.nn.models.placeholders import (
    NOT_HERE,
    FakeEmbedding,
    RemoteModule,
    SkippedLayer,
    StageEnded,
    StageEntry,
    StageExit,
    UnknownActivation,
)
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
        outline = outline_of(model) or (Outline("") if self.count == 1 else None)
        if outline is None:
            raise UsageError(
                f"raypar cannot find the layers of a {self._title}. Put them in a torch.nn.ModuleList, each taking and "
                "returning one tensor; or use a layout with pp=1."
            )
        self._is_guessed = outline.is_guessed
        self._has_layers = bool(outline.layers) or isinstance(model, nn.Sequential)
        self._model = model
        self._unchecked = set(range(self.count) if outline.is_guessed else ())  # The chunks that have yet to run.
        self._layers: dict[str, Any] = model.get_submodule(outline.layers)._modules
        self._before = [_place(model, path) for path in outline.before]
        self._either = [_place(model, path) for path in outline.either]
        if self.count > max(1, len(self._layers)):
            raise UsageError(f"{len(self._layers)} layers cannot fill {self.count} stages. Use a smaller pp or vpp.")
        partition = partition_layers(len(self._layers), self._pp, vpp) if self._layers else [[range(0)]]
        self.chunks = {turn * self._pp + self._stage: layers for turn, layers in enumerate(partition[self._stage])}
        homes = homes_of(model, outline, partition)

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
            if self._stage not in stages:
                model.set_submodule(path, RemoteModule(model.get_submodule(path)))
        # Only a stage need fit on the device, so the program could not have moved the model there.
        if to_device and all(parameter.is_cpu and not is_dtensor(parameter) for parameter in model.parameters()):
            model.to(me.device)
        update_info(model, stages=self, rank=me)
        if self._pp > 1:
            for holder in {model, model.get_submodule(outline.layers)}:
                guards.protect(holder, "pp")
        admit_peft()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for layer in self._layers.values() if self._pp > 1 else ():
            guards.protect(layer, "pp")  # A copy of the model is a part too.

    @property
    def layers(self) -> list[nn.Module]:
        """All of the model's, with placeholders for those of other stages."""
        return list(self._layers.values())

    @property
    def called_layers(self) -> list[nn.Module]:
        """This stage's layers that the model's forward pass is sure to call, each as a whole."""
        own = (self.layers[at] for chunk in self.chunks.values() for at in chunk if self._has_layers)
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

    def run(self, chunk: int, hidden: Tensor | None, forward: Callable[[], Any]) -> Any:
        """Call `forward` so that only this chunk runs, from `hidden`. Returns its last layer's output, or the model's."""
        if self.count == 1:
            return forward()
        changes = self._placeholders(self.chunks[chunk], hidden)
        saved = [(table, dict(table)) for table, _ in changes]
        try:
            for table, change in changes:
                table.update(change)
            with self._returning_at_end():
                output = forward()
        except StageEnded as ended:
            output = ended.args[0]
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if chunk in self._unchecked and (why := _fault_of_the_cut(error)):
                raise self._entangled(why) from error
            raise
        finally:
            for table, before in saved:
                table.update(before)
        if chunk in self._unchecked:
            if hidden is not None and hidden.isfinite().all() and _first_tensor(output).isnan().any():
                raise self._entangled("its layers use more of the earlier ones' work than their last output")
            self._unchecked.remove(chunk)
        return output

    def _returning_at_end(self) -> contextlib.AbstractContextManager[None]:
        """Have a model under FSDP return its stage's output. FSDP's hooks would not run after an exception."""
        if not is_fsdp(self._model):
            return contextlib.nullcontext()
        return replaced(self._model, "forward", functools.partial(_until_end, self._model.forward))

    def _placeholders(self, own: range, hidden: Tensor | None) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Return the changes that make a forward pass run only the layers in `own`.

        Each is a module's table of children, and what to put in it.
        """
        keys = list(self._layers)
        layers: dict[str, nn.Module] = {key: StageExit(self._layers[key]) for key in keys[own.stop :]}
        if hidden is None or not (self._before or self._is_guessed):
            return [(self._layers, layers | {key: SkippedLayer(self._layers[key]) for key in keys[: own.start]})]
        first = layers[keys[own.start]] = StageEntry(self._layers[keys[own.start]], hidden)
        unknown = torch.full_like(hidden, torch.nan).as_subclass(UnknownActivation) if self._is_guessed else None
        layers |= {key: SkippedLayer(self._layers[key], unknown, first) for key in keys[: own.start]}
        absent = self._before + [(table, key) for table, key in self._either if isinstance(table[key], RemoteModule)]
        shares_tokens = info_of(self._model).shares_tokens
        return [
            (self._layers, layers),
            *((table, {key: FakeEmbedding(table[key], hidden, first, shares_tokens)}) for table, key in absent),
        ]

    def _entangled(self, why: str) -> UsageError:
        return UsageError(f"A {self._title} cannot be cut into stages: {why}. Use a layout with pp=1.")


def _until_end(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except StageEnded as ended:
        return ended.args[0]


def _first_tensor(output: Any) -> Tensor:
    tensor: Tensor = output if isinstance(output, Tensor) else output[0]
    return tensor


def _fault_of_the_cut(error: Exception) -> str | None:
    """Why a stage's first run failed, unless the placeholders cannot be the cause."""
    if str(error) == NOT_HERE:
        return "it calls its modules in another order than it makes them"
    if isinstance(error, RayparError | torch.OutOfMemoryError | dist.DistError):
        return None
    return f"running one stage gave {describe_exception(error)}"


def homes_of(model: nn.Module, outline: Outline, partition: list[list[range]]) -> dict[str, set[int]]:
    """By a module's path, the stages that keep it."""
    last = len(partition) - 1
    paths = [f"{outline.layers}.{key}".lstrip(".") for key in model.get_submodule(outline.layers)._modules]
    homes = {paths[at]: {stage} for stage, chunks in enumerate(partition) for chunk in chunks for at in chunk}
    homes |= {path: {0} for path in outline.before} | {path: {0, last} for path in outline.either}
    return homes | {path: {last} for path in outside(model, list(homes))}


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


def _place(model: nn.Module, path: str) -> tuple[dict[str, Any], str]:
    """Return the table of children that holds a module, and its key there."""
    parent, _, key = path.rpartition(".")
    return model.get_submodule(parent)._modules, key
