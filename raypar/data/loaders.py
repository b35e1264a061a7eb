"""Bringing the iterator of a `DataLoader` back to where it was.

It cannot be pickled, and its order comes from random generators that have moved on. So their states are noted as it
begins. To resume it, it is begun again from those, and then skips the batches that it has delivered.
"""

from __future__ import annotations

import collections
import functools
import inspect
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from raypar import patches
from raypar.data.distributed_sampler import Sampler
from raypar.errors import UsageError


class _ShuffleState(NamedTuple):
    """All that the order of a loader's batches depends on."""

    defaults: tuple[Any, Any, Any]  # The states of torch's, numpy's and Python's generators.
    settings: list[Any]  # Of each of `_sources_of`.


@dataclass
class _IteratorNotes:
    """How an iterator began."""

    loader: DataLoader[Any]
    made: _ShuffleState
    first: _ShuffleState | None = None  # At its first index, which is when most samplers shuffle.
    indices: Any = None  # The iterator that that was of. With persistent workers, each epoch has a new one.


class LoaderPosition(NamedTuple):
    """All that is needed to begin an iterator again, and to skip the `batches` that it has delivered."""

    loader: DataLoader[Any]
    made: _ShuffleState
    first: _ShuffleState | None
    batches: int
    has_ended: bool
    replicas: int


@functools.cache
def watch() -> None:
    """From now on, every iterator notes how it begins."""
    patches.wrap("torch.utils.data.dataloader:_BaseDataLoaderIter.__init__", _noting_the_start)
    patches.wrap("torch.utils.data.dataloader:_BaseDataLoaderIter._next_index", _noting_the_first_index)


def _noting_the_start(original: Any) -> Any:
    def begin(iterator: Any, loader: DataLoader[Any]) -> None:
        iterator._raypar_notes = _IteratorNotes(loader, _moment_of(loader))
        original(iterator, loader)

    return begin


def _noting_the_first_index(original: Any) -> Any:
    def next_index(iterator: Any) -> Any:
        notes = vars(iterator).get("_raypar_notes")
        if notes is not None and notes.indices is not iterator._sampler_iter:
            if (earlier := vars(iterator).pop("_raypar_first", None)) is not None:
                _go_to(notes.loader, earlier)
            notes.first, notes.indices = _moment_of(notes.loader), iterator._sampler_iter
        return original(iterator)

    return next_index


def describe(iterator: Any) -> dict[Any, Any]:
    """Return what tells this iterator from another, for a digest."""
    notes = vars(iterator).get("_raypar_notes")
    return {"loader": notes and notes.loader, "<batches>": vars(iterator).get("_num_yielded")}


def start_of(iterator: Any) -> LoaderPosition:
    """Return an iterator's position, or raise if it cannot be known."""
    notes = vars(iterator).get("_raypar_notes")
    if notes is None:
        raise UsageError("it was made before its object's class was called, so how it began is unknown")
    if isinstance(notes.loader.dataset, IterableDataset):
        raise UsageError("the position in an IterableDataset is unknown. Use a loader that has a state_dict")
    indices = iterator._sampler_iter
    has_ended = inspect.isgenerator(indices) and inspect.getgeneratorstate(indices) == inspect.GEN_CLOSED
    first = notes.first if notes.indices is indices else None
    return LoaderPosition(notes.loader, notes.made, first, iterator._num_yielded, has_ended, _replicas_of(notes.loader))


def resume(iterator: Any, start: LoaderPosition) -> None:
    """Fill in `iterator`, an empty object of its class, so that it goes on from `start`. Its loader has been restored."""
    loader = start.loader
    now = _moment_of(loader)
    if start.replicas != _replicas_of(loader):
        sampler = next((source for source in _sources_of(loader) if isinstance(source, Sampler)), None)
        if sampler is None:
            raise UsageError("A DistributedSampler's position means nothing at another dp. Use raypar.data.sampler.")
        sampler._pass.begun = False  # So that it goes on from its position.
        iterator.__init__(loader)
        return _set_defaults(now.defaults)
    _go_to(loader, start.made)
    iterator._raypar_first = start.first
    iterator.__init__(loader)
    # Workers draw from generators of their own, so they must read the rows again.
    skip = iterator.__next__ if loader.num_workers else iterator._next_index
    for _ in range(start.batches):
        skip()
    iterator._num_yielded = start.batches
    if start.has_ended and not loader.num_workers:
        collections.deque(iter(iterator._next_index, None), 0)
    _go_to(loader, now)


def _sources_of(loader: DataLoader[Any]) -> list[Any]:
    """Return the samplers and generators that decide a loader's order."""
    samplers = [loader.sampler, getattr(loader.batch_sampler, "sampler", None), loader.batch_sampler]
    found = [*samplers, loader.generator, *(getattr(sampler, "generator", None) for sampler in samplers)]
    return list({id(source): source for source in found if source is not None}.values())


def _replicas_of(loader: DataLoader[Any]) -> int:
    return next((source.num_replicas for source in _sources_of(loader) if isinstance(source, DistributedSampler)), 1)


def _moment_of(loader: DataLoader[Any]) -> _ShuffleState:
    def settings_of(source: Any) -> Any:
        if isinstance(source, torch.Generator | Sampler):
            return source._place() if isinstance(source, Sampler) else source.get_state()
        return {name: value for name, value in getattr(source, "__dict__", {}).items() if type(value) is int}

    defaults = torch.get_rng_state(), np.random.get_state(), random.getstate()
    return _ShuffleState(defaults, list(map(settings_of, _sources_of(loader))))


def _go_to(loader: DataLoader[Any], moment: _ShuffleState) -> None:
    _set_defaults(moment.defaults)
    for source, settings in zip(_sources_of(loader), moment.settings, strict=True):
        if isinstance(source, Sampler):
            source._set_place(settings)
        elif isinstance(source, torch.Generator):
            source.set_state(settings)
        elif settings:
            vars(source).update(settings)


def _set_defaults(states: tuple[Any, Any, Any]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
