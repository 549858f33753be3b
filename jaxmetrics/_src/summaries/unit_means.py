"""The mean, over units such as images or users, of a metric's value on each unit alone.

Those values are found once. Each of a unit's observations then carries its share of the unit's
value, so the mean is a plain weighted sum, and a unit that is drawn twice counts twice. For each
unit of its own weight, that share is the unit's weight over the total weight of its observations.

Giving up must never pay. So a unit on which the metric is undefined is left out only if a perfect
prediction would be undefined there too, as an AUROC is for a user with no click. Otherwise it
scores 0, or NaN where 0 would be as good as perfect.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.core.slices import Slicing, repeated
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.summaries.base import Basis, Kernel, Mergeable, Summary
from jaxmetrics._src.summaries.packed.features import features_of
from jaxmetrics._src.summaries.sliced import Numbering
from jaxmetrics._src.summaries.sums import Terms


class Evaluated(Protocol):
    """A metric's flat values in each unit, and those of a perfect prediction. Undefined is NaN."""

    def by_slice(self, *, weighted: bool) -> list[Float[Array, "units values"]]: ...

    def by_row(self) -> list[Float[Array, "units values"]]: ...


@dataclass(frozen=True)
class UnitMeans(Summary[Terms, Array]):
    """Its statistics are `(2, values)`: the weight of the defined units, and their values' sum."""

    numbering: Numbering | None  # None if each row is a unit.
    zero_if_undefined: bool
    # A unit weighs 1, or as much as its observations, or what a further input says in each row.
    weighting: Literal["equal", "rows", "given"] = "equal"

    def prepare(
        self, weights: Array, slices: Slicing, /, *inputs: Any, weighted: bool = True
    ) -> Terms:
        *ids, metric = inputs
        given = ids.pop() if self.weighting == "given" else None
        if self.numbering is None:
            values, perfect = metric.by_row()
            runs = _by_run(weights, len(values))
            shares = ratio(1.0, runs, 0)
        else:
            units = self.numbering.slices(ids, len(weights))
            runs, units = _by_run(weights, len(units.codes)), replace(units, repeat=1)
            values, perfect = map(units.spread, metric.by_slice(weighted=weighted))
            shares = units.spread(ratio(1.0, units.totals(runs), 0))
            if given is not None:
                given = repeated(given, len(runs) // len(given))
                greatest = units.spread(units.largest(jnp.where(runs > 0, given, 0)))
                given = jnp.where(given == greatest, given, jnp.nan)  # The host would have raised.
        counts = runs > 0
        if given is not None:
            shares, counts = jnp.where(counts, shares * given, 0), counts & (given != 0)
        elif self.weighting == "rows":
            shares = jnp.ones_like(shares)
        defined = ~(jnp.isnan(values) & jnp.isnan(perfect)) & counts[:, None]
        if self.zero_if_undefined:
            values = jnp.where(jnp.isnan(values) & (perfect > 0), 0, values)
        features = jnp.stack([defined, jnp.where(defined, values, 0)], axis=1, dtype=values.dtype)
        return Terms(features * shares[:, None, None], slices.of_length(len(runs)))

    def finish(self, prepared: Terms, weights: Array) -> Array:
        return prepared.sums(_by_run(weights, len(prepared.features)))

    def unweighted(self, weights: Array, slices: Slicing, /, *inputs: Any) -> Array:
        return self.finish(self.prepare(weights, slices, *inputs, weighted=False), weights)

    def for_replicates(self, prepared: Terms, units: Units) -> Kernel:
        # In an accumulator that draws groups, each position of a run has a count of its own.
        length = len(units.weights) // len(prepared.features)
        runs = units.joined(min(length, units.positions))
        features = repeated(prepared.features, len(runs.weights) // len(prepared.features))
        return features_of(runs, prepared.slices.of_length(len(features)), features)

    def basis(self, prepared: Terms, units: Units) -> Basis:
        runs = units.joined(len(units.weights) // len(prepared.features))
        shares = runs.weights[:, None] * prepared.features[:, 0]
        return Basis(replace(runs, weights=shares, weighted=True), prepared.slices)


@dataclass(frozen=True)
class MergeableUnitMeans(UnitMeans, Mergeable[Terms, Array]):
    """For units that lie within a row, and so within a batch."""


def _by_run(weights: Float[Array, "rows *columns"], runs: int) -> Float[Array, " runs"]:
    """The total weight of each of so many runs of observations, all of whose ids are the same."""
    return total(weights.reshape(runs, -1))
