"""The routes of the OpenAI application."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from raypar.errors import UsageError
from raypar.llm.model_tasks import ModelTask, task_of
from raypar.llm.text_encoder import TextEncoder
from raypar.llm.tokenization import required
from raypar.serve.host import Host
from raypar.serve.openai.adapter_store import ServedAdapters
from raypar.serve.openai.api_key import key_for
from raypar.serve.openai.arguments import Arguments
from raypar.serve.openai.choices import Choice
from raypar.serve.openai.completions import CompletionResponse
from raypar.serve.openai.encoder_routes import Aside, EncoderRoutes
from raypar.serve.openai.model_worker import WORKER, ModelWorker
from raypar.serve.openai.protocol import ChatCompletionRequest, CompletionRequest
from raypar.serve.openai.tokenization import ServedTokenizer
from raypar.serve.openai.weight_update import load_newest
from raypar.serve.replica import Replica
from raypar.serve.runner import listening_host
from raypar.serve.web import MOST_BODY_BYTES, Refusal, error_response, queue_full, read_body

if TYPE_CHECKING:
    from raypar.llm.llm import LLM
    from raypar.nn.inference.adapter_mix import Adapter

LARGE_BYTES = 32 << 10

IMAGE_BODY_BYTES = 20 << 20


def describe_model(name: str, revision: str | None) -> tuple[Any, Any, ModelTask]:
    """Return a model's config, its tokenizer and its task."""
    config, task = task_of(name, revision)
    import transformers

    if (
        config.is_encoder_decoder
        and getattr(getattr(transformers, task.kind), "main_input_name", "input_ids") != "input_ids"
    ):
        raise UsageError(
            f"{name} takes no text, so OpenAI's routes do not fit it. Serve it with @raypar.serve.deployment."
        )
    try:
        return config, transformers.AutoTokenizer.from_pretrained(config.name_or_path, revision=revision), task
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load the model {name!r}: {error}") from None


class OpenAIServer(Replica):
    """One Serve replica of the application: it checks the key, reads the request, and gives it to the running batch."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._name = arguments.served_name or arguments.model
        self._since = int(time.time())
        self._key = key_for(arguments, listening_host())
        self._config, self._tokenizer, task = describe_model(arguments.model, arguments.revision)
        most = arguments.max_context or 2**62
        options = (arguments.model, arguments.dtype, arguments.revision, task, self._name)
        self._host = Host(self._blueprint, ModelWorker, options, {})
        self._host.world.publish(WORKER, self._host.handle)
        load_newest(self._host.world, app := serve.get_replica_context().app_name)
        self._large_requests = ThreadPoolExecutor(1)
        self._routes: dict[str, Any]
        self._adapters = ServedAdapters(app)
        self._room = arguments.max_batch_size * self._blueprint.layout.dp + arguments.max_queued
        takes_images = hasattr(self._config, "vision_config")
        self._most_bytes = arguments.max_body_bytes or (IMAGE_BODY_BYTES if takes_images else MOST_BODY_BYTES)
        if task.name == "generate":
            self._llm = self._start_llm()
            facts = self._llm._facts._replace(capacity=min(most, self._llm._facts.capacity))
            self._language = ServedTokenizer(self._name, required(self._llm._text), self._config, facts)
            self._choices: list[Choice] = []
            self._routes = {
                "/v1/completions": (CompletionRequest, self._complete),
                "/v1/chat/completions": (ChatCompletionRequest, self._complete),
            }
        else:
            encoder = TextEncoder(self._config, self._tokenizer, task, self._host.handle.device()[0], most)
            routes = EncoderRoutes(self._host, encoder, arguments.max_batch_size * self._blueprint.layout.dp).routes
            self._routes = {
                path: (schema, functools.partial(self._encode, answer)) for path, (schema, answer) in routes.items()
            }

    def _start_llm(self) -> LLM:
        from raypar.llm.llm import LLM  # It imports torch, which other deployments' replicas do without.

        arguments = self._arguments
        llm = LLM(
            self._host.handle,
            version="version_name",
            tokenizer=self._tokenizer,
            cache_bytes=arguments.cache_bytes,
            max_batch_size=arguments.max_batch_size,
            speculate=arguments.speculate,
            draft=arguments.draft,
        )
        llm._batch.on_error = self._host.noted
        for name, folder in arguments.adapters.items():
            if name == self._name:
                raise UsageError(f"An adapter cannot have the model's own name, {name!r}. Choose another.")
            llm.load_adapter(name, folder)
        self._adapters.held = llm._batch.adapters
        return llm

    async def __call__(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except Exception as error:
            return error_response(error)

    async def _route(self, request: Request) -> Response:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._key and not (
            hmac.compare_digest(key.strip().encode("latin-1"), self._key.encode()) and scheme.lower() == "bearer"
        ):
            raise Refusal(401, "Send this server's API key, as 'Authorization: Bearer KEY'.", code="invalid_api_key")
        path = request.scope["path"].removeprefix(request.scope.get("root_path", "")).rstrip("/")
        lists = f"{path}/".startswith("/v1/models/")
        if not lists and path not in self._routes:
            raise Refusal(
                404,
                f"There is no such route. This model has /v1/models, {', '.join(self._routes)}.",
                code="unknown_url",
            )
        if request.method != (wanted := "GET" if lists else "POST"):
            raise Refusal(405, f"This route takes {wanted}, not {request.method}.")
        if lists:
            return JSONResponse(await self._models(path.removeprefix("/v1/models/") if path != "/v1/models" else None))
        schema, answer = self._routes[path]
        raw = await read_body(request, self._most_bytes)
        # Large requests take turns on one thread, so that they cannot fill the pool that all others need.
        pool = self._large_requests if len(raw) > LARGE_BYTES else None
        aside = functools.partial(asyncio.get_running_loop().run_in_executor, pool)
        body = await aside(schema.read, raw) if pool else schema.read(raw)
        response: Response = await answer(body, path, aside)
        return response

    async def _complete(self, request: ChatCompletionRequest | CompletionRequest, path: str, aside: Aside) -> Response:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._host.request(path))
            adapter, loop = await self._adapter_for(request.model), asyncio.get_running_loop()
            answer = await aside(
                CompletionResponse, request, self._language, adapter, self._room, loop, self._host.meters
            )
            stack.callback(answer.abandon)
            self._choices = [choice for choice in self._choices if choice.wanted]
            if len(self._choices) + len(answer.choices) > self._room:
                raise queue_full()
            self._choices += answer.choices
            self._llm._batch.add(answer.choices)
            self._host.meters.tokens["prompt"] += answer.prompt_tokens
            if not request.stream:
                return JSONResponse(await answer.whole())
            await answer.begun()
            return _EventStream(answer, stack.pop_all())

    async def _encode(self, answer: Any, request: Any, path: str, aside: Aside) -> Response:
        await self._adapter_for(request.model)
        if self._host.meters.requests >= self._room:
            raise queue_full()
        async with self._host.request(path):
            return JSONResponse({"model": self._name} | await answer(request, aside))

    async def _models(self, name: str | None) -> dict[str, Any]:
        """Describe the model or adapter of this name, or with None all of them."""

        def card(own: str) -> dict[str, Any]:
            parent = {} if own == self._name else {"parent": self._name}
            return {"id": own, "object": "model", "created": self._since, "owned_by": "raypar", **parent}

        if name is None:
            await self._adapters.refresh()
            return {"object": "list", "data": list(map(card, dict.fromkeys([self._name, *self._adapters.held])))}
        await self._adapter_for(name)
        return card(name)

    async def _adapter_for(self, name: str | None) -> Adapter | None:
        """Return the adapter that a request's `model` names, or None for the model itself."""
        if name is None or name == self._name:
            return None
        await self._adapters.refresh()
        if name not in self._adapters.held:
            told = f"There is no model {name!r:.200}. This server has {self._name!r}, and the adapters in /v1/models."
            raise Refusal(404, told, "model", "model_not_found")
        return self._adapters.held[name]


class _EventStream(StreamingResponse):
    """A streamed response. However it ends, its request leaves the batch."""

    def __init__(self, answer: CompletionResponse, cleanup: contextlib.AsyncExitStack) -> None:
        super().__init__(answer.events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._answer = answer
        self._cleanup = cleanup

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        with contextlib.suppress(Exception):
            async with self._cleanup:
                await self.stream_response(send)  # Serve cancels this when the client goes.
                if self._answer.error:
                    raise self._answer.error  # For the meters: the client has been told.
