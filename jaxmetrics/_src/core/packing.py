"""Counts of 8 units in one word, 4 bits each, so that a replicate moves an eighth of the memory.

A unit's place in its word is its lane. A count of 16 does not fit, but where units are drawn once
on average its chance is 2e-14, far below the 2**-32 to which any probability here is known.
"""

import functools
import operator
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped, UInt32

from jaxmetrics._src.core.backends import materialised

LANES = 8
FULL = 15  # A lane with all its bits set.
_SHIFTS = 4 * np.arange(LANES, dtype=np.uint32)


def in_blocks(x: Shaped[Array, "*k units"]) -> Shaped[Array, "*k blocks lanes"]:
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, more)]) if (more := -x.shape[-1] % LANES) else x
    return x.reshape(*x.shape[:-1], -1, LANES)


def pack(counts: Shaped[Array, "*k units"]) -> UInt32[Array, "*k blocks"]:
    return joined(jnp.unstack(in_blocks(counts).astype(jnp.uint32), axis=-1))


def unpack(words: UInt32[Array, "*k blocks"], units: int) -> Int[Array, "*k units"]:
    by_lane = (words[..., None] >> _SHIFTS.reshape(*(1,) * words.ndim, -1)) & FULL
    return by_lane.astype(jnp.int32).reshape(*words.shape[:-1], -1)[..., :units]


def lane(words: UInt32[Array, "*k"], number: int) -> UInt32[Array, "*k"]:
    return lax.bitwise_and(lax.shift_right_logical(words, _SHIFTS[number]), np.uint32(FULL))


def lane_total(words: UInt32[Array, "*k"]) -> Int[Array, "*k"]:
    """The sum of each word's lanes: the multiplication adds all four bytes into the top one."""
    by_byte = (words & 0x0F0F0F0F) + ((words >> 4) & 0x0F0F0F0F)
    return ((by_byte * 0x01010101) >> 24).astype(jnp.int32)


def total_count(words: UInt32[Array, "*k blocks"]) -> Int[Array, "*k"]:
    """The sum of all the lanes along the last axis. The bytes of 8 words add up before widening."""
    if more := -words.shape[-1] % 8:
        words = jnp.pad(words, [(0, 0)] * (words.ndim - 1) + [(0, more)])
    by_byte = [(x & 0x0F0F0F0F) + ((x >> 4) & 0x0F0F0F0F) for x in jnp.split(words, 8, axis=-1)]
    in_bytes = functools.reduce(lax.add, by_byte)
    in_halves = (in_bytes & 0x00FF00FF) + ((in_bytes >> 8) & 0x00FF00FF)
    sums = ((in_halves & 0xFFFF) + (in_halves >> 16)).astype(jnp.int32)
    return materialised(sums).sum(axis=-1, dtype=jnp.int32)


def crossed(words: UInt32[Array, "groups lanes blocks"]) -> UInt32[Array, "groups lanes blocks"]:
    """Lane i of word j becomes lane j of word i. Done twice, it changes nothing."""
    shifts = _SHIFTS[None, :, None]
    return joined((word >> shifts) & FULL for word in jnp.split(words, LANES, axis=1))


def joined(by_lane: Iterable[Array]) -> Array:
    return functools.reduce(operator.or_, map(lax.shift_left, by_lane, _SHIFTS))
