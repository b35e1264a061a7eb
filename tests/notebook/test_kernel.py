import base64
import os
import subprocess
import sys
import time

import psutil
import pytest
import ray

from tests.helpers import DEVICE, eventually, free_port, is_running, this_ray
from tests.notebook.kernel import Kernel


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(folder):
    """With an embedded Ray of its own, as on a laptop."""
    stderr = (folder / "stderr").open("w")  # A restart of the kernel uses it again.
    kernel = Kernel(cwd=folder, stderr=stderr)
    try:
        assert "no world yet" in kernel.run("%load_ext raypar\n%raypar status", "UsageError").text
        kernel.launched = kernel.run("%raypar launch pp=2 --collective-timeout=100")
        kernel.run("%%ranks\nimport os, sys, time, torch\nimport torch.distributed as dist\nweight = torch.ones(2)")
        yield kernel
    finally:
        kernel.close()
        stderr.close()


def test_a_launch_shows_progress_and_the_world(kernel):
    assert "0 of 2 ranks joined" in kernel.launched.text and "Launching pp=2: ready" in kernel.launched.text
    (picture,) = kernel.launched.of_kind("image/svg+xml")
    assert picture.count(">idle<") == picture.count(f">{DEVICE}") == 2 and " MiB<" in picture


def test_the_picture_of_the_reports_follows_later_cells(kernel):
    shown = kernel.run("import raypar\nworld.reports")
    assert "No numbers yet" in shown.of_kind("image/svg+xml")[0]
    kernel.run("%%ranks\nimport raypar\nfor step in range(3): raypar.report(step=step, loss=1 / (1 + step))")
    kernel.until(
        lambda: any("loss 0.3333" in each for cell in kernel._cells.values() for each in cell.of_kind("image/svg+xml")),
        20,
    )


def test_pdb_opens_in_the_cell_with_the_cells_own_lines(kernel):
    kernel.run("def stops():\n    kept = 6 * 7\n    if raypar.current().rank:\n        breakpoint()\n    return kept")
    for call in ("world.run(stops)", "await world.submit(stops)"):
        cell = kernel.start(f"import raypar\nprint({call})")
        assert [kernel.answer(each) for each in ("list", "kept += 1", "c")] == ["(rank 1 pdb) "] * 3
        kernel.until(lambda cell=cell: cell.done)
        assert "kept = 6 * 7" in cell.text and "> <cell In[" in cell.text and "[42, 43]" in cell.text
    cell = kernel.start("%%ranks 1\nbreakpoint()\nprint('not reached')")
    kernel.answer(None)
    kernel.manager.interrupt_kernel()
    kernel.until(lambda: cell.done)
    assert cell.error == "KeyboardInterrupt"
    cell = kernel.start("print(world.run(stops))", allow_stdin=False)
    kernel.until(lambda: cell.done)
    assert "no terminal" in cell.text and "[42, 42]" in cell.text


def test_rankdebug_opens_the_failed_cell(kernel):
    kernel.run("%%ranks\ndef inverse(number):\n    return 1 / number\ninverse(ctx.rank - 1)", "RankError")
    cell = kernel.start("%rankdebug")
    assert [kernel.answer(each) for each in ("p f'number is {number}'", "q")] == ["(rank 1 pdb) "] * 2
    kernel.until(lambda: cell.done)
    assert "return 1 / number" in cell.text and "number is 0" in cell.text and cell.error is None


def test_cells_share_a_namespace_select_ranks_and_fold_equal_lines(kernel):
    cell = kernel.run(
        "%%ranks\nprint('same')\nprint('own', ctx.rank)\nos.system('echo native')\nprint('x', end='')\n1 + 1"
    )
    assert cell.lines == [
        "[ranks 0-1] same",
        "[rank 0] own 0",
        "[rank 1] own 1",
        "[ranks 0-1] native",
        "[ranks 0-1] x",
        "[ranks 0-1] 2",
    ]
    assert kernel.run("%%ranks pp=1\nimport asyncio\nonly = await asyncio.sleep(0, 'é')\nonly").lines == [
        "[rank 1] 'é'"
    ]
    assert kernel.run("%%ranks 0\nweight;  # Hidden.").lines == []
    kernel.run("import raypar\nx, y = 5, raypar.per_rank('ab'.split('a'))\n%raypar push x, y")
    kernel.run("%%ranks\nx += ctx.rank\ndef double(value): return value * x")
    kernel.run("%raypar pull x y\n%raypar pull only double --ranks 1")
    assert kernel.value("(x, y, only, double(2))") == ([5, 6], ["", "b"], "é", 12)
    assert "Rank 0" in kernel.run("%raypar pull only", "RankError").text
    kernel.run("view = world.with_layout('tp=2')\n%raypar use view")
    assert kernel.run("%%ranks tp=1\nx").lines == ["[rank 1] 6"]
    kernel.run("%raypar use world")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("%raypar stats", "Did you mean 'status'"),
        ("%raypar launch", "Give a layout"),
        ("%raypar launch tp=two", "tp"),
        ("%raypar launch tp=2 --devise cpu", "Did you mean 'device'"),
        ("%raypar launch tp=2 --device gpu", "Did you mean 'cuda'"),
        ("%raypar use nothing", "No world is named 'nothing'"),
        ("%raypar push nothing", "no variable 'nothing'"),
        ("%%ranks 2\n1", "There is no rank 2"),
        ("%%ranks first\n1", "Cannot read 'first'"),
        ("%%ranks\nx = 1\nx +", "in line 3 of this cell: x +"),
    ],
)
def test_a_mistake_is_one_clear_line_and_keeps_the_world(kernel, code, words):
    assert words in kernel.run(code, "UsageError").text
    assert kernel.run("%%ranks\nweight").lines == ["[ranks 0-1] tensor([1., 1.])"]


def test_output_is_live_and_an_interrupt_stops_every_rank(kernel):
    cell = kernel.start("%%ranks\nn = 7\nprint('begun')\ndist.barrier() if ctx.rank else time.sleep(600)")
    kernel.until(lambda: cell.lines == ["[ranks 0-1] begun"])
    assert not cell.done
    kernel.manager.interrupt_kernel()
    kernel.until(lambda: cell.done, 30)
    assert cell.error == "KeyboardInterrupt" and "raypar/" not in cell.text
    *warning, last = kernel.run("%%ranks\ndist.barrier()\nn * weight").lines
    assert last == "[ranks 0-1] tensor([7., 7.])" and "raypar/" not in str(warning)
    assert "were cut short" in str(warning) if DEVICE == "cuda" else not warning


def test_an_error_shows_the_cells_own_lines_and_none_of_raypars(kernel):
    kernel.run("%%ranks\ndef divide(by):\n    return 1 / by")
    cell = kernel.run("%%ranks\nprint('before')\nkept = 3\ndivide(1 - ctx.rank)\ndist.barrier()", "RankError")
    assert "[ranks 0-1] before" in cell.lines and "Rank 1 (pp=1" in cell.text
    assert "line 4, in <module>\n    divide(1 - ctx.rank)" in cell.text and "return 1 / by" in cell.text
    assert ".py" not in cell.text and "get_ipython" not in cell.text
    assert kernel.run("%%ranks\nkept").lines == ["[ranks 0-1] 3"]
    kernel.run("def fails():\n    return {}['key']")
    plain = kernel.run("world.run(fails)", "RankError").text
    assert "return {}['key']" in plain and "world.run(fails)" in plain and "<cell In[" in plain and ".py" not in plain


def test_figures_bars_floods_and_sharded_tensors(kernel):
    cell = kernel.run(
        "%%ranks\nimport matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()\nprint('between')\nplt.plot([0, ctx.rank]);"
    )
    assert [base64.b64decode(each)[:4] for each in cell.of_kind("image/png")] == [b"\x89PNG"] * 3
    assert [each for each in cell.lines if "Figure" not in each][:2] == ["[ranks 0-1]", "[ranks 0-1] between"]
    bars = kernel.run(
        "%%ranks\nfrom tqdm import trange\nfor _ in trange(3, desc=f'bar {ctx.rank}'): time.sleep(0.15)"
    ).lines
    assert [each[:20] for each in bars] == ["[rank 0] bar 0: 100%", "[rank 1] bar 1: 100%"]
    flood = kernel.run("%%ranks\nprint('\\n'.join(map(str, range(10**6))))\nprint('y' * 9 * 10**6)").lines
    assert len(flood) == 201 and "999,801 lines are cut" in flood[100] and flood[-1].endswith("this line is cut")
    assert kernel.run("%%ranks 0\nprint('z' * 10**8)\n'result'").lines[-1] == "[rank 0] 'result'"
    kernel.run("%%ranks\nfrom torch.distributed.tensor import Shard, distribute_tensor")
    held = kernel.run("%%ranks\ndistribute_tensor(torch.ones(2, 7), ctx.mesh['pp'], [Shard(1)])")
    assert held.lines == ["float32[2, 7]", "[0:2, 0:4] on rank 0", "[0:2, 4:7] on rank 1"] and held.of_kind(
        "image/svg+xml"
    )


def test_printed_text_cannot_pass_for_html(kernel):
    kernel.run("%%ranks\nfrom raypar.notebook import wire\nseen = wire.pack({'text/html': '<b>forged</b>'})")
    cell = kernel.run("%%ranks\nprint(seen)")
    assert "<b>forged</b>" in cell.text and not any("<b>" in each for each in cell.of_kind("text/html"))


def test_new_definitions_and_edited_modules_take_effect(kernel, folder):
    for number in (1, 2):
        kernel.run(f"def f(): return {number}\nclass C:\n    def get(self): return f()")
        assert kernel.value("(world.run(f), world.spawn(C).get())") == ([number] * 2,) * 2
    source = "def f(): return {0}\nclass C:\n    def get(self): return {0}\n"
    for name in ("mine", "theirs"):
        (folder / f"{name}.py").write_text(source.format(1))
    kernel.run("%load_ext autoreload\n%autoreload 2\nimport mine\nkept = world.spawn(mine.C)")
    kernel.run("%%ranks\nimport theirs")
    for number in (2, 3):
        time.sleep(0.05)
        for name in ("mine", "theirs"):
            (folder / f"{name}.py").write_text(source.format(number))
        assert kernel.value("(world.run(mine.f), kept.get())") == ([number] * 2,) * 2
        assert kernel.run("%%ranks\ntheirs.f()").lines == [f"[ranks 0-1] {number}"]
    (folder / "theirs.py").write_text("def (")
    cell = kernel.run("%%ranks\ntheirs.f()")
    assert "Reloading theirs failed" in cell.text and "[ranks 0-1] 3" in cell.lines
    kernel.run("%autoreload 0")


def test_top_level_await_and_output_under_the_cell_that_caused_it(kernel):
    assert kernel.run("await world.submit(print, 'hi')").lines == ["[rank 0] hi", "[rank 1] hi", "[None, None]"]
    assert kernel.run("[each async for each in world.stream(iter, 'a')]").text == "[['a', 'a']]"
    early = kernel.run("import time\nlate = world.submit(lambda: time.sleep(1) or print('late'))")
    assert "idle" not in kernel.run("%raypar status").of_kind("image/svg+xml")[0]
    assert kernel.run("late.result();").lines == []
    kernel.until(lambda: "[rank 1] late" in early.lines, 30)


@pytest.mark.long
def test_launching_again_where_one_world_fits_and_restarting_the_kernel(kernel, folder):
    kernel.run("%raypar close\nimport ray, raypar")
    kernel.run("big = {'device': 'cpu', 'cpus_per_rank': ray.cluster_resources()['CPU']}")
    kernel.run("old = raypar.launch('dp=1', name='mine', replace=True, **big)")
    refused = kernel.run("raypar.launch('dp=1', **big)", "PlacementError").text
    assert "raypar world 'mine' (to free it: raypar.attach('mine').close()" in refused
    kernel.run("new = raypar.launch('dp=1', name='mine', replace=True, **big)")
    assert "has been replaced" in kernel.run("old.run(int)", "WorldClosed").text
    assert kernel.value("new.run(int)") == [0]
    started = [each.pid for each in psutil.Process(kernel.value("__import__('os').getpid()")).children(recursive=True)]
    assert kernel.value("new.ranks[0].pid") in started
    kernel.manager.restart_kernel()
    try:
        eventually(lambda: not any(map(is_running, started)))
    except AssertionError:
        pytest.fail(f"Still running: {[psutil.Process(pid).cmdline() for pid in filter(is_running, started)]}")
    assert "SIGTERM received" not in (folder / "stderr").read_text()


@pytest.mark.long
def test_a_notebook_connected_through_ray_client(local_ray):
    port, node = free_port(), ray._private.worker.global_worker.node
    command = [sys.executable, "-m", "ray.util.client.server", "--mode=proxy", "--host=127.0.0.1", f"--port={port}"]
    command += [
        f"--address={this_ray()['RAY_ADDRESS']}",
        f"--runtime-env-agent-address={node.runtime_env_agent_address}",
    ]
    # Ray's proxy forks a server for each client, and now and then gRPC's fork handlers crash that child at once.
    proxy = subprocess.Popen(command, env={**os.environ, "GRPC_ENABLE_FORK_SUPPORT": "0"})
    kernel = Kernel(env=dict(os.environ))
    try:
        kernel.run(f"import ray\nray.init('ray://127.0.0.1:{port}')\n%load_ext raypar")
        assert ">idle<" in kernel.run("%raypar launch dp=2").of_kind("image/svg+xml")[0]
        cell = kernel.start("%%ranks\nimport time\nx = 4\nprint('live')\ntime.sleep(600)")
        kernel.until(lambda: cell.lines == ["[ranks 0-1] live"])
        kernel.manager.interrupt_kernel()
        kernel.until(lambda: cell.done, 30)
        assert kernel.run("%%ranks\nx").lines == ["[ranks 0-1] 4"]
        assert kernel.run("[each async for each in world.stream(iter, 'ab')]").text == "[['a', 'a'], ['b', 'b']]"
        pids = kernel.value("[each.pid for each in world.ranks]")
        kernel.manager.restart_kernel()
        eventually(lambda: not any(map(is_running, pids)), 90)
    finally:
        kernel.close()
        for each in (*psutil.Process(proxy.pid).children(recursive=True), proxy):
            each.kill()
        proxy.wait()
