"""A strategy for Lightning, over tp and dp, whose checkpoints are Lightning's ordinary whole ones."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from raypar import nn
from raypar.errors import UsageError
from raypar.integrations.lightning_batches import ReplicaBatchSampler, with_batch_sampler
from raypar.nn.checks.replicas import make_equal_but_shards
from raypar.nn.collectives import mappings
from raypar.nn.layers.batch_norm import BatchNormOverGroup
from raypar.nn.shards import parts
from raypar.nn.shards.inventory import LocalShard, inventory, is_fsdp
from raypar.nn.training.own_loss import LossWatch
from raypar.nn.weights.reshard import ReshardPlan
from raypar.patches.private_names import require_private_names
from raypar.rank.context import Rank
from raypar.rank.partial_tensor import without_parts
from raypar.rank.state import current
from raypar.util.attributes import replaced

__all__ = ["Strategy"]


class _RankEnvironment(TorchElasticEnvironment):  # type: ignore[misc]
    """Tells Lightning that the processes are running already."""

    def __init__(self, me: Rank) -> None:
        self._me = me

    def world_size(self) -> int:
        return self._me.world_size

    def global_rank(self) -> int:
        return self._me.rank

    def local_rank(self) -> int:
        return self._me.local_rank

    def node_rank(self) -> int:
        return self._me.node_rank


class Strategy(ParallelStrategy):  # type: ignore[misc]
    """Pass it to Lightning's `Trainer` as `strategy`, on a rank of a layout with tp and dp.

    A loader's `batch_size` is each replica's. A step is that of one process on all replicas' rows, if the loss is a mean
    over rows, or a mean or a sum that one of torch's loss functions has made.
    """

    strategy_name = "raypar"
    takes_sharded_models = True
    is_distributed = True

    def __init__(self) -> None:
        require_private_names("lightning")
        me = self._me = current()
        if me.size("pp", "cp") > 1 or me.size("ep") > 1:
            raise UsageError(f"raypar's Strategy runs tp and dp, not {me.layout}. Use its Trainer, or nn.pipeline.")
        super().__init__(parallel_devices=[me.device], cluster_environment=_RankEnvironment(me))
        rank_zero_only.rank = me.rank
        self._samplers: weakref.WeakSet[ReplicaBatchSampler] = weakref.WeakSet()  # Of the training loaders.
        self._weight = 1.0  # Of this replica's loss, in the mean over the replicas.
        self._is_accumulating = self._shares_rows = False
        self._rows = 0  # Of its running batch.
        self._watch = LossWatch()

    @property
    def root_device(self) -> torch.device:
        return self._me.device

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self._me.size("dp"), "rank": self._me.coords.dp}

    def setup_environment(self) -> None:
        """Lightning's own sampler would repeat rows to make the replicas' equal, so this takes its place."""
        connector = self.lightning_module.trainer._accelerator_connector
        self._shares_rows |= connector.use_distributed_sampler
        connector.use_distributed_sampler = False
        super().setup_environment()

    def setup(self, trainer: Any) -> None:
        me, module = self._me, self.lightning_module
        if any(map(is_fsdp, module.modules())):
            raise UsageError("raypar's Strategy cannot honour fully_shard=True. Use its Trainer, or more tp.")
        if me.size("tp") > 1 and not parts.axes_of(module):
            raise UsageError(
                f"The layout is {me.layout}, but this module is not sharded, so every tp rank would hold and compute all "
                "of it. Load its model with raypar.nn.from_pretrained, or pass that to raypar.nn.tensor_parallel."
            )
        self.model_to_device()
        make_equal_but_shards(module, me)
        for metric in module.modules():
            if isinstance(metric, torchmetrics.Metric) and metric.process_group is None:
                metric.process_group = me.group("dp")
        self.precision_plugin.clip_grad_by_norm = self._clip_grad_by_norm
        super().setup(trainer)

    def model_to_device(self) -> None:
        self.lightning_module.to(self.root_device)

    def teardown(self) -> None:
        """The model stays on its device, where `nn.export` can reach it."""
        with replaced(self, "_lightning_module", None):
            super().teardown()

    def process_dataloader(self, dataloader: Any) -> Any:
        me, trainer = self._me, self.lightning_module.trainer
        if not isinstance(dataloader, DataLoader) or isinstance(dataloader.dataset, IterableDataset):
            return dataloader
        if isinstance(dataloader.sampler, DistributedSampler) and dataloader.sampler.num_replicas != me.size("dp"):
            raise UsageError(f"This DistributedSampler is not over the replicas of {me.layout}. Leave it out.")
        if isinstance(dataloader.sampler, DistributedSampler) or not self._shares_rows or me.size("dp") == 1:
            return dataloader
        if trainer.predicting:  # So that every rank has all predictions, in their order.
            return dataloader
        sampler = ReplicaBatchSampler(dataloader, me, trainer.training)
        if trainer.training:
            self._samplers.add(sampler)
        return with_batch_sampler(dataloader, sampler)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """A replica's first rank decides on its batch, since reading one may draw at random."""
        if self._me.size("tp") > 1:
            dist.broadcast_object_list(told := [batch], group=self._me.host_group("tp"), group_src=0)
            batch = told[0]
        return super().batch_to_device(batch, *args, **kwargs)

    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._me.size("dp") == 1:
            return super().training_step(batch, *args, **kwargs)
        fillers = [sampler.fillers.popleft() for sampler in self._samplers if sampler.fillers]
        self._rows = 0 if fillers and all(fillers) else extract_batch_size(batch)
        self._watch = LossWatch(counts_weights=True)
        with BatchNormOverGroup(self._me.group("dp"), self._rows > 0), self._watch:
            output = super().training_step(batch, *args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self.lightning_module.automatic_optimization and loss is not None:
            self._weight = self._weight_of(loss)
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._logging_over_replicas():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._logging_over_replicas():
            return super().test_step(*args, **kwargs)

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._me.size("dp") > 1 and not self.lightning_module.automatic_optimization:
            self._weight = self._weight_of(closure_loss)
        return super().backward(closure_loss * self._weight, optimizer, *args, **kwargs)

    def post_backward(self, closure_loss: Tensor) -> None:
        if not self._is_accumulating:
            nn.reduce_gradients(self.lightning_module, 1)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with replaced(self, "_is_accumulating", True):
            yield

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).upper()
        is_mean = name in ("MEAN", "AVG")
        result = tensor.detach().to(self.root_device, copy=True)
        dist.all_reduce(result, getattr(dist.ReduceOp, "SUM" if is_mean else name), group := self._replicas(group))
        return result / group.size() if is_mean else result

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = sum(mappings.all_objects(bool(decision), self._me.host_group()))
        return votes == self.world_size if all else votes > 0

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        return super().all_gather(tensor, self._replicas(group), sync_grads)

    def barrier(self, name: str | None = None) -> None:
        dist.barrier(self._me.host_group())

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        dist.broadcast_object_list(told := [obj], group=self._me.host_group(), group_src=src)
        return told[0]

    def lightning_module_state_dict(self) -> dict[str, Any]:
        held = inventory(self.lightning_module)
        whole = self._gathered({name: shard for name, shard in held.items() if shard.shard})
        state: dict[str, Any] = without_parts(self.lightning_module.state_dict())
        state.update({key: whole[name] for name in whole for key in held[name].names if key in state})
        return state

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        state = without_parts(optimizer.state_dict())
        slots = {
            f"{number}/{slot}": (number, slot, shard) for number, slot, shard in self._sharded_slots(optimizer, state)
        }
        whole = self._gathered(
            {key: shard._replace(tensor=state["state"][number][slot]) for key, (number, slot, shard) in slots.items()}
        )
        state["state"] = {number: dict(own) for number, own in state["state"].items()}
        for key, tensor in whole.items():
            state["state"][slots[key][0]][slots[key][1]] = tensor
        return state  # type: ignore[no-any-return]

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            for number, slot, held in list(self._sharded_slots(optimizer, state)):
                assert held.shard is not None
                state["state"][number][slot] = held.shard.part_of(state["state"][number][slot])
        super().load_optimizer_state_dict(checkpoint)

    def _logging_over_replicas(self) -> contextlib.AbstractContextManager[None]:
        """A script for one process leaves `sync_dist` out, and would choose its best checkpoint by one replica's rows."""
        original = self.lightning_module.log

        def log(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs | {"sync_dist": not kwargs.get("rank_zero_only")})

        return replaced(self.lightning_module, "log", log)

    def _weight_of(self, loss: Tensor) -> float:
        """Return the factor with which the mean of the replicas' losses is that of their batches together."""
        counts, rows = zip(
            *mappings.all_objects((self._watch.count_of(loss), self._rows), self._me.host_group("dp")), strict=True
        )
        terms = rows if None in counts else [count * bool(own) for count, own in zip(counts, rows, strict=True)]
        share = terms[self._me.coords.dp] / sum(terms) if any(terms) else bool(self._rows)  # Then the loss is a sum.
        return float(share * self._me.size("dp"))

    def _clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        others = {other: other.grad for other in self.lightning_module.parameters() if other not in own}
        for other in others:
            other.grad = None
        nn.clip_grad_norm(self.lightning_module, clip_val)
        for other, grad in others.items():
            other.grad = grad

    def _replicas(self, group: Any) -> Any:
        """What Lightning does over all ranks is done over the replicas, since the ranks of one have the same values."""
        return self._me.group("dp") if group in (None, dist.group.WORLD) else group

    def _sharded_slots(self, optimizer: Any, state: Mapping[str, Any]) -> Iterator[tuple[int, str, LocalShard]]:
        """Yield the tensors of an optimizer's `state_dict()` that belong to sharded parameters."""
        held = {shard.tensor: shard for shard in inventory(self.lightning_module).values() if shard.shard}
        for number, parameter in enumerate(
            parameter for group in optimizer.param_groups for parameter in group["params"]
        ):
            for slot, value in state["state"].get(number, {}).items() if parameter in held else ():
                if isinstance(value, Tensor) and value.ndim:
                    yield number, slot, held[parameter]

    def _gathered(self, held: Mapping[str, LocalShard]) -> dict[str, Tensor]:
        """Return the whole tensors on rank 0's host, and none elsewhere."""
        offer = ReshardPlan(held, self._me.group())
        whole = {
            key: torch.empty(form.shape, dtype=form.dtype, device="cpu")
            for key, form in offer.forms.items()
            if self._me.rank == 0
        }
        offer.deliver({key: LocalShard(tensor) for key, tensor in whole.items()})
        return whole
