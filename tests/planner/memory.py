"""Measuring what a training step allocates, on a CPU with torch's profiler."""

import json
import tempfile
from unittest import mock

import torch

import raypar
from raypar import nn


def tokens(rows, length):
    return {"input_ids": torch.randint(37, (rows, length), generator=torch.Generator().manual_seed(0))}


def peak_bytes(action):
    """The most that torch has allocated at once, beyond what it had before."""
    if raypar.current().device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := f"{folder}/trace.json")
        with open(path) as trace:
            events = [each for each in json.load(trace)["traceEvents"] if each.get("name") == "[memory]"]
    changes = [each["args"]["Bytes"] for each in sorted(events, key=lambda each: each["ts"])]
    return int(torch.tensor(changes).cumsum(0).max())


def measured_activations(name, batch, length, checkpointing=False, dtype=None):
    """On a rank: a step's peak, without the gradients of the matrices, which have a column of their own."""
    model = nn.from_pretrained(name, dtype=dtype)
    if checkpointing:
        model.train().gradient_checkpointing_enable()
    rows = batch // raypar.current().layout.dp
    pipeline = nn.pipeline(model, microbatches=rows)
    with torch.no_grad():
        pipeline.step(tokens(rows, 8))
    real = torch.autograd.backward
    with mock.patch("torch.autograd.backward", lambda *args: real(*args, inputs=_leaves_but_matrices(args[0]))):
        return peak_bytes(lambda: pipeline.step(tokens(rows, length)))


def _leaves_but_matrices(outputs):
    nodes, seen = [each.grad_fn for each in outputs], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
    return [each.variable for each in seen if hasattr(each, "variable") and each.variable.ndim != 2]
