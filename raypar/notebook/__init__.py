"""`%load_ext raypar`: magics that make a world's ranks feel like one kernel.

Start with `magics`, which runs in the kernel. `cells` runs a cell on a rank. What the ranks print or draw comes back
through `wire`, and `screen` shows it, with equal lines joined by `folded_output`.
"""
