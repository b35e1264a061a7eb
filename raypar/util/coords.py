"""A rank's place in a layout. Errors carry one, so it lies below both `errors` and `layout`."""

from typing import NamedTuple


class Coords(NamedTuple):
    """One rank's index along every axis of both grids."""

    tp: int
    cp: int
    dp: int
    pp: int
    ep: int
    etp: int
    edp: int
