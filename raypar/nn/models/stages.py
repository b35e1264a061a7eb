"""Cutting a model down to one stage's layers, and running a part of its unchanged forward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.layout.shares import partition_layers
from raypar.nn.core.inventory import rank_of, slots_by_tensor
from raypar.nn.models.families import FAMILIES, base_prefix, family_of


class Elsewhere(nn.Module):
    """In the place of a module that another stage holds, so that all others keep their names."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError("This rank holds one stage of the model. Run it through nn.pipeline(model) or nn.generate.")


class _Skip(nn.Module):
    def forward(self, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        return hidden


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
    def forward(self, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        raise _Ended(hidden)


class Stages:
    """Made once per model, by `stages_of`."""

    def __init__(self, model: nn.Module) -> None:
        me = rank_of(model)
        family = family_of(model)
        self.me = me
        self._stage = me.coords.pp
        self._pp = me._geometry.pp
        vpp = me._geometry.vpp or 1
        if family is None and not isinstance(model, nn.Sequential):
            raise UsageError(
                f"raypar cannot find the layers of a {type(model).__name__}; it knows {', '.join(FAMILIES)}. "
                "Put its parts in a torch.nn.Sequential, each taking and returning one tensor."
            )
        before = [base_prefix(model) + path for path in family.before] if family else []
        layers = base_prefix(model) + family.layers if family else ""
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

    def counts_here(self, name: str) -> bool:
        return name not in self.tied or self.tied[name][0] == self._stage

    def run(self, chunk: int, hidden: Tensor | None, forward: Callable[[], Any]) -> Any:
        """Call `forward` so that only this chunk runs, from `hidden`. Returns its last layer's output, or the model's."""
        if self.count == 1:
            return forward()
        own = self.chunks[chunk]
        keys = list(self._layers)
        changes = [
            (self._layers, {**dict.fromkeys(keys[: own.start], _Skip()), **dict.fromkeys(keys[own.stop :], _End())})
        ]
        if hidden is not None and self._before:
            feed = _Feed(hidden)
            changes += [(table, {key: feed}) for table, key in self._before]
        saved = [(table, dict(table)) for table, _ in changes]
        try:
            for table, change in changes:
                table.update(change)
            return forward()
        except _Ended as ended:
            return ended.args[0]
        finally:
            for table, before in saved:
                table.update(before)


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
