"""A language model's tokens and arithmetic in each training step, for `world.stats()`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from raypar.nn.layers.linear import VocabEmbedding
from raypar.nn.training.microbatches import Microbatch
from raypar.rank.context import Rank

# Dense 16-bit operations a second, from NVIDIA's data sheets, by a part of the GPU's name. The first that matches holds.
_PEAKS = (
    *(("H100 PCIe", 756e12), ("H100 NVL", 835e12), ("H200 NVL", 835e12), ("H100", 989e12), ("H200", 989e12)),
    *(("A100", 312e12), ("L40S", 362e12)),
)


def peak_of(device: torch.device) -> float | None:
    """Return a device's peak in 16-bit operations a second, if it is known."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for part, peak in _PEAKS if part in name), None)


def count_step(model: Any, microbatches: Sequence[Microbatch], began: float, me: Rank) -> None:
    """Count this rank's share of a step that has just ended."""
    if (fabric := me.process.groups.fabric) is None:
        return
    shapes = [microbatch.on_host["input_ids"].shape for microbatch in microbatches if not microbatch.is_filler]
    tokens = sum(rows * length for rows, length in shapes)
    at_peak = 0.0
    if peak := peak_of(me.device):
        per_token, per_pair = _operations(model, me)
        operations = per_token * tokens + per_pair * sum(rows * length**2 for rows, length in shapes)
        at_peak = operations / me.size("cp") / peak
    fabric.site.usage.add_training(
        tokens / me.size("tp", "cp", "pp"), at_peak / me.process.gpu_share, began, time.monotonic()
    )


def _operations(model: Any, me: Rank) -> tuple[float, float]:
    """Return this rank's operations for each token, and for each pair of them, as the PaLM paper's appendix B counts."""
    config = model.config.get_text_config()
    per_token = 0.0
    for module in model.modules():
        for parameter in () if isinstance(module, nn.Embedding | VocabEmbedding) else module.parameters(recurse=False):
            is_stack = parameter.ndim == 3 and hasattr(module, "num_experts")  # A token takes only some of them.
            share = getattr(config, "num_experts_per_tok", 1) / len(parameter) if is_stack else 1
            per_token += (6 if parameter.requires_grad else 4) * parameter.numel() * share
    layers, heads, head_size, size = (
        getattr(config, name, None) or 0
        for name in ("num_hidden_layers", "num_attention_heads", "head_dim", "hidden_size")
    )
    return per_token, 12 * layers * (heads and (heads * head_size or size)) / me.size("tp", "pp")
