"""Metrics of a classifier's decisions: formulas of the confusion counts."""

import functools
import math
import numbers
from dataclasses import replace
from typing import Literal, Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmetrics._src.core.limits import MAX_ROWS, check_choice, check_count, check_fits
from jaxmetrics._src.core.numerics import ratio, root
from jaxmetrics._src.core.types import Average, bind
from jaxmetrics._src.engine.metric import metric
from jaxmetrics._src.engine.recipes import (
    CORRELATION,
    PROPORTION,
    SHARE,
    Recipe,
    Traits,
    Trials,
    least_trials,
    trials,
)
from jaxmetrics._src.inputs.arguments import Argument, DecisionOptions, ScoreOptions, flag
from jaxmetrics._src.inputs.classification import ClassificationProblem, classification_problem
from jaxmetrics._src.inputs.columns import is_floating
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.inputs.scores import row_keys
from jaxmetrics._src.metrics.averaging import UNSET, Picked, averaged, overall, with_stand_in
from jaxmetrics._src.summaries import confusion
from jaxmetrics._src.summaries.base import Use
from jaxmetrics._src.summaries.confusion import Counts
from jaxmetrics._src.summaries.means import ListMeans, RowMeans, first_mean, with_ones

_POWERS = {None: 0, "linear": 1, "quadratic": 2}
_SUMMED_AXES = {"true": (-1,), "pred": (-2,), "all": (-2, -1)}


@metric
def accuracy(y_true: Argument, y_pred: Argument, **options: Unpack[DecisionOptions]) -> Recipe:
    """The share of rows that are decided rightly.

    A multilabel row is right only if all its labels are.

    >>> print(f"{jm.accuracy([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.600
    """
    return accuracy_recipe(classification_problem(y_true, y_pred, options, decides=True))


def accuracy_recipe(problem: ClassificationProblem, *, of_counts: bool = False) -> Recipe:
    reads = problem.truth(), problem.decisions()
    if problem.kind == "multilabel":
        return Recipe.of(first_mean, ListMeans(_all_labels_right).of(*reads), traits=PROPORTION)
    if problem.kind == "binary" or of_counts:
        return overall(_accuracy, problem, math.nan, PROPORTION)
    # Two numbers serve, where the counts of each token of a vocabulary would be half a million.
    return Recipe.of(first_mean, RowMeans(_is_right).of(*reads), traits=PROPORTION)


def _accuracy(c: Counts) -> tuple[Array, Array]:
    return c.tp.sum(), c.support.sum()


def _is_right(truth: Array, decision: Array) -> tuple[Array]:
    return (truth == decision,)


def _all_labels_right(present: Array, truth: Array, decision: Array) -> Array:
    return with_ones(jnp.all((truth == decision) | ~present, axis=1))


@metric
def top_k_accuracy(
    y_true: Argument, y_pred: Argument, *, k: int = 5, **options: Unpack[ScoreOptions]
) -> Recipe:
    """The share of rows whose true class is among the `k` with the highest scores.

    Ties go to the lower index, so `k=1` is `accuracy`. Logits and probabilities give the same.

    >>> print(jm.top_k_accuracy([0, 2], [[0.3, 0.6, 0.1], [0.5, 0.3, 0.2]], k=2))
    0.5
    """
    problem = classification_problem(y_true, y_pred, options)
    k = check_count("k", k, most=MAX_ROWS)
    if problem.kind == "multilabel" or (y_pred.ndim == 1 and not is_floating(y_pred)):
        raise ValueError(
            "top_k_accuracy needs one label for each row, and a score for each class. For "
            "predicted labels use accuracy, and for several true labels recall_at_k."
        )
    if problem.kind == "binary":
        is_hit = _is_right if k == 1 else _always  # Both classes are among the top two.
        hits = RowMeans(bind(is_hit)).of(problem.truth(), problem.decisions())
    else:
        keys = y_pred.read(bind(row_keys, kept=y_pred.is_kept_by_unit))
        hits = RowMeans(bind(_is_in_top, k=k)).of(problem.truth(), keys)
    return Recipe.of(first_mean, hits, traits=PROPORTION)


def _always(truth: Array, decision: Array) -> tuple[Array]:
    return (jnp.ones_like(truth),)


def _is_in_top(truth: Array, keys: SortKeys, *, k: int) -> tuple[Array]:
    """Whether fewer than `k` classes are ahead of the true one, which takes no sort.

    Keys are compared from their last word to their first. The index decides only if all tie.
    """
    ahead = jnp.arange(keys.words.shape[1], dtype=truth.dtype)[None] < truth[:, None]
    for word in jnp.unstack(keys.words, axis=-1)[::-1]:
        of_truth = jnp.take_along_axis(word, truth[:, None], axis=1)
        ahead = (word > of_truth) | ((word == of_truth) & ahead)
    return (ahead.sum(axis=1, dtype=jnp.int32) < k,)


@metric
def balanced_accuracy(
    y_true: Argument, y_pred: Argument, **options: Unpack[DecisionOptions]
) -> Recipe:
    """The mean recall of the classes that occur in the truth.

    Multilabel: the mean over the labels of each one's binary value.

    >>> print(f"{jm.balanced_accuracy([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.583
    """
    problem = classification_problem(y_true, y_pred, options, decides=True)
    return overall(_balanced_accuracy, problem, math.nan, SHARE, _rarest_class)


def _rarest_class(shares: Array) -> Array:
    present = (shares > 0).astype(shares.dtype)
    return least_trials(shares, ratio(present, present.sum(), 1))


def _balanced_accuracy(c: Counts) -> tuple[Array, Array]:
    return ratio(*_recall(c), 0).sum(), (c.support > 0).sum().astype(c.tp.dtype)


@metric
def precision(
    y_true: Argument,
    y_pred: Argument,
    *,
    average: Average = "auto",
    zero_division: float = UNSET,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """`tp / (tp + fp)`, or `zero_division` if nothing is called positive.

    >>> print(f"{jm.precision([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.667
    """
    return averaged(_precision, y_true, y_pred, options, average, zero_division, is_proportion=True)


def _precision(c: Counts) -> tuple[Array, Array]:
    return c.tp, c.tp + c.fp


@metric
def recall(
    y_true: Argument,
    y_pred: Argument,
    *,
    average: Average = "auto",
    zero_division: float = UNSET,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """`tp / (tp + fn)`, or `zero_division` if nothing is truly positive.

    >>> print(f"{jm.recall([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.667
    """
    return averaged(_recall, y_true, y_pred, options, average, zero_division, is_proportion=True)


def _recall(c: Counts) -> tuple[Array, Array]:
    return c.tp, c.tp + c.fn


@metric
def specificity(
    y_true: Argument,
    y_pred: Argument,
    *,
    average: Average = "auto",
    zero_division: float = UNSET,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """`tn / (tn + fp)`, or `zero_division` if nothing is truly negative.

    >>> print(f"{jm.specificity([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.500
    """
    return averaged(
        _specificity, y_true, y_pred, options, average, zero_division, is_proportion=True
    )


def _specificity(c: Counts) -> tuple[Array, Array]:
    return c.tn, c.tn + c.fp


@metric
def npv(
    y_true: Argument,
    y_pred: Argument,
    *,
    average: Average = "auto",
    zero_division: float = UNSET,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """The negative predictive value, `tn / (tn + fn)`, or `zero_division` for 0 / 0.

    >>> print(f"{jm.npv([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.500
    """
    return averaged(_npv, y_true, y_pred, options, average, zero_division, is_proportion=True)


def _npv(c: Counts) -> tuple[Array, Array]:
    return c.tn, c.tn + c.fn


@metric
def f1(
    y_true: Argument,
    y_pred: Argument,
    *,
    average: Average = "auto",
    zero_division: float = UNSET,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """`2 tp / (2 tp + fp + fn)`, or `zero_division` if neither side has a positive.

    Of a segmentation, it is the Dice coefficient.

    >>> print(f"{jm.f1([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.667
    """
    return averaged(
        _f1, y_true, y_pred, options, average, zero_division, is_proportion=False, most_per_row=2.0
    )


def _f1(c: Counts) -> tuple[Array, Array]:
    return 2 * c.tp, 2 * c.tp + c.fp + c.fn


@metric
def fbeta(
    y_true: Argument,
    y_pred: Argument,
    *,
    beta: float,
    average: Average = "auto",
    zero_division: float = UNSET,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """The harmonic mean of precision and recall, in which recall counts `beta ** 2` times.

    >>> print(f"{jm.fbeta([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7], beta=2):.3f}")
    0.667
    """
    if not (isinstance(beta, numbers.Real) and float(beta) >= 0):
        raise ValueError(f"beta must be a number of 0 or more, and static under jit; got {beta!r}.")
    of_precision = 1 / (1 + float(beta) ** 2)
    formula = bind(_fbeta, of_precision=of_precision)
    is_proportion = of_precision in (0, 1)  # It is then recall, or precision.
    return averaged(
        formula, y_true, y_pred, options, average, zero_division, is_proportion=is_proportion
    )


def _fbeta(c: Counts, *, of_precision: float) -> tuple[Array, Array]:
    return c.tp, c.tp + of_precision * c.fp + (1 - of_precision) * c.fn


@metric
def jaccard(
    y_true: Argument,
    y_pred: Argument,
    *,
    average: Average = "auto",
    zero_division: float = UNSET,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """Intersection over union, `tp / (tp + fp + fn)`, or `zero_division` if both are empty.

    >>> print(f"{jm.jaccard([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.500
    """
    return averaged(_jaccard, y_true, y_pred, options, average, zero_division, is_proportion=True)


def _jaccard(c: Counts) -> tuple[Array, Array]:
    return c.tp, c.tp + c.fp + c.fn


@metric
def mcc(
    y_true: Argument,
    y_pred: Argument,
    *,
    zero_division: float = UNSET,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """Matthews' coefficient: the correlation of one-hot truth with one-hot decisions.

    It is `zero_division` if either is constant. Multilabel: the mean over the labels of each
    one's binary value.

    >>> print(f"{jm.mcc([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.167
    """
    problem = classification_problem(y_true, y_pred, options, decides=True)
    return overall(_mcc, problem, zero_division, CORRELATION, _mixed_pairs)


def _mixed_pairs(shares: Array) -> Array:
    """All rows are trials if the classes are balanced, and fewer as one class takes over."""
    return trials(jnp.minimum(1, 2 * jnp.sum(shares * (1 - shares))))


def _mcc(c: Counts) -> tuple[Array, Array]:
    truth_variance = jnp.sum((c.tp + c.fn) * (c.tn + c.fp))
    decision_variance = jnp.sum((c.tp + c.fp) * (c.tn + c.fn))
    return _covariance(c), root(truth_variance * decision_variance)


@metric
def cohen_kappa(
    y_true: Argument,
    y_pred: Argument,
    *,
    zero_division: float = UNSET,
    weights: Literal["linear", "quadratic"] | None = None,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """Cohen's kappa: `(agreement - chance) / (1 - chance)`.

    With `weights`, a disagreement counts by how many places apart its classes are, or by the
    square of that. It is `zero_division` if both sides hold one and the same class. Multilabel:
    the mean over the labels of each one's binary value.

    >>> print(f"{jm.cohen_kappa([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.167
    """
    check_choice("weights", weights, _POWERS)
    picks = not flag(options, "multilabel")
    problem = classification_problem(y_true, y_pred, options, decides=True, picks=picks)
    if problem.picked is None and (weights is None or problem.kind != "multiclass"):
        return overall(_cohen_kappa, problem, zero_division, CORRELATION, _mixed_pairs)
    value = functools.partial(bind, _weighted_kappa, picked=problem.picked, power=_POWERS[weights])
    return with_stand_in(value, zero_division, _matrix(problem), CORRELATION)


def _cohen_kappa(c: Counts) -> tuple[Array, Array]:
    return _covariance(c), jnp.sum((c.tp + c.fn) * (c.tn + c.fn))


def _covariance(c: Counts) -> Array:
    return jnp.sum(c.tp * c.tn - c.fp * c.fn)


def _weighted_kappa(matrix: Array, *, picked: Picked, power: int, empty: float, **_: bool) -> Array:
    shares = _picked_matrix(matrix, picked=picked, normalize="all", empty=0.0)
    places = jnp.arange(len(shares), dtype=shares.dtype)
    apart = jnp.abs(places[:, None] - places[None])
    costs = jnp.where(apart > 0, apart**power, 0)
    by_chance = jnp.sum(costs * shares.sum(axis=1, keepdims=True) * shares.sum(axis=0)[None])
    return ratio(by_chance - jnp.sum(costs * shares), by_chance, empty)


@metric
def confusion_matrix(
    y_true: Argument,
    y_pred: Argument,
    *,
    normalize: Literal["true", "pred", "all"] | None = None,
    **options: Unpack[DecisionOptions],
) -> Recipe:
    """The weight of each pair of true class (row) and decided class (column), as floats.

    Binary: `[[tn, fp], [fn, tp]]`. Multilabel: one such matrix for each label. `normalize` divides
    by the total of each row, of each column, or of all.

    >>> jm.confusion_matrix([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]).tolist()
    [[1.0, 1.0], [1.0, 2.0]]
    """
    check_choice("normalize", normalize, (None, *_SUMMED_AXES))
    problem = classification_problem(y_true, y_pred, options, decides=True, picks=True)
    multilabel = problem.kind == "multilabel"
    traits = Traits(
        (0.0, 1.0 if normalize else math.inf),
        entry_names=None if multilabel else problem.names,
        by_column=multilabel and problem.picked is None,
        is_sum=normalize is None,
    )
    if normalize:
        counted = bind(_matrix_trials, picked=problem.picked, normalize=normalize)
        traits = replace(traits, trials=Trials("proportion", counted, only_rows=True))
    formula = _whether_true if normalize == "pred" and y_pred.predicts_perfectly else _picked_matrix
    value = functools.partial(bind, formula, picked=problem.picked, normalize=normalize)
    return with_stand_in(value, UNSET if normalize else 0.0, _matrix(problem), traits)


def _whether_true(
    matrix: Array, *, picked: Picked, normalize: str, empty: float, **_: bool
) -> Array:
    """1 in the columns that perfect decisions would fill: those of the classes in the truth."""
    shares = _picked_matrix(matrix, picked=picked, normalize="true", empty=empty)
    return jnp.broadcast_to(shares.sum(axis=-1)[..., None, :], shares.shape)


def _matrix_trials(matrix: Array, *, picked: Picked, normalize: str) -> Array:
    shares = ratio(matrix, matrix.sum((-2, -1), keepdims=True))
    shares = _picked_matrix(shares, picked=picked, normalize=None, empty=0.0)
    denominators = shares.sum(_SUMMED_AXES[normalize], keepdims=True)
    return trials(jnp.broadcast_to(denominators, shares.shape))


def _matrix(problem: ClassificationProblem) -> Use:
    if problem.kind == "multiclass":
        check_fits("The confusion matrix", problem.size**2, "Use average=None on recall instead.")
    return confusion.matrix(problem).of(problem.truth(), problem.decisions())


def _picked_matrix(
    matrix: Array, *, picked: Picked, normalize: str | None, empty: float, **_: bool
) -> Array:
    if picked is not None:
        places = np.array(picked)
        matrix = matrix[places] if matrix.ndim == 3 else matrix[np.ix_(places, places)]
    if normalize is None:
        return matrix
    return ratio(matrix, matrix.sum(_SUMMED_AXES[normalize], keepdims=True), empty)
