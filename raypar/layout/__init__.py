"""Layouts: the arithmetic of ranks and groups. Needs no cluster, no Ray and no torch."""

from raypar.layout.grid import Coords
from raypar.layout.model import Layout

__all__ = ["Coords", "Layout"]
