"""Averages, sums and extremes of any values, such as losses or the scores of several runs."""

from dataclasses import replace
from typing import Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmetrics._src.core.numerics import (
    DoubleFloat,
    namespace,
    nan_unless,
    ratio,
    root,
    working_float,
)
from jaxmetrics._src.core.types import AnyArray, bind
from jaxmetrics._src.engine.metric import metric
from jaxmetrics._src.engine.recipes import (
    LOSS,
    PROPORTION,
    SHARE,
    UNBOUNDED,
    Recipe,
    Traits,
    declared_traits,
)
from jaxmetrics._src.inputs.arguments import (
    Argument,
    GivenShares,
    ValueOptions,
    checked_shares,
    share_names,
)
from jaxmetrics._src.inputs.call import only_zeros_and_ones
from jaxmetrics._src.inputs.readers import Checks, all_digits, ranked, real_values
from jaxmetrics._src.summaries.means import Greatest, Peak, Totals
from jaxmetrics._src.summaries.moments import CentredMoments, Means, Moments
from jaxmetrics._src.summaries.quantiles import MiddleHalf, Quantiles
from jaxmetrics._src.summaries.wrappers import EachColumn


@metric
def mean(
    x: Argument,
    *,
    bounds: tuple[float, float] | None = None,
    higher_is_better: bool | None = None,
    **options: Unpack[ValueOptions],
) -> Recipe:
    """The mean: one value for `(rows,)`, and else one for each entry of the last axis.

    With `pooled=True` it is the mean of all the entries. A pytree of scalars, or of like arrays,
    has a value for each leaf. Booleans, and host data of nothing but 0 and 1, get the interval of a
    proportion.

    Args:
        bounds: The least and the greatest possible value, such as `(0, 1)` for scores or `(0, inf)`
            for losses. Intervals stay within them, and a value outside them is an error.
        higher_is_better: For ranking models: True for a score, and False for a loss. Only a
            proportion is taken to be a score without being told.

    >>> print(jm.mean([1.0, 2.0, 6.0]))
    3.0
    """
    declared = declared_traits(UNBOUNDED if bounds is None else bounds, higher_is_better)
    traits = _traits(x, PROPORTION, higher_is_better)
    if declared.bounds not in (UNBOUNDED, traits.bounds):
        traits = replace(traits, bounds=declared.bounds, trials=None)
    reader = real_values if bounds is None else bind(_within, bounds=declared.bounds)
    return Recipe.of(bind(_mean, shape=x.shape[1:]), Means().of(x.read(reader)), traits=traits)


def _within(x: AnyArray, checks: Checks, *, bounds: tuple[float, float]) -> DoubleFloat:
    # Compared in float32, in which a score that is on a bound is on it whatever its dtype.
    rounded, (least, most) = checks.numbers(x).astype(np.float32), np.array(bounds, np.float32)
    checks.reject(
        (rounded < least) | (rounded > most),
        f"a value outside {bounds}",
        "Widen bounds, or clip it.",
    )
    return real_values(x, checks)


def _mean(moments: Moments, *, shape: tuple[int, ...]) -> Float[Array, "*columns"]:
    return nan_unless(moments.weight > 0, (moments.mean.rounded * moments.scale).reshape(shape))


def _traits(x: Argument, of_booleans: Traits, higher_is_better: bool | None) -> Traits:
    is_binary = x.dtype == bool or x.facts.ask(only_zeros_and_ones, x.source, x.scope)
    traits = declared_traits(UNBOUNDED, higher_is_better)
    if is_binary:
        traits = replace(of_booleans, higher_is_better=higher_is_better is not False)
    return replace(traits, by_column=x.ndim == 2)


@metric
def interquartile_mean(
    x: Argument, *, higher_is_better: bool | None = None, **options: Unpack[ValueOptions]
) -> Recipe:
    """The mean after trimming exactly a quarter of the weight from each end.

    A row that straddles a quartile counts in part, so this equals `scipy.stats.trim_mean(x, 0.25)`
    only when the rows are a multiple of four. Columns and `higher_is_better` are as in `mean`.

    >>> print(jm.interquartile_mean([1.0, 2.0, 3.0, 100.0]))
    2.5
    """
    summary = MiddleHalf() if x.ndim == 1 else EachColumn(MiddleHalf())
    reads = x.read(real_values), x.read(ranked)
    return Recipe.of(jnp.asarray, summary.of(*reads), traits=_traits(x, SHARE, higher_is_better))


@metric
def quantile(
    x: Argument,
    *,
    q: GivenShares,
    higher_is_better: bool | None = None,
    **options: Unpack[ValueOptions],
) -> Recipe:
    """The least value that has a share `q` of the weight at or below it.

    This is `numpy.quantile` with `method="inverted_cdf"`. It is always one of the values, so the
    median of an even number of them is the lower of the middle two. A list of `q` gives a last
    axis with an entry for each. `q` is static under `jit`. Columns are treated as by `mean`. It
    ranks models only if `higher_is_better` says which way.

    An end of its interval is NaN if all the rows may well lie short of the true quantile. At 95%,
    both ends take 6 independent rows or groups for the median, 72 for `q=0.95` and 368 for
    `q=0.99`.

    >>> print(jm.quantile([4.0, 1.0, 3.0, 100.0], q=[0.5, 0.9]))
    [  3. 100.]
    """
    given = checked_shares("q", q)
    levels = given.astype(str).astype(float)  # So that float32's 0.99 is 0.99 too.
    column = Quantiles(tuple(levels.ravel().tolist()))
    summary = column if x.ndim == 1 else EachColumn(column)
    reads = x.read(real_values), x.read(ranked)
    traits = replace(
        declared_traits(UNBOUNDED, higher_is_better),
        entry_names=share_names(levels),
        slice_names=tuple(tuple(range(size)) for size in x.shape[1:] if levels.ndim),
        by_column=x.ndim == 2,
        tails=tuple((level, 1 - level) for level in column.levels),
    )
    formula = bind(jnp.reshape, shape=x.shape[1:] + levels.shape)
    return Recipe.of(formula, summary.of(*reads), traits=traits)


@metric
def std(x: Argument, **options: Unpack[ValueOptions]) -> Recipe:
    """The standard deviation, as `numpy.std` has it. Columns are treated as by `mean`.

    It keeps its digits when the values lie far from 0, as in 1000 ± 0.1.

    >>> print(jm.std([1.0, 3.0, 1.0, 3.0]))
    1.0
    """
    moments = CentredMoments().of(x.read(all_digits))
    traits = Traits(LOSS.bounds, by_column=x.ndim == 2)
    return Recipe.of(bind(_deviation, shape=x.shape[1:]), moments, traits=traits)


def _deviation(moments: Moments, *, shape: tuple[int, ...]) -> Float[Array, "*columns"]:
    squares = moments.sure_products[0, 0]
    deviation = root(ratio(squares, jnp.broadcast_to(moments.weight, squares.shape)))
    return nan_unless(~jnp.isnan(moments.mean.high[0]), deviation * moments.scale[0]).reshape(shape)


@metric
def total(x: Argument, **options: Unpack[ValueOptions]) -> Recipe:
    """The sum. Columns are treated as by `mean`.

    An accumulator counts a table's scalar entry once, however many rows its batch has. Its
    `scalars` give a total of integers exactly, up to 2**47.

    >>> print(jm.total([1, 2, 6]))
    9.0
    """
    x = replace(x, scope=x.scope._replace(scalar_counts_once=True))
    sums = Totals().of(x.read(real_values))
    value, remainder = (bind(f, shape=x.shape[1:]) for f in (_rounded, _lost_in_rounding))
    return Recipe.of(
        value, sums, traits=Traits(by_column=x.ndim == 2, is_sum=True), remainder=remainder
    )


def _rounded(sums: DoubleFloat, *, shape: tuple[int, ...]) -> Float[Array, "*columns"]:
    return sums.rounded.reshape(shape)


def _lost_in_rounding(sums: DoubleFloat, *, shape: tuple[int, ...]) -> Float[Array, "*columns"]:
    return sums.minus(DoubleFloat.of(sums.rounded)).reshape(shape)


@metric
def maximum(x: Argument, **options: Unpack[ValueOptions]) -> Recipe:
    """The greatest value that has any weight. Columns are treated as by `mean`.

    No resample can go beyond it, so the ends of its interval are NaN.

    >>> print(jm.maximum([1.0, 6.0, 2.0]))
    6.0
    """
    return _extreme(x, sign=1)


@metric
def minimum(x: Argument, **options: Unpack[ValueOptions]) -> Recipe:
    """The least value that has any weight. It is treated as `maximum` is.

    >>> print(jm.minimum([1.0, 6.0, 2.0]))
    1.0
    """
    return _extreme(x, sign=-1)


def _extreme(x: Argument, sign: int) -> Recipe:
    peak = Greatest().of(x.read(bind(_signed, sign=sign)))
    traits = Traits(by_column=x.ndim == 2, is_extreme=True)
    return Recipe.of(bind(_peak, sign=sign, shape=x.shape[1:]), peak, traits=traits)


def _signed(x: AnyArray, checks: Checks, *, sign: int) -> AnyArray:
    wide = checks.numbers(x)
    values, xp = wide.astype(working_float()), namespace(x)
    checks.reject(
        xp.isinf(values) & ~xp.isinf(wide),
        f"a value too large for {values.dtype}",
        "Rescale it.",
        likely=False,
    )
    return sign * values.reshape(len(x), -1)


def _peak(peak: Peak, *, sign: int, shape: tuple[int, ...]) -> Float[Array, "*columns"]:
    return nan_unless(peak.seen, sign * peak.value).reshape(shape)
