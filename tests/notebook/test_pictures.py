import itertools
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raypar
from raypar.notebook.folded_output import Lines, _merged, folded
from raypar.notebook.selection import select
from raypar.notebook.slices import slices_picture
from raypar.protocol.commands import Vitals
from raypar.protocol.startup import RankInfo
from raypar.world.display.picture import world_picture
from tests.helpers import ROOT, cli


def parts(svg, tag):
    return list(ElementTree.fromstring(svg).iter(f"{{http://www.w3.org/2000/svg}}{tag}"))


def test_colours_follow_the_groups_at_1024_ranks():
    layout = raypar.Layout(tp=8, dp=16, pp=8)
    svg = layout._repr_svg_()
    fills = {
        (each[0].text.split()[-2], int(each[0].text.split()[1])): (each.get("fill"), each.get("opacity"))
        for each in parts(svg, "rect")
    }
    for axis in ("tp", "dp", "pp"):
        colours = [{fills[axis, rank] for rank in group} for group in layout.groups(axis)]
        assert all(len(each) == 1 for each in colours) and all(a != b for a, b in itertools.pairwise(colours))
    root = ElementTree.fromstring(svg)
    assert int(root.get("width")) <= 900 and int(root.get("height")) <= 900
    assert {each.tag.partition("}")[2] for each in root.iter()} == {"svg", "rect", "text", "title"}
    assert "the first 2,048 are drawn" in raypar.Layout(tp=8, dp=2**16)._repr_svg_()


def test_names_stay_text():
    layout, name = raypar.Layout(dp=2), '<script>"&\x00'
    infos = [RankInfo(rank, layout.coords(rank), name, "cuda:0", 1, "id") for rank in range(2)]
    svg = world_picture(name, layout, infos, "broken", {0: Vitals("busy", 3 << 30)})
    assert not parts(svg, "script")
    assert {'<script>"& : dp=2', "3.0 GiB", "busy", "dead", "cuda:0"} <= {each.text for each in parts(svg, "text")}


def test_the_command_writes_the_readmes_picture():
    done = cli("layout", "tp=4,dp=2,pp=2", "--svg")
    assert done.stdout == raypar.Layout(tp=4, dp=2, pp=2)._repr_svg_() == (ROOT / "docs" / "layout.svg").read_text()


def test_a_slice_that_two_ranks_hold_names_both():
    held = {rank: {"title": "t", "shape": [6, 2], "boxes": [[(at, at + 4), (0, 2)]]} for rank, at in enumerate((0, 2))}
    svg, words = slices_picture(held)
    assert [each[0].text for each in parts(svg, "rect")] == [
        "[0:2, 0:2] rank 0",
        "[2:4, 0:2] ranks 0-1",
        "[4:6, 0:2] rank 1",
    ]
    assert "[2:4, 0:2] on ranks 0-1" in words


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.lists(st.sampled_from("abcd"), max_size=6), max_size=5))
def test_folding_keeps_each_ranks_lines_in_order(by_rank):
    entries = []
    for rank, lines in enumerate(by_rank):
        entries = _merged(entries, lines, [rank])
    assert [[each.text for each in entries if rank in each.ranks] for rank in range(len(by_rank))] == by_rank


def test_a_flood_from_many_ranks_is_cut():
    lines = folded({rank: ["start", *(f"{rank} {n}" for n in range(5)), "end"] for rank in range(200)}).splitlines()
    assert (len(lines), lines[0], lines[-1]) == (601, "[ranks 0-199] start", "[ranks 0-199] end")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 24)))
def test_lines_do_not_depend_on_how_they_arrive(cuts):
    data, lines = "é\r\n 1%\r99%\r\nend\x1b[A".encode(), Lines()
    for start, stop in itertools.pairwise([0, *sorted(cuts), 99]):
        lines.add(1, data[start:stop])
    assert lines.shown() == ["é", "99%", "end"]


def test_ranks_are_selected_as_people_type_them():
    layout = raypar.Layout(tp=2, pp=2)
    for text in ("2,3", " 3, 2 ", "2-3", "2 - 3", "[2, 3]", "pp=1", "PP = 1  # the last stage"):
        assert select(text, layout) == [2, 3]
    for text in ("3-2", "0-999999999", "pp=2", "pq=1", "-1", "pp=0,pp=1"):
        with pytest.raises(raypar.RayparError):
            select(text, layout)
