"""The threshold itself that meets a target. A row is admitted if its score is above it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmetrics._src.core.numerics import nan_unless, ratio
from jaxmetrics._src.core.slices import Slicing
from jaxmetrics._src.core.sums import take, take_weights
from jaxmetrics._src.inputs.readers import own_bits
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.ranking import RankedLabels, RunningTotals
from jaxmetrics._src.summaries.thresholds import Admitted, Thresholds, for_each_target

Goal: TypeAlias = Literal["specificity", "recall", "precision", "youden"]
# To admit every row, a threshold goes below the lowest score by this share, or below 0 by this.
_MARGIN = 2.0**-20


class RankedScores(NamedTuple):
    ranked: RankedLabels
    scores: Float[Array, " rows"]  # In ascending order.


class _Rows(NamedTuple):
    """Sorted rows under some weights. Each method gives a score for each slice."""

    scores: Float[Array, " rows"]
    rising: Thresholds

    @property
    def counted(self) -> Bool[Array, " rows"]:
        return self.rising.positives + self.rising.negatives > 0

    def highest(self, chosen: Bool[Array, " rows"]) -> Float[Array, "*slices"]:
        """It is NaN if no row is chosen."""
        from_the_start = jnp.arange(1, len(chosen) + 1, dtype=jnp.int32)
        found = self.rising.segments.greatest(jnp.where(chosen, from_the_start, 0))
        return jnp.where(found > 0, take(self.scores, jnp.maximum(found, 1) - 1), jnp.nan)

    def lowest(self, chosen: Bool[Array, " rows"]) -> Float[Array, "*slices"]:
        from_the_end = jnp.arange(len(chosen), 0, -1, dtype=jnp.int32)
        found = self.rising.segments.greatest(jnp.where(chosen, from_the_end, 0))
        return jnp.where(found > 0, take(self.scores, len(chosen) - jnp.maximum(found, 1)), jnp.nan)

    def admitting(self, score: Float[Array, "*slices"]) -> Float[Array, "*slices"]:
        """The threshold just below this score. For NaN it admits no row."""
        admitted = self.scores >= self.rising.segments.spread(score)
        return _between(self.highest(self.counted & ~admitted), score)

    def rejecting(self, score: Float[Array, "*slices"]) -> Float[Array, "*slices"]:
        """The threshold just above this score. For NaN it admits every row."""
        rejected = self.scores <= self.rising.segments.spread(score)
        return _between(score, self.lowest(self.counted & ~rejected))


@dataclass(frozen=True)
class ChosenThreshold(Summary[RankedScores, Array]):
    """Of the thresholds that do equally well by the goal, it takes the one with fewest mistakes."""

    goal: Goal
    allowed: float | tuple[float, ...]  # What each target leaves of 1.

    def prepare(
        self, weights: Array, slices: Slicing, labels: Array, scores: Array
    ) -> RankedScores:
        scores = lax.stop_gradient(scores)
        ranked = RankedLabels.of(labels, own_bits(scores), slices)
        return RankedScores(ranked, ranked.ranking.arrange(scores))

    def finish(self, prepared: RankedScores, weights: Array) -> Float[Array, "*slices_and_targets"]:
        rising = Thresholds.of(prepared.ranked, lax.stop_gradient(weights), falling=False)
        rows = _Rows(prepared.scores, rising)
        admitted = Admitted.of(rising)
        spread = rising.segments.spread
        is_positive = rising.positives > 0
        defined = (admitted.positives > 0) & ((admitted.negatives > 0) | (self.goal == "precision"))

        def threshold(allowed: Array) -> Array:
            if self.goal == "recall":
                through = RunningTotals.of(rising.positives, rising.segments).through
                missed = take_weights(through, prepared.ranked.ranking.last)
                affordable = missed <= allowed * spread(admitted.positives)
                return rows.rejecting(rows.highest(affordable & (rising.negatives > 0)))
            if self.goal == "youden":
                return rows.admitting(
                    rows.highest(is_positive & _is_youdens_best(admitted, rising))
                )
            if self.goal == "precision":
                return rows.admitting(rows.lowest(is_positive & admitted.is_precise(allowed)))
            affordable = admitted.false_alarms <= allowed * spread(admitted.negatives)
            return rows.admitting(rows.lowest(is_positive & affordable))

        return nan_unless(defined, for_each_target(threshold, self.allowed))


def _is_youdens_best(admitted: Admitted, rising: Thresholds) -> Bool[Array, " rows"]:
    """Whether recall plus specificity is at its greatest, and better than with no row admitted."""
    segments, rounding = rising.segments, 4 * np.finfo(admitted.hits.dtype).eps
    recall = ratio(admitted.hits, segments.spread(admitted.positives), 0)
    youden = jnp.maximum(
        recall - ratio(admitted.false_alarms, segments.spread(admitted.negatives), 0), 0
    )
    return (youden >= segments.spread(segments.greatest(youden)) - rounding) & (youden > rounding)


def _between(rejected: Array, admitted: Array) -> Array:
    """Half way, if float32 has a number there, or else the rejected score. Either may be NaN."""
    top = jnp.minimum(admitted, np.finfo(np.float32).max)
    rejected = jnp.where(
        jnp.isnan(rejected), top - _MARGIN * jnp.maximum(jnp.abs(top), 1), rejected
    )
    middle = lax.reduce_precision(rejected / 2 + admitted / 2, exponent_bits=8, mantissa_bits=23)
    threshold = jnp.where((rejected <= middle) & (middle < admitted), middle, rejected)
    return jnp.where(admitted == -jnp.inf, jnp.nan, threshold)  # No threshold lies below that.
