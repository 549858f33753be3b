"""Averages of any values, such as losses or the scores of several runs."""

from dataclasses import dataclass, replace
from typing import Any, Unpack

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmetrics._src.core.compiling import bind
from jaxmetrics._src.core.indexing import prefix_sums
from jaxmetrics._src.core.numerics import nan_unless, ratio, safe_scale
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.types import Data
from jaxmetrics._src.engine.builtin import metric
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.engine.traits import PROPORTION, SHARE, Traits
from jaxmetrics._src.inputs.keys import ranked
from jaxmetrics._src.inputs.options import ValueOptions
from jaxmetrics._src.inputs.readers import InputSpec
from jaxmetrics._src.inputs.scopes import Observed
from jaxmetrics._src.inputs.values import all_digits, real_values
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.columns import EachColumn
from jaxmetrics._src.summaries.moments import CentredMoments, Moments
from jaxmetrics._src.summaries.ranking import Ranking


@metric
def mean(x: Data, **options: Unpack[ValueOptions]) -> Recipe:
    """The mean: one value for `(rows,)`, and else one for each entry of the last axis.

    With `pooled=True` it is the mean of all the entries.

    >>> print(jm.mean([1.0, 2.0, 6.0]))
    3.0
    """
    moments = CentredMoments().of(InputSpec(x, bind(all_digits)))
    return Recipe(bind(_mean, shape=x.shape[1:]), moments, traits=_traits(x, PROPORTION))


def _mean(moments: Moments, *, shape: tuple[int, ...]) -> Float[Array, "*columns"]:
    return nan_unless(moments.weight > 0, (moments.mean.rounded * moments.scale).reshape(shape))


def _traits(x: Observed, of_booleans: Traits = SHARE) -> Traits:
    traits = of_booleans if x.values.dtype == bool else Traits(higher_is_better=True)
    return replace(traits, by_column=x.ndim == 2)


@metric
def interquartile_mean(x: Data, **options: Unpack[ValueOptions]) -> Recipe:
    """The mean after trimming exactly a quarter of the weight from each end.

    A row that straddles a quartile counts in part, so this equals `scipy.stats.trim_mean(x, 0.25)`
    only when the rows are a multiple of four. Columns are treated as by `mean`.

    >>> print(jm.interquartile_mean([1.0, 2.0, 3.0, 100.0]))
    2.5
    """
    summary = _MiddleHalf() if x.ndim == 1 else EachColumn(_MiddleHalf())
    reads = InputSpec(x, bind(real_values)), InputSpec(x, bind(ranked))
    return Recipe(bind(jnp.asarray), summary.of(*reads), traits=_traits(x))


@dataclass(frozen=True)
class _MiddleHalf(Summary):
    def prepare(self, weights: Array, /, *inputs: Any) -> tuple[Ranking, Array]:
        values, keys = inputs
        ranking = Ranking.of(keys)
        return ranking, ranking.arrange(values.high.ravel())

    def finish(self, prepared: tuple[Ranking, Array], weights: Array) -> Float[Array, ""]:
        ranking, values = prepared
        weights = ranking.arrange_weights(weights)
        through = prefix_sums(weights)
        before, quarter = jnp.pad(through[:-1], (1, 0)), through[-1] / 4
        # A row that is in the middle only by rounding stays out, since it may be an outlier.
        rounding = 16 * jnp.finfo(weights.dtype).eps * quarter
        low, high = quarter + rounding, 3 * quarter - rounding
        # The first and last rows kept end at the quartiles, and so carry their derivatives.
        kept = jnp.select(
            [(through <= low) | (before >= high), weights == 0, before <= low, through >= high],
            [0, weights, through - quarter, 3 * quarter - before],
            weights,
        )
        # About the heaviest row kept, so that a constant comes back exactly.
        centre = lax.stop_gradient(values[jnp.argmax(kept)])
        unit = safe_scale(kept, headroom=0)
        return centre + ratio(total(kept / unit * (values - centre)), total(kept) / unit)
