"""One forward and backward pass of a model, during which each block is compared with the whole one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.collectives import mappings
from raypar.nn.comparison.blocks import ModelBlock, blocks_of
from raypar.nn.comparison.drift import first_drift
from raypar.nn.comparison.findings import Comparison, Finding, Phase, RankReport, conclude
from raypar.nn.comparison.nans import NanWatch, is_unsound
from raypar.nn.comparison.trial import BlockTrial, Unrunnable
from raypar.nn.models import plan_check
from raypar.nn.models.families import is_transformers
from raypar.nn.models.lora import without_peft
from raypar.nn.models.trial_model import tensors_in
from raypar.nn.rng.seeds import same_draws_again
from raypar.nn.shards.info import info_of, rank_of
from raypar.nn.shards.inventory import LocalShard, inventory, is_dtensor, unwrapped
from raypar.nn.training.causal_lm import objective_for
from raypar.nn.training.microbatches import Microbatch, cut
from raypar.nn.training.objectives import no_loss
from raypar.nn.training.passes import ObjectivePasses
from raypar.nn.training.slices import gradient_of
from raypar.nn.training.wide_gradients import set_aside
from raypar.patches.torch_internals import DisableTorchFunction, pytree

TOLERANCE = 1e-4
NARROW_TOLERANCE = 5e-2  # For 16 bits, and for TF32.


def compare(model: nn.Module, batch: Any, *, tolerance: float | None = None) -> Comparison:
    """Find the first module whose weight, output or gradient is not one process's, or that makes a NaN.

    Call it on every rank. It runs the model once, forward and backward and without dropout, and changes nothing. Each
    sharded block is run beside the whole one on the same input, so only one block at a time is whole on a rank.

    Args:
        model: Sharded or not, and perhaps cut into stages.
        batch: As for a pipeline's step. For a model that has none: a tensor, a tuple that starts with the input, or a
            dict of arguments. A few short rows are enough.
        tolerance: The relative difference that is taken for rounding. By default 1e-4, or 5e-2 with 16 bits or TF32.
    """
    model = without_peft(unwrapped(model))
    if any(map(is_dtensor, model.parameters())):
        raise UsageError("nn.compare takes a model that raypar.nn has sharded, without FSDP or DTensor.")
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 < tolerance < 1):
        raise UsageError(f"tolerance must be a number between 0 and 1, not {tolerance!r}.")
    comparer = _Comparer(model, tolerance or _default_tolerance(model))
    comparer.check_weights()
    comparer.check_batch(batch)
    if not any(mappings.all_objects(bool(comparer.findings), comparer.me.group())):
        comparer.run(batch)
        comparer.check_stored_gradients()
    return conclude(mappings.all_objects(comparer.report(), comparer.me.group()))


class _Comparer:
    """One rank's part of a comparison. It collects the findings."""

    def __init__(self, model: nn.Module, tolerance: float) -> None:
        self.me = rank_of(model)
        self.findings: list[Finding] = []
        self._model = model
        self._tolerance = tolerance
        self._stages: Any = info_of(model).stages
        self._watch = NanWatch(self._stages.layers if self._stages else ())
        self._parameters = {
            name: shard for name, shard in inventory(model).items() if isinstance(shard.tensor, nn.Parameter)
        }
        self._compared: set[str] = set()
        self._unchecked: dict[str, str] = {}
        self._largest_error = 0.0

    def report(self) -> RankReport:
        return RankReport(
            [*self.findings, *self._watch.findings], frozenset(self._compared), self._largest_error, self._unchecked
        )

    def check_weights(self) -> None:
        """Look for NaN in the weights, and for copies that differ between ranks."""
        for number, (name, parameter) in enumerate(self._parameters.items()):
            if not parameter.tensor.isfinite().all():
                path, _, leaf = name.rpartition(".")
                order = Phase.WEIGHTS, 0, self.me.coords.pp, number
                advice = "An earlier step has put it there. Call nn.compare before that step, with its batch."
                self.findings.append(Finding(order, "nan", path, f"its {leaf} has NaN or infinity", advice))
        advice = "Start replicas alike, and reduce the gradients before every step."
        self._check_copies(self._parameters, (Phase.WEIGHTS, 1), "weight", "its {}", advice)

    def check_batch(self, batch: Any) -> None:
        if any(map(is_unsound, tensors_in(batch))):
            self.findings.append(
                Finding((Phase.FORWARD,), "nan", "", "its batch has NaN or infinity", "Check the data.")
            )

    def check_stored_gradients(self) -> None:
        """Look for gradients that differ between replicas, as they do before they are reduced."""
        held = {
            name: gradient_of(parameter)
            for name, parameter in self._parameters.items()
            if parameter.tensor.grad is not None
        }
        advice = "Call nn.reduce_gradients before the optimizer's step, or use a pipeline, which does."
        self._check_copies(held, (Phase.STORED_GRADIENTS,), "gradient", "the .grad that its {} has now", advice)

    def run(self, batch: Any) -> None:
        """Run the model forward and backward, with a trial at the entrance of each block."""
        with (
            _as_it_was(self._model),
            same_draws_again(self.me.device),
            plan_check.suspended(),
            torch.inference_mode(False),
            torch.enable_grad(),
            self._watch.watching(self._model),
            contextlib.ExitStack() as hooks,
        ):
            for block in blocks_of(self._model):
                hooks.enter_context(block.entry.register_forward_pre_hook(self._hook_for(block), with_kwargs=True))
            (self._run_stages if self._stages else self._run_directly)(batch)

    def _check_copies(
        self, held: Mapping[str, LocalShard], order: tuple[int, ...], kind: Any, what: str, advice: str
    ) -> None:
        if (drift := first_drift(held, self.me, self._tolerance)) and drift.error:
            path, _, leaf = drift.name.rpartition(".")
            what = f"{what.format(leaf)} differs from rank {drift.reference}'s copy"
            self.findings.append(Finding(order, kind, path, what, advice, drift.error))

    def _hook_for(self, block: ModelBlock) -> Any:
        def hook(module: nn.Module, args: Any, kwargs: Any) -> None:
            if not self._watch.paused:
                self._watch.paused = True
                try:
                    self._try(block, args, kwargs)
                finally:
                    self._watch.paused = False

        return hook

    def _try(self, block: ModelBlock, args: Any, kwargs: Any) -> None:
        """Run one block's trial on the arguments that the model is about to give it."""
        trial = BlockTrial(block, self.me, self._tolerance)
        # Neither the check for direct reads of shards nor activation checkpointing is to see these runs.
        unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with DisableTorchFunction(), unseen, torch.enable_grad():
            try:
                trial.run(args, kwargs)
                self._compared.add(block.name)
            except Unrunnable as why:
                self._unchecked[block.name or "The model"] = str(why)
        place = self._watch.place()
        self.findings += [
            finding._replace(order=(finding.order[0], *place, *finding.order[1:])) for finding in trial.findings
        ]
        self._largest_error = max(self._largest_error, trial.largest_error)

    def _run_stages(self, batch: Any) -> None:
        objective = objective_for(self._model, self.me)

        def loss(result: Any, microbatch: Microbatch) -> Tensor:
            if microbatch.is_filler:
                return no_loss(result)
            output = objective.output(result, microbatch)
            try:
                total = objective.loss(result, microbatch)[0]
            except UsageError:  # The batch has no labels that the default loss takes.
                total = _any_loss(output)
            self._watch.watch_gradients([total], "")
            return total

        passes = ObjectivePasses(self._stages, objective, objective.place_all(cut(batch, 1)), loss)
        for step in passes.plan:
            self._watch.paused = not step.of.forward  # Checkpointing runs modules again in a backward pass.
            passes.run([step])
        passes.finish()

    def _run_directly(self, batch: Any) -> None:
        batch = dict(batch) if isinstance(batch, Mapping) else batch[0] if isinstance(batch, tuple) else batch
        batch = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(self.me.device, copy=True), batch)
        if isinstance(batch, dict) and is_transformers(self._model) and hasattr(self._model.config, "use_cache"):
            batch.setdefault("use_cache", False)
        output = self._model(**batch) if isinstance(batch, dict) else self._model(batch)
        self._watch.paused = True
        if (total := _any_loss(output)).requires_grad:
            total.backward()


def _any_loss(output: Any) -> Tensor:
    """Return something to call `backward` on: the model's own loss, or else a sum of its output with random weights."""
    first = next((tensor for tensor in tensors_in(output) if tensor.requires_grad), torch.zeros(()))
    generator = torch.Generator(first.device).manual_seed(0)
    return (first * torch.randn(first.shape, generator=generator, device=first.device)).sum() if first.ndim else first


def _default_tolerance(model: nn.Module) -> float:
    device = rank_of(model).device.type
    is_narrow = any(parameter.is_floating_point() and parameter.itemsize < 4 for parameter in model.parameters())
    has_tf32 = device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return NARROW_TOLERANCE if is_narrow or has_tf32 or torch.is_autocast_enabled(device) else TOLERANCE


@contextlib.contextmanager
def _as_it_was(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and set its gradients aside, until the `with` block ends."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with set_aside(model):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
