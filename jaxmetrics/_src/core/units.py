"""Where samplers and summaries meet: a resample counts units, and each row belongs to one."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Integer

from jaxmetrics._src.core.indexing import take, take_weights
from jaxmetrics._src.core.sums import segment_sums


class Resamples(NamedTuple):
    counts: Integer[Array, "replicates units"]  # How often each unit was drawn.
    rows: Int[Array, "replicates rows"] | None = None  # The draws themselves, if asked for.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Units:
    """How the counts of a resample become the weights of the rows."""

    weights: Float[Array, " rows"]  # What a row weighs each time that it is drawn.
    of_row: Int[Array, " rows"] | None  # None if each row is the unit of its own number.
    size: int = field(metadata={"static": True})
    # False if every unit that can be drawn has rows of weight 1, besides any that are masked.
    weighted: bool = field(default=True, metadata={"static": True})

    def weigh(self, counts: Integer[Array, " units"]) -> Float[Array, " rows"]:
        if self.of_row is not None:
            counts = take_weights(counts, self.of_row)
        weights = counts.astype(self.weights.dtype)
        return weights * self.weights if self.weighted or self.of_row is not None else weights

    def arranged(self, order: Int[Array, " rows"] | None) -> "Units":
        """For the rows in another order, which then takes one gather and not two."""
        if order is None:
            return self
        of_row = order if self.of_row is None else take(self.of_row, order)
        return replace(self, weights=take(self.weights, order), of_row=of_row)

    def totals(self, x: Float[Array, "rows *k"]) -> Float[Array, "units *k"]:
        """The weighted sum over the rows of each unit."""
        x = x * jnp.expand_dims(self.weights, range(1, x.ndim))
        return x if self.of_row is None else segment_sums(x, self.of_row, self.size)
