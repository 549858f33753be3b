"""The state of no rows, and the state after one more batch."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from jaxmetrics._src.core.limits import cells, check_cells
from jaxmetrics._src.core.loops import in_chunks
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.plan import ByTerm, Plan
from jaxmetrics._src.inputs.batch import Batch, Rows
from jaxmetrics._src.inputs.readers import NO_LABEL
from jaxmetrics._src.sampling import poisson
from jaxmetrics._src.sampling.base import Population
from jaxmetrics._src.streaming import devices
from jaxmetrics._src.streaming.batches import read_columns
from jaxmetrics._src.streaming.buffer import Buffer
from jaxmetrics._src.streaming.layout import StoredLayout, layout_of
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import FORMAT_VERSION, Bootstrap, State, with_findings
from jaxmetrics._src.streaming.streams import Streams, stream_of

# Float32 counts no further, so a longer batch is summed in slices.
_EXACT_ROWS = 2**24
# How many numbers the replicates that run at once may take between them.
_CELLS_AT_ONCE = 2**22


def empty(spec: Spec, key: UInt32[Array, " 2"] | None) -> State:
    layout = layout_of(spec)
    stand_ins = [argument.stand_in for argument in spec.arguments]
    rows = jax.eval_shape(Batch.rows, read_columns(layout, stand_ins, None, np.zeros(1, bool)))
    shapes = jax.eval_shape(lambda rows: _summarise(layout, rows), rows)
    kept = _kept(layout, rows, None if key is None else jnp.zeros((1, 2), jnp.uint32))
    check_cells(
        "The accumulator",
        cells(shapes) * (1 + (spec.n_resamples or 0)) + cells(kept, axis=1) * (spec.capacity or 0),
        "Lower capacity or n_resamples, or track fewer metrics.",
    )
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    # Merged once, into the form that an empty batch leaves exactly as it is.
    sums = layout.merge(zeros, zeros)
    state = State(
        format_version=jnp.int32(FORMAT_VERSION),
        signature=jnp.asarray(spec.signature),
        invalid=jnp.zeros(len(layout.needs_buffer), bool),
        negative_label=jnp.full(len(layout.needs_buffer), NO_LABEL, jnp.int32),
        has_local_rows=jnp.zeros((), bool),
        has_reduced_rows=jnp.zeros((), bool),
        sums=sums,
    )
    if spec.capacity is not None:
        state = state._replace(buffer=Buffer.empty(spec.capacity, kept))
    if key is not None:
        each = jax.tree.map(lambda x: jnp.broadcast_to(x, (spec.n_resamples, *x.shape)), sums)
        state = state._replace(bootstrap=Bootstrap(key, jnp.uint32(0), Streams.empty(), each))
    return devices.varying(spec.axes, state)


def update(spec: Spec, state: State, batch: Batch) -> State:
    layout, rows = layout_of(spec), batch.rows()
    state = devices.without_copies(spec.axes, state)
    state = with_findings(state, ~rows.valid, rows.negative_label)
    sums, buffer, bootstrap = state.sums, state.buffer, state.bootstrap
    any_rows, tickets = rows.mask.any(), None
    if bootstrap:
        stream = stream_of(bootstrap.key, devices.device_index(spec.axes))
        tickets = poisson.tickets(stream, bootstrap.next_update, rows.mask)
        bootstrap = bootstrap._replace(
            next_update=bootstrap.next_update + any_rows.astype(jnp.uint32),
            streams=bootstrap.streams.including(stream, bootstrap.next_update, any_rows),
        )
    for start in range(0, batch.length, _EXACT_ROWS):
        values, weights, drawn = jax.tree.map(
            lambda x, start=start: x[start : start + _EXACT_ROWS],
            (rows.values, rows.weights, tickets),
        )
        part = rows._replace(values=values, weights=weights)
        sums = layout.merge(sums, _summarise(layout, part))
        if bootstrap and spec.n_resamples:
            added = poisson_replicates(layout.plan, layout.summed, part, drawn, spec.n_resamples)
            merge = jax.vmap(lambda x, y: layout.merge(x, layout.to_states(y)))
            bootstrap = bootstrap._replace(sums=merge(bootstrap.sums, added))
    # Rows added outside the axis may later be copied to every device, or be given to just one.
    outside = bool(spec.axes) and not devices.is_mapped(spec.axes)
    return state._replace(
        has_local_rows=state.has_local_rows | any_rows,
        has_reduced_rows=state.has_reduced_rows | (any_rows & outside),
        sums=sums,
        buffer=buffer and buffer.append(_kept(layout, rows, tickets), rows.mask),
        bootstrap=bootstrap,
    )


def poisson_replicates(
    plan: Plan, terms: Iterable[int], rows: Rows, tickets: UInt32[Array, "rows 2"], n_resamples: int
) -> ByTerm:
    """The statistics of these terms in each replicate."""
    sampler = poisson.PoissonSampler(len(tickets))
    frame = sampler.frame(Population(rows.mask, {"tickets": tickets}))
    ready = plan.for_replicates(plan.prepare(rows, terms), Units(rows.weights, None, sampler.size))
    held = cells(ready) + sum(plan.terms[i].summary.table_size for i in ready)
    return in_chunks(
        lambda numbers: plan.replicates(ready, sampler.draw(frame, tickets[0], numbers)),
        n_resamples,
        _CELLS_AT_ONCE // held,
    )


def _summarise(layout: StoredLayout, rows: Rows) -> dict[str, Any]:
    plan = layout.plan
    return layout.to_states(plan.finish(plan.prepare(rows, layout.summed), rows.weights))


def _kept(layout: StoredLayout, rows: Rows, tickets: Array | None) -> dict[str, Any]:
    """What the buffer holds of each row."""
    kept = {name: rows.values[i] for i, name in layout.buffered.items()} | {"weight": rows.weights}
    return kept if tickets is None else kept | {"ticket": tickets}
