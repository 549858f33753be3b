"""Summaries that are weighted sums over the rows."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree, Shaped

from jaxmetrics._src.core.limits import cells
from jaxmetrics._src.core.numerics import DoubleFloat, along_rows, ratio, working_float
from jaxmetrics._src.core.slices import Slices, Slicing, repeated
from jaxmetrics._src.core.sums import add_at, segment_sums
from jaxmetrics._src.core.units import UnitCounts, Units
from jaxmetrics._src.summaries.base import Basis, Kernel, Mergeable, Reweighted
from jaxmetrics._src.summaries.packed.features import (
    Features,
    UnitFeatures,
    features_of,
    table_by_unit_pays,
)

# With fewer rows in all, or for each cell, a histogram's scatter is as quick as sorting them.
_ROWS_WORTH_SORTING, _ROWS_PER_CELL = 4096, 16


class Terms(NamedTuple):
    """What each row adds to its slice's sums, for each unit of its weight."""

    features: Float[Array, "rows *k"]
    slices: Slicing

    def sums(self, weights: Float[Array, "rows *columns"]) -> Float[Array, "..."]:
        return self.slices.totals(self.features * along_rows(weights, self.features))


@dataclass(frozen=True)
class Sums(Mergeable[Terms, Array]):
    """A subclass says which features of each row are summed."""

    @abc.abstractmethod
    def terms(self, weights: Array, /, *inputs: Any, **_: Any) -> Shaped[Array, "rows *k"]: ...

    def prepare(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Terms:
        return Terms(self.terms(weights, *inputs).astype(weights.dtype), slices)

    def finish(self, prepared: Terms, weights: Array) -> Array:
        return prepared.sums(weights)

    def for_replicates(self, prepared: Terms, units: Units) -> Kernel:
        return features_of(units, prepared.slices, prepared.features)


@dataclass(frozen=True)
class FeatureSums(Sums):
    features: Callable[..., Array]

    def terms(self, weights: Array, /, *inputs: PyTree) -> Shaped[Array, "rows *k"]:
        return self.features(*inputs)


@dataclass(frozen=True)
class ColumnWeights(Sums):
    """The total weight, or that of each column if their cells have weights of their own."""

    def terms(self, weights: Array, /, *inputs: PyTree) -> Float[Array, "rows *k"]:
        return jnp.ones_like(weights)


class _NeverEmpty(NamedTuple):
    """Without weights a resample cannot be empty, and 1 says so as well as its true total."""

    def statistics(self, drawn: UnitCounts) -> Float[Array, " replicates"]:
        return jnp.ones(len(drawn.counts), working_float())


@dataclass(frozen=True)
class TotalWeight(Mergeable[Slicing, Array]):
    """Of a scope, or of each of its columns. Where it is 0, every metric is undefined."""

    def prepare(self, weights: Array, slices: Slicing) -> Slicing:
        return slices

    def finish(self, prepared: Slicing, weights: Array) -> Array:
        return prepared.totals(weights)

    def for_replicates(self, prepared: Slicing, units: Units) -> Kernel:
        if units.weighted or prepared.shape:
            return features_of(units, prepared, jnp.ones_like(units.weights))
        return _NeverEmpty()

    def basis(self, prepared: Slicing, units: Units) -> Basis:
        return Basis(units, prepared)

    def to_state(self, statistics: Array) -> DoubleFloat:
        return DoubleFloat.of(statistics.sum() if statistics.ndim else statistics)


class Entries(NamedTuple):
    """Where each row adds to a histogram, and how much for each unit of its weight."""

    cells: Int[Array, "rows *entries"]
    amounts: Float[Array, "rows *entries"] | None = None

    def in_tables(self, tables: Int[Array, " rows"], size: int) -> Self:
        """For several tables of this size laid end to end, of which each row adds to one."""
        return self._replace(cells=self.cells + size * along_rows(tables, self.cells))

    def sums(self, weights: Array, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
        added = jnp.broadcast_to(along_rows(weights, self.cells), self.cells.shape)
        added = added if self.amounts is None else added * self.amounts
        return segment_sums(added.ravel(), self.cells.ravel(), math.prod(shape)).reshape(shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Binned:
    entries: Entries
    shape: tuple[int, ...] = field(metadata={"static": True})  # With any axis of slices.


@dataclass(frozen=True)
class Histogram(Mergeable[Binned, Array]):
    """`Sums` for features that are nearly all zero. `entries` gives flat indices into `shape`."""

    entries: Callable[..., Entries]
    shape: tuple[int, ...]

    @property
    def table_size(self) -> int:
        return math.prod(self.shape)

    def prepare(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Binned:
        entries = self.entries(*inputs)
        if isinstance(slices, Slices):
            entries = entries.in_tables(slices.by_observation, self.table_size)
        return Binned(entries, slices.shape + self.shape)

    def finish(self, prepared: Binned, weights: Array) -> Array:
        return prepared.entries.sums(weights, prepared.shape)

    def unweighted(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Array:
        """Integers count exactly, so they need no blocks."""
        prepared = self.prepare(weights, slices, *inputs)
        (cells, amounts), shape = prepared.entries, prepared.shape
        if amounts is not None or cells.size >= 2**31:
            return self.finish(prepared, weights)
        added = jnp.broadcast_to(along_rows(weights > 0, cells), cells.shape).astype(jnp.int32)
        counts = add_at(jnp.zeros(math.prod(shape), jnp.int32), cells.ravel(), added.ravel())
        return counts.astype(weights.dtype).reshape(shape)

    def for_replicates(self, prepared: Binned, units: Units) -> Kernel | Reweighted:
        """A group or a sequence gets a table of its own, so that a replicate costs by the unit.

        Many rows in few cells are sorted by cell, so that a replicate needs no scatter.
        """
        size, entries = math.prod(prepared.shape), prepared.entries
        if units.size < len(units.weights) and table_by_unit_pays(
            units.size * size, entries.cells.size
        ):
            by_unit = entries.in_tables(units.counts(jnp.arange(units.size, dtype=jnp.int32)), size)
            return UnitFeatures.of(by_unit.sums(units.weights, (units.size, *prepared.shape)))
        worth_sorting = len(units.weights) >= max(_ROWS_WORTH_SORTING, _ROWS_PER_CELL * size)
        if not (
            worth_sorting and units.packed and entries.amounts is None and units.weights.ndim == 1
        ):
            return super().for_replicates(prepared, units)
        each = cells(entries.cells, axis=1)
        weights = repeated(units.weights, each)
        of_entries = replace(units, weights=weights, positions=units.positions * each)
        by_cell = Slices(entries.cells.ravel(), size)
        return _Table(features_of(of_entries, by_cell, jnp.ones_like(weights)), prepared.shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Table:
    by_cell: Features
    shape: tuple[int, ...] = field(metadata={"static": True})

    def statistics(self, drawn: UnitCounts) -> Array:
        return self.by_cell.statistics(drawn).reshape(-1, *self.shape)


def rescalings(
    first: Array, second: Array, first_used: Array, second_used: Array
) -> tuple[Array, Array, Array]:
    """The larger of two scales, and the factor that takes each to it. Zeros fit any scale."""
    first, second = jnp.where(first_used, first, 0), jnp.where(second_used, second, 0)
    common = jnp.maximum(first, second)
    return jnp.where(common == 0, 1, common), ratio(first, common, 0), ratio(second, common, 0)
