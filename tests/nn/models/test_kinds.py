"""Models that are no causal text: a sample of the sweep, plans that are worked out, own losses, and real weights."""

import contextlib
import copy
import functools
import warnings

import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import raypar
from raypar import nn
from tests import kinds
from tests.nn.oracle import assert_same_step, close, on_device, own_rows, pair, text, tiny

SAMPLE = [
    ("tp=2,pp=2", "image classification", "vit"),
    ("tp=2,pp=2", "sequence to sequence", "t5"),
    ("pp=2,vpp=2,dp=2", "sequence to sequence", "bart"),
    ("tp=2,dp=2", "speech to text", "whisper"),
    ("tp=2,dp=2", "images and text to text", "llava"),
    ("tp=2,pp=2", "images and text to text", "qwen3_vl"),
    ("dp=2,pp=2", "images and text to text", "gemma3"),
]


@pytest.mark.parametrize(("layout", "kind", "name"), SAMPLE)
def test_a_sample_of_the_sweep(world, tmp_path, layout, kind, name):
    assert kinds.save((kind, name), tmp_path) is None
    found = world.with_layout(layout).run(kinds.compare, (kind, name), tmp_path)
    assert all(each.startswith("right") and float(each.split()[1]) < 0.85 for each in found), found


@pytest.mark.parametrize("name", ["ViT", "Dinov2", "CLIP", "T5", "Bart", "ModernBert", "GPT2", "Llava"])
def test_every_linear_layer_of_a_real_sized_models_blocks_is_planned_in_pairs(name):
    kind = getattr(transformers, f"{name}Model")
    with torch.device("meta"):
        model = kind(kind.config_class())
    plan = nn.plan_for(model)
    assert "gather" not in repr(plan) and "RowLinear" in repr(plan) and "'row'" in repr(plan) and len(plan) < 30
    assert repr(eval(repr(plan), {"functools": functools, "nn": nn})).count("Linear") == repr(plan).count("Linear")


class Attention(torch.nn.Module):
    def __init__(self, reads_width):
        super().__init__()
        self.n_head, self.n_embd, self.reads_width = 6, 24, reads_width
        self.c_attn, self.c_proj = torch.nn.Linear(24, 72), torch.nn.Linear(24, 24)

    def forward(self, x):
        width = x.size(2) if self.reads_width else self.n_embd
        heads = (
            each.view(*x.shape[:2], self.n_head, width // self.n_head) for each in self.c_attn(x).split(self.n_embd, 2)
        )
        found = functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in heads), is_causal=True)
        return self.c_proj(found.transpose(1, 2).reshape(*x.shape[:2], width))


class Layer(torch.nn.Module):
    def __init__(self, reads_width, between):
        super().__init__()
        self.norm, self.attn = torch.nn.LayerNorm(24), Attention(reads_width)
        self.mlp = torch.nn.Sequential(torch.nn.Linear(24, 50), between, torch.nn.Linear(50, 24))

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.mlp(self.norm(x))


class Gpt(torch.nn.Module):
    """Its fourth layer's MLP mixes its features."""

    def __init__(self, reads_width):
        super().__init__()
        torch.manual_seed(0)
        between = [torch.nn.GELU()] * 3 + [torch.nn.Softmax(-1), torch.nn.GELU()]
        layers = torch.nn.ModuleList(Layer(reads_width, each) for each in between)
        self.transformer = torch.nn.ModuleDict({"wte": torch.nn.Embedding(37, 24), "h": layers})
        self.lm_head = torch.nn.Linear(24, 37, bias=False)
        self.lm_head.weight = self.transformer.wte.weight

    def forward(self, idx, targets=None):
        x = self.transformer.wte(idx)
        for layer in self.transformer.h:
            x = layer(x)
        return self.lm_head(x), None


@pytest.mark.parametrize(("layout", "reads_width"), [("tp=4", False), ("tp=2,pp=2", True)])
def test_a_model_of_ones_own_needs_no_plan(world, layout, reads_width):
    def train():
        whole, ids = Gpt(reads_width), text()["input_ids"]
        with warnings.catch_warnings(record=True, action="always") as said:
            model = nn.tensor_parallel(Gpt(reads_width))
        kinds = [type(layer.mlp[0]).__name__ for layer in model.transformer.h]
        assert model.transformer.h[4].attn.c_attn.gather == reads_width and isinstance(model.lm_head, nn.ColumnLinear)
        (loss := functional.cross_entropy(whole(ids)[0].flatten(0, 1), ids.flatten())).backward()
        close(nn.pipeline(model).step((ids, ids)), loss.item())
        assert_same_step(model, whole)
        return kinds, [str(each.message) for each in said]

    (kinds, (message,)), *others = world.with_layout(layout).run(train)
    assert kinds == ["ColumnLinear"] * 3 + ["Linear", "ColumnLinear"] and "h.3.mlp" in message
    assert not any(said for _, said in others)


@pytest.mark.parametrize(("name", "layout"), [("llama", "tp=2,pp=2"), ("gpt2", "tp=2,dp=2")])
def test_a_model_under_an_edited_plan_generates(world, name, layout):
    from tests.nn.inference.test_engine import assert_greedy, prompts_of

    def check():
        whole = tiny(name, initializer_range=0.3, tie_word_embeddings=False)
        model = on_device(nn.tensor_parallel(copy.deepcopy(whole), nn.plan_for(whole) | {"lm_head": "column"}))
        prompts = prompts_of(9, 2)
        for prompt, (answer,) in zip(prompts, nn.rollout(model, prompts, temperature=0, max_new_tokens=3), strict=True):
            assert_greedy(whole, prompt, answer)
        return nn.Engine(model)._cache is not None

    assert all(world.with_layout(layout).run(check))


def _with_own_loss(case):
    dice = torch.Generator().manual_seed(0)
    batch = {key: value for key, value in text().items() if key != "labels"}
    sizes = {
        "hidden_size": 16,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "intermediate_size": 8,
        "vocab_size": 37,
    }
    torch.manual_seed(0)
    if case.startswith("ctc"):
        convolutions = {
            "conv_dim": (8, 8),
            "conv_stride": (5, 2),
            "conv_kernel": (10, 3),
            "num_conv_pos_embedding_groups": 2,
        }
        config = transformers.Wav2Vec2Config(**sizes, **convolutions, ctc_loss_reduction=case[4:])
        batch = {"input_values": torch.randn(5, 200, generator=dice), "labels": text()["labels"]}
        return transformers.Wav2Vec2ForCTC(config), batch
    if case == "spans":
        spans = {"start_positions": torch.tensor([0, 1, 1, 0, 1]), "end_positions": torch.tensor([1] * 5)}
        return transformers.BertForQuestionAnswering(transformers.BertConfig(**sizes)), batch | spans
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(**sizes, num_labels=3, problem_type=case)
    )
    return model, batch | {"labels": torch.rand(5, 3, generator=dice)}


@pytest.mark.parametrize("case", ["regression", "multi_label_classification", "spans", "ctc mean", "ctc sum"])
def test_a_models_own_loss_adds_up_over_uneven_parts(world, case):
    def train():
        whole, batch = _with_own_loss(case)
        model = _with_own_loss(case)[0].eval()
        (loss := whole.eval()(**batch).loss).backward()
        close(nn.pipeline(model, microbatches=2).step(own_rows(batch)), loss.item())
        assert_same_step(model, whole)

    world.with_layout("dp=2,pp=2").run(train)


def test_a_loss_over_the_whole_batch_is_refused_in_parts(world):
    def train(microbatches):
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 8}
        torch.manual_seed(0)
        config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 32})
        whole, pixels = transformers.CLIPModel(config).eval(), torch.randn(5, 3, 32, 32)
        batch = {"input_ids": text()["input_ids"], "pixel_values": pixels, "return_loss": True}
        model = nn.tensor_parallel(copy.deepcopy(whole))
        (loss := whole(**batch).loss).backward()
        close(nn.pipeline(model, microbatches=microbatches).step(batch), loss.item())
        assert_same_step(model, whole)

    world.with_layout("tp=2,pp=2").run(train, 1)
    with pytest.raises(raypar.RankError, match="no plain mean over its targets"):
        world.with_layout("tp=2,pp=2").run(train, 2)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["tp=2,pp=2", "tp=4"])
@pytest.mark.parametrize(
    "name",
    [
        "google/vit-base-patch16-224",
        "openai/whisper-tiny",
        "google/flan-t5-small",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_real_weights(world, layout, name):
    def check():
        model = nn.from_pretrained(name, dtype=torch.float32)
        whole = type(model).from_pretrained(name, dtype=torch.float32)
        torch.manual_seed(0)
        batch = {"input_ids": torch.randint(999, 9999, (2, 9))}
        if "vit" in name:
            batch = {"pixel_values": torch.randn(2, 3, 224, 224)}
        if "whisper" in name:
            batch = {"input_features": torch.randn(2, 80, 3000)}
        if whole.config.is_encoder_decoder:
            batch["decoder_input_ids"] = torch.randint(999, 9999, (2, 5))
        with torch.no_grad():
            expected = whole(**batch)[0]
        found = nn.pipeline(model)(batch)
        share = sum(map(torch.numel, model.parameters())) / sum(map(torch.numel, whole.parameters()))
        return share, 0 if found is None else float((found.cpu() - expected).abs().max() / expected.abs().max())

    found = world.with_layout(layout).run(check)
    print(name, layout, found)
    assert all(share < 0.6 and error < 1e-4 for share, error in found)


class Habit(torch.nn.Module):
    """An MLP with one of the habits that people's blocks have."""

    def __init__(self, habit):
        super().__init__()
        self.habit, self.up, self.down = habit, torch.nn.Linear(8, 12), torch.nn.Linear(12, 8)

    def forward(self, x):
        hidden = self.up(x).tanh()
        if (self.habit == "in training" and self.training) or (self.habit == "when long" and x.size(1) > 20):
            hidden = functional.normalize(hidden, dim=-1)
        if self.habit.startswith("stashes"):
            self.aux = hidden.abs().mean()
        return x + self.down(hidden), hidden.abs().mean() if self.habit == "returns" else 0


class Habits(torch.nn.Module):
    def __init__(self, habit):
        super().__init__()
        torch.manual_seed(0)
        self.habit, self.words = habit, torch.nn.Embedding(37, 8)
        self.blocks = torch.nn.ModuleList(Habit(habit) for _ in range(4))

    def forward(self, ids):
        x, total = self.words(ids), 0
        for block in self.blocks:
            x, aux = (
                checkpoint(block, x, use_reentrant=self.habit == "reentrant") if self.habit in CHECKPOINTS else block(x)
            )
            total = total + aux
        return x, total + (self.stashed() if self.habit == "stashes" else 0)

    def stashed(self):
        return sum(each.aux for each in self.modules() if hasattr(each, "aux"))


CHECKPOINTS = ("reentrant", "checkpointed")


def _with_habit(habit, lengths=(7,), adapted=None):
    def loss_of(model):
        return lambda output, _: (
            output[0].square().mean() + output[1] + (habit == "stashes for the loss" and model.stashed()),
            1,
        )

    whole, model = Habits(habit), nn.tensor_parallel(Habits(habit))
    if adapted:
        import peft

        config = peft.LoraConfig(target_modules=[adapted])
        whole, model = (peft.get_peft_model(each, copy.deepcopy(config)) for each in (whole, model))
    pipeline = nn.pipeline(model, microbatches=1, loss=loss_of(model))
    for length in lengths:
        ids = text(length=length)["input_ids"]
        (loss := loss_of(whole)(whole(ids), None)[0]).backward()
        close(pipeline.step(ids), loss.item())
    if not adapted:
        assert_same_step(model, whole)


@pytest.mark.filterwarnings("ignore:.*cannot be cut for this layout")
@pytest.mark.parametrize(
    ("layout", "habit", "options", "refusal"),
    [
        *(("tp=4", habit, {}, None) for habit in ("in training", "stashes", "stashes for the loss", "returns")),
        ("tp=4", "", {"adapted": "down", "lengths": (7, 9, 5)}, None),
        ("tp=4", "when long", {"lengths": (7, 9, 30)}, "The plan is wrong"),
        ("tp=2,pp=2", "returns", {}, None),
        ("tp=2,pp=2", "checkpointed", {"lengths": (7, 9)}, None),
        ("pp=4", "stashes", {}, "keeps a tensor on a module, as aux"),
        ("pp=4", "stashes for the loss", {}, "keeps a tensor on a module, as aux"),
        ("pp=4", "reentrant", {}, "use_reentrant=False"),
    ],
)
def test_a_block_with_a_habit_is_right_or_refused(world, layout, habit, options, refusal):
    with pytest.raises(raypar.RankError, match=refusal) if refusal else contextlib.nullcontext():
        world.with_layout(layout).run(_with_habit, habit, **options)


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(3, 3, bias=False) for _ in range(4))
        for block in self.blocks:
            torch.nn.init.eye_(block.weight)

    def forward(self, x):
        noise = torch.randn_like(x) + torch.empty_like(x).uniform_()
        x = x + noise
        for block in self.blocks:
            x = block(x)
        return x - noise


def test_noise_that_a_model_draws_outside_its_layers_is_the_same_on_all_stages(world):
    x = torch.randn(5, 3)
    close(world.with_layout("pp=4").run(lambda: nn.pipeline(Denoiser())(x))[-1], x)


def test_an_encoder_is_checkpointed_over_stages(world):
    def train():
        (whole, model), batch = pair("bert"), text()
        pipeline = nn.pipeline(model.train())
        model.gradient_checkpointing_enable()
        (loss := whole(**batch).loss).backward()
        close(pipeline.step(batch), loss.item())
        assert_same_step(model, whole)

    world.with_layout("tp=2,pp=2").run(train)
