"""Cutting a model down to one stage's layers, and running a part of its unchanged forward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError, describe_exception
from raypar.layout.shares import partition_layers
from raypar.nn.core import guards
from raypar.nn.core.inventory import rank_of, slots_by_tensor
from raypar.nn.models.families import base_prefix, family_of, is_transformers
from raypar.nn.models.lora import admit_peft


class Elsewhere(nn.Module):
    """In the place of a module that another stage holds, so that all others keep their names."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError("This rank holds one stage of the model. Run it through nn.pipeline(model) or nn.generate.")


class _Skip(nn.Module):
    def __init__(self, nothing: Tensor | None) -> None:
        super().__init__()
        self._nothing = nothing

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _input_of(args, kwargs) if self._nothing is None else self._nothing


class _Enter(nn.Module):
    """Gives a stage's first layer the last stage's output, whatever the model has made of the skipped layers'."""

    def __init__(self, layer: Any, hidden: Tensor) -> None:
        super().__init__()
        self._call = functools.partial(layer, hidden)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args[1:], **{name: each for name, each in kwargs.items() if name != "hidden_states"})


def _input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs["hidden_states"]


class _Feed(nn.Module):
    """In the place of the embeddings: the first to be called gives the last stage's output, and the rest add nothing."""

    def __init__(self, hidden: Tensor) -> None:
        super().__init__()
        self._waiting = [hidden]
        self._nothing = hidden.new_zeros(())

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            return args[0]  # A skipped dropout passes its input on.
        return self._waiting.pop() if self._waiting else self._nothing


class _Ended(Exception):
    pass


class _End(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise _Ended(_input_of(args, kwargs))


class Stages:
    """Made once per model, by `stages_of`."""

    def __init__(self, model: nn.Module) -> None:
        me = rank_of(model)
        family = family_of(model)
        self.me = me
        self._stage = me.coords.pp
        self._pp = me._geometry.pp
        vpp = me._geometry.vpp or 1
        self._unchecked: set[int] | None = None  # Of an unfamiliar model, the chunks that have yet to run.
        if family is not None:
            before = [base_prefix(model) + path for path in family.before]
            layers = base_prefix(model) + family.layers
        elif isinstance(model, nn.Sequential):
            before = []
            layers = ""
        else:
            before, layers = _find_layers(model)
            self._unchecked = set(range(self._pp * vpp))
        self._title = type(model).__name__
        self._layers = model.get_submodule(layers)._modules
        self._before = [_place(model, path) for path in before]
        self.count = self._pp * vpp
        if len(self._layers) < self.count:
            raise UsageError(f"{len(self._layers)} layers cannot fill {self.count} stages. Use a smaller pp or vpp.")
        partition = partition_layers(len(self._layers), self._pp, vpp)
        self.chunks = {turn * self._pp + self._stage: each for turn, each in enumerate(partition[self._stage])}
        paths = [f"{layers}.{key}".lstrip(".") for key in self._layers]
        homes = {paths[at]: stage for stage, chunks in enumerate(partition) for chunk in chunks for at in chunk}
        homes |= dict.fromkeys(before, 0)
        homes |= dict.fromkeys(_rest(model, "", list(homes)), self._pp - 1)

        self.names: dict[str, tuple[str, ...]] = {}  # All the names of each tied tensor, by any of them.
        self.tied: dict[str, list[int]] = {}  # For each tied tensor that is on several stages, those stages.
        for places in (each for each in slots_by_tensor(model).values() if len(each) > 1):
            names = tuple(path for path, _, _ in places)
            self.names |= dict.fromkeys(names, names)
            stages = {stage for home, stage in homes.items() for name in names if name.startswith(f"{home}.")}
            if len(stages) > 1:
                self.tied[names[0]] = sorted(stages)
        self.like = {name: _like(model, name) for name in self.tied}
        for path, stage in homes.items():
            if stage != self._stage:
                model.set_submodule(path, Elsewhere())
        vars(model).update(_raypar_stages=self, _raypar_rank=me)
        if self._pp > 1:
            guards.protect(model, "pp")
            admit_peft()

    def counts_here(self, name: str) -> bool:
        return name not in self.tied or self.tied[name][0] == self._stage

    def run(self, chunk: int, hidden: Tensor | None, forward: Callable[[], Any]) -> Any:
        """Call `forward` so that only this chunk runs, from `hidden`. Returns its last layer's output, or the model's."""
        if self.count == 1:
            return forward()
        own = self.chunks[chunk]
        keys = list(self._layers)
        # An unfamiliar model gets NaN in the place of what other stages compute, so that any use of it shows.
        nothing = None if hidden is None or self._unchecked is None else torch.full_like(hidden, torch.nan)
        layers = {**dict.fromkeys(keys[: own.start], _Skip(nothing)), **dict.fromkeys(keys[own.stop :], _End())}
        changes = [(self._layers, layers)]
        if hidden is not None and self._before:
            feed = _Feed(hidden if nothing is None else nothing)
            changes += [(table, {key: feed}) for table, key in self._before]
            layers[keys[own.start]] = _Enter(self._layers[keys[own.start]], hidden)
        saved = [(table, dict(table)) for table, _ in changes]
        try:
            for table, change in changes:
                table.update(change)
            output = forward()
        except _Ended as ended:
            output = ended.args[0]
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            if chunk in (self._unchecked or ()) and not isinstance(error, UsageError):
                raise self._entangled(f"running one stage gave {describe_exception(error)}") from error
            raise
        finally:
            for table, before in saved:
                table.update(before)
        if self._unchecked and chunk in self._unchecked:
            if hidden is not None and hidden.isfinite().all() and _first_tensor(output).isnan().any():
                raise self._entangled("its layers use more of the earlier ones' work than their last output")
            self._unchecked.remove(chunk)
        return output

    def _entangled(self, why: str) -> UsageError:
        return UsageError(f"A {self._title} cannot be cut into stages: {why}. Use a layout with pp=1.")


def _first_tensor(output: Any) -> Tensor:
    tensor: Tensor = output if isinstance(output, Tensor) else output[0]
    return tensor


def _find_layers(model: Any) -> tuple[list[str], str]:
    """The paths of the embeddings and of the list of layers, in one of transformers' models."""
    if is_transformers(model) and not model.config.is_encoder_decoder:
        paths = {module: path for path, module in model.named_modules()}
        lists = [each for each in model.base_model.children() if isinstance(each, nn.ModuleList) and len(each)]
        if lists:
            return [paths[model.get_input_embeddings()]], paths[
                max(lists, key=lambda each: len(list(each.parameters())))
            ]
    raise UsageError(
        f"raypar cannot find the layers of a {type(model).__name__}. "
        "Put its parts in a torch.nn.Sequential, each taking and returning one tensor."
    )


def stages_of(model: nn.Module) -> Stages:
    return vars(model).get("_raypar_stages") or Stages(model)


def _like(model: nn.Module, name: str) -> Tensor:
    """A tensor's shape and type, without its memory."""
    path, _, leaf = name.rpartition(".")
    tensor: Tensor = getattr(model.get_submodule(path), leaf)
    return tensor.detach().to("meta")


def _place(model: nn.Module, path: str) -> tuple[dict[str, Any], str]:
    parent, _, key = path.rpartition(".")
    return model.get_submodule(parent)._modules, key


def _rest(module: nn.Module, prefix: str, known: list[str]) -> list[str]:
    """The modules with parameters that are neither layers nor embeddings. They come after the layers."""
    found = []
    for name, child in module._modules.items():
        if child is not None and (path := prefix + name) not in known:
            if any(each.startswith(f"{path}.") for each in known):
                found += _rest(child, f"{path}.", known)
            elif next(child.parameters(), None) is not None:
                found.append(path)
    return found
