"""Label the sentiment of each line of a text file, with a pretrained model sharded over tp and dp.

python deploy/jobs/classify.py [FILE] [--layout tp=2,dp=2]
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers
from rich.console import Console
from rich.progress import track
from rich.table import Table
from texts import read_text

import raypar

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOLERANCE = 1e-4


class Classifier:
    """On a world, there is one instance on every rank. In one process, it is the reference for that."""

    def __init__(self, name: str, sharded: bool = True) -> None:
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
        if sharded:
            self.model = raypar.nn.tensor_parallel(self.model).to(raypar.current().device)

    @raypar.split  # On a world, each dp replica gets its share of `lines`, and the results are joined in order.
    @torch.no_grad()
    def logits(self, lines: list[str]) -> torch.Tensor:
        if not lines:
            return torch.empty(0, self.model.config.num_labels)
        batch = self.tokenizer(lines, padding=True, truncation=True, return_tensors="pt").to(self.model.device)
        logits: torch.Tensor = self.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return logits


def read_lines(path: Path, encoding: str) -> list[str]:
    cleaned = (" ".join(line.split()) for line in read_text(path, encoding).splitlines())
    if not (lines := [line for line in cleaned if line]):
        raise ValueError(f"{path} has no lines to label.")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).with_name("reviews.txt"))
    parser.add_argument("--encoding", default="utf-8", help="of the file, such as utf-16 or cp1252")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--layout", default="tp=2,dp=2")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    parser.add_argument("--ranks-per-gpu", type=int, default=1, help="to try a layout on fewer GPUs, slowly")
    parser.add_argument("--collectives", default="torch", choices=["torch", "ray"])
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args()
    try:
        lines = read_lines(args.file, args.encoding)
        layout = raypar.Layout.parse(args.layout)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.batch_size < 1:
        parser.error("--batch-size must be at least 1")
    reference = Classifier(args.model, sharded=False)  # First, so that the model is downloaded once.
    if layout.tp > (heads := reference.model.config.num_attention_heads):
        parser.error(f"tp={layout.tp} is more than the model's {heads} heads")

    notes = Console(stderr=True, markup=False, highlight=False)
    batches = [lines[start : start + args.batch_size] for start in range(0, len(lines), args.batch_size)]
    with raypar.launch(
        layout, device=args.device, ranks_per_gpu=args.ranks_per_gpu, collectives=args.collectives
    ) as world:
        placement = Table("rank", "tp", "dp", "node", "device", "pid", title=f"{layout}")
        for rank in world.ranks:
            placement.add_row(*map(str, (rank.rank, rank.coords.tp, rank.coords.dp, rank.node, rank.device, rank.pid)))
        notes.print(placement)
        classifier = world.spawn(Classifier, args.model)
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
