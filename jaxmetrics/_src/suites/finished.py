"""A benchmark of finished scores, in which each row is a cell and no item is known.

`mean`, and any metric of several arguments, gives each row a value, and the benchmark reports the
means of those. Any other metric of one argument, such as `interquartile_mean`, is not the mean of
anything. It summarises a model's scores, and is bootstrapped as Agarwal et al. (2021) do: the runs
are redrawn within each task, or else the tasks are.
"""

import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree, UInt32

from jaxmetrics._src.core.numerics import flat, working_float
from jaxmetrics._src.core.programs import run
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.engine.computation import Computation, OnRows
from jaxmetrics._src.engine.metric import Builtin, Metric
from jaxmetrics._src.engine.plan import plan_for
from jaxmetrics._src.inference.bootstrap import resample
from jaxmetrics._src.inference.replicates import Schedule
from jaxmetrics._src.inference.study import Model, RowArguments
from jaxmetrics._src.inputs.batch import Batch, coarse_bucket, padded
from jaxmetrics._src.inputs.columns import Column
from jaxmetrics._src.intervals.expanded import Sizes
from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.intervals.reports import EntryTable, ValueLayout
from jaxmetrics._src.metrics.values import mean
from jaxmetrics._src.metrics.wrappers import On, per_code, selections
from jaxmetrics._src.results.types import Difference, Interval
from jaxmetrics._src.suites.cells import Scored, planned_task
from jaxmetrics._src.suites.long_table import MASK, WEIGHT, TaskRows, joined_tables, table_rows
from jaxmetrics._src.suites.means import CellScores, differences_of, moments_without_skew
from jaxmetrics._src.suites.runs import Grid, Sides, along, changed
from jaxmetrics._src.summaries.base import Need
from jaxmetrics._src.summaries.callers import raising_callers_errors

_EXACT = 1e9  # The size of a score that is held fixed, beside one that is not.


def is_summary(metric: Metric) -> bool:
    return not _is_mean(metric) and all(len(read.names) == 1 for read in selections(metric))


def _is_mean(metric: Metric) -> bool:
    inner = metric.inner if isinstance(metric, On) else None
    return isinstance(inner, Builtin) and inner.function is mean


def score_rows(
    tasks: Sequence[TaskRows], name: str, rule: IntervalRule, *, by_model: int | None
) -> tuple[Scored, Float[np.ndarray, " rows_and_none"]]:
    """The metric on each row, and the rows' weights.

    With `by_model`, the number of models, it is on each model's rows of each task instead.
    """
    # A mean has no classes to learn from a task, so one call serves all the tasks that it scores.
    together: dict[Hashable, list[int]] = {}
    for i, task in ((i, task) for i, task in enumerate(tasks) if len(task.source)):
        metric = task.metrics[name]
        is_alone = by_model or not _is_mean(metric)
        types = [
            (x.shape[1:], x.values.dtype) for x in jax.tree.leaves(task.table[metric.entries[0]])
        ]
        together.setdefault(i if is_alone else (metric, MASK in task.table, *types), []).append(i)

    rules: list[IntervalRule | None] = [None] * len(tasks)
    layouts: list[ValueLayout | None] = [None] * len(tasks)
    row_starts = np.cumsum([0, *(len(task.source) for task in tasks)])
    starts = by_model * np.arange(len(tasks) + 1) if by_model else row_starts
    weights, by_call = np.zeros(row_starts[-1] + 1), []
    for members in together.values():
        alike = [tasks[i] for i in members]
        try:
            values, row_weights, task_rule, layout = _scored(
                _joined(alike, name), name, rule, by_model
            )
        except ValueError:
            for task in alike:  # So that the error names the task.
                _scored(task, name, rule, by_model)
            raise
        weights[np.r_[tuple(slice(*row_starts[i : i + 2]) for i in members)]] = row_weights
        by_call.append((np.r_[tuple(slice(*starts[i : i + 2]) for i in members)], values))
        for i in members:
            rules[i], layouts[i] = task_rule, layout

    scores = CellScores.empty(
        starts[-1], max(x.shape[1] for _, x in by_call), working_float(), None
    )
    for places, values in by_call:
        scores.estimates[places, : values.shape[1]] = values
    return Scored(scores, rules, layouts), weights


def _joined(tasks: Sequence[TaskRows], name: str) -> TaskRows:
    """With the table of them all, for one metric. Nothing else of it is of use."""
    if len(tasks) == 1:
        return tasks[0]
    metric = tasks[0].metrics[name]
    entries = {*metric.entries, *metric.id_entries, WEIGHT, MASK} & tasks[0].table.keys()
    table = joined_tables([{entry: task.table[entry] for entry in entries} for task in tasks])
    return replace(tasks[0], table=table, source=np.concatenate([x.source for x in tasks]))


def _scored(
    task: TaskRows, name: str, rule: IntervalRule, by_model: int | None
) -> tuple[
    Float[np.ndarray, "values outputs"], Float[np.ndarray, " rows"], IntervalRule, ValueLayout
]:
    model, (rule,) = planned_task(task, [name], rule, rows_at_once=None if by_model else 1)
    data, plan = model
    with raising_callers_errors(), task.blamed(), jax.debug_nans(False):
        batch = plan.batch_of(data)
        if by_model:
            values = _of_each_model(task, task.metrics[name], model, by_model)
        else:
            plan.check_usable([name], [Need("fewer rows", "finished scores")])
            values = jax.device_get(
                run(_of_each_row, plan.computation, padded(batch, coarse_bucket))
            )
    axes = len(plan.computation.outputs[0].formula.slice_shape)
    numbers, weights = flat(values, 1 + axes), data.host_weights(plan.inputs.scopes[0])
    assert weights is not None  # A benchmark is never traced.
    return (
        numbers.reshape(len(numbers), -1)[: by_model or batch.length],
        weights.reshape(len(weights), -1).mean(axis=1),
        rule,
        ValueLayout.of(values, axes, rule.traits),
    )


def _of_each_row(computation: Computation, batch: Batch) -> PyTree:
    return OnRows(computation, batch.rows()[0]).of_each_row()[0]


def _of_each_model(task: TaskRows, metric: Metric, whole: Model, n_models: int) -> PyTree:
    """With a first axis of models, and NaN for one that has no row."""
    all_data, plan = whole
    if not plan.computation.opaque:
        sliced = per_code(metric, all_data.shared, "model", task.model, n_models)
        return jax.device_get(plan_for([sliced], all_data).values(all_data)[0])

    # The caller's function may take no weights, and must then be given just the model's rows.
    def of_model(model: int) -> PyTree:
        data = task.call_data(table_rows(task.table, task.model == model))
        return jax.device_get(plan_for([metric], data).values(data)[0])

    values = {model: of_model(model) for model in np.unique(task.model).tolist()}
    absent = jax.tree.map(lambda x: x * np.nan, values[task.model[0]])
    return jax.tree.map(lambda *x: np.stack(x), *(values.get(i, absent) for i in range(n_models)))


@dataclass(frozen=True)
class Summaries:
    """The intervals of one metric that summarises scores. Its methods are those of `Means`."""

    name: str
    tasks: Sequence[TaskRows]  # Their rows, end to end, are the grid's cells.
    estimates: Float[np.ndarray, "models tasks outputs"]
    key: UInt32[AnyArray, " 2"]
    schedule: Schedule

    def task_estimates(self) -> Float[np.ndarray, "models tasks outputs"]:
        return self.estimates

    def scores(self, grid: Grid, sides: Sides, rule: IntervalRule) -> Interval:
        rule = _rule_of_summary(grid, rule)
        return self._table(grid, sides, rule).intervals(rule)

    def differences(
        self, grid: Grid, sides: Sides, pairs: Int[np.ndarray, "pairs 2"], rule: IntervalRule
    ) -> tuple[Difference, Float[AnyArray, "n_resamples sides outputs"]]:
        """A side with one run on every task is held fixed, so its pair rests on the other."""
        rule = _rule_of_summary(grid, rule)
        table = self._table(grid, sides, rule)
        is_fixed = (grid.runs(sides).max(axis=0) == 1)[:, None] & (not grid.tasks_vary)
        exact = dict.fromkeys(Sizes._fields, _EXACT) | {"part": 1, "varying": 1, "estimated": 0}
        sizes = (np.where(is_fixed, exact[k], x) for k, x in table.sizes._asdict().items())
        table = table._replace(
            sizes=Sizes(*sizes),
            moments=table.moments._replace(df=np.where(is_fixed, _EXACT, table.moments.df)),
        ).map(lambda x: x.astype(table.estimate.dtype))
        tested, both_fixed = differences_of(table, pairs, rule), is_fixed[pairs].all(axis=1)
        unknown = dict.fromkeys(("low", "high", "p_value", "p_adjusted"), np.nan) | {"n_units": 1}
        fields = {k: np.where(both_fixed, x, vars(tested)[k]) for k, x in unknown.items()}
        return changed(tested, **fields), table.replicates

    def _table(self, grid: Grid, sides: Sides, rule: IntervalRule) -> EntryTable:
        """Sides that have the same runs are drawn together, and others by keys of their own."""
        alike: dict[bytes, list[int]] = {}
        for number, side in enumerate(sides.T >= 0):
            if side.any():
                alike.setdefault(side.tobytes(), []).append(number)
        tables = []
        for pattern, members in alike.items():
            # Redrawn tasks are the same for all sides, whatever runs they have.
            salt = np.array([0, 0 if grid.tasks_vary else zlib.crc32(pattern)], np.uint32)
            tables.append(self._resampled(grid, sides[:, members], self.key ^ salt, rule))

        outputs = tables[0].estimate.shape[1] if tables else self.estimates.shape[2]
        nan = np.full((1, outputs), np.nan, self.estimates.dtype)
        replicates = np.repeat(nan[None], self.schedule.n_resamples, axis=0)
        sizes = Sizes(*[np.zeros_like(nan)] * len(Sizes._fields))
        tables.append(EntryTable(nan, replicates, sizes, moments_without_skew(nan, nan)))
        places = np.full(sides.shape[1], -1)
        order = [number for members in alike.values() for number in members]
        places[order] = np.arange(len(order))
        return jax.tree.map(lambda *x: np.concatenate(x, axis=-2).take(places, axis=-2), *tables)

    def _resampled(self, grid: Grid, sides: Sides, key: AnyArray, rule: IntervalRule) -> EntryTable:
        """Of sides that all have the same slots."""
        slots, runs = sides[:, 0] >= 0, grid.runs(sides)[:, 0]
        task_of_row, cells, runs = grid.task_of_slot[slots], sides[slots], runs[runs > 0]
        first_task = grid.task or 0
        metric = self.tasks[first_task + task_of_row[0]].metrics[self.name]
        table = self._all_rows if grid.task is None else self.tasks[grid.task].table
        tables = [table_rows(table, x - self._first_cells[first_task]) for x in cells.T]

        # Each task's scores get its share of the weight, and their total weight stays as it was.
        shares = (grid.run_shares(sides) * grid.task_shares(sides)[grid.task_of_slot])[slots]
        factors = shares * grid.cell_weights[cells].sum(axis=0) / grid.cell_weights[cells]
        for rows, factor in (
            zip(tables, factors.T, strict=True) if not np.allclose(factors, 1) else ()
        ):
            given = rows[WEIGHT].values if WEIGHT in rows else np.ones(len(factor))
            rows[WEIGHT] = Column("sample_weight", given * along(factor, given))

        weight, mask = (name if name in tables[0] else None for name in (WEIGHT, MASK))
        options = RowArguments(weight, mask)
        if grid.tasks_vary and runs.max() > 1:
            options = options._replace(groups=task_of_row)
        elif not grid.tasks_vary and len(runs) > 1:
            options = options._replace(strata=task_of_row)
        given_by_side = {i: [rows] for i, rows in enumerate(tables)}
        shared = self.tasks[0].call_data(tables[0]).shared
        drawn = resample(
            key, {self.name: metric}, given_by_side, options, self.schedule, rule, shared=shared
        )
        (summarised,) = drawn.by_metric()
        summarised = summarised.map(lambda x: x[..., list(drawn.rows.values()), :])
        if grid.tasks_vary or runs.max() == 1:
            return summarised

        # Where the influence does not tell, the tasks that have several runs are taken as alike.
        several, moments = runs[runs > 1], summarised.moments
        widening = np.where(moments.df > 0, moments.widening, np.mean(several / (several - 1)))
        widening *= 1 + several.mean() / (grid.n_folds - 1) if grid.n_folds else 1
        df = np.where(moments.df > 0, moments.df, np.sum(several - 1))
        summarised = summarised._replace(moments=moments._replace(widening=widening, df=df))
        return summarised.map(lambda x: x.astype(summarised.estimate.dtype))

    @cached_property
    def _all_rows(self) -> Mapping[Hashable, Any]:
        return _joined([task for task in self.tasks if len(task.source)], self.name).table

    @cached_property
    def _first_cells(self) -> Int[np.ndarray, " tasks"]:
        return np.cumsum([0, *(len(task.source) for task in self.tasks)])


def _rule_of_summary(grid: Grid, rule: IntervalRule) -> IntervalRule:
    """A few runs need the expanded interval, even of a function that has no influence."""
    is_opaque = rule.method != "expanded"
    unit = "tasks" if grid.tasks_vary else "runs"
    return replace(rule, method="expanded", skew_from_replicates=is_opaque, unit=unit)
