"""Lightning with raypar's strategy, against Lightning in one process with the whole batch."""

import lightning
import pytest
import torch
import torchmetrics
import transformers
from torch.utils.data import DataLoader

import raypar
from raypar import nn
from raypar.rank.state import current_or_none
from tests.helpers import beyond_the_sample
from tests.nn.oracle import text, tiny


class Tuned(lightning.LightningModule):
    def __init__(self, folder, is_manual=False):
        super().__init__()
        self.model = (nn if current_or_none() else transformers.AutoModelForCausalLM).from_pretrained(folder).train()
        self.rows = torchmetrics.SumMetric()
        self.automatic_optimization = not is_manual

    def training_step(self, batch, number):
        loss = self.model(**batch).loss
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.clip_gradients(self.optimizers(), 0.5, "norm")
            self.optimizers().step()
            self.zero_grad()
        return loss

    def validation_step(self, batch, number):
        self.log("rows", (self.rows, self.rows.update(len(batch["labels"])))[0])
        self.log("first", self.model(**batch).logits[:, 0, 5].mean(), batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(folder, name, epochs, resume=None, is_manual=False, stock=False, **options):
    from raypar.integrations.lightning import Strategy

    me = current_or_none()
    options |= {"strategy": Strategy()} if me and not stock else {"accelerator": "cpu"}
    options |= {} if is_manual else {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    trainer = lightning.Trainer(max_epochs=epochs, **quiet, **options)

    def loader(rows, **more):  # The last batch has fewer rows than there are replicas.
        batch = text(rows, seed=rows)
        samples = [{key: value[row] for key, value in batch.items()} for row in range(rows)]
        return DataLoader(samples, 4 // (me.size("dp") if me else 1), **more)

    shuffled = loader(13, shuffle=True, generator=torch.Generator().manual_seed(0))
    trainer.fit(Tuned(folder / "model", is_manual), shuffled, loader(9), ckpt_path=resume and folder / resume)
    trainer.save_checkpoint(folder / name)
    return {key: value.item() for key, value in trainer.callback_metrics.items()}


def assert_same_checkpoints(*files):
    found, expected = (torch.load(file, map_location="cpu") for file in files)
    torch.testing.assert_close(found["state_dict"], expected["state_dict"], rtol=0, atol=3e-4)
    states = (each["optimizer_states"][0]["state"] for each in (found, expected))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-5)


@pytest.fixture
def folder(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "model")
    return tmp_path


@pytest.mark.parametrize("is_manual", [False, True])
@pytest.mark.parametrize("layout", ["tp=2,dp=2", beyond_the_sample("dp=4"), beyond_the_sample("tp=4")])
def test_checkpoints_are_one_processs_and_each_resumes_the_others(world, folder, layout, is_manual):
    view = world.with_layout(layout)
    expected = fit(folder, "one.ckpt", 1, is_manual=is_manual)
    assert view.run(fit, folder, "ranks.ckpt", 1, is_manual=is_manual) == [pytest.approx(expected, rel=1e-3)] * 4
    assert_same_checkpoints(folder / "ranks.ckpt", folder / "one.ckpt")
    fit(folder, "one-later.ckpt", 2, "ranks.ckpt", is_manual)
    view.run(fit, folder, "ranks-later.ckpt", 2, "one.ckpt", is_manual)
    assert_same_checkpoints(folder / "ranks-later.ckpt", folder / "one-later.ckpt")
    assert expected["rows"] == 9


class Weighted(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 5, bias=False), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 3)
        )

    def forward(self, batch):
        return self.layers(batch[0])

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch), batch[1], batch[0].new_tensor([0.1, 0.2, 0.5]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_class_weights_batch_norm_and_predictions_are_one_processs(world):
    def run(dp):
        from raypar.integrations.lightning import Strategy

        rows = torch.utils.data.TensorDataset(
            torch.randn(19, 4, generator=torch.Generator().manual_seed(1)), torch.arange(19) % 3
        )
        options = {"strategy": Strategy()} if dp > 1 else {"accelerator": "cpu"}
        trainer = lightning.Trainer(
            max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False, **options
        )
        trainer.fit(module := Weighted(), DataLoader(rows, 8 // dp))
        return torch.cat(trainer.predict(module, DataLoader(rows, 8 // dp))).cpu()

    torch.testing.assert_close(world.with_layout("dp=4").run(run, 4), [run(1)] * 4, rtol=1e-3, atol=1e-5)


def test_what_cannot_work_names_its_remedy(world, folder):
    with pytest.raises(raypar.RankError, match=r"strategy=raypar\.integrations\.lightning\.Strategy\(\)"):
        world.run(fit, folder, "none", 1, stock=True, devices=1)
    with pytest.raises(raypar.RankError, match="runs tp and dp, not"):
        world.with_layout("pp=4").run(fit, folder, "none", 1)
