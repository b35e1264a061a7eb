"""Answers as a batch, and the scores that reinforcement learning takes of it."""

import pytest
import torch

import raypar
from raypar import nn
from tests.nn.oracle import assert_same, close, pair


def _score(is_hooked):
    whole, model = pair("llama", initializer_range=0.3)
    prompts = [[5, 6, 7, 8, 9], [11]]
    batch = nn.batch_of(prompts, nn.rollout(model, prompts, 2, seed=1, max_new_tokens=6, stop_tokens=range(8)))
    assert batch["attention_mask"].sum(1).unique().numel() > 1
    if is_hooked:  # The model's own head then runs.
        model.lm_head.register_forward_hook(lambda *_: None)
    with torch.no_grad():
        close(nn.logprobs(model, batch), batch["old_logprobs"])
        cooler = nn.logprobs(model, batch, temperature=0.7)
    scores = (whole(batch["input_ids"]).logits[:, :-1] / 0.7).log_softmax(2)
    expected = torch.stack([scores.gather(2, batch["input_ids"][:, 1:, None])[..., 0], -(scores.exp() * scores).sum(2)])
    expected = torch.nn.functional.pad(expected, (1, 0)) * batch["labels"].ne(-100)
    found = nn.logprobs(model, batch, temperature=0.7, entropy=True)
    close(torch.stack(found), expected)
    close(cooler, expected[0])
    for logprobs, entropy in (found, expected):
        (logprobs.sum() + 0.3 * entropy.square().sum()).backward()
    nn.reduce_gradients(model, 1)
    assert_same(model, whole, grads=True, compare=lambda *pair, msg: close(*pair, msg=msg, atol=1e-3))


@pytest.mark.parametrize(("layout", "is_hooked"), [("tp=2,pp=2", False), ("tp=2,cp=2", False), ("tp=4", True)])
def test_log_probabilities_at_a_temperature_and_entropies_are_one_processs(world, layout, is_hooked):
    world.with_layout(layout).run(_score, is_hooked)


def test_prompts_and_answers_that_do_not_belong_together_are_refused():
    answer = nn.Answer([4], [-1.0], prompt=[1, 2])
    assert nn.batch_of(["text"], [answer])["labels"].tolist() == [[-100, -100, 4]]
    for prompts, answers, words in (
        ([[1, 2]] * 2, [answer], "2 prompts, and answers to 1"),
        ([[2, 1]], [answer], "made for other tokens"),
        (["text"], [nn.Answer([4], [-1.0])], "as token ids"),
    ):
        with pytest.raises(raypar.UsageError, match=words):
            nn.batch_of(prompts, answers)
