"""nn.Engine beside transformers' two ways to generate and llama.cpp, in float32 on the same cores."""

import itertools
import json
import os
import statistics
import tempfile
import time

import torch
import transformers

import raypar
from raypar import nn
from raypar.serve.schemas import Completion
from raypar.serve.web import Refusal
from tests.bench import llama_cpp
from tests.bench.common import Result, timed
from tests.bench.models import MODEL, Clock, whole

PROMPT, TOKENS, ROUNDS = 128, 32, 3
CORES = len(os.sched_getaffinity(0))
LAYOUTS = {1: "tp=2", 8: "tp=2", 32: "tp=2"}


def prompts_of(count, length):
    """Never the same twice, so that no run finds another's pages."""
    return torch.randint(100, 40_000, (count, length)).tolist()


class Ours:
    def __init__(self):
        self.engine = nn.Engine(nn.from_pretrained(MODEL, dtype=torch.float32), 1 << 30)

    @raypar.split(join="list")
    def step_seconds(self, prompts):
        """From when the last prompt has been read, so the first sequences are longer than the peers'."""
        requests = [self.engine.add(each, max_new_tokens=4 * TOKENS, stop_tokens=[]) for each in prompts]
        while requests[-1] not in self.engine.step():
            pass
        seconds = timed(lambda: [self.engine.step() for _ in range(TOKENS - 1)])
        for each in requests:
            self.engine.cancel(each)
        return seconds / (TOKENS - 1)

    def rollout(self, prompts, n):
        nn.rollout(self.engine, prompts, n, max_new_tokens=TOKENS, stop_tokens=[])

    @raypar.one_result
    def gaps(self, short, long):
        """Of another stream's tokens, while the long prompt is read."""
        other = self.engine.add(short, max_new_tokens=1000, stop_tokens=[])
        self.engine.step()
        self.engine.add(long, max_new_tokens=1)
        times = [time.perf_counter()]
        while len(self.engine._requests) > 1:
            assert other in self.engine.step()
            times.append(time.perf_counter())
        self.engine.cancel(other)
        return [after - before for before, after in itertools.pairwise(times)]


def generate(model, prompts, **options):
    ids = torch.tensor(prompts)
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=(clock := Clock()), **lengths, **options)
    return (clock[-1][0] - clock[0][0]) / (TOKENS - 1)


def continuous(model, prompts):
    """All prompts fit in its first step."""
    config = transformers.GenerationConfig(max_new_tokens=TOKENS, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = {"page_size": 32, "num_blocks": 8 * len(prompts), "max_batch_tokens": PROMPT * len(prompts)}
    outputs = model.generate_batch(
        prompts, config, transformers.ContinuousBatchingConfig(**sizes), record_timestamps=True, progress_bar=False
    )
    times = max((each.timestamps for each in outputs.values()), key=min)
    assert len(times) == TOKENS
    return (times[-1] - times[0]) / (TOKENS - 1)


@torch.inference_mode()
def limit(model, count):
    """For one sequence, a pass over the weights. For more, the step's matrix products."""
    weights = [each.weight for each in model.modules() if isinstance(each, torch.nn.Linear)]
    rows = {size: torch.ones(count, size) for size in {each.size(1) for each in weights}}

    def run():
        for each in weights:
            each.sum() if count == 1 else torch.nn.functional.linear(rows[each.size(1)], each)

    return statistics.median(timed(run) for _ in range(9))


def _decoding(model, gguf, count):
    ways = {"transformers' generate": lambda: generate(model, prompts_of(count, PROMPT), do_sample=False)}
    if count == 32:
        ways["transformers' continuous batching"] = lambda: continuous(model, prompts_of(count, PROMPT))
    if llama_cpp.PROGRAM:
        ways["llama.cpp"] = lambda: llama_cpp.step_seconds(gguf, count, PROMPT, TOKENS, CORES)
    if count != 8:
        ways["a pass over the weights" if count == 1 else "its matrix products alone"] = lambda: limit(model, count)
    with raypar.launch(LAYOUTS[count], device="cpu") as world:
        engine = world.spawn(Ours)
        engine.step_seconds(prompts_of(min(count, 2), PROMPT))
        ways = {"ours": lambda: max(engine.step_seconds(prompts_of(count, PROMPT)))} | ways
        ours, *theirs = zip(*([way() for way in ways.values()] for _ in range(ROUNDS)), strict=True)
    name = f"a step of decoding {count} sequence{'s' * (count > 1)}, {LAYOUTS[count]}"
    for peer, samples in zip(list(ways)[1:], theirs, strict=True):
        if peer == "llama.cpp":
            yield Result(name, ours, peer, samples, at_least=0.7 if count == 1 else 1.8)
        elif peer.startswith("transformers"):
            yield Result(name, ours, peer, samples, at_least={1: 1.3, 8: 1, 32: 1.5}[count])
        else:
            yield Result(name, ours, peer, samples, at_most=2 if count == 1 else 1.3)


def _prompts(model):
    with raypar.launch(LAYOUTS[32], device="cpu") as world:
        engine = world.spawn(Ours)
        ours = [timed(lambda: engine.rollout(prompts_of(4, 512), 8)) for _ in range(ROUNDS)]
        gaps = engine.gaps(*prompts_of(1, 8), *prompts_of(1, 4096))
    theirs = [timed(lambda: generate(model, prompts_of(4, 512), do_sample=True, top_k=0, num_return_sequences=8))]
    yield Result("8 answers to each of 4 prompts of 512 tokens", ours, "transformers' generate", theirs, at_least=3)
    name = "the longest gap in a stream while a 4,096-token prompt is read"
    yield Result(name, [max(gaps)], "that prompt's time", [sum(gaps)], at_most=0.1)


def _refusing():
    def refuse():
        try:
            Completion.read(body)
        except Refusal:
            return
        raise AssertionError("it was accepted")

    body = json.dumps({"model": MODEL, "prompt": [None] * 200_000}, separators=(",", ":")).encode()
    return Result("refusing a prompt of 200,000 nulls", [timed(refuse) for _ in range(9)], "0.1 s", [0.1], at_most=1)


def measure():
    torch.set_num_threads(CORES)
    model = whole()
    if not llama_cpp.PROGRAM:
        print(f"Its rows are left out: {llama_cpp.__doc__}")
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        llama_cpp.write(model, file.name)
        for count in LAYOUTS:
            yield from _decoding(model, file.name, count)
    yield from _prompts(model)
    yield _refusing()
