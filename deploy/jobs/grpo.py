"""Teach a model to answer sums briefly, with GRPO on a LoRA adapter. It needs PEFT.

python deploy/jobs/grpo.py [--layout dp=2] [--steps 30]

The ranks sample from the very weights that they train. Kill one of the processes that it prints, and the run goes on.
"""

import argparse
import os
import random
import re

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import raypar
from raypar import nn

PROMPTS = 4  # In a step.
ANSWERS = 8  # To each.


def reward(text: str, has_ended: bool, total: int) -> float:
    """Half for ending in time, and half if the last number is the right one."""
    return (has_ended + (re.findall(r"\d+", text)[-1:] == [str(total)])) / 2


@raypar.stateful
class Learner:
    def __init__(self, name: str) -> None:
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        dtype = torch.bfloat16 if raypar.current().device.type == "cuda" else torch.float32
        self.model = peft.get_peft_model(nn.from_pretrained(name, dtype=dtype), adapter)  # The adapter is float32.
        self.optimizer = nn.optimizer(torch.optim.AdamW, self.model, lr=3e-4)
        self.engine = nn.Engine(self.model)

    @raypar.one_result
    def step(self, sums: list[tuple[int, int]], seed: int) -> tuple[float, str]:
        chats = [
            [{"role": "system", "content": ""}, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums
        ]
        prompts = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        groups = nn.rollout(self.engine, prompts, ANSWERS, seed=seed, max_new_tokens=12)
        self.engine.sleep()

        samples = []
        for prompt, pair, answers in zip(prompts, sums, groups, strict=True):
            texts = self.tokenizer.batch_decode([each.tokens for each in answers], skip_special_tokens=True)
            ended = [each.finish_reason == "stop" for each in answers]
            rewards = torch.tensor([reward(*each, sum(pair)) for each in zip(texts, ended, strict=True)])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            samples += zip([prompt] * ANSWERS, answers, rewards, advantages, strict=True)

        me = raypar.current()
        own = samples[me.coords.dp :: me.layout.dp]
        ids = pad_sequence([torch.tensor(prompt + answer.tokens) for prompt, answer, *_ in own], True)
        labels = [torch.tensor([-100] * len(prompt) + answer.tokens) for prompt, answer, *_ in own]
        logprobs = nn.logprobs(self.model, {"input_ids": ids, "labels": pad_sequence(labels, True, -100)})
        # With one update for each rollout, GRPO's ratio of probabilities is 1, and needs no clipping.
        (-logprobs.sum(1) @ torch.stack([advantage for *_, advantage in own]).to(logprobs)).backward()
        nn.reduce_gradients(self.model, sum(len(answer.tokens) for _, answer, *_ in own))
        nn.clip_grad_norm(self.model, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return sum(score.item() for _, _, score, _ in samples) / len(samples), texts[0]

    @raypar.readonly
    def export(self, folder: str) -> None:
        nn.export(folder, self.model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layout", default="dp=2")
    parser.add_argument("--ranks-per-gpu", type=int, default=1, help="to try a layout on fewer GPUs, slowly")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out", type=os.path.abspath, help="a folder for the adapter, which all nodes share")
    args = parser.parse_args()
    generator = random.Random(0)
    with raypar.launch(args.layout, ranks_per_gpu=args.ranks_per_gpu, on_death="replace", seed=0) as world:
        learner = world.spawn(Learner, args.model)
        print(f"Starting on {args.layout}, pids {[each.pid for each in world.ranks]}", flush=True)
        for step in range(1, args.steps + 1):
            mean, sample = learner.step(
                [(generator.randint(1, 9), generator.randint(1, 9)) for _ in range(PROMPTS)], step
            )
            print(f"step {step} reward {mean:.3f} {sample!r}", flush=True)
        print(*world.events, sep="\n")
        if args.out:
            learner.export(args.out)
