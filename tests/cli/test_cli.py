import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig

import pytest
from typer.testing import CliRunner

import raypar
from raypar import Layout
from raypar.cli.main import app
from tests import standin
from tests.helpers import ROOT, SCRIPTS, beyond_the_sample, cli, python, this_ray


def layout(*args):
    return CliRunner().invoke(app, ["layout", *args])


def test_layout_draws_nodes_and_lists_groups():
    shown = layout("tp=2,pp=2,dp=2", "--gpus-per-node", "4").output
    assert "node 1" in shown and "node 2" not in shown
    assert ["pp", "[0,4]", "[1,5]", "[2,6]", "[3,7]"] in [line.split() for line in shown.splitlines()]
    assert "cross nodes" in layout("--tensor-model-parallel-size", "16").output
    assert len(layout("tp=8,dp=131072").output) < 20_000


def test_layouts_json_is_complete_and_loads_again(tmp_path):
    (tmp_path / "a.json").write_text(layout("tp=2", "dp=2", "ep=2", "--json").output)
    document = json.loads(layout(str(tmp_path / "a.json"), "--json").output)
    expected = Layout(tp=2, dp=2, ep=2)
    assert Layout(**document["layout"]) == expected
    assert document["groups"]["ep"] == expected.groups("ep")
    assert document["ranks"][3] == {"rank": 3, "node": 0, **expected.coords(3)._asdict()}


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["layout", "tq=[red]"], "Did you mean 'tp'"),
        (["layout", "no.yaml"], "No such file"),
        (["run", "no.py"], "no script"),
    ],
)
def test_bad_input_is_a_message_and_status_2(args, words):
    result = CliRunner().invoke(app, args)
    assert (result.exit_code, words in result.output, "Traceback" in result.output) == (2, True, False)


def test_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"raypar {importlib.metadata.version('raypar')}\n"


def test_a_missing_extra_is_named_with_its_pip_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"needs transformers.*pip install 'raypar\[models\]'"):
        raypar.nn.from_pretrained("gpt2")


def test_run_takes_an_unchanged_torchrun_module(local_ray):
    done = cli("run", "--layout", "tp=2", "-m", "torchrun_job", "ok", "--layout", "a b", cwd=SCRIPTS, env=this_ray())
    assert done.returncode == 0, done.stderr
    lines = ["total 3 ['ok', '--layout', 'a b']", "initialised False", "exit handler"]
    for rank in (0, 1):
        assert [each for each in done.stdout.splitlines() if f"[rank {rank}]" in each] == [
            f"[rank {rank}] {x}" for x in lines
        ]


@pytest.mark.parametrize(
    ("ending", "status"), [("exit", 7), beyond_the_sample("_exit", 9), beyond_the_sample("crash", 139)]
)
def test_run_exits_with_the_failing_ranks_status(local_ray, ending, status):
    done = cli("run", "--layout", "dp=2", SCRIPTS / "torchrun_job.py", ending, env=this_ray())
    assert done.returncode == status, done.stderr
    assert "raypar: Rank 1 (dp=1" in done.stderr and (done.stdout + done.stderr).count("total 3") >= 2


@pytest.mark.skipif(standin.is_installed(), reason="the simulated device puts the checkout on the path")
@pytest.mark.parametrize("source", ["wheel", beyond_the_sample("git")])
@pytest.mark.launches
def test_an_installed_copy_runs_outside_the_checkout(tmp_path, source):
    if source == "wheel":
        assert python("-m", "build", "--wheel", "--outdir", tmp_path, ROOT).returncode == 0
        (what,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        what = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    # A new environment that borrows the dependencies. Its .pth line does not bring the editable install along.
    assert python("-m", "venv", "--without-pip", tmp_path / "env").returncode == 0
    own = tmp_path / "env" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "pip", "--python", own, "install", "--quiet", "--no-deps", what], check=True)
    (site,) = (tmp_path / "env" / "lib").glob("*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "job.py").write_text("import raypar; print(raypar.current().coords.tp, raypar.__file__)")
    command = [own.with_name("raypar"), "run", "--layout", "tp=2", "job.py"]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, env={**os.environ, "RAY_ADDRESS": "local"}
    )
    assert sorted(done.stdout.splitlines()) == [f"[rank {r}] {r} {site}/raypar/__init__.py" for r in (0, 1)], (
        done.stderr
    )
    assert (site / "raypar" / "py.typed").exists()


@pytest.mark.long
@pytest.mark.parametrize("collectives", ["torch", "ray"])
def test_the_demo_matches_one_process(local_ray, tmp_path, collectives):
    lines = ["A wonderful [bold]film[/bold].", "Dreadful, dull café. " * 300, "I love it."]
    (tmp_path / "in.txt").write_bytes("\r\n\r\n".join(lines).encode("utf-16"))
    job = ROOT / "deploy/jobs/classify.py"
    done = python(
        job,
        tmp_path / "in.txt",
        "--batch-size",
        "2",
        "--collectives",
        collectives,
        env=this_ray(),
        seconds=280,
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split("\t") for line in done.stdout.splitlines()]
    assert [(label, text) for label, _, text in rows] == [
        ("POSITIVE", lines[0]),
        ("NEGATIVE", lines[1].strip()),
        ("POSITIVE", lines[2]),
    ]
    assert float(done.stderr.split("logits: ")[1].split()[0]) < 1e-4


def test_bench_measures_calls_and_each_axis(local_ray):
    rows = json.loads(cli("bench", "--layout", "tp=2", "--json", env=this_ray()).stdout)
    assert [row["what"] for row in rows] == ["call"] * 5 + ["all_reduce over tp"] * 4
    assert all(row["seconds"] > 0 and row.get("correct", True) for row in rows)


def test_a_script_that_shards_nothing_is_told_so_and_is_restarted_only_so_often(local_ray, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, sys, torch, raypar\n"
        "restarts = int(os.environ['TORCHELASTIC_RESTART_COUNT'])\n"
        "restarts and raypar.current().group('tp')\n"
        "torch.optim.SGD([torch.ones(1)]).step()\n"
        "torch.distributed.barrier()\n"
        "sys.exit(7 + restarts)"
    )
    done = cli("run", "--layout", "tp=2", "--max-restarts", 1, tmp_path / "job.py", env=this_ray())
    assert done.returncode == 8 and done.stderr.count("again (1 of 1)") == 1, done.stderr
    assert done.stderr.count("has sharded no model and used no group over tp") == 1
