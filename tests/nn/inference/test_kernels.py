"""The compiled layers: they give the model's own results, nobody waits for them, and they may be missing."""

import contextlib
import functools

import pytest
import torch

import raypar
from raypar import nn
from raypar.nn.inference import kernels
from raypar.nn.inference.adapter_mix import Adapter
from tests.helpers import DEVICE, eventually
from tests.nn.inference.test_engine import alone, assert_greedy, finish, prompts_of
from tests.nn.oracle import pair

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="the kernels are for CPUs")


@contextlib.contextmanager
def _compiling(folder, least_calls=1000):
    """Even a tiny model is compiled in this block, as by a new process with this cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        patch.setattr(kernels, "LEAST_PARAMETERS", 0)
        patch.setattr(kernels, "LEAST_CALLS", least_calls)
        patch.setattr(kernels, "_library_for", functools.cache(kernels._Library))
        patch.setattr(kernels, "_builder", functools.cache(kernels._KernelQueue))
        yield patch


def _compiled_forms(engine):
    (layer, *_), *_ = engine._forward._lean._chunks.values()
    return sum(bool(library.run) for kernel in (layer._before, layer._after) for library in kernel._libraries.values())


@raypar.stateful
class Sampler:
    def __init__(self):
        self.engine = nn.Engine(pair("qwen3")[1])

    def sample(self, folder):
        with _compiling(folder):
            alone(engine := nn.Engine(self.engine._arguments[0]), [5])
        return _compiled_forms(engine)


@pytest.mark.timeout(600)
def test_a_running_engine_gets_its_kernels_and_a_later_one_has_them_at_once(local_ray, tmp_path):
    def run(least_calls):
        with _compiling(tmp_path, least_calls):
            whole, model = pair("qwen3")
            engine, prompts = nn.Engine(model), prompts_of(3, 1, 4)
            first = alone(engine, prompts[0])
            at_first = _compiled_forms(engine)
            eventually(lambda: len(list(tmp_path.glob("raypar/kernels/*.so"))) == 2, 500)
            eventually(lambda: alone(engine, [5]) and _compiled_forms(engine) == 2)
            answers = finish(engine, [engine.add(each, max_new_tokens=4, stop_tokens=[]) for each in prompts])
        for prompt, answer in zip([prompts[0], *prompts], [first, *answers], strict=True):
            assert_greedy(whole, prompt, answer)
        return at_first

    with raypar.launch("dp=1", device="cpu") as world:
        assert world.run(run, 2) + world.run(run, 10**9) == [0, 2]
        assert world.spawn(Sampler).sample(tmp_path) == [0]  # A replay of this call might not have them.


def test_a_machine_with_no_compiler_still_generates(local_ray, tmp_path):
    def run():
        with _compiling(tmp_path) as patch:
            patch.setenv("CXX", str(tmp_path / "missing"))
            whole, model = pair("llama")
            engine = nn.Engine(model)
            assert not engine.compile()
            assert_greedy(whole, [5], alone(engine, [5]))

    with raypar.launch("dp=1", device="cpu") as world:
        world.run(run)
    assert "InvalidCxxCompiler" in next(tmp_path.glob("raypar/kernels/*.log")).read_text()


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_compiled_shards_and_adapters_give_what_the_uncompiled_do(local_ray, tmp_path):
    def run():
        model = pair("llama", hidden_size=96, num_attention_heads=6, intermediate_size=64)[1]
        factors = {f"model.layers.{at}.mlp.down_proj": (torch.randn(1, 64), torch.randn(1, 96) / 9) for at in range(5)}
        adapter = Adapter("a", factors)

        def answers(engine):
            requests = [
                engine.add(each, max_new_tokens=5, adapter=adapter if len(each) % 2 else None)
                for each in prompts_of(30, 7, 1)
            ]
            return [logprob for answer in finish(engine, requests) for logprob in answer.logprobs]

        expected = answers(nn.Engine(model))
        with _compiling(tmp_path):
            engine = nn.Engine(model)
            assert engine.compile([adapter]) and _compiled_forms(engine) == 6
            assert answers(engine) == pytest.approx(expected, abs=1e-4)

    with raypar.launch("tp=2", device="cpu") as world:
        world.run(run)
