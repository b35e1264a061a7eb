"""One request for completions, and its answer in OpenAI's shapes."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Callable, Collection
from typing import Any, NamedTuple

from raypar.serve.engine import Job
from raypar.serve.schemas import Chat, Generation
from raypar.serve.text import Text
from raypar.serve.web import Refusal, error_fields

COMPLETION_TOKENS = 16  # OpenAI's default. A chat's is the rest of the context.


class Language(NamedTuple):
    name: str
    context: int
    vocabulary: int
    end_tokens: Collection[int]
    decode: Callable[[list[int]], str]


class Piece(NamedTuple):
    choice: int
    text: str
    finish_reason: str | None


class Answer:
    def __init__(self, request: Generation, prompts: list[list[int]], model: Language) -> None:
        self._request = request
        self._model = model
        self._is_chat = isinstance(request, Chat)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
        }
        self._pieces: asyncio.Queue[Piece | Exception] = asyncio.Queue()
        self._first: list[Piece] = []
        self._made = 0
        self.prompt_tokens = sum(map(len, prompts))
        self.error: Exception | None = None
        seed = secrets.randbits(63) if request.seed is None else request.seed
        limited = [(prompt, self._limit(prompt)) for prompt in prompts]
        each_choice = [each for each in limited for _ in range(request.n)]
        self.jobs = [self._job(choice, *each, seed + choice) for choice, each in enumerate(each_choice)]

    def abandon(self) -> None:
        for job in self.jobs:
            job.wanted = False

    async def begun(self) -> None:
        """Wait for the first token. Until then a failure can still have its own status."""
        self._first.append(await self._next())

    async def whole(self) -> dict[str, Any]:
        texts = [""] * len(self.jobs)
        ends = {}
        async for choice, text, reason in self._all():
            texts[choice] = texts[choice] + text
            ends[choice] = reason
        choices = [
            self._choice(Piece(choice, text, ends[choice]), "message", True) for choice, text in enumerate(texts)
        ]
        return self._body("chat.completion", choices, usage=self._usage())

    async def events(self) -> AsyncIterator[str]:
        counted = self._request.stream_options.include_usage
        begun = set()
        try:
            async for piece in self._all():
                if piece.text or piece.finish_reason or piece.choice not in begun:
                    choice = self._choice(piece, "delta", piece.choice not in begun)
                    yield _event(self._body("chat.completion.chunk", [choice], **({"usage": None} if counted else {})))
                    begun.add(piece.choice)
            if counted:
                yield _event(self._body("chat.completion.chunk", [], usage=self._usage()))
        except Exception as error:
            self.error = error
            yield _event(error_fields(error)[1])
        yield "data: [DONE]\n\n"

    def _limit(self, prompt: list[int]) -> int:
        request = self._request
        model = self._model
        field = "messages" if self._is_chat else "prompt"
        if not prompt or min(prompt) < 0 or max(prompt) >= model.vocabulary:
            raise Refusal(400, f"A prompt needs at least one token, each from 0 to {model.vocabulary - 1}.", field)
        asked = request.max_completion_tokens or request.max_tokens
        room = model.context - len(prompt)
        if (asked or 1) > room:
            told = f"The prompt has {len(prompt):,} tokens and its answer needs {asked or 1:,} more"
            raise Refusal(
                400, f"{told}, but this model's context is {model.context:,}.", field, "context_length_exceeded"
            )
        return asked or (room if self._is_chat else min(room, COMPLETION_TOKENS))

    def _job(self, choice: int, prompt: list[int], most: int, seed: int) -> Job:
        request = self._request
        tokens = list(prompt)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        text = Text(self._model.decode, stops, () if self._is_chat else prompt)

        def take(token: int) -> bool:
            self._made += 1
            ended = token in self._model.end_tokens
            full = len(tokens) - len(prompt) >= most
            new = "" if ended else text.add(token)
            new += text.finish() if ended or full else ""
            reason = "stop" if ended or text.stopped else "length" if full else None
            self._pieces.put_nowait(Piece(choice, new, reason))
            return reason is None

        sampling = {"temperature": request.temperature, "top_p": request.top_p, "seed": seed}
        return Job(tokens, sampling, take, self._pieces.put_nowait)

    async def _next(self) -> Piece:
        piece = self._first.pop() if self._first else await self._pieces.get()
        if isinstance(piece, Exception):
            raise piece
        return piece

    async def _all(self) -> AsyncIterator[Piece]:
        going = len(self.jobs)
        while going:
            yield (piece := await self._next())
            going -= piece.finish_reason is not None

    def _choice(self, piece: Piece, field: str, first: bool) -> dict[str, Any]:
        message = {**({"role": "assistant"} if first else {}), "content": piece.text}
        said = {field: message} if self._is_chat else {"text": piece.text}
        return {"index": piece.choice, **said, "logprobs": None, "finish_reason": piece.finish_reason}

    def _body(self, chat_kind: str, choices: list[dict[str, Any]], **more: Any) -> dict[str, Any]:
        kind = chat_kind if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "model": self._model.name, "choices": choices, **more}

    def _usage(self) -> dict[str, int]:
        read = self.prompt_tokens
        made = self._made
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
