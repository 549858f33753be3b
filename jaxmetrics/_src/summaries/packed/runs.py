"""Ranks under the weights of many resamples, with the slow steps once for each block of 8 rows.

A prefix sum and a gather are not vectorised. Here they find only what lies outside a block. What
lies inside is unrolled over its lanes, and compiles to one vectorised pass with the metric's own
arithmetic. `Ranking` has the plain versions.
"""

import functools
import itertools
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.core.slices import Segmentation
from jaxmetrics._src.core.sums import take_along_rows
from jaxmetrics._src.core.units import FULL, LANES, in_blocks
from jaxmetrics._src.summaries.packed.blocks import Blocking, ByLane, PackedWeights, selection
from jaxmetrics._src.summaries.ranking import Ranking

_EXACT = 2**24


class Runs(NamedTuple):
    """The runs of ties of a ranking. Each array has a row for their beginnings and one for ends."""

    bounds: UInt32[Array, "2 blocks"]  # Selects the rows that are first in their run, or last.
    open: UInt32[Array, "2 blocks"]  # Selects those whose run begins, or ends, in another block.
    edges: Int[Array, "2 blocks"]  # Which block that is.
    segments: Segmentation  # Of the blocks.

    @classmethod
    def of(cls, ranking: Ranking, blocking: Blocking) -> Self:
        ranking = blocking.ranking(ranking)
        ends = jnp.stack([ranking.first, ranking.last])
        rows, bits = lax.broadcasted_iota(ends.dtype, ends.shape, 1), LANES.bit_length() - 1
        bounds, beyond = selection(jnp.stack([ends == rows, ends >> bits != rows >> bits]))
        blocks = in_blocks(ends >> bits)
        return cls(
            bounds, beyond, jnp.stack([blocks[0, :, 0], blocks[1, :, -1]]), blocking.segments
        )

    def sweep(self, weights: PackedWeights, *, downward: bool = False) -> "BlockSweep":
        by_block = materialised(weights.by_block())
        before = materialised(self.segments.sums_before(by_block, reverse=downward))
        by_lane = weights.by_lane()[:: -1 if downward else 1]
        running = list(itertools.accumulate(by_lane, lax.add, initial=before))
        return BlockSweep(self, weights, by_block, running, downward)

    def balance(self, weights: PackedWeights) -> ByLane:
        """`Ranking.balance`, as a share of the total weight."""
        upward = self.sweep(weights)
        whole = self.segments.spread(upward.total)
        # Small whole numbers cannot cancel, so they need only one sweep.
        if weights.own is None and weights.counts.shape[1] * LANES * FULL < _EXACT:
            above = [lax.sub(whole, x) for x in upward.after_ties()]
        else:
            above = self.sweep(weights, downward=True).before_ties()
        unit = materialised(ratio(1.0, whole, 0))
        return [lax.mul(x, unit) for x in map(lax.sub, upward.before_ties(), above)]


class BlockSweep(NamedTuple):
    """The weight met on the way from the lowest row up, or from the highest down."""

    runs: Runs
    weights: PackedWeights
    by_block: Float[Array, "replicates blocks"]
    running: ByLane  # On meeting each lane in turn, and at the block's end.
    downward: bool

    @property
    def total(self) -> Float[Array, "replicates *slices"]:
        at_end = functools.partial(self.runs.segments.at_end, reverse=self.downward)
        return at_end(self.running[0]) + at_end(self.by_block)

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
        offered = materialised(self.running[0] + self.weights.only(passed).by_block())
        value = materialised(take_along_rows(offered, self.runs.edges[side]))
        # No value is negative, but without this the compiler gives each lane's test its own kernel.
        bounds = jnp.where(value < 0, 0, self.runs.bounds[side][None])
        spread, step = [], -1 if side else 1
        for number, own in zip(range(LANES)[::step], at_bounds, strict=True):
            is_bound = lax.ne(lax.bitwise_and(bounds, np.uint32(FULL << 4 * number)), np.uint32(0))
            spread.append(value := lax.select(is_bound, own, value))
        return spread[::step]
