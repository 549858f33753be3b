"""Values in ascending order, their quantiles, and the mean of their middle half."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.numerics import DoubleFloat, along_rows, ratio, scale_of
from jaxmetrics._src.core.slices import Segmentation, Slicing
from jaxmetrics._src.core.sums import take, take_weights
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.ranking import RunningTotals, sorted_in_slices


class SortedValues(NamedTuple):
    """One column in ascending order, slice by slice. Unlike a `Ranking`, it notes no ties."""

    values: Float[Array, " rows"]
    order: Int[Array, " rows"] | None
    segments: Segmentation

    @classmethod
    def of(cls, values: Float[Array, " rows"], keys: SortKeys, slices: Slicing) -> Self:
        order, segments = sorted_in_slices(keys, slices)
        return cls(values if order is None else take(values, order), order, segments)

    def arrange(self, weights: Float[Array, " rows"]) -> Float[Array, " rows"]:
        return weights if self.order is None else take_weights(weights, self.order)


@dataclass(frozen=True)
class Quantiles(Summary[SortedValues, Array]):
    """For each level q, the least value that has a share q of the weight at or below it.

    This is the inverse of the weighted distribution function: definition 1 of Hyndman and Fan
    (1996). A running total is only good to a few roundings of its own size, so each level is
    counted from the nearer end: above the median, it is the first value from the top with which
    the total passes 1 - q. The 0.999 quantile of a million rows then rests on a sum of a thousand,
    and the levels 0 and 1 find the extremes, however little those weigh.
    """

    levels: tuple[float, ...]

    def prepare(
        self, weights: Array, slices: Slicing, values: DoubleFloat, keys: SortKeys
    ) -> SortedValues:
        return SortedValues.of(values.high.ravel(), keys, slices)

    def finish(self, prepared: SortedValues, weights: Array) -> Float[Array, "*slices levels"]:
        values, _, segments = prepared
        weights, levels = prepared.arrange(weights), np.array(self.levels)
        is_upper = levels > 0.5
        # A total that is short of its level only by rounding has reached it, as 3 of 10 has 0.3.
        # Half of this undoes the lenience of `last_within`, which suits the upper levels.
        rounding = 8 * float(np.finfo(weights.dtype).eps)
        by_end = []
        if not is_upper.all():
            rising = RunningTotals.of(weights, segments)
            by_end.append(_first_past(values, rising, levels[~is_upper] * (1 - rounding)))
        if is_upper.any():
            falling = RunningTotals.of(weights[::-1], segments.reversed())
            # In float64, 1 - q has the rounding of q, which is large beside a thin tail.
            tails = 1 - levels[is_upper] + np.where(levels[is_upper] < 1, np.finfo(float).eps, 0)
            by_end.append(_first_past(values[::-1], falling, tails))
        # The lower levels came first. This puts all back in the caller's order.
        places = np.argsort(np.argsort(is_upper, kind="stable"))
        return jnp.concatenate(by_end, axis=-1)[..., places]


def _first_past(
    values: Float[Array, " rows"], running: RunningTotals, shares: np.ndarray
) -> Float[Array, "*slices shares"]:
    """The value with which the total passes each share of the whole by more than rounding."""
    rows = jnp.minimum(running.last_within(shares), len(values) - 1)
    return jnp.where(along_rows(running.total > 0, rows), take(values, rows), jnp.nan)


@dataclass(frozen=True)
class MiddleHalf(Summary[SortedValues, Array]):
    """The interquartile mean.

    Lay the sorted rows end to end, each as long as its weight. A row then counts by as much of it
    as lies between a quarter and three quarters of the whole. Five rows of weight 1 keep the
    weights [0, 0.75, 1, 0.75, 0].
    """

    def prepare(
        self, weights: Array, slices: Slicing, values: DoubleFloat, keys: SortKeys
    ) -> SortedValues:
        return SortedValues.of(values.high.ravel(), keys, slices)

    def finish(self, prepared: SortedValues, weights: Array) -> Float[Array, "*slices"]:
        values, _, segments = prepared
        weights = prepared.arrange(weights)
        running = RunningTotals.of(weights, segments)
        before = running.at_each_row(jnp.arange(len(weights), dtype=jnp.int32))
        through, quarter = running.through, segments.spread(running.total / 4)
        # A row that is in the middle only by rounding stays out, since it may be an outlier.
        rounding = 16 * jnp.finfo(weights.dtype).eps * quarter
        low, high = quarter + rounding, 3 * quarter - rounding
        # The first and last rows kept end at the quartiles, and so carry their derivatives.
        kept = jnp.select(
            [(through <= low) | (before >= high), weights == 0, before <= low, through >= high],
            [0, weights, through - quarter, 3 * quarter - before],
            weights,
        )
        # About the median, so that a constant comes back exactly.
        centre = lax.stop_gradient(take(values, running.row_reaching(0.5)))
        kept /= scale_of(quarter, headroom=0)
        offset = segments.total(kept * (values - segments.spread(centre)))
        return centre + ratio(offset, segments.total(kept))
