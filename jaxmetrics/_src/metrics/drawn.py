"""The ROC and precision-recall curves as they are drawn. These serve the plots, and are not public.

A band must be about the line that it surrounds. The drawn ROC curve crosses a tie on the straight,
and the drawn precision may rise again, where the metrics at a target do neither.
"""

from dataclasses import dataclass, replace
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmetrics._src.core.compiling import bind
from jaxmetrics._src.core.indexing import take, take_weights
from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.core.types import Data
from jaxmetrics._src.engine.builtin import metric
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.engine.traits import SHARE, Traits, Trials, trials
from jaxmetrics._src.inputs.options import ScoreOptions
from jaxmetrics._src.inputs.scores import ranking_keys
from jaxmetrics._src.inputs.tasks import classification_task
from jaxmetrics._src.summaries.areas import RankedLabels
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.cuts import Sweep, last_within, running_totals

FALSE_POSITIVE_RATES = np.linspace(0, 1, 101)
RECALLS = FALSE_POSITIVE_RATES[1:]


@dataclass(frozen=True)
class _Corners(Summary):
    """The positive and negative weight that a falling threshold has admitted at each place."""

    def prepare(self, weights: Array, /, *inputs: Any) -> RankedLabels:
        return RankedLabels.of(*inputs)

    def finish(self, prepared: RankedLabels, weights: Array) -> tuple[Array, Array, Array]:
        sweep = Sweep.of(prepared, weights, falling=True)
        return running_totals(sweep.positives), running_totals(sweep.negatives), sweep.cuts


@metric
def corners(y_true: Data, y_pred: Data, **options: Unpack[ScoreOptions]) -> Recipe:
    """The weight of the true and of the false positives at every threshold, from the highest."""
    return _recipe(_at_cuts, y_true, y_pred, options, Traits())


def _at_cuts(sums: tuple[Array, Array, Array]) -> Float[Array, "2 places"]:
    return jnp.stack([take(x, sums[2]) for x in sums[:2]])


@metric
def roc_line(y_true: Data, y_pred: Data, **options: Unpack[ScoreOptions]) -> Recipe:
    """The height of the ROC curve at `FALSE_POSITIVE_RATES`."""
    traits = replace(SHARE, trials=Trials(bind(_positive_rows), "decisions"))
    return _recipe(_heights, y_true, y_pred, options, traits)


def _heights(sums: tuple[Array, Array, Array]) -> Float[Array, " rates"]:
    hits, false_alarms, cuts = sums
    inside = last_within(false_alarms, FALSE_POSITIVE_RATES)
    ends = jnp.stack([take(cuts, inside), _next_cut(cuts, inside)])
    (low, high), (left, right) = (ratio(take_weights(x, ends), x[-1]) for x in (hits, false_alarms))
    along = ratio(FALSE_POSITIVE_RATES.astype(left.dtype) - left, right - left, 0)
    return low + (high - low) * jnp.clip(along, 0, 1)


@metric
def precision_line(y_true: Data, y_pred: Data, **options: Unpack[ScoreOptions]) -> Recipe:
    """The precision at the highest threshold that reaches each of `RECALLS`."""
    traits = replace(SHARE, trials=Trials(bind(_admitted_rows), "decisions"))
    return _recipe(_precisions, y_true, y_pred, options, traits)


def _admitted(sums: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    hits, false_alarms, cuts = sums
    short = last_within(hits, RECALLS * (1 - 8 * np.finfo(hits.dtype).eps))
    reached = _next_cut(cuts, short)
    return take_weights(hits, reached), take_weights(false_alarms, reached)


def _precisions(sums: tuple[Array, Array, Array]) -> Float[Array, " recalls"]:
    hits, false_alarms = _admitted(sums)
    return jnp.where(hits > 0, ratio(hits, hits + false_alarms), jnp.nan)


def _next_cut(cuts: Array, places: Array) -> Array:
    return jnp.searchsorted(cuts[:-1], places, side="right").astype(cuts.dtype)


def _positive_rows(sums: tuple[Array, Array, Array]) -> Float[Array, " 2"]:
    return trials(ratio(sums[0][-1], sums[0][-1] + sums[1][-1]))


def _admitted_rows(sums: tuple[Array, Array, Array]) -> Float[Array, "recalls 2"]:
    return trials(ratio(jnp.add(*_admitted(sums)), sums[0][-1] + sums[1][-1]))


def _recipe(formula: Any, y_true: Data, y_pred: Data, options: Any, traits: Traits) -> Recipe:
    task = classification_task(y_true, y_pred, options, average="binary")
    if task.kind != "binary":
        raise ValueError(
            f"A curve is of one class against the rest, but this task is {task.kind}. Pass "
            "y_true == that class, and its column of the scores."
        )
    return Recipe(
        bind(formula), _Corners().of(task.truth(), task.scores(ranking_keys)), traits=traits
    )
