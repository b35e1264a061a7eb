"""Label the sentiment of each line of a text file, with a pretrained model sharded over tp and dp.

python deploy/jobs/classify.py [FILE] [--layout tp=2,dp=2]
"""

import argparse
import codecs
import re
import sys
from pathlib import Path

import torch
import transformers
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import raypar

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOLERANCE = 1e-4


class Classifier:
    """The model in one process. It is also the reference that the sharded one is checked against."""

    def __init__(self, name: str) -> None:
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()

    @raypar.split  # On a world, each dp replica gets its share of `lines`, and the results are joined in order.
    @torch.no_grad()
    def logits(self, lines: list[str]) -> torch.Tensor:
        if not lines:
            return torch.empty(0, self.model.config.num_labels)
        batch = self.tokenizer(lines, padding=True, truncation=True, return_tensors="pt").to(self.model.device)
        logits: torch.Tensor = self.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return logits


class ShardedClassifier(Classifier):
    """One instance on every rank, each with its part of every attention and feed-forward block."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        me = raypar.current()
        self.model.to(me.device)
        for layer in self.model.distilbert.transformer.layer:
            plan = {
                "attention.q_lin": ColwiseParallel(),
                "attention.k_lin": ColwiseParallel(),
                "attention.v_lin": ColwiseParallel(),
                "attention.out_lin": RowwiseParallel(),
                "ffn.lin1": ColwiseParallel(),
                "ffn.lin2": RowwiseParallel(),
            }
            parallelize_module(layer, me.mesh["tp"], plan, src_data_rank=None)


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, from UTF-8, UTF-16 or Windows text."""
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    elif b"\0" in data:
        raise ValueError(f"{path} is not a text file: it holds NUL bytes. Save it as UTF-8.")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", "replace")
    text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0e-\x1b\x7f\ufeff\u200b]", "", text)  # Colour and control codes.
    cleaned = (" ".join(line.split()) for line in text.splitlines())
    if not (lines := [line for line in cleaned if line]):
        raise ValueError(f"{path} has no lines to label.")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).with_name("reviews.txt"))
    parser.add_argument("--layout", default="tp=2,dp=2")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    parser.add_argument("--collectives", default="torch", choices=["torch", "ray"])
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args()
    try:
        lines, layout = read_lines(args.file), raypar.Layout.parse(args.layout)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.batch_size < 1:
        parser.error("--batch-size must be at least 1")
    reference = Classifier(MODEL)  # First, so that the model is downloaded once.
    if (heads := reference.model.config.n_heads) % layout.tp:
        parser.error(f"tp={layout.tp} does not divide the model's {heads} heads")

    notes = Console(stderr=True, markup=False, highlight=False)
    batches = [lines[start : start + args.batch_size] for start in range(0, len(lines), args.batch_size)]
    with raypar.launch(layout, device=args.device, collectives=args.collectives) as world:
        placement = Table("rank", "tp", "dp", "node", "device", "pid", title=f"{layout}")
        for rank in world.ranks:
            placement.add_row(*map(str, (rank.rank, rank.coords.tp, rank.coords.dp, rank.node, rank.device, rank.pid)))
        notes.print(placement)
        classifier = world.spawn(ShardedClassifier, MODEL)
        logits = torch.cat([classifier.logits(batch) for batch in track(batches, "Labelling", console=notes)])

    for line, chances in zip(lines, logits.softmax(dim=1), strict=True):
        print(f"{reference.model.config.id2label[int(chances.argmax())]}\t{chances.max():.3f}\t{line}")
    expected = torch.cat([reference.logits(batch) for batch in track(batches, "Checking ", console=notes)])
    difference = float((logits - expected).abs().max())
    print(f"Largest difference from one process's logits: {difference:.1e} (limit {TOLERANCE:.0e})", file=sys.stderr)
    return 0 if difference < TOLERANCE else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")
    try:
        sys.exit(main())
    except raypar.RayparError as error:
        sys.exit(f"{type(error).__name__}: {error}")
