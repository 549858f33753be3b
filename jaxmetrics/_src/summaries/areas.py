"""The areas under the ROC and precision-recall curves of one column of scores."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from jaxmetrics._src.core.numerics import ratio, safe_scale, working_float
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.lanes import weights_in_lanes
from jaxmetrics._src.summaries.pairs import (
    Blocks,
    Pairs,
    count_pairs,
    count_pairs_in_blocks,
    count_sorted_pairs,
)
from jaxmetrics._src.summaries.ranking import Ranking, run_starts, sort_with_labels


class Score(NamedTuple):
    """One class's value, and the weight of its positive rows."""

    value: Float[Array, "*classes"]
    support: Float[Array, "*classes"]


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
        return Score(area(count_pairs(ranking, positive, weights)), total(weights * positive))

    def for_replicates(self, prepared: tuple[RankedLabels, Array], units: Units) -> Any:
        ranked, unit = prepared
        units = replace(units, weights=units.weights * unit).arranged(ranked.ranking.order)
        return Blocks.of(*ranked, units.weights), units

    def replicates(self, ready: tuple[Blocks, Units], drawn: Resamples) -> Score:
        def replicate(counts: Array) -> Score:
            pairs, support = count_pairs_in_blocks(ready[0], weights_in_lanes(ready[1], counts))
            return Score(area(pairs), support)

        return jax.vmap(replicate)(drawn.counts)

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
        hits, misses = ranking.at_or_above(positives), ranking.at_or_above(weights - positives)
        # Summing the shortfall makes a perfect ranking exactly 1.
        shortfall = total(positives * ratio(misses, hits + misses, 0))
        found = total(positives * ratio(hits, hits + misses, 0))
        return Score(ratio(found, found + shortfall), total(positives))

    def unweighted(self, weights: Array, /, *inputs: Any) -> Score:
        labels, keys = inputs
        if keys.words.shape[1] == 1:
            keys, labels, counted = sort_with_labels(keys, labels, weights > 0)
            weights = counted.astype(weights.dtype)
        return super().unweighted(weights, labels, keys)
