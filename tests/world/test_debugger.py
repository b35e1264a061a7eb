"""pdb on the ranks, driven through a real pseudo-terminal."""

import logging
import os
import signal
import sys
import threading
import time
import weakref

import pexpect
import psutil
import pytest
import torch

import raypar
from tests.helpers import SCRIPTS, assert_works, eventually, this_ray

CALLER = "caller> "


class Terminal:
    def __init__(self, *args):
        env = this_ray() | {"TERM": "dumb"}
        self.child = pexpect.spawn(
            sys.executable, list(map(str, args)), env=env, encoding="utf-8", timeout=30, echo=False
        )

    def until(self, prompt):
        """What is printed before it. A number stands for that rank's prompt."""
        self.child.expect_exact(f"(rank {prompt} pdb) " if isinstance(prompt, int) else prompt)
        return self.child.before

    def type(self, line, then=CALLER):
        self.child.sendline(line)
        return self.until(then)

    def until_both_stopped(self, then):
        """They may stop a moment apart."""
        eventually(lambda: "ranks [0, 1]" in (said := self.type("ranks", then)) or said.count("Stopped") == 2)


@pytest.fixture(scope="module")
def debugged(shared):
    shared.ray()
    with raypar.launch("dp=2", name="debugged", collective_timeout=3, on_death="replace") as world:
        yield world


@pytest.fixture(scope="module")
def terminals(debugged):
    opened = []
    yield opened
    for each in opened:
        each.child.close(force=True)


@pytest.fixture
def terminal(local_ray, terminals):
    if not terminals or not terminals[-1].child.isalive():
        terminals.append(Terminal(SCRIPTS / "debugged.py", "debugged"))
        terminals[-1].until(CALLER)
    return terminals[-1]


def stop_both(terminal, call="world.run(summed)"):
    terminal.child.sendline(call)
    terminal.child.expect(r"\(rank (\d) pdb\) ")
    terminal.until_both_stopped(int(terminal.child.match[1]))
    terminal.type("rank 0", 0)


def ports(world):
    processes = [psutil.Process(each.pid) for each in world.ranks]
    return {each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"}


def test_a_breakpoint_opens_pdb_at_the_caller_on_each_rank(terminal, debugged):
    before = ports(debugged)
    stop_both(terminal)
    assert ports(debugged) == before
    assert "tensor(0.)" in terminal.type("p share", 0)
    assert "dist.all_reduce(share)" in terminal.type("list", 0)
    assert "executor" not in terminal.type("where", 0)
    terminal.type("rank 1", 1)
    terminal.type("share += 10", 1)
    assert terminal.type("all p share.item()", 1).splitlines() == ["[rank 0] 0.0", "[rank 1] 11.0"]
    assert "[ranks [0, 1]] 2" in terminal.type("all p dist.get_world_size()", 1)
    assert "True" in terminal.type("all([share])", 1)
    assert "Rank 7 is not stopped" in terminal.type("rank 7", 1)
    assert "all COMMAND" in terminal.type("help", 1)
    assert "result [11.0, 11.0]" in terminal.type("c")


def test_stepping_over_a_collective_moves_to_the_rank_that_it_waits_for(terminal):
    stop_both(terminal)
    if sys.version_info >= (3, 13):  # Its pdb stops on the line of breakpoint(), and earlier ones' on the next.
        terminal.type("all next", 0)
    assert "Rank 0 waits for other ranks" in terminal.type("next", 1)
    assert 'print("summed")' in terminal.type("next", 1)
    assert "[rank 1] summed" in terminal.type("next", 1)
    terminal.until_both_stopped(1)
    terminal.type("rank 0", 0)
    terminal.type("next", 0)
    assert "return share.item()" in terminal.type("all next", 0)
    assert "--Return--" in terminal.type("", 0)
    assert "result [1.0, 1.0]" in terminal.type("")


def test_no_timeout_counts_the_time_at_the_prompt(terminal):
    terminal.type("world.run(one_stops, 1.0)", 1)
    time.sleep(4)
    said = terminal.type("continue")
    assert "result [2.0, 2.0]" in said and "Warning" not in said
    terminal.type("world.run(one_stops, 60)", 1)
    assert "raised RankTimeout" in terminal.type("continue")


@pytest.mark.parametrize("call", ["world.run(summed)", "world.submit(summed).result()"])
def test_quit_and_ctrl_c_cancel_the_call(terminal, debugged, call):
    stop_both(terminal, call)
    assert "raised BdbQuit" in terminal.type("q")
    stop_both(terminal, call)
    terminal.child.sendintr()
    assert "raised KeyboardInterrupt" in terminal.until(CALLER)
    assert_works(debugged)
    assert debugged.run(sys.gettrace) == [None, None]


def test_a_call_that_nobody_waits_for_goes_on(terminal):
    terminal.child.sendline("(future := world.submit(summed)) and None")
    terminal.until("the main thread is not waiting")
    assert "result [1.0, 1.0]" in terminal.type("future.result()")
    stop_both(terminal)
    terminal.type("c")


def test_debug_opens_the_failed_frames_until_the_next_call(terminal):
    assert "raised RankError" in terminal.type("world.run(divides, 0)")
    assert "// by" in terminal.type("world.debug()", 1)
    assert "tensor([1., 1., 1.])" in terminal.type("p large", 1)
    assert "dist.barrier()" in terminal.type("rank 0", 0)
    assert "result None" in terminal.type("q")
    terminal.type("world.debug(0)", 0)
    assert "result None" in terminal.type("c")
    assert "Choose among ranks [0, 1]" in terminal.type("world.debug(5)")
    terminal.type("world.run(int)")
    assert "only until the next call" in terminal.type("world.debug()")


def test_debug_sees_a_stateful_object_before_it_is_restored(terminal):
    terminal.type("(counter := world.spawn(Counter))")
    assert "raised RankError" in terminal.type("counter.add(0)")
    terminal.type("world.debug(1)", 1)
    assert terminal.type("p self.count", 1).strip() == "1"
    terminal.type("q")
    assert "result [1, 1]" in terminal.type("counter.add(1)")
    terminal.type("(counter := None)")


def test_a_post_mortem_leaves_no_collective_or_statement_behind(terminal, debugged):
    assert "raised RankError" in terminal.type("world.spawn(divides, 0)")
    time.sleep(0.5)  # For the call that drops the object, which begins a new epoch.
    terminal.type("world.debug()", 1)
    assert "cannot communicate" in terminal.type("dist.barrier()", 1)
    terminal.type("print('looping'); exec('while True: pass')", "looping")
    terminal.child.sendintr()
    assert "raised KeyboardInterrupt" in terminal.until(CALLER)
    eventually(lambda: "raypar-pdb" not in debugged.run(lambda: [each.name for each in threading.enumerate()])[1])
    assert_works(debugged)


def test_a_collective_that_is_typed_at_the_prompt_says_that_it_waits(terminal):
    terminal.type("world.run(one_stops)", 1)
    terminal.type("dist.barrier(dist.new_group())", "waits in a collective")
    terminal.child.sendintr()
    assert "raised KeyboardInterrupt" in terminal.until(CALLER)


def test_a_death_ends_the_stop(terminal, debugged):
    stop_both(terminal)
    os.kill(debugged.ranks[1].pid, signal.SIGKILL)
    assert "raised RankDied" in terminal.type("next")
    assert_works(debugged)


@pytest.mark.long
def test_another_caller_waits_for_the_prompt_but_not_for_a_caller_that_is_gone(terminal, debugged):
    stop_both(terminal)
    waiting = debugged.submit(int)
    time.sleep(12)
    assert not waiting.done() and "tensor(0.)" in terminal.type("p share", 0)
    terminal.child.close(force=True)
    assert waiting.result(60) == [0, 0]


def test_raypar_run_stops_in_a_script(local_ray, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os\nrank = os.environ['RANK']\nif rank == '1':\n    breakpoint()\nprint('end')\n"
    )
    terminal = Terminal("-m", "raypar", "run", "--layout", "dp=2", tmp_path / "train.py")
    terminal.until(1)
    assert "'1'" in terminal.type("rank", 1)
    terminal.type("c", "[rank 1] end")
    terminal.child.expect(pexpect.EOF)
    assert terminal.child.wait() == 0


def test_with_no_terminal_a_breakpoint_warns_once_and_goes_on(world, caplog):
    def counts():
        for _ in range(1000):
            breakpoint()
        return raypar.current().rank

    with caplog.at_level(logging.WARNING):
        assert world.run(counts) == world.run(counts) == [0, 1, 2, 3]
    (warning,) = caplog.messages
    assert "test_debugger.py" in warning and "no terminal" in warning
    with pytest.raises(raypar.UsageError, match="needs a terminal"):
        world.debug()


def test_the_next_call_frees_the_failed_frames(world):
    def fails(seen):
        held = torch.ones(1)
        seen.append(weakref.ref(held))
        raise ValueError

    seen = world.spawn(list)
    with pytest.raises(raypar.RankError):
        world.run(fails, seen)
    assert not any(world.run(lambda seen: any(each() is not None for each in seen), seen))
