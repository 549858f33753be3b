"""A resample of rows that take few distinct values, at a cost that does not grow with the rows."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxmetrics._src.resampling.bits import threefry

# Stadlober's bound on the width of the hat, in standard deviations and in steps.
_HAT = 2 * math.sqrt(2 / math.e), 3 - 2 * math.sqrt(3 / math.e)


def cell_counts(
    key: UInt32[Array, " 2"], sizes: Int[Array, "strata cells"]
) -> Int[Array, "strata cells"]:
    """For each stratum, a multinomial draw of its size over its cells."""
    numbers = jnp.arange(sizes.size, dtype=jnp.int32).reshape(sizes.shape)
    later = lax.cumsum(sizes, axis=1, reverse=True) - sizes

    def split(left: Array, cell: tuple[Array, ...]) -> tuple[Array, Array]:
        drawn = binomial(key, cell[0], left, cell[1], cell[2])
        return left - drawn, drawn

    start = sizes.sum(axis=1, dtype=jnp.int32) + (key[0] * 0).astype(jnp.int32)
    left, drawn = lax.scan(split, start, (numbers.T[:-1], sizes.T[:-1], later.T[:-1]))
    return jnp.concatenate([drawn, left[None]]).T


def binomial(
    key: UInt32[Array, " 2"],
    stream: Int[Array, " k"],
    trials: Int[Array, " k"],
    hits: Int[Array, " k"],
    misses: Int[Array, " k"],
) -> Int[Array, " k"]:
    """Successes in `trials` at odds `hits : misses`, by the ratio of uniforms (Stadlober, 1990).

    `jax.random.binomial` compares logarithms that cancel in float32, which skews large counts.
    Here everything is measured from the mode.
    """
    rarer = jnp.minimum(hits, misses).astype(jnp.float32)
    p = rarer / jnp.maximum(hits + misses, 1).astype(jnp.float32)
    mean = trials.astype(jnp.float32) * p
    mode = jnp.floor(mean + p)
    lower, upper = mode.astype(jnp.int32), trials - mode.astype(jnp.int32)
    x, y = mode + 1, upper.astype(jnp.float32) + 1
    slope = jnp.log(jnp.where(p > 0, p * y / ((1 - p) * x), 1))
    width = _HAT[0] * jnp.sqrt(mean * (1 - p) + 0.5) + _HAT[1]

    def propose(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        attempt, found = carry
        u, v = (_open_unit(word) for word in threefry(key, stream, attempt))
        step = jnp.floor((mean - mode) + 0.5 + width * (v - 0.5) / u)
        log_ratio = step * slope - _log_rise(x, step) - _log_rise(y, -step)
        accepted = (step > -x) & (step < y) & (2 * jnp.log(u) <= log_ratio)
        return attempt + 1, jnp.where((found < 0) & accepted, lower + step.astype(jnp.int32), found)

    start = jnp.uint32(0), jnp.where(mean > 0, -1, 0).astype(jnp.int32)
    _, found = lax.while_loop(lambda carry: jnp.any(carry[1] < 0), propose, start)
    return jnp.where(hits <= misses, found, trials - found)


def _open_unit(word: UInt32[Array, " k"]) -> Float[Array, " k"]:
    return ((word >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def _log_rise(x: Array, step: Array) -> Array:
    """`lgamma(x + step) - lgamma(x) - step * log(x)`, by Stirling's series."""
    return (x + step - 0.5) * jnp.log1p(step / x) - step + _remainder(x + step) - _remainder(x)


def _remainder(x: Array) -> Array:
    series = (1 / 12 - (1 / 360 - (1 / 1260 - 1 / (1680 * x * x)) / (x * x)) / (x * x)) / x
    return jnp.where(x < 2, 1 - math.log(2 * math.pi) / 2, series)
