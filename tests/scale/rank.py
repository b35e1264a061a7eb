"""`python -m tests.scale.rank MODEL LAYOUT OTHER_LAYOUT PHASE...`: be rank 0, and print each phase's costs as JSON."""

import asyncio
import contextlib
import functools
import io
import json
import pickle
import sys
import tempfile
import types
from pathlib import Path

import safetensors.torch
import torch
import transformers

import raypar
from raypar import nn
from raypar.cluster.placement_policy import ClusterNode
from raypar.coordinator.state.snapshot_replication import SnapshotStores
from raypar.nn.collectives import mappings, plain_data
from raypar.nn.shards.inventory import Block, inventory
from raypar.nn.weights import catalog, dcp_files, manifest, saver
from raypar.nn.weights import export as exporting
from raypar.nn.weights import reshard as transfer
from raypar.protocol.state import SnapshotPlan
from raypar.rank import state
from raypar.rank.context import Rank
from raypar.rank.marks import StatefulMark
from raypar.rpc import actors
from raypar.worker.contexts import Contexts
from raypar.worker.state import chunks, snapshots, weight_blocks
from raypar.worker.state.relayout import Baseline
from raypar.worker.state.stateful_object import RankObjects, StatefulObject
from tests.scale import meter, models, peers

TOKENS = 4096
REPEATS = {"optimizing": 7}  # The median counts.
NODE_RANKS = 8
NODE_MEMORY, HEAD_MEMORY = 800 * 10**9, 11 * 10**9  # What Ray counts of 1 TB and of 16 GB, beside its object store.
SAMPLED_RANKS = 64  # In a larger world, only so many ranks' traffic is worked out to find the busiest.


class Program:
    """Each public method is a phase. It returns what is to be measured, once it has set the peers up for that."""

    def __init__(self, name, layout, other_layout, folder):
        self._name, self._folder = name, folder
        self.parameters = models.write(name, folder)
        self._me = peers.become_rank(layout)
        self._holdings = peers.Holdings(name, layout)
        self._other_layout = other_layout
        self._gathering = mappings.all_objects = peers.Gathering()
        self.notes = {}

    def loading(self):
        def run():
            self.model = nn.from_pretrained(self._folder).train()
            self.model.gradient_checkpointing_enable()
            self.pipeline = nn.pipeline(self.model)
            self.optimizer = nn.optimizer(torch.optim.AdamW, self.model, lr=1e-5)

        return run

    def step(self):
        def run():
            self.pipeline.step({"input_ids": torch.ones(self._me.layout.pp, TOKENS, dtype=torch.int64)})
            nn.clip_grad_norm(self.model, 1.0)

        run()  # The first connects, and the first update makes the optimizer's state.
        self.optimizer.step()
        self.optimizer.zero_grad()
        return run

    def optimizing(self):
        return self.optimizer.step

    def digests(self):
        """What follows each call on a stateful object."""
        self.optimizer.zero_grad()
        trainer = types.SimpleNamespace(model=self.model, pipeline=self.pipeline, optimizer=self.optimizer)
        self._stateful = StatefulObject("trainer", trainer, StatefulMark(None, None), RankObjects(Contexts(self._me)))
        self._stateful.reread()
        return self._stateful.after_write

    def snapshot(self):
        """It raises if it cannot fit. The snapshot store's memory is left out, since writing to that takes no Python."""
        actors.call = lambda snapshot_store, method, names: dict.fromkeys(names)
        actors.get = lambda answer: answer
        chunks._opened = lambda *args: contextlib.nullcontext()
        chunks._put = lambda *args: None
        # A peer's tensors would all look like this rank's, but only its dense weights are.
        dense = {each.tensor.untyped_storage() for each in inventory(self.model).values() if not each.is_expert}
        owners = snapshots._owners
        snapshots._owners = lambda storages, *rest: owners([each for each in storages if each in dense], *rest)
        survey = self._stateful.survey()
        scope = self._stateful.scope(survey, weight_blocks.covered_by(weight_blocks.states_in(survey)))
        kept = snapshots.TrackedObject(
            self._stateful, snapshots.ConstructorInputs(b"", None, {}), Baseline(self._stateful, scope, False)
        )
        plan = SnapshotPlan(["trainer"], "node 0", None, _room(self._me.world_size), False, None)

        def run():
            part = snapshots.take({"trainer": kept}, b"", plan, self._me)
            self.notes |= {"kept": 2 * sum(part.chunks.values()), "room": plan.room}

        return run

    def save(self):
        listing = functools.partial(self._holdings.listing, with_optimizer=True)
        receipts = self._peers_write(listing)

        def answer(own, rank):
            return receipts[rank] if isinstance(own, bytes) else self._about_tensors(own, rank, listing)

        self._gathering.answer = answer
        return lambda: nn.save(self._folder / "checkpoint", self.model, self.optimizer)

    def resume(self):
        self._gathering.answer = lambda own, rank: self._about_keys(own, rank, self._holdings)
        return lambda: nn.load(self._folder / "checkpoint", self.model, self.optimizer)

    def export(self):
        safetensors.torch.save_file = lambda tensors, path, metadata: path.touch()
        exporting.as_published = lambda model, tensors: tensors  # transformers would really copy each expert.
        offers = iter([True])
        is_offer = False

        def answer(own, rank):
            nonlocal is_offer
            if isinstance(own, catalog.Listing):
                is_offer = next(offers, False) if rank == 1 else is_offer
                if not is_offer:
                    return catalog.Listing({})  # Only rank 0 wants anything.
            return self._about_tensors(own, rank, functools.partial(self._holdings.listing, prefix=""))

        self._gathering.answer = answer
        self._note_busiest(self._remote_bytes(self._whole(), 0))
        return lambda: nn.export(self._folder / "export", self.model)

    def reshard(self):
        other = peers.Holdings(self._name, self._other_layout)
        with state.acting_as(Rank(self._me.process, self._other_layout)):
            self._gathering.answer = lambda own, rank: own
            target = nn.from_pretrained(self._folder)
        holdings, sides, catalogs = None, iter([self._holdings, other]), []
        transfer.moves_of = lambda rank, *both: catalogs.extend(both) or catalog.moves_of(rank, *both)
        step = self._me.world_size // SAMPLED_RANKS | 1

        def answer(own, rank):
            nonlocal holdings
            if isinstance(own, catalog.Listing):
                holdings = next(sides) if rank == 1 else holdings
                return holdings.listing(rank, owned=holdings is self._holdings)
            if isinstance(own, int):
                return 0 if rank % step else _traffic(rank, *catalogs)
            return self._about_keys(self._about_tensors(own, rank, self._holdings.listing), rank, other)

        self._gathering.answer = answer
        wanted = ((other.boxes(rank, False, False), rank) for rank in range(self._me.world_size))
        self._note_busiest(max(self._remote_bytes(*each) for each in wanted))
        return lambda: nn.reshard(self.model, target)

    def _about_tensors(self, own, rank, listing):
        if rank == 1 and isinstance(own, catalog.Listing):
            assert listing(0, owned=True) == own, "The peers' tensors are not worked out as rank 0's are made."
        if isinstance(own, dict) and isinstance(next(iter(own), None), tuple):  # Fingerprints, by their blocks.
            return peers.fingerprints(listing(rank, owned=False), own)
        if isinstance(own, dict):  # The optimizer's settings, of which each stage's first rank sends as many.
            return own if rank in self._me.layout.group_of(0, "pp") else {}
        return listing(rank, owned=True) if isinstance(own, catalog.Listing) else own

    def _about_keys(self, own, rank, holdings):
        """Ranks tell one another why the state does not fit, and which tensors they take."""
        is_verdict = type(own) is tuple and own[0] is None
        return (None, holdings.keys(rank)) if is_verdict else own

    def _peers_write(self, listing):
        """Their files, and by rank their receipts."""
        manifest.new_save = lambda: f"save-{0:032}"
        manifest.make_room = lambda folder, save: None
        (folder := self._folder / "checkpoint" / manifest.new_save()).mkdir(parents=True)
        listings = [listing(rank, owned=True).boxes for rank in range(self._me.world_size)]
        holders = {}
        for rank, boxes in enumerate(listings):
            for place in ((key, box) for key in boxes for box in boxes[key][2]):
                holders.setdefault(place, []).append(rank)
        written = [dcp_files.Written(f"__{rank}_0.distcp", [], 0, 0) for rank in range(len(listings))]
        files = [io.BytesIO() for _ in listings]
        for (key, box), ranks in holders.items():
            rank = dcp_files._writer_of(key, ranks)
            data = torch.empty([stop - start for start, stop in box], dtype=listings[rank][key][1], device="meta")
            for offsets, chunk in dcp_files._chunks_of(Block(tuple(start for start, _ in box), data)):
                place = files[rank].tell(), files[rank].write(_outline(chunk))
                written[rank].chunks.append((key, offsets, tuple(chunk.shape), *place))
        receipts = []
        for own, file in zip(written, files, strict=True):
            (folder / own.file).write_bytes(file.getvalue())
            receipts.append(
                plain_data.pack(
                    saver._WrittenFiles(own, {own.file: tuple(manifest.stamp(folder / own.file).model_dump().values())})
                )
            )
        return receipts

    def _whole(self):
        tensors = models.skeleton(self._name).state_dict().items()
        return [(key, tensor.shape, [tuple((0, size) for size in tensor.shape)]) for key, tensor in tensors]

    def _remote_bytes(self, wanted, rank):
        """What a rank wants, and does not hold."""
        held = {key: boxes for key, _, boxes in self._holdings.boxes(rank, True, False)}
        pairs = [(box, held.get(key, ())) for key, _, boxes in wanted for box in boxes]
        return 2 * sum(
            peers.volume(box) - sum(peers.volume(catalog.overlap(box, each)) for each in own) for box, own in pairs
        )

    def _note_busiest(self, size):
        self.notes["busiest"] = size


def _room(ranks):
    """A rank's, on nodes of 8 GPUs and 1 TB beside a small head."""

    async def no_snapshot_store(node):
        pass

    of_ranks = [f"node {rank // NODE_RANKS}" for rank in range(ranks)]
    sizes = {"head": HEAD_MEMORY, **dict.fromkeys(of_ranks, NODE_MEMORY)}
    nodes = {name: ClusterNode(name, name, {"memory": size}, {}, False) for name, size in sizes.items()}
    snapshot_stores = types.SimpleNamespace(_here="head", on=no_snapshot_store)
    return asyncio.run(SnapshotStores.homes(snapshot_stores, of_ranks, nodes))[of_ranks[0]].room


def _traffic(rank, offered, wanted):
    moves = [move for move in catalog.moves_of(rank, offered, wanted) if move.source != move.target]
    return max(
        sum(2 * peers.volume(move.box) for move in moves if (move.source == rank) is sends) for sends in (True, False)
    )


def _outline(tensor):
    return pickle.dumps((tuple(tensor.shape), tensor.dtype))


def store_only_outlines():
    """A checkpoint's tensors go to the host and back as usual, but only their shapes go to the disk."""
    save, load = torch.save, torch.load

    def save_outline(value, file, **options):
        return save(value, file, **options) if isinstance(file, io.BytesIO) else file.write(_outline(value))

    def load_outline(file, **options):
        if isinstance(file, Path) or file.getvalue().startswith(b"PK"):  # What torch has written is a zip file.
            return load(file, **options)
        shape, dtype = pickle.load(file)
        tensor = torch.empty(shape, dtype=dtype)
        return tensor if tensor.nbytes >= meter.HOLLOW_BYTES else tensor.zero_()

    torch.save, torch.load = save_outline, load_outline


def main(name, layout, other_layout, *phases):
    transformers.logging.disable_progress_bar()
    store_only_outlines()
    with tempfile.TemporaryDirectory() as folder:
        with meter.with_values():
            program = Program(name, *map(raypar.Layout.parse, (layout, other_layout)), Path(folder))
        for phase in phases:
            program.notes = {"phase": phase, "parameters": program.parameters}
            runs = [meter.measure(getattr(program, phase)()) for _ in range(REPEATS.get(phase, 1))]
            costs = sorted(runs, key=lambda each: each["seconds"])[len(runs) // 2]
            print(json.dumps(program.notes | costs), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
