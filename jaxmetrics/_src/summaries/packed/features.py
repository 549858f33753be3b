"""Weighted sums of the rows' features, in many resamples at once."""

from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.limits import cells
from jaxmetrics._src.core.numerics import TreeShape, along_rows, flat, pad_rows, working_float
from jaxmetrics._src.core.slices import Segmentation, Segments, Slices, Slicing, Whole, sums_of_runs
from jaxmetrics._src.core.sums import BLOCK, take, total
from jaxmetrics._src.core.units import UnitCounts, Units, total_count
from jaxmetrics._src.summaries.packed.blocks import Blocking, Layout, block_totals, selection
from jaxmetrics._src.summaries.packed.lanes import counts_by_lane, dot, staggered, unpacked
from jaxmetrics._src.summaries.ranking import sort_order

# Beyond these, a matmul repays the cost of writing out the weights.
_FEW_FEATURES = 16
# A matmul passes over this many cells of a table in less time than a gather takes for one entry.
_CELLS_PER_ENTRY = 8
_MOST_CELLS = 2**24


def table_by_unit_pays(cells: int, entries: int) -> bool:
    """Whether a table of so many cells, mostly zeros, is quicker than its entries one by one."""
    return cells <= min(_CELLS_PER_ENTRY * entries, _MOST_CELLS)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UnitFeatures:
    """The totals of each unit, so that a resample costs by the unit and not by the row."""

    table: Array  # (lanes, features, more blocks) if they are few, and else (units, features).
    shape: TreeShape = field(metadata={"static": True})
    # A first part, of ones, is left out of the table, since its sum is that of the counts.
    counts_first: bool = field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, totals: PyTree[Float[Array, "units ..."]]) -> Self:
        x = flat(totals, leading=1)
        return cls(staggered(x) if x.shape[1] <= _FEW_FEATURES else x, TreeShape.of(totals, 1))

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
        block = min(BLOCK, len(self.table))
        totals = jnp.einsum(
            "rbu,buk->rkb",
            jnp.pad(weights, [(0, 0), (0, -len(self.table) % block)]).reshape(
                len(weights), -1, block
            ),
            pad_rows(self.table, block).reshape(-1, block, self.table.shape[1]),
            precision=lax.Precision.HIGHEST,  # A GPU would otherwise round to TF32.
        )
        return total(totals)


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
        runs = Units(
            jnp.ones_like(x[:, 0]),
            units.of_row,
            units.size,
            False,
            units.positions // slices.repeat,
        )
        table = staggered(blocking.moved(take(x, order)))
        return cls(
            table, blocking.layout(runs, order), blocking.segments, TreeShape.of(features, 1)
        )

    def statistics(self, drawn: UnitCounts) -> PyTree:
        by_block = dot(unpacked(self.layout.weights(drawn).counts[:, None]), self.table)
        return self.shape.unflatten(block_totals(self.segments, by_block).swapaxes(1, 2))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Indicators:
    """Features that are 0 or 1, of rows that all weigh 1. Their counts add up while packed."""

    selections: UInt32[Array, "features blocks"]
    shape: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def if_possible(cls, units: Units, slices: Slicing, features: Array) -> Self | None:
        few = cells(features, axis=1) <= _FEW_FEATURES
        if not (few and units.packed and _are_plain_rows(units, slices)):
            return None
        return cls(selection(flat(features, leading=1).T > 0), features.shape[1:])

    def statistics(self, drawn: UnitCounts) -> Array:
        assert drawn.packed is not None
        counts = total_count(drawn.packed[:, None] & self.selections[None])
        return counts.astype(working_float()).reshape(-1, *self.shape)


Features: TypeAlias = UnitFeatures | SlicedFeatures


def features_of(
    units: Units, slices: Slicing, features: PyTree[Float[Array, "rows ..."]]
) -> Features:
    """The kernel whose statistics are the weighted sums of these features in each slice."""
    if isinstance(slices, Whole):
        return UnitFeatures.of(jax.tree.map(units.totals, features))
    width = cells(features, axis=1)
    if units.packed and not table_by_unit_pays(
        units.size * slices.size * width, len(slices.codes) * width
    ):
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
