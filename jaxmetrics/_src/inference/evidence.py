"""What an interval needs to know of the data besides the replicates: a few numbers an entry."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmetrics._src.core.numerics import flat, namespace, ratio, safe_scale, working_float
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.plan import ByTerm, Plan
from jaxmetrics._src.sampling.base import Frame, Sampler


class Size(NamedTuple):
    """How much data each entry rests on."""

    n_units: Any  # The independent rows, groups or blocks that have any weight.
    effective: Any  # Kish's count of them, which is lower if their weights differ.
    observations: Any  # The rows, or the positions in them, that have any weight.
    trials: Any  # The metric's trials among those, over the `part`. NaN if it declares none.
    part: Any  # Of the metric's range, which they decide.


class Shape(NamedTuple):
    """How each entry's variance is spread over the units, from their influences u."""

    acceleration: Any  # sum(u**3) / (6 sum(u**2)**1.5), as BCa has it.
    concentration: Any  # sum(u**4) / sum(u**2)**2, which is the kurtosis over the units.
    widening: Any  # By how much the replicates' variance falls short of the true one.
    df: Any  # Satterthwaite's degrees of freedom over the strata.


class Evidence(NamedTuple):
    """Of one metric, as compiled code leaves it."""

    size: Any  # The first fields of `Size`, as `(models, columns or 1, 3)`.
    trials: Any  # What `Trials.formula` gives, as `(models, outputs or 1, 2)`.
    # `(models and then pairs, outputs, 4)`. It takes the rows, and a metric that has a derivative.
    shape: Any = None

    def unpacked(self, outputs: int, pairs: int) -> tuple[Size, Shape]:
        """With every field as a table by outputs."""
        xp = namespace(self.size)
        size = xp.moveaxis(xp.repeat(self.size, outputs // self.size.shape[1], axis=1), -1, 0)
        unknown = xp.zeros((len(self.size) + pairs, outputs, len(Shape._fields)), size.dtype)
        shape = xp.moveaxis(unknown if self.shape is None else self.shape, -1, 0)
        share, part = xp.moveaxis(xp.repeat(self.trials, outputs // self.trials.shape[1], 1), -1, 0)
        return Size._make([*size, share * size[2] / part, part]), Shape(*shape)


def size_of(
    sampler: Sampler, frame: Frame, units: Units, by_column: bool
) -> Float[Array, "columns 3"]:
    counts = sampler.observed(frame).astype(units.weights.dtype)[:, None]
    if sampler.unit == "rows" and not units.weighted and units.positions == 1:
        return jnp.full((1, 3), total(counts[:, 0]))
    weights = flat(units.weights, leading=1)
    counted = units.counts(sampler.observed(frame)).astype(weights.dtype)[:, None]
    observations = total(jnp.where(weights > 0, counted, 0).T)
    shares = units.totals(jnp.ones_like(weights))
    if not by_column:
        shares, observations = shares.sum(axis=1, keepdims=True), observations.mean(keepdims=True)
    shares = jnp.where(counts > 0, shares, 0)
    shares /= safe_scale(shares, headroom=0)[None]
    powers = jnp.stack([(shares > 0).astype(shares.dtype), shares, shares**2]) * counts[None]
    present, first, second = total(powers.swapaxes(1, 2))
    found = present / sampler.run_length, ratio(first**2, second * sampler.run_length, 0)
    # The division may be inexact, and only a whole row more begins another run.
    whole = jnp.ceil(found[0] - 0.5 / sampler.run_length)
    return jnp.stack([whole, found[1], observations], axis=1)


def trials_of(plan: Plan, statistics: ByTerm) -> list[Float[Array, "_outputs 2"]]:
    return [
        plan.value(i, statistics, "trials").reshape(-1, 2)
        if "trials" in dict(formula.stages)
        else jnp.full((1, 2), jnp.nan, working_float())
        for i, formula in enumerate(plan.formulas)
    ]


def shape_of(
    sampler: Sampler, frame: Frame, influence: Float[Array, " units"]
) -> Float[Array, " 4"]:
    """The fields of `Shape`, about each stratum's mean. They are 0 where they are not known."""
    counts = sampler.observed(frame).astype(influence.dtype)
    u = jnp.where(counts > 0, influence, 0)
    u -= ratio(sampler.stratum_totals(frame, u * counts), sampler.stratum_totals(frame, counts), 0)
    u = jnp.where(counts > 0, u, 0)
    u, counts, dependence = sampler.independent(frame, u / safe_scale(u, headroom=0))

    squares = u * u * counts
    sizes = sampler.stratum_totals(frame, counts)
    df = jnp.maximum(sizes - 1, 1)
    unbiased = squares * (sizes / df)
    doubt = unbiased * (sampler.stratum_totals(frame, unbiased) / df)
    terms = jnp.stack([squares, squares * u, squares * u * u, unbiased, doubt])
    second, third, fourth, variance, its_variance = total(terms)
    above = jnp.stack([third, fourth, variance * dependence, variance**2])
    found = above / jnp.stack([6 * second**1.5, second**2, second, its_variance])
    return jnp.where(jnp.isfinite(found), found, 0)
