"""What stands in for the modules of other pipeline stages, so that a model's forward pass runs unchanged."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError

NOT_HERE = "This rank holds one stage of the model. Run it through nn.pipeline(model) or nn.generate."


class Placeholder(nn.Module):
    """A module with no weights, in the place of one that does not run here.

    It has the module's plain settings, such as a layer's type of attention, which the model may read.
    """

    def __init__(self, module: nn.Module | None) -> None:
        super().__init__()
        for name, value in (vars(type(module)) | vars(module)).items() if module is not None else ():
            if isinstance(value, str | int | float) and not name.startswith("_") and name != "gradient_checkpointing":
                setattr(self, name, value)


class RemoteModule(Placeholder):
    """Stands in for a module that another stage holds, so that all others keep their names."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(NOT_HERE)


class UnknownActivation(Tensor):
    """NaN in the place of what another stage computes, so that any use of it shows."""

    def __iter__(self) -> Iterator[Any]:
        """Some layers return a pair. Any use of its second half fails."""
        return iter((self, object()))


class SkippedLayer(Placeholder):
    """Stands in for an earlier layer. It returns its input, or else `unknown`."""

    def __init__(
        self, layer: nn.Module | None, unknown: UnknownActivation | None = None, first: StageEntry | None = None
    ) -> None:
        super().__init__(layer)
        self._unknown = unknown
        self._first = [first]  # In a list, so that it is no child.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._first[0] is not None:
            self._first[0].require_not_entered()
        return _input_of(args, kwargs) if self._unknown is None else self._unknown


class StageEntry(Placeholder):
    """Gives a stage's first layer the last stage's output, whatever the model has made of the skipped layers'."""

    def __init__(self, layer: Any, hidden: Tensor) -> None:
        super().__init__(layer)
        self._call = functools.partial(layer, hidden)
        self._is_entered = False

    def require_not_entered(self) -> None:
        if self._is_entered:
            raise ValueError("a module runs again, or after layers that are made later than it")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.require_not_entered()
        self._is_entered = True
        return self._call(*args[1:], **{name: arg for name, arg in kwargs.items() if name != "hidden_states"})


class FakeEmbedding(Placeholder):
    """Stands in for a module that runs before the layers. Only the shape and type of its output count.

    That is NaN, so that any other use of it shows.
    """

    def __init__(self, module: nn.Module | None, hidden: Tensor, first: StageEntry, shares_tokens: bool) -> None:
        super().__init__(module)
        self.weight = hidden.new_full((), torch.nan)  # Models look at its device and type.
        self._shape = hidden.shape
        self._shares_tokens = shares_tokens
        self._first = [first]  # In a list, so that it is no child.

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        self._first[0].require_not_entered()
        width = getattr(self, "embedding_dim", 0)
        given = args[0] if args and isinstance(args[0], Tensor) else None
        if given is not None and self._shares_tokens:  # The last stage's output then has only a share of them.
            return self.weight.expand([*given.shape[:2], width or self._shape[-1]]).clone()
        return self.weight.expand([*given.shape, width] if width and given is not None else self._shape).clone()


class StageEnded(Exception):
    """Carries the output of a stage's last layer out of the forward pass."""


class StageExit(Placeholder):
    """Stands in for the layer after a stage's last. It ends the forward pass."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise StageEnded(_input_of(args, kwargs))


def _input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs["hidden_states"]
