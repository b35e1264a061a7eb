"""The example jobs and `raypar doctor`, each as its own program."""

import re

import pytest
import torch

import raypar
from tests.gpu.worlds import GPUS, on_gpus_or_long, options_for
from tests.helpers import ROOT, cli, python, this_ray
from tests.nn.oracle import tiny

JOBS = ROOT / "deploy" / "jobs"


@pytest.fixture
def job(worlds, local_ray):
    """A program's arguments and environment for this many ranks."""

    def arguments(ranks):
        return ["--ranks-per-gpu", options_for(ranks)["ranks_per_gpu"]], this_ray()

    if GPUS:
        worlds.close()
    return arguments


def save_model(folder, name):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train([str(JOBS / "reviews.txt")], tokenizers.trainers.WordLevelTrainer(special_tokens=["_", "?", "$"]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", model_max_length=48)
    tokenizer.save_pretrained(folder)
    tiny(name, vocab_size=len(tokenizer)).save_pretrained(folder)
    return tokenizer


@on_gpus_or_long
def test_finetuning_survives_a_failed_step_and_its_result_generates(job, tmp_path):
    import transformers

    tokenizer, (options, env) = save_model(tmp_path / "start", "llama"), job(4)
    options += ["--model", tmp_path / "start", "--out", tmp_path, "--length", 9, "--lr", 0.01, "--check"]
    done = python(JOBS / "finetune.py", JOBS / "reviews.txt", *options, "--steps", 4, "--fail-step", 3, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"(?s)tp=2,pp=2.*step 2 .*Rank 3 .*same weights.*step 3 .*step 4 .*Largest", done.stdout)
    assert len(set(re.findall(r"pids (.*)", done.stdout))) == 1

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    tokens = model.generate(tokenizer("The film", return_tensors="pt").input_ids, max_new_tokens=8)[0]
    options, env = job(2)
    done = python(
        JOBS / "generate.py", "The film", "--model", tmp_path / "model", "--max-new-tokens", 8, *options, env=env
    )
    assert done.stdout.endswith(tokenizer.backend_tokenizer.decode(tokens[2:].tolist()) + "\n"), (
        done.stdout + done.stderr
    )


@on_gpus_or_long
def test_the_demo(job, tmp_path):
    save_model(tmp_path, "distilbert")
    options, env = job(2)
    done = python(JOBS / "classify.py", "--model", tmp_path, "--layout", "tp=2", *options, env=env)
    assert done.returncode == 0 and "Largest difference" in done.stderr, done.stdout + done.stderr


@on_gpus_or_long
def test_doctor_checks_recovery(job):
    options, env = job(2)
    done = cli("doctor", "--recovery", *([] if GPUS else options), env=env)
    print(done.stdout)
    assert done.returncode == 0 and "A failed step kept the weights" in done.stdout, done.stdout + done.stderr


@on_gpus_or_long
@pytest.mark.parametrize("train", [True, False])
def test_a_plan_is_measured(job, tmp_path, train):
    tiny("llama").save_pretrained(tmp_path)
    plan = raypar.plan(tmp_path, devices=2, memory="2GiB", tokens=32, train=train, measure=options_for(2))
    print(plan)
    assert all(each.seconds for each in plan.rows)
