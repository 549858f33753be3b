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
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool

from jaxmetrics._src.results.tables import one_line
from jaxmetrics._src.suites.boards import SuiteMetric
from jaxmetrics._src.suites.task_rows import TaskRows

# Some metrics' names, and the rows of each task that they are all scored on.
MetricGroup: TypeAlias = tuple[list[str], list[TaskRows]]


def grouped_by_matching(tasks: Sequence[TaskRows]) -> list[MetricGroup]:
    """The metrics that match models in the same way. Any that go by item come first."""
    alike: dict[tuple[tuple[Hashable, ...], ...], list[str]] = {}
    for name in tasks[0].metrics:
        alike.setdefault(tuple(task.match_entries(name) for task in tasks), []).append(name)
    in_order = (alike[entries] for entries in sorted(alike, key=any))
    return [(names, [task.matched_for(names[0]) for task in tasks]) for names in in_order]


def merged_groups(groups: Sequence[MetricGroup], n_models: int) -> list[MetricGroup]:
    """Where the models have just the same rows, it is all one how they are matched."""
    by_rows: dict[Hashable, MetricGroup] = {}
    for number, (names, tasks) in enumerate(groups if groups[1:] else ()):
        is_complete = all(task.is_complete(n_models) for task in tasks)
        rows = tuple(task.source.tobytes() for task in tasks) if is_complete else number
        by_rows.setdefault(rows, ([], tasks))[0].extend(names)
    return list(by_rows.values() or groups)


def without_gaps(names: Sequence[str], tasks: Sequence[TaskRows]) -> list[MetricGroup]:
    """The metrics that have the same gaps, with the rows that are left to them."""
    groups: dict[bytes, tuple[list[str], list[Bool[np.ndarray, " rows"]]]] = {}
    for name in names:
        gaps = [task.gaps(task.metrics[name]) for task in tasks]
        groups.setdefault(np.concatenate(gaps).tobytes(), ([], gaps))[0].append(name)
    return [
        (alike, [task.where(~x) for task, x in zip(tasks, gaps, strict=True)])
        for alike, gaps in groups.values()
    ]


def without_unshared_rows(
    groups: Sequence[MetricGroup],
    models: Sequence[Hashable],
    runs: Sequence[Hashable],
    has_tasks: bool,
) -> tuple[list[MetricGroup], list[Hashable], int, list[str]]:
    """The rows that all the models have, those models, how many rows went, and notes on them.

    A model that has no score at all goes itself, and does not take all the rows with it.
    """
    scored = [
        [x.where(~np.any([x.gaps(x.metrics[name]) for name in names], axis=0)) for x in tasks]
        for names, tasks in groups
    ]
    has_rows = np.ones(len(models), bool)
    for tasks in scored:
        has_rows &= np.bincount(np.concatenate([x.model for x in tasks]), minlength=len(models)) > 0
    numbers = np.cumsum(has_rows, dtype=np.int32) - 1
    scored = [[x.where(has_rows[x.model]) for x in tasks] for tasks in scored]
    by_group = [[x.where(~x.lacking(has_rows.sum())) for x in tasks] for tasks in scored]
    is_kept = np.all([[len(x.source) > 0 for x in tasks] for tasks in by_group], axis=0)
    if not is_kept.any():
        raise ValueError(
            'missing="drop" leaves nothing, since the models share no row. Pass missing="keep" to '
            "score each model on what it has."
        )

    # What is reported is what any metric has lost.
    tasks = left = groups[0][1]
    for rests in by_group:
        left = [x.where(np.isin(x.source, y.source)) for x, y in zip(left, rests, strict=True)]
    lost_runs = [
        f"{all_listed(runs[i] for i in lost)}{f' of {one_line(task.name)}' * has_tasks}"
        for task, rest in zip(tasks, left, strict=True)
        if len(rest.source) and len(lost := np.setdiff1d(task.run, rest.run))
    ]
    dropped = {
        "Models dropped, since they have no score": all_listed(
            itertools.compress(models, ~has_rows)
        ),
        "Tasks dropped": all_listed(x.name for x in itertools.compress(tasks, ~is_kept)),
        "Runs dropped": "; ".join(lost_runs),
    }
    return (
        [
            (
                names,
                [replace(x, model=numbers[x.model]) for x in itertools.compress(rests, is_kept)],
            )
            for (names, _), rests in zip(groups, by_group, strict=True)
        ],
        list(itertools.compress(models, has_rows)),
        sum(len(x.source) - len(y.source) for x, y in zip(tasks, left, strict=True)),
        [f"{what}: {names}." for what, names in dropped.items() if names],
    )


def notes_on_gaps(metrics: Mapping[str, SuiteMetric], models: Sequence[Hashable]) -> list[str]:
    notes = [
        f"{one_line(name)} has no mean, since {x.why_no_mean}."
        for name, x in metrics.items()
        if x.why_no_mean
    ]
    grids = [x.grid for x in metrics.values()]
    if len(grids[0].task_weights) > 1:
        lacking = np.any([grid.lacks_a_task for grid in grids], axis=0)
        names = all_listed(itertools.compress(models, lacking))
        notes += [f"A model that lacks a task has no mean: {names}."] * bool(names)
    if any(grid.has_gaps for grid in grids):
        notes.append("Each model is scored on what it has, and each pair on what both have.")
    if grids[0].runs_vary:
        is_fixed = np.any([grid.runs(grid.cells).max(axis=0) == 1 for grid in grids], axis=0)
        names = all_listed(itertools.compress(models, is_fixed))
        notes += [f"Held fixed, for want of a second run on any task: {names}."] * bool(names)
    return notes


def all_listed(names: Iterable[Hashable]) -> str:
    """However many they are, since a reader must be able to tell what a mean is of."""
    return ", ".join(map(one_line, names))
