"""The door of an accumulator: batches are checked against those it was created for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmetrics._src.core.types import Data, PerRow
from jaxmetrics._src.inputs.batch import Batch, fine_bucket, padded, read_batch
from jaxmetrics._src.inputs.columns import Column, as_column
from jaxmetrics._src.streaming.layout import StoredLayout, layout_of
from jaxmetrics._src.streaming.spec import Argument, Spec


def example_column(name: str, like: Data | jax.ShapeDtypeStruct) -> Column:
    if isinstance(like, jax.ShapeDtypeStruct):
        like = np.zeros((0, *like.shape[1:]), like.dtype)
    return as_column(name, _as_rows(like)).squeezed()


def checked_batch(
    spec: Spec, data: Sequence[Data], sample_weight: PerRow | None, mask: PerRow | None
) -> Batch | None:
    """The batch, or None if it has no rows."""
    if len(data) != len(spec.arguments):
        names = ", ".join(argument.name for argument in spec.arguments)
        raise ValueError(
            f"update takes ({names}), but {len(data)} data arguments were given. Pass "
            "sample_weight and mask by keyword."
        )
    columns = [
        as_column(argument.name, _as_rows(x)).squeezed()
        for argument, x in zip(spec.arguments, data, strict=True)
    ]
    per_row = _as_rows(sample_weight), _as_rows(mask)
    # An empty list has no row shape or dtype to check.
    if not any(len(x) for x in (*(c.values for c in columns), *per_row) if x is not None):
        return None
    _check_arguments(spec, columns)
    return read_columns(layout_of(spec), columns, *per_row)


def read_columns(
    layout: StoredLayout,
    columns: Sequence[Column],
    sample_weight: PerRow | None,
    mask: PerRow | None,
) -> Batch:
    named = {column.name: column for column in columns}
    inputs = [replace(spec, column=named[spec.column.name]) for spec in layout.inputs]
    batch = read_batch(inputs, layout.plan.needs, sample_weight, mask, streaming=True)
    return padded(batch, fine_bucket)


def _as_rows(x: Any) -> Any:
    """A single number, such as a step's loss, is one row."""
    if isinstance(x, int | float | str):
        return [x]
    return x[None] if getattr(x, "ndim", None) == 0 else x


def _check_arguments(spec: Spec, columns: Sequence[Column]) -> None:
    given = tuple(map(Argument.of, columns))
    for expected, column in zip(spec.arguments, columns, strict=True):
        if column.values.shape[1:] != expected.row_shape:
            shape = ", ".join(map(str, ("rows", *expected.row_shape)))
            raise ValueError(
                f"{column.name} has shape {column.values.shape}, but this accumulator was created "
                f"for ({shape}). Only the number of rows may change between batches: reshape the "
                "batch, or create the accumulator from one like it."
            )
    if given != spec.arguments and (
        layout_of(replace(spec, arguments=given)).reading != layout_of(spec).reading
    ):
        raise ValueError(
            f"{columns[-1].name} has dtype {columns[-1].values.dtype}, unlike the one that this "
            "accumulator was created for. Floats are read as scores and anything else as labels: "
            "cast the batch, or create the accumulator from one like it."
        )
