"""A model's files under the model's own names, and the way back, through transformers' renamings and converters."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from raypar.ipc.tensors import as_plain, is_plain
from raypar.nn.models.tensor_files import TensorFiles
from raypar.patches import transformers_internals


class ConvertedFiles(TensorFiles):
    """A checkpoint's tensors, as the model names and shapes them.

    A tensor that is only renamed is read by slices, and a stack of experts by experts. Any other is made whole.
    """

    def __init__(self, files: TensorFiles, model: Any) -> None:
        loading = transformers_internals.weight_converters()
        self._files = files
        self._model = model  # Some converters read its sizes, so it must stay whole.
        self._renamed: dict[str, str] = {}
        self._converters: dict[str, Any] = {}  # By the first tensor that each makes.
        self._first_of: dict[str, str] = {}
        self._latest: dict[str, torch.Tensor] = {}
        self.homes = {}
        mapping = transformers_internals.conversions_of(model)
        renamings = [transform for transform in mapping if isinstance(transform, loading.WeightRenaming)]
        converters = [transform for transform in mapping if isinstance(transform, loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        wanted = model.state_dict()
        for key in sorted(files.homes, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
            if name in wanted and pattern is not None:
                converter = self._converters.setdefault(name, copy.deepcopy(by_pattern[pattern]))
                converter.add_tensor(name, key, pattern, lambda key=key: files.whole(key))
                for target in converter.target_patterns:
                    self._first_of[made := name.replace(converter.target_patterns[0], target)] = name
                    self.homes[made] = files.homes[key]
            else:
                self._renamed[name := name if name in wanted else key] = key
                self.homes[name] = files.homes[key]
        self.used = [transform for transform in mapping if transform.was_used()]  # `save_pretrained` undoes these.

    def shape(self, key: str) -> tuple[int, ...]:
        slices = self._slices(key)
        return tuple(slices.shape if isinstance(slices, torch.Tensor) else slices.get_shape())

    def whole(self, key: str) -> torch.Tensor:
        if key in self._renamed:
            return self._files.whole(self._renamed[key])
        if key not in self._latest:
            self._latest = {}  # So that two are never in memory at once.
            self._latest = self._convert(self._first_of[key], slice(None))
        return self._latest[key]

    def _slices(self, key: str) -> Any:
        if key in self._renamed:
            return self._files._slices(self._renamed[key])
        converter = self._converters[self._first_of[key]]
        if not _only_stacks(converter):
            return self.whole(key)
        count = min(map(len, converter.collected_tensors.values()))
        return _Stack(count, lambda experts: self._convert(key, experts)[key])

    def _convert(self, first: str, sources: slice) -> dict[str, torch.Tensor]:
        """Run the converter that makes the tensor `first`, on a slice of its sources."""
        converter = copy.deepcopy(self._converters[first])  # Converting uses it up.
        converter.collected_tensors = {key: tensors[sources] for key, tensors in converter.collected_tensors.items()}
        made = converter.convert(first, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def as_published(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Whole tensors under the model's names, as `save_pretrained` writes them."""
    reverted = transformers_internals.weight_converters().revert_weight_conversion(model, tensors)
    # safetensors takes no two views of one tensor.
    return {
        key: tensor if tensor._base is None and is_plain(tensor) else as_plain(tensor.clone())
        for key, tensor in reverted.items()
    }


def converted_together(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """By key, a name that it shares with the other keys that `as_published` must get along with it."""
    loading = transformers_internals.weight_converters()
    if (mapping := getattr(model, "_weight_conversions", None)) is None:
        mapping = transformers_internals.conversions_of(model, add_legacy=False)
    converters = [
        transform.reverse_transform()
        for transform in reversed(mapping)
        if isinstance(transform, loading.WeightConverter)
    ]
    return {key: loading.apply_converters(key, converters)[0] for key in keys}


def kept_name(model: Any, names: Sequence[str]) -> str:
    """Choose the name of a tied weight that `save_pretrained` writes."""
    copies = getattr(model, "all_tied_weights_keys", None) or {}
    return next((name for name in names if name not in copies), names[0])


class _Stack:
    """Experts that the files hold one by one, with the interface of safetensors' slices."""

    def __init__(self, count: int, convert: Callable[[slice], torch.Tensor]) -> None:
        self._count = count
        self._convert = convert

    def get_shape(self) -> tuple[int, ...]:
        return self._count, *self._convert(slice(1)).shape[1:]

    def __getitem__(self, index: tuple[slice, ...]) -> torch.Tensor:
        return self._convert(index[0])[:, *index[1:]]


def _only_stacks(converter: Any) -> bool:
    """Whether each row of its result is made of one expert's tensors."""
    loading = transformers_internals.weight_converters()
    first, *rest = converter.operations
    keeps_rows = all(type(operation) is loading.Concatenate and operation.dim > 0 for operation in rest)
    return type(first) is loading.MergeModulelist and first.dim == 0 and keeps_rows
