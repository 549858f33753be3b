"""Where samplers and summaries meet: a resample counts units, and each row belongs to one."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Integer, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.indexing import take, take_weights
from jaxmetrics._src.core.numerics import along_rows, pad_rows
from jaxmetrics._src.core.packing import LANES, crossed, pack, unpack
from jaxmetrics._src.core.slices import Slices, repeated, sums_of_runs
from jaxmetrics._src.core.sums import segment_sums, total


class UnitCounts(NamedTuple):
    """The same counts in several forms, of which the compiler keeps those that are read."""

    counts: Integer[Array, "replicates units"]  # How often each unit was drawn.
    rows: Int[Array, "replicates rows"] | None = None  # The draws themselves, if asked for.
    # These two are None unless `Units.packed`.
    packed: UInt32[Array, "replicates blocks"] | None = None
    by_unit: UInt32[Array, "groups lane_major"] | None = None  # A word holds 8 replicates.

    @classmethod
    def of(cls, counts: Integer[Array, "replicates units"], rows: Array | None = None) -> Self:
        """From counts that are 1 on average."""
        packed = materialised(pack(counts))
        return cls.of_packed(packed, counts.shape[1])._replace(counts=counts, rows=rows)

    @classmethod
    def of_packed(cls, packed: UInt32[Array, "replicates blocks"], units: int) -> Self:
        by_unit = crossed(pad_rows(packed, LANES).reshape(-1, LANES, packed.shape[1]))
        # Stored before it is flattened, or a CPU would divide to find each word's place.
        return cls(unpack(packed, units), None, packed, lax.collapse(materialised(by_unit), 1))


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
    # Whether every count fits in 4 bits, so that resamples come in their packed forms too.
    packed: bool = field(default=True, metadata={"static": True})
    # Whether this is part of the caller's training step. A GPU waits for the host at every turn of
    # a loop of unknown length, and at every branch, so there a kernel may have neither.
    in_step: bool = field(default=False, metadata={"static": True})

    def counts(self, of_units: Integer[Array, " units"]) -> Integer[Array, " observations"]:
        counts = of_units if self.of_row is None else take_weights(of_units, self.of_row)
        return repeated(counts, self.positions)

    def weigh(self, counts: Integer[Array, " units"]) -> Float[Array, "observations *columns"]:
        weights = self.counts(counts).astype(self.weights.dtype)
        if self.weighted or self.of_row is not None:
            return along_rows(weights, self.weights) * self.weights
        return weights

    def arranged(self, order: Int[Array, " places"] | None) -> "Units":
        """For the observations in another order, which then takes one gather and not two."""
        if order is None:
            return self
        rows = order if self.positions == 1 else order // self.positions
        of_row = rows if self.of_row is None else take(self.of_row, rows)
        return replace(self, weights=take(self.weights, order), of_row=of_row, positions=1)

    def joined(self, length: int) -> "Units":
        """With each `length` observations in a row, and all their cells, as one observation."""
        if length == 1 and self.weights.ndim == 1:
            return self
        weights = total(self.weights.reshape(len(self.weights) // length, -1))
        return replace(self, weights=weights, weighted=True, positions=self.positions // length)

    def totals(self, x: Float[Array, "observations *k"]) -> Float[Array, "units *k"]:
        """The weighted sum over the observations of each unit."""
        x = sums_of_runs(x * along_rows(self.weights, x), self.positions)
        return x if self.of_row is None else segment_sums(x, self.of_row, self.size)

    def totals_by_slice(
        self, x: Float[Array, "observations *k"], slices: Slices
    ) -> Float[Array, "units slices *k"]:
        """`totals` of each slice apart."""
        rows = len(self.weights) // self.positions
        of_row = jnp.arange(rows, dtype=jnp.int32) if self.of_row is None else self.of_row
        pairs = Slices(of_row, self.size, self.positions).split_by(slices)
        sums = pairs.totals(x * along_rows(self.weights, x))
        return sums.reshape(self.size, slices.size, *x.shape[1:])
