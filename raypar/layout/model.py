"""The Layout value."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from raypar.errors import LayoutError
from raypar.layout import advice, fields, parser, picture
from raypar.layout.fields import DEFAULT_ORDER, FIELDS, MAX_WORLD_SIZE, ORDER_AXES
from raypar.layout.geometry import Geometry
from raypar.layout.grid import DENSE_AXES


class Layout(Geometry, BaseModel):
    """How ranks are arranged along the tensor, context, data, pipeline and expert axes, as in Megatron-Core.

    The world has `tp·cp·dp·pp` ranks, and the first axis of `order` changes fastest. Experts use a second grid,
    `etp·ep·edp·pp`, over the same ranks. Megatron's long names are accepted too. Any mistake is a `LayoutError`.

    >>> layout = Layout(tp=2, dp=2)
    >>> layout.world_size, layout.groups("tp")
    (4, [[0, 1], [2, 3]])
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    tp: int = 1
    cp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int | None = None
    vpp: int | None = None
    split_rank: int | None = None
    order: str = DEFAULT_ORDER

    def __init__(self, *sizes: Any, **axes: Any) -> None:
        if len(sizes) > len(FIELDS):
            raise LayoutError(f"A layout has {len(FIELDS)} fields: {', '.join(FIELDS)}.")
        if sizes and isinstance(sizes[0], str) and not sizes[0].strip().isdigit():
            raise LayoutError(f"To read a layout from a string, write Layout.parse({fields.clip(sizes[0])}).")
        super().__init__(**fields.read_values(fields.named([*zip(FIELDS, sizes, strict=False), *axes.items()])))
        self._check()

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return cls.parse(value).model_dump() if isinstance(value, str) else value

    @classmethod
    def model_validate(cls, obj: Any, **options: Any) -> Self:
        return _unwrapped(super().model_validate, obj, options)  # type: ignore[no-any-return]

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        return _unwrapped(super().model_validate_json, json_data, options)  # type: ignore[no-any-return]

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        return self.replace(**(update or {}))  # pydantic's own would skip the checks.

    @classmethod
    def fit(cls, world_size: int, **axes: Any) -> Self:
        """Make a layout of `world_size` ranks, inferring `dp` or the one axis given as -1.

        >>> str(Layout.fit(8, tp=2)), str(Layout.fit(8, dp=2, pp=-1))
        ('tp=2,dp=4', 'dp=2,pp=4')
        """
        total = fields.whole_number("world_size", world_size)
        values = fields.named(axes.items())
        free = [axis for axis in DENSE_AXES if isinstance(values.get(axis), int | str) and values[axis] in (-1, "-1")]
        if len(free) > 1:
            raise LayoutError(f"Only one size can be inferred, but {' and '.join(free)} are -1. Give all but one.")
        rest = free[0] if free else "dp"
        values = fields.read_values({name: value for name, value in values.items() if name not in free})
        given = {axis: values.get(axis, 1) for axis in DENSE_AXES if axis != rest or axis in values}
        used = math.prod(given.values())
        if used != total if rest in given else total % used:
            wanted = {rest: max(1, total // used), **given}
            options = advice.nearest(total, wanted, rest, lambda sizes: cls._if_valid({**values, **sizes}))
            options = options or advice.nearest(total, wanted, rest, cls._if_valid)
            verb = "is not" if rest in given else "does not divide"
            raise LayoutError(
                f"{advice.product(given)}, which {verb} the world size {total:,}. Layouts that fit: {'; '.join(options)}."
            )
        values = {rest: total // used, **values}
        cls.model_construct(**values)._check(keep_size=True)
        return cls(**values)

    @classmethod
    def parse(cls, string: str) -> Self:
        """Read what `str(layout)` writes, or Megatron's flags. With a `world_size`, it is fitted as by `fit`.

        >>> Layout.parse("TP=2 --pipeline-model-parallel-size 4")
        Layout(tp=2, pp=4)
        """
        return cls._from_pairs(parser.parse_pairs(string))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a JSON, YAML or TOML file that has the fields at its top, or under a `layout` key."""
        try:
            return cls._from_pairs(parser.load_pairs(path))
        except LayoutError as error:
            hint = " If the file has other settings too, put the layout's under a `layout:` key."
            raise LayoutError(f"{os.fspath(path)}: {error}{hint * str(error).startswith('Unknown layout')}") from None

    def replace(self, **axes: Any) -> Self:
        """Return a checked copy with some fields changed."""
        return type(self)(**{**self.model_dump(), **fields.named(axes.items())})

    def _repr_svg_(self) -> str:
        return picture.layout_picture(self)

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        return list(self._changed().items())

    def _require_size(self, world_size: int, holder: str) -> None:
        """Raise unless this layout has the `world_size` ranks that `holder` has."""
        try:
            self.fit(world_size, **self.model_dump())
        except LayoutError as error:
            raise LayoutError(f"{holder} has {world_size} rank{'s' * (world_size != 1)}, but {error}") from None

    @classmethod
    def _from_pairs(cls, pairs: parser.Pairs) -> Self:
        values = fields.named(pairs, (*FIELDS, "world_size"))
        return cls.fit(**values) if "world_size" in values else cls(**values)

    @classmethod
    def _if_valid(cls, values: Mapping[str, Any]) -> str | None:
        """Return the layout's text if these fields make a valid one."""
        layout = cls.model_construct(**values)
        return None if layout._fault() else str(layout)

    def _fault(self) -> str | None:
        """Say what is wrong with the fields taken together, if anything is."""
        if self.world_size > MAX_WORLD_SIZE:
            sizes = advice.product({axis: self._size(axis) for axis in DENSE_AXES})
            return f"{sizes} ranks, which is beyond the largest world, {MAX_WORLD_SIZE:,}. Use smaller sizes."
        for name in ("vpp", "split_rank"):
            if getattr(self, name) is not None and self.pp == 1:
                return (
                    f"{name}={getattr(self, name)} needs a pipeline, but pp=1. "
                    f"Set pp to {max(2, (self.split_rank or 0) + 1)} or more, or leave {name} out."
                )
        if self.split_rank is not None and self.split_rank >= self.pp:
            return f"split_rank={self.split_rank} is no stage of pp={self.pp}. Choose one from 0 to {self.pp - 1}."
        experts = {axis: self._size(axis) for axis in ("etp", "ep", "pp")}
        if self.world_size % math.prod(experts.values()):
            return (
                f"Experts share the layout's ranks, but {advice.product(experts)}, which does not divide "
                f"{advice.product({axis: self._size(axis) for axis in DENSE_AXES})}."
            )
        for axis in ORDER_AXES:
            if self._size(axis) > 1 and axis not in self.order.split("-"):
                return f"order={self.order!r} leaves out {axis}, whose size is {self._size(axis)}. Add it."
        dense, expert = self._dense().span("pp"), self._megatron_expert().span("pp")
        if dense != expert and (self.ep > 1 or self.etp is not None):
            return (
                f"With order={self.order!r}, pipeline neighbours are {dense // self.pp} ranks apart for dense layers "
                f"but {expert // self.pp} apart for experts. Put pp last in the order."
            )
        return None

    def _check(self, keep_size: bool = False) -> None:
        """Raise a LayoutError, with nearby layouts that would do, unless the fields fit together."""
        fault = self._fault()
        if fault is None:
            return
        values = dict(self)
        stage = (self.etp or self.tp) * self.ep
        changes: list[dict[str, Any]] = [
            {"pp": max(2, (self.split_rank or 0) + 1)},
            {"vpp": None, "split_rank": None},
            {"dp": math.lcm(stage, self.tp * self.cp) // (self.tp * self.cp)},
            {"order": DEFAULT_ORDER},
        ]
        if keep_size:
            changes = [change for change in changes if "pp" not in change and "dp" not in change]
        options = [option for change in changes if (option := self._if_valid({**values, **change}))]
        if self.world_size <= MAX_WORLD_SIZE and self.world_size % (stage * self.pp):

            def describe(sizes: dict[str, int]) -> str | None:
                etp = None if self.etp is None and sizes["etp"] == self.tp else sizes["etp"]
                return self._if_valid({**values, "ep": sizes["ep"], "etp": etp})

            wanted = {"etp": self.etp or self.tp, "ep": self.ep, "edp": 1}
            options += advice.nearest(self.world_size // self.pp, wanted, "edp", describe)
        raise LayoutError(f"{fault} Layouts that fit: {'; '.join(options)}." if options else fault)


def as_layout(layout: Layout | str) -> Layout:
    """Accept a layout or its text."""
    return layout if isinstance(layout, Layout) else Layout.parse(layout)


def _unwrapped(validate: Any, data: Any, options: Mapping[str, Any]) -> Any:
    """pydantic wraps a validator's LayoutError in a ValidationError. Take it out again."""
    try:
        return validate(data, **options)
    except ValidationError as wrapper:
        first = wrapper.errors()[0]
        raise LayoutError(str(first.get("ctx", {}).get("error", first["msg"]))) from None
