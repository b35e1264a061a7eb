"""Writing a save's files and committing it, at once or in a thread.

Such a thread outlives its call, and so runs no collective. Each leaves a receipt in the save's folder, and the one that
finds them all there commits the save.
"""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch.distributed as dist

from raypar.errors import CheckpointError, describe_exception
from raypar.ipc.polling import wait_until
from raypar.nn.collectives import mappings, plain_data
from raypar.nn.weights import manifest
from raypar.rank import background_save
from raypar.rank.context import Rank
from raypar.rank.cuda_sync import settle
from raypar.rank.state import current
from raypar.storage.folders import names_in, write_at_once, write_durably
from raypar.storage.paths import AnyPath

if TYPE_CHECKING:
    from raypar.nn.weights.dcp_files import DcpWriter, Written

WRITING_SECONDS = 3600.0  # For the threads of the ranks that have outlived another.

log = logging.getLogger(__name__)
_settled: deque[str] = deque(maxlen=64)  # The names of the latest saves whose outcomes have been told.
_being_written: set[str] = set()  # The saves that this process's threads are at. It outlasts a restore, as they do.


class _WrittenFiles(NamedTuple):
    """What one rank has written."""

    written: Written
    stamps: dict[str, tuple[int, int]]  # By file: its size and its CRC-32.


class Saving:
    """A checkpoint that is being written. It stays on its rank: sent elsewhere, it arrives as None."""

    def __init__(
        self, folder: AnyPath, listed: manifest.Manifest, writing: DcpWriter, small: Mapping[str, bytes], me: Rank
    ) -> None:
        self._folder = folder.absolute()
        self._save = self._folder / listed.save
        self._listed = listed
        self._writing = writing
        self._small = small
        self._me = me
        self._thread: Future[None] | None = None
        self._problem: str | None = None

    def done(self) -> bool:
        """Whether this rank has written its part."""
        return self._thread is None or self._thread.done()

    def result(self) -> None:
        """Wait until the checkpoint is whole, or raise `CheckpointError`. Call it on every rank."""
        if self._me.replaying:
            return
        if self in background_save.saves:
            finish_earlier(self._me)
        elif self._problem:
            raise CheckpointError(self._problem)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def _run(self) -> None:
        """Write and commit at once, on all ranks together."""
        receipts = mappings.all_objects(self._write(), self._me.group())
        if self._me.rank == 0:
            self._commit(receipts)
        dist.barrier(self._me.group())

    def _start(self, lock: contextlib.ExitStack) -> None:
        """Copy the tensors to the host, and write them in a thread, which takes the `lock` over."""
        self._writing.copy_to_host()
        settle(self._me.process)  # After an abort, the copies might be garbage.
        _being_written.add(self._save.name)
        lock.callback(_being_written.discard, self._save.name)
        threads = ThreadPoolExecutor(1, "raypar-save")
        self._thread = threads.submit(self._write_alone, lock.pop_all())
        threads.shutdown(wait=False)
        background_save.saves.append(self)

    def _write(self) -> bytes:
        """Write this rank's files. Returns the receipt packed, since only one rank has to read them all."""
        written = self._writing.write()
        for file, data in self._small.items():
            write_durably(self._save / file, data)
        stamps = {file: manifest.stamp(self._save / file) for file in self._small}
        sums = {file: (stamp.size, stamp.crc32) for file, stamp in stamps.items()}
        return plain_data.pack(_WrittenFiles(written, sums | {written.file: (written.size, written.crc32)}))

    def _write_alone(self, lock: contextlib.ExitStack) -> None:
        """The thread's work: write, leave a receipt in the folder, and commit if that was the last."""
        draft, receipt = (self._save / f"rank_{self._me.rank}.{ending}" for ending in ("tmp", "done"))
        try:
            with lock:
                write_at_once(receipt, self._write(), draft)
                self._commit_if_last()
        except Exception as error:  # Under torchrun, the program may end without asking.
            log.error("The save to %s failed on rank %d: %s", self._folder, self._me.rank, describe_exception(error))
            raise

    def _commit_if_last(self) -> None:
        files = [self._save / f"rank_{rank}.done" for rank in range(self._me.world_size)]
        if set(names_in(self._save)).issuperset(file.name for file in files):
            try:
                (self._save / "committing").touch(exist_ok=False)
            except FileExistsError:
                return
            self._commit([file.read_bytes() for file in files])

    def _commit(self, packed: list[bytes]) -> None:
        """Write the metadata and the manifest, from all ranks' receipts."""
        from raypar.nn.weights.dcp_files import METADATA

        receipts: list[_WrittenFiles] = [plain_data.unpack(data) for data in packed]
        self._writing.finish(receipt.written for receipt in receipts)
        stamps = {
            file: manifest.Stamp(size=size, crc32=crc32)
            for receipt in receipts
            for file, (size, crc32) in receipt.stamps.items()
        }
        stamps[METADATA] = manifest.stamp(self._save / METADATA)
        manifest.commit(self._folder, self._listed.model_copy(update={"files": stamps}))

    def _failure(self) -> str | None:
        """Wait for this rank's thread, and return why it has failed, if it has."""
        assert self._thread is not None
        while not wait([self._thread], 0.1).done:  # In steps, so that an abort can interrupt it.
            pass
        error = self._thread.exception()
        return None if error is None else f"{describe_exception(error)} (on rank {self._me.rank})"

    def _problem_alone(self) -> str | None:
        why = self._failure() or (self._uncommitted() if self._me.rank == 0 else None)
        return why and _failed(str(self._folder), why)

    def _uncommitted(self) -> str | None:
        """Once all threads have ended, commit the save if none has, or say why that cannot be.

        A network file system may have shown none of them all the receipts.
        """
        if not names_in(self._save) and (self._folder / manifest.NAME).exists():  # Another save has replaced it.
            return None
        try:
            self._commit_if_last()
        except (OSError, CheckpointError) as error:
            return describe_exception(error)
        return None if (self._save / "committing").exists() else "not all ranks wrote their parts, or share its folder"


class EarlierSaving(Saving):
    """A save that was begun before a restore. A thread of a rank that has stayed may still be writing it."""

    def __init__(self, folder: AnyPath, name: str) -> None:
        self._folder, self._save, self._me = folder, folder / name, current()
        self._thread, self._problem = None, None

    def result(self) -> None:
        if not self._me.replaying:
            finish_earlier(self._me)

    def _failure(self) -> str | None:
        has_ended = wait_until(lambda: self._save.name not in _being_written, WRITING_SECONDS)
        return None if has_ended else f"it took over {WRITING_SECONDS:g} s"

    def _uncommitted(self) -> str | None:
        """Say so if the save was never committed. Another save may have replaced it, and removed its folder."""
        has_manifest = (self._folder / manifest.NAME).exists()
        is_whole = has_manifest and (not names_in(self._save) or self._save.name in manifest.read(self._folder).saves)
        return None if is_whole else "a rank was lost while it was being written"


def unsettled() -> tuple[AnyPath, str] | None:
    """The folder and the name of the save whose outcome no call has asked for yet."""
    saving = cast(Saving, background_save.saves[0]) if background_save.saves else None
    return None if saving is None else (saving._folder, saving._save.name)


def recall(save: tuple[AnyPath, str] | None) -> None:
    """After a restore, take up a save that was being written.

    If a death has cut it short, the next call that waits for it says so.
    """
    if save is not None and not background_save.saves and save[1] not in _settled:
        background_save.saves.append(EarlierSaving(*save))


def finish_earlier(me: Rank) -> None:
    """Wait for a save that is still being written, and raise on all ranks if it failed."""
    saving = cast(Saving, background_save.saves[0]) if background_save.saves else None
    # After a failed call, only some ranks may have one.
    told = mappings.all_objects(saving and (str(saving._folder), saving._failure()), me.group())
    _settled.extend([saving._save.name] if saving else [])
    background_save.saves.clear()
    if not (started := [note for note in told if note]):
        return
    problems = [why for _, why in started if why]
    if not problems:
        is_first = saving is not None and me.rank == told.index(started[0])
        problems = list(filter(None, mappings.all_objects(is_first and saving and saving._uncommitted(), me.group())))
    problem = problems and _failed(started[0][0], problems[0])
    if saving is not None:
        saving._problem = problem or None
    if problem:
        raise CheckpointError(problem)


def _failed(folder: str, why: str) -> str:
    return f"The save to {folder} failed: {why}. The checkpoint before it is unchanged."
