"""The example jobs and the commands, each as its own program and with its own choice of device and type."""

import copy
import os
import re
import signal
import subprocess
import sys

import pytest
import torch

import raypar
from tests import standin
from tests.gpu.worlds import GPUS, options_for
from tests.helpers import ROOT, SCRIPTS, TORCHRUN, cli, eventually, free_port, python, this_ray
from tests.nn.oracle import tiny

JOBS = ROOT / "deploy" / "jobs"
WIDE_HEADS = {"hidden_size": 72}  # Of 8 numbers each, which the fused kernels of attention take.


@pytest.fixture
def job(worlds, local_ray):
    """A program's arguments and environment for this many ranks."""

    def arguments(ranks):
        return ["--ranks-per-gpu", options_for(ranks)["ranks_per_gpu"]], this_ray()

    worlds.close()
    return arguments


def save_model(folder, name, **changes):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train([str(JOBS / "reviews.txt")], tokenizers.trainers.WordLevelTrainer(special_tokens=["_", "<unk>", "$"]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", model_max_length=48)
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    tiny(name, vocab_size=len(tokenizer), **changes).save_pretrained(folder)
    return tokenizer


def with_a_kill(job, *args, env):
    """Its output, once rank 0 has been killed after the third step."""
    lines = []
    command = list(map(str, [sys.executable, JOBS / job, *args]))
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            lines.append(line)
            if line.startswith("step 3 "):
                os.kill(int(re.search(r"pids \[(\d+)", "".join(lines))[1]), signal.SIGKILL)
    assert process.returncode == 0, "".join(lines)
    return "".join(lines)


def test_finetuning_in_bfloat16_survives_a_failed_step_and_a_kill_and_its_result_generates(job, tmp_path):
    import transformers

    tokenizer, (options, env) = save_model(tmp_path / "start", "llama", **WIDE_HEADS), job(4)
    options += ["--model", tmp_path / "start", "--out", tmp_path, "--length", 9, "--lr", 0.001, "--check"]
    said = with_a_kill("finetune.py", JOBS / "reviews.txt", *options, "--steps", 8, "--fail-step", 2, env=env)
    assert re.search(r"(?s)tp=2,pp=2 in bfloat16.*Rank 3 .*same weights.*replacement: Rank 0 .*step 8 .*Largest", said)
    assert re.findall(r"step (\d+) loss", said) == list("12345678")

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model.dtype is torch.bfloat16
    options, env = job(2)
    done = python(
        JOBS / "generate.py", "The film", "--model", tmp_path / "model", "--max-new-tokens", 8, *options, env=env
    )
    assert_greedy(model.float(), tokenizer, "The film", done.stdout.splitlines()[-1])


def assert_greedy(model, tokenizer, prompt, whole):
    """Each new word is the likeliest in float32, or within bfloat16's rounding of it."""
    ids, start = tokenizer(whole, return_tensors="pt").input_ids, len(tokenizer(prompt).input_ids)
    logits = model(ids).logits[0, start - 1 : -1]
    assert len(logits) == 8 and (logits.amax(1) - logits.gather(1, ids[0, start:, None])[:, 0]).max() < 0.1


def test_grpo_goes_on_through_a_kill(job, tmp_path):
    save_model(tmp_path, "llama", **WIDE_HEADS)
    options, env = job(2)
    said = with_a_kill("grpo.py", "--model", tmp_path, "--steps", 6, "--out", tmp_path / "adapter", *options, env=env)
    assert re.findall(r"step (\d+) reward \d", said) == list("123456") and "replacement: Rank 0" in said
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def test_an_agent_is_trained_through_a_kill(job, tmp_path):
    save_model(tmp_path, "llama", **WIDE_HEADS, max_position_embeddings=128)
    options, env = job(2)
    said = with_a_kill("tool_agent.py", "--model", tmp_path, "--steps", 5, *options, env=env)
    assert re.findall(r"step (\d+) reward \d", said) == list("12345") and "replacement: Rank 0" in said


def test_an_llm_mixes_adapters_and_guesses_in_bfloat16(worlds, tmp_path):
    peft = pytest.importorskip("peft")
    whole = tiny("qwen2", **WIDE_HEADS, use_sliding_window=True, sliding_window=5, max_window_layers=2).bfloat16()
    whole.save_pretrained(tmp_path)
    config = peft.LoraConfig(r=4, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    (adapted := peft.get_peft_model(copy.deepcopy(whole).float(), config)).save_pretrained(tmp_path / "adapter")
    with worlds.launch("tp=2") as world:
        llm = raypar.LLM(world, tmp_path, draft=tmp_path)
        llm.load_adapter("a", tmp_path / "adapter")
        options = {
            "max_new_tokens": 20,
            "repetition_penalty": 1.1,
            "presence_penalty": 0.1,
            "min_p": 0.01,
            "stop_tokens": [],
        }
        answers = llm.generate([[5, 6, 7] * 4] * 2, adapter=[None, "a"], **options)
    for model, answer in zip((whole.float(), adapted), answers, strict=True):
        ids = torch.tensor([answer.prompt + answer.tokens])
        expected = model(ids).logits[0, 11:-1].log_softmax(1).gather(1, ids[0, 12:, None])[:, 0]
        assert answer.logprobs == pytest.approx(expected.tolist(), abs=0.1)


def test_serving_in_bfloat16(job, tmp_path):
    httpx = pytest.importorskip("httpx")
    pytest.importorskip("ray.serve")
    import transformers

    tokenizer, (_, env), port = save_model(tmp_path, "llama", **WIDE_HEADS), job(1), free_port()
    (model := transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)).save_pretrained(
        tmp_path
    )
    command = [
        sys.executable,
        "-m",
        "raypar",
        "serve",
        tmp_path,
        "--layout",
        f"tp={min(GPUS or 2, 2)}",
        "--port",
        str(port),
    ]
    with (
        open(log := tmp_path / "log", "w") as file,
        subprocess.Popen(command, env=env, stdout=file, stderr=file) as server,
    ):
        try:
            eventually(lambda: "Serving " in log.read_text() or server.poll() is not None, 110)
            request = {"model": str(tmp_path), "prompt": "The film", "max_tokens": 8, "temperature": 0}
            answer = httpx.post(f"http://127.0.0.1:{port}/v1/completions", json=request, timeout=60).json()
        finally:
            server.terminate()
    assert_greedy(model.float(), tokenizer, "The film", f"The film {answer['choices'][0]['text']}")


def test_an_unchanged_ddp_script_with_loader_workers(job):
    options, env = job(2)
    runs = [cli("run", "--layout", "dp=2", *options, SCRIPTS / "ddp_job.py", env=env)]
    if GPUS != 1:
        runs.append(python(*TORCHRUN, "--nproc-per-node", 2, SCRIPTS / "ddp_job.py", env=env))
    errors = [float(each) for done in runs for each in re.findall(r"has error (\d\.\d{4})", done.stdout)]
    assert len(errors) == 2 * len(runs) and max(errors) < 0.2, runs
    assert errors == pytest.approx([errors[0]] * len(errors), abs=0.002)


@pytest.mark.skipif(GPUS, reason="on a GPU it is `make bench-gpu`")
def test_the_gpu_benchmark_runs(job):
    done = python("-m", "tests.bench.gpu", cwd=ROOT, env=job(1)[1])
    assert done.returncode == 0 and len(re.findall(r"(?m)^[\w, ]+: \S", done.stdout)) == 9, done.stdout + done.stderr


def test_the_demo(job, tmp_path):
    save_model(tmp_path, "distilbert")
    options, env = job(2)
    done = python(JOBS / "classify.py", "--model", tmp_path, "--layout", "tp=2", *options, env=env)
    assert done.returncode == 0 and "Largest difference" in done.stderr, done.stdout + done.stderr


def test_doctor_checks_recovery(worlds, shared):
    """It tries every GPU, so it gets a Ray of its own, with only two simulated ones."""
    worlds.close()
    shared.stop()
    done = cli("doctor", "--recovery", env=os.environ | ({} if GPUS else standin.environment(2)))
    print(done.stdout)
    assert done.returncode == 0 and "A failed step kept the weights" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("train", [True, False])
def test_a_plan_is_measured(job, tmp_path, train):
    tiny("llama").save_pretrained(tmp_path)
    plan = raypar.plan(tmp_path, devices=2, memory="2GiB", tokens=32, train=train, measure=options_for(2))
    print(plan)
    assert all(each.seconds for each in plan.rows)


def test_trl_and_lightning_train_as_in_one_process(worlds, tmp_path):
    pytest.importorskip("trl")
    pytest.importorskip("lightning")
    from tests.integrations import test_lightning, test_trainers

    test_trainers.save_with_tokenizer(tiny("llama", **WIDE_HEADS), tmp_path / "model")
    with worlds.launch("dp=2") as world:
        options = {"bf16": True, "loading": {"dtype": "bfloat16"}, "tolerance": 0.15}
        test_trainers.assert_as_in_one_process(world, "pp=2", tmp_path, "sft", tmp_path / "model", **options)
        expected = test_lightning.fit(tmp_path, "one.ckpt", 1)
        found = world.with_layout("tp=2").run(test_lightning.fit, tmp_path, "ranks.ckpt", 1)
    assert found == [pytest.approx(expected, abs=0.01)] * 2
