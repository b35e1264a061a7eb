"""Running a world's model over the rows of a Ray Data dataset."""

from __future__ import annotations

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raypar.errors import RankDied, UsageError, WorldClosed, describe_exception
from raypar.rows.columns import is_array
from raypar.util.extras import require_extra
from raypar.util.loans import Loan

ERROR = "error"
BATCHES_IN_FLIGHT = 3  # One is on the ranks while the others are read, tokenized or written.
MOST_FIRST_FAILURES = 200  # If so many rows fail before any succeeds, the fault is not theirs.
TYPE_WAIT_SECONDS = 10.0

_log = logging.getLogger(__name__)


def map_rows(
    dataset: Any,
    method: Callable[..., Any],
    column: str,
    output: str = "output",
    *,
    batch_size: int = 256,
    **options: Any,
) -> Any:
    """Return a Ray Data dataset with two more columns: what `method` makes of each row's `column`, and its `error`.

    A row that fails has a null `output`, and the reason in `error`. The others have a null there.

    Args:
        dataset: A `ray.data.Dataset`. Like its own methods, this one runs nothing until the result is used.
        method: One that takes a batch of values, and returns a result for each, such as `llm.embed` or a handle's method
            under `@raypar.split`. Or an `async` one that takes a single value, such as `llm.generate_async`, of whose
            `Answer` the text is kept. It must be safe to repeat.
        batch_size: The rows in a batch, over all dp replicas.
        options: Passed on to `method`.
    """
    require_extra("data")
    from ray import cloudpickle
    from ray.data import ActorPoolStrategy

    if not callable(method) or not isinstance(batch_size, int) or batch_size < 1:
        raise UsageError(
            "map_rows takes a dataset, a method such as llm.embed, a column's name, and a batch_size above 0."
        )
    try:
        inspect.signature(method).bind_partial(None, **options)
    except TypeError as error:
        raise UsageError(f"map_rows cannot call this method with one column and these options: {error}.") from None
    # The world takes one caller's calls at a time, so one actor makes them all. The ranks may hold every CPU.
    pool = ActorPoolStrategy(size=1, enable_true_multi_threading=True)
    # A block's batches run one after another, and none comes out before the last. So each block is one batch.
    return dataset.repartition(target_num_rows_per_block=batch_size).map_batches(
        RowMapper,
        fn_constructor_args=(Loan(method, cloudpickle.dumps), column, output, options),
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=pool,
        num_cpus=0,
        max_concurrency=BATCHES_IN_FLIGHT,
    )


class RowMapper:
    """Adds the results to a batch. One that fails is halved until the rows at fault are found."""

    def __init__(self, method: Callable[..., Any], column: str, output: str, options: Mapping[str, Any]) -> None:
        self._method = method
        self._column = column
        self._output = output
        self._options = options
        self._changed = threading.Condition()
        self._failures = 0
        self._type: Any = None  # Of the results, once there has been one.

    def __call__(self, table: Any) -> Any:
        import pyarrow

        if self._column not in table.column_names or {self._output, ERROR} & set(table.column_names):
            raise UsageError(
                f"The dataset needs a column {self._column!r}, and none named {self._output!r} or {ERROR!r}. It has "
                f"{', '.join(table.column_names)}."
            )
        values = _values_of(table[self._column])
        results = asyncio.run(self._each(values)) if inspect.iscoroutinefunction(self._method) else self._all(values)
        errors = [_reason(result) if isinstance(result, Exception) else None for result in results]
        outputs = pyarrow.array(
            [None if error else _stored(result) for result, error in zip(results, errors, strict=True)]
        )
        with self._changed:
            self._type = self._type if outputs.type == pyarrow.null() else outputs.type
            self._changed.notify_all()
            if failed := [error for error in errors if error]:
                self._failures += len(failed)
                _log.warning(
                    "%d of a batch's %d rows have failed, such as with %s", len(failed), len(errors), failed[0]
                )
            if self._type is None and self._failures >= MOST_FIRST_FAILURES:
                raise UsageError(f"All of the first {self._failures} rows have failed, such as with {failed[0]}")
            # A Parquet file of nothing but nulls should have the others' type, which another batch may soon show.
            self._changed.wait_for(lambda: self._type is not None, TYPE_WAIT_SECONDS)
            outputs = outputs if self._type is None else outputs.cast(self._type)
        return table.append_column(self._output, outputs).append_column(ERROR, pyarrow.array(errors, pyarrow.string()))

    async def _each(self, values: Sequence[Any]) -> list[Any]:
        results = await asyncio.gather(
            *(self._method(value, **self._options) for value in values), return_exceptions=True
        )
        for result in results:
            if isinstance(result, RankDied | WorldClosed):
                raise result
        return results

    def _all(self, values: Sequence[Any]) -> list[Any]:
        try:
            results = self._method(values, **self._options) if len(values) else []
        except (RankDied, WorldClosed):
            raise
        except Exception as error:
            half = len(values) // 2
            return self._all(values[:half]) + self._all(values[half:]) if half else [error]
        fields = results if isinstance(results, Mapping) else {None: results}
        if not all(
            (isinstance(field, list) or is_array(field)) and len(field) == len(values) for field in fields.values()
        ):
            raise UsageError(
                f"map_rows needs a list or an array with a result for each of {len(values)} rows, or a dict of them, and got "
                f"{results!r:.100}. A handle's method joins its replicas' results under @raypar.split."
            )
        return (
            list(results)
            if None in fields
            else [{name: field[at] for name, field in fields.items()} for at in range(len(values))]
        )


def _values_of(column: Any) -> Sequence[Any]:
    """Return a column of Ray's tensors, such as images, as arrays, and any other as a list."""
    if hasattr(column.type, "extension_name") and "tensor" in column.type.extension_name:
        return column.combine_chunks().to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]
    return column.to_pylist()  # type: ignore[no-any-return]


def _stored(result: Any) -> Any:
    """Return a result in a form that Arrow takes."""
    if hasattr(result, "finish_reason"):
        return result.text
    if isinstance(result, Mapping):
        return {name: _stored(value) for name, value in result.items()}
    if hasattr(result, "detach"):
        result = result.detach().cpu()
        result = (result.float() if result.is_floating_point() and result.itemsize < 4 else result).numpy()
    return result.tolist() if getattr(result, "ndim", 1) != 1 else result


def _reason(error: Exception) -> str:
    """A rank's error is told without its traceback."""
    return describe_exception(error.__cause__ or error)
