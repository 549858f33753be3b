"""Rates at the threshold that meets a target."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from jaxmetrics._src.core.numerics import along_rows, ratio
from jaxmetrics._src.core.slices import Slicing
from jaxmetrics._src.core.sums import take
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.summaries.base import Kernel, Reweighted, Summary
from jaxmetrics._src.summaries.packed.ranks import PackedRocPoints
from jaxmetrics._src.summaries.ranking import RankedLabels, RunningTotals, Score
from jaxmetrics._src.summaries.thresholds import Admitted, Thresholds, for_each_target, share_gained


@dataclass(frozen=True)
class AtCuts(Summary[RankedLabels, Score]):
    def prepare(
        self, weights: Array, slices: Slicing, labels: Array, keys: SortKeys
    ) -> RankedLabels:
        return RankedLabels.of(labels, keys, slices)


def score_of(value: Array, positives: Array, negatives: Array) -> Score:
    return Score(value, positives, ratio(positives, positives + negatives))


@dataclass(frozen=True)
class RocPoints(AtCuts):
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


@dataclass(frozen=True)
class BestPrecision(AtCuts):
    """Among the thresholds that miss only so much of the positive class."""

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
class BestRecall(AtCuts):
    """Among the thresholds of whose admitted weight only so much is false."""

    allowed: float | tuple[float, ...]

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        thresholds = Thresholds.of(prepared, weights, falling=False)
        admitted = Admitted.of(thresholds)

        def best(allowed: Array) -> Array:
            hits = jnp.where(admitted.is_precise(allowed), admitted.hits, 0)
            return jnp.minimum(ratio(thresholds.segments.greatest(hits), admitted.positives), 1)

        return score_of(for_each_target(best, self.allowed), admitted.positives, admitted.negatives)


@dataclass(frozen=True)
class Enrichment(AtCuts):
    """The share of the positives that is in the top share of all rows, over that share."""

    fraction: float

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        positives, negatives, cuts, segments = Thresholds.of(prepared, weights, falling=True)
        hits, seen = (RunningTotals.of(x, segments) for x in (positives, positives + negatives))
        # The tie that straddles the top's edge counts pro rata.
        start = take(cuts, seen.row_reaching(self.fraction))
        end = jnp.searchsorted(cuts, start, side="right").astype(start.dtype)
        share = ratio(self.fraction * seen.total - seen.at(start), seen.at(end) - seen.at(start), 0)
        found = hits.at(start) + (hits.at(end) - hits.at(start)) * share
        return Score(ratio(found, hits.total) / self.fraction, hits.total)
