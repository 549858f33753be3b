"""The columns that a benchmark's metrics read, cut into one table for each model."""

import contextlib
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Bool

from jaxmetrics._src.core.partials import bind
from jaxmetrics._src.core.types import Data, PerRow
from jaxmetrics._src.core.warnings import warn
from jaxmetrics._src.engine.metric import Metric
from jaxmetrics._src.engine.planning import plan_for
from jaxmetrics._src.inference.long_table import LongTable, entry_ids
from jaxmetrics._src.inference.study import RowArguments
from jaxmetrics._src.inputs.call import CallData, TableEntry
from jaxmetrics._src.inputs.columns import Column, common_length
from jaxmetrics._src.inputs.ids import HostIds
from jaxmetrics._src.inputs.readers import BadValueError, Reader, reduced
from jaxmetrics._src.inputs.readings import read_column
from jaxmetrics._src.inputs.tables import entry
from jaxmetrics._src.inputs.values import row_mask
from jaxmetrics._src.metrics.named import truth_entries
from jaxmetrics._src.metrics.sliced import unit_entries

# The entries of each model's table that stand for the call's options.
_WEIGHT, _MASK = "sample_weight=", "mask="


def unmasked_rows(whole: CallData, model: Hashable) -> Bool[np.ndarray, " rows"]:
    if whole.mask is None:
        kept = np.ones(len(entry(whole.given, model)), bool)
    else:
        every_row = np.ones(len(whole.mask.values), bool)
        reader = Reader(bind(row_mask, ndim=1), "mask")
        kept = read_column(_on_host(whole.mask), reader, every_row).resolve(None).value
    if not kept.any():
        raise ValueError("The table has no unmasked row, so there is no model to score.")
    return kept


def tables_of_models(
    whole: CallData, long: LongTable, metrics: Collection[Metric], groups: PerRow | None
) -> tuple[dict[Hashable, list[Data]], RowArguments]:
    """Each model's one argument, and the options that go with those."""
    ids = {
        name: entry_ids(repr(name), entry(whole.given, name))
        for x in metrics
        for name in x.id_entries
    }
    # Rows that are masked whole have gone already.
    mask = whole.mask if whole.mask and whole.mask.ndim > 1 else None
    given = {name: whole.column(TableEntry(name)) for x in metrics for name in x.entries}
    given |= {name: x for name, x in ((_WEIGHT, whole.sample_weight), (_MASK, mask)) if x}
    joins = None if groups is None else entry_ids("groups", whole.resolved(groups))
    id_columns = [x.column for x in (*ids.values(), joins) if x]
    common_length([Column("the table", np.empty(long.length, bool)), *given.values(), *id_columns])

    columns: dict[Hashable, Column | HostIds] = {
        **ids,
        **{k: _on_host(x) for k, x in given.items()},
    }
    units = {
        name: long.within_tasks(ids[name], "unit") for x in metrics for name in unit_entries(x)
    }
    tables = {
        model: [{name: x.rows(rows) for name, x in columns.items()} | units]
        for model, rows in zip(long.models, long.rows, strict=True)
    }
    for name in dict.fromkeys(name for x in metrics for name in truth_entries(x)):
        _warn_if_models_differ(given[name], long)
    drawn = (
        long.within_tasks(joins, "group")
        if joins
        else min(units.values(), key=np.max, default=None)
    )
    return tables, RowArguments(whole.sample_weight and _WEIGHT, mask and _MASK, groups=drawn)


def _warn_if_models_differ(truth: Column, long: LongTable) -> None:
    """The usual cause is that each model's rows were numbered in an order of their own."""
    values = jax.device_get(truth.values)
    first = values[long.rows[0]]
    for model, rows in zip(long.models[1:], long.rows[1:], strict=True):
        differs = reduced((values[rows] != first) & (first == first))  # NaN equals nothing.
        if differs.any():
            place = differs.argmax()
            warn(
                f"{truth.name} differs between the models {long.models[0]!r} and {model!r} for one "
                f"item, in rows {long.rows[0][place]} and {rows[place]}. If it is the truth, check "
                "that an id means the same item for every model."
            )
            return


@contextlib.contextmanager
def blaming_rows_of(whole: CallData, metrics: Collection[Metric]) -> Iterator[None]:
    """A bad value is found again in the caller's own table, so that the error names its row."""
    try:
        yield
    except ValueError as error:
        try:
            plan_for(metrics, whole).bind(whole)
        except BadValueError as in_callers_rows:
            raise in_callers_rows from None
        raise error


def _on_host(column: Column) -> Column:
    return replace(column, values=jax.device_get(column.values))
