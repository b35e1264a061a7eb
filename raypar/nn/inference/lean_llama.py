"""The Llama layer, for generation only, in as few Python calls as it can be.

Decoding a token is a few small products per layer, and transformers' modules take nearly as long around them. Those
modules still run wherever this might differ from them: with hooks, adapters, FSDP or another family.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raypar.nn.collectives import mappings
from raypar.nn.inference.paged_attention import Attention, AttentionOptions
from raypar.nn.layers.linear import ColumnLinear, RowLinear
from raypar.nn.layers.summed_gradients import has_gradients_summed
from raypar.nn.models.stages import Stages

KINDS = ("llama", "mistral", "qwen2", "qwen3")
Layer = Callable[[Tensor, Tensor, Tensor, Attention], Tensor]


class LeanLlama:
    """Runs a Llama's layers as plain functions. It holds the model's own parameters, and copies none."""

    def __init__(self, model: Any, stages: Stages) -> None:
        self._base = model.base_model
        self._last = stages.count - 1
        is_plain = type(model.lm_head) is nn.Linear and _is_unchanged(model.lm_head)
        self._head = _linear(model.lm_head) if is_plain else model.lm_head
        self._chunks = {chunk: [_layer(self._base.layers[at]) for at in own] for chunk, own in stages.chunks.items()}

    @staticmethod
    def suits(model: Any) -> bool:
        """Whether the lean layers are sure to compute what this model's modules do."""
        if model.config.model_type not in KINDS:
            return False
        for module in (model, model.base_model):  # Their `forward` may be raypar's own wrapper, which changes no value.
            if (
                module._forward_hooks
                or module._forward_pre_hooks
                or not type(module).__module__.startswith("transformers.")
            ):
                return False
        return all(map(_is_unchanged, model.base_model.layers.modules()))

    @torch.inference_mode()
    def run(
        self, chunk: int, hidden: Tensor | None, ids: Tensor, positions: Tensor, rows: Tensor, attend: Attention
    ) -> Tensor:
        """The chunk's output; after the last, the logits of these `rows`."""
        x: Tensor = self._base.embed_tokens(ids) if hidden is None else hidden
        cos, sin = self._base.rotary_emb(x, positions)
        first, second = sin.chunk(2, -1)
        sin = torch.cat((-first, second), -1)  # So that rotating half of a head is one roll.
        for layer in self._chunks[chunk]:
            x = layer(x, cos, sin, attend)
        return self._head(self._base.norm(x.index_select(1, rows))) if chunk == self._last else x


def _layer(layer: Any) -> Layer:
    """Make the function for one decoder layer."""
    attention = layer.self_attn
    mlp = layer.mlp
    before = _norm(layer.input_layernorm)
    between = _norm(layer.post_attention_layernorm)
    query, key, value, out = (_linear(getattr(attention, f"{name}_proj")) for name in "qkvo")
    gate, up, down = map(_linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
    number = attention.layer_idx
    size = attention.head_dim
    activate = mlp.act_fn.forward
    own_window = attention.config.sliding_window if attention.config.model_type == "mistral" else None
    options = AttentionOptions(attention.scaling, getattr(attention, "sliding_window", own_window))

    def run(x: Tensor, cos: Tensor, sin: Tensor, attend: Attention) -> Tensor:
        shape = (1, x.size(1), -1, size)
        h = before(x)
        q, k, v = query(h).view(shape), key(h).view(shape), value(h).view(shape)
        if norms:
            q, k = norms[0](q), norms[1](k)
        both = torch.cat((q, k), 2).transpose(1, 2)
        q, k = (both * cos).add_(both.roll(size // 2, -1).mul_(sin)).split_with_sizes((q.size(2), k.size(2)), 1)
        x = out(attend(number, q, k, v.transpose(1, 2), options).reshape(shape[:3])).add_(x)
        h = between(x)
        return down(activate(gate(h)).mul_(up(h))).add_(x)

    return run


def _norm(module: Any) -> Callable[[Tensor], Tensor]:
    weight = module.weight
    eps = module.variance_epsilon
    if weight.dtype != torch.float32:
        return module.forward  # type: ignore[no-any-return]  # It rounds before it scales.
    return partial(torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps)


def _linear(module: Any) -> Callable[[Tensor], Tensor]:
    weight = module.weight
    bias = module.bias
    product = _product(weight)
    if getattr(module, "_repeats", None) is not None or getattr(module, "gather", False):
        return module.forward  # type: ignore[no-any-return]
    if isinstance(module, RowLinear):
        group, partial_product = module.me.group("tp"), product

        def product(x: Tensor) -> Tensor:
            return mappings.reduce_from_tp_region(partial_product(x), group)

    return product if bias is None else lambda x: product(x).add_(bias)


def _product(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Make the function that multiplies by a weight.

    MKL gains little from threads when there are few tokens, unless each is given its own rows of the weight.
    """
    threads = torch.get_num_threads()
    if not weight.is_cpu or threads == 1 or len(weight) % threads:
        return lambda x: functional.linear(x, weight)

    def product(x: Tensor) -> Tensor:
        parts = torch.bmm(x.expand(threads, -1, -1), weight.unflatten(0, (threads, -1)).mT)
        return parts.transpose(0, 1).reshape(1, x.size(1), -1)

    return product


def _is_unchanged(module: nn.Module) -> bool:
    """Whether a module is of a known class, with no hook or wrapper of the user's."""
    kind = type(module)
    known = kind in (nn.Linear, nn.ModuleList, nn.SiLU, ColumnLinear, RowLinear)
    # raypar's own hook on a shared norm matters only to gradients.
    hooks = len(module._forward_hooks) + len(module._forward_pre_hooks) - has_gradients_summed(module)
    return (
        (known or kind.__module__.startswith(("transformers.", "raypar.")))
        and not hooks
        and "forward" not in vars(module)
    )
