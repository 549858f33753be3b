"""A resample of rows that take few distinct values, at a cost that does not grow with the rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxmetrics._src.core.units import Resamples
from jaxmetrics._src.sampling.base import Frame, Population, Sampler
from jaxmetrics._src.sampling.bits import replicate_keys, threefry
from jaxmetrics._src.sampling.groups import numbered

# Stadlober's bound on the width of the hat, in standard deviations and in steps.
_HAT = 2 * math.sqrt(2 / math.e), 3 - 2 * math.sqrt(3 / math.e)
# Drawing a category costs about as much as drawing this many rows.
_ROWS_PER_CATEGORY = 256
_MOST_CATEGORIES = 4096


@dataclass(frozen=True)
class CategorySampler(Sampler):
    """Draws how many rows of each kind there are. One row then stands for each kind."""

    strata: int  # No fewer than there are.
    kinds: int  # In each stratum.

    @classmethod
    def if_quicker(cls, levels: Sequence[int | None], strata: int, rows: int) -> Self | None:
        kinds = math.prod(n or _MOST_CATEGORIES + 1 for n in levels)
        few = kinds * strata <= min(_MOST_CATEGORIES, rows // _ROWS_PER_CATEGORY)
        return cls(strata, kinds) if few else None

    @property
    def size(self) -> int:
        return self.strata * self.kinds

    def frame(self, population: Population) -> Frame:
        mask, ids = population.mask, population.ids
        category: Any = numbered(ids["strata"], mask)[0] if ids else 0
        for levels, code in population.codes:
            category = category * levels + code
        zeros = jnp.zeros(self.size, jnp.int32)
        sizes = zeros.at[category].add(mask.astype(jnp.int32))
        rows = zeros.at[category].max(jnp.where(mask, jnp.arange(len(mask), dtype=jnp.int32), 0))
        return Frame(jnp.int32(self.size), order=rows, details=sizes.reshape(self.strata, -1))

    def draw(self, frame: Frame, key: Array, numbers: Array) -> Resamples:
        keys = replicate_keys(key, numbers)
        return Resamples(jax.vmap(lambda key: cell_counts(key, frame.details).ravel())(keys))

    def observed(self, frame: Frame) -> Int[Array, " units"]:
        return frame.details.ravel()

    def stratum_totals(self, frame: Frame, x: Array) -> Array:
        return jnp.repeat(x.reshape(self.strata, -1).sum(axis=1), self.kinds)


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
