"""`benchmark`: several models on several tasks and runs, from one long table.

Throughout this folder a *cell* is one run of one model on one task, and nothing else. A call takes
four steps:

1. Cut the table into tasks (`long_table.py`). Each has its rows (`task_rows.py`) and the columns
   that it uses (`task_columns.py`).
2. Settle what the models lack (`gaps.py`), and number the cells (`grid.py`).
3. Score each task's cells as a data set of their own (`cells.py`), which gives one array of
   estimates and one of replicates. Finished scores give only the first (`finished.py`).
4. Do all the rest as arithmetic on those arrays: means over runs and tasks (`means.py`) or other
   summaries (`score_summaries.py`), widened for other runs or tasks (`student.py`), and laid out as
   comparisons (`boards.py`).

What is refused or warned of on the way is in `design_checks.py`.
"""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import jax
import numpy as np
from jaxtyping import Float, Int, UInt32

from jaxmetrics._src.core.limits import check_choice, check_fits
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.programs import to_device
from jaxmetrics._src.core.types import AnyArray, Data, Key, PerRow
from jaxmetrics._src.engine.callers import named_metrics
from jaxmetrics._src.engine.metric import Metric, Metrics
from jaxmetrics._src.engine.plan import plan_for
from jaxmetrics._src.engine.recipes import Traits, common_traits
from jaxmetrics._src.inference.bootstrap import resample
from jaxmetrics._src.inference.replicates import Schedule
from jaxmetrics._src.inference.study import RowArguments
from jaxmetrics._src.inputs.columns import Column, is_text
from jaxmetrics._src.inputs.ids import identity
from jaxmetrics._src.intervals.methods import Alternative, IntervalRule
from jaxmetrics._src.intervals.reports import pairs_of
from jaxmetrics._src.metrics.wrappers import on
from jaxmetrics._src.results.benchmark import Benchmark, Pending, Tasks
from jaxmetrics._src.results.tables import one_line
from jaxmetrics._src.results.types import Comparison
from jaxmetrics._src.sampling.bits import key_words
from jaxmetrics._src.suites.boards import Estimator, SuiteMetric, comparison_of
from jaxmetrics._src.suites.cells import CellScores, score_cells
from jaxmetrics._src.suites.design_checks import (
    check_design,
    check_tasks,
    warn_if_masks_differ,
    warn_if_truths_differ,
)
from jaxmetrics._src.suites.finished import is_summary, score_rows
from jaxmetrics._src.suites.gaps import (
    MetricGroup,
    all_listed,
    grouped_by_matching,
    merged_groups,
    notes_on_gaps,
    what_was_dropped,
    without_gaps,
    without_unshared_rows,
)
from jaxmetrics._src.suites.grid import Grid, grid_of
from jaxmetrics._src.suites.long_table import IdEntries, LongTable, Names
from jaxmetrics._src.suites.means import MeanEstimator
from jaxmetrics._src.suites.score_summaries import SummaryEstimator
from jaxmetrics._src.suites.task_rows import MASK, WEIGHT, TaskRows, table_rows


def benchmark(
    key: Key,
    metrics: Metrics,
    table: Data,
    *names: Names,
    model: Names,
    item: Names | None = None,
    task: Names | None = None,
    run: Names | None = None,
    task_metrics: Mapping[Hashable, Metrics] | None = None,
    task_weight: Hashable | None = None,
    random_tasks: bool = False,
    n_folds: int | None = None,
    missing: Literal["error", "keep", "drop"] = "error",
    baseline: Hashable | None = None,
    correction: Literal["holm"] | None = "holm",
    groups: PerRow | None = None,
    mask: PerRow | None = None,
    sample_weight: PerRow | None = None,
    n_resamples: int = 9999,
    confidence_level: float = 0.95,
    alternative: Alternative = "two-sided",
    progress: bool = False,
) -> Benchmark:
    """Score several models on a suite of tasks, over several runs, and test their differences.

    A score is the mean over the tasks, of the mean over the runs, of the metric on that run's
    items. Each task is a data set of its own, with its own classes. `model`, `item`, `task` and
    `run` may each be a list of entries, whose combinations are then the ids. The options that are
    not described here are those of `compare`.

    Args:
        table: A dict of columns or a pandas, polars or Arrow table, with a row for each model,
            task, run and item, in any order. Without `task` it may be a dict of task to table.
        *names: The entries that are the metrics' arguments, unless they come from `on`. A list of
            names is one array, of which each task keeps the columns that it uses.
        model: The entry that names each row's model.
        item: That of the test item. The intervals then cover other items. An id is drawn alike for
            all the models, runs and tasks that have it. Without `item` each row is a finished
            score, and a metric of one argument other than `mean` summarises a model's scores.
        task: That of the data set.
        run: That of the seed, fold, repeat or human reader. The intervals then cover other runs.
            Runs with the same id are paired across models and tasks.
        task_metrics: For some tasks, the metrics that replace those of the same names.
        task_weight: The entry that holds each task's weight in the mean, or `"items"` for the
            number of its items.
        random_tasks: Make the mean's intervals cover other tasks too.
        n_folds: Say that the runs are the folds of k-fold cross-validation, perhaps repeated.
        missing: For rows that a model lacks, or whose score is NaN. `"keep"` scores each model on
            all that it has, and each pair on what both have. `"drop"` keeps only what all have.
        groups: Ids that join items, across tasks too. They default to the units of a `mean_over`.
        sample_weight: Weights of the items within a run, or of finished scores within a task.

    Returns:
        A `Comparison` of the means, whose `by_task` has one for each task.

    >>> table = {"net": list("aaabbb"), "seed": [0, 1, 2] * 2, "f1": [70, 72, 74, 75, 78, 81]}
    >>> board = jm.benchmark(0, jm.mean, table, "f1", model="net", run="seed")
    >>> print(board.differences["b", "a"]["mean"])
    6.0 [3.5, 8.5] (95% Student, 3 runs, p 0.009, p adjusted 0.009)
    """
    key_data = jax.device_get(key_words(key))
    entries = IdEntries(model, task, run, item)
    schedule = Schedule.checked(n_resamples, None, None, progress)
    rule = IntervalRule.checked("auto", confidence_level, correction, alternative)
    check_choice("missing", missing, ("error", "keep", "drop"))
    has_tasks = check_design(table, entries, random_tasks, n_folds, groups)
    if not has_tasks and (task_metrics or task_weight is not None):
        raise ValueError("task_metrics and task_weight need task=, or a dict of task to table.")
    default_metrics = _reading_the_table(metrics, names)

    # 1. Cut the table into tasks.
    long_table = LongTable(table, entries, mask)
    per_task = _metrics_of_tasks(default_metrics, task_metrics or {}, long_table.tasks, names)
    tasks = long_table.read_tasks(per_task, sample_weight, groups, refuses_gaps=missing == "error")

    # 2. Settle which rows each metric is scored on.
    metric_groups = grouped_by_matching(tasks)
    models, n_dropped, notes = long_table.models, 0, list[str]()
    if missing == "drop":
        metric_groups, models = without_unshared_rows(metric_groups, models)
        n_dropped, notes = what_was_dropped(long_table, tasks, metric_groups, models, has_tasks)
    tasks = metric_groups[0].tasks
    if missing == "keep":
        metric_groups = [part for group in metric_groups for part in without_gaps(group)]
    metric_groups = merged_groups(metric_groups, len(models))
    check_tasks(tasks, bool(random_tasks), n_folds)
    warn_if_truths_differ(tasks, models)

    # 3. Score every cell, and 4. sum the cells up.
    suite = _Suite(
        models=models,
        pairs=pairs_of(models, baseline, "models"),
        task_names=[x.name for x in tasks] if has_tasks else [],
        task_weights=_task_weights(task_weight, tasks, long_table),
        key=key_data,
        schedule=schedule,
        rule=rule,
        n_folds=n_folds,
        has_items=item is not None,
        runs_vary=run is not None,
        tasks_vary=bool(random_tasks),
    )
    board = suite.result(metric_groups, list(default_metrics))
    weights = suite.task_weights.astype(working_float())
    return replace(
        board,
        _n_dropped=n_dropped,
        _notes=(*notes, *_notes_on_metrics(default_metrics, tasks), *board._notes),
        _key=to_device(key_data, None),
        _task_weights=None if task_weight is None else to_device(weights, None),  # type: ignore[arg-type]
    )


@dataclass(frozen=True)
class _Suite:
    """All that a call has settled, apart from the tasks' rows."""

    models: Sequence[Hashable]
    pairs: Sequence[tuple[Hashable, Hashable]]
    task_names: Sequence[Hashable]  # Empty if the call has no tasks.
    task_weights: Float[np.ndarray, " tasks"]
    key: UInt32[AnyArray, " 2"]
    schedule: Schedule
    rule: IntervalRule
    n_folds: int | None
    has_items: bool
    runs_vary: bool
    tasks_vary: bool

    @functools.cached_property
    def numbered_pairs(self) -> Int[np.ndarray, "pairs 2"]:
        places = {model: i for i, model in enumerate(self.models)}
        return np.array([places[x] for pair in self.pairs for x in pair], np.intp).reshape(-1, 2)

    def result(self, metric_groups: Sequence[MetricGroup], in_order: Sequence[str]) -> Benchmark:
        """`in_order` has the metrics' names as the caller gave them."""
        if self._is_plain_comparison(metric_groups):
            plain = self._compared(metric_groups[0].tasks[0])
            by_task = Tasks(dict.fromkeys(self.task_names, plain))
            return Benchmark(**vars(plain), by_task=by_task, _n_dropped=0, _undefined=())
        scored: dict[str, SuiteMetric] = {}
        for names, tasks in metric_groups:
            scored |= self._score(names, tasks)
        return self._board({name: scored[name] for name in in_order})

    def _is_plain_comparison(self, metric_groups: Sequence[MetricGroup]) -> bool:
        """One task with no runs and no gaps is a `compare`, which has the rows' influence too."""
        tasks = metric_groups[0].tasks
        if len(metric_groups) > 1 or len(tasks) > 1 or self.runs_vary:
            return False
        return len(tasks[0].source) > 0 and tasks[0].is_complete(len(self.models))

    def _compared(self, task: TaskRows) -> Comparison:
        rows = np.split(np.arange(len(task.source)), len(self.models))
        tables = {x: [table_rows(task.table, i)] for x, i in zip(self.models, rows, strict=True)}
        weight, mask = (name if name in task.table else None for name in (WEIGHT, MASK))
        groups = task.unit[rows[0]] if task.unit_name == "groups" else None
        options = RowArguments(weight, mask, groups=groups)
        try:
            drawn = resample(
                self.key, task.metrics, tables, options, self.schedule, self.rule, self.pairs
            )
        except ValueError:
            with task.blamed():  # A bad value is found again, so that the error names its row.
                data = task.call_data()
                plan_for(task.metrics.values(), data).batch_of(data)
            raise
        return drawn.comparison(self.pairs)

    def _score(self, names: Sequence[str], tasks: Sequence[TaskRows]) -> dict[str, SuiteMetric]:
        """These metrics, which all have the same rows."""
        if not any(len(task.source) for task in tasks):
            raise ValueError(f"{names[0]} has no score at all: every row is missing a value.")
        grid, cells = grid_of(
            tasks, len(self.models), self.numbered_pairs, self.task_weights, self.n_folds
        )
        grid = replace(grid, runs_vary=self.runs_vary, tasks_vary=self.tasks_vary)
        if not self.has_items:
            return {name: self._of_finished_scores(name, tasks, grid) for name in names}
        size = self.schedule.n_resamples * (len(self.models) + len(self.pairs)) * len(names)
        check_fits("The replicates", size, "Ask for fewer resamples, values or pairs of models.")
        masks_differ = warn_if_masks_differ(tasks, self.models)
        rule = replace(self.rule, shows_units=masks_differ or grid.against is not None)
        by_name = score_cells(self.key, tasks, cells, names, self.schedule, rule)
        return {
            name: self._metric(name, tasks, scored, grid, self._means(scored, grid))
            for name, scored in by_name.items()
        }

    def _board(self, metrics: Mapping[str, SuiteMetric]) -> Benchmark:
        """The result, with all that `across_tasks` needs of the tasks without looking them up."""
        with np.errstate(all="ignore"):  # NaN marks what is undefined, and is no fault.
            estimates = {name: x.estimator.task_estimates() for name, x in metrics.items()}
        replicates = {name: x.shared_replicates() for name, x in metrics.items()}
        deviations = {name: x.shared_run_deviations() for name, x in metrics.items()}
        task_names, undefined, unlike_items = self.task_names, [], []
        if task_names:
            for name, metric in metrics.items():
                without_value = metric.undefined_tasks(estimates[name])
                undefined += [(name, task_names[i]) for i in without_value]
                unlike = itertools.compress(task_names, metric.grid.has_unlike_items)
                unlike_items += [(name, task) for task in unlike]
        compare = functools.partial(
            comparison_of, metrics, self.models, self.pairs, self.numbered_pairs
        )
        return Benchmark(
            **vars(compare(None)),
            by_task=Tasks(Pending(task_names, compare)),
            _n_dropped=0,
            _undefined=tuple(undefined),
            _notes=tuple(notes_on_gaps(metrics, self.models)),
            _estimates=to_device(estimates, None),
            _task_replicates=to_device(replicates, None),
            _run_deviations=to_device(deviations, None),
            _unlike_items=tuple(unlike_items),
            _directions_by_task=tuple(
                (name, tuple(rule.traits.higher_is_better for rule in x.rules))
                for name, x in metrics.items()
            ),
        )

    def _of_finished_scores(self, name: str, tasks: Sequence[TaskRows], grid: Grid) -> SuiteMetric:
        """Each row is a cell, and one of no weight counts as absent. See `finished.py`."""
        metrics = [task.given_metrics[name] for task in tasks]
        by_model = len(self.models) if any(map(is_summary, metrics)) else None
        scored, weights = score_rows(tasks, name, self.rule, by_model=by_model)
        cells = np.where(weights[grid.cells] > 0, grid.cells, -1)
        grid = replace(grid, cells=cells, cell_weights=weights)
        if by_model is None:
            return self._metric(name, tasks, scored, grid, self._means(scored, grid))
        estimates = scored.estimates[:-1].reshape(len(tasks), len(self.models), -1)
        has_runs = grid.runs(cells)[..., None] > 0
        estimates = np.where(has_runs, estimates, np.nan).swapaxes(0, 1)
        is_sum = any(rule.traits.is_sum for rule in scored.rules if rule)
        summaries = SummaryEstimator(name, tasks, grid, estimates, is_sum, self.key, self.schedule)
        metric = self._metric(name, tasks, scored, grid, summaries)
        if len(set(metrics)) == 1:
            return metric
        return replace(metric, obstacle="the tasks' scores are summarised in different ways")

    def _means(self, scored: CellScores, grid: Grid) -> MeanEstimator:
        seed = tuple(self.key.tolist())
        return MeanEstimator(scored, grid, self.numbered_pairs, self.schedule.n_resamples, seed)

    def _metric(
        self,
        name: str,
        tasks: Sequence[TaskRows],
        scored: CellScores,
        grid: Grid,
        estimator: Estimator,
    ) -> SuiteMetric:
        """The metric with the rule and the layout that it has on each task.

        One task's few values may all be 0 or 1 by chance. So the direction that those imply, and
        for finished scores the bounds, must hold in all the tasks that have the same metric.
        """
        kinds = [task.given_metrics[name] for task in tasks]
        alike: dict[Metric, list[int]] = {}  # The tasks that have scores, by their metric.
        traits_of_kind: dict[Metric, list[Traits]] = {}
        for i, rule in enumerate(scored.rules):
            if rule:
                alike.setdefault(kinds[i], []).append(i)
                traits_of_kind.setdefault(kinds[i], []).append(rule.traits)
        common = {kind: common_traits(traits) for kind, traits in traits_of_kind.items()}

        rules, layouts = [], []
        any_scored = next(iter(alike.values()))
        for i, kind in enumerate(kinds):
            # A task that has no score at all is shown like one that has, of its metric if it can.
            like = i if scored.rules[i] else alike.get(kind, any_scored)[0]
            rule, layout, traits = scored.rules[like], scored.layouts[like], common[kinds[like]]
            assert rule and layout
            if self.has_items:
                traits = replace(rule.traits, higher_is_better=traits.higher_is_better)
            rules.append(replace(rule, traits=traits))
            layouts.append(layout)
        return SuiteMetric(estimator, grid, rules, layouts)


# The call's arguments.


def _reading_the_table(metrics: Metrics, names: Sequence[Names]) -> dict[str, Metric]:
    """The metrics by name, each of which reads a table."""
    by_name = named_metrics(metrics)
    if not names and (unread := [x.name for x in by_name.values() if not x.entries]):
        raise ValueError(
            f"{unread[0]} does not say which entries it reads. Name them after the table, as in "
            'benchmark(key, metrics, table, "y", "pred", model="model").'
        )
    return {name: x if x.entries else on(x, *names) for name, x in by_name.items()}


def _metrics_of_tasks(
    default_metrics: dict[str, Metric],
    replaced: Mapping[Hashable, Metrics],
    tasks: Sequence[Hashable],
    names: Sequence[Names],
) -> list[dict[str, Metric]]:
    """For each task, the default metrics but for those that `task_metrics` has `replaced`."""
    example = f"task_metrics={{{tasks[0]!r}: {{{next(iter(default_metrics))!r}: metric}}}}"
    if not isinstance(replaced, Mapping):
        raise ValueError(f"task_metrics must be a dict of task to metrics, as in {example}.")
    by_task = dict.fromkeys(map(identity, tasks), default_metrics)
    for task, metrics in replaced.items():
        if identity(task) not in by_task:
            raise ValueError(f"task_metrics has {task!r}, but the tasks are {list(tasks)}.")
        others = _reading_the_table(metrics, names)
        if unknown := others.keys() - default_metrics.keys():
            raise ValueError(
                f"task_metrics gives {task!r} the metric {min(unknown)!r}, which is none of "
                f"{list(default_metrics)}. Name the one that it replaces, as in {example}."
            )
        by_task[identity(task)] = default_metrics | others
    return list(by_task.values())


def _task_weights(
    name: Hashable | None, tasks: Sequence[TaskRows], long_table: LongTable
) -> Float[np.ndarray, " tasks"]:
    """Each task's share of the mean, from the option `task_weight`. They sum to 1."""
    if not isinstance(name, str | int | tuple | None):
        raise ValueError('task_weight takes the name of one of the table\'s entries, or "items".')
    if name is None:
        weights = np.ones(len(tasks))
    elif name == "items" and not long_table.has_entry(name):
        if not long_table.has_items:
            raise ValueError('task_weight="items" needs item=. Name an entry of their numbers.')
        weights = np.array([np.count_nonzero(np.bincount(task.item)) for task in tasks], float)
    else:
        columns = zip(long_table.task_values(name, tasks), tasks, strict=True)
        weights = np.array([_one_weight(x, name, task.name) for x, task in columns])
    if not weights.any():
        raise ValueError("task_weight is 0 for every task, so there is no mean to take.")
    return weights / weights.sum()


def _one_weight(column: Column, name: Hashable, task: Hashable) -> float:
    """The number that all of a task's rows have, apart from those that leave it empty."""
    values = np.asarray(column.with_nan().values)
    is_known = values == values
    if is_known.any():
        values = values[is_known]
    is_one_number = not is_text(values) and np.ptp(values * 1.0) == 0
    if not (is_one_number and 0 <= values.min() < np.inf):
        raise ValueError(
            f"task_weight must be one number, 0 or more, for all the rows of a task, but "
            f"{name!r} has {np.unique(values)[:3].tolist()} in {task!r}. For weights within a "
            "task, pass sample_weight."
        )
    return float(values.min())


def _notes_on_metrics(
    default_metrics: Mapping[str, Metric], tasks: Sequence[TaskRows]
) -> list[str]:
    """Such as `score is r2 on rent; f1 on the other tasks.`"""
    notes = []
    for name, metric in default_metrics.items():
        others: dict[str, list[Hashable]] = {}
        for task in tasks:
            if task.given_metrics[name] is not metric:
                other = task.given_metrics[name].name
                other = f"another {other}" if other == metric.name else other
                others.setdefault(other, []).append(task.name)
        if not others:
            continue
        said = [f"{one_line(other)} on {all_listed(names)}" for other, names in others.items()]
        if sum(map(len, others.values())) < len(tasks):
            said.append(f"{one_line(metric.name)} on the other tasks")
        notes.append(f"{one_line(name)} is {'; '.join(said)}.")
    return notes
