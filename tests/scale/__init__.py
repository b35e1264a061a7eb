"""`make test-scale`: what real models cost one rank of a large world, in all that does not depend on hardware.

Rank 0 runs raypar's own code on the simulated device, where large tensors are hollow: they have shapes and count as
memory, but hold no values. Its peers exist only as what they would send it.

- `models`: the configs, and sparse files of their weights;
- `peers`: the other ranks;
- `meter`: the counts;
- `rank`: the program that rank 0 runs, in a process of its own for each case;
- `limits`: the cases, and what they may cost.
"""
