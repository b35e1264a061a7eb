"""A language model's loss without whole logits, and its attention without a whole mask."""

import copy
import random

import pytest
import torch
from torch.nn import functional

import raypar
from raypar import nn
from raypar.nn.layers import causal_attention, chunked_head
from raypar.nn.training import sequences
from raypar.nn.training.causal_lm import CausalLMObjective
from tests import architectures
from tests.nn.meters import Memory, Operations
from tests.nn.oracle import assert_same_step, close, on_device, own_rows, text, tiny
from tests.nn.training.test_finetuning import logprobs_of


@pytest.mark.parametrize("seed", range(12))
def test_a_head_in_chunks_is_the_whole_one(seed, monkeypatch):
    monkeypatch.setattr(chunked_head, "LEAST_CLASSES", 4)
    dice = random.Random(seed)
    torch.manual_seed(seed)
    head = torch.nn.Linear(6, dice.randint(1, 19), bias=dice.random() < 0.5).double()
    squash = chunked_head.Squash(dice.choice([1.0, 0.3]), dice.choice([None, 2.0]))
    hidden = torch.randn(dice.randint(0, 9), 6, dtype=torch.float64, requires_grad=True)
    targets, weights = torch.randint(head.out_features, (len(hidden),)), torch.randn(len(hidden)).double()
    both = (
        chunked_head.head_losses(head, hidden, targets, squash, 1),
        chunked_head.cross_entropy(squash(head(hidden)), targets),
    )
    torch.testing.assert_close(
        *((each, torch.autograd.grad(each, [hidden, *head.parameters()], weights)) for each in both)
    )


@pytest.mark.parametrize("name", ["gemma2", "granite", "lora"])
def test_a_sharded_head_in_chunks_with_a_cap_a_scale_or_an_adapter(world, name):
    def train():
        import peft

        whole = (
            tiny("qwen2")
            if name == "lora"
            else architectures.tiny(name, final_logit_softcapping=0.7, logits_scaling=3.0)
        )
        model = on_device(nn.tensor_parallel(copy.deepcopy(whole)))
        if name == "lora":
            config = peft.LoraConfig(r=2, target_modules=["lm_head", "up_proj"], init_lora_weights=False)
            whole, model = (peft.get_peft_model(each, config) for each in (whole, model))
            nn.reshard(whole, model)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(chunked_head, "LEAST_CLASSES", 8)
            patch.setattr(CausalLMObjective, "chunk_logits", 100)
            close(nn.logprobs(model, text()), logprobs_of(whole, text()))
            close(nn.pipeline(model).step(own_rows(text())), (loss := whole(**text()).loss).item())
        loss.backward()
        assert_same_step(model, whole)

    world.run(train)


@pytest.mark.parametrize("way", ["forward", "backward"])
def test_a_hook_on_the_head_sees_and_changes_the_logits(world, way):
    def train():
        whole, model = tiny("llama"), on_device(nn.tensor_parallel(tiny("llama")))
        for each in (whole, model):
            if way == "forward":
                each.lm_head.register_forward_hook(lambda module, args, logits: logits.square())
            else:
                each.lm_head.register_full_backward_hook(lambda module, grads, _: (grads[0] / 8,))
        close(nn.pipeline(model).step(own_rows(text())), (loss := whole(**text()).loss).item())
        loss.backward()
        assert_same_step(model, whole)

    world.run(train)


@pytest.mark.parametrize("how", ["step", "logprobs"])
def test_whole_logits_are_never_held(world, how):
    def peak():
        model = on_device(nn.tensor_parallel(tiny("llama", vocab_size=128_000, num_hidden_layers=1))).bfloat16()
        batch, pipeline = {"input_ids": torch.arange(8192).view(256, 32)}, nn.pipeline(model)
        with Memory() as memory:
            pipeline.step(batch) if how == "step" else nn.logprobs(model, batch).sum().backward()
        return memory.peak

    # A rank's own logits would take 500 MiB in bfloat16, and the loss on them six times that.
    assert max(world.with_layout("tp=4").run(peak)) < 300 << 20


@pytest.mark.parametrize("seed", range(24))
def test_attention_in_blocks_is_that_under_a_whole_mask(seed, monkeypatch):
    monkeypatch.setattr(causal_attention, "FUSED_QUERIES", 4)
    monkeypatch.setattr(causal_attention, "UNFUSED_QUERIES", 3)
    dice = random.Random(seed)
    torch.manual_seed(seed)
    length, window, cap = dice.randint(1, 14), dice.choice([None, 1, 5]), dice.choice([None, None, 2.0])
    start = dice.choice([0, dice.randrange(length)])
    stop = dice.randint(start + 1, length)
    shapes = (2, 4, stop - start, 8), (2, 2, length, 8), (2, 2, length, 8), (4,)
    given = [torch.randn(shape, requires_grad=True) for shape in shapes[: dice.choice([3, 4])]]
    query, key, value, sinks, *_ = *given, None
    places, seen, documents = torch.arange(length), torch.rand(2, length) < 0.7, (torch.rand(2, length) < 0.3).cumsum(1)
    allowed = (places[:, None] >= places) & (places[:, None] - places < (window or length))
    if dice.random() < 0.5:
        reach, allowed = sequences.reach_of(seen, None, 2, length), allowed & seen[:, None]
    else:
        reach = sequences.reach_of(None, places - 5 * documents, 2, length)
        allowed = allowed & (documents[:, :, None] == documents[:, None])

    scores = query @ key.repeat_interleave(2, 1).mT * 0.4
    weights = (scores if cap is None else (scores / cap).tanh() * cap).exp() * allowed[:, None, start:stop]
    total = weights.sum(3, keepdim=True) + (1e-12 if sinks is None else sinks.exp()[:, None, None])
    expected = weights / total @ value.repeat_interleave(2, 1)
    options = causal_attention.AttentionOptions(0.4, window, cap, sinks)
    found = causal_attention.causal_attention(query, key, value, reach, start, options, 0.0)
    grad = torch.randn_like(expected)
    close(*((each, torch.autograd.grad(each, given, grad)) for each in (found, expected)))


def test_the_backward_pass_of_attention_in_blocks_drops_what_the_forward_pass_did():
    query, key, value = (torch.randn(1, 2, 9, 4, requires_grad=True) for _ in range(3))
    output = causal_attention.causal_attention(
        query, key, value, None, 0, causal_attention.AttentionOptions(window=3), 0.5
    )
    grad = torch.randn_like(output)
    close(
        (torch.autograd.grad(output, value, grad)[0] * value).sum(), (output * grad).sum()
    )  # It is linear in the values.


def _untidy(kind):
    batch = text(3, 11)
    if kind == "left":
        return {name: value.flip(1) for name, value in batch.items()}
    if kind == "packed":
        positions = torch.tensor([*range(4), *range(7)]).expand(3, 11)
        ids = batch["input_ids"]
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    return batch | {"labels": batch["input_ids"]} if kind == "padding is learnt" else batch


@pytest.mark.parametrize(
    ("layout", "name", "kind"),
    [
        ("cp=4", "gemma2", "packed"),
        ("cp=2,pp=2", "gpt_oss", "right"),
        ("cp=2,dp=2,ep=2", "qwen3_moe", "right"),
        ("tp=2,cp=2", "gpt_neox", "left"),
        ("cp=4", "opt", "right"),
        ("cp=4", "one head", "padding is learnt"),
        ("cp=4", "three heads", "packed"),
        ("cp=4", "longrope", "right"),
        ("dp=4", "three heads", "left"),
        ("dp=4", "three heads", "padding is learnt"),
    ],
)
def test_other_families_and_more_ranks_than_heads_over_cp(world, layout, name, kind):
    def build():
        if name.endswith(("head", "heads")):
            return tiny("mistral", num_attention_heads=1 if name == "one head" else 3)
        if name == "longrope":
            rope = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [3.0, 7.0], "rope_theta": 10.0}
            return tiny("phi3", rope_parameters=rope, original_max_position_embeddings=6)
        return architectures.tiny(name, word_embed_proj_dim=96, ffn_dim=32)

    def train():
        whole, batch = build(), _untidy(kind)
        pipeline = nn.pipeline(model := on_device(nn.tensor_parallel(build())), microbatches=2)
        (loss := whole(**batch, use_cache=False).loss).backward()
        close(pipeline.step(own_rows(batch)), loss.item())
        assert_same_step(model, whole)

    world.with_layout(layout).run(train)


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("lfm2_moe", "layers of the type conv"),
        ("shifted", "tokens meet outside"),
        ("xglm", "tokens meet outside"),
        ("opt", "Pad on the right, or add position_ids"),
    ],
)
def test_a_model_whose_tokens_meet_elsewhere_is_refused_over_cp(world, name, why):
    def train():
        model = tiny("llama") if name == "shifted" else architectures.tiny(name, word_embed_proj_dim=96, ffn_dim=32)
        if name == "shifted":
            model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: functional.pad(out, (0, 0, 1, -1)))
        with pytest.raises(raypar.UsageError, match=why):
            nn.pipeline(model).step(_untidy("left"))

    world.with_layout("cp=2,pp=2" if name in ("shifted", "lfm2_moe") else "cp=4").run(train)


@pytest.mark.parametrize("layout", ["dp=4", "cp=4"])
@pytest.mark.parametrize("how", ["loss_function", "subclass"])
def test_a_loss_of_the_models_own_is_not_left_out(world, layout, how):
    def train():
        import transformers

        def doubled(logits, labels, **others):
            return 2 * functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])

        class Doubled(transformers.LlamaForCausalLM):
            def forward(self, input_ids, labels=None, **others):
                result = super().forward(input_ids, **others)
                result.loss = None if labels is None else doubled(result.logits, labels)
                return result

        model = Doubled(tiny("llama").config) if how == "subclass" else tiny("llama")
        model.loss_function = doubled if how == "loss_function" else None
        with pytest.raises(raypar.UsageError, match=r"own loss .* Pass loss="):
            nn.pipeline(model).step(text())

    world.with_layout(layout).run(train)


@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_memory_over_cp_is_linear_in_the_length(world, kind):
    def peak(length):
        pipeline = nn.pipeline(tiny("qwen2", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1))
        places = torch.arange(length)[None]
        batch = {"attention_mask": (places > 9).long()} if kind == "padded" else {"position_ids": places % 3000}
        with Memory() as memory:
            pipeline.step({"input_ids": places % 37} | batch)
        return memory.peak

    for short, long in world.with_layout("cp=4").run(lambda: (peak(2048), peak(8192))):
        assert long < 4.1 * short


@pytest.mark.parametrize("layout", ["dp=4,ep=2", "tp=4"])
def test_more_experts_take_no_more_operations(world, layout):
    def count(experts):
        sizes = dict.fromkeys(("num_experts", "num_local_experts"), experts)
        whole = architectures.tiny("qwen3_moe", **sizes, moe_intermediate_size=20, num_hidden_layers=1)
        block = on_device(nn.tensor_parallel(whole)).model.layers[0].mlp.experts
        tokens = on_device(torch.randn(5, 96)).requires_grad_()
        with Operations() as operations:
            block(tokens, on_device(torch.arange(10).view(5, 2) % 4), on_device(torch.ones(5, 2))).sum().backward()
        return operations.counts

    for few, many in world.with_layout(layout).run(lambda: (count(4), count(64))):
        assert few == many and few["_grouped_mm"] == 6
