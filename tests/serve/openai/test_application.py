import concurrent.futures
import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
from typing import Annotated, Literal

import httpx
import numpy as np
import openai
import psutil
import pydantic
import pytest
import torch
import transformers
import yaml
from ray import serve
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve.schema import ServeDeploySchema

import raypar
from tests.helpers import DEVICE, ROOT, cli, eventually, is_running, this_ray
from tests.llm import test_kinds as kinds
from tests.serve.tools import metric, reservations, worlds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUESTION = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]
POISON = 4321


@pytest.fixture(scope="module")
def client(address, tmp_path_factory):
    """Of the README's command."""
    log = tmp_path_factory.mktemp("serve") / "log"
    command = [sys.executable, "-m", "raypar", "serve", MODEL, "--layout", "tp=2", "--port", address.rpartition(":")[2]]
    command += ["--max-batch-size", "4", "--max-queued", "4"]
    command += ["--dtype", "float32"] * (DEVICE == "cuda")  # So that the texts are transformers' to the token.
    with open(log, "w") as file:
        server = subprocess.Popen(command, env={**this_ray(), "RAYPAR_API_KEY": "sesame"}, stdout=file, stderr=file)
    try:
        eventually(lambda: "Serving " in log.read_text() or server.poll() is not None, 200)
        assert f"at {address}/v1" in log.read_text()
        yield openai.OpenAI(base_url=f"{address}/v1", api_key="sesame", max_retries=0, timeout=120)
        pids = [rank.pid for rank in worlds("raypar")[0].ranks]
    finally:
        server.send_signal(signal.SIGTERM)
        assert server.wait(90) == 0, log.read_text()
        later = log.read_text().rpartition("Serving ")[2]
        assert not re.findall(r"\(raylet\)(?!.*worker processes have been started).*", later)
    eventually(lambda: not any(map(is_running, pids)) and not reservations("raypar"))


@pytest.fixture(scope="module")
def whole():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def expected(whole, tokenizer):
    def text(prompt, count):
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        made = whole.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.size(1) :]
        return tokenizer.decode(made, skip_special_tokens=True), ids.size(1), len(made)

    return text


def replica():
    children = psutil.Process().children(True)
    (found,) = (
        each for each in children if "ServeReplica:raypar" in " ".join(each.as_dict(["cmdline"])["cmdline"] or ())
    )
    return found


def complete(client, prompt, count=8, **options):
    return client.completions.create(model=MODEL, prompt=prompt, max_tokens=count, **{"temperature": 0, **options})


def test_a_chat_is_transformers_own_whole_or_streamed(client, expected):
    assert [each.id for each in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    text, read, made = expected(QUESTION, 12)
    chat = functools.partial(client.chat.completions.create, model=MODEL, messages=QUESTION, temperature=0)
    whole = chat(max_completion_tokens=12, presence_penalty=0, user="u")
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        read,
        made,
        read + made,
    )
    *chunks, last = chat(max_tokens=12, stream=True, stream_options={"include_usage": True})
    assert "".join(each.choices[0].delta.content for each in chunks) == text and len(chunks) > 6
    assert chunks[0].choices[0].delta.role == "assistant" and last.usage == whole.usage
    assert [each.choices[0].finish_reason for each in chunks] == [None] * (len(chunks) - 1) + ["length"]
    more = [
        *QUESTION,
        whole.choices[0].message,
        {"role": "user", "content": [{"type": "text", "text": "What is 1+1?"}]},
    ]
    assert chat(messages=more).choices[0].finish_reason == "stop"


def test_stops_characters_seeds_and_several_choices(client, expected):
    for prompt, stop in (("1, 2, 3,", ["5, 6", "never"]), ("🙂🙃🙂🙃🙂🙃", "never")):
        text = expected(prompt, 12)[0].partition(stop[0] if isinstance(stop, list) else stop)
        chunks = [each.choices[0] for each in complete(client, prompt, 12, stop=stop, stream=True)]
        assert "".join(each.text for each in chunks) == text[0]
        assert not any("\ufffd" in each.text for each in chunks[:-1])
        assert chunks[-1].finish_reason == ("stop" if text[1] else "length") and bool(text[1]) == (stop != "never")
    draw = lambda **options: [each.text for each in complete(client, "My", temperature=1.5, **options).choices]  # noqa: E731
    assert draw(seed=1, n=2) == draw(seed=1) + draw(seed=2) and draw(seed=1) != draw(seed=2) != draw()
    assert draw(top_p=0) == [complete(client, "My").choices[0].text]


def test_log_probabilities_are_transformers_own(client, whole, tokenizer):
    def scores(ids):
        with torch.no_grad():
            return whole(torch.tensor([ids])).logits[0].log_softmax(1)

    prompt = "The café's 🙂 is"
    ids = tokenizer(prompt).input_ids
    choice = complete(client, prompt, 1, echo=True, logprobs=2).choices[0]
    rows = scores(ids)
    wanted = [rows[at, token].item() for at, token in enumerate([*ids[1:], rows[-1].argmax()])]
    assert choice.text == prompt + tokenizer.decode(rows[-1].argmax())
    assert choice.logprobs.token_logprobs == pytest.approx([None, *wanted], abs=1e-4)
    assert list(choice.logprobs.top_logprobs[-1]) == tokenizer.batch_decode(rows[-1].topk(2).indices[:, None])
    assert choice.logprobs.text_offset[-1] == len(prompt)
    only = complete(client, ids, 0, echo=True, logprobs=0).choices[0]
    assert (only.text, only.logprobs.token_logprobs[1:]) == (prompt, pytest.approx(wanted[:-1], abs=1e-4))

    options = {"temperature": 0, "max_tokens": 2, "logprobs": True, "top_logprobs": 3, "stream": True}
    first, _ = client.chat.completions.create(model=MODEL, messages=QUESTION, **options)
    (entry,) = first.choices[0].logprobs.content
    row = scores(tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"])[-1]
    assert [each.logprob for each in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    assert bytes(entry.bytes).decode() == entry.token == first.choices[0].delta.content


def test_biases_penalties_and_a_stop_that_is_a_special_token(client, tokenizer):
    def text(**options):
        return complete(client, "1, 2, 3,", 12, **options).choices[0].text

    (yes,), start = tokenizer(" yes").input_ids, tokenizer.convert_tokens_to_ids("<|im_start|>")
    assert text() == " 4, 5, 6, 7," == text(temperature=2, extra_body={"top_k": 1})
    assert text(logit_bias={yes: 100}) == " yes" * 12
    either = {yes: 100, tokenizer(" the").input_ids[0]: 100}
    assert text(logit_bias=either, frequency_penalty=2) != text(logit_bias=either, frequency_penalty=-2)
    stopped = complete(client, "a", 4, logit_bias={start: 100}, stop="<|im_start|>")
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == ("", "stop")
    assert stopped.usage.completion_tokens == 1


class City(pydantic.BaseModel):
    country: Literal["France", "Peru"]
    millions: Annotated[int, pydantic.Field(ge=0, le=40)]


def test_a_schema_and_a_required_call_are_enforced(client):
    asked = {"model": MODEL, "messages": [{"role": "user", "content": "Describe Lima."}], "temperature": 1.5}
    answer = client.chat.completions.parse(**asked, response_format=City, n=2)
    assert [(type(each.message.parsed), each.finish_reason) for each in answer.choices] == [(City, "stop")] * 2
    tools = [openai.pydantic_function_tool(City)]
    (choice,) = client.chat.completions.parse(**asked, tools=tools, tool_choice="required").choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, type(call.function.parsed_arguments)) == (
        "tool_calls",
        "City",
        City,
    )
    with pytest.raises(openai.BadRequestError, match="no place for tools"):
        client.chat.completions.create(**asked, tools=tools)


def test_a_stream_goes_on_through_a_death(client, expected):
    (world,) = worlds("raypar")
    stream = complete(client, "Once upon a time", 30, stream=True, logprobs=0)
    chunks = [next(stream) for _ in range(3)]
    os.kill(world.ranks[0].pid, signal.SIGKILL)
    chunks += stream
    assert len(chunks) == 30 and "".join(each.choices[0].text for each in chunks) == expected("Once upon a time", 30)[0]
    assert [each.kind for each in world.events] == ["death", "replacement"]


class _Trainer:
    def __init__(self):
        self.model = raypar.nn.from_pretrained(MODEL, dtype=torch.float32)

    def adapt(self):
        import peft

        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=["v_proj"], init_lora_weights=False)
        self.model = peft.get_peft_model(self.model, config)

    def answer(self, ids):
        return raypar.nn.rollout(self.model, [ids], temperature=0, max_new_tokens=4)[0][0].logprobs


def test_new_weights_arrive_between_steps_and_outlive_a_ranks_and_a_replicas_death(client, tokenizer, long):
    def served():
        answer = complete(client, ids, 4, logprobs=0)
        return answer.system_fingerprint, pytest.approx(answer.choices[0].logprobs.token_logprobs, abs=1e-4)

    def once_it_serves():
        with contextlib.suppress(openai.APIError):
            return served()

    ids = tokenizer("It was a dark and stormy night, and the rain fell in torrents, except").input_ids
    with raypar.launch("pp=2") as world:
        trainer, untrained = world.spawn(_Trainer), world.spawn(_Trainer)
        base = trainer.answer(ids)[0]
        assert served() == ("base", base)
        trainer.adapt()
        adapted = trainer.answer(ids)[0]
        assert adapted != pytest.approx(base, abs=1e-2)
        stream = complete(client, "1, 2, 3,", 5000, stream=True, logprobs=0)
        assert next(stream).system_fingerprint == "base"
        raypar.serve.update_weights(trainer, "adapted")
        assert any(each.system_fingerprint == "adapted" for each in stream)
        stream.close()
        assert served() == ("adapted", adapted)
        os.kill(worlds("raypar")[0].ranks[1].pid, signal.SIGKILL)
        assert served() == ("adapted", adapted)
        if long:
            replica().kill()
            assert eventually(once_it_serves, 200) == ("adapted", adapted)
        with pytest.raises(raypar.RankError, match="no attribute 'modle'"):
            raypar.serve.update_weights(trainer, "wrong", attribute="modle")
        assert served() == ("adapted", adapted)
        raypar.serve.update_weights(untrained, "base")
        assert served() == ("base", base)


def test_model_picks_an_adapter_that_is_loaded_replaced_and_dropped_while_serving(client, tokenizer, tmp_path):
    def served(name):
        answer = client.completions.create(model=name, prompt=ids, max_tokens=4, temperature=0, logprobs=0)
        assert answer.model == name
        return pytest.approx(answer.choices[0].logprobs.token_logprobs, abs=1e-4)

    ids = tokenizer("It was a dark and stormy night, and the rain fell in torrents, except").input_ids
    with raypar.launch("dp=1") as world:
        trainer = world.spawn(_Trainer)
        (base,) = trainer.answer(ids)
        trainer.adapt()
        (first,) = trainer.answer(ids)
        world.run(lambda it: raypar.nn.export(tmp_path, it.model), trainer)
        raypar.serve.load_adapter("team/a", tmp_path)
        assert [each.id for each in client.models.list()] == [MODEL, "team/a"]
        assert (served("team/a"), served(MODEL)) == (first, base)
        world.run(
            lambda it: [each.data.neg_() for name, each in it.model.named_parameters() if "lora_B" in name] and 0,
            trainer,
        )
        raypar.serve.load_adapter("team/a", trainer)
        assert served("team/a") == trainer.answer(ids)[0] != pytest.approx(first, abs=1e-2)
    with pytest.raises(raypar.RankError, match="own name"):
        raypar.serve.load_adapter(MODEL, tmp_path)
    raypar.serve.drop_adapter("team/a")
    with pytest.raises(openai.NotFoundError):
        served("team/a")


def _watch_steps():
    """Make rank 1 raise on one token, and have every rank note the size of each turn."""
    from raypar.nn import Engine

    original = Engine.original = getattr(Engine, "original", Engine._run)

    def run(self, *arguments):
        Engine.sizes.append(len(self._requests))
        if raypar.current().rank == 1 and any(POISON in each.tokens for each in self._requests.values()):
            raise ValueError("poison")
        return original(self, *arguments)

    Engine._run, Engine.sizes = run, []


def _sizes():
    return raypar.nn.Engine.sizes


def test_requests_join_and_leave_and_one_that_raises_fails_alone(client, expected):
    (world,) = worlds("raypar")
    world.run(_watch_steps)
    long = complete(client, "Once upon a time", 40, stream=True)
    first = next(long).choices[0].text
    with concurrent.futures.ThreadPoolExecutor() as pool:
        short, bad = (
            pool.submit(complete, client, ["The capital of France is", "def"], 4),
            pool.submit(complete, client, [POISON]),
        )
        assert [each.text for each in short.result().choices] == [
            expected(p, 4)[0] for p in ("The capital of France is", "def")
        ]
        with pytest.raises(openai.InternalServerError, match="log has the cause") as caught:
            bad.result()
    assert "poison" not in caught.value.response.text
    assert first + "".join(each.choices[0].text for each in long) == expected("Once upon a time", 40)[0]
    sizes = world.run(_sizes)[0]
    assert max(sizes) >= 3 and sizes[0] == sizes[-2] == 1
    eventually(lambda: metric("raypar_tokens_total", kind="generated"), 60)


def test_a_full_queue_answers_503_and_clients_that_go_leave_the_batch(client):
    (world,) = worlds("raypar")
    world.run(_watch_steps)
    endless = complete(client, "1, 2, 3,", 5000, n=8, stream=True)
    with pytest.raises(openai.InternalServerError, match="queue is full") as caught:
        complete(client, "Hello")
    assert caught.value.status_code == 503 and world.run(_sizes)[0][-1] == 4
    endless.close()
    eventually(lambda: world.run(_sizes)[0][-1] == 0)
    with pytest.raises(openai.APITimeoutError):
        complete(client, "1, 2, 3,", 5000, timeout=1)
    eventually(lambda: world.run(_sizes)[0][-2:] == [1, 0])


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b"[" * 100_000, 400, "not valid JSON"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b" " * (2**20 + 1), 413, "limit of 1,048,576 bytes"),
        ({"model": "other"}, 404, "no model 'other'"),
        ({"prompt": None}, 400, "prompt: Field required"),
        ({"prompt": ""}, 400, "at least one token"),
        ({"prompt": [10**6]}, 400, "each from 0 to 49151"),
        ({"prompt": "word " * 9000}, 400, "context is 8,192"),
        ({"max_tokens": 8192}, 400, "context is 8,192"),
        ({"max_tokens": 0}, 400, "max_tokens: Input should be greater"),
        ({"temperature": "hot"}, 400, "temperature: Input should be a valid number"),
        ({"temprature": 1}, 400, "Did you mean 'temperature'"),
        ({"best_of": 2}, 400, "'best_of' is not supported"),
        ({"logit_bias": {"49152": 1}}, 400, "no token 49152"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}}, 400, "be enforced"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [0] * 10**5}}}}, 400, "limit"),
        ({"n": 9}, 400, "holds 8 at a time"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_errors_have_openais_shape(client, address, body, status, words):
    content = body if isinstance(body, bytes) else json.dumps({"model": MODEL, "prompt": "Hi", **body})
    answer = httpx.post(
        f"{address}/v1/completions", content=content, headers={"Authorization": "Bearer sesame"}, timeout=60
    )
    assert answer.status_code == status and words in answer.json()["error"]["message"]
    assert answer.json()["error"].keys() == {"message", "type", "param", "code"}


def test_the_replica_listens_on_loopback_only(client):
    hosts = {each.laddr.ip for each in replica().net_connections() if each.status == psutil.CONN_LISTEN}
    assert hosts and all(host.endswith("127.0.0.1") for host in hosts)


def test_the_key_and_the_routes_are_checked(client, address):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    assert httpx.get(f"{address}/v1/models").status_code == 401
    with httpx.Client(base_url=address, headers={"Authorization": "Bearer sesame"}) as web:
        assert [web.post("/classify").status_code, web.get("/v1/completions").status_code] == [404, 405]
        assert web.post("/v1/completions", content=iter([b" " * 2**19] * 3)).status_code == 413


def test_the_released_routes_answer(client, address):
    """The classifier's one route, /classify, is in the next test."""
    bodies = {"/v1/completions": {"prompt": "a"}, "/v1/chat/completions": {"messages": QUESTION}}
    with httpx.Client(base_url=address, headers={"Authorization": "Bearer sesame"}, timeout=60) as web:
        answers = [web.get("/v1/models"), web.get(f"/v1/models/{MODEL}")]
        answers += [web.post(path, json={"model": MODEL, "max_tokens": 1, **body}) for path, body in bodies.items()]
    assert [each.json()["object"] for each in answers] == ["list", "model", "text_completion", "chat.completion"]


@contextlib.contextmanager
def served(address, model, **arguments):
    """Yields a client of a second application."""
    built = call_user_app_builder_with_args_if_necessary(raypar.serve.application, {"model": str(model), **arguments})
    serve.run(built, name="second", route_prefix="/second")
    try:
        yield openai.OpenAI(base_url=f"{address}/second/v1", api_key="none", max_retries=0)
    finally:
        serve.delete("second")


def test_embeddings_through_openais_client(address):
    from sentence_transformers import SentenceTransformer

    expected = (theirs := SentenceTransformer(kinds.EMBEDDER, device="cpu")).encode(kinds.TEXTS)
    with served(address, kinds.EMBEDDER, layout="dp=2") as client, concurrent.futures.ThreadPoolExecutor() as pool:

        def embed(given, **options):
            return [
                each.embedding for each in client.embeddings.create(model=kinds.EMBEDDER, input=given, **options).data
            ]

        np.testing.assert_allclose(embed(kinds.TEXTS), expected, atol=1e-5)
        np.testing.assert_allclose([each for (each,) in pool.map(embed, kinds.TEXTS)], expected, atol=1e-5)
        ids = theirs.tokenizer(kinds.TEXTS[0]).input_ids
        np.testing.assert_allclose(embed(ids, encoding_format="float"), expected[:1], atol=1e-5)
        for given, options, words in (
            ([10**6], {}, "token id"),
            ("a", {"dimensions": 385}, "1 to 384"),
            ([], {}, "input"),
        ):
            with pytest.raises(openai.BadRequestError, match=words):
                embed(given, **options)


def test_reranking(address):
    from sentence_transformers import CrossEncoder

    query, documents = "Where is the cat?", ["It rains.", "The cat is on the mat.", "Cats purr."]
    with served(address, kinds.RERANKER) as client:
        body = {"query": query, "documents": [{"text": documents[0]}, *documents[1:]], "top_n": 2}
        found = client.post("/rerank", body=body, cast_to=object)["results"]
    expected = CrossEncoder(kinds.RERANKER, device="cpu").rank(query, documents, top_k=2)
    assert [(each["index"], each["relevance_score"], each["document"]["text"]) for each in found] == [
        (each["corpus_id"], pytest.approx(each["score"], abs=1e-4), documents[each["corpus_id"]]) for each in expected
    ]


def test_images_as_data_urls(address, tmp_path, client):
    def ask(client, model, url):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what is it"}]
        options = {"max_tokens": 8, "temperature": 0, "logit_bias": {"3": -100, "2": -100}}
        return client.chat.completions.create(
            model=str(model), messages=[{"role": "user", "content": content}], **options
        )

    model, processor = kinds.save_vision_model(tmp_path)
    inputs = processor.apply_chat_template(
        kinds.chat_with(kinds.picture(0)), tokenize=True, return_dict=True, return_tensors="pt"
    )
    expected = model.generate(**inputs, max_new_tokens=8, suppress_tokens=[2, 3])[0, -8:]
    with served(address, tmp_path) as second:
        answer = ask(second, tmp_path, kinds.url_of(kinds.picture(0)))
        with pytest.raises(openai.BadRequestError, match="No file or address is fetched"):
            ask(second, tmp_path, f"{address}/cat.png")
    assert answer.choices[0].message.content == processor.decode(expected, skip_special_tokens=True)
    with pytest.raises(openai.BadRequestError, match="takes no images"):
        ask(client, MODEL, kinds.url_of(kinds.picture(0)))


def test_a_classifier_from_the_builder_matches_transformers(address):
    arguments = {"model": CLASSIFIER, "layout": "dp=2", "served_name": "mood"}
    serve.run(
        call_user_app_builder_with_args_if_necessary(raypar.serve.application, arguments),
        name="mood",
        route_prefix="/mood",
    )
    try:
        texts = ["I loved it.", "A long, dull and wasted evening.", "Fine"]
        with httpx.Client(base_url=f"{address}/mood", timeout=60) as web:
            data = web.post("/classify", json={"input": texts}).json()["data"]
            assert (
                web.post("/classify", json={"input": texts[0], "model": "mood"}).json()["data"][0]["label"]
                == "POSITIVE"
            )
            assert "takes 1 to 512" in web.post("/classify", json={"input": "word " * 600}).json()["error"]["message"]
            os.kill(worlds("mood")[0].ranks[1].pid, signal.SIGKILL)
            assert web.post("/classify", json={"input": texts}).json()["data"] == data
    finally:
        serve.delete("mood")
    for got, wanted in zip(data, transformers.pipeline("text-classification", CLASSIFIER)(texts), strict=True):
        assert (got["label"], got["scores"][got["label"]]) == (
            wanted["label"],
            pytest.approx(wanted["score"], abs=1e-5),
        )


def test_the_configs_build_and_bad_arguments_are_named(address):
    service = yaml.safe_load((ROOT / "deploy/serve/ray-service.yaml").read_text())
    for text in ((ROOT / "deploy/serve/config.yaml").read_text(), service["spec"]["serveConfigV2"]):
        (app,) = ServeDeploySchema(**yaml.safe_load(text)).applications
        built = raypar.serve.application({**app.args, "device": "cpu"})
        assert (app.import_path, app.deployments[0].name) == ("raypar.serve:application", built._bound_deployment.name)
    with pytest.raises(ValueError, match="layuot"):
        raypar.serve.application({"model": MODEL, "layuot": "tp=2"})
    done = cli("serve", MODEL, "--dtype", "int8")
    assert done.returncode == 2 and "raypar: --dtype: Input should be 'auto'" in done.stderr
