"""The other ranks of a world, as what they would send rank 0. Its own groups, router and recorder are the real ones."""

import dataclasses
import functools
import math
import pickle

import torch
import torch.distributed as dist

from raypar import nn
from raypar.comm import router as routing
from raypar.comm.cuda import backend, connection, connections
from raypar.comm.epoch import RankSite
from raypar.comm.fabric import Fabric
from raypar.comm.groups import Groups
from raypar.comm.work import FinishedWork
from raypar.layout.model import Layout
from raypar.layout.shares import partition_layers, share_bounds, share_of
from raypar.nn.collectives import mappings, plain_data
from raypar.nn.models.outline import outline_of
from raypar.nn.models.stages import homes_of, stages_holding
from raypar.nn.shards.inventory import Block, inventory
from raypar.nn.training.optimizer import MASTER
from raypar.nn.training.slices import sliced_dim
from raypar.nn.weights import catalog
from raypar.nn.weights.state import MODEL, OPTIMIZER
from raypar.rank import setup, state
from raypar.rank.context import Rank
from raypar.rank.cuda_sync import guard_optimizers
from raypar.rank.process import RankProcess
from tests.scale import meter, models

SLOTS = "exp_avg", "exp_avg_sq", MASTER


class Echo:
    """A transport on which a sum is this rank's own term, and the peers' tensors are like its own."""

    native = None
    incoming = ()  # For the next all-gathers, a tensor from each rank.

    def __init__(self, size):
        self.collectives = self
        self._size = size

    def connect(self):
        pass

    def exchange(self, transfers):
        meter.events["collectives"] += len(transfers)

    def allreduce(self, tensors, opts):
        meter.events["collectives"] += 1

    broadcast = allreduce

    def _reduce_scatter_base(self, output, input, opts):
        meter.events["collectives"] += 1

    reduce_scatter_tensor_coalesced = allgather_into_tensor_coalesced = _reduce_scatter_base

    def allgather(self, outputs, inputs, opts):
        meter.events["collectives"] += 1
        with meter.paused():
            given = Echo.incoming.pop(0) if Echo.incoming else inputs * self._size
            for output, tensor in zip(outputs[0], given, strict=True):
                (output[: len(tensor)] if tensor.ndim == 1 else output).copy_(tensor)

    def _allgather_base(self, output, input, opts):
        if Echo.incoming:
            return self.allgather([list(output.view(self._size, -1))], [input], opts)
        meter.events["collectives"] += 1
        with meter.paused():
            output.view(self._size, -1).copy_(input.view(-1))

    def alltoall_base(self, output, input, rows_in, rows_out, opts):
        meter.events["collectives"] += 1
        meter.events["rounds"] += input.dtype is torch.uint8
        with meter.paused():  # Whole numbers are counts of tokens, of which each expert is to get as many.
            output.fill_(input.sum() // len(input) if input.dtype is torch.int64 else 0)


class HostEcho:
    """The same for the groups of CPU tensors."""

    def __init__(self, router):
        self._recorder = router.fabric.epoch.recorder
        self._echo = Echo(len(router.group.members))

    def collective(self, operation, record):
        operation.run(self._echo, None)
        self._recorder.close(record)
        return FinishedWork(())

    def exchange(self, messages):
        self._echo.exchange(messages)
        for message in messages:
            self._recorder.close(message.record)
        return [FinishedWork(())]


def become_rank(layout):
    device, store = setup.bind_device("cuda", 0), dist.HashStore()
    backend.NcclBackend._communicator = lambda self, store, rank, size: Echo(size)
    routing.Router._cpu_backend = lambda router: HostEcho(router)
    connection.meet = lambda *args: None
    wait = connections.NcclConnections.wait  # It polls events, which the simulated device does not count as a wait.
    connections.NcclConnections.wait = lambda *args: meter.events.update(["waits"]) or wait(*args)
    groups = Groups(device, 600, Fabric(RankSite(0, device, "127.0.0.1", b"", store, "node"), 600, "torch"))
    groups.start(store, 0, layout.world_size)
    guard_optimizers()
    torch.autograd.set_multithreading_enabled(False)
    state.set_current(Rank(RankProcess(0, range(8), 0, device, 0, groups), layout))
    return state.current()


class Holdings:
    """The boxes that each rank holds under a layout, worked out from one skeleton that has all the layers."""

    def __init__(self, name, layout: Layout):
        self.layout = layout
        model = models.skeleton(name)
        with state.acting_as(Rank(state.current().process, layout)):
            nn.tensor_parallel(model)
        outline = outline_of(model)
        homes = homes_of(outline, partition_layers(model.config.num_hidden_layers, layout.pp))
        self._stages = [{} for _ in range(layout.pp)]
        for key, held in inventory(model).items():
            for stage in stages_holding(held.names, homes, layout.pp):
                self._stages[stage][key] = held
        self.boxes = functools.cache(self._boxes)
        self._held = functools.cache(self._held_at)

    def listing(self, rank, owned, prefix=MODEL, with_optimizer=False):
        found = {prefix + key: (shape, torch.bfloat16, boxes) for key, shape, boxes in self.boxes(rank, owned, False)}
        for key, shape, boxes in self.boxes(rank, owned, True) if with_optimizer else ():
            # Copies, since a pickle is smaller if it holds one object several times.
            found |= {f"{OPTIMIZER}{key}/{slot}": _copy((shape, torch.float32, boxes)) for slot in SLOTS}
        return catalog.Listing(found)

    def keys(self, rank):
        return [MODEL + key for key in self._stages[self.layout.coords(rank).pp]]

    def _boxes(self, rank, owned, is_sliced):
        at = self.layout.coords(rank)
        held = self._held(at.pp, at.tp, at.ep, at.etp)
        if is_sliced:
            dense = self.layout.group_of(rank, "dp", "cp")
            places = {False: (len(dense), dense.index(rank)), True: (self.layout.edp, at.edp)}
            held = {key: _sliced(each, *places[each.is_expert]) for key, each in held.items()}
        return [(key, held[key].shape, tuple(boxes)) for key, boxes in catalog.boxes_of(held, owned).items()]

    def _held_at(self, pp, tp, ep, etp):
        found = {}
        for key, held in self._stages[pp].items():
            if shard := held.shard:
                experts = shard.experts and share_bounds(shard.shape[0], self.layout.ep)[ep]
                shard = dataclasses.replace(shard, index=etp if experts else tp, experts=experts)
                held = held._replace(shard=shard, tensor=shard.cut(_parameter(shard.shape)))
            found[key] = held
        return found


def _parameter(shape):
    return torch.nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


def _sliced(held, ranks, index):
    dim = sliced_dim(held.tensor.shape, ranks)
    start, length = share_of(held.tensor.size(dim), ranks, index)
    offsets = tuple(start * (each == dim) for each in range(held.tensor.ndim))
    return held._replace(tensor=held.tensor.detach().narrow(dim, start, length), within=Block(offsets, held.tensor))


def _copy(value):
    return pickle.loads(pickle.dumps(value))


def fingerprints(listing, own):
    """A peer's, which agree with rank 0's `own`."""
    other = next(iter(own.values()))
    places = (
        (key, tuple(start for start, _ in box), tuple(stop - start for start, stop in box))
        for key, (_, _, boxes) in listing.boxes.items()
        for box in boxes
    )
    return {place: (bits, list(sketch)) for place in places for bits, sketch in [own.get(place, other)]}


def volume(box):
    return 0 if box is None else math.prod(stop - start for start, stop in box)


class Gathering:
    """Stands in for `all_objects`, which it runs with the objects that `answer(own, rank)` gives for the peers."""

    def __init__(self):
        self.answer = lambda own, rank: own
        self._gather = mappings.all_objects

    def __call__(self, own, group):
        with meter.paused():
            pickles = [
                plain_data.pack(self.answer(own, rank) if rank else own) for rank in dist.get_process_group_ranks(group)
            ]
            sizes = [torch.tensor([len(each)]) for each in pickles]
            Echo.incoming = [sizes, [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in pickles]]
            del pickles
        with meter.with_values():
            return self._gather(own, group)
