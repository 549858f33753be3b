"""The circular block bootstrap (Politis and Romano, 1992), for rows in time order."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from jaxmetrics._src.core.backends import materialised, one_at_a_time
from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.core.sums import add_at, prefix_sums, ranks_among, take
from jaxmetrics._src.core.units import UnitCounts
from jaxmetrics._src.sampling.base import Population, Sampler, SamplingFrame
from jaxmetrics._src.sampling.bits import below, replicate_keys, threefry


@dataclass(frozen=True)
class BlockSampler(Sampler):
    """Draws n rows as runs of consecutive unmasked rows, which wrap from the last to the first.

    The last run is cut short if `block_size` does not divide n. Its frame's details are the
    unmasked rows, in order, if it lists the rows that it draws.
    """

    length: int
    block_size: int
    lists_rows: bool = False

    @property
    def size(self) -> int:
        return self.length

    @property
    def unit(self) -> str:
        return "blocks"

    @property
    def run_length(self) -> int:
        return self.block_size

    def frame(self, population: Population) -> SamplingFrame:
        mask = population.mask
        rows = jnp.argsort(~mask).astype(jnp.int32) if self.lists_rows else None
        return SamplingFrame(
            mask.sum(dtype=jnp.int32), jnp.maximum(ranks_among(mask), 0), details=rows
        )

    def draw(self, frame: SamplingFrame, key: Array, numbers: Array) -> UnitCounts:
        draw = jax.vmap(one_at_a_time(self._counts_and_picks), (0, None))
        counts, picks = draw(replicate_keys(key, numbers), frame.n_units)
        return UnitCounts.of(counts, take(frame.details, picks) if self.lists_rows else None)

    def independent(self, frame: SamplingFrame, x: Array) -> tuple[Array, Array, Array]:
        """The totals of all n runs, of which `block_size` count as one.

        Cutting the series loses the dependence across the cuts. Runs of half the length lose
        twice as much, which tells how much it is (Politis and Romano, 1995).
        """
        before, observed = prefix_sums(x) - x, self.observed(frame).astype(x.dtype)
        starts, circle = jnp.arange(self.length, dtype=jnp.int32), jnp.maximum(frame.n_units, 1)
        long, short = self.block_size, self.block_size // 2
        whole, half = (
            observed * (take(before, (starts + run) % circle) - before) for run in (long, short)
        )
        shortfall = (1 - ratio(jnp.sum(half**2), jnp.sum(whole**2), 1)) * long / (long - short)
        return whole, observed / long, jnp.maximum(shortfall, 1)

    def _counts_and_picks(
        self, key: UInt32[Array, " 2"], count: Int[Array, ""]
    ) -> tuple[Int[Array, " units"], Int[Array, " units"]]:
        block, circle = min(self.block_size, self.length), jnp.maximum(count, 1)
        blocks = jnp.arange(-(-self.length // block), dtype=jnp.int32)
        starts = materialised(below(threefry(key, blocks, 0), circle))
        picks = (starts[:, None] + jnp.arange(block, dtype=jnp.int32)[None]).ravel()[: self.length]
        picks = jnp.minimum(jnp.where(picks < circle, picks, picks - circle), circle - 1)
        added = (jnp.arange(self.length, dtype=jnp.int32) < count).astype(jnp.int32)
        return add_at(jnp.zeros_like(added), picks, added), picks
