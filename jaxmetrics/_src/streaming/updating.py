"""The state of no rows, and the state after one more batch."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, UInt32

from jaxmetrics._src.core.limits import cells, check_cells
from jaxmetrics._src.core.loops import in_chunks
from jaxmetrics._src.core.numerics import DoubleFloat, working_float
from jaxmetrics._src.engine.plan import ByTerm, Plan
from jaxmetrics._src.inputs.batch import Batch, Rows
from jaxmetrics._src.inputs.columns import Column, is_text
from jaxmetrics._src.inputs.readers import NO_LABEL
from jaxmetrics._src.sampling import poisson
from jaxmetrics._src.sampling.base import Population
from jaxmetrics._src.streaming import devices
from jaxmetrics._src.streaming.batches import read_columns
from jaxmetrics._src.streaming.buffer import Buffer
from jaxmetrics._src.streaming.layout import ROWS, StoredLayout, layout_of, signature
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import FORMAT_VERSION, Bootstrap, State, with_findings
from jaxmetrics._src.streaming.streams import Streams, stream_of

# Float32 counts no further, so a longer batch is summed in slices.
_EXACT_ROWS = 2**24
# How many numbers the replicates that run at once may take between them.
_CELLS_AT_ONCE = 2**22


@functools.lru_cache(maxsize=128)
def stored_shapes(spec: Spec) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of the sums, and of what the buffer keeps of one row."""
    layout = layout_of(spec)

    def of_one_row() -> tuple[dict[str, Any], dict[str, Any]]:
        columns = [
            x if is_text(x.values) else replace(x, values=jnp.zeros(x.shape, x.values.dtype))
            for x in (argument.stand_in for argument in spec.arguments)
        ]
        rows = read_columns(spec, columns, None, Column("mask", jnp.zeros(1, bool))).rows()
        tickets = None if spec.n_resamples is None else jnp.zeros((1, 2), jnp.uint32)
        return _summarise(spec, rows), _kept(layout, rows, tickets)

    shapes = jax.eval_shape(of_one_row)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)


def state_size(spec: Spec) -> int:
    sums, kept = stored_shapes(spec)
    return cells(sums) * (1 + (spec.n_resamples or 0)) + cells(kept) * (spec.capacity or 0)


def empty(spec: Spec, key: UInt32[Array, " 2"] | None) -> State:
    layout, (shapes, kept) = layout_of(spec), stored_shapes(spec)
    cure = "Lower capacity or n_resamples, or track fewer metrics."
    check_cells("The accumulator", state_size(spec), cure)
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    # Merged once, into the form that an empty batch leaves exactly as it is.
    sums = layout.merge(zeros, zeros)
    state = State(
        format_version=jnp.int32(FORMAT_VERSION),
        signature=jnp.asarray(signature(spec)),
        invalid=jnp.zeros(len(layout.needs_buffer), bool),
        negative_label=jnp.full(len(layout.needs_buffer), NO_LABEL, jnp.int32),
        has_local_rows=jnp.zeros((), bool),
        has_reduced_rows=jnp.zeros((), bool),
        sums=sums,
    )
    if spec.capacity is not None:
        state = state._replace(buffer=Buffer.empty(spec.capacity, kept))
    if key is not None:
        each = {name: sums[name] for name in layout.summed.values()}
        each = jax.tree.map(lambda x: jnp.broadcast_to(x, (spec.n_resamples, *x.shape)), each)
        state = state._replace(bootstrap=Bootstrap(key, jnp.uint32(0), Streams.empty(), each))
    return devices.varying(spec.axes, state)


def update(spec: Spec, state: State, batch: Batch) -> State:
    layout, rows = layout_of(spec), batch.rows()
    state = devices.without_copies(spec.axes, state)
    state = with_findings(state, _invalid(layout, rows), rows.negative_label)
    sums, buffer, bootstrap = state.sums, state.buffer, state.bootstrap
    any_rows, tickets = rows.mask.any(), None
    if bootstrap:
        stream = stream_of(bootstrap.key, devices.device_index(spec.axes))
        tickets = poisson.tickets(stream, bootstrap.next_update, rows.mask)
        bootstrap = bootstrap._replace(
            next_update=bootstrap.next_update + any_rows.astype(jnp.uint32),
            streams=bootstrap.streams.including(stream, bootstrap.next_update, any_rows),
        )
    positions = max(len(x) for x in layout.plan.weights(rows)) // batch.length
    step = max(_EXACT_ROWS // positions, 1)
    weighted = any(x.weights for x in batch.filters)
    for start in range(0, batch.length, step):
        values, weights, mask, drawn = jax.tree.map(
            lambda x, start=start: x[start : start + step],
            (rows.values, rows.weights, rows.mask, tickets),
        )
        part = rows._replace(values=values, weights=weights, mask=mask)
        sums = layout.merge(sums, _summarise(spec, part, weighted=weighted))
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
    prepared = plan.prepare(rows, plan.weights(rows), terms)
    ready = plan.for_replicates(prepared, plan.units(rows, None, sampler.size))
    held = cells(ready) + sum(plan.terms[i].summary.table_size for i in ready)
    return in_chunks(
        lambda numbers: plan.replicates(ready, sampler.draw(frame, tickets[0], numbers)),
        n_resamples,
        _CELLS_AT_ONCE // held,
    )


def _summarise(spec: Spec, rows: Rows, *, weighted: bool = True) -> dict[str, Any]:
    layout = layout_of(spec)
    statistics = (layout.plan.statistics if weighted else layout.plan.unweighted)(
        rows, layout.summed
    )
    for i, _, summary in layout.mergeable:
        flags = [rows.intact[j] for j in layout.plan.terms[i].inputs if rows.intact[j].ndim]
        if flags and summary.keeps_void_columns:
            statistics[i] = summary.voided(statistics[i], functools.reduce(operator.and_, flags))
    count = DoubleFloat.of(rows.mask.sum(dtype=jnp.int32).astype(working_float()))
    return layout.to_states(statistics) | ({} if spec.first_format else {ROWS: count})


def _invalid(layout: StoredLayout, rows: Rows) -> Bool[Array, " metrics"]:
    """A bad cell voids only its own column, where the sums can remember that."""
    keepers = {i for i, _, summary in layout.mergeable if summary.keeps_void_columns}
    return ~jnp.stack(
        [
            valid.any() if formula.by_column and keepers >= set(formula.terms) else valid.all()
            for formula, valid in zip(layout.plan.formulas, rows.valid, strict=True)
        ]
    )


def _kept(layout: StoredLayout, rows: Rows, tickets: Array | None) -> dict[str, Any]:
    """What the buffer holds of each row."""
    kept = {name: rows.values[i] for i, name in layout.buffered.items()}
    kept |= {name: rows.weights[i] for i, name in layout.buffered_weights.items()}
    return kept if tickets is None else kept | {"ticket": tickets}
