"""Metrics of a classifier's decisions: formulas of the confusion counts."""

import math
import numbers
from collections.abc import Callable
from typing import TypeAlias, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmetrics._src.core.compiling import bind
from jaxmetrics._src.core.limits import check_cells
from jaxmetrics._src.core.numerics import ratio, root, safe_scale, weighted_average, working_float
from jaxmetrics._src.core.types import Average, Data
from jaxmetrics._src.engine.metric import metric
from jaxmetrics._src.engine.plan import Recipe
from jaxmetrics._src.inputs.tasks import DecisionOptions, Task, classification_task
from jaxmetrics._src.summaries import confusion
from jaxmetrics._src.summaries.confusion import Counts
from jaxmetrics._src.summaries.sums import Sums, mean_of_rows, with_ones

# A formula gives a numerator and a denominator, so that `zero_division` is applied in one place.
Formula: TypeAlias = Callable[[Counts], tuple[Array, Array]]


@metric
def accuracy(y_true: Data, y_pred: Data, **options: Unpack[DecisionOptions]) -> Recipe:
    """The share of rows that are decided rightly.

    A multilabel row is right only if all its labels are.

    >>> print(f"{jm.accuracy([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.600
    """
    task = classification_task(y_true, y_pred, options)
    if task.kind == "multilabel":
        reads = task.truth(), task.decisions()
        return Recipe(bind(mean_of_rows), Sums(bind(_all_labels_right)).of(*reads))
    return _overall(_accuracy, task, math.nan)


def _accuracy(c: Counts) -> tuple[Array, Array]:
    return c.tp.sum(), c.support.sum()


def _all_labels_right(truth: Array, decision: Array) -> Array:
    return with_ones(jnp.all(truth == decision, axis=1, keepdims=True))


@metric
def balanced_accuracy(y_true: Data, y_pred: Data, **options: Unpack[DecisionOptions]) -> Recipe:
    """The mean recall of the classes that occur in the truth.

    Multilabel: the mean over the labels of each one's binary value.

    >>> print(f"{jm.balanced_accuracy([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.583
    """
    return _overall(_balanced_accuracy, classification_task(y_true, y_pred, options), math.nan)


def _balanced_accuracy(c: Counts) -> tuple[Array, Array]:
    return ratio(*_recall(c), 0).sum(), (c.support > 0).sum().astype(c.tp.dtype)


@metric
def precision(
    y_true: Data,
    y_pred: Data,
    *,
    average: Average = "auto",
    zero_division: float = 0.0,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """`tp / (tp + fp)`, or `zero_division` if nothing is called positive.

    >>> print(f"{jm.precision([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.667
    """
    return _averaged(
        _precision, classification_task(y_true, y_pred, options), average, zero_division
    )


def _precision(c: Counts) -> tuple[Array, Array]:
    return c.tp, c.tp + c.fp


@metric
def recall(
    y_true: Data,
    y_pred: Data,
    *,
    average: Average = "auto",
    zero_division: float = 0.0,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """`tp / (tp + fn)`, or `zero_division` if nothing is truly positive.

    >>> print(f"{jm.recall([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.667
    """
    return _averaged(_recall, classification_task(y_true, y_pred, options), average, zero_division)


def _recall(c: Counts) -> tuple[Array, Array]:
    return c.tp, c.tp + c.fn


@metric
def specificity(
    y_true: Data,
    y_pred: Data,
    *,
    average: Average = "auto",
    zero_division: float = 0.0,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """`tn / (tn + fp)`, or `zero_division` if nothing is truly negative.

    >>> print(f"{jm.specificity([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.500
    """
    return _averaged(
        _specificity, classification_task(y_true, y_pred, options), average, zero_division
    )


def _specificity(c: Counts) -> tuple[Array, Array]:
    return c.tn, c.tn + c.fp


@metric
def f1(
    y_true: Data,
    y_pred: Data,
    *,
    average: Average = "auto",
    zero_division: float = 0.0,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """`2 tp / (2 tp + fp + fn)`, or `zero_division` if neither side has a positive.

    >>> print(f"{jm.f1([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.667
    """
    return _averaged(_f1, classification_task(y_true, y_pred, options), average, zero_division)


def _f1(c: Counts) -> tuple[Array, Array]:
    return 2 * c.tp, 2 * c.tp + c.fp + c.fn


@metric
def mcc(
    y_true: Data, y_pred: Data, *, zero_division: float = 0.0, **options: Unpack[DecisionOptions]
) -> Recipe:
    """Matthews' coefficient: the correlation of one-hot truth with one-hot decisions.

    It is `zero_division` if either is constant. Multilabel: the mean over the labels of each
    one's binary value.

    >>> print(f"{jm.mcc([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.167
    """
    return _overall(_mcc, classification_task(y_true, y_pred, options), zero_division)


def _mcc(c: Counts) -> tuple[Array, Array]:
    truth_variance = jnp.sum((c.tp + c.fn) * (c.tn + c.fp))
    decision_variance = jnp.sum((c.tp + c.fp) * (c.tn + c.fn))
    return _covariance(c), root(truth_variance * decision_variance)


@metric
def cohen_kappa(
    y_true: Data, y_pred: Data, *, zero_division: float = 0.0, **options: Unpack[DecisionOptions]
) -> Recipe:
    """Cohen's kappa: `(agreement - chance) / (1 - chance)`.

    It is `zero_division` if both sides hold one and the same class. Multilabel: the mean over
    the labels of each one's binary value.

    >>> print(f"{jm.cohen_kappa([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.167
    """
    return _overall(_cohen_kappa, classification_task(y_true, y_pred, options), zero_division)


def _cohen_kappa(c: Counts) -> tuple[Array, Array]:
    return _covariance(c), jnp.sum((c.tp + c.fn) * (c.tn + c.fn))


def _covariance(c: Counts) -> Array:
    return jnp.sum(c.tp * c.tn - c.fp * c.fn)


@metric
def confusion_matrix(y_true: Data, y_pred: Data, **options: Unpack[DecisionOptions]) -> Recipe:
    """The weight of each pair of true class (row) and decided class (column), as floats.

    Binary: `[[tn, fp], [fn, tp]]`. Multilabel: one such matrix for each label.

    >>> jm.confusion_matrix([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]).tolist()
    [[1.0, 1.0], [1.0, 2.0]]
    """
    task = classification_task(y_true, y_pred, options)
    if task.kind == "multiclass":
        check_cells("The confusion matrix", task.size**2, "Use average=None on recall instead.")
    reads = task.truth(), task.decisions()
    return Recipe(bind(jnp.asarray), confusion.matrix(task).of(*reads))


def _overall(formula: Formula, task: Task, zero_division: float) -> Recipe:
    """The recipe of a formula that takes the counts of all classes together."""
    value = bind(_overall_value, formula=formula, kind=task.kind, empty=_checked(zero_division))
    reads = task.truth(), task.decisions()
    return Recipe(value, confusion.outcomes(task).of(*reads))


def _overall_value(totals: Array, *, formula: Formula, kind: str, empty: float) -> Array:
    if kind == "multilabel":
        of_label = bind(_overall_value, formula=formula, kind="binary", empty=empty)
        return _mean_of_defined(jax.vmap(of_label)(totals), jnp.ones(len(totals)))
    # In range for products of four counts, whatever the unit of the weights.
    totals = totals / safe_scale(totals.ravel(), headroom=16)
    return jnp.clip(ratio(*formula(Counts.of(totals, kind)), empty), -1, 1)


def _averaged(formula: Formula, task: Task, average: Average, zero_division: float) -> Recipe:
    """The recipe of a formula that gives a value for each class."""
    average, empty = task.average(average), _checked(zero_division)
    reads = task.truth(), task.decisions()
    if average == "samples":
        of_rows = Sums(bind(_row_values, formula=formula, empty=empty))
        return Recipe(bind(mean_of_rows), of_rows.of(*reads))
    value = bind(_averaged_value, formula=formula, kind=task.kind, average=average, empty=empty)
    return Recipe(value, confusion.outcomes(task).of(*reads))


def _averaged_value(
    totals: Array, *, formula: Formula, kind: str, average: Average, empty: float
) -> Float[Array, "*classes"]:
    counts = Counts.of(totals, kind)
    if average == "micro":
        counts = jax.tree.map(jnp.sum, counts)
    values = ratio(*formula(counts), empty)
    if average in ("micro", None):
        return values
    if average == "binary":
        return values[1]
    present = (counts.support + counts.fp > 0) | (kind == "multilabel")
    macro = _mean_of_defined(values, present)
    if average == "macro":
        return macro
    # As in scikit-learn, classes count equally if none that has a value has any support.
    weighted = _mean_of_defined(values, counts.support)
    return jnp.where(jnp.isnan(weighted), macro, weighted)


def _row_values(truth: Array, decision: Array, *, formula: Formula, empty: float) -> Array:
    """Each multilabel row's own value, after a column that says whether it has one."""
    totals = confusion.two_by_two(truth, decision).sum(axis=1).astype(working_float())
    values = ratio(*formula(Counts.of(totals, "multilabel")), empty)
    return jnp.stack([(~jnp.isnan(values)).astype(values.dtype), jnp.nan_to_num(values)], axis=1)


def _mean_of_defined(values: Array, weights: Array) -> Array:
    """With `zero_division=nan`, a class without a value is left out, as in scikit-learn."""
    return weighted_average(values, jnp.where(jnp.isnan(values), 0, weights.astype(values.dtype)))


def _checked(zero_division: float) -> float:
    if isinstance(zero_division, numbers.Real):
        if math.isnan(zero_division):
            return math.nan  # Always the same object, which is how NaN options compare equal.
        if 0 <= zero_division <= 1:
            return float(zero_division)
    raise ValueError(f"zero_division must be a number in [0, 1] or NaN, got {zero_division!r}.")
