"""`raypar.LLM`, against the whole model in one process."""

import asyncio
import concurrent.futures
import json
import os
import random
import signal
import types

import pydantic
import pytest
import torch
import transformers

import raypar
from raypar import nn
from raypar.llm.routing import PrefixRouter
from tests.helpers import eventually
from tests.nn.inference.test_engine import assert_greedy, prompts_of
from tests.nn.oracle import VOCABULARY, tiny

GREEDY = {"temperature": 0, "stop_tokens": []}
CHAT = [{"role": "user", "content": "abc"}]


@pytest.fixture(scope="module")
def whole():
    return tiny("llama", initializer_range=0.3, max_position_embeddings=3000, num_hidden_layers=2).eval()


@pytest.fixture(scope="module")
def folder(whole, tmp_path_factory):
    """A model with a token for each of a few characters, and defaults for sampling."""
    import tokenizers

    letters = ["<pad>", "<s>", "</s>", *'abcdefghijklmnopqr{}[]":,Ġ01234567']
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    tokenizer.chat_template = "{% for each in messages %}<s>{{ each.content }}</s>{% endfor %}<s>"
    assert len(tokenizer) == VOCABULARY
    tokenizer.save_pretrained(path := tmp_path_factory.mktemp("model"))
    whole.save_pretrained(path)
    transformers.GenerationConfig(do_sample=True, top_k=1, max_new_tokens=7, eos_token_id=2).save_pretrained(path)
    return path


def held(world, llm):
    """Each rank's requests, and the pages that they use."""

    def look(worker):
        pages = worker._engine._scheduler._pages
        return len(worker._engine._requests), pages.count - pages.free

    return world.run(raypar.readonly(look), llm._worker)


@pytest.mark.parametrize("layout", ["tp=2,dp=2", "pp=2,dp=2"])
def test_texts_chats_and_tokens_get_the_models_own_answers(world, whole, folder, layout):
    llm = raypar.LLM(world.with_layout(layout), folder)
    answers = llm.generate(["hello", CHAT, [5, 6]], max_new_tokens=[9, None, 3], stop_tokens=[])
    assert [each.prompt for each in answers] == [llm.tokenizer.encode("hello"), [1, 3, 4, 5, 2, 1], [5, 6]]
    assert [(len(each.tokens), each.finish_reason) for each in answers] == [(9, "length"), (7, "length"), (3, "length")]
    for answer in answers:
        assert_greedy(whole, answer.prompt, answer)  # Its generation_config has a top_k of 1.
        assert answer.text == llm.tokenizer.decode(answer.tokens, skip_special_tokens=True)
        assert answer.versions == [0] * len(answer.tokens)
    assert [len(llm.generate(each)) for each in ("hello", CHAT, [5, 6], [], torch.tensor([[5], [6]]))] == [
        1,
        1,
        1,
        0,
        2,
    ]
    first, second = (llm.generate(["a"] * 2, top_k=0, seed=seed, stop_tokens=[]) for seed in (1, 2))
    assert len({tuple(each.tokens) for each in (*first, *second)}) == 4
    assert asyncio.run(llm.generate_async("a", top_k=0, seed=1, stop_tokens=[])).tokens == first[0].tokens


def test_a_config_that_does_not_sample_is_greedy_and_a_small_cache_cuts_no_answer_short_unasked(world, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48, "rope_theta": 10.0}
    (whole := tiny("llama", rope_parameters=rope, num_hidden_layers=1)).save_pretrained(tmp_path)
    transformers.GenerationConfig(do_sample=False).save_pretrained(tmp_path)
    llm, (prompt,) = raypar.LLM(world.with_layout("dp=4"), tmp_path, cache_bytes=64 * 96), prompts_of(55)
    (answer,) = llm.generate([prompt], stop_tokens=99)
    assert len(answer.tokens) == 64 - 55
    assert_greedy(whole, prompt, answer)
    first, second, third = llm.generate([[5]] * 3, temperature=1, seed=torch.tensor([1, 2, 1]), max_new_tokens=9)
    assert first.tokens == third.tokens != second.tokens
    with pytest.raises(raypar.UsageError, match="the cache holds 64"):
        llm.generate([prompt], max_new_tokens=10)


class Point(pydantic.BaseModel, extra="forbid"):
    a: int = pydantic.Field(ge=0, le=7)


def test_stop_strings_stop_tokens_and_schemas_end_an_answer(world, folder):
    llm, options = (
        raypar.LLM(world, folder),
        {"top_k": 0, "seed": 1, "max_new_tokens": 30, "logit_bias": dict.fromkeys(range(3), -100)},
    )
    (free,) = llm.generate("hello", **options)
    stop = free.text[10:13]
    (cut,) = llm.generate("hello", stop=["never", stop], **options)
    assert (cut.text, cut.finish_reason) == (free.text.partition(stop)[0], "stop")
    assert cut.tokens == free.tokens[: len(cut.text) + 3] and len(cut.logprobs) == len(cut.versions) == len(cut.tokens)
    (ended,) = llm.generate("hello", logit_bias={2: 100})
    assert (ended.tokens, ended.text, ended.finish_reason) == ([2], "", "stop")
    for answer in llm.generate(["a", "b", "c"], json_schema=Point, **options):
        assert Point(**json.loads(answer.text)) and answer.finish_reason == "stop"


def test_a_bad_request_is_named_and_spoils_no_other(world, folder):
    llm = raypar.LLM(world, folder)
    for prompts, options, words in (
        (["a", ""], {}, "Prompt 1: It has 0 tokens"),
        ([[5] * 3000], {}, "take 1 to 2,999"),
        ([[5], [99]], {}, "Prompt 1: A prompt is"),
        (["a"], {"temperature": -1}, "Prompt 0: temperature must be"),
        (["a"], {"temprature": 1}, "Did you mean 'temperature'"),
        (["a"], {"max_new_tokens": [1, 2]}, "2 values, for 1 prompts"),
        (["a"], {"adapter": "mine"}, "No adapter is named 'mine'"),
        (["a"], {"json_schema": {"type": 3}}, "cannot be enforced"),
        (["a"], {"temperature": [0, 1]}, "temperature takes a number"),
        (["a"], {"stop_tokens": ["."]}, "take token ids"),
        (["a"], {"stop": [5]}, "stop takes texts"),
    ):
        with pytest.raises(raypar.UsageError, match=words):
            llm.generate(prompts, **options)

    async def both():
        return await asyncio.gather(
            llm.generate_async("a", top_p=2), llm.generate_async("a", **GREEDY), return_exceptions=True
        )

    bad, good = asyncio.run(both())
    assert "top_p must be" in str(bad) and len(good.tokens) == 7
    with pytest.raises(raypar.UsageError, match="takes a world and a model's name"):
        raypar.LLM(world)


def test_a_thousand_tasks_share_a_few_calls_and_a_cancel_frees_the_pages(world, whole, folder, monkeypatch):
    world = world.with_layout("dp=4")
    llm, turns = raypar.LLM(world, folder), []
    take_turn = llm._batch._take_turn
    monkeypatch.setattr(
        llm._batch, "_take_turn", lambda batches: turns.append(list(map(len, batches))) or take_turn(batches)
    )
    prompts = prompts_of(*(1 + at % 9 for at in range(1000)))

    async def run():
        answers = await asyncio.gather(*(llm.generate_async(each, max_new_tokens=10, **GREEDY) for each in prompts))
        endless = asyncio.create_task(llm.generate_async("a", max_new_tokens=2900, top_k=0, stop_tokens=[]))
        await asyncio.to_thread(eventually, lambda: sum(count for count, _ in held(world, llm)) == 1)
        endless.cancel()
        return answers

    answers = asyncio.run(run())
    assert len(turns) < 200 and min(map(max, zip(*turns, strict=True))) > 1
    for at in random.Random(0).sample(range(1000), 10):
        assert_greedy(whole, prompts[at], answers[at])
    eventually(lambda: held(world, llm) == [(0, 0)] * 4)


def test_a_request_goes_to_its_prefix_unless_that_replica_has_much_more_work():
    router, (chat, other) = PrefixRouter(3), prompts_of(40, 40)
    router.note(2, chat, "")
    assert router.choose(chat + other, "", [0, 0, 2], 9) == 2
    assert router.choose(other, "", [1, 0, 2], 9) == router.choose(chat, "adapter", [1, 0, 2], 9) == 1
    assert router.choose(chat, "", [1, 0, 8], 9) == router.choose(chat, "", [1, 0, 2], 2) == 1


@raypar.stateful
class Trainer:
    def __init__(self, folder):
        self.model = nn.from_pretrained(folder)
        self.optimizer = nn.optimizer(torch.optim.SGD, self.model, lr=0.5)
        self.steps = 10

    @raypar.split(join="first")
    def step(self, batch):
        nn.pipeline(self.model).step(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1


def test_on_a_trainer_each_token_names_its_weights_through_a_death_and_a_resize(local_ray, whole, folder):
    batch = {"input_ids": torch.tensor(prompts_of(9, 9))}
    trained = transformers.AutoModelForCausalLM.from_pretrained(folder)
    trained(**batch, labels=batch["input_ids"]).loss.backward()
    torch.optim.SGD(trained.parameters(), 0.5).step()
    with raypar.launch("dp=2", on_death="replace") as world, concurrent.futures.ThreadPoolExecutor() as threads:
        trainer = world.spawn(Trainer, folder)
        forgetful = raypar.LLM(world.spawn(lambda: types.SimpleNamespace(model=nn.from_pretrained(folder))))
        llm, named = raypar.LLM(trainer, speculate=False), raypar.LLM(trainer, version="steps")

        def once_it_has_more(event):
            (request, *_) = eventually(lambda: [each for own in llm._batch._running for each in own])
            before = len(request.tokens)
            eventually(lambda: len(request.tokens) > before)
            event()
            assert request.wanted

        running = threads.submit(llm.generate, ["a", "b", "c"], max_new_tokens=2900, top_k=0, seed=1, stop_tokens=[])
        once_it_has_more(lambda: trainer.step(batch))
        once_it_has_more(lambda: os.kill(world.ranks[1].pid, signal.SIGKILL))
        eventually(lambda: "replacement" in [each.kind for each in world.events], 90)
        answers = running.result(120)
        with pytest.raises(raypar.RayparError, match="is gone"):
            forgetful.generate("a")
        world.resize("tp=2")
        (later,) = named.generate("a", **GREEDY)
    assert_greedy(trained, later.prompt, later)
    assert later.versions == [11] * 7
    for answer in answers:
        ids = torch.tensor([answer.prompt + answer.tokens])
        with torch.no_grad():
            scores = torch.cat(
                [each(ids).logits.log_softmax(2)[:, :-1].gather(2, ids[:, 1:, None]) for each in (whole, trained)]
            )
        assert len(answer.tokens) == 2900 and set(answer.versions) == {0, 1}
        assert answer.logprobs == pytest.approx(scores[answer.versions, range(2900), 0].tolist(), abs=2e-3)


def test_a_plain_objects_model_with_no_tokenizer_takes_token_ids(world, whole, tmp_path):
    class Holder:
        def __init__(self):
            self.policy = nn.from_pretrained(tmp_path)

    whole.save_pretrained(tmp_path)
    holder = world.spawn(Holder)
    with pytest.raises(raypar.RankError, match="Holder has no attribute 'model'"):
        raypar.LLM(holder)
    llm = raypar.LLM(holder, attribute="policy", draft=tmp_path)
    assert_greedy(whole, [5], *llm.generate([[5]], max_new_tokens=9, **GREEDY))
    world.run(
        lambda it: setattr(it, "policy", nn.tensor_parallel(tiny("llama", 1)).to(raypar.current().device)), holder
    )
    (answer,) = llm.generate([[5]], max_new_tokens=4, **GREEDY)
    assert_greedy(tiny("llama", 1), [5], answer)
    assert answer.versions == [1] * 4
    llm.sleep()
    assert world.run(lambda it: sum(each.nbytes for each in it._engine._cache.tensors), llm._worker) == [0] * 4
    with pytest.raises(raypar.UsageError, match="no tokenizer"):
        llm.generate("a")
