"""Generating tokens with a sharded causal language model."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raypar.comm.records import digest
from raypar.errors import UsageError
from raypar.nn.core import host, ops
from raypar.nn.core.attention import Attend, own_attention
from raypar.nn.core.randomness import draw_seed
from raypar.nn.core.relay import Relay
from raypar.nn.inference.cache import KVCache, packed_attention
from raypar.nn.inference.lean import Lean
from raypar.nn.inference.sampling import Sampling
from raypar.nn.models.families import is_causal
from raypar.nn.models.lora import without_peft
from raypar.nn.models.stages import stages_of

_NOT_A_NUMBER = -1


def generate(
    model: Any,
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    seed: int | None = None,
    stop_tokens: Collection[int] | None = None,
    together: bool = True,
) -> Iterator[list[int | None]]:
    """Yield, step by step, the next token of each prompt, or None for one that has ended. A replica's ranks agree.

    Args:
        model: A causal language model from `from_pretrained` or `tensor_parallel`.
        prompts: Lists of token ids, of any lengths, without padding.
        max_new_tokens: The most for each prompt. The end of the model's context ends one too.
        temperature: 0 is greedy. Above that, tokens are sampled from the likeliest `top_k`, up to a share of `top_p`.
        seed: Makes sampling repeatable. Replicas with equal seeds and prompts sample alike.
        stop_tokens: A prompt ends after one of these. By default, the model's end-of-text tokens.
        together: All dp replicas generate, and go on until the last has ended, as a stream needs. With False, each
            is on its own.
    """
    model = without_peft(model)
    decoder = Decoder(model)
    sampling = Sampling(temperature, top_p, top_k)
    seed = draw_seed() + decoder.me.coords.dp if seed is None and temperature else seed
    if not isinstance(max_new_tokens, int) or max_new_tokens < 0:
        raise UsageError(f"max_new_tokens must be a whole number, not {max_new_tokens!r}.")
    joining = {
        index: (decoder.checked(prompt, f"Prompt {index}"), replace(sampling, seed=digest(f"{seed} {index}")))
        for index, prompt in enumerate(prompts)
    }
    stops = end_tokens(model) if stop_tokens is None else set(stop_tokens)
    return _steps(decoder, joining, max_new_tokens, stops, together)


def _steps(
    decoder: Decoder, joining: dict[int, tuple[list[int], Sampling]], most: int, stops: Collection[int], together: bool
) -> Iterator[list[int | None]]:
    room = [decoder.context - len(prompt) for prompt, _ in joining.values()]
    going = list(joining)
    me = decoder.me
    for step in range(1, most + 1):
        left = torch.tensor([len(going)], device="cpu")
        if together and me._geometry.dp > 1:
            ops.all_reduce(left, host.host_group(me, "dp"))
        if not left:
            return
        tokens = decoder.step(going, joining if step == 1 else {})
        yield [tokens.get(index) for index in range(len(room))]
        going = [index for index in going if tokens[index] not in stops and step < room[index]]


def end_tokens(model: Any) -> set[int]:
    ends = model.generation_config.eos_token_id
    return set() if ends is None else {ends} if isinstance(ends, int) else set(ends)


@dataclass
class _Sequence:
    unread: list[int]
    sampling: Sampling
    cache: KVCache = field(default_factory=KVCache)


class Decoder:
    """A running batch, which sequences may join and leave at every step. After a step fails, all must join again."""

    def __init__(self, model: Any) -> None:
        if not is_causal(model):
            raise UsageError(
                f"Generation needs a causal language model of a known family, not a {type(model).__name__}."
            )
        self._model = model
        self._stages = stages_of(model)
        self._lean = Lean(model, self._stages) if Lean.suits(model) else None
        self.context: int = model.config.max_position_embeddings
        self._vocabulary: int = model.config.vocab_size
        self._sequences: dict[Hashable, _Sequence] = {}
        me = self.me = self._stages.me
        replica = me._geometry.group_of(me.rank, "tp", "cp", "pp")
        self._chooser = next(rank for rank in replica if me._geometry.coords(rank).pp == me._geometry.pp - 1)

    def checked(self, prompt: Any, name: str) -> list[int]:
        try:
            ids = [operator.index(each) for each in prompt]
        except TypeError:
            raise UsageError(f"{name} is not a list of token ids. Pass tokenizer(texts).input_ids.") from None
        if not 0 < len(ids) < self.context:
            raise UsageError(f"{name} has {len(ids)} tokens, but this model takes 1 to {self.context - 1}.")
        if wrong := [each for each in ids if not 0 <= each < self._vocabulary]:
            raise UsageError(f"{name} has the token {wrong[0]}, which is outside the vocabulary of {self._vocabulary}.")
        return ids

    @torch.inference_mode()
    def step(self, keys: Sequence[Any], joining: Mapping[Any, tuple[list[int], Sampling]]) -> dict[Any, int]:
        """The next token of each of `keys`, of which the `joining` start anew. All other sequences are forgotten."""
        self._sequences = {key: _Sequence(*joining[key]) if key in joining else self._sequences[key] for key in keys}
        batch = list(self._sequences.values())
        me = self.me
        if not batch:
            return {}
        with _without_cudnn_attention():
            logits = self._logits(batch)
        for each in batch:
            each.cache.length += len(each.unread)
        chosen = torch.empty(len(batch), dtype=torch.int64, device="cpu")
        if me.rank == self._chooser:
            assert logits is not None
            picks = [each.sampling.choose(row, each.cache.length) for each, row in zip(batch, logits, strict=True)]
            # The step's only wait for the device.
            chosen = torch.stack(picks).masked_fill(logits.amax(1).isnan(), _NOT_A_NUMBER).cpu()
        if me.world_size > me._geometry.dp:
            dist.broadcast(chosen, self._chooser, group=host.host_group(me, "tp", "cp", "pp"))
        tokens: list[int] = chosen.tolist()
        if _NOT_A_NUMBER in tokens:
            raise FloatingPointError(
                "The model's logits are NaN. Its weights may have diverged, or its dtype overflowed."
            )
        for each, token in zip(batch, tokens, strict=True):
            each.unread = [token]
        return dict(zip(keys, tokens, strict=True))

    def _logits(self, batch: list[_Sequence]) -> Tensor | None:
        """Of each sequence's last token, on the last stage."""
        device = self.me.device
        relay = Relay(self.me)
        counts = [len(each.unread) for each in batch]
        tokens = [token for each in batch for token in each.unread]
        places = [each.cache.length + at for each in batch for at in range(len(each.unread))]
        ids, positions = host.upload(torch.tensor([[tokens], [places]], device="cpu"), device)
        attend = packed_attention([each.cache for each in batch], counts)
        run = self._lean.run if self._lean else self._run_modules
        logits = None
        for chunk in self._stages.chunks:
            hidden = run(chunk, relay.receive_activation().take() if chunk else None, ids, positions, attend)
            if chunk < self._stages.count - 1:
                relay.send_activation(hidden)
            else:
                lasts = torch.tensor([end - 1 for end in itertools.accumulate(counts)], device="cpu")
                logits = self._model.lm_head(hidden[0].index_select(0, host.upload(lasts, device)))
        relay.finish()
        return logits

    def _run_modules(self, chunk: int, hidden: Tensor | None, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        def forward() -> Any:
            base = self._model.base_model
            return base(input_ids=ids, position_ids=positions, use_cache=False, raypar_attend=attend)[0]

        with own_attention(self._model), _evaluating(self._model):
            output: Tensor = self._stages.run(chunk, hidden, forward)
        return output


@contextlib.contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for each new length of sequence, which here would be for each token."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    try:
        torch.backends.cuda.enable_cudnn_sdp(False)
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """No dropout, even while the model is being trained between steps."""
    training = [each for each in model.modules() if each.training] if model.training else []
    try:
        for each in training:
            each.training = False
        yield
    finally:
        for each in training:
            each.training = True
