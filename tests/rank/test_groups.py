import pytest
import torch
import torch.distributed as dist

import raypar
from tests.models import STYLES, Trainer, train_and_compare

KINDS = [(axis,) for axis in ("tp", "cp", "dp", "pp", "ep", "etp", "edp", "embedding", "position_embedding")]
KINDS += [("dp", "cp"), ("tp", "pp"), ("etp", "ep"), ()]


@pytest.mark.parametrize(
    "layout", ["tp=2,dp=2,ep=4,etp=1", "cp=2,pp=2,ep=2", "pp=4,split_rank=1", "tp=2,dp=2,order=dp-tp"]
)
def test_groups_and_meshes_hold_the_layouts_ranks(world, layout):
    def gather(group):
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            return []
        ranks = [torch.zeros(1) for _ in range(group.size())]
        dist.all_gather(ranks, torch.tensor([float(dist.get_rank())]), group)
        return [int(each) for each in ranks]

    def on_rank():
        me = raypar.current()
        meshes = [
            (m.mesh_dim_names, [(gather(m.get_group(a)), m[a].mesh.tolist()) for a in m.mesh_dim_names])
            for m in (me.mesh, me.expert_mesh)
        ]
        return [gather(me.group(*kind)) for kind in KINDS], meshes

    view = world.with_layout(layout)
    for rank, (groups, meshes) in enumerate(view.run(on_rank)):
        assert groups == [view.layout.group_of(rank, *kind) for kind in KINDS]
        assert [names for names, _ in meshes] == [("pp", "dp", "cp", "tp"), ("pp", "edp", "ep", "etp")]
        for names, found in meshes:
            assert found == [(view.layout.group_of(rank, axis),) * 2 for axis in names]


def test_one_rank_alone_may_ask_for_a_group(world):
    view = world.with_layout("cp=2,dp=2")
    sizes = view.run(lambda: raypar.current().group("cp", "dp").size() if dist.get_rank() == 1 else None)
    assert sizes == [None, 4, None, None]


def test_generators_agree_along_their_axes_only(world):
    def draw():
        me = raypar.current()
        assert me.generator("tp", "dp") is me.generator("dp", "tp")
        return [
            torch.rand(1, generator=me.generator(*axes), device=me.device).item()
            for axes in (("tp",), ("dp",), ("tp", "dp"), ())
        ]

    tp, dp, both, none = zip(*world.run(draw), strict=True)
    assert tp[0] == tp[1] != tp[2] == tp[3] and dp[0] == dp[2] != dp[1] == dp[3]
    assert (len(set(both)), len(set(none)), len({tp[0], dp[0], both[0], none[0]})) == (1, 4, 4)
    assert world.run(draw)[0][0] != tp[0]


@pytest.mark.parametrize("style", STYLES)
def test_training_matches_one_process(world, style):
    train_and_compare(world.spawn(Trainer, style), Trainer(), range(3))
