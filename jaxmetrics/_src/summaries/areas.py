"""The areas under the ROC and precision-recall curves of one column of scores."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmetrics._src.core.numerics import ratio, safe_scale, working_float
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.lanes import add_up
from jaxmetrics._src.summaries.pairs import (
    Blocks,
    Pairs,
    count_pairs,
    count_pairs_in_blocks,
    count_sorted_pairs,
)
from jaxmetrics._src.summaries.ranking import Ranking, run_starts, sort_with_labels
from jaxmetrics._src.summaries.runs import Layout, Runs, grand_total, selection


class Score(NamedTuple):
    """One class's value, and the weight of its positive rows."""

    value: Float[Array, "*classes"]
    support: Float[Array, "*classes"]
    prevalence: Float[Array, "*classes"] | None = None  # Their share. Only `finish` gives it.


class RankedLabels(NamedTuple):
    ranking: Ranking
    positive: Float[Array, " rows"]  # In the ranking's order.

    @classmethod
    def of(cls, labels: Array, keys: Any) -> "RankedLabels":
        ranking = Ranking.of(keys)
        return cls(ranking, ranking.arrange(labels).astype(working_float()))


def area(pairs: Pairs) -> Float[Array, "*classes"]:
    return ratio(pairs.right, pairs.right + pairs.wrong)


@dataclass(frozen=True)
class AreaUnderRoc(Summary):
    def prepare(self, weights: Array, /, *inputs: Any) -> tuple[RankedLabels, Array]:
        # A pair's weight is a product of two, which very large or small weights would not survive.
        return RankedLabels.of(*inputs), 1 / safe_scale(weights, headroom=16)

    def finish(self, prepared: tuple[RankedLabels, Array], weights: Array) -> Score:
        (ranking, positive), unit = prepared
        weights = ranking.arrange_weights(weights) * unit
        value, support = area(count_pairs(ranking, positive, weights)), total(weights * positive)
        return Score(value, support, ratio(support, total(weights)))

    def for_replicates(self, prepared: tuple[RankedLabels, Array], units: Units) -> Any:
        ranked, unit = prepared
        if units.weighted:
            units = replace(units, weights=units.weights * unit)
        return Blocks.of(*ranked, units.weights), Layout.of(units, ranked.ranking.order)

    def replicates(self, ready: tuple[Blocks, Layout], drawn: Resamples) -> Score:
        pairs, support = count_pairs_in_blocks(ready[0], ready[1].weights(drawn))
        return Score(area(pairs), support)

    def unweighted(self, weights: Array, /, *inputs: Any) -> Score:
        labels, keys = inputs
        if keys.words.shape[1] > 1:
            return super().unweighted(weights, *inputs)
        keys, labels, counted = sort_with_labels(keys, labels, weights > 0)
        positive, negative = counted & (labels == 1), counted & (labels == 0)
        pairs = count_sorted_pairs(run_starts(keys.words), positive, negative)
        return Score(area(pairs), positive.sum(dtype=weights.dtype))


@dataclass(frozen=True)
class AveragePrecision(Summary):
    def prepare(self, weights: Array, /, *inputs: Any) -> RankedLabels:
        return RankedLabels.of(*inputs)

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        ranking, positive = prepared
        weights = ranking.arrange_weights(weights)
        positives = weights * positive
        hits, misses = jax.vmap(ranking.at_or_above)(jnp.stack([positives, weights - positives]))
        # Summing the shortfall makes a perfect ranking exactly 1.
        shares = ratio(jnp.stack([hits, misses]), (hits + misses)[None], 0)
        found, shortfall = total(positives[None] * shares)
        support = total(positives)
        return Score(ratio(found, found + shortfall), support, ratio(support, total(weights)))

    def for_replicates(self, prepared: RankedLabels, units: Units) -> tuple[Runs, Array, Layout]:
        ranking, positive = prepared
        return Runs.of(ranking), selection(positive > 0), Layout.of(units, ranking.order)

    def replicates(self, ready: tuple[Runs, Array, Layout], drawn: Resamples) -> Score:
        runs, positive, layout = ready
        weights = layout.weights(drawn)
        hits, misses = (runs.sweep(weights.only(x), downward=True) for x in (positive, ~positive))
        right, wrong, tiny = hits.after_ties(), misses.after_ties(), np.finfo(working_float()).tiny
        admitted = [lax.max(x, tiny) for x in map(lax.add, right, wrong)]
        positives = hits.weights.by_lane()
        found, shortfall = (
            grand_total(add_up(map(lax.mul, positives, map(lax.div, x, admitted))))
            for x in (right, wrong)
        )
        return Score(ratio(found, found + shortfall), hits.total)

    def unweighted(self, weights: Array, /, *inputs: Any) -> Score:
        labels, keys = inputs
        if keys.words.shape[1] == 1:
            keys, labels, counted = sort_with_labels(keys, labels, weights > 0)
            weights = counted.astype(weights.dtype)
        return super().unweighted(weights, labels, keys)
