"""What `benchmark` returns: a comparison of the means over tasks, and one for each task."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.numerics import flat
from jaxmetrics._src.results.entries import (
    Entry,
    Part,
    Style,
    best_rows,
    by_metric,
    entries_of,
    without_blank_columns,
    written,
)
from jaxmetrics._src.results.tables import Table, TextColumn, one_line
from jaxmetrics._src.results.types import ENTRIES_SHOWN, Comparison, Interval, Intervals, Ordered

MEAN = "mean"  # What tables and plots call the mean over the tasks.


class Pending(Mapping[Hashable, Comparison]):
    """Comparisons that are made, from their places, when they are first looked up."""

    def __init__(self, tasks: Sequence[Hashable], make: Callable[[int], Comparison]) -> None:
        self._places = {task: place for place, task in enumerate(tasks)}
        self._make = functools.cache(make)

    def __getitem__(self, task: Hashable) -> Comparison:
        return self._make(self._places[task])

    def __contains__(self, task: object) -> bool:
        return task in self._places

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class Tasks(Ordered[Hashable, Comparison]):
    """The `Comparison` of each task, by name."""

    def __init__(self, items: Mapping[Hashable, Comparison]) -> None:
        self._items = items

    def __getstate__(self) -> dict[str, Mapping[Hashable, Comparison]]:
        return {"_items": self._all()}

    def _all(self) -> Mapping[Hashable, Comparison]:
        return dict(self._items)

    def _parts(self, most: int | None = None) -> list[Part]:
        shown = itertools.islice(self.items(), most)
        return [part._replace(task=(task,)) for task, own in shown for part in own.scores._parts()]

    def _tables(self, style: Style) -> list[Table]:
        return tasks_by_models(self._entries(style), style.digits)

    def _entries(self, style: Style) -> list[Entry]:
        shown = itertools.islice(self.items(), style.most)
        parts = (
            part._replace(task=(task,)) for task, own in shown for part in own._score_parts(style)
        )
        return entries_of(parts, style.most)

    def _hidden(self) -> dict[str, int]:
        return {"Tasks": len(self) - ENTRIES_SHOWN}

    def to_dict(self) -> dict[Hashable, Any]:
        """`Comparison.to_dict` of each task."""
        return {task: own.to_dict() for task, own in self.items()}


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Benchmark(Comparison):
    """A `Comparison` of the means over the tasks. It prints as tasks by models, with the mean last.

    Attributes:
        by_task: `by_task[task]` is that task's own `Comparison`.
    """

    by_task: Tasks = field(kw_only=True)
    _n_dropped: int = field(kw_only=True, metadata={"static": True})
    # Each metric and task on which a score is undefined.
    _undefined: tuple[tuple[str, Hashable], ...] = field(kw_only=True, metadata={"static": True})
    _notes: tuple[str, ...] = field(default=(), kw_only=True, metadata={"static": True})
    _key: UInt32[Array, " 2"] | None = field(default=None, kw_only=True)
    _task_weights: Float[Array, " tasks"] | None = field(default=None, kw_only=True)
    # These two are by metric, and spare looking up the tasks. A plain comparison has neither.
    _estimates: dict[str, Float[Array, "models tasks outputs"]] | None = field(
        default=None, kw_only=True
    )
    _directions_by_task: tuple[tuple[str, tuple[bool | None, ...]], ...] = field(
        default=(), kw_only=True, metadata={"static": True}
    )

    def _task_estimates(self, metric: str) -> Float[np.ndarray, "models tasks outputs"]:
        """NaN stands for a gap, or for a score that is undefined."""
        if self._estimates is not None:
            return np.asarray(jax.device_get(self._estimates[metric]))

        def numbers(intervals: Intervals) -> np.ndarray:
            leaves = jax.tree.leaves(intervals[metric], lambda x: isinstance(x, Interval))
            return flat(jax.device_get([x.estimate for x in leaves]))

        tasks = list(self.by_task.values()) or [self]
        return np.array([[numbers(x.scores[model]) for x in tasks] for model in self.scores])

    def _task_directions(self, metric: str) -> tuple[bool | None, ...]:
        """For each task, whether higher is better, or None if that is not known."""
        everywhere = (dict(self._directions).get(metric),) * max(len(self.by_task), 1)
        return dict(self._directions_by_task).get(metric, everywhere)

    def _parts(self, most: int | None = None) -> list[Part]:
        return self.by_task._parts(most) + super()._parts(most)

    def _tables(self, style: Style) -> list[Table]:
        if not self.by_task:
            return super()._tables(style)
        means = entries_of(self._score_parts(style), style.most) if len(self.by_task) > 1 else []
        scores = tasks_by_models(self.by_task._entries(style) + means, style.digits)
        return scores + self.differences._tables(style)

    def _hidden(self) -> dict[str, int]:
        return super()._hidden() | self.by_task._hidden()

    def _remarks(self) -> list[str]:
        remarks = []
        for metric, pairs in itertools.groupby(self._undefined, lambda pair: pair[0]):
            tasks = ", ".join(one_line(task) for _, task in pairs)
            remarks.append(
                f"The mean of {one_line(metric)} is NaN, since it is undefined on: {tasks}."
            )
        if self._n_dropped:
            remarks.append(f"Rows dropped, since not every model has them: {self._n_dropped:,}.")
        return remarks + list(self._notes)

    def to_dict(self) -> dict[str, Any]:
        """`Comparison.to_dict` of the means, and under `by_task` that of each task."""
        return super().to_dict() | {"by_task": self.by_task.to_dict()}


def benchmark_of(
    means: Comparison,
    by_task: Mapping[Hashable, Comparison],
    n_dropped: int,
    undefined: tuple[tuple[str, Hashable], ...] = (),
) -> Benchmark:
    """`undefined` holds each metric and task that has no value."""
    return Benchmark(
        **vars(means), by_task=Tasks(by_task), _n_dropped=n_dropped, _undefined=undefined
    )


def tasks_by_models(entries: Sequence[Entry], digits: int | None) -> list[Table]:
    """A table for each metric. An entry that has no task is the mean, and comes last."""
    tables = []
    for own in by_metric(entries):
        rows = [list(row) for _, row in itertools.groupby(own, lambda entry: entry.part.task)]
        width = len(rows[0])
        cells = [" ".join(x).removesuffix(" [nan, nan]") for x in written(own, digits)]
        labels = [one_line(*row[0].part.task or [MEAN]) for row in rows]
        units = [" or ".join(dict.fromkeys(filter(None, (x.units for x in row)))) for row in rows]
        notes = [_notes(row) for row in rows]
        columns = (
            TextColumn(x.who, cells[i::width], True, best_rows(own[i::width]))
            for i, x in enumerate(rows[0])
        )
        table = without_blank_columns(
            TextColumn(f"{own[0].what} [{own[0].kind}]", labels),
            *columns,
            TextColumn("units", units if len(set(units)) > 1 else [], True),
            TextColumn("note", notes),
        )
        if len(set(units)) == 1 and units[0]:
            first, *others = table.columns
            table = Table(
                [first._replace(header=f"{own[0].what} [{own[0].kind}, {units[0]}]"), *others]
            )
        tables.append(table._replace(ends_in_total=not rows[-1][0].part.task))
    return tables


def _notes(row: Sequence[Entry]) -> str:
    if len({entry.note for entry in row}) == 1:
        return row[0].note
    return "; ".join(f"{entry.who}: {entry.note}" for entry in row if entry.note)
