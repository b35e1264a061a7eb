"""`python -m tests.load` sends requests to two replicas of the ready-made application, and kills a rank on the way.

Some requests are bad, and some clients go away. Each of the rest must get its own answer.
"""

import argparse
import asyncio
import collections
import os
import random
import signal
import sys
import time
import warnings

from tests import loopback

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 4


def right_answers(count):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer, answers = transformers.AutoTokenizer.from_pretrained(MODEL), {}
    for prompt in (f"{number}, {number + 1}," for number in range(10, 10 + count)):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        made = model.generate(ids, max_new_tokens=TOKENS, do_sample=False)[0, ids.size(1) :]
        answers[prompt] = tokenizer.decode(made, skip_special_tokens=True)
    assert len(set(answers.values())) > count / 2, "a mixed-up answer would pass"
    return answers


async def one_request(client, dice, answers):
    import openai

    prompt, luck = dice.choice(list(answers)), dice.random()
    options = {"model": MODEL, "prompt": prompt, "max_tokens": TOKENS, "temperature": 0}
    try:
        if luck < 0.05:
            wrong = dice.choice([{"model": "other"}, {"max_tokens": 10**6}, {"prompt": []}, {"best_of": 2}])
            await client.completions.create(**options | wrong)
            return "WRONG: a bad request was answered"
        if luck < 0.1:
            async with await client.completions.create(**options | {"max_tokens": 4000}, stream=True) as stream:
                await anext(aiter(stream))
            return "went away"
        if luck < 0.55:
            text = "".join(
                [each.choices[0].text async for each in await client.completions.create(**options, stream=True)]
            )
        else:
            text = (await client.completions.create(**options)).choices[0].text
        return "right" if text == answers[prompt] else f"WRONG: {text!r} for {prompt!r}"
    except openai.APIError as error:
        if luck < 0.05 and isinstance(error, openai.BadRequestError | openai.NotFoundError):
            return "refused as bad"
        return f"WRONG: {error!r}"


async def send(port, args, answers, kill):
    import openai

    client = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)
    numbers, outcomes, waits = iter(range(args.requests)), collections.Counter(), []

    async def caller():
        for number in numbers:
            if number == args.requests // 3:
                kill()
            began = time.monotonic()
            outcome = await one_request(client, random.Random(number), answers)
            outcomes[outcome] += 1
            waits.append(time.monotonic() - began)

    await asyncio.gather(*(caller() for _ in range(args.clients)))
    return outcomes, max(waits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=24)
    args = parser.parse_args()
    loopback.confine()
    warnings.simplefilter("ignore", DeprecationWarning)  # The client warns at every use of /v1/completions.
    from ray import serve

    import raypar
    from tests.helpers import eventually, free_port
    from tests.serve.tools import metric, worlds

    answers, port = right_answers(40), free_port()
    raypar.serve.run(
        raypar.serve.application({"model": MODEL, "layout": "tp=2", "replicas": 2, "spares": 1}), name="load", port=port
    )
    victim, began = worlds("load")[0].ranks[1].pid, time.monotonic()
    outcomes, longest = asyncio.run(send(port, args, answers, lambda: os.kill(victim, signal.SIGKILL)))
    print(f"{dict(outcomes)} in {time.monotonic() - began:.0f} s; the longest took {longest:.1f} s.")
    eventually(lambda: serve.status().applications["load"].deployments["Model"].replica_states == {"RUNNING": 2}, 300)
    assert [world.check() for world in worlds("load")] == [None, None]
    assert [each.kind for world in worlds("load") for each in world.events] == ["death", "replacement"]
    eventually(lambda: metric("raypar_queue_depth") == 0, 120)
    print("Both replicas are healthy and idle.")
    serve.shutdown()
    return int(any(each.startswith("WRONG") for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
