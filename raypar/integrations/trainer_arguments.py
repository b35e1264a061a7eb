"""The arguments of a Trainer that raypar cannot honour."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

from raypar.errors import UsageError
from raypar.rank.context import Rank

_BFLOAT16 = "Use bf16=True, or load the model with dtype='bfloat16'."
_LEAVE_OUT = "Leave it out."
_FULLY_SHARD = "Load the model with nn.from_pretrained(name, fully_shard=True)."
# Each is refused if it is set at all. The value is the remedy.
_REFUSED = MappingProxyType(
    {
        "fp16": _BFLOAT16,
        "fp16_full_eval": _BFLOAT16,
        "bf16_full_eval": _BFLOAT16,
        "fsdp": _FULLY_SHARD,
        "deepspeed": _FULLY_SHARD,
        "parallelism_config": "Give the layout to `raypar run --layout`.",
        "use_liger_kernel": "Leave it out: the loss never holds the whole logits anyway.",
        "auto_find_batch_size": "`raypar plan` says which sizes fit.",
        "save_on_each_node": "Use a folder that all nodes share, or a URL, as output_dir.",
        "enable_jit_checkpoint": "Set save_steps, and use `raypar run --max-restarts`.",
        "activation_offloading": "Use gradient_checkpointing=True.",
        "precompute_ref_log_probs": "Leave it out: the reference model is sharded too, and with LoRA none is needed.",
    }
)


def require_supported(args: Any, me: Rank, is_fully_sharded: bool, has_url: bool) -> None:
    """Raise an error that names the first argument which would not do what it says."""
    several = me.size("dp") > 1
    refused = {name: remedy for name, remedy in _REFUSED.items() if getattr(args, name, None)}
    for name, applies, remedy in (
        ("train_sampling_strategy", args.train_sampling_strategy == "batch_rebalance", "Use 'group_by_length'."),
        ("average_tokens_across_devices", several and not args.average_tokens_across_devices, _LEAVE_OUT),
        (
            "padding_free",
            several and getattr(args, "padding_free", False),
            "One row cannot be shared: use packing=True.",
        ),
        ("neftune_noise_alpha", me.size("cp") > 1 and args.neftune_noise_alpha, "Use a layout with cp=1."),
        ("sync_ref_model", is_fully_sharded and getattr(args, "sync_ref_model", False), "Load it without fully_shard."),
        ("predict_with_generate", me.size("pp") > 1 and getattr(args, "predict_with_generate", False), "Use pp=1."),
        ("push_to_hub", has_url and args.push_to_hub, "Use a folder as output_dir."),
        ("use_cpu", me.device.type != "cpu" and args.use_cpu, "Use `raypar run --device cpu`."),
    ):
        if applies:
            refused[name] = remedy
    for name, remedy in refused.items():
        raise UsageError(f"raypar's Trainer cannot honour {name}={getattr(args, name)!r} on {me.layout}. {remedy}")
