"""A training step beside torchrun with DDP, FSDP2 and torch's own tensor parallelism, on the same two cores."""

import json
import os
import re
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import raypar
from raypar import nn
from tests.bench.common import Result, timed
from tests.helpers import TORCHRUN, python

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, LENGTH = 4, 256  # Of the whole batch.
ROUNDS, WARM, STEPS = 2, 2, 3
PRODUCTS = re.compile(r"aten::(add|b)?mm$|flash_attention")
OPTIONS = {"lr": 1e-4, "fused": True}


def rows(index=0, count=1):
    return torch.randint(49152, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0)).chunk(count)[index]


def _timed_steps(step):
    seconds = []
    for _ in range(WARM + STEPS):
        dist.barrier()
        started = time.perf_counter()
        loss = step()
        dist.barrier()
        seconds.append(time.perf_counter() - started)
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return {"seconds": seconds[WARM:], "peak": peak.item(), "loss": loss}


def _our_step(name, **options):
    me = raypar.current()
    model = nn.from_pretrained(name, dtype=torch.float32, **options).train()
    pipeline = nn.pipeline(model)
    optimizer = nn.optimizer(torch.optim.AdamW, model, lr=OPTIONS["lr"])

    def step():
        optimizer.zero_grad()
        loss = pipeline.step({"input_ids": rows(me.coords.dp, me.layout.dp)})
        optimizer.step()
        return loss

    return step


def _ours(name, **options):
    return _timed_steps(_our_step(name, **options))


def _over_its_products(step):
    """A step's seconds, and those of the matrix products and attention in it, as torch's profiler records them."""
    found = [], []
    for _ in range(WARM):
        step()
    for _ in range(STEPS):
        with torch.profiler.profile() as profile:
            step()
        found[0].append(timed(step))
        found[1].append(
            sum(event.self_cpu_time_total for event in profile.events() if PRODUCTS.search(event.name)) / 1e6
        )
    return found


def _one_rank(who):
    if who == "raypar":
        return _over_its_products(_our_step(MODEL))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIONS)

    def step():
        optimizer.zero_grad()
        model(input_ids=rows(), labels=rows(), use_cache=False).loss.backward()
        optimizer.step()

    return _over_its_products(step)


def _kernels(out):
    """On the simulated device, in bfloat16: the kernels of a step with clipping, raypar's and then transformers'."""
    import standin_native as native

    raypar.init()
    ids, counts = rows()[:1, :32], []
    for who in ("raypar", "transformers"):
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).train().cuda()
        pipeline = nn.pipeline(model) if who == "raypar" else None
        optimizer = (
            nn.optimizer(torch.optim.AdamW, model) if pipeline else torch.optim.AdamW(model.parameters(), **OPTIONS)
        )
        for _ in range(2):
            before = native.kernels()
            if pipeline:
                pipeline.step({"input_ids": ids})
                nn.clip_grad_norm(model, 1.0)
            else:
                (loss := model(input_ids=ids.cuda(), labels=ids.cuda(), use_cache=False).loss).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                loss.item()
            optimizer.step()
            optimizer.zero_grad()
        counts.append(native.kernels() - before)
    Path(out).write_text(json.dumps(counts))


def _theirs(peer, name, out):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.set_num_threads(1)
    mesh = dist.init_device_mesh("cpu", (2,))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    ids = rows() if peer == "torch's tp" else rows(dist.get_rank(), 2)
    if peer == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif peer.startswith("FSDP2"):
        for each in (*model.model.layers, model):
            fully_shard(each, mesh=mesh, reshard_after_forward=None if peer.endswith("resharding") else False)
    else:
        plan = {"self_attn.[qkv]_proj": ColwiseParallel(), "self_attn.o_proj": RowwiseParallel()}
        plan |= {
            "mlp.gate_proj": ColwiseParallel(),
            "mlp.up_proj": ColwiseParallel(),
            "mlp.down_proj": RowwiseParallel(),
        }
        for layer in model.model.layers:
            parallelize_module(layer, mesh, plan)
    kinds = dict.fromkeys(map(type, model.parameters()))  # A fused step takes DTensors or plain tensors, not both.
    groups = [{"params": [each for each in model.parameters() if type(each) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, **OPTIONS)

    def step():
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach())
        return loss.item() / 2

    found = _timed_steps(step)
    if dist.get_rank() == 0:
        Path(out).write_text(json.dumps(found))
    os._exit(0)  # Freeing DDP's plain Gloo group can deadlock with that group's threads.


def _compare(title, layout, name, peers, at_least, folder, **options):
    runs = {who: [] for who in ("raypar", *peers)}
    for _ in range(ROUNDS):
        with raypar.launch(layout, device="cpu") as world:
            runs["raypar"].append(world.run(_ours, name, **options)[0])
        for peer in peers:
            ran = python(*TORCHRUN, "--nproc-per-node=2", "-m", __spec__.name, peer, name, folder / "out", seconds=240)
            assert not ran.returncode, ran.stderr
            runs[peer].append(json.loads((folder / "out").read_text()))
            torch.testing.assert_close(runs[peer][-1]["loss"], runs["raypar"][-1]["loss"], rtol=2e-3, atol=0)
    seconds = {who: [each for run in done for each in run["seconds"]] for who, done in runs.items()}
    peaks = {who: [run["peak"] for run in done] for who, done in runs.items()}
    for peer in sorted(peers, key=lambda who: statistics.median(seconds[who])):
        yield Result(f"a training step of {title}, {layout}", seconds["raypar"], peer, seconds[peer], at_least=at_least)
        most = 0.7 if peer == "DDP" else 1
        yield Result("a rank's peak memory in it", peaks["raypar"], peer, peaks[peer], at_most=most, unit="MiB")


def _saving_and_checking(folder):
    model = nn.from_pretrained(MODEL, dtype=torch.float32).train()
    pipeline = nn.pipeline(model)
    optimizer = nn.optimizer(torch.optim.AdamW, model, **OPTIONS)
    step = timed(lambda: (pipeline.step({"input_ids": rows(dist.get_rank(), 2)}), optimizer.step()))
    found = {"step": [step], "check": [], "waiting": [], "background": []}
    for _ in range(3):
        found["check"].append(timed(lambda: nn.check_replicas(model)))
        found["waiting"].append(timed(lambda: nn.save(folder, model, optimizer)))
        started = time.perf_counter()
        saving = nn.save(folder, model, optimizer, wait=False)
        found["background"].append(time.perf_counter() - started)
        saving.result()
    return found


def measure():
    from raypar.nn.training.pipeline import STEPS_PER_CHECK

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from _compare("SmolLM2-135M", "dp=2", MODEL, ("DDP", "FSDP2"), 1.1, folder)
        yield from _compare(
            "the same, fully sharded", "dp=2", MODEL, ("FSDP2, resharding",), 1, folder, fully_shard=True
        )
        for who, most in (("raypar", 1.15), ("transformers", None)):
            with raypar.launch("dp=1", device="cpu", cpus_per_rank=2) as world:
                steps, products = world.run(_one_rank, who)[0]
            yield Result(f"a step of {who} on one rank", steps, "its products and attention", products, at_most=most)
        ran = python("-m", "tests.standin", sys.executable, "-m", __spec__.name, "kernels", folder / "out", seconds=600)
        assert not ran.returncode, ran.stderr
        ours, theirs = json.loads((folder / "out").read_text())
        yield Result("a step on the simulated device", [ours], "transformers", [theirs], at_most=1, unit="kernels")
        # SmolLM2's 9 and 3 heads do not divide, which torch needs.
        config = transformers.AutoConfig.from_pretrained(MODEL, num_attention_heads=8, num_key_value_heads=4)
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "even")
        yield from _compare("the same with 8 and 4 heads", "tp=2", folder / "even", ("torch's tp",), 1.3, folder)
        with raypar.launch("dp=2", device="cpu") as world:
            found = world.run(_saving_and_checking, folder / "checkpoint")[0]
    yield Result("`save(wait=False)` blocks, dp=2", found["background"], "`save`", found["waiting"], at_least=2)
    steps = [STEPS_PER_CHECK * each for each in found["step"]]
    checked = [steps[0] + each for each in found["check"]]
    yield Result(f"{STEPS_PER_CHECK} steps and `check_replicas`", checked, "the steps alone", steps, at_most=1.005)


if __name__ == "__main__":
    _kernels(sys.argv[2]) if sys.argv[1] == "kernels" else _theirs(*sys.argv[1:])
