"""Adding a batch to an accumulator's replicates.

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
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree, UInt32

from jaxmetrics._src.core.backends import by_platform, varying_axes, varying_over
from jaxmetrics._src.core.limits import count_numbers
from jaxmetrics._src.core.loops import in_chunks
from jaxmetrics._src.core.numerics import along_rows
from jaxmetrics._src.core.slices import repeated
from jaxmetrics._src.core.sums import ranks_among, take
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.computation import ByTerm, Computation
from jaxmetrics._src.inputs.batch import Rows
from jaxmetrics._src.inputs.readers import reduced
from jaxmetrics._src.sampling.poisson import PoissonSampler, group_tickets
from jaxmetrics._src.sampling.samplers import Population
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import GroupDraws, SeenGroups
from jaxmetrics._src.summaries.ranking import run_starts

# How many numbers the replicates that run at once may take between them.
_NUMBERS_AT_ONCE = 2**22
# Packed sequences are taken this many runs at a time for each row, unless that needs more turns.
_RUNS_PER_ROW, _MOST_TURNS = 4, 256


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


def _ids_per_observation(weights: Array, n_ids: int) -> int:
    """The stride at which a scope's observations meet the ids of the positions.

    It is 1 if each id has one or more observations. A table's scalar, which gets no interval, has
    only one in each row, and takes the id of that row's first position.
    """
    return max(n_ids // len(weights), 1)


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
        stride = _ids_per_observation(weights, len(ids))
        if stride == 1:
            return Units(weights, None, len(ids), positions=len(weights) // len(ids))
        firsts = jnp.arange(0, len(ids), stride, dtype=jnp.int32)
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
    per_turn = max(_RUNS_PER_ROW * n_rows, math.ceil(len(ids) / _MOST_TURNS))
    counted_before = jnp.pad(jnp.cumsum(counted, dtype=jnp.int32), (1, 0))

    def units(weights: Array, places: Int[Array, " positions"]) -> Units:
        """`places` number each position's run, from the first of this turn. Others weigh 0."""
        places = places[:: _ids_per_observation(weights, len(ids))]
        positions = len(weights) // len(places)
        in_turn = repeated((places >= 0) & (places < per_turn), positions)
        weights = jnp.where(along_rows(in_turn, weights), weights, 0)
        return Units(weights, jnp.clip(places, 0, per_turn - 1), per_turn, positions=positions)

    def turn(carry: tuple[Array, GroupDraws]) -> tuple[Array, GroupDraws]:
        first, draws = carry
        starts = jnp.searchsorted(runs, first + jnp.arange(per_turn + 1, dtype=jnp.int32))
        run_ids = take(ids, jnp.minimum(starts[:-1], len(ids) - 1))
        tickets = group_tickets(draws.key, run_ids)
        sizes = jnp.diff(take(counted_before, starts))
        by_scope = [units(x, runs - first) for x in weights]
        sums = _added(spec, draws.sums, prepared, by_scope, tickets)
        following = first + per_turn
        groups = draws.groups.merge(SeenGroups.of(tickets, sizes))
        return following, draws._replace(groups=groups, sums=sums)

    first = 0 * runs[-1]  # Made from the data, so that inside shard_map it varies as they do.
    _, draws = lax.while_loop(lambda carry: carry[0] <= runs[-1], turn, (first, draws))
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
