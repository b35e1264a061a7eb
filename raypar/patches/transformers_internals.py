"""transformers' private modules and functions, for the rest of raypar. Each checks its names, and imports them late."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from raypar.patches.private_names import require_private_names

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def weight_converters() -> Any:
    """The module that renames and converts a checkpoint's tensors, as they are loaded and saved."""
    require_private_names("transformers")
    return importlib.import_module("transformers.core_model_loading")


def conversions_of(model: Any, **options: Any) -> list[Any]:
    """The renamings and converters that a model's checkpoints may need."""
    require_private_names("transformers")
    from transformers.conversion_mapping import get_model_conversion_mapping

    return list(get_model_conversion_mapping(model, **options))


def checkpoint_files(name: str, variant: str | None, file: str | None, hub: dict[str, Any]) -> list[str]:
    """Find or download a model's safetensors files. `file` is the one that its config names, if any."""
    require_private_names("transformers")
    from transformers.modeling_utils import _get_resolved_checkpoint_files

    paths, _ = _get_resolved_checkpoint_files(
        name,
        variant,
        gguf_file=None,
        use_safetensors=True,
        user_agent=None,
        is_remote_code=True,  # Else it would ask the hub to convert other files, in the user's name.
        transformers_explicit_filename=file,
        download_kwargs=hub,
    )
    return list(paths)


def chat_templates() -> Any:
    """The module that marks which control tokens in a chat's text are the template's own."""
    require_private_names("transformers chats")
    return importlib.import_module("transformers.utils.chat_template_utils")


def from_float8(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply values by the scales of their blocks, which divide them evenly."""
    require_private_names("transformers quantization")
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(values, scales, dtype)  # type: ignore[no-any-return]


def from_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Unpack some experts' weights."""
    require_private_names("transformers quantization")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks, scales, dtype=dtype)  # type: ignore[no-any-return]
