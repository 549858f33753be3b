"""What `benchmark` returns: a comparison of the means over tasks, and one for each task.

`Leaderboard`, at the end, is what `ratings` and `Benchmark.across_tasks` return.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.numerics import flat
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.results.entries import NamedInterval, Style, entries_of
from jaxmetrics._src.results.printing import ENTRIES_SHOWN
from jaxmetrics._src.results.standings import task_tables
from jaxmetrics._src.results.tables import Table, listed, one_line
from jaxmetrics._src.results.types import Comparison, Interval, Intervals, Ordered

_WIDEST_PRINTED = 120

# For each run of each task: the models' `Grid.run_deviations`, with NaN for one that lacks the run,
# and the numbers of the task and of the run id.
RunDeviations: TypeAlias = tuple[
    Float[AnyArray, "slots models"], Int[AnyArray, " slots"], Int[AnyArray, " slots"]
]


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

    def _named_intervals(self, most: int | None = None) -> list[NamedInterval]:
        shown = itertools.islice(self.items(), most)
        return [
            named._replace(task=(task,))
            for task, x in shown
            for named in x.scores._named_intervals()
        ]

    def _tables(self, style: Style) -> list[Table]:
        if style.sort:
            raise ValueError("sort=True goes by the mean. Export the whole benchmark.")
        if style.bold:
            for task in self._shown(style):
                self[task]._check_directions(f"bold={style.bold!r}")
        return task_tables(entries_of(self._named_scores(style), style.most), [], style)

    def _shown(self, style: Style) -> Sequence[Hashable]:
        for task in style.tasks or ():
            if task not in self._items:
                raise ValueError(f"tasks has {task!r}, which is none of {listed([*self], repr)}.")
        return [*itertools.islice(self, style.most)] if style.tasks is None else style.tasks

    def _named_scores(self, style: Style) -> list[NamedInterval]:
        return [
            named._replace(task=(task,))
            for task in self._shown(style)
            for named in self[task]._named_scores(style)
        ]

    def _hidden(self) -> dict[str, int]:
        return {"Tasks": len(self) - ENTRIES_SHOWN}

    def to_dict(self) -> dict[Hashable, Any]:
        """`Comparison.to_dict` of each task."""
        return {task: comparison.to_dict() for task, comparison in self.items()}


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
    _estimates: Mapping[str, Float[AnyArray, "models tasks _outputs"]] | None = field(
        default=None, kw_only=True
    )
    _directions_by_task: tuple[tuple[str, tuple[bool | None, ...]], ...] = field(
        default=(), kw_only=True, metadata={"static": True}
    )

    # What `across_tasks` needs of each metric, or None unless its tasks share items, or run ids.
    _task_replicates: Mapping[str, Float[AnyArray, "models _resamples tasks"] | None] | None = (
        field(default=None, kw_only=True)
    )
    _run_deviations: Mapping[str, RunDeviations | None] | None = field(default=None, kw_only=True)
    # Each metric and task on which gaps have left the models with different items.
    _unlike_items: tuple[tuple[str, Hashable], ...] = field(
        default=(), kw_only=True, metadata={"static": True}
    )

    def across_tasks(
        self,
        how: Literal["rank", "win_rate", "rating", "normalised", "relative"],
        *,
        baseline: Hashable | None = None,
    ) -> Comparison:
        """Sum up the models in a way that does not depend on the scale of each task's scores.

        The units are the tasks, so the intervals and tests are about other tasks like these. They
        use the benchmark's key, options and task weights. A model that lacks a task counts as the
        worst there, and one that lacks a part of a task is an error. The result has each
        metric that is one number and knows its direction.

        Args:
            how: What a model's score is. `"rank"`: its mean rank, where 1 is the best and ties
                share theirs. `"win_rate"`: the mean share of the others that it beats, a tie
                counting half. `"rating"`: its rating from those wins, as in `ratings`.
                `"normalised"`: the mean of its scores, scaled in each task from the worst model's
                0 to the best's 1. `"relative"`: the geometric mean of its scores over `baseline`'s.
            baseline: For `"relative"`, the model to divide by. Otherwise a model to compare each
                of the others with, in place of all pairs.

        >>> table = {"net": list("aaabbb"), "set": list("xyzxyz"), "mae": [1, 20, 300, 2, 30, 200]}
        >>> import functools
        >>> error = {"mae": functools.partial(jm.mean, higher_is_better=False)}
        >>> board = jm.benchmark(0, error, table, "mae", model="net", task="set", random_tasks=True)
        >>> print(f"{board.across_tasks('rank').scores['a']['mae'].estimate:.2f}")
        1.33
        """
        # That layer is built on `compare`, which is built on these types.
        from jaxmetrics._src.leaderboards.across_tasks import across_tasks

        return across_tasks(self, how, baseline)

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

    def _named_intervals(self, most: int | None = None) -> list[NamedInterval]:
        return self.by_task._named_intervals(most) + super()._named_intervals(most)

    def _score_tables(self, style: Style) -> list[Table]:
        if not self.by_task:
            return super()._score_tables(style)
        tasks, means = self.by_task._named_scores(style), self._named_scores(style)
        by_task, overall = (entries_of(x, style.most) for x in (tasks, means))
        return task_tables(by_task, overall, style, len(self.by_task))

    def _check_directions(self, asked: str) -> None:
        """Tasks of opposite directions can each have a best model, but their mean cannot."""
        by_task = (self._task_directions(metric) for metric in next(iter(self.scores.values())))
        if self._directions or all(None in directions for directions in by_task):
            super()._check_directions(asked)
        elif not asked.startswith("bold"):
            raise ValueError(
                f"{asked} goes by the mean, and metrics of opposite directions have none. Rank the "
                'models with across_tasks("rank").'
            )

    def _printed(self) -> tuple[list[Table], list[str]]:
        def fits(tasks: Sequence[Hashable] | None) -> bool:
            tables = self._score_tables(Style(ENTRIES_SHOWN, tasks=tasks))
            return all(table.width <= _WIDEST_PRINTED for table in tables)

        # The means alone show most wide boards to be so, before any task's intervals are found.
        if not self.by_task or (fits(tasks=()) and fits(tasks=None)):
            return super()._printed()
        count = len(self.by_task)
        means = (jax.device_get(x.interval.estimate) for x in self.scores._named_intervals())
        if all(np.isnan(x).all() for x in means):
            tables = self._score_tables(Style(ENTRIES_SHOWN, rows="models", cell="estimate"))
            shown = "each task" if count <= ENTRIES_SHOWN else f"{ENTRIES_SHOWN} of {count:,} tasks"
            why = f"No model has a mean, so these are the estimates on {shown}. See across_tasks."
            return tables, [*self._remarks(), why]
        scope = f"means over {count:,} tasks" if count > 1 else "scores on the one task"
        footer = f"These are the {scope}. The exports have every task and pair."
        return [self._printed_leaderboard()], [*self._remarks(), footer]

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


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Leaderboard(Comparison):
    """A `Comparison` that prints with the best model first, and with its pairs if they are few."""

    _notes: tuple[str, ...] = field(default=(), kw_only=True, metadata={"static": True})
    # What a score is of its metric, such as "mean rank". Empty if the metric's name says it.
    _quantity: str = field(default="", kw_only=True, metadata={"static": True})

    def _titled(self, intervals: list[NamedInterval]) -> list[NamedInterval]:
        prefix = f"{self._quantity} in " if self._quantity else ""
        return [named._replace(metric=f"{prefix}{named.metric}") for named in intervals]

    def _printed(self) -> tuple[list[Table], list[str]]:
        tables, count = [self._printed_leaderboard()], len(self.differences)
        if count <= ENTRIES_SHOWN:
            return tables + self._pair_tables(Style()), self._remarks()
        return tables, [*self._remarks(), f"Pairs not shown: {count:,}. The exports have them all."]

    def _remarks(self) -> list[str]:
        return list(self._notes)
