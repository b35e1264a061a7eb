"""A processor's batch, whose images lie end to end, is cut by sample."""

import random

import pytest
import torch

import raypar
from raypar.rows.batches import Batch, recut

IMAGE = 99


def _sample(dice, style):
    """A processor's fields for one sample. Each patch holds a number that is its sample's own."""
    grids = [[1, 2 * dice.randint(1, 3), 4] if "grid" in style else [1, 2, 4] for _ in range(dice.choice([0, 1, 1, 3]))]
    ids = [dice.randrange(1, 50)]
    for grid in grids:
        ids += [IMAGE] * 2 * grid[1] + [7] * dice.randrange(2)
    mark = dice.random()
    rows = sum(grid[1] * 4 for grid in grids) if "grid" in style else len(grids)
    return (
        ids,
        torch.tensor(grids).view(-1, 3).long(),
        torch.full((rows, 3) if "grid" in style else (rows, 3, 2, 2), mark),
    )


def _joined(samples, style, width):
    ids = torch.tensor([[0] * (width - len(each)) + each for each, _, _ in samples]).view(-1, width).long()
    grids, pixels = (torch.cat([torch.empty(0).long(), *(each[at] for each in samples)]) for at in (1, 2))
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "pixel_values": pixels if len(pixels) else None}
    batch |= {"image_grid_thw": grids if len(grids) else None} if "grid" in style else {}
    return batch | ({"mm_token_type_ids": (ids == IMAGE).long()} if "types" in style else {})


@pytest.mark.parametrize("style", ["grid, types", "grid", "images"])
def test_each_share_has_its_own_samples_images(style):
    for seed in range(60):
        dice = random.Random(seed)
        samples = [_sample(dice, style) for _ in range(dice.randint(1, 6))]
        batch, again = (Batch({"batch": _joined(samples, style, 50)}, dice.randint(1, 4)) for _ in range(2))
        shares = [batch.cut(*rows)["batch"] for rows in batch.bounds()]
        for share, rows in zip(shares, batch.bounds(), strict=True):
            torch.testing.assert_close(share, _joined(samples[slice(*rows)], style, 50))
        for part, rows in enumerate(again.bounds()):
            if any(share["pixel_values"] is not None for share in shares):
                found = recut(shares, "batch", batch.paths(), part, len(again.bounds()))
                torch.testing.assert_close(found, again.cut(*rows)["batch"])


def test_images_whose_samples_cannot_be_told_are_refused():
    batch = {"input_ids": torch.arange(8).view(2, 4), "pixel_values": torch.zeros(3, 3, 2, 2)}
    with pytest.raises(raypar.UsageError, match="3 items for 2 samples"):
        Batch({"batch": batch}, 2)


def test_a_repeated_word_does_not_move_the_images_of_a_model_without_placeholders():
    batch = {"input_ids": torch.tensor([[1, 5, 5, 2], [1, 3, 4, 2]]), "pixel_values": torch.randn(2, 3, 2, 2)}
    assert Batch({"batch": batch}, 2).cut(1, 2)["batch"]["pixel_values"].equal(batch["pixel_values"][1:])
