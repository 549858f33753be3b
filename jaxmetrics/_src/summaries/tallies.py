"""Running totals of many resamples, kept for each block of 8 rows and read at a few places.

Only the blocks that are asked for are unpacked. `cuts.running_totals` is the plain version.
"""

import itertools
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.backends import written_out
from jaxmetrics._src.core.indexing import sums_before, take
from jaxmetrics._src.core.packing import LANES
from jaxmetrics._src.summaries.lanes import add_up, unpacked
from jaxmetrics._src.summaries.runs import Weights


class Tally(NamedTuple):
    """A place counts the rows passed so far, with any that fill up the last block."""

    weights: Weights
    before: Float[Array, "replicates blocks"]
    total: Float[Array, " replicates"]
    falling: bool

    @classmethod
    def of(cls, weights: Weights, *, falling: bool) -> Self:
        by_block = written_out(weights.by_block())
        before, last = written_out(sums_before(by_block, reverse=falling)), 0 if falling else -1
        return cls(weights, before, before[:, last] + by_block[:, last], falling)

    def at(self, places: Int[Array, "replicates k"]) -> Float[Array, "replicates k"]:
        block = jnp.minimum(places // LANES, self.before.shape[1] - 1)
        passed = places - LANES * block
        start, *by_lane = self._opened(block)
        return start + add_up(jnp.where(passed > i, x, 0) for i, x in enumerate(by_lane))

    def last_within(self, limits: Float[Array, "replicates k"]) -> Int[Array, "replicates k"]:
        size = self.before.shape[1]

        def halve(step: Array, block: Array) -> Array:
            tried = jnp.minimum(block + (1 << size.bit_length() - 1 - step), size - 1)
            return jnp.where(self._read(self.before, tried) <= limits, tried, block)

        steps = jnp.int32(0), jnp.int32(size.bit_length())
        block = lax.fori_loop(*steps, halve, jnp.zeros_like(limits, jnp.int32))
        _, *through = itertools.accumulate(self._opened(block), lax.add)
        return LANES * block + add_up((x <= limits).astype(block.dtype) for x in through)

    def _opened(self, block: Array) -> list[Array]:
        """The total before a block, and then the weights of its rows as they are passed."""
        start, counts = written_out(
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
