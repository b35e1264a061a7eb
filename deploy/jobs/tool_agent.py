"""Teach a model to use a calculator over several turns. Its episodes go on while it is trained. It needs PEFT.

python deploy/jobs/tool_agent.py [--layout dp=2] [--steps 20]

The model writes `calc(12*34)`, and is shown ` = 408`. It is rewarded for the right calls, and for the right result.
"""

import argparse
import asyncio
import math
import random
import re

import peft
import torch

import raypar
from raypar import nn

EXAMPLE = "Q: Multiply 12 by 34, then add 56.\nA: calc(12*34) = 408, calc(408+56) = 464, so 464.\n"
ON_POLICY = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}
TURNS, ATTEMPTS, GROUPS = 3, 4, 3  # At most, in an episode; at each question; of attempts, in a step.


def policy_loss(logprobs: torch.Tensor, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    ratio = (
        (logprobs.detach() - batch["old_logprobs"]).exp().clamp(max=2)
    )  # Earlier weights have made some of the tokens.
    return -(ratio * logprobs).sum(1) @ batch["advantages"], batch["labels"].ne(-100).sum()


@raypar.stateful
class Learner:
    def __init__(self, name: str) -> None:
        adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        dtype = torch.bfloat16 if raypar.current().device.type == "cuda" else torch.float32
        self.model = peft.get_peft_model(nn.from_pretrained(name, dtype=dtype), adapter)
        self.optimizer = nn.optimizer(torch.optim.AdamW, self.model, lr=2e-4)
        self.pipeline = nn.pipeline(self.model, microbatches=4, loss=policy_loss, logprobs=True)
        self.steps = 0

    @raypar.split(join="first")
    def step(self, batch: dict[str, torch.Tensor]) -> None:
        self.pipeline.step(batch)
        nn.clip_grad_norm(self.model, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1


async def episode(llm: raypar.LLM, a: int, b: int, c: int) -> tuple[list[nn.Answer], float]:
    """Return the model's turns, and their reward. The tokens are carried on as they are, and never tokenized again."""
    tokens, turns, results = llm.tokenizer.encode(f"{EXAMPLE}Q: Multiply {a} by {b}, then add {c}.\nA:"), [], []
    while len(turns) < TURNS:
        turns.append(answer := await llm.generate_async(tokens, max_new_tokens=14, stop=[")", "\n"], **ON_POLICY))
        if not (call := re.search(r"calc\((\d+)([*+])(\d+)$", answer.text)):
            break
        results.append((math.prod if call[2] == "*" else sum)(map(int, call.group(1, 3))))
        tokens = tokens + answer.tokens + llm.tokenizer.encode(f" = {results[-1]},", add_special_tokens=False)
    return turns, ((a * b in results) + (a * b + c in results) + (str(a * b + c) in turns[-1].text)) / 3


async def attempts(llm: raypar.LLM, dice: random.Random) -> list[tuple[nn.Answer, float, float]]:
    """Try one question several times. Returns each turn, with its episode's reward and advantage."""
    numbers = [dice.randint(11, 99) for _ in range(3)]
    episodes = await asyncio.gather(*(episode(llm, *numbers) for _ in range(ATTEMPTS)))
    mean = sum(reward for _, reward in episodes) / ATTEMPTS
    return [(turn, reward, reward - mean) for turns, reward in episodes for turn in turns]


async def train(world: raypar.World, name: str, steps: int) -> None:
    llm, dice = raypar.LLM(learner := world.spawn(Learner, name), version="steps"), random.Random(0)
    print(f"Starting on {world.layout}, pids {[each.pid for each in world.ranks]}", flush=True)
    finished: asyncio.Queue[list[tuple[nn.Answer, float, float]]] = asyncio.Queue(1)

    async def play() -> None:
        while True:
            await finished.put(await attempts(llm, dice))

    async with asyncio.TaskGroup() as tasks:
        players = [tasks.create_task(play()) for _ in range(GROUPS)]
        for step in range(1, steps + 1):
            turns, rewards, advantages = zip(
                *[turn for _ in range(GROUPS) for turn in await finished.get()], strict=True
            )
            batch = nn.batch_of([turn.prompt for turn in turns], turns)
            await learner.step.submit(batch | {"advantages": torch.tensor(advantages)})
            versions = sorted({version for turn in turns for version in turn.versions})
            print(f"step {step} reward {sum(rewards) / len(rewards):.3f}, from weights {versions}", flush=True)
        for player in players:
            player.cancel()
    print(*world.events, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layout", default="dp=2")
    parser.add_argument("--ranks-per-gpu", type=int, default=1, help="to try a layout on fewer GPUs, slowly")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    with raypar.launch(args.layout, ranks_per_gpu=args.ranks_per_gpu, on_death="replace", seed=0) as world:
        asyncio.run(train(world, args.model, args.steps))
