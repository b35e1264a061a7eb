"""`raypar run`: a torchrun script on every rank of a new world."""

import bdb
import contextlib
import os
import re
import signal
import sys
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated

import typer

from raypar.cli.common import plain_errors, read_layout
from raypar.errors import CollectiveMismatch, RankDied, RankError, RankTimeout, RayparError, UsageError
from raypar.ipc.polling import wait_until
from raypar.util.messages import headline

if TYPE_CHECKING:
    from raypar.world.future import Future
    from raypar.world.world import World

TERMINATION_SECONDS = 30
SIGNALS = MappingProxyType(
    {"Segmentation fault": "SIGSEGV", "Aborted": "SIGABRT", "Bus error": "SIGBUS", "killed": "SIGKILL"}
)


class _Terminated(BaseException):
    """SIGTERM has reached this process."""


def run(
    target: Annotated[str, typer.Argument(metavar="SCRIPT", help="A script's path, or with -m a module's name.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed to the script unchanged.")] = None,
    layout: Annotated[str, typer.Option("--layout", "-l", help="Such as tp=2,dp=2, or a file.")] = "dp=1",
    module: Annotated[bool, typer.Option("--module", "-m", help="Run a module, as python -m does.")] = False,
    device: Annotated[str, typer.Option(help="auto, cuda or cpu.")] = "auto",
    collectives: Annotated[str, typer.Option(help="torch or ray.")] = "torch",
    name: Annotated[str | None, typer.Option(help="The world's name, for `raypar stacks`.")] = None,
    collective_timeout: Annotated[float, typer.Option(help="Seconds that ranks wait for one another.")] = 600,
    cpus_per_rank: Annotated[float | None, typer.Option(help="CPUs, and threads, for each rank.")] = None,
    ranks_per_gpu: Annotated[int, typer.Option(help="Let this many ranks share each GPU, slowly.")] = 1,
    recover: Annotated[bool, typer.Option(help="Check collectives; --no-recover gives torch's own groups.")] = True,
    max_restarts: Annotated[
        int, typer.Option(min=0, help="Start the script again so often, if a rank dies or fails.")
    ] = 0,
) -> None:
    """Run an unchanged torchrun script on every rank. Exits with the status of the first rank that fails."""
    with plain_errors():
        chosen = read_layout(layout)
        if not module and not os.path.exists(target):
            raise UsageError(f"There is no script {target!r}. To run a module, put -m before its name.")

        from raypar.cluster.script import run_script
        from raypar.rank.reports import as_line
        from raypar.world.launch import launch

        for restarts in range(max_restarts + 1):
            with launch(
                chosen,
                device=device,
                name=name,
                replace=bool(name and restarts),
                collective_timeout=collective_timeout,
                cpus_per_rank=cpus_per_rank,
                recover=recover,
                collectives=collectives,
                ranks_per_gpu=ranks_per_gpu,
                env={"TORCHELASTIC_RESTART_COUNT": str(restarts), "TORCHELASTIC_MAX_RESTARTS": str(max_restarts)},
                on_report=lambda report: print(f"[rank {report.rank}] {as_line(report)}", flush=True),
            ) as world:
                try:
                    return _wait(world, world.submit(run_script, target, module, args or []))
                except bdb.BdbQuit:
                    raise typer.Exit(1) from None
                except (RankError, RankDied, RankTimeout, CollectiveMismatch) as error:
                    told = str(error).partition("\nworld.restart()")[0]
                    exited = isinstance(error.__cause__, SystemExit)
                    print(f"raypar: {told.splitlines()[0] if exited else told}", file=sys.stderr)
                    if restarts == max_restarts:
                        raise typer.Exit(_exit_status(error)) from None
                signal.signal(signal.SIGTERM, _exit_on_sigterm)
            print(f"raypar: starting {target} again ({restarts + 1} of {max_restarts}).", file=sys.stderr)


def _exit_on_sigterm(number: int, frame: object) -> None:
    sys.exit(128 + number)


def _wait(world: "World", running: "Future") -> None:
    """Pass SIGTERM on to the ranks, and give them as long as torchrun does."""

    def on_sigterm(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Terminated

    try:
        with contextlib.suppress(_Terminated):
            signal.signal(signal.SIGTERM, on_sigterm)
            try:
                running.result()
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            return
        world._session.client.terminate()
        if not wait_until(running.done, TERMINATION_SECONDS, longest_pause=0.05):
            print(f"raypar: the script has not ended {TERMINATION_SECONDS} s after SIGTERM.", file=sys.stderr)
        elif error := running.exception():
            print(f"raypar: after SIGTERM: {headline(error)}", file=sys.stderr)
        raise typer.Exit(128 + signal.SIGTERM)
    finally:
        running.cancel()


def _exit_status(error: RayparError) -> int:
    """Return the status that a shell would give for the failed rank."""
    if isinstance(error, RankError):
        code = error.__cause__.code if isinstance(error.__cause__, SystemExit) else 1
        return code % 256 or 1 if isinstance(code, int) else 1
    if not isinstance(error, RankDied):
        return 1
    if status := re.search(r"exited with status (\d+)", error.reason):
        return int(status[1]) or 1
    return next((128 + getattr(signal, name) for words, name in SIGNALS.items() if words in error.reason), 1)
