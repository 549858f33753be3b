"""The arguments of one update, checked against the example batch and read as a single call would.

The plan was made for the example, so a batch must be one that it reads in the same way: the same
arguments, shapes of a row and kinds of dtype. `read_update` runs before the compiled `update`, and
so can still raise.
"""

import functools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxmetrics._src.core.numerics import namespace, pad_rows
from jaxmetrics._src.core.types import Data, PerRow
from jaxmetrics._src.engine.plan import Plan
from jaxmetrics._src.engine.recipes import Traits
from jaxmetrics._src.inputs.batch import Batch, Deferred, Incoming, fine_bucket, padded, read_column
from jaxmetrics._src.inputs.call import CallData, Scope, Shared, Source, TableEntry
from jaxmetrics._src.inputs.columns import Column, as_rows, common_length, is_floating, is_scalar
from jaxmetrics._src.inputs.ids import HostIds, check_integers, id_words
from jaxmetrics._src.inputs.readers import Reader, reduced
from jaxmetrics._src.inputs.slicers import Slicer, UnitIds
from jaxmetrics._src.streaming.spec import (
    BatchData,
    Example,
    Examples,
    Spec,
    entries_of_batch,
    planned,
)


class Update(NamedTuple):
    """The arguments of one update."""

    data: tuple[Data, ...]
    sample_weight: PerRow | None = None
    mask: PerRow | None = None
    groups: PerRow | None = None


def read_update(spec: Spec, update: Update) -> tuple[Spec, Batch, Incoming | None] | None:
    """The spec that covers the batch, the batch and its groups' ids. None if it has no rows."""
    checked = _batch_data(spec, update)
    if checked is None:
        return None
    spec, data = checked
    _check_same_positions(spec, data)
    batch = spec.plan.batch_of(data, by_cell=spec.settings.by_cell)
    ids = CallData(update.data).resolved(update.groups)
    data.shared.row_order.check("groups", ids)
    _check_grouped(spec, ids)
    groups = _read_groups(spec, data, ids) if spec.draws_groups else None
    if isinstance(groups, Deferred):  # Only what was read on the host is padded.
        return spec, batch, groups
    batch = padded(batch, fine_bucket)
    return spec, batch, jax.tree.map(lambda x: pad_rows(x, batch.length), groups)


def _batch_data(spec: Spec, update: Update) -> tuple[Spec, BatchData] | None:
    """The spec that covers the arguments' dtypes, and the arguments as checked columns."""
    examples, call = spec.settings.examples, CallData(update.data)
    row_options = as_rows([call.resolved(update.sample_weight), call.resolved(update.mask)])
    if examples.entries:
        leaves, ids, scalars = _table_arrays(examples, update.data, row_options)
    else:
        leaves, ids, scalars = _argument_arrays(examples, update.data), {}, frozenset()
    shared = Shared()
    columns = examples.columns(leaves, shared.row_order)

    arrays = [column.values for column in columns] + [x for x in row_options if x is not None]
    if not any(map(len, arrays)):  # An empty list has no row shape or dtype to check.
        return None
    _check_shapes(spec, columns)
    spec = _for_dtypes(spec, columns)
    common_length(columns)  # It raises if they differ.

    sample_weight, mask = row_options
    data = examples.batch_data(columns, ids, sample_weight=sample_weight, mask=mask, shared=shared)
    for source, column in zip(examples.sources, columns, strict=True):
        data.provide(source, column)
    data.scalars = scalars
    return spec, data


def _argument_arrays(examples: Examples, given: Sequence[Data]) -> list[Data]:
    if len(given) != len(examples.names):
        raise ValueError(
            f"update takes ({', '.join(examples.names)}), but {len(given)} data arguments were "
            "given. Pass sample_weight and mask by keyword."
        )
    return examples.leaves(given)


def _table_arrays(
    examples: Examples, given: Sequence[Data], row_options: Sequence[PerRow | None]
) -> tuple[list[Data], dict[Hashable, Data], frozenset[Source]]:
    """The arrays that the metrics read, the ids by entry, and which of all those were scalars.

    A scalar is repeated for every row that the rest of the batch has.
    """
    id_keys = [key for key, _ in examples.ids]
    ids = entries_of_batch(given, id_keys)
    leaves = examples.leaves(entries_of_batch(given, examples.entries))
    _check_scalars(examples.arguments, leaves)

    sources, arrays = [*examples.sources, *map(TableEntry, id_keys)], [*leaves, *ids]
    scalars = frozenset(source for source, x in zip(sources, arrays, strict=True) if is_scalar(x))
    by_row = [x for x in (*arrays, *row_options) if x is not None and not is_scalar(x)]
    rows = len(by_row[0]) if by_row else 1
    return as_rows(leaves, rows), dict(zip(id_keys, as_rows(ids, rows), strict=True)), scalars


def _check_scalars(examples: Sequence[Example], leaves: Sequence[Data]) -> None:
    for example, x in zip(examples, leaves, strict=True):
        if is_scalar(x) and not example.scalar:
            raise ValueError(
                f"{example.name} is a scalar, but had one value for each row when this accumulator "
                "was created. Create it from a batch like this one."
            )


def _check_same_positions(spec: Spec, data: BatchData) -> None:
    for x in spec.plan.inputs.each:
        column, truth, depth = data.column(x.source), data.column(x.scope.truth), x.reader.depth
        is_id = isinstance(x.source, Slicer)
        if column.shape[:depth] != truth.shape[:depth] or (is_id and column.ndim != depth):
            raise ValueError(
                f"{truth.name} has shape {truth.shape} and {column.name} has shape "
                f"{column.shape}. Give them the same rows and positions, as in the example batch."
            )


def _check_shapes(spec: Spec, columns: Sequence[Column]) -> None:
    examples = spec.settings.examples.arguments
    for expected, column in zip(examples, columns, strict=True):
        free = spec.free_axes.get(expected.name, 1)
        fixed = expected.row_shape[free - 1 :]
        if column.ndim != 1 + len(expected.row_shape) or column.shape[free:] != fixed:
            shape = ", ".join(map(str, ("rows", *["positions"] * (free - 1), *fixed)))
            raise ValueError(
                f"{column.name} has shape {column.shape}, but this accumulator was created for "
                f"({shape}). Only the number of rows may change between batches, and that of "
                "positions if no metric keeps them: reshape the batch, pad it under a mask, or "
                "create the accumulator from one like it."
            )


def _for_dtypes(spec: Spec, columns: Sequence[Column]) -> Spec:
    """A batch may have other dtypes than the example, if it is read alike."""
    examples = spec.settings.examples.arguments
    given = tuple(
        x._replace(dtype=Example.of(column).dtype)
        for x, column in zip(examples, columns, strict=True)
    )
    if given == examples:
        return spec
    traits = _traits_if_read_alike(spec, given)
    if traits is None:
        changed = [x for x, new, old in zip(columns, given, examples, strict=True) if new != old]
        column = changed[-1]
        raise ValueError(
            f"{column.name} has dtype {column.values.dtype}, unlike the one that this "
            "accumulator was created for. Floats are read as scores and anything else as labels: "
            "cast the batch, or create the accumulator from one like it."
        )
    return spec.covering(traits)


@functools.lru_cache(maxsize=128)
def _traits_if_read_alike(spec: Spec, arguments: tuple[Example, ...]) -> tuple[Traits, ...] | None:
    """Those of an accumulator that was made for these, or None if it reads a batch otherwise."""
    examples = spec.settings.examples._replace(arguments=arguments)
    metrics = [spec.metrics[x.name] for x in sorted(spec.tracked, key=lambda x: x.output)]
    other = planned(metrics, spec.settings._replace(examples=examples))

    def reading(plan: Plan) -> Hashable:
        terms = tuple((type(x.summary), x.scope, x.inputs) for x in plan.computation.terms)
        return terms, tuple(x.identity for x in plan.inputs.each)

    return other.traits if reading(other) == reading(spec.plan) else None


def _check_grouped(spec: Spec, given: PerRow | None) -> None:
    if spec.settings.grouped and given is None:
        raise ValueError(
            "This accumulator is grouped, so update needs groups=: an integer id for each row or "
            "position, such as its document. For independent rows pass each one's index."
        )
    if given is not None and not spec.settings.grouped:
        raise ValueError("groups= needs a grouped accumulator. Pass grouped=True to create.")


def _read_groups(spec: Spec, data: BatchData, given: PerRow | None) -> Incoming:
    """The ids of a batch's groups as pairs of words, by row or by position."""
    if given is None:  # The units of a `mean_over` serve as the groups.
        ids = data.column(UnitIds(spec.plan.unit_ids[0]))
    else:
        ids = _integer_ids(spec, data, given)
    scopes = list(spec.plan.inputs.scopes)
    if ids.ndim > 1:  # A table's scalar has no positions to match.
        scopes = [scope for scope in scopes if scope.truth not in data.scalars]
    for scope in scopes:
        _check_ids_fit(data, ids, scope)
    reader = Reader(id_words, ids.name, ids.ndim, ids.ndim)
    return read_column(ids, reader, _needs_an_id(data, ids, scopes))


def _check_ids_fit(data: BatchData, ids: Column, scope: Scope) -> None:
    observations = data.shape_of(scope)[: scope.axes]
    if ids.shape != observations[: ids.ndim]:
        raise ValueError(
            f"groups has shape {ids.shape}, but a metric sees {scope.truth.name} as "
            f"observations of shape {observations}. Pass an id for each "
            "row, or for each position if every metric has positions."
        )


def _needs_an_id(data: BatchData, ids: Column, scopes: Sequence[Scope]) -> np.ndarray:
    """Where an id may not be missing: everywhere, unless the masks are seen to leave it out."""
    if ids.missing is not None:
        by_scope = [reduced(x, ids.ndim) for x in map(data.counted, scopes) if x is not None]
        if by_scope:
            return functools.reduce(operator.or_, by_scope)
    return np.ones(ids.shape, bool)


def _integer_ids(spec: Spec, data: BatchData, given: PerRow) -> Column:
    """The caller's `groups` as a column. On the host, floats pass if they are whole."""
    rows = len(data.column(spec.plan.inputs.each[0].source).values)
    column = data.converted("groups", *as_rows([given]))
    if column.on_host and is_floating(column.values):
        ids = HostIds.of("groups", column).without_floats()
        column = replace(ids.column, values=ids.lasting_numbers())
    check_integers("groups", column.values)
    if is_scalar(given):  # The whole batch is one group.
        return Column("groups", namespace(column.values).broadcast_to(column.values, (rows,)))
    return column.squeezed(max(column.ndim, 2))
