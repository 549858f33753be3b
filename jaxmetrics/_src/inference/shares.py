"""What each unit contributes to each of a metric's slices and columns, and the sums of that."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.limits import cells, check_cells
from jaxmetrics._src.core.numerics import along_rows, flat, ratio, scale_of, working_float
from jaxmetrics._src.core.slices import WHOLE, Slices, Slicing, Whole, repeated
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.computation import ByTerm, Computation, Output, WeightGradients
from jaxmetrics._src.inputs.readers import reduced
from jaxmetrics._src.sampling.base import Sampler, SamplingFrame
from jaxmetrics._src.summaries.base import Basis


class UnitShares(NamedTuple):
    """Turns numbers by observation into numbers by unit, and those into sums for each entry.

    Usually every slice gets a row over all the units. If no unit spans slices, one row serves them
    all, and `of_unit` says which part of it is whose. Time is then linear in the units.
    """

    sampler: Sampler
    frame: SamplingFrame
    of_unit: Slicing = WHOLE

    @property
    def counts(self) -> Float[Array, " units"]:
        return self.sampler.observed(self.frame).astype(working_float())

    def by_unit(self, basis: Basis, x: Array, *, by_column: bool) -> Float[Array, "rows units"]:
        """The weighted totals of `x`, which has the weights' shape or a column for each value.

        An observation's weight multiplies its unit's count, and it is the count that is drawn.
        """
        units, slices = basis
        if isinstance(slices, Whole):
            totals = units.totals(x)[:, None]
        else:  # A slice that is undefined must not spread its NaN through rows of no weight.
            x = jnp.where(along_rows(units.weights, x) > 0, x, 0)
            totals = (
                units.totals(x)[:, None] if self.of_unit.shape else self._by_slice(units, slices, x)
            )
        totals = flat(totals, leading=2)
        return flat(totals if by_column else totals.sum(axis=2), leading=1).T

    def influence(
        self,
        slopes: WeightGradients,
        units: Sequence[Units],
        bases: Mapping[int, Basis],
        number: Int[Array, ""],
    ) -> Float[Array, "rows units"]:
        """The derivatives by each unit's count, of the numbers that share this pass."""
        each = (
            self.by_unit(
                Basis(units[scope], bases[scope].slices), x, by_column=slopes.passes.columns > 1
            )
            for scope, x in slopes.of_pass(number).items()
        )
        return functools.reduce(operator.add, each)

    def for_each_entry(
        self, function: Callable[..., Array], *rows: Array
    ) -> Float[Array, "*k entries fields"]:
        """`function` takes one row of each, and gives `totals` with a last axis of fields."""
        signature = ",".join(["(units)"] * len(rows)) + (
            "->(slices,n)" if self.of_unit.shape else "->(n)"
        )
        found = jnp.vectorize(function, signature=signature)(*rows)
        return (
            lax.collapse(found[..., :-1, :].swapaxes(-2, -3), -3, -1)
            if self.of_unit.shape
            else found
        )

    def totals(self, *terms: Float[Array, " units"]) -> Sequence[Array]:
        return jnp.unstack(self.of_unit.totals(jnp.stack(terms).T), axis=-1)

    def in_safe_units(self, x: Float[Array, " units"]) -> Float[Array, " units"]:
        """Scaled so that its fourth powers neither overflow nor vanish, in any slice."""
        return x / self.of_unit.spread(scale_of(self.of_unit.largest(x), headroom=0))

    def stratum_totals(self, x: Float[Array, " units"]) -> Float[Array, "#units"]:
        """For each unit, the sum over those that can be drawn in its place."""
        if self.sampler.is_stratified:
            return self.sampler.stratum_totals(self.frame, x)
        return self.of_unit.spread(self.of_unit.totals(x))

    def _by_slice(self, units: Units, slices: Slices, x: Array) -> Array:
        cure = "Use fewer slices, or groups and strata that each lie within one."
        check_cells("The units of every slice", units.size * slices.size * cells(x, 1), cure)
        return units.totals_by_slice(x, slices.of_length(len(x)))[:, :-1]


def slices_of_units(basis: Basis) -> Int[Array, " units"]:
    """For units that lie within slices. One that has no weight is in the last, which is none."""
    units, slices = basis
    assert isinstance(slices, Slices)
    last, counted = slices.size - 1, reduced(units.weights.reshape(len(slices.codes), -1) > 0)
    by_row = jnp.where(counted, slices.codes, last)
    if units.of_row is None:
        return by_row
    return jnp.full(units.size, last, jnp.int32).at[units.of_row].min(by_row)


def moments_of(shares: UnitShares, influence: Float[Array, " units"]) -> Float[Array, "*slices 4"]:
    """The fields of `InfluenceMoments`, about each stratum's mean."""
    counts = shares.counts
    sizes = shares.stratum_totals(counts)
    u = jnp.where(counts > 0, influence, 0)
    u = jnp.where(counts > 0, u - ratio(shares.stratum_totals(u * counts), sizes, 0), 0)
    u = jnp.where(jnp.isfinite(u), u, 0) if shares.of_unit.shape else u
    u, counts, dependence = shares.sampler.independent(shares.frame, shares.in_safe_units(u))

    squares, sizes = u * u * counts, shares.stratum_totals(counts)
    df = jnp.maximum(sizes - 1, 1)
    unbiased = squares * (sizes / df)
    data_warning = unbiased * (shares.stratum_totals(unbiased) / df)
    second, third, fourth, variance, its_variance = shares.totals(
        squares, squares * u, squares * u * u, unbiased, data_warning
    )
    above = jnp.stack([third, fourth, variance * dependence, variance**2], axis=-1)
    found = above / jnp.stack([6 * second**1.5, second**2, second, its_variance], axis=-1)
    return jnp.where(jnp.isfinite(found), found, 0)


def bases_of(
    computation: Computation, output: Output, prepared: ByTerm, units: Sequence[Units]
) -> dict[int, Basis]:
    """One for each scope of a metric. If the metric joins its slices again, so does the basis."""
    bases: dict[int, Basis] = {}
    size = math.prod(output.formula.slice_shape)
    for place in (output.terms[i] for i in output.formula.bases):
        summary, scope, *_ = computation.terms[place]
        basis = summary.basis(prepared[place], units[scope])
        if not (output.formula.slice_shape and isinstance(slices := basis.slices, Slices)):
            bases.setdefault(scope, basis._replace(slices=WHOLE))
            continue
        # The slices that it joins vary fastest, and the last code still stands for no slice.
        slices = Slices(slices.codes // ((slices.size - 1) // size), size + 1, slices.repeat)
        if (first := bases.get(scope)) and isinstance(first.slices, Slices):
            basis, slices = first, _covering(first.slices, slices)
        bases[scope] = basis._replace(slices=slices)
    return bases


def _covering(first: Slices, second: Slices) -> Slices:
    """The first, with the rows that only the second puts in a slice."""
    codes = repeated(second.codes, max(len(first.codes) // len(second.codes), 1))
    codes = codes.reshape(len(first.codes), -1).min(axis=1)
    return replace(first, codes=jnp.minimum(first.codes, codes))
