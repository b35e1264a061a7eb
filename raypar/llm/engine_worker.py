"""The ranks' side of an `LLM`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raypar.errors import CheckpointError, UsageError, did_you_mean
from raypar.llm.turns import DISPLACED, ModelFacts, Turn, TurnResult
from raypar.rank.marks import readonly, split, stateful
from raypar.rank.state import current

if TYPE_CHECKING:
    from raypar.nn.inference.adapter_mix import Adapter


def load_model(name: str, dtype: Any, revision: str | None = None, kind: str = "AutoModelForCausalLM") -> Any:
    """Load a model for inference, on this rank. `kind` names a class of transformers."""
    import transformers

    from raypar import nn
    from raypar.nn.models.lora import without_peft
    from raypar.nn.shards.info import info_of

    if dtype == "auto":
        dtype = "float32" if current().device.type == "cpu" else None  # Most CPUs are slow with half precision.
    model = nn.from_pretrained(name, kind=getattr(transformers, kind), dtype=dtype, revision=revision)
    # sentence-transformers does not use BERT's pooler.
    if random := [key for key in info_of(without_peft(model)).random_weights if not key.startswith("pooler.")]:
        raise CheckpointError(f"{name} has no weights for {random[0]}, so its answers would be random. Train it first.")
    return model


def attribute_of(owner: Any, name: str) -> Any:
    """Return an attribute of a spawned object, or say which it has."""
    if not hasattr(owner, name):
        raise UsageError(f"{type(owner).__name__} has no attribute {name!r}.{did_you_mean(name, dir(owner))}")
    return getattr(owner, name)


def model_of(owner: Any, attribute: str) -> Any:
    """Return the model in a spawned object's attribute, without DDP or `torch.compile` around it."""
    import torch

    from raypar.nn.shards.inventory import unwrapped

    if not isinstance(model := attribute_of(owner, attribute), torch.nn.Module):
        raise UsageError(
            f"{type(owner).__name__}.{attribute} is a {type(model).__name__}. Name its model with attribute=."
        )
    return unwrapped(model)


@stateful()
class LoadedModel:
    """A model that nothing trains, so a new rank reads it again."""

    def __init__(self, name: str, dtype: Any, revision: str | None, kind: str) -> None:
        self.model = load_model(name, dtype, revision, kind)


class EngineWorker:
    """Steps an engine on another object's model."""

    def __init__(
        self,
        owner: Any,
        attribute: str,
        version: str | None,
        cache_bytes: int | None,
        speculate: bool,
        draft: str | None,
    ) -> None:
        self._owner = owner
        self._attribute = attribute
        self._version = version
        self._options = cache_bytes, speculate, draft and load_model(draft, next(self._current().parameters()).dtype)
        self._adapters: dict[str, Adapter] = {}
        self._requests: dict[int, int] = {}  # The engine's ids, by key.
        self._driver, self._next_turn = "", 0
        self._model: Any = None
        self._follow_model()

    @readonly
    def facts(self) -> ModelFacts:
        from raypar.nn.inference.media_inputs import decoder_start

        engine, config = self._engine, self._model.config
        start = decoder_start(self._model) if engine._forward.is_encoder_decoder else []
        if self._version:
            attribute_of(self._owner, self._version)
        capacity = min(engine._context, engine._capacity)
        defaults = self._model.generation_config.to_diff_dict()
        return ModelFacts(
            self._model.name_or_path,
            engine._vocabulary,
            capacity,
            engine._end_tokens,
            defaults,
            hasattr(config, "vision_config"),
            start,
        )

    @readonly
    def require_fit(self, shapes: Mapping[str, tuple[int, int]]) -> None:
        """Raise unless an adapter for these layers fits the model."""
        from raypar.nn.inference.adapter_mix import require_fit
        from raypar.nn.models.lora import without_peft

        require_fit(without_peft(self._current()), shapes)

    @readonly
    def compile(self, adapters: list[Adapter]) -> bool:
        return self._engine.compile(adapters)

    @readonly
    def sleep(self) -> None:
        self._engine.sleep()

    @readonly
    @split(join="list")
    def turn(self, turns: list[Turn]) -> TurnResult | str | None:
        """Let requests join and leave, and run steps. Returns None if this object has been rebuilt and lost its requests."""
        if not turns or turns[0].replicas != current().layout.dp:  # The world has shrunk or grown.
            return None
        (turn,) = turns
        if turn.number and self._driver not in ("", turn.driver):
            return DISPLACED
        if turn.number not in (0, self._next_turn):
            return None
        self._driver, self._next_turn = turn.driver, turn.number + 1
        self._adapters = {key: adapter or self._adapters[key] for key, adapter in turn.adapters.items()}
        self._follow_model()
        engine = self._engine
        for key in self._requests.keys() - (set(turn.keys) - turn.joining.keys()):
            engine.cancel(self._requests.pop(key))
        refused = {}
        for key, arguments in turn.joining.items():
            arguments["adapter"] = self._adapters.get(arguments["adapter"])
            try:
                self._requests[key] = engine.add(**arguments)
            except (UsageError, TypeError) as error:
                refused[key] = str(error)
        masks = {self._requests[key]: bits for key, bits in turn.allowed.items() if key in self._requests}
        has_run, end = engine.has_requests(), time.monotonic() + turn.seconds
        answers = engine._run(masks, (lambda: time.monotonic() < end) if turn.seconds else None)
        return TurnResult(
            {key: answers[request] for key, request in self._requests.items() if request in answers},
            refused,
            engine._checksum() if has_run else None,
            self._version and getattr(self._owner, self._version),
        )

    def _current(self) -> Any:
        return model_of(self._owner, self._attribute)

    def _follow_model(self) -> None:
        """Make the engine, again if the owner has put another model in its attribute."""
        from raypar import nn

        if (model := self._current()) is self._model:
            return
        engine = nn.Engine(model, *self._options)
        if self._model is not None:
            engine._requests, engine._next_id = self._engine._requests, self._engine._next_id
        self._engine: nn.Engine = engine
        self._model = model


@stateful()
class LastingEngineWorker(EngineWorker):
    """The same for an owner that outlives a rank. On any other, building this again would bring back untrained weights.

    Its requests and adapters are no state: the caller has them all, and sends them again after any failure.
    """
