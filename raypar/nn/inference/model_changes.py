"""Noticing that a model computes something else than before."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from raypar.comm.records import digest
from raypar.nn.checks.fingerprints import checksums, folded
from raypar.nn.shards import write_counts
from raypar.nn.shards.inventory import is_dtensor
from raypar.rank.modes import read_autocast

_ADAPTER_SETTINGS = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")  # PEFT's, in each layer.


class ModelChanges:
    """Tells the engine when its cache is stale, because the weights, adapters or hooks have changed.

    Torch counts most writes to a tensor, but not those through `.data`, numpy or a collective. Those show in the
    weights' checksums, which cost about as much as a step. So they are taken when the engine has been idle, and when
    anything has asked for a parameter's `.data`. Buffers are small, and are compared at every step.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._structure = self._read_structure()
        self._versions = self._read_versions()
        self._checksums: list[int] = []
        self.rest()

    def found(self, has_new_requests: bool, was_idle: bool) -> bool:
        """Whether there have been any since `rest`. Only with new requests does it look for new modules and hooks."""
        before = self._structure, self._versions, self._checksums
        self._structure = self._read_structure() if has_new_requests else self._structure
        self._versions = self._read_versions()
        if was_idle or self._data_reads != write_counts.counts().data_reads or self._versions != before[1]:
            self._checksums = checksums(_with_values(self._parameters))
        buffers = self._read_buffers()
        is_same = len(buffers) == len(self._buffers) and all(map(torch.equal, buffers, self._buffers))
        return not is_same or before != (self._structure, self._versions, self._checksums)

    @property
    def fingerprint(self) -> int:
        """Sums up the weights and the adapters' settings as they were last found, alike in any process."""
        return digest(f"{self._checksums} {self._versions[-1]}")

    def rest(self) -> None:
        """Take the model as it is now for unchanged.

        Call it after a forward pass, in which the model may have read `.data` itself, or changed its own buffers.
        """
        self._data_reads = write_counts.counts().data_reads
        self._buffers = self._read_buffers()

    def _read_structure(self) -> list[object]:
        """List the modules and their hooks, and note where the tensors are."""
        self.modules = list(self._model.modules())
        self._adapted = [vars(module) for module in self.modules if "_disable_adapters" in vars(module)]
        self._with_buffers = [module._buffers for module in self.modules if module._buffers]
        self._with_parameters = [module._parameters for module in self.modules if module._parameters]
        return [
            (module, *module._forward_hooks, *module._forward_pre_hooks, vars(module).get("forward"))
            for module in self.modules
        ]

    def _read_versions(self) -> list[object]:
        """Return all that is cheap to read, and changes with the weights."""
        self._parameters = [
            parameter for table in self._with_parameters for parameter in table.values() if parameter is not None
        ]
        return [
            write_counts.counts().optimizer_steps,
            read_autocast(),
            [parameter.data_ptr() for parameter in self._parameters],
            [parameter._version for parameter in self._parameters if not parameter.is_inference()],
            [repr([attributes.get(name) for name in _ADAPTER_SETTINGS]) for attributes in self._adapted],
        ]

    def _read_buffers(self) -> list[Tensor]:
        """Fold the buffers into one tensor on the host and one on the device, which is not waited for."""
        buffers = _with_values(
            [tensor for table in self._with_buffers for tensor in table.values() if tensor is not None]
        )
        by_place = ([folded(buffer) for buffer in buffers if buffer.is_cpu is is_cpu] for is_cpu in (True, False))
        return [torch.cat(vectors) for vectors in by_place if vectors]


def _with_values(tensors: list[Any]) -> list[Tensor]:
    """Return the local parts of the tensors that have memory. FSDP may have freed a gathered parameter's."""
    local = (tensor.to_local() if is_dtensor(tensor) else tensor for tensor in tensors if not tensor.is_sparse)
    return [tensor for tensor in local if tensor.untyped_storage().nbytes()]
