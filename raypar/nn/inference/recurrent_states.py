"""Each request's state, for the models whose layers cannot use the engine's pages, such as recurrent ones and decoders."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypar.nn.inference.requests import Request, Segment
from raypar.nn.models.families import is_encoder_decoder
from raypar.rows.columns import is_a
from raypar.util.attributes import replaced


class RecurrentState(NamedTuple):
    """A cache of transformers' own, and how many tokens it has read."""

    arguments: dict[str, Any]
    read: int
    encoded: Any = None  # An encoder's output.


class RecurrentStates:
    """Keeps what the model returns as its cache, and gives it back with the request's next token."""

    def __init__(self, model: Any, longest_short: float) -> None:
        self._takes_positions = "position_ids" in inspect.signature(type(model).forward).parameters
        self._encoder = model.get_encoder() if is_encoder_decoder(model) else None
        self._takes_positions &= self._encoder is None
        self._longest_short = longest_short
        self._kept: weakref.WeakKeyDictionary[Request, RecurrentState] = weakref.WeakKeyDictionary()

    def clear(self) -> None:
        self._kept.clear()

    def unread(self, whole: Segment) -> Segment:
        """Return the part of a whole sequence that has to be read: its last token, if the others' state is here."""
        request, _, stop = whole
        kept = self._kept.get(request)
        if kept is not None and kept.read == stop - 1 != self._longest_short:
            return Segment(request, kept.read, stop)
        self._kept.pop(request, None)
        return whole

    def run(self, segment: Segment, positions: Tensor, forward: Callable[..., Any]) -> Any:
        """Call the model with a request's state, and keep the new one."""
        kept = self._kept.pop(segment.request, None)
        arguments = kept.arguments if kept else {}
        if kept and self._takes_positions:  # As in transformers' generate. Some models would start at 0 again.
            arguments["position_ids"] = positions
        encoded = [kept.encoded] if kept else []
        with contextlib.ExitStack() as stack:
            if self._encoder is not None:
                stack.enter_context(
                    replaced(self._encoder, "forward", functools.partial(_once, encoded, self._encoder.forward))
                )
            output = forward(use_cache=None if self._encoder else True, **arguments)  # Some encoders refuse True.
        if found := {name: value for name, value in output.items() if is_a(value, "transformers.cache_utils", "Cache")}:
            self._kept[segment.request] = RecurrentState(found, segment.stop, *encoded)
        return output


def _once(results: list[Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not results:
        results.append(forward(*args, **kwargs))
    return results[0]


def are_close(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether logits differ by no more than rounding in `dtype` would make them."""
    error = (found - expected).float().norm() / expected.float().norm()
    return bool(error <= max(1e-4, 8 * torch.finfo(dtype).eps))
