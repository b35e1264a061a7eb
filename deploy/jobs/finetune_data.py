"""What finetune.py learns from: its rows, those that are held out, and each step's batch."""

import argparse
import functools
import math
import re
import zlib
from typing import Any

import torch
import transformers
from texts import read_text
from torch.nn.utils.rnn import pad_sequence

import raypar
from raypar.data import Chat

IGNORED = -100
Batch = dict[str, torch.Tensor]


class Examples:
    """Each epoch takes every row once. A batch depends on the step alone, so resuming changes nothing."""

    def __init__(self, args: argparse.Namespace, tokenizer: Any) -> None:
        data = read_data(args, tokenizer)
        tokens = torch.tensor([token for chat in data for token in chat.ids]) if isinstance(data, list) else data
        self.name = f"{len(tokens):,} tokens with checksum {zlib.crc32(tokens.numpy().tobytes()):08x}"
        rows = data if isinstance(data, list) else [(row, row) for row in data.split(args.length) if len(row) > 1]
        held = math.ceil(args.held_out * len(rows))
        if held >= len(rows):
            raise ValueError(f"{args.file} has only {len(rows)} rows, so --held-out would leave none to learn from.")
        self.name += f", {args.held_out:g} held out" if held else ""
        chosen = set(order(len(rows), seed=0)[:held])
        self._rows, self._held_out = (
            [row for at, row in enumerate(rows) if (at in chosen) is out] for out in (False, True)
        )
        self._size = args.batch_size
        self.steps_per_epoch = math.ceil(len(self._rows) / self._size)

    def batch(self, step: int) -> Batch:
        """Steps count from 1."""
        epoch, at = divmod(step - 1, self.steps_per_epoch)
        return padded(
            [self._rows[row] for row in order(len(self._rows), epoch + 1)[at * self._size : (at + 1) * self._size]]
        )

    def held_out(self) -> list[Batch]:
        return [padded(self._held_out[at : at + self._size]) for at in range(0, len(self._held_out), self._size)]


@functools.lru_cache(1)
def order(count: int, seed: int) -> list[int]:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).tolist()


def padded(rows: list[Any]) -> Batch:
    """Padding comes last, so no token attends to it."""
    ids, labels = ([torch.as_tensor(row[field]) for row in rows] for field in range(2))
    return {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, IGNORED)}


def read_data(args: argparse.Namespace, tokenizer: Any) -> torch.Tensor | list[Chat]:
    """Return a text's tokens, or chats."""
    text = read_text(args.file, args.encoding)
    # JSON in some other form counts, so that it is refused and not learnt as plain text.
    if args.file.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not re.match(r'\s*(\[\s*)?\{\s*"', text):
        args.length = args.length or 64
        tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
        if len(tokens) < 2 or not text.strip():
            raise ValueError(f"{args.file} has no text to learn from.")
        print(f"Read {len(tokens):,} tokens of plain text.")
        return tokens
    whole = raypar.data.read_chats(args.file, tokenizer, encoding=args.encoding)
    length = args.length or max(len(chat.ids) for chat in whole)
    config = transformers.AutoConfig.from_pretrained(args.local_model).get_text_config()
    if not args.length and length > (context := getattr(config, "max_position_embeddings", length)):
        raise ValueError(f"A chat has {length:,} tokens, and the model takes {context:,}. To cut them, pass --length.")
    chats = [Chat(ids[:length], labels[:length]) for ids, labels in whole if set(labels[1:length]) - {IGNORED}]
    if not chats:
        raise ValueError(f"No chat in {args.file} has an answer within its first {length} tokens. Raise --length.")
    longer = sum(len(each.ids) > length for each in whole)
    print(
        f"Read {len(whole):,} chats. {longer:,} are cut at {length} tokens, {len(whole) - len(chats):,} before any answer."
    )
    print(f"The first, with what is learnt between «these marks»:\n{chats[0].marked(tokenizer)}")
    return chats
