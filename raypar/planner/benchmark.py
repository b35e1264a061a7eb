"""Timing layouts on the live cluster, with random weights."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import resource
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
import torch
import torch.distributed as dist

from raypar import nn
from raypar.comm.records import digest
from raypar.errors import RankDied, RankError, RankTimeout
from raypar.nn.models.pretrained import shard_and_allocate
from raypar.nn.shards.inventory import inventory, is_fsdp
from raypar.planner.memory import Row
from raypar.planner.workload import Workload
from raypar.rank.state import current
from raypar.util.messages import headline
from raypar.world.launch import launch
from raypar.world.world import World

STEPS = 3  # After one that is not timed.
NEW_TOKENS = 16  # Of each sequence, when a model generates.
OUT_OF_MEMORY = "out of memory"


def measured(rows: Sequence[Row], workload: Workload, options: dict[str, Any]) -> list[Row]:
    """Return the rows with their `seconds`, or their `problem`.

    All layouts have as many ranks, so one set of processes serves.
    """
    with launch(rows[0].layout, **options) as world:
        return [_measured(world, row, workload, is_last=row is rows[-1]) for row in rows]


def _measured(world: World, row: Row, workload: Workload, is_last: bool) -> Row:
    try:
        seconds = max(world.with_layout(row.layout).run(_time_steps, workload, row.cache))
        return dataclasses.replace(row, seconds=seconds)
    except (RankError, RankDied, RankTimeout) as error:
        is_full = isinstance(error.__cause__, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)
        try:
            world.check(30)
        except (RankDied, RankTimeout):
            if not is_last:
                world.restart()
        return dataclasses.replace(row, problem=OUT_OF_MEMORY if is_full else headline(error))


def _time_steps(workload: Workload, cache_bytes: int) -> float:
    """Build the model with random weights on this rank, and return the seconds of a step."""
    device = current().device
    gc.collect()  # The last layout's model.
    model = workload.skeleton()
    with _at_most(workload.memory, device):
        shard_and_allocate(model, None, workload.sequence_parallel, True, workload.fully_shard, workload.offload)
        for name, held in inventory(model if is_fsdp(model) else model.to(device)).items():
            for offsets, block in held.blocks() if isinstance(held.tensor, torch.nn.Parameter) else ():
                seed = digest(f"{name} {offsets}") >> 1  # Ranks that hold the same block draw the same values.
                block.detach().normal_(0, 0.02, generator=torch.Generator(block.device).manual_seed(seed))
        return _time_training(model, workload) if workload.train else _time_decoding(model, workload, cache_bytes)


def _time_training(model: Any, workload: Workload) -> float:
    if workload.checkpointing:
        model.gradient_checkpointing_enable()
    pipeline = nn.pipeline(model.train(workload.checkpointing), microbatches=workload.sequences(current().layout))
    optimizer = nn.optimizer(torch.optim.AdamW, model, lr=0.0)
    moments = []
    for _ in range(1 + STEPS):
        pipeline.step({"input_ids": _sequences(workload)})
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        moments.append(time.perf_counter())
    return (moments[-1] - moments[0]) / STEPS


def _time_decoding(model: Any, workload: Workload, cache_bytes: int) -> float:
    """Return the seconds of one decoding step.

    All sequences have one prompt, so that reading it is quick. Only the steps in which most of them decode count.
    """
    new = min(NEW_TOKENS, workload.tokens - 1)
    engine = nn.Engine(model.eval(), cache_bytes or None)
    sequences = _sequences(workload)
    for _ in sequences:
        engine.add(sequences[0, :-new].tolist(), max_new_tokens=new, stop_tokens=[])
    by_count = defaultdict(list)
    while engine.has_requests():
        began = time.perf_counter()
        count = len(engine.step())
        by_count[count].append(time.perf_counter() - began)
    return statistics.median(by_count[max(by_count)])


def _sequences(workload: Workload) -> torch.Tensor:
    me = current()
    shape = workload.sequences(me.layout), workload.tokens
    generator = torch.Generator().manual_seed(me.coords.dp)
    return torch.randint(workload.config.get_text_config().vocab_size, shape, generator=generator)


@contextlib.contextmanager
def _at_most(memory: int, device: torch.device) -> Iterator[None]:
    """Hold the rank to the memory that is planned for. On CPUs, that also keeps it from taking its node down."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(1.0, memory / torch.cuda.mem_get_info(device)[1]), device)
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_DATA)
    share = psutil.virtual_memory().available // current().local_size
    most = _size_without_a_model() + min(memory, share)
    resource.setrlimit(resource.RLIMIT_DATA, (most if before[0] < 0 else min(most, before[0]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@functools.cache
def _size_without_a_model() -> int:
    """Read once, since the process keeps some of what it has freed."""
    return int(psutil.Process().memory_info().data)
