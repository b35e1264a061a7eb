"""What `world.stats()` costs a step, and how quick and how right `raypar plan` is."""

import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import raypar
from raypar import nn
from raypar.comm.usage import Usage
from tests.bench.common import Result, timed
from tests.helpers import cli
from tests.planner.memory import measured_activations, peak_bytes, tokens
from tests.planner.test_plan import LLAMA_70B, row_for

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# In float32, a CPU takes a fused kernel for these models' attention just as the planner's GPU does.
MODELS = (("distilbert/distilgpt2", "tp=2"), ("distilbert/distilgpt2", "pp=2"), ("openai-community/gpt2", "dp=2"))
LENGTH = 512


def recording():
    """Decoding has the most collectives for its time. Their cost is far below a step's noise, so it is counted apart."""
    engine = nn.Engine(nn.from_pretrained(SMOL, dtype=torch.float32))
    engine.add([1, 2, 3], max_new_tokens=100, stop_tokens=[])
    steps = [timed(engine.step) for _ in range(50)]
    with mock.patch.object(Usage, "add_wait") as waits:
        engine.step()
    usage = Usage()

    def record():
        usage.begin_call(time.monotonic(), counts=True)
        for _ in range(waits.call_count):
            usage.add_wait("tp", time.monotonic(), time.monotonic())
        usage.end_call(time.monotonic())

    return [timed(record) for _ in range(50)], steps


def whole_step(name):
    def train():
        model = nn.from_pretrained(name, dtype="float32")
        rows = 2 // raypar.current().layout.dp
        pipeline, optimizer = nn.pipeline(model, microbatches=rows), nn.optimizer(torch.optim.AdamW, model)
        for _ in range(2):
            pipeline.step(tokens(rows, LENGTH))
            optimizer.step()
            optimizer.zero_grad()

    return peak_bytes(train)


def measure():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        options = "plan", folder, "--devices", 64, "--memory", "80GiB", "--tokens", 4096, "--train"
        seconds = [timed(lambda: cli(*options, check=True)) for _ in range(3)]
    yield Result("`raypar plan`, 70B on 64 devices", seconds, "the limit", [10], at_most=1)
    with raypar.launch("tp=2", device="cpu") as world:
        ours, steps = world.run(recording)[0]
        yield Result(
            "recording for `stats()`, in a decoding step at tp=2",
            ours,
            "1% of that step",
            [each / 100 for each in steps],
            at_most=1,
        )
        for name, layout in MODELS:
            row = row_for(layout, name, train=True, tokens=LENGTH, dtype="float32")
            view, title = world.with_layout(layout), f"{name.partition('/')[2]} at {layout}"
            measured = view.run(measured_activations, name, 2, LENGTH, dtype="float32")[row.rank]
            yield Result(
                f"planned activations, {title}",
                [row.activations / 2**20],
                "measured",
                [measured / 2**20],
                at_most=1.2,
                unit="MiB",
            )
            measured = view.run(whole_step, name)[row.rank]
            yield Result(f"planned total, {title}", [row.total / 2**20], "measured", [measured / 2**20], unit="MiB")
