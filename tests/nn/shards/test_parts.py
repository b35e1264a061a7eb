"""Ordinary ways to save a sharded model refuse it, and a rank can save its own part on purpose."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import save as save_imported_early
from torch.nn.utils import clip_grad_norm_

import raypar
from raypar import nn
from tests.nn.oracle import close, own_rows, pair, text, tiny


def trained(name="qwen2"):
    nn.pipeline(model := pair(name)[1]).step(own_rows(text()))
    (optimizer := torch.optim.AdamW(model.parameters())).step()
    return model, optimizer


@pytest.mark.parametrize("layout", ["tp=2,dp=2", "dp=2,pp=2"])
def test_a_part_is_refused_however_it_is_copied_and_saved_and_the_file_stays(world, tmp_path, layout):
    def run():
        model, optimizer = trained()
        state = model.state_dict()
        (file := tmp_path / str(raypar.current().rank)).write_bytes(b"good")
        copies = [
            state,
            {"epoch": 3, "state_dict": copy.deepcopy(state)},
            {name: each.detach().cpu().half().clone().contiguous() for name, each in state.items()},
            dict(model.named_parameters()),
            model.model.state_dict(),
            optimizer.state_dict(),
            optimizer,
            {name: torch.stack([each, each]).mean(0) for name, each in state.items()},
            {name: each.detach() for name, each in model.named_parameters()},
            *[{name: each.data.cpu().half() for name, each in model.named_parameters()}] * ("tp" in layout),
        ]
        for value in copies:
            for save in (torch.save, save_imported_early):
                with pytest.raises(raypar.UsageError, match=r"part.*nn\.local_state_dict"):
                    save(value, file)
        for save in (
            lambda: pickle.dumps(state),
            lambda: save_file(copies[2], file),
            lambda: np.savez(io.BytesIO(), **copies[2]),
        ):
            with pytest.raises(raypar.UsageError, match="part"):
                save()
        with pytest.raises(raypar.UsageError, match=r"nn\.clip_grad_norm"):
            clip_grad_norm_(model.parameters(), 1.0)
        assert file.read_bytes() == b"good"
        torch.save(tiny("qwen2").state_dict(), file)
        return state

    returned = world.with_layout(layout).run(run)[0]
    for save in (torch.save, save_file):
        with pytest.raises(raypar.UsageError, match="part"):
            save(returned, tmp_path / "in the caller")


@pytest.mark.parametrize("layout", ["tp=2,dp=2", "dp=2,pp=2"])
def test_a_rank_saves_its_own_part_on_purpose_or_keeps_it_in_memory(world, layout):
    def run():
        (model, optimizer), (other, other_optimizer) = trained(), trained()
        best = copy.deepcopy(model.state_dict())
        torch.save([nn.local_state_dict(each) for each in (model, optimizer)], stream := io.BytesIO())
        weights, slots = torch.load(io.BytesIO(stream.getvalue()))
        for each in (optimizer, other_optimizer, other_optimizer):
            each.step()
        other.load_state_dict(weights)
        other_optimizer.load_state_dict(slots)
        other_optimizer.step()
        close(list(other.parameters()), list(model.parameters()))
        model.load_state_dict(best, assign=True)
        assert {type(each) for each in model.parameters()} == {torch.nn.Parameter}
        close(nn.local_state_dict(model), weights)

    world.with_layout(layout).run(run)
