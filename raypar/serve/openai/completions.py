"""One request for completions, and its answer in OpenAI's shapes."""

from __future__ import annotations

import asyncio
import functools
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any

from raypar.llm.detokenizer import Detokenizer
from raypar.llm.grammars import JsonForm, grammar_of
from raypar.serve.meters import Meters
from raypar.serve.openai import tool_parsers
from raypar.serve.openai.choices import Choice, ChoiceDelta, GrammarGuide, TokenizedPrompt
from raypar.serve.openai.logprobs import LogprobsFormatter
from raypar.serve.openai.protocol import ChatCompletionRequest, CompletionRequest
from raypar.serve.openai.tokenization import ServedTokenizer
from raypar.serve.web import Refusal, error_fields

if TYPE_CHECKING:
    from raypar.nn.inference.adapter_mix import Adapter

COMPLETION_TOKENS = 16  # OpenAI's default. A chat's is the rest of the context.


class CompletionResponse:
    """Makes the choices of one request, and turns what they send into a JSON body or into server-sent events."""

    def __init__(
        self,
        request: ChatCompletionRequest | CompletionRequest,
        model: ServedTokenizer,
        adapter: Adapter | None,
        room: int,
        loop: asyncio.AbstractEventLoop,
        meters: Meters,
    ) -> None:
        """This tokenizes and compiles, so it is called off the event `loop`. The server has `room` for so many choices."""
        self._request = request
        self._model = model
        self._meters = meters
        self._is_chat = isinstance(request, ChatCompletionRequest)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
        }
        self._pieces: asyncio.Queue[ChoiceDelta | Exception] = asyncio.Queue()
        self._first: list[ChoiceDelta] = []
        self.error: Exception | None = None
        grammar = self._grammar()  # First, so that a schema past the limits is refused at once.
        text, tokens, inputs = (
            model.chat_prompt(request) if isinstance(request, ChatCompletionRequest) else ("", [], None)
        )
        given = [tokens] if isinstance(request, ChatCompletionRequest) else request.prompts
        if (count := len(given) * request.n) > room:
            raise Refusal(400, f"This asks for {count:,} choices, and the server holds {room} at a time.", "n")
        if wrong := [token for token in request.sampling()["logit_bias"] if token >= model.vocabulary]:
            raise Refusal(400, f"There is no token {wrong[0]}. The last is {model.vocabulary - 1}.", "logit_bias")
        prompts = [self._prompt(prompt)._replace(inputs=inputs) for prompt in given]
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        seed = secrets.randbits(63) if request.seed is None else request.seed
        guide = grammar and GrammarGuide(model.matcher(*grammar[:2]), grammar[2])
        self.choices = [
            Choice(
                index,
                request,
                prompts[index // request.n],
                seed + index,
                adapter,
                model,
                self._reader(text),
                guide,
                functools.partial(loop.call_soon_threadsafe, self._receive),  # type: ignore[arg-type]
            )
            for index in range(count)
        ]
        self._logprobs = LogprobsFormatter(model) if request.top is not None and model.tokens else None
        self._calls = [0] * count  # How many each choice has streamed.

    def abandon(self) -> None:
        """Tell the batch that the client has gone."""
        for choice in self.choices:
            choice.wanted = False

    async def begun(self) -> None:
        """Wait for the first token. Until then a failure can still have its own status."""
        self._first.append(await self._next())

    async def whole(self) -> dict[str, Any]:
        """Wait for all choices, and return the body of an answer that is not streamed."""
        pieces = [delta async for delta in self._all()]
        by_choice: list[list[ChoiceDelta]] = [[] for _ in self.choices]
        for piece in pieces:
            by_choice[piece.choice].append(piece)

        def choices() -> list[dict[str, Any]]:
            return [self._choice(_joined(deltas), "message", True) for deltas in by_choice]

        version = ",".join(dict.fromkeys(delta.version for delta in pieces))
        found = await asyncio.to_thread(choices) if self._logprobs else choices()
        return self._body("chat.completion", found, version, usage=self._usage())

    async def events(self) -> AsyncIterator[str]:
        """Yield the server-sent events of a streamed answer."""
        counted = self._request.stream_options.include_usage
        begun = set()
        try:
            async for piece in self._all():
                if any(piece.said) or piece.finish_reason or piece.choice not in begun or self._logprobs:
                    choice = self._choice(piece, "delta", piece.choice not in begun)
                    more = {"usage": None} if counted else {}
                    yield _event(self._body("chat.completion.chunk", [choice], piece.version, **more))
                    begun.add(piece.choice)
            if counted:
                yield _event(self._body("chat.completion.chunk", [], piece.version, usage=self._usage()))
        except Exception as error:
            self.error = error
            yield _event(error_fields(error)[1])
        yield "data: [DONE]\n\n"

    def _prompt(self, given: str | list[int]) -> TokenizedPrompt:
        request = self._request
        model = self._model
        field = "messages" if self._is_chat else "prompt"
        tokens, offsets = model.encode(given) if isinstance(given, str) else (given, [])
        if not tokens or min(tokens) < 0 or max(tokens) >= model.vocabulary:
            raise Refusal(400, f"A prompt needs at least one token, each from 0 to {model.vocabulary - 1}.", field)
        asked = request.max_completion_tokens or request.max_tokens
        room = model.facts.room_after(len(tokens)) if len(tokens) < model.context else 0
        if (asked or 1) > room:
            told = f"The prompt has {len(tokens):,} tokens and its answer needs {asked or 1:,} more"
            raise Refusal(
                400, f"{told}, but this model's context is {model.context:,}.", field, "context_length_exceeded"
            )
        echo = None
        if isinstance(request, CompletionRequest) and request.echo and model.facts.decoder_start:
            raise Refusal(400, "An encoder-decoder's answer does not go on from its prompt, so it has no echo.", "echo")
        if isinstance(request, CompletionRequest) and request.echo:
            echo, offsets = (given, offsets) if isinstance(given, str) else _decoded(given, model)
        elif asked == 0:
            raise Refusal(400, "max_tokens: Input should be greater than 0, unless echo is on.", "max_tokens")
        default = room if self._is_chat else min(room, COMPLETION_TOKENS)
        return TokenizedPrompt(tokens, echo, offsets, default if asked is None else asked)

    def _grammar(self) -> tuple[str, str, str | None] | None:
        """Return the answer's grammar, the field that asks for it, and the text after which it holds, if any."""
        request = self._request
        if isinstance(request, ChatCompletionRequest) and request.must_call_tools:
            return grammar_of(list(map(tool_parsers.form_of, request.allowed_functions())), "tools"), "tools", None
        if isinstance(request, ChatCompletionRequest) and request.may_call_tools:
            if request.response_format is not None:
                told = 'A response_format leaves no way to call a tool. Leave one out, or set tool_choice to "none".'
                raise Refusal(400, told, "response_format")
            forms = tool_parsers.tagged_forms(request, self._model)
            return (
                (grammar_of(forms, "tools", may_start_with_space=True), "tools", tool_parsers.CALL_TAG)
                if forms
                else None
            )
        if request.response_format is None:
            return None
        return (
            grammar_of([JsonForm("", request.response_format.wanted(), "")], "response_format"),
            "response_format",
            None,
        )

    def _reader(self, prompt: str) -> tool_parsers.TextParser:
        """Choose the parser that finds calls and reasoning in the answer."""
        request = self._request
        if not isinstance(request, ChatCompletionRequest):
            return tool_parsers.TextParser()
        if request.must_call_tools:
            return tool_parsers.RequiredCallParser()
        is_parsed = request.may_call_tools or (
            request.response_format is None and tool_parsers.has_reasoning(self._model)
        )
        return tool_parsers.AutoCallParser(request, prompt, self._model) if is_parsed else tool_parsers.TextParser()

    def _receive(self, piece: ChoiceDelta | Exception) -> None:
        self._pieces.put_nowait(piece)
        if isinstance(piece, ChoiceDelta):
            self._meters.tokens["generated"] += piece.made

    async def _next(self) -> ChoiceDelta:
        piece = self._first.pop() if self._first else await self._pieces.get()
        if isinstance(piece, Exception):
            raise piece
        return piece

    async def _all(self) -> AsyncIterator[ChoiceDelta]:
        going = len(self.choices)
        while going:
            yield (piece := await self._next())
            going -= piece.finish_reason is not None

    def _choice(self, piece: ChoiceDelta, field: str, first: bool) -> dict[str, Any]:
        index, (content, reasoning, calls), scored, reason, *_ = piece
        logprobs = None
        if self._logprobs:
            logprobs = (self._logprobs.for_chat if self._is_chat else self._logprobs.for_completion)(scored)
        if field == "delta":
            calls = [{"index": at, **call} for at, call in enumerate(calls, self._calls[index])]
            self._calls[index] += len(calls)
        extras = {"role": first and "assistant", "reasoning_content": reasoning, "tool_calls": calls}
        message = {name: value for name, value in extras.items() if value} | {
            "content": content or (None if calls else "")
        }
        said = {field: message} if self._is_chat else {"text": content}
        return {"index": index, **said, "logprobs": logprobs, "finish_reason": reason}

    def _body(self, chat_kind: str, choices: list[dict[str, Any]], version: str, **more: Any) -> dict[str, Any]:
        kind = chat_kind if self._is_chat else "text_completion"
        about = {"object": kind, "model": self._request.model, "system_fingerprint": version}
        return {**self._head, **about, "choices": choices, **more}

    def _usage(self) -> dict[str, int]:
        read = self.prompt_tokens
        made = sum(len(choice.tokens) for choice in self.choices)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def _decoded(tokens: list[int], model: ServedTokenizer) -> tuple[str, list[int]]:
    """Return the text of the tokens, and where each starts in it."""
    text = Detokenizer(model.decoder(model.special), (), (), model.byte_tokens)
    offsets, pieces = [], []
    for token in tokens:
        offsets.append(text.length)
        pieces.append(text.add(token))
    return "".join(pieces) + text.finish(), offsets


def _joined(pieces: Sequence[ChoiceDelta]) -> ChoiceDelta:
    contents, reasonings, calls = zip(*(delta.said for delta in pieces), strict=True)
    said = tool_parsers.ParsedText(
        "".join(contents), "".join(reasonings), [call for delta_calls in calls for call in delta_calls]
    )
    return pieces[-1]._replace(said=said, scored=[scored for delta in pieces for scored in delta.scored])


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
