"""Layers and losses that are sharded over tp, cp and ep.

Start with `linear`: the column, row and embedding layers, on the base class in `sharded`. `loss` is cross-entropy over
a sharded vocabulary, and `chunked_head` the same without whole logits. `context_parallel` shares a sequence over cp, and
`causal_attention` needs no whole mask. `experts` routes tokens over ep, and `stacked_experts` shards transformers' own
mixtures of experts with it.
"""
