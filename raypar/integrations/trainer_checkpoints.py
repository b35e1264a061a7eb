"""A Trainer's checkpoints, which open under any layout, in a folder or at a URL.

`checkpoint-N` has what it has under transformers, but for the optimizer, the scheduler and the generators, which are in
a checkpoint of `nn.save`'s within it. `trainer_state.json` is written last, so a folder without it does not count.
For a URL the Trainer has a local folder for its small files, which are uploaded.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from raypar import nn
from raypar.errors import CheckpointError, UsageError
from raypar.nn.collectives import mappings
from raypar.nn.models.lora import is_peft
from raypar.nn.rng import generators
from raypar.rank.context import Rank
from raypar.storage.folders import names_in, remove_tree, staged, upload
from raypar.storage.paths import AnyPath, RemotePath, path_of

if TYPE_CHECKING:
    from transformers import Trainer as Base
else:
    Base = object

STATE = "trainer_state.json"
SHARDS = "save-raypar"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


class TrainerCheckpoints(Base):  # type: ignore[misc]
    """The part of `TrainerMixin` that saves and resumes."""

    _me: Rank
    _output: AnyPath  # The user's `output_dir`. For a URL, `args.output_dir` is a temporary folder.
    _given_args: Any
    _resumed: AnyPath

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """With `resume_from_checkpoint=True` it goes on from the last whole checkpoint, or starts if there is none."""
        found = self._checkpoint_to_resume(resume_from_checkpoint) if resume_from_checkpoint else None
        with contextlib.ExitStack() as stack:
            result = super().train(found and str(stack.enter_context(self._state_of(found))), *args, **kwargs)
        if isinstance(self._output, RemotePath) and self.state.best_model_checkpoint:
            self.state.best_model_checkpoint = str(self._stored(self.state.best_model_checkpoint))
        self._upload()
        return result

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """Export the whole model, or its adapter, with the tokenizer. Call it on every rank."""
        nn.export(folder := self._stored(output_dir or self.args.output_dir), self.model)
        if self._me.rank == 0:
            with staged(folder) as local:
                if (processor := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
                    processor.save_pretrained(local)
                torch.save(self._given_args, local / "training_args.bin")
        self._upload()
        dist.barrier(self._me.host_group())
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def save_metrics(self, *args: Any, **kwargs: Any) -> None:
        super().save_metrics(*args, **kwargs)
        self._upload()

    def save_state(self) -> None:
        super().save_state()
        self._upload()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        local = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        folder = self._stored(local)
        local.mkdir(parents=True, exist_ok=True)
        if self._me.rank == 0:
            (folder / STATE).unlink(missing_ok=True)  # An earlier run's would vouch for half of this one's files.
        super()._save_checkpoint(model, trial)
        if self._me.rank == 0 and isinstance(folder, RemotePath):
            upload(local / STATE, folder / STATE)
            self._remove_old_checkpoints()
        dist.barrier(self._me.host_group())

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"scheduler": self.lr_scheduler.state_dict(), "rows": self.get_total_train_batch_size(self.args)}
        nn.save(
            self._stored(output_dir) / SHARDS, self.model, self.optimizer, extra=extra, frozen=not is_peft(self.model)
        )

    def _save_rng_state(self, output_dir: str) -> None:
        """`nn.save` has stored the generators."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights are read later, with the optimizer's state."""

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if not (self._resumed / SHARDS).exists():
            raise CheckpointError(
                f"{self._resumed} has no optimizer state of raypar's: it was written with save_only_model, or by another "
                "trainer. To go on from its weights alone, load the model from it, and leave resume_from_checkpoint out."
            )
        saved = nn.checkpoints(self._resumed / SHARDS)[-1].extra["rows"]
        if saved != (rows := self.get_total_train_batch_size(self.args)) and not self.args.ignore_data_skip:
            raise UsageError(
                f"A step of {self._resumed} took {saved} rows, and one takes {rows} now, so rows would be skipped or "
                f"repeated. Make per_device_train_batch_size x gradient_accumulation_steps x dp {saved}, or pass "
                "ignore_data_skip=True."
            )
        extra = nn.load(self._resumed / SHARDS, self.model, self.optimizer, extra_from=0)
        self.lr_scheduler.load_state_dict(extra["scheduler"])
        self._generators = generators.states(self._me)

    def _load_rng_state(self, checkpoint: str) -> None:
        generators.restore(self._me, self._generators)

    def _load_best_model(self) -> None:
        nn.load(self._stored(self.state.best_model_checkpoint), self.model)

    def _stored(self, path: Any) -> AnyPath:
        """Return where something belongs that the Trainer takes to be at `path`."""
        given = path_of(path)
        if (
            isinstance(self._output, RemotePath)
            and isinstance(given, Path)
            and given.is_relative_to(self.args.output_dir)
        ):
            return RemotePath(self._output.root, given.relative_to(self.args.output_dir).parts)
        return given

    def _upload(self) -> None:
        """Copy the Trainer's small files, such as TensorBoard's, to the URL."""
        if self._me.rank == 0 and isinstance(self._output, RemotePath):
            for name in names_in(local := Path(self.args.output_dir)):
                if not _CHECKPOINT.fullmatch(name):
                    upload(local / name, self._output / name)

    def _checkpoint_to_resume(self, given: Any) -> AnyPath | None:
        """Return the checkpoint that was asked for. If a kill has cut that short, it is the one before."""
        asked = None if given is True else self._stored(given)
        if asked is not None and _state_in(asked) is not None:
            return asked
        if asked is not None and not (_CHECKPOINT.fullmatch(asked.name) and asked.exists()):
            raise CheckpointError(
                f"{asked} is no Trainer's checkpoint. Give a checkpoint-N folder, or True for the last."
            )
        root = self._output if asked is None else asked.parent
        last = float("inf") if asked is None else _step_of(asked.name)
        names = (name for name in _checkpoints_in(root)[::-1] if _step_of(name) < last)
        found = next((name for name in names if _state_in(root / name) is not None), None)
        if len(set(mappings.all_objects(found, self._me.host_group()))) > 1:
            raise CheckpointError(
                f"The ranks find different checkpoints in {root}. All nodes must share it, or use a URL."
            )
        if self._me.rank == 0:
            print(f"Going on from {root / found}." if found else f"{root} has no whole checkpoint, so training starts.")
        return None if found is None else root / found

    @contextlib.contextmanager
    def _state_of(self, checkpoint: AnyPath) -> Iterator[Path]:
        """Give a local folder with the checkpoint's `trainer_state.json`, for the Trainer to read."""
        self._resumed, state = checkpoint, _state_in(checkpoint)
        if isinstance(self._output, RemotePath) and state["best_model_checkpoint"]:
            name = os.path.basename(state["best_model_checkpoint"])
            state["best_model_checkpoint"] = os.path.join(self.args.output_dir, name)
            if (self._output / name / STATE).exists():
                os.makedirs(state["best_model_checkpoint"], exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="raypar-") as local:
            Path(local, STATE).write_text(json.dumps(state))
            yield Path(local)

    def _remove_old_checkpoints(self) -> None:
        """Keep `save_total_limit` checkpoints at the URL, with this one and the best among them."""
        if limit := self.args.save_total_limit:
            step = self.state.global_step
            kept = {f"checkpoint-{step}", os.path.basename(self.state.best_model_checkpoint or f"checkpoint-{step}")}
            others = [name for name in _checkpoints_in(self._output) if name not in kept and _step_of(name) < step]
            for name in others[::-1][max(0, limit - len(kept)) :]:
                (self._output / name / STATE).unlink(missing_ok=True)
                remove_tree(self._output / name)


def _checkpoints_in(root: AnyPath) -> list[str]:
    return sorted(filter(_CHECKPOINT.fullmatch, names_in(root)), key=_step_of)


def _step_of(name: str) -> int:
    return int(name.rpartition("-")[2])


def _state_in(checkpoint: AnyPath) -> Any:
    """Read a checkpoint's `trainer_state.json`, or return None if that was not written to its end."""
    try:
        return json.loads((checkpoint / STATE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
