"""transformers' and TRL's trainers under raypar, against the stock ones in one process with the whole batch."""

import os
import random
import re
import shutil

import pytest
import torch
import transformers

import raypar
from raypar import nn
from tests import architectures
from tests.helpers import DEVICE, SCRIPTS, beyond_the_sample, cli, this_ray
from tests.nn.oracle import VOCABULARY, tiny
from tests.storage.s3 import SECRET

ROWS = 4  # In a batch, over all replicas.
COMMON = {"logging_steps": 1, "learning_rate": 0.01, "num_train_epochs": 1, "disable_tqdm": True, "bf16": False}
COMMON |= {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "weight_decay": 0.1, "adam_epsilon": 1e-4}
COMMON |= {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "no", "dataloader_pin_memory": False}
TIMES = "runtime", "second", "preparation_time"
LAYOUTS = [
    "tp=2,pp=2",
    "cp=2,dp=2",
    beyond_the_sample("tp=2,dp=2"),
    beyond_the_sample("dp=4"),
    beyond_the_sample("pp=2,dp=2"),
]


def save_with_tokenizer(model, folder):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(VOCABULARY)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2").save_pretrained(folder)
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    experts = architectures.tiny("mixtral")
    experts.config.router_aux_loss_coef = 0.5
    for name, model in {
        "llama": tiny("llama"),
        "bert": tiny("bert"),
        "distilbert": tiny("distilbert"),
        "mixtral": experts,
    }.items():
        save_with_tokenizer(model, folder / name)
    return folder


def sentences(count, seed):
    dice = random.Random(seed)
    return [
        " ".join(f"w{dice.randrange(10, VOCABULARY)}" for _ in range(dice.randrange(2, 9))) + " " for _ in range(count)
    ]


def run(kind, folder, out, loading=None, lora=False, resume=None, subclass=None, **changes):
    """Train with raypar's class if this is a rank, and else with the stock one. Returns the log."""
    import datasets
    import peft
    import trl

    from raypar.integrations import transformers as own
    from raypar.integrations import trl as own_trl
    from raypar.rank.state import current_or_none

    me = current_or_none()
    datasets.disable_progress_bars()
    saved = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model = nn.from_pretrained(folder, **loading or {}) if me else saved.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = ROWS // (me.size("dp") if me else 1)
    options = COMMON | {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows, "output_dir": str(out)}
    options |= ({} if me and not changes.get("bf16") else {"use_cpu": not me or me.device.type == "cpu"}) | changes
    given = {"processing_class": tokenizer}
    if lora == "new":
        given["peft_config"] = peft.LoraConfig(r=3, target_modules="all-linear")
    elif lora == "classifier":
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, task_type="SEQ_CLS", target_modules=["q_lin", "lin2"]))
    elif lora:
        model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)

    def data(count, seed):  # The last batches of 21 and 9 rows have fewer rows than there are replicas.
        texts = sentences(count, seed)
        if kind == "dpo":
            return datasets.Dataset.from_dict(
                {"prompt": texts, "chosen": sentences(count, 5), "rejected": sentences(count, 6)}
            )
        if kind == "sft":
            return datasets.Dataset.from_dict({"prompt": texts, "completion": sentences(count, 7)})
        ids = tokenizer(texts).input_ids
        labels = [len(row) % 2 for row in ids] if "Classification" in saved.__name__ else ids
        return datasets.Dataset.from_dict({"input_ids": ids, "labels": labels})

    if kind == "trainer":
        cls, config = own.Trainer if me else transformers.Trainer, transformers.TrainingArguments
        if "Classification" not in saved.__name__:
            given["data_collator"] = transformers.DataCollatorForSeq2Seq(tokenizer)
        given["compute_metrics"] = lambda seen: {
            "rows": len(seen.label_ids),
            "sum": float(seen.predictions[:, 1].sum()),
        }
    else:
        name = kind.upper()
        cls, config = getattr(own_trl if me else trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
        options.setdefault("pad_to_multiple_of", None)
    cls = type("Own", (cls,), {"compute_loss": subclass}) if subclass else cls
    trainer = cls(model, args=config(**options), train_dataset=data(21, 1), eval_dataset=data(9, 2), **given)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(f"{out}/final")
    return [
        {name: value for name, value in line.items() if not name.endswith(TIMES)} for line in trainer.state.log_history
    ]


def assert_as_in_one_process(world, layout, tmp_path, kind, folder, tolerance=2e-4, **options):
    expected = run(kind, folder, tmp_path / "one", **options)
    logs = world.with_layout(layout).run(run, kind, folder, tmp_path / "ranks", **options)
    assert len(expected) > 3
    for log in logs:
        assert log == [pytest.approx(line, rel=tolerance, abs=tolerance) for line in expected]
    if tolerance < 1e-3:
        from safetensors.torch import load_file

        name = "adapter_model.safetensors" if options.get("lora") else "model.safetensors"
        torch.testing.assert_close(
            *(load_file(tmp_path / side / "final" / name) for side in ("ranks", "one")), rtol=0, atol=5e-4
        )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["trainer", "sft", "dpo"])
def test_every_logged_number_and_the_result_are_one_processs(world, models, tmp_path, kind, layout):
    assert_as_in_one_process(world, layout, tmp_path, kind, models / "llama")


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("sft", True), ("dpo", False), beyond_the_sample("trainer", False), beyond_the_sample("dpo", True)],
)
def test_fully_sharded(world, models, adapter, tmp_path, kind, lora):
    assert_as_in_one_process(
        world, "tp=2,dp=2", tmp_path, kind, models / "llama", loading={"fully_shard": True}, lora=lora
    )


@pytest.fixture(scope="module")
def adapter(models):
    import peft

    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(tiny("llama"), config).save_pretrained(models / "llama" / "adapter")


def weighted_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    """It is no mean over rows or tokens."""
    outputs = model(**inputs)
    loss = (
        outputs.loss
        + outputs.logits.softmax(-1).mean(0).square().sum()
        + outputs.logits.flatten(1)[:, 0].std(correction=0)
    )
    return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize(
    ("kind", "name", "layout", "options"),
    [
        (
            "trainer",
            "distilbert",
            "pp=2,dp=2",
            {"label_smoothing_factor": 0.1, "train_sampling_strategy": "group_by_length"},
        ),
        ("trainer", "bert", "tp=2,dp=2", {}),
        ("trainer", "distilbert", "tp=2,pp=2", {"lora": "classifier"}),
        ("sft", "llama", "pp=4", {"lora": "new"}),
        ("trainer", "llama", "pp=2,dp=2", {"subclass": weighted_loss}),
        ("sft", "llama", "cp=2,pp=2", {"packing": True, "max_length": 16}),
        ("sft", "mixtral", "pp=2,dp=2", {}),
        ("dpo", "llama", "pp=2,dp=2", {"lora": True, "loss_type": ["aot", "sft"]}),
        ("sft", "llama", "tp=2,pp=2", {"bf16": True, "tolerance": 0.1}),
        beyond_the_sample("trainer", "distilbert", "tp=2,dp=2", {"subclass": weighted_loss}),
        beyond_the_sample(
            "dpo", "llama", "tp=2,pp=2", {"use_weighting": True, "sync_ref_model": True, "ref_model_sync_steps": 1}
        ),
        beyond_the_sample("sft", "mixtral", "dp=4,ep=2", {"loss_type": "dft"}),
    ],
)
def test_other_models_losses_and_options(world, models, adapter, tmp_path, kind, name, layout, options):
    assert_as_in_one_process(world, layout, tmp_path, kind, models / name, **options)


@pytest.mark.parametrize("lora", [False, True])
def test_resuming_under_another_layout_after_a_save_was_cut_short(world, models, adapter, tmp_path, lora):
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2, "lora": lora}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    expected = run("sft", models / "llama", tmp_path / "one", **options)
    world.with_layout("tp=2,pp=2").run(run, "sft", models / "llama", out := tmp_path / "ranks", resume=True, **options)
    shutil.rmtree(out / "final")
    os.remove(out / "checkpoint-6" / "trainer_state.json")
    log = world.run(run, "sft", models / "llama", out, resume=str(out / "checkpoint-6"), **options)[0]
    for name in ("loss", "eval_loss", "learning_rate"):
        found, wanted = ([line[name] for line in lines if name in line] for lines in (log, expected))
        assert found == pytest.approx(wanted, rel=2e-4) and len(found) > 2
    from safetensors.torch import load_file

    name = "adapter_model.safetensors" if lora else "model.safetensors"
    torch.testing.assert_close(
        *(load_file(side / "final" / name) for side in (out, tmp_path / "one")), rtol=0, atol=5e-4
    )
    [metadata] = (out / "checkpoint-2").rglob(".metadata")
    assert (b"embed_tokens" in metadata.read_bytes()) is not lora
    with pytest.raises(raypar.RankError, match="took 8 rows, and one takes 12 now"):
        world.run(run, "sft", models / "llama", out, resume=True, **options | {"gradient_accumulation_steps": 3})


@pytest.mark.parametrize(
    "options", [{"auto_find_batch_size": True}, {"optim": "adafactor"}, {"padding_free": True, "max_length": None}]
)
def test_an_argument_that_cannot_be_honoured_is_named(world, models, tmp_path, options):
    with pytest.raises(raypar.RankError, match=f"cannot honour {next(iter(options))}="):
        world.run(run, "sft", models / "llama", tmp_path, **options)


def test_a_stock_trainer_names_ours_and_ours_wants_a_sharded_model(world, models, tmp_path):
    def build():
        import datasets
        import trl

        from raypar.integrations.transformers import Trainer

        model, args = nn.from_pretrained(models / "llama"), {"output_dir": tmp_path, "use_cpu": DEVICE == "cpu"}
        with pytest.raises(raypar.UsageError, match=r"Use raypar\.integrations\.transformers\.Trainer\."):
            transformers.Trainer(model, transformers.TrainingArguments(**args))
        with pytest.raises(raypar.UsageError, match=r"Use raypar\.integrations\.trl\.SFTTrainer\."):
            trl.SFTTrainer(model, trl.SFTConfig(**args), train_dataset=datasets.Dataset.from_dict({"text": ["w5 w6"]}))
        with pytest.raises(raypar.UsageError, match="this model is not sharded"):
            Trainer(tiny("llama"), transformers.TrainingArguments(**args), train_dataset=[{"input_ids": [3]}]).train()

    world.run(build)


def test_a_script_is_started_again_after_a_kill_and_resumes_from_a_bucket(local_ray, bucket, models, tmp_path):
    import datasets
    import trl

    texts = sentences(11, 1)
    options = ["--layout", "pp=2", "--max-restarts", 1, SCRIPTS / "trl_job.py", models / "llama", "s3://runs/sft"]
    done = cli("run", *options, ",".join(texts), env=this_ray(), cwd=tmp_path)
    assert done.returncode == 0 and "Going on from s3://runs/sft/checkpoint-2." in done.stdout, (
        done.stdout + done.stderr
    )
    assert not os.listdir(tmp_path) and SECRET not in done.stdout + done.stderr
    names = {path.split("/")[-2] for path in bucket.store.find("runs/sft", maxdepth=2) if path.endswith(".json")}
    assert names == {"sft", "checkpoint-4", "checkpoint-5"} and bucket.store.glob("runs/sft/runs/*/events.*")

    changes = {"max_steps": 5, "logging_steps": 1, "learning_rate": 0.01, "bf16": False, "use_cpu": True}
    args = trl.SFTConfig(str(tmp_path), per_device_train_batch_size=3, save_strategy="no", **changes)
    stock = trl.SFTTrainer(str(models / "llama"), args, train_dataset=datasets.Dataset.from_dict({"text": texts}))
    stock.train()
    losses = [float(loss) for _, loss in sorted(dict(re.findall(r"step=(\d) loss=(\S+)", done.stdout)).items())]
    assert losses == pytest.approx([line["loss"] for line in stock.state.log_history[:5]], rel=1e-3)
    with raypar.launch("dp=1") as world:
        [answer] = raypar.LLM(world, "s3://runs/sft").generate("w11 w12", temperature=0, max_new_tokens=3)
    ids = stock.model.eval().generate(torch.tensor([[11, 12]]), do_sample=False, max_new_tokens=3)[0, 2:]
    assert answer.text.split() == stock.processing_class.decode(ids, skip_special_tokens=True).split()


class Pooled(torch.nn.Module):
    def __init__(self, compares_rows):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 5, bias=False), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 3)
        )
        self.compares_rows = compares_rows

    def forward(self, x, labels):
        z = self.layers(x)
        given = (
            (z @ z.T, torch.arange(len(z), device=z.device))
            if self.compares_rows
            else (z, labels, z.new_tensor([0.1, 0.2, 0.5]))
        )
        return {"loss": torch.nn.functional.cross_entropy(*given), "logits": z}


def test_an_own_module_with_batch_norm_and_class_weights_and_one_that_compares_rows(world, tmp_path):
    def train(compares_rows=False, dp=4):
        from raypar.integrations.transformers import Trainer

        dice = torch.Generator().manual_seed(1)
        rows = [{"x": torch.randn(4, generator=dice), "labels": at % 3} for at in range(19)]
        options = COMMON | {
            "per_device_train_batch_size": 8 // dp,
            "eval_strategy": "no",
            "use_cpu": dp == 1 or DEVICE == "cpu",
        }
        trainer = (Trainer if dp > 1 else transformers.Trainer)(
            Pooled(compares_rows), transformers.TrainingArguments(tmp_path, **options), train_dataset=rows
        )
        trainer.train()
        return trainer.model.cpu().state_dict()

    torch.testing.assert_close(world.with_layout("dp=4").run(train), [train(dp=1)] * 4, rtol=1e-3, atol=1e-5)
    with pytest.raises(raypar.RankError, match="compare the rows in compute_loss"):
        world.with_layout("dp=4").run(train, True)


def test_a_subclass_with_the_mixin_generates_in_its_evaluation(world, tmp_path):
    def predict(dp):
        from raypar.integrations.transformers import TrainerMixin

        cls = (
            type("Sharded", (TrainerMixin, transformers.Seq2SeqTrainer), {}) if dp > 1 else transformers.Seq2SeqTrainer
        )
        model = (nn if dp > 1 else transformers.T5ForConditionalGeneration).from_pretrained(tmp_path)
        options = {"predict_with_generate": True, "generation_max_length": 5, "use_cpu": dp == 1 or DEVICE == "cpu"}
        args = transformers.Seq2SeqTrainingArguments(tmp_path, per_device_eval_batch_size=4 // dp, **options)
        found = cls(model, args).predict([{"input_ids": [3 + at, 9, 4], "labels": [5, 7 + at]} for at in range(5)])
        return found.predictions.tolist(), pytest.approx(
            found.metrics["test_loss"], rel=1e-4
        ) if dp == 1 else found.metrics["test_loss"]

    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=16, d_kv=4, d_ff=23, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert world.run(predict, 2) == [predict(1)] * 4
