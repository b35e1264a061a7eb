"""Noticing that the ranks of a tp group have been given different inputs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from raypar.comm.records import digest
from raypar.errors import UsageError
from raypar.nn.checks.fingerprints import are_alike, sketch
from raypar.nn.collectives import host, mappings
from raypar.rank.context import Rank
from raypar.rank.cuda_sync import settle

MOST_WAITING = 64  # Comparisons that are left on a GPU, where no step or reply comes to read them.


def require_same_input(input: Tensor, me: Rank) -> None:
    """Raise if the ranks of a tp group have different inputs.

    Call it on all ranks of a tp group. On a GPU it raises at the next optimizer step, or when the call ends.
    """
    is_on_gpu = me.process.runs_ahead
    if is_on_gpu and torch.cuda.is_current_stream_capturing():
        return
    # Shapes go between the hosts, since NCCL would hang on the next collective of different sizes.
    shapes = host.all_sizes(digest(str(input.shape)) >> 2, me, "tp")
    if len(set(shapes)) > 1:
        raise _different(me, next(index for index, shape in enumerate(shapes) if shape != shapes[0]))
    check = _Sketches(mappings.gathered(sketch(input)[None], 0, [1] * len(shapes), me.group("tp")), me)
    if is_on_gpu:
        me.process.deferred_checks[id(check)] = check
        if len(me.process.deferred_checks) > MOST_WAITING:
            settle(me.process)
    else:
        check.run(check.values)


@dataclass
class _Sketches:
    """The sketches of all tp ranks' inputs, which may still be on the GPU."""

    values: Tensor  # By peer.
    me: Rank

    def run(self, on_host: Tensor) -> None:
        sketches = on_host.tolist()
        for index, theirs in enumerate(sketches):
            if not are_alike(sketches[0], theirs):
                raise _different(self.me, index)


def _different(me: Rank, index: int) -> UsageError:
    peers = me.peers("tp")
    return UsageError(
        f"Ranks {peers[0]} and {peers[index]} hold parts of one model, but were given different inputs. The ranks of a "
        "tp group need the same batch: use raypar.data.sampler in the place of DistributedSampler, and "
        "raypar.data.batches if reading it is random; or pass it through @raypar.split."
    )
