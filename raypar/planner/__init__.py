"""`raypar.plan`: which layouts fit a model, from its config alone.

Start with `search`, which lists the layouts and picks one. `memory` counts each one's bytes, from `layer_costs` that
come of a `dry_run` of the real sharding code on a `fake_rank`. `speed` puts the layouts in order, and `benchmark` times
the best on the cluster.
"""
