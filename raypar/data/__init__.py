"""Data for any layout: the ranks of one dp replica get the same rows, and replicas get different ones."""

from raypar.data.sampling import sampler
from raypar.data.sharing import batches

__all__ = ["batches", "sampler"]
