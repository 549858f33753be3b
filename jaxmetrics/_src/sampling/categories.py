"""A resample of rows that take few distinct values, at a cost that does not grow with the rows.

A million rows of binary truths and decisions are of only four kinds, and a metric can tell no more
of a resample than how many rows of each kind it has. Those four numbers are multinomial, with the
kinds' shares of the data as their chances. So they are drawn directly (`category_counts`), as a few
binomials (`binomial`), and one row of each kind is given its kind's count as a weight.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxmetrics._src.core.backends import by_platform
from jaxmetrics._src.core.numerics import pad_rows
from jaxmetrics._src.core.units import UnitCounts
from jaxmetrics._src.sampling.bits import replicate_keys, threefry
from jaxmetrics._src.sampling.samplers import Population, Sampler, SamplingFrame, numbered

# Stadlober's bound on the width of the hat, in standard deviations and in steps.
_HAT = 2 * math.sqrt(2 / math.e), 3 - 2 * math.sqrt(3 / math.e)
# Drawing a category costs about as much as drawing this many rows.
_ROWS_PER_CATEGORY = 256
_MOST_CATEGORIES = 4096
# At least one attempt in five is accepted, and more than half unless the mean is small.
_ATTEMPTS_AT_ONCE = 32


@dataclass(frozen=True)
class CategorySampler(Sampler):
    """Draws how many rows of each kind there are. One row then stands for each kind."""

    strata: int  # No fewer than there are.
    kinds: int  # In each stratum.
    packs_counts = False  # A count may be as large as the number of rows.

    @classmethod
    def if_quicker(cls, levels: Sequence[int | None], strata: int, rows: int) -> Self | None:
        kinds = math.prod(n or _MOST_CATEGORIES + 1 for n in levels)
        few = kinds * strata <= min(_MOST_CATEGORIES, rows // _ROWS_PER_CATEGORY)
        return cls(strata, kinds) if few else None

    @property
    def size(self) -> int:
        return self.strata * self.kinds

    def frame(self, population: Population) -> SamplingFrame:
        mask, ids = population.mask, population.ids
        category: Array | int = numbered(ids["strata"], mask)[0] if ids else 0
        for levels, code in population.codes:
            category = category * levels + code
        zeros = jnp.zeros(self.size, jnp.int32)
        sizes = zeros.at[category].add(mask.astype(jnp.int32))
        rows = zeros.at[category].max(jnp.where(mask, jnp.arange(len(mask), dtype=jnp.int32), 0))
        return SamplingFrame(
            jnp.int32(self.size), order=rows, details=sizes.reshape(self.strata, -1)
        )

    def draw(self, frame: SamplingFrame, key: Array, numbers: Array) -> UnitCounts:
        keys = replicate_keys(key, numbers)
        return UnitCounts(jax.vmap(lambda key: category_counts(key, frame.details).ravel())(keys))

    def observed(self, frame: SamplingFrame) -> Int[Array, " units"]:
        return frame.details.ravel()

    @property
    def is_stratified(self) -> bool:
        return self.strata > 1

    def stratum_totals(self, frame: SamplingFrame, x: Array) -> Array:
        return jnp.repeat(x.reshape(self.strata, -1).sum(axis=1), self.kinds)


def category_counts(
    key: UInt32[Array, " 2"], sizes: Int[Array, "strata kinds"]
) -> Int[Array, "strata kinds"]:
    """For each stratum, a multinomial draw of its size over its kinds.

    The kinds are the leaves of a binary tree, and each node shares its draws between its children
    by a binomial. Nodes are numbered from 1 at the root, so that those of node i are 2i and 2i + 1.
    """
    strata, kinds = sizes.shape
    leaves = 1 << (kinds - 1).bit_length()
    # Made to depend on the key, so that the loops' types hold inside `shard_map`.
    levels = [pad_rows(sizes.T, leaves) + (key[0] * 0).astype(jnp.int32)]
    while len(levels[0]) > 1:
        levels.insert(0, levels[0][::2] + levels[0][1::2])
    tree = jnp.concatenate([levels[0], *levels])
    streams = jnp.arange(leaves * strata, dtype=jnp.int32).reshape(leaves, strata)
    counts = by_platform(key, streams, tree, cpu=_node_by_node, accelerator=_level_by_level)
    return counts[:kinds].T


def _node_by_node(key: Array, streams: Array, tree: Int[Array, "nodes strata"]) -> Array:
    def split(node: Array, counts: Array) -> Array:
        left = binomial(key, streams[node], counts[node], tree[2 * node], tree[2 * node + 1])
        children = jnp.stack([left, counts[node] - left])
        return lax.dynamic_update_slice_in_dim(counts, children, 2 * node, 0)

    return lax.fori_loop(1, len(streams), split, tree)[len(streams) :]


def _level_by_level(key: Array, streams: Array, tree: Int[Array, "nodes strata"]) -> Array:
    """The same draws with many attempts at once, since a GPU's loop asks the host at every turn.

    A node whose attempts all fail leaves -1 below it, and makes its next ones in the next descent.
    """

    def earlier(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        first = (a[1] >= 0) & ((b[1] < 0) | (a[0] < b[0]))
        return jnp.where(first, a[0], b[0]), jnp.where(first, a[1], b[1])

    def descend(carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        counts, failures = tree[1:2], []
        for failed in carry[0]:
            width = len(counts)
            hits, misses = (tree[2 * width + side : 4 * width : 2] for side in (0, 1))
            node = (x[..., None] for x in (streams[width : 2 * width], counts, hits, misses))
            attempts = (
                failed[..., None] + jnp.arange(_ATTEMPTS_AT_ONCE, dtype=jnp.int32)[None, None]
            )
            proposed = _proposals(key, *node)(attempts)
            _, left = lax.reduce((attempts, proposed), (np.int32(0), np.int32(-1)), earlier, [2])
            failures.append(jnp.where((counts >= 0) & (left < 0), attempts[..., -1] + 1, failed))
            children = jnp.stack([left, counts - left], axis=1)
            known = ((counts >= 0) & (left >= 0))[:, None]
            counts = jnp.where(known, children, -1).reshape(2 * width, -1)
        return failures, counts

    none = [jnp.zeros_like(tree[: 1 << level]) for level in range(len(streams).bit_length() - 1)]
    start = none, jnp.full_like(tree[len(streams) :], -1)
    return lax.while_loop(lambda carry: jnp.any(carry[1] < 0), descend, start)[1]


def binomial(
    key: UInt32[Array, " 2"],
    stream: Int[Array, " k"],
    trials: Int[Array, " k"],
    hits: Int[Array, " k"],
    misses: Int[Array, " k"],
) -> Int[Array, " k"]:
    """Successes in `trials` at odds `hits : misses`: the first proposal that is accepted."""
    propose = _proposals(key, stream, trials, hits, misses)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        number, accepted = carry
        return number + 1, jnp.where(accepted < 0, propose(number), accepted)

    start = jnp.int32(0), jnp.full_like(trials, -1)
    return lax.while_loop(lambda carry: jnp.any(carry[1] < 0), attempt, start)[1]


def _proposals(
    key: Array, stream: Array, trials: Array, hits: Array, misses: Array
) -> Callable[[Array], Array]:
    """From an attempt to a binomial draw or -1, by the ratio of uniforms (Stadlober, 1990).

    `jax.random.binomial` compares logarithms that cancel in float32, which skews large counts.
    Here everything is measured from the mode.
    """
    rarer = jnp.minimum(hits, misses).astype(jnp.float32)
    p = rarer / jnp.maximum(hits + misses, 1).astype(jnp.float32)
    mean = trials.astype(jnp.float32) * p
    # Not `mean + p`, which a compiler may fuse, and so round otherwise, for only some readers.
    mode = jnp.floor((trials + 1).astype(jnp.float32) * p)
    lower, upper = mode.astype(jnp.int32), trials - mode.astype(jnp.int32)
    x, y = mode + 1, upper.astype(jnp.float32) + 1
    slope = jnp.log(jnp.where(p > 0, p * y / ((1 - p) * x), 1))
    width = _HAT[0] * jnp.sqrt(mean * (1 - p) + 0.5) + _HAT[1]

    def propose(attempt: Array) -> Array:
        u, v = (_open_unit(word) for word in threefry(key, stream, attempt))
        step = jnp.floor((mean - mode) + 0.5 + width * (v - 0.5) / u)
        log_ratio = step * slope - _log_rise(x, step) - _log_rise(y, -step)
        accepted = (step > -x) & (step < y) & (2 * jnp.log(u) <= log_ratio)
        of_rarer = jnp.where(mean > 0, lower + step.astype(jnp.int32), 0)
        drawn = jnp.where(hits <= misses, of_rarer, trials - of_rarer)
        return jnp.where(accepted | (mean <= 0), drawn, -1)

    return propose


def _open_unit(word: UInt32[Array, "*k"]) -> Float[Array, "*k"]:
    return ((word >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


@jax.jit
def _log_rise(x: Array, step: Array) -> Array:
    """`lgamma(x + step) - lgamma(x) - step * log(x)`, by Stirling's series."""
    return (x + step - 0.5) * jnp.log1p(step / x) - step + _remainder(x + step) - _remainder(x)


def _remainder(x: Array) -> Array:
    series = (1 / 12 - (1 / 360 - (1 / 1260 - 1 / (1680 * x * x)) / (x * x)) / (x * x)) / x
    return jnp.where(x < 2, 1 - math.log(2 * math.pi) / 2, series)
