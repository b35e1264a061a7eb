"""Small models whose sizes do not divide, and comparing a sharded one with the same in one process."""

import copy
import functools

import torch
from torch.testing import assert_close

import raypar
from raypar.layout.shares import share_bounds
from raypar.nn.shards.inventory import inventory

VOCABULARY = 37
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 36, "intermediate_size": 23, "num_hidden_layers": 5}
DECODER = {**SIZES, "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 48}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BERT = {**SIZES, "num_attention_heads": 6, **STILL}
DISTILBERT = {"vocab_size": VOCABULARY, "dim": 30, "hidden_dim": 23, "n_layers": 5, "n_heads": 5}
DISTILBERT |= {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
GPT2 = {"vocab_size": VOCABULARY, "n_embd": 30, "n_head": 5, "n_layer": 5, "n_inner": 23, "n_positions": 48}
MODELS = {
    "llama": ("LlamaForCausalLM", {**DECODER, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("MistralForCausalLM", {**DECODER, "num_key_value_heads": 1, "sliding_window": 4}),
    "qwen2": ("Qwen2ForCausalLM", DECODER),
    "qwen3": ("Qwen3ForCausalLM", {**DECODER, "head_dim": 6}),
    "phi3": ("Phi3ForCausalLM", DECODER),
    "gpt2": ("GPT2LMHeadModel", {**GPT2, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "bert": ("BertForMaskedLM", BERT),
    "roberta": ("RobertaForMaskedLM", BERT),
    "xlm-roberta": ("XLMRobertaForSequenceClassification", BERT),
    "distilbert": ("DistilBertForSequenceClassification", DISTILBERT),
}
CAUSAL = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gpt2")
close = functools.partial(assert_close, rtol=2e-4, atol=2e-5, check_device=False)


def tiny(name, seed=0, **changes):
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    kind = getattr(transformers, MODELS[name][0])
    torch.manual_seed(seed)
    model = kind(kind.config_class(**{**TOKENS, **MODELS[name][1], **changes}))
    with torch.no_grad():
        for parameter in model.parameters():  # Biases start as zeros, and would hide mistakes.
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def pair(name, **changes):
    """A model in one process, on the CPU, and its copy sharded over tp."""
    whole = tiny(name, **changes)
    return whole, on_device(raypar.nn.tensor_parallel(copy.deepcopy(whole)))


def on_device(value):
    """A module, a tensor or a dict of tensors, on this rank's device."""
    if isinstance(value, dict):
        return {name: on_device(each) for name, each in value.items()}
    return value.to(raypar.current().device)


def text(rows=5, length=7, seed=1, classes=False):
    """Rows of unequal length, padded on the right."""
    dice = torch.Generator().manual_seed(seed)
    mask = (torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=dice)).long()
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=dice) * mask
    labels = torch.randint(2, (rows,), generator=dice) if classes else ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def text_for(name, **options):
    return text(classes="Classification" in MODELS[name][0], **options)


def own_rows(batch):
    if isinstance(batch, dict):
        return {name: own_rows(each) for name, each in batch.items()}
    me = raypar.current()
    return batch[slice(*share_bounds(len(batch), me.layout.dp)[me.coords.dp])]


def assert_same(sharded, whole, grads=False, compare=close):
    """Every block that this rank holds is that part of the whole model's."""
    expected, held = whole.state_dict(keep_vars=True), inventory(sharded)
    assert held
    for name, each in held.items():
        full = expected[name]
        if grads and (full.grad is None or each.tensor.grad is None):
            assert all(grad is None or not grad.any() for grad in (full.grad, each.tensor.grad)), name
            continue
        full, each = (full.grad, each._replace(tensor=each.tensor.grad)) if grads else (full.detach(), each)
        for offsets, data in each.blocks():
            place = tuple(slice(start, start + size) for start, size in zip(offsets, data.shape, strict=True))
            compare(data.cpu(), full[place].cpu(), msg=lambda said, name=name: f"{name}: {said}")


def assert_same_step(sharded, whole):
    """Gradients, their norm, and gradients after clipping."""
    assert_same(sharded, whole, grads=True)
    for order in (float("inf"), 2):
        norm = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.01, order)
        close(raypar.nn.clip_grad_norm(sharded, 0.01, order), norm.float())
    assert_same(
        sharded, whole, grads=True, compare=functools.partial(assert_close, rtol=1e-3, atol=1e-7, check_device=False)
    )


def step_matches_one_process(name, rows, length, microbatches):
    (whole, sharded), batch, me = pair(name), text_for(name, rows=rows, length=length), raypar.current()
    pipeline, expected = raypar.nn.pipeline(sharded, microbatches=microbatches), whole(**batch)
    expected.loss.backward()
    close(pipeline.step(own_rows(batch)), expected.loss.item())
    assert_same_step(sharded, whole)
    logits = pipeline(own_rows(batch))
    if me.coords.pp == me.layout.pp - 1 and len(own_rows(batch["input_ids"])):
        close(logits, own_rows(expected.logits.detach()))
    else:
        assert logits is None
    return sum(each.numel() for each in sharded.parameters()) / sum(each.numel() for each in whole.parameters())
