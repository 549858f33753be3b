"""One update of an accumulator: read the batch, and add it to the sums, rows and replicates.

`read_update` checks a batch against the example, and reads it as a single call would. `update` is
compiled. It summarises the batch, merges that into the sums, and appends to the buffer.

The replicates are those of the Poisson bootstrap (Hanley and MacGibbon 2006, "Creating
non-parametric bootstrap samples using Poisson frequencies"). To draw n rows out of n, one must know
n. Here each unit instead counts an independent Poisson(1) number of times in each replicate, so a
batch can be resampled alone, and its sums added to the replicate's:

    values   2  5  1     total weight   total of the values
    counts   1  0  2     + 3            + 4     in replicate 0
    counts   0  2  0     + 2            + 10    in replicate 1

A unit's counts follow from its ticket (see `sampling.poisson`). A row's ticket is drawn when it
arrives. A group's follows from its id and the key, so it has the same counts in every batch.
"""

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree, UInt32

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.backends import by_platform, varying_axes, varying_over
from jaxmetrics._src.core.limits import check_fits, count_numbers
from jaxmetrics._src.core.loops import alike_together, in_chunks
from jaxmetrics._src.core.numerics import (
    DoubleFloat,
    along_rows,
    namespace,
    pad_rows,
    working_float,
)
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.slices import repeated
from jaxmetrics._src.core.sums import ranks_among, take
from jaxmetrics._src.core.traces import abstract
from jaxmetrics._src.core.types import Data, PerRow
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.computation import ByTerm, Computation
from jaxmetrics._src.engine.plan import Plan
from jaxmetrics._src.engine.recipes import Traits
from jaxmetrics._src.inputs.batch import (
    Batch,
    Deferred,
    Findings,
    Incoming,
    Rows,
    fine_bucket,
    padded,
    read_column,
)
from jaxmetrics._src.inputs.call import CallData, Shared, TableEntry
from jaxmetrics._src.inputs.columns import Column, as_rows, common_length, is_floating, is_scalar
from jaxmetrics._src.inputs.ids import HostIds, check_integers, id_words
from jaxmetrics._src.inputs.readers import NO_LABEL, Reader, reduced
from jaxmetrics._src.inputs.slicers import Slicer, UnitIds
from jaxmetrics._src.sampling import poisson
from jaxmetrics._src.sampling.poisson import PoissonSampler, group_tickets
from jaxmetrics._src.sampling.samplers import Population
from jaxmetrics._src.streaming.spec import (
    ROWS,
    BatchData,
    Example,
    Spec,
    StoredLayout,
    entries_of_batch,
    planned,
    signatures,
)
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
from jaxmetrics._src.summaries.ranking import run_starts

# --------------------------------------------------------------------------------------------------
# Reading a batch
# --------------------------------------------------------------------------------------------------


class Update(NamedTuple):
    """The arguments of one update."""

    data: tuple[Data, ...]
    sample_weight: PerRow | None = None
    mask: PerRow | None = None
    groups: PerRow | None = None


def read_update(spec: Spec, update: Update) -> tuple[Spec, Batch, Incoming | None] | None:
    """The spec that covers the batch, the batch and its groups' ids. None if it has no rows."""
    if (checked := _batch_data(spec, update)) is None:
        return None
    spec, data = checked
    _check_same_positions(spec, data)
    batch = spec.plan.batch_of(data, by_cell=spec.settings.by_cell)
    ids = CallData(update.data).resolved(update.groups)
    data.shared.row_order.check("groups", ids)
    groups = read_groups(spec, data, ids)
    if isinstance(groups, Deferred):
        return spec, batch, groups
    batch = padded(batch, fine_bucket)
    return spec, batch, jax.tree.map(lambda x: pad_rows(x, batch.length), groups)


def _batch_data(spec: Spec, update: Update) -> tuple[Spec, BatchData] | None:
    """The arguments as columns that fit the example, and the spec that covers their dtypes."""
    examples, given = spec.settings.examples, update.data
    sample_weight, mask = as_rows(map(CallData(given).resolved, update[1:3]))
    id_keys, ids = [key for key, _ in examples.ids], []
    if examples.entries:
        ids = entries_of_batch(given, id_keys)
        given = tuple(entries_of_batch(given, examples.entries))
    elif len(given) != len(examples.names):
        raise ValueError(
            f"update takes ({', '.join(examples.names)}), but {len(given)} data arguments were "
            "given. Pass sample_weight and mask by keyword."
        )
    leaves, sources, scalars = examples.leaves(given), examples.sources, set()
    if examples.entries:  # A table's scalar stands for every row that the rest of the batch has.
        _check_scalars(examples.arguments, leaves)
        pairs = zip([*sources, *map(TableEntry, id_keys)], [*leaves, *ids], strict=True)
        scalars = {source for source, x in pairs if is_scalar(x)}
        arrays = (x for x in (*leaves, *ids, sample_weight, mask) if not is_scalar(x))
        rows = len(next((x for x in arrays if x is not None), [None]))
        leaves, ids = as_rows(leaves, rows), as_rows(ids, rows)
    shared = Shared()
    columns = examples.columns(leaves, shared.row_order)
    # An empty list has no row shape or dtype to check.
    if not any(
        len(x) for x in (*(c.values for c in columns), sample_weight, mask) if x is not None
    ):
        return None
    _check_shapes(spec, columns)
    spec = _for_dtypes(spec, columns)
    common_length(columns)
    by_key = dict(zip(id_keys, ids, strict=True))
    data = examples.batch_data(
        columns, by_key, sample_weight=sample_weight, mask=mask, shared=shared
    )
    for source, column in zip(sources, columns, strict=True):
        data.provide(source, column)
    data.scalars = frozenset(scalars)
    return spec, data


def _check_scalars(examples: Sequence[Example], leaves: Sequence[Data]) -> None:
    for example, x in zip(examples, leaves, strict=True):
        if is_scalar(x) and not example.scalar:
            raise ValueError(
                f"{example.name} is a scalar, but had one value for each row when this accumulator "
                "was created. Create it from a batch like this one."
            )


def _check_same_positions(spec: Spec, data: BatchData) -> None:
    for x in spec.plan.inputs.each:
        column, truth, depth = data.column(x.source), data.column(x.scope.truth), x.reader.depth
        is_id = isinstance(x.source, Slicer)
        if column.shape[:depth] != truth.shape[:depth] or (is_id and column.ndim != depth):
            raise ValueError(
                f"{truth.name} has shape {truth.shape} and {column.name} has shape "
                f"{column.shape}. Give them the same rows and positions, as in the example batch."
            )


def _check_shapes(spec: Spec, columns: Sequence[Column]) -> None:
    examples = spec.settings.examples.arguments
    for expected, column in zip(examples, columns, strict=True):
        free = spec.free_axes.get(expected.name, 1)
        fixed = expected.row_shape[free - 1 :]
        if column.ndim != 1 + len(expected.row_shape) or column.shape[free:] != fixed:
            shape = ", ".join(map(str, ("rows", *["positions"] * (free - 1), *fixed)))
            raise ValueError(
                f"{column.name} has shape {column.shape}, but this accumulator was created for "
                f"({shape}). Only the number of rows may change between batches, and that of "
                "positions if no metric keeps them: reshape the batch, pad it under a mask, or "
                "create the accumulator from one like it."
            )


def _for_dtypes(spec: Spec, columns: Sequence[Column]) -> Spec:
    """A batch may have other dtypes than the example, if it is read alike."""
    examples = spec.settings.examples.arguments
    given = tuple(
        x._replace(dtype=Example.of(column).dtype)
        for x, column in zip(examples, columns, strict=True)
    )
    if given == examples:
        return spec
    if (traits := _traits_if_read_alike(spec, given)) is None:
        column = [x for x, a, b in zip(columns, given, examples, strict=True) if a != b][-1]
        raise ValueError(
            f"{column.name} has dtype {column.values.dtype}, unlike the one that this "
            "accumulator was created for. Floats are read as scores and anything else as labels: "
            "cast the batch, or create the accumulator from one like it."
        )
    return spec.covering(traits)


@functools.lru_cache(maxsize=128)
def _traits_if_read_alike(spec: Spec, arguments: tuple[Example, ...]) -> tuple[Traits, ...] | None:
    """Those of an accumulator that was made for these, or None if it reads a batch otherwise."""
    settings = spec.settings._replace(examples=spec.settings.examples._replace(arguments=arguments))
    other = planned(
        [spec.metrics[x.name] for x in sorted(spec.tracked, key=lambda x: x.output)], settings
    )

    def reading(plan: Plan) -> Hashable:
        terms = tuple((type(x.summary), x.scope, x.inputs) for x in plan.computation.terms)
        return terms, tuple(x.identity for x in plan.inputs.each)

    return other.traits if reading(other) == reading(spec.plan) else None


def read_groups(spec: Spec, data: BatchData, given: PerRow | None) -> Incoming | None:
    """The ids of a batch's groups as pairs of words, by row or by position."""
    if spec.settings.grouped and given is None:
        raise ValueError(
            "This accumulator is grouped, so update needs groups=: an integer id for each row or "
            "position, such as its document. For independent rows pass each one's index."
        )
    if given is not None and not spec.settings.grouped:
        raise ValueError("groups= needs a grouped accumulator. Pass grouped=True to create.")
    if not spec.draws_groups:
        return None
    column = (
        data.column(UnitIds(spec.plan.unit_ids[0]))
        if given is None
        else _integer_ids(data, given, spec)
    )
    counted = None
    for scope in (
        x for x in spec.plan.inputs.scopes if column.ndim == 1 or x.truth not in data.scalars
    ):
        if column.shape != data.shape_of(scope)[: min(scope.axes, column.ndim)]:
            raise ValueError(
                f"groups has shape {column.shape}, but a metric sees {scope.truth.name} as "
                f"observations of shape {data.shape_of(scope)[: scope.axes]}. Pass an id for each "
                "row, or for each position if every metric has positions."
            )
        if column.missing is not None and (in_scope := data.counted(scope)) is not None:
            counted = reduced(in_scope, column.ndim) | (False if counted is None else counted)
    reader = Reader(id_words, column.name, column.ndim, column.ndim)
    return read_column(column, reader, np.ones(column.shape, bool) if counted is None else counted)


def _integer_ids(data: BatchData, given: PerRow, spec: Spec) -> Column:
    rows = len(data.column(spec.plan.inputs.each[0].source).values)
    column = data.converted("groups", *as_rows([given]))
    if column.on_host and is_floating(column.values):
        ids = HostIds.of("groups", column).without_floats()
        column = replace(ids.column, values=ids.lasting_numbers())
    check_integers("groups", column.values)
    if is_scalar(given):  # The whole batch is one group.
        return Column("groups", namespace(column.values).broadcast_to(column.values, (rows,)))
    return column.squeezed(max(column.ndim, 2))


# --------------------------------------------------------------------------------------------------
# The state of no rows, and the state after one more batch
# --------------------------------------------------------------------------------------------------


# Float32 counts no further, so a longer batch is summed in pieces.
_EXACT_ROWS = 2**24


@functools.lru_cache(maxsize=128)
def stored_shapes(spec: Spec) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
    """Of the sums, and of what the buffer keeps of one row."""

    def of_one_row(batch: Batch) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
        rows, findings = batch.rows(alike_together)
        tickets = None if spec.settings.n_resamples is None else jnp.zeros((1, 2), jnp.uint32)
        return _summed(spec, rows, findings), _kept(spec, rows, tickets)

    batch = spec.plan.inputs.batch_of(
        spec.settings.examples.stand_ins(), by_cell=spec.settings.by_cell
    )
    with backends.platform(backends.CPU), jax.disable_jit(False):
        return jax.tree.map(abstract, jax.eval_shape(of_one_row, batch))


def state_size(spec: Spec) -> int:
    """How many numbers the sums, their replicates and the buffer hold."""
    (sums, kept), settings = stored_shapes(spec), spec.settings
    return count_numbers(sums) * (1 + (settings.n_resamples or 0)) + count_numbers(kept) * (
        settings.capacity or 0
    )


def empty(spec: Spec, key: UInt32[Array, " 2"] | None) -> State:
    """The state of no rows. It has replicates if there is a key."""
    layout, settings, (shapes, kept) = spec.layout, spec.settings, stored_shapes(spec)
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
        state = state._replace(
            bootstrap=(GroupDraws if spec.draws_groups else RowDraws).empty(key, each)
        )
    return varying(settings.axes, state)


def update(spec: Spec, state: State, batch: Batch, groups: Incoming | None) -> State:
    """The state with one more batch."""
    axes, (rows, findings) = spec.settings.axes, batch.rows(alike_together)
    state = with_findings(without_copies(axes, state), *_verdicts(spec, findings))
    ids = None if groups is None else groups.resolve(None).value
    state, tickets = _with_tickets(spec, state, rows, ids)

    positions = max(len(x) for x in spec.layout.computation.weights(rows)) // batch.length
    step = max(_EXACT_ROWS // positions, 1)
    for start in range(0, batch.length, step):

        def piece(x: Array, start: int = start) -> Array:
            return x if step >= batch.length else x[start : start + step]

        added = _summed(spec, rows.map(piece), findings, weighted=batch.is_weighted)
        draws = _drawn(spec, state.bootstrap, rows.map(piece), *jax.tree.map(piece, (tickets, ids)))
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
    if isinstance(draws, GroupDraws) and ids is not None and _are_by_position(ids):
        return added_by_position(spec, draws, rows, ids)
    return draws and draws._replace(sums=added_by_row(spec, draws.sums, rows, tickets))


def _summed(
    spec: Spec, rows: Rows, findings: Findings, *, weighted: bool = True
) -> dict[str, PyTree]:
    """The rows as states to merge."""
    layout = spec.layout
    statistics = layout.computation.statistics(rows, layout.summed_terms, weighted=weighted)
    for i, summary in _summaries_with_nan_columns(layout).items():
        flags = [findings.intact[j] for j in layout.computation.terms[i].inputs]
        if by_column := [x for x in flags if x.ndim]:
            statistics[i] = summary.voided(
                statistics[i], functools.reduce(operator.and_, by_column)
            )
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
    keepers = {*range(len(computation.scope_axes)), *_summaries_with_nan_columns(spec.layout)}
    flags, labels = [], []
    for formula, terms, inputs in (computation.outputs[x.output] for x in spec.by_slot):
        valid, label = findings.verdict(inputs)
        if valid.ndim:
            valid = valid.any() if formula.by_column and keepers >= set(terms) else valid.all()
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
    if tickets is None or not spec.draws_groups:
        return kept if tickets is None else kept | {"ticket": tickets}
    for scope, name in layout.buffered_weights:  # A later batch may have groups by position.
        shape = rows.weights[scope].shape[: layout.computation.scope_axes[scope]]
        by_row, count = tickets.reshape(len(tickets), -1, 2), math.prod(shape[1:])
        spread = jnp.repeat(by_row, max(count // by_row.shape[1], 1), axis=1)[:, :count]
        kept[f"{name}_ticket"] = spread.reshape(*shape, 2)
    return kept


# --------------------------------------------------------------------------------------------------
# Adding a batch to the replicates
# --------------------------------------------------------------------------------------------------


# How many numbers the replicates that run at once may take between them.
_NUMBERS_AT_ONCE = 2**22
# Packed sequences are taken this many groups at a time for each row, unless that needs more turns.
_GROUPS_PER_ROW, _MOST_TURNS = 4, 256


def poisson_replicates(
    computation: Computation,
    prepared: ByTerm,
    units: Sequence[Units],
    tickets: UInt32[Array, "units 2"],
    n_resamples: int,
) -> ByTerm:
    """The statistics of the prepared terms in each replicate."""
    sampler = PoissonSampler(len(tickets))
    frame = sampler.frame(Population(jnp.ones(len(tickets), bool), {"tickets": tickets}))
    ready = computation.for_replicates(prepared, units)
    held = count_numbers(ready) + sum(computation.terms[i].summary.table_size for i in ready)
    return in_chunks(
        lambda numbers: computation.replicates(ready, sampler.draw(frame, tickets[0], numbers)),
        n_resamples,
        _NUMBERS_AT_ONCE // held,
    )


def units_of(weights: Sequence[Array], size: int) -> list[Units]:
    """For each scope, where its observations make up so many units of equal length."""
    return [Units(x, None, size, positions=len(x) // size) for x in weights]


def added_by_row(
    spec: Spec, sums: dict[str, PyTree], rows: Rows, tickets: UInt32[Array, "rows 2"]
) -> dict[str, PyTree]:
    """The replicates' sums with these rows added, where each row has one ticket."""
    weights = spec.layout.computation.weights(rows)
    prepared = spec.layout.computation.prepare(rows, weights, spec.layout.summed_terms)
    return _added(spec, sums, prepared, units_of(weights, len(tickets)), tickets)


def added_by_position(
    spec: Spec, draws: GroupDraws, rows: Rows, ids: UInt32[Array, "rows *positions 2"]
) -> GroupDraws:
    """For ids that may change within a row. A position's count follows from its id alone."""
    computation, shape = spec.layout.computation, ids.shape[:-1]
    ids, rows = ids.reshape(-1, 2), lax.stop_gradient(rows)
    weights = computation.weights(rows)
    prepared = computation.prepare(rows, weights, spec.layout.summed_terms)
    counted = counted_positions(rows, shape).ravel().astype(jnp.int32)
    arrays = prepared, weights, ids, counted
    return by_platform(
        varying_over(varying_axes((draws, arrays)), draws),
        *arrays,
        cpu=functools.partial(_run_by_run, spec, shape[0]),
        accelerator=functools.partial(_all_positions_at_once, spec),
    )


def _all_positions_at_once(
    spec: Spec,
    draws: GroupDraws,
    prepared: ByTerm,
    weights: Sequence[Array],
    ids: UInt32[Array, "positions 2"],
    counted: Int[Array, " positions"],
) -> GroupDraws:
    """Each position is a unit. It takes more draws than `_run_by_run`, but a fixed number."""

    def units(weights: Array) -> Units:
        if len(weights) % len(ids) == 0:
            return Units(weights, None, len(ids), positions=len(weights) // len(ids))
        firsts = jnp.arange(0, len(ids), len(ids) // len(weights), dtype=jnp.int32)
        return Units(weights, firsts, len(ids))

    tickets = group_tickets(draws.key, ids)
    sums = _added(spec, draws.sums, prepared, list(map(units, weights)), tickets)
    return draws._replace(groups=draws.groups.merge(SeenGroups.of(tickets, counted)), sums=sums)


def _run_by_run(
    spec: Spec,
    n_rows: int,
    draws: GroupDraws,
    prepared: ByTerm,
    weights: Sequence[Array],
    ids: UInt32[Array, "positions 2"],
    counted: Int[Array, " positions"],
) -> GroupDraws:
    """A count is drawn once for each run of equal ids, and not for each position in it.

    How many runs there are is not known beforehand, so a loop takes a fixed number at a time. On
    a GPU every turn would wait for the host, inside the caller's training step.

    The ids [7, 7, 7, 4, 4, 7] make the runs [0, 0, 0, 1, 1, 2]. Runs 0 and 2 have one id, and so
    one ticket and the same counts.
    """
    runs = ranks_among(run_starts(ids))
    size = max(_GROUPS_PER_ROW * n_rows, -(-len(ids) // _MOST_TURNS))

    def units(weights: Array, places: Int[Array, " positions"]) -> Units:
        """`places` number each position's run, from the first of this turn."""
        # Only a scalar, which gets no interval, can have fewer observations than there are ids.
        places = (
            places if len(weights) % len(places) == 0 else places[:: len(places) // len(weights)]
        )
        positions = len(weights) // len(places)
        inside = along_rows(repeated((places >= 0) & (places < size), positions), weights)
        return Units(
            jnp.where(inside, weights, 0), jnp.clip(places, 0, size - 1), size, positions=positions
        )

    def turn(carry: tuple[Array, GroupDraws]) -> tuple[Array, GroupDraws]:
        first, draws = carry
        starts = jnp.searchsorted(runs, first + jnp.arange(size + 1, dtype=jnp.int32))
        tickets = group_tickets(draws.key, take(ids, jnp.minimum(starts[:-1], len(ids) - 1)))
        sizes = jnp.diff(take(counted_before, starts))
        sums = _added(
            spec, draws.sums, prepared, [units(x, runs - first) for x in weights], tickets
        )
        return first + size, draws._replace(
            groups=draws.groups.merge(SeenGroups.of(tickets, sizes)), sums=sums
        )

    counted_before = jnp.pad(jnp.cumsum(counted, dtype=jnp.int32), (1, 0))
    _, draws = lax.while_loop(lambda carry: carry[0] <= runs[-1], turn, (0 * runs[-1], draws))
    return draws


def counted_positions(rows: Rows, shape: tuple[int, ...]) -> Bool[Array, "*shape"]:
    """Which leading positions of this shape have any weight, in the scopes that have them."""
    by_scope = [reduced(x > 0, len(shape)) for x in rows.weights if x.shape[: len(shape)] == shape]
    return functools.reduce(operator.or_, by_scope, jnp.zeros(shape, bool))


def _added(
    spec: Spec, sums: dict[str, PyTree], prepared: ByTerm, units: Sequence[Units], tickets: Array
) -> dict[str, PyTree]:
    """The replicates' sums with the prepared batch added, by the counts of these tickets."""
    layout, n_resamples = spec.layout, spec.settings.n_resamples
    assert n_resamples
    units = [replace(x, in_step=True) for x in units]
    added = poisson_replicates(layout.computation, prepared, units, tickets, n_resamples)
    return jax.vmap(lambda sums, new: layout.merge(sums, layout.to_states(new)))(sums, added)
