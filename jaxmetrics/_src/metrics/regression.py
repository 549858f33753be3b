"""Metrics of real-valued predictions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmetrics._src.core.compiling import HashablePartial, bind
from jaxmetrics._src.core.limits import check_choice
from jaxmetrics._src.core.numerics import ratio, root, weighted_average
from jaxmetrics._src.core.types import Data
from jaxmetrics._src.engine.metric import metric
from jaxmetrics._src.engine.plan import Recipe
from jaxmetrics._src.inputs.columns import Column
from jaxmetrics._src.inputs.keys import ranked
from jaxmetrics._src.inputs.readers import InputSpec
from jaxmetrics._src.inputs.tasks import RowOptions, check_same_shape
from jaxmetrics._src.inputs.values import all_digits
from jaxmetrics._src.summaries.base import Summary, Use
from jaxmetrics._src.summaries.columns import EachColumn
from jaxmetrics._src.summaries.moments import CentredMoments, Moments
from jaxmetrics._src.summaries.ranking import Ranking
from jaxmetrics._src.summaries.sums import ErrorPowers, ErrorTotals

Multioutput: TypeAlias = (
    Literal["uniform_average", "raw_values", "variance_weighted"] | Sequence[float] | np.ndarray
)

_VALUES, _UNITLESS = bind(all_digits), bind(all_digits, scale_free=True)


@metric
def mse(
    y_true: Data,
    y_pred: Data,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[RowOptions],
) -> Recipe:
    """The mean squared error.

    >>> print(f"{jm.mse([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    2.250
    """
    return _recipe(_mse, multioutput, ErrorPowers(2).of(*_both(y_true, y_pred, _VALUES)))


def _mse(squares: ErrorTotals) -> Float[Array, " columns"]:
    return ratio(squares.total, squares.weight) * squares.scale * squares.scale


@metric
def rmse(
    y_true: Data,
    y_pred: Data,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[RowOptions],
) -> Recipe:
    """The root of the mean squared error. Several outputs are averaged after the root.

    >>> print(f"{jm.rmse([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    1.500
    """
    return _recipe(_rmse, multioutput, ErrorPowers(2).of(*_both(y_true, y_pred, _VALUES)))


def _rmse(squares: ErrorTotals) -> Float[Array, " columns"]:
    return root(ratio(squares.total, squares.weight)) * squares.scale


@metric
def mae(
    y_true: Data,
    y_pred: Data,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[RowOptions],
) -> Recipe:
    """The mean absolute error.

    >>> print(f"{jm.mae([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    1.250
    """
    return _recipe(_mae, multioutput, ErrorPowers(1).of(*_both(y_true, y_pred, _VALUES)))


def _mae(errors: ErrorTotals) -> Float[Array, " columns"]:
    return ratio(errors.total, errors.weight) * errors.scale


@metric
def r2(
    y_true: Data,
    y_pred: Data,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[RowOptions],
) -> Recipe:
    """The coefficient of determination: 1 less the squared error over the truth's variance.

    It is NaN if the truth is constant. It alone takes `multioutput="variance_weighted"`.

    >>> print(f"{jm.r2([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    0.571
    """
    inputs = _both(y_true, y_pred, _UNITLESS)
    uses = ErrorPowers(2).of(*inputs), CentredMoments().of(inputs[0])
    if isinstance(multioutput, str) and multioutput == "variance_weighted":
        return Recipe(bind(_variance_weighted_r2), *uses)
    return _recipe(_r2, multioutput, *uses)


def _r2(squares: ErrorTotals, truth: Moments) -> Float[Array, " columns"]:
    units = squares.scale / truth.scale[0]
    return 1 - ratio(squares.total * units * units, truth.sure_products[0, 0])


def _variance_weighted_r2(squares: ErrorTotals, truth: Moments) -> Float[Array, ""]:
    variances = truth.products[0, 0] * (truth.scale[0] / truth.scale.max()) ** 2
    return weighted_average(_r2(squares, truth), variances)


@metric
def pearson(
    y_true: Data,
    y_pred: Data,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[RowOptions],
) -> Recipe:
    """Pearson's correlation. It is NaN if either argument is constant.

    >>> print(f"{jm.pearson([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    0.894
    """
    return _recipe(_pearson, multioutput, CentredMoments().of(*_both(y_true, y_pred, _UNITLESS)))


def _pearson(moments: Moments) -> Float[Array, " columns"]:
    products = moments.sure_products
    return _correlation(products[0, 1], products[0, 0], products[1, 1])


def _correlation(xy: Array, xx: Array, yy: Array) -> Array:
    return jnp.clip(ratio(xy, root(xx) * root(yy)), -1, 1)


@metric
def spearman(
    y_true: Data,
    y_pred: Data,
    *,
    multioutput: Multioutput = "uniform_average",
    **options: Unpack[RowOptions],
) -> Recipe:
    """Spearman's correlation: Pearson's of the ranks, with tied rows at their mean rank.

    Weights count in the ranks too. It is NaN if either argument is constant.

    >>> print(f"{jm.spearman([1.0, 2.0, 4.0, 7.0], [1.0, 3.0, 2.0, 9.0]):.3f}")
    0.800
    """
    summary = _RankCorrelation() if y_true.ndim == 1 else EachColumn(_RankCorrelation())
    return _recipe(jnp.atleast_1d, multioutput, summary.of(*_both(y_true, y_pred, bind(ranked))))


@dataclass(frozen=True)
class _RankCorrelation(Summary):
    def prepare(self, weights: Array, /, *inputs: Any) -> list[Ranking]:
        return [Ranking.of(keys).answering_by_row() for keys in inputs]

    def finish(self, prepared: list[Ranking], weights: Array) -> Float[Array, ""]:
        total = weights.sum()
        unit = ratio(1.0, total, 0)
        x, y = (
            ranking.midranks(ranking.arrange_weights(weights)) * unit - 0.5 for ranking in prepared
        )
        xy, xx, yy = (jnp.sum(weights * product) * unit for product in (x * y, x * x, y * y))
        # The ranks of a constant are 0 up to rounding. One row that differs lifts them far above.
        constant = jnp.minimum(xx, yy) < (16 * jnp.finfo(weights.dtype).eps) ** 2
        return jnp.where(constant, jnp.nan, _correlation(xy, xx, yy))


def _both(y_true: Column, y_pred: Column, reader: HashablePartial) -> list[InputSpec]:
    check_same_shape(y_true, y_pred)
    return [InputSpec(y_true, reader), InputSpec(y_pred, reader)]


def _recipe(formula: Callable[..., Array], multioutput: Multioutput, *uses: Use) -> Recipe:
    weights = _output_weights(multioutput, math.prod(uses[0].inputs[0].column.shape[1:]))
    return Recipe(bind(_over_outputs, formula=formula, weights=weights), *uses)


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
    *statistics: Any, formula: Callable[..., Array], weights: tuple[float, ...] | str
) -> Float[Array, "*columns"]:
    values = formula(*statistics)
    if isinstance(weights, tuple):
        return weighted_average(values, jnp.array(weights))
    return values if weights == "raw_values" else values.mean()
