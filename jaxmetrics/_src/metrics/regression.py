"""Metrics of real-valued predictions."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias, Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxmetrics._src.core.limits import check_choice
from jaxmetrics._src.core.numerics import (
    Products,
    correlation,
    mean_of_defined,
    ratio,
    root,
    weighted_average,
)
from jaxmetrics._src.core.types import bind
from jaxmetrics._src.engine.metric import metric
from jaxmetrics._src.engine.recipes import CORRELATION, LOSS, Recipe, Traits
from jaxmetrics._src.inputs.arguments import Argument, ValueOptions
from jaxmetrics._src.inputs.batch import Input
from jaxmetrics._src.inputs.readers import all_digits, ranked
from jaxmetrics._src.summaries.base import Use
from jaxmetrics._src.summaries.correlations import KendallTau, RankCorrelation
from jaxmetrics._src.summaries.moments import (
    CentredMoments,
    ErrorPowers,
    ErrorTotals,
    MedianError,
    Moments,
    RelativeErrors,
)
from jaxmetrics._src.summaries.wrappers import EachColumn

Multioutput: TypeAlias = (
    Literal["uniform_average", "raw_values", "variance_weighted"] | Sequence[float] | np.ndarray
)

_VALUES, _UNITLESS = all_digits, bind(all_digits, scale_free=True)
_EXPLAINED = Traits((-math.inf, 1.0), higher_is_better=True)


@metric
def mse(
    y_true: Argument,
    y_pred: Argument,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[ValueOptions],
) -> Recipe:
    """The mean squared error.

    >>> print(f"{jm.mse([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    2.250
    """
    squares = ErrorPowers(2).of(*_both(y_true, y_pred, _VALUES))
    return _regression(y_true, _mse, LOSS, multioutput, squares)


def _mse(squares: ErrorTotals) -> Float[Array, " columns"]:
    return ratio(squares.total, squares.weight) * squares.scale * squares.scale


@metric
def rmse(
    y_true: Argument,
    y_pred: Argument,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[ValueOptions],
) -> Recipe:
    """The root of the mean squared error. Several outputs are averaged after the root.

    >>> print(f"{jm.rmse([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    1.500
    """
    squares = ErrorPowers(2).of(*_both(y_true, y_pred, _VALUES))
    return _regression(y_true, _rmse, LOSS, multioutput, squares)


def _rmse(squares: ErrorTotals) -> Float[Array, " columns"]:
    return root(ratio(squares.total, squares.weight)) * squares.scale


@metric
def mae(
    y_true: Argument,
    y_pred: Argument,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[ValueOptions],
) -> Recipe:
    """The mean absolute error.

    >>> print(f"{jm.mae([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    1.250
    """
    errors = ErrorPowers(1).of(*_both(y_true, y_pred, _VALUES))
    return _regression(y_true, _mae, LOSS, multioutput, errors)


def _mae(errors: ErrorTotals) -> Float[Array, " columns"]:
    return ratio(errors.total, errors.weight) * errors.scale


@metric
def mape(
    y_true: Argument,
    y_pred: Argument,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[ValueOptions],
) -> Recipe:
    """The mean absolute error relative to the truth, as a fraction and not in percent.

    As in scikit-learn, a truth of 0 is taken as float64's epsilon, which makes the result huge.

    >>> print(f"{jm.mape([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    0.321
    """
    errors = RelativeErrors().of(*_both(y_true, y_pred, _VALUES))
    return _regression(y_true, _mae, LOSS, multioutput, errors)


@metric
def median_absolute_error(
    y_true: Argument,
    y_pred: Argument,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[ValueOptions],
) -> Recipe:
    """The median of the absolute errors.

    Where exactly half the weight lies below a gap between two errors, it is their mean. It moves
    in steps as the weights change, so every row's `influence` is 0.

    >>> print(f"{jm.median_absolute_error([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    1.500
    """
    summary = MedianError() if y_true.ndim == 1 else EachColumn(MedianError())
    errors = summary.of(*_both(y_true, y_pred, _VALUES))
    return _regression(y_true, jnp.atleast_1d, LOSS, multioutput, errors)


@metric
def r2(
    y_true: Argument,
    y_pred: Argument,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[ValueOptions],
) -> Recipe:
    """The coefficient of determination: 1 less the squared error over the truth's variance.

    It is NaN if the truth is constant. It alone takes `multioutput="variance_weighted"`.

    >>> print(f"{jm.r2([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    0.571
    """
    inputs = _both(y_true, y_pred, _UNITLESS)
    uses = ErrorPowers(2).of(*inputs), CentredMoments().of(inputs[0])
    if isinstance(multioutput, str) and multioutput == "variance_weighted":
        return Recipe.of(bind(_variance_weighted_r2), *uses, traits=_EXPLAINED)
    return _regression(y_true, _r2, _EXPLAINED, multioutput, *uses)


def _r2(squares: ErrorTotals, truth: Moments) -> Float[Array, " columns"]:
    units = squares.scale / truth.scale[0]
    return 1 - ratio(squares.total * units * units, truth.sure_products[0, 0])


def _variance_weighted_r2(squares: ErrorTotals, truth: Moments) -> Float[Array, ""]:
    scaled = ratio(truth.products[0, 0], truth.weight, 0)
    variances = scaled * (truth.scale[0] / truth.scale.max()) ** 2  # In one unit for all columns.
    return weighted_average(_r2(squares, truth), variances)


@metric
def pearson(
    y_true: Argument,
    y_pred: Argument,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[ValueOptions],
) -> Recipe:
    """Pearson's correlation. It is NaN if either argument is constant.

    >>> print(f"{jm.pearson([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    0.894
    """
    moments = CentredMoments().of(*_both(y_true, y_pred, _UNITLESS))
    return _correlation(y_true, _products_of_deviations, multioutput, moments)


def _products_of_deviations(moments: Moments) -> Products:
    products = moments.sure_products
    return Products(products[0, 1], products[0, 0], products[1, 1])


@metric
def spearman(
    y_true: Argument,
    y_pred: Argument,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[ValueOptions],
) -> Recipe:
    """Spearman's correlation: Pearson's of the ranks, with tied rows at their mean rank.

    Weights count in the ranks too. It is NaN if either argument is constant.

    >>> print(f"{jm.spearman([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    0.800
    """
    summary = RankCorrelation() if y_true.ndim == 1 else EachColumn(RankCorrelation())
    ranks = summary.of(*_both(y_true, y_pred, ranked))
    return _correlation(y_true, _by_column, multioutput, ranks)


@metric
def kendall(
    y_true: Argument,
    y_pred: Argument,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[ValueOptions],
) -> Recipe:
    """Kendall's tau-b: concordant less discordant pairs, scaled so that ties do not shrink it.

    A pair weighs the product of its rows' weights. It is NaN if either argument is constant.

    >>> print(f"{jm.kendall([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    0.667
    """
    summary = KendallTau() if y_true.ndim == 1 else EachColumn(KendallTau())
    pairs = summary.of(*_both(y_true, y_pred, ranked))
    return _correlation(y_true, _by_column, multioutput, pairs)


def _by_column(products: Products) -> Products:
    return Products(*map(jnp.atleast_1d, products))


def _correlation(
    y_true: Argument, products: Callable[..., Products], multioutput: Multioutput, use: Use
) -> Recipe:
    formula = _correlation_in_unit if y_true.in_unit else correlation
    formula = _perfect_correlation if y_true.predicts_perfectly else formula
    composed = bind(_of_products, formula=formula, products=products)
    return _regression(y_true, composed, CORRELATION, multioutput, use)


def _of_products(
    statistics: PyTree, *, formula: Callable[[Products], Array], products: Callable[..., Products]
) -> Float[Array, " columns"]:
    return formula(products(statistics))


def _perfect_correlation(products: Products) -> Float[Array, " columns"]:
    return ratio(products.xx, products.xx)


def _correlation_in_unit(products: Products) -> Float[Array, " columns"]:
    """A constant prediction of a truth that varies scores 0."""
    return jnp.where((products.yy == 0) & (products.xx > 0), 0, correlation(products))


def _both(y_true: Argument, y_pred: Argument, reader: Callable[..., Any]) -> list[Input]:
    return [y_true.read(reader), y_pred.read(reader)]


def _regression(
    y_true: Argument,
    formula: Callable[..., Array],
    traits: Traits,
    multioutput: Multioutput,
    *uses: Use,
) -> Recipe:
    """The recipe of a formula that gives a value for each output."""
    columns = y_true.shape[1:]
    weights = _output_weights(multioutput, math.prod(columns))
    traits = replace(traits, by_column=bool(columns) and weights == "raw_values")
    value = functools.partial(bind, _over_outputs, formula=formula, weights=weights)
    on_data = value(skips_undefined=y_true.in_unit)
    in_resamples = value(skips_undefined=bool(columns))
    return Recipe.of(on_data, *uses, traits=traits, replicate=in_resamples)


def _output_weights(multioutput: Multioutput, columns: int) -> tuple[float, ...] | str:
    if isinstance(multioutput, str | None):
        name = "multioutput, unless it is column weights or r2's 'variance_weighted',"
        check_choice(name, multioutput, ("uniform_average", "raw_values"))
        return multioutput
    weights = np.asarray(multioutput, float)
    if weights.shape != (columns,) or not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise ValueError(
            f"multioutput must hold a weight of 0 or more for each of the {columns} columns, "
            f"not all 0; got {multioutput!r}."
        )
    return tuple((weights / weights.sum()).tolist())


def _over_outputs(
    *statistics: PyTree,
    formula: Callable[..., Array],
    weights: tuple[float, ...] | str,
    skips_undefined: bool,
) -> Float[Array, "*columns"]:
    values = formula(*statistics)
    if weights == "raw_values":
        return values
    if weights == "uniform_average" and not skips_undefined:
        return values.mean()
    average = mean_of_defined if skips_undefined else weighted_average
    shares = jnp.array(weights) if isinstance(weights, tuple) else jnp.ones_like(values)
    return average(values, shares)
