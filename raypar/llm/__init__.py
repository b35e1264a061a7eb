"""`raypar.LLM`, the caller's side of the engine. `raypar serve` stands on it.

Start with `llm`. `request_options` turns a prompt into tokens with `tokenization` and `images`, and makes a `completion` of
it, which joins the `running_batch`. That chooses a dp replica by `routing`, and gives turns to the `engine_worker` on the
ranks. Tokens come back through the `detokenizer`. `grammars` enforces schemas, and `adapter_sources` reads LoRA adapters.
If `model_tasks` finds that a model embeds or classifies, `text_encoder` sends batches to the `encoder_worker` instead.
"""
