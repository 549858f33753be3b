"""Values in ascending order, and the mean of their middle half."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.indexing import take, take_weights
from jaxmetrics._src.core.numerics import DoubleFloat, ratio, scale_of
from jaxmetrics._src.core.segments import Segmentation
from jaxmetrics._src.core.slices import Slicing
from jaxmetrics._src.inputs.keys import SortKeys
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.ranking import RunningTotals, sorted_in_slices


class SortedValues(NamedTuple):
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
class MiddleHalf(Summary[SortedValues, Array]):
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
