"""Reading published float8 and MXFP4 checkpoints as 16-bit ones, a slice at a time, with transformers' own arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from raypar.errors import CheckpointError, UsageError
from raypar.nn.models.tensor_files import TensorFiles
from raypar.patches import transformers_internals

METHODS = ("fp8", "mxfp4")
_ONLY_FOR_COMPUTING = (".activation_scale", ".input_scale")


def take_quantization(config: Any, name: str) -> Mapping[str, Any] | None:
    """Remove how the files are quantized from a config, whose model is not to be, and return that."""
    owners = [owner for owner in (config, config.get_text_config()) if getattr(owner, "quantization_config", None)]
    found = [vars(owner).pop("quantization_config", None) for owner in owners]
    if found and (method := found[0].get("quant_method")) not in METHODS:
        raise UsageError(
            f"{name} is quantized with {method}, but raypar reads only {' and '.join(METHODS)}. Use the model's "
            "unquantized weights."
        )
    return found[0] if found else None


class _Slices(NamedTuple):
    """A tensor that is converted as it is read, with the interface of safetensors' slices."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], Tensor]

    def get_shape(self) -> tuple[int, ...]:
        return self.shape

    def __getitem__(self, index: Any) -> Tensor:  # type: ignore[override]
        first, *rest = index if isinstance(index, tuple) else (index,)
        return self.rows(*first.indices(self.shape[0])[:2])[:, *rest]


class QuantizedFiles(TensorFiles):
    """Files in which a weight and its scales count as one tensor of `dtype`."""

    def __init__(self, paths: Iterable[str], settings: Mapping[str, Any], dtype: torch.dtype) -> None:
        self._stored = TensorFiles(paths)
        self._block = settings.get("weight_block_size") or (128, 128)
        self._dtype = dtype
        self._scales: dict[str, str] = {}
        stored = self._stored.homes
        self.homes = {key: path for key, path in stored.items() if not key.endswith(_ONLY_FOR_COMPUTING)}
        for key in stored:
            if key.endswith("_blocks") and (scales := f"{(name := key.removesuffix('_blocks'))}_scales") in stored:
                self.homes[name], self._scales[name] = self.homes.pop(key), scales
            elif (scales := f"{key}_scale_inv") in stored:
                self._scales[key] = scales
            elif (
                self._stored.dtype(key).is_floating_point
                and self._stored.dtype(key).itemsize == 1
                and "scale" not in key
            ):
                raise CheckpointError(
                    f"{key} is in 8 bits, but {stored[key]} has no {scales}. Download the model again."
                )
        for scales in self._scales.values():
            del self.homes[scales]

    def whole(self, key: str) -> Tensor:
        return self._slices(key)[:] if key in self._scales else self._stored.whole(key)

    def _slices(self, key: str) -> Any:
        if key not in self._scales:
            return self._stored._slices(key)
        if key in self._stored.homes:
            *outer, columns = self._stored.shape(key)
            packed = 2 if self._stored.dtype(key) is torch.int8 else 1  # Two numbers of 4 bits in each byte.
            return _Slices((*outer, columns * packed), lambda start, stop: self._float8_rows(key, start, stop))
        experts, outputs, groups, size = self._stored.shape(f"{key}_blocks")
        return _Slices((experts, groups * size * 2, outputs), lambda start, stop: self._mxfp4_rows(key, start, stop))

    def _mxfp4_rows(self, key: str, start: int, stop: int) -> Tensor:
        blocks, scales = (self._stored._slices(name)[start:stop] for name in (f"{key}_blocks", self._scales[key]))
        return transformers_internals.from_mxfp4(blocks, scales, self._dtype)

    def _float8_rows(self, key: str, start: int, stop: int) -> Tensor:
        """Each row gets its own row of scales, so a slice may begin within a block, and the last block may be short."""
        *_, rows, columns = shape = self._stored.shape(key)
        scales, values = self._stored.whole(self._scales[key]), self._stored._slices(key)[start:stop]
        if len(shape) > 2:
            scales = scales[start:stop].reshape(stop - start, *(scales.shape[1:] or (1, 1)))
        scales = torch.atleast_2d(scales)
        height, width = (
            block if -(-size // block) == count else size // count
            for size, count, block in zip((rows, columns), scales.shape[-2:], self._block, strict=True)
        )
        if height * scales.size(-2) < rows or width * scales.size(-1) < columns:
            raise CheckpointError(f"The scales of {key} do not fit its shape, in blocks of {list(self._block)}.")
        if not values.numel():
            return values.new_empty(0, *self.shape(key)[1:], dtype=self._dtype)  # type: ignore[no-any-return]
        own = torch.arange(*((start, stop) if len(shape) == 2 else (rows,)), device="cpu") // height
        padding = width * scales.size(-1) - columns
        padded = functional.pad(values.view(torch.uint8), (0, padding)).view(values.dtype)
        found = transformers_internals.from_float8(padded, scales.index_select(-2, own), self._dtype)
        return found[..., : self.shape(key)[-1]]
