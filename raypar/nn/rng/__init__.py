"""Random numbers that are equal where ranks must agree, and different where they must not.

Start with `tp_rng`, which reseeds around each sharded region of a forward pass. `generators` reads and restores all of
a rank's generators, for checkpoints and snapshots, and `seeds` has small helpers.
"""
