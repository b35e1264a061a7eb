"""What a model on the hub is for: generating, embedding or classifying; and how an encoder's outputs become its results."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from raypar.errors import UsageError
from raypar.storage.downloads import local_copy
from raypar.util.extras import require_extra

# By sentence-transformers' earlier names for them, in the order in which it joins their results.
POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class DenseLayer(NamedTuple):
    """A linear layer after the pooling."""

    folder: str  # Within the model's.
    activation: str  # A class of torch.nn.


class ModelTask(NamedTuple):
    """How a model is loaded and used."""

    name: Literal["generate", "embed", "classify"]
    kind: str  # The class of transformers that loads it.
    pooling: tuple[str, ...] = ()
    after_pooling: tuple[DenseLayer | Literal["normalize"], ...] = ()
    most_tokens: int | None = None
    is_lowercase: bool = False
    prompts: Mapping[str | None, str] = {}  # By name, what may be put before a text; by None, the default one.
    pools_prompt: bool = True
    activation: str = "Sigmoid"  # Of a cross-encoder's score.


def task_of(name: str, revision: str | None) -> tuple[Any, ModelTask]:
    """Return a model's config, and its task. An embedding model is one that has sentence-transformers' files."""
    require_extra("models")
    import transformers

    try:
        is_adapter = transformers.utils.find_adapter_config_file(local := local_copy(name), revision=revision)
        base = local_copy(json.loads(Path(is_adapter).read_bytes())["base_model_name_or_path"]) if is_adapter else local
        config = transformers.AutoConfig.from_pretrained(base, revision=None if is_adapter else revision)
        return config, _task(local, revision, config)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"Cannot load the model {name!r}: {error}") from None


def _task(name: str, revision: str | None, config: Any) -> ModelTask:
    import transformers

    def read(file: str) -> Any:
        options = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
        return (
            json.loads(Path(path).read_bytes())
            if (path := transformers.utils.cached_file(name, file, **options))
            else {}
        )

    kind = (config.architectures or ["model of no stated kind"])[0]
    modules = [(module["type"].rpartition(".")[2], module["path"]) for module in read("modules.json")]
    general = read("config_sentence_transformers.json") if modules else {}
    if kind.endswith("ForSequenceClassification") and "Pooling" not in dict(modules):
        own = getattr(config, "sentence_transformers", {}).get("activation_fn") or general.get("activation_fn")
        activation = own or getattr(config, "sbert_ce_default_activation_function", None) or "Sigmoid"
        return ModelTask("classify", "AutoModelForSequenceClassification", activation=_torch_class(activation))
    if modules and general.get("model_type") != "CrossEncoder":
        return _embedding_task(kind, modules, general, read)
    if kind.endswith(("ForCausalLM", "LMHeadModel")):
        return ModelTask("generate", "AutoModelForCausalLM")
    if hasattr(transformers, kind) and getattr(transformers, kind).can_generate():
        return ModelTask("generate", kind)
    raise UsageError(
        f"{name} is a {kind}, which neither generates text, nor classifies it, nor has sentence-transformers' modules.json. "
        "Run any other with nn.pipeline, and serve it with @raypar.serve.deployment."
    )


def _embedding_task(kind: str, modules: list[tuple[str, str]], general: Mapping[str, Any], read: Any) -> ModelTask:
    names = [name for name, _ in modules]
    if names[:2] != ["Transformer", "Pooling"] or modules[0][1] or not set(names[2:]) <= {"Dense", "Normalize"}:
        raise ValueError(f"its modules are {names}, and raypar runs only a Transformer, a Pooling, Dense and Normalize")
    pooling, settings = read(f"{modules[1][1]}/config.json"), read("sentence_bert_config.json")
    modes = pooling.get("pooling_mode") or [mode for key, mode in POOLINGS.items() if pooling.get(key)]
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if not modes or not set(modes) <= set(POOLINGS.values()):
        raise ValueError(f"its pooling, in {modules[1][1]}/config.json, is {list(modes) or 'missing'}")
    steps: list[Any] = []
    for name, folder in modules[2:]:
        dense = read(f"{folder}/config.json") if name == "Dense" else {}
        if dense.get("use_residual"):
            raise ValueError(f"{folder} has a residual, which raypar does not add")
        steps.append(DenseLayer(folder, _torch_class(dense["activation_function"])) if name == "Dense" else "normalize")
    prompts = general.get("prompts") or {}
    return ModelTask(
        "embed",
        kind if kind.endswith("EncoderModel") else "AutoModel",
        modes,
        tuple(steps),
        settings.get("max_seq_length"),
        bool(settings.get("do_lower_case")),
        prompts | {None: prompts.get(general.get("default_prompt_name"), "")},
        pooling.get("include_prompt", True),
    )


def _torch_class(path: str) -> str:
    """Return the name of an activation. A model's files may name no code but torch's."""
    if (name := path.rpartition(".")[2]) not in ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU"):
        raise ValueError(f"raypar does not know its activation, {path}")
    return name
