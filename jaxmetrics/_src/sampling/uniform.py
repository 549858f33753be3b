"""How often each of n units comes up in n uniform draws, with almost no scatter.

Independent Poisson counts are a multinomial draw of their own total. So they are drawn with a
mean a little under 1, and the few draws that are missing are added one by one. An attempt whose
total is out of reach is repeated, which depends on the total alone and so biases nothing.

The counts of the 8 units of a block share a word, 4 bits each.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt32

from jaxmetrics._src.core.backends import written_out
from jaxmetrics._src.core.indexing import add_at
from jaxmetrics._src.core.limits import MAX_ROWS
from jaxmetrics._src.sampling.bits import below, threefry
from jaxmetrics._src.summaries.lanes import LANES

# How many standard deviations the Poisson total aims below n. One attempt in 5,000 then fails.
_SLACK = 3.75


class _Rates(NamedTuple):
    """For each range of n, in steps of half an octave. Made in float64, and so ahead of time."""

    least: np.ndarray  # The smallest n of the range.
    cdf: np.ndarray  # Of the Poisson total of 8 units, in units of 2**-32.
    top_ups: np.ndarray  # The most draws that are added.


@functools.cache
def _rates() -> _Rates:
    bounds = np.ceil(2 ** (np.arange(2 * MAX_ROWS.bit_length() + 1) / 2))
    least, most = bounds[:-2], bounds[1:-1]
    rate = np.maximum(1 - _SLACK / np.sqrt(least), 0)
    mean = LANES * rate[:, None]
    terms = np.concatenate([np.exp(-mean), mean / np.arange(1, 32)], axis=1)
    cdf = np.round(terms.cumprod(axis=1).cumsum(axis=1) * 2**32) - 1
    top_ups = np.minimum(np.ceil(most * (1 - rate) + _SLACK * np.sqrt(most)), most)
    return _Rates(least.astype(np.int32), cdf.astype(np.uint32), top_ups.astype(np.int32))


def uniform_counts(
    key: UInt32[Array, " 2"], n: Int[Array, ""], length: int
) -> Int[Array, " length"]:
    """Counts for the first `n` of `length` places, and zeros. They do not depend on `length`."""
    rates = _rates()
    step = jnp.sum(rates.least[1:] <= n)
    cdf, top_ups = jnp.asarray(rates.cdf)[step], jnp.asarray(rates.top_ups)[step]
    blocks = jnp.arange(-(-length // LANES), dtype=jnp.int32)
    in_range = _low_bits(4 * jnp.clip(n - LANES * blocks, 0, LANES))
    draws = jnp.arange(rates.top_ups[rates.least <= length].max(), dtype=jnp.int32)

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        stream = carry[0]
        words = (*threefry(key, blocks, stream), *threefry(key, blocks, stream + 1))
        units = below(threefry(key, draws, stream + 2), n)
        packed, units = written_out((_poisson_block(cdf, *words) & in_range, units))
        needed = draws < jnp.minimum(n - _total(packed), top_ups)
        added = needed.astype(jnp.uint32) << (4 * (units & 7)).astype(jnp.uint32)
        packed = add_at(packed, units >> 3, added)
        # Counted afresh, which also catches a count too large for its 4 bits.
        return stream + 3, packed, _total(packed) != n

    # Zeros like the key's, so that the loop's types hold inside `shard_map`.
    nothing = key[0] * n.astype(jnp.uint32) * 0
    start = nothing, jnp.broadcast_to(nothing, blocks.shape), nothing == 0
    _, packed, _ = lax.while_loop(lambda carry: carry[2], attempt, start)
    shifts = 4 * jnp.arange(LANES, dtype=jnp.uint32)
    return ((packed[:, None] >> shifts[None]) & 15).astype(jnp.int32).ravel()[:length]


def _poisson_block(cdf: UInt32[Array, " 32"], first: Array, *planes: Array) -> Array:
    """Poisson counts of 8 units from 4 words.

    The first word gives their total. Draw i then goes to the unit that bit i of the other three
    words spells, so a unit's count is a population count.
    """
    total = sum(lax.gt(first, limit).astype(jnp.uint32) for limit in jnp.unstack(cdf))
    lanes = [_low_bits(jnp.asarray(total))]
    for plane in planes:
        lanes = [lane & side for side in (~plane, plane) for lane in lanes]
    return jnp.asarray(sum(lax.population_count(lane) << 4 * i for i, lane in enumerate(lanes)))


def _low_bits(count: Array) -> Array:
    """A word with that many bits set. A shift by 32 gives 0 in XLA, which makes it all of them."""
    return lax.shift_left(jnp.uint32(1), count.astype(jnp.uint32)) - 1


def _total(packed: UInt32[Array, " blocks"]) -> Int[Array, ""]:
    by_byte = (packed & 0x0F0F0F0F) + ((packed >> 4) & 0x0F0F0F0F)
    return ((by_byte * 0x01010101) >> 24).astype(jnp.int32).sum(dtype=jnp.int32)
