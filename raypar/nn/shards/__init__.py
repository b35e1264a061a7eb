"""Which part of each tensor of a model a rank holds.

A sharded parameter is a plain tensor. Start with `spans`, whose `Shard` says which slices of the whole it has, and
`info`, the record on its module that holds that. `inventory` lists a rank's tensors as blocks of the whole model's,
which is what loading, checkpoints and the optimizer work from. `parts` finds out whether a given tensor is a part.
"""
