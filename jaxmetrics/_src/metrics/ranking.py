"""Metrics of how well scores rank the positive rows above the negative ones."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmetrics._src.core.compiling import bind
from jaxmetrics._src.core.limits import MAX_ROWS, check_count
from jaxmetrics._src.core.numerics import ratio, safe_scale, weighted_average, working_float
from jaxmetrics._src.core.types import Average, Data
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.engine.metric import metric
from jaxmetrics._src.engine.plan import Recipe
from jaxmetrics._src.inputs.scores import ranking_keys
from jaxmetrics._src.inputs.tasks import ScoreOptions, Task, classification_task
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.columns import OneVsRest, Pooled
from jaxmetrics._src.summaries.lanes import weights_in_lanes
from jaxmetrics._src.summaries.pairs import (
    Blocks,
    Pairs,
    count_pairs,
    count_pairs_in_blocks,
    count_sorted_pairs,
)
from jaxmetrics._src.summaries.ranking import Ranking, run_starts, sort_with_labels
from jaxmetrics._src.summaries.sums import Sums, mean_of_rows, with_ones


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


@metric
def auroc(
    y_true: Data, y_pred: Data, *, average: Average = "auto", **options: Unpack[ScoreOptions]
) -> Recipe:
    """The exact area under the ROC curve.

    It is the chance that a positive row scores above a negative one, a tie counting half, and
    NaN if either class is absent. With several classes, each is ranked against the rest.

    >>> print(f"{jm.auroc([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.833
    """
    return _ranking_recipe(_AreaUnderRoc(), classification_task(y_true, y_pred, options), average)


def area(pairs: Pairs) -> Float[Array, "*classes"]:
    return ratio(pairs.right, pairs.right + pairs.wrong)


@dataclass(frozen=True)
class _AreaUnderRoc(Summary):
    def prepare(self, weights: Array, /, *inputs: Any) -> tuple[RankedLabels, Array]:
        # A pair's weight is a product of two, which very large or small weights would not survive.
        return RankedLabels.of(*inputs), 1 / safe_scale(weights, headroom=16)

    def finish(self, prepared: tuple[RankedLabels, Array], weights: Array) -> Score:
        (ranking, positive), unit = prepared
        weights = ranking.arrange_weights(weights) * unit
        return Score(area(count_pairs(ranking, positive, weights)), jnp.sum(weights * positive))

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


@metric
def average_precision(
    y_true: Data, y_pred: Data, *, average: Average = "auto", **options: Unpack[ScoreOptions]
) -> Recipe:
    """The mean, over the positive rows, of the precision at that row's score.

    Tied rows are admitted together, and nothing is interpolated. It is NaN if no row is
    positive. With several classes, each is ranked against the rest.

    >>> print(f"{jm.average_precision([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.917
    """
    return _ranking_recipe(
        _AveragePrecision(), classification_task(y_true, y_pred, options), average
    )


@dataclass(frozen=True)
class _AveragePrecision(Summary):
    def prepare(self, weights: Array, /, *inputs: Any) -> RankedLabels:
        return RankedLabels.of(*inputs)

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        ranking, positive = prepared
        weights = ranking.arrange_weights(weights)
        positives = weights * positive
        hits, misses = ranking.at_or_above(positives), ranking.at_or_above(weights - positives)
        # Summing the shortfall makes a perfect ranking exactly 1.
        shortfall = jnp.sum(positives * ratio(misses, hits + misses, 0))
        found = jnp.sum(positives * ratio(hits, hits + misses, 0))
        return Score(ratio(found, found + shortfall), positives.sum())

    def unweighted(self, weights: Array, /, *inputs: Any) -> Score:
        labels, keys = inputs
        if keys.words.shape[1] == 1:
            keys, labels, counted = sort_with_labels(keys, labels, weights > 0)
            weights = counted.astype(weights.dtype)
        return super().unweighted(weights, labels, keys)


def average_over_classes(score: Score, *, average: Average) -> Float[Array, "*classes"]:
    """An undefined class makes a macro average NaN. In a weighted one, absent classes weigh 0."""
    if average == "macro":
        return score.value.mean()
    return weighted_average(*score) if average == "weighted" else score.value


def _ranking_recipe(column: Summary, task: Task, average: Average) -> Recipe:
    average = task.average(average)
    reads = task.truth(), task.scores(ranking_keys)
    if task.kind == "binary":
        average, summary = None, column
    elif average == "samples":
        return Recipe(bind(_mean_of_all_rows), Sums(bind(_row_scores, column=column)).of(*reads))
    elif average == "micro":
        check_count(
            "The number of scores that average='micro' ranks",
            task.y_pred.values.size,
            least=0,
            most=MAX_ROWS,
        )
        summary = Pooled(column, task.size)
    else:
        summary = OneVsRest(column)
    return Recipe(bind(average_over_classes, average=average), summary.of(*reads))


def _row_scores(labels: Array, keys: Any, *, column: Summary) -> Float[Array, "rows 3"]:
    """1, each row's score over its own labels, and whether that is undefined."""
    ones = jnp.ones(labels.shape[1], working_float())
    scores = jax.vmap(lambda *row: column.finish(column.prepare(ones, *row), ones))(labels, keys)
    value = scores.value
    undefined = jnp.isnan(value).astype(value.dtype)
    return with_ones(jnp.stack([jnp.nan_to_num(value), undefined], axis=1))


def _mean_of_all_rows(totals: Float[Array, " 3"]) -> Float[Array, ""]:
    return jnp.where(totals[2] > 0, jnp.nan, mean_of_rows(totals))
