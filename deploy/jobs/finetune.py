"""Fine-tune a language model on text or chats. It survives a failed step or a lost rank, and resumes under any layout.

python deploy/jobs/finetune.py FILE [--layout tp=2,pp=2] [--steps 20 | --epochs 2] [--held-out 0.05] [--lora] [--out OUT]

FILE is plain text, or JSON lines with a chat on each, of which the assistant's turns are learnt:
{"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good morning."}]}
It also takes tools, reasoning, ShareGPT's and Alpaca's formats, and a prompt with a completion.

OUT may be a URL. OUT/checkpoint is where it resumes from. OUT/model is the result, for generate.py or transformers. With
--lora, which needs PEFT, OUT/adapter has the adapter alone.

On GPUs the weights are bfloat16, and the optimizer updates float32 masters of them.

A rank that dies is replaced, and the run goes on from snapshots in memory. The checkpoint is for a later run.
"""

import argparse
import contextlib
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from finetune_data import IGNORED, Batch, Examples
from tqdm import tqdm

import raypar
from raypar import nn
from raypar.storage import local_copy, staged

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05}  # Of the losses, beside those of one process.
# The share of the rate, by the share of the steps after the warmup that are done.
SCHEDULES = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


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
        self.checkpoint = f"{args.out}/checkpoint"
        extra = nn.load(self.checkpoint, self.model, self.optimizer, missing_ok=True) or {}
        self.done = extra.get("done", 0)
        self.task = extra.get("task", task)  # A checkpoint that does not say is taken to be of this one.
        self.lr = extra.get("lr", self.optimizer.param_groups[0]["lr"])

    @raypar.split(join="first")  # Each replica gets its share of the rows, and returns the loss over all of them.
    def step(self, batch: Batch, rate: float, fail: bool = False) -> float:
        if fail and raypar.current().rank == raypar.current().world_size - 1:
            raise RuntimeError("--fail-step asked for this.")
        loss = self.pipeline.step(batch)
        nn.clip_grad_norm(self.model, 1.0)
        self.optimizer.param_groups[0]["lr"] = self.lr * rate
        self.optimizer.step()
        self.optimizer.zero_grad()  # At the end, so that snapshots need not hold gradients.
        self.done += 1
        return loss

    @raypar.readonly
    @raypar.split(join="first")
    @torch.no_grad()
    def loss(self, batch: Batch) -> float:
        self.model.eval()
        loss = self.pipeline.step(batch)
        self.model.train()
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
    def save(self, keep: int | None) -> None:
        extra = {"done": self.done, "task": self.task, "lr": self.lr}
        nn.save(self.checkpoint, self.model, self.optimizer, extra=extra, keep=keep)

    @raypar.readonly
    def export(self, folder: str, merge: bool = False) -> None:
        nn.export(folder, self.model, merge=merge)


def rate_at(step: int, args: argparse.Namespace) -> float:
    """The share of the full rate in a step, which counts from 1."""
    if step <= args.warmup:
        return step / args.warmup
    return SCHEDULES[args.schedule]((step - 1 - args.warmup) / (args.steps - args.warmup))


def held_out_loss(trainer: Any, batches: list[Batch]) -> float:
    counts = [int(batch["labels"][:, 1:].ne(IGNORED).sum()) for batch in batches]
    return sum(trainer.loss(batch) * count for batch, count in zip(batches, counts, strict=True)) / sum(counts)


def train(data: Examples, args: argparse.Namespace, log: Callable[[str, float, int], None]) -> dict[int, float]:
    losses = {}
    options = {
        "device": args.device,
        "ranks_per_gpu": args.ranks_per_gpu,
        "on_death": args.on_death,
        "spares": args.spares,
    }
    with raypar.launch(args.layout, **options) as world:
        args.dtype = args.dtype or ("float32" if world.ranks[0].device == "cpu" else "bfloat16")
        trainer = world.spawn(Trainer, args, data.name)
        if trainer.saved_task() != data.name:
            raise raypar.UsageError(
                f"{args.out} has a run on another text than {args.file}, or with another --held-out. Choose a new --out. "
                f"To train its result further, add --model {args.out}/model."
            )
        if (done := trainer.steps_done()) >= args.steps:
            print(f"No step is left: {args.out} has done {done}. Raise --steps or --epochs to train further.")
        print(f"Starting after step {done} on {args.layout} in {args.dtype}, pids {[each.pid for each in world.ranks]}")
        if args.lora and not done:
            trainer.export(f"{args.out}/first-adapter")  # For --check, which must start from the same.
        shown, held_out = 0, data.held_out()
        # The bar shows only in a terminal.
        for step in tqdm(range(done + 1, args.steps + 1), initial=done, total=args.steps, unit="step", disable=None):
            batch, rate = data.batch(step), rate_at(step, args)
            if step == args.fail_step:
                try:
                    trainer.step(batch, rate, fail=True)
                except raypar.RankError as error:
                    tqdm.write(f"{str(error).splitlines()[0]} Going on with the same weights.")
            losses[step] = trainer.step(batch, rate)
            log("loss", losses[step], step)
            log("share of the rate", rate, step)
            line = f"step {step} loss {losses[step]:.5f}"
            if held_out and (step % (args.eval_every or args.save_every) == 0 or step == args.steps):
                log("held-out loss", loss := held_out_loss(trainer, held_out), step)
                line += f" held-out {loss:.5f}"
            if step % args.save_every == 0 or step == args.steps:
                trainer.save(args.keep)
            for event in world.events[shown:]:
                tqdm.write(str(event))
                shown += 1
            tqdm.write(line)
        trainer.export(f"{args.out}/model", merge=bool(args.lora))
        if args.lora:
            trainer.export(f"{args.out}/adapter")
    return losses


@contextlib.contextmanager
def logger(folder: str | None) -> Iterator[Callable[[str, float, int], None]]:
    if folder is None:
        yield lambda name, value, step: None
        return
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        yield writer.add_scalar


def train_in_one_process(data: Examples, args: argparse.Namespace) -> Iterator[float]:
    """In the ranks' type, since a small update shows in a bfloat16 weight only once several have added up."""
    model = transformers.AutoModelForCausalLM.from_pretrained(args.local_model, dtype=args.dtype).train()
    model.to("cuda" if args.device != "cpu" and torch.cuda.is_available() else "cpu")  # Most CPUs are slow in bfloat16.
    if args.lora:
        import peft

        model = peft.PeftModel.from_pretrained(model, local_copy(f"{args.out}/first-adapter"), is_trainable=True)
    masters = {weight: weight.detach().float() for weight in model.parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(masters.values(), args.lr, fused=True)
    for step in range(1, args.steps + 1):
        loss = model(**{name: rows.to(model.device) for name, rows in data.batch(step).items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for weight, master in masters.items():
            master.grad, weight.grad = None if weight.grad is None else weight.grad.float(), None
        optimizer.param_groups[0]["lr"] = args.lr * rate_at(step, args)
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
    parser.add_argument(
        "--out", default="finetuned", help="a folder that all nodes share, or a URL such as s3://bucket/run"
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, default=20, help="in all, with those of earlier runs")
    length.add_argument("--epochs", type=float, help="passes over the rows, in the place of --steps")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--keep", type=int, help="how many checkpoints stay; at first 1")
    parser.add_argument(
        "--held-out", type=float, default=0, help="the share of the rows that is only evaluated, such as 0.05"
    )
    parser.add_argument("--eval-every", type=int, help="by default as often as it saves")
    parser.add_argument("--tensorboard", metavar="FOLDER", help="write the losses and the rate there")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--microbatches", type=int)
    parser.add_argument("--fully-shard", action="store_true", help="share the weights out over dp and cp too")
    parser.add_argument("--compile", action="store_true", help="compile the layers and the loss")
    parser.add_argument("--length", type=int, help="tokens in a row; by default 64 of a text, and all of a chat")
    parser.add_argument("--lora", action="store_true", help="train only an adapter on each linear layer")
    parser.add_argument("--lora-rank", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-4, help="a resumed run keeps its checkpoint's")
    parser.add_argument(
        "--schedule", choices=SCHEDULES, default="constant", help="how the rate falls to 0 at the last step"
    )
    parser.add_argument("--warmup", type=int, default=0, help="steps in which the rate first rises")
    parser.add_argument("--fail-step", type=int, help="make one rank fail once in this step, to see the recovery")
    parser.add_argument("--check", action="store_true", help="train in one process too, and compare the losses")
    args = parser.parse_args()
    counts = dict.fromkeys(("steps", "save_every", "eval_every", "keep", "batch_size", "lora_rank"), 1)
    for name, least in (counts | {"length": 2, "warmup": 0}).items():
        if getattr(args, name) is not None and getattr(args, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if args.lora and not importlib.util.find_spec("peft"):
        parser.error("--lora needs PEFT: pip install peft")
    if args.tensorboard and not importlib.util.find_spec("tensorboard"):
        parser.error("--tensorboard needs its package: pip install tensorboard")
    if not 0 <= args.held_out < 1 or not (args.epochs is None or 0 < args.epochs < math.inf):
        parser.error("--held-out must be a share from 0 to below 1, and --epochs above 0")
    args.lora = args.lora_rank if args.lora else 0
    transformers.logging.disable_progress_bar()
    try:
        args.layout = raypar.Layout.parse(args.layout)
        args.out = args.out.rstrip("/") if "://" in args.out else os.path.abspath(args.out)
        args.local_model = local_copy(args.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.local_model)
        data = Examples(args, tokenizer)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    args.steps = math.ceil(args.epochs * data.steps_per_epoch) if args.epochs else args.steps
    with logger(args.tensorboard) as log:
        losses = train(data, args, log)
    with staged(f"{args.out}/model") as folder:
        tokenizer.save_pretrained(folder)
    print(f"Wrote {args.out}/model")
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
