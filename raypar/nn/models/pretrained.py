"""Building a Hugging Face model already sharded, and reading only this rank's slices."""

from __future__ import annotations

import copy
import functools
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raypar.errors import CheckpointError, UsageError, describe_exception
from raypar.nn.layers.attention_interface import avoid_cudnn_attention
from raypar.nn.models import adapter_files, fully_sharded
from raypar.nn.models.conversion import ConvertedFiles
from raypar.nn.models.families import base_prefix, is_plain_decoder
from raypar.nn.models.plans import Plan
from raypar.nn.models.quantized_files import QuantizedFiles, take_quantization
from raypar.nn.models.stages import stages_of
from raypar.nn.models.tensor_files import TensorFiles
from raypar.nn.models.tensor_parallel import tensor_parallel
from raypar.nn.models.transformers_plans import experts_plan
from raypar.nn.models.unused_weights import require_all_used
from raypar.nn.rng.seeds import seeded
from raypar.nn.shards import deferred_reads
from raypar.nn.shards.info import info_of, update_info
from raypar.nn.shards.inventory import class_of, inventory, is_fsdp, slots_by_tensor
from raypar.patches import transformers_internals
from raypar.patches.private_names import require_private_names
from raypar.rank.state import current
from raypar.storage.downloads import local_copy
from raypar.storage.paths import RemotePath, path_of
from raypar.util.extras import require_extra

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "subfolder", "token")
_KIND_OF_TASK = {"SEQ_CLS": "AutoModelForSequenceClassification", "TOKEN_CLS": "AutoModelForTokenClassification"}
# Reading the config takes these without complaint, but they are about loading that raypar does not do.
_UNSUPPORTED = ("gguf_file", "code_revision", "quantization_config", "distributed_config", "return_unused_kwargs")


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    kind: Any = None,
    dtype: torch.dtype | str | None = None,
    plan: Plan | None = None,
    sequence_parallel: bool = False,
    fully_shard: bool = False,
    offload: bool = False,
    check: bool = True,
    revision: str | None = None,
    **settings: Any,
) -> Any:
    """Load a model from the Hugging Face hub or a folder, sharded over tp, ep and pp, on this rank's device, in eval mode.

    Args:
        name: The model's name, folder or URL. Its weights must be safetensors; float8 and MXFP4 ones are widened to
            `dtype`. For a LoRA adapter's, it returns PEFT's model around the base that it names.
        kind: A class of transformers, such as `AutoModelForSequenceClassification`. By default, the saved model's.
        dtype: By default, the saved model's.
        plan: As for `tensor_parallel`.
        sequence_parallel: Likewise.
        fully_shard: Apply `nn.fully_shard` before any weight is read, so that a rank reads only its share.
        offload: As for `nn.fully_shard`, which it implies.
        check: As for `tensor_parallel`.
        revision: A branch, tag or commit on the hub.
        settings: Changes to the model's config, such as `num_labels=3` or `attn_implementation="eager"`; and
            transformers' `subfolder`, `variant`, `cache_dir`, `token`, `local_files_only`, `force_download`, `proxies`
            and `trust_remote_code`. Any other option is an error.
    """
    require_extra("models")
    require_private_names("transformers")
    import transformers

    me = current()
    source, name = path_of(name), local_copy(name)
    hub = {key: settings.pop(key) for key in HUB_OPTIONS if key in settings}
    hub["revision"] = _commit_of(name, revision, hub)
    variant = settings.pop("variant", None)
    old_dtype = settings.pop("torch_dtype", None)
    sharding = {"plan": plan, "sequence_parallel": sequence_parallel, "check": check, "variant": variant}
    if adapter := _adapter_folder(name, hub):
        return _with_adapter(
            adapter, name, hub, kind, fully_shard, offload, settings | sharding | {"dtype": dtype or old_dtype}
        )
    config, quantization = read_config(name, hub, settings)
    paths = _paths(name, config, hub, variant)
    wanted = _dtype(dtype or old_dtype, config, files := TensorFiles(paths), quantization is not None)
    files = files if quantization is None else QuantizedFiles(paths, quantization, wanted)
    model = skeleton_of(config, kind, wanted, settings.get("trust_remote_code"))
    files = ConvertedFiles(files, copy.deepcopy(model))
    model._weight_conversions = files.used
    _untie_unequal(model, name, files)
    keys = {
        tensor_name: _key(held.names, files.homes, base_prefix(model)) for tensor_name, held in inventory(model).items()
    }
    require_all_used(model, name, _unused(model, files), is_changed=bool(settings))
    _start_new_head(
        model, name, [tensor_name for tensor_name, key in keys.items() if key is None], is_chosen=kind is not None
    )
    shard_and_allocate(model, plan, sequence_parallel, check, fully_shard, offload)
    me.process.journal.has_read = True
    tensors = inventory(model).items()
    for key_in_model, held in transformers.logging.tqdm(tensors, desc="Loading weights", disable=me.rank > 0):
        if (key := keys[key_in_model]) is not None:
            deferred_reads.read_into(
                held.tensor, functools.partial(files.read, key, held._replace(tensor=held.tensor.detach()))
            )
    if isinstance(source, RemotePath):  # An adapter names its base by this, and this node's copy may not last.
        model.name_or_path = str(source)
    if model.can_generate():
        model.generation_config = _generation_config(name, hub)
    return (model if is_fsdp(model) else model.to(me.device)).eval()


def skeleton_of(
    config: Any, kind: Any, dtype: torch.dtype, trust_remote_code: bool | None = None, **options: Any
) -> Any:
    """Build a model from its config, without weights.

    Parameters take no memory. Buffers, which no file holds, are computed as usual.
    """
    import transformers

    def to_meta(module: nn.Module, name: str, given: nn.Parameter | None) -> Any:
        if given is None or given.is_meta:
            return None
        meta = nn.Parameter(given.to("meta"), given.requires_grad)
        vars(meta)["_is_hf_initialized"] = True  # Drawing no values on the meta device takes long all the same.
        return meta

    kind = kind or getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    if trust_remote_code is not None and hasattr(kind, "from_config"):
        options["trust_remote_code"] = trust_remote_code
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = (kind.from_config if hasattr(kind, "from_config") else kind._from_config)(
            config, dtype=dtype, **options
        )
    _keep_in_float32(model, dtype)
    return model


def skeleton_like(model: Any) -> Any:
    """The whole of a model that may be sharded or cut into stages, with no memory."""
    with torch.device("meta"):
        whole = class_of(model)(copy.deepcopy(model.config))
    whole._weight_conversions = getattr(model, "_weight_conversions", None)
    return whole


def shard_and_allocate(
    model: Any,
    plan: Plan | None = None,
    sequence_parallel: bool = False,
    check: bool = True,
    fully_shard: bool = False,
    offload: bool = False,
) -> None:
    """Cut a skeleton down to this rank's part, and give that memory with no values."""
    avoid_cudnn_attention()
    me = current()
    if me.size("tp") > 1 or experts_plan(model):
        tensor_parallel(model, plan, sequence_parallel=sequence_parallel, check=check)
    if me.size("pp") > 1 or is_plain_decoder(model):
        stages_of(model)
    if fully_shard or offload:
        fully_sharded.fully_shard(model, offload=offload)
    _allocate(model, me.device)


def floating_type(given: Any) -> torch.dtype:
    """Return the floating type that a `dtype` option names."""
    wanted = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(wanted, torch.dtype) or not wanted.is_floating_point:
        raise UsageError(f"dtype must be a floating type of torch, such as 'float32' or 'bfloat16', not {given!r}.")
    return wanted


def read_config(name: str, hub: Mapping[str, Any], settings: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any] | None]:
    """Return a model's config with the user's changes, and how its files are quantized. Refuse what raypar cannot load."""
    import transformers

    unknown = set(settings).intersection(_UNSUPPORTED)
    if not unknown:
        config, unused = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **hub, **settings)
        unknown = set(unused) & set(settings)
    if unknown:
        raise UsageError(
            f"The config of {name} has no {', '.join(sorted(unknown))}, nor does raypar load with such an option. "
            "Leave it out, or load the model with transformers and pass it to nn.tensor_parallel."
        )
    return config, take_quantization(config, name)


def _commit_of(name: str, revision: str | None, hub: Mapping[str, Any]) -> str | None:
    """Ask the hub once, so that all files are of one commit, and those that are cached need no request."""
    from transformers.utils import resolve_revision

    recorded = current().process.journal.commits
    commits: dict[tuple[str, str | None], str | None] = {} if recorded is None else recorded
    if (name, revision) not in commits:
        options = {key: hub[key] for key in ("cache_dir", "local_files_only", "token") if key in hub}
        commits[name, revision] = getattr(resolve_revision(name, revision, **options), "resolved", revision)
    return commits[name, revision]


def _adapter_folder(name: str, hub: Mapping[str, Any]) -> Path | None:
    """Find or download a PEFT adapter, if that is what `name` is."""
    from transformers import utils

    if not (config := utils.find_adapter_config_file(name, **hub)):
        return None
    try:
        utils.cached_file(name, adapter_files.WEIGHTS, **hub)
    except OSError as error:
        raise CheckpointError(f"Cannot find the weights of the PEFT adapter {name}. {error}") from None
    return Path(config).parent


def _with_adapter(
    folder: Path,
    name: str,
    hub: Mapping[str, Any],
    kind: Any,
    fully_shard: bool,
    offload: bool,
    options: Mapping[str, Any],
) -> Any:
    """Load the base that an adapter names, or the model beside it in its folder, and then the adapter."""
    require_extra("lora")
    import peft
    import transformers

    config = peft.PeftConfig.from_pretrained(folder)
    config.inference_mode = False
    if (folder / "config.json").exists() or not (base := config.base_model_name_or_path):
        raise UsageError(
            f"{name} has a PEFT adapter beside a model, or one that names no base. Give the adapter a folder of its own, "
            "and set base_model_name_or_path in its adapter_config.json."
        )
    kind = kind or getattr(transformers, _KIND_OF_TASK.get(config.task_type, ""), None)
    access = {key: value for key, value in hub.items() if key not in ("subfolder", "revision")}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* They are random")  # The adapter may have that head.
        model = peft.get_peft_model(
            from_pretrained(base, kind=kind, revision=config.revision, **access, **options), config
        )
    adapter_files.load(folder, model)
    saved = model.active_peft_config.modules_to_save or ()
    random = info_of(inner := model.get_base_model()).random_weights
    update_info(inner, random_weights=[key for key in random if set(key.split(".")).isdisjoint(saved)])
    return (fully_sharded.fully_shard(model, offload=offload) if fully_shard or offload else model).eval()


def _paths(name: str, config: Any, hub: Mapping[str, Any], variant: str | None) -> list[str]:
    """Find or download a model's safetensors files."""
    try:
        return transformers_internals.checkpoint_files(
            name, variant, getattr(config, "transformers_weights", None), dict(hub)
        )
    except OSError as error:
        message = f"Cannot find the weights of {name}. raypar reads only safetensors, as save_pretrained writes them."
        raise CheckpointError(f"{message} {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        message = f"The index of {name}'s weights is damaged: {describe_exception(error)}. Download it again."
        raise CheckpointError(message) from None


def _dtype(given: torch.dtype | str | None, config: Any, files: TensorFiles, is_quantized: bool) -> torch.dtype:
    """Choose the model's type: the given one, or the config's, or that of its first floating tensor."""
    wanted: Any = config.dtype if given in (None, "auto") else given
    if wanted is None and is_quantized:
        return torch.bfloat16
    if wanted is None:
        wanted = next(stored for stored in map(files.dtype, files.homes) if stored.is_floating_point)
    return floating_type(wanted)


def _generation_config(name: str, hub: Mapping[str, Any]) -> Any:
    from transformers import GenerationConfig

    try:
        return GenerationConfig.from_pretrained(name, **hub)
    except OSError:
        return GenerationConfig.from_pretrained(name, "config.json", _from_model_config=True, **hub)


def _untie_unequal(model: Any, name: str, files: TensorFiles) -> None:
    """As in transformers, weights that the config ties stay apart if the files have different values for them."""
    for tensor, places in slots_by_tensor(model).items():
        keys = [_key((path,), files.homes, base_prefix(model)) for path, _, _ in places] if len(places) > 1 else []
        stored = [(key, place) for key, place in zip(keys, places, strict=False) if key is not None]
        for key, (path, module, leaf) in stored[1:]:
            if not files.are_equal(stored[0][0], key):
                warnings.warn(f"{name} has its own values for {path}, so that is not tied.", stacklevel=3)
                setattr(module, leaf, nn.Parameter(torch.empty_like(tensor), tensor.requires_grad))
                getattr(model, "all_tied_weights_keys", {}).pop(path, None)


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """Widen the weights that transformers would.

    Some architectures keep a few weights, such as a router's, wider than the rest.
    """
    for pattern, wide in model._get_dtype_plan(dtype).items():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(wide)


def _unused(model: Any, files: TensorFiles) -> list[str]:
    """List the keys in the files for which the model has no tensor."""
    names = (name for held in inventory(model).values() for name in held.names)
    used = {_key((name,), files.homes, base_prefix(model)) for name in names}
    return [key for key in files.homes if key not in used]


def _start_new_head(model: Any, name: str, missing: list[str], is_chosen: bool) -> None:
    """Initialise the weights that the files lack, or raise.

    A head starts at random only if the caller has chosen a kind of model for training, other than the saved one.
    """
    prefix = base_prefix(model)
    # A table that is never saved, such as Marian's of sines, is computed anew.
    random = [tensor_name for tensor_name in missing if tensor_name not in (model._keys_to_ignore_on_save or ())]
    is_new = is_chosen and type(model).__name__ not in (model.config.architectures or ()) and not model.can_generate()
    if lost := [
        tensor_name
        for tensor_name in random
        if (tensor_name.startswith(prefix) or not is_new) and ".pooler." not in f".{tensor_name}"
    ]:
        raise CheckpointError(f"The files of {name} lack {len(lost)} of the model's weights, such as {lost[0]}.")
    update_info(model, random_weights=random)
    if random:
        warnings.warn(f"{name} has no weights for {', '.join(random)}. They are random: train them.", stacklevel=3)
    with seeded(current().process.seed, torch.device("cpu")), torch.no_grad():
        for path in dict.fromkeys(tensor_name.rpartition(".")[0] for tensor_name in missing):
            _allocate(
                model,
                torch.device("cpu"),
                [tensor_name for tensor_name in missing if tensor_name.rpartition(".")[0] == path],
            )
            model._init_weights(model.get_submodule(path))


def _allocate(model: nn.Module, device: torch.device, only: list[str] | None = None) -> None:
    """Give memory, with no values, to the parameters that are on the meta device. Tied ones stay tied."""
    for tensor, places in slots_by_tensor(model).items():
        if tensor.is_meta and (only is None or places[0][0] in only):
            real = nn.Parameter(torch.empty_like(tensor, device=device), tensor.requires_grad)
            for _, module, leaf in places:
                setattr(module, leaf, real)


def _key(names: tuple[str, ...], files: Collection[str], prefix: str) -> str | None:
    """Find the key under which the files hold a tensor that has these names."""

    def spellings() -> Iterator[str]:
        """A base model's files have no prefix, a head's have one, and the first BERTs' have TensorFlow's names."""
        for name in names:
            others = [key for key in files if key.partition(".")[2] == name] if not prefix else []
            for candidate in (name, name.removeprefix(prefix), *others):
                yield candidate
                yield candidate.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    return next((spelling for spelling in spellings() if spelling in files), None)
