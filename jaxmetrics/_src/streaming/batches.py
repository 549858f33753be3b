"""The door of an accumulator: batches are checked against those it was created for."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import Data, PerRow
from jaxmetrics._src.engine.metric import Metric, arguments_of
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.batch import Batch, check_mask_fits, read_batch
from jaxmetrics._src.inputs.columns import Column, as_column, common_length
from jaxmetrics._src.inputs.padding import fine_bucket, padded
from jaxmetrics._src.inputs.readers import InputSpec
from jaxmetrics._src.inputs.scopes import Observed, Scope
from jaxmetrics._src.inputs.tables import entry
from jaxmetrics._src.streaming.layout import layout_of
from jaxmetrics._src.streaming.spec import Argument, Spec


def example_arguments(
    metrics: Mapping[str, Metric], data: Sequence[Any]
) -> tuple[tuple[Argument, ...], tuple[Hashable, ...]]:
    """What an example batch says of each argument, and their names if it is a table."""
    entries = tuple(sorted({x for metric in metrics.values() for x in metric.entries}, key=repr))
    for name, metric in metrics.items():
        if entries and not metric.entries:
            raise ValueError(
                f"{name!r} does not say which entries of the table it reads, as the other metrics "
                "do. Name them with jaxmetrics.on."
            )
        if metric.data_names and not entries and len(metric.data_names) != len(data):
            raise ValueError(
                f"{name!r} takes ({', '.join(metric.data_names)}), but {len(data)} example "
                "arguments were given. Pass one batch to create. Give metrics that take other "
                "data an accumulator of their own, or name a table's entries with jaxmetrics.on."
            )
    names = arguments_of(metrics.values(), data).names
    given = [_concrete(x) for x in (_entries(data, entries) if entries else data)]
    columns = _columns(list(map(repr, entries)) or names, given, named=bool(entries))
    scalars = (bool(entries) and _is_scalar(x) for x in given)
    return tuple(map(Argument.of, columns, scalars)), entries


def _concrete(like: Any) -> Any:
    if not isinstance(like, jax.ShapeDtypeStruct):
        return like
    return np.zeros((0, *like.shape[1:]) if like.shape else (), like.dtype)


def _entries(data: Sequence[Any], names: Sequence[Hashable]) -> list[Any]:
    if len(data) != 1:
        raise ValueError(
            f"These metrics read one table, but {len(data)} data arguments were given. Pass the "
            "batch as a dict, and sample_weight and mask by keyword."
        )
    return [entry(data, name) for name in names]


def _columns(names: Sequence[str], data: Sequence[Any], *, named: bool) -> list[Column]:
    columns = [as_column(name, _as_rows(x)) for name, x in zip(names, data, strict=True)]
    flat = not named and all(x.ndim <= 2 for x in columns)
    return [x.squeezed() for x in columns] if flat else columns


def _is_scalar(x: Any) -> bool:
    return isinstance(x, int | float | str) or getattr(x, "ndim", None) == 0


def _as_rows(x: Any) -> Any:
    """A single number, such as a step's loss, is one row."""
    if isinstance(x, int | float | str):
        return [x]
    return x[None] if _is_scalar(x) else x


def spread_scalars(
    table: Mapping[Any, Any], allowed: Collection[Any], *per_row: Any
) -> dict[Any, Any]:
    """A table in which each scalar stands for every row that the rest of the batch has."""
    others = (x for x in (*table.values(), *per_row) if x is not None and not _is_scalar(x))
    rows = len(next(others, [None]))

    def spread(name: Any, x: Any) -> Any:
        if name not in allowed:
            raise ValueError(
                f"{name!r} is a scalar, but had one value for each row when this accumulator was "
                "created. Create it from a batch like this one."
            )
        values = as_column(repr(name), _as_rows(x)).values
        return namespace(values).broadcast_to(values, (rows,))

    return {name: spread(name, x) if _is_scalar(x) else x for name, x in table.items()}


def checked_batch(
    spec: Spec, data: Sequence[Data], sample_weight: PerRow | None, mask: PerRow | None
) -> Batch | None:
    """The batch, or None if it has no rows."""
    names = [argument.name for argument in spec.arguments]
    call = Arguments(tuple(data), ())
    per_row = [_as_rows(call.resolved(x)) for x in (sample_weight, mask)]
    if spec.entries:
        table = dict(zip(spec.entries, _entries(data, spec.entries), strict=True))
        data = list(spread_scalars(table, spec.scalars, *per_row).values())
    elif len(data) != len(names):
        raise ValueError(
            f"update takes ({', '.join(names)}), but {len(data)} data arguments were given. Pass "
            "sample_weight and mask by keyword."
        )
    columns = _columns(names, data, named=bool(spec.entries))
    # An empty list has no row shape or dtype to check.
    if not any(len(x) for x in (*(c.values for c in columns), *per_row) if x is not None):
        return None
    _check_arguments(spec, columns)
    call = call.with_rows(*per_row)
    return padded(read_columns(spec, columns, call.sample_weight, call.mask), fine_bucket)


def read_columns(
    spec: Spec, columns: Sequence[Column], sample_weight: Column | None, mask: Column | None
) -> Batch:
    """Read them as the layout read its stand-ins."""
    layout, named = layout_of(spec), {column.name: column for column in columns}
    common_length(columns)
    scopes = {x.identity: _rebound(x, named) for x in layout.scopes}
    stand_ins = {id(x.column): x.column for x in layout.inputs}
    given = {key: _in_place_of(x, named, scopes) for key, x in stand_ins.items()}
    inputs = [InputSpec(given[id(x.column)], x.reader, x.operands, x.levels) for x in layout.inputs]
    if not spec.scalars:
        check_mask_fits(inputs, mask)
    batch = read_batch(
        inputs, layout.plan.needs, sample_weight, mask, streaming=True, by_cell=spec.by_cell
    )
    return replace(batch, operands=layout.operands) if layout.operands else batch


def _rebound(scope: Scope, named: Mapping[str, Column]) -> Scope:
    masks, weights = (tuple(named[x.name] for x in own) for own in (scope.masks, scope.weights))
    truth = named[scope.truth.name]
    return Scope(truth, scope.axes, scope.has_columns, masks, weights, scope.ignore_index)


def _in_place_of(
    stand_in: Any, named: Mapping[str, Column], scopes: Mapping[Any, Scope]
) -> Observed:
    scope = scopes[stand_in.scope.identity]
    column = named[stand_in.name]
    column = column.squeezed() if column.ndim > stand_in.values.ndim else column
    if column.shape[: stand_in.depth] != scope.shape[: stand_in.depth]:
        raise ValueError(
            f"{scope.truth.name} has shape {scope.truth.shape} and {column.name} has shape "
            f"{column.shape}. Give them the same rows and positions."
        )
    same = stand_in.axes > 1 or column.shape[1:] == stand_in.values.shape[1:]
    tail = stand_in.tail if same else column.shape[1:]
    given = column.name, column.values, column.missing
    return Observed(*given, scope=scope, axes=stand_in.axes, tail=tail, depth=stand_in.depth)


def _check_arguments(spec: Spec, columns: Sequence[Column]) -> None:
    layout = layout_of(spec)
    for expected, column in zip(spec.arguments, columns, strict=True):
        free = layout.free_axes.get(expected.name, 1)
        fixed = expected.row_shape[free - 1 :]
        if column.ndim != 1 + len(expected.row_shape) or column.shape[free:] != fixed:
            shape = ", ".join(map(str, ("rows", *["positions"] * (free - 1), *fixed)))
            raise ValueError(
                f"{column.name} has shape {column.shape}, but this accumulator was created for "
                f"({shape}). Only the number of rows may change between batches, and that of "
                "positions if no metric keeps them: reshape the batch, pad it under a mask, or "
                "create the accumulator from one like it."
            )
    dtypes = zip(spec.arguments, columns, strict=True)
    given = tuple(x._replace(dtype=Argument.of(column).dtype) for x, column in dtypes)
    if given != spec.arguments and (
        layout_of(replace(spec, arguments=given)).reading != layout.reading
    ):
        column = [x for x, a, b in zip(columns, given, spec.arguments, strict=True) if a != b][-1]
        raise ValueError(
            f"{column.name} has dtype {column.values.dtype}, unlike the one that this "
            "accumulator was created for. Floats are read as scores and anything else as labels: "
            "cast the batch, or create the accumulator from one like it."
        )
