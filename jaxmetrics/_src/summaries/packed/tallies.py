"""Running totals of many resamples, kept for each block of 8 rows and read at a few places.

Only the blocks that are asked for are unpacked. `RunningTotals` is the plain version.
"""

import itertools
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.numerics import along_rows
from jaxmetrics._src.core.slices import Segmentation
from jaxmetrics._src.core.sums import take
from jaxmetrics._src.core.units import LANES
from jaxmetrics._src.summaries.packed.blocks import PackedWeights
from jaxmetrics._src.summaries.packed.lanes import add_up, unpacked


class Tally(NamedTuple):
    """A place counts the rows that were passed so far, with any that fill up a block.

    Places and limits have an axis of replicates, then any of slices, and then any of targets.
    Blocks are numbered in the order in which they are passed.
    """

    weights: PackedWeights
    before: Float[Array, "replicates blocks"]
    total: Float[Array, "replicates *slices"]
    segments: Segmentation
    falling: bool

    @classmethod
    def of(cls, weights: PackedWeights, segments: Segmentation, *, falling: bool) -> Self:
        by_block = materialised(weights.by_block())
        before = materialised(segments.sums_before(by_block, reverse=falling))
        total = segments.at_end(before, reverse=falling) + segments.at_end(
            by_block, reverse=falling
        )
        return cls(weights, before, total, segments.reversed() if falling else segments, falling)

    def at(self, places: Int[Array, "replicates *k"]) -> Float[Array, "replicates *k"]:
        block = jnp.minimum(places // LANES, self._bounds(places)[1])
        passed = places - LANES * block
        start, *by_lane = self._opened(block)
        return start + add_up(jnp.where(passed > i, x, 0) for i, x in enumerate(by_lane))

    def last_within(self, limits: Float[Array, "replicates *k"]) -> Int[Array, "replicates *k"]:
        (first, last), steps = self._bounds(limits), self.before.shape[1].bit_length()

        def halve(step: Array, block: Array) -> Array:
            tried = jnp.minimum(block + (1 << steps - 1 - step), last)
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
        start, counts = materialised(
            [self._read(x, block) for x in (self.before, self.weights.counts)]
        )
        by_lane = unpacked(counts)
        if (own := self.weights.own) is not None:
            by_lane = [x * take(own[i], self._stored(block)) for i, x in enumerate(by_lane)]
        return [start, *by_lane[:: -1 if self.falling else 1]]

    def _read(self, x: Array, block: Array) -> Array:
        first = x.shape[1] * lax.broadcasted_iota(block.dtype, block.shape, 0)
        return take(x.ravel(), first + self._stored(block))

    def _stored(self, block: Array) -> Array:
        return self.before.shape[1] - 1 - block if self.falling else block
