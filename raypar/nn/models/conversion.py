"""A model's files under the model's own names, through transformers' renamings and converters."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch

from raypar.nn.models.tensor_files import TensorFiles, open_file


class ConvertedFiles(TensorFiles):
    """A tensor that is only renamed is still read by slices. One that is made of others, as experts are, is made whole."""

    def __init__(self, files: TensorFiles, model: Any) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._files = files
        self._model = model  # Some converters read its sizes, so it must stay whole.
        self._renamed: dict[str, str] = {}
        self._converters: dict[str, Any] = {}  # By the first tensor that each makes.
        self._first_of: dict[str, str] = {}
        self._latest: dict[str, Any] = {}
        self.homes = {}
        mapping = get_model_conversion_mapping(model)
        renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        wanted = model.state_dict()
        for key in sorted(files.homes, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
            if name in wanted and pattern is not None:
                converter = self._converters.setdefault(name, copy.deepcopy(by_pattern[pattern]))
                converter.add_tensor(name, key, pattern, functools.partial(_whole, files.homes[key], key))
                for target in converter.target_patterns:
                    self._first_of[made := name.replace(converter.target_patterns[0], target)] = name
                    self.homes[made] = files.homes[key]
            else:
                self._renamed[name := name if name in wanted else key] = key
                self.homes[name] = files.homes[key]

    def shape(self, key: str) -> tuple[int, ...]:
        return self._files.shape(self._renamed[key]) if key in self._renamed else tuple(self.whole(key).shape)

    def whole(self, key: str) -> torch.Tensor:
        if key in self._renamed:
            return self._files.whole(self._renamed[key])
        if key not in self._latest:
            first = self._first_of[key]
            self._latest = {}  # So that two are never in memory at once.
            converter = copy.deepcopy(self._converters[first])  # Converting uses it up.
            self._latest = converter.convert(first, model=self._model, config=self._model.config)
        made = self._latest[key]
        tensor: torch.Tensor = made[0] if isinstance(made, list) else made
        return tensor

    def _slices(self, key: str) -> Any:
        return self._files._slices(self._renamed[key]) if key in self._renamed else self.whole(key)


def _whole(path: str, key: str) -> torch.Tensor:
    return open_file(path).get_tensor(key)  # type: ignore[no-any-return]
