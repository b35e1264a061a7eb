"""A sampler over the dp replicas, whose position holds under any number of them."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from raypar.errors import CheckpointError, UsageError
from raypar.patches.torch_internals import MultiProcessingDataLoaderIter
from raypar.rank.state import current


def sampler(
    dataset: Sized, *, shuffle: bool = True, seed: int = 0, drop_last: bool = False, pad: bool = False
) -> Sampler:
    """Return a `DistributedSampler` over dp, which also has `state_dict`. Call its `set_epoch` before each epoch.

    Args:
        dataset: Anything with a length.
        shuffle: Take the rows in another order in each epoch.
        seed: Of that order. It must be equal on all ranks.
        drop_last: Leave out the last few rows, so that the replicas have equally many.
        pad: Or repeat the first few to that end, as torch does. By default every row comes once.
    """
    return Sampler(dataset, shuffle, seed, drop_last, pad)


@dataclass
class _SamplerPass:
    """One iteration over the sampler."""

    start: int = 0  # How many rows of the epoch all replicas together had taken before it.
    may_pad: bool = True
    begun: bool = False
    has_ended: bool = False
    handed_out: int = 0  # On this replica.
    loader: Mapping[str, Any] | None = None  # The attributes of a DataLoader's iterator, if it reads ahead.


class Sampler(DistributedSampler[int]):
    """What `raypar.data.sampler` returns. Replica r takes rows r, r + dp and so on, of what is left of the epoch."""

    def __init__(self, dataset: Any, shuffle: bool, seed: int, drop_last: bool, pad: bool) -> None:
        if not hasattr(dataset, "__len__"):
            raise UsageError(f"A {type(dataset).__name__} has no length to sample from. Use raypar.data.batches.")
        me = current()
        super().__init__(dataset, me.size("dp"), me.coords.dp, shuffle, seed, drop_last)
        self._rows = len(dataset)
        self._pad = pad
        self._pass = _SamplerPass()

    def __iter__(self) -> Iterator[int]:
        if self._pass.begun:
            self._pass = _SamplerPass()
        now = self._pass
        now.begun = True
        now.loader = _loader_that_reads_ahead()
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(self._rows, generator=generator, device="cpu").tolist() if self.shuffle else None
        for place in self._places():
            now.handed_out += 1
            yield place % self._rows if order is None else order[place % self._rows]
        now.has_ended = True

    def __len__(self) -> int:
        return len(self._places())

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. A position that was loaded for this very epoch is kept."""
        if epoch != self.epoch or self._pass.begun:
            self._pass = _SamplerPass()
        super().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches that the loader has delivered, for `nn.save`'s `extra`."""
        position = min(self._rows, self._pass.start + self._taken() * self.num_replicas)
        loader = self._pass.loader
        if not self.drop_last and (self._pass.has_ended if loader is None else loader["_shutdown"]):
            is_through = self._taken() == len(self)  # Other replicas may have had one row more.
            position = self._rows if is_through else position
        padded_for = self.num_replicas if self._pass.may_pad else None
        return {**self._identity(), "epoch": self.epoch, "position": position, "padded_for": padded_for}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from there, under any dp. At another dp the rest of that epoch is not padded, so no row is repeated."""
        for name, value in self._identity().items():
            if state[name] != value:
                raise CheckpointError(f"The saved sampler had {name}={state[name]}, but this one has {name}={value}.")
        self.epoch = state["epoch"]
        self._pass = _SamplerPass(state["position"], state["padded_for"] == self.num_replicas or not state["position"])

    def _progress(self) -> tuple[int, int] | None:
        """The epoch and the position, for the ranks that get this one's batches."""
        with contextlib.suppress(UsageError):
            return self.epoch, self.state_dict()["position"]
        return None

    def _place(self) -> tuple[Any, ...]:
        """All of its state, for a stateful object's snapshot."""
        now, (_, position) = self._pass, self._progress() or (0, self._pass.start)
        taken = now.handed_out if self._progress() is None else self._taken()
        return self.epoch, self.num_replicas, now.start, now.may_pad, now.begun, taken, position

    def _set_place(self, place: tuple[Any, ...]) -> None:
        if self._pass is not None and self._place() == place:
            return
        self.epoch, replicas, start, may_pad, begun, taken, position = place
        if replicas == self.num_replicas:
            self._pass = _SamplerPass(start, may_pad, begun, begun and position == self._rows, taken)
        else:
            self._pass = _SamplerPass(position, not position, begun)

    def _follow(self, epoch: int, position: int) -> None:
        """Take over the position of the rank that reads for this replica."""
        self.epoch, self._pass = epoch, _SamplerPass(position, self._pass.may_pad, begun=True)

    def _identity(self) -> dict[str, Any]:
        """Return the settings that a loaded position must have been saved under."""
        return {"rows": self._rows, "shuffle": self.shuffle, "seed": self.seed}

    def _places(self) -> range:
        """This replica's places in the epoch's order. Those past its end wrap around."""
        start = self._pass.start
        end = self._rows
        if self.drop_last:
            end -= (end - start) % self.num_replicas
        elif self._pad and self._pass.may_pad:
            end += -(end - start) % self.num_replicas
        return range(start + self.rank, end, self.num_replicas)

    def _taken(self) -> int:
        """Count the rows that this replica's loop has got, which may be fewer than its loader has asked for."""
        loader = self._pass.loader
        if loader is None:
            return self._pass.handed_out
        source = loader["_index_sampler"]
        size = 1 if source is self else getattr(source, "batch_size", None)
        if size is None or not loader["_in_order"]:
            raise UsageError(
                "The DataLoader's workers read ahead, and with its batch_sampler or in_order=False the sampler cannot "
                "tell which rows have been used. Use batch_size, or num_workers=0."
            )
        return int(min(self._pass.handed_out, loader["_num_yielded"] * size))


def _loader_that_reads_ahead() -> Mapping[str, Any] | None:
    """A DataLoader with workers takes indices long before it delivers their rows, and does not tell its sampler.

    Holding only its iterator's attributes leaves the iterator free to end its workers when the loop is left.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is MultiProcessingDataLoaderIter._try_put_index.__code__:
            iterator: MultiProcessingDataLoaderIter = frame.f_locals["self"]
            return vars(iterator)
        frame = frame.f_back
    return None
