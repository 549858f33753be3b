"""Metrics of the predicted probabilities themselves, and of their calibration."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple, Self, TypeAlias, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.limits import check_choice, check_count, check_fits
from jaxmetrics._src.core.numerics import mean_of_defined, namespace, ratio
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.types import AnyArray, Data, bind
from jaxmetrics._src.engine.metric import metric, metric_returning
from jaxmetrics._src.engine.recipes import LOSS, SHARE, Recipe, Traits, Trials, combined, trials
from jaxmetrics._src.inputs.arguments import Argument, ScoreOptions
from jaxmetrics._src.inputs.batch import Input
from jaxmetrics._src.inputs.call import CallData, Scope, Source
from jaxmetrics._src.inputs.classification import (
    ClassificationProblem,
    classification_problem,
    soft_label_problem,
)
from jaxmetrics._src.inputs.readers import Checks
from jaxmetrics._src.inputs.scores import (
    LogSoftmax,
    ScoreLayout,
    class_probabilities,
    compared_in,
    less_top,
    log_probabilities,
    log_softmax,
)
from jaxmetrics._src.summaries.means import RowMeans, means_of
from jaxmetrics._src.summaries.sums import ColumnWeights, Entries, Histogram

# --------------------------------------------------------------------------------------------------
# The bins of a calibration curve, and a reader of the bin that each prediction falls into.
# --------------------------------------------------------------------------------------------------


Strategy: TypeAlias = Literal["uniform", "quantile"]
Edges: TypeAlias = tuple[float, ...]
_MAX_BINS = 100_000


@exportable
class Claims(NamedTuple):
    """The class that each prediction speaks of, its probability, and that probability's bin."""

    label: AnyArray
    probability: AnyArray
    bin: AnyArray


class Bins(NamedTuple):
    """How many bins there are, and the input that reads `Claims`. Bins are closed on the right."""

    size: int
    claims: Input

    @classmethod
    def of(
        cls, problem: ClassificationProblem, n_bins: int, bin_edges: Data | None, strategy: Strategy
    ) -> Self:
        check_choice("strategy", strategy, ("uniform", "quantile"))
        if bin_edges is not None:
            if strategy != "uniform":
                raise ValueError("bin_edges and strategy both say where the bins are. Keep one.")
            edges = _checked_edges(bin_edges)
            return cls(len(edges) - 1, problem.scores(_in_given_bins, edges=edges))
        n_bins = check_count("n_bins", n_bins, most=_MAX_BINS)
        if strategy == "uniform":
            return cls(n_bins, problem.scores(_in_equal_bins, n_bins=n_bins))
        y_pred = problem.y_pred
        if y_pred.is_sliced:
            raise ValueError(
                "strategy='quantile' finds one set of edges for all the rows, so a slice, unit, "
                "task or run would not get the bins that it has alone. Pass bin_edges=, or score "
                "each part in a call of its own."
            )
        quantiles = y_pred.facts.ask(
            _quantile_edges,
            y_pred.source,
            y_pred.scope,
            problem.layout,
            problem.from_logits,
            n_bins,
        )
        # As operands, since a program must hold nothing of the data.
        return cls(n_bins, replace(problem.scores(_in_found_bins), operands=quantiles))


def _checked_edges(given: Data) -> Edges:
    if is_traced(given):
        raise ValueError("bin_edges must be static under jit. Pass a NumPy array.")
    edges = np.asarray(jax.device_get(given))
    numeric = edges.dtype.kind in "fiu" and edges.ndim == 1 and 2 <= edges.size <= _MAX_BINS
    if not (numeric and edges[0] >= 0 and edges[-1] <= 1 and np.all(edges[1:] >= edges[:-1])):
        raise ValueError(
            f"bin_edges must be rising probabilities, such as [0, 0.01, 0.1, 1]; got {given!r}."
        )
    return tuple(edges.astype(float).tolist())


def _claimed(x: AnyArray, checks: Checks, layout: ScoreLayout, from_logits: bool) -> AnyArray:
    """The probability of the positive class, or with more classes that of the top one."""
    probabilities = class_probabilities(x, checks, layout=layout, from_logits=from_logits)
    return probabilities.max(axis=1) if layout == "classes" else probabilities[..., 1]


def _claims(x: AnyArray, layout: ScoreLayout, probability: AnyArray, bins: AnyArray) -> Claims:
    bins = bins.astype(np.int32)
    label = x.argmax(axis=1).astype(np.int32) if layout == "classes" else bins * 0 + 1
    return Claims(label, probability, bins)


def _in_equal_bins(
    x: AnyArray, checks: Checks, *, layout: ScoreLayout, from_logits: bool, n_bins: int
) -> Claims:
    """They are found in float32, so that 5/6 is on its edge in whatever precision it is held."""
    xp, p = namespace(x), _claimed(x, checks, layout, from_logits)
    edges = xp.asarray((np.arange(1, n_bins) / n_bins).astype(np.float32))
    return _claims(x, layout, p, xp.searchsorted(edges, p.astype(np.float32)))


def _in_given_bins(
    x: AnyArray, checks: Checks, *, layout: ScoreLayout, from_logits: bool, edges: Edges
) -> Claims:
    xp, p = namespace(x), _claimed(x, checks, layout, from_logits)
    rounded, limits = p.astype(compared_in(x)), np.array(edges, compared_in(x))
    outside = (rounded < limits[0]) | (rounded > limits[-1])
    checks.reject(outside, "a probability outside bin_edges", "Start them at 0, and end them at 1.")
    return _claims(x, layout, p, xp.searchsorted(xp.asarray(limits[1:-1]), rounded))


def _in_found_bins(
    x: AnyArray, checks: Checks, *edges: float | Array, layout: ScoreLayout, from_logits: bool
) -> Claims:
    """`edges` are those between the bins, for one label after another."""
    xp, p = namespace(x), _claimed(x, checks, layout, from_logits)
    columns = p.reshape(len(p), -1).T
    limits = xp.asarray(edges, p.dtype).reshape(len(columns), -1)
    bins = xp.stack([xp.searchsorted(*pair) for pair in zip(limits, columns, strict=True)], axis=1)
    return _claims(x, layout, p, bins.reshape(p.shape))


def _quantile_edges(
    data: CallData,
    source: Source,
    scope: Scope,
    layout: ScoreLayout,
    from_logits: bool,
    n_bins: int,
) -> Edges:
    """The edges that give each bin an equal share of the weight."""
    values, weights = data.column(source).values, data.host_weights(scope)
    if weights is None or is_traced(values) or not data.is_complete:
        raise ValueError(
            "strategy='quantile' finds its edges on the host, from all the rows. In jit or an "
            "accumulator, find them beforehand with numpy.quantile and pass bin_edges=."
        )
    rows = values.reshape(-1, *values.shape[scope.axes :])
    with np.errstate(all="ignore"):  # The reader says what is wrong with any bad values.
        p = _claimed(rows, Checks(source.name), layout, from_logits)
    shape = (
        math.prod(weights.shape[: scope.axes]),
        math.prod(weights.shape[scope.axes :]),
    )
    columns = zip(jax.device_get(p).reshape(shape).T, weights.reshape(shape).T, strict=True)
    return tuple(edge for column in columns for edge in _inner_edges(*column, n_bins))


def _inner_edges(p: np.ndarray, weights: np.ndarray, n_bins: int) -> list[float]:
    """The greatest probability of each bin but the last, as `numpy.percentile` would part them.

    A whole weight stands for so many rows. Any others are the limit of very many.
    """
    counted = (weights > 0) & ~np.isnan(p)
    if not counted.any():
        return [0.0] * (n_bins - 1)
    p, weights = p[counted], weights[counted]
    order = np.argsort(p)
    shares = np.linspace(0, 1, n_bins + 1)[1:-1] * 100 / 100  # Rounded as percentiles are.
    through = np.cumsum(weights[order])
    one_row = 1.0 if np.all(weights % 1 == 0) else 0.0
    places = np.searchsorted(through, shares * (through[-1] - one_row) * (1 + 1e-15), "right")
    return p[order[np.minimum(places, len(p) - 1)]].tolist()


# --------------------------------------------------------------------------------------------------
# Metrics of the predicted probabilities themselves.
# --------------------------------------------------------------------------------------------------


@metric
def log_loss(
    y_true: Argument,
    y_pred: Argument,
    *,
    soft_labels: bool = False,
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The mean of `-log p`, where `p` is the probability given to the true class.

    Probabilities are clipped at float64's epsilon whatever their dtype. Logits are never clipped,
    so an infinite one on the wrong side gives infinity. Multilabel: the mean over the labels.

    With `soft_labels=True` the truth `y` is probabilities too, in the shape of the scores, as after
    mixup or from a teacher. The loss is then the cross-entropy, `-sum(y * log p)` over the classes.

    >>> print(f"{jm.log_loss([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.504
    """
    if not soft_labels:
        return _log_loss(classification_problem(y_true, y_pred, options))
    problem = soft_label_problem(y_true, y_pred, options)
    losses = RowMeans(_cross_entropies).of(problem.soft_truth(), problem.scores(log_probabilities))
    return Recipe.of(bind(_mean_loss, in_unit=y_pred.in_unit), losses, traits=LOSS)


def _log_loss(problem: ClassificationProblem) -> Recipe:
    logs = problem.scores(log_probabilities)
    if problem.layout == "classes" and problem.from_logits:
        logs = problem.y_pred.read(log_softmax)
    losses = RowMeans(_losses).of(problem.truth(), logs)
    return Recipe.of(bind(_mean_loss, in_unit=problem.y_pred.in_unit), losses, traits=LOSS)


def _losses(labels: Array, logs: Array | LogSoftmax) -> tuple[Array, Array]:
    """Infinite losses are counted apart, since one at weight 0 would make the sum NaN."""

    def of_truth(by_class: AnyArray) -> Array:
        return jnp.take_along_axis(by_class, labels[..., None], axis=-1)[..., 0]

    if isinstance(logs, LogSoftmax):
        true_logits = of_truth(logs.logits).astype(logs.top.dtype)
        losses = jnp.asarray(logs.rest - less_top(true_logits, logs.top))
    else:
        losses = -of_truth(logs)
    return jnp.where(jnp.isinf(losses), 0, losses), jnp.isinf(losses)


def _cross_entropies(truth: Array, logs: Array) -> tuple[Array, Array]:
    """`_losses` of soft labels. A class that is ruled out costs nothing if the truth agrees."""
    ruled_out = jnp.isinf(logs)
    return -total(truth * jnp.where(ruled_out, 0, logs)), (ruled_out & (truth > 0)).any(axis=-1)


def _mean_loss(totals: Float[Array, "*labels 3"], *, in_unit: bool) -> Float[Array, ""]:
    return jnp.where(jnp.any(totals[..., 2] > 0), jnp.inf, _first_mean(totals, in_unit=in_unit))


def _first_mean(totals: Float[Array, "*labels k"], *, in_unit: bool) -> Float[Array, ""]:
    return _over_labels(means_of(totals)[..., 0], in_unit)


def _over_labels(values: Float[Array, "*labels"], in_unit: bool) -> Float[Array, ""]:
    """A label with no unmasked cell makes the mean NaN, but a unit of `mean_over` skips it."""
    if in_unit and values.ndim:
        return mean_of_defined(values, jnp.ones_like(values))
    return values.mean()


@metric
def perplexity(y_true: Argument, y_pred: Argument, **options: Unpack[ScoreOptions]) -> Recipe:
    """`exp` of `log_loss` over all the unmasked tokens, however they are split into sequences.

    >>> tokens, logits = [[0, 3, -100]], [[[0.0] * 4] * 3]
    >>> print(f"{jm.perplexity(tokens, logits, from_logits=True, ignore_index=-100):.3f}")
    4.000
    """
    loss = _log_loss(classification_problem(y_true, y_pred, options))
    return combined(jnp.exp, loss, traits=Traits((1.0, math.inf), higher_is_better=False))


@metric
def brier(
    y_true: Argument,
    y_pred: Argument,
    *,
    soft_labels: bool = False,
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The mean squared error of the probabilities.

    Binary: of the positive class, in [0, 1]. Multiclass: summed over the classes, in [0, 2], as
    in scikit-learn. Multilabel: the mean over the labels.

    With `soft_labels=True` the truth is probabilities too, and the errors are from those. So a
    prediction that equals them scores 0.

    >>> print(f"{jm.brier([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.172
    """
    if soft_labels:
        problem = soft_label_problem(y_true, y_pred, options)
        truth, squares = problem.soft_truth(), _squared_distances
    else:
        problem = classification_problem(y_true, y_pred, options)
        truth, squares = problem.truth(), _squared_errors
    errors = RowMeans(squares).of(truth, problem.scores(class_probabilities))
    bounds = 0.0, 2.0 if problem.kind == "multiclass" else 1.0
    formula = bind(_first_mean, in_unit=y_pred.in_unit)
    return Recipe.of(formula, errors, traits=replace(LOSS, bounds=bounds))


def _squared_errors(labels: Array, probabilities: Array, /) -> tuple[Array]:
    size = probabilities.shape[-1]
    classes = jnp.broadcast_to(jnp.arange(size, dtype=labels.dtype), probabilities.shape)
    is_true = labels[..., None] == classes
    # With two classes both errors equal the wrong class's probability, which keeps its digits.
    errors = jnp.where(is_true, 0 if size == 2 else 1 - probabilities, probabilities)
    return (total(errors**2),)


def _squared_distances(truth: Array, probabilities: Array, /) -> tuple[Array]:
    """`_squared_errors` of soft labels. Of two classes, the less likely one keeps its digits."""
    squares = (probabilities - truth) ** 2
    if squares.shape[-1] > 2:
        return (total(squares),)
    return (jnp.where(truth[..., 1] > 0.5, squares[..., 0], squares[..., 1]),)


@metric
def calibration_error(
    y_true: Argument,
    y_pred: Argument,
    *,
    n_bins: int = 15,
    bin_edges: Data | None = None,
    strategy: Strategy = "uniform",
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The expected calibration error: the mean gap between probability and frequency.

    Rows fall into `n_bins` equal-width bins, closed on the right, and each bin's gap is weighted
    by its rows. Binary: of the positive class. Multiclass: of each row's top class. Multilabel:
    the mean over the labels.

    Args:
        bin_edges: The edges of other bins, from the lowest to the highest, in place of `n_bins`.
        strategy: With `"quantile"` the bins hold equal shares of the weight, which suits rare
            events. Their edges are found once from all the rows, on the host, and so not in `jit`
            or an accumulator.

    >>> print(f"{jm.calibration_error([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.360
    """
    problem = classification_problem(y_true, y_pred, options)
    n_bins, claims = Bins.of(problem, n_bins, bin_edges, strategy)
    shape = (problem.size if problem.kind == "multilabel" else 1, n_bins)
    check_fits("The calibration bins", shape[0] * n_bins, "Use fewer bins.")
    gaps = Histogram(bind(_gap_entries, n_bins=n_bins), shape)
    return Recipe.of(
        bind(_mean_gap, in_unit=y_pred.in_unit),
        gaps.of(problem.truth(), claims),
        ColumnWeights().of(problem.truth()),
        traits=replace(LOSS, bounds=SHARE.bounds, is_distance=True),
    )


def _gap_entries(labels: Array, claims: Claims, *, n_bins: int) -> Entries:
    happened = jnp.equal(labels, claims.label).astype(claims.probability.dtype)
    gaps = (happened - claims.probability).reshape(len(labels), -1)
    first_cells = n_bins * jnp.arange(gaps.shape[1], dtype=jnp.int32)[None]
    return Entries(first_cells + claims.bin.reshape(gaps.shape), gaps)


def _mean_gap(
    gaps: Float[Array, "labels bins"], weight: Array, *, in_unit: bool
) -> Float[Array, ""]:
    return _over_labels(ratio(jnp.abs(gaps).sum(axis=1), weight), in_unit)


@exportable
class CalibrationCurve(NamedTuple):
    """What `calibration_curve` returns. Both are NaN for an empty bin.

    Attributes:
        observed: How often the event happened, in each bin.
        predicted: The mean probability that it was given there.
    """

    observed: Array
    predicted: Array


@metric_returning(CalibrationCurve)
def calibration_curve(
    y_true: Argument,
    y_pred: Argument,
    *,
    n_bins: int = 10,
    bin_edges: Data | None = None,
    strategy: Strategy = "uniform",
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The observed frequency and the mean probability in each bin, for a reliability diagram.

    Bins and classes are those of `calibration_error`. Multilabel: a curve for each label.

    >>> observed, predicted = jm.calibration_curve([0, 1, 1], [0.125, 0.375, 0.75], n_bins=2)
    >>> print(observed, predicted)
    [0.5 1. ] [0.25 0.75]
    """
    problem = classification_problem(y_true, y_pred, options, average="binary")
    n_bins, claims = Bins.of(problem, n_bins, bin_edges, strategy)
    shape = (problem.size, n_bins, 3) if problem.kind == "multilabel" else (n_bins, 3)
    check_fits("The calibration bins", math.prod(shape), "Use fewer bins.")
    bins = Histogram(bind(_curve_entries, n_bins=n_bins), shape)
    traits = Traits(SHARE.bounds, trials=Trials("decisions", _rows_of_bins, only_rows=True))
    return Recipe.of(_curve, bins.of(problem.truth(), claims), traits=traits)


def _rows_of_bins(bins: Float[Array, "*labels bins 3"]) -> Float[Array, "2 *labels bins 3"]:
    """A bin's rows are the trials of its frequency. Its mean probability counts nothing."""
    rows = bins[..., 0] + bins[..., 1]
    observed = trials(ratio(rows, rows.sum(axis=-1, keepdims=True)))
    return jnp.stack([observed, jnp.full_like(observed, jnp.nan)])


def _curve_entries(labels: Array, claims: Claims, *, n_bins: int) -> Entries:
    """A bin holds the weight of its misses, that of its hits, and the sum of its probabilities."""
    happened, p, bins = (
        x.reshape(len(labels), -1)
        for x in (jnp.equal(labels, claims.label), claims.probability, claims.bin)
    )
    first = 3 * (n_bins * jnp.arange(p.shape[1], dtype=jnp.int32)[None] + bins)
    cells = jnp.stack([first + happened.astype(jnp.int32), first + 2], axis=-1)
    return Entries(cells, jnp.stack([jnp.ones_like(p), p], axis=-1))


def _curve(bins: Float[Array, "*labels bins 3"]) -> CalibrationCurve:
    misses, hits, probabilities = jnp.unstack(bins, axis=-1)
    return CalibrationCurve(ratio(hits, hits + misses), ratio(probabilities, hits + misses))
