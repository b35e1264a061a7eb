"""`raypar.LLM`, the caller's side of the engine. `raypar serve` stands on it.

Start with `llm`. It turns a prompt into tokens with `tokenization`, and makes a `completion` of it, which joins the
`running_batch`. That chooses a dp replica by `routing`, and gives turns to the `engine_worker` on the ranks. Tokens come
back through the `detokenizer`. `grammars` enforces schemas, and `adapter_sources` reads LoRA adapters.
"""
