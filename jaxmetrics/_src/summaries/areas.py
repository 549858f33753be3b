"""The areas under the ROC and precision-recall curves of one column of scores."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxmetrics._src.core.numerics import ratio, scale_of
from jaxmetrics._src.core.slices import OneSegment, Segmentation, Slices, Slicing
from jaxmetrics._src.core.sums import segment_sums, take_weights
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.summaries.base import Kernel, Reweighted, Summary
from jaxmetrics._src.summaries.packed_ranks import PackedAreaUnderRoc, PackedAveragePrecision
from jaxmetrics._src.summaries.ranking import (
    RankedLabels,
    Ranking,
    RunningTotals,
    Score,
    Thresholds,
    count_pairs,
    count_sorted_pairs,
    sort_slices_with_labels,
    sort_with_labels,
    tie_starts,
)
from jaxmetrics._src.summaries.thresholds import AtCuts


class ScaledLabels(NamedTuple):
    ranked: RankedLabels
    # A pair's weight is a product of two, which very large or small weights would not survive.
    unit: Float[Array, "*slices"]
    slices: Slicing


@dataclass(frozen=True)
class AreaUnderRoc(Summary[ScaledLabels, Score]):
    def prepare(
        self, weights: Array, slices: Slicing, labels: Array, keys: SortKeys
    ) -> ScaledLabels:
        unit = 1 / scale_of(slices.largest(weights), headroom=16)
        return ScaledLabels(RankedLabels.of(labels, keys, slices), unit, slices)

    def finish(self, prepared: ScaledLabels, weights: Array) -> Score:
        (ranking, positive), unit, _ = prepared
        weights = ranking.arrange_weights(weights)
        support, whole = ranking.segments.total(jnp.stack([weights * positive, weights]))
        pairs = count_pairs(ranking, positive, weights * ranking.segments.spread(unit))
        return Score(pairs.area, support, ratio(support, whole))

    def for_replicates(self, prepared: ScaledLabels, units: Units) -> Kernel | Reweighted:
        if not units.packed:
            return super().for_replicates(prepared, units)
        ranked, unit, slices = prepared
        if units.weighted:
            units = replace(units, weights=units.weights * slices.spread(unit))
        return PackedAreaUnderRoc.of(ranked, units, unit)

    def unweighted(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Score:
        labels, keys = inputs
        if keys.words.shape[1] > 1:
            return super().unweighted(weights, slices, *inputs)
        segments: Segmentation = OneSegment()
        if isinstance(slices, Slices):
            keys, labels, counted, segments = sort_slices_with_labels(
                keys, labels, weights > 0, slices
            )
        else:
            keys, labels, counted = sort_with_labels(keys, labels, weights > 0)
        positive, negative = counted & (labels == 1), counted & (labels == 0)
        pairs = count_sorted_pairs(tie_starts(keys.words, segments), positive, negative, segments)
        return Score(pairs.area, segments.total(positive.astype(weights.dtype)))


@dataclass(frozen=True)
class AveragePrecision(Summary[RankedLabels, Score]):
    needs_negatives: bool = False  # With only positive rows it is then undefined, and not 1.

    def prepare(
        self, weights: Array, slices: Slicing, labels: Array, keys: SortKeys
    ) -> RankedLabels:
        return RankedLabels.of(labels, keys, slices)

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        ranking, positive = prepared
        weights, total = ranking.arrange_weights(weights), ranking.segments.total
        positives = weights * positive
        hits, misses = jax.vmap(ranking.at_or_above)(jnp.stack([positives, weights - positives]))
        # Summing the shortfall makes a perfect ranking exactly 1.
        shares = ratio(jnp.stack([hits, misses]), (hits + misses)[None], 0)
        found, shortfall = total(positives[None] * shares)
        area, support = ratio(found, found + shortfall), total(positives)
        if self.needs_negatives:
            area = jnp.where(total(weights - positives) > 0, area, jnp.nan)
        return Score(area, support, ratio(support, total(weights)))

    def for_replicates(self, prepared: RankedLabels, units: Units) -> Kernel | Reweighted:
        if not units.packed:
            return super().for_replicates(prepared, units)
        return PackedAveragePrecision.of(prepared, units, self.needs_negatives)

    def unweighted(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Score:
        labels, keys = inputs
        if keys.words.shape[1] == 1 and not slices.shape:
            keys, labels, counted = sort_with_labels(keys, labels, weights > 0)
            weights = counted.astype(weights.dtype)
        return super().unweighted(weights, slices, labels, keys)


# --------------------------------------------------------------------------------------------------
# Areas under a part of the ROC curve, and under the curves of each pair of classes.
# --------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class PartialAreaUnderRoc(AtCuts):
    """Up to a false positive rate, and scaled after McClish (1989) so that chance scores 0.5."""

    max_fpr: float

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        thresholds = Thresholds.of(prepared, weights, falling=True)
        segments, (hits, false_alarms) = thresholds.segments, thresholds.passed()

        def rates(passed: RunningTotals) -> tuple[Array, Array]:
            """Before and after each row's step of the curve. Only a tie's last row takes one."""
            whole = segments.spread(passed.total)
            before, after = (
                passed.at_each_row(x) for x in (thresholds.cuts[:-1], thresholds.cuts[1:])
            )
            return ratio(before, whole, 0), ratio(after, whole, 0)

        (low, high), (left, right) = rates(hits), rates(false_alarms)
        start, end = (jnp.where(x < self.max_fpr, x, self.max_fpr) for x in (left, right))
        kept = jnp.where(right <= self.max_fpr, 1, ratio(end - start, right - left, 0))
        # Summing the area above the curve makes a perfect ranking exactly 1.
        above = segments.total((end - start) * (1 - low - kept * (high - low) / 2))
        value = 1 - above / (self.max_fpr * (2 - self.max_fpr))
        defined = (hits.total > 0) & (false_alarms.total > 0)
        return Score(jnp.where(defined, value, jnp.nan), hits.total)


class ClassPairs(NamedTuple):
    # Of a row's class against a column's, by the score of the row's class.
    areas: Float[Array, "*slices classes classes"]
    support: Float[Array, "*slices classes"]


class ClassRankings(NamedTuple):
    rankings: Ranking  # By each class's scores, along a first axis.
    labels: Int[Array, " rows"]
    slices: Slicing


@dataclass(frozen=True)
class OneVsOne(Summary[ClassRankings, ClassPairs]):
    """One pass for each class's scores serves all the classes that it is set against."""

    size: int

    @property
    def table_size(self) -> int:
        return self.size**2

    def prepare(
        self, weights: Array, slices: Slicing, labels: Array, keys: SortKeys
    ) -> ClassRankings:
        return ClassRankings(jax.vmap(Ranking.of, (1, None))(keys, slices), labels, slices)

    def finish(self, prepared: ClassRankings, weights: Array) -> ClassPairs:
        rankings, labels, slices = prepared
        by_class = slices.split_by(Slices(labels, self.size))
        support = by_class.totals(weights)
        shares = weights * take_weights(ratio(1.0, support, 0), by_class.codes)

        def against_each(ranking: Ranking, own: Array) -> Array:
            arranged = ranking.arrange_weights(shares)
            below = ranking.midranks(jnp.where(ranking.arrange(labels) == own, arranged, 0))
            return 1 - segment_sums(
                arranged * below, ranking.arrange(by_class.codes), by_class.size
            )

        each = rankings, jnp.arange(self.size, dtype=labels.dtype)
        areas = lax.map(lambda x: against_each(*x), each).reshape(self.size, *slices.shape, -1)
        return ClassPairs(
            jnp.maximum(jnp.moveaxis(areas, 0, -2), 0), support.reshape(*slices.shape, -1)
        )
