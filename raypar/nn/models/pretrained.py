"""Building a Hugging Face model already sharded, and reading only this rank's slices."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from raypar.errors import CheckpointError, UsageError, describe_exception
from raypar.nn.core.inventory import Held, inventory, slots_by_tensor
from raypar.nn.core.randomness import seeded
from raypar.nn.models.families import Plan, base_prefix, family_of
from raypar.nn.models.stages import stages_of
from raypar.nn.models.tensor import tensor_parallel
from raypar.rank.state import current

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
READ_BYTES = 8 << 20  # The file is mapped anew for each such part, since pages that were read count as memory in use.


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    kind: Any = None,
    dtype: torch.dtype | str | None = None,
    plan: Plan | None = None,
    revision: str | None = None,
    **settings: Any,
) -> Any:
    """Load a model from the Hugging Face hub or a folder, sharded over tp and pp, on this rank's device, in eval mode.

    Args:
        name: The model's name or folder. Its weights must be safetensors.
        kind: A class of transformers, such as `AutoModelForSequenceClassification`. By default, the saved model's.
        dtype: By default, the saved model's.
        plan: As for `tensor_parallel`.
        revision: A branch, tag or commit on the hub.
        settings: Changes to the model's config, such as `num_labels=3` or `attn_implementation="eager"`.
    """
    import transformers

    me = current()
    name = os.fspath(name)
    config, unknown = transformers.AutoConfig.from_pretrained(
        name, revision=revision, return_unused_kwargs=True, **settings
    )
    if unknown := set(unknown) & set(settings):
        raise UsageError(f"The config of {name} has no {', '.join(sorted(unknown))}.")
    wanted = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype or config.dtype or torch.float32
    if not isinstance(wanted, torch.dtype) or not wanted.is_floating_point:
        raise UsageError(f"dtype must be a floating type of torch, such as 'float32' or 'bfloat16', not {dtype!r}.")
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{name} is quantized, which raypar cannot shard. Use the model's unquantized weights.")
    kind = kind or getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    model = _skeleton(kind, config, wanted)
    files = _files(name, revision)
    keys = {each: _key(held.names, files, base_prefix(model)) for each, held in inventory(model).items()}
    _start_new_head(model, name, [each for each, key in keys.items() if key is None])
    if me._geometry.tp > 1:
        tensor_parallel(model, plan)
    if me._geometry.pp > 1 or family_of(model):
        stages_of(model)
    _allocate(model, me.device)
    tensors = inventory(model).items()
    for each, held in transformers.logging.tqdm(tensors, desc="Loading weights", disable=me.rank > 0):
        if (key := keys[each]) is not None:
            _read(files[key], key, held)
    if model.can_generate() and _find(name, "generation_config.json", revision):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, revision=revision)
    return model.to(me.device).eval()


def _skeleton(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """Parameters take no memory. Buffers, which no file holds, are computed as usual."""

    def to_meta(module: nn.Module, name: str, given: nn.Parameter | None) -> Any:
        return None if given is None or given.is_meta else nn.Parameter(given.to("meta"), given.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return (kind.from_config if hasattr(kind, "from_config") else kind._from_config)(config, dtype=dtype)


def _start_new_head(model: Any, name: str, missing: list[str]) -> None:
    prefix = base_prefix(model)
    if lost := [each for each in missing if each.startswith(prefix) and ".pooler." not in f".{each}"]:
        raise CheckpointError(f"The files of {name} lack {len(lost)} of the model's weights, such as {lost[0]}.")
    if missing:
        warnings.warn(f"{name} has no weights for {', '.join(missing)}. They are random: train them.", stacklevel=3)
    with seeded(current()._process.seed, torch.device("cpu")), torch.no_grad():
        for path in dict.fromkeys(each.rpartition(".")[0] for each in missing):
            _allocate(model, torch.device("cpu"), [each for each in missing if each.rpartition(".")[0] == path])
            model._init_weights(model.get_submodule(path))


def _allocate(model: nn.Module, device: torch.device, only: list[str] | None = None) -> None:
    for tensor, places in slots_by_tensor(model).items():
        if tensor.is_meta and (only is None or places[0][0] in only):
            real = nn.Parameter(torch.empty_like(tensor, device=device), tensor.requires_grad)
            for _, module, leaf in places:
                setattr(module, leaf, real)


def _find(name: str, file: str, revision: str | None) -> str | None:
    from transformers.utils import cached_file

    path: str | None = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return path


def _files(name: str, revision: str | None) -> dict[str, str]:
    """The file that holds each tensor."""
    parts = [WEIGHTS]
    if not _find(name, WEIGHTS, revision) and (index := _find(name, INDEX, revision)):
        try:
            with open(index, encoding="utf-8-sig") as file:
                parts = sorted(set(json.load(file)["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{index} is damaged: {describe_exception(error)}. Download it again.") from None
    found: dict[str, str] = {}
    for part in parts:
        if (path := _find(name, part, revision)) is None:
            raise CheckpointError(
                f"{name} has no {part}. raypar reads only safetensors, as save_pretrained writes them."
            )
        found |= dict.fromkeys(_open(path).keys(), path)
    return found


def _open(path: str) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is damaged or incomplete: {error}. Download or export it again.") from None


def _key(names: tuple[str, ...], files: dict[str, str], prefix: str) -> str | None:
    def spellings() -> Iterator[str]:
        """A base model's files have no prefix, a head's have one, and the first BERTs' have TensorFlow's names."""
        for name in names:
            others = [key for key in files if key.partition(".")[2] == name] if not prefix else []
            for each in (name, name.removeprefix(prefix), *others):
                yield each
                yield each.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    return next((each for each in spellings() if each in files), None)


def _read(path: str, key: str, held: Held) -> None:
    shape = tuple(_open(path).get_slice(key).get_shape())
    if shape != held.shape:
        raise CheckpointError(f"{key} is {list(shape)} in {path}, but the config makes it {list(held.shape)}.")
    for offsets, data in held.blocks():
        if not data.ndim:
            data.copy_(_open(path).get_tensor(key))
            continue
        rest = [slice(start, start + size) for start, size in zip(offsets[1:], data.shape[1:], strict=True)]
        step = max(1, READ_BYTES // max(1, torch.Size(shape[1:]).numel() * data.itemsize))
        for at in range(0, len(data), step):
            part = data[at : at + step]
            part.copy_(_open(path).get_slice(key)[slice(offsets[0] + at, offsets[0] + at + len(part)), *rest])
