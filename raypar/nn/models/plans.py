"""A model's plan: transformers' own for the parts that have one, and for the others one that is worked out."""

from __future__ import annotations

import fnmatch
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from raypar.errors import UsageError
from raypar.nn.models.derived_plan import PlanFinder, path_within
from raypar.nn.models.families import generates, has_towers, is_linear, is_plain_decoder, is_transformers
from raypar.nn.models.local_heads import LocalSizes
from raypar.nn.models.transformers_plans import GATHERED, published_plan
from raypar.nn.shards.info import info_of, shards_of
from raypar.nn.shards.inventory import slots_by_tensor

Style = str | Callable[[Any], nn.Module] | LocalSizes
Plan = Mapping[str, Style]


def plan_for(model: nn.Module, example: Any = None, *, tp: int = 2) -> dict[str, Style]:
    """Return the plan that `tensor_parallel` would use, to read or to edit. It needs no rank, and no weights.

    Args:
        model: A whole model, which may be on the meta device.
        example: A small input: a tensor, a tuple of arguments or a dict of keywords. By default one is made up.
        tp: The number of ranks. A block with fewer heads is planned otherwise.
    """
    if any(shards_of(module) or info_of(module).stages for module in model.modules()):
        raise UsageError("This model is sharded already. Give plan_for the whole one, which may be on the meta device.")
    styles = styles_for(model, example, tp)
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for path in filter(styles.__contains__, paths):
        alike[".".join("*" if word.isdigit() else word for word in path.split("."))].append(path)
    plan = _ShownPlan()
    for pattern, own in alike.items():
        matched = [path for path in fnmatch.filter(paths, pattern) if path.count(".") == pattern.count(".")]
        is_one = matched == own and len({_spelled(styles[path]) for path in own}) == 1
        plan |= {pattern: styles[own[0]]} if is_one else {path: styles[path] for path in own}
    return plan


def styles_for(model: nn.Module, example: Any, tp: int) -> dict[str, Style]:
    """Return the plan with one entry for each module."""
    parts = {path: module for path, module in model.named_modules() if not path or is_transformers(module)}
    # `make test-models` tries the published plans of the models that generate. Any other's come second to a trial.
    is_tried = generates(model) or is_plain_decoder(model)
    published = {path: published_plan(part, tp) for path, part in parts.items() if is_transformers(part)}
    is_gathering = any if has_towers(model) else all
    settled = [
        path
        for path, own in published.items()
        if is_tried and own and not is_gathering(style is GATHERED for style in own.values())
    ]
    derived: dict[str, Style] = {}
    reached: set[str] = set()
    vocabulary = list(_vocabulary(model))
    for path, part in parts.items():
        is_settled = any(_is_within(other, path) or _is_within(path, other) for other in settled)
        if is_settled or path in reached or sum(map(is_linear, part.modules())) < 2:
            continue
        if (finder := PlanFinder(part, None if path else example, tp)).has_run:
            derived |= _under(path, finder.plan())
            # A tower that the example has not reached gets a trial of its own.
            reached |= {
                inner for inner in parts if _is_within(inner, path) and finder.has_reached(path_within(path, inner))
            }
            if any(
                finder.is_read_directly(path_within(path, inner)) for inner in vocabulary if _is_within(inner, path)
            ):
                vocabulary = []
    plan: dict[str, Style] = {}
    for path, own in published.items():
        plan |= _under(path, own) if is_tried or path not in reached else {}
    shared = _shared_linears(model)
    plan = {path: style for path, style in (plan | derived).items() if not (style is GATHERED and path in shared)}
    rows = {path: len(model.get_parameter(f"{path}.weight")) for path in vocabulary if plan and path not in plan}
    return plan | {path: "vocab" for path, count in rows.items() if count >= tp}


def _vocabulary(model: Any) -> Iterator[str]:
    """Yield the paths of the embedding and the output head, and of all that is tied to them.

    An embedding that computes more than a lookup stays whole, and so then does a head that is tied to it.
    """
    slots = slots_by_tensor(model)
    ends = []
    for getter in ("get_input_embeddings", "get_output_embeddings") if is_transformers(model) else ():
        try:
            ends.append(getattr(model, getter)())
        except (NotImplementedError, AttributeError):  # It takes no tokens.
            continue
    tied = (places for places in slots.values() if any(is_linear(module) for _, module, _ in places))
    ends += [module for places in tied for _, module, _ in places if isinstance(module, nn.Embedding)]
    for weight in dict.fromkeys(end._parameters.get("weight") for end in ends if isinstance(end, nn.Module)):
        places = slots.get(weight, ())  # type: ignore[arg-type]
        is_plain = all(
            name == "weight" and (_is_lookup(module) or (is_linear(module) and isinstance(module, nn.Linear)))
            for _, module, name in places
        )
        yield from (path.rpartition(".")[0] for path, _, _ in places if is_plain and "." in path)


def _is_lookup(module: Any) -> bool:
    is_plain = type(module).forward is nn.Embedding.forward
    return is_plain and module.max_norm is None and not (module.scale_grad_by_freq or module.sparse)


def _shared_linears(model: nn.Module) -> set[str]:
    tied = (places for places in slots_by_tensor(model).values() if len({module for _, module, _ in places}) > 1)
    return {path.rpartition(".")[0] for places in tied for path, _, _ in places}


def _under(path: str, by_path: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{path}.{inner}".strip("."): value for inner, value in by_path.items()}


def _is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


class _ShownPlan(dict[str, Style]):
    """A plan that prints as the code that would make it."""

    def __repr__(self) -> str:
        return "{\n" + "".join(f"    {path!r}: {_spelled(style)},\n" for path, style in self.items()) + "}"


def _spelled(style: Style) -> str:
    if isinstance(style, LocalSizes):
        given = [f"{name}={value!r}" for name, value in style._asdict().items() if value]
        return f"nn.LocalSizes({', '.join(given)})"
    if isinstance(style, functools.partial) and style is not GATHERED:
        given = [f"{name}={value!r}" for name, value in style.keywords.items()]
        return f"functools.partial(nn.{style.func.__name__}, {', '.join(given)})"
    return repr("gather" if style is GATHERED else style)
