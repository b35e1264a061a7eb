"""Worlds on GPUs, or on simulated ones."""

import contextlib
import importlib.util

import pytest
import torch
import torch.distributed as dist

import raypar
from tests import standin

GPUS = 0 if standin.is_installed() else torch.cuda.device_count()  # Real ones.
MOST_KEPT_RANKS = 10  # Each takes half a GiB.


def on_gpus_or_long(test):
    """Without a GPU, only `make test-long` runs it."""
    return test if GPUS else pytest.mark.long(test)


def options_for(ranks):
    """Launch options under which this many ranks fit."""
    return {"device": "cuda", "ranks_per_gpu": -(-ranks // (GPUS or standin.GPUS))}


class Worlds:
    """On a GPU, one world at a time. Simulated ones are kept, since a launch takes longer than most tests."""

    def __init__(self, shared):
        self._shared, self._open = shared, {}

    def get(self, layout, collectives="torch", **options):
        if GPUS and collectives == "ray" and not importlib.util.find_spec("cupy"):
            pytest.skip("CuPy is not installed")
        size = raypar.Layout.parse(layout).world_size
        key = size, collectives, *options.items()
        if key in self._open:
            with contextlib.suppress(raypar.RayparError):
                self._open[key].check(10)
                return self._open[key].with_layout(layout)
            self._open.pop(key).close()
        self._open[key] = self.launch(layout, collectives=collectives, **options)
        assert self._open[key].run(dist.get_backend) == ["nccl"] * size
        return self._open[key]

    def launch(self, layout, ranks=None, **options):
        """A world that the test closes itself. `ranks` are all that it will have, with its spares."""
        if GPUS or sum(key[0] for key in self._open) >= MOST_KEPT_RANKS:
            self.close()
        self._shared.ray()
        return raypar.launch(layout, **options_for(ranks or raypar.Layout.parse(layout).world_size) | options)

    def fresh(self, layout, collectives="torch", **options):
        """On a GPU, processes that no other fault has touched."""
        if GPUS:
            self.close()
        return self.get(layout, collectives, **options)

    def close(self):
        while self._open:
            self._open.popitem()[1].close()


def ones(count=4, **options):
    return torch.ones(count, device=raypar.current().device, **options)


def total(count=4, group=None):
    dist.all_reduce(value := ones(count), group=group)
    return value[0].item()
