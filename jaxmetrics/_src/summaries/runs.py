"""Ranks under the weights of many resamples, with the slow steps once for each block of 8 rows.

A prefix sum and a gather are not vectorised. Here they find only what lies outside a block. What
lies inside is unrolled over its lanes, and compiles to one vectorised pass with the metric's own
arithmetic. `Ranking` has the plain versions.
"""

import itertools
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxmetrics._src.core.backends import written_out
from jaxmetrics._src.core.indexing import sums_before, take_along_rows
from jaxmetrics._src.core.numerics import ratio, working_float
from jaxmetrics._src.core.packing import FULL, LANES, crossed, in_blocks, lane_total, pack
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.summaries.lanes import add_up, unpacked
from jaxmetrics._src.summaries.ranking import Ranking

ByLane = list[Float[Array, "replicates blocks"]]

_EXACT = 2**24


def selection(chosen: Bool[Array, "*k rows"]) -> UInt32[Array, "*k blocks"]:
    """For `Weights.only`."""
    return pack(chosen) * FULL


def grand_total(by_block: Float[Array, "replicates blocks"]) -> Float[Array, " replicates"]:
    return total(written_out(by_block))


class Weights(NamedTuple):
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
    places: Int[Array, "lanes blocks"] | None  # Of each row's unit in `Resamples.by_unit`.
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

    def weights(self, drawn: Resamples) -> Weights:
        assert drawn.packed is not None and drawn.by_unit is not None
        if self.places is None or self.counted is None:
            return Weights(drawn.packed, self.own)
        # One gather serves the 8 replicates that share a word.
        gathered = written_out(take_along_rows(drawn.by_unit, self.places))
        counts = lax.collapse(crossed(gathered), 0, 2)[: len(drawn.packed)]
        return Weights(written_out(counts & self.counted[None]), self.own)


def lane_major(rows: Int[Array, "*k"], length: int) -> Int[Array, "*k"]:
    """Where rows stand among `length` when all of lane 0 come first, then lane 1, and so on."""
    return (rows & LANES - 1) * -(-length // LANES) + (rows >> LANES.bit_length() - 1)


class Runs(NamedTuple):
    """The runs of ties of a ranking. Each array has a row for their beginnings and one for ends."""

    bounds: UInt32[Array, "2 blocks"]  # Selects the rows that are first in their run, or last.
    open: UInt32[Array, "2 blocks"]  # Selects those whose run begins, or ends, in another block.
    edges: Int[Array, "2 blocks"]  # Which block that is.

    @classmethod
    def of(cls, ranking: Ranking) -> Self:
        ends = jnp.stack([ranking.first, ranking.last])
        rows, bits = lax.broadcasted_iota(ends.dtype, ends.shape, 1), LANES.bit_length() - 1
        bounds, beyond = selection(jnp.stack([ends == rows, ends >> bits != rows >> bits]))
        blocks = in_blocks(ends >> bits)
        return cls(bounds, beyond, jnp.stack([blocks[0, :, 0], blocks[1, :, -1]]))

    def sweep(self, weights: Weights, *, downward: bool = False) -> "Sweep":
        by_block = written_out(weights.by_block())
        before = written_out(sums_before(by_block, reverse=downward))
        by_lane = weights.by_lane()[:: -1 if downward else 1]
        running = list(itertools.accumulate(by_lane, lax.add, initial=before))
        return Sweep(self, weights, by_block, running, downward)

    def balance(self, weights: Weights) -> ByLane:
        """`Ranking.balance`, as a share of the total weight."""
        upward = self.sweep(weights)
        whole = upward.total[:, None]
        # Small whole numbers cannot cancel, so they need only one sweep.
        if weights.own is None and weights.counts.shape[1] * LANES * FULL < _EXACT:
            above = [lax.sub(whole, x) for x in upward.after_ties()]
        else:
            above = self.sweep(weights, downward=True).before_ties()
        unit = written_out(ratio(1.0, whole, 0))
        return [lax.mul(x, unit) for x in map(lax.sub, upward.before_ties(), above)]


class Sweep(NamedTuple):
    """The weight met on the way from the lowest row up, or from the highest down."""

    runs: Runs
    weights: Weights
    by_block: Float[Array, "replicates blocks"]
    running: ByLane  # On meeting each lane in turn, and at the block's end.
    downward: bool

    @property
    def total(self) -> Float[Array, " replicates"]:
        end = 0 if self.downward else -1
        return self.running[0][:, end] + self.by_block[:, end]

    def before_ties(self) -> ByLane:
        """For each row, the weight met before its run."""
        side = int(self.downward)
        return self._spread(side, ~self.runs.open[1 - side], self.running[:-1])

    def after_ties(self) -> ByLane:
        """For each row, the weight met by the end of its run."""
        side = int(not self.downward)
        return self._spread(side, self.runs.open[1 - side], self.running[:0:-1])

    def _spread(self, side: int, passed: Array, at_bounds: ByLane) -> ByLane:
        """Give each row the value at one bound of its run. `at_bounds` starts from that side.

        A block's `passed` rows are those met before the bound of a run that it shares with others.
        """
        offered = written_out(self.running[0] + self.weights.only(passed).by_block())
        value = written_out(take_along_rows(offered, self.runs.edges[side]))
        # No value is negative, but without this the compiler gives each lane's test its own kernel.
        bounds = jnp.where(value < 0, 0, self.runs.bounds[side][None])
        spread, step = [], -1 if side else 1
        for number, own in zip(range(LANES)[::step], at_bounds, strict=True):
            is_bound = lax.ne(lax.bitwise_and(bounds, np.uint32(FULL << 4 * number)), np.uint32(0))
            spread.append(value := lax.select(is_bound, own, value))
        return spread[::step]
