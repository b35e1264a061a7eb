"""The Llama layer, for generation only, in as few calls as it can be.

Decoding a token is a few small products per layer, and transformers' modules take nearly as long around them. Those
modules still run wherever this might differ from them: with hooks, PEFT's layers, FSDP or another family.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from raypar.nn.collectives import mappings
from raypar.nn.collectives.pipeline_p2p import Activations
from raypar.nn.inference import lean_layers
from raypar.nn.inference.adapter_mix import MultiLoRA
from raypar.nn.inference.kernels import Kernel
from raypar.nn.inference.layer_graphs import LayerGraphs
from raypar.nn.inference.paged_attention import Attention
from raypar.nn.layers.causal_attention import AttentionOptions
from raypar.nn.layers.linear import ColumnLinear, RowLinear
from raypar.nn.layers.summed_gradients import has_gradients_summed
from raypar.nn.models.stages import Stages

KINDS = ("llama", "mistral", "qwen2", "qwen3")
# For `Kernel`: linear layers, whose adapters have ranks of their own.
_LAYERS = [sizes for rank in "abcd" for sizes in ("", "", rank, rank, f"t{rank}")]
_NO_ADAPTER = None, None, None

Speedup = Literal["compiled"] | LayerGraphs | None


class LeanLlama:
    """Runs a Llama's layers as plain functions. It holds the model's own parameters, and copies none."""

    def __init__(self, model: Any, stages: Stages, mix: MultiLoRA) -> None:
        self._base = model.base_model
        self._last = stages.count - 1
        self._head = model.lm_head
        self._has_plain_head = type(model.lm_head) is nn.Linear and _is_unchanged(model.lm_head)
        self._chunks = {
            chunk: [_LeanLayer(self._base.layers[at], mix) for at in own] for chunk, own in stages.chunks.items()
        }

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
        modules = list(model.base_model.layers.modules())
        is_gated = all(
            type(module.act_fn).__name__.startswith("SiLU") for module in modules if hasattr(module, "act_fn")
        )
        return is_gated and all(map(_is_unchanged, modules))

    def run(
        self,
        chunk: int,
        hidden: Activations | None,
        ids: Tensor,
        positions: Tensor,
        rows: Tensor,
        attend: Attention,
        speedup: Speedup,
    ) -> Tensor | Activations:
        """The chunk's output; after the last, the logits of these `rows`."""
        embedded: Tensor = self._base.embed_tokens(ids) if hidden is None else hidden.tensors[0]
        cos, sin = (angles[0, :, None].contiguous() for angles in self._base.rotary_emb(embedded, positions))
        first, second = sin.chunk(2, -1)
        sin = torch.cat((-first, second), -1)
        if isinstance(speedup, LayerGraphs):
            cos, sin = speedup.staged("cos", cos), speedup.staged("sin", sin)
        x = embedded[0].contiguous()
        added, form = torch.zeros_like(x), lean_layers.form_for(x)
        for layer in self._chunks[chunk]:
            x, added = layer.run(x, added, cos, sin, attend, form, speedup)
        if chunk != self._last:
            return Activations([(x + added)[None]])
        x = self._base.norm((x + added).index_select(0, rows)[None])
        if not self._has_plain_head:
            return self._head(x)  # type: ignore[no-any-return]
        head = self._head.weight, self._head.bias, *_NO_ADAPTER
        return lean_layers.product(lean_layers.form_for(x[0]), x[0], *head).contiguous()[None]

    def build(self) -> bool:
        """Wait until the layers are compiled, in the forms that they have run in. False if they cannot be."""
        return all(layer.build() for layers in self._chunks.values() for layer in layers)


class _LeanLayer:
    """One decoder layer. Its output is in two parts, which the next layer adds up."""

    def __init__(self, layer: Any, mix: MultiLoRA) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._mix = mix
        self._number = attention.layer_idx
        self._size = attention.head_dim
        own_window = attention.config.sliding_window if attention.config.model_type == "mistral" else None
        self._options = AttentionOptions(attention.scaling, getattr(attention, "sliding_window", own_window))
        self._eps = layer.input_layernorm.variance_epsilon
        head_norms = (
            (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else (None, None)
        )
        self._first_norms = layer.input_layernorm.weight, *head_norms
        self._second_norm = layer.post_attention_layernorm.weight
        self._qkv = [_LeanLinear(getattr(attention, f"{name}_proj")) for name in "qkv"]
        self._out = _LeanLinear(attention.o_proj)
        self._mlp = list(map(_LeanLinear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj)))
        repeats = getattr(attention.k_proj, "_repeats", None)  # So that each key-value head serves as many queries.
        self._heads = None if repeats is None else repeats[:: self._size].to(self._second_norm.device) // self._size
        self._before = Kernel(lean_layers.before_attention, ["t", "t", "t", "t", "", "", "", *_LAYERS])
        self._after = Kernel(lean_layers.after_attention, ["t", "t", "", *_LAYERS])

    def run(
        self, x: Tensor, added: Tensor, cos: Tensor, sin: Tensor, attend: Attention, form: str, speedup: Speedup
    ) -> tuple[Tensor, Tensor]:
        weights = [*self._first_norms, *self._operands(self._qkv)]
        x, query, new = self._call(self._before, (form, self._eps, self._size), [x, added, cos, sin], weights, speedup)
        found = attend(
            self._number, query, new if self._heads is None else new.index_select(1, self._heads), self._options
        )
        added, out = found.flatten(1), self._operands([self._out])
        if self._out.group is not None:
            added, out = self._out.summed(lean_layers.product(form, added, *out)), [None] * 5
        weights = [self._second_norm, *out, *self._operands(self._mlp)]
        x, added = self._call(self._after, (form, self._eps), [x, added], weights, speedup)
        return x, self._mlp[2].summed(added)

    def build(self) -> bool:
        return self._before.build() and self._after.build()

    def _call(
        self,
        kernel: Kernel,
        constants: tuple[Any, ...],
        rows: list[Tensor],
        weights: Sequence[Tensor | None],
        speedup: Speedup,
    ) -> Sequence[Tensor]:
        if isinstance(speedup, LayerGraphs):
            return speedup.run(self._number, kernel.function, constants, rows, weights)
        return (speedup and kernel.compiled(constants, [*rows, *weights])) or kernel.function(
            constants, *rows, *weights
        )

    def _operands(self, linears: Sequence[_LeanLinear]) -> list[Tensor | None]:
        operands = self._mix.operands
        return [tensor for linear in linears for tensor in (*linear.own, *(operands(linear.module) or _NO_ADAPTER))]


class _LeanLinear:
    """A linear layer's tensors. A row layer's bias is added after the ranks' outputs have been."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.group = module.me.group("tp") if isinstance(module, RowLinear) else None
        self.own = module.weight, module.bias if self.group is None else None
        self._late_bias = None if self.group is None else module.bias

    def summed(self, output: Tensor) -> Tensor:
        if self.group is not None:
            output = mappings.reduce_from_tp_region(output.contiguous(), self.group)
        return output if self._late_bias is None else output + self._late_bias


def _is_unchanged(module: nn.Module) -> bool:
    """Whether a module is of a known class, with no hook or wrapper of the user's."""
    kind = type(module)
    known = kind in (nn.Linear, nn.ModuleList, nn.SiLU, ColumnLinear, RowLinear)
    hooks = len(module._forward_hooks) + len(module._forward_pre_hooks)
    # raypar's own wrapper of a shared norm matters only to gradients.
    is_wrapped = "forward" in vars(module) and not has_gradients_summed(module)
    is_wrapped |= getattr(module, "gather", False)  # A plan of the user's may ask for that.
    return (known or kind.__module__.startswith(("transformers.", "raypar."))) and not hooks and not is_wrapped
