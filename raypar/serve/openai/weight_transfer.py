"""The ranks' side of an update of weights: a trainer's blocks go into the store, and a replica's come out of it."""

from __future__ import annotations

from typing import Any

from raypar.llm.engine_worker import model_of
from raypar.protocol.refs import Actor
from raypar.rank.marks import readonly, stateful
from raypar.rank.state import current
from raypar.rpc import actors
from raypar.serve.openai.model_worker import ModelWorker
from raypar.serve.openai.weight_store import WeightChunk, WeightRelease, WeightStore

CHUNK_SECONDS = 300.0
Forms = dict[str, tuple[tuple[int, ...], str]]


@readonly
def offer(trainer: Any, attribute: str, store: Actor[WeightStore]) -> tuple[Forms, list[WeightChunk]]:
    """Put this rank's share of the weights in the store. Returns the shapes and types of all tensors, and the new chunks."""
    from raypar.ipc.tensors import flat_bytes
    from raypar.nn.checks.replicas import agree
    from raypar.nn.models import adapter_files
    from raypar.nn.models.lora import is_peft
    from raypar.nn.shards.info import rank_of
    from raypar.nn.weights.catalog import Catalog
    from raypar.nn.weights.dcp_files import own_chunks
    from raypar.nn.weights.divergence import require_finite
    from raypar.nn.weights.state import MODEL, ModelState

    model = model_of(trainer, attribute)
    me = rank_of(model)
    held = (
        {MODEL + name: shard for name, shard in adapter_files.merged(model).items()}
        if is_peft(model)
        else ModelState(model).held
    )
    require_finite(held, "the weights that are being served", me)
    catalog = Catalog(agree(held, me).held, me.group(), owned=True)
    chunks = []
    for key, (offsets, data) in own_chunks(catalog, me.rank):
        keeping = actors.call(store, WeightStore.keep, flat_bytes(data.cpu()).numpy())
        (kept,) = actors.get(keeping, CHUNK_SECONDS)
        chunks.append(
            WeightChunk(key, tuple((at, at + size) for at, size in zip(offsets, data.shape, strict=True)), kept)
        )
    return {key: (shape, str(dtype).removeprefix("torch.")) for key, (shape, dtype) in catalog.forms.items()}, chunks


@readonly
def require_fit_of(worker: ModelWorker, forms: Forms) -> tuple[str, str | None]:
    """Raise unless a replica can take such weights. Returns the name and the revision of its model."""
    import torch

    from raypar.nn.collectives import mappings
    from raypar.nn.weights.state import ModelState, TensorMeta, require_fit

    state = ModelState(worker.model)
    why = state.mismatch({key: TensorMeta(shape, getattr(torch, dtype)) for key, (shape, dtype) in forms.items()}, {})
    require_fit("The trainer's model", forms, mappings.all_objects((why, list(state.held)), current().group()))
    return worker.source


@stateful(every=1)
class UpdatedWeights:
    """Holds a worker's model as state, from the first update on.

    Until then the worker's constructor can read the weights again, so no snapshot has them.
    """

    def __init__(self, worker: ModelWorker) -> None:
        self.model = worker.model
        self.version = worker.version
        self._source = worker.source

    def receive(self, release: WeightRelease) -> None:
        """Load a release, unless the application has since been given another model, or this world a later release."""
        from raypar.ipc.tensors import filled
        from raypar.nn.weights.catalog import boxes_of, overlap, view_of
        from raypar.nn.weights.state import ModelState

        if release.model != self._source or release.number <= self.version.number:
            return
        wanted = boxes_of(ModelState(self.model).held, owned=False)
        for key, box, data in release.chunks:
            if commons := [shared_box for own in wanted.get(key, ()) if (shared_box := overlap(own, box)) is not None]:
                stored = actors.get(data, CHUNK_SECONDS)
                tensor = filled(stored, release.forms[key][1], [stop - start for start, stop in box])
                for common in commons:
                    view_of(wanted[key], common).copy_(view_of({box: tensor}, common))
        self.version.name = release.version
        self.version.number = release.number
