"""A benchmark's first stage for finished scores, in which each row is a cell and no item is known.

`mean`, and a metric of several arguments such as `mae`, gives each row a value, and the benchmark
reports means of those (`means.py`). Any other metric of one argument, such as `interquartile_mean`,
is not the mean of anything. It is taken here of each model's scores on each task, and
`score_summaries.py` finds its intervals.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float, PyTree

from jaxmetrics._src.core.numerics import flat
from jaxmetrics._src.core.programs import run
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.engine.computation import Computation, OnRows
from jaxmetrics._src.engine.metric import Builtin, Metric
from jaxmetrics._src.engine.plan import plan_for
from jaxmetrics._src.inference.study import Model
from jaxmetrics._src.inputs.batch import Batch, coarse_bucket, padded
from jaxmetrics._src.inputs.call import CallData
from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.intervals.reports import ValueLayout
from jaxmetrics._src.metrics.values import mean
from jaxmetrics._src.metrics.wrappers import On, per_code, selections
from jaxmetrics._src.suites.cells import CellScores, planned_task
from jaxmetrics._src.suites.task_rows import MASK, WEIGHT, TaskRows, joined_tables, table_rows
from jaxmetrics._src.summaries.base import Need
from jaxmetrics._src.summaries.callers import raising_callers_errors


def is_summary(metric: Metric) -> bool:
    return not _is_mean(metric) and all(len(read.names) == 1 for read in selections(metric))


def _is_mean(metric: Metric) -> bool:
    inner = metric.inner if isinstance(metric, On) else None
    return isinstance(inner, Builtin) and inner.function is mean


def score_rows(
    tasks: Sequence[TaskRows], name: str, rule: IntervalRule, *, by_model: int | None
) -> tuple[CellScores, Float[np.ndarray, " rows_and_none"]]:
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

    row_starts = np.cumsum([0, *(len(task.source) for task in tasks)])
    starts = by_model * np.arange(len(tasks) + 1) if by_model else row_starts
    weights, by_call = np.zeros(row_starts[-1] + 1), []
    for members in together.values():
        alike = [tasks[i] for i in members]
        try:
            values, row_weights, task_rule, layout = _scored(
                joined_tasks(alike, name), name, rule, by_model
            )
        except ValueError:
            for task in alike:  # So that the error names the task.
                _scored(task, name, rule, by_model)
            raise
        weights[np.r_[tuple(slice(*row_starts[i : i + 2]) for i in members)]] = row_weights
        places = np.r_[tuple(slice(*starts[i : i + 2]) for i in members)]
        by_call.append((members, places, values, task_rule, layout))

    outputs = max(values.shape[1] for _, _, values, _, _ in by_call)
    scores = CellScores.empty(len(tasks), int(starts[-1]), outputs, None)
    for members, places, values, task_rule, layout in by_call:
        scores.estimates[places, : values.shape[1]] = values
        for i in members:
            scores.rules[i], scores.layouts[i] = task_rule, layout
    return scores, weights


def joined_tasks(tasks: Sequence[TaskRows], name: str) -> TaskRows:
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
    numbers = numbers.reshape(len(numbers), -1)[: by_model or batch.length]
    weights = weights.reshape(len(weights), -1).mean(axis=1)
    # A row that has positions is a whole data set, of which any metric may be taken.
    if not (by_model or _is_mean(task.metrics[name]) or plan.inputs.scopes[0].axes > 1):
        with task.blamed():
            _check_is_mean_of_rows(name, task, numbers, weights)
    return numbers, weights, rule, ValueLayout.of(values, axes, rule.traits)


def _check_is_mean_of_rows(
    name: str,
    task: TaskRows,
    by_row: Float[np.ndarray, "rows outputs"],
    weights: Float[np.ndarray, " rows"],
) -> None:
    """The `rmse` of one row is its absolute error, so the mean of those would be the `mae`."""
    whole = np.asarray(flat_value(task.metrics[name], task.call_data()))
    counted = weights > 0
    with np.errstate(all="ignore"):
        shares = weights[counted] / weights.sum()
        of_rows, size = shares @ by_row[counted], shares @ np.abs(by_row[counted])
        differs = (abs(whole - of_rows) > 1e-3 * size) | (np.isnan(of_rows) & ~np.isnan(whole))
    if differs.any():
        raise ValueError(
            f"Without item=, each row is a finished score, but {name} is not the mean of a value "
            "for each row. If the rows are predictions, name the entry of their ids as item=. "
            "Otherwise pass the scores to mean."
        )


def flat_value(metric: Metric, data: CallData) -> Float[AnyArray, " outputs"]:
    plan = plan_for([metric], data)
    slice_axes = len(plan.computation.outputs[0].formula.slice_shape)
    with jax.debug_nans(False):
        return flat(plan.values(data)[0], slice_axes).ravel()


def _of_each_row(computation: Computation, batch: Batch) -> PyTree:
    return OnRows(computation, batch.rows()[0]).of_each_row()[0]


def _of_each_model(task: TaskRows, metric: Metric, whole: Model, n_models: int) -> PyTree:
    """With a first axis of models, and NaN for one that has no row."""
    all_data, plan = whole
    if not plan.computation.opaque:
        sliced, data = per_code(metric, "model", n_models), all_data.with_slice_codes(task.model)
        return jax.device_get(plan_for([sliced], data).values(data)[0])

    # The caller's function may take no weights, and must then be given just the model's rows.
    def of_model(model: int) -> PyTree:
        data = task.call_data(table_rows(task.table, task.model == model))
        return jax.device_get(plan_for([metric], data).values(data)[0])

    values = {model: of_model(model) for model in np.unique(task.model).tolist()}
    absent = jax.tree.map(lambda x: x * np.nan, values[task.model[0]])
    return jax.tree.map(lambda *x: np.stack(x), *(values.get(i, absent) for i in range(n_models)))
