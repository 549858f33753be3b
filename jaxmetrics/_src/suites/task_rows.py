"""One task's rows, and the codes that say how they go together.

The rows of a cell, which is one run of one model, stand together. Four codes relate the cells:

    place   the same for every model's row of one run and item: no model may have a place twice
    item    the test item. Two queries may list one document, which is then an item of each
    match   what models must both have: the item, or for a `mean_over` its unit, such as a query
    unit    what a resample draws: the item, or its group. It holds across tasks

Say that two models each list documents for the queries p and q, in one run:

    model              a  a  a  b  b  b
    query              p  p  q  p  q  q
    document           x  y  x  x  x  z
    place, and item    0  1  2  0  2  3      so for a plain mean, b lacks 1 and a lacks 3
    unit               0  0  1  0  1  1      and this is the match of a `mean_over` the queries
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree

from jaxmetrics._src.core.types import Data
from jaxmetrics._src.engine.metric import Metric
from jaxmetrics._src.inputs.call import CallData, Shared
from jaxmetrics._src.inputs.columns import Column
from jaxmetrics._src.inputs.ids import HostIds
from jaxmetrics._src.inputs.readers import DROP_MISSING, BadValueError, reduced
from jaxmetrics._src.inputs.slicers import slice_values
from jaxmetrics._src.metrics.wrappers import reads_whole_units, selections, unit_entries
from jaxmetrics._src.suites.task_columns import is_missing

# The entries of a task's table that stand for the call's options.
WEIGHT, MASK = "sample_weight=", "mask="
PASS_KEEP = 'missing="keep" to score each model on what it has'


@dataclass(frozen=True)
class TaskRows:
    """One task's metrics and its rows, which are model by model and then run by run."""

    name: Hashable
    given_metrics: Mapping[str, Metric]  # The caller's, by which tasks are alike or not.
    metrics: Mapping[str, Metric]  # The same, for the columns that this task uses.
    table: Mapping[Hashable, PyTree[Column | HostIds]]
    slices: Mapping[Hashable, Iterable[Hashable]]  # Those of each `per`, in the whole suite.
    unit_name: str
    has_items: bool
    source: Int[np.ndarray, " rows"]  # Where each row is in the caller's table.
    model: Int[np.ndarray, " rows"]
    run: Int[np.ndarray, " rows"]
    place: Int[np.ndarray, " rows"]
    item: Int[np.ndarray, " rows"]
    match: Int[np.ndarray, " rows"]
    unit: Int[np.ndarray, " rows"]

    def match_entries(self, metric: str) -> tuple[Hashable, ...]:
        """Those of the units by which this metric matches models. There are none if by item."""
        if not (self.has_items and reads_whole_units(self.metrics[metric])):
            return ()
        return tuple(unit_entries(self.metrics[metric]))

    def matched_for(self, metric: str) -> Self:
        """With the `match` of this metric."""
        codes = [self.table[name].codes for name in self.match_entries(metric)]
        return replace(self, match=crossed(*codes)) if codes else self

    def where(self, kept: Bool[np.ndarray, " rows"]) -> Self:
        if kept.all():
            return self
        codes: dict[str, Any] = {
            name: x[kept] for name, x in vars(self).items() if isinstance(x, np.ndarray)
        }
        return replace(self, table=table_rows(self.table, kept), **codes)

    @functools.cached_property
    def cell_starts(self) -> Int[np.ndarray, " cells"]:
        return np.flatnonzero(_changes(self.model, self.run))

    def call_data(self, table: Mapping[Hashable, Data] | None = None) -> CallData:
        """Of all its rows, or of a `table` of some of them."""
        shared = Shared({(slice_values, name): set(x) for name, x in self.slices.items()})
        table = table or self.table
        weight, mask = (name if name in table else None for name in (WEIGHT, MASK))
        return CallData([table], ["table"], weight, mask, shared)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Errors about its data name the task, and the row as the caller's table numbers it."""
        task = "" if self.name is None else f"Task {self.name!r}: "
        try:
            yield
        except BadValueError as error:
            finding, cure = error.args
            finding = re.sub(r"(?<=: row )\d+", lambda row: str(self.source[int(row[0])]), finding)
            if cure == DROP_MISSING:
                cure += f" If a whole row's score is missing, pass {PASS_KEEP}."
            raise BadValueError(task + finding, cure) from None
        except ValueError as error:
            if type(error) is not ValueError or not task:
                raise
            raise ValueError(f"{task}{error}") from error.__cause__

    def gaps(self, metric: Metric) -> Bool[np.ndarray, " rows"]:
        """The rows in which an argument is wholly missing, with the rest of their lists."""
        gaps = np.zeros(len(self.source), bool)
        for read in selections(metric):
            columns = jax.tree.leaves([self.table[name] for name in read.names])
            empty = np.any([~reduced(~is_missing(x)) for x in columns], axis=0)
            if read.mask is not None:  # A row that it masks needs no value.
                empty = empty & reduced(self.table[read.mask].values != 0)
            gaps |= empty
        if not gaps.any():
            return gaps
        lists = crossed(self.model, self.run, self.match)
        return np.bincount(lists, gaps)[lists] > 0

    def is_complete(self, n_models: int) -> bool:
        """Whether every model has a row for each place."""
        return len(self.place) == n_models * np.count_nonzero(np.bincount(self.place))

    def lacking(self, n_models: int) -> Bool[np.ndarray, " rows"]:
        """The rows whose run and item some model does not have."""
        if self.is_complete(n_models):
            return np.zeros(len(self.source), bool)
        slots = crossed(self.run, self.match)
        firsts = np.unique(crossed(self.model, slots), return_index=True)[1]
        return np.bincount(slots[firsts])[slots] < n_models

    def disagreement(self, name: Hashable) -> tuple[int, int] | None:
        """Two models' rows of one place that differ in this entry, if there are any."""
        # The first row of each row's place. Of several writes to one entry, the last one stays.
        first = np.empty(self.place.max() + 1, np.intp)
        first[self.place[::-1]] = np.arange(len(self.place))[::-1]
        first = first[self.place]
        for column in jax.tree.leaves(self.table[name]):
            known = ~is_missing(column)
            differs = reduced((column.values != column.values[first]) & known & known[first])
            if differs.any():
                return int(first[differs.argmax()]), int(differs.argmax())
        return None


# Tables of columns.


def table_rows(table: Mapping[Hashable, PyTree], rows: np.ndarray) -> dict[Hashable, PyTree]:
    return {name: jax.tree.map(lambda x: x.rows(rows), tree) for name, tree in table.items()}


def joined_tables(tables: Sequence[Mapping[Hashable, PyTree]]) -> dict[Hashable, PyTree]:
    """Tasks' tables of the same entries, end to end."""

    def joined(*parts: Any) -> Column | HostIds:
        if isinstance(parts[0], HostIds):
            return joined_ids(parts)
        values = np.concatenate([x.values for x in parts])
        return Column(parts[0].name, values, _joined_flags(parts, [x.shape for x in parts]))

    return {name: jax.tree.map(joined, *(x[name] for x in tables)) for name in tables[0]}


def joined_ids(parts: Sequence[HostIds]) -> HostIds:
    """End to end, with one code for an id wherever it occurs."""
    first, codes = parts[0], [x.codes for x in parts]
    missing = _joined_flags(parts, [x.shape for x in codes])
    if all(x.distinct is first.distinct for x in parts):
        return replace(first, codes=np.concatenate(codes), missing=missing)
    distinct: list[Any] = [x.distinct if len(x.distinct) else [None] for x in parts]
    # NumPy would turn numbers into text to join the two, so only arrays of one kind are joined.
    are_arrays = all(isinstance(x, np.ndarray) for x in distinct)
    if are_arrays and len({x.dtype.kind for x in distinct} - {"O"}) == 1:
        merged = HostIds.of(first.name, np.concatenate(distinct))
    else:
        merged = HostIds.of(first.name, list(itertools.chain(*distinct)))
    starts = itertools.accumulate(map(len, distinct), initial=0)
    places = np.concatenate([start + x for start, x in zip(starts, codes, strict=False)])
    return HostIds(first.name, merged.codes[places], missing, merged.distinct, first.categories)


def _joined_flags(
    parts: Sequence[Column | HostIds], shapes: Sequence[tuple[int, ...]]
) -> np.ndarray | None:
    if all(x.missing is None for x in parts):
        return None
    pairs = zip(parts, shapes, strict=True)
    return np.concatenate([np.zeros(n, bool) if x.missing is None else x.missing for x, n in pairs])


# Codes of ids.


def crossed(first: np.ndarray, *others: np.ndarray) -> Int[np.ndarray, " rows"]:
    """A code from 0 for each combination of codes that occurs, in their order.

    Of `[0, 0, 5, 5]` and `[7, 2, 7, 7]` it is `[1, 0, 2, 2]`.
    """
    for inner in others[:-1]:
        first = crossed(first, inner)
    if others:
        first = first.astype(np.int64) * (int(others[-1].max(initial=0)) + 1) + others[-1]
    if first.max(initial=0) < 4 * len(first):  # Counting is then quicker than sorting.
        return ((np.bincount(first) > 0).cumsum() - 1)[first]
    return np.unique(first, return_inverse=True)[1]


def _changes(first: np.ndarray, second: np.ndarray) -> Bool[np.ndarray, " rows"]:
    """The rows that differ from the one before in either code, and the first row."""
    changes = np.ones(len(first), bool)
    changes[1:] = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    return changes


def distinct_codes(codes: np.ndarray) -> np.ndarray:
    """`np.unique`, which seldom has to sort."""
    local = crossed(codes)
    distinct = np.empty(local.max(initial=-1) + 1, codes.dtype)
    distinct[local] = codes
    return distinct
