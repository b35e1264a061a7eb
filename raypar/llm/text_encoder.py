"""The caller's side of embedding, reranking and classifying: texts become batches of about equally many tokens."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypar.errors import did_you_mean
from raypar.llm.errors import BadRequest
from raypar.llm.model_tasks import ModelTask

BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}  # With more, a CPU's activations leave its cache.
BATCHES_PER_CALL = 16  # For each replica. A stage holds all their hidden states.
MOST_CHARACTERS_PER_TOKEN = 100  # What is cut off anyway is not tokenized, beyond this margin.

Vectors = NDArray[np.float32]
_tokenizing = threading.Lock()  # A tokenizer's settings for truncation are changed by each call.


class TokenizedText(NamedTuple):
    """One text, or one pair of them."""

    ids: list[int]
    types: list[int] | None = None
    unpooled: int = 0  # So many tokens at its start do not count in the pooling.


class TextEncoder:
    """Tokenizes for one model, and has the ranks run the rows in batches of like lengths."""

    def __init__(
        self, config: Any, tokenizer: Any, task: ModelTask, device: str, most_tokens: int | None = None
    ) -> None:
        self.task = task
        self.config = config
        self.tokenizer = tokenizer
        self._batch_tokens = BATCH_TOKENS[device]
        limits = (
            task.most_tokens or tokenizer.model_max_length,
            getattr(config, "max_position_embeddings", None),
            most_tokens,
        )
        self.most_tokens: int = min(limit for limit in limits if limit and limit > 0)

    def embedding_rows(self, texts: Sequence[str], prompt_name: str | None = None) -> list[TokenizedText]:
        """As in sentence-transformers, a text is cut to the length that the model was trained on."""
        if (prompt := self.task.prompts.get(prompt_name)) is None:
            known = [name for name in self.task.prompts if name]
            raise BadRequest(f"This model's prompts are {known}.{did_you_mean(str(prompt_name), known)}", "prompt_name")
        rows = self.rows([prompt + text for text in _checked(texts)])
        if not prompt or self.task.pools_prompt:
            return rows
        own = self.rows([prompt])[0].ids
        return [row._replace(unpooled=len(own) - (own[-1] in self.tokenizer.all_special_ids)) for row in rows]

    def pair_rows(self, query: str, documents: Sequence[str]) -> list[TokenizedText]:
        """The longer text of a pair is cut first."""
        if self.config.num_labels != 1:
            raise BadRequest(f"This model has {self.config.num_labels} labels, and reranking needs one score.")
        return self.rows(_checked([query]) * len(documents), _checked(documents))

    def rows(self, *columns: Sequence[str], truncates: bool = True) -> list[TokenizedText]:
        """Tokenize texts, or with a second column pairs."""
        if not columns[0]:
            return []
        most = (
            self.most_tokens * MOST_CHARACTERS_PER_TOKEN
            if truncates and self.tokenizer.truncation_side == "right"
            else None
        )
        texts = [[(text.lower() if self.task.is_lowercase else text)[:most] for text in column] for column in columns]
        options = {"truncation": True, "max_length": self.most_tokens} if truncates else {}
        with _tokenizing:
            found = self.tokenizer(*texts, verbose=False, return_attention_mask=False, **options)
        return list(map(TokenizedText, found.input_ids, found.get("token_type_ids") or [None] * len(found.input_ids)))

    def run(
        self, rows: Sequence[TokenizedText], encode: Callable[[list[Any]], Sequence[Vectors | None]], replicas: int
    ) -> Vectors:
        """Return each row's vector or logits. `encode` is the ranks' method, which shares a list of batches over dp."""
        if empty := [at for at, row in enumerate(rows) if not row.ids]:
            raise BadRequest(f"Text {empty[0]} has no tokens.", "input")
        # A classifier with no padding token cannot find a padded row's end.
        is_alone = self.task.name == "classify" and self.config.pad_token_id is None
        budget = min(self._batch_tokens, sum(len(row.ids) for row in rows) // replicas + 1)
        groups: list[list[int]] = []
        for at in sorted(range(len(rows)), key=lambda at: -len(rows[at].ids)):
            if is_alone or not groups or (len(groups[-1]) + 1) * len(rows[groups[-1][0]].ids) > budget:
                groups.append([])
            groups[-1].append(at)
        order: list[int] = []
        results: list[Vectors] = []
        for start in range(0, len(groups), size := BATCHES_PER_CALL * replicas):
            dealt = [
                group for replica in range(replicas) for group in groups[start + replica : start + size : replicas]
            ]
            order += [at for group in dealt for at in group]
            shares = encode([self._padded([rows[at] for at in group]) for group in dealt])
            results += [share for share in shares if share is not None]
        return np.concatenate(results)[np.argsort(order)] if results else np.empty((0, 0), np.float32)

    def scores(self, logits: Vectors) -> list[float]:
        """Turn a cross-encoder's logits into its scores."""
        import torch

        return getattr(torch.nn, self.task.activation)()(torch.tensor(logits).flatten()).tolist()  # type: ignore[no-any-return]

    def shortened(self, vectors: Vectors, dimensions: int | None) -> Vectors:
        """Keep the first dimensions, at length 1 again if the model's vectors are."""
        if dimensions is None or not len(vectors):
            return vectors
        if not isinstance(dimensions, int) or not 0 < dimensions <= vectors.shape[1]:
            raise BadRequest(f"dimensions must be from 1 to {vectors.shape[1]}, not {dimensions!r}.", "dimensions")
        vectors = vectors[:, :dimensions]
        is_normalized = self.task.after_pooling[-1:] == ("normalize",)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12) if is_normalized else vectors

    def _padded(self, rows: Sequence[TokenizedText]) -> dict[str, NDArray[Any]]:
        places = np.arange(len(rows[0].ids))
        mask = places < np.array([len(row.ids) for row in rows])[:, None]
        batch = {
            "input_ids": np.full(mask.shape, self.config.pad_token_id or 0),
            "attention_mask": mask.astype(np.int64),
        }
        batch["input_ids"][mask] = np.concatenate([row.ids for row in rows])
        if any(row.types for row in rows):
            batch["token_type_ids"] = np.zeros(mask.shape, np.int64)
            batch["token_type_ids"][mask] = np.concatenate([row.types or [0] * len(row.ids) for row in rows])
        return batch | {"pooled": mask & (places >= np.array([row.unpooled for row in rows])[:, None])}


def _checked(texts: Sequence[Any]) -> list[str]:
    if wrong := [at for at, text in enumerate(texts) if not isinstance(text, str)]:
        raise BadRequest(f"Text {wrong[0]} is a {type(texts[wrong[0]]).__name__}, and no string.", "input")
    return list(texts)
