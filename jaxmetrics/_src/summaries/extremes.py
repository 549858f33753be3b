"""The greatest value of each column."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.numerics import along_rows, nan_unless
from jaxmetrics._src.core.slices import Slicing
from jaxmetrics._src.summaries.base import Mergeable


class Values(NamedTuple):
    values: Float[Array, "rows columns"]
    slices: Slicing


@exportable
class Peak(NamedTuple):
    value: Float[Array, "*slices columns"]  # It is 0 where no row was `seen`.
    seen: Bool[Array, "*slices columns"]


@dataclass(frozen=True)
class Greatest(Mergeable[Values, Peak]):
    """Of the rows that have any weight."""

    def prepare(self, weights: Array, slices: Slicing, values: Array) -> Values:
        return Values(values, slices)

    def finish(self, prepared: Values, weights: Array) -> Peak:
        values, slices = prepared
        counted = jnp.broadcast_to(along_rows(weights > 0, values), values.shape)
        candidates = jnp.where(counted, values, -jnp.inf)
        rows = slices.argmax(candidates)
        peaks = jnp.take_along_axis(candidates, rows.reshape(-1, values.shape[1]), axis=0)
        seen = slices.wrapped_totals(counted.astype(jnp.uint32)) > 0
        return Peak(jnp.where(seen, peaks.reshape(rows.shape), 0), seen)

    @property
    def keeps_void_columns(self) -> bool:
        return True

    def voided(self, statistics: Peak, intact: Array) -> Peak:
        return Peak(nan_unless(intact, statistics.value), statistics.seen | ~intact)

    def to_state(self, statistics: Peak) -> Peak:
        return statistics

    def merge(self, first: Peak, second: Peak) -> Peak:
        seen = first.seen | second.seen
        greater = jnp.maximum(*(jnp.where(x.seen, x.value, -jnp.inf) for x in (first, second)))
        return Peak(jnp.where(seen, greater, 0), seen)

    def from_state(self, state: Peak) -> Peak:
        return state
