"""Metrics of a classifier at the threshold that meets a target, which the data itself sets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxmetrics._src.core.limits import check_fraction
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import Average
from jaxmetrics._src.engine.builtin import metric
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.engine.traits import SHARE, Traits, Trials
from jaxmetrics._src.inputs.arguments import Argument
from jaxmetrics._src.inputs.options import ScoreOptions
from jaxmetrics._src.inputs.tasks import Task, classification_task
from jaxmetrics._src.metrics.ranked_classes import TrialShare, over_classes
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.cuts import BestPrecision, Enrichment, RocPoints
from jaxmetrics._src.summaries.ranking import Score

Targets = float | Sequence[float] | np.ndarray | jax.Array


@metric
def recall_at_specificity(
    y_true: Argument,
    y_pred: Argument,
    *,
    specificity: Targets,
    average: Average = "auto",
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The best recall (sensitivity) among the thresholds that reach this specificity.

    An array of targets gives the ROC curve at those points. Targets are static under `jit`.
    Nothing is interpolated, and a threshold never splits a tie. It is NaN if either class is
    absent. With several classes, each is ranked against the rest.

    >>> y_true, y_pred = [0, 1, 1, 0, 1, 1], [0.2, 0.9, 0.4, 0.6, 0.7, 0.8]
    >>> print(jm.recall_at_specificity(y_true, y_pred, specificity=[0.5, 0.9]))
    [1.   0.75]
    """
    targets = _checked_targets("specificity", specificity)
    task = classification_task(y_true, y_pred, options, average="binary")
    return _recipe(
        RocPoints(_allowed(targets), falling=True), task, average, SHARE, targets, _positives
    )


@metric
def specificity_at_recall(
    y_true: Argument,
    y_pred: Argument,
    *,
    recall: Targets,
    average: Average = "auto",
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The best specificity among the thresholds that reach this recall.

    Targets, ties and classes are treated as by `recall_at_specificity`.

    >>> y_true, y_pred = [0, 1, 1, 0, 1, 1], [0.2, 0.9, 0.4, 0.6, 0.7, 0.8]
    >>> print(jm.specificity_at_recall(y_true, y_pred, recall=0.9))
    0.5
    """
    targets = _checked_targets("recall", recall)
    task = classification_task(y_true, y_pred, options, average="binary")
    return _recipe(
        RocPoints(_allowed(targets), falling=False), task, average, SHARE, targets, _negatives
    )


@metric
def precision_at_recall(
    y_true: Argument,
    y_pred: Argument,
    *,
    recall: Targets,
    average: Average = "auto",
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The best precision among the thresholds that reach this recall and admit some row.

    This is the interpolated precision of information retrieval. It is NaN if no row is positive.
    Targets, ties and classes are treated as by `recall_at_specificity`.

    >>> y_true, y_pred = [0, 1, 1, 0, 1, 1], [0.2, 0.9, 0.4, 0.6, 0.7, 0.8]
    >>> print(f"{jm.precision_at_recall(y_true, y_pred, recall=0.9):.3f}")
    0.800
    """
    targets = _checked_targets("recall", recall)
    task = classification_task(y_true, y_pred, options, average="binary")
    return _recipe(BestPrecision(_allowed(targets)), task, average, SHARE, targets, _positives)


@metric
def enrichment_factor(
    y_true: Argument,
    y_pred: Argument,
    *,
    fraction: float = 0.01,
    average: Average = "auto",
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The precision in the top `fraction` of the rows, over the prevalence.

    A row or a tie that straddles the cut counts pro rata. It is NaN if no row is positive. With
    several classes, each is ranked against the rest.

    >>> print(jm.enrichment_factor([1, 0, 0, 0], [0.9, 0.4, 0.6, 0.2], fraction=0.5))
    2.0
    """
    fraction = check_fraction("fraction", fraction)
    task = classification_task(y_true, y_pred, options, average="binary")
    return _recipe(Enrichment(fraction), task, average, Traits((0.0, 1 / fraction), True))


def _checked_targets(name: str, given: Targets) -> np.ndarray:
    if is_traced(given):
        raise ValueError(f"{name} must be static under jit. For a curve, pass a NumPy array.")
    targets = np.asarray(given)
    numeric = targets.dtype.kind in "fiu" and targets.ndim <= 1 and targets.size
    if not (numeric and np.all((targets >= 0) & (targets <= 1))):
        raise ValueError(
            f"{name} must be a number from 0 to 1, or a list of them; got {given!r}. "
            f"For 90% pass {name}=0.9."
        )
    return targets if targets.dtype.kind == "f" else targets.astype(float)


def _allowed(targets: np.ndarray) -> float | tuple[float, ...]:
    """What each target leaves of 1, and the target's own rounding, so that 9 of 10 reaches 0.9."""
    rounding = float(np.finfo(targets.dtype).eps)
    allowed = np.where(targets < 1, 1 - targets.astype(float) + rounding, 0)
    return tuple(allowed.tolist()) if allowed.ndim else float(allowed)


def _positives(prevalence: Array) -> Array:
    return prevalence


def _negatives(prevalence: Array) -> Array:
    return 1 - prevalence


def _recipe(
    column: Summary[PyTree, Score],
    task: Task,
    average: Average,
    traits: Traits,
    targets: np.ndarray | None = None,
    share: TrialShare | None = None,
) -> Recipe:
    if task.average(average) == "samples":
        raise ValueError("A threshold is set over rows, so average='samples' does not apply.")
    if share:
        traits = replace(traits, trials=Trials("decisions"))
    if targets is not None and targets.ndim:
        traits = replace(traits, entry_names=tuple(float(f"{x:.6g}") for x in targets))
    return over_classes(column, task, average, traits, share)
