"""Summaries that are weighted sums over the rows, in one resample or in many at once.

Most metrics are formulas of `Σ weight * features`. Accuracy's features are 1 and whether the row is
right. A resample only changes the weights, so with each unit's features added up beforehand, a
chunk of replicates is one product: counts (replicates, units) times a table (units, features).

The summaries come first: `Sums`, and `Histogram` for features that are nearly all zero. Then come
their kernels, among which `features_of` chooses. `UnitFeatures` is that product, `SlicedFeatures`
serves many slices, and `Indicators` adds counts without unpacking them.
"""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree, Shaped, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.limits import count_numbers
from jaxmetrics._src.core.numerics import (
    DoubleFloat,
    TreeShape,
    along_rows,
    flat,
    pad_rows,
    ratio,
    working_float,
)
from jaxmetrics._src.core.slices import (
    Segmentation,
    Segments,
    Slices,
    Slicing,
    Whole,
    repeated,
    sums_of_runs,
)
from jaxmetrics._src.core.sums import BLOCK, add_at, segment_sums, take, total
from jaxmetrics._src.core.types import bind
from jaxmetrics._src.core.units import UnitCounts, Units, total_count
from jaxmetrics._src.summaries.base import Basis, Kernel, KernelCost, Mergeable, Reweighted
from jaxmetrics._src.summaries.packed import (
    Blocking,
    Layout,
    block_totals,
    counts_by_lane,
    dot,
    selection,
    staggered,
    unpacked,
)
from jaxmetrics._src.summaries.ranking import sort_order

# With fewer rows in all, or for each bin, a histogram's scatter is as quick as sorting them.
_ROWS_WORTH_SORTING, _ROWS_PER_BIN = 4096, 16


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
    """`Sums` of whatever a function makes of the inputs."""

    features: Callable[..., Array]

    def terms(self, weights: Array, /, *inputs: PyTree) -> Shaped[Array, "rows *k"]:
        return self.features(*inputs)


@dataclass(frozen=True)
class ColumnWeights(Sums):
    """The total weight, or that of each column if their cells have weights of their own."""

    def terms(self, weights: Array, /, *inputs: PyTree) -> Float[Array, "rows *k"]:
        return jnp.ones_like(weights)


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

    bins: Int[Array, "rows *entries"]  # Flat indices into the histogram.
    amounts: Float[Array, "rows *entries"] | None = None  # None if they are all 1.

    def in_tables(self, tables: Int[Array, " rows"], size: int) -> Self:
        """For several tables of this size laid end to end, of which each row adds to one."""
        return self._replace(bins=self.bins + size * along_rows(tables, self.bins))

    def sums(self, weights: Array, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
        added = jnp.broadcast_to(along_rows(weights, self.bins), self.bins.shape)
        added = added if self.amounts is None else added * self.amounts
        return segment_sums(added.ravel(), self.bins.ravel(), math.prod(shape)).reshape(shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Binned:
    """What a `Histogram` prepares."""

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
        (bins, amounts), shape = prepared.entries, prepared.shape
        if amounts is not None or bins.size >= 2**31:
            return self.finish(prepared, weights)
        added = jnp.broadcast_to(along_rows(weights > 0, bins), bins.shape).astype(jnp.int32)
        counts = add_at(jnp.zeros(math.prod(shape), jnp.int32), bins.ravel(), added.ravel())
        return counts.astype(weights.dtype).reshape(shape)

    def for_replicates(self, prepared: Binned, units: Units) -> Kernel | Reweighted:
        """A group or a sequence gets a table of its own, so that a replicate costs by the unit.

        Many rows in few bins are sorted by bin, so that a replicate needs no scatter.
        """
        size, entries = math.prod(prepared.shape), prepared.entries
        n_rows = len(units.weights)
        if units.size < n_rows and table_by_unit_pays(units.size * size, entries.bins.size):
            unit_of_row = units.counts(jnp.arange(units.size, dtype=jnp.int32))
            by_unit = entries.in_tables(unit_of_row, size)
            return UnitFeatures.of(by_unit.sums(units.weights, (units.size, *prepared.shape)))

        worth_sorting = n_rows >= max(_ROWS_WORTH_SORTING, _ROWS_PER_BIN * size)
        sortable = units.packed and entries.amounts is None and units.weights.ndim == 1
        if not (worth_sorting and sortable):
            return super().for_replicates(prepared, units)

        # Each entry becomes an observation of its own, and its bin a slice.
        per_row = count_numbers(entries.bins, axis=1)
        weights = repeated(units.weights, per_row)
        of_entries = replace(units, weights=weights, positions=units.positions * per_row)
        by_bin = Slices(entries.bins.ravel(), size)
        sums = features_of(of_entries, by_bin, jnp.ones_like(weights))
        return Converted(sums, bind(_as_tables, shape=prepared.shape))


def _as_tables(sums: Array, *, shape: tuple[int, ...]) -> Array:
    return sums.reshape(-1, *shape)


def rescalings(
    first: Array, second: Array, first_used: Array, second_used: Array
) -> tuple[Array, Array, Array]:
    """The larger of two scales, and the factor that takes each to it. Zeros fit any scale."""
    first, second = jnp.where(first_used, first, 0), jnp.where(second_used, second, 0)
    common = jnp.maximum(first, second)
    return jnp.where(common == 0, 1, common), ratio(first, common, 0), ratio(second, common, 0)


# --------------------------------------------------------------------------------------------------
# Kernels
# --------------------------------------------------------------------------------------------------


# Beyond these, a matmul repays the cost of writing out the weights.
_FEW_FEATURES = 16
# A matmul passes over this many numbers of a table in less time than a gather takes for one entry.
_NUMBERS_PER_ENTRY = 8
_MOST_NUMBERS = 2**24


def table_by_unit_pays(numbers: int, entries: int) -> bool:
    """Whether a table of so many numbers, mostly zeros, is quicker than its entries one by one."""
    return numbers <= min(_NUMBERS_PER_ENTRY * entries, _MOST_NUMBERS)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UnitFeatures:
    """The totals of each unit, so that a resample costs by the unit and not by the row."""

    table: Array  # (lanes, features, more blocks) if they are few, and else (units, features).
    shape: TreeShape = field(metadata={"static": True})
    # A first feature, of ones, is left out of the table, since its sum is that of the counts.
    counts_first: bool = field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, totals: PyTree[Float[Array, "units ..."]]) -> Self:
        x = flat(totals, leading=1)
        return cls(staggered(x) if x.shape[1] <= _FEW_FEATURES else x, TreeShape.of(totals, 1))

    @property
    def cost(self) -> KernelCost:
        return "units"

    def statistics(self, drawn: UnitCounts) -> PyTree:
        if self.table.ndim == 3:
            sums = total(materialised(dot(counts_by_lane(drawn), self.table)))
        else:
            sums = self._by_matmul(drawn.counts.astype(working_float()))
        if not self.counts_first:
            return self.shape.unflatten(sums)
        count = drawn.counts.sum(axis=1) if drawn.packed is None else total_count(drawn.packed)
        return count.astype(sums.dtype), self.shape.unflatten(sums)

    def _by_matmul(self, weights: Float[Array, "replicates units"]) -> Float[Array, "replicates k"]:
        """A product for each block of units, and then an accurate sum of those."""
        block = min(BLOCK, len(self.table))
        padded = jnp.pad(weights, [(0, 0), (0, -len(self.table) % block)])
        weights = padded.reshape(len(weights), -1, block)
        table = pad_rows(self.table, block).reshape(-1, block, self.table.shape[1])
        # At a lower precision a GPU would round to TF32.
        return total(jnp.einsum("rbu,buk->rkb", weights, table, precision=lax.Precision.HIGHEST))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SlicedFeatures:
    """The features of rows that are sorted by slice, for slices too many to give each a column."""

    table: Float[Array, "lanes features more_blocks"]
    layout: Layout
    segments: Segmentation
    shape: TreeShape = field(metadata={"static": True})

    @classmethod
    def of(cls, units: Units, slices: Slices, features: PyTree) -> Self:
        weighed = jax.tree.map(lambda x: x * along_rows(units.weights, x), features)
        x = sums_of_runs(flat(weighed, leading=1), slices.repeat)
        order = sort_order(slices.codes.astype(jnp.uint32)[:, None])
        blocking = Blocking.of(Segments.of(take(slices.codes, order), slices.size))
        # The sample weights are in the table, so the layout need only gather the counts.
        positions = units.positions // slices.repeat
        unweighted = Units(jnp.ones_like(x[:, 0]), units.of_row, units.size, False, positions)
        table = staggered(blocking.moved(take(x, order)))
        layout = blocking.layout(unweighted, order)
        return cls(table, layout, blocking.segments, TreeShape.of(features, 1))

    @property
    def cost(self) -> KernelCost:
        return self.layout.cost

    def statistics(self, drawn: UnitCounts) -> PyTree:
        by_block = dot(unpacked(self.layout.weights(drawn).counts[:, None]), self.table)
        return self.shape.unflatten(block_totals(self.segments, by_block).swapaxes(1, 2))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Indicators:
    """Features that are 0 or 1, of rows that all weigh 1. Their counts add up while packed.

    Under the counts 0x00012011, a feature of rows 1 and 3 has the digit sum of
    `0x00012011 & 0x0000F0F0 = 0x00002010`, which is 3.
    """

    selections: UInt32[Array, "features blocks"]  # Of the rows in which each feature is 1.
    shape: tuple[int, ...] = field(metadata={"static": True})  # Of one row's features.

    @classmethod
    def if_possible(cls, units: Units, slices: Slicing, features: Array) -> Self | None:
        few = count_numbers(features, axis=1) <= _FEW_FEATURES
        if not (few and units.packed and _are_plain_rows(units, slices)):
            return None
        return cls(selection(flat(features, leading=1).T > 0), features.shape[1:])

    @property
    def cost(self) -> KernelCost:
        return "units"

    def statistics(self, drawn: UnitCounts) -> Array:
        assert drawn.packed is not None
        counts = total_count(drawn.packed[:, None] & self.selections[None])
        return counts.astype(working_float()).reshape(-1, *self.shape)


class _NeverEmpty(NamedTuple):
    """The kernel of `TotalWeight` where there are no weights or slices.

    A replicate asks only whether it has any data. Such a resample always does, so 1 serves as well
    as the true total, and spares a pass over the counts.
    """

    @property
    def cost(self) -> KernelCost:
        return "units"

    def statistics(self, drawn: UnitCounts) -> Float[Array, " replicates"]:
        return jnp.ones(len(drawn.counts), working_float())


Features: TypeAlias = UnitFeatures | SlicedFeatures


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Converted:
    """The kernel of a summary whose statistics are `convert(sums, *operands)`."""

    features: Features  # It gives the sums, with a first axis of replicates.
    convert: Callable[..., PyTree] = field(metadata={"static": True})
    operands: tuple[Array, ...] = ()  # The same in every replicate.

    @property
    def cost(self) -> KernelCost:
        return self.features.cost

    def statistics(self, drawn: UnitCounts) -> PyTree:
        return self.convert(self.features.statistics(drawn), *self.operands)


def features_of(
    units: Units, slices: Slicing, features: PyTree[Float[Array, "rows ..."]]
) -> Features:
    """The kernel whose statistics are the weighted sums of these features in each slice."""
    if isinstance(slices, Whole):
        return UnitFeatures.of(jax.tree.map(units.totals, features))
    width = count_numbers(features, axis=1)
    numbers, entries = units.size * slices.size * width, len(slices.codes) * width
    if units.packed and not table_by_unit_pays(numbers, entries):
        return SlicedFeatures.of(units, slices, features)
    return UnitFeatures.of(jax.tree.map(lambda x: units.totals_by_slice(x, slices), features))


def weight_and_features_of(units: Units, slices: Slicing, features: PyTree) -> Features:
    """`features_of`, whose statistics are a pair: the total weight, and the sums."""
    if _are_plain_rows(units, slices):
        return replace(UnitFeatures.of(jax.tree.map(units.totals, features)), counts_first=True)
    return features_of(units, slices, (jnp.ones_like(units.weights), features))


def _are_plain_rows(units: Units, slices: Slicing) -> bool:
    """Whether each unit is one observation of weight 1, and all are summed together."""
    one_each = units.of_row is None and units.weights.shape == (units.size,)
    return one_each and not units.weighted and isinstance(slices, Whole)
