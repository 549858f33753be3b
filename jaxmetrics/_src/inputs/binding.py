"""Bind a call's columns to the inputs that a plan reads, which gives a `Batch`.

This runs outside the compiled program. Host data is read and checked at once, so a bad value in it
raises. JAX arrays are left for `Batch.rows` to read.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxmetrics._src.core.numerics import along_rows, pad_rows
from jaxmetrics._src.core.types import AnyArray, PerRow, bind
from jaxmetrics._src.inputs import values
from jaxmetrics._src.inputs.batch import Batch, Filter, Place
from jaxmetrics._src.inputs.call import CallData, Scope, Source
from jaxmetrics._src.inputs.columns import Column, common_length
from jaxmetrics._src.inputs.readers import BadValueError, Reader, shared_axes
from jaxmetrics._src.inputs.readings import Deferred, Incoming, Reading, aligned, read_column


@dataclass(frozen=True)
class Input:
    """A column, read in some way for some scope."""

    source: Source
    scope: Scope
    reader: Reader
    # Options that may be traced, and never cause a compilation.
    operands: tuple[float | Array, ...] = ()
    levels: int | None = None  # Set if it reads one integer in range(levels) an observation.

    @property
    def identity(self) -> Hashable:
        """Equal for inputs that need be read only once."""
        operands = tuple(id(x) if isinstance(x, jax.Array) else x for x in self.operands)
        return self.source, self.scope, self.reader, operands


@dataclass(frozen=True)
class Inputs:
    """All that a plan reads."""

    each: tuple[Input, ...]
    scopes: tuple[Scope, ...]
    # The sets of inputs that make up one classification task, and so must agree on their labels.
    problems: tuple[tuple[int, ...], ...]
    operands: Sequence[Sequence[AnyArray]] = ()  # The arrays in the caller's own functions.

    @classmethod
    def of_one_problem(cls, *inputs: Input) -> Self:
        return cls(inputs, (inputs[0].scope,), (tuple(range(len(inputs))),))

    @cached_property
    def places(self) -> tuple[Place, ...]:
        return tuple(
            Place(self.scopes.index(x.scope), x.reader.depth, x.reader.zeroed_where_masked)
            for x in self.each
        )

    def batch_of(self, data: CallData, *, by_cell: bool = False) -> Batch:
        """With `by_cell`, scopes that have columns get a weight for each cell in any case."""
        columns = [data.column(x.source) for x in self.each]
        length = common_length(columns)
        read = [self._read_filter(data, scope, by_cell) for scope in self.scopes]
        filters, counted = zip(*read, strict=True)
        inputs = [
            read_column(
                column if length else _one_row(column),
                x.reader,
                counted[place.scope],
                x.operands,
                streaming=not data.is_complete,
            )
            for x, column, place in zip(self.each, columns, self.places, strict=True)
        ]
        for problem in self.problems if length else ():
            if (mask := counted[self.places[problem[0]].scope]) is not None:
                _check_two_classes([(columns[i], inputs[i]) for i in problem], mask)

        all_read = all(isinstance(x, Reading) for x in inputs)
        if data.is_complete and all_read and all(mask is not None for mask in counted):
            inputs = [Reading(x.resolve(None).value) for x in inputs]  # No check is left to make.
        return Batch(tuple(inputs), filters, length or 1, self.places, self.operands)

    def check_mask_fits(self, data: CallData) -> None:
        """A mask of tokens serves a metric of whole sequences only beside a metric of tokens."""
        if data.mask and data.mask.ndim > 1 and not data.scalars:
            data.fitted(max(self.scopes, key=lambda scope: scope.ndim), data.mask)

    def _read_filter(
        self, data: CallData, scope: Scope, by_cell: bool
    ) -> tuple[Filter, np.ndarray | None]:
        """The filter, and its mask if the host knows it."""
        length, *row_shape = full_shape = data.shape_of(scope)
        masks = [(x, bind(values.row_mask, ndim=scope.ndim)) for x in data.masks_of(scope)]
        if scope.ignored:
            reader = bind(values.other_than, labels=scope.ignored, ndim=scope.ndim)
            masks.append((data.column(scope.truth), reader))
        weights = data.weights_of(scope)

        ndim = min(scope.ndim, max([1, *(x.ndim for x in weights), *(x.ndim for x, _ in masks)]))
        shape = tuple(row_shape[: (scope.ndim if by_cell else max(ndim, scope.axes)) - 1])
        own_mask = scope.masks or scope.ignored or not data.shared.same_mask
        once = self._counts_once(data, scope)
        varies_within_rows = ndim > 1 or len(shape) == scope.axes
        varies_between_rows = bool(weights or own_mask or once)
        uniform = not (varies_within_rows or varies_between_rows)
        empty = Filter((), (), shape, scope.axes, uniform=uniform, counts_once=once)
        if not length:
            return replace(empty, masks=(Reading(np.zeros(1, bool)),)), np.zeros(1, bool)

        counted: np.ndarray | None = np.ones(length, bool)
        if not (masks or weights):
            return empty, counted
        read = tuple(read_column(x, Reader(reader, x.name), counted) for x, reader in masks)
        if any(isinstance(x, Deferred) for x in read):
            counted = None
        elif read:
            counted = functools.reduce(
                operator.and_, aligned([x.resolve(None).value for x in read])
            )
            read = (Reading(counted),)
        factors = (
            read_column(
                x,
                Reader(values.row_weights, x.name, depth=shared_axes(x.shape, full_shape)),
                counted,
            )
            for x in weights
        )
        return replace(empty, masks=read, weights=tuple(factors)), counted

    def _counts_once(self, data: CallData, scope: Scope) -> bool:
        """A scalar with a scalar weight is one observation, however many rows its batch has."""
        if not data.scalars:
            return False
        # Ids only say which slice a row is in.
        inputs = (x for x in self.each if x.scope == scope and x.reader.zeroed_where_masked)
        read = {part for x in inputs for part in x.source.parts}
        weighted = bool(scope.weights) and data.scalars.issuperset(scope.weights)
        return read <= data.scalars and (scope.scalar_counts_once or weighted)


class ColumnReader(NamedTuple):
    column: Column
    function: Callable[..., PyTree]
    operands: tuple[float | Array, ...] = ()


def bind_columns(readers: Sequence[ColumnReader], mask: PerRow | None = None) -> Batch:
    """A batch of plain columns, outside any plan."""
    data = CallData([x.column for x in readers], [x.column.name for x in readers], mask=mask)
    sources = data.positional
    inputs = (
        Input(source, Scope(sources[0]), Reader(x.function, source.name), x.operands)
        for source, x in zip(sources, readers, strict=True)
    )
    return Inputs.of_one_problem(*inputs).batch_of(data)


def _one_row(column: Column) -> Column:
    """One masked row stands for none, since reductions need something to reduce."""
    return Column(column.name, pad_rows(column.values, 1))


def _check_two_classes(problem: Sequence[tuple[Column, Incoming]], counted: np.ndarray) -> None:
    binary = [
        (column, source.negatives.range(counted))
        for column, source in problem
        if isinstance(source, Reading) and source.negatives is not None
    ]
    if binary and min(least for _, (least, _) in binary) < max(most for _, (_, most) in binary):
        found = {
            x.name: np.unique(x.values[np.broadcast_to(along_rows(counted, x.values), x.shape)])
            for x, _ in binary
        }
        listing = " and ".join(f"{name} has labels {x[:6].tolist()}" for name, x in found.items())
        raise BadValueError(
            listing,
            "A binary task has pos_label (1 by default) and one other. Check pos_label. For more "
            "classes choose an average; an accumulator also needs labels or num_classes.",
        )
