"""What a benchmark does about the rows that a model lacks, or has as NaN, and what it says of them.

`missing="keep"` only removes the NaN rows, and leaves it to `suites/runs.py` to find what each
pair of models has in common. `missing="drop"` cuts all the models down to the same rows.
"""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from jaxmetrics._src.results.tables import one_line
from jaxmetrics._src.suites.boards import SuiteMetric
from jaxmetrics._src.suites.long_table import TaskRows


def without_gaps(
    tasks: Sequence[TaskRows], names: Sequence[str]
) -> list[tuple[list[str], list[TaskRows]]]:
    """The metrics that have the same gaps, with the rows that are left to them."""
    parts: dict[bytes, tuple[list[str], list[Bool[np.ndarray, " rows"]]]] = {}
    for name in names:
        gaps = [task.gaps(task.metrics[name]) for task in tasks]
        parts.setdefault(np.concatenate(gaps).tobytes(), ([], gaps))[0].append(name)
    return [
        (alike, [task.where(~x) for task, x in zip(tasks, gaps, strict=True)])
        for alike, gaps in parts.values()
    ]


def complete_part(
    tasks: Sequence[TaskRows], models: Sequence[Hashable], runs: Sequence[Hashable], has_tasks: bool
) -> tuple[list[TaskRows], list[Hashable], list[str]]:
    """The tasks' rows that all the models have, those models, and notes that name what went.

    A model that has no score at all goes itself, and does not take all the rows with it.
    """
    scored = [x.where(~np.any([x.gaps(m) for m in x.metrics.values()], axis=0)) for x in tasks]
    has_rows = np.bincount(np.concatenate([x.model for x in scored]), minlength=len(models)) > 0
    numbers = np.cumsum(has_rows, dtype=np.int32) - 1
    left = [x.where(~x.lacking(has_rows.sum())) for x in scored]
    if not any(len(x.source) for x in left):
        raise ValueError(
            'missing="drop" leaves nothing, since the models share no row. Pass missing="keep" to '
            "score each model on what it has."
        )

    lost_runs = [
        f"{all_listed(runs[i] for i in lost)}{f' of {one_line(task.name)}' * has_tasks}"
        for task, rest in zip(tasks, left, strict=True)
        if len(rest.source) and len(lost := np.setdiff1d(task.run, rest.run))
    ]
    dropped = {
        "Models dropped, since they have no score": all_listed(
            itertools.compress(models, ~has_rows)
        ),
        "Tasks dropped": all_listed(x.name for x in left if not len(x.source)),
        "Runs dropped": "; ".join(lost_runs),
    }
    return (
        [replace(x, model=numbers[x.model]) for x in left if len(x.source)],
        list(itertools.compress(models, has_rows)),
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
