"""nn.Engine beside transformers' two ways to generate and llama.cpp, in float32 on the same cores."""

import functools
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
from raypar.serve.openai.protocol import CompletionRequest
from raypar.serve.web import Refusal
from tests.bench import llama_cpp
from tests.bench.common import Result, timed
from tests.bench.models import MODEL, Clock, whole

PROMPT, TOKENS, ROUNDS = 128, 32, 3
CORES = len(os.sched_getaffinity(0))


def prompts_of(count, length):
    """Never the same twice, so that no run finds another's pages."""
    return torch.randint(100, 40_000, (count, length)).tolist()


class Ours:
    def __init__(self, lean=True):
        transformers.logging.disable_progress_bar()
        model = nn.from_pretrained(MODEL, dtype=torch.float32)
        if not lean:
            model.model.layers[0].register_forward_hook(lambda *_: None)
        self.engine = nn.Engine(model, 1 << 30)

    @raypar.one_result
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


def _decoding(world, engine, model, gguf, count):
    peers = {}  # Each with its target.
    peers["transformers' generate"] = (
        lambda each: generate(model, each, do_sample=False),
        {1: 1.3, 8: 1, 32: 1.5}[count],
    )
    if count == 32:
        peers["transformers' continuous batching"] = lambda each: continuous(model, each), 1.5
    if llama_cpp.PROGRAM:
        seconds = functools.partial(llama_cpp.step_seconds, gguf, count, PROMPT, TOKENS, CORES)
        peers["llama.cpp"] = lambda _: seconds(), 0.7 if count == 1 else 1.8
    if count == 1:
        peers["the engine on transformers' modules"] = world.spawn(Ours, lean=False).step_seconds, 1.2
    ways = [engine.step_seconds, lambda _: limit(model, count), *(way for way, _ in peers.values())]
    ours, least, *theirs = zip(*([way(prompts_of(count, PROMPT)) for way in ways] for _ in range(ROUNDS)), strict=True)
    name = f"a step of decoding {count} sequence{'s' * (count > 1)}"
    for (peer, (_, target)), samples in zip(peers.items(), theirs, strict=True):
        yield Result(name, ours, peer, samples, at_least=target)
    if count == 1:
        yield Result(name, ours, "a pass over the weights", least)
    if count == 32:
        yield Result(name, ours, "its matrix products alone", least, at_most=1.3)


def _prompts(engine, model):
    ours = [timed(lambda: engine.rollout(prompts_of(4, 512), 8)) for _ in range(ROUNDS)]
    theirs = [timed(lambda: generate(model, prompts_of(4, 512), do_sample=True, top_k=0, num_return_sequences=8))]
    yield Result("8 answers to each of 4 prompts of 512 tokens", ours, "transformers' generate", theirs, at_least=3)
    gaps = engine.gaps(*prompts_of(1, 8), *prompts_of(1, 4096))
    name = "the longest gap in a stream while a 4,096-token prompt is read"
    yield Result(name, [max(gaps)], "that prompt's time", [sum(gaps)], at_most=0.1)


def _refusing():
    def refuse():
        try:
            CompletionRequest.read(body)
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
    with (
        tempfile.NamedTemporaryFile(suffix=".gguf") as file,
        raypar.launch("dp=1", device="cpu", cpus_per_rank=CORES) as world,
    ):
        llama_cpp.write(model, file.name)
        engine = world.spawn(Ours)
        for count in (1, 8, 32):
            yield from _decoding(world, engine, model, file.name, count)
        yield from _prompts(engine, model)
    yield _refusing()
