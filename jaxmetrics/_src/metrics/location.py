"""Averages of any values, such as losses or the scores of several runs."""

from dataclasses import replace
from typing import Unpack

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmetrics._src.core.numerics import nan_unless
from jaxmetrics._src.core.partials import bind
from jaxmetrics._src.engine.builtin import metric
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.engine.traits import PROPORTION, SHARE, Traits
from jaxmetrics._src.inputs.arguments import Argument
from jaxmetrics._src.inputs.facts import OnlyZerosAndOnes
from jaxmetrics._src.inputs.keys import ranked
from jaxmetrics._src.inputs.options import ValueOptions
from jaxmetrics._src.inputs.values import real_values
from jaxmetrics._src.summaries.columns import EachColumn
from jaxmetrics._src.summaries.moments import Means, Moments
from jaxmetrics._src.summaries.quantiles import MiddleHalf


@metric
def mean(x: Argument, **options: Unpack[ValueOptions]) -> Recipe:
    """The mean: one value for `(rows,)`, and else one for each entry of the last axis.

    With `pooled=True` it is the mean of all the entries. Booleans, and host data of nothing but 0
    and 1, get the interval of a proportion.

    >>> print(jm.mean([1.0, 2.0, 6.0]))
    3.0
    """
    moments = Means().of(x.read(bind(real_values)))
    return Recipe.of(bind(_mean, shape=x.shape[1:]), moments, traits=_traits(x, PROPORTION))


def _mean(moments: Moments, *, shape: tuple[int, ...]) -> Float[Array, "*columns"]:
    return nan_unless(moments.weight > 0, (moments.mean.rounded * moments.scale).reshape(shape))


def _traits(x: Argument, of_booleans: Traits = SHARE) -> Traits:
    is_binary = x.dtype == bool or x.facts.ask(OnlyZerosAndOnes(x.source, x.scope))
    traits = of_booleans if is_binary else Traits(higher_is_better=True)
    return replace(traits, by_column=x.ndim == 2)


@metric
def interquartile_mean(x: Argument, **options: Unpack[ValueOptions]) -> Recipe:
    """The mean after trimming exactly a quarter of the weight from each end.

    A row that straddles a quartile counts in part, so this equals `scipy.stats.trim_mean(x, 0.25)`
    only when the rows are a multiple of four. Columns are treated as by `mean`.

    >>> print(jm.interquartile_mean([1.0, 2.0, 3.0, 100.0]))
    2.5
    """
    summary = MiddleHalf() if x.ndim == 1 else EachColumn(MiddleHalf())
    reads = x.read(bind(real_values)), x.read(bind(ranked))
    return Recipe.of(bind(jnp.asarray), summary.of(*reads), traits=_traits(x))
