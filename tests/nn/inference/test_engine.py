"""The decoding loop and rollouts, against the whole model run on each sequence alone."""

import collections
import copy
import random
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import raypar
from raypar import nn
from raypar.nn.inference import attention_kernels, kv_cache, lean_layers
from raypar.nn.inference import engine as engine_module
from raypar.nn.inference.batch_queue import BatchQueue
from tests import architectures
from tests.helpers import beyond_the_sample
from tests.nn.oracle import VOCABULARY, pair, tiny

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [4.0, 9.0], "rope_theta": 10.0}


def prompts_of(*lengths, seed=0):
    dice = random.Random(seed)
    return [[dice.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def finish(engine, requests):
    answers = {each: nn.Answer() for each in requests}
    while engine.has_requests():
        for request, new in engine.step().items():
            answers[request]._extend(new)
    return list(answers.values())


def alone(engine, prompt, **options):
    return finish(engine, [engine.add(prompt, **{"max_new_tokens": 4, "stop_tokens": [], **options})])[0]


@torch.no_grad()
def next_logprobs(whole, tokens):
    return whole.eval()(torch.tensor([tokens]), use_cache=False).logits[0, -1].log_softmax(0)


def assert_greedy(whole, prompt, answer):
    assert answer.tokens
    for at, (token, logprob) in enumerate(zip(answer.tokens, answer.logprobs, strict=True)):
        row = next_logprobs(whole, prompt + answer.tokens[:at])
        assert [row[token].item(), row.max().item()] == pytest.approx([logprob] * 2, abs=1e-4)


def _crowd(name, pages=7, **changes):
    whole, sharded = pair(name, initializer_range=0.3, **changes)
    stem = prompts_of(17)[0]
    prompts = [stem + each for each in prompts_of(1, 9, 3, seed=1)] + prompts_of(1, 30, 7, seed=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(engine_module.PROMPT_TOKENS, raypar.current().device.type, 11)
        engine = nn.Engine(sharded, pages * nn.Engine(sharded)._cache._page_bytes, speculate=True)
    answers = finish(engine, [engine.add(each, max_new_tokens=9, stop_tokens=[]) for each in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        assert (len(answer.tokens), answer.finish_reason) == (9, "length")
        assert_greedy(whole, prompt, answer)


@pytest.mark.parametrize(("layout", "name"), [("tp=2,pp=2", "mistral"), ("pp=2,vpp=2,dp=2", "gpt2")])
def test_requests_that_crowd_a_small_cache_get_their_own_answers(world, layout, name):
    world.with_layout(layout).run(_crowd, name)


@pytest.mark.parametrize(
    ("layout", "name", "pages"), [("pp=4", "llama", 99), ("pp=4", "mistral", 7), ("pp=2,vpp=2,dp=2", "gpt2", 9)]
)
def test_stages_overlap_across_steps(world, layout, name, pages):
    def check():
        whole, model = pair(name, initializer_range=0.3)
        prompts = [prompts_of(17)[0] + each for each in prompts_of(1, 9, 3, seed=1)] + prompts_of(
            1, 25, 7, 2, 2, seed=2
        )
        tick, busy = BatchQueue.tick, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(engine_module.PROMPT_TOKENS, raypar.current().device.type, 11)
            engine = nn.Engine(model, pages * nn.Engine(model)._cache._page_bytes, speculate=True)
            patch.setattr(BatchQueue, "tick", lambda queue: busy.append(bool(queue.waiting)) or tick(queue))
            answers = nn.rollout(engine, prompts, temperature=0, max_new_tokens=20, stop_tokens=[])
            share = sum(busy) / len(busy)
            echoes = nn.rollout(engine, prompts[4:], temperature=0, max_new_tokens=0, echo=True)
        assert [answer.tokens for (answer,) in echoes] == [prompt[1:] for prompt in prompts[4:]]
        for prompt, (answer,) in zip(prompts, answers, strict=True):
            assert len(answer.tokens) == 20
            assert_greedy(whole, prompt, answer)
        return share

    # Emptying 4 stages after each step would leave the first one idle for 3 ticks in 7.
    assert min(world.with_layout(layout).run(check)) > (0.75 if pages == 99 else 0.25)


MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}


@pytest.mark.parametrize("layout", ["tp=2,dp=2", "tp=2,pp=2"])
def test_layers_with_and_without_a_window_share_a_small_cache(world, layout):
    world.with_layout(layout).run(_crowd, "qwen2", 15, **MIXED_WINDOWS)


def test_pages_that_leave_the_window_are_freed(world):
    def check():
        whole, model = pair("mistral", initializer_range=0.3, max_position_embeddings=200)
        engine, (prompt,) = nn.Engine(model, 3 * nn.Engine(model)._cache._page_bytes), prompts_of(60)
        assert_greedy(whole, prompt, answer := alone(engine, prompt, max_new_tokens=20))
        return len(answer.tokens)

    assert world.run(check) == [20] * 4


def test_long_chunks_attend_a_few_queries_at_a_time(world):
    def check():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(attention_kernels, "MOST_PAIRS", 70)
            _crowd("llama")

    world.run(check)


@pytest.mark.parametrize("name", ["qwen3_next", "mamba", "bamba"])
def test_a_recurrent_model_reads_each_token_once(world, tmp_path, name):
    def whole():
        model = architectures.tiny(name)
        if name == "bamba":  # Its attention needs to be told the positions.
            config = type(model.config)(**model.config.to_diff_dict() | {"attn_layer_indices": [1]})
            torch.manual_seed(0)
            model = type(model)(config)
        return model

    def check():
        model, read = nn.from_pretrained(tmp_path), []
        engine, prompts = nn.Engine(model), prompts_of(9, 4)
        model.get_input_embeddings().register_forward_hook(lambda _, args, __: read.append(args[0].numel()))
        answers = finish(engine, [engine.add(each, max_new_tokens=4, stop_tokens=[]) for each in prompts])
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_greedy(whole(), prompt, answer)
        return read

    whole().save_pretrained(tmp_path)
    assert world.with_layout("dp=4").run(check) == [[9, 4, *[1] * 6]] * 4


def test_a_long_neighbour_does_not_change_a_requests_rotary_scaling(world):
    rope = LONG_ROPE | {"original_max_position_embeddings": 22}
    world.run(_crowd, "phi3", rope_parameters=rope, original_max_position_embeddings=22)


@pytest.mark.parametrize(
    ("layout", "name", "is_paged"),
    [("dp=4,ep=2", "gpt_oss", True), ("tp=2,pp=2", "gemma2", True), ("tp=2,dp=2", "qwen3_next", False)],
)
def test_experts_sinks_capped_logits_and_other_kinds_of_state(world, tmp_path, layout, name, is_paged):
    def check():
        model = nn.from_pretrained(tmp_path)
        architectures.generate(model, architectures.tiny(name), torch.tensor(prompts_of(11)))
        return nn.Engine(model)._forward.needs is not None

    architectures.tiny(name).save_pretrained(tmp_path)
    assert world.with_layout(layout).run(check) == [is_paged] * 4


@pytest.mark.parametrize("layout", ["dp=4", beyond_the_sample("tp=2,dp=2")])
def test_weights_that_are_multiplied_in_blocks_of_rows(world, layout):
    def check():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(lean_layers, "BLOCK_ROWS", 4)
            patch.setattr(lean_layers, "FEW_TOKENS", 5)
            _crowd("llama", attention_bias=True)

    world.with_layout(layout).run(check)


@pytest.mark.parametrize("change", ["hook", "fsdp", "sequence_parallel"])
def test_what_is_wrapped_around_the_layers_runs_too(world, change):
    def check():
        from torch.distributed.fsdp import fully_shard

        whole = tiny("llama", initializer_range=0.3)
        model = nn.tensor_parallel(copy.deepcopy(whole), sequence_parallel=change == "sequence_parallel")
        if change == "fsdp":
            fully_shard(model, mesh=raypar.current().mesh["dp"])
        for each in (whole, model) if change == "hook" else ():
            each.model.register_forward_hook(lambda _, __, out: type(out)(last_hidden_state=-out.last_hidden_state))
        prompts = prompts_of(9, 1, 4)
        for prompt, (answer,) in zip(prompts, nn.rollout(model, prompts, temperature=0, max_new_tokens=3), strict=True):
            assert_greedy(whole, prompt, answer)
        nn.pipeline(model).step({"input_ids": torch.tensor(prompts[:1])})  # It can still be trained.
        assert all(each.grad is not None for each in model.parameters())

    world.run(check)


HEADS_OF_8 = {"hidden_size": 72, "num_attention_heads": 9}  # A GPU's fused kernels take multiples of 16 bytes.


class _Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_step_has_as_many_operations_for_any_batch(world, name):
    def operations(count):
        engine = nn.Engine(pair(name, **HEADS_OF_8)[1])
        for prompt in prompts_of(*(1 + at % 7 for at in range(count))):
            engine.add(prompt, temperature=1.0, top_p=0.9, frequency_penalty=1.0, stop_tokens=[])
        engine.step()
        with _Counting() as seen:
            assert len(engine.step()) == count
        return collections.Counter(seen.names)

    few, many = world.with_layout("dp=4").run(lambda: (operations(21), operations(63)))[0]
    assert few == many and sum(count for name, count in few.items() if re.search("scaled_dot|sampled_addmm", name)) == 5


def test_any_change_of_the_weights_empties_the_cache(world, tmp_path):
    import peft

    def check():
        model, other = pair("llama")[1], pair("llama", seed=1)[1]
        engine, (prompt,) = nn.Engine(model), prompts_of(20)
        seen = [alone(engine, prompt)]
        nn.save(tmp_path / "first", model)

        def train(optimizer):
            nn.pipeline(model).step({"input_ids": torch.tensor([prompt])})
            optimizer.step()

        def add_adapter():
            torch.manual_seed(0)
            return peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))

        def after(_):
            seen.append(alone(engine, prompt))
            assert seen[-1].logprobs == pytest.approx(alone(nn.Engine(model), prompt).logprobs, abs=1e-5)
            assert seen[-1].logprobs != pytest.approx(seen[-2].logprobs, abs=1e-4)

        after(train(torch.optim.AdamW(model.parameters(), 0.05, fused=True)))
        after(nn.load(tmp_path / "first", model))
        after(nn.reshard(other, model))
        after(train(nn.optimizer(torch.optim.SGD, model, lr=0.5)))
        after(model.load_state_dict(other.state_dict()))
        with torch.autocast(raypar.current().device.type, torch.bfloat16):
            alone(engine, [*prompt[:-1], 1])  # The cache has the prompt's start, in that rounding.
        assert alone(engine, prompt).logprobs == pytest.approx(seen[-1].logprobs, abs=1e-5)
        after(adapted := add_adapter())
        with adapted.disable_adapter():
            after(None)
        (layer := model.model.layers[0].self_attn.v_proj).lora_B["default"].weight.data.mul_(3)  # As a hot swap does.
        after(None)
        after(layer.base_layer.weight.detach().view(-1).data.neg_())
        after(model.model.rotary_emb.inv_freq.data.mul_(2))

    world.run(check)


def test_a_write_through_data_shows_in_a_running_requests_next_token(world):
    def check():
        whole, model = pair("llama", initializer_range=0.3)
        engine, (prompt,) = nn.Engine(model), prompts_of(20)
        request = engine.add(prompt, max_new_tokens=4, stop_tokens=[])
        first = engine.step()[request]
        for each in (whole, model):
            each.model.layers[0].self_attn.k_proj.weight.data.neg_()
        assert_greedy(whole, prompt + first.tokens, *finish(engine, [request]))

    world.run(check)


@pytest.mark.parametrize("room", [9, 1000])
def test_the_default_cache_grows_under_running_requests_and_keeps_to_its_room(world, room):
    def check():
        whole, model = pair("llama", initializer_range=0.3)
        page_bytes, engine, sizes = nn.Engine(model)._cache._page_bytes, None, []

        def taken():
            return sum(each.nbytes for each in engine._cache.tensors) if engine else 0

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kv_cache, "_spare_bytes", lambda me: room * page_bytes - taken())
            engine, waiting, asked = nn.Engine(model), prompts_of(2, 9, 20, 3, 31, 17), {}
            while waiting or engine.has_requests():
                if waiting:
                    prompt = waiting.pop(0)
                    asked[engine.add(prompt, max_new_tokens=12, stop_tokens=[])] = prompt, nn.Answer()
                for request, new in engine.step().items():
                    asked[request][1]._extend(new)
                sizes.append(taken() // page_bytes)
        for prompt, answer in asked.values():
            assert len(answer.tokens) == 12
            assert_greedy(whole, prompt, answer)
        assert sizes[0] == 1 and len(set(sizes)) > 2 and sizes[-1] <= min(room, 48)

    world.run(check)


def test_sleep_frees_the_cache_and_requests_go_on_after_it(world):
    def check():
        whole, model = pair("llama")
        engine, (prompt, other) = nn.Engine(model, 1 << 20), prompts_of(12, 5)
        kept, dropped = (engine.add(each, max_new_tokens=5, stop_tokens=[]) for each in (prompt, other))
        first = engine.step()[kept]
        assert 1 << 19 < sum(each.nbytes for each in engine._cache.tensors) <= 1 << 20
        tensor = torch.multiprocessing.reductions.StorageWeakRef(engine._cache.tensors[0].untyped_storage())
        engine.sleep()
        assert tensor.expired()
        engine.cancel(dropped)
        (rest,) = finish(engine, [kept])
        assert_greedy(whole, prompt + first.tokens, rest)
        assert len(rest.tokens) == 4

    world.run(check)


def test_echo_biases_penalties_and_masks(world):
    def check():
        whole, model = pair("llama")
        engine, (prompt,) = nn.Engine(model), prompts_of(19)
        alone(engine, prompt)  # Its pages are in the cache now, and must be read again all the same.
        echoed = alone(engine, prompt, echo=True, max_new_tokens=0, top_logprobs=3)
        assert (echoed.tokens, echoed.finish_reason) == (prompt[1:], "length")
        for at, (logprob, top) in enumerate(zip(echoed.logprobs, echoed.top_logprobs, strict=True), 1):
            row = next_logprobs(whole, prompt[:at])
            assert logprob == pytest.approx(row[prompt[at]].item(), abs=1e-4)
            assert list(top) == row.topk(3).indices.tolist()
        made = alone(engine, prompt, max_new_tokens=9, logit_bias={7: 3}, presence_penalty=0.5, frequency_penalty=0.7)
        for at, token in enumerate(made.tokens):
            counts = torch.tensor(made.tokens[:at], dtype=torch.int64).bincount(minlength=VOCABULARY)
            row = next_logprobs(whole, prompt + made.tokens[:at]) - 0.7 * counts - 0.5 * (counts > 0)
            assert token == (row + 3 * (torch.arange(VOCABULARY) == 7)).argmax()
        made = alone(engine, prompt, max_new_tokens=9, repetition_penalty=1.7).tokens
        options = {"max_new_tokens": 9, "repetition_penalty": 1.7, "do_sample": False, "eos_token_id": None}
        assert (
            made
            == whole.generate(torch.tensor([prompt]), **options)[0, 19:].tolist()
            != alone(engine, prompt, max_new_tokens=9).tokens
        )
        request = engine.add(prompt, temperature=1.0, stop_tokens=[5])
        last = engine.step({request: torch.arange(VOCABULARY) == 5})[request]
        assert (last.tokens, last.finish_reason, engine.has_requests()) == ([5], "stop", False)

    world.run(check)


def test_ranks_that_disagree_and_requests_that_cannot_fit_are_errors(world):
    import peft

    activated = peft.LoraConfig(target_modules=["q_proj"], alora_invocation_tokens=[5], task_type="CAUSAL_LM")
    engine = world.spawn(lambda: nn.Engine(pair("llama")[1], 8000))
    for call, words in (
        (lambda it: it.add([4] * 20, max_new_tokens=27), "more cache_bytes"),
        (lambda it: (it.add([4 + raypar.current().rank], max_new_tokens=2), it.step()), "hold different requests"),
        (lambda it: it.add([4], max_new_tokens=2, logit_bias={99: 1}), "logit_bias has the token 99"),
        (lambda it: nn.rollout(it, [[4 + raypar.current().coords.dp]]), "different prompts"),
        (lambda it: nn.Engine(pair("llama")[1], 10), "no room for one page"),
        (lambda it: nn.Engine(peft.get_peft_model(tiny("llama"), activated)), "activated LoRA"),
        (lambda it: nn.Engine(pair("bert")[1]), "needs a causal language model"),
    ):
        with pytest.raises(raypar.RankError, match=words):
            world.run(call, engine)
    assert world.run(lambda it: len(alone(it, [4]).tokens), engine) == [4] * 4


@raypar.stateful
class Decoder:
    def __init__(self):
        self.engine = nn.Engine(pair("mistral", initializer_range=0.3)[1], speculate=True)
        self.answer = nn.Answer()

    def add(self, prompt):
        self.engine.add(prompt, max_new_tokens=12, stop_tokens=[], logit_bias={0: 0.0})

    @raypar.one_result
    def step(self, fails=False):
        for new in self.engine.step().values():
            self.answer._extend(new)
        assert not fails
        return self.answer


def test_a_stateful_objects_requests_outlive_a_failed_call_and_a_restart(local_ray):
    (prompt,) = prompts_of(10)
    with raypar.launch("tp=2") as world:
        (decoder := world.spawn(Decoder)).add(prompt)
        decoder.step(), decoder.step()
        with pytest.raises(raypar.RankError):
            decoder.step(fails=True)
        decoder.step(), decoder.step()
        world.restart()
        while not (answer := decoder.step()).finish_reason:
            pass
    assert len(answer.tokens) == 12
    assert_greedy(tiny("mistral", initializer_range=0.3), prompt, answer)


def _roll(prompts, n):
    model = pair("llama", attention_dropout=0.5)[1]
    answers = nn.rollout(model, prompts, n, temperature=0.7, seed=3, max_new_tokens=6)
    assert model.training
    device = raypar.current().device
    for prompt, (answer, *_) in zip(prompts, answers, strict=True):
        with torch.no_grad():
            scores = nn.logprobs(model.eval(), {"input_ids": torch.tensor([prompt + answer.tokens], device=device)})
        assert answer.logprobs == pytest.approx(scores[0, len(prompt) :].tolist(), abs=1e-4)
        assert answer.finish_reason == ("stop" if answer.tokens[-1] == 2 else "length")
    return [[tuple(each.tokens) for each in own] for own in answers]


@pytest.mark.parametrize("layout", ["tp=2,dp=2", "cp=2,pp=2"])
def test_rollouts_have_the_trainers_log_probabilities(world, layout):
    prompts = [[5, 6, 7], [5, 6, 7], *prompts_of(18)]
    found = world.with_layout(layout).run(_roll, prompts, 3)
    assert found == world.with_layout("dp=4").run(_roll, prompts, 3) == [found[0]] * 4
    assert len({each for own in found[0] for each in own}) == 9


def test_seeded_tokens_do_not_depend_on_neighbours_or_the_layout(world):
    def sample(apart):
        engine = nn.Engine(pair("llama", num_hidden_layers=2)[1])
        options = {"temperature": 1.0, "max_new_tokens": 20, "stop_tokens": []}
        prompts, found = list(enumerate(prompts_of(*(1 + at % 25 for at in range(100))))), []
        for start in range(0, 100, apart):
            found += finish(
                engine, [engine.add(each, seed=at, **options) for at, each in prompts[start : start + apart]]
            )
        return [each.tokens for each in found]

    first, second = world.with_layout("tp=2,pp=2").run(sample, 100)[0], world.with_layout("dp=4").run(sample, 17)[0]
    assert sum(one != two for one, two in zip(first, second, strict=True)) <= 1
