"""Embedding beside sentence-transformers, and `map_rows` over Ray Data, on the same cores."""

import os
import pydoc_data.topics
import re
import threading

import numpy as np
import psutil
import ray
import torch

import raypar
from tests.bench.common import Result, in_turns, timed

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CORES = len(os.sched_getaffinity(0))
SENTENCES = re.split(r"(?<=\.) ", " ".join(" ".join(pydoc_data.topics.topics.values()).split()))  # Python's own help.


@raypar.stateful()
class Summer:
    @raypar.readonly
    @raypar.split
    def sums(self, rows):
        return rows.reshape(len(rows), -1).sum(1)


def peak_mib(world, rows):
    """The most private memory of all processes and of the object store, while rows of 64 KiB are mapped."""
    dataset = ray.data.range_tensor(rows, shape=(8192,), override_num_blocks=rows // 256)
    mapped, done, peaks = raypar.data.map_rows(dataset, world.spawn(Summer).sums, "data"), threading.Event(), []

    def watch():
        while not done.wait(0.2):
            memory = psutil.virtual_memory()
            peaks.append(memory.total - memory.available)

    (watcher := threading.Thread(target=watch)).start()
    count = sum(len(batch["output"]) for batch in mapped.iter_batches())
    done.set()
    watcher.join()
    assert count == rows
    return max(peaks) / 2**20


def measure():
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(CORES)
    theirs, texts = SentenceTransformer(MODEL, device="cpu"), SENTENCES[:1000]
    ray.data.DataContext.get_current().enable_progress_bars = False
    with raypar.launch(f"dp={CORES}", device="cpu") as world:
        llm = raypar.LLM(world, MODEL)
        np.testing.assert_allclose(llm.embed(texts[:50]), theirs.encode(texts[:50]), atol=1e-5)
        ours, peers = in_turns([lambda: llm.embed(texts), lambda: theirs.encode(texts)], 3, 1, warm=0)
        yield Result("embedding 1,000 sentences", ours, "sentence-transformers' `encode`", peers, at_least=1)
        many = texts * 8
        mapped = raypar.data.map_rows(ray.data.from_items([{"text": each} for each in many]), llm.embed, "text")
        arrivals = iter(mapped.iter_batches(batch_size=1000))
        next(arrivals)
        seconds = timed(lambda: list(arrivals)) / 7
        yield Result("the same through `map_rows`", [seconds], "`LLM.embed`", ours, at_most=1.25)
        small, large = (peak_mib(world, rows) for rows in (16_384, 163_840))
        yield Result("memory for mapping 10 GiB", [large], "1 GiB", [small], at_most=1.2, unit="MiB")
