"""Sorted rows in blocks of 8, and the weights that each resample gives them."""

from dataclasses import replace
from typing import NamedTuple, Self, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.slices import OneSegment, Segmentation, Segments
from jaxmetrics._src.core.sums import add_at, take_along_rows
from jaxmetrics._src.core.units import (
    FULL,
    LANES,
    UnitCounts,
    Units,
    crossed,
    in_blocks,
    lane_total,
    pack,
)
from jaxmetrics._src.summaries.packed.lanes import add_up, unpacked
from jaxmetrics._src.summaries.ranking import Ranking

ByLane: TypeAlias = list[Float[Array, "replicates blocks"]]
_GRAIN = 32


def selection(chosen: Bool[Array, "*k rows"]) -> UInt32[Array, "*k blocks"]:
    """For `Weights.only`."""
    return pack(chosen) * FULL


def block_totals(
    segments: Segmentation, by_block: Float[Array, "replicates *k blocks"]
) -> Float[Array, "replicates ..."]:
    by_block = materialised(by_block)
    if isinstance(segments, OneSegment):
        return segments.total(by_block)
    if segments.grain > 1:  # A plain sum is many times quicker than a scan.
        grains = by_block.reshape(*by_block.shape[:-1], -1, segments.grain)
        by_block, segments = materialised(grains.sum(axis=-1)), segments.by_grain()
    return segments.at_end(segments.scan(lax.add, by_block))


class PackedWeights(NamedTuple):
    """Of each row in each replicate: its packed count, times its own weight if it has one."""

    counts: UInt32[Array, "replicates blocks"]
    own: Float[Array, "lanes blocks"] | None

    def only(self, rows: UInt32[Array, " blocks"]) -> Self:
        return self._replace(counts=self.counts & rows[None])

    def by_lane(self) -> ByLane:
        floats = unpacked(self.counts)
        return floats if self.own is None else [*map(lax.mul, floats, jnp.split(self.own, LANES))]

    def by_block(self) -> Float[Array, "replicates blocks"]:
        if self.own is None:
            return lane_total(self.counts).astype(working_float())
        return add_up(self.by_lane())


class Layout(NamedTuple):
    """`Units` for rows in blocks."""

    counted: UInt32[Array, " blocks"] | None
    places: Int[Array, "lanes blocks"] | None  # Of each row's unit in `UnitCounts.by_unit`.
    own: Float[Array, "lanes blocks"] | None

    @classmethod
    def of(cls, units: Units, order: Int[Array, " rows"] | None) -> Self:
        if order is None and units.positions > 1:
            order = jnp.arange(len(units.weights), dtype=jnp.int32)
        units = units.arranged(order)
        own = in_blocks(units.weights).T if units.weighted else None
        if units.of_row is None:
            return cls(None, None, own)
        places = lane_major(in_blocks(units.of_row).T, units.size)
        return cls(selection(units.weights > 0), places, own)

    def weights(self, drawn: UnitCounts) -> PackedWeights:
        assert drawn.packed is not None and drawn.by_unit is not None
        if self.places is None or self.counted is None:
            return PackedWeights(drawn.packed, self.own)
        # One gather serves the 8 replicates that share a word.
        gathered = materialised(take_along_rows(drawn.by_unit, self.places))
        counts = lax.collapse(crossed(gathered), 0, 2)[: len(drawn.packed)]
        return PackedWeights(materialised(counts & self.counted[None]), self.own)


class Blocking(NamedTuple):
    """Where sorted rows go if no block is to hold rows of two slices. Fillers have no weight."""

    places: Int[Array, " rows"] | None  # None if there is one slice, so that no row moves.
    segments: Segmentation  # Of the blocks.

    @classmethod
    def of(cls, segments: Segmentation) -> Self:
        if isinstance(segments, OneSegment):
            return cls(None, segments)
        rows, size = len(segments.ids), len(segments.starts)
        # Long slices are filled to whole grains of blocks, if that adds at most an eighth.
        grain = _GRAIN if rows >= 8 * size * LANES * _GRAIN else 1
        step = LANES * grain
        blocks = grain * -(-(rows + (step - 1) * size) // step)  # Enough, whatever their sizes.
        own_blocks = grain * ((segments.ends - segments.starts + step - 1) // step)
        ends = jnp.cumsum(own_blocks, dtype=jnp.int32)
        starts = ends - own_blocks
        places = jnp.arange(rows, dtype=jnp.int32) + segments.spread(
            LANES * starts - segments.starts
        )
        beginning = add_at(jnp.zeros(blocks + 1, jnp.int32), starts[1:], jnp.ones_like(starts[1:]))
        ids = jnp.cumsum(beginning, dtype=jnp.int32)
        return cls(places, Segments(ids[:blocks], starts, ends.at[-1].set(blocks), grain))

    def moved(self, x: Shaped[Array, "rows *k"]) -> Shaped[Array, "places *k"]:
        """With zeros for the fillers."""
        if self.places is None or isinstance(self.segments, OneSegment):
            return x
        zeros = jnp.zeros_like(x, shape=(LANES * len(self.segments.ids), *x.shape[1:]))
        return zeros.at[self.places].set(x, unique_indices=True)

    def ranking(self, ranking: Ranking) -> Ranking:
        """Only its runs of ties are of use. Each filler is a run of its own."""
        if self.places is None:
            return ranking
        rows = jnp.arange(len(self.places), dtype=jnp.int32)
        first, last = (self.moved(bound - rows) for bound in (ranking.first, ranking.last))
        places = jnp.arange(len(first), dtype=jnp.int32)
        return Ranking(None, places + first, places + last, OneSegment())

    def layout(self, units: Units, order: Int[Array, " rows"] | None) -> Layout:
        if self.places is None:
            return Layout.of(units, order)
        units = units.arranged(order)
        assert units.of_row is not None  # Rows in slices always have an order.
        units = replace(units, weights=self.moved(units.weights), of_row=self.moved(units.of_row))
        return Layout.of(units, None)


def lane_major(rows: Int[Array, "*k"], length: int) -> Int[Array, "*k"]:
    """Where rows stand among `length` when all of lane 0 come first, then lane 1, and so on."""
    return (rows & LANES - 1) * -(-length // LANES) + (rows >> LANES.bit_length() - 1)
