"""How ranks find each other without Ray, and how one's crash ends the others."""

from __future__ import annotations

import atexit
import contextlib
import errno
import ipaddress
import os
import secrets
import socket
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from raypar.comm.records import digest
from raypar.comm.store import open_store
from raypar.errors import RankTimeout, UsageError
from raypar.ipc import sockets
from raypar.ipc.polling import wait_until
from raypar.rank.launchers import LauncherInfo

LINGER_SECONDS = 10.0
_HELLO_BYTES = 16 + 4


class Rendezvous:
    """The store that a job's processes share. It outlives their process groups."""

    def __init__(self, launch: LauncherInfo, timeout: float) -> None:
        self.launch = launch
        self._pid = os.getpid()
        self._note: Path | None = None
        self._lifelines: list[socket.socket] = []
        self._leaving = False
        self._changed = threading.Condition()
        served = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and launch.size > 1
        listener = None
        if launch.size > 1 and launch.address:
            self.address = launch.address if served else _reachable(*launch.address, launch.one_node)
        elif not launch.one_node:
            raise UsageError(
                f"{launch.launcher} does not say where rank 0 is. Set MASTER_ADDR to its host on every rank, "
                "as in `mpirun -x MASTER_ADDR=$(hostname) ...`."
            )
        elif launch.rank == 0:
            listener = sockets.listen("127.0.0.1")
            self.address = listener.getsockname()[:2]
            if launch.size > 1:
                self._leave_note()
        else:
            self.address = self._read_note(timeout)
        if launch.rank == 0 and listener is None and not served:
            store = _serve_shared_store(*self.address, timeout)
        else:
            store = open_store(*self.address, listener, timeout)
        self.store = dist.PrefixStore(f"raypar/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        if launch.size > 1 and not served:  # Torchrun ends the job by itself.
            self._watch_peers()
        atexit.register(self._leave)

    def _note_path(self) -> Path:
        """The file in which rank 0 leaves its port. Its name is the same for all children of one launcher."""
        parents = psutil.Process().parents()
        starter = next(
            (parent for parent in parents if parent.name().startswith(("hydra", "mpi", "orte", "prte", "slurmstep"))),
            parents[0],
        )
        folder = Path(tempfile.gettempdir(), f"raypar-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise UsageError(f"{folder} belongs to another user. Set MASTER_PORT, or another TMPDIR.")
        return folder / f"{digest(f'{self.launch.job} {starter.pid} {starter.create_time():.0f}'):x}"

    def _leave_note(self) -> None:
        self._note = self._note_path()
        draft = self._note.with_suffix(".draft")
        draft.write_text(f"{self._pid} {self.address[1]}")
        draft.replace(self._note)

    def _read_note(self, timeout: float) -> tuple[str, int]:
        """Wait for rank 0's file, and return the store's address."""
        path = self._note_path()

        def port_of_rank_0() -> int | None:
            with contextlib.suppress(FileNotFoundError):
                pid, port = map(int, path.read_text().split())
                return port if psutil.pid_exists(pid) else None
            return None

        if wait_until(port_of_rank_0, timeout) and (port := port_of_rank_0()):
            return "127.0.0.1", port
        message = (
            f"Rank 0 did not call raypar.init within {timeout:g} s of rank {self.launch.rank}. Call it on every rank."
        )
        raise RankTimeout(message, rank=0, missing=[0], stacks={})

    def _watch_peers(self) -> None:
        """End this process if another rank crashes.

        Each rank keeps a socket to rank 0. One that closes without a farewell is a crash.
        """
        if self.launch.rank > 0:
            note = self.store.get("lifeline")
            peer = sockets.dial(
                sockets.Address("", self.address[0], int(note[16:]), ""), "", note[:16] + self.launch.rank.to_bytes(4)
            )
            self._lifelines.append(peer)
            sockets.background(self._watch, peer, 0)
            return
        listener = sockets.listen(self.address[0])
        # It only tells this job's ranks from a stray connection, such as a port scan.
        greeting = secrets.token_bytes(16)
        self.store.set("lifeline", greeting + str(listener.getsockname()[1]).encode())  # type: ignore[arg-type]

        def admit(peer: socket.socket) -> None:
            with contextlib.suppress(OSError), peer:
                hello = sockets.read(peer, _HELLO_BYTES)
                if hello[:16] == greeting:
                    with self._changed:
                        self._lifelines.append(peer)
                    self._watch(peer, int.from_bytes(hello[16:]))

        def accept() -> None:
            while True:
                sockets.background(admit, listener.accept()[0])

        sockets.background(accept)

    def _watch(self, peer: socket.socket, rank: int) -> None:
        """Wait until a peer's socket closes, and exit unless it has said farewell."""
        farewell = b""
        with contextlib.suppress(OSError):
            farewell = peer.recv(1)
        with self._changed:
            self._lifelines.remove(peer)
            self._changed.notify_all()
        if not farewell and not self._leaving:
            time.sleep(2)  # So that the launcher reports that rank's status, and not this one's.
            os.write(2, f"raypar: rank {rank} ended abnormally, so rank {self.launch.rank} ends too.\n".encode())
            os._exit(1)

    def _leave(self) -> None:
        """At exit, destroy the groups and say farewell to the peers."""
        if os.getpid() != self._pid:
            return
        self._leaving = True
        if not hasattr(sys, "last_value"):  # After an uncaught error, NCCL's shutdown would wait for the peers.
            if dist.is_initialized():
                dist.destroy_process_group()
            with self._changed:
                for peer in self._lifelines:
                    with contextlib.suppress(OSError):
                        peer.sendall(b".")
                if self.launch.rank == 0:  # The others may still need its store.
                    self._changed.wait_for(lambda: not self._lifelines, LINGER_SECONDS)
        if self._note is not None:
            self._note.unlink(missing_ok=True)


def _reachable(host: str, port: int, is_one_node: bool) -> tuple[str, int]:
    """The one address that rank 0 listens on. On its own node, its name may stand for loopback, as on Debian."""
    if is_one_node:
        return "127.0.0.1", port
    address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
    if not ipaddress.ip_address(address).is_loopback or host in (address, "localhost"):
        return address, port
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    found = [
        address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and (name == chosen if chosen else not address.address.startswith("127."))
    ]
    if len(found) != 1:
        raise UsageError(
            f"On this node {host} stands for loopback, which other nodes cannot reach. Set MASTER_ADDR to the address "
            f"that they do reach it by{f': one of {found}' if found else ''}."
        )
    return found[0], port


def _serve_shared_store(host: str, port: int, timeout: float) -> dist.Store:
    """As torch's own env:// does, but on one address. A store of the program's on that port is the same server."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        descriptor = socket.create_server((host, port), family=family, backlog=4096).detach()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise UsageError(
                f"Rank 0 cannot listen on {host}:{port}: {error.strerror}. Set MASTER_ADDR to its own node's address."
            ) from None
        descriptor = None
    wait = timedelta(seconds=timeout)
    return dist.TCPStore(host, port, None, True, wait, False, multi_tenant=True, master_listen_fd=descriptor)
