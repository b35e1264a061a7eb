"""`make test-models`: every causal language model that transformers has a tp plan for, and the other `kinds`.

Each is tiny and random, with norms and biases perturbed. Without names on the command line, it writes
docs/supported-models.md. It fails if any is wrong, or if under 90% are right.
"""

import os
import re
import resource
import shutil
import statistics
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch

from tests import loopback, standin

LAYOUTS = ("tp=2", "tp=3", "pp=2", "dp=2,ep=2")
# These run at tp=2, but for the last. A refusal here does not count against the 90%.
OPTIONS = {"sequence parallel": {"sequence_parallel": True}, "packed": {"is_packed": True}}
OPTIONS["cp=2"] = {"is_packed": True, "fully_shard": True}
ON_CUDA = "bfloat16 on simulated `cuda`"  # At tp=2 too.
MOST_ERROR = 1.5  # Times that of one process in bfloat16.
MEMORY_BYTES = 5 << 30  # For each rank.
MOST_PARAMETERS = 30_000_000
RANDOM = re.compile("drop|jitter|noise")  # In the names of the settings that make training random.
SIZES = {
    "vocab_size": 67,
    "vocab_size_per_layer_input": 67,
    "unpadded_vocab_size": 67,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 96,
    "intermediate_size": 52,
    "num_hidden_layers": 4,
    "max_position_embeddings": 64,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 16,
    "rotary_dim": 8,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 16),
    **dict.fromkeys(
        ("intermediate_size_mlp", "dense_intermediate_size", "expert_ffn_hidden_size", "ffn_hidden_size"), 32
    ),
    "initializer_range": 0.02,
    "output_router_logits": True,
    "router_aux_loss_coef": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_kv_shared_layers": 0,
    "sliding_window": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "mamba_n_heads": 6,
    "mamba_d_head": 32,
    "mamba_d_state": 8,
    "mamba_chunk_size": 8,
    "mamba_d_ssm": 192,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_head_dim": 8,
    "linear_num_heads": 6,
}
# Where those sizes do not make a model that runs. None leaves a setting at its default.
CHANGES = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "dots3_note_text": {
        "shared_experts_intermediate_size": 16,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "swa_num_attention_heads": 6,
        "swa_num_key_value_heads": 6,
        "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 16,
    },
    "youtu": {"pad_token_id": None},  # transformers would zero that token's embedding as it loads the model.
    "doge": {"output_router_logits": False},  # Its load-balancing loss is of another kind, which is refused.
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 2,
        "hc_lowrank": 8,
    },
    "dots1": {"n_shared_experts": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2, "zero_expert_num": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
}


def names():
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if transformers.CONFIG_MAPPING[name].base_model_tp_plan]


def quiet():
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def tiny(name, **changes):
    import transformers

    quiet()
    kind = transformers.CONFIG_MAPPING[name]
    default = kind().to_dict()
    sizes = {key: value for key, value in (SIZES | changes).items() if kind.attribute_map.get(key, key) in default}
    if "kv_lora_rank" in default:
        sizes |= {"num_key_value_heads": 6, "head_dim": None}
    config = kind(**{key: value for key, value in (sizes | CHANGES.get(name, {})).items() if value is not None})
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert count <= MOST_PARAMETERS, f"it has {count:,} parameters"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.nan_to_num_(0, 0, 0).add_(torch.randn_like(parameter), alpha=0.05)
    return model


def untested(error):
    return f"untested: {type(error).__name__}: {' '.join(str(error).split())[:150]}"


def save(name, folder):
    """Returns None, or why the model cannot be made."""
    try:
        return tiny(name).save_pretrained(folder)
    except Exception as error:
        return untested(error)


def compare(name, folder, is_packed=False, **options):
    """On a rank. Raises an AssertionError if it is wrong, and raypar's error if it is refused."""
    import transformers

    import raypar
    from tests.nn.oracle import assert_same, own_rows

    def close(actual, expected, msg=None):
        scale = float(torch.as_tensor(expected).abs().max()) if torch.as_tensor(expected).numel() else 0
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6 + 1e-4 * scale, msg=msg, check_device=False)

    quiet()
    ids = torch.randint(3, SIZES["vocab_size"], (3, 7), generator=torch.Generator().manual_seed(0))
    try:
        whole = transformers.AutoModelForCausalLM.from_pretrained(folder)
        expected = whole(input_ids=ids, labels=ids, use_cache=False)
        expected.loss.backward()
    except Exception as error:
        return untested(error)
    with warnings.catch_warnings(action="ignore"):
        pipeline = raypar.nn.pipeline(model := raypar.nn.from_pretrained(folder, **options), microbatches=2)
    close(pipeline.step({"input_ids": own_rows(ids)}), expected.loss.item())
    assert_same(model, whole, grads=True, compare=close)
    if (found := pipeline({"input_ids": own_rows(ids)})) is not None:
        close(found, own_rows(expected.logits.detach()))
    if is_packed:
        with torch.no_grad():
            apart = [whole(input_ids=each, use_cache=False).logits for each in ids.split([4, 3], 1)]
        positions = torch.tensor([*range(4), *range(3)]).expand_as(ids)
        close(pipeline({"input_ids": ids, "position_ids": positions}), torch.cat(apart, 1))
    if not is_packed:
        found = raypar.nn.compare(model, {"input_ids": own_rows(ids)})
        assert found.module is None and not found.unchecked, f"nn.compare says: {found}"
        generate(model, whole, ids)
    raypar.nn.export(f"{folder}/export", model)
    assert_same_files(f"{folder}/export", folder)
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/export").state_dict(), whole.state_dict()
    )
    return "right"


def assert_same_files(*folders):
    """Both have the same tensors under the same names, however those are shared out over files."""
    from safetensors.torch import load_file

    ours, theirs = (
        {name: tensor for file in Path(each).glob("*.safetensors") for name, tensor in load_file(file).items()}
        for each in folders
    )
    assert theirs
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def generate(model, whole, ids):
    """Prompts of unequal lengths, decoded together. Each token must be the likeliest after those before it."""
    import raypar

    prompts = [ids.flatten()[:length].tolist() for length in (11, 1, 6)]
    answers = raypar.nn.rollout(model, prompts, temperature=0, max_new_tokens=4, stop_tokens=[])
    for prompt, (answer,) in zip(prompts, answers, strict=True):
        with torch.no_grad():
            rows = whole(torch.tensor([prompt + answer.tokens[:-1]]), use_cache=False).logits[0, -4:].log_softmax(1)
        for row, token, logprob in zip(rows, answer.tokens, answer.logprobs, strict=True):
            assert abs(row[token] - logprob) + abs(row.max() - logprob) < 1e-3, "generation differs"


def compare_in_bfloat16(name, folder):
    """On a rank, as users train: in `train()`, with no seed. Both errors are from float32, on the same rounded weights."""
    import transformers

    import raypar
    from raypar.nn.collectives.mappings import all_objects
    from raypar.nn.shards.inventory import inventory

    def in_one_process(dtype):
        # The default kernel for experts takes no sizes as odd as these in bfloat16.
        whole = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, experts_implementation="eager", **still
        )
        whole = (whole.float() if dtype is torch.float32 else whole).to(me.device).train()
        output = whole(input_ids=ids.to(me.device), labels=ids.to(me.device), use_cache=False)
        output.loss.backward()
        tensors = whole.state_dict(keep_vars=True)
        return output.logits.detach(), {key: tensor.grad for key, tensor in tensors.items()}

    def sharded(**settings):
        with warnings.catch_warnings(action="ignore"):
            model = raypar.nn.from_pretrained(folder, dtype=torch.bfloat16, **settings).train()
        (pipeline := raypar.nn.pipeline(model)).step({"input_ids": ids})
        return model, pipeline({"input_ids": ids})

    quiet()
    me = raypar.current()
    # With so many tokens, about as many choose other experts in any rounding.
    ids = torch.randint(3, SIZES["vocab_size"], (32, 32), generator=torch.Generator().manual_seed(0))
    config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    still = {key: 0.0 for key, value in config.items() if RANDOM.search(key) and isinstance(value, float) and value}
    try:
        (exact, exact_grads), (theirs, their_grads) = map(in_one_process, (torch.float32, torch.bfloat16))
    except Exception as error:
        return untested(error)
    model, ours = sharded(**still)
    squares = torch.zeros(2, device=me.device)
    for key, held in inventory(model).items():
        for block in held._replace(tensor=held.tensor.grad).blocks() if exact_grads[key] is not None else ():
            errors = torch.stack([block.data, their_grads[key][block.place]]) - exact_grads[key][block.place]
            squares += errors.square().reshape(2, -1).sum(1)
    ratios = float((ours - exact).norm() / (theirs - exact).norm()), float(squares[0] / squares[1]) ** 0.5
    assert all(each <= MOST_ERROR for each in ratios), (
        f"the logits' and the gradients' errors are {ratios} times as large"
    )
    if still:
        first, second = all_objects(sharded()[1].cpu(), me.group("tp"))
        assert first.equal(second), f"with {', '.join(still)}, the tp ranks' logits differ"
    return f"right: {max(ratios):.2f}"


def outcome(world, check, name, folder, options):
    import raypar

    try:
        return world.submit(check, name, folder, **options).result(300)[0]
    except (raypar.RayparError, TimeoutError) as error:
        if isinstance(error.__cause__, raypar.UsageError | raypar.CheckpointError):
            return f"refused: {error.__cause__}"
        if not isinstance(error, raypar.RankError):
            world.restart()
        return f"WRONG: {' '.join(str(error).split())[:300]}"


def write_page(found, other_kinds):
    ratios = [float(each[-1].split()[1]) for each in found.values() if each[-1].startswith("right")]
    kinds = {name: [each.partition(":")[0].split()[0] for each in outcomes] for name, outcomes in found.items()}
    write_outcomes(kinds, statistics.median(ratios), max(ratios), other_kinds)


def write_outcomes(kinds, median_error, most_error, other_kinds):
    import transformers

    from tests.helpers import ROOT

    by_letter, rows = defaultdict(list), []
    for name, outcomes in sorted(kinds.items()):
        columns = [*LAYOUTS, *OPTIONS, ON_CUDA]
        limits = [column for column, kind in zip(columns, outcomes, strict=True) if kind != "right"]
        if not limits:
            by_letter[name[0]].append(f"`{name}`")
        elif set(outcomes) == {"untested"}:
            rows.append(f"| `{name}` | untested |")
        else:
            rows.append(f"| `{name}` | {' and '.join(sorted(set(outcomes) - {'right'}))}: {'; '.join(limits)} |")
    (ROOT / "docs" / "supported-models.md").write_text(f"""# Supported models

These models of transformers {transformers.__version__} have been tried.
Look for the `model_type` in your model's `config.json`. For one that is not here, raypar
[works a plan out](models.md#tensor-parallelism) and checks it, in the same way.

## Causal language models that are right on every layout

That is: at {", ".join(f"`{layout}`" for layout in LAYOUTS)}; at tp=2 with sequence parallelism,
packed rows and bfloat16; and at `cp=2`, fully sharded.

{chr(10).join("- " + ", ".join(names) for names in by_letter.values())}

## Causal language models with limits

What is *refused* raises an error that gives the reason, and all else is right. *Untested* means that the sweep's small sizes
make no model that runs and is saved, even in one process.

| `model_type` | limits |
| --- | --- |
{chr(10).join(rows)}

## Other kinds

{other_kinds}

## How they are tried

`make test-models` writes this page. It takes each causal model that transformers has a tp plan for, tiny and random.
Its loss, logits, gradients and greedy tokens must be one process's, its export must have the names and tensors of
`save_pretrained`, and `nn.compare` must find no difference.
Mixtures of experts run with their load-balancing loss. The other kinds are all the models of transformers' auto class for
each. They get the same checks but `nn.compare`, in `eval()`, with padding, and with two images, none and one
in a batch's rows. Their tokens' log-probabilities must be those of transformers' `generate`.

bfloat16 runs on the [simulated device](gpus.md#what-has-run), which is no GPU, in `train()` and with no seed. There
the errors of the logits and of the gradients, beside float32, may be {MOST_ERROR} times those of one process in bfloat16.
They are {median_error:.2f} times in the median, and {most_error:.2f} at most. Dropout and noise are off for that.
With them on, the tp ranks must agree.
""")


def main(chosen):
    loopback.confine()
    import ray

    import raypar
    from tests import kinds

    found, others = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as root:
        unsaved = {name: save(name, f"{root}/{name}") for name in names() if name in (chosen or [name])}
        with raypar.launch("tp=2", device="cpu", collective_timeout=60) as world:
            world.run(resource.setrlimit, resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
            for case in (case for case in kinds.names() if case[1] in (chosen or case)):
                folder = f"{root}/{case[1]} for {case[0]}"
                why = world.run(kinds.save_on_first_rank, case, folder)[0]  # Its memory then ends with this world.
                for layout in kinds.LAYOUTS:
                    others[case].append(why or outcome(world.with_layout(layout), kinds.compare, case, folder, {}))
                    if not (why or others[case][-1].startswith("right")):
                        print(f"{case[1]}, for {case[0]}, {layout}: {others[case][-1]}", flush=True)
                shutil.rmtree(folder, ignore_errors=True)
        for title in (*LAYOUTS, *OPTIONS, ON_CUDA) if unsaved else ():
            layout = title if "=" in title else "tp=2"
            device, check = ("cuda", compare_in_bfloat16) if title == ON_CUDA else ("cpu", compare)
            if title == ON_CUDA:
                ray.shutdown()
                os.environ.update(standin.environment())
            with raypar.launch(layout, device=device, collective_timeout=60) as world:
                most = MEMORY_BYTES * 3 // 2 if title == ON_CUDA else MEMORY_BYTES  # It holds three models at once.
                world.run(resource.setrlimit, resource.RLIMIT_DATA, (most, most))
                for name, why in unsaved.items():
                    found[name].append(why or outcome(world, check, name, f"{root}/{name}", OPTIONS.get(title, {})))
                    if not found[name][-1].startswith("right"):
                        print(f"{name}, {title}: {found[name][-1]}", flush=True)
    right = sum(set(each[: len(LAYOUTS)]) == {"right"} for each in found.values())
    wrong = sum(any(each.startswith("WRONG") for each in outcomes) for outcomes in found.values())
    print(f"Of {len(found)} architectures, {right} are right on every layout, and {wrong} are wrong on some.")
    is_met, other_kinds = kinds.summary(others)
    print(f"The other kinds: {other_kinds.splitlines()[0]}")
    if not chosen:
        write_page(found, other_kinds)
    return int(bool(wrong) or right < 0.9 * len(found) or not is_met)


if __name__ == "__main__":
    from tests.architectures import main  # So that the ranks import this module, and get no copy of it.

    sys.exit(main(sys.argv[1:]))
