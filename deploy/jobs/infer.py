"""Write an answer or an embedding for each row of Parquet or JSON lines. Run again, it goes on where it stopped.

python deploy/jobs/infer.py INPUT OUTPUT_FOLDER [--column text] [--model NAME] [--embed] [--layout dp=2]
"""

import argparse
import functools
import json
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import ray
import rich.progress

import raypar

MODELS = {False: "HuggingFaceTB/SmolLM2-135M-Instruct", True: "sentence-transformers/all-MiniLM-L6-v2"}


class Skip:
    """Drops a dataset's first rows. One actor sees all its batches, in order."""

    def __init__(self, rows: int) -> None:
        self.left = rows

    def __call__(self, table: pyarrow.Table) -> pyarrow.Table:
        skipped = min(self.left, len(table))
        self.left -= skipped
        return table.slice(skipped)


async def reply(llm: raypar.LLM, text: str | None, **options: object) -> raypar.nn.Answer:
    if not isinstance(text, str):
        raise ValueError(f"{text!r:.50} is no text.")
    return await llm.generate_async(
        [{"role": "user", "content": text}] if llm.tokenizer.chat_template else text, **options
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("input", type=Path, help="a .parquet or .jsonl file, or a folder of them")
    parser.add_argument("output", type=Path, help="a folder for Parquet files, with the columns output and error added")
    parser.add_argument("--column", default="text")
    parser.add_argument("--embed", action="store_true", help="write embeddings, and not answers")
    parser.add_argument("--model")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--layout", default="dp=2")
    parser.add_argument("--rows-per-file", type=int, default=1024, help="a stop loses at most about so many")
    args = parser.parse_args()
    files = sorted(
        each for each in (args.input, *args.input.rglob("*")) if each.suffix in (".parquet", ".jsonl", ".json")
    )
    if not files or not files[0].is_file():
        parser.error(f"There is no .parquet or .jsonl file at {args.input}.")

    # Rows are counted, so a run can go on only with the same files and the same task.
    task = {name: getattr(args, name) for name in ("column", "embed", "model", "max_new_tokens")}
    task["files"] = [[str(each.resolve()), each.stat().st_size, each.stat().st_mtime] for each in files]
    args.output.mkdir(parents=True, exist_ok=True)
    parts, note = sorted(args.output.glob("*.parquet")), args.output / "_task.json"
    if not parts:
        note.write_text(json.dumps(task))
    elif not note.exists() or json.loads(note.read_text()) != task:
        parser.error(f"{args.output} has the results of other files or options. Choose another folder.")
    done = sum(pyarrow.parquet.read_metadata(each).num_rows for each in parts)

    with raypar.launch(args.layout, on_death="replace") as world:
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        is_parquet, paths = files[0].suffix == ".parquet", [str(each.resolve()) for each in files]
        try:
            rows = (ray.data.read_parquet if is_parquet else ray.data.read_json)(paths, num_cpus=0)
            total = rows.count()
        except (ValueError, OSError) as error:
            why = next(
                (line for line in str(error).splitlines() if "Invalid: " in line), error
            )  # Ray's traceback has it.
            parser.error(f"Cannot read {args.input} as Parquet or as JSON lines in UTF-8: {why}")
        if args.column not in (rows.columns() or ()):
            parser.error(f"There is no column {args.column!r}, but only {rows.columns()}. Name one with --column.")
        if taken := {"output", "error"}.intersection(rows.columns()):
            parser.error(f"The results need the column {min(taken)!r}, which the input has already. Rename that.")
        one = ray.data.ActorPoolStrategy(size=1)
        rows = rows.map_batches(
            Skip, fn_constructor_args=[done], batch_format="pyarrow", compute=one, num_cpus=0, batch_size=None
        )
        llm = raypar.LLM(world, args.model or MODELS[args.embed])
        method = llm.embed if args.embed else functools.partial(reply, llm, max_new_tokens=args.max_new_tokens)
        results, failed = raypar.data.map_rows(rows, method, args.column), 0
        with rich.progress.Progress(
            *rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn()
        ) as bar:
            line = bar.add_task("Rows", total=total, completed=done)
            for table in results.iter_batches(
                batch_size=args.rows_per_file, batch_format="pyarrow", prefetch_batches=0
            ):
                pyarrow.parquet.write_table(table, unfinished := args.output / "_unfinished")
                unfinished.rename(args.output / f"{done:012}.parquet")
                done, failed = done + len(table), failed + len(table) - table["error"].null_count
                bar.update(line, completed=done)
    print(f"{done:,} rows are in {args.output}. In this run {failed:,} have failed, and say why in the column error.")


if __name__ == "__main__":
    try:
        main()
    except raypar.RayparError as error:
        sys.exit(f"{type(error).__name__}: {error}")
