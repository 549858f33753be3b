"""The state of no rows, and the state after one more batch.

`update` is compiled. It takes a batch that `reading` has checked, merges its statistics into the
sums, has `drawing` add it to the replicates, and appends its rows to the buffer.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree, UInt32

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import check_fits, count_numbers
from jaxmetrics._src.core.loops import alike_together
from jaxmetrics._src.core.numerics import DoubleFloat, working_float
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.traces import abstract
from jaxmetrics._src.inputs.batch import Batch, Findings, Incoming, Rows
from jaxmetrics._src.inputs.readers import NO_LABEL
from jaxmetrics._src.sampling import poisson
from jaxmetrics._src.streaming.drawing import added_by_position, added_by_row, counted_positions
from jaxmetrics._src.streaming.spec import ROWS, Spec, StoredLayout, signatures
from jaxmetrics._src.streaming.state import (
    FORMAT_VERSION,
    Buffer,
    GroupDraws,
    RowDraws,
    SeenGroups,
    State,
    device_index,
    is_mapped,
    stream_of,
    varying,
    with_findings,
    without_copies,
)
from jaxmetrics._src.summaries.base import Mergeable

# Float32 counts no further, so a longer batch is summed in pieces.
_EXACT_ROWS = 2**24


@functools.lru_cache(maxsize=128)
def stored_shapes(spec: Spec) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
    """Of the sums, and of what the buffer keeps of one row."""

    def of_one_row(batch: Batch) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
        rows, findings = batch.rows(alike_together)
        tickets = None if spec.settings.n_resamples is None else jnp.zeros((1, 2), jnp.uint32)
        return _summed(spec, rows, findings), _kept(spec, rows, tickets)

    stand_ins = spec.settings.examples.stand_ins()
    batch = spec.plan.inputs.batch_of(stand_ins, by_cell=spec.settings.by_cell)
    with backends.platform(backends.CPU), jax.disable_jit(False):
        return jax.tree.map(abstract, jax.eval_shape(of_one_row, batch))


def state_size(spec: Spec) -> int:
    """How many numbers the sums, their replicates and the buffer hold."""
    sums, row = map(count_numbers, stored_shapes(spec))
    n_resamples, capacity = spec.settings.n_resamples or 0, spec.settings.capacity or 0
    return sums * (1 + n_resamples) + row * capacity


def empty(spec: Spec, key: UInt32[Array, " 2"] | None) -> State:
    """The state of no rows. It has replicates if there is a key."""
    layout, settings = spec.layout, spec.settings
    shapes, kept = stored_shapes(spec)
    cure = "Lower capacity or n_resamples, or track fewer metrics."
    check_fits("The accumulator", state_size(spec), cure)
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    # Merged once, into the form that an empty batch leaves exactly as it is.
    sums = layout.merge(zeros, zeros)
    state = State(
        format_version=jnp.int32(FORMAT_VERSION),
        signature=jnp.asarray(signatures(spec)[0]),
        invalid=jnp.zeros(len(spec.by_slot), bool),
        negative_label=jnp.full(len(spec.by_slot), NO_LABEL, jnp.int32),
        has_local_rows=jnp.zeros((), bool),
        has_reduced_rows=jnp.zeros((), bool),
        sums=sums,
    )
    if settings.capacity is not None:
        state = state._replace(buffer=Buffer.empty(settings.capacity, kept))
    if key is not None:
        each = {name: sums[name] for _, name in layout.summed}
        each = jax.tree.map(lambda x: jnp.broadcast_to(x, (settings.n_resamples, *x.shape)), each)
        kind = GroupDraws if spec.draws_groups else RowDraws
        state = state._replace(bootstrap=kind.empty(key, each))
    return varying(settings.axes, state)


def update(spec: Spec, state: State, batch: Batch, groups: Incoming | None) -> State:
    """The state with one more batch."""
    axes = spec.settings.axes
    rows, findings = batch.rows(alike_together)
    state = with_findings(without_copies(axes, state), *_verdicts(spec, findings))
    ids = None if groups is None else groups.resolve(None).value
    state, tickets = _with_tickets(spec, state, rows, ids)

    positions = max(len(x) for x in spec.layout.computation.weights(rows)) // batch.length
    step = max(_EXACT_ROWS // positions, 1)
    for start in range(0, batch.length, step):

        def piece(x: Array, start: int = start) -> Array:
            return x if step >= batch.length else x[start : start + step]

        some_rows = rows.map(piece)
        added = _summed(spec, some_rows, findings, weighted=batch.is_weighted)
        draws = _drawn(spec, state.bootstrap, some_rows, *jax.tree.map(piece, (tickets, ids)))
        state = state._replace(sums=spec.layout.merge(state.sums, added), bootstrap=draws)

    if state.buffer:
        state = state._replace(buffer=state.buffer.append(_kept(spec, rows, tickets), rows.mask))
    any_rows = rows.mask.any()
    # Rows added outside the axis may later be copied to every device, or be given to just one.
    if axes and not is_mapped(axes):
        state = state._replace(has_reduced_rows=state.has_reduced_rows | any_rows)
    return state._replace(has_local_rows=state.has_local_rows | any_rows)


def _with_tickets(
    spec: Spec, state: State, rows: Rows, ids: Array | None
) -> tuple[State, Array | None]:
    """The random tickets of the rows or positions, and the state with a record of them."""
    draws = state.bootstrap
    if isinstance(draws, RowDraws):
        stream = stream_of(draws.key, device_index(spec.settings.axes))
        any_rows = rows.mask.any()
        tickets = poisson.tickets(stream, draws.next_update, rows.mask)
        streams = draws.streams.including(stream, draws.next_update, any_rows)
        draws = draws._replace(
            next_update=draws.next_update + any_rows.astype(jnp.uint32), streams=streams
        )
        return state._replace(bootstrap=draws), tickets
    if draws is None or ids is None:
        return state, None
    tickets = poisson.group_tickets(draws.key, ids.reshape(-1, 2)).reshape(ids.shape)
    if not _are_by_position(ids):  # Those of positions are recorded as they are drawn.
        seen = SeenGroups.of(tickets, counted_positions(rows, ids.shape[:1]).astype(jnp.int32))
        state = state._replace(bootstrap=draws._replace(groups=draws.groups.merge(seen)))
    return state, tickets


def _are_by_position(ids: UInt32[Array, "rows *positions 2"]) -> bool:
    return ids.ndim > 2  # The last axis holds the two words of a 64-bit id.


def _drawn(
    spec: Spec, draws: RowDraws | GroupDraws | None, rows: Rows, tickets: Array, ids: Array | None
) -> RowDraws | GroupDraws | None:
    """With these rows added to every replicate."""
    if draws is None:
        return None
    if isinstance(draws, GroupDraws) and ids is not None and _are_by_position(ids):
        return added_by_position(spec, draws, rows, ids)
    return draws._replace(sums=added_by_row(spec, draws.sums, rows, tickets))


def _summed(
    spec: Spec, rows: Rows, findings: Findings, *, weighted: bool = True
) -> dict[str, PyTree]:
    """The rows as states to merge."""
    layout = spec.layout
    statistics = layout.computation.statistics(rows, layout.summed_terms, weighted=weighted)
    for i, summary in _summaries_with_nan_columns(layout).items():
        flags = [findings.intact[j] for j in layout.computation.terms[i].inputs]
        if by_column := [x for x in flags if x.ndim]:
            intact = functools.reduce(operator.and_, by_column)
            statistics[i] = summary.voided(statistics[i], intact)
    if spec.settings.first_format:
        return layout.to_states(statistics)
    count = rows.mask.sum(dtype=jnp.int32).astype(working_float())
    return layout.to_states(statistics) | {ROWS: DoubleFloat.of(count)}


def _summaries_with_nan_columns(layout: StoredLayout) -> dict[int, Mergeable]:
    summaries = enumerate(term.summary for term in layout.computation.terms)
    return {i: x for i, x in summaries if isinstance(x, Mergeable) and x.keeps_void_columns}


def _verdicts(
    spec: Spec, findings: Findings
) -> tuple[Bool[Array, " metrics"], Int[Array, " metrics"]]:
    """Which metrics met a bad value, and their negative labels.

    A bad cell voids only its own column, where the sums can remember that.
    """
    computation = spec.layout.computation
    total_weights = range(len(computation.scope_axes))  # They are the first terms.
    void_by_column = {*total_weights, *_summaries_with_nan_columns(spec.layout)}
    flags, labels = [], []
    for metric in spec.by_slot:
        formula, terms, inputs = computation.outputs[metric.output]
        valid, label = findings.verdict(inputs)
        if valid.ndim:
            keeps_good_columns = formula.by_column and void_by_column.issuperset(terms)
            valid = valid.any() if keeps_good_columns else valid.all()
        flags.append(valid)
        labels.append(label)
    # Labels that are already known make one constant, and not an equation each.
    stacked = jnp.stack(labels) if is_traced(labels) else jnp.asarray(np.array(labels))
    return ~jnp.stack(flags), stacked


def _kept(spec: Spec, rows: Rows, tickets: Array | None) -> dict[str, PyTree]:
    """What the buffer holds of each row."""
    layout = spec.layout
    kept = {name: rows.values[i] for i, name in layout.buffered}
    kept |= {name: rows.weights[i] for i, name in layout.buffered_weights}
    if tickets is None:
        return kept
    if not spec.draws_groups:
        return kept | {"ticket": tickets}
    for scope, name in layout.buffered_weights:  # A later batch may have groups by position.
        shape = rows.weights[scope].shape[: layout.computation.scope_axes[scope]]
        kept[f"{name}_ticket"] = _by_observation(tickets, shape)
    return kept


def _by_observation(
    tickets: UInt32[Array, "rows *positions 2"], shape: tuple[int, ...]
) -> UInt32[Array, "*shape 2"]:
    """Each ticket repeated for the observations that it covers. A scalar has its row's first."""
    by_row = tickets.reshape(len(tickets), -1, 2)
    observations = math.prod(shape[1:])  # In a row.
    repeats = max(observations // by_row.shape[1], 1)
    return jnp.repeat(by_row, repeats, axis=1)[:, :observations].reshape(*shape, 2)
