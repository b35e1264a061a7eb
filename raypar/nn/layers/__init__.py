"""Layers and losses that are sharded over tp, cp and ep.

Start with `linear`: the column, row and embedding layers, on the base class in `sharded`. `loss` is cross-entropy over
a sharded vocabulary. `context_parallel` shares a sequence over cp. `experts` routes tokens over ep, and
`stacked_experts` shards transformers' own mixtures of experts with it.
"""
