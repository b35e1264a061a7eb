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
from raypar.nn.inference.adapter_mix import Adapter
from raypar.serve.openai.protocol import CompletionRequest
from raypar.serve.web import Refusal
from tests.bench import llama_cpp
from tests.bench.common import Result, timed
from tests.bench.models import MODEL, Clock, whole

PROMPT, TOKENS, ROUNDS = 128, 32, 3
PARAGRAPH = (
    "The lighthouse stood on a rock two miles from the harbour. Every evening its keeper climbed ninety steps, trimmed the "
    "wick and wrote the wether in a book. In winter the supply boat came only once a month, so he baked his own bread and "
    "mended his own coat. When a ship passed in the night he noted the hour, and wondered where it was going. After thirty "
    "years the light was made electric, and he moved to a small house from which he could still see it."
)
CORES = len(os.sched_getaffinity(0))


def prompts_of(count, length):
    """Never the same twice, so that no run finds another's pages."""
    return torch.randint(100, 40_000, (count, length)).tolist()


def adapter_of(model, number):
    """Of rank 8, on all the layers' linear modules."""
    layers = {path: each for path, each in model.named_modules() if path.endswith("_proj")}
    factors = {
        path: tuple(torch.randn(8, size) / 100 for size in reversed(each.weight.shape)) for path, each in layers.items()
    }
    return Adapter(str(number), factors)


def host_seconds():
    """Whole steps of 256 requests with penalties and masks, on a model so small that nearly all is the host's work."""
    sizes = {
        "hidden_size": 2,
        "num_attention_heads": 1,
        "intermediate_size": 2,
        "num_hidden_layers": 1,
        "vocab_size": 64,
    }
    engine = nn.Engine(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), speculate=True)
    options = {"temperature": 1.0, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "stop_tokens": []}
    requests = [engine.add([3 + at % 60], max_new_tokens=99, **options) for at in range(256)]
    masks = dict.fromkeys(requests, b"\xff" * 8)
    return [timed(lambda: engine.step(masks)) for _ in range(TOKENS * 2)][TOKENS:]


class Ours:
    def __init__(self, lean=True):
        transformers.logging.disable_progress_bar()
        model = nn.from_pretrained(MODEL, dtype=torch.float32)
        if not lean:
            model.model.layers[0].register_forward_hook(lambda *_: None)
        self.engine = nn.Engine(model, 1 << 30)
        self.guessing = nn.Engine(model, 1 << 28, speculate=True)
        assert self.engine.compile([adapter_of(model, 0)]) == lean, "it needs a C++ compiler"

    @raypar.one_result
    def step_seconds(self, prompts, with_adapters=False):
        """From when the last prompt has been read, so the first sequences are longer than the peers'."""
        adapters = [adapter_of(self.engine._arguments[0], at) if with_adapters else None for at in range(len(prompts))]
        requests = [
            self.engine.add(prompt, max_new_tokens=4 * TOKENS, stop_tokens=[], adapter=adapter)
            for prompt, adapter in zip(prompts, adapters, strict=True)
        ]
        while requests[-1] not in self.engine.step():
            pass
        seconds = timed(lambda: [self.engine.step() for _ in range(TOKENS - 1)])
        for each in requests:
            self.engine.cancel(each)
        return seconds / (TOKENS - 1)

    @raypar.one_result
    def answer(self, prompt, guesses, **options):
        """The seconds from an answer's first token to its last, and its tokens."""
        engine = self.guessing if guesses else self.engine
        request = engine.add(prompt, max_new_tokens=3 * TOKENS, stop_tokens=[], **options)
        while request not in engine.step():
            pass
        began, tokens = time.perf_counter(), []
        while engine.has_requests():
            tokens += engine.step()[request].tokens
        return time.perf_counter() - began, tokens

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
        {1: 2, 8: 1, 32: 1.5}[count],
    )
    if count == 32:
        peers["transformers' continuous batching"] = lambda each: continuous(model, each), 1.5
    if llama_cpp.PROGRAM:
        seconds = functools.partial(llama_cpp.step_seconds, gguf, count, PROMPT, TOKENS, CORES)
        peers["llama.cpp"] = lambda _: seconds(), {1: 1, 8: 2, 32: 2.5}[count]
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


def _adapters(engine):
    samples = [[engine.step_seconds(prompts_of(8, PROMPT), mixed) for mixed in (True, False)] for _ in range(ROUNDS)]
    mixed, plain = zip(*samples, strict=True)
    return Result("a step of 8 sequences with 8 adapters", mixed, "the same with none", plain, at_least=0.8)


def _speculation(engine):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    for name, text, options, target in (
        (
            "rewriting a text",
            f"{PARAGRAPH}\n\nThe same again, with its spelling corrected:\n\nThe lighthouse stood",
            {},
            1.8,
        ),
        ("free text", "Once upon a time", {"temperature": 0.8, "seed": 0}, 0.97),
    ):
        runs = [
            [engine.answer(tokenizer(text).input_ids, guesses, **options) for guesses in (True, False)]
            for _ in range(5)
        ]
        assert all(guessed[1] == plain[1] for guessed, plain in runs)
        guessed, plain = ([run[at][0] for run in runs] for at in (0, 1))
        yield Result(f"{name}, with speculation", guessed, "without", plain, at_least=target)


def _prompts(engine, model):
    ours = [timed(lambda: engine.rollout(prompts_of(4, 512), 8)) for _ in range(ROUNDS)]
    theirs = [timed(lambda: generate(model, prompts_of(4, 512), do_sample=True, top_k=0, num_return_sequences=8))]
    yield Result("8 answers to each of 4 prompts of 512 tokens", ours, "transformers' generate", theirs, at_least=3)
    gaps = engine.gaps(*prompts_of(1, 8), *prompts_of(1, 4096))
    name = "the longest gap in a stream while a 4,096-token prompt is read"
    yield Result(name, [max(gaps)], "that prompt's time", [sum(gaps)], at_most=0.1)


def _stages():
    def seconds(is_overlapped):
        engine = nn.Engine(nn.from_pretrained(MODEL, dtype=torch.float32), 1 << 28)
        torch.manual_seed(0)
        for prompt in prompts_of(8, 8):
            engine.add(prompt, max_new_tokens=TOKENS + 1, stop_tokens=[])
        engine.step()
        steps = (
            (lambda: engine._run({}, lambda: True)) if is_overlapped else lambda: [engine.step() for _ in range(TOKENS)]
        )
        return timed(steps) / TOKENS

    with raypar.launch("pp=2", device="cpu") as world:
        world.run(lambda: os.environ.update(TORCH_COMPILE_DISABLE="1"))
        ours, drained = zip(
            *([world.run(seconds, way)[0] for way in (True, False)] for _ in range(ROUNDS)), strict=True
        )
    return Result("a step of 8 sequences at pp=2", ours, "stages that wait between steps", drained, at_least=1.05)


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
        yield _adapters(engine)
        yield from _speculation(engine)
        yield from _prompts(engine, model)
        yield Result(
            "the host's work in a step of 256 requests", world.run(host_seconds)[0], "3 ms", [0.003], at_most=1
        )
    yield _stages()
    yield _refusing()
