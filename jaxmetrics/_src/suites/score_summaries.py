"""Intervals for a metric that summarises a model's finished scores, such as `interquartile_mean`.

The metric is taken of the scores of all the tasks at once, weighted so that each task has its share
whatever its runs. Beside a task with three runs, a task's lone run weighs as much as those three.

**Within tasks.** The runs are redrawn within each task, as by Agarwal et al. (2021), or with
`random_tasks=True` the tasks are. That is an ordinary bootstrap, with tasks as strata or as groups.

**Jointly.** That bootstrap misses two things: a seed that is good at every task, and all the noise
of a lone run. So a second one draws run ids, the same for all the tasks, and moves each lone run by
noise that it borrows from the others. If it draws the ids 2, 2 and 0:

    task x    5 6 9     becomes    9 9 5
    task y    1 2 4                4 4 1
    task z    7                    7 + noise

With J runs, its variance times J / (J - 1) gives Student's interval, and the wider one is kept.
Redrawn tasks show all of that variance but what the tasks share, so there that part is added.
"""

import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree, UInt32

from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.engine.metric import Metric
from jaxmetrics._src.engine.plan import plan_for
from jaxmetrics._src.inference.bootstrap import resample
from jaxmetrics._src.inference.replicates import Schedule
from jaxmetrics._src.inference.study import RowArguments
from jaxmetrics._src.inputs.columns import Column, is_text
from jaxmetrics._src.intervals.expanded import Sizes
from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.intervals.reports import EntryTable
from jaxmetrics._src.metrics.wrappers import selections
from jaxmetrics._src.results.types import Difference, Interval
from jaxmetrics._src.suites.finished import flat_value, joined_tasks
from jaxmetrics._src.suites.grid import Grid, Sides, along, chunks
from jaxmetrics._src.suites.means import differences_of, moments_without_skew
from jaxmetrics._src.suites.student import AnyInterval, Variation, added_variance, changed
from jaxmetrics._src.suites.task_rows import MASK, WEIGHT, TaskRows, crossed, table_rows
from jaxmetrics._src.summaries.base import Need

_EXACT = 1e9  # The size of a score that is held fixed, beside one that is not.
_JOINT_REPLICATES = 256  # Their variance is then known to 9%, and that of 5 runs only to 70%.


@dataclass(frozen=True)
class SummaryEstimator:
    """The intervals of a metric that summarises scores. It has the methods of `MeanEstimator`."""

    name: str
    tasks: Sequence[TaskRows]  # Their rows, end to end, are the grid's cells.
    suite_grid: Grid  # The methods take this, or one task's part of it.
    estimates: Float[np.ndarray, "models tasks outputs"]
    is_sum: bool
    key: UInt32[AnyArray, " 2"]
    schedule: Schedule

    def task_estimates(self) -> Float[np.ndarray, "models tasks outputs"]:
        return self.estimates

    def task_replicates(self) -> None:
        """There are no items to redraw."""

    def cell_values(self) -> Float[np.ndarray, " cells_and_none"] | None:
        """The scores themselves, if each is one number. A summary moves as they all do."""
        by_task = [x.table[x.metrics[self.name].entries[0]] for x in self.tasks]
        if any(not isinstance(x, Column) or x.ndim > 1 or is_text(x.values) for x in by_task):
            return None
        return np.concatenate([*(x.with_nan().values for x in by_task), [0]], dtype=float)

    def scores(self, grid: Grid, sides: Sides, rule: IntervalRule) -> Interval:
        rule = _rule_of_summary(grid, rule)
        scores = self._table(grid, sides, rule).intervals(rule)
        scores = self._widened(scores, grid, sides, None, rule)
        if not grid.runs_vary:
            return scores
        # It is no mean of runs, so it has no standard deviation of theirs to show.
        return replace(scores, _run_sd=np.full_like(scores.estimate, np.nan))  # type: ignore[arg-type]

    def differences(
        self, grid: Grid, sides: Sides, pairs: Int[np.ndarray, "pairs 2"], rule: IntervalRule
    ) -> tuple[Difference, Float[AnyArray, "n_resamples sides outputs"]]:
        """A side with one run on every task is held fixed, so its pair rests on the other."""
        rule = _rule_of_summary(grid, rule)
        table = self._table(grid, sides, rule)
        is_fixed = (grid.runs(sides).max(axis=0) == 1)[:, None] & (not grid.tasks_vary)
        table = _as_exact(table, is_fixed)
        tested, both_fixed = differences_of(table, pairs, rule), is_fixed[pairs].all(axis=1)
        unknown = dict.fromkeys(("low", "high", "p_value", "p_adjusted"), np.nan) | {"n_units": 1}
        fields = {k: np.where(both_fixed, x, vars(tested)[k]) for k, x in unknown.items()}
        return self._widened(changed(tested, **fields), grid, sides, pairs, rule), table.replicates

    # With the runs redrawn within each task, or the tasks redrawn.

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

        # A last row of NaN, which the place -1 picks, stands for the sides that have no cell.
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
        runs = grid.runs(sides)[:, 0]
        task_of_row, runs = grid.task_of_slot[sides[:, 0] >= 0], runs[runs > 0]
        metric, tables = self._weighted_rows(grid, sides)
        weight, mask = (name if name in tables[0] else None for name in (WEIGHT, MASK))
        options = RowArguments(weight, mask)
        if grid.tasks_vary and runs.max() > 1:
            options = options._replace(groups=task_of_row)
            self._check_usable(grid, Need("fewer rows", "random_tasks=True of several runs"))
        elif not grid.tasks_vary and len(runs) > 1:
            options = options._replace(strata=task_of_row)
        given_by_side = {i: [rows] for i, rows in enumerate(tables)}
        shared = self.tasks[0].call_data(tables[0]).shared
        drawn = resample(
            key, {self.name: metric}, given_by_side, options, self.schedule, rule, shared=shared
        )
        (summarised,) = drawn.by_metric()
        summarised = summarised.map(lambda x: x[..., list(drawn.rows.values()), :])
        if rule.traits.tails and grid.shares_runs:
            summarised = self._with_seeds_as_units(grid, sides, summarised)
        if grid.tasks_vary or runs.max() == 1:
            return summarised

        # Where the influence does not tell, the tasks that have several runs are taken as alike.
        several, moments = runs[runs > 1], summarised.moments
        widening = np.where(moments.df > 0, moments.widening, np.mean(several / (several - 1)))
        if grid.n_folds:
            widening *= 1 + several.mean() / (grid.n_folds - 1)
        df = np.where(moments.df > 0, moments.df, np.sum(several - 1))
        summarised = summarised._replace(moments=moments._replace(widening=widening, df=df))
        return summarised.map(lambda x: x.astype(summarised.estimate.dtype))

    def _with_seeds_as_units(self, grid: Grid, sides: Sides, table: EntryTable) -> EntryTable:
        """A quantile's tail may lie in a few seeds, if those are good or bad at all the tasks.

        So the scores count for fewer, by the factor by which that raises their mean's variance.
        """
        if (values := self.cell_values()) is None:
            return table
        deviations = grid.run_deviations(values[sides], sides, grid.task_shares(sides))
        jointly, apart = ((x**2).sum(axis=0) for x in (grid.run_sums(deviations), deviations))
        n_scores = (sides >= 0).sum(axis=0) / np.fmax(jointly / apart, 1)
        effective = np.fmin(table.sizes.effective, n_scores[:, None].astype(table.estimate.dtype))
        return table._replace(sizes=table.sizes._replace(effective=effective))

    # With the runs redrawn in all the tasks at once.

    def _widened(
        self,
        within_tasks: AnyInterval,
        grid: Grid,
        sides: Sides,
        pairs: Int[np.ndarray, "pairs 2"] | None,
        rule: IntervalRule,
    ) -> AnyInterval:
        """For what redrawing the runs within each task cannot show, by `_redrawn_runs`."""
        runs, present = grid.runs(sides), sides >= 0
        models = self._model_of_cell[sides.max(axis=0)]
        suite_runs = runs  # Those that a side can borrow from.
        if self._are_alike:
            suite_runs = self.suite_grid.runs(self.suite_grid.cells)[:, models]
        shares_ids = (grid.run_sums(present * 1) > 1).any(axis=0)
        has_several = present.any(axis=0) & (suite_runs > 1).any(axis=0)
        if not (has_several & (shares_ids | (runs == 1).any(axis=0))).any():
            return within_tasks

        # The runs that show the variance are the side's, unless it has to borrow them all.
        showing = np.where((runs > 1).any(axis=0) & (grid.task is None), runs, suite_runs)
        df_by_task = np.maximum(showing - 1, 0)
        # A task of J runs brings 1 / J of the variance, so those with few runs count most.
        parts = np.where(showing > 1, 1 / showing, 0)
        typical_runs = parts.sum(axis=0) / (parts / np.maximum(df_by_task, 1)).sum(axis=0) + 1
        widening = typical_runs / (typical_runs - 1)
        if grid.n_folds:
            widening *= 1 + typical_runs / (grid.n_folds - 1)
        df = np.where(shares_ids, typical_runs - 1, df_by_task.sum(axis=0))
        df = np.where(has_several, df, np.inf)
        df = (df if pairs is None else df[pairs].min(axis=1))[:, None]

        def run_variance(jointly: bool) -> Float[np.ndarray, "entries outputs"]:
            shape = _JOINT_REPLICATES, sides.shape[1], within_tasks.estimate.shape[1]
            replicates = np.zeros(shape)
            for side in np.flatnonzero(has_several):
                drawn = self._redrawn_runs(grid, sides[:, side], models[side], jointly)
                replicates[:, side] = drawn * np.sqrt(widening[side])
            if pairs is None:
                return _variance(replicates)
            return _variance_of_differences(replicates, pairs)

        def widened(interval: AnyInterval, variance: np.ndarray, df: np.ndarray) -> AnyInterval:
            variance = np.where(variance > 0, variance, np.nan)
            df, n_units = np.broadcast_to(df, variance.shape), np.asarray(interval.n_units)
            return Variation(variance, df, n_units).wider_of(interval, rule)

        of_runs = run_variance(jointly=not grid.n_folds)
        interval = widened(within_tasks, of_runs, df)
        if not (grid.tasks_vary and grid.shares_runs):
            return interval
        df_of_tasks = np.maximum(np.asarray(within_tasks.n_units) - 1, 1)
        shared = np.fmax(of_runs - run_variance(jointly=False), 0) * (1 + 1 / df_of_tasks)
        of_tasks = np.asarray(within_tasks.std_error, float) ** 2 * (1 + 1 / df_of_tasks)
        both, df = added_variance(of_tasks, df_of_tasks, shared, df)
        return widened(interval, np.where(shared > 0, both, 0), df)

    def _redrawn_runs(
        self, grid: Grid, side: Int[np.ndarray, " slots"], model: int, jointly: bool
    ) -> Float[np.ndarray, "replicates outputs"]:
        """The summary of one side, with its runs redrawn: `jointly`, by the same ids in all tasks.

        A seed that is good at every task then moves them all together. A task that lacks a drawn
        id takes any of its runs. A lone run moves by `_borrowed_noise`.
        """
        present = side >= 0
        task = crossed(grid.task_of_slot[present])
        run = crossed(grid.run_of_slot[present]) if jointly else np.arange(len(task))
        # Sides that have the same runs are paired by getting the same draws.
        rng = np.random.default_rng([*self.key.tolist(), zlib.crc32(present.tobytes())])
        drawn = _rows_of_redrawn_ids(rng, task, run)

        metric, (table,) = self._weighted_rows(grid, side[:, None])
        reads = selections(metric)
        moved = {
            name: jax.tree.map(lambda x: x.with_nan().values[drawn], table[name])
            for read in reads
            for name in (*read.names, read.mask, MASK)
            if name in table
        }
        is_lone = np.bincount(task)[task] == 1
        if is_lone.any():
            rng = np.random.default_rng([*self.key.tolist(), model])

            def with_noise(values: np.ndarray, of_suite: Column) -> np.ndarray:
                noise = _borrowed_noise(rng, self.suite_grid, of_suite, model, run)
                return values + noise * along(is_lone[None], noise)

            for name in dict.fromkeys(read.names[0] for read in reads):
                moved[name] = jax.tree.map(with_noise, moved[name], self._all_rows[name])

        def value(trees: Sequence[PyTree]) -> AnyArray:
            columns = {
                name: jax.tree.map(lambda x, old: Column(old.name, x), tree, table[name])
                for name, tree in zip(moved, trees, strict=True)
            }
            return flat_value(metric, self._task(grid).call_data({**table, **columns}))

        return np.asarray(jax.vmap(value)(jax.tree.map(jnp.asarray, list(moved.values()))), float)

    # The rows that a side is of.

    def _weighted_rows(self, grid: Grid, sides: Sides) -> tuple[Metric, list[dict[Hashable, Any]]]:
        """The metric, and the rows of each of some sides that all have the same slots."""
        slots, task = sides[:, 0] >= 0, self._task(grid)
        cells, metric = sides[slots], task.metrics[self.name]
        table = self._all_rows if grid.task is None else task.table
        tables = [table_rows(table, x - self._first_cells[grid.task or 0]) for x in cells.T]

        # Each task's scores get its share of the weight, and their total weight stays as it was.
        task_shares = grid.task_shares(sides)[grid.task_of_slot][slots]
        weights = grid.cell_weights[cells]
        factors = grid.run_shares(sides)[slots] * task_shares * weights.sum(axis=0) / weights
        if self.is_sum:  # A task that has more runs has more to add up.
            factors = task_shares * (grid.runs(sides) > 0).sum(axis=0)
        if np.allclose(factors, 1):
            return metric, tables
        uneven = "tasks that differ in their numbers of runs or in task_weight"
        self._check_usable(grid, Need("weights", uneven))
        for rows, factor in zip(tables, factors.T, strict=True):
            given = rows[WEIGHT].values if WEIGHT in rows else np.ones(len(factor))
            rows[WEIGHT] = Column("sample_weight", given * along(factor, given))
        return metric, tables

    def _check_usable(self, grid: Grid, need: Need) -> None:
        """Refuse a function of the caller's in words of the call, and not of what is made of it."""
        task = self._task(grid)
        try:
            plan_for([task.metrics[self.name]], task.call_data()).check_usable([self.name], [need])
        except ValueError:
            raise ValueError(
                f"{self.name} takes no weights, which it needs for {need.words}. Give it a "
                "parameter sample_weight, as in jnp.average(x, weights=sample_weight)."
            ) from None

    def _task(self, grid: Grid) -> TaskRows:
        """That of the grid, or the first that it has a score of."""
        first = grid.task_of_slot[(grid.cells >= 0).any(axis=1).argmax()]
        return self.tasks[first if grid.task is None else grid.task]

    @cached_property
    def _are_alike(self) -> bool:
        """Whether the tasks' scores are of one kind, so that one task can borrow from another."""

        def kind(task: TaskRows) -> Hashable:
            metric = task.given_metrics[self.name]
            columns = jax.tree.leaves([task.table[name] for name in metric.entries])
            return metric, *(x.shape[1:] for x in columns)

        return len(set(map(kind, self.tasks))) == 1

    @cached_property
    def _model_of_cell(self) -> Int[np.ndarray, " cells"]:
        return np.concatenate([task.model for task in self.tasks])

    @cached_property
    def _all_rows(self) -> Mapping[Hashable, Any]:
        return joined_tasks([task for task in self.tasks if len(task.source)], self.name).table

    @cached_property
    def _first_cells(self) -> Int[np.ndarray, " tasks"]:
        return np.cumsum([0, *(len(task.source) for task in self.tasks)])


def _as_exact(table: EntryTable, is_fixed: Bool[np.ndarray, "sides 1"]) -> EntryTable:
    """With the fixed sides resting on endless data, so that they widen no pair's interval."""
    exact = dict.fromkeys(Sizes._fields, _EXACT) | {"part": 1, "varying": 1, "estimated": 0}
    sizes = Sizes(*(np.where(is_fixed, exact[k], x) for k, x in table.sizes._asdict().items()))
    moments = table.moments._replace(df=np.where(is_fixed, _EXACT, table.moments.df))
    dtype = table.estimate.dtype
    return table._replace(sizes=sizes, moments=moments).map(lambda x: x.astype(dtype))


def _rows_of_redrawn_ids(
    rng: np.random.Generator, task: Int[np.ndarray, " rows"], run: Int[np.ndarray, " rows"]
) -> Int[np.ndarray, "replicates rows"]:
    """The row of its own task that replaces each row, if each run id is replaced by a drawn one."""
    n_runs, n_ids = np.bincount(task), run.max() + 1
    row_of = np.full((len(n_runs), n_ids), -1)
    row_of[task, run] = np.arange(len(task))
    drawn_ids = rng.integers(n_ids, size=(_JOINT_REPLICATES, n_ids))
    drawn = row_of[task, drawn_ids[:, run]]
    first_of_task = np.searchsorted(task, task)
    # One choice for each id, so that tasks which lack the same ids still move together.
    choices = rng.random(drawn_ids.shape)[:, run]
    any_run = first_of_task + (choices * n_runs[task]).astype(int)
    return np.where(drawn >= 0, drawn, any_run)


def _borrowed_noise(
    rng: np.random.Generator, grid: Grid, scores: Column, model: int, run: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, "replicates rows *k"]:
    """Normal noise for runs of these ids, like that of the model's tasks that have several.

    It has the variance of their scores about each task's mean. Rows of one id share as much of it
    as those tasks' runs do, or all of it if no two tasks can tell.
    """
    side = grid.cells[:, [model]]
    shows = (side[:, 0] >= 0) & (grid.runs(side)[grid.task_of_slot, 0] > 1)
    values = np.asarray(scores.with_nan().values, float)[side[:, 0]]
    values = np.where(along(side[:, 0] >= 0, values), values, 0)
    means = grid.task_means(values[:, None], side)[grid.task_of_slot, 0]
    residuals = np.where(along(shows, values), values - means, 0)
    squares = (residuals**2).sum(axis=0)
    variance = squares / shows.sum()
    n_products = (grid.run_sums(shows * 1) ** 2).sum() - shows.sum()
    products = (grid.run_sums(residuals) ** 2).sum(axis=0) - squares
    shared = np.clip(products / n_products, 0, variance) if n_products else variance
    by_id, by_row = (
        rng.standard_normal((_JOINT_REPLICATES, n, *values.shape[1:]))
        for n in (run.max() + 1, len(run))
    )
    return np.sqrt(shared) * by_id[:, run] + np.sqrt(variance - shared) * by_row


def _variance(replicates: Float[np.ndarray, "replicates *k"]) -> Float[np.ndarray, "*k"]:
    """Of those that are defined."""
    return np.ma.masked_invalid(replicates).var(axis=0).filled(np.nan)


def _variance_of_differences(
    replicates: Float[np.ndarray, "replicates sides outputs"], pairs: Int[np.ndarray, "pairs 2"]
) -> Float[np.ndarray, "pairs outputs"]:
    variances = []
    for chunk in chunks(len(pairs), replicates[:, 0].size):
        first, second = pairs[chunk].T
        variances.append(_variance(replicates[:, first] - replicates[:, second]))
    return np.concatenate(variances)


def _rule_of_summary(grid: Grid, rule: IntervalRule) -> IntervalRule:
    """A few runs need the expanded interval, even of a function that has no influence."""
    is_opaque = rule.method != "expanded"
    unit = "tasks" if grid.tasks_vary else "runs"
    return replace(rule, method="expanded", skew_from_replicates=is_opaque, unit=unit)
