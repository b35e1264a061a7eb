"""The routes of a model that does not generate: embeddings, reranking and classifying."""

from __future__ import annotations

import asyncio
import base64
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from raypar.errors import RayparError
from raypar.llm.errors import BadRequest
from raypar.llm.text_encoder import TextEncoder, TokenizedText, Vectors
from raypar.serve.batcher import Batcher, BatchLimits
from raypar.serve.host import Host
from raypar.serve.openai.protocol import ClassificationRequest, EmbeddingRequest, RerankRequest
from raypar.serve.web import Refusal

Aside = Callable[..., Awaitable[Any]]  # Calls a function on another thread.


class EncoderRoutes:
    """Answers requests with the fields of their bodies. The texts of all that are waiting are batched together, by tokens."""

    def __init__(self, host: Host, encoder: TextEncoder, most_requests: int) -> None:
        self._host = host
        self._encoder = encoder
        self._batcher = Batcher(lambda rows: asyncio.to_thread(self._run, rows), BatchLimits(most_requests, 0))
        self.routes: dict[str, Any] = {"/v1/embeddings": (EmbeddingRequest, self._embed)}
        if encoder.task.name == "classify":
            self.routes = {"/classify": (ClassificationRequest, self._classify)}
            self.routes |= {"/v1/rerank": (RerankRequest, self._rerank)} if encoder.config.num_labels == 1 else {}

    async def _embed(self, request: EmbeddingRequest, aside: Aside) -> dict[str, Any]:
        given: Any = request.input
        given = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if isinstance(given[0], str):
            rows = await aside(self._encoder.embedding_rows, given, request.prompt_name)
        else:
            rows = self._within_limits(list(map(TokenizedText, given)))
            if not all(0 <= min(row.ids) <= max(row.ids) < self._encoder.config.vocab_size for row in rows):
                raise Refusal(400, f"A token id is from 0 to {self._encoder.config.vocab_size - 1}.", "input")
        results, usage = await self._results(rows)
        vectors = self._encoder.shortened(results, request.dimensions)
        if request.encoding_format == "base64":
            shown = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        else:
            shown = vectors.tolist()
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(shown)]
        return {"object": "list", "data": data, "usage": usage}

    async def _rerank(self, request: RerankRequest, aside: Aside) -> dict[str, Any]:
        texts = [document if isinstance(document, str) else document.text for document in request.documents]
        logits, usage = await self._results(await aside(self._encoder.pair_rows, request.query, texts))
        scores = self._encoder.scores(logits)
        results = [
            {"index": at, "relevance_score": scores[at]}
            | ({"document": {"text": texts[at]}} if request.return_documents else {})
            for at in sorted(range(len(texts)), key=lambda at: -scores[at])[: request.top_n or None]
        ]
        return {"results": results, "usage": usage}

    async def _classify(self, request: ClassificationRequest, aside: Aside) -> dict[str, Any]:
        import torch

        texts, config = [request.input] if isinstance(request.input, str) else request.input, self._encoder.config
        rows = await aside(lambda: self._encoder.rows(texts, truncates=False))
        results, usage = await self._results(self._within_limits(rows))
        values = torch.tensor(results)
        if config.problem_type != "regression":
            is_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
            values = values.sigmoid() if is_independent else values.softmax(1)
        data = []
        for index, row in enumerate(values.tolist()):
            scores = {config.id2label[at]: value for at, value in enumerate(row)}
            data.append({"index": index, "label": max(scores, key=scores.__getitem__), "scores": scores})
        return {"object": "list", "data": data, "usage": usage}

    def _within_limits(self, rows: list[TokenizedText]) -> list[TokenizedText]:
        for index, row in enumerate(rows):
            if not 0 < len(row.ids) <= (most := self._encoder.most_tokens):
                told = f"Input {index} has {len(row.ids):,} tokens, but this model takes 1 to {most:,}."
                raise Refusal(400, told, "input", "context_length_exceeded")
        return rows

    async def _results(self, rows: list[TokenizedText]) -> tuple[Vectors, dict[str, int]]:
        count = sum(len(row.ids) for row in rows)
        self._host.meters.tokens["prompt"] += count
        return await self._batcher({"rows": rows}), {"prompt_tokens": count, "total_tokens": count}

    def _run(self, requests: list[list[TokenizedText]]) -> list[Vectors]:
        rows = list(itertools.chain.from_iterable(requests))
        try:
            results = self._encoder.run(rows, self._host.handle.encode, self._host.world.layout.dp)
        except BadRequest:
            raise
        except RayparError as error:
            raise self._host.noted(error) from error.__cause__
        return np.split(results, np.cumsum(list(map(len, requests)))[:-1])
