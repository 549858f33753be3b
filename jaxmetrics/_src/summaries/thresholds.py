"""The threshold that meets a target, and the rates at it.

A threshold that moves through the sorted rows passes their weight, so every rate is a running
total over a class's whole weight, and meeting a target is a search in those totals. A threshold
cannot stop inside a run of ties. Place i lies just before row i, and `cuts` takes each place back
to the last one at which it can stop. For a falling threshold:

    score             0.9  0.6  0.6  0.4  0.2
    cuts              0    1    1    3    4    5
    positives passed  0    1    2    2    3    3      for the labels 1, 1, 0, 1, 0
    negatives passed  0    0    0    1    1    2

If no negative may be passed, the search ends at place 2, inside the tie. The cut is at place 1, so
the recall at a specificity of 1 is 1 / 3.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.numerics import along_rows, nan_unless, ratio
from jaxmetrics._src.core.slices import Segmentation, Slicing
from jaxmetrics._src.core.sums import take, take_weights
from jaxmetrics._src.core.units import LANES, UnitCounts, Units
from jaxmetrics._src.inputs.readers import dtype_keys
from jaxmetrics._src.summaries.base import Kernel, KernelCost, Reweighted, Summary
from jaxmetrics._src.summaries.packed import (
    Blocking,
    Layout,
    Tally,
    selection,
)
from jaxmetrics._src.summaries.ranking import (
    RankedLabels,
    Ranking,
    RankingSummary,
    RunningTotals,
    Score,
    lenient,
    outer,
)

# --------------------------------------------------------------------------------------------------
# Where a threshold can cut
# --------------------------------------------------------------------------------------------------


def cuts_of(ranking: Ranking, falling: bool) -> Int[Array, " places"]:
    """For each place between rows, the last one so far that is not inside a tie."""
    first = len(ranking.last) - 1 - ranking.last[::-1] if falling else ranking.first
    return jnp.pad(first, (0, 1), constant_values=len(first))


class Thresholds(NamedTuple):
    """The rows in the order in which a threshold passes them."""

    positives: Float[Array, " rows"]  # The weight of each row if it is positive, and else 0.
    negatives: Float[Array, " rows"]
    cuts: Int[Array, " places"]  # From `cuts_of`.
    segments: Segmentation

    @classmethod
    def of(cls, ranked: RankedLabels, weights: Array, *, falling: bool) -> Self:
        ranking, positive = ranked
        weights, segments = ranking.arrange_weights(weights), ranking.segments
        if falling:
            weights, positive, segments = weights[::-1], positive[::-1], segments.reversed()
        positives, negatives = weights * positive, weights * (1 - positive)
        return cls(positives, negatives, cuts_of(ranking, falling), segments)

    def passed(self) -> tuple[RunningTotals, RunningTotals]:
        """The positive and the negative weight that the threshold has passed at each place."""
        return (
            RunningTotals.of(self.positives, self.segments),
            RunningTotals.of(self.negatives, self.segments),
        )

    def ahead(self) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
        """The positive and the negative weight from each row on.

        It is summed from the far end, since a difference from the total would lose the few rows
        there.
        """
        after = functools.partial(self.segments.sums_before, reverse=True)
        return after(self.positives) + self.positives, after(self.negatives) + self.negatives


def share_gained(gained: Array, to_gain: Array, to_spend: Array) -> Array:
    """The share of one class's weight, `to_gain`, that a cut has passed.

    It is NaN if the other class, whose weight is `to_spend`, is absent.
    """
    to_gain, to_spend = along_rows(to_gain, gained), along_rows(to_spend, gained)
    return jnp.where(to_spend > 0, jnp.minimum(ratio(gained, to_gain), 1), jnp.nan)


class Admitted(NamedTuple):
    """For each row in ascending order, the weight that a threshold just below its score admits."""

    hits: Float[Array, " rows"]
    false_alarms: Float[Array, " rows"]
    positives: Float[Array, "*slices"]  # These two are the totals.
    negatives: Float[Array, "*slices"]

    @classmethod
    def of(cls, rising: Thresholds) -> Self:
        ahead = rising.ahead()
        hits, false_alarms = (take_weights(x, rising.cuts[:-1]) for x in ahead)
        positives, negatives = (rising.segments.at_end(x, reverse=True) for x in ahead)
        return cls(hits, false_alarms, positives, negatives)

    def is_precise(self, allowed: Float[Array, ""]) -> Bool[Array, " rows"]:
        """Whether at most this share of what is admitted is false."""
        return self.false_alarms <= allowed * (self.hits + self.false_alarms)


def for_each_target(
    function: Callable[[Array], Array], allowed: float | tuple[float, ...]
) -> Float[Array, "*slices_and_targets"]:
    """`function` takes the share of mistakes that one target allows."""
    shares = jnp.asarray(lenient(allowed))
    return jax.vmap(function, out_axes=-1)(shares) if shares.ndim else function(shares)


# --------------------------------------------------------------------------------------------------
# Rates at the threshold that meets a target.
# --------------------------------------------------------------------------------------------------


def score_of(value: Array, positives: Array, negatives: Array) -> Score:
    return Score(value, positives, ratio(positives, positives + negatives))


@dataclass(frozen=True)
class RocPoints(RankingSummary[Score]):
    """The most of one class that a threshold can pass, if it may pass only so much of the other.

    A falling threshold gains recall and spends specificity, and a rising one does the opposite.
    """

    allowed: float | tuple[float, ...]  # The share of the other class.
    falling: bool

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        thresholds = Thresholds.of(prepared, weights, falling=self.falling)
        positives, negatives = thresholds.passed()
        gained, spent = (positives, negatives) if self.falling else (negatives, positives)
        cuts = take(thresholds.cuts, spent.last_within(self.allowed))
        value = share_gained(gained.at(cuts), gained.total, spent.total)
        return score_of(value, positives.total, negatives.total)

    def for_replicates(self, prepared: RankedLabels, units: Units) -> Kernel | Reweighted:
        if not units.packed:
            return super().for_replicates(prepared, units)
        return PackedRocPoints.of(prepared, units, self.allowed, self.falling)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedRocPoints:
    """`RocPoints` from packed counts: the same search, with a `Tally` for each class."""

    layout: Layout  # It brings the counts into the ranking's order.
    segments: Segmentation  # Of the blocks.
    positive: UInt32[Array, " blocks"]  # Selects the positive rows.
    cuts: Int[Array, " places"]  # As in `Thresholds`, with the fillers counted.
    allowed: float | tuple[float, ...] = field(metadata={"static": True})
    falling: bool = field(metadata={"static": True})

    @classmethod
    def of(
        cls, ranked: RankedLabels, units: Units, allowed: float | tuple[float, ...], falling: bool
    ) -> Self:
        ranking, positive = ranked
        blocking = Blocking.of(ranking.segments)
        cuts = cuts_of(blocking.ranking(ranking), falling)
        filler = -(len(cuts) - 1) % LANES
        if falling:  # The rows that fill up the last block are then the first to be passed.
            cuts = jnp.pad(cuts + filler, (filler, 0))
        else:
            cuts = jnp.pad(cuts, (0, filler), "edge")
        layout = blocking.layout(units, ranking.order)
        chosen = selection(blocking.moved(positive > 0))
        return cls(layout, blocking.segments, chosen, cuts, allowed, falling)

    @property
    def cost(self) -> KernelCost:
        return self.layout.cost

    def statistics(self, drawn: UnitCounts) -> Score:
        weights = self.layout.weights(drawn)
        positives, negatives = (
            Tally.of(weights.only(x), self.segments, falling=self.falling)
            for x in (self.positive, ~self.positive)
        )
        gained, spent = (positives, negatives) if self.falling else (negatives, positives)
        places = spent.last_within(outer(spent.total, lenient(self.allowed)))
        reached = gained.at(materialised(take(self.cuts, places)))
        return Score(share_gained(reached, gained.total, spent.total), positives.total)


@dataclass(frozen=True)
class BestPrecision(RankingSummary[Score]):
    """The best precision among the thresholds that miss only so much of the positive class."""

    allowed: float | tuple[float, ...]

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        thresholds = Thresholds.of(prepared, weights, falling=False)
        segments, (hits, false_alarms) = thresholds.segments, thresholds.ahead()
        missed = RunningTotals.of(thresholds.positives, segments)
        is_cut = thresholds.cuts[:-1] == jnp.arange(len(hits), dtype=jnp.int32)
        precision = jnp.where(is_cut, ratio(hits, hits + false_alarms, 0), 0)
        best = segments.greatest_through(precision, missed.last_within(self.allowed))
        value = jnp.where(along_rows(missed.total > 0, best), best, jnp.nan)
        return score_of(value, missed.total, segments.at_end(false_alarms, reverse=True))


@dataclass(frozen=True)
class BestRecall(RankingSummary[Score]):
    """The best recall among the thresholds of whose admitted weight only so much is false."""

    allowed: float | tuple[float, ...]

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        thresholds = Thresholds.of(prepared, weights, falling=False)
        admitted = Admitted.of(thresholds)

        def best(allowed: Array) -> Array:
            hits = jnp.where(admitted.is_precise(allowed), admitted.hits, 0)
            return jnp.minimum(ratio(thresholds.segments.greatest(hits), admitted.positives), 1)

        return score_of(for_each_target(best, self.allowed), admitted.positives, admitted.negatives)


@dataclass(frozen=True)
class Enrichment(RankingSummary[Score]):
    """The share of the positives that is in the top share of all rows, over that share."""

    fraction: float

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        positives, negatives, cuts, segments = Thresholds.of(prepared, weights, falling=True)
        hits, seen = (RunningTotals.of(x, segments) for x in (positives, positives + negatives))
        # The tie that straddles the top's edge counts pro rata.
        start = take(cuts, seen.row_reaching(self.fraction))
        end = jnp.searchsorted(cuts, start, side="right").astype(start.dtype)
        share = ratio(self.fraction * seen.total - seen.at(start), seen.at(end) - seen.at(start), 0)
        in_top = hits.at(start) + (hits.at(end) - hits.at(start)) * share
        return Score(ratio(in_top, hits.total) / self.fraction, hits.total)


# --------------------------------------------------------------------------------------------------
# The threshold itself
# --------------------------------------------------------------------------------------------------


Goal: TypeAlias = Literal["specificity", "recall", "precision", "youden"]
# To admit every row, a threshold goes below the lowest score by this share, or below 0 by this.
_MARGIN = 2.0**-20


class RankedScores(NamedTuple):
    """What `ChosenThreshold` prepares."""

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
        """The highest score of a chosen row, or NaN if none is chosen."""
        from_the_start = jnp.arange(1, len(chosen) + 1, dtype=jnp.int32)
        place = self.rising.segments.greatest(jnp.where(chosen, from_the_start, 0))
        return jnp.where(place > 0, take(self.scores, jnp.maximum(place, 1) - 1), jnp.nan)

    def lowest(self, chosen: Bool[Array, " rows"]) -> Float[Array, "*slices"]:
        from_the_end = jnp.arange(len(chosen), 0, -1, dtype=jnp.int32)
        place = self.rising.segments.greatest(jnp.where(chosen, from_the_end, 0))
        return jnp.where(place > 0, take(self.scores, len(chosen) - jnp.maximum(place, 1)), jnp.nan)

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
    """Of the thresholds that do equally well by the goal, the one with the fewest mistakes.

    A row is admitted if its score is above the threshold.
    """

    goal: Goal
    allowed: float | tuple[float, ...]  # What each target leaves of 1.

    def prepare(
        self, weights: Array, slices: Slicing, labels: Array, scores: Array
    ) -> RankedScores:
        scores = lax.stop_gradient(scores)
        ranked = RankedLabels.of(labels, dtype_keys(scores), slices)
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
                is_best = _is_youdens_best(admitted, rising)
                return rows.admitting(rows.highest(is_positive & is_best))
            if self.goal == "precision":
                return rows.admitting(rows.lowest(is_positive & admitted.is_precise(allowed)))
            affordable = admitted.false_alarms <= allowed * spread(admitted.negatives)
            return rows.admitting(rows.lowest(is_positive & affordable))

        return nan_unless(defined, for_each_target(threshold, self.allowed))


def _is_youdens_best(admitted: Admitted, rising: Thresholds) -> Bool[Array, " rows"]:
    """Whether recall plus specificity is at its greatest, and better than with no row admitted."""
    segments, rounding = rising.segments, 4 * np.finfo(admitted.hits.dtype).eps
    recall = ratio(admitted.hits, segments.spread(admitted.positives), 0)
    false_positive_rate = ratio(admitted.false_alarms, segments.spread(admitted.negatives), 0)
    youden = jnp.maximum(recall - false_positive_rate, 0)
    return (youden >= segments.spread(segments.greatest(youden)) - rounding) & (youden > rounding)


def _between(rejected: Array, admitted: Array) -> Array:
    """Half way, if float32 has a number there, or else the rejected score. Either may be NaN."""
    top = jnp.minimum(admitted, np.finfo(np.float32).max)
    rejects_none = jnp.isnan(rejected)
    rejected = jnp.where(rejects_none, top - _MARGIN * jnp.maximum(jnp.abs(top), 1), rejected)
    middle = lax.reduce_precision(rejected / 2 + admitted / 2, exponent_bits=8, mantissa_bits=23)
    threshold = jnp.where((rejected <= middle) & (middle < admitted), middle, rejected)
    return jnp.where(admitted == -jnp.inf, jnp.nan, threshold)  # No threshold lies below that.
