import argparse
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import transformers

import raypar
from tests.helpers import DEVICE, ROOT, python, this_ray
from tests.nn.oracle import tiny

JOBS = ROOT / "deploy" / "jobs"


def job_in(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(tmp_path / "start")
    tiny("llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "start")
    job = [
        JOBS / "finetune.py",
        JOBS / "reviews.txt",
        "--model",
        tmp_path / "start",
        "--out",
        tmp_path,
    ]
    job += ["--length", "9", "--batch-size", "3", "--lr", "0.01", "--save-every", "2", "--check"]
    return job


@pytest.mark.long
def test_finetuning_refuses_the_checkpoint_of_another_text(local_ray, tmp_path):
    job = [*job_in(tmp_path), "--layout", "dp=1", "--steps", "1"]
    assert python(*job, env=this_ray()).returncode == 0
    other = python(job[0], ROOT / "LICENSE", *job[2:], env=this_ray())
    assert other.returncode == 1 and "has a run on another text" in other.stderr


CHAT = [
    {"role": "user", "content": "Say assistant."},
    {"role": "assistant", "content": "assistant"},
    {"role": "user", "content": "And in French?"},
    {"role": "assistant", "content": "Ça se dit\u2028pareil."},
]


def test_lora_on_chats_has_one_processs_losses(local_ray, tmp_path, long):
    job = job_in(tmp_path)
    job[1] = tmp_path / "chats.jsonl"
    job[1].write_text("\n".join(json.dumps({"messages": each}) for each in (CHAT, CHAT[:2])))
    for layout, steps in (("tp=2,pp=2", 3), ("dp=2", 5))[not long :]:
        ran = python(
            *job, "--lora", "--fully-shard", "--length", "90", "--layout", layout, "--steps", steps, env=this_ray()
        )
        assert ran.returncode == 0 and "Largest difference" in ran.stdout, ran.stderr
        assert "«assistant<|im_end|>»" in ran.stdout and "«Ça se dit\u2028pareil.<|im_end|>»" in ran.stdout
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def test_epochs_a_schedule_and_a_held_out_loss_reach_tensorboard_and_a_bucket(local_ray, bucket, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job = [*job_in(tmp_path), "--layout", "dp=2", "--epochs", 1.5, "--batch-size", 7, "--held-out", 0.2, "--keep", 2]
    job += ["--schedule", "cosine", "--warmup", 2, "--tensorboard", tmp_path / "board", "--out", "s3://runs/job"]
    ran = python(*job, env=this_ray())
    assert ran.returncode == 0 and "Largest difference" in ran.stdout, ran.stderr
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    rates, held_out = ([each.value for each in board.Scalars(name)] for name in ("share of the rate", "held-out loss"))
    assert (
        rates[:3] == [0.5, 1, 1] and 0 < rates[-1] < 0.6 and len(raypar.nn.checkpoints("s3://runs/job/checkpoint")) == 2
    )
    monkeypatch.syspath_prepend(JOBS)
    from finetune_data import Examples

    folder = raypar.storage.local_copy("s3://runs/job/model")
    args = argparse.Namespace(file=job[1], encoding="utf-8", length=9, held_out=0.2, batch_size=99)
    [batch] = Examples(args, transformers.AutoTokenizer.from_pretrained(folder)).held_out()
    assert held_out[-1] == pytest.approx(
        transformers.AutoModelForCausalLM.from_pretrained(folder)(**batch).loss.item(), rel=1e-4
    )


@pytest.mark.long
def test_finetuning_survives_a_kill_resumes_under_another_layout(local_ray, tmp_path):
    job = job_in(tmp_path)
    command, lines = [sys.executable, *job, "--layout", "pp=2", "--steps", "12"], []
    with subprocess.Popen(command, env=this_ray(), stdout=subprocess.PIPE, text=True) as first:
        for line in first.stdout:
            lines.append(line)
            if line.startswith("step 3 "):
                os.kill(int(re.search(r"pids \[(\d+)", "".join(lines))[1]), signal.SIGKILL)
    assert first.returncode == 0 and re.search(
        r"(?s)death: Rank 0.*replacement: Rank 0 .*step 12 .*Largest", "".join(lines)
    )
    assert re.findall(r"step (\d+) loss", "".join(lines)) == [str(step) for step in range(1, 13)]

    second = python(*job, "--layout", "dp=2", "--steps", "14", env=this_ray())
    assert second.returncode == 0 and re.findall(r"step (\d+)", second.stdout) == ["12", "13", "14"], second.stderr


@pytest.mark.long
@pytest.mark.skipif(DEVICE == "cuda", reason="a CPU is slow in bfloat16; tests/gpu runs this job on a tiny model")
@pytest.mark.timeout(600)
def test_grpos_reward_rises_through_a_kill(local_ray):
    command, lines = [sys.executable, JOBS / "grpo.py", "--steps", "16"], []
    with subprocess.Popen(command, env=this_ray(), stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout:
            lines.append(line)
            if line.startswith("step 3 "):
                os.kill(int(re.search(r"pids \[(\d+)", "".join(lines))[1]), signal.SIGKILL)
    rewards = list(map(float, re.findall(r"step \d+ reward (\S+)", "".join(lines))))
    assert job.returncode == 0 and len(rewards) == 16 and "replacement: Rank 0" in "".join(lines)
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.2, rewards
