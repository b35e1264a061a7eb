"""`raypar plan`: which layouts fit a model."""

from typing import Annotated

import typer

from raypar.cli.common import plain_errors
from raypar.util.imports import without_garbage_collection


def plan(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, a folder, or a config.json.")],
    devices: Annotated[int, typer.Option(help="The number of GPUs, or of ranks.")],
    memory: Annotated[str, typer.Option(help="That of each, such as 80GiB.")],
    host_memory: Annotated[str, typer.Option(help="That of a node with 8 devices, for snapshots.")] = "1TB",
    tokens: Annotated[int, typer.Option(help="The length of a sequence.")] = 2048,
    batch: Annotated[int | None, typer.Option(help="Sequences in a step; one for each device.")] = None,
    train: Annotated[bool, typer.Option("--train", help="For training with AdamW, not for generation.")] = False,
    checkpointing: Annotated[bool, typer.Option("--checkpointing", help="With activation checkpointing.")] = False,
    fully_shard: Annotated[bool, typer.Option("--fully-shard", help="With weights shared out over dp and cp.")] = False,
    offload: Annotated[bool, typer.Option("--offload", help="With those shares in the host's memory.")] = False,
    sequence_parallel: Annotated[bool, typer.Option("--sequence-parallel", help="With sequence parallelism.")] = False,
    dtype: Annotated[str | None, typer.Option(help="That of the weights; the config's.")] = None,
    measure: Annotated[bool, typer.Option("--measure", help="Time the best three on the cluster.")] = False,
    every: Annotated[bool, typer.Option("--all", help="Show every layout.")] = False,
) -> None:
    """List the layouts that fit a model, from its config alone. Exits with 1 if none does."""
    with plain_errors(), without_garbage_collection():  # transformers imports much of itself as a model is built.
        from raypar.planner import search

        found = search.plan(
            model,
            devices=devices,
            memory=memory,
            host_memory=host_memory,
            tokens=tokens,
            batch=batch,
            train=train,
            checkpointing=checkpointing,
            fully_shard=fully_shard,
            offload=offload,
            sequence_parallel=sequence_parallel,
            dtype=dtype,
            measure=measure,
        )
    print(found._text(len(found.rows)) if every else found)
    if found.layout is None:
        raise typer.Exit(1)
