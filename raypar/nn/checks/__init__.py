"""Noticing what would otherwise be a wrong number with no error.

`replicas` compares the copies of weights, and `inputs` the batches of a tp group, both by `fingerprints`. `token_ids`
refuses ids outside the vocabulary. `guards` keeps other libraries' tools from taking a part of a model for the whole,
and asks `elementwise` whether an optimizer can work on shards.
"""
