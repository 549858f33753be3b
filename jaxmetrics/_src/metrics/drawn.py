"""The ROC and precision-recall curves as they are drawn. These serve the plots, and are not public.

A band must be about the line that it surrounds. The drawn ROC curve crosses a tie on the straight,
and the drawn precision may rise again, where the metrics at a target do neither.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.numerics import ratio, working_float
from jaxmetrics._src.core.sums import take
from jaxmetrics._src.engine.metric import metric
from jaxmetrics._src.engine.recipes import SHARE, Recipe, Traits, Trials, trials
from jaxmetrics._src.inputs.arguments import Argument, ScoreOptions
from jaxmetrics._src.inputs.classification import classification_problem
from jaxmetrics._src.inputs.scores import ranking_keys
from jaxmetrics._src.summaries.ranking import RankedLabels, RankingSummary, RunningTotals
from jaxmetrics._src.summaries.thresholds import Thresholds

FALSE_POSITIVE_RATES = np.linspace(0, 1, 101)
RECALLS = FALSE_POSITIVE_RATES[1:]


class _Passed(NamedTuple):
    """The positive and the negative weight that a falling threshold has admitted at each place."""

    hits: RunningTotals
    false_alarms: RunningTotals
    cuts: Int[Array, " places"]

    @property
    def weight(self) -> Float[Array, ""]:
        return self.hits.total + self.false_alarms.total

    def next_cut(self, places: Array) -> Array:
        return jnp.searchsorted(self.cuts[:-1], places, side="right").astype(self.cuts.dtype)


@dataclass(frozen=True)
class _Corners(RankingSummary[_Passed]):
    def finish(self, prepared: RankedLabels, weights: Array) -> _Passed:
        thresholds = Thresholds.of(prepared, weights, falling=True)
        return _Passed(*thresholds.passed(), thresholds.cuts)


@metric
def corners(y_true: Argument, y_pred: Argument, **options: Unpack[ScoreOptions]) -> Recipe:
    """The weight of the true and of the false positives at every threshold, from the highest."""
    return _recipe(_at_cuts, y_true, y_pred, options, Traits())


def _at_cuts(passed: _Passed) -> Float[Array, "2 places"]:
    return jnp.stack([passed.hits.at(passed.cuts), passed.false_alarms.at(passed.cuts)])


@metric
def roc_line(y_true: Argument, y_pred: Argument, **options: Unpack[ScoreOptions]) -> Recipe:
    """The height of the ROC curve at `FALSE_POSITIVE_RATES`."""
    traits = replace(SHARE, trials=Trials("decisions", _positive_rows))
    return _recipe(_heights, y_true, y_pred, options, traits)


def _heights(passed: _Passed) -> Float[Array, " rates"]:
    hits, false_alarms, cuts = passed
    inside = false_alarms.last_within(FALSE_POSITIVE_RATES)
    ends = jnp.stack([take(cuts, inside), passed.next_cut(inside)])
    (low, high), (left, right) = (ratio(x.at(ends), x.total) for x in (hits, false_alarms))
    along = ratio(FALSE_POSITIVE_RATES.astype(left.dtype) - left, right - left, 0)
    return low + (high - low) * jnp.clip(along, 0, 1)


@metric
def precision_line(y_true: Argument, y_pred: Argument, **options: Unpack[ScoreOptions]) -> Recipe:
    """The precision at the highest threshold that reaches each of `RECALLS`."""
    traits = replace(SHARE, trials=Trials("decisions", _admitted_rows))
    return _recipe(_precisions, y_true, y_pred, options, traits)


def _admitted(passed: _Passed) -> tuple[Array, Array]:
    short = passed.hits.last_within(RECALLS * (1 - 8 * np.finfo(working_float()).eps))
    reached = passed.next_cut(short)
    return passed.hits.at(reached), passed.false_alarms.at(reached)


def _precisions(passed: _Passed) -> Float[Array, " recalls"]:
    hits, false_alarms = _admitted(passed)
    return jnp.where(hits > 0, ratio(hits, hits + false_alarms), jnp.nan)


def _positive_rows(passed: _Passed) -> Float[Array, " 3"]:
    return trials(ratio(passed.hits.total, passed.weight))


def _admitted_rows(passed: _Passed) -> Float[Array, "recalls 3"]:
    return trials(ratio(jnp.add(*_admitted(passed)), passed.weight))


def _recipe(
    formula: Callable[[_Passed], Array],
    y_true: Argument,
    y_pred: Argument,
    options: ScoreOptions,
    traits: Traits,
) -> Recipe:
    problem = classification_problem(y_true, y_pred, options, average="binary")
    if problem.kind != "binary":
        raise ValueError(
            f"A curve is of one class against the rest, but this task is {problem.kind}. Pass "
            "y_true == that class, and its column of the scores."
        )
    passed = _Corners().of(problem.truth(), problem.scores(ranking_keys))
    return Recipe.of(formula, passed, traits=traits)
