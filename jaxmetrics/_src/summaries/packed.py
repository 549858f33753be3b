"""What the kernels are built of: weights, ranks and sums, straight from packed counts.

`core/units.py` packs the counts of a *block* of 8 units into one word, a *lane* each. On a CPU the
slow steps of a replicate are gathers and prefix sums, which are not vectorised. Here they run once
for each word, where the plain summaries run them once for each row. What lies inside a block is a
Python loop over its 8 lanes, which compiles to one vectorised pass with the metric's arithmetic.
So a number for each row is held as `ByLane`: 8 arrays, of which the i-th has row i of every block.

A kernel of ranks takes these steps. Each has its plain counterpart:

    `Layout.weights`        the counts in sorted order       `Ranking.arrange_weights`
    `PackedWeights.only`    those of one class               `weights * positive`
    `Runs.sweep`            the weight below each row        `Ranking.midranks`
    `block_totals`          the sum over each slice          `segments.total`

`Blocking` first moves the rows so that no block holds two slices, and does nothing if there are no
slices. `Tally` is the packed `RunningTotals`. The last section serves the kernels of `sums.py`. The
kernels themselves stand beside their summaries: start with `PackedAreaUnderRoc` in `areas.py`.
"""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.numerics import along_rows, ratio, working_float
from jaxmetrics._src.core.slices import OneSegment, Segmentation, Segments
from jaxmetrics._src.core.sums import add_at, take, take_along_rows
from jaxmetrics._src.core.units import (
    FULL,
    LANES,
    UnitCounts,
    Units,
    crossed,
    in_blocks,
    lane,
    lane_total,
    pack,
)
from jaxmetrics._src.summaries.base import KernelCost
from jaxmetrics._src.summaries.ranking import Ranking

# --------------------------------------------------------------------------------------------------
# The weights of sorted rows
# --------------------------------------------------------------------------------------------------


ByLane: TypeAlias = list[Float[Array, "replicates blocks"]]
_GRAIN = 32  # So many blocks of a long slice are added by a plain sum, before the scan.
_LANE_BITS = LANES.bit_length() - 1  # A row's number is its block, and then so many bits of lane.


def selection(chosen: Bool[Array, "*k rows"]) -> UInt32[Array, "*k blocks"]:
    """Words with the lanes of the chosen rows full: [1, 0, 1] gives 0x00000F0F."""
    return pack(chosen) * FULL


def unpacked(counts: UInt32[Array, "*k"]) -> list[Float[Array, "*k"]]:
    """The 8 lanes of the words, as floats."""
    # Through a signed integer, which a CPU converts in one step.
    signed = (lax.convert_element_type(lane(counts, i), np.int32) for i in range(LANES))
    return [lax.convert_element_type(x, working_float()) for x in signed]


def add_up(by_lane: Iterable[Array]) -> Array:
    return functools.reduce(lax.add, by_lane)


def block_totals(
    segments: Segmentation, by_block: Float[Array, "replicates *k blocks"]
) -> Float[Array, "replicates ..."]:
    """The sum over the blocks of each slice, as a last axis if there are slices."""
    by_block = materialised(by_block)
    if isinstance(segments, OneSegment):
        return segments.total(by_block)
    if segments.grain > 1:  # A plain sum is many times quicker than a scan.
        grains = by_block.reshape(*by_block.shape[:-1], -1, segments.grain)
        by_block, segments = materialised(grains.sum(axis=-1)), segments.by_grain()
    return segments.at_end(segments.scan(lax.add, by_block))


class PackedWeights(NamedTuple):
    """The weight of each row in each replicate: its packed count, times any sample weight."""

    counts: UInt32[Array, "replicates blocks"]
    sample_weights: Float[Array, "lanes blocks"] | None  # None if they are all 1.

    def only(self, rows: UInt32[Array, " blocks"]) -> Self:
        """With a count of 0 outside a `selection` of rows."""
        return self._replace(counts=self.counts & rows[None])

    def by_lane(self) -> ByLane:
        counts = unpacked(self.counts)
        if self.sample_weights is None:
            return counts
        return list(map(lax.mul, counts, jnp.split(self.sample_weights, LANES)))

    def by_block(self) -> Float[Array, "replicates blocks"]:
        """The total weight of each block. Without sample weights, nothing is unpacked."""
        if self.sample_weights is None:
            return lane_total(self.counts).astype(working_float())
        return add_up(self.by_lane())


class Layout(NamedTuple):
    """How counts of units become `PackedWeights` of rows, in the order that a kernel wants.

    Sorted rows lie anywhere among the units, so their counts must be gathered. The gather reads
    `UnitCounts.by_unit`, in which a word holds one unit's counts in 8 replicates, and so serves all
    8. `crossed` then turns the words of 8 neighbouring rows into one word for each replicate:

                     gathered                    crossed
        row 0        0x......31     replicate 0  0x.....201
        row 1        0x......10     replicate 1  0x.....013
        row 2        0x......02

    If the rows are the units and stay in their order, the sampler's words serve as they are.
    """

    # These two are None if nothing need be gathered.
    counted: UInt32[Array, " blocks"] | None  # Selects the rows that are not masked or fillers.
    places: Int[Array, "lanes blocks"] | None  # Of each row's unit in `UnitCounts.by_unit`.
    sample_weights: Float[Array, "lanes blocks"] | None  # None if they are all 1.

    @classmethod
    def of(cls, units: Units, order: Int[Array, " rows"] | None) -> Self:
        if order is None and units.positions > 1:
            order = jnp.arange(len(units.weights), dtype=jnp.int32)
        units = units.arranged(order)
        sample_weights = in_blocks(units.weights).T if units.weighted else None
        if units.of_row is None:
            return cls(None, None, sample_weights)
        places = lane_major(in_blocks(units.of_row).T, units.size)
        return cls(selection(units.weights > 0), places, sample_weights)

    @property
    def cost(self) -> KernelCost:
        return "rows" if self.places is None else "gathered rows"

    def weights(self, drawn: UnitCounts) -> PackedWeights:
        assert drawn.packed is not None and drawn.by_unit is not None
        if self.places is None or self.counted is None:
            return PackedWeights(drawn.packed, self.sample_weights)
        # One gather serves the 8 replicates that share a word.
        gathered = materialised(take_along_rows(drawn.by_unit, self.places))
        counts = lax.collapse(crossed(gathered), 0, 2)[: len(drawn.packed)]
        return PackedWeights(materialised(counts & self.counted[None]), self.sample_weights)


class Blocking(NamedTuple):
    """Where sorted rows go if no block is to hold rows of two slices.

    Slices of 3 and 9 rows take the places 0 to 2 and 8 to 16. The other places hold fillers, which
    have no weight. A sum over a slice is then a sum over whole blocks.
    """

    places: Int[Array, " rows"] | None  # None if there is one slice, so that no row moves.
    segments: Segmentation  # Of the blocks.

    @classmethod
    def of(cls, segments: Segmentation) -> Self:
        if isinstance(segments, OneSegment):
            return cls(None, segments)
        n_rows, n_slices = len(segments.ids), len(segments.starts)
        # Long slices are filled to whole grains of blocks, if that adds at most an eighth.
        grain = _GRAIN if n_rows >= 8 * n_slices * LANES * _GRAIN else 1
        grain_rows = LANES * grain
        most_places = n_rows + (grain_rows - 1) * n_slices  # Whatever the slices' sizes.
        n_blocks = grain * -(-most_places // grain_rows)

        slice_blocks = grain * ((segments.ends - segments.starts + grain_rows - 1) // grain_rows)
        ends = jnp.cumsum(slice_blocks, dtype=jnp.int32)
        starts = ends - slice_blocks
        rows = jnp.arange(n_rows, dtype=jnp.int32)
        places = rows + segments.spread(LANES * starts - segments.starts)

        # A block's slice is the number of later slices that have begun by then.
        begun = add_at(jnp.zeros(n_blocks + 1, jnp.int32), starts[1:], jnp.ones_like(starts[1:]))
        ids = jnp.cumsum(begun, dtype=jnp.int32)
        return cls(places, Segments(ids[:n_blocks], starts, ends.at[-1].set(n_blocks), grain))

    def moved(self, x: Shaped[Array, "rows *k"]) -> Shaped[Array, "places *k"]:
        """The sorted rows `x` in their places, with zeros for the fillers."""
        if self.places is None or isinstance(self.segments, OneSegment):
            return x
        zeros = jnp.zeros_like(x, shape=(LANES * len(self.segments.ids), *x.shape[1:]))
        return zeros.at[self.places].set(x, unique_indices=True)

    def ranking(self, ranking: Ranking) -> Ranking:
        """The runs of ties of the moved rows, with no order. Each filler is a run of its own."""
        if self.places is None:
            return ranking
        rows = jnp.arange(len(self.places), dtype=jnp.int32)
        first, last = (self.moved(bound - rows) for bound in (ranking.first, ranking.last))
        places = jnp.arange(len(first), dtype=jnp.int32)
        return Ranking(None, places + first, places + last, OneSegment())

    def layout(self, units: Units, order: Int[Array, " rows"] | None) -> Layout:
        """What brings the units' counts to the moved rows, which `order` had sorted."""
        if self.places is None:
            return Layout.of(units, order)
        units = units.arranged(order)
        assert units.of_row is not None  # Rows in slices always have an order.
        units = replace(units, weights=self.moved(units.weights), of_row=self.moved(units.of_row))
        return Layout.of(units, None)


def lane_major(rows: Int[Array, "*k"], length: int) -> Int[Array, "*k"]:
    """Where rows stand among `length` when all of lane 0 come first, then lane 1, and so on."""
    n_blocks = -(-length // LANES)
    return (rows & (LANES - 1)) * n_blocks + (rows >> _LANE_BITS)


# --------------------------------------------------------------------------------------------------
# Ranks
# --------------------------------------------------------------------------------------------------


_EXACT = 2**24  # Up to here, float32 holds every whole number.
_BEGINNINGS, _ENDS = 0, 1  # The two sides of a run, as the arrays of `Runs` hold them.


def _as_met(by_lane: list[Array], downward: bool) -> list[Array]:
    """The lanes in the order in which a sweep meets them."""
    return by_lane[::-1] if downward else by_lane


class Runs(NamedTuple):
    """The runs of ties of a ranking, as a sweep over blocks needs them.

    Each array has one row for the runs' beginnings and one for their ends. If rows 6 to 9 of 16 tie
    and no others do, then for the two blocks:

                  beginnings                  ends
        bounds    0x0FFFFFFF  0xFFFFFF00      0x00FFFFFF  0xFFFFFFF0
        open      0x00000000  0x000000FF      0xFF000000  0x00000000
        edges     0           0               1           1
    """

    bounds: UInt32[Array, "2 blocks"]  # Selects the rows that are first in their run, or last.
    open: UInt32[Array, "2 blocks"]  # Selects those whose run begins, or ends, in another block.
    edges: Int[Array, "2 blocks"]  # Where a block's first run begins, and its last one ends.
    segments: Segmentation  # Of the blocks.

    @classmethod
    def of(cls, ranking: Ranking, blocking: Blocking) -> Self:
        ranking = blocking.ranking(ranking)
        ends = jnp.stack([ranking.first, ranking.last])
        rows = lax.broadcasted_iota(ends.dtype, ends.shape, 1)
        is_bound = ends == rows
        is_open = (ends >> _LANE_BITS) != (rows >> _LANE_BITS)
        bounds, open_rows = selection(jnp.stack([is_bound, is_open]))
        blocks = in_blocks(ends >> _LANE_BITS)
        edges = jnp.stack([blocks[0, :, 0], blocks[1, :, -1]])
        return cls(bounds, open_rows, edges, blocking.segments)

    def sweep(self, weights: PackedWeights, *, downward: bool = False) -> "BlockSweep":
        """Running totals: a prefix sum over the blocks' totals, and then 8 additions in each."""
        by_block = materialised(weights.by_block())
        before = materialised(self.segments.sums_before(by_block, reverse=downward))
        by_lane = _as_met(weights.by_lane(), downward)
        running = list(itertools.accumulate(by_lane, lax.add, initial=before))
        return BlockSweep(self, weights, by_block, running, downward)

    def balance(self, weights: PackedWeights) -> ByLane:
        """`Ranking.balance`, as a share of the total weight."""
        upward = self.sweep(weights)
        whole = self.segments.spread(upward.total)
        # Small whole numbers cannot cancel, so they need only one sweep.
        if weights.sample_weights is None and weights.counts.shape[1] * LANES * FULL < _EXACT:
            above = [lax.sub(whole, x) for x in upward.after_ties()]
        else:
            above = self.sweep(weights, downward=True).before_ties()
        unit = materialised(ratio(1.0, whole, 0))
        return [lax.mul(x, unit) for x in map(lax.sub, upward.before_ties(), above)]


class BlockSweep(NamedTuple):
    """The weight met on the way from the lowest row up, or from the highest down.

    Tied rows must all get the running total from one bound of their run. `Ranking` gathers it for
    each row. Here it is handed on from lane to lane, and replaced wherever a new run begins:

        weight            1  0  2  1  1
        first in its run  y  y  y  n  y
        running           0  1  1  3  4  5
        before_ties       0  1  1  1  4
        after_ties        1  1  4  4  5      handed on in the other direction

    Only a run that reaches into another block needs a gather, and that is one for each block.
    """

    runs: Runs
    weights: PackedWeights  # What is swept.
    by_block: Float[Array, "replicates blocks"]  # The total of each block.
    running: ByLane  # On meeting each lane in turn, and at the block's end.
    downward: bool

    @property
    def total(self) -> Float[Array, "replicates *slices"]:
        at_end = functools.partial(self.runs.segments.at_end, reverse=self.downward)
        return at_end(self.running[0]) + at_end(self.by_block)

    def before_ties(self) -> ByLane:
        """For each row, the weight met before its run."""
        near, far = self._sides
        return self._spread(near, ~self.runs.open[far], self.running[:-1])

    def after_ties(self) -> ByLane:
        """For each row, the weight met by the end of its run."""
        near, far = self._sides
        return self._spread(far, self.runs.open[near], self.running[1:][::-1])

    @property
    def _sides(self) -> tuple[int, int]:
        """The side of a run that the sweep meets first, and the one that it meets last."""
        return (_ENDS, _BEGINNINGS) if self.downward else (_BEGINNINGS, _ENDS)

    def _spread(self, side: int, passed: Array, at_bounds: ByLane) -> ByLane:
        """Give each row the value at one bound of its run. `at_bounds` starts from that side.

        A block's `passed` rows are those met before the bound of a run that it shares with others.
        So each block can offer the total at that bound, and takes the offer of the block in which
        its outermost run has its bound. That value holds until a lane is a bound itself.
        """
        offered = materialised(self.running[0] + self.weights.only(passed).by_block())
        value = materialised(take_along_rows(offered, self.runs.edges[side]))
        # No value is negative, but without this the compiler gives each lane's test its own pass.
        bounds = jnp.where(value < 0, 0, self.runs.bounds[side][None])
        lanes = reversed(range(LANES)) if side == _ENDS else range(LANES)
        by_lane = {}
        for number, at_bound in zip(lanes, at_bounds, strict=True):
            lane_bits = np.uint32(FULL << (4 * number))
            is_bound = lax.ne(lax.bitwise_and(bounds, lane_bits), np.uint32(0))
            value = lax.select(is_bound, at_bound, value)
            by_lane[number] = value
        return [by_lane[number] for number in range(LANES)]


# --------------------------------------------------------------------------------------------------
# Running totals, read at a few places
# --------------------------------------------------------------------------------------------------


class Tally(NamedTuple):
    """`RunningTotals` of many resamples, kept for each block and read at a few places.

    A search first finds its block among the totals in `before`, and unpacks only that block.

    A place counts the rows that were passed so far, with any that fill up a block. Places and
    limits have an axis of replicates, then any of slices, and then any of targets. Blocks are
    numbered in the order in which they are passed.
    """

    weights: PackedWeights
    before: Float[Array, "replicates blocks"]  # The weight passed on reaching each block.
    total: Float[Array, "replicates *slices"]
    segments: Segmentation  # Of the blocks, in the order in which they are passed.
    falling: bool  # Whether the rows are passed from the highest down.

    @classmethod
    def of(cls, weights: PackedWeights, segments: Segmentation, *, falling: bool) -> Self:
        by_block = materialised(weights.by_block())
        before = materialised(segments.sums_before(by_block, reverse=falling))
        at_end = functools.partial(segments.at_end, reverse=falling)
        total = at_end(before) + at_end(by_block)
        return cls(weights, before, total, segments.reversed() if falling else segments, falling)

    def at(self, places: Int[Array, "replicates *k"]) -> Float[Array, "replicates *k"]:
        """The weight passed at these places."""
        block = jnp.minimum(places // LANES, self._bounds(places)[1])
        passed = places - LANES * block
        start, *by_lane = self._opened(block)
        return start + add_up(jnp.where(passed > i, x, 0) for i, x in enumerate(by_lane))

    def last_within(self, limits: Float[Array, "replicates *k"]) -> Int[Array, "replicates *k"]:
        """The last place at which the weight passed is at most each limit."""
        first, last = self._bounds(limits)
        steps = self.before.shape[1].bit_length()

        def halve(step: Array, block: Array) -> Array:
            """A step of a binary search: move on by half the last stride, if within the limit."""
            stride = 1 << (steps - 1 - step)
            tried = jnp.minimum(block + stride, last)
            return jnp.where(self._read(self.before, tried) <= limits, tried, block)

        start = first + jnp.zeros_like(limits, jnp.int32)
        block = lax.fori_loop(jnp.int32(0), jnp.int32(steps), halve, start)
        _, *through = itertools.accumulate(self._opened(block), lax.add)
        return LANES * block + add_up((x <= limits).astype(block.dtype) for x in through)

    def _bounds(self, like: Array) -> tuple[Array, Array]:
        """The first and the last block of each slice. An empty slice borrows one."""
        starts, ends = self.segments.bounds(self.before.shape[1])
        last = jnp.maximum(ends - 1, 0)
        return along_rows(jnp.minimum(starts, last)[None], like), along_rows(last[None], like)

    def _opened(self, block: Array) -> list[Array]:
        """The total before a block, and then the weights of its rows as they are passed."""
        start, counts = self._read(self.before, block), self._read(self.weights.counts, block)
        start, counts = materialised([start, counts])
        by_lane, factors = unpacked(counts), self.weights.sample_weights
        if factors is not None:
            by_lane = [x * take(factors[i], self._stored(block)) for i, x in enumerate(by_lane)]
        return [start, *_as_met(by_lane, self.falling)]

    def _read(self, x: Shaped[Array, "replicates blocks"], block: Array) -> Array:
        """Each replicate's entries of `x`, at blocks of its own."""
        first = x.shape[1] * lax.broadcasted_iota(block.dtype, block.shape, 0)
        return take(x.ravel(), first + self._stored(block))

    def _stored(self, block: Array) -> Array:
        """Where a block stands in the arrays, which are always in ascending order."""
        return self.before.shape[1] - 1 - block if self.falling else block


# --------------------------------------------------------------------------------------------------
# Sums of features
# --------------------------------------------------------------------------------------------------


def staggered(x: Shaped[Array, "units k"]) -> Shaped[Array, "lanes k more_blocks"]:
    """Features laid out by lane, for `dot`.

    They are padded to an odd number of cache lines, or lanes read together would evict one another.
    """
    by_lane, line = in_blocks(x.T).transpose(2, 0, 1), 64 // x.dtype.itemsize
    return jnp.pad(by_lane, [(0, 0), (0, 0), (0, (line - by_lane.shape[-1]) % (2 * line))])


def dot(
    counts: list[Float[Array, "replicates 1 blocks"]], features: Float[Array, "lanes k more_blocks"]
) -> Float[Array, "replicates k blocks"]:
    """The sum over the lanes of counts times `staggered` features.

    It compiles to one pass that also unpacks the counts, so no array of all the weights is made.
    """
    return add_up(map(lax.mul, counts, jnp.split(features[..., : counts[0].shape[2]], LANES)))


def counts_by_lane(drawn: UnitCounts) -> list[Float[Array, "replicates 1 blocks"]]:
    if drawn.packed is not None:
        return unpacked(drawn.packed[:, None])
    counts = in_blocks(drawn.counts.astype(working_float())).swapaxes(1, 2)
    return jnp.split(counts, LANES, axis=1)
