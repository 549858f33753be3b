"""The Poisson bootstrap: each row counts in each replicate an independent Poisson(1) times.

A row gets a random ticket when it arrives, and its count in any replicate follows from that
ticket. So a buffer keeps one ticket for each row rather than one count for each replicate, and
all metrics still see the same resamples.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.sums import ranks_among
from jaxmetrics._src.core.units import UnitCounts, crossed, in_blocks, unpack
from jaxmetrics._src.sampling.bits import derived_key, threefry
from jaxmetrics._src.sampling.samplers import (
    Population,
    Sampler,
    SamplingFrame,
    block_limits,
    poisson_block,
)

# The largest 32-bit word that gives each count. Past 12, the chance is below 2**-32.
_CDF = np.cumsum([math.exp(-1) / math.factorial(count) for count in range(12)])
_LIMITS = (np.round(_CDF * 2**32) - 1).astype(np.uint32)
_BLOCK_LIMITS = block_limits(np.ones(1))[0]


@dataclass(frozen=True)
class PoissonSampler(Sampler):
    """A row's id is its ticket. It needs no key, since the tickets were made from one."""

    length: int

    @property
    def size(self) -> int:
        return self.length

    def frame(self, population: Population) -> SamplingFrame:
        return SamplingFrame(jnp.int32(self.length), details=population.ids["tickets"])

    def draw(self, frame: SamplingFrame, key: Array, numbers: Array) -> UnitCounts:
        return UnitCounts.of(
            materialised(jax.vmap(poisson_counts, (None, 0))(frame.details, numbers))
        )


@dataclass(frozen=True)
class SharedUnitSampler(PoissonSampler):
    """For data sets that may share units, such as a benchmark's tasks. Padding is never drawn.

    It draws a word of replicates at a time: number `b` stands for the 8 replicates from `8 b` on. A
    unit's counts in those come from two runs of the cipher, where one at a time would take eight.
    """

    name: str = "rows"

    @property
    def unit(self) -> str:
        return self.name

    def draw(self, frame: SamplingFrame, key: Array, numbers: Array) -> UnitCounts:
        first, second, exists = (
            in_blocks(x).T[None] for x in (*frame.details.T, self.observed(frame) > 0)
        )
        keys = jnp.broadcast_to(
            2 * numbers.astype(jnp.uint32)[:, None, None], (2, len(numbers), 1, 1)
        )
        words = (*threefry(keys, first, second), *threefry(keys + 1, first, second))
        by_unit = materialised(
            jnp.where(exists, poisson_block(jnp.asarray(_BLOCK_LIMITS), *words), 0)
        )
        # Of three units, one replicate in twenty would draw nothing. It takes each unit once.
        drawn = lax.reduce(by_unit, np.uint32(0), lax.bitwise_or, (1, 2))
        is_empty = ~(drawn | drawn >> 1 | drawn >> 2 | drawn >> 3) & 0x11111111
        by_unit = jnp.where(exists, by_unit | materialised(is_empty)[:, None, None], 0)
        packed = materialised(lax.collapse(crossed(by_unit), 0, 2))
        return UnitCounts(
            unpack(packed, self.size), None, packed, lax.collapse(materialised(by_unit), 1)
        )


def tickets(
    stream: UInt32[Array, " 2"], update: UInt32[Array, ""], mask: Bool[Array, " rows"]
) -> UInt32[Array, "rows 2"]:
    """They go by a row's place among the unmasked ones, so that padding changes no draw."""
    return derived_key(stream, update, ranks_among(mask))


def poisson_counts(
    drawn: UInt32[Array, "rows 2"], replicate: Int[Array, ""]
) -> Int[Array, " rows"]:
    key = jnp.full(2, replicate, jnp.uint32)  # The cipher mixes neighbouring keys as well as any.
    word, _ = threefry(key, drawn[:, 0], drawn[:, 1])
    return jnp.asarray(sum((word > limit).astype(jnp.int32) for limit in _LIMITS))


def group_tickets(
    key: UInt32[Array, " 2"], ids: UInt32[Array, "groups 2"]
) -> UInt32[Array, "groups 2"]:
    """They go by the id alone, so a group has the same counts in every batch, on any device."""
    # The constant keeps them apart from the keys that `jax.random.split` makes of the same key.
    return derived_key(derived_key(key, np.uint32(0xACC00002), 0), ids[:, 0], ids[:, 1])
