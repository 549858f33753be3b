"""From a state to the metrics' values and replicates, by the formulas of a single call."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmetrics._src.core.limits import cells, check_cells
from jaxmetrics._src.core.numerics import flat, ratio, working_float
from jaxmetrics._src.engine.plan import ByTerm
from jaxmetrics._src.inference.evidence import Evidence, trials_of
from jaxmetrics._src.inputs.batch import Rows
from jaxmetrics._src.streaming.buffer import Buffer
from jaxmetrics._src.streaming.layout import ROWS, StoredLayout, layout_of
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import State, is_foreign
from jaxmetrics._src.streaming.updating import poisson_replicates


def values(spec: Spec, state: State) -> list[Any]:
    return layout_of(spec).plan.values(_statistics(spec, state), jnp.unstack(_sound(spec, state)))


def _statistics(spec: Spec, state: State) -> ByTerm:
    layout = layout_of(spec)
    statistics = layout.from_states(state.sums)
    if state.buffer:
        rows, terms = _buffered(layout, state.buffer)
        statistics |= layout.plan.statistics(rows, terms)
    return statistics


def estimates_and_replicates(
    spec: Spec, state: State
) -> tuple[list[Any], list[Evidence], Float[Array, "n_resamples 1 outputs"]]:
    """As for a `bootstrap` of one model."""
    assert state.bootstrap and spec.n_resamples
    layout, observed = layout_of(spec), _statistics(spec, state)
    estimates = layout.plan.values(observed, jnp.unstack(_sound(spec, state)), "estimate")
    check_cells("The replicates", spec.n_resamples * cells(estimates), "Lower n_resamples.")
    statistics = jax.vmap(layout.from_states)(state.bootstrap.sums)
    if state.buffer:
        rows, terms = _buffered(layout, state.buffer)
        tickets = state.buffer.contents["ticket"]
        statistics |= poisson_replicates(layout.plan, terms, rows, tickets, spec.n_resamples)
    # A batch's mean says nothing of how its rows vary, so it has no honest interval.
    scalars = {x.name for x in spec.arguments if x.scalar}
    by_row = [not any(x.column.name in scalars for x in recipe.inputs) for recipe in layout.recipes]
    sound = jnp.unstack(_sound(spec, state) & ~state.bootstrap.streams.repeated & jnp.array(by_row))
    drawn = jax.vmap(lambda x: flat(layout.plan.values(x, sound, "replicate")))(statistics)

    plan, count = layout.plan, unit_count(spec, state)
    sizes = [_size(count, observed[i], statistics[i], x) for i, x in enumerate(plan.scope_axes)]
    evidence = [
        Evidence(jnp.stack([sizes[plan.terms[i].scope] for i in x.terms]).min(axis=0)[None], trials)
        for x, trials in zip(plan.formulas, trials_of(plan, observed), strict=True)
    ]
    return *jax.tree.map(lambda x: x[None], (estimates, evidence)), drawn[:, None]


def _size(
    rows: Float[Array, ""], weight: Float[Array, ""], drawn: Float[Array, " n_resamples"], axes: int
) -> Float[Array, " 3"]:
    """`Evidence.size` of a scope, which has only its total weight and that of each replicate."""
    effective, unweighted = _effective_count(weight, drawn)
    observations = rows if axes == 1 else jnp.maximum(weight, rows)
    otherwise = jnp.stack([rows, jnp.minimum(effective, rows), observations])
    return jnp.where(unweighted & (weight <= rows), weight, otherwise)


def _effective_count(
    weight: Float[Array, ""], drawn: Float[Array, " n_resamples"]
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """Kish's number of rows, and whether it shows that they all weigh 1.

    The variance of the Poisson replicates of a total is the sum of its terms' squares.
    """
    effective = ratio(1.0, jnp.mean((ratio(drawn, weight, 1) - 1) ** 2), 0)
    noise = 5 * math.sqrt(3 / len(drawn))  # Standard errors of that variance, with room.
    return effective, (weight % 1 == 0) & (jnp.abs(effective - weight) <= noise * weight)


def _buffered(layout: StoredLayout, buffer: Buffer) -> tuple[Rows, list[int]]:
    """The rows that were kept, and the terms that read them."""
    kept = buffer.contents
    inputs = tuple(kept.get(layout.buffered.get(i, "")) for i in range(len(layout.inputs)))
    terms = [i for i in range(len(layout.plan.terms)) if i not in layout.summed]
    unused = jnp.zeros((buffer.capacity, *(1,) * max(layout.plan.scope_axes)), working_float())
    scopes = range(len(layout.plan.scope_axes))
    weights = tuple(kept.get(layout.buffered_weights.get(i, ""), unused) for i in scopes)
    return Rows(inputs, weights, buffer.taken, operands=layout.operands), terms


def unit_count(spec: Spec, state: State) -> Float[Array, ""]:
    """The number of rows so far. The first format has only their weight, if it has no buffer.

    That is their number if they all weigh 1. Otherwise Kish's effective number stands in.
    """
    assert state.bootstrap and spec.n_resamples
    if ROWS in state.sums:
        return state.sums[ROWS].rounded
    weight = state.sums["weight"].rounded
    effective, unweighted = _effective_count(weight, state.bootstrap.sums["weight"].rounded)
    count = jnp.where(unweighted, weight, jnp.round(effective))
    if state.buffer:
        return jnp.where(state.buffer.overflowed, count, state.buffer.filled.astype(count.dtype))
    return count


def _sound(spec: Spec, state: State) -> Bool[Array, " metrics"]:
    void = state.invalid | is_foreign(spec, state)
    if state.buffer:
        void |= state.buffer.overflowed & jnp.array(layout_of(spec).needs_buffer)
    return ~void
