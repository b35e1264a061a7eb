"""Applying a plan: a model's layers give way to sharded ones."""

from __future__ import annotations

import fnmatch
import math
import operator
import warnings
from collections import defaultdict
from types import MappingProxyType
from typing import Any, TypeVar

from torch import nn

from raypar.errors import UsageError, did_you_mean
from raypar.nn.checks.replicas import make_equal
from raypar.nn.layers.attention_interface import avoid_cudnn_attention
from raypar.nn.layers.linear import ColumnLinear, RowLinear, SharedInput, VocabEmbedding
from raypar.nn.layers.sharded import ShardedLayer
from raypar.nn.layers.summed_gradients import with_gradients_summed
from raypar.nn.models import direct_reads, own_layers, plan_check
from raypar.nn.models.families import is_plain_decoder
from raypar.nn.models.local_heads import LocalSizes, by_heads
from raypar.nn.models.lora import admit_peft, is_peft
from raypar.nn.models.outline import traced_outline
from raypar.nn.models.plans import Plan, Style, styles_for
from raypar.nn.models.sequence_parallel import share_tokens
from raypar.nn.models.transformers_plans import GATHERED, experts_plan, fit_heads, is_transformers_own
from raypar.nn.models.whole_copy import remember_counts
from raypar.nn.rng.tp_rng import TensorParallelRNG, share_generators
from raypar.nn.shards.info import info_of, mark_shard, shards_of, update_info
from raypar.nn.shards.inventory import inventory, slots_by_tensor
from raypar.rank.state import current

M = TypeVar("M", bound=nn.Module)
NOTABLE_SHARE = 0.05  # Of the parameters. Routers and the like stay whole, and are less.


def tensor_parallel(model: M, plan: Plan | None = None, *, sequence_parallel: bool = False, check: bool = True) -> M:
    """Shard `model` over the tp group, in place, and return it. Its outputs stay whole, and equal on those ranks.

    Without a plan it takes that of `plan_for`. A plan maps module paths, with `*` for any one name, to:

    - "column" or "row", for linear layers in pairs;
    - "gather", for a linear layer by itself, whose output is then gathered;
    - "vocab", for an embedding or an output head;
    - "shared", for a module that stays whole but works on sharded activations, such as a norm over each head;
    - "heads", for an embedding with a number for each head, such as T5's biases;
    - `LocalSizes`, for a block whose code reads its number of heads;
    - a function from the whole module to the sharded, such as `functools.partial(ColumnLinear, unit=64)`.

    A plan of yours is compared with the whole layers on its first input, unless `check` is False. transformers' experts
    are shared out over ep and etp. With `sequence_parallel`, the layers' norms and residuals hold a share of the tokens.

    Call it on every rank. Where their weights differ over tp, cp or dp, as after an unseeded start, all take the first's.
    """
    me = current()
    if any(shards_of(module) or info_of(module).stages for module in model.modules()):
        raise UsageError("This model is sharded already. Call tensor_parallel once, and before pipeline.")
    if is_peft(model) and plan is None:
        raise UsageError("Shard the model first, and then pass it to peft.get_peft_model.")
    avoid_cudnn_attention()
    is_own_plan = plan is not None
    is_trusted = plan is None and is_transformers_own(model)
    experts = experts_plan(model)
    if plan is None:
        plan = styles_for(model, None, me.size("tp")) if me.size("tp") > 1 else {}
    styles = _matches(model, plan)
    if me.size("pp") > 1:  # Only the whole model can be traced.
        update_info(model, outline=traced_outline(model))
    make_equal(model, me, "tp", "cp", "dp")
    styles = (styles if me.size("tp") > 1 else {}) | _matches(model, experts)
    if not styles:
        share_generators(me)
        if not is_own_plan and me.size("tp") > 1:
            _warn_of_whole_blocks(model)
        return model
    sizes = {module: style for module, style in styles.values() if isinstance(style, LocalSizes)}
    styles = {path: (module, style) for path, (module, style) in styles.items() if module not in sizes}
    slots = slots_by_tensor(model)
    # Build all before changing any, so that a refused plan leaves the model whole.
    built = {id(module): _build(path, module, style) for path, (module, style) in styles.items()}
    _tie(slots, built)
    for path, (module, _) in styles.items():
        model.set_submodule(path, built[id(module)])
    remember_counts(model)
    if check and not is_trusted:
        plan_check.on_first_input(model, me)
        update_info(model, checks_plan=True)
    users: list[Any] = list(filter(own_layers.is_users, model.modules()))
    for layer in users:
        layer.checks_input = layer is users[0]
        if check:
            own_layers.watch_whole_gradients(layer)
    for parent in model.modules():
        columns = [child for child in parent.children() if isinstance(child, ColumnLinear)]
        entrance = SharedInput(len(columns))
        for column in columns:
            column.entrance = entrance
    if first := next((module for module in model.modules() if isinstance(module, ColumnLinear | VocabEmbedding)), None):
        first.checks_input = me.size("tp") > 1
    for block, local in sizes.items():
        local.apply(block, me.coords.tp, me.size("tp"))
    fit_heads(model)
    if not is_own_plan:
        _warn_of_whole_blocks(model)
    if me.size("tp") > 1:
        layers = [layer for layer in model.modules() if isinstance(layer, ShardedLayer)]
        rows = (layer for layer in layers if isinstance(layer, RowLinear))
        is_uneven = sequence_parallel or any(len(set(shards_of(layer)["weight"].sizes)) > 1 for layer in rows)
        rng = TensorParallelRNG(model, me, (is_uneven and not is_trusted) or bool(users))
        for outer in {model, getattr(model, "base_model", model)}:
            rng.wrap(outer)
        for layer in layers:
            layer.rng = rng
        if sequence_parallel:
            share_tokens(model, me, rng, is_trusted)
    if is_own_plan or not is_plain_decoder(model):
        direct_reads.watch(model)
    admit_peft()
    return model


def _warn_of_whole_blocks(model: nn.Module) -> None:
    """Warn if a notable share of the parameters stays whole on every rank."""
    whole = {
        name: shard.tensor.numel()
        for name, shard in inventory(model).items()
        if shard.tensor.ndim > 1 and isinstance(shard.tensor, nn.Parameter) and not shard.shard
    }
    if current().size("tp") == 1:
        whole = {name: size for name, size in whole.items() if ".experts." in name}
    total = sum(math.prod(shard.shape) for shard in inventory(model).values())
    if sum(whole.values()) > NOTABLE_SHARE * total and not current().rank:
        warnings.warn(
            f"{sum(whole.values()) / total:.0%} of this model cannot be cut for this layout, and stays whole on every "
            f"rank. The largest part is {max(whole, key=whole.__getitem__)}. nn.plan_for(model, example) may find more.",
            stacklevel=3,
        )


def _vocab(module: nn.Module) -> nn.Module:
    return VocabEmbedding(module) if isinstance(module, nn.Embedding) else ColumnLinear(module, gather=True)


_STYLES: Any = MappingProxyType(
    {
        "column": ColumnLinear,
        "row": RowLinear,
        "gather": GATHERED,
        "vocab": _vocab,
        "shared": with_gradients_summed,
        "heads": by_heads,
    }
)


def _matches(model: nn.Module, plan: Plan) -> dict[str, tuple[nn.Module, Style]]:
    """Return, by path, each module that the plan names, with its style."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found: dict[str, tuple[nn.Module, Style]] = {}
    for pattern, style in plan.items():
        if not (callable(style) or isinstance(style, LocalSizes)) and not (isinstance(style, str) and style in _STYLES):
            raise UsageError(f"The plan gives {pattern!r} the style {style!r}. Use {', '.join(_STYLES)} or a function.")
        depth = pattern.count(".")
        near = [pattern] if pattern in modules else [path for path in modules if path.count(".") == depth]
        paths = [
            path for path in near if fnmatch.fnmatchcase(path, pattern) and (path or isinstance(style, LocalSizes))
        ]
        if not paths:
            raise UsageError(f"The plan's {pattern!r} matches no module.{did_you_mean(pattern, modules)}")
        if isinstance(style, LocalSizes):
            try:
                for path in paths:
                    operator.attrgetter("training", *style.names, *style.kv_names, *style.group_names)(modules[path])
            except AttributeError as error:
                raise UsageError(f"The plan's LocalSizes do not fit {pattern!r}: {error}.") from None
        found |= {path: (modules[path], style) for path in paths}
    return found


def _build(path: str, module: nn.Module, style: Any) -> nn.Module:
    try:
        built: nn.Module = (style if callable(style) else _STYLES[style])(module)
        if own_layers.is_users(built):
            own_layers.require_same_tensors(built, module)
    except UsageError as error:
        raise UsageError(f"Cannot shard {path}: {error}") from None
    return built


def _tie(slots: dict[Any, list[tuple[str, nn.Module, str]]], built: dict[int, nn.Module]) -> None:
    """Make weights that were tied in the whole model one parameter again in the sharded layers."""
    changes = []
    for places in (slot for slot in slots.values() if len(slot) > 1):
        by_shard = defaultdict(list)
        for path, module, name in places:
            now = built.get(id(module), module)
            if name in shards_of(now) or isinstance(now, nn.Linear | nn.Embedding):
                by_shard[shards_of(now).get(name)].append((path, getattr(now, name)))
        if len(by_shard) > 1:
            paths = " and ".join(uses[0][0] for uses in by_shard.values())
            raise UsageError(
                f"{paths} are one tied weight, but the plan shards them differently. Leave both out of it."
            )
        for shard, holders in by_shard.items():
            changes += [(built.get(id(module), module), name, shard, holders[0][1]) for _, module, name in places]
    for module, name, shard, parameter in changes:
        if shard is not None:
            mark_shard(module, name, shard)
            setattr(module, name, parameter)
