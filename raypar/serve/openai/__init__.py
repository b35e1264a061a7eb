"""The ready-made application of `raypar serve`: a language model behind OpenAI's routes.

Follow a request: `server` routes it, `protocol` validates it, `tokenization` makes its prompt, and `completions` makes its
`choices`. Those join the `running_batch`, which steps the `model_worker` on the ranks. Their tokens come back through the
`detokenizer` and the `tool_parsers`. `builder` makes the application, and the `weight_` files give it new weights.
"""
