"""An earlier release pickled its `Cancelled` errors under this module's name."""

from raypar.errors import Cancelled as Cancelled
