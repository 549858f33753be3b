"""Areas under a part of the ROC curve, and under the curves of each pair of classes."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.core.slices import Slices, Slicing
from jaxmetrics._src.core.sums import segment_sums, take_weights
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.cuts import AtCuts
from jaxmetrics._src.summaries.ranking import RankedLabels, Ranking, RunningTotals, Score
from jaxmetrics._src.summaries.thresholds import Thresholds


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
