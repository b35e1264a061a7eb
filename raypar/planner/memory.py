"""The bytes that a layout's fullest rank holds and sends."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from raypar.errors import UsageError
from raypar.layout.model import Layout
from raypar.layout.shares import partition_layers, share_sizes
from raypar.nn.inference.engine import PROMPT_TOKENS
from raypar.nn.inference.kv_cache import USABLE
from raypar.nn.inference.model_runner import ModelRunner
from raypar.nn.inference.pages import FLASH_PAGE_TOKENS, PAGE_TOKENS
from raypar.nn.layers.stacked_experts import StackedExperts, can_shard
from raypar.nn.models.families import generates, is_causal
from raypar.nn.models.outline import outline_of
from raypar.nn.models.stages import homes_of, stages_holding
from raypar.nn.models.tensor_parallel import tensor_parallel
from raypar.nn.models.transformers_plans import keeps_documents_apart
from raypar.nn.shards.inventory import LocalShard, inventory
from raypar.nn.training.slices import sliced_dim
from raypar.patches import ray_internals
from raypar.planner import speed
from raypar.planner.dry_run import TOKENS, DryRun
from raypar.planner.fake_rank import EchoGroups, all_reduce_factor
from raypar.planner.layer_costs import CostProfiler, LayerCost, ModelCosts
from raypar.planner.workload import Workload
from raypar.protocol.state import MEMORY_SHARE
from raypar.rank.state import acting_as


@dataclass(frozen=True)
class Row:
    """One layout in a `Plan`, by its fullest `rank`. Sizes are in bytes.

    `total` is `weights`, `gradients`, `optimizer`, `activations` and `cache` together, and it `fits` in 90% of the memory.
    `snapshots` lie in the host's memory, and `snapshots_fit` if all of a node's do. `sent` is the most that any rank sends
    in a step, which in generation makes one token for each sequence. Once it is measured, it has `seconds` for a step, or a
    `problem`.
    """

    layout: Layout
    rank: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    cache: int
    snapshots: int
    sent: int
    fits: bool
    snapshots_fit: bool
    _guessed_seconds: float
    seconds: float | None = None
    problem: str = ""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.cache


class _RankBytes(NamedTuple):
    """What one rank has of the parameters."""

    weights: int  # Before FSDP has shared them out.
    gradients: int  # Likewise, in float32 at least.
    optimizer: int
    update: int  # What the optimizer's step needs for a moment, when the activations are gone.
    experts: int  # Of the weights.
    shared_weights: int  # Its share under FSDP.
    shared_gradients: int
    gathered: int  # What FSDP holds beyond those while a layer's backward pass runs.
    copied: int  # The key-value heads that tp ranks share. Their gradients are summed in each backward pass.
    tied: int  # Its slices of the gradients of the weights that other stages have too.


def _snapshots(layout: Layout, holding: _RankBytes, is_shared: bool) -> int:
    """Return the bytes of snapshots that a rank keeps on its host.

    Two at a time, and with several nodes as many of another rank's. Replicas keep the weights that they share once.
    """
    dense = (holding.weights - holding.experts) // (layout.dp * layout.cp)
    experts = holding.experts // (1 if layout.ep > 1 else layout.dp * layout.cp)
    own = (holding.shared_weights if is_shared else dense + experts) + holding.optimizer
    return 2 * own * (2 if layout.world_size > speed.NODE_DEVICES else 1)


def _room_in(host_memory: int) -> float:
    """Return the part of a node's memory that snapshots may take. Ray does not count its object store as a node's memory."""
    store = min(
        host_memory * ray_internals.constants.DEFAULT_OBJECT_STORE_MEMORY_PROPORTION,
        ray_internals.constants.DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES,
    )
    return float(MEMORY_SHARE * (host_memory - store))


def _with_window_scaled(workload: Workload) -> Workload:
    """Shrink a sliding window along with the dry run's tokens.

    A window that is shorter than the sequence takes a mask, and so another kernel. The dry run is to take them too.
    """
    config = copy.deepcopy(workload.config)
    text = config.get_text_config()
    if workload.train and TOKENS < (getattr(text, "sliding_window", None) or 0) <= workload.tokens:
        text.sliding_window = TOKENS // 2
    return workload._replace(config=config)


class Sizer:
    """Counts the bytes of all layouts that have one `tp`. Raises UsageError if the model cannot be sharded so."""

    def __init__(self, workload: Workload, tp: int) -> None:
        self._workload = workload
        self._tp = tp
        self._groups = EchoGroups()
        self._dry = DryRun()
        self._profiles: dict[int, ModelCosts] = {}  # By cp.
        self._model = model = _with_window_scaled(workload).skeleton(experts_implementation="eager")
        if (outline := outline_of(model)) is None or len(outline.lists) > 1:
            raise UsageError(f"raypar plans for one stack of layers, which a {type(model).__name__} is not.")
        self._outline = outline
        with acting_as(self._groups.rank_in(Layout(tp=tp))):
            if tp > 1:
                tensor_parallel(model, sequence_parallel=workload.sequence_parallel, check=False)
            self._experts = [
                module for module in model.modules() if isinstance(module, StackedExperts) or can_shard(module)
            ]
            self._dry.furnish(model.eval())
            self._cache = self._cache_by_layer()
        self._layers = list(model.get_submodule(outline.lists[0]))
        self._held = [shard for shard in inventory(model).values() if isinstance(shard.tensor, nn.Parameter)]
        self._of_experts = {parameter for module in self._experts for parameter in module.parameters()}
        self._stages: dict[int, list[list[LocalShard]]] = {}  # By pp, and then by stage.

    @property
    def parameters(self) -> int:
        return sum(math.prod(shard.shape) for shard in self._held)

    def under(self, workload: Workload) -> Sizer:
        """Return a sizer for other options, none of which changes the dry run."""
        other = copy.copy(self)
        other._workload = workload
        return other

    def can_hold(self, layout: Layout) -> bool:
        has_experts = layout.ep == 1 or any(expert.num_experts >= layout.ep for expert in self._experts)
        shares_tokens = layout.cp == 1 or (
            self._workload.train and (is_causal(self._model) or keeps_documents_apart(self._model))
        )
        return layout.pp <= len(self._layers) and has_experts and shares_tokens

    def row(self, layout: Layout) -> Row:
        """Size a layout by its fullest rank."""
        # Ranks of one tp group differ where a size does not divide. Of dp, cp and ep, the first has the most.
        shares = {
            tuple(shard.shard.sizes[at] for shard in self._held if shard.shard): at for at in reversed(range(self._tp))
        }
        stages = [self._on_stage(layout, stage, at) for stage in range(layout.pp) for at in sorted(shares.values())]
        fullest = max(stages, key=lambda row: row.total)
        seconds = max(row._guessed_seconds for row in stages)
        return dataclasses.replace(fullest, sent=max(row.sent for row in stages), _guessed_seconds=seconds)

    def _on_stage(self, layout: Layout, stage: int, index: int) -> Row:
        workload = self._workload
        profile = self._profile(layout.cp)
        numbers = partition_layers(len(self._layers), layout.pp)[stage][0]
        layers = [profile.layers[number] for number in numbers]
        is_last = stage == layout.pp - 1
        parts = layers + [profile.before] * (stage == 0) + [profile.after] * is_last
        holding = self._holding(layout, stage, index)
        sequences = workload.sequences(layout)
        sent = self._sent(layout, stage, parts, holding)
        cache = 0
        is_shared = self._is_fully_sharded(layout)
        if workload.train:
            in_flight = min(sequences, layout.pp - stage)
            activations = self._activations(profile, layers, in_flight, is_last) + holding.gathered * is_shared
            activations = max(activations, holding.update * (not workload.offload))
            # The dry run has no gradients of weights, which take as long as a forward pass. So does a checkpoint's.
            operations = (2.0 if workload.checkpointing else 1.5) * sequences * sum(part.operations for part in parts)
            seconds = speed.training_seconds(layout, sequences, operations, sent)
        else:
            activations = profile.layer_peak
            page = FLASH_PAGE_TOKENS if workload.dtype.itemsize == 2 else PAGE_TOKENS
            cache = sum(self._cache[number] for number in numbers) * sequences * -(-workload.tokens // page) * page
            seconds = speed.decoding_seconds(layout, len(layers), holding.weights + cache, sent)
        weights = holding.shared_weights if is_shared else holding.weights
        trained = (holding.shared_gradients if is_shared else holding.gradients) * workload.train
        optimizer = holding.optimizer * workload.train
        if workload.offload:
            weights = trained = optimizer = 0
        snapshots = _snapshots(layout, holding, is_shared) * workload.train
        total = weights + trained + optimizer + activations + cache
        return Row(
            layout=layout,
            rank=index + stage * layout.world_size // layout.pp,
            weights=weights,
            gradients=trained,
            optimizer=optimizer,
            activations=round(activations),
            cache=cache,
            snapshots=snapshots,
            sent=round(sum(sent.values())),
            fits=total <= USABLE * workload.memory,
            snapshots_fit=snapshots * min(layout.world_size, speed.NODE_DEVICES) <= _room_in(workload.host_memory),
            _guessed_seconds=seconds,
        )

    def _activations(self, profile: ModelCosts, layers: Sequence[LayerCost], in_flight: int, is_last: bool) -> float:
        """Return a stage's peak bytes of activations.

        With one sequence in a microbatch. Under 1F1B, an earlier stage has more of them in flight.
        """
        kept = sum(layer.kept for layer in layers)
        running = profile.layer_peak
        if self._workload.checkpointing:
            kept = sum(layer.output for layer in layers)
            running += max(layer.kept for layer in layers)
        return in_flight * (profile.before.kept + kept) + max(running, profile.head_peak * is_last)

    def _sent(self, layout: Layout, stage: int, parts: Sequence[LayerCost], holding: _RankBytes) -> dict[str, float]:
        """Return the bytes that a rank of this stage sends in a step, by axis."""
        workload = self._workload
        directions = 2 if workload.train else 1
        neighbours = (stage < layout.pp - 1) + (workload.train and stage > 0)
        again = 1.5 if workload.checkpointing else 1
        each_pass = {axis: again * sum(part.sent[axis] for part in parts) for axis in ("tp", "cp")}
        each_pass["ep"] = again * 2 * directions * sum(part.routed for part in parts) * (1 - 1 / layout.ep)
        each_pass["pp"] = neighbours * parts[0].output
        sent = {axis: size * self._passes(layout) for axis, size in each_pass.items()}
        if workload.train:
            sent["tp"] += self._passes(layout) * holding.copied * all_reduce_factor(layout.tp)
            sent["pp"] += holding.tied
            # The gradients are reduce-scattered and the weights all-gathered; by FSDP in each pass of each microbatch.
            size: float = holding.gradients + holding.weights
            size = self._passes(layout) * (size + holding.weights) if self._is_fully_sharded(layout) else size
            of_experts = holding.experts / max(1, holding.weights)
            sent["dp"] = size * (
                (1 - of_experts) * (1 - 1 / (layout.dp * layout.cp)) + of_experts * (1 - 1 / layout.edp)
            )
        return sent

    def _is_fully_sharded(self, layout: Layout) -> bool:
        return self._workload.offload or (self._workload.fully_shard and layout.dp * layout.cp > 1)

    def _passes(self, layout: Layout) -> float:
        """How many times the profile's tokens a replica has in a step."""
        return self._workload.sequences(layout) / (1 if self._workload.train else self._tokens_in_a_pass())

    def _tokens_in_a_pass(self) -> int:
        """Return how many tokens one forward pass takes. The engine reads a long prompt in chunks."""
        is_paged = not self._workload.train and any(self._cache.values())
        return min(self._workload.tokens, PROMPT_TOKENS["cuda"]) if is_paged else self._workload.tokens

    def _holding(self, layout: Layout, stage: int, index: int) -> _RankBytes:
        weights = gradients = optimizer = update = experts = shared_weights = shared_gradients = copied = tied = 0
        units: defaultdict[str, int] = defaultdict(int)  # FSDP's, by a layer's number. The outermost has none.
        by_stage = self._by_stage(layout.pp)
        elsewhere = {id(shard) for other in {0, layout.pp - 1} - {stage} for shard in by_stage[other]}
        for held in by_stage[stage]:
            shape = list(held.shape)
            is_expert = held.tensor in self._of_experts
            if shard := held.shard:
                shape[shard.dim] = shard.sizes[index]
                row_bytes = math.prod(shape) // shape[shard.dim] * held.tensor.itemsize
                copied += row_bytes * sum(stop - start for start, stop in shard.copied)
            if is_expert:
                shape[0] = share_sizes(shape[0], layout.ep)[0]
            weights += (size := math.prod(shape) * held.tensor.itemsize)
            experts += size * is_expert
            wide = max(4, held.tensor.itemsize)
            has_master = held.tensor.itemsize < wide
            gradients += math.prod(shape) * wide
            sharers = layout.edp if is_expert else layout.dp * layout.cp
            if sharers > 1 or self._workload.offload:  # The weights, and their gradients in both types.
                number = held.names[0].partition(f"{self._outline.lists[0]}.")[2].partition(".")[0]
                units[number] += 2 * size + math.prod(shape) * wide
            if shape:
                dim = 0 if self._is_fully_sharded(layout) else sliced_dim(shape, sharers)
                shape[dim] = -(-shape[dim] // sharers)
            shared_weights += math.prod(shape) * held.tensor.itemsize
            shared_gradients += math.prod(shape) * wide
            tied += math.prod(shape) * wide * (id(held) in elsewhere)
            optimizer += math.prod(shape) * wide * (2 + has_master) + 4  # AdamW's two moments, and its count of steps.
            update += (
                math.prod(shape) * held.tensor.itemsize * has_master
            )  # A gradient of one term is widened only then.
        gathered = units.pop("", 0) + 2 * max(units.values(), default=0)  # The next layer is on its way.
        return _RankBytes(
            weights, gradients, optimizer, update, experts, shared_weights, shared_gradients, gathered, copied, tied
        )

    def _by_stage(self, pp: int) -> list[list[LocalShard]]:
        if pp not in self._stages:
            homes = homes_of(self._outline, partition_layers(len(self._layers), pp))
            self._stages[pp] = [[] for _ in range(pp)]
            for held in self._held:
                for stage in stages_holding(held.names, homes, pp):
                    self._stages[pp][stage].append(held)
        return self._stages[pp]

    def _profile(self, cp: int) -> ModelCosts:
        if cp not in self._profiles:
            self._dry.shares = self._tp if self._workload.sequence_parallel else 1
            self._dry.scale = -(-self._tokens_in_a_pass() // cp) / (TOKENS * self._dry.shares)
            me = self._groups.rank_in(Layout(tp=self._tp, cp=cp))
            with acting_as(me):
                profiler = CostProfiler(self._layers, self._experts, self._dry)
                self._profiles[cp] = profiler.run(self._model, me, self._groups, self._workload.train)
        return self._profiles[cp]

    def _cache_by_layer(self) -> defaultdict[int, int]:
        """The bytes for one token, as the engine finds them."""
        sizes: defaultdict[int, int] = defaultdict(int)
        if not self._workload.train and generates(self._model):
            with self._dry:
                needs = ModelRunner(self._model).needs
            for (layer, _), (form, *_) in (needs or {}).items():
                sizes[layer] += form.shape[1:].numel() * form.itemsize
        return sizes
