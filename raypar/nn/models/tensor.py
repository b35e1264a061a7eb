"""Applying a plan: a model's layers give way to sharded ones."""

from __future__ import annotations

import fnmatch
import warnings
from collections import defaultdict
from types import MappingProxyType
from typing import Any, TypeVar

from torch import nn

from raypar.errors import UsageError, did_you_mean
from raypar.nn.core import ops
from raypar.nn.core.inputs import InputCheck
from raypar.nn.core.inventory import make_equal, slots_by_tensor
from raypar.nn.core.randomness import Dice, has_dropout
from raypar.nn.core.shards import mark, shards_of
from raypar.nn.layers.linear import ColumnLinear, Entrance, RowLinear, Sharded, VocabEmbedding
from raypar.nn.models import direct_reads
from raypar.nn.models.families import Plan, Style, family_of, is_transformers, plan_for
from raypar.nn.models.lora import admit_peft
from raypar.nn.models.published import fit_heads, published_plan
from raypar.nn.models.sampling import share_generators_in_generate
from raypar.rank.state import current

M = TypeVar("M", bound=nn.Module)


def tensor_parallel(model: M, plan: Plan | None = None) -> M:
    """Shard `model` over the tp group, in place, and return it. Its outputs stay whole, and equal on those ranks.

    Most of transformers' models need no plan. A plan maps module paths, with `*` for any one name, to:

    - "column" or "row", for linear layers in pairs;
    - "vocab", for an embedding or an output head;
    - "shared", for a module that stays whole but works on sharded activations, such as a norm over each head;
    - a function from the whole module to the sharded, such as `functools.partial(ColumnLinear, unit=64)`.

    Call it on every rank. Where their weights differ over tp, cp or dp, as after an unseeded start, all take the first's.
    """
    me = current()
    family = family_of(model) if plan is None else None
    if any(shards_of(each) or "_raypar_stages" in vars(each) for each in model.modules()):
        raise UsageError("This model is sharded already. Call tensor_parallel once, and before pipeline.")
    is_published = plan is None and family is None
    if plan is None:
        plan = plan_for(model, family) if family else _published(model, me._geometry.tp)
    styles = _matches(model, plan)
    make_equal(model, me, "tp", "cp", "dp")
    if me._geometry.tp == 1:
        return model
    slots = slots_by_tensor(model)
    # Build all before changing any, so that a refused plan leaves the model whole.
    built = {id(module): _build(path, module, style) for path, (module, style) in styles.items()}
    _tie(slots, built)
    for path, (module, _) in styles.items():
        model.set_submodule(path, built[id(module)])
    for parent in model.modules():
        columns = [each for each in parent.children() if isinstance(each, ColumnLinear)]
        entrance = Entrance(len(columns))
        for each in columns:
            each.entrance = entrance
    if first := next((each for each in model.modules() if isinstance(each, ColumnLinear | VocabEmbedding)), None):
        first.check_input = InputCheck(me)
    base: Any = getattr(model, "base_model", model)
    if family is not None:
        for layer in base.get_submodule(family.layers):
            family.fit(layer)
    if is_published:
        fit_heads(model)
        _warn_of_whole_experts(model)
    if has_dropout(model):
        dice = Dice(me)
        for outer in {model, base}:
            dice.govern(outer)
        for layer in model.modules():
            if isinstance(layer, Sharded):
                layer.dice = dice
    if family is None:
        direct_reads.watch(model)
    share_generators_in_generate()
    admit_peft()
    return model


def _published(model: nn.Module, tp: int) -> Plan:
    if not (plan := published_plan(model, tp) if is_transformers(model) else None):
        raise UsageError(_how_to_plan(model))
    return plan


def _warn_of_whole_experts(model: nn.Module) -> None:
    sizes = [each.numel() for name, each in model.named_parameters() if ".experts." in name]
    if sizes and not current().rank:
        warnings.warn(f"The experts' {sum(sizes):,} parameters stay whole on every tp rank.", stacklevel=3)


def _vocab(module: nn.Module) -> nn.Module:
    return VocabEmbedding(module) if isinstance(module, nn.Embedding) else ColumnLinear(module, gather=True)


def _shared(module: nn.Module) -> nn.Module:
    vars(module)["_raypar_rank"] = current()
    module.register_forward_pre_hook(_sum_gradients)
    return module


def _sum_gradients(module: Any, args: Any) -> None:
    """Hook each parameter at its first use. Loading and FSDP replace them after the plan is applied."""
    me = module._raypar_rank
    for parameter in module.parameters():
        if ops.is_tracked(parameter) and not vars(parameter).get("_raypar_summed"):
            vars(parameter)["_raypar_summed"] = True
            parameter.register_hook(lambda grad: ops.summed(grad, me.group("tp")))


_STYLES: Any = MappingProxyType({"column": ColumnLinear, "row": RowLinear, "vocab": _vocab, "shared": _shared})


def _matches(model: nn.Module, plan: Plan) -> dict[str, tuple[nn.Module, Style]]:
    modules = {path: each for path, each in model.named_modules(remove_duplicate=False) if path}
    found: dict[str, tuple[nn.Module, Style]] = {}
    for pattern, style in plan.items():
        if not callable(style) and not (isinstance(style, str) and style in _STYLES):
            raise UsageError(f"The plan gives {pattern!r} the style {style!r}. Use {', '.join(_STYLES)} or a function.")
        depth = pattern.count(".")
        near = [pattern] if pattern in modules else [path for path in modules if path.count(".") == depth]
        paths = [path for path in near if fnmatch.fnmatchcase(path, pattern)]
        if not paths:
            raise UsageError(f"The plan's {pattern!r} matches no module.{did_you_mean(pattern, modules)}")
        found |= {path: (modules[path], style) for path in paths}
    return found


def _build(path: str, module: nn.Module, style: Style) -> nn.Module:
    try:
        built: nn.Module = (style if callable(style) else _STYLES[style])(module)
    except UsageError as error:
        raise UsageError(f"Cannot shard {path}: {error}") from None
    return built


def _tie(slots: dict[Any, list[tuple[str, nn.Module, str]]], built: dict[int, nn.Module]) -> None:
    """What was one parameter stays one."""
    changes = []
    for places in (each for each in slots.values() if len(each) > 1):
        by_shard = defaultdict(list)
        for path, module, name in places:
            now = built.get(id(module), module)
            if name in shards_of(now) or isinstance(now, nn.Linear | nn.Embedding):
                by_shard[shards_of(now).get(name)].append((path, getattr(now, name)))
        if len(by_shard) > 1:
            paths = " and ".join(each[0][0] for each in by_shard.values())
            raise UsageError(f"{paths} are one tied weight, but the plan shards them differently. Give both 'vocab'.")
        for shard, holders in by_shard.items():
            changes += [(built.get(id(module), module), name, shard, holders[0][1]) for _, module, name in places]
    for module, name, shard, parameter in changes:
        if shard is not None:
            mark(module, name, shard)
            setattr(module, name, parameter)


def _how_to_plan(model: nn.Module) -> str:
    paths = [path for path, each in model.named_modules() if isinstance(each, nn.Linear)]
    general = list(
        dict.fromkeys(".".join("*" if word.isdigit() else word for word in each.split(".")) for each in paths)
    )
    shown = general if len(general) > 1 else paths
    first, second = shown[:2] if len(shown) > 1 else ("blocks.*.up", "blocks.*.down")
    return (
        f"raypar has no plan for a {type(model).__name__}; nor has transformers. Pass one that pairs "
        f"each column layer with the row layer that it feeds, in this form:\n"
        f"    tensor_parallel(model, {{{first!r}: 'column', {second!r}: 'row'}})\n"
        f"For attention, keep heads whole: functools.partial(raypar.nn.ColumnLinear, unit=head_size). "
        f"Its linear layers: {', '.join(shown[:20]) or 'none'}."
    )
