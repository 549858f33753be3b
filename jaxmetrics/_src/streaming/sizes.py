"""How much data an accumulated metric rests on, told from its total weight and that of replicates.

The variance of the Poisson replicates of a total is the sum of the squares of its units' terms, and
their third moment the sum of the cubes. So the counts in `Sizes` are known without the units.
"""

import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.engine.computation import ByTerm
from jaxmetrics._src.engine.recipes import Formula, TrialWeights
from jaxmetrics._src.inference.evidence import Counted, for_each_output, sizes_of
from jaxmetrics._src.intervals.expanded import Sizes
from jaxmetrics._src.streaming.groups import EXACT_GROUPS
from jaxmetrics._src.streaming.layout import ROWS
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import GroupDraws, State
from jaxmetrics._src.summaries.wrappers import Sliced, UnitMeans


class _Kish(NamedTuple):
    units: Array
    carrying: Array  # As in `Sizes`.
    all_weigh_one: Array  # As far as the replicates show.

    @classmethod
    def of(cls, weight: Array, drawn: Array) -> Self:
        """`drawn` has a first axis of replicates."""
        errors = ratio(drawn, weight[None], 1) - 1
        count = ratio(1.0, jnp.nanmean(errors**2, axis=0), 0)
        # Less two of its standard errors, or few replicates would show heavy units by chance.
        skew = jnp.nanmean(errors**3, axis=0) * count**1.5 - 2 * math.sqrt(6 / len(drawn))
        carrying = jnp.minimum(ratio(1.0, jnp.maximum(skew, 0) ** 2, jnp.inf), count)
        is_whole = weight % 1 == 0
        return cls(count, carrying, is_whole & (jnp.abs(count - weight) <= _noise(drawn) * weight))


def _noise(drawn: Array) -> float:
    """Five standard errors of the variance of so many replicates, as a share of it."""
    return 5 * math.sqrt(3 / len(drawn))


def accumulated_sizes(
    spec: Spec, state: State, place: int, observed: ByTerm, drawn: ByTerm, outputs: int
) -> Sizes:
    """Of one of the computation's outputs. Other metrics beside it have no say."""
    computation = spec.layout.computation
    formula, terms, _ = computation.outputs[place]
    each = [_counted(spec, state, formula, terms[i], observed, drawn) for i in formula.bases]
    counts, exact = jax.tree.map(lambda *x: functools.reduce(jnp.minimum, x), *each)
    trials = formula.trials([observed[i] for i in terms])
    estimated = for_each_output((~exact).astype(counts.n_units.dtype), outputs)
    sizes = sizes_of(counts, trials, outputs)._replace(estimated=estimated)
    declared = spec.traits[place].trials
    if not (trials and declared and declared.only_rows):
        return sizes

    in_replicates = jax.vmap(formula.trials)([drawn[i] for i in terms])
    assert in_replicates
    has_positions = computation.scope_axes[computation.terms[terms[0]].scope] > 1
    return _of_trials_alone(sizes, trials, in_replicates, spec.draws_groups, has_positions)


def _of_trials_alone(
    sizes: Sizes, trials: TrialWeights, drawn: TrialWeights, grouped: bool, has_positions: bool
) -> Sizes:
    """Recall ignores the negatives, so a heavy row or group of them must not lower its count."""
    by_output = functools.partial(for_each_output, outputs=len(sizes.trials))
    weight = trials.share * trials.weight
    units, carrying = map(by_output, _Kish.of(weight, drawn.share * drawn.weight)[:2])
    observations = by_output(weight) if grouped or has_positions else units
    unweighted = by_output(trials.weight) == sizes.observations
    recounted = sizes._replace(
        n_units=sizes.n_units if grouped else jnp.maximum(sizes.n_units, jnp.floor(units)),
        effective=units,
        carrying=carrying,
        observations=jnp.maximum(observations, units),
        independent=jnp.zeros_like(units),
        trials=jnp.where(unweighted, observations, units) / sizes.part,
    )
    # Unweighted rows are counted exactly, which is better than any estimate.
    is_exact = unweighted & (sizes.effective == sizes.observations)
    return jax.tree.map(lambda x, y: jnp.where(is_exact, x, y), sizes, recounted)


def _counted(
    spec: Spec, state: State, formula: Formula, place: int, observed: ByTerm, drawn: ByTerm
) -> tuple[Counted, Array]:
    """The counts, and whether that of the units is exact.

    The term at `place` is a total weight, or the number of a `mean_over`'s units.
    """
    computation = spec.layout.computation
    summary, scope, *_ = computation.terms[place]
    sliced = isinstance(summary, Sliced)
    summary = summary.inner if isinstance(summary, Sliced) else summary
    of_units = isinstance(summary, UnitMeans)

    def weight_of(statistics: Array) -> Array:
        weight = statistics[..., 0, :] if of_units else statistics
        if formula.counts_by_value and of_units:
            return weight
        weight = weight.mean(axis=-1) if of_units else weight
        return weight.reshape(*formula.slice_shape, -1).sum(axis=-1)  # Of any that it joins.

    weight = weight_of(observed[place])
    if isinstance(summary, UnitMeans) and summary.weighting == "equal":
        weight = jnp.round(weight)  # Shares of units add up to a whole number but for rounding.
    kish = _Kish.of(weight, jax.vmap(weight_of)(drawn[place]))
    has_positions = computation.scope_axes[scope] > 1 and not of_units
    n_units, effective, plain = jnp.round(kish.units), kish.units, kish.all_weigh_one
    exact = plain
    observations = (
        jnp.maximum(weight, effective) if has_positions or spec.draws_groups else effective
    )

    if has_positions or spec.draws_groups:  # The state has counted the units, which caps all else.
        rows, known = state.sums[ROWS].rounded, _known_units(state)
        # The count of many groups is itself an estimate.
        plain &= weight <= known * jnp.where(spec.draws_groups & (known >= EXACT_GROUPS), 1.1, 1)
        n_units = jnp.minimum(n_units, known) if sliced or of_units else known
        is_counted = jnp.logical_or(not spec.draws_groups, known < EXACT_GROUPS)
        exact = plain if sliced or of_units else plain | is_counted
        effective = jnp.minimum(effective, known)
        observations = observations if has_positions else jnp.minimum(observations, rows)
    # If every unit weighs one, the total weight is their exact number.
    found = (jnp.where(plain, weight, x) for x in (n_units, effective, kish.carrying, observations))
    return Counted._make([*found, jnp.ones_like(weight)]), exact


def with_fixed_size(
    spec: Spec, state: State, scope: int, estimate: Array, replicates: Array
) -> Float[Array, "n_resamples outputs"]:
    """The replicates of a sum, without the variance that comes of drawing a random number of units.

    Of n units with terms t, Poisson replicates have the variance sum(t**2), where a sample of fixed
    size has that less sum(t)**2 / n. No state holds a replicate's number of units, but it holds its
    total weight. If all units weigh the same, that is as good. Otherwise the excess is taken from
    the part of the replicates that moves with the weight, as far as Kish's count surely allows.
    """
    assert state.bootstrap
    name = dict(spec.layout.summed)[scope]
    weight, drawn = state.sums[name].rounded, state.bootstrap.sums[name].rounded
    kish, errors = _Kish.of(weight, drawn), (ratio(drawn, weight, 1) - 1)[:, None]
    units = (
        _known_units(state)
        if ROWS in state.sums
        else jnp.where(kish.all_weigh_one, weight, jnp.inf)
    )
    size = jnp.maximum(jnp.round(weight / units), 1)
    alike = jnp.all(drawn % size == 0) & (abs(kish.units * size - weight) <= _noise(drawn) * weight)
    alike &= abs(units * size - weight) <= jnp.where(
        units < EXACT_GROUPS, 0, 0.1 * spec.draws_groups * weight
    )

    moved = errors - errors.mean()
    slope = ratio(jnp.nansum(moved * (replicates - estimate), axis=0), jnp.sum(moved**2), 0)
    excess = estimate**2 * jnp.maximum(jnp.minimum(kish.units / units, 1) - _noise(drawn) / 2, 0)
    kept = jnp.sign(slope) * jnp.sqrt(jnp.maximum(slope**2 - excess, 0))
    return jnp.where(alike, ratio(replicates, 1 + errors), replicates - (slope - kept) * errors)


def _known_units(state: State) -> Float[Array, ""]:
    draws = state.bootstrap
    return draws.groups.n_groups if isinstance(draws, GroupDraws) else state.sums[ROWS].rounded
