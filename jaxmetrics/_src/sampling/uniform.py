"""How often each of n units comes up in n uniform draws, with almost no scatter.

Independent Poisson counts are a multinomial draw of their own total. So they are drawn with a
mean a little under 1, and the few draws that are missing are added one by one. An attempt whose
total is out of reach is repeated, which depends on the total alone and so biases nothing.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.limits import MAX_ROWS
from jaxmetrics._src.core.sums import add_at
from jaxmetrics._src.core.units import LANES, joined, total_count
from jaxmetrics._src.sampling.bits import below, threefry

# How many standard deviations the Poisson total aims below n. One attempt in 5,000 then fails.
_SLACK = 3.75
# So few are all drawn one by one: the faster way would not repay the time it takes to compile.
FEW_DRAWS = 2048


class _Rates(NamedTuple):
    """For each range of n, in steps of a quarter octave. Made in float64, and so ahead of time."""

    least: np.ndarray  # The smallest n of the range.
    cdf: np.ndarray  # Its `block_limits`.
    top_ups: np.ndarray  # The most draws that are added.


@functools.cache
def _rates() -> _Rates:
    octaves = np.arange(math.log2(FEW_DRAWS), math.log2(MAX_ROWS) + 0.1, 0.25)
    most = np.floor(2**octaves)
    least = np.concatenate([[0], most[:-1] + 1])
    rate = np.concatenate([[0], 1 - _SLACK / np.sqrt(least[1:])])
    top_ups = np.minimum(np.ceil(most * (1 - rate) + _SLACK * np.sqrt(most)), most)
    return _Rates(least.astype(np.int32), block_limits(rate), top_ups.astype(np.int32))


def block_limits(rates: Float[np.ndarray, " rates"]) -> Int[np.ndarray, "rates 31"]:
    """The distribution of the total of 8 Poisson counts, as limits of a signed word."""
    mean = LANES * rates[:, None]
    terms = np.concatenate([np.exp(-mean), mean / np.arange(1, 31)], axis=1)
    return (np.round(terms.cumprod(axis=1).cumsum(axis=1) * 2**32) - 1 - 2**31).astype(np.int32)


def uniform_counts(
    keys: UInt32[Array, "replicates 2"], n: Int[Array, ""], length: int, may_be_few: bool
) -> UInt32[Array, "replicates blocks"]:
    """Packed counts for the first `n` of `length` places. They do not depend on `length`.

    Unless `n` may be `FEW_DRAWS` or less, no room is kept for so many draws one by one.
    """
    rates = _rates()
    step = jnp.sum(rates.least[1:] <= n)
    cdf, top_ups = jnp.asarray(rates.cdf)[step], jnp.asarray(rates.top_ups)[step]
    blocks = jnp.arange(-(-length // LANES), dtype=jnp.int32)[None]
    in_range = _low_bits(4 * jnp.clip(n - LANES * blocks, 0, LANES))
    possible = (rates.least <= length) & (may_be_few | (rates.least > FEW_DRAWS))
    draws = jnp.arange(rates.top_ups[possible].max(), dtype=jnp.int32)[None]
    key = keys.T[:, :, None]

    # The replicates that have succeeded make the same attempt again, which spares a selection.
    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        stream = carry[0]
        words = (*threefry(key, blocks, stream + 1), *threefry(key, blocks, stream + 2))
        packed = materialised(poisson_block(cdf, *words) & in_range)
        missing = n - total_count(packed)[:, None]
        failed = (missing < 0) | (missing > top_ups)
        return stream + 2 * failed.astype(stream.dtype), packed, jnp.where(failed, -1, missing)

    # Zeros like the keys', so that the loop's types hold inside `shard_map`.
    nothing = key[0] * n.astype(jnp.uint32) * 0
    start = nothing, nothing * in_range, nothing.astype(jnp.int32) - 1
    _, packed, missing = lax.while_loop(lambda carry: jnp.any(carry[2] < 0), attempt, start)

    units = materialised(below(threefry(key, draws, 0), n))
    added = (draws < missing).astype(jnp.uint32) << (4 * (units & 7)).astype(jnp.uint32)
    places = np.arange(0, packed.size, blocks.size, dtype=np.int32)[:, None] + (units >> 3)
    return add_at(packed.ravel(), places.ravel(), added.ravel()).reshape(packed.shape)


def poisson_block(cdf: Int[Array, " 31"], first: Array, *planes: Array) -> Array:
    """Poisson counts of 8 units from 4 words.

    The first word gives their total. Draw i then goes to the unit that bit i of the other three
    words spells, so a unit's count is a population count.
    """
    lanes = [_low_bits(_count_below(jnp.unstack(cdf), first.astype(jnp.int32)))]
    for plane in planes:
        lanes = [lax.bitwise_and(lane, side) for side in (~plane, plane) for lane in lanes]
    return joined(map(lax.population_count, lanes))


def _count_below(limits: Sequence[Array], x: Array) -> Array:
    """How many of 31 rising limits lie below `x`, by a search that selects and never gathers."""
    count = jnp.zeros_like(x)
    limits = [jnp.broadcast_to(limit, x.shape) for limit in limits]
    while limits:
        half = len(limits) // 2
        is_above = lax.gt(x, limits[half])
        count = lax.select(is_above, lax.add(count, np.int32(half + 1)), count)
        limits = list(
            map(functools.partial(lax.select, is_above), limits[half + 1 :], limits[:half])
        )
    return count


def _low_bits(count: Array) -> Array:
    """A word with that many bits set. A shift by 32 gives 0 in XLA, which makes it all of them."""
    return lax.shift_left(jnp.uint32(1), count.astype(jnp.uint32)) - 1
