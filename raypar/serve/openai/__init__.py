"""The ready-made application of `raypar serve`: a language model behind OpenAI's routes.

Follow a request: `server` routes it, `protocol` validates it, `tokenization` makes its prompt, and `completions` makes its
`choices`. Those join the running batch of a `raypar.LLM` on the `model_worker`, and their text comes back through the
`tool_parsers`. `builder` makes the application, and the `weight_` files and `adapter_store` give it new weights.
"""
