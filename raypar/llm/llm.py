"""Generating from the caller's side: texts and chats in, whole answers out."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from raypar.comm.records import digest
from raypar.errors import UsageError, did_you_mean
from raypar.llm.adapter_sources import read_adapter
from raypar.llm.encoder_worker import EncoderWorker
from raypar.llm.engine_worker import EngineWorker, LastingEngineWorker, LoadedModel
from raypar.llm.errors import BadRequest
from raypar.llm.model_tasks import task_of
from raypar.llm.request_options import RequestOptions, plain
from raypar.llm.running_batch import RunningBatch
from raypar.llm.text_encoder import TextEncoder, TokenizedText
from raypar.llm.tokenization import ModelTokenizer, image_processor, required
from raypar.llm.turns import ModelFacts
from raypar.nn.inference.adapter_mix import Adapter
from raypar.nn.inference.engine import Answer
from raypar.protocol.registry import SpawnKind
from raypar.storage.downloads import local_copy
from raypar.util.extras import require_extra
from raypar.world.handle import Handle
from raypar.world.world import World, world_of

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]


class LLM:
    """Generates with a language model on a world's ranks. Requests from any thread or task join its running batches.

    A model of sentence-transformers has `embed` instead, and a cross-encoder `rerank`. A pickled copy uses the same ranks.

    Args:
        source: A world, to load the model `name` in. Or an object from `world.spawn`, such as a trainer, to generate
            with its model between its calls.
        name: A name on the Hugging Face hub, a folder on every node, or the URL of an export.
        attribute: The spawned object's attribute that has the model.
        version: The spawned object's attribute that names its weights, such as its count of steps. Without it,
            `Answer.versions` counts from 0 how often the engine has found other weights.
        tokenizer: A tokenizer or its name, or a processor for images and text. By default that of the model, if it has one.
        dtype: For `name`. auto is float32 on CPUs, and else the model's.
        revision: For `name`: a branch, tag or commit on the hub.
        cache_bytes: As for `nn.Engine`.
        max_batch_size: The most requests that a dp replica is given at a time. The others wait here.
        speculate: Guess tokens from each request's own text, where that pays. The answers are the same.
        draft: The name of a smaller model with the same tokenizer, which guesses them instead.
    """

    def __init__(
        self,
        source: World | Handle,
        name: str | os.PathLike[str] | None = None,
        *,
        attribute: str = "model",
        version: str | None = None,
        tokenizer: Any = None,
        dtype: Any = "auto",
        revision: str | None = None,
        cache_bytes: int | None = None,
        max_batch_size: int = 256,
        speculate: bool = True,
        draft: str | os.PathLike[str] | None = None,
    ) -> None:
        require_extra("models")
        if not isinstance(max_batch_size, int) or max_batch_size < 1:
            raise UsageError(f"max_batch_size must be a whole number above 0, not {max_batch_size!r}.")
        self._encoder: TextEncoder | None = None
        if isinstance(source, World) and name is not None:
            config, task = task_of(name := _on_any_node(name), revision)
            if task.name != "generate":
                self._worker = source.spawn(EncoderWorker, name, dtype, revision, task)
                tokenizer = _loaded_tokenizer(tokenizer or name, None if tokenizer else revision)
                self._encoder = TextEncoder(config, tokenizer, task, self._worker.device()[0])
                return
            source = source.spawn(LoadedModel, name, dtype, revision, task.kind)
        elif not isinstance(source, Handle) or (name, dtype, revision) != (None, "auto", None):
            raise UsageError(
                "LLM takes a world and a model's name; or else a handle from world.spawn, with no name, dtype or revision."
            )
        options = attribute, version, cache_bytes, speculate, draft and _on_any_node(draft)
        lasts = source._raypar_kind in (SpawnKind.STATEFUL, SpawnKind.REBUILT)
        self._worker = world_of(source).spawn(LastingEngineWorker if lasts else EngineWorker, source, *options)
        self._facts: ModelFacts = min(self._worker.facts(), key=lambda facts: facts.capacity)
        self._batch = RunningBatch(self._worker, max_batch_size)
        self._text = _tokenizer_for(self._facts, tokenizer, revision)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer of transformers that it uses."""
        return (self._encoder or required(self._text)).tokenizer

    @property
    def adapters(self) -> list[str]:
        """The names of the adapters that are loaded."""
        return list(self._batch.adapters)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        max_new_tokens: int | Sequence[int | None] | None = None,
        adapter: str | Sequence[str | None] | None = None,
        seed: int | Sequence[int] | None = None,
        **options: Any,
    ) -> list[Answer]:
        """Return an answer for each prompt, in order. If one fails, the others are cancelled.

        It takes the options of `generate_async`. `max_new_tokens`, `adapter` and `seed` may be lists, with a value for
        each prompt. With one `seed`, the first prompt has that, and each other one a seed made from it and its place. So
        equal prompts get different answers.
        """
        if isinstance(prompts, Mapping):
            raise UsageError("generate takes a list of prompts. Of a tokenizer's result, pass its input_ids.")
        given = [prompts] if isinstance(prompts, str) else list(plain(prompts))
        first = given[0] if given else None
        if isinstance(first, int) or (isinstance(first, Mapping) and "role" in first):  # It is one prompt.
            given = [given]
        if isinstance(seed := plain(seed), int):
            seed = [digest(f"{seed} {at}") if at else seed for at in range(len(given))]
        values = {"max_new_tokens": max_new_tokens, "seed": seed, "adapter": adapter}
        lists = [_for_each(value, len(given), name) for name, value in values.items()]
        if unknown := sorted(options.keys() - (known := _options_of_generate())):
            raise UsageError(f"There is no option {unknown[0]!r}.{did_you_mean(unknown[0], known)}")
        shared, requests = RequestOptions(self._facts, self._text, **options), []
        for at, (prompt, most, own_seed, name) in enumerate(zip(given, *lists, strict=True)):
            try:
                requests.append(shared.request(prompt, most, own_seed, self._adapter(name)))
            except BadRequest as error:
                raise UsageError(f"Prompt {at}: {error}") from None
        futures = [request.future for request in requests]
        try:
            self._batch.add(requests)
            for future in concurrent.futures.as_completed(futures):  # The batch's calls watch for the world's failures.
                if isinstance(failure := future.exception(), BadRequest):
                    raise UsageError(f"Prompt {futures.index(future)}: {failure}")
                future.result()
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    async def generate_async(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        json_schema: Any = None,
        adapter: str | None = None,
        seed: int | None = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        stop_tokens: Iterable[int] | None = None,
        top_logprobs: int = 0,
    ) -> Answer:
        """Return the answer to one prompt. Cancelling this ends the request, and frees its pages.

        The options from `temperature` on are those of `nn.Engine.add`. Where one is None, the model's
        `generation_config` gives it. If that does not, tokens are sampled at a temperature of 1, from all.

        Args:
            prompt: A text; a chat, as a list of messages that may have images; token ids; or what a processor has made
                of one sample, such as Whisper's of a sound.
            max_new_tokens: By default that of the `generation_config`, or else what the context and the cache have room for.
            stop: The answer ends once its text has one of these. Its `text` leaves that out, and its `tokens` keep it.
            json_schema: The answer is JSON of this schema, or of this pydantic class, unless its limit cuts it short.
            adapter: The name of one from `load_adapter`.
            seed: With it, the answer does not depend on the layout, nor on the other requests.
            tools: For the chat template, as transformers takes them.
            chat_template_kwargs: Its other variables, such as `enable_thinking`.
        """
        options = {name: value for name, value in locals().items() if name not in ("self", "prompt")}
        own = options.pop("max_new_tokens"), options.pop("seed"), self._adapter(options.pop("adapter"))
        request = await asyncio.to_thread(
            lambda: RequestOptions(self._facts, self._text, **options).request(prompt, *own)
        )
        self._batch.add([request])
        return await asyncio.wrap_future(request.future)

    def embed(
        self, texts: str | Iterable[str], *, prompt_name: str | None = None, dimensions: int | None = None
    ) -> Any:
        """Return a float32 array with a vector for each text, as sentence-transformers' `encode` does.

        A text is cut to the model's `max_seq_length`. One text by itself gives one vector.

        Args:
            prompt_name: Which of the model's own prompts goes before each text, such as "query".
            dimensions: Keep only the first so many, for a model that was trained for that. As in OpenAI's API, vectors of
                length 1 are then scaled to that again.
        """
        encoder = self._encoder_for("embed")
        rows = encoder.embedding_rows([texts] if isinstance(texts, str) else list(plain(texts)), prompt_name)
        vectors = encoder.shortened(self._encoded(encoder, rows), dimensions)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Iterable[str]) -> list[float]:
        """Return a cross-encoder's score for each document, in their order. The higher, the better it fits the query."""
        encoder = self._encoder_for("classify")
        rows = encoder.pair_rows(query, [documents] if isinstance(documents, str) else list(plain(documents)))
        return encoder.scores(self._encoded(encoder, rows))

    def load_adapter(self, name: str, source: str | os.PathLike[str] | Handle, attribute: str = "model") -> None:
        """Load a LoRA adapter for the requests that name it, or replace the one of that name.

        Requests that have been made go on with the old one.

        Args:
            source: A folder in PEFT's format, on this machine; or a spawned object in any world, whose model's active
                adapter is copied as it is now.
            attribute: That object's attribute that has the model.
        """
        adapter = read_adapter(source, attribute)
        if not isinstance(name, str) or not name:
            raise UsageError(f"An adapter's name is a text, not {name!r}.")
        self._worker.require_fit(adapter.shapes)
        self._batch.adapters[name] = adapter

    def drop_adapter(self, name: str) -> None:
        """Forget an adapter. Requests that have been made go on with it."""
        self._adapter(name)
        del self._batch.adapters[name]

    def compile(self) -> bool:
        """As `nn.Engine.compile`, also for the adapters that are loaded. Requests wait until it returns."""
        return all(self._worker.compile(list(self._batch.adapters.values())))

    def sleep(self) -> None:
        """Give the cache's memory back, as before a step of training. The next turn of generation takes it again."""
        self._worker.sleep()

    def __repr__(self) -> str:
        name = self._encoder.config.name_or_path if self._encoder else self._facts.name
        return f"<LLM {name!r} on the ranks of {self._worker._raypar_object.shape_now().text}>"

    def __getattr__(self, name: str) -> Any:
        if name in ("_facts", "_batch", "_text") and vars(self).get("_encoder"):
            raise UsageError(f"{self!r} does not generate. Use its embed or its rerank.")
        raise AttributeError(f"An LLM has no {name!r}.{did_you_mean(name, dir(self))}")

    def _encoder_for(self, task: str) -> TextEncoder:
        if self._encoder is None or self._encoder.task.name != task:
            needed = (
                "sentence-transformers' modules.json, which says how to pool" if task == "embed" else "a cross-encoder"
            )
            raise UsageError(f"{self!r} cannot do this. It needs {needed}.")
        return self._encoder

    def _encoded(self, encoder: TextEncoder, rows: Sequence[TokenizedText]) -> Any:
        return encoder.run(rows, self._worker.encode, self._worker._raypar_object.shape_now().layout.dp)

    def _adapter(self, name: str | None) -> Adapter | None:
        if name is None:
            return None
        if (adapter := self._batch.adapters.get(name)) is None:
            raise BadRequest(
                f"No adapter is named {name!r}.{did_you_mean(str(name), self.adapters)} Load it with load_adapter."
            )
        return adapter


def _tokenizer_for(facts: ModelFacts, given: Any, revision: str | None) -> ModelTokenizer | None:
    """Return the tokenizer that was asked for, or else the model's if it has one."""
    try:
        tokenizer = _loaded_tokenizer(given or facts.name, None if given else revision)
    except UsageError:
        if given is None:
            return None
        raise
    processor = tokenizer if hasattr(tokenizer, "image_processor") else None
    if processor is not None:
        tokenizer = processor.tokenizer
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one of a folder with none.
        return None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(f"LLM needs a tokenizer of the tokenizers library, not a {type(tokenizer).__name__}.")
    if processor is None and facts.takes_images:
        processor = image_processor(facts.name, revision)
    return ModelTokenizer(facts.name, tokenizer, facts.vocabulary, facts.end_tokens, processor)


def _loaded_tokenizer(given: Any, revision: str | None) -> Any:
    import transformers

    if not isinstance(given, str | os.PathLike):
        return given
    try:
        return transformers.AutoTokenizer.from_pretrained(local_copy(given), revision=revision)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load the tokenizer {given!r}: {error}") from None


@functools.cache
def _options_of_generate() -> set[str]:
    return inspect.signature(LLM.generate_async).parameters.keys() - {"self", "prompt"}


def _for_each(value: Any, count: int, name: str) -> Sequence[Any]:
    if not isinstance(values := plain(value), Sequence) or isinstance(values, str):
        return [values] * count
    if len(values) != count:
        raise UsageError(f"{name} has {len(values)} values, for {count} prompts.")
    return values


def _on_any_node(name: str | os.PathLike[str]) -> str:
    return os.path.abspath(name) if os.path.isdir(name) else os.fspath(name)
