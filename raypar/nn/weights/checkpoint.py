"""Saving under one layout, and loading under any."""

from __future__ import annotations

import contextlib
import pickle
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from raypar.errors import CheckpointError, UsageError
from raypar.layout.model import Layout
from raypar.nn.checks import replicas
from raypar.nn.collectives import mappings, plain_data
from raypar.nn.collectives.value_digest import digest_of
from raypar.nn.rng import generators
from raypar.nn.shards.info import rank_of
from raypar.nn.weights import export, manifest
from raypar.nn.weights.divergence import require_finite
from raypar.nn.weights.extra import owner_for, owners_of
from raypar.nn.weights.kept_saves import SavedCheckpoint, chosen_save, read_small
from raypar.nn.weights.manifest import REST, own_file
from raypar.nn.weights.saver import EarlierSaving, Saving, finish_earlier
from raypar.nn.weights.state import MODEL, ModelState, require_fit
from raypar.rank import torn
from raypar.rank.context import Rank
from raypar.storage.paths import AnyPath, PathOrUrl, path_of


class _SaveIntent(NamedTuple):
    """What each rank tells the others before anything is written."""

    problem: str
    save: str  # Rank 0's is the name of the new save.
    generators: Mapping[str, int] = {}  # The checksums of their states.
    extra: int | None = None  # Its digest, unless it is None.


def save(
    path: PathOrUrl,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    keep: int | None = None,
    frozen: bool = True,
    first_replica: bool = False,
    wait: bool = True,
) -> Saving | None:
    """Write a checkpoint into a folder that all nodes share, or to a URL such as s3://bucket/run. Call it on every rank.

    Earlier saves stay whole until the new one is; weights that are not finite never replace them. Then the last `keep`
    stay: by default as many as before, and at first one. `extra` is plain data, such as the step and a scheduler's
    `state_dict()`, which `load` returns. `frozen=False` leaves out the weights that are not trained, such as LoRA's base.
    Weights that differ between replicas are an error, unless `first_replica` says to store the first one's.

    With `wait=False` it returns once the tensors are copied, and a thread writes them. Calling `result()` on what it
    returns, on every rank, waits for that and raises what failed. So do the next `save` or `load`, and closing
    the world. In the replay of a stateful object's call it does nothing.
    """
    from raypar.nn.weights import dcp_files

    if keep is not None and (type(keep) is not int or keep < 1):
        raise UsageError(f"keep must be a whole number above 0, not {keep!r}.")
    state = ModelState(model, optimizer, frozen)
    me = rank_of(model)
    folder = path_of(path)
    if me.replaying:
        return None if wait else EarlierSaving(folder.absolute(), "")
    finish_earlier(me)
    random_states = generators.states(me)
    prepared, settings, extra_states = _prepare(folder, state, me, extra, random_states)
    told: list[_SaveIntent] = mappings.all_objects(prepared, me.group())
    if problems := [f"{intent.problem} (Found on rank {rank}.)" for rank, intent in enumerate(told) if intent.problem]:
        raise UsageError(f"Nothing was saved. {problems[0]}")
    replaces = me.rank == 0 and (folder / manifest.NAME).exists()
    require_finite(state.held, f"the checkpoint in {folder}" if replaces else None, me)
    owners = owners_of([intent.extra for intent in told])
    agreed = replicas.agree(state.held, me, first_replica)
    own = {
        "generators": random_states,
        "extra_states": extra_states,
        "buffers": state.buffers(agreed.differing_buffers),
        "extra": extra if me.rank in owners and me.rank else None,
    }
    rest = {  # What holds under any layout.
        "optimizer": mappings.merged(settings, me.group()),
        "extra": extra,
        "extra_owners": owners,
        "frozen": frozen,
        "extra_states": mappings.merged(extra_states, me.group()),
        "generators": _common(random_states, told),
    }
    small = {own_file(me.rank): own} | ({REST: rest} if me.rank == 0 else {})
    listed = manifest.Manifest(layout=str(me.layout), save=told[0].save, files={}, time=time.time(), keep=keep)
    with contextlib.ExitStack() as lock:
        lock.enter_context(manifest.writing(folder / listed.save))
        writing = dcp_files.DcpWriter(folder / listed.save, agreed.held, me.group())
        saving = Saving(folder, listed, writing, {file: plain_data.dumps(value) for file, value in small.items()}, me)
        if wait:
            saving._run()
            return None
        saving._start(lock)
        return saving


def load(
    path: PathOrUrl,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    which: int | SavedCheckpoint = -1,
    missing_ok: bool = False,
    extra_from: int | None = None,
) -> Any:
    """Read a checkpoint that was saved under any layout, and return its `extra`. Call it on every rank.

    It also restores the random generators, and reads the weights that `export` wrote. One that is damaged, partial or
    of another model is a `CheckpointError`, before anything is changed.

    `which` is one of `checkpoints(path)`, or its index there. With `missing_ok`, it returns None and changes nothing where
    no save has finished yet.

    Where `extra` differed between ranks, each gets its own, so the axes along which it differed must keep their sizes.
    With `extra_from`, all get that rank's.
    """
    journal = rank_of(model).process.journal
    journal.has_read = True
    if journal.known:
        extra = pickle.loads(journal.known.pop(0))
    else:
        extra = _load(path_of(path), model, optimizer, which, missing_ok, extra_from, journal.known is not None)
    if journal.extras is not None:
        journal.extras.append(pickle.dumps(extra))
    return extra


def _load(
    folder: AnyPath,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    which: int | SavedCheckpoint,
    missing_ok: bool,
    extra_from: int | None,
    only_extra: bool,
) -> Any:
    """Load a checkpoint or an export, and return its `extra`.

    `only_extra` is for a constructor that runs again, and finds a checkpoint that was not there at first.
    """
    from raypar.nn.weights import dcp_files

    state = ModelState(model, optimizer)
    me = rank_of(model)
    if not me.replaying:
        finish_earlier(me)
    has_manifest = (folder / manifest.NAME).exists()
    if not has_manifest and export.is_export(folder):
        return None if only_extra else export.load(folder, model, state)
    listed = chosen_save(folder, which) if has_manifest or not missing_ok or folder.is_file() else None
    _require_one_save(folder, listed.save if listed else None, me)
    if listed is None:
        return None
    save = folder / listed.save
    if only_extra:
        return read_small(save / REST)["extra"]
    has_own = listed.version > 1 and listed.layout == str(me.layout)
    _require_whole(folder, listed, [REST, dcp_files.METADATA, *([own_file(me.rank)] if has_own else ())], me)
    reader = dcp_files.DcpReader(save)
    rest = read_small(save / REST)
    state = state if rest.get("frozen", True) else ModelState(model, optimizer, frozen=False)
    own = read_small(save / own_file(me.rank)) if has_own else {}
    owners = rest.get("extra_owners")
    owner = owners and owner_for(me, owners, Layout.parse(listed.layout), extra_from)
    extra = read_small(save / own_file(owner))["extra"] if owner else rest["extra"]
    extra_states = {**rest.get("extra_states", {}), **own.get("extra_states", {})}
    why = state.mismatch(reader.forms, rest["optimizer"])
    if listed.version > 1:  # Format 1 has no extra states.
        why = why or state.extra_mismatch(extra_states)
    stored = [*reader.forms, *(MODEL + name for name in rest.get("extra_states", ()))]
    require_fit(f"The checkpoint {folder}", stored, mappings.all_objects((why, state.keys()), me.group()))
    state.expect(reader.forms)
    with torn.updating(model.parameters(), "nn.load"):
        reader.fill(state.held)
        with state.across_types(reader.forms) as wanted:
            reader.fill(wanted)
        state.adopt(rest["optimizer"])
    state.set_buffers(own.get("buffers", {}))
    state.set_extra_states(extra_states)
    if own.get("generators"):
        generators.restore(me, own["generators"])
    elif common := rest.get("generators"):
        generators.carry(me, common, saved := Layout.parse(listed.layout), saved.coords(0), {})
    return extra


def _prepare(
    folder: AnyPath, state: ModelState, me: Rank, extra: Any, random_states: Mapping[str, Any]
) -> tuple[_SaveIntent, dict[str, Any], dict[str, Any]]:
    """Check that this rank's state can be stored. Returns what it tells the others, the optimizer's settings and the
    extra states.

    A refusal is told, and not raised, so that all ranks raise it together.
    """
    save = manifest.new_save()
    try:
        state.require_complete()
        settings = state.describe()
        extra_states = state.extra_states()
        plain_data.require_storable("The optimizer", settings)
        plain_data.require_storable("The model's state_dict()", extra_states)
        plain_data.require_storable("extra", extra)
        if me.rank == 0:
            manifest.make_room(folder, save)
    except UsageError as error:
        return _SaveIntent(str(error), ""), {}, {}
    sums = {name: zlib.crc32(plain_data.dumps(random_state)) for name, random_state in random_states.items()}
    return (
        _SaveIntent("", save, sums, None if extra is None else digest_of(extra)),
        settings,
        extra_states,
    )


def _common(random_states: Mapping[str, Any], told: Sequence[_SaveIntent]) -> dict[str, Any]:
    """The generators that all ranks have in one state."""
    return {
        name: own for name, own in random_states.items() if len({intent.generators.get(name) for intent in told}) == 1
    }


def _require_one_save(folder: AnyPath, save: str | None, me: Rank) -> None:
    """Raise on all ranks unless they have found the same save, or all none."""
    found = mappings.all_objects(save, me.group())
    if others := [rank for rank, theirs in enumerate(found) if theirs != found[0]]:
        raise CheckpointError(
            f"Rank 0 finds {found[0] or 'no checkpoint'} in {folder}, but rank {others[0]} {found[others[0]] or 'none'}. "
            "All nodes must share that folder, and nothing else may save there meanwhile."
        )


def _require_whole(folder: AnyPath, listed: manifest.Manifest, needed: Sequence[str], me: Rank) -> None:
    """Raise on all ranks if a file is missing or has changed. The ranks share the reading."""
    own = sorted(listed.files)[me.rank :: me.world_size]
    faults = [f"{manifest.NAME} does not list {file_name}" for file_name in needed if file_name not in listed.files]
    faults += filter(None, (manifest.damage(folder / listed.save / file, listed.files[file]) for file in own))
    if faults := [fault for rank_faults in mappings.all_objects(faults, me.group()) for fault in rank_faults]:
        raise CheckpointError(f"The checkpoint {folder} is damaged: {faults[0]}. {manifest.REMEDY}")
