"""How many units, observations and trials each of a metric's numbers rests on."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import cells
from jaxmetrics._src.core.loops import in_chunks
from jaxmetrics._src.core.numerics import ratio, safe_scale
from jaxmetrics._src.core.slices import repeated
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.computation import WeightGradients
from jaxmetrics._src.engine.recipes import TrialWeights
from jaxmetrics._src.inference.shares import UnitShares
from jaxmetrics._src.intervals.evidence import Sizes
from jaxmetrics._src.sampling.base import Sampler
from jaxmetrics._src.summaries.base import Basis

# Rounding leaves a derivative this large where it should be 0.
_NOISE = 1e-4


class Counted(NamedTuple):
    """Each field has an entry for each slice and column, or one for all."""

    n_units: Array
    effective: Array
    carrying: Array
    observations: Array
    varying: Array


def is_plain(sampler: Sampler, units: Units) -> bool:
    """Whether every unit is one observation of weight 1."""
    return sampler.unit == "rows" and not units.weighted and units.positions == 1


def counted(shares: UnitShares, basis: Basis, by_column: bool) -> Counted:
    sampler, units, counts = shares.sampler, basis.units, shares.counts
    if is_plain(sampler, units) and not (sampler.is_stratified or basis.slices.shape):
        rows = total(counts)[None]
        return Counted(rows, rows, rows, rows, jnp.ones_like(rows))
    ones = jnp.ones_like(units.weights)
    weights = shares.by_unit(basis, ones, by_column=by_column)
    present = basis._replace(units=replace(units, weights=(units.weights > 0).astype(ones.dtype)))
    observations = shares.by_unit(present, ones, by_column=by_column)
    if not by_column:
        observations /= cells(units.weights, axis=1)

    def of_row(weights: Array, observations: Array) -> Array:
        weights = shares.in_safe_units(jnp.where(counts > 0, weights, 0))
        present = jnp.where(weights > 0, counts, 0)
        varying = (
            jnp.where(shares.stratum_totals(counts) > 1, present, 0)
            if sampler.is_stratified
            else present
        )
        powers = (weights**power * counts for power in (1, 2, 3))
        n, seen, free, *sums = shares.totals(present, observations * counts, varying, *powers)
        # The division may be inexact, and only a whole row more begins another block.
        whole = jnp.ceil((n - 0.5) / sampler.run_length)
        weighted_counts = _effective_and_carrying(sampler, *sums)
        return jnp.stack([jnp.abs(whole), *weighted_counts, seen, ratio(free, n, 1)], axis=-1)

    return Counted(*shares.for_each_entry(of_row, weights, observations).T)


def _effective_and_carrying(
    sampler: Sampler, first: Array, second: Array, third: Array
) -> tuple[Array, Array]:
    """As in `Sizes`, from the sums of the first three powers of the units' weights."""
    effective, carrying = ratio(first**2, second, 0), second * ratio(second, third, 0) ** 2
    return effective / sampler.run_length, carrying / sampler.run_length


def counted_trials(
    shares: UnitShares, basis: Basis, slopes: WeightGradients
) -> Float[Array, "4 outputs"]:
    """`Sizes.effective`, `carrying`, `observations` and `trials`, where other rows are ignored.

    `slopes` are those of the trials' total weight, which say how much of a trial each row is.
    """
    units, by_column = basis.units, slopes.passes.columns > 1
    scaled = units.weights / safe_scale(units.weights.ravel(), headroom=0)

    def of_row(first: Array, second: Array, seen: Array) -> Array:
        by_observation, seen, *sums = shares.totals(second, seen, first, first**2, first**3)
        trials = ratio(sums[0] ** 2, by_observation, 0)
        return jnp.stack([*_effective_and_carrying(shares.sampler, *sums), seen, trials], axis=-1)

    def of_pass(number: Array) -> Array:
        (trial,) = slopes.of_pass(number).values()
        trial = jnp.where(trial > _NOISE, trial, 0)
        rows = (
            shares.by_unit(
                basis._replace(units=replace(units, weights=x)), trial, by_column=by_column
            )
            for x in (scaled, scaled**2, (scaled > 0).astype(scaled.dtype))
        )
        return shares.for_each_entry(of_row, *rows)

    at_once = backends.budget().chunk // (len(scaled) * slopes.passes.columns)
    by_pass = in_chunks(jax.vmap(of_pass), slopes.passes.each, at_once)
    return by_pass.transpose(2, 1, 0).reshape(4, -1)


def for_each_output(x: Float[Array, "*k"], outputs: int) -> Float[Array, " outputs"]:
    """From one number for each slice or column, or one for all."""
    return repeated(x.ravel(), outputs // x.size)


def sizes_of(counts: Counted, trials: TrialWeights | None, outputs: int) -> Sizes:
    n_units, effective, carrying, observations, varying = (
        for_each_output(x, outputs) for x in counts
    )
    share = part = jnp.full_like(n_units, jnp.nan)
    if trials is not None:
        share, part, rare = (for_each_output(x, outputs) for x in trials[:3])
        # Resamples of P rows show (P - 1) / P of their variance, and an average that loses the
        # class moves too. Together that is about P / (P + 1).
        shown = jnp.nan_to_num(1 - 1 / (rare * observations + 1), nan=1)
        varying = jnp.where(part < 1, varying * shown, varying)
    return Sizes(
        n_units,
        effective,
        carrying,
        observations,
        share * observations / part,
        part,
        varying,
        independent=are_independent(effective, observations),
        estimated=jnp.zeros_like(n_units),
    )


def are_independent(effective: Array, observations: Array) -> Array:
    """Kish's count is that of the observations, but for rounding, only if they are all alike."""
    return (effective > 0.999 * observations).astype(effective.dtype)
