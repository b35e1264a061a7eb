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
from raypar.llm.engine_worker import EngineWorker, LastingEngineWorker, LoadedModel
from raypar.llm.errors import BadRequest
from raypar.llm.request_options import RequestOptions, plain
from raypar.llm.running_batch import RunningBatch
from raypar.llm.tokenization import ModelTokenizer, required
from raypar.llm.turns import ModelFacts
from raypar.nn.inference.adapter_mix import Adapter
from raypar.nn.inference.engine import Answer
from raypar.protocol.registry import SpawnKind
from raypar.util.extras import require_extra
from raypar.world.handle import Handle
from raypar.world.world import World, world_of

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class LLM:
    """Generates with a language model on a world's ranks. Requests from any thread or task join its running batches.

    Args:
        source: A world, to load the model `name` in. Or an object from `world.spawn`, such as a trainer, to generate
            with its model between its calls.
        name: A name on the Hugging Face hub, or a folder on every node.
        attribute: The spawned object's attribute that has the model.
        version: The spawned object's attribute that names its weights, such as its count of steps. Without it,
            `Answer.versions` counts from 0 how often the engine has found other weights.
        tokenizer: A tokenizer or its name. By default that of the model, if it has one.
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
        if isinstance(source, World) and name is not None:
            source = source.spawn(LoadedModel, _on_any_node(name), dtype, revision)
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
        return required(self._text).tokenizer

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
        if given and isinstance(given[0], Mapping | int):  # It is one chat, or one prompt's tokens.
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
            prompt: A text, a chat as a list of messages, or token ids.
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
        return f"<LLM {self._facts.name!r} on the ranks of {self._worker._raypar_object.shape_now().text}>"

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
    import transformers

    tokenizer = given
    if given is None or isinstance(given, str | os.PathLike):
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                given or facts.name, revision=None if given else revision
            )
        except (OSError, ValueError) as error:
            if given is None:
                return None
            raise UsageError(f"Cannot load the tokenizer {given!r}: {error}") from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one of a folder with none.
        return None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(f"LLM needs a tokenizer of the tokenizers library, not a {type(tokenizer).__name__}.")
    return ModelTokenizer(facts.name, tokenizer, facts.vocabulary, facts.end_tokens)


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
