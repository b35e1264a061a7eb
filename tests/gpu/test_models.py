"""tp, pp, cp and ep against one process; checkpoints; generation. The models are tiny, and nothing is downloaded."""

import collections

import pytest
import torch

import raypar
from raypar import nn
from raypar.nn.inference import flash_attention, kernels, layer_graphs
from tests import architectures, kinds
from tests.data import test_data as data
from tests.gpu.waits import host_waits
from tests.gpu.worlds import on_gpus_or_long
from tests.nn.inference import test_engine as engine
from tests.nn.inference import test_generation as generation
from tests.nn.layers import test_context_and_experts as experts
from tests.nn.oracle import assert_same, on_device, own_rows, pair, step_matches_one_process, text, tiny
from tests.nn.training import test_finetuning as finetuning
from tests.nn.training import test_fully_sharded as fully_sharded
from tests.nn.training import test_gradient_sums as gradient_sums
from tests.nn.training import test_language_models as language_models
from tests.nn.weights import test_weights as weights
from tests.nn.weights.test_weights import losses  # noqa: F401


@pytest.fixture
def world(worlds):
    return worlds.get("tp=2,dp=2")


@pytest.mark.parametrize(
    ("layout", "name"), [("tp=2,pp=2,vpp=2", "llama"), ("pp=4", "gpt2"), ("cp=2,dp=2", "mistral"), ("tp=4", "bert")]
)
def test_a_step_matches_one_process(world, layout, name):
    assert all(world.with_layout(layout).run(step_matches_one_process, name, 5, 7, 2))


def test_experts_match_one_process(world, tmp_path):
    experts.test_experts_match_one_process_and_are_saved_whole(world, tmp_path, "dp=4,ep=4", 3, None)


def test_an_abort_leaves_no_garbage_in_the_weights_that_a_shared_optimizer_sends(world):
    finetuning.test_a_shared_optimizers_step_is_not_begun_without_a_replica_and_is_torn_if_cut_short(
        world, torch.float32
    )


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt_neox"])
def test_a_sample_of_the_sweep_in_bfloat16(worlds, tmp_path, name):
    assert architectures.save(name, tmp_path) is None
    found = worlds.get("tp=2").run(architectures.compare_in_bfloat16, name, tmp_path)
    assert all(each.startswith("right") for each in found), found


@pytest.mark.parametrize("case", [("sequence to sequence", "t5"), ("images and text to text", "qwen3_vl")], ids=str)
def test_an_encoder_decoder_and_a_vision_language_model_train_and_generate(world, tmp_path, case):
    assert kinds.save(case, tmp_path) is None
    assert all(each.startswith("right") for each in world.with_layout("tp=2,pp=2").run(kinds.compare, case, tmp_path))


def test_a_pipeline_takes_only_its_stage_from_the_host(world):
    def run():
        whole, model = tiny("llama"), tiny("llama")
        before = torch.cuda.memory_allocated()
        pipeline = nn.pipeline(model)
        taken = torch.cuda.memory_allocated() - before
        whole.to(raypar.current().device)
        share = taken / (torch.cuda.memory_allocated() - before - taken)
        assert pipeline.step(text()) == pytest.approx(whole(**on_device(text())).loss.item(), rel=1e-4)
        return share

    assert all(0 < share < 0.5 for share in world.with_layout("pp=4").run(run))


def test_different_inputs_are_found_in_a_later_pass_of_the_same_call(world):
    data.test_tp_peers_with_different_inputs_are_told_what_to_use(world, "values")


def test_compare_finds_only_what_is_wrong(world):
    def run():
        _, model = pair("qwen3")
        nn.pipeline(model)
        sound = nn.compare(model, text())
        if raypar.current().rank == 3:
            model.model.layers[3].mlp.down_proj.register_forward_hook(lambda module, args, output: 2 * output)
        wrong = nn.compare(model, text())
        return sound.module, sound.unchecked, wrong.module, wrong.ranks

    assert world.with_layout("tp=2,pp=2").run(run) == [(None, {}, "model.layers.3.mlp.down_proj", [3])] * 4


def test_generation_matches_transformers(world):
    generation.test_greedy_tokens_are_transformers_own(world, "tp=2,pp=2", "llama")


def test_a_small_cache_and_rollouts(world):
    engine.test_requests_that_crowd_a_small_cache_get_their_own_answers(world, "tp=2,pp=2", "mistral")
    engine.test_stages_overlap_across_steps(world, "tp=2,pp=2", "mistral", 7)
    engine.test_rollouts_have_the_trainers_log_probabilities(world, "tp=2,dp=2")


@pytest.mark.parametrize(("layout", "name"), [("dp=4", "qwen3"), ("tp=2,pp=2", "llama")])
def test_decoding_replays_graphs_which_outlive_an_update_but_not_a_move_of_the_weights(world, layout, name):
    def check():
        whole, model = pair(name, initializer_range=0.3)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kernels, "LEAST_PARAMETERS", 0)
            patch.setattr(layer_graphs, "LEAST_STEPS", 1)
            decoder, prompts, graphs = nn.Engine(model), engine.prompts_of(9, 2, 5), []
            for change in (lambda data: data, torch.Tensor.neg_, torch.Tensor.neg):
                for each in (*whole.parameters(), *model.parameters()):
                    each.data = change(each.data)
                requests = [decoder.add(each, max_new_tokens=len(each) + 2, stop_tokens=[]) for each in prompts]
                for prompt, answer in zip(prompts, engine.finish(decoder, requests), strict=True):
                    engine.assert_greedy(whole, prompt, answer)
                graphs.append(decoder._forward.graphs)
        assert graphs[0] is graphs[1] is not graphs[2] and all(each._graphs for each in graphs)

    world.with_layout(layout).run(check)


@pytest.mark.parametrize(("layout", "name"), [("tp=2,pp=2", "qwen2"), ("dp=4", "gpt_oss")])
def test_16_bit_attention_reads_its_pages_in_place(world, layout, name):
    """Over several pages and windows, with sinks and shared prefixes, it is as near to float32 as gathering is."""

    def scores(model):
        decoder, (stem,) = nn.Engine(model), engine.prompts_of(300)
        prompts = [stem + each for each in engine.prompts_of(1, 250, seed=1)] + engine.prompts_of(3, seed=2)
        answers = [engine.alone(decoder, stem, echo=True, max_new_tokens=0)]
        requests = [decoder.add(each, max_new_tokens=3, logit_bias={7: 100}) for each in prompts]
        answers += engine.finish(decoder, requests)
        return decoder._cache.page_tokens, torch.tensor([each for answer in answers for each in answer.logprobs])

    def check():
        if name == "gpt_oss":
            sizes = {"head_dim": 8, "max_position_embeddings": 600}
            config = architectures.tiny(name).config
            torch.manual_seed(0)
            model = on_device(type(architectures.tiny(name))(type(config)(**config.to_diff_dict() | sizes)))
        else:
            model = pair(name, max_position_embeddings=600, **engine.HEADS_OF_8, **engine.MIXED_WINDOWS)[1]
        exact, (page, in_place) = scores(model)[1], scores(model.bfloat16())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(flash_attention, "is_available", lambda *_: False)
            small_page, gathered = scores(model)
        assert (page, small_page) == (256, 8)
        assert (in_place - exact).norm() < 1.5 * (gathered - exact).norm()
        assert (in_place - exact)[-9:].abs().max() < 2 * (gathered - exact).abs().max()

    pytest.importorskip("torch", "2.12")
    world.with_layout(layout).run(check)


def test_flash_attention_that_is_wrong_or_missing_is_not_used(world):
    def check():
        attend, found = flash_attention.FlashBatch.attend, []
        for size, change in ((4, 1), (8, 1.2)):
            model = pair("llama", head_dim=size)[1].bfloat16()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(flash_attention.FlashBatch, "attend", lambda *args, by=change: attend(*args) * by)
                patch.setattr(flash_attention, "_passes_trial", flash_attention._passes_trial.__wrapped__)
                found.append(nn.Engine(model)._cache.page_tokens)
        return found

    assert world.run(check) == [[8, 8]] * 4


def test_windows_penalties_and_guesses(world):
    engine.test_layers_with_and_without_a_window_share_a_small_cache(world, "tp=2,pp=2")
    engine.test_echo_biases_penalties_and_masks(world)


def test_weights_go_through_a_checkpoint_a_live_move_and_an_export(world, tmp_path, losses):  # noqa: F811
    first, second, third = (
        world.with_layout(layout).spawn(weights.Trainer, seed=seed)
        for seed, layout in enumerate(["tp=2,pp=2", "dp=2,pp=2", "cp=2,pp=2"])
    )
    world.run(lambda it: nn.export(tmp_path / "whole", it.model), first)
    world.run(lambda: assert_same(nn.from_pretrained(tmp_path / "whole"), tiny("llama")))
    found = first.steps(0)
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    found += second.steps(1)
    world.run(lambda old, new: nn.reshard((old.model, old.optimizer), (new.model, new.optimizer)), second, third)
    assert found + third.steps(2, 3) == losses


def _count(found, within):
    return collections.Counter(file for file, functions in found if within in functions)


@pytest.mark.parametrize("layout", ["tp=2,pp=2", "cp=2,pp=2"])
def test_the_host_does_not_wait_inside_a_microbatch_or_a_layer_of_decoding(world, layout):
    def count():
        model = pair("llama", attention_dropout=0.1)[1]
        pipeline = nn.pipeline(model, microbatches=2)
        with host_waits() as found:
            pipeline.step(own_rows(text()))
            tokens = len(
                list(nn.generate(model, [[5, 9], [4]], max_new_tokens=3, temperature=1.0, top_p=0.9, stop_tokens=[]))
            )
        assert _count(found, "step")["gradient_sums.py"]  # The step's loss is read, so this check can fail.
        return _count(found, "_take") + _count(found, "tick"), _count(found, "_steps"), tokens

    for rank, (in_passes, in_decoding, tokens) in enumerate(world.with_layout(layout).run(count)):
        assert not in_passes
        # The weights' checksums are read before the first step, and tokens once for each of a step's two microbatches.
        assert in_decoding == {"fingerprints.py": 1, "model_changes.py": tokens} | (
            {"engine.py": 2 * tokens} if rank == 2 else {}
        )


@pytest.mark.parametrize(("layout", "fully_shard"), [("tp=2,dp=2", False), ("dp=2,pp=2", False), ("cp=2,dp=2", True)])
def test_a_whole_step_reads_from_the_device_at_most_twice(world, layout, fully_shard):
    def count():
        model = pair("llama")[1].bfloat16()
        pipeline = nn.pipeline(nn.fully_shard(model) if fully_shard else model, microbatches=2)
        optimizer = nn.optimizer(torch.optim.AdamW, model)
        for _ in range(2):
            with host_waits() as found:
                pipeline.step(own_rows(text()))
                nn.clip_grad_norm(model, 1.0)
                optimizer.step()
                optimizer.zero_grad()
        return len(found)

    assert set(world.with_layout(layout).run(count)) <= {1, 2}


def test_offloaded_shares_stay_on_the_host(world):
    def train():
        whole, model = tiny("llama"), nn.fully_shard(tiny("llama"), offload=True)
        optimizer = fully_sharded.train_both(model, whole, [text(), text(3)], microbatches=2)
        slots = [slot for state in optimizer.state.values() for slot in state.values()]
        assert all(tensor.is_cpu for tensor in (*model.parameters(), *slots))

    world.with_layout("dp=2,pp=2").run(train)


def test_lean_training_matches_one_process(world, tmp_path):
    gradient_sums.test_scattered_gradients_add_up_over_steps_and_are_read_whole(world, "dp=2,pp=2,vpp=2", False)
    gradient_sums.test_wide_slices_of_gradients_are_rolled_back(world, False)
    language_models.test_other_families_and_more_ranks_than_heads_over_cp(world, "cp=4", "three heads", "packed")
    fully_sharded.test_experts_are_shared_out_over_their_own_replicas(world, tmp_path, "dp=4,ep=2")


def test_an_expert_layer_waits_once(world):
    def count():
        model = experts.Mixture(True).to(device := raypar.current().device)
        x = torch.randn(3, 4, device=device)
        with host_waits() as found:
            model(x).sum().backward()
        return [file for file, _ in found]

    assert world.with_layout("dp=4,ep=2").run(count) == [["experts.py"]] * 4


def test_a_wrong_token_id_is_an_error_before_it_reaches_the_weights(world):
    def step(model, optimizer):
        ids = torch.tensor([[5, 99, 7]], device=raypar.current().device)
        logits = model(ids).logits
        assert logits[0, 1].isnan().all()
        logits.sum().backward()
        if optimizer:
            torch.optim.SGD(model.parameters(), 1.0).step()

    model = world.spawn(lambda: pair("llama", num_hidden_layers=1)[1])
    for optimizer in (False, True):
        with pytest.raises(raypar.RankError, match="Token id 99 is outside the vocabulary of 37"):
            world.run(step, model, optimizer)
    world.run(lambda model: assert_same(model, tiny("llama", num_hidden_layers=1)), model)


def test_two_stages_on_ray_collective(worlds):
    assert all(worlds.get("pp=2,vpp=2", "ray").run(step_matches_one_process, "llama", 5, 7, 5))


@on_gpus_or_long
@pytest.mark.parametrize("layout", ["pp=4", "tp=2,pp=2,vpp=2"])
def test_a_pipeline_on_ray_collective(worlds, layout):
    assert all(worlds.get(layout, "ray").run(step_matches_one_process, "llama", 5, 7, 5))


def test_a_pipeline_on_torchs_own_groups(worlds):
    assert all(worlds.get("pp=2,vpp=2", recover=False).run(step_matches_one_process, "llama", 5, 7, 3))
