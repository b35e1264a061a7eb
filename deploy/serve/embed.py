"""Sentence embeddings from a sharded model, behind an ingress of your own.

python deploy/serve/embed.py
curl localhost:8000/similarity -H 'Content-Type: application/json' -d '{"a": "A cat.", "b": "A kitten."}'
"""

import asyncio

import fastapi
import pydantic
import torch
import transformers
from ray import serve
from ray.serve.handle import DeploymentHandle

import raypar

api = fastapi.FastAPI()


@raypar.serve.deployment("tp=2")
class Embedder:
    """One instance on every rank of every replica."""

    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = raypar.nn.from_pretrained(name)

    @raypar.serve.batch(max_batch_size=32)
    @torch.no_grad()
    def embed(self, text: list[str]) -> list[list[float]]:
        batch = self.tokenizer(text, padding=True, truncation=True, return_tensors="pt").to(self.model.device)
        total = (self.model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(total).tolist()


class Pair(pydantic.BaseModel):
    a: str
    b: str


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=64)
@serve.ingress(api)
class Api:
    def __init__(self, embedder: DeploymentHandle) -> None:
        self.embedder = embedder

    @api.post("/similarity")
    async def similarity(self, pair: Pair) -> float:
        a, b = await asyncio.gather(self.embedder.embed.remote(pair.a), self.embedder.embed.remote(pair.b))
        return sum(x * y for x, y in zip(a, b, strict=True))


app = Api.bind(Embedder.bind("sentence-transformers/all-MiniLM-L6-v2"))

if __name__ == "__main__":
    raypar.serve.run(app, blocking=True)
