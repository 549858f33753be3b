"""How much data an accumulated metric rests on, told from its total weight and that of replicates.

The variance of the Poisson replicates of a total is the sum of the squares of its units' terms. So
Kish's effective number of units is known without the units.
"""

import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.engine.computation import ByTerm
from jaxmetrics._src.engine.formulas import Formula, TrialWeights
from jaxmetrics._src.inference.sizes import Counted, for_each_output, sizes_of
from jaxmetrics._src.intervals.evidence import Sizes
from jaxmetrics._src.streaming.groups import EXACT_GROUPS
from jaxmetrics._src.streaming.layout import ROWS
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import GroupDraws, State
from jaxmetrics._src.summaries.sliced import Sliced
from jaxmetrics._src.summaries.unit_means import UnitMeans


class _Kish(NamedTuple):
    units: Array
    all_weigh_one: Array  # As far as the replicates show.

    @classmethod
    def of(cls, weight: Array, drawn: Array) -> Self:
        """`drawn` has a first axis of replicates."""
        count = ratio(1.0, jnp.nanmean((ratio(drawn, weight[None], 1) - 1) ** 2, axis=0), 0)
        noise = 5 * math.sqrt(3 / len(drawn))  # Standard errors of that variance, with room.
        return cls(count, (weight % 1 == 0) & (jnp.abs(count - weight) <= noise * weight))


def accumulated_sizes(
    spec: Spec, state: State, place: int, observed: ByTerm, drawn: ByTerm, outputs: int
) -> Sizes:
    """Of one of the computation's outputs. Other metrics beside it have no say."""
    computation = spec.layout.computation
    formula, terms, _ = computation.outputs[place]
    each = [_counted(spec, state, formula, terms[i], observed, drawn) for i in formula.bases]
    counts = jax.tree.map(lambda *x: functools.reduce(jnp.minimum, x), *each)
    trials = formula.trials([observed[i] for i in terms])
    sizes = sizes_of(counts, trials, outputs)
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
    units = by_output(_Kish.of(weight, drawn.share * drawn.weight).units)
    observations = by_output(weight) if grouped or has_positions else units
    unweighted = by_output(trials.weight) == sizes.observations
    recounted = sizes._replace(
        n_units=sizes.n_units if grouped else jnp.maximum(sizes.n_units, jnp.floor(units)),
        effective=units,
        # More observations than units tell the interval that the trials may not be independent.
        observations=jnp.maximum(observations, units) * 1.01,
        trials=jnp.where(unweighted, observations, units) / sizes.part,
    )
    # Unweighted rows are counted exactly, which is better than any estimate.
    is_exact = unweighted & (sizes.effective == sizes.observations)
    return jax.tree.map(lambda x, y: jnp.where(is_exact, x, y), sizes, recounted)


def _counted(
    spec: Spec, state: State, formula: Formula, place: int, observed: ByTerm, drawn: ByTerm
) -> Counted:
    """From the term at `place`, which is a total weight, or the number of a `mean_over`'s units."""
    computation = spec.layout.computation
    summary, scope, *_ = computation.terms[place]
    sliced = isinstance(summary, Sliced)
    of_units = isinstance(summary.inner if isinstance(summary, Sliced) else summary, UnitMeans)

    def weight_of(statistics: Array) -> Array:
        weight = statistics[..., 0, :] if of_units else statistics
        if formula.counts_by_value and of_units:
            return weight
        weight = weight.mean(axis=-1) if of_units else weight
        return weight.reshape(*formula.slice_shape, -1).sum(axis=-1)  # Of any that it joins.

    weight = weight_of(observed[place])
    # Shares of units add up to a whole number only to within their rounding.
    weight = jnp.round(weight) if of_units else weight
    kish = _Kish.of(weight, jax.vmap(weight_of)(drawn[place]))
    has_positions = computation.scope_axes[scope] > 1 and not of_units
    n_units, effective, plain = jnp.round(kish.units), kish.units, kish.all_weigh_one
    observations = (
        jnp.maximum(weight, effective) if has_positions or spec.draws_groups else effective
    )

    if has_positions or spec.draws_groups:  # The state has counted the units, which caps all else.
        rows = state.sums[ROWS].rounded
        known = state.bootstrap.groups.n_groups if isinstance(state.bootstrap, GroupDraws) else rows
        # The count of many groups is itself an estimate.
        plain &= weight <= known * jnp.where(spec.draws_groups & (known >= EXACT_GROUPS), 1.1, 1)
        n_units = jnp.minimum(n_units, known) if sliced or of_units else known
        effective = jnp.minimum(effective, known)
        observations = observations if has_positions else jnp.minimum(observations, rows)
    # If every unit weighs one, the total weight is their exact number.
    found = (jnp.where(plain, weight, x) for x in (n_units, effective, observations))
    return Counted._make([*found, jnp.ones_like(weight)])
