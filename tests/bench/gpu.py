"""`make bench-gpu`: a random Llama of 1.2B parameters on one GPU, beside transformers. Nothing is downloaded.

Each row is printed as it comes. One that fails costs only itself, and none starts or runs on after `SECONDS`. On the
simulated device the model is tiny and the figures mean nothing: that only shows that this code runs.
"""

import gc
import statistics
import sys
import time

from tests import loopback, standin

loopback.confine()

import torch  # noqa: E402
import transformers  # noqa: E402

import raypar  # noqa: E402
from raypar import nn  # noqa: E402
from raypar.nn.training.throughput import peak_of  # noqa: E402
from raypar.util.messages import headline  # noqa: E402

SECONDS = 450
IS_SIMULATED = standin.is_installed()
# Llama 3.2 1B's.
SIZES = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8}
MICROBATCHES, ROWS, TOKENS = 2, 4, 2048  # In a training step, in a microbatch and in a row.
PROMPT, NEW_TOKENS = 128, 33
STEPS, COPIED_BYTES = 5, 2 << 30
if IS_SIMULATED:
    SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    TOKENS, PROMPT, NEW_TOKENS, STEPS, COPIED_BYTES = 16, 4, 5, 1, 1 << 20


def llama():
    gc.collect()  # The last row's model.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    config = transformers.LlamaConfig(**SIZES, max_position_embeddings=TOKENS, tie_word_embeddings=True)
    with raypar.current().device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def random_ids(rows, length):
    return torch.randint(SIZES["vocab_size"], (rows, length))


def median_seconds(run, warm=2):
    samples = []
    for _ in range(warm + STEPS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        run()
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples[warm:])


class Trainer:
    """With float32 masters."""

    def __init__(self, compiled=False):
        self.model = llama()
        self.pipeline = nn.pipeline(self.model, microbatches=MICROBATCHES, compile=compiled and not IS_SIMULATED)
        self.optimizer = nn.optimizer(torch.optim.AdamW, self.model, lr=1e-5)

    def step(self):
        self.pipeline.step({"input_ids": random_ids(MICROBATCHES * ROWS, TOKENS)})
        nn.clip_grad_norm(self.model, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


@raypar.stateful("model", "optimizer", every=1)
class StatefulTrainer(Trainer):
    pass


class PlainTrainer:
    """All in bfloat16, which is less work than raypar does, and with torch's own choice of attention."""

    def __init__(self, compiled):
        torch.backends.cuda.enable_cudnn_sdp(True)
        self.model = llama()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        if compiled:
            self.model.compile(backend="aot_eager" if IS_SIMULATED else "inductor")  # It has no Triton.

    def step(self):
        for ids in random_ids(MICROBATCHES * ROWS, TOKENS).to(self.model.device).split(ROWS):
            (self.model(input_ids=ids, labels=ids, use_cache=False).loss / MICROBATCHES).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def training(make, *args):
    """The operations are counted as in the PaLM paper's appendix B."""
    trainer = make(*args)
    rate = MICROBATCHES * ROWS * TOKENS / median_seconds(trainer.step)
    operations = 6 * trainer.model.num_parameters() + 12 * SIZES["num_hidden_layers"] * SIZES["hidden_size"] * TOKENS
    peak = peak_of(raypar.current().device)
    share = f"MFU {rate * operations / peak:.1%}" if peak else f"{rate * operations / 1e12:.0f} TFLOP/s"
    return f"{rate:,.0f} tokens/s, {share}, peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"


def decoding(count):
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each of transformers' tokens.
    model, prompts = llama().eval(), random_ids(count, PROMPT)
    ours, theirs, least = _engine_step(model, prompts), _generate_step(model, prompts), _memory_step(model, count)
    return (
        f"{count / ours:,.0f} tokens/s, {ours * 1e3:.1f} ms a step: {theirs / ours:.2f}× transformers' {count / theirs:,.0f},"
        f" and {least / ours:.0%} of the {count / least:,.0f} that the memory's bandwidth allows"
    )


def _engine_step(model, prompts):
    engine = nn.Engine(model)
    requests = [engine.add(prompt.tolist(), max_new_tokens=2 * NEW_TOKENS, stop_tokens=[]) for prompt in prompts]
    samples = []
    while engine.has_requests():
        began = time.perf_counter()
        if len(engine.step()) == len(requests):  # All prompts have been read, and no answer has ended.
            samples.append(time.perf_counter() - began)
    return statistics.median(samples)


def _generate_step(model, prompts):
    ids = prompts.to(model.device)

    def seconds(count):
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return median_seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options), warm=1)

    return (seconds(NEW_TOKENS) - seconds(1)) / (NEW_TOKENS - 1)


def _memory_step(model, count):
    """The time to read the weights and the cache once, at the speed of a large copy."""
    source, target = torch.zeros(2, COPIED_BYTES, dtype=torch.uint8, device=model.device)
    bandwidth = 2 * COPIED_BYTES / median_seconds(lambda: target.copy_(source))
    config = model.config
    cached = count * (PROMPT + NEW_TOKENS) * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return (model.num_parameters() + cached) * torch.bfloat16.itemsize / bandwidth


def snapshot(world, deadline):
    """From the caller, which is who waits for it."""

    def step_seconds(kind):
        trainer, samples = world.spawn(kind), []
        for _ in range(4):
            began = time.monotonic()
            trainer.step.submit().result(max(0, deadline - began))
            samples.append(time.monotonic() - began)
        return statistics.median(samples[1:]), world.run(
            raypar.readonly(lambda it: it.model.num_parameters()), trainer
        )[0]

    (plain, _), (stateful, parameters) = step_seconds(Trainer), step_seconds(StatefulTrainer)
    size, cost = 14 * parameters / 2**30, stateful - plain  # Weights, masters and two moments.
    return f"{cost:.2f} s for {size:.1f} GiB, {size / cost:.1f} GiB/s, or {cost / plain:.1f} steps"


def main():
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To try this code: python -m tests.standin python -m tests.bench.gpu")
    deadline, failures = time.monotonic() + SECONDS, 0
    with raypar.launch("dp=1", device="cuda") as world:

        def on_rank(function, *args):
            return lambda: world.submit(function, *args).result(max(0, deadline - time.monotonic()))[0]

        rows = {
            "device": on_rank(lambda: f"{torch.cuda.get_device_name()}, torch {torch.__version__}"),
            "training, raypar": on_rank(training, Trainer),
            "training, compiled raypar": on_rank(training, Trainer, True),
            "training, transformers": on_rank(training, PlainTrainer, False),
            **{f"decoding {count}": on_rank(decoding, count) for count in (1, 32, 256)},
            "training, compiled transformers": on_rank(training, PlainTrainer, True),
            "a snapshot": lambda: snapshot(world, deadline),
        }
        for title, measure in rows.items():
            try:
                print(f"{title}: {measure()}", flush=True)
            except TimeoutError:
                sys.exit(f"{title}: FAILED to end within {SECONDS} s of the start")
            except raypar.RayparError as error:
                failures += 1
                print(f"{title}: FAILED. {headline(error)}", flush=True)
                world.restart()
    return int(bool(failures))


if __name__ == "__main__":
    from tests.bench.gpu import main  # So that the rank imports this module, and gets no copy of it.

    sys.exit(main())
