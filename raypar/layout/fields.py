"""The names and values of a layout's fields, as people write them."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from raypar.errors import LayoutError, did_you_mean

MAX_WORLD_SIZE = 2**20
DEFAULT_ORDER = "tp-cp-ep-dp-pp"
ORDER_AXES = ("tp", "pp", "dp", "ep", "cp")  # Megatron-Core appends the axes that an order leaves out in this order.
FIELDS = ("tp", "cp", "dp", "pp", "ep", "etp", "vpp", "split_rank", "order")
OPTIONAL = ("etp", "vpp", "split_rank")
LONG_NAMES = MappingProxyType(
    {
        "tensor_model_parallel_size": "tp",
        "tensor_parallel_size": "tp",
        "context_parallel_size": "cp",
        "data_parallel_size": "dp",
        "pipeline_model_parallel_size": "pp",
        "pipeline_parallel_size": "pp",
        "expert_model_parallel_size": "ep",
        "expert_parallel_size": "ep",
        "expert_tensor_parallel_size": "etp",
        "expert_data_parallel_size": "edp",
        "virtual_pipeline_model_parallel_size": "vpp",
        "num_virtual_stages_per_pipeline_rank": "vpp",
        "pipeline_model_parallel_split_rank": "split_rank",
    }
)


def short_name(written: object, known: Iterable[str], what: str = "layout field") -> str:
    """Turn `TP`, `tensor_model_parallel_size` or `--tensor-model-parallel-size` into `tp`."""
    known = tuple(known)
    name = re.sub(r"[-\s]+", "_", str(written).strip().lstrip("-").lower())
    name = LONG_NAMES.get(name, name)
    if name in known:
        return name
    if name == "edp":
        raise LayoutError("edp cannot be set: it is what is left, world_size / (etp·ep·pp). Set ep or etp instead.")
    spellings = [*known, *(long for long, short in LONG_NAMES.items() if short in known)]
    swapped = [candidate for candidate in known if sorted(candidate) == sorted(name)]
    hint = f" Did you mean {swapped[0]!r}?" if swapped else did_you_mean(name, spellings)
    raise LayoutError(f"Unknown {what} {clip(written)}.{hint} Choose from {', '.join(known)}.")


def named(
    pairs: Iterable[tuple[object, Any]], known: Iterable[str] = FIELDS, what: str = "layout field"
) -> dict[str, Any]:
    """Key `pairs` by short name, refusing any that comes twice."""
    values: dict[str, Any] = {}
    for written, value in pairs:
        name = short_name(written, known, what)
        if name in values:
            raise LayoutError(f"{name} is given twice, as {clip(values[name])} and as {clip(value)}. Keep one.")
        values[name] = value
    return values


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Read an integer, a float with no fraction, or the digits of either."""
    number: int | None = None
    if isinstance(value, str):
        if digits := re.fullmatch(r"([+-]?\d{1,30})(\.0{0,2})?", value.strip()):  # "1.000" may mean a thousand.
            number = int(digits[1])
    elif isinstance(value, float):
        number = int(value) if value.is_integer() else None
    elif not isinstance(value, bool) and hasattr(value, "__index__"):
        try:
            number = operator.index(value)
        except TypeError:
            number = None
    if number is not None and number > MAX_WORLD_SIZE:
        raise LayoutError(f"{name} is beyond the largest world, {MAX_WORLD_SIZE:,} ranks. Use a smaller size.")
    if number is None or number < least:
        hint = " Only Layout.fit(world_size, ...) takes -1, for the one size to infer." if number == -1 else ""
        raise LayoutError(
            f"{name} must be a whole number of at least {least}, not {clip(value)}.{hint} "
            f"Write, for example, {name}={least} or {name}={least + 1}."
        )
    return number


def read_order(value: Any) -> str:
    """Normalise the spelling of an order of axes."""
    if isinstance(value, str):
        value = [word for word in re.split(r"[-,\s]+", value) if word]
    if not isinstance(value, list | tuple) or not value:
        raise LayoutError(f"order must list axes, fastest first, such as {DEFAULT_ORDER!r}; got {clip(value)}.")
    axes = [short_name(word, ORDER_AXES, "axis in order") for word in value]
    for axis in ORDER_AXES:
        if axes.count(axis) > 1:
            raise LayoutError(f"order names {axis} twice: {clip('-'.join(axes))}. Name each axis once.")
    return "-".join(axes)


def read_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Check each field on its own, and give it its proper type."""
    read: dict[str, Any] = {}
    for name, value in values.items():
        if name == "order":
            read[name] = read_order(value)
        elif name in OPTIONAL and _is_nothing(value):
            read[name] = None
        else:
            read[name] = whole_number(name, value, least=0 if name == "split_rank" else 1)
    return read


def clip(value: object) -> str:
    """A repr short enough for a message."""
    text = "a huge number" if isinstance(value, int) and value.bit_length() > 128 else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _is_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null", "~"))
