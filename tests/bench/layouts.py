"""Every kind of group of a large world."""

import warnings

from raypar import Layout
from tests.bench.common import Result, in_turns

DENSE = ("tp", "cp", "dp", "pp", "dp-cp", "tp-pp", "tp-cp", "tp-dp", "tp-dp-cp")
EXPERT = {"ep": "ep", "etp": "tp", "edp": "dp", "etp-ep": "tp-ep", "etp-ep-pp": "tp-ep-pp"}


def measure():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.parallel_state import RankGenerator

    def ours():
        layout = Layout(tp=8, cp=2, dp=512, pp=16, ep=8)
        return [layout.grid(kind) for kind in (*DENSE, *EXPERT, "embedding", "position_embedding")]

    def theirs():
        dense = RankGenerator(tp=8, ep=1, dp=512, pp=16, cp=2, order="tp-cp-ep-dp-pp")
        expert = RankGenerator(tp=8, ep=8, dp=128, pp=16, cp=1, order="tp-cp-ep-dp-pp")
        return [dense.get_ranks(kind) for kind in DENSE] + [expert.get_ranks(kind) for kind in EXPERT.values()]

    assert [each.tolist() for each in ours()[:-2]] == theirs()
    a, b = in_turns([ours, theirs], rounds=3, each=1)
    yield Result("all groups of 131,072 ranks", a, "`RankGenerator`", b, at_least=100)
