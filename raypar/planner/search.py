"""Listing the layouts of a number of devices, and picking one."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic
import torch

from raypar.errors import RayparError, UsageError, describe_exception
from raypar.layout.advice import divisors
from raypar.layout.fields import whole_number
from raypar.layout.model import Layout
from raypar.nn.inference.kv_cache import USABLE
from raypar.nn.models.pretrained import floating_type, read_config
from raypar.planner.memory import Row, Sizer
from raypar.planner.speed import NODE_DEVICES
from raypar.planner.workload import Workload
from raypar.util.extras import require_extra
from raypar.util.messages import amount_of_bytes, text_table

MOST_MEASURED = 3
MOST_SHOWN = 12
MOST_TP = 32
MOST_WIDTH = 16
LEAST_MEMORY = 1 << 20
SAVINGS = "fully_shard", "checkpointing", "sequence_parallel", "offload"  # The options that save memory.


@dataclass(frozen=True)
class Plan:
    """What `raypar.plan` returns. It prints as a table.

    `rows` has a `Row` for each layout, the best first. `layout` is the pick, or None if nothing fits. Then `remedies`
    lists the sets of further options with which something would.
    """

    rows: Sequence[Row]
    layout: Layout | None
    remedies: Sequence[tuple[str, ...]]
    _title: str
    _workload: Workload

    def __repr__(self) -> str:
        return self._text(MOST_SHOWN)

    def _text(self, most_rows: int) -> str:
        train = self._workload.train
        sizes = ["weights", *(["gradients", "optimizer"] if train else ["cache"]), "activations", "total"]
        sizes += ["snapshots"] * train
        largest = max(row.total for row in self.rows[:most_rows])
        unit, name = (2**30, "GiB") if largest > 2 * 2**30 else (2**20, "MiB")
        rows = []
        for row in self.rows[:most_rows]:
            amounts = [f"{getattr(row, heading) / unit:,.1f}" for heading in sizes]
            rows.append([str(row.layout), str(row.rank), *amounts, amount_of_bytes(row.sent), _verdict(row)])
        table = text_table(["layout", "rank", *sizes, "sent", ""], rows)
        more = [f"... and {len(self.rows) - most_rows} more"] * (len(self.rows) > most_rows)
        legend = f"In {name}, on the fullest rank. Its total must fit in {USABLE:.0%} of the memory."
        legend += " Snapshots lie in the host's." * train
        if not all(row.snapshots_fit for row in self.rows[:most_rows] if row.fits):
            host = amount_of_bytes(self._workload.host_memory)
            legend += f"\nWhere they do not fit on nodes with {host}, a stateful trainer is refused. Use more nodes."
        return "\n".join([self._title, table, *more, legend, self._advice()])

    def _advice(self) -> str:
        if self.layout is not None:
            return f'raypar.launch("{self.layout}")'
        if not self.remedies:
            return "No layout fits. Try more devices, or fewer tokens."
        return f"No layout fits. One would with {'; or with '.join(map(' and '.join, self.remedies))}."


def plan(
    model: str | os.PathLike[str],
    *,
    devices: int,
    memory: int | str,
    host_memory: int | str = "1TB",
    tokens: int = 2048,
    batch: int | None = None,
    train: bool = False,
    checkpointing: bool = False,
    fully_shard: bool = False,
    offload: bool = False,
    sequence_parallel: bool = False,
    dtype: torch.dtype | str | None = None,
    measure: bool | Mapping[str, Any] = False,
) -> Plan:
    """List the layouts of `devices` ranks with what each needs for a model, and pick one. It needs no cluster.

    Args:
        model: A name on the Hugging Face hub, a folder, or a `config.json`. Only the config is read.
        devices: The number of ranks.
        memory: That of each, in bytes or as "80GiB".
        host_memory: That of a node, which has up to 8 of the devices. A stateful trainer's snapshots lie there.
        tokens: The length of a sequence.
        batch: The sequences in a training step, or that are generated at once. By default, one for each device.
        train: Plan for `nn.pipeline` and `nn.optimizer` with AdamW, with one sequence in a microbatch. Otherwise
            it is for `nn.Engine`.
        checkpointing: The model has `gradient_checkpointing_enable()`.
        fully_shard: As for `nn.from_pretrained`.
        offload: Likewise.
        sequence_parallel: Likewise.
        dtype: That of the weights. By default, the config's.
        measure: Time the best three on the cluster, with random weights, and pick the fastest. A dict has options for
            `launch`.
    """
    require_extra("models")
    Layout(dp=whole_number("devices", devices))
    options = {
        "checkpointing": checkpointing,
        "fully_shard": fully_shard,
        "offload": offload,
        "sequence_parallel": sequence_parallel,
    }
    if not train and (chosen := [name for name, is_on in options.items() if is_on]):
        raise UsageError(
            f"{chosen[0].capitalize()} is planned for only in training. Plan for that too, or leave it out."
        )
    tokens = whole_number("tokens", tokens, least=2)
    batch = devices if batch is None else whole_number("batch", batch)
    memory = _bytes(memory)
    name = os.fspath(model)
    with _explained(f"Cannot read the config of {name}"):
        config, _ = read_config(name, {}, {})
    kind = floating_type(config.dtype or torch.float32 if dtype in (None, "auto") else dtype)
    workload = Workload(config, kind, tokens, batch, memory, _bytes(host_memory), train, **options)
    with (
        _explained(f"Cannot build the model of {name}'s config, and run it on token ids"),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([]),
        torch.inference_mode(False),
    ):
        sizers = _Sizers(workload)
        rows: list[Row] = []
        for _, layouts in itertools.groupby(sorted(sizers.layouts(devices), key=_width), _width):
            rows += sizers.rows(layouts, workload)
            if any(row.fits for row in rows):
                break
        remedies = _remedies(sizers, workload, devices) if train and not any(row.fits for row in rows) else []
    if not rows:
        raise UsageError(
            f"No layout of {devices} ranks suits this model and a batch of {batch}. Use fewer, or a larger batch."
        )
    rows.sort(
        key=lambda row: (
            not row.fits,
            row.fits and not row.snapshots_fit,
            row._guessed_seconds if row.fits else row.total,
        )
    )
    pick = rows[0].layout if rows[0].fits else None
    if measure is not False:
        from raypar.planner.benchmark import measured

        timed = measured(rows[:MOST_MEASURED], workload, {} if measure is True else dict(measure))
        rows[:MOST_MEASURED] = sorted(timed, key=lambda row: row.seconds or math.inf)
        pick = rows[0].layout if rows[0].seconds else None
    return Plan(rows, pick, remedies, _title(name, sizers.whole.parameters, devices, workload), workload)


class _Sizers:
    """Keeps one `Sizer` for each tp, since sharding a model takes time."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.whole = Sizer(workload, 1)
        self._by_tp: dict[tuple[int, bool], Sizer | None] = {(1, False): self.whole}  # And by sequence_parallel.

    def layouts(self, devices: int) -> Iterator[Layout]:
        """Yield the layouts of so many devices that can hold the model."""
        factors = divisors(devices)
        for tp, cp, pp in itertools.product(factors[:MOST_TP], factors[:MOST_WIDTH], factors):
            dp, rest = divmod(devices, tp * cp * pp)
            if not rest and dp <= self._workload.batch and tp <= MOST_TP:
                layouts = (Layout(tp=tp, cp=cp, dp=dp, pp=pp, ep=ep) for ep in divisors(dp))
                yield from (
                    layout for layout in layouts if _width(layout) <= MOST_WIDTH and self.whole.can_hold(layout)
                )

    def rows(self, layouts: Iterable[Layout], workload: Workload) -> Iterator[Row]:
        return (sizer.under(workload).row(layout) for layout in layouts if (sizer := self._sizer(layout.tp, workload)))

    def _sizer(self, tp: int, workload: Workload) -> Sizer | None:
        """Return the sizer for this tp, or None if the model cannot be sharded so."""
        if (key := (tp, workload.sequence_parallel and tp > 1)) not in self._by_tp:
            self._by_tp[key] = None
            with contextlib.suppress(UsageError):
                self._by_tp[key] = Sizer(workload, tp)
        return self._by_tp[key]


def _remedies(sizers: _Sizers, workload: Workload, devices: int) -> list[tuple[str, ...]]:
    """Return the smallest sets of further options with which a layout fits. Offloading is slow, and so comes last."""
    layouts = sorted(sizers.layouts(devices), key=_width)

    def fits(names: Iterable[str]) -> bool:
        changes: dict[str, Any] = dict.fromkeys(names, True)
        return any(row.fits for row in sizers.rows(layouts, workload._replace(**changes)))

    unused = [name for name in SAVINGS if not getattr(workload, name)]
    for names in ([name for name in unused if name != "offload"], unused):
        if names and fits(names):
            sets = (filter(fits, itertools.combinations(names, count)) for count in range(1, len(names) + 1))
            return next(filter(None, map(list, sets)))
    return []


def _width(layout: Layout) -> int:
    """Return how far a layout spreads one sequence.

    cp, and a tp group that spans nodes, send much. So they are tried only as far as nothing narrower fits.
    """
    return layout.cp * -(-layout.tp // NODE_DEVICES)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """Turn any error into a UsageError that says `what` has failed.

    transformers raises many kinds of error for a config that is wrong.
    """
    try:
        yield
    except RayparError:
        raise
    except Exception as error:
        raise UsageError(f"{what}: {' '.join(describe_exception(error).split())}") from error


def _bytes(memory: int | str) -> int:
    with contextlib.suppress(pydantic.ValidationError):
        if (size := int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(memory))) >= LEAST_MEMORY:
            return size
    raise UsageError(f"Give the memory with its unit, as in '80GiB', not {memory!r}.")


def _title(name: str, parameters: int, devices: int, workload: Workload) -> str:
    count = f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.1f}M"
    return (
        f"{name}: {count} parameters in {str(workload.dtype).removeprefix('torch.')}, on {devices} × "
        f"{amount_of_bytes(workload.memory)}, {'training on' if workload.train else 'generating'} "
        f"{workload.batch:,} × {workload.tokens:,} tokens"
    )


def _verdict(row: Row) -> str:
    if row.seconds is not None:
        return f"{row.seconds:.3g} s"
    return row.problem or (
        "too large" if not row.fits else "fits" if row.snapshots_fit else "fits, but not its snapshots"
    )
