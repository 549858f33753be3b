"""From a state to the metrics' values and replicates, by the formulas of a single call."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxmetrics._src.core.limits import cells, check_cells
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.slices import repeated
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.computation import ByTerm
from jaxmetrics._src.inputs.batch import Rows
from jaxmetrics._src.inputs.readers import SortKeys, reduced
from jaxmetrics._src.inputs.slicers import UnitIds
from jaxmetrics._src.intervals.expanded import Evidence
from jaxmetrics._src.sampling.samplers import numbered, outer_numbers
from jaxmetrics._src.streaming.buffer import Buffer
from jaxmetrics._src.streaming.replicates import poisson_replicates, units_of
from jaxmetrics._src.streaming.sizes import accumulated_sizes, with_fixed_size
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import State, is_foreign


def values(spec: Spec, state: State) -> list[PyTree]:
    return spec.layout.computation.values(_statistics(spec, state), _sound(spec, state))


def values_and_remainders(spec: Spec, state: State) -> tuple[list[PyTree], list[PyTree | None]]:
    computation, statistics = spec.layout.computation, _statistics(spec, state)
    remainders = [
        x.formula.remainder([statistics[i] for i in x.terms]) for x in computation.outputs
    ]
    return computation.values(statistics, _sound(spec, state)), remainders


def evidence_and_replicates(
    spec: Spec, state: State
) -> tuple[list[Evidence], Float[Array, "n_resamples 1 outputs"]]:
    """As for a `bootstrap` of one model."""
    assert state.bootstrap and spec.settings.n_resamples
    computation = spec.layout.computation
    observed = _statistics(spec, state)
    sound = _sound(spec, state)
    estimates = computation.values(observed, sound, "estimate")
    check_cells(
        "The replicates", spec.settings.n_resamples * cells(estimates), "Lower n_resamples."
    )
    drawn = jax.vmap(spec.layout.from_states)(state.bootstrap.sums)
    if state.buffer:
        drawn |= _buffered_replicates(spec, state.buffer, spec.settings.n_resamples)

    # A batch's mean says nothing of how its rows vary, so it has no honest interval.
    scalars = {x.name for x in spec.settings.examples.arguments if x.scalar}
    inputs = spec.plan.inputs.each
    read = [
        {part.name for problem in x.inputs for i in problem for part in inputs[i].source.parts}
        for x in computation.outputs
    ]
    usable = ~(state.bootstrap.spoiled | splits_a_unit(spec, state))
    sound = [x & usable & scalars.isdisjoint(own) for x, own in zip(sound, read, strict=True)]
    evidence = [
        Evidence(
            value,
            jnp.stack(
                accumulated_sizes(spec, state, place, observed, drawn, cells(value)), axis=-1
            ),
        )
        for place, value in enumerate(estimates)
    ]
    replicates = computation.flat_replicates(drawn, sound)
    by_metric = jnp.split(replicates, np.cumsum([cells(x) for x in estimates])[:-1], axis=1)
    for i, output in enumerate(computation.outputs):
        if spec.traits[i].is_sum:
            scope, estimate = computation.terms[output.terms[0]].scope, output.flat(estimates[i])
            by_metric[i] = with_fixed_size(spec, state, scope, estimate, by_metric[i])
    return jax.tree.map(lambda x: x[None], evidence), jnp.concatenate(by_metric, axis=1)[:, None]


def splits_a_unit(spec: Spec, state: State) -> Bool[Array, ""]:
    """Whether the rows of some unit of a `mean_over` were in different groups."""
    split = jnp.zeros((), bool)
    if not (state.buffer and spec.draws_groups):
        return split
    kept, inputs = state.buffer.contents, spec.plan.inputs
    for place, name in spec.layout.buffered:
        if isinstance(inputs.each[place].source, UnitIds):
            weights = dict(spec.layout.buffered_weights)[inputs.places[place].scope]
            tickets = kept[f"{weights}_ticket"].reshape(state.buffer.capacity, -1, 2)[..., 0]
            counted = reduced(kept[weights].reshape(*tickets.shape, -1) > 0, 2).ravel()
            units = repeated(
                numbered(SortKeys(kept[name]), state.buffer.taken)[0], tickets.shape[1]
            )
            groups, _ = numbered(SortKeys(tickets.reshape(-1, 1)), counted)
            split |= ~outer_numbers(units, groups, counted, state.buffer.capacity)[1]
    return split


def _statistics(spec: Spec, state: State) -> ByTerm:
    layout = spec.layout
    statistics = layout.from_states(state.sums)
    if state.buffer:
        statistics |= layout.computation.statistics(
            _buffered(spec, state.buffer), layout.buffered_terms
        )
    return statistics


def _buffered(spec: Spec, buffer: Buffer) -> Rows:
    """The rows that were kept. The inputs and weights that only sums read are not among them."""
    layout, kept = spec.layout, buffer.contents
    axes = layout.computation.scope_axes
    inputs = {i: kept[name] for i, name in layout.buffered}
    weights = {i: kept[name] for i, name in layout.buffered_weights}
    unused = jnp.zeros((buffer.capacity, *(1,) * max(axes)), working_float())
    return Rows(
        tuple(inputs.get(i) for i in range(len(spec.plan.inputs.each))),
        tuple(weights.get(i, unused) for i in range(len(axes))),
        buffer.taken,
        spec.plan.inputs.operands,
    )


def _buffered_replicates(spec: Spec, buffer: Buffer, n_resamples: int) -> ByTerm:
    layout, rows, kept = spec.layout, _buffered(spec, buffer), buffer.contents
    computation, weights = layout.computation, layout.computation.weights(rows)
    prepared = computation.prepare(rows, weights, layout.buffered_terms)
    if not spec.draws_groups:
        return poisson_replicates(
            computation, prepared, units_of(weights, buffer.capacity), kept["ticket"], n_resamples
        )
    found: ByTerm = {}
    for scope, name in layout.buffered_weights:  # Each of its observations has a ticket.
        if own := {i: x for i, x in prepared.items() if computation.terms[i].scope == scope}:
            tickets = kept[f"{name}_ticket"].reshape(-1, 2)
            units = [Units(weights[scope], None, len(tickets))] * len(weights)
            found |= poisson_replicates(computation, own, units, tickets, n_resamples)
    return found


def _sound(spec: Spec, state: State) -> list[Array]:
    """For each output."""
    void = (state.invalid | is_foreign(spec, state))[spec.slots]
    if state.buffer:
        void |= state.buffer.overflowed & jnp.array(spec.layout.needs_buffer)
    return list(jnp.unstack(~void))
