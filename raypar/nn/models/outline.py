"""Finding a model's layers, where its other modules run among them, and how long each output is needed.

A *place* is the number of a layer. A module outside the layers runs with the layer before it, or else with the first.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from raypar.nn.layers.linear import VocabEmbedding
from raypar.nn.models.families import has_towers, is_plain_decoder, is_transformers
from raypar.nn.models.placeholders import Intercepted, InterceptedDraws
from raypar.nn.models.trial_model import Dataflow, TrialModel, results_in, stashes_in
from raypar.nn.shards.info import info_of, shards_of
from raypar.nn.shards.inventory import is_dtensor

STASHED = (
    "a layer keeps a tensor on a module, as {}, and the loss uses it, but other stages' layers have none. Have the layer "
    "return it"
)
CallKey = tuple[str, int]  # A module's path, and how often it has been called before in the same pass.


class Outline(NamedTuple):
    """How a model can be cut into stages. All modules are given by their paths."""

    lists: tuple[str, ...]  # Those that hold the layers: an encoder's and a decoder's, or else one.
    layers: tuple[str, ...]
    places: Mapping[str, frozenset[int]]  # For each module outside them, where its weights may be needed.
    last_uses: Mapping[CallKey, int]  # The last place that needs a call's output, as far as that is known.
    is_certain: bool = False
    draws: bool = False  # Whether the model draws random numbers outside its modules.
    refusal: str = ""  # Why the model cannot be cut, if a trace has shown that.

    def last_use(self, call: CallKey) -> int:
        """Where it is not known, a layer's output goes to the next, and any other may be needed to the end."""
        path = call[0]
        if call in self.last_uses or path not in self.layers:
            return self.last_uses.get(call, len(self.layers))
        following = self.layers[self.layers.index(path) + 1 :][:1]
        is_inner = following and following[0].rpartition(".")[0] == path.rpartition(".")[0]
        return self.layers.index(path) + 1 if is_inner else len(self.layers)


def outline_of(model: Any) -> Outline | None:
    """Guess a model's outline from its tree of modules. None if it has no layers."""
    if not (lists := _lists_of(model)):
        return None
    layers = tuple(f"{path}.{key}".lstrip(".") for path in lists for key in model.get_submodule(path)._modules)
    order = [path for path, _ in model.named_modules(remove_duplicate=False)]
    last, decoder = len(layers) - 1, len(layers) - len(model.get_submodule(lists[-1]))
    head = model.get_output_embeddings() if is_transformers(model) else None
    text_model = lists[-1].rpartition(".")[0]
    places = {}
    for path in outside(model, list(lists)):
        module, is_earlier = model.get_submodule(path), order.index(path) < order.index(lists[-1])
        looks_up = any(isinstance(inner, nn.Embedding | VocabEmbedding) for inner in module.modules())
        if any(inner is head for inner in module.modules()):
            found = {last}
        elif len(lists) > 1:
            found = {0, decoder - 1} | (set() if looks_up else {last})
        elif (has_towers(model) and not path.startswith(f"{text_model}.")) or (looks_up and is_earlier):
            found = {0} | ({last} if has_towers(model) and not model.can_generate() else set())
        else:
            found = {0, last} if is_earlier else {0} if looks_up else {last}
        places[path] = frozenset(found)
    is_certain = is_plain_decoder(model) or type(model).forward is nn.Sequential.forward
    return Outline(lists, layers, places, {(path, 0): 0 for path in places if is_certain}, is_certain)


def traced_outline(model: Any) -> Outline | None:
    """Return the outline, corrected by a run of the trial model if that can be had."""
    outline = outline_of(model)
    earlier: Outline | None = info_of(model).outline
    if earlier and outline and earlier.layers == outline.layers and earlier.places.keys() == outline.places.keys():
        return earlier
    is_whole = not any(shards_of(module) or info_of(module).holds_experts for module in model.modules())
    if outline is None or outline.is_certain or not is_whole or any(map(is_dtensor, model.parameters())):
        return outline
    return _Trace(model, outline).outline()


class _Stash(NamedTuple):
    """Marks a tensor that a layer has left on a module."""

    name: str


class _Trace:
    """Watches which module's outputs and weights go into which other's inputs."""

    def __init__(self, model: nn.Module, guess: Outline) -> None:
        self._guess = guess
        self._trial = TrialModel(model)
        self._flow = Dataflow(self._trial.model)
        for path in (*guess.layers, *guess.places):
            module = self._trial.model.get_submodule(path)
            self._trial.model.set_submodule(path, Intercepted(module, functools.partial(self._call, path, module)))
        self._trial.model.forward = functools.partial(self._pass, self._trial.model.forward)
        self._begin()

    def outline(self) -> Outline:
        if self._trial.first_run(self._begin) is None or not self._is_in_order:
            return self._guess
        places = {path: frozenset(self._places.get(path, guess)) for path, guess in self._guess.places.items()}
        return self._guess._replace(places=places, last_uses=self._last_uses, draws=self._draws, refusal=self._refusal)

    def _begin(self) -> None:
        self._is_in_order, self._draws, self._refusal = True, False, ""
        self._places: defaultdict[str, set[int]] = defaultdict(set)
        self._last_uses: dict[CallKey, int] = {}

    def _pass(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._passed, self._is_inside = 0, False
        self._counts: Counter[str] = Counter()
        with InterceptedDraws(self._draw):
            output = forward(*args, **kwargs)
        self._is_in_order &= self._passed == len(self._guess.layers)
        self._note_uses(len(self._guess.layers) - 1, results_in(output, self._trial.model))
        return output

    def _call(self, path: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if path in self._guess.layers:
            self._is_in_order &= self._guess.layers.index(path) == self._passed
            self._passed += 1
        self._note_uses(place := max(0, self._passed - 1), args, kwargs)
        self._places[path].add(place)
        call = path, self._counts[path]
        self._counts[path] += 1
        # Autograd does not see every use, so a layer's output at least reaches the next.
        self._last_uses[call] = max(place + (path in self._guess.layers), self._last_uses.get(call, 0))
        self._is_inside = True
        output = module(*args, **kwargs)
        self._is_inside = False
        for owner, name in stashes_in(module) if path in self._guess.layers else ():
            setattr(owner, name, self._flow.marked(getattr(owner, name), _Stash(name)))
        return self._flow.marked(output, call)

    def _draw(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._draws |= not self._is_inside
        return function(*args, **kwargs)

    def _note_uses(self, place: int, *values: Any) -> None:
        for source in self._flow.sources(*values):
            if isinstance(source, _Stash):
                self._refusal = STASHED.format(source.name)
            elif not isinstance(source, str):
                self._last_uses[source] = max(place, self._last_uses[source])
            for path in self._guess.places if isinstance(source, str) else ():
                if source.startswith(f"{path}."):
                    self._places[path].add(place)


def _lists_of(model: Any) -> tuple[str, ...]:
    """Find the lists of layers. A tower before a text model counts as one module, and runs with the first layer."""
    if isinstance(model, nn.Sequential):
        return ("",)
    parts = [model]
    with contextlib.suppress(AttributeError, NotImplementedError):
        if is_transformers(model) and model.config.is_encoder_decoder:
            parts = [model.get_encoder(), model.get_decoder()]
        elif has_towers(model):
            parts = [model.get_decoder()]
    paths = {module: path for path, module in model.named_modules()}
    found = []
    for part in parts:
        lists: list[Any] = [module for module in part.modules() if isinstance(module, nn.ModuleList) and len(module)]
        lists = lists or [module for module in part.modules() if isinstance(module, nn.Sequential) and len(module) > 1]
        found += [paths[max(lists, key=lambda module: len(list(module.parameters())))]] if lists else []
    return tuple(dict.fromkeys(found))


def outside(module: nn.Module, known: list[str], prefix: str = "") -> list[str]:
    """The largest modules that can be called, have parameters or drop out, and neither are nor contain any of `known`."""
    found = []
    for name, child in module._modules.items() if "" not in known else ():
        if child is not None and (path := prefix + name) not in known:
            if any(other.startswith(f"{path}.") for other in known) or isinstance(child, nn.ModuleList | nn.ModuleDict):
                found += outside(child, known, f"{path}.")
            elif type(child).forward is not nn.Module.forward and (
                next(child.parameters(), None) is not None or isinstance(child, nn.Dropout)
            ):
                found.append(path)
    return found
