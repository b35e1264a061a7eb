"""Generating tokens, with continuous batching over a paged key-value cache.

Start with `engine`. In each step its `scheduler` picks the tokens to read and their `pages` in the `kv_cache`; the
`model_runner` runs them through the stages, with `paged_attention`; and the `sampler` draws the next tokens.
`generation` has `generate` and `rollout` on top of the engine.
"""
