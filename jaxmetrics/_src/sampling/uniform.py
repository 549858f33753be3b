"""How often each of n units comes up in n uniform draws, with almost no scatter.

Independent Poisson counts are a multinomial draw of their own total. So they are drawn with a
mean a little under 1, and the few draws that are missing are added one by one. An attempt whose
total is out of reach is repeated, which depends on the total alone and so biases nothing.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.indexing import add_at
from jaxmetrics._src.core.limits import MAX_ROWS
from jaxmetrics._src.core.packing import LANES, joined, lane_total
from jaxmetrics._src.sampling.bits import below, threefry

# How many standard deviations the Poisson total aims below n. One attempt in 5,000 then fails.
_SLACK = 3.75


class _Rates(NamedTuple):
    """For each range of n, in steps of half an octave. Made in float64, and so ahead of time."""

    least: np.ndarray  # The smallest n of the range.
    cdf: np.ndarray  # Of the Poisson total of 8 units, as limits of a signed word.
    top_ups: np.ndarray  # The most draws that are added.


@functools.cache
def _rates() -> _Rates:
    bounds = np.ceil(2 ** (np.arange(2 * MAX_ROWS.bit_length() + 1) / 2))
    least, most = bounds[:-2], bounds[1:-1]
    rate = np.maximum(1 - _SLACK / np.sqrt(least), 0)
    mean = LANES * rate[:, None]
    terms = np.concatenate([np.exp(-mean), mean / np.arange(1, 32)], axis=1)
    cdf = np.round(terms.cumprod(axis=1).cumsum(axis=1) * 2**32) - 1 - 2**31
    top_ups = np.minimum(np.ceil(most * (1 - rate) + _SLACK * np.sqrt(most)), most)
    return _Rates(least.astype(np.int32), cdf.astype(np.int32), top_ups.astype(np.int32))


def uniform_counts(
    keys: UInt32[Array, "replicates 2"], n: Int[Array, ""], length: int
) -> UInt32[Array, "replicates blocks"]:
    """Packed counts for the first `n` of `length` places. They do not depend on `length`."""
    rates = _rates()
    step = jnp.sum(rates.least[1:] <= n)
    cdf, top_ups = jnp.asarray(rates.cdf)[step], jnp.asarray(rates.top_ups)[step]
    blocks = jnp.arange(-(-length // LANES), dtype=jnp.int32)[None]
    in_range = _low_bits(4 * jnp.clip(n - LANES * blocks, 0, LANES))
    draws = jnp.arange(rates.top_ups[rates.least <= length].max(), dtype=jnp.int32)[None]
    key = keys.T[:, :, None]

    # The replicates that have succeeded make the same attempt again, which spares a selection.
    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        stream = carry[0]
        words = (*threefry(key, blocks, stream + 1), *threefry(key, blocks, stream + 2))
        packed = materialised(_poisson_block(cdf, *words) & in_range)
        missing = n - lane_total(packed).sum(axis=1, dtype=jnp.int32, keepdims=True)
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


def _poisson_block(cdf: Int[Array, " 32"], first: Array, *planes: Array) -> Array:
    """Poisson counts of 8 units from 4 words.

    The first word gives their total. Draw i then goes to the unit that bit i of the other three
    words spells, so a unit's count is a population count.
    """
    first = first.astype(jnp.int32)
    passed = (lax.convert_element_type(lax.gt(first, x), np.int32) for x in jnp.unstack(cdf))
    lanes = [_low_bits(functools.reduce(lax.add, passed))]
    for plane in planes:
        lanes = [lax.bitwise_and(lane, side) for side in (~plane, plane) for lane in lanes]
    return joined(map(lax.population_count, lanes))


def _low_bits(count: Array) -> Array:
    """A word with that many bits set. A shift by 32 gives 0 in XLA, which makes it all of them."""
    return lax.shift_left(jnp.uint32(1), count.astype(jnp.uint32)) - 1
