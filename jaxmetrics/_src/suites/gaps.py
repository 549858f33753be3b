"""What a benchmark does about the rows that a model lacks, or has as NaN, and what it says of them.

`missing="keep"` only removes the NaN rows, and leaves it to `grid.py` to find what each pair of
models has in common. `missing="drop"` cuts all the models down to the same rows.

    a has    b has    c has      "keep" scores a on    a against b on    "drop" scores all on
    1 2 3    1 2      2 3        1 2 3                 1 2               2

A `mean_over` keeps or loses whole units, and any other metric single items. So the metrics go in
groups, each with rows of its own.
"""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxmetrics._src.results.tables import one_line
from jaxmetrics._src.suites.boards import SuiteMetric
from jaxmetrics._src.suites.long_table import LongTable
from jaxmetrics._src.suites.task_rows import TaskRows


class MetricGroup(NamedTuple):
    """Some metrics, and the rows of each task that they are all scored on."""

    names: list[str]
    tasks: list[TaskRows]


def grouped_by_matching(tasks: Sequence[TaskRows]) -> list[MetricGroup]:
    """The metrics that match models in the same way. Any that go by item come first."""
    alike: dict[tuple[tuple[Hashable, ...], ...], list[str]] = {}
    for name in tasks[0].metrics:
        alike.setdefault(tuple(task.match_entries(name) for task in tasks), []).append(name)
    in_order = (alike[entries] for entries in sorted(alike, key=any))
    return [MetricGroup(names, [x.matched_for(names[0]) for x in tasks]) for names in in_order]


def merged_groups(groups: Sequence[MetricGroup], n_models: int) -> list[MetricGroup]:
    """Join the groups that have the same rows, so that those are read and drawn only once.

    That needs every model to have all of the rows, for only then does the way of matching models
    make no difference.
    """
    if len(groups) == 1:
        return list(groups)
    merged: dict[Hashable, MetricGroup] = {}
    for number, (names, tasks) in enumerate(groups):
        if all(task.is_complete(n_models) for task in tasks):
            same_rows = tuple(task.source.tobytes() for task in tasks)
            merged.setdefault(same_rows, MetricGroup([], tasks)).names.extend(names)
        else:
            merged[number] = MetricGroup(names, tasks)
    return list(merged.values())


# missing="keep"


def without_gaps(group: MetricGroup) -> list[MetricGroup]:
    """Split a group into the metrics that have the same gaps, each with the rows that are left."""
    by_gaps: dict[bytes, MetricGroup] = {}
    for name in group.names:
        gaps = [task.gaps(task.metrics[name]) for task in group.tasks]
        pattern = np.concatenate(gaps).tobytes()
        if pattern not in by_gaps:
            left = [task.where(~is_gap) for task, is_gap in zip(group.tasks, gaps, strict=True)]
            by_gaps[pattern] = MetricGroup([], left)
        by_gaps[pattern].names.append(name)
    return list(by_gaps.values())


# missing="drop"


def without_unshared_rows(
    groups: Sequence[MetricGroup], models: Sequence[Hashable]
) -> tuple[list[MetricGroup], list[Hashable]]:
    """The groups with only the rows that all the models have, and the models that are left.

    A model that has no score at all goes itself, and does not take all the rows with it. A task
    goes if any group has no row of it left.
    """
    scored = [[_with_every_score(task, names) for task in tasks] for names, tasks in groups]

    keeps_model = np.ones(len(models), bool)
    for tasks in scored:
        model_of_row = np.concatenate([task.model for task in tasks])
        keeps_model &= np.bincount(model_of_row, minlength=len(models)) > 0
    shared = [[_shared_by(task, keeps_model) for task in tasks] for tasks in scored]

    keeps_task = np.all([[len(task.source) > 0 for task in tasks] for tasks in shared], axis=0)
    if not keeps_task.any():
        raise ValueError(
            'missing="drop" leaves nothing, since the models share no row. Pass missing="keep" to '
            "score each model on what it has."
        )
    kept_groups = [
        MetricGroup(group.names, list(itertools.compress(tasks, keeps_task)))
        for group, tasks in zip(groups, shared, strict=True)
    ]
    return kept_groups, list(itertools.compress(models, keeps_model))


def _with_every_score(task: TaskRows, names: Sequence[str]) -> TaskRows:
    """The rows that are a gap for none of these metrics."""
    is_gap = np.any([task.gaps(task.metrics[name]) for name in names], axis=0)
    return task.where(~is_gap)


def _shared_by(task: TaskRows, keeps_model: Bool[np.ndarray, " models"]) -> TaskRows:
    """The rows that all of the kept models have, with those models numbered anew from 0."""
    task = task.where(keeps_model[task.model])
    task = task.where(~task.lacking(int(keeps_model.sum())))
    new_numbers = np.cumsum(keeps_model, dtype=np.int32) - 1
    return replace(task, model=new_numbers[task.model])


def what_was_dropped(
    long_table: LongTable,
    given_tasks: Sequence[TaskRows],
    kept_groups: Sequence[MetricGroup],
    kept_models: Sequence[Hashable],
    has_tasks: bool,
) -> tuple[int, list[str]]:
    """How many rows any metric has lost, and notes that name the lost models, tasks and runs."""
    places = {task.name: i for i, task in enumerate(kept_groups[0].tasks)}
    n_rows, lost_tasks, lost_runs = 0, [], []
    for task in given_tasks:
        if task.name not in places:
            n_rows += len(task.source)
            lost_tasks.append(task.name)
            continue
        in_groups = (group.tasks[places[task.name]] for group in kept_groups)
        is_left = np.all([np.isin(task.source, x.source) for x in in_groups], axis=0)
        n_rows += int(np.count_nonzero(~is_left))
        runs = np.setdiff1d(task.run, task.run[is_left])
        if is_left.any() and len(runs):
            names = all_listed(long_table.runs[i] for i in runs)
            lost_runs.append(f"{names} of {one_line(task.name)}" if has_tasks else names)

    lost_models = [model for model in long_table.models if model not in kept_models]
    dropped = {
        "Models dropped, since they have no score": all_listed(lost_models),
        "Tasks dropped": all_listed(lost_tasks),
        "Runs dropped": "; ".join(lost_runs),
    }
    return n_rows, [f"{what}: {names}." for what, names in dropped.items() if names]


# What the result says of the gaps that are left.


def notes_on_gaps(metrics: Mapping[str, SuiteMetric], models: Sequence[Hashable]) -> list[str]:
    notes = [
        f"{one_line(name)} has no mean, since {x.why_no_mean}."
        for name, x in metrics.items()
        if x.why_no_mean
    ]
    grids = [x.grid for x in metrics.values()]
    if len(grids[0].task_weights) > 1:
        lacking = np.any([grid.lacks_a_task for grid in grids], axis=0)
        if names := all_listed(itertools.compress(models, lacking)):
            notes.append(f"A model that lacks a task has no mean: {names}.")
    if any(grid.has_gaps for grid in grids):
        notes.append("Each model is scored on what it has, and each pair on what both have.")
    if grids[0].runs_vary:
        is_fixed = np.any([grid.runs(grid.cells).max(axis=0) == 1 for grid in grids], axis=0)
        if names := all_listed(itertools.compress(models, is_fixed)):
            notes.append(f"Held fixed, for want of a second run on any task: {names}.")
    return notes


def all_listed(names: Iterable[Hashable]) -> str:
    """However many they are, since a reader must be able to tell what a mean is of."""
    return ", ".join(map(one_line, names))
