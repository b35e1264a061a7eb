import collections

import pytest
import torch

import raypar
from raypar import nn
from raypar.nn.inference import lean_llama
from raypar.nn.inference.sampler import LogitsRow, SamplingParams, choose
from tests.nn import oracle
from tests.nn.oracle import pair

PROMPTS = [[5, 9, 4, 30, 7, 8], [11], [3, 36, 12]]


def _by_prompt(steps):
    return [[token for token in tokens if token is not None] for tokens in zip(*steps, strict=True)]


def _greedy(name, hooked=False):
    whole, sharded = pair(name, initializer_range=0.3)
    for model in (whole, sharded) if hooked else ():
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: -output)
    assert lean_llama.LeanLlama.suits(sharded) == (name in lean_llama.KINDS and not hooked)
    options = {"max_new_tokens": 12, "do_sample": False}
    expected = [whole.eval().generate(torch.tensor([each]), **options)[0, len(each) :].tolist() for each in PROMPTS]
    return _by_prompt(nn.generate(sharded, PROMPTS, max_new_tokens=12)), expected


@pytest.mark.parametrize(
    ("layout", "name"),
    [*(("tp=2,pp=2", name) for name in oracle.CAUSAL), ("tp=4", "llama"), ("cp=2,pp=2,vpp=2", "gpt2")],
)
def test_greedy_tokens_are_transformers_own(world, layout, name):
    for got, expected in world.with_layout(layout).run(_greedy, name):
        assert got == expected and len({token for each in got for token in each}) > 4


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_hook_on_a_layer_takes_effect(world, name):
    assert all(got == expected for got, expected in world.run(_greedy, name, hooked=True))


class Writer:
    def __init__(self):
        self.model = pair("gpt2", resid_pdrop=0.5)[1]  # Still in training mode.

    def write(self, prompts, **options):
        torch.manual_seed(raypar.current().rank)
        yield from nn.generate(self.model, prompts, **options)


def test_sampling_is_agreed_by_all_ranks_and_repeats_under_any_layout(world):
    def sample(writer, **options):
        steps = list(writer.write.stream(PROMPTS, temperature=1.0, max_new_tokens=8, stop_tokens=[], **options))
        assert len(steps) == 8 and all(each == step[0] for step in steps for each in step)
        return [step[0] for step in steps]

    first, second = (world.with_layout(each).spawn(Writer) for each in ("tp=2,pp=2", "tp=4"))
    assert sample(first, seed=1) == sample(second, seed=1) != sample(first, seed=2) != sample(first)


def test_a_split_stream_keeps_each_prompts_place_when_replicas_end_apart(world):
    writer, prompts = world.spawn(Writer), [[4] * 46, [7]]
    stream = raypar.split("prompts")(lambda it, prompts: it.write(prompts, max_new_tokens=4, stop_tokens=[]))
    assert list(map(len, _by_prompt(world.stream(stream, writer, prompts)))) == [2, 4]
    assert list(map(len, _by_prompt(world.stream(stream, writer, prompts[:1])))) == [2]
    alone = lambda it: raypar.current().coords.dp and len(list(it.write(prompts[:1], stop_tokens=[], together=False)))  # noqa: E731
    assert world.run(alone, writer) == [0, 0, 2, 2]


def test_a_prompt_ends_at_a_stop_token_or_the_end_of_the_context(world):
    writer = world.spawn(Writer)
    free = _by_prompt(step[0] for step in writer.write.stream([[4] * 45, [7]], max_new_tokens=5, stop_tokens=[]))
    assert list(map(len, free)) == [3, 5]
    assert _by_prompt(step[0] for step in writer.write.stream([[7]], stop_tokens=free[1][:1])) == [free[1][:1]]
    for prompts, options, words in (
        ([[4], []], {}, "Prompt 1 has 0 tokens"),
        ([[4] * 48], {}, "takes 1 to 47"),
        (["hello"], {}, "not a list of token ids"),
        ([[37]], {}, "outside the vocabulary"),
        ([[4]], {"temperature": -1}, "temperature must be"),
    ):
        with pytest.raises(raypar.RankError, match=words):
            next(writer.write.stream(prompts, **options))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"min_p": 0.4}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.065, 0.181]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
    ],
)
def test_samples_follow_the_distribution(options, expected):
    sampling, logits = SamplingParams(**{"temperature": 1.0, **options}), torch.tensor([0.1, 0.5, 0.15, 0.25]).log()
    chosen = choose(logits.expand(2000, -1), [LogitsRow(sampling, position) for position in range(2000)], 0)
    assert chosen[:, 1].tolist() == pytest.approx(logits[chosen[:, 0].long()].tolist())
    counts = collections.Counter(chosen[:, 0].long().tolist())
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(expected, abs=0.03)
    assert set(counts) == {token for token in range(4) if expected[token]}
