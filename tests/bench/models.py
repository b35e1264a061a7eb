"""raypar.nn on a real model, beside transformers on the same cores."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import ray
import torch
import transformers

import raypar
from raypar import nn
from raypar.nn.checks.inputs import require_same_input
from tests.bench.common import Result, timed
from tests.helpers import ROOT, TORCHRUN, python

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 32


def prompt(question="Tell me a long story about a lighthouse keeper."):
    messages = [{"role": "user", "content": question}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def whole(**options):
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **options)


class Clock(list):
    """A streamer for transformers' generate, which gives it the prompt first."""

    def put(self, tokens):
        self.append((time.perf_counter(), tokens.flatten()[-1].item()))

    def end(self):
        del self[0]


def their_tokens(model, ids):
    model.generate(torch.tensor([ids]), max_new_tokens=TOKENS, do_sample=False, streamer=(clock := Clock()))
    return clock


class Ours:
    def __init__(self):
        self.model = nn.from_pretrained(MODEL, dtype=torch.float32)

    @raypar.one_result
    def write(self, ids):
        yield from nn.generate(self.model, [ids], max_new_tokens=TOKENS)


def _our_tokens(writer, ids):
    return [(time.perf_counter(), token) for (token,) in writer.write.stream(ids)]


def _compare(ours, theirs):
    """Seconds per token of each run but the first."""
    assert len({tuple(token for _, token in run) for run in (*ours, *theirs)}) == 1, "the tokens differ"
    return ([(run[-1][0] - run[0][0]) / (len(run) - 1) for run in runs[1:]] for runs in (ours, theirs))


def _decoding():
    ids, model, cores = prompt(), whole(), len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)
    with raypar.launch("tp=2", device="cpu") as world:
        writer = world.spawn(Ours)
        ours, theirs = _compare(
            *zip(*[(_our_tokens(writer, ids), their_tokens(model, ids)) for _ in range(9)], strict=True)
        )
    yield Result("decoding a token, tp=2", ours, "transformers, one process", theirs, at_least=1.2)
    with raypar.launch("tp=3", device="cpu") as world:
        writer = world.spawn(Ours)
        runs = [_our_tokens(writer, ids) for _ in range(5)]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": str(max(1, cores // 3))}
    done = python(*TORCHRUN, "--nproc-per-node", 3, "-m", __name__, env=env, seconds=600)
    assert done.returncode == 0, done.stderr
    ours, theirs = _compare(runs, json.loads(done.stdout.splitlines()[-1]))
    yield Result("decoding a token, tp=3", ours, "transformers' tensor parallelism", theirs, at_least=3)


def _peak_mib(sharded):
    """Above this process's memory with the libraries loaded, through loading and one forward pass."""

    def status(field):
        return next(
            int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line
        )

    assert transformers.LlamaForCausalLM and transformers.AutoModelForCausalLM
    Path("/proc/self/clear_refs").write_text("5")
    empty, batch = status("VmRSS"), {"input_ids": torch.arange(8)[None]}
    with torch.no_grad():
        nn.pipeline(Ours().model)(batch) if sharded else whole()(**batch)
    return (status("VmHWM") - empty) / 1024


def _steps_with_and_without_the_check():
    """The check by itself, added to a step of a small model that is not checked."""
    layers = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512))
    model, rows = nn.tensor_parallel(layers, {"0": "column", "2": "row"}), torch.ones(256, 512)
    model[0].checks_input = False
    steps = [timed(lambda: model(rows).sum().backward()) for _ in range(50)]
    checks = [timed(lambda: require_same_input(rows, raypar.current())) for _ in range(500)]
    return [step + statistics.median(checks) for step in steps], steps


def measure():
    yield from _decoding()
    with raypar.launch("tp=2", device="cpu") as world:
        checked, unchecked = world.run(_steps_with_and_without_the_check)[0]
    yield Result("a step with the check of tp inputs", checked, "without", unchecked, at_most=1.005)
    alone = ray.get(ray.remote(max_calls=1)(_peak_mib).remote(False))
    for layout in ("tp=2", "pp=2"):
        with raypar.launch(layout, device="cpu") as world:
            peak = max(world.run(_peak_mib, True))
        yield Result(
            f"a rank's peak memory, {layout}", [peak], "transformers, one process", [alone], at_most=0.65, unit="MiB"
        )


if __name__ == "__main__":
    peer = whole(distributed_config=transformers.DistributedConfig(tp_size=3))
    assert any(type(each).__name__ == "DTensor" for each in peer.parameters()), "it is not sharded"
    timed = [their_tokens(peer, prompt()) for _ in range(3)]
    if os.environ["RANK"] == "0":
        print(json.dumps(timed), file=sys.stdout)
