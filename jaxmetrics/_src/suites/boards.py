"""From a benchmark's metrics to its result, in which only the means' scores are found at once.

A task's scores are found when it is looked up, and differences when one of them is.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.programs import to_device
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.engine.recipes import common_traits
from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.intervals.reports import ValueLayout, adjusted, difference
from jaxmetrics._src.results.benchmark import RunDeviations
from jaxmetrics._src.results.standings import levels
from jaxmetrics._src.results.types import (
    Comparison,
    Difference,
    Differences,
    Interval,
    Intervals,
    PendingPairs,
    Scores,
)
from jaxmetrics._src.suites.grid import Grid, Sides
from jaxmetrics._src.suites.means import MeanEstimator
from jaxmetrics._src.suites.score_summaries import SummaryEstimator
from jaxmetrics._src.suites.student import AnyInterval, changed

# How a model's cells make a score. The two have the same methods.
Estimator: TypeAlias = MeanEstimator | SummaryEstimator


@dataclass(frozen=True)
class SuiteMetric:
    """One name among a benchmark's metrics, with its rule and its layout in each task."""

    estimator: Estimator
    grid: Grid
    rules: Sequence[IntervalRule]
    layouts: Sequence[ValueLayout]
    obstacle: str | None = None  # Why the tasks have no mean, if that is known already.

    @cached_property
    def why_no_mean(self) -> str | None:
        layouts = [self.layouts[i] for i in self._counted]
        if {True, False} <= {self.rules[i].traits.higher_is_better for i in self._counted}:
            return "higher is better on some tasks and lower on others"
        if any(layout != layouts[0] for layout in layouts):
            return "its classes or columns differ between tasks"
        return self.obstacle

    def undefined_tasks(self, estimates: Float[np.ndarray, "models tasks outputs"]) -> list[int]:
        """Those in the mean on which a model has runs but no value."""
        if self.why_no_mean:
            return []
        has_runs = self.grid.runs(self.grid.cells) > 0
        return [
            task
            for task in self._counted
            if np.isnan(estimates[has_runs[task], task, : self.layouts[task].size]).any()
        ]

    def shared_replicates(self) -> Float[np.ndarray, "models some_resamples tasks"] | None:
        """Those that `across_tasks` needs, if it can rank by this metric and tasks share items."""
        if not (self._can_rank and (self.grid.unshared < 1).any()):
            return None
        with np.errstate(all="ignore"):
            return self.estimator.task_replicates()

    def shared_run_deviations(self) -> RunDeviations | None:
        """What it needs if tasks share run ids."""
        grid = self.grid
        values = self.estimator.cell_values() if self._can_rank and grid.shares_runs else None
        if values is None:
            return None
        scales = np.ones((len(grid.task_weights), grid.cells.shape[1]))
        with np.errstate(all="ignore"):
            deviations = grid.run_deviations(values[grid.cells], grid.cells, scales)
        deviations = np.where(grid.cells >= 0, deviations, np.nan).astype(working_float())
        return deviations, grid.task_of_slot.astype(np.int32), grid.run_of_slot.astype(np.int32)

    @property
    def _can_rank(self) -> bool:
        has_direction = all(x.traits.higher_is_better is not None for x in self.rules)
        return has_direction and all(x.size == 1 for x in self.layouts)

    def on_task(self, task: int) -> "_MetricBoard":
        return _MetricBoard(
            self.estimator, self.grid.of_task(task), self.rules[task], self.layouts[task]
        )

    def on_the_mean(self) -> "_MetricBoard":
        grid, rules = self.grid.of_weighted_tasks(), [self.rules[i] for i in self._counted]
        if self.why_no_mean:
            grid = replace(grid, cells=np.full_like(grid.cells, -1))
        traits = common_traits([rule.traits for rule in rules])
        traits = replace(
            traits,
            higher_is_better=None if self.why_no_mean else traits.higher_is_better,
            is_distance=all(rule.traits.is_distance for rule in rules),
            is_extreme=any(rule.traits.is_extreme for rule in rules),
        )
        # A function of the caller's on one task leaves only its method for the mean.
        rule = next((rule for rule in rules if rule.method != "expanded"), rules[0])
        rule = replace(rule, traits=traits)
        return _MetricBoard(self.estimator, grid, rule, self.layouts[self._counted[0]])

    @cached_property
    def _counted(self) -> list[int]:
        """The tasks that have any weight in the mean."""
        return np.flatnonzero(self.grid.task_weights).tolist()


def comparison_of(
    metrics: Mapping[str, SuiteMetric],
    models: Sequence[Any],
    pairs: Sequence[tuple[Hashable, Hashable]],
    numbered_pairs: Int[np.ndarray, "pairs 2"],
    task: int | None,
) -> Comparison:
    """That of one task, or for None that of the means."""
    boards = {
        name: metric.on_the_mean() if task is None else metric.on_task(task)
        for name, metric in metrics.items()
    }
    by_metric = {name: x.scores(numbered_pairs) for name, x in boards.items()}
    by_model = [{name: x[i] for name, x in by_metric.items()} for i in range(len(models))]
    scores = to_device(list(map(Intervals, by_model)), None)

    @functools.cache
    def tests() -> dict[str, Callable[[int], PyTree[Difference]]]:
        return {name: x.tests(numbered_pairs) for name, x in boards.items()}

    def of_pair(place: int) -> Intervals:
        return Intervals({name: test(place) for name, test in tests().items()})

    rules = {name: x.rule for name, x in boards.items()}
    directions = ((name, rule.traits.higher_is_better) for name, rule in rules.items())
    return Comparison(
        Scores(dict(zip(models, scores, strict=True))),
        Differences(PendingPairs(pairs, of_pair, None)),
        next(iter(rules.values())).correction,
        _directions=tuple((name, higher) for name, higher in directions if higher is not None),
    )


@dataclass(frozen=True)
class _MetricBoard:
    """One metric of all the models, on one task or on their mean."""

    estimator: Estimator
    grid: Grid
    rule: IntervalRule
    layout: ValueLayout

    def scores(self, pairs: Int[np.ndarray, "pairs 2"]) -> list[PyTree[Interval]]:
        sides = np.where(self.grid.lacks_a_task, -1, self.grid.cells)
        with np.errstate(all="ignore"):  # NaN marks what is undefined, and is no fault.
            table = _blanked(self.estimator.scores(self.grid, sides, self.rule), sides)
        higher = self.rule.traits.higher_is_better
        if higher is not None and self.grid.cuts_a_pair(pairs):
            tests, _, _ = self._tested(pairs)
            standing = _standing(table, tests, pairs, 1 if higher else -1)
            table = replace(table, _standing=standing)  # type: ignore[arg-type]
        return [self._row(table, model) for model in range(sides.shape[1])]

    def _tested(self, pairs: Int[np.ndarray, "pairs 2"]) -> tuple[Difference, AnyArray, np.ndarray]:
        """The pairs' differences, the replicates of their sides, and each pair's two sides."""
        sides, pairs = self.grid.sides_of(pairs)
        with np.errstate(all="ignore"):
            table, replicates = self.estimator.differences(self.grid, sides, pairs, self.rule)
            table = adjusted(self.rule, _blanked(table, sides.max(axis=0)[None, pairs[:, 0]]))
        return table, replicates, pairs

    def tests(self, pairs: Int[np.ndarray, "pairs 2"]) -> Callable[[int], PyTree[Difference]]:
        """From a pair's place to its difference, whose replicates are found only then."""
        table, replicates, pairs = self._tested(pairs)

        def of_pair(place: int) -> PyTree[Difference]:
            with np.errstate(all="ignore"):
                gains = difference(*(replicates[:, side] for side in pairs[place]))
            row = jax.tree.map(lambda x: x[place, None], table)
            return self._row(replace(row, replicates=gains[:, None]), 0)

        return of_pair

    def _row(self, table: Interval, row: int) -> PyTree[Interval]:
        return self.layout.shaped(jax.tree.map(lambda x: x[..., row, : self.layout.size], table))


def _standing(
    scores: Interval, tests: Difference, pairs: Int[np.ndarray, "pairs 2"], sign: int
) -> Float[np.ndarray, "models outputs"]:
    """Numbers that order the models as their scores do, but never against a significant test.

    A model that failed on the hard items has the best score, and may be worse on all the others.
    So each next place goes to the best score among the models that none of the rest has beaten.
    Of a 0.5, b 0.7 and c 0.6, where only a's win over b is significant, the order is c, a, b.
    """
    estimates, gains = np.asarray(scores.estimate), sign * np.asarray(tests.estimate)
    level, (first, second) = levels(sign * estimates), pairs.T
    is_sure = np.asarray(tests.p_adjusted) < 1 - tests.confidence_level
    beats = np.zeros((len(level), *level.shape), bool)
    beats[first, second], beats[second, first] = is_sure & (gains > 0), is_sure & (gains < 0)

    standing, unplaced = np.full_like(estimates, np.nan), ~np.isnan(estimates)
    for place in range(1, len(level) + 1):
        # If the tests go round in a circle, the fewest defeats must do.
        defeats = (beats & unplaced[:, None]).sum(axis=0)
        order = np.where(unplaced, defeats * len(level) + level, np.inf)
        is_next = unplaced & (order == order.min(axis=0))
        standing[is_next], unplaced = -sign * place, unplaced & ~is_next
    return standing


def _blanked(table: AnyInterval, sides: Sides) -> AnyInterval:
    """A row that has no cell has no unit, which tells it from one that is undefined."""
    exists = sides.max(axis=0)[:, None] >= 0
    counts = {name: vars(table)[name] * exists for name in ("n_units", "n_undefined")}
    return changed(table, **counts, degenerate=table.degenerate & exists)
