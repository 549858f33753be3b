"""The areas under the ROC and precision-recall curves of one column of scores.

Each summary is followed by its kernel, if it has one. Both read the `Ranking` that was made once,
so a replicate takes time linear in the rows. `AreaUnderRoc` and `PackedAreaUnderRoc` work through
the same resample of five rows.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from jaxmetrics._src.core.numerics import ratio, scale_of, working_float
from jaxmetrics._src.core.slices import OneSegment, Segmentation, Slices, Slicing
from jaxmetrics._src.core.sums import segment_sums, take, take_weights
from jaxmetrics._src.core.units import UnitCounts, Units
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.summaries.base import Kernel, KernelCost, Reweighted, Summary
from jaxmetrics._src.summaries.packed import (
    Blocking,
    ByLane,
    Layout,
    Runs,
    add_up,
    block_totals,
    selection,
)
from jaxmetrics._src.summaries.ranking import (
    RankedLabels,
    Ranking,
    RankingSummary,
    RunningTotals,
    Score,
    sort_slices_with_labels,
    sort_with_labels,
    tie_starts,
)
from jaxmetrics._src.summaries.thresholds import Thresholds

# --------------------------------------------------------------------------------------------------
# The area under the ROC curve
# --------------------------------------------------------------------------------------------------


class ScaledLabels(NamedTuple):
    """What `AreaUnderRoc` prepares."""

    ranked: RankedLabels
    # A factor for the weights. A pair's weight is a product of two, which would overflow or vanish
    # if they were very large or small.
    scale: Float[Array, "*slices"]
    slices: Slicing


@dataclass(frozen=True)
class AreaUnderRoc(Summary[ScaledLabels, Score]):
    """The chance that a positive row outscores a negative one, with a tie counting half.

    That is the area under the ROC curve (Hanley and McNeil, 1982). A pair weighs the product of its
    rows' weights w, so the pairs in the right order weigh

        right = Σ over positive rows i of w[i] * (negative weight below i + half that tied with i)

    The bracket is `Ranking.midranks` of the negative weights. `wrong` is the same with the classes
    exchanged, and the area is right / (right + wrong).

    Take the labels [0, 1, 1, 0, 1], the scores [0.2, 0.9, 0.4, 0.6, 0.6], and a resample with the
    counts [1, 1, 0, 2, 1]. In the order of the scores:

        score               0.2  0.4  0.6  0.6  0.9
        negative weight       1    0    2    0    0
        its midranks        0.5    1    2    2    3
        positive weight       0    0    0    1    1     right = 1 * 2 + 1 * 3 = 5
        its midranks          0    0  0.5  0.5  1.5     wrong = 1 * 0 + 2 * 0.5 = 1

    So this replicate's area is 5 / 6.
    """

    def prepare(
        self, weights: Array, slices: Slicing, labels: Array, keys: SortKeys
    ) -> ScaledLabels:
        scale = 1 / scale_of(slices.largest(weights), headroom=16)
        return ScaledLabels(RankedLabels.of(labels, keys, slices), scale, slices)

    def finish(self, prepared: ScaledLabels, weights: Array) -> Score:
        (ranking, positive), scale, _ = prepared
        weights = ranking.arrange_weights(weights)
        support, whole = ranking.segments.total(jnp.stack([weights * positive, weights]))
        pairs = count_pairs(ranking, positive, weights * ranking.segments.spread(scale))
        return Score(pairs.area, support, ratio(support, whole))

    def for_replicates(self, prepared: ScaledLabels, units: Units) -> Kernel | Reweighted:
        if not units.packed:
            return super().for_replicates(prepared, units)
        ranked, scale, slices = prepared
        if units.weighted:
            units = replace(units, weights=units.weights * slices.spread(scale))
        return PackedAreaUnderRoc.of(ranked, units, scale)

    def unweighted(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Score:
        """With no weights to bring into order, the labels ride along in a quicker sort."""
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


class Pairs(NamedTuple):
    """The weight of the positive-negative pairs in each order. A tied pair counts half in each."""

    right: Float[Array, "*slices"]  # The positive row has the higher score.
    wrong: Float[Array, "*slices"]

    @property
    def area(self) -> Float[Array, "*slices"]:
        """Under the ROC curve."""
        return ratio(self.right, self.right + self.wrong)


@jax.custom_jvp
def count_pairs(
    ranking: Ranking, positive: Float[Array, " rows"], weights: Float[Array, " rows"]
) -> Pairs:
    """By the formula of `AreaUnderRoc`. `positive` and `weights` are in the ranking's order."""
    pairs, _ = _pairs_and_slopes(ranking, positive, weights)
    return pairs


@count_pairs.defjvp
def _tangents(
    primals: tuple[Ranking, Array, Array], tangents: tuple[object, object, Array]
) -> tuple[Pairs, Pairs]:
    """The slopes are at hand, so no prefix sum or gather need be transposed."""
    (ranking, _, _), (_, _, of_weights) = primals, tangents
    pairs, slopes = _pairs_and_slopes(*primals)
    return pairs, Pairs(*ranking.segments.linear_total(slopes * of_weights[None]))


def _pairs_and_slopes(ranking: Ranking, positive: Array, weights: Array) -> tuple[Pairs, Array]:
    """The pairs, and the derivatives of `right` and of `wrong` by each row's weight."""
    members, segments = jnp.stack([positive, 1 - positive]), ranking.segments
    by_class = members * weights[None]
    others_below = jax.vmap(ranking.midranks)(by_class[::-1])
    # A row's weight makes pairs of one kind with the other class below it, and of the other above.
    others_above = segments.spread(segments.total(by_class)[::-1]) - others_below
    slopes = members * others_below + (members * others_above)[::-1]
    return Pairs(*segments.total(by_class * others_below)), slopes


def count_sorted_pairs(
    starts: Bool[Array, " rows"],
    positive: Bool[Array, " rows"],
    negative: Bool[Array, " rows"],
    segments: Segmentation,
) -> Pairs:
    """`count_pairs` for sorted, unweighted rows, in which each run of ties ends in its positives.

    By a positive row, all the negatives that tie with it have thus been met. So one running count,
    read at the row and at the start of its run, gives the two numbers whose mean is its midrank.
    """
    # These count the negatives from the very first row. Integers lose nothing when subtracted.
    through = jnp.cumsum(negative, dtype=jnp.int32)
    below = lax.cummax(jnp.where(starts, through - negative.astype(jnp.int32), 0))
    at_start = segments.spread(segments.at_end(below, reverse=True))
    at_end = segments.spread(segments.at_end(through))

    def sum_of_midpoints(first: Array, second: Array) -> Array:
        return segments.total(jnp.where(positive, first + second, 0).astype(working_float())) / 2

    return Pairs(
        right=sum_of_midpoints(below - at_start, through - at_start),
        wrong=sum_of_midpoints(at_end - below, at_end - through),
    )


class PackedAreaUnderRoc(NamedTuple):
    """`AreaUnderRoc` from packed counts, by the steps that `packed.py` explains.

    It sums only the pairs that have one class, the upper, above the other. All pairs together
    weigh the product of the classes' totals, which gives the rest. The upper class is that of the
    lowest row, so that for a perfect ranking, or a perfectly wrong one, the sum is exactly 0.

    In the example of `AreaUnderRoc` the lowest row is negative, so the negatives are the upper
    class. Words read from the right, and lists from the left:

        the counts as drawn              0x00012011
        in the order of the scores       0x00011201    `layout.weights`
        of the upper class               0x00000201    `only`, with `upper` = 0x00000F0F
        of the lower class               0x00011000
        lower weight before each run     [0, 0, 0, 0, 1]
        and by the end of each run       [0, 0, 1, 1, 2]

    The last two add up to twice the midranks. So above = (1 * 0 + 2 * 1) / 2 = 1, which here is
    `wrong`, and rest = 3 * 2 - 1 = 5, which is `right`. The area is 5 / 6 again.
    """

    runs: Runs  # The ties of the ranking.
    layout: Layout  # It brings the counts into the ranking's order.
    upper: UInt32[Array, " blocks"]  # Selects the rows of the upper class.
    upper_is_positive: Bool[Array, ""]
    scale: Float[Array, "*slices"]  # What the weights were multiplied by.

    @classmethod
    def of(cls, ranked: RankedLabels, units: Units, scale: Float[Array, "*slices"]) -> Self:
        ranking, positive = ranked
        blocking = Blocking.of(ranking.segments)
        lowest = take(positive, jnp.argmax(ranking.arrange(units.weights) > 0))
        upper = selection(blocking.moved(positive == lowest))
        layout = blocking.layout(units, ranking.order)
        return cls(Runs.of(ranking, blocking), layout, upper, lowest > 0, scale)

    @property
    def cost(self) -> KernelCost:
        return self.layout.cost

    def statistics(self, drawn: UnitCounts) -> Score:
        weights, segments = self.layout.weights(drawn), self.runs.segments
        upper, lower = weights.only(self.upper), self.runs.sweep(weights.only(~self.upper))
        twice_below = map(lax.add, lower.before_ties(), lower.after_ties())
        above = block_totals(segments, add_up(map(lax.mul, upper.by_lane(), twice_below))) / 2
        of_upper, of_lower = block_totals(segments, upper.by_block()), lower.total
        rest = jnp.maximum(of_upper * of_lower - above, 0)
        right = jnp.where(self.upper_is_positive, above, rest)
        wrong = jnp.where(self.upper_is_positive, rest, above)
        positives = jnp.where(self.upper_is_positive, of_upper, of_lower)
        return Score(Pairs(right, wrong).area, positives / self.scale[None])


# --------------------------------------------------------------------------------------------------
# Average precision
# --------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class AveragePrecision(RankingSummary[Score]):
    """The mean, over the positive weight, of the precision at a threshold just below each row.

    A row's precision is hits / (hits + false alarms), the positive and the negative weight at or
    above its score. In the example of `AreaUnderRoc`, the positives at 0.9 and 0.6 have the
    precisions 1 / 1 and 2 / 4, so the value is 0.75. Nothing is interpolated.
    """

    needs_negatives: bool = False  # With only positive rows it is then undefined, and not 1.

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        ranking, positive = prepared
        weights, total = ranking.arrange_weights(weights), ranking.segments.total
        positives = weights * positive
        by_class = jnp.stack([positives, weights - positives])
        hits, false_alarms = jax.vmap(ranking.at_or_above)(by_class)
        # Summing the shortfall makes a perfect ranking exactly 1.
        shares = ratio(jnp.stack([hits, false_alarms]), (hits + false_alarms)[None], 0)
        attained, shortfall = total(positives[None] * shares)
        area, support = ratio(attained, attained + shortfall), total(positives)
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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedAveragePrecision:
    """`AveragePrecision` from packed counts: each class is swept from the highest score down."""

    runs: Runs  # The ties of the ranking.
    layout: Layout  # It brings the counts into the ranking's order.
    positive: UInt32[Array, " blocks"]  # Selects the positive rows.
    needs_negatives: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, ranked: RankedLabels, units: Units, needs_negatives: bool) -> Self:
        ranking, positive = ranked
        blocking = Blocking.of(ranking.segments)
        chosen = selection(blocking.moved(positive > 0))
        layout = blocking.layout(units, ranking.order)
        return cls(Runs.of(ranking, blocking), layout, chosen, needs_negatives)

    @property
    def cost(self) -> KernelCost:
        return self.layout.cost

    def statistics(self, drawn: UnitCounts) -> Score:
        weights, tiny = self.layout.weights(drawn), np.finfo(working_float()).tiny
        positives = self.runs.sweep(weights.only(self.positive), downward=True)
        negatives = self.runs.sweep(weights.only(~self.positive), downward=True)
        hits, false_alarms = positives.after_ties(), negatives.after_ties()
        positive_weights = positives.weights.by_lane()
        admitted = [lax.max(x, tiny) for x in map(lax.add, hits, false_alarms)]

        def summed_over_positives(part: ByLane) -> Array:
            shares = map(lax.div, part, admitted)
            return block_totals(self.runs.segments, add_up(map(lax.mul, positive_weights, shares)))

        attained = summed_over_positives(hits)
        shortfall = summed_over_positives(false_alarms)
        area = ratio(attained, attained + shortfall)
        if self.needs_negatives:
            area = jnp.where(negatives.total > 0, area, jnp.nan)
        return Score(area, positives.total)


# --------------------------------------------------------------------------------------------------
# A part of the ROC curve, and the curves of each pair of classes
# --------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class PartialAreaUnderRoc(RankingSummary[Score]):
    """Up to a false positive rate, and scaled after McClish (1989) so that chance scores 0.5.

    Each run of ties is a straight step of the curve, from (left, low) to (right, high). The steps
    are cut off at m = `max_fpr`, and the trapezoids above them are summed. Above the diagonal of
    chance lies m (2 - m) / 2, so the value is 1 - above / (m (2 - m)).
    """

    max_fpr: float

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        thresholds = Thresholds.of(prepared, weights, falling=True)
        segments, (hits, false_alarms) = thresholds.segments, thresholds.passed()

        def rates(passed: RunningTotals) -> tuple[Array, Array]:
            """Before and after each row's step of the curve. Only a tie's last row takes one."""
            whole = segments.spread(passed.total)
            before = passed.at_each_row(thresholds.cuts[:-1])
            after = passed.at_each_row(thresholds.cuts[1:])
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
    """The area under the ROC curve of each ordered pair of classes, and each class's weight."""

    # Of a row's class against a column's, by the score of the row's class.
    areas: Float[Array, "*slices classes classes"]
    support: Float[Array, "*slices classes"]


class ClassRankings(NamedTuple):
    """What `OneVsOne` prepares."""

    rankings: Ranking  # By each class's scores, along a first axis.
    labels: Int[Array, " rows"]
    slices: Slicing


@dataclass(frozen=True)
class OneVsOne(Summary[ClassRankings, ClassPairs]):
    """The AUROC of each class against each other one (Hand and Till, 2001).

    Scale the weights w so that each class has 1 in all. Then, in the order of class a's scores,

        area[a, b] = 1 - Σ over the rows i of class b of w[i] * (midrank of i in class a's weight)

    The midranks do not depend on b, so one pass for each class serves all that it is set against.
    """

    size: int  # The number of classes.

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

        def against_each(ranking: Ranking, label: Array) -> Array:
            arranged = ranking.arrange_weights(shares)
            below = ranking.midranks(jnp.where(ranking.arrange(labels) == label, arranged, 0))
            misordered = arranged * below
            return 1 - segment_sums(misordered, ranking.arrange(by_class.codes), by_class.size)

        each = rankings, jnp.arange(self.size, dtype=labels.dtype)
        areas = lax.map(lambda x: against_each(*x), each).reshape(self.size, *slices.shape, -1)
        areas = jnp.maximum(jnp.moveaxis(areas, 0, -2), 0)
        return ClassPairs(areas, support.reshape(*slices.shape, -1))
