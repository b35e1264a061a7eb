"""Turning generated answers into a batch to train on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from raypar.errors import UsageError
from raypar.nn.inference.engine import Answer
from raypar.nn.training.objectives import IGNORED


def batch_of(prompts: Iterable[Any], answers: Iterable[Answer | Sequence[Answer]]) -> dict[str, Tensor]:
    """Make a batch with a row for each answer after its prompt, padded on the right. It needs no rank.

    It has `input_ids` and `attention_mask`; `labels`, which are -100 outside the answer; and `old_logprobs`, the answer's
    own, in the places where `nn.logprobs` has them.

    Args:
        prompts: Lists of token ids; or the texts or chats that `raypar.LLM` was given.
        answers: For each prompt an answer, or a list of them, as from `rollout`.
    """
    prompts, groups = list(prompts), [[own] if isinstance(own, Answer) else own for own in answers]
    if len(prompts) != len(groups):
        raise UsageError(
            f"There are {len(prompts)} prompts, and answers to {len(groups)}. Give each answer its prompt."
        )
    rows = [(_tokens_of(prompt, answer), answer) for prompt, own in zip(prompts, groups, strict=True) for answer in own]
    shape = len(rows), max((len(prompt) + len(answer.tokens) for prompt, answer in rows), default=0)
    with torch.device("cpu"):
        ids, mask = torch.zeros(2, *shape, dtype=torch.int64)
        labels, old = torch.full(shape, IGNORED), torch.zeros(shape, dtype=torch.float32)
        for at, (prompt, answer) in enumerate(rows):
            start, stop = len(prompt), len(prompt) + len(answer.tokens)
            ids[at, :stop], mask[at, :stop] = torch.tensor(prompt + answer.tokens), 1
            labels[at, start:stop], old[at, start:stop] = ids[at, start:stop], torch.tensor(answer.logprobs)
    return {"input_ids": ids.clone(), "attention_mask": mask.clone(), "labels": labels, "old_logprobs": old}


def _tokens_of(prompt: Any, answer: Answer) -> list[int]:
    if isinstance(prompt, str) or (len(prompt) and isinstance(prompt[0], Mapping)):
        if not answer.prompt:
            raise UsageError("These answers do not have their prompts' tokens. Pass the prompts as token ids.")
        return answer.prompt
    tokens = list(map(int, prompt))
    if not tokens or tokens != (answer.prompt or tokens):
        raise UsageError("An answer was made for other tokens than its prompt has. Pass both in the same order.")
    return tokens
