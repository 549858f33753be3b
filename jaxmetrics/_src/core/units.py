"""Where samplers and summaries meet: a resample counts units, and each row belongs to one."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Integer, UInt32

from jaxmetrics._src.core.backends import written_out
from jaxmetrics._src.core.indexing import take, take_weights
from jaxmetrics._src.core.numerics import along_rows, pad_rows
from jaxmetrics._src.core.packing import LANES, crossed, pack, unpack
from jaxmetrics._src.core.sums import segment_sums, total


class Resamples(NamedTuple):
    """The same counts in several forms, of which the compiler keeps those that are read."""

    counts: Integer[Array, "replicates units"]  # How often each unit was drawn.
    rows: Int[Array, "replicates rows"] | None = None  # The draws themselves, if asked for.
    # These two are None where a unit stands for many rows that are alike, and has a large count.
    packed: UInt32[Array, "replicates blocks"] | None = None
    by_unit: UInt32[Array, "groups lane_major"] | None = None  # A word holds 8 replicates.

    @classmethod
    def of(cls, counts: Integer[Array, "replicates units"], rows: Array | None = None) -> Self:
        """From counts that are 1 on average."""
        packed = written_out(pack(counts))
        return cls.of_packed(packed, counts.shape[1])._replace(counts=counts, rows=rows)

    @classmethod
    def of_packed(cls, packed: UInt32[Array, "replicates blocks"], units: int) -> Self:
        by_unit = crossed(pad_rows(packed, LANES).reshape(-1, LANES, packed.shape[1]))
        return cls(unpack(packed, units), None, packed, written_out(lax.collapse(by_unit, 1)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Units:
    """How the counts of a resample become the weights of the observations."""

    # What an observation, or each of its cells, weighs each time that it is drawn.
    weights: Float[Array, "observations *columns"]
    of_row: Int[Array, " rows"] | None  # None if each row is the unit of its own number.
    size: int = field(metadata={"static": True})
    # False if every unit that can be drawn has rows of weight 1, besides any that are masked.
    weighted: bool = field(default=True, metadata={"static": True})
    positions: int = field(default=1, metadata={"static": True})  # The observations of a row.

    def counts(self, of_units: Integer[Array, " units"]) -> Integer[Array, " observations"]:
        counts = of_units if self.of_row is None else take_weights(of_units, self.of_row)
        return counts if self.positions == 1 else jnp.repeat(counts, self.positions)

    def weigh(self, counts: Integer[Array, " units"]) -> Float[Array, "observations *columns"]:
        weights = self.counts(counts).astype(self.weights.dtype)
        if self.weighted or self.of_row is not None:
            return along_rows(weights, self.weights) * self.weights
        return weights

    def arranged(self, order: Int[Array, " observations"] | None) -> "Units":
        """For the observations in another order, which then takes one gather and not two."""
        if order is None:
            return self
        rows = order if self.positions == 1 else order // self.positions
        of_row = rows if self.of_row is None else take(self.of_row, rows)
        return replace(self, weights=take(self.weights, order), of_row=of_row, positions=1)

    def totals(self, x: Float[Array, "observations *k"]) -> Float[Array, "units *k"]:
        """The weighted sum over the observations of each unit."""
        x = x * along_rows(self.weights, x)
        if self.positions > 1:
            x = total(jnp.moveaxis(x.reshape(-1, self.positions, *x.shape[1:]), 1, -1))
        return x if self.of_row is None else segment_sums(x, self.of_row, self.size)
