"""raypar's deployments beside plain ones, over HTTP on one Serve."""

import asyncio
import concurrent.futures
import http.client
import json
import time

import torch
import transformers
from ray import serve

import raypar
from tests.bench.common import Result, in_turns
from tests.bench.models import MODEL, TOKENS, whole
from tests.helpers import free_port

TOPICS = ("a lighthouse", "two foxes", "the sea in winter", "a clock", "an old map", "rain", "a long train", "bees")
PLAIN = {"ray_actor_options": {"num_cpus": 0}, "max_ongoing_requests": 64}


class Empty:
    @raypar.one_result
    def __call__(self):
        return ""


class PlainEmpty:
    async def __call__(self):
        return ""


class PlainModel:
    def __init__(self, threads):
        torch.set_num_threads(threads)
        self.model, self.tokenizer = whole(), transformers.AutoTokenizer.from_pretrained(MODEL)

    async def __call__(self, request):
        return await asyncio.to_thread(self.answer, await request.json())

    def answer(self, body):
        ids = self.tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, return_tensors="pt")
        made = self.model.generate(**ids, max_new_tokens=body["max_tokens"], do_sample=False)[
            0, ids["input_ids"].size(1) :
        ]
        text = self.tokenizer.decode(made, skip_special_tokens=True)
        return {"choices": [{"message": {"content": text}}], "usage": {"completion_tokens": len(made)}}


def _request(connection, path, body=None):
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response.read()


def _empty(port):
    raypar.serve.run(raypar.serve.deployment("tp=2")(Empty).bind(), name="ours", route_prefix="/ours", port=port)
    serve.run(serve.deployment(**PLAIN)(PlainEmpty).bind(), name="plain", route_prefix="/plain")
    connection = http.client.HTTPConnection("127.0.0.1", port)
    ours, plain = in_turns(
        [lambda path=path: _request(connection, path) for path in ("/ours", "/plain")], 40, 50, warm=5
    )
    return Result("empty HTTP request, tp=2", ours, "plain Serve", plain, at_most=1.15)


def _eight_clients(port, path):
    def chat(topic):
        messages = [{"role": "user", "content": f"Tell me a story about {topic}."}]
        body = {"model": MODEL, "messages": messages, "max_tokens": TOKENS, "temperature": 0}
        return json.loads(_request(http.client.HTTPConnection("127.0.0.1", port), path, body))

    with concurrent.futures.ThreadPoolExecutor(len(TOPICS)) as pool:
        began, answers = time.perf_counter(), list(pool.map(chat, TOPICS))
    seconds = (time.perf_counter() - began) / sum(each["usage"]["completion_tokens"] for each in answers)
    return seconds, tuple(each["choices"][0]["message"]["content"] for each in answers)


def _throughput(port):
    serve.run(raypar.serve.application({"model": MODEL, "layout": "tp=2"}), name="ours", route_prefix="/ours")
    # Requests run side by side, so one thread each uses all cores.
    serve.run(serve.deployment(**PLAIN)(PlainModel).bind(1), name="plain", route_prefix="/plain")
    runs = [[_eight_clients(port, path) for path in ("/ours/v1/chat/completions", "/plain")] for _ in range(4)]
    assert len({texts for run in runs for _, texts in run}) == 1, "the texts differ"
    ours, plain = ([seconds for seconds, _ in side] for side in zip(*runs[1:], strict=True))
    return Result("a token served to 8 clients, tp=2", ours, "plain Serve with `generate`", plain, at_least=3)


def measure():
    try:
        yield _empty(port := free_port())
        yield _throughput(port)
    finally:
        serve.shutdown()
