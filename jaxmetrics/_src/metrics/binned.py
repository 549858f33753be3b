"""AUROC in constant memory, with hard bounds on the exact value."""

import functools
from dataclasses import replace
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.limits import check_fits
from jaxmetrics._src.core.numerics import ratio, safe_scale
from jaxmetrics._src.core.types import AnyArray, Average, bind
from jaxmetrics._src.engine.metric import metric_returning
from jaxmetrics._src.engine.recipes import SHARE, Recipe, Trials
from jaxmetrics._src.inputs.arguments import Argument, ScoreOptions
from jaxmetrics._src.inputs.classification import classification_problem
from jaxmetrics._src.inputs.readers import Checks
from jaxmetrics._src.inputs.scores import ScoreLayout, count_edges_below, ranking_scores
from jaxmetrics._src.metrics.averaging import of_classes
from jaxmetrics._src.metrics.ranking import ClassAverage, normalisation_checks, roc_trials
from jaxmetrics._src.summaries.ranking import Score
from jaxmetrics._src.summaries.sums import Entries, Histogram
from jaxmetrics._src.summaries.wrappers import indicators


@exportable
class Bounds(NamedTuple):
    """An estimate of the AUROC, and two values between which the exact one lies."""

    estimate: Float[Array, "*classes"]
    low: Float[Array, "*classes"]
    high: Float[Array, "*classes"]


@metric_returning(Bounds)
def binned_auroc(
    y_true: Argument,
    y_pred: Argument,
    *,
    average: Average = "auto",
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """`(estimate, low, high)`: hard bounds on `auroc`, from a histogram of the scores.

    An `Accumulator` holds it in constant memory. Only pairs that share a bin are in doubt: `low`
    counts them as wrong, `high` as right and `estimate` as half. Bins are at most 1/128 wide in
    log-odds, for probabilities down to 1e-37. Tied scores always share a bin, so scores with few
    distinct values give wide bounds.

    >>> bounds = jm.binned_auroc([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7])
    >>> print(f"{bounds.low:.3f} {bounds.high:.3f}")
    0.833 0.833
    """
    problem = classification_problem(y_true, y_pred, options)
    over = ClassAverage.of(problem, average)
    if over.average == "samples":
        raise ValueError(
            "average='samples' needs no bins. Use auroc, which accumulates it exactly."
        )
    bins = len(_edges(problem.from_logits)) + 1
    shape = (2, bins) if problem.kind == "binary" else (problem.size, 2, bins)
    check_fits("The bins", int(np.prod(shape)), "Use auroc.")
    histogram = Histogram(bind(_entries, bins=bins), shape)
    reads = problem.truth(), problem.scores(_bins)
    traits = replace(SHARE, trials=Trials("ranks", bind(_trials, over=over)))
    return Recipe.of(
        bind(_bounds, over=over),
        histogram.of(*reads),
        traits=over.traits(problem, traits),
        estimate=bind(_estimate, over=over),
        replicate=bind(_estimate, over=over.in_resamples),
        checks=normalisation_checks(problem),
    )


def _estimate(histogram: Array, *, over: ClassAverage) -> Array:
    return _bounds(histogram, over=over).estimate


def _trials(histogram: Array, *, over: ClassAverage) -> Array:
    weights = histogram.sum(axis=-1)
    weights = of_classes(weights, over.kept).sum(axis=0) if over.average == "micro" else weights
    prevalence = ratio(weights[..., 1], weights.sum(axis=-1))
    return over.trials(Score(prevalence, prevalence, prevalence), roc_trials)


@functools.cache
def _edges(from_logits: bool) -> np.ndarray:
    """The bins' edges. Stored accumulators count by them, so they are part of that format."""

    def doubling(first: int, last: int, steps: int) -> np.ndarray:
        """From 2**first to just short of 2**last, with so many equal steps in each octave."""
        octaves = 2.0 ** np.arange(first, last)
        return np.outer(octaves, 1 + np.arange(steps) / steps).ravel()

    even = [np.arange(1, 16, 1 / 256), np.arange(16, 85, 1 / 128)]
    log_odds = np.concatenate([doubling(-8, 0, 256), *even])
    if from_logits:
        positive = np.concatenate([log_odds, 84 + doubling(0, 24, 128)])
        return np.concatenate([-positive[::-1], [0], positive])
    tail, outside = 1 / (1 + np.exp(log_odds)), doubling(-10, 20, 128)
    near_one = 1 - tail[log_odds < 32]  # Beyond that, float64 cannot tell the edges apart.
    return np.concatenate([-outside[::-1], [0], tail[::-1], [0.5], near_one, 1 + outside])


def _bins(x: AnyArray, checks: Checks, *, layout: ScoreLayout, from_logits: bool) -> AnyArray:
    scores = ranking_scores(x, checks, layout=layout, from_logits=from_logits)
    return count_edges_below(_edges(from_logits), checks.numbers(scores))


def _entries(labels: Array, places: Array, *, bins: int) -> Entries:
    if places.ndim == 1:
        return Entries((labels * bins + places)[:, None])
    classes = jnp.arange(places.shape[1], dtype=jnp.int32)[None]
    return Entries((2 * classes + indicators(labels, places.shape[1])) * bins + places)


def _bounds(histogram: Float[Array, "*classes 2 bins"], *, over: ClassAverage) -> Bounds:
    histogram = histogram / safe_scale(histogram.ravel(), headroom=16)
    if over.average == "micro":
        histogram = of_classes(histogram, over.kept).sum(axis=0)
    negatives, positives = histogram[..., 0, :], histogram[..., 1, :]

    def pairs_above(upper: Array, lower: Array) -> Array:
        return jnp.sum(upper[..., 1:] * jnp.cumsum(lower, axis=-1)[..., :-1], axis=-1)

    right, doubtful = pairs_above(positives, negatives), jnp.sum(positives * negatives, axis=-1)
    pairs = right + doubtful + pairs_above(negatives, positives)

    def area(share_of_doubtful: float) -> Array:
        score = Score(ratio(right + share_of_doubtful * doubtful, pairs), positives.sum(axis=-1))
        return over.value(score)

    # Widened by the rounding of the sums, so that the bounds hold where they touch.
    slack = 8 * jnp.finfo(histogram.dtype).eps
    bounds = Bounds(area(0.5), area(0) - slack, area(1) + slack)
    return jax.tree.map(lambda x: jnp.clip(x, 0, 1), bounds)
