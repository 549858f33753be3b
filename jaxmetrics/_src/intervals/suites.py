"""From the metric on each run of each task, to the intervals of the mean over runs and tasks.

Resampling the items gives an interval with the runs held fixed. Where the runs or the tasks could
have been others too, Student's interval over those is joined to it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxmetrics._src.core.limits import check_cells
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.intervals.evidence import InfluenceMoments, Sizes
from jaxmetrics._src.intervals.rule import IntervalRule
from jaxmetrics._src.intervals.student import Variation, changed
from jaxmetrics._src.intervals.tables import EntryTable, adjusted, difference
from jaxmetrics._src.results.types import Difference, Interval

AnyInterval = TypeVar("AnyInterval", bound=Interval)


class Cells(NamedTuple):
    """One metric on each cell, which is one run of one task. The cells are task by task."""

    estimate: Float[np.ndarray, "cells models outputs"]
    # These two are None if the cells are finished scores, whose items are not known.
    replicates: Float[np.ndarray, "cells n_resamples models outputs"] | None
    sizes: Float[np.ndarray, "cells models outputs fields"] | None


@dataclass(frozen=True)
class Suite:
    """The design of a benchmark, and the arithmetic of its means."""

    task_of_cell: Int[np.ndarray, " cells"]
    run_of_cell: Int[np.ndarray, " cells"]
    # For each task, how many times as many items it has as one of its runs. It is k for k folds.
    items_over_run: Float[np.ndarray, " tasks"]
    runs_vary: bool
    tasks_vary: bool
    n_folds: int | None
    n_resamples: int
    seed: tuple[int, ...]

    def of_task(self, task: int, cells: Cells) -> tuple["Suite", Cells]:
        """The suite of that task alone, and its cells."""
        own = slice(self._starts[task], self._starts[task] + self._runs[task])
        runs = np.arange(self._runs[task])
        suite = replace(
            self,
            task_of_cell=np.zeros_like(runs),
            run_of_cell=runs,
            items_over_run=self.items_over_run[task : task + 1],
            tasks_vary=False,
        )
        return suite, jax.tree.map(lambda x: x[own], cells)

    def task_scores(self, cells: Cells) -> Float[np.ndarray, "tasks models outputs"]:
        return self._by_task(cells.estimate)

    def scores(self, cells: Cells, rule: IntervalRule) -> Interval:
        if cells.replicates is None:
            estimate = self._means(cells)
            found = Interval(**_without_ends(estimate, rule, replicates=self._redrawn(cells)))
        else:
            found = self._table(cells).intervals(self._rule_of_mean(rule))
        return self._widened(found, cells, rule, np.arange(len(found.estimate)), None)

    def differences(
        self, cells: Cells, rule: IntervalRule, pairs: Int[np.ndarray, "pairs 2"]
    ) -> Difference:
        first, second = pairs.T
        if cells.replicates is None:
            gain = difference(*self._means(cells)[pairs.T])
            unknown = np.full_like(gain, np.nan)
            found = Difference(
                **_without_ends(gain, rule, replicates=None, p_value=unknown, p_adjusted=unknown)
            )
        else:  # A pair is as uncertain as the one of them that has less data.
            table = self._table(cells)
            moments = _moments_without_skew(
                table.moments.widening[pairs].max(axis=1), table.moments.df[pairs].min(axis=1)
            )
            found = table.differences(self._rule_of_mean(rule), pairs, moments)
        return adjusted(rule, self._widened(found, cells, rule, first, second))

    def _means(self, cells: Cells) -> Float[np.ndarray, "models outputs"]:
        return self.task_scores(cells).mean(axis=0, dtype=float).astype(cells.estimate.dtype)

    # With the runs and the tasks held fixed.

    def _table(self, cells: Cells) -> EntryTable:
        """The mean over the tasks, as if it were one metric of all their items."""
        assert cells.replicates is not None and cells.sizes is not None
        replicates = self._by_task(cells.replicates)
        runs_to_task = self.items_over_run[:, None, None]
        own = Sizes(*np.moveaxis(self._by_task(cells.sizes), -1, 0))
        # As for a mean over classes, the trials are those in which one mistake costs most.
        worst = np.nan_to_num(own.trials * runs_to_task, nan=np.inf).argmin(axis=0)[None]
        sizes = Sizes(
            n_units=(own.n_units * runs_to_task).sum(axis=0),
            effective=(own.effective * runs_to_task).sum(axis=0),
            carrying=(own.carrying * runs_to_task).sum(axis=0),
            observations=(own.observations * runs_to_task).sum(axis=0),
            trials=np.take_along_axis(own.trials * runs_to_task, worst, 0)[0] * len(runs_to_task),
            part=np.take_along_axis(own.part, worst, 0)[0] / len(runs_to_task),
            varying=own.varying.mean(axis=0),
            independent=own.independent.min(axis=0),
            estimated=own.estimated.max(axis=0),
        )
        units = np.maximum(own.effective * runs_to_task, 2)
        errors = np.linalg.norm(_deviations(replicates), axis=1)
        moments = _moments_without_skew(units / (units - 1), units - 1).of_sum(errors)
        table = EntryTable(self._means(cells), replicates.mean(axis=0, dtype=float), sizes, moments)
        return table.map(lambda x: x.astype(cells.estimate.dtype))

    def _rule_of_mean(self, rule: IntervalRule) -> IntervalRule:
        """A mean of proportions is none itself, and may vary more than one could."""
        trials = rule.traits.trials
        if len(self.task_of_cell) == 1 or trials is None or trials.kind != "proportion":
            return rule
        return replace(rule, traits=replace(rule.traits, trials=trials._replace(kind="decisions")))

    def _redrawn(self, cells: Cells) -> Float[np.ndarray, "n_resamples models outputs"]:
        """Replicates of finished scores, from redrawn tasks or runs. No interval uses them."""
        scores = self.task_scores(cells)
        if self.tasks_vary:
            parts = (scores - scores.mean(axis=0)) / len(scores)
        else:
            parts = self._by_run(self._run_deviations(cells.estimate), 1 / self._runs)
        check_cells("The resamples", self.n_resamples * len(parts), "Ask for fewer resamples.")
        chances = np.full(len(parts), 1 / len(parts))
        counts = np.random.default_rng(self.seed).multinomial(len(parts), chances, self.n_resamples)
        return (scores.mean(axis=0) + np.tensordot(counts, parts, 1)).astype(cells.estimate.dtype)

    # With other runs, and other tasks.

    def _widened(
        self,
        found: AnyInterval,
        cells: Cells,
        rule: IntervalRule,
        first: np.ndarray,
        second: np.ndarray | None,
    ) -> AnyInterval:
        """Its entries are the models `first`, less the models `second` if there are any."""
        own: AnyArray = cells.estimate[:, first]
        if second is not None:
            own = difference(own, cells.estimate[:, second])
        values = np.asarray(own, float)
        variations = [Variation.of_mean(self._by_task(values), "tasks")] if self.tasks_vary else []
        if self._runs.max() > 1:
            variations.append(self._over_runs(values, self._shared_variance(cells, first, second)))
        if cells.replicates is None and variations:  # Finished scores have no ends yet to widen.
            found = variations[0].alone(found, rule)
        for variation in variations:
            found = variation.wider_of(found, rule)
        if not (variations or self.runs_vary):
            return found
        # A table then says how many there were, and so shows a task that has had just one run.
        n_units, unit = (variations[0].n_units, variations[0].unit) if variations else (1, "runs")
        return replace(changed(found, n_units=np.full(found.estimate.shape, n_units)), unit=unit)

    def _over_runs(
        self, values: Float[np.ndarray, "cells entries outputs"], shared: np.ndarray | float
    ) -> Variation:
        """Obuchowski and Rockette's (1995) variance, with Hillis's (2007) degrees of freedom.

        The spread of the runs shows all that they do not share. What they do share comes from
        their common test items, and is the mean covariance of their replicates.
        """
        runs, deviations = self._runs, self._run_deviations(values)
        factors = 1 / (runs * np.maximum(runs - 1, 1))
        if self.n_folds:  # Folds share their training data too (Nadeau and Bengio, 2003).
            factors = factors * (1 + runs / (self.n_folds - 1))
        between = (self._by_run(deviations, np.sqrt(factors)) ** 2).sum(axis=0)
        by_task = self._by_task(deviations**2) * (runs * factors)[:, None, None]
        # The tasks' own degrees of freedom, each by its share. Their runs may be the same ones.
        df = by_task.sum(axis=0) / (by_task / np.maximum(runs - 1, 1)[:, None, None]).sum(axis=0)
        variance = between + shared
        df = np.where(between > 0, df * (variance / between) ** 2, np.inf)
        return Variation(variance, df, int(self.run_of_cell.max()) + 1, "runs")

    def _shared_variance(
        self, cells: Cells, first: np.ndarray, second: np.ndarray | None
    ) -> np.ndarray | float:
        """What the test items add to the mean's variance. No two tasks share an item."""
        if cells.replicates is None:
            return 0.0
        by_task = np.split(cells.replicates, self._starts[1:])
        covariance = np.sum([_covariance_of_two_runs(x) for x in by_task], axis=0)
        variance = covariance[:, first, first]
        if second is not None:
            variance = variance + covariance[:, second, second] - 2 * covariance[:, first, second]
        return np.maximum(variance.T, 0) / len(self._runs) ** 2

    # Sums over the cells.

    @cached_property
    def _runs(self) -> Int[np.ndarray, " tasks"]:
        return np.bincount(self.task_of_cell)

    @cached_property
    def _starts(self) -> Int[np.ndarray, " tasks"]:
        return np.cumsum(self._runs) - self._runs

    def _by_task(self, x: Float[np.ndarray, "cells *k"]) -> Float[np.ndarray, "tasks *k"]:
        """The mean over each task's runs."""
        if len(x) == len(self._runs):
            return x
        return np.stack([own.mean(axis=0, dtype=float) for own in np.split(x, self._starts[1:])])

    def _run_deviations(self, x: Float[np.ndarray, "cells *k"]) -> Float[np.ndarray, "cells *k"]:
        return x - self._by_task(x)[self.task_of_cell]

    def _by_run(
        self, x: Float[np.ndarray, "cells entries outputs"], factors: Float[np.ndarray, " tasks"]
    ) -> Float[np.ndarray, "runs entries outputs"]:
        """What each run adds to the mean over the tasks, where each task has a factor."""
        sums = np.zeros((self.run_of_cell.max() + 1, *x.shape[1:]))
        np.add.at(sums, self.run_of_cell, x * factors[self.task_of_cell, None, None])
        return sums / len(factors)


def _covariance_of_two_runs(
    replicates: Float[np.ndarray, "runs n_resamples models outputs"],
) -> Float[np.ndarray, "outputs models models"]:
    """Of each two models' replicates, on average over two different runs of one task.

    A task that has one run gives its whole variance.
    """
    runs, own = len(replicates), _deviations(replicates).transpose(3, 2, 0, 1)
    summed = own.sum(axis=2)
    of_any_two = summed @ summed.mT
    if runs == 1:
        return of_any_two
    end_to_end = own.reshape(*own.shape[:2], -1)
    return (of_any_two - end_to_end @ end_to_end.mT) / (runs * (runs - 1))


def _deviations(replicates: Float[np.ndarray, "k n_resamples models outputs"]) -> np.ndarray:
    """From their mean, scaled so that their squares sum to the variance. An undefined one is 0."""
    defined = np.isfinite(replicates)
    count = defined.sum(axis=1, keepdims=True)
    mean = np.where(defined, replicates, 0).sum(axis=1, keepdims=True, dtype=float) / count
    return np.where(defined, (replicates - mean) / np.sqrt(np.maximum(count - 1, 1)), 0)


def _moments_without_skew(widening: AnyArray, df: AnyArray) -> InfluenceMoments:
    """The skew and the concentration are left to be found from the replicates."""
    return InfluenceMoments(np.zeros_like(df), np.zeros_like(df), widening, df)


def _without_ends(
    estimate: AnyArray, rule: IntervalRule, **more: AnyArray | None
) -> dict[str, Any]:
    """The fields of an `Interval` whose ends are still to be found."""
    unknown, zeros = np.full_like(estimate, np.nan), np.zeros(estimate.shape, np.int32)
    arrays = dict.fromkeys(("low", "high", "std_error"), unknown)
    arrays |= {"n_undefined": zeros, "degenerate": zeros > 0, "n_units": zeros + 1}
    options = {"method": "student", "confidence_level": rule.level, "alternative": rule.alternative}
    return {"estimate": estimate, **arrays, **options, **more}
