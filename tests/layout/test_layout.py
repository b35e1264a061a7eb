import itertools
import math
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pydantic
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from raypar import Layout, LayoutError

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from megatron.core.parallel_state import RankGenerator

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
orders = st.permutations(["tp", "cp", "ep", "dp", "pp"]).map("-".join)


def subsets(axes):
    return [each for n in range(1, len(axes) + 1) for each in itertools.combinations(axes, n)]


def divisors(n):
    return st.sampled_from([d for d in range(1, n + 1) if n % d == 0])


@st.composite
def fields(draw):
    tp, cp, dp, pp = (draw(st.integers(1, 4)) for _ in range(4))
    etp = draw(st.none() | divisors(tp * cp * dp))
    ep = draw(divisors(tp * cp * dp // (etp or tp)))
    return {"tp": tp, "cp": cp, "dp": dp, "pp": pp, "ep": ep, "etp": etp, "order": draw(orders)}


def oracles(f):
    etp = f["etp"] or f["tp"]
    edp = f["tp"] * f["cp"] * f["dp"] // (etp * f["ep"])
    dense = RankGenerator(tp=f["tp"], ep=1, dp=f["dp"], pp=f["pp"], cp=f["cp"], order=f["order"])
    return dense, RankGenerator(tp=etp, ep=f["ep"], dp=edp, pp=f["pp"], cp=1, order=f["order"])


@st.composite
def layouts(draw):
    try:
        return Layout(**draw(fields()))
    except LayoutError:
        assume(False)


@quick
@given(fields())
def test_every_group_kind_matches_megatron(f):
    dense, expert = oracles(f)
    same_stages = dense.get_ranks("pp") == expert.get_ranks("pp")
    if not same_stages and (f["ep"] > 1 or f["etp"]):
        with pytest.raises(LayoutError, match="pp last"):
            Layout(**f)
        return
    layout = Layout(**f)
    for axes in subsets(["tp", "cp", "dp", "pp"]):
        assert layout.groups(*axes) == dense.get_ranks("-".join(axes))
    assert layout.groups("embedding") == [sorted({g[0], g[-1]}) for g in dense.get_ranks("pp")]
    assert layout.groups("position_embedding") == [[g[0]] for g in dense.get_ranks("pp")]
    if same_stages:
        for axes in subsets(["etp", "ep", "edp", "pp"]):
            assert layout.groups(*axes) == expert.get_ranks(
                "-".join(a.replace("etp", "tp").replace("edp", "dp") for a in axes)
            )
    else:
        assert layout.groups("edp") == dense.get_ranks("dp-cp")


@quick
@given(layouts(), st.data())
def test_a_rank_finds_its_own_groups_and_coords(layout, data):
    rank = data.draw(st.integers(0, layout.world_size - 1))
    for axes in [*subsets(["tp", "cp", "dp", "pp"]), *subsets(["etp", "ep", "edp", "pp"]), ("embedding",), ()]:
        assert layout.group_of(rank, *axes) == next((g for g in layout.groups(*axes) if rank in g), [])
    coords = layout.coords(rank)
    for axis, index in coords._asdict().items():
        assert layout.group_of(rank, axis)[index] == rank
    assert layout.ranks(**coords._asdict()) == [rank]
    assert layout.ranks(ep=coords.ep, etp=coords.etp, pp=coords.pp) == layout.group_of(rank, "edp")


@quick
@given(layouts())
def test_a_layout_round_trips(layout):
    copies = [Layout.parse(str(layout)), pickle.loads(pickle.dumps(layout)), eval(repr(layout))]
    assert {layout, *copies, Layout.model_validate_json(layout.model_dump_json())} == {layout}


@quick
@given(st.integers(1, 96), st.integers(1, 9), st.integers(1, 9))
def test_fit_fits_or_suggests_layouts_that_do(world_size, tp, pp):
    if world_size % (tp * pp) == 0:
        assert Layout.fit(world_size, tp=tp, pp=pp) == Layout(tp=tp, pp=pp, dp=world_size // (tp * pp))
        return
    with pytest.raises(LayoutError, match=f"{tp}·1·{pp} = {tp * pp}") as caught:
        Layout.fit(world_size, tp=tp, pp=pp)
    suggested = str(caught.value).split("Layouts that fit: ")[1].rstrip(".").split("; ")
    assert {Layout.parse(each).world_size for each in suggested} == {world_size}


@quick
@given(
    st.dictionaries(st.sampled_from(["tp", "cp", "dp", "pp", "ep", "etp", "vpp", "split_rank"]), st.integers(1, 6)),
    st.sampled_from([{}, {"order": "pp-dp-tp"}, {"order": "tp-pp-ep-dp-cp"}]),
    st.none() | st.integers(1, 48),
)
def test_every_suggested_layout_is_valid_and_has_the_size_that_was_asked_for(sizes, order, world_size):
    try:
        Layout.fit(world_size, **sizes, **order) if world_size else Layout(**sizes, **order)
    except LayoutError as error:
        _, found, suggested = str(error).partition("Layouts that fit: ")
        for each in suggested.rstrip(".").split("; ") if found else ():
            layout = Layout.parse(each)  # It raises if the suggestion is not valid.
            assert world_size in (None, layout.world_size)


def test_a_whole_training_config_is_told_of_the_layout_key(tmp_path):
    (tmp_path / "train.yaml").write_text("learning_rate: 0.1\ntp: 2\n")
    with pytest.raises(LayoutError, match="under a `layout:` key"):
        Layout.load(tmp_path / "train.yaml")


@quick
@given(st.text(alphabet="tpdce=:, -12.\"'#\n{}[]order", max_size=30))
def test_any_string_is_a_layout_or_a_layout_error(string):
    try:
        layout = Layout.parse(string)
    except LayoutError as error:
        assert str(error).endswith((".", "?"))
    else:
        assert layout.world_size == math.prod([layout.tp, layout.cp, layout.dp, layout.pp])


@pytest.mark.parametrize(
    ("split_rank", "embedding", "position"),
    [
        (None, [[0, 6], [1, 7]], [[0], [1]]),
        (2, [[0, 4, 6], [1, 5, 7]], [[0, 4], [1, 5]]),
        (3, [[0, 6], [1, 7]], [[0, 6], [1, 7]]),
        (0, [[0, 6], [1, 7]], [[0], [1]]),
    ],
)
def test_split_rank_joins_the_embedding_groups(split_rank, embedding, position):
    layout = Layout(tp=2, pp=4, split_rank=split_rank)
    assert (layout.groups("embedding"), layout.groups("position_embedding")) == (embedding, position)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Layout(tp=0), "at least 1, not 0"),
        (lambda: Layout(tp=-1), "Layout.fit"),
        (lambda: Layout(tp=True), "not True"),
        (lambda: Layout(tp=np.True_), "whole number"),
        (lambda: Layout(tp=1.5), "not 1.5"),
        (lambda: Layout(tp=float("nan")), "not nan"),
        (lambda: Layout(tp=None), "not None"),
        (lambda: Layout(pt=2), "Did you mean 'tp'"),
        (lambda: Layout(tensor_model_paralel_size=2), "Did you mean 'tensor_model_parallel_size'"),
        (lambda: Layout(tp=2, tensor_model_parallel_size=4), "tp is given twice"),
        (lambda: Layout(edp=2), "what is left"),
        (lambda: Layout("tp=2"), "Layout.parse"),
        (
            lambda: Layout(dp=4, ep=3),
            r"1·3·1 = 3, which does not divide .* = 4\. Layouts that fit: dp=3,ep=3; dp=4,ep=4",
        ),
        (lambda: Layout(vpp=2), "needs a pipeline.*pp=2,vpp=2"),
        (lambda: Layout(split_rank=1), "needs a pipeline"),
        (lambda: Layout(pp=2, split_rank=2), "from 0 to 1"),
        (lambda: Layout(order="tp-tp"), "tp twice"),
        (lambda: Layout(order="tp-dq"), "Did you mean 'dp'"),
        (lambda: Layout(pp=2, order="tp-dp"), "leaves out pp"),
        (lambda: Layout(tp=1024, dp=2048), "largest world"),
        (lambda: Layout(tp=10**5000), "largest world"),
        (lambda: Layout.fit(2**61 - 1, tp=2), "largest world"),
        (lambda: Layout.fit(8, tp=-1, pp=-1), "Only one"),
        (lambda: Layout.fit(8, tp=2, dp=2), "is not the world size 8.*tp=2,dp=4"),
        (lambda: Layout().replace(ep=2), "does not divide"),
        (lambda: Layout().model_copy(update={"tp": 0}), "at least 1"),
        (lambda: Layout.model_validate({"tp": 0}), "at least 1"),
        (lambda: Layout().groups("tp", "tp"), "twice"),
        (lambda: Layout().groups("tp", "ep"), "write etp"),
        (lambda: Layout().groups("embeding"), "Did you mean 'embedding'"),
        (lambda: Layout().coords(1), "no rank 1"),
        (lambda: Layout(tp=2).ranks(tp=2), "from 0 to 1"),
        (lambda: Layout.parse(""), "empty"),
        (lambda: Layout.parse("tp=2,5"), "Cannot read a layout at '5'"),
        (lambda: Layout.parse("tp=2,tp=2"), "twice"),
        (lambda: Layout.parse("tp=2," * 20000), "may have"),
    ],
)
def test_mistakes_are_explained(make, words):
    with pytest.raises(LayoutError, match=words):
        make()


@pytest.mark.parametrize(
    "string",
    [
        "tp=2,pp=4",
        "TP=2 PP=4",
        " tp = 2 ; pp = 4 ,",
        "tp: 2\npp: '4'  # stages",
        '\ufeff{"tp": "2", "pp": 4.0}',
        "--tensor-model-parallel-size 2 \\\n  --pipeline-model-parallel-size=4",
        "tensor_model_parallel_size=2,\u00a0pp=4,vpp=None",
        "order=tp,cp,ep,dp,pp,tp=2,pp=4",
        "order=TP-CP-EP-DP-PP tp 2 pp 4",
        "world_size=8 tp=2 pp=-1",
    ],
)
def test_strings_as_people_type_them(string):
    assert Layout.parse(string) == Layout(tp=2, pp=4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"version": 1, "tp": 2, "pp": "10"}'),
        ("a.JSON", '{\r\n // stages\r\n "TP": 2, "pp": 10,\r\n}'),
        ("a.json", '{"layout": "tp=2,pp=10", "lr": 0.1}'),
        ("a.yaml", "---\ntensor_model_parallel_size: 2\npp: 010\nvpp: null\norder: [tp, cp, ep, dp, pp]"),
        ("a.yml", "model: {depth: [1, 2]}\nlayout:\n  tp: “2”\n  pp: 10 # é"),
        ("a.yaml", "tp:2\n\tpp:10"),
        ("a.yaml", "```yaml\nlayout:\n\ttp: 2\n\tpp: 10\n```"),
        ("a.toml", "version = 1\n[layout]\ntp = 2\npp = '10'"),
        ("flags", "--tensor-model-parallel-size 2\n--pipeline-model-parallel-size 10"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert Layout.load(tmp_path / name) == Layout(tp=2, pp=10)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", '{"tp": 2, "tp": 4}', "twice"),
        ("a.yaml", "tp: 2\ntp: 4", "twice"),
        ("a.toml", "tp = 2\ntp = 4", "twice"),
        ("a.yaml", "tp: yes", "whole number"),
        ("a.json", '{"tp": 2, "pp":', "not valid JSON.*line 1"),
        ("a.json", "[2]", "names and values"),
        ("a.yaml", "# nothing", "no layout"),
        ("a.yaml", "version: 2\ntp: 2", "Upgrade raypar"),
        pytest.param("a.yaml", "#" * 70000, "larger than", id="large"),
        pytest.param("a.json", "[" * 60000, "not valid JSON", id="deep"),
        ("missing.yaml", None, "No such file"),
    ],
)
def test_bad_files_name_the_file_and_the_cause(tmp_path, name, content, words):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(LayoutError, match=f"{name}: .*{words}"):
        Layout.load(tmp_path / name)


def test_a_layout_is_frozen_and_nests_in_other_models():
    class Config(pydantic.BaseModel):
        layout: Layout

    layout = Config(layout="tp=2").layout
    assert layout == Config(layout={"TP": "2"}).layout == Layout(2)
    with pytest.raises(ValueError, match="frozen"):
        layout.tp = 4
    with pytest.raises(ValueError, match="read-only"):
        layout.grid("tp")[0, 0] = 1


def test_the_largest_world():
    assert Layout(tp=8, pp=128, dp=1024).group_of(2**20 - 1, "tp") == list(range(2**20 - 8, 2**20))


def test_a_layout_loads_neither_ray_nor_torch():
    code = "import raypar, sys; raypar.Layout(tp=2).groups('tp'); print(sorted({'ray', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
