"""Rates at the places where a threshold can cut one column of scores, which is never in a tie."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.backends import written_out
from jaxmetrics._src.core.indexing import prefix_sums, take, take_weights
from jaxmetrics._src.core.numerics import pad_rows, ratio, working_float
from jaxmetrics._src.core.packing import LANES
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.summaries.areas import RankedLabels, Score
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.ranking import Ranking
from jaxmetrics._src.summaries.runs import Layout, selection
from jaxmetrics._src.summaries.tallies import Tally

_BLOCK = 16


def running_totals(weights: Float[Array, " rows"]) -> Float[Array, " cuts"]:
    """The weight before each row, and at last that of all."""
    return jnp.pad(prefix_sums(weights), (1, 0))


def last_within(sums: Float[Array, " cuts"], shares: Any) -> Int[Array, "*targets"]:
    """The last place whose running total is at most each share of the whole, up to rounding."""
    return jnp.searchsorted(sums[1:], _lenient(shares) * sums[-1], side="right").astype(jnp.int32)


def _lenient(shares: Any) -> Any:
    return np.asarray(shares, working_float()) * (1 + 4 * np.finfo(working_float()).eps)


def _cuts(ranking: Ranking, falling: bool) -> Int[Array, " places"]:
    first = len(ranking.last) - 1 - ranking.last[::-1] if falling else ranking.first
    return jnp.pad(first, (0, 1), constant_values=len(first))


class Sweep(NamedTuple):
    """The rows in the order in which a threshold passes them."""

    positives: Float[Array, " rows"]  # Their weights.
    negatives: Float[Array, " rows"]
    cuts: Int[Array, " places"]  # For each place between rows, the last one not inside a tie.

    @classmethod
    def of(cls, ranked: RankedLabels, weights: Array, *, falling: bool) -> "Sweep":
        ranking, positive = ranked
        weights = ranking.arrange_weights(weights)
        if falling:
            weights, positive = weights[::-1], positive[::-1]
        return cls(weights * positive, weights * (1 - positive), _cuts(ranking, falling))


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
        positives, negatives = running_totals(sweep.positives), running_totals(sweep.negatives)
        gained, spent = (positives, negatives) if self.falling else (negatives, positives)
        cuts = take(sweep.cuts, last_within(spent, self.allowed))
        value = _share_gained(take_weights(gained, cuts), gained[-1], spent[-1])
        return Score(value, positives[-1], ratio(positives[-1], positives[-1] + negatives[-1]))

    def for_replicates(self, prepared: RankedLabels, units: Units) -> tuple[Array, Array, Layout]:
        ranking, positive = prepared
        cuts, filler = _cuts(ranking, self.falling), -len(positive) % LANES
        # The rows that fill up the last block are the first that a falling threshold passes.
        cuts = (
            jnp.pad(cuts + filler, (filler, 0))
            if self.falling
            else jnp.pad(cuts, (0, filler), "edge")
        )
        return cuts, selection(positive > 0), Layout.of(units, ranking.order)

    def replicates(self, ready: tuple[Array, Array, Layout], drawn: Resamples) -> Score:
        cuts, positive, layout = ready
        weights = layout.weights(drawn)
        positives, negatives = (
            Tally.of(weights.only(x), falling=self.falling) for x in (positive, ~positive)
        )
        gained, spent = (positives, negatives) if self.falling else (negatives, positives)
        places = spent.last_within(_lenient(self.allowed).reshape(1, -1) * spent.total[:, None])
        value = _share_gained(
            gained.at(written_out(take(cuts, places))), gained.total[:, None], spent.total[:, None]
        )
        return Score(value.reshape(-1, *np.shape(self.allowed)), positives.total)


def _share_gained(gained: Array, to_gain: Array, to_spend: Array) -> Array:
    return jnp.where(to_spend > 0, jnp.minimum(ratio(gained, to_gain), 1), jnp.nan)


@dataclass(frozen=True)
class BestPrecision(_AtCuts):
    """Among the thresholds that miss only so much of the positive class."""

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        sweep = Sweep.of(prepared, weights, falling=False)
        missed = running_totals(sweep.positives)
        # Summed from the top, since a difference from the total would lose the few rows there.
        hits, false_alarms = (running_totals(x[::-1])[::-1] for x in sweep[:2])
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
        hits, seen = (
            running_totals(sweep.positives),
            running_totals(sweep.positives + sweep.negatives),
        )
        top = self.allowed * seen[-1]
        straddling = jnp.searchsorted(seen[1:-1], top).astype(jnp.int32)
        start = take(sweep.cuts, straddling)
        ends = jnp.stack([start, jnp.searchsorted(sweep.cuts, start, side="right")])
        (hits_before, hits_after), (before, after) = (take_weights(x, ends) for x in (hits, seen))
        found = hits_before + (hits_after - hits_before) * ratio(top - before, after - before, 0)
        return Score(ratio(found, hits[-1]) / self.allowed, hits[-1])
