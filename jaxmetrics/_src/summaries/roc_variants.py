"""Areas under a part of the ROC curve, and under the curves of each pair of classes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.indexing import take_weights
from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.core.sums import segment_sums, total
from jaxmetrics._src.summaries.areas import RankedLabels, Score
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.cuts import Sweep, running_totals
from jaxmetrics._src.summaries.ranking import Ranking


@dataclass(frozen=True)
class PartialAreaUnderRoc(Summary):
    """Up to a false positive rate, and scaled after McClish (1989) so that chance scores 0.5."""

    max_fpr: float

    def prepare(self, weights: Array, /, *inputs: Any) -> RankedLabels:
        return RankedLabels.of(*inputs)

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        sweep = Sweep.of(prepared, weights, falling=True)
        hits, false_alarms = (take_weights(running_totals(x), sweep.cuts) for x in sweep[:2])
        missed, fpr = 1 - ratio(hits, hits[-1], 0), ratio(false_alarms, false_alarms[-1], 0)
        widths = jnp.diff(jnp.where(fpr < self.max_fpr, fpr, self.max_fpr))
        kept = jnp.where(fpr[1:] <= self.max_fpr, 1, ratio(widths, jnp.diff(fpr), 0))
        # Summing the area above the curve makes a perfect ranking exactly 1.
        above = total(widths * (missed[:-1] + kept * jnp.diff(missed) / 2))
        value = 1 - above / (self.max_fpr * (2 - self.max_fpr))
        defined = (hits[-1] > 0) & (false_alarms[-1] > 0)
        return Score(jnp.where(defined, value, jnp.nan), hits[-1])


class ClassPairs(NamedTuple):
    areas: Float[
        Array, "classes classes"
    ]  # Of a row's class against a column's, by the row's score.
    support: Float[Array, " classes"]


@dataclass(frozen=True)
class OneVsOne(Summary):
    """One pass for each class's scores serves all the classes that it is set against."""

    size: int

    @property
    def table_size(self) -> int:
        return self.size**2

    def prepare(self, weights: Array, /, *inputs: Any) -> tuple[Ranking, Int[Array, " rows"]]:
        labels, keys = inputs
        return jax.vmap(Ranking.of, 1)(keys), labels

    def finish(self, prepared: tuple[Ranking, Array], weights: Array) -> ClassPairs:
        rankings, labels = prepared
        support = segment_sums(weights, labels, self.size)
        shares = weights * take_weights(ratio(1.0, support, 0), labels)

        def against_each(ranking: Ranking, own: Array) -> Float[Array, " classes"]:
            classes, arranged = ranking.arrange(labels), ranking.arrange_weights(shares)
            below = ranking.midranks(jnp.where(classes == own, arranged, 0))
            return 1 - segment_sums(arranged * below, classes, self.size)

        each = rankings, jnp.arange(self.size, dtype=labels.dtype)
        return ClassPairs(jnp.maximum(lax.map(lambda x: against_each(*x), each), 0), support)
