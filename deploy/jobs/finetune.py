"""Fine-tune a language model on text or chats. It survives a failed step or a lost rank, and resumes under any layout.

python deploy/jobs/finetune.py FILE [--layout tp=2,pp=2] [--steps 20] [--lora] [--out finetuned]

FILE is plain text, or JSON lines with a chat on each, of which the assistant's turns are learnt:
{"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good morning."}]}
It also takes tools, reasoning, ShareGPT's and Alpaca's formats, and a prompt with a completion.

OUT/checkpoint is where it resumes from. OUT/model is the result, for generate.py or transformers. With --lora, which
needs PEFT, OUT/adapter has the adapter alone.

On GPUs the weights are bfloat16, and the optimizer updates float32 masters of them.

A rank that dies is replaced, and the run goes on from snapshots in memory. The checkpoint is for a later run.
"""

import argparse
import importlib.util
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from texts import read_text
from torch.nn.utils.rnn import pad_sequence

import raypar
from raypar import nn
from raypar.data import Chat

IGNORED = -100
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05}  # Of the losses, beside those of one process.
Batch = dict[str, torch.Tensor]
Data = torch.Tensor | list[Chat]  # A text's tokens, or chats.


@raypar.stateful
class Trainer:
    """One instance on every rank. A step happens on all ranks or on none, and runs again if a rank dies in it."""

    def __init__(self, args: argparse.Namespace, task: str) -> None:
        self.model = nn.from_pretrained(args.model, dtype=args.dtype, fully_shard=args.fully_shard).train()
        self.pipeline = nn.pipeline(self.model, microbatches=args.microbatches, compile=args.compile)
        if args.lora:
            import peft

            config = peft.LoraConfig(
                r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear", task_type="CAUSAL_LM"
            )
            self.model = peft.get_peft_model(self.model, config)
        self.optimizer = nn.optimizer(torch.optim.AdamW, self.model, lr=args.lr)
        self.checkpoint = checkpoint = args.out / "checkpoint"
        self.task = task
        self.done = 0
        if (checkpoint / "checkpoint.json").exists():
            extra = nn.load(checkpoint, self.model, self.optimizer)
            self.done = extra["done"]
            self.task = extra.get("task", task)  # A checkpoint that does not say is taken to be of this one.

    @raypar.split(join="first")  # Each replica gets its share of the rows, and returns the loss over all of them.
    def step(self, batch: Batch, fail: bool = False) -> float:
        if fail and raypar.current().rank == raypar.current().world_size - 1:
            raise RuntimeError("--fail-step asked for this.")
        loss = self.pipeline.step(batch)
        nn.clip_grad_norm(self.model, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()  # At the end, so that snapshots need not hold gradients.
        self.done += 1
        return loss

    @raypar.readonly
    @raypar.one_result
    def steps_done(self) -> int:
        return self.done

    @raypar.readonly
    @raypar.one_result
    def saved_task(self) -> str:
        return self.task

    @raypar.readonly
    def save(self) -> None:
        nn.save(self.checkpoint, self.model, self.optimizer, extra={"done": self.done, "task": self.task})

    @raypar.readonly
    def export(self, folder: Path, merge: bool = False) -> None:
        nn.export(folder, self.model, merge=merge)


def batch_of(step: int, data: Data, args: argparse.Namespace) -> Batch:
    """Rows that depend on the step alone, so that a resumed run sees what an unbroken one would."""
    rows = data if isinstance(data, list) else data.unfold(0, min(args.length, len(data)), 1)
    chosen = torch.randint(len(rows), (args.batch_size,), generator=torch.Generator().manual_seed(step))
    if not isinstance(rows, list):
        return {"input_ids": rows[chosen], "labels": rows[chosen]}
    # Padding comes last, so no token attends to it.
    ids, labels = ([torch.tensor(rows[at][field]) for at in chosen] for field in range(2))
    return {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, IGNORED)}


def read_data(args: argparse.Namespace, tokenizer: Any) -> Data:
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
    config = transformers.AutoConfig.from_pretrained(args.model).get_text_config()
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


def train(data: Data, args: argparse.Namespace) -> dict[int, float]:
    tokens = torch.tensor([each for chat in data for each in chat.ids]) if isinstance(data, list) else data
    losses = {}
    options = {
        "device": args.device,
        "ranks_per_gpu": args.ranks_per_gpu,
        "on_death": args.on_death,
        "spares": args.spares,
    }
    with raypar.launch(args.layout, **options) as world:
        task = f"{len(tokens):,} tokens with checksum {zlib.crc32(tokens.numpy().tobytes()):08x}"
        args.dtype = args.dtype or ("float32" if world.ranks[0].device == "cpu" else "bfloat16")
        trainer = world.spawn(Trainer, args, task)
        if trainer.saved_task() != task:
            raise raypar.UsageError(
                f"{args.out} has a run on another text than {args.file}. Choose a new --out. "
                f"To train its result further, add --model {args.out / 'model'}."
            )
        if (done := trainer.steps_done()) >= args.steps:
            print(f"No step is left: {args.out} has done {done}. Raise --steps to train further.")
        print(f"Starting after step {done} on {args.layout} in {args.dtype}, pids {[each.pid for each in world.ranks]}")
        if args.lora and not done:
            trainer.export(args.out / "first-adapter")  # For --check, which must start from the same.
        shown = 0
        for step in range(done + 1, args.steps + 1):
            batch = batch_of(step, data, args)
            if step == args.fail_step:
                try:
                    trainer.step(batch, fail=True)
                except raypar.RankError as error:
                    print(f"{str(error).splitlines()[0]} Going on with the same weights.")
            losses[step] = trainer.step(batch)
            if step % args.save_every == 0 or step == args.steps:
                trainer.save()
            for event in world.events[shown:]:
                print(event)
                shown += 1
            print(f"step {step} loss {losses[step]:.5f}")
        trainer.export(args.out / "model", merge=bool(args.lora))
        if args.lora:
            trainer.export(args.out / "adapter")
    return losses


def train_in_one_process(data: Data, args: argparse.Namespace) -> Iterator[float]:
    """In the ranks' type, since a small update shows in a bfloat16 weight only once several have added up."""
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).train()
    model.to("cuda" if args.device != "cpu" and torch.cuda.is_available() else "cpu")  # Most CPUs are slow in bfloat16.
    if args.lora:
        import peft

        model = peft.PeftModel.from_pretrained(model, args.out / "first-adapter", is_trainable=True)
    masters = {weight: weight.detach().float() for weight in model.parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(masters.values(), args.lr, fused=True)
    for step in range(1, args.steps + 1):
        loss = model(**{name: rows.to(model.device) for name, rows in batch_of(step, data, args).items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for weight, master in masters.items():
            master.grad, weight.grad = None if weight.grad is None else weight.grad.float(), None
        optimizer.step()
        optimizer.zero_grad()
        for weight, master in masters.items():
            weight.detach().copy_(master)
        yield loss.item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--encoding", default="utf-8", help="of the file, such as utf-16 or cp1252")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layout", default="tp=2,pp=2")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    parser.add_argument("--dtype", choices=TOLERANCES, help="by default float32 on CPUs, and bfloat16 on GPUs")
    parser.add_argument("--ranks-per-gpu", type=int, default=1, help="to try a layout on fewer GPUs, slowly")
    parser.add_argument(
        "--on-death",
        default="replace",
        choices=["replace", "shrink", "raise"],
        help="shrink goes on with fewer ranks, if there is no room for another",
    )
    parser.add_argument("--spares", type=int, default=0, help="processes that stand by to replace a rank")
    parser.add_argument("--out", type=Path, default=Path("finetuned"), help="a folder that all nodes share")
    parser.add_argument("--steps", type=int, default=20, help="in all, with those of earlier runs")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--microbatches", type=int)
    parser.add_argument("--fully-shard", action="store_true", help="share the weights out over dp and cp too")
    parser.add_argument("--compile", action="store_true", help="compile the layers and the loss")
    parser.add_argument("--length", type=int, help="tokens in a row; by default 64 of a text, and all of a chat")
    parser.add_argument("--lora", action="store_true", help="train only an adapter on each linear layer")
    parser.add_argument("--lora-rank", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-4, help="a resumed run keeps its checkpoint's")
    parser.add_argument("--fail-step", type=int, help="make one rank fail once in this step, to see the recovery")
    parser.add_argument("--check", action="store_true", help="train in one process too, and compare the losses")
    args = parser.parse_args()
    for name, least in (("steps", 1), ("save_every", 1), ("batch_size", 1), ("length", 2), ("lora_rank", 1)):
        if getattr(args, name) is not None and getattr(args, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if args.lora and not importlib.util.find_spec("peft"):
        parser.error("--lora needs PEFT: pip install peft")
    args.lora = args.lora_rank if args.lora else 0
    transformers.logging.disable_progress_bar()
    try:
        args.layout = raypar.Layout.parse(args.layout)
        if re.match(r"[A-Za-z][\w+.-]*:/", str(args.out)):
            raise ValueError("--out is a URL, but it must be a folder that all nodes share.")
        args.out = args.out.absolute()
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        data = read_data(args, tokenizer)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    losses = train(data, args)
    tokenizer.save_pretrained(args.out / "model")
    print(f"Wrote {args.out / 'model'}")
    if not args.check or not losses:
        return 0
    expected = dict(enumerate(train_in_one_process(data, args), 1))
    difference = max(abs(loss - expected[step]) for step, loss in losses.items())
    print(f"Largest difference from one process's losses: {difference:.1e} (limit {TOLERANCES[args.dtype]:.0e})")
    return 0 if difference < TOLERANCES[args.dtype] else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace", line_buffering=True)
    try:
        sys.exit(main())
    except raypar.RayparError as error:
        sys.exit(f"{type(error).__name__}: {error}")
