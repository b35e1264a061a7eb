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

import raypar
from raypar import nn

PROMPTS = 4  # In a step.
ANSWERS = 8  # To each.
ON_POLICY = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}  # Whatever the model suggests.


def reward(answer: nn.Answer, total: int) -> float:
    """Half for ending in time, and half if the last number is the right one."""
    return ((answer.finish_reason == "stop") + (re.findall(r"\d+", answer.text)[-1:] == [str(total)])) / 2


@raypar.stateful
class Learner:
    def __init__(self, name: str) -> None:
        adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        dtype = torch.bfloat16 if raypar.current().device.type == "cuda" else torch.float32
        self.model = peft.get_peft_model(nn.from_pretrained(name, dtype=dtype), adapter)  # The adapter is float32.
        self.optimizer = nn.optimizer(torch.optim.AdamW, self.model, lr=3e-4)

    @raypar.split("batch", "advantages", join="first")
    def step(self, batch: dict[str, torch.Tensor], advantages: torch.Tensor) -> None:
        logprobs = nn.logprobs(self.model, batch)
        # With one update for each rollout, GRPO's ratio of probabilities is 1, and needs no clipping.
        (-logprobs.sum(1) @ advantages.to(logprobs)).backward()
        nn.reduce_gradients(self.model, int(batch["labels"].ne(-100).sum()))
        nn.clip_grad_norm(self.model, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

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
    dice, no_system = random.Random(0), {"role": "system", "content": ""}
    with raypar.launch(args.layout, ranks_per_gpu=args.ranks_per_gpu, on_death="replace", seed=0) as world:
        llm = raypar.LLM(learner := world.spawn(Learner, args.model))
        print(f"Starting on {args.layout}, pids {[each.pid for each in world.ranks]}", flush=True)
        for step in range(1, args.steps + 1):
            sums = [pair for _ in range(PROMPTS) for pair in [(dice.randint(1, 9), dice.randint(1, 9))] * ANSWERS]
            chats = [[no_system, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums]
            answers = llm.generate(chats, max_new_tokens=12, seed=step, **ON_POLICY)
            llm.sleep()
            rewards = torch.tensor(list(map(reward, answers, map(sum, sums)))).view(PROMPTS, ANSWERS)
            advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
            learner.step(nn.batch_of(chats, answers), advantages.flatten())
            print(f"step {step} reward {rewards.mean():.3f} {answers[0].text!r}", flush=True)
        print(*world.events, sep="\n")
        if args.out:
            learner.export(args.out)
