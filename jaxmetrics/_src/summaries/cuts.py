"""Rates at the places where a threshold can cut one column of scores, which is never in a tie."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.indexing import prefix_sums, take, take_weights
from jaxmetrics._src.core.numerics import pad_rows, ratio
from jaxmetrics._src.summaries.areas import RankedLabels, Score
from jaxmetrics._src.summaries.base import Summary

_BLOCK = 16


def sums_before(weights: Float[Array, " rows"]) -> Float[Array, " cuts"]:
    """The weight before each row, and at last that of all."""
    return jnp.pad(prefix_sums(weights), (1, 0))


def last_within(sums: Float[Array, " cuts"], shares: Any) -> Int[Array, "*targets"]:
    """The last place at which `sums_before` is at most each share of the whole, up to rounding."""
    limits = np.asarray(shares, sums.dtype) * (1 + 4 * jnp.finfo(sums.dtype).eps) * sums[-1]
    return jnp.searchsorted(sums[1:], limits, side="right").astype(jnp.int32)


class Sweep(NamedTuple):
    """The rows in the order in which a threshold passes them."""

    positives: Float[Array, " rows"]  # Their weights.
    negatives: Float[Array, " rows"]
    cuts: Int[Array, " places"]  # For each place between rows, the last one not inside a tie.

    @classmethod
    def of(cls, ranked: RankedLabels, weights: Array, *, falling: bool) -> "Sweep":
        ranking, positive = ranked
        weights, first = ranking.arrange_weights(weights), ranking.first
        if falling:
            weights, positive = weights[::-1], positive[::-1]
            first = len(first) - 1 - ranking.last[::-1]
        cuts = jnp.pad(first, (0, 1), constant_values=len(first))
        return cls(weights * positive, weights * (1 - positive), cuts)


@dataclass(frozen=True)
class _AtCuts(Summary):
    # The share of a class that may be on the wrong side: one number, or a tuple of them.
    allowed: float | tuple[float, ...]

    def prepare(self, weights: Array, /, *inputs: Any) -> RankedLabels:
        return RankedLabels.of(*inputs)


@dataclass(frozen=True)
class RocPoints(_AtCuts):
    """The most of one class that a threshold can pass, if it may pass only so much of the other.

    A falling threshold gains recall and spends specificity, and a rising one does the opposite.
    """

    falling: bool

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        sweep = Sweep.of(prepared, weights, falling=self.falling)
        positives, negatives = sums_before(sweep.positives), sums_before(sweep.negatives)
        gained, spent = (positives, negatives) if self.falling else (negatives, positives)
        cuts = take(sweep.cuts, last_within(spent, self.allowed))
        share = ratio(take_weights(gained, cuts), gained[-1])
        value = jnp.where(spent[-1] > 0, jnp.minimum(share, 1), jnp.nan)
        return Score(value, positives[-1], ratio(positives[-1], positives[-1] + negatives[-1]))


@dataclass(frozen=True)
class BestPrecision(_AtCuts):
    """Among the thresholds that miss only so much of the positive class."""

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        sweep = Sweep.of(prepared, weights, falling=False)
        missed = sums_before(sweep.positives)
        # Summed from the top, since a difference from the total would lose the few rows there.
        hits, false_alarms = (sums_before(x[::-1])[::-1] for x in sweep[:2])
        places = jnp.arange(len(missed), dtype=jnp.int32)
        precision = jnp.where(sweep.cuts == places, ratio(hits, hits + false_alarms, 0), 0)
        best = _greatest_through(precision, last_within(missed, self.allowed))
        prevalence = ratio(hits[0], hits[0] + false_alarms[0])
        return Score(jnp.where(missed[-1] > 0, best, jnp.nan), missed[-1], prevalence)


def _greatest_through(
    x: Float[Array, " places"], last: Int[Array, "*targets"]
) -> Float[Array, "*targets"]:
    """`cummax(x)[last]`, which is in the block of `last` or in the best block before that one.

    A running maximum over the blocks alone is several times faster, and has a cheap gradient.
    """
    so_far = lax.cummax(pad_rows(lax.stop_gradient(x), _BLOCK).reshape(-1, _BLOCK).max(axis=1))
    own = last // _BLOCK
    best = jnp.searchsorted(so_far, take_weights(so_far, jnp.maximum(own - 1, 0)))
    starts = _BLOCK * jnp.stack([best.astype(own.dtype), own], axis=-1)
    places = jax.vmap(lambda i: jnp.minimum(starts + i, last[..., None]))(
        np.arange(_BLOCK, dtype=np.int32)
    )
    return take_weights(x, places).max(axis=(0, -1))


@dataclass(frozen=True)
class Enrichment(_AtCuts):
    """The share of the positives that is in the top share of all rows, over that share."""

    allowed: float

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        sweep = Sweep.of(prepared, weights, falling=True)
        hits, seen = sums_before(sweep.positives), sums_before(sweep.positives + sweep.negatives)
        top = self.allowed * seen[-1]
        straddling = jnp.searchsorted(seen[1:-1], top).astype(jnp.int32)
        start = take(sweep.cuts, straddling)
        ends = jnp.stack([start, jnp.searchsorted(sweep.cuts, start, side="right")])
        (hits_before, hits_after), (before, after) = (take_weights(x, ends) for x in (hits, seen))
        found = hits_before + (hits_after - hits_before) * ratio(top - before, after - before, 0)
        return Score(ratio(found, hits[-1]) / self.allowed, hits[-1])
