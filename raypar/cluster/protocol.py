"""An earlier release pickled the entries of `world.ranks` under this module's name."""

from raypar.protocol.startup import RankInfo as RankInfo
