"""Each key of a batch that transformers would use is honoured or refused."""

import pytest
import torch
from torch.nn import functional

import raypar
from raypar import nn
from tests.nn.oracle import assert_same, close, own_rows, pair, text


@pytest.mark.parametrize("layout", ["tp=2,dp=2", "cp=2,pp=2"])
def test_shift_labels_are_the_targets(world, layout):
    def run():
        (whole, model), batch = pair("llama"), text()
        batch["shift_labels"] = text(seed=5)["labels"].masked_fill(batch["attention_mask"] == 0, -100)
        (loss := whole(**batch).loss).backward()
        close(nn.pipeline(model, microbatches=2).step(own_rows(batch)), loss.item())
        assert_same(model, whole, grads=True)

    world.with_layout(layout).run(run)


def test_no_packed_document_learns_the_next_ones_first_token(world):
    def run():
        (whole, model), ids = pair("llama"), text(rows=2, seed=3)["input_ids"].clamp(min=3)
        positions = torch.tensor([*range(4), *range(3)]).expand_as(ids)
        losses = [
            functional.cross_entropy(whole(each).logits[:, :-1].transpose(1, 2), each[:, 1:], reduction="none")
            for each in ids.split([4, 3], 1)
        ]
        batch = own_rows({"input_ids": ids, "position_ids": positions, "labels": ids})
        close(nn.pipeline(model).step(batch), torch.cat(losses, 1).mean().item())

    world.run(run)


@pytest.mark.parametrize("key", ["num_items_in_batch", "logits_to_keep", "cu_seq_lens_q", "ignore_index"])
def test_a_key_that_describes_the_whole_batch_is_refused_by_name(world, key):
    def run():
        pipeline = nn.pipeline(pair("llama")[1])
        for value in (3, torch.ones(5, dtype=torch.long)):
            with pytest.raises(raypar.UsageError, match=key):
                pipeline.step(text() | {key: value})

    world.run(run)


def test_a_model_whose_own_loss_is_no_cross_entropy_gets_its_own(world):
    def run():
        whole, model = pair("distilbert", problem_type="regression", num_labels=5)
        batch = text() | {"labels": torch.randint(5, (5,), generator=torch.Generator().manual_seed(0))}
        with torch.no_grad():
            for _ in range(2):
                close(nn.pipeline(model, microbatches=1).step(batch), whole(**batch).loss.item())

    world.run(run)


def test_a_loaders_list_is_not_taken_for_microbatches(world):
    def run():
        torch.manual_seed(0)
        model = nn.tensor_parallel(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)), {})
        x, y = torch.randn(2, 4, 3)
        expected = functional.mse_loss(model(x), y).item()
        pipeline = nn.pipeline(model, loss=lambda output, batch: ((output - batch[1]).square().sum(), output.numel()))
        with pytest.raises(raypar.UsageError, match="could be a batch's fields, or microbatches"):
            pipeline.step([x, y])
        close(pipeline.step(raypar.Fields([x, y])), expected)

    world.run(run)
