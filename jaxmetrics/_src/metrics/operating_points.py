"""Metrics of a classifier at the threshold that meets a target, which the data itself sets."""

from dataclasses import replace
from typing import Unpack, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxmetrics._src.core.limits import check_fraction
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.types import Average
from jaxmetrics._src.engine.metric import metric
from jaxmetrics._src.engine.recipes import SHARE, Recipe, Traits, Trials
from jaxmetrics._src.inputs.arguments import (
    Argument,
    GivenShares,
    ScoreOptions,
    checked_shares,
    share_names,
)
from jaxmetrics._src.inputs.call import CallData, Source
from jaxmetrics._src.inputs.classification import ClassificationProblem, classification_problem
from jaxmetrics._src.inputs.readers import merges_values
from jaxmetrics._src.inputs.scores import compared_in, least_rejecting_thresholds
from jaxmetrics._src.metrics.ranking import TrialShare, over_classes
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.ranking import Score
from jaxmetrics._src.summaries.thresholds import (
    BestPrecision,
    BestRecall,
    ChosenThreshold,
    Enrichment,
    Goal,
    RocPoints,
)
from jaxmetrics._src.summaries.wrappers import EachColumn


@metric
def recall_at_specificity(
    y_true: Argument,
    y_pred: Argument,
    *,
    specificity: GivenShares,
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
    targets = checked_shares("specificity", specificity)
    problem = classification_problem(y_true, y_pred, options, average="binary")
    points = RocPoints(_allowed(targets), falling=True)
    return _recipe(points, problem, average, SHARE, targets, _positives)


@metric
def specificity_at_recall(
    y_true: Argument,
    y_pred: Argument,
    *,
    recall: GivenShares,
    average: Average = "auto",
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The best specificity among the thresholds that reach this recall.

    Targets, ties and classes are treated as by `recall_at_specificity`.

    >>> y_true, y_pred = [0, 1, 1, 0, 1, 1], [0.2, 0.9, 0.4, 0.6, 0.7, 0.8]
    >>> print(jm.specificity_at_recall(y_true, y_pred, recall=0.9))
    0.5
    """
    targets = checked_shares("recall", recall)
    problem = classification_problem(y_true, y_pred, options, average="binary")
    points = RocPoints(_allowed(targets), falling=False)
    return _recipe(points, problem, average, SHARE, targets, _negatives)


@metric
def precision_at_recall(
    y_true: Argument,
    y_pred: Argument,
    *,
    recall: GivenShares,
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
    targets = checked_shares("recall", recall)
    problem = classification_problem(y_true, y_pred, options, average="binary")
    return _recipe(BestPrecision(_allowed(targets)), problem, average, SHARE, targets, _positives)


@metric
def recall_at_precision(
    y_true: Argument,
    y_pred: Argument,
    *,
    precision: GivenShares,
    average: Average = "auto",
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The best recall among the thresholds that reach this precision, or 0 if none does.

    It is NaN if no row is positive. Targets, ties and classes are treated as by
    `recall_at_specificity`.

    >>> y_true, y_pred = [0, 1, 1, 0, 1, 1], [0.2, 0.9, 0.4, 0.6, 0.7, 0.8]
    >>> print(jm.recall_at_precision(y_true, y_pred, precision=0.9))
    0.75
    """
    targets = checked_shares("precision", precision)
    problem = classification_problem(y_true, y_pred, options, average="binary")
    return _recipe(BestRecall(_allowed(targets)), problem, average, SHARE, targets, _positives)


@metric
def choose_threshold(
    y_true: Argument,
    y_pred: Argument,
    *,
    specificity: GivenShares | None = None,
    recall: GivenShares | None = None,
    precision: GivenShares | None = None,
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The `threshold=` that gives the operating point of one target, or with none Youden's best.

    The points are those of `recall_at_specificity`, `specificity_at_recall` and
    `recall_at_precision`. Youden's has the greatest sum of recall and specificity. The threshold
    lies half way between two scores, and so never splits a tie. If no threshold reaches a
    precision, it admits no row. It is NaN if it would have to admit a score of -inf. Multilabel:
    one for each label.

    Scores on the host that only float64 tells apart get a NumPy float64. In `jit` or an
    accumulator it is the best threshold that float32 can hold, and many such scores are an error.

    >>> y_true, y_pred = [0, 1, 1, 0, 1, 1], [0.2, 0.9, 0.4, 0.6, 0.7, 0.8]
    >>> threshold = jm.choose_threshold(y_true, y_pred, specificity=0.9)
    >>> print(f"{threshold:.2f}", jm.recall(y_true, y_pred, threshold=threshold))
    0.65 0.75
    """
    goals: dict[Goal, GivenShares | None] = {
        "specificity": specificity,
        "recall": recall,
        "precision": precision,
    }
    given = {goal: checked_shares(goal, x) for goal, x in goals.items() if x is not None}
    if len(given) > 1:
        raise ValueError(
            f"A threshold can meet one target, but {list(given)} were given. Keep one."
        )
    problem = classification_problem(y_true, y_pred, options, average="binary")
    if problem.kind == "multiclass":
        raise ValueError(
            "A threshold parts one class from the rest, but this task is multiclass. Pass "
            "y_true == that class, and its column of the scores."
        )
    goal, targets = given.popitem() if given else (cast(Goal, "youden"), np.array(1.0))
    column = ChosenThreshold(goal, _allowed(targets))
    summary = EachColumn(column) if problem.kind == "multilabel" else column
    traits = Traits(
        entry_names=share_names(targets),
        slice_names=tuple(tuple(range(size)) for size in y_true.shape[1:] if targets.ndim),
        by_column=problem.kind == "multilabel",
        needs_float64=y_pred.on_host and compared_in(y_pred) is np.float64,
    )
    if traits.needs_float64 or not y_pred.facts.data.is_complete:
        y_pred.facts.check_every_call(_check_float32_separates, y_pred.source)
    reads = problem.truth(), problem.scores(least_rejecting_thresholds)
    return Recipe.of(jnp.asarray, summary.of(*reads), traits=traits)


def _check_float32_separates(data: CallData, scores: Source) -> None:
    """Where the call cannot be made in float64, no threshold could part such scores."""
    x = data.column(scores).values
    narrowed = isinstance(x, np.ndarray) and x.dtype == np.float64 != working_float()
    if narrowed and merges_values(np.asarray(x)):
        raise ValueError(
            f"{scores.name} has many values that differ in float64 but not in float32, "
            "which is all that jit and an accumulator keep. Enable JAX's x64 mode, or choose "
            "the threshold on logits."
        )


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
    problem = classification_problem(y_true, y_pred, options, average="binary")
    traits = Traits((0.0, 1 / fraction), higher_is_better=True)
    return _recipe(Enrichment(fraction), problem, average, traits)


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
    problem: ClassificationProblem,
    average: Average,
    traits: Traits,
    targets: np.ndarray | None = None,
    share: TrialShare | None = None,
) -> Recipe:
    if problem.average(average) == "samples":
        raise ValueError("A threshold is set over rows, so average='samples' does not apply.")
    if share:
        traits = replace(traits, trials=Trials("decisions"))
    if targets is not None:
        traits = replace(traits, entry_names=share_names(targets))
    return over_classes(column, problem, average, traits, share)
