"""transformers' `Trainer` on any layout, and the mixin that does the same for its subclasses."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from raypar import nn
from raypar.errors import UsageError
from raypar.integrations.accelerator import OneProcessAccelerator
from raypar.integrations.model_calls import ModelCalls
from raypar.integrations.trainer_arguments import require_supported
from raypar.integrations.trainer_checkpoints import TrainerCheckpoints
from raypar.nn.checks.replicas import make_equal_but_shards
from raypar.nn.collectives import mappings
from raypar.nn.models.lora import is_peft
from raypar.nn.shards import parts
from raypar.nn.shards.info import rank_of
from raypar.nn.shards.inventory import inventory, is_fsdp
from raypar.nn.training.optimizer import KERNELS
from raypar.patches.private_names import require_private_names
from raypar.rank.state import current
from raypar.storage.paths import RemotePath, path_of
from raypar.util.attributes import replaced

__all__ = ["Trainer", "TrainerMixin"]

_OF_TRL = "SFTTrainer", "DPOTrainer"


class TrainerMixin(TrainerCheckpoints):
    """Put it first among the bases of a subclass of transformers' `Trainer`, and give that a model from `nn.from_pretrained`.

    The trainer then gives the results of one process whose batch is `per_device_train_batch_size` times dp. Its
    `compute_loss`, `compute_metrics` and callbacks see that whole batch, on every rank.
    """

    takes_sharded_models = True
    args: Any
    optimizer: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_private_names("transformers Trainer")
        self._calls: dict[torch.nn.Module, ModelCalls] = {}
        bound = inspect.signature(super().__init__).bind_partial(*args, **kwargs)
        if of_trl := {base.__name__ for base in type(self).__mro__ if base.__module__.startswith("trl.")}:
            if of_trl.isdisjoint(_OF_TRL):
                raise UsageError(
                    f"Of TRL's trainers raypar runs {' and '.join(_OF_TRL)}. Run the others at dp, without it."
                )
            _load_models(bound.arguments, with_reference="DPOTrainer" in of_trl)
        super().__init__(*bound.args, **bound.kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        args = self._given_args = self.args
        me = self._me = rank_of(self.model) if self.model is not None else current()
        if me.device.type == "cpu" and not args.use_cpu:  # Without it, accelerate takes each CPU rank for rank 0.
            args.use_cpu = True
            args.__dict__.pop("_setup_devices", None)
            args.device  # noqa: B018
        self._output = path_of(args.output_dir)
        require_supported(args, me, _is_fully_sharded(self.model), isinstance(self._output, RemotePath))
        if isinstance(self._output, RemotePath):
            self._scratch = tempfile.TemporaryDirectory(prefix="raypar-")
        if isinstance(self._output, RemotePath) or ":/" in str(args.output_dir):
            self.args = copy.copy(args)
            self.args.output_dir = self._scratch.name if isinstance(self._output, RemotePath) else str(self._output)
        super().create_accelerator_and_postprocess()
        self.accelerator = OneProcessAccelerator(me, **self._accelerator_options)
        self.gather_function = self.accelerator.gather_for_metrics

    def create_optimizer(self, model: Any = None) -> Any:
        """Unless the user has made one, it is the Trainer's usual one, shared out over the replicas by `nn.optimizer`."""
        self._calls_of(self.model)
        if self.optimizer is None:
            usual: Any = super().create_optimizer() or self.optimizer  # A subclass's may return nothing.
            chosen = {*KERNELS, "differentiable"}  # nn.optimizer chooses the kernel.
            groups = [{key: value for key, value in group.items() if key not in chosen} for group in usual.param_groups]
            taken = inspect.signature(type(usual)).parameters.keys() - chosen
            options = {key: value for key, value in usual.defaults.items() if key in taken}
            try:
                self.optimizer = nn.optimizer(type(usual), self.model, params=groups, **options)
            except UsageError as error:
                self.optimizer = None
                raise UsageError(f"raypar's Trainer cannot honour optim={self.args.optim.value!r}. {error}") from None
        return self.optimizer

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        with self._in_parallel(needs_logits=False):
            loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            nn.reduce_gradients(self.model, 1)
        return loss

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        with self._in_parallel(needs_logits=not prediction_loss_only):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._with_whole_batches():
            return super().evaluation_loop(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader.after(num_batches)

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(args.train_batch_size * args.gradient_accumulation_steps * self._replicas)

    def floating_point_ops(self, inputs: Any) -> Any:
        tokens = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        return (
            0 if tokens is None else 6 * tokens.numel() * self._weights / self._me.world_size
        )  # It adds up the ranks'.

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError("raypar's Trainer has no hyperparameter_search. Launch a world in each trial of Ray Tune.")

    def _build_accelerator_args(self, **options: Any) -> Any:
        self._accelerator_options = super()._build_accelerator_args(**options)
        return self._accelerator_options

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        with self._with_whole_batches():
            return super()._get_train_sampler(*args, **kwargs)

    def _get_eval_sampler(self, *args: Any, **kwargs: Any) -> Any:
        with self._with_whole_batches():
            return super()._get_eval_sampler(*args, **kwargs)

    def _clip_grad_norm(self, model: Any) -> Any:
        return nn.clip_grad_norm(self.model, self.args.max_grad_norm)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return nn.clip_grad_norm(self.model, float("inf")) if grad_norm is None else grad_norm

    @property
    def _replicas(self) -> int:
        return 1 if self.accelerator.split_batches else self._me.size("dp")

    @contextlib.contextmanager
    def _with_whole_batches(self) -> Iterator[None]:
        """In this block the arguments have the batch sizes of all replicas together."""
        with contextlib.ExitStack() as stack:
            for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
                stack.enter_context(replaced(self.args, name, getattr(self.args, name) * self._replicas))
            yield

    @contextlib.contextmanager
    def _in_parallel(self, needs_logits: bool) -> Iterator[None]:
        """In this block, calling the model or TRL's reference model runs it over the layout."""
        skips_logits = not needs_logits and type(self).compute_loss is transformers.Trainer.compute_loss
        with contextlib.ExitStack() as stack:
            for model in (self.model, getattr(self, "ref_model", None)):
                if model is not None:
                    stack.enter_context(self._calls_of(model).installed(skips_logits))
            yield

    def _calls_of(self, model: torch.nn.Module) -> ModelCalls:
        """Get a model ready, at its first use."""
        if model not in self._calls:
            me, args = self._me, self.args
            if me.size("tp") > 1 and parts.axes_of(model).isdisjoint(("tp", "etp")) and model is self.model:
                raise UsageError(
                    f"The layout is {me.layout}, but this model is not sharded, so every tp rank would hold and compute "
                    "all of it. Load it with raypar.nn.from_pretrained, or pass it to raypar.nn.tensor_parallel."
                )
            make_equal_but_shards(model, me)
            if model is self.model:
                self._weights = _weights_beside_embeddings(model)
            self._calls = {
                kept: calls
                for kept, calls in self._calls.items()
                if kept in (self.model, getattr(self, "ref_model", None))
            }
            self._calls[model] = calls = ModelCalls(model, args.bf16)
            for layer in calls.whole.stages.called_layers if args.torch_compile else ():
                layer.compile(backend=args.torch_compile_backend, mode=args.torch_compile_mode)
        return self._calls[model]


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """transformers' `Trainer`, with `TrainerMixin`."""


def _load_models(given: dict[str, Any], with_reference: bool) -> None:
    """Load, already sharded, the models that TRL would load whole: one that is given by name, and DPO's reference."""
    args = given.get("args")
    options: dict[str, Any] = dict(getattr(args, "model_init_kwargs", None) or {})
    if getattr(args, "trust_remote_code", False):
        options["trust_remote_code"] = True
    if given.get("quantization_config") is not None:
        raise UsageError("raypar's Trainer cannot honour quantization_config. Shard the model over more ranks.")
    model: Any = given.get("model")
    if isinstance(model, str):
        model = given["model"] = nn.from_pretrained(model, dtype=options.pop("dtype", torch.float32), **options)
    has_adapter = given.get("peft_config") is not None or is_peft(model)
    if with_reference and given.get("ref_model") is None and not has_adapter:
        like = {"dtype": model.dtype, "fully_shard": _is_fully_sharded(model)}
        given["ref_model"] = nn.from_pretrained(model.config.name_or_path, **like | options)


def _weights_beside_embeddings(model: torch.nn.Module) -> int:
    """Count the whole model's, as the Trainer does for its figure of operations. Call it on every rank."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding | nn.VocabEmbedding)}
    sizes = {
        name: 0 if held.tensor in tables else math.prod(held.shape)
        for name, held in inventory(model).items()
        if isinstance(held.tensor, torch.nn.Parameter)
    }
    return sum(mappings.merged(sizes, rank_of(model).host_group("pp")).values())


def _is_fully_sharded(model: torch.nn.Module | None) -> bool:
    return model is not None and any(map(is_fsdp, model.modules()))
