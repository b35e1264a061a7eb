"""The other kinds of model in `make test-models`: images, masked and sequence-to-sequence text, speech, and images with text.

Each is tiny and random, and is compared with one process in its loss, gradients, logits and export; and if it generates,
in its tokens.
"""

import dataclasses
import inspect
import re
import warnings
from collections import defaultdict

import torch

from tests import architectures

LAYOUTS = {"tp=2": 0.8, "dp=2": 0.9, "pp=2": 0.6}  # With the share of the tested ones that must be right.
KINDS = {
    "image classification": ("AutoModelForImageClassification", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"),
    "masked language models": ("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING_NAMES"),
    "sequence to sequence": ("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"),
    "speech to text": ("AutoModelForSpeechSeq2Seq", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"),
    "images and text to text": ("AutoModelForImageTextToText", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"),
}
IMAGE_TOKEN, SIDE = 60, 32
SIZES = {
    **{key: value for key, value in architectures.SIZES.items() if "router" not in key},
    **dict.fromkeys(("d_model", "embed_dim", "dim", "embedding_size", "out_hidden_size", "projection_dim"), 96),
    **dict.fromkeys(("d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "ffn_dim", "hidden_dim", "decoder_vocab_size"), 67),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_layers", "num_decoder_layers", "n_layers", "depth"), 4),
    **dict.fromkeys(("encoder_num_hidden_layers", "decoder_num_hidden_layers", "num_encoder_layers"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "num_heads", "n_heads"), 6),
    **dict.fromkeys(("image_token_id", "image_token_index"), IMAGE_TOKEN),
    "video_token_id": 61,
    "vision_start_token_id": 62,
    "vision_end_token_id": 63,
    "decoder_start_token_id": 1,
    "d_kv": 16,
    "image_size": SIDE,
    "patch_size": 8,
    "max_source_positions": 16,
    "max_target_positions": 64,
    "max_position_embeddings": 128,
    "num_position_embeddings": 16,
    "mm_tokens_per_image": 4,
    "num_query_tokens": 4,
    "window_size": 2,
}


def names():
    from transformers.models.auto import modeling_auto

    return [(kind, name) for kind, (_, mapping) in KINDS.items() for name in getattr(modeling_auto, mapping)]


def _settings(config, is_shrunk):
    """The arguments for a config like this one, but small."""
    default, found = config.to_dict(), {}
    fields = {field.name for field in dataclasses.fields(config)}
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            found[name] = {"model_type": inner.model_type, **_settings(inner, is_shrunk)}
            if name == "decoder" and hasattr(inner, "add_cross_attention"):
                found[name] |= {"is_decoder": True, "add_cross_attention": True}
    for key, value in SIZES.items() if is_shrunk else ():
        own = config.attribute_map.get(key, key)
        if own in fields and (type(default.get(own)) is type(value) or default.get(own) is None):
            found.setdefault(own, value)
    if "kv_lora_rank" in default:
        found |= {"num_key_value_heads": 6}
        found.pop("head_dim", None)
    rope = default.get("rope_parameters")
    if isinstance(rope, dict) and "vocab_size" in default and re.search("vl|glm|omni|3_5.*text", config.model_type):
        is_glm = config.model_type.startswith("glm")
        found["rope_parameters"] = rope | {"mrope_section": [2, 1, 1] if is_glm else [4, 2, 2]}
        found["rope_parameters"] |= {"partial_rotary_factor": 0.5} if is_glm else {}
    if config.model_type == "funnel":  # transformers would zero that token's embedding as it loads the model.
        found["pad_token_id"] = None
    if "fullatt_block_indexes" in default:
        found["window_size"] = 16
    if config.is_encoder_decoder:
        found["decoder_start_token_id"] = 1
    if isinstance(default.get("depths"), list | tuple):
        found["depths"] = [min(depth, 2) for depth in default["depths"]]
    lists = {"deepstack_visual_indexes": [1, 2], "fullatt_block_indexes": [1, 3], "vision_feature_layers": [-2, 1]}
    return found | {key: value for key, value in lists.items() if key in default}


def auto(kind):
    import transformers

    return getattr(transformers, KINDS[kind][0])


def tiny(kind, name):
    """Return a model that runs, and a batch of 3 rows for it. Models in stages may only do so with their own widths."""
    import transformers

    architectures.quiet()
    failures = []
    for is_shrunk in (True, False) if kind == "image classification" else (True,):
        try:
            config = transformers.CONFIG_MAPPING[name]
            config = config(**_settings(config(), is_shrunk))
            with torch.device("meta"):
                count = auto(kind).from_config(config).num_parameters()
            assert count <= architectures.MOST_PARAMETERS, f"it has {count:,} parameters"
            torch.manual_seed(0)
            model = auto(kind).from_config(config, dtype=torch.float32).eval()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.nan_to_num_(0, 0, 0).add_(torch.randn_like(parameter), alpha=0.05 if is_shrunk else 0.002)
                return model, _first_that_runs(model, _batches(kind, model))
        except Exception as error:
            failures.append(error)
    raise failures[0]


def _first_that_runs(model, batches):
    failures = []
    for batch in batches:
        try:
            assert model(**batch).loss.isfinite(), "its loss is not finite"
            return batch
        except Exception as error:
            failures.append(error)
    raise failures[0]


def _batches(kind, model):
    config, dice = model.config, torch.Generator().manual_seed(0)
    taken = inspect.signature(model.forward).parameters
    ids = torch.randint(3, 50, (3, 9), generator=dice)
    mask = (torch.arange(9) < torch.tensor([[9], [6], [8]])).long()
    targets = torch.randint(3, 50, (3, 9), generator=dice).masked_fill(mask.flip(0) == 0, -100)

    def noise(*shape):
        return torch.randn(shape, generator=dice)

    if kind == "image classification":
        side = getattr(config, "image_size", 64)
        for sides in ((side, side) if isinstance(side, int) else side, (SIDE, SIDE), (224, 224)):
            yield {"pixel_values": noise(3, 3, *sides), "labels": torch.tensor([0, 1, 1])}
    elif kind == "speech to text":
        bins = next(filter(None, (getattr(config, key, 0) for key in ("num_mel_bins", "input_feat_per_channel"))), 160)
        for inputs in (noise(3, bins, 32), noise(3, 32, bins)):
            yield {"input_features": inputs, "labels": targets}
        yield {"input_features": noise(3, 32, bins), "attention_mask": torch.ones(3, 32).long(), "labels": targets}
        yield {"input_values": noise(3, 3840), "labels": targets}
    elif kind != "images and text to text":
        labels = targets if config.is_encoder_decoder else targets.masked_fill(mask == 0, -100)
        yield {"input_ids": ids, "attention_mask": mask, "labels": labels}
    else:
        if config.is_encoder_decoder:
            yield {"pixel_values": noise(3, 3, SIDE, SIDE), "labels": targets}
        yield from _with_images(config, taken, noise, ids)


def _with_images(config, taken, noise, words):
    """The rows have two images, none and one; or each has one."""
    vision = getattr(config, "vision_config", config)
    width = 3 * getattr(vision, "temporal_patch_size", 1) * 64
    needs_one = taken["pixel_values"].default is not None or not hasattr(config, "image_token_id")
    for counts in ([2, 0, 1], [1, 1, 1])[needs_one:]:
        for tokens in (4, 16, 17, 64, 1):
            rows = [
                [*row[:2], *[62, *[IMAGE_TOKEN] * tokens, 63] * count, *row[2:]]
                for row, count in zip(words.tolist(), counts, strict=True)
            ]
            ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
            batch = {
                "input_ids": ids,
                "attention_mask": (ids > 0).long(),
                "labels": ids.where((ids > 0) & (ids < 50), -100),
            }
            batch |= {
                key: (ids == IMAGE_TOKEN).long() for key in ("mm_token_type_ids", "token_type_ids") if key in taken
            }
            if config.is_encoder_decoder:
                batch["labels"] = words
            if "image_grid_thw" in taken:
                yield batch | {"pixel_values": noise(48, width), "image_grid_thw": torch.tensor([[1, 4, 4]] * 3)}
            elif tokens > 1 or counts[1]:
                yield batch | {"pixel_values": noise(3, 3, SIDE, SIDE)}
                yield batch | {"pixel_values": noise(3, 3, SIDE, SIDE), "image_sizes": torch.tensor([[SIDE, SIDE]] * 3)}
                yield from [batch | {"pixel_values": noise(3, 1, 3, SIDE, SIDE)}] * counts[1]


def save(case, folder):
    """Returns None, or why the model cannot be made."""
    try:
        with warnings.catch_warnings(action="ignore"):
            model, batch = tiny(*case)
            if case[0] == "image classification":  # In float32, rounding flips some of a convolution's ReLUs.
                model, batch["pixel_values"] = model.double(), batch["pixel_values"].double()
                _require_rows_apart(model, batch)
            model.save_pretrained(folder)
        torch.save(batch, f"{folder}/batch.pt")
    except Exception as error:
        return architectures.untested(error)


def save_on_first_rank(case, folder):
    import raypar

    return None if raypar.current().rank else save(case, folder)


def _require_rows_apart(model, batch):
    def gradient(*parts):
        losses = [model(**{key: value[part] for key, value in batch.items()}).loss * len(part) for part in parts]
        return torch.autograd.grad(
            sum(losses), [each for each in model.parameters() if each.ndim > 1][:1], allow_unused=True
        )

    torch.testing.assert_close(
        gradient([0, 1], [2]), gradient([0, 1, 2]), msg="in one process its gradient depends on the cut"
    )


def compare(case, folder):
    """On a rank. Raises an AssertionError if it is wrong, and raypar's error if it is refused."""
    import raypar
    from raypar.nn.models.pretrained import skeleton_like
    from raypar.rows.batches import Batch
    from tests.nn.oracle import assert_same, own_rows

    architectures.quiet()
    batch, me = torch.load(f"{folder}/batch.pt"), raypar.current()
    try:
        whole = auto(case[0]).from_pretrained(folder)
        for name, each in skeleton_like(whole).named_parameters():  # Loading thaws the tables that a model freezes.
            whole.get_parameter(name).requires_grad_(each.requires_grad)
        (expected := whole(**batch)).loss.backward()
        assert whole(**batch).loss == expected.loss, "it is random in eval()"
    except Exception as error:
        return architectures.untested(error)
    largest = max(float(each.grad.abs().max()) for each in whole.parameters() if each.grad is not None)

    def close(actual, wanted, msg=None):
        scale = max(float(torch.as_tensor(wanted).abs().max()), largest / 100)
        torch.testing.assert_close(actual, wanted, rtol=1e-3, atol=1e-6 + 2e-4 * scale, msg=msg, check_device=False)

    shares = Batch({"batch": batch}, me.size("dp"))
    own = shares.cut(*shares.bounds()[me.coords.dp])["batch"]
    with warnings.catch_warnings(action="ignore"):
        pipeline = raypar.nn.pipeline(model := raypar.nn.from_pretrained(folder), microbatches=2)
    for _ in range(2):  # The second step may take raypar's own cross-entropy.
        model.zero_grad()
        close(pipeline.step(own), expected.loss.item())
        assert_same(model, whole, grads=True, compare=close)
    if (found := pipeline(own)) is not None:
        mask = own["labels"] != -100 if whole.config.is_encoder_decoder else own.get("attention_mask")
        real = mask.bool() if mask is not None and mask.shape == found.shape[:2] else ...
        close(found[real], own_rows(expected.logits.detach())[real])
    if whole.can_generate() and (whole.config.is_encoder_decoder or "input_ids" in batch):
        with warnings.catch_warnings(action="ignore"):
            _generate(model, whole, Batch({"batch": batch}, 3))
    raypar.nn.export(f"{folder}/export", model)
    architectures.assert_same_files(f"{folder}/export", folder)
    share = sum(each.numel() for each in model.parameters()) / sum(each.numel() for each in whole.parameters())
    return f"right: {share:.2f}"


@torch.no_grad()
def _generate(model, whole, rows):
    """All samples are decoded together. Each token must be the likeliest in transformers' own generate, and as likely."""
    import raypar
    from tests.nn.inference.test_engine import finish

    samples = []
    for at in range(3):
        sample = {
            key: value for key, value in rows.cut(at, at + 1)["batch"].items() if key != "labels" and value is not None
        }
        if "input_ids" in sample:
            length, width = int(sample["attention_mask"].sum()), sample["input_ids"].size(1)
            sample = {key: value[:, :length] if value.shape == (1, width) else value for key, value in sample.items()}
        samples.append(sample)
    engine, start = raypar.nn.Engine(model), [whole.generation_config.decoder_start_token_id]
    prompts = [sample["input_ids"][0].tolist() if "input_ids" in sample else start for sample in samples]
    options = {"max_new_tokens": 3, "stop_tokens": [], "logit_bias": dict.fromkeys(range(60, 64), -100)}
    requests = [engine.add(prompt, inputs=sample, **options) for prompt, sample in zip(prompts, samples, strict=True)]
    for sample, answer in zip(samples, finish(engine, requests), strict=True):
        for logits, token, logprob in zip(
            _logits(whole, sample, answer.tokens), answer.tokens, answer.logprobs, strict=True
        ):
            row = logits[0].log_softmax(0)
            assert abs(row[token] - logprob) < 1e-3, f"generation differs: {row[token]:.4f} and {logprob:.4f}"
            assert row.index_fill(0, torch.arange(60, 64), -100).max() - logprob < 1e-3, "another token is likelier"


def summary(found):
    """Return whether the outcomes, by case and layout, meet the targets; and their part of docs/supported-models.md."""
    tested = {case: [each.split(":")[0] for each in outcomes] for case, outcomes in found.items()}
    tested = {case: outcomes for case, outcomes in tested.items() if "untested" not in outcomes}
    right = [sum(outcomes[at] == "right" for outcomes in tested.values()) for at in range(len(LAYOUTS))]
    is_met = all(count >= share * len(tested) for count, share in zip(right, LAYOUTS.values(), strict=True))
    rows = []
    for kind in KINDS:
        by_limit = defaultdict(list)
        for name in sorted(name for own, name in found if own == kind):
            outcomes = zip(LAYOUTS, tested.get((kind, name), ()), strict=False)
            limits = " and ".join(f"{outcome} at {layout}" for layout, outcome in outcomes if outcome != "right")
            by_limit[limits if (kind, name) in tested else "untested"].append(f"`{name}`")
        limited = "; ".join(
            f"{limit}: {', '.join(own)}" for limit, own in by_limit.items() if limit not in ("", "untested")
        )
        rows.append(f"| {kind} | {', '.join(by_limit[''])} | {limited} | {len(by_limit['untested'])} |")
    shares = ", ".join(f"{count} at `{layout}`" for layout, count in zip(LAYOUTS, right, strict=True))
    text = f"Of {len(tested)} that are tested, these are right: {shares}.\n\n"
    text += "| kind | right on all three | with limits | untested |\n| --- | --- | --- | --- |\n" + "\n".join(rows)
    return is_met and not any("WRONG" in outcomes for outcomes in tested.values()), text


def _logits(whole, sample, tokens):
    """BLIP generates with its text model, so there the whole text is run at once."""
    from transformers import GenerationMixin

    if whole.config.model_type.startswith("blip"):
        ids = torch.cat([sample["input_ids"], torch.tensor([tokens[:-1]])], 1)
        return whole(input_ids=ids, pixel_values=sample["pixel_values"]).logits[:, -3:].unbind(1)
    forced, options = iter(tokens), {"do_sample": False, "num_beams": 1, "eos_token_id": None, "max_new_tokens": 3}
    options["logits_processor"] = [lambda _, scores: torch.eye(scores.size(1))[None, next(forced)]]
    return GenerationMixin.generate(whole, **sample, **options, output_logits=True, return_dict_in_generate=True).logits
