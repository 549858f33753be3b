"""The state of no rows, and the state after one more batch."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from jaxmetrics._src.accumulating import devices, poisson
from jaxmetrics._src.accumulating.batches import read
from jaxmetrics._src.accumulating.buffer import Buffer
from jaxmetrics._src.accumulating.layout import TICKET, WEIGHT, Layout, layout_of
from jaxmetrics._src.accumulating.spec import Spec
from jaxmetrics._src.accumulating.state import (
    FORMAT_VERSION,
    NO_LABEL,
    Bootstrap,
    State,
    cells,
    merge_replicate_sums,
    merge_sums,
    with_findings,
)
from jaxmetrics._src.accumulating.streams import Streams, stream_of
from jaxmetrics._src.inputs.batch import Batch, Rows
from jaxmetrics._src.inputs.readers import along_rows
from jaxmetrics._src.limits import check_cells

# Float32 counts no further, so a longer batch is summed in slices.
_EXACT_ROWS = 2**24


def empty(spec: Spec, key: UInt32[Array, " 2"] | None) -> State:
    layout = layout_of(spec)
    stand_ins = [argument.stand_in for argument in spec.arguments]
    rows = jax.eval_shape(Batch.rows, read(layout, stand_ins, None, np.zeros(1, bool)))
    shapes = jax.eval_shape(lambda rows: _summarise(layout, rows), rows)
    kept = _kept(layout, rows, None if key is None else jnp.zeros((1, 2), jnp.uint32))
    check_cells(
        "The accumulator",
        cells(shapes) * (1 + (spec.n_resamples or 0)) + cells(kept, axis=1) * (spec.capacity or 0),
        "Lower capacity or n_resamples, or track fewer metrics.",
    )
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    # Merged once, into the form that an empty batch leaves exactly as it is.
    sums = merge_sums(layout, zeros, zeros)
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
    state = with_findings(state, ~rows.valid, _negative_labels(batch, rows))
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
        part, drawn = jax.tree.map(
            lambda x, start=start: x[start : start + _EXACT_ROWS],
            (rows._replace(valid=None), tickets),  # type: ignore[arg-type]
        )
        sums = merge_sums(layout, sums, _summarise(layout, part))
        if bootstrap and spec.n_resamples:
            added = _summarise_replicates(layout, part, drawn, spec.n_resamples, cells(sums))
            bootstrap = bootstrap._replace(sums=merge_replicate_sums(layout, bootstrap.sums, added))
    # Rows added outside the axis may later be copied to every device, or be given to just one.
    outside = bool(spec.axes) and not devices.is_mapped(spec.axes)
    return state._replace(
        has_local_rows=state.has_local_rows | any_rows,
        has_reduced_rows=state.has_reduced_rows | (any_rows & outside),
        sums=sums,
        buffer=buffer and buffer.append(_kept(layout, rows, tickets), rows.mask),
        bootstrap=bootstrap,
    )


def _prepare(layout: Layout, rows: Rows) -> dict[str, Any]:
    return {
        name: summary.prepare(rows.weights, *(rows.values[i] for i in inputs))
        for name, (summary, inputs) in layout.summed.items()
    }


def _summarise(layout: Layout, rows: Rows) -> dict[str, Any]:
    prepared = _prepare(layout, rows)
    return {
        name: summary.to_state(summary.finish(prepared[name], rows.weights))
        for name, (summary, _) in layout.summed.items()
    }


def _summarise_replicates(
    layout: Layout, rows: Rows, tickets: UInt32[Array, "rows 2"], n_resamples: int, size: int
) -> dict[str, Any]:
    prepared = _prepare(layout, rows)

    def replicate(weights: Array) -> dict[str, Any]:
        return {
            name: summary.to_state(summary.finish_replicate(prepared[name], weights))
            for name, (summary, _) in layout.summed.items()
        }

    cells_each = size + cells(prepared) + len(tickets)
    return poisson.over_replicates(replicate, rows.weights, tickets, n_resamples, cells_each)


def _kept(layout: Layout, rows: Rows, tickets: Array | None) -> dict[str, Any]:
    """What the buffer holds of each row."""
    kept = {name: rows.values[i] for i, name in layout.buffered.items()} | {WEIGHT: rows.weights}
    return kept if tickets is None else kept | {TICKET: tickets}


def _negative_labels(batch: Batch, rows: Rows) -> Int[Array, " metrics"]:
    """For each metric, one of the negative labels that it read. `rows.valid` compares the rest."""
    found = {}
    for i, source in enumerate(batch.inputs):
        if (negatives := source.resolve(rows.mask).negatives) is not None:
            counted = negatives.where & along_rows(rows.mask, negatives.where)
            found[i] = jnp.where(counted, negatives.codes, NO_LABEL).max()
    of_metrics = ((found[i] for i in need if i in found) for need in batch.needs)
    return jnp.stack([functools.reduce(jnp.maximum, x, jnp.int32(NO_LABEL)) for x in of_metrics])
