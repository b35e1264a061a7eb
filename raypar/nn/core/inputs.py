"""Noticing that the ranks of a tp group have been given different inputs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from raypar.comm.records import digest
from raypar.errors import UsageError
from raypar.nn.core import host, ops
from raypar.nn.core.fingerprints import are_alike, sketch
from raypar.rank.context import Rank
from raypar.rank.settling import settle

FIRST_CALLS = 3
LONGEST_GAP = 256
MOST_WAITING = 64  # Comparisons that are left on a GPU, where no step or reply comes to read them.


class Counter:
    """Counts calls alike on all ranks. It starts again after a failed call, which may have left their counts apart."""

    def __init__(self, me: Rank) -> None:
        self._me = me
        self._calls = 0
        self._epoch: int | None = None

    def next(self) -> int:
        fabric = self._me._process.groups.fabric
        if fabric is not None and fabric.epoch.number != self._epoch:
            self._epoch = fabric.epoch.number
            self._calls = 0
        self._calls += 1
        return self._calls


class InputCheck:
    """Compares a layer's input over tp in its first calls, then at every power of two, and then every 256 calls."""

    def __init__(self, me: Rank) -> None:
        self._me = me
        self._counter = Counter(me)

    def __call__(self, input: Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        calls = self._counter.next()
        is_due = calls <= FIRST_CALLS or not calls & (calls - 1) or not calls % LONGEST_GAP
        if is_due and not (self._me._process.groups.backend == "nccl" and torch.cuda.is_current_stream_capturing()):
            self._compare(input, calls)

    def _compare(self, input: Tensor, calls: int) -> None:
        me = self._me
        # Shapes go between the hosts, since NCCL would hang on the next collective of different sizes.
        shapes = host.all_sizes(digest(str(input.shape)) >> 2, me, "tp")
        if len(set(shapes)) > 1:
            raise _different(me, next(index for index, each in enumerate(shapes) if each != shapes[0]))
        check = _Sketches(ops.gathered(sketch(input)[None], 0, [1] * len(shapes), me.group("tp")), me)
        if me._process.groups.backend == "nccl":
            me._process.checks[self, calls] = check
            if len(me._process.checks) > MOST_WAITING:
                settle(me._process)
        else:
            check.run()


@dataclass
class _Sketches:
    by_peer: Tensor
    me: Rank

    def run(self) -> None:
        sketches = self.by_peer.tolist()
        for index, each in enumerate(sketches):
            if not are_alike(sketches[0], each):
                raise _different(self.me, index)


def _different(me: Rank, index: int) -> UsageError:
    peers = me._geometry.group_of(me.rank, "tp")
    return UsageError(
        f"Ranks {peers[0]} and {peers[index]} hold parts of one model, but were given different inputs. The ranks of a "
        "tp group need the same batch: use raypar.data.sampler in the place of DistributedSampler, and "
        "raypar.data.batches if reading it is random; or pass it through @raypar.split."
    )
