"""A layout's arithmetic, apart from its checks, so that the coordinator and the ranks start without pydantic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raypar.errors import LayoutError
from raypar.layout import fields
from raypar.layout.fields import DEFAULT_ORDER, FIELDS, OPTIONAL, ORDER_AXES
from raypar.layout.grid import DENSE_AXES, EMBEDDINGS, EXPERT_AXES, Coords, Grid, make_grid

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Geometry:
    """The groups and coordinates that follow from a layout's sizes. `Layout` and `Sizes` add the fields."""

    if TYPE_CHECKING:
        tp: int
        cp: int
        dp: int
        pp: int
        ep: int
        etp: int | None
        vpp: int | None
        split_rank: int | None
        order: str

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self.tp * self.cp * self.dp * self.pp

    @property
    def edp(self) -> int:
        """The number of replicas of each expert."""
        return self.world_size // ((self.etp or self.tp) * self.ep * self.pp)

    def groups(self, *axes: str) -> list[list[int]]:
        """Return the sets of ranks that differ only along `axes`, in Megatron-Core's order.

        With no axes, that is the whole world. "embedding" and "position_embedding" name those groups.

        >>> from raypar import Layout
        >>> Layout(tp=2, dp=2).groups("dp")
        [[0, 2], [1, 3]]
        """
        groups: list[list[int]] = self.grid(*axes).tolist()
        return groups

    def grid(self, *axes: str) -> NDArray[np.int64]:
        """Return `groups(*axes)` as a read-only array with one row per group."""
        names = self._axes(axes)
        if names[0] in EMBEDDINGS:
            array = self._dense().array(["pp"])[:, self._stages(names[0])]
        else:
            array = self._grid_of(names).array(names)
        array.flags.writeable = False
        return array

    def group_of(self, rank: int, *axes: str) -> list[int]:
        """Return the one group along `axes` that holds `rank`, without listing the others.

        It is empty for a rank outside the embedding group asked for.

        >>> from raypar import Layout
        >>> Layout(tp=2, dp=2).group_of(3, "dp")
        [1, 3]
        """
        rank = self._rank(rank)
        names = self._axes(axes)
        if names[0] not in EMBEDDINGS:
            return self._grid_of(names).members(rank, names)
        pipeline = self._dense().members(rank, ["pp"])
        members = [pipeline[stage] for stage in self._stages(names[0])]
        return members if rank in members else []

    def coords(self, rank: int) -> Coords:
        """Return a rank's index along every axis."""
        rank = self._rank(rank)
        dense = self._dense()
        expert = self._expert()
        return Coords(*((dense if axis in DENSE_AXES else expert).position(rank, axis) for axis in Coords._fields))

    def ranks(self, **coords: int) -> list[int]:
        """List the ranks at the given coordinates.

        >>> from raypar import Layout
        >>> Layout(tp=2, pp=2).ranks(pp=1)
        [2, 3]
        """
        import numpy as np

        wanted = np.ones(self.world_size, dtype=bool)
        for axis, written in fields.named(coords.items(), Coords._fields, "axis").items():
            index = fields.whole_number(axis, written, least=0)
            size = self._size(axis)
            if index >= size:
                raise LayoutError(f"{axis}={index} is outside {self}, where {axis} runs from 0 to {size - 1}.")
            wanted &= self._positions(axis) == index
        return list(np.flatnonzero(wanted).tolist())

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self._changed().items()) or "dp=1"

    # What follows is for raypar's own use.

    def _plain(self) -> Sizes:
        """Return the same sizes as a plain value, which can be compared and sent without pydantic."""
        return Sizes(*(getattr(self, name) for name in FIELDS))

    def _changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        defaults = {**dict.fromkeys(FIELDS, 1), **dict.fromkeys(OPTIONAL), "order": DEFAULT_ORDER}
        return {name: getattr(self, name) for name in FIELDS if getattr(self, name) != defaults[name]}

    def _axes(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        """Check the names of a kind of group, and put them in one fixed order."""
        known = (*Coords._fields, *EMBEDDINGS)
        words = [word for axis in axes for word in (axis.split("-") if _is_joined(axis) else [axis])]
        names = fields.named(((word, word) for word in words), known, "axis").keys() or set(DENSE_AXES)
        if len(names) > 1 and not (names <= set(DENSE_AXES) or names <= set(EXPERT_AXES)):
            raise LayoutError(
                f"No group runs along {' and '.join(names)}. Combine axes of one grid, {', '.join(DENSE_AXES)} or "
                f"{', '.join(EXPERT_AXES)} (beside ep, write etp for tp and edp for dp); embedding groups stand alone."
            )
        return tuple(name for name in known if name in names)

    def _size(self, axis: str) -> int:
        size: int = (self.etp or self.tp) if axis == "etp" else getattr(self, axis)
        return size

    def _full_order(self) -> tuple[str, ...]:
        """The order of axes, completed as Megatron-Core does."""
        named = self.order.split("-")
        return (*named, *(axis for axis in ORDER_AXES if axis not in named))

    def _dense(self) -> Grid:
        """The grid of tp, cp, dp and pp."""
        return make_grid(self._full_order(), {axis: self._size(axis) for axis in DENSE_AXES})

    def _megatron_expert(self) -> Grid:
        """The grid of etp, ep, edp and pp, exactly as Megatron-Core lays it out."""
        order = tuple({"tp": "etp", "dp": "edp"}.get(axis, axis) for axis in self._full_order())
        return make_grid(order, {axis: self._size(axis) for axis in EXPERT_AXES})

    def _expert(self) -> Grid:
        """The experts' grid, with the same pipeline stages as the dense one."""
        dense, expert = self._dense(), self._megatron_expert()
        if dense.span("pp") == expert.span("pp"):
            return expert
        # Only a layout without experts gets here. Its replicas are the dense grid's cp and dp, so the stages agree.
        renamed = {"tp": "etp", "cp": "edp", "dp": "edp", "pp": "pp"}
        return Grid((("ep", 1), *((renamed[axis], size) for axis, size in dense.dims)))

    def _grid_of(self, names: tuple[str, ...]) -> Grid:
        return self._dense() if set(names) <= set(DENSE_AXES) else self._expert()

    def _positions(self, axis: str) -> Any:
        """Every rank's index along one axis, as an array."""
        import numpy as np

        ranks: Any = np.arange(self.world_size)
        return self._grid_of((axis,)).position(ranks, axis)

    def _stages(self, embedding: str) -> list[int]:
        """The pipeline stages that are in an embedding group."""
        return sorted({0, self.split_rank or 0, self.pp - 1 if embedding == "embedding" else 0})

    def _rank(self, rank: int) -> int:
        """Check that the layout has this rank, and return it as an integer."""
        rank = fields.whole_number("rank", rank, least=0)
        if rank >= self.world_size:
            raise LayoutError(f"There is no rank {rank} in {self}: its ranks run from 0 to {self.world_size - 1}.")
        return rank


@dataclass(unsafe_hash=True)
class Sizes(Geometry):
    """The fields of a Layout that has been checked."""

    tp: int
    cp: int
    dp: int
    pp: int
    ep: int
    etp: int | None
    vpp: int | None
    split_rank: int | None
    order: str


def _is_joined(axis: object) -> bool:
    """Whether this is Megatron's spelling of a combined group, such as "dp-cp"."""
    return isinstance(axis, str) and all(word in Coords._fields for word in axis.lower().split("-"))
