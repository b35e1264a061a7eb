"""Turning a copy of a sharded block back into the whole one."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from raypar.nn.collectives import mappings
from raypar.nn.layers.linear import ColumnLinear, RowLinear, VocabEmbedding
from raypar.nn.layers.stacked_experts import StackedExperts
from raypar.nn.shards.info import info_of, rank_of, shards_of, update_info
from raypar.nn.shards.inventory import LocalShard

KNOWN_LAYERS = ColumnLinear, RowLinear, VocabEmbedding, StackedExperts  # Those that can be made whole.


def remember_counts(model: nn.Module) -> None:
    """Note the integer settings of every module, such as its number of heads.

    Once a model is sharded, its counts of heads are set to this rank's. Whole layers need them as they were.
    """
    for module in model.modules():
        if module._modules:
            counts = {
                place: {name: value for name, value in settings.items() if type(value) is int}
                for place, settings in _settings(module)
            }
            update_info(module, whole_counts=counts)


def make_whole(copy: nn.Module, weight: Callable[[Any, str], Any]) -> None:
    """Turn each sharded layer of a copy into the plain one, which computes with `weight(layer, name)`."""
    for module in copy.modules():
        counts = info_of(module).whole_counts or {}
        update_info(module, sums_gradients=False)
        for place, settings in _settings(module):
            settings.update(counts.get(place, {}))
        if isinstance(module, KNOWN_LAYERS):
            module.forward = _plain_forward(module, weight)  # type: ignore[method-assign]
        if isinstance(module, ColumnLinear):
            module.units = module._whole_units


def gathered(layer: Any, name: str) -> Any:
    """A parameter of a layer, whole. If it is sharded, all ranks that share it must ask."""
    own, shard = getattr(layer, name), shards_of(layer).get(name)
    if shard is None:
        return own
    whole: Tensor = own.new_zeros(shard.shape)
    for block in LocalShard(own, shard).blocks(owned=True):
        whole[block.place] = block.data
    mappings.all_reduce(whole, rank_of(layer).group(*(("etp", "ep") if shard.experts else ("tp",))))
    return whole


def silence(module: nn.Module) -> None:
    """Take a copied module's hooks away, since they would see calls that the user never made; and its check of tp inputs."""
    module._forward_pre_hooks = OrderedDict()
    module._forward_hooks = OrderedDict()
    vars(module).pop("checks_input", None)


def _plain_forward(layer: Any, weight: Callable[[Any, str], Any]) -> Callable[..., Tensor]:
    """Make the forward pass that a sharded layer had before it was sharded."""

    def linear(input: Tensor) -> Tensor:
        matrix = weight(layer, "weight")
        return functional.linear(input, matrix.t() if layer._transposed else matrix, weight(layer, "bias"))

    def embedding(input: Tensor) -> Tensor:
        return functional.embedding(input, weight(layer, "weight"), layer.padding_idx)

    def experts(*args: Any, **kwargs: Any) -> Any:
        try:
            layer._weightless._parameters = {name: weight(layer, name) for name in layer._parameters}
            return layer._weightless.forward(*args, **kwargs)
        finally:
            layer._weightless._parameters = {}

    return experts if isinstance(layer, StackedExperts) else embedding if isinstance(layer, VocabEmbedding) else linear


def _settings(module: nn.Module) -> Iterator[tuple[str, dict[str, Any]]]:
    """A module's attributes, and those of its config."""
    yield "", vars(module)
    for name, value in list(vars(module).items()):
        if not name.startswith("_") and hasattr(value, "__dict__") and not callable(value):
            yield name, vars(value)
