"""Storing a rank's stateful objects, and bringing them back.

Start with `transactions`, which the executor calls around each task. After a call, an `object_graph` finds all that an
object holds, by the rules in `kinds`, and `digests` sums that up. `snapshots` stores it: models as `weight_blocks`, and
the rest through `stateful_object` and `serializer`. `relayout` carries that rest to another layout.
"""
