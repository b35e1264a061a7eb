"""Tensors in a model's files that the model does not take."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from torch import nn

from raypar.errors import CheckpointError
from raypar.nn.models.families import base_prefix

# Constants that older versions of transformers stored, and that the models now compute.
_CONSTANTS = re.compile(
    r"\.(attn|attention|crossattention)\.(bias|masked_bias|causal_mask)$|(^|\.)(inv_freq|position_ids)$"
)


def require_all_used(model: Any, name: str, unused: Collection[str], is_changed: bool) -> None:
    """Refuse a stored tensor that belongs inside a part that the model has. A whole head or tower that it lacks changes
    no output.

    If the caller's settings have changed the config (`is_changed`), a list of layers may be shorter than the files'.
    """
    found = SimpleNamespace(missing_keys=set(), unexpected_keys=set(unused))
    model._adjust_missing_and_unexpected_keys(found)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    prefix = base_prefix(model)
    other_parts = set()
    for key in sorted(found.unexpected_keys):
        path = key if prefix else key.removeprefix(f"{model.base_model_prefix}.")
        path = (
            prefix + path
            if path.partition(".")[0] not in model._modules and path.partition(".")[0] in model.base_model._modules
            else path
        )
        if path in buffers or _CONSTANTS.search(key):
            continue
        owner, absent = _nearest_module(model, path)
        is_other_part = owner is model or owner is model.base_model or (prefix and not path.startswith(prefix))
        if absent and is_other_part:
            other_parts.add(absent)
        elif not (is_changed and isinstance(owner, nn.ModuleList)):
            raise CheckpointError(
                f"The files of {name} have {key}, for which its config makes no place, so the model would compute "
                "something else than the saved one. If they are quantized, use the unquantized weights; otherwise "
                "correct config.json."
            )
    if other_parts:
        warnings.warn(
            f"A {type(model).__name__} has no {', '.join(sorted(other_parts))}: that part of {name} is not loaded.",
            stacklevel=3,
        )


def _nearest_module(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The innermost module on the way to a tensor, and the name of the next module, if that is absent."""
    for word in path.split(".")[:-1]:
        if (child := model._modules.get(word)) is None:
            return model, word
        model = child
    return model, ""
