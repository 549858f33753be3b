"""A benchmark's first stage: each metric's estimate and replicates on every cell of every task.

A cell is one run of one model on one task. Each task is planned and read as a data set of its own,
so it has its own classes. Its cells are then stacked, as the models of a `compare` are, and scored
on the same draws.

**Draws.** A unit's count in a replicate is a Poisson draw that follows from the key and its id
alone (`sampling/poisson.py`). So whatever shares an id is drawn together, be it two models, two
runs, or two tasks that are translations of one another, however they overlap. No task needs to
know of any other, and time is linear in the rows.

    item id                   3  4  5  6
    count in one replicate    2  0  1  1
    task x has                3  4  5         and is scored with the weights 2 0 1
    task y has                      5  6      and with 1 1

**Programs.** Stacks are padded to a few shapes, which the tasks of like size share. Padding changes
no draw, and so no result.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.backends import threaded_map
from jaxmetrics._src.core.limits import check_fits
from jaxmetrics._src.core.loops import in_turn
from jaxmetrics._src.core.numerics import flat, pad_rows, ratio, working_float
from jaxmetrics._src.core.programs import Effort, start_compiling
from jaxmetrics._src.core.types import AnyArray, bind
from jaxmetrics._src.core.units import LANES
from jaxmetrics._src.engine.plan import Plan, plan_for
from jaxmetrics._src.inference.bootstrap import rules_of
from jaxmetrics._src.inference.evidence import evidence_of
from jaxmetrics._src.inference.replicates import (
    Cost,
    Prepared,
    Schedule,
    Stack,
    cost_of,
    prepare_on,
    run_loops,
    score_drawn,
)
from jaxmetrics._src.inference.study import Design, Model, RowArguments
from jaxmetrics._src.inputs.batch import Batch, Encoded, fine_bucket
from jaxmetrics._src.intervals.expanded import Evidence, Sizes
from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.intervals.reports import EntryTable, ValueLayout, tables_of
from jaxmetrics._src.sampling.poisson import SharedUnitSampler, group_tickets
from jaxmetrics._src.sampling.samplers import SamplingFrame
from jaxmetrics._src.suites.grid import Cells
from jaxmetrics._src.suites.task_rows import TaskRows, crossed, distinct_codes
from jaxmetrics._src.summaries.base import Need
from jaxmetrics._src.summaries.callers import raising_callers_errors

_MOST_STACKED = 64  # Cells. More would hardly lower the share of the draws in a replicate's cost.
_MANY_STACKS = 32  # Their set-up then runs often enough to repay the optimiser.
_DRAW_COST = 2  # Drawing a unit costs about as much as scoring it in so many cells.
# A further program is compiled only to save a third of the work. But so many numbers, over all
# replicates, are never worth the compiler's time, and so many always are.
_NEVER_WORTH_COMPILING, _ALWAYS_WORTH_COMPILING = 2**25, 2**28


@dataclass(frozen=True)
class CellScores:
    """One metric on each cell of a `Grid`. A task that has fewer outputs leaves the rest NaN."""

    estimates: Float[np.ndarray, "cells_and_none outputs"]
    # These two are None if the cells are finished scores, whose items are not known.
    replicates: Float[np.ndarray, "cells_and_none n_resamples outputs"] | None
    sizes: Float[np.ndarray, "cells_and_none outputs fields"] | None
    # One for each task, or None for a task that has no cell.
    rules: list[IntervalRule | None]
    layouts: list[ValueLayout | None]

    @classmethod
    def empty(cls, n_tasks: int, n_cells: int, outputs: int, n_resamples: int | None) -> Self:
        def array(*shape: int) -> np.ndarray:
            x = np.full((n_cells + 1, *shape), np.nan, working_float())
            x[-1] = 0
            return x

        replicates = None if n_resamples is None else array(n_resamples, outputs)
        sizes = None if n_resamples is None else array(outputs, len(Sizes._fields))
        return cls(array(outputs), replicates, sizes, [None] * n_tasks, [None] * n_tasks)

    def fill(self, first: int, count: int, table: EntryTable) -> None:
        """So many cells from `first` on, with the first rows of the table."""
        assert self.replicates is not None and self.sizes is not None
        cells, outputs = slice(first, first + count), slice(table.estimate.shape[1])
        self.estimates[cells, outputs] = table.estimate[:count]
        self.replicates[cells, :, outputs] = table.replicates[:, :count].swapaxes(0, 1)
        self.sizes[cells, outputs] = np.stack(table.sizes, axis=-1)[:count]

    def in_float32(self) -> Self:
        """Unless that would move a threshold past scores."""
        arrays = self.estimates, self.replicates, self.sizes
        estimates, replicates, sizes = jax.tree.map(lambda x: x.astype(np.float32), arrays)
        is_exact = np.array_equal(estimates, self.estimates, equal_nan=True)
        if not is_exact and any(rule.traits.needs_float64 for rule in self.rules if rule):
            return self
        return replace(self, estimates=estimates, replicates=replicates, sizes=sizes)


def score_cells(
    key: UInt32[AnyArray, " 2"],
    tasks: Sequence[TaskRows],
    cells: Sequence[Cells],
    names: Sequence[str],
    schedule: Schedule,
    rule: IntervalRule,
) -> dict[str, CellScores]:
    """Each of these metrics on every cell, with its replicates."""
    # The influence on a cell is not that on a mean over runs, so it is not asked for.
    rule = replace(rule, skew_from_replicates=True)
    longest = max(map(len, itertools.chain(*cells)))
    planned = {i: planned_task(x, names, rule, longest) for i, x in enumerate(tasks) if cells[i]}
    traits = (x for (_, plan), _ in planned.values() for x in plan.traits)
    if not jax.enable_x64.value and any(x.needs_float64 for x in traits):
        with backends.in_float64():
            wide = score_cells(key, tasks, cells, names, schedule, rule)
        return {name: scored.in_float32() for name, scored in wide.items()}

    *first_cells, n_cells = [0, *itertools.accumulate(map(len, cells))]
    n_resamples = schedule.n_resamples

    def check_size(outputs: int) -> None:
        cure = "Ask for fewer resamples or values."
        check_fits("The replicates of all the runs", n_resamples * n_cells * outputs, cure)

    check_size(len(names))
    read = {i: _ReadTask.of(tasks[i], cells[i], names, *x) for i, x in planned.items()}
    stacks = list(_stacks(read, n_resamples))
    # NaN marks what is undefined or unknown in these steps, and is no fault to be debugged.
    with jax.debug_nans(False), raising_callers_errors():
        prepared, evidence = _set_up_all(key, stacks)
        # The number of outputs, for each stack and metric.
        widths = np.array([[x.sizes.shape[1] for x in by_metric] for by_metric in evidence])
        widest = widths.max(axis=0).tolist()
        check_size(sum(widest))
        scored = [CellScores.empty(len(tasks), n_cells, n, n_resamples) for n in widest]
        sums = [np.repeat(read[x.task].are_sums, n) for x, n in zip(stacks, widths, strict=True)]
        by_stack = _replicates(key, stacks, prepared, sums, schedule)
        for stack, by_metric, replicates in zip(stacks, evidence, by_stack, strict=True):
            task, first = read[stack.task], first_cells[stack.task] + stack.first
            axes = task.plan.computation.slice_axes
            tables = tables_of(by_metric, axes, replicates[:n_resamples])
            for i, scores in enumerate(scored):
                scores.fill(first, stack.n_cells, tables[i])
                scores.rules[stack.task] = task.rules[i]
                scores.layouts[stack.task] = ValueLayout.of(
                    by_metric[i].values, axes[i], task.plan.traits[i]
                )
    return dict(zip(names, scored, strict=True))


# 1. Read each task.


def planned_task(
    task: TaskRows, names: Sequence[str], rule: IntervalRule, rows_at_once: int | None
) -> tuple[Model, list[IntervalRule]]:
    """Its data and plan for these metrics, and the rule of each."""
    with task.blamed():
        data = task.call_data()
        data.rows_at_once = rows_at_once
        plan = plan_for([task.metrics[name] for name in names], data)
        options = RowArguments(data.sample_weight, data.mask)
        return (data, plan), rules_of(names, [plan], options, replace(rule, unit=task.unit_name))


@dataclass(frozen=True)
class _ReadTask:
    """A task's rows as its plan has read them, and how its cells' rows belong to units."""

    batch: Batch
    plan: Plan
    rules: list[IntervalRule]
    cells: Cells
    ids: Int[np.ndarray, " units"]
    unit_of_row: Int[np.ndarray, " rows"] | None  # None if the rows of every cell are the units.
    unit_name: str

    @classmethod
    def of(
        cls,
        task: TaskRows,
        cells: Cells,
        names: Sequence[str],
        model: Model,
        rules: list[IntervalRule],
    ) -> Self:
        data, plan = model
        with task.blamed():
            plan.check_usable(names, [Need("fewer rows", "several tasks or runs, or gaps")])
            batch = plan.batch_of(data)
        ids, unit_of_row = distinct_codes(task.unit), crossed(task.unit)
        in_order = np.arange(len(ids))
        if all(np.array_equal(unit_of_row[rows], in_order) for rows in cells):
            return cls(batch, plan, rules, cells, ids, None, task.unit_name)
        # The kernels for rows of equal weight take it that no resample misses all of them.
        have_all_units = (
            len(rows) >= len(ids) and np.bincount(unit_of_row[rows], minlength=len(ids)).all()
            for rows in cells
        )
        if not all(have_all_units):
            batch = replace(batch, filters=tuple(replace(x, uniform=False) for x in batch.filters))
        return cls(batch, plan, rules, cells, ids, unit_of_row, task.unit_name)

    @property
    def longest(self) -> int:
        return max(map(len, self.cells))

    @property
    def kind(self) -> Hashable:
        """Tasks of one kind can share a program."""
        leaves, structure = jax.tree.flatten(replace(self.batch, length=0, operands=()))
        types = [(x.shape[1:], x.dtype) for x in leaves]
        design = self.unit_of_row is None, self.unit_name, self.only_trials
        return self.plan.computation, structure, design, *types

    @property
    def only_trials(self) -> tuple[bool, ...]:
        return tuple(x.counts_only_trials for x in self.rules)

    @property
    def are_sums(self) -> list[bool]:
        return [x.traits.is_sum for x in self.rules]

    def stack(self, cells: Cells, size: int, length: int, room: int) -> tuple[PyTree, ...]:
        """The arrays of `_set_up` for these cells, padded to `size` cells of `length` rows.

        The ids are padded to `room` units.
        """
        rows = np.full((size, length), -1, np.int32)
        for padded, of_cell in zip(rows, cells, strict=False):
            padded[: len(of_cell)] = of_cell
        inputs, filters = jax.tree.map(lambda x: x[rows], (self.batch.inputs, self.batch.filters))
        filters = tuple(replace(x, masks=(Encoded(rows >= 0), *x.masks)) for x in filters)
        batch = replace(self.batch, inputs=inputs, filters=filters, length=length, operands=())
        of_row = None if self.unit_of_row is None else self.unit_of_row[rows]
        ids = pad_rows(self.ids.astype(np.uint32), room)
        return batch, self.batch.operands, of_row, ids, np.int32(len(self.ids))


# 2. Stack its cells, in a few shapes.


class _CellStack(NamedTuple):
    """`n_cells` of a task's cells from `first` on, as a program takes them."""

    task: int
    first: int
    n_cells: int
    design: Design
    only_trials: tuple[bool, ...]
    arrays: tuple[PyTree, ...]


def _stacks(tasks: Mapping[int, _ReadTask], n_resamples: int) -> Iterator[_CellStack]:
    """The longest of each kind come first, so that the threads finish together."""
    by_kind = collections.defaultdict(list)
    for number in sorted(tasks, key=lambda number: -tasks[number].longest):
        by_kind[tasks[number].kind].append(number)
    for numbers in by_kind.values():
        counts, rows = np.array([(len(tasks[i].cells), tasks[i].longest) for i in numbers]).T
        size = _stack_size(counts, rows)
        passes = -(-counts // size) * size * n_resamples  # Over each row, with the padded cells.
        for members in np.split(numbers, _size_classes(rows, passes)):
            first = tasks[members[0]]
            length = fine_bucket(first.longest)
            room = fine_bucket(max(len(tasks[i].ids) for i in members))
            sampler = SharedUnitSampler(room, first.unit_name)
            design = Design((first.plan.computation,), (), sampler, units_within_slices=False)
            for number in members.tolist():
                task = tasks[number]
                for start in range(0, len(task.cells), size):
                    cells = task.cells[start : start + size]
                    arrays = task.stack(cells, size, length, room)
                    yield _CellStack(number, start, len(cells), design, first.only_trials, arrays)


def _stack_size(counts: Int[np.ndarray, " tasks"], rows: Int[np.ndarray, " tasks"]) -> int:
    """The cells in a stack. A task's last stack is padded, and each stack makes the draws anew."""
    sizes = np.arange(1, min(counts.max(), _MOST_STACKED) + 1)[:, None]
    n_stacks = -(-counts // sizes)
    costs = (n_stacks * (sizes + _DRAW_COST) * rows).sum(axis=1)
    return int(sizes[costs.argmin(), 0])


def _size_classes(rows: Int[np.ndarray, " tasks"], passes: Int[np.ndarray, " tasks"]) -> list[int]:
    """Where to cut tasks of falling `rows` into classes, each of which is padded to its first.

    It minimises the padded work plus a price for each class, by dynamic programming. Only the
    first task of each bucket can begin a class, so the search is short however many there are:

        best[start] = min over end of (price + rows[start] * sum(passes[start:end]) + best[end])
    """
    price = np.clip(float(rows @ passes) / 3, _NEVER_WORTH_COMPILING, _ALWAYS_WORTH_COMPILING)
    lengths = np.array([fine_bucket(int(n)) for n in rows])
    starts = np.flatnonzero(np.diff(lengths, prepend=0)).tolist()
    before = np.concatenate([[0], np.cumsum(passes, dtype=float)])
    # For the tasks from each start on: their least cost, and the cuts that give it.
    best: dict[int, tuple[float, list[int]]] = {len(rows): (0.0, [])}
    for start in reversed(starts):
        best[start] = min(
            (price + lengths[start] * (before[end] - before[start]) + cost, [end, *cuts])
            for end, (cost, cuts) in best.items()
        )
    _, cuts = best[0]
    return cuts[:-1]  # The last is the end of all the tasks.


# 3. Prepare each stack, and find its estimates.


def _set_up_all(
    key: UInt32[AnyArray, " 2"], stacks: Sequence[_CellStack]
) -> tuple[Sequence[Prepared], Sequence[list[Evidence]]]:
    """What each stack's replicates need, and its estimates. The programs compile side by side."""
    effort = Effort.SET_UP if len(stacks) < _MANY_STACKS else Effort.USUAL
    programs = [
        start_compiling(_set_up, (x.design, x.only_trials), key, *x.arrays, effort=effort)
        for x in stacks
    ]

    def of_stack(number: int) -> tuple[Prepared, list[Evidence]]:
        prepared, evidence = programs[number](key, *stacks[number].arrays)
        return prepared, jax.device_get(evidence)

    results = threaded_map(of_stack, range(len(stacks)), backends.budget().threads)
    prepared, evidence = zip(*results, strict=True)
    return prepared, evidence


def _set_up(
    static: tuple[Design, tuple[bool, ...]],
    key: UInt32[Array, " 2"],
    batch: Batch,
    operands: Sequence[Sequence[Array]],
    of_row: Int[Array, "cells rows"] | None,
    ids: UInt32[Array, " units"],
    n_units: Int[Array, ""],
) -> tuple[Prepared, list[Evidence]]:
    """The program that prepares a stack's cells, one after another, and finds their estimates."""
    design, only_trials = static
    tickets = group_tickets(key, jnp.stack([jnp.zeros_like(ids), ids], axis=1))
    frame = SamplingFrame(n_units, details=tickets)

    def of_cell(batch: Batch, of_row: Array | None) -> Stack:
        batch = replace(batch, operands=operands)
        return prepare_on(frame._replace(of_row=of_row), design, batch)

    prepared = Prepared(frame, [in_turn(of_cell, batch, of_row)])
    with_influence = (False,) * len(only_trials)
    return prepared, evidence_of((design, with_influence, only_trials, False), prepared, None)


# 4. Draw its replicates.


def _replicates(
    key: UInt32[AnyArray, " 2"],
    stacks: Sequence[_CellStack],
    prepared: Sequence[Prepared],
    are_sums: Sequence[Bool[np.ndarray, " _outputs"]],
    schedule: Schedule,
) -> Iterator[Float[np.ndarray, "at_least_n_resamples cells outputs"]]:
    """Of each stack. Each turn of its loop is a word of replicates, as the sampler draws them."""
    loops = []
    for stack, ready, sums in zip(stacks, prepared, are_sums, strict=True):
        cost = cost_of(stack.design, ready)
        flags = tuple(sums.tolist()) if sums.any() else ()
        score = bind(_chunk, design=stack.design, sums=flags)
        loops.append((score, ready, Cost(LANES * cost.work, LANES * cost.held, cost.passes)))
    words = replace(schedule, n_resamples=-(-schedule.n_resamples // LANES))
    return (x.reshape(-1, *x.shape[2:]) for x in run_loops(loops, key, words))


def _chunk(
    prepared: Prepared,
    key: Array,
    numbers: Int[Array, " words"],
    *,
    design: Design,
    sums: tuple[bool, ...],
) -> Float[Array, "words lanes cells outputs"]:
    """The outputs that are `sums` are scaled to the cell's own number of units.

    Poisson draws have a random number, which would otherwise be nearly all of a sum's variance.
    """
    drawn = design.sampler.draw(prepared.frame, key, numbers)
    values = score_drawn(design, prepared, drawn)
    if sums:
        members = _members(prepared).astype(values.dtype)
        counted = jnp.einsum("ru,cu->rc", drawn.counts.astype(values.dtype), members)
        scale = ratio(jnp.broadcast_to(members.sum(axis=1), counted.shape), counted)
        values *= jnp.where(np.array(sums)[None, None], scale[..., None], 1)
    return values.reshape(len(numbers), LANES, *values.shape[1:])


def _members(prepared: Prepared) -> Bool[Array, "cells units"]:
    """Which units have any weight in each cell."""

    def of_cell(scopes: Sequence) -> Array:
        totals = (flat(x.totals(jnp.ones_like(x.weights)), 1).sum(axis=1) for x in scopes)
        return jnp.asarray(sum(totals)) > 0

    return jax.vmap(of_cell)(prepared.stacks[0].units)
