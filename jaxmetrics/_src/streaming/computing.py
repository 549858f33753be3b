"""From a state to the metrics' values and replicates, by the formulas of a single call."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmetrics._src.core.limits import cells, check_cells
from jaxmetrics._src.core.numerics import flat
from jaxmetrics._src.inputs.batch import Rows
from jaxmetrics._src.streaming.buffer import Buffer
from jaxmetrics._src.streaming.layout import StoredLayout, layout_of
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import State, is_foreign
from jaxmetrics._src.streaming.updating import poisson_replicates


def values(spec: Spec, state: State, *, resampled: bool = False) -> list[Any]:
    layout = layout_of(spec)
    statistics = layout.from_states(state.sums)
    if state.buffer:
        rows, terms = _buffered(layout, state.buffer)
        statistics |= layout.plan.finish(layout.plan.prepare(rows, terms), rows.weights)
    return layout.plan.values(statistics, _sound(spec, state), resampled=resampled)


def estimates_and_replicates(
    spec: Spec, state: State
) -> tuple[list[Any], Float[Array, "n_resamples 1 outputs"]]:
    """As for a `bootstrap` of one model."""
    assert state.bootstrap and spec.n_resamples
    layout, estimates = layout_of(spec), values(spec, state, resampled=True)
    check_cells("The replicates", spec.n_resamples * cells(estimates), "Lower n_resamples.")
    statistics = jax.vmap(layout.from_states)(state.bootstrap.sums)
    if state.buffer:
        rows, terms = _buffered(layout, state.buffer)
        tickets = state.buffer.contents["ticket"]
        statistics |= poisson_replicates(layout.plan, terms, rows, tickets, spec.n_resamples)
    sound = _sound(spec, state) & ~state.bootstrap.streams.repeated
    drawn = jax.vmap(lambda x: flat(layout.plan.values(x, sound, resampled=True)))(statistics)
    return jax.tree.map(lambda x: x[None], estimates), drawn[:, None]


def _buffered(layout: StoredLayout, buffer: Buffer) -> tuple[Rows, list[int]]:
    """The rows that were kept, and the terms that read them."""
    kept = buffer.contents
    inputs = tuple(kept.get(layout.buffered.get(i, "")) for i in range(len(layout.inputs)))
    terms = [i for i in range(len(layout.plan.terms)) if i not in layout.summed]
    return Rows(inputs, kept["weight"], kept["weight"] > 0), terms


def _sound(spec: Spec, state: State) -> Bool[Array, " metrics"]:
    void = state.invalid | is_foreign(spec, state)
    if state.buffer:
        void |= state.buffer.overflowed & jnp.array(layout_of(spec).needs_buffer)
    return ~void
