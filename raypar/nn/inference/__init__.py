"""Generating tokens, with continuous batching over a paged key-value cache.

Start with `engine`. In each step its `scheduler` picks the tokens to read and their `pages` in the `kv_cache`; the
`model_runner` runs them through the stages, with `paged_attention`; and the `sampler` draws the next tokens.
`speculation` guesses tokens ahead, `adapter_mix` gives each request its adapter, and `kernels` compiles the `lean_layers`.
`generation` has `generate` and `rollout` on top of the engine.
"""
