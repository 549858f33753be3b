"""A benchmark's second stage: from the cells' estimates and replicates to intervals of their means.

A score is the mean over the tasks of the mean over the runs, and the same mean of the cells'
replicates gives its interval with the runs and tasks held fixed. Where those could have been others
too, Student's interval over them is joined to it (`student.py`), with these variances.

**Runs.** The spread B of the runs shows all that they do not share. What they do share comes from
their common test items, and is the replicates' variance V less the spread B* that the replicates
show from run to run. So the variance is

    B + max(V - B*, 0)

Three runs that score 0.70, 0.72 and 0.74 have B = 0.02² / 3. If the same items are hard for them
all, B* is near 0 and V is added. If their mistakes are unrelated, B* is V, and B has it already.

For one task that variance is Obuchowski and Rockette's (1995), with Hillis's (2007) degrees of
freedom. A run's deviations are summed over the tasks before they are squared, since one seed may be
good at them all. Two models with the same runs have the spread of their differences, and any others
the sum of their spreads, as in Welch's test. Folds share their training data, for which Nadeau and
Bengio (2003) multiply the B of J runs in k folds by `1 + J / (k - 1)`.

**A lone run** shows no spread. It is taken to vary as the model's runs do on the tasks that have
several, with the same covariance between one run's scores on two tasks.

**Tasks.** With the share w of the mean m, a task that scores x adds w² (x - m)² / (1 - w), which
for T equal tasks makes s² / T. Their spread cannot show what they all share, so two covariances
between the tasks are added to it: that of their replicates, where they share items, and that of
their runs, where they share run ids. Each is the variance of the mean less the sum of the tasks'
own, over 1 - sum(w²). For equal tasks that makes the variance of a two-way analysis with random
effects.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxmetrics._src.core.limits import check_fits
from jaxmetrics._src.core.types import AnyArray, Tree
from jaxmetrics._src.intervals.expanded import InfluenceMoments, Sizes
from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.intervals.reports import EntryTable, difference
from jaxmetrics._src.results.types import Difference, Interval
from jaxmetrics._src.suites.cells import CellScores
from jaxmetrics._src.suites.grid import Grid, Sides, along, chunks, two_sides
from jaxmetrics._src.suites.student import AnyInterval, Variation, added_variance, changed

# B* is then known to a few percent, which is far better than B is.
_REPLICATES_FOR_SPREADS = 512


class _PooledRuns(NamedTuple):
    """What the tasks that have several runs say of one run, apart from the noise of their items."""

    variance: Float[np.ndarray, "entries outputs"]
    covariance: Float[np.ndarray, "entries outputs"]  # Of one run's scores on two tasks.
    df: Float[np.ndarray, "entries outputs"]  # 0 if there is no such task.


class _RunSpread(NamedTuple):
    """The variance of a mean that its runs show. Spreads of independent runs add up."""

    variance: Float[np.ndarray, "entries outputs"]  # B.
    # B² / df, which adds up too, as in Satterthwaite's degrees of freedom of a sum.
    square_over_df: Float[np.ndarray, "entries outputs"]
    of_replicates: Float[np.ndarray, "entries outputs"]  # B*.


@dataclass(frozen=True)
class MeanEstimator:
    """The intervals of one metric's means, on the whole grid of a suite or on one task's.

    An *entry* is a model's score, which is the mean of one side, or a pair's difference, which is
    that of one side less that of another. A score takes away a side that has no cell.
    """

    cell_scores: CellScores
    suite_grid: Grid  # The methods take this, or one task's part of it.
    pairs: Int[np.ndarray, "pairs 2"]
    n_resamples: int
    seed: tuple[int, ...]

    def task_estimates(self) -> Float[np.ndarray, "models tasks outputs"]:
        grid, estimates = self.suite_grid, self.cell_scores.estimates
        means = grid.task_means(estimates[grid.cells], grid.cells)
        means = np.where(grid.runs(grid.cells)[..., None] > 0, means, np.nan)
        return means.swapaxes(0, 1).astype(estimates.dtype)

    def task_replicates(self) -> Float[np.ndarray, "models some_resamples tasks"] | None:
        """Of a metric that is one number. A cell that is undefined stays at its estimate."""
        if self.cell_scores.replicates is None:
            return None
        grid, estimates = self.suite_grid, self.cell_scores.estimates
        replicates = self.cell_scores.replicates[:, :_REPLICATES_FOR_SPREADS, 0]
        replicates = np.where(np.isnan(replicates), estimates, replicates)
        means = grid.task_means(replicates[grid.cells], grid.cells)
        return np.moveaxis(means, 0, -1).astype(estimates.dtype)

    def cell_values(self) -> Float[np.ndarray, " cells_and_none"]:
        """Of a metric that is one number."""
        return self.cell_scores.estimates[:, 0]

    def scores(self, grid: Grid, sides: Sides, rule: IntervalRule) -> Interval:
        """`sides` has one for each model."""
        table, rule = self._table(grid, sides), _rule_of_mean(grid, rule)
        if self.cell_scores.replicates is None:
            fixed = Interval(**_without_ends(table.estimate, rule, replicates=table.replicates))
        else:
            fixed = table.intervals(rule)
        none = np.full_like(sides, -1)
        scores = self._widened(fixed, grid, rule, table.sizes, lambda i: (sides[:, i], none[:, i]))
        if not grid.runs_vary:
            return scores
        deviations = self._run_deviation(grid, sides).astype(table.estimate.dtype)
        return replace(scores, _run_sd=deviations)  # type: ignore[arg-type]

    def differences(
        self, grid: Grid, sides: Sides, pairs: Int[np.ndarray, "pairs 2"], rule: IntervalRule
    ) -> tuple[Difference, Float[AnyArray, "n_resamples sides outputs"]]:
        """Of these pairs of sides, without replicates or adjustment, and the sides' replicates."""
        table, rule = self._table(grid, sides), _rule_of_mean(grid, rule)
        if self.cell_scores.replicates is None:
            gain = difference(*table.estimate[pairs.T])
            unknown = np.full_like(gain, np.nan)
            more = {"replicates": None, "p_value": unknown, "p_adjusted": unknown}
            fixed = Difference(**_without_ends(gain, rule, **more))
        else:
            fixed = differences_of(table, pairs, rule)
        sizes = Sizes(*(x[pairs].min(axis=1) for x in table.sizes))
        widened = self._widened(fixed, grid, rule, sizes, lambda i: two_sides(sides, pairs[i]))
        return widened, table.replicates

    # With the runs and the tasks held fixed.

    def _table(self, grid: Grid, sides: Sides) -> EntryTable:
        """The mean of each side, as if it were one metric of all its items."""
        estimates, has_items = self.cell_scores.estimates, self.cell_scores.replicates is not None
        of_sides = self._of_items if has_items else self._of_finished_scores
        size = (len(sides) if has_items else 1) * self.n_resamples * estimates.shape[1]
        tables = [
            of_sides(grid, sides[:, i]).map(lambda x: x.astype(estimates.dtype))
            for i in chunks(sides.shape[1], size)
        ]
        return jax.tree.map(lambda *x: np.concatenate(x, axis=-2), *tables)

    def _of_items(self, grid: Grid, sides: Sides) -> EntryTable:
        """A cell that is undefined in a replicate stays at its estimate, unless all of them are.

        A fold with two positives loses them in one replicate of seven, so hardly any replicate
        would be left whole. What it then fails to show is allowed for: a cell of P positives is
        lost with the chance q = exp(-P), and its replicates show a half of its variance at P = 2,
        four fifths at P = 3 and all of it from 5 on, which is close to 1 - 3.7 q.
        """
        assert self.cell_scores.replicates is not None
        estimates = self.cell_scores.estimates[sides]
        replicates = self.cell_scores.replicates[sides]
        lost, shown = np.isnan(replicates), np.ones(estimates.shape)
        all_lost = np.zeros(replicates.shape[1:], bool)
        if lost.any():
            all_lost = (lost | along(sides < 0, lost)).all(axis=0)
            replicates = np.where(lost, estimates[:, :, None], replicates)
            shown = np.maximum(1 - 3.7 * (lost & ~all_lost).mean(axis=2), 0.25)
        shares = grid.task_shares(sides)[..., None]
        by_task = shares[..., None] * grid.task_means(replicates, sides)
        mean, variances = by_task.sum(axis=0), by_task.var(axis=2)

        sizes = self._sizes_of_a_run(grid, sides)
        sizes = sizes._replace(varying=sizes.varying * grid.task_means(shown, sides))
        turnover = grid.task_means(grid.turnover[sides], sides)[..., None]
        unshared = np.where((shares > 0).sum(axis=0) > 1, grid.unshared[:, None, None], 1)
        units = np.maximum(sizes.effective * turnover, 2)
        df = np.maximum((units - 1) * unshared, 1)
        moments = moments_without_skew(units / (units - 1), df).of_sum(np.sqrt(variances))
        design_effect = mean.var(axis=1) / variances.sum(axis=0)
        of_mean = _sizes_of_mean(sizes, shares, variances, turnover, unshared, design_effect)
        if any(rule and rule.traits.tails for rule in self._rules_of(grid)):
            # A quantile that one run cannot reach is no nearer in the mean of many.
            fewest = np.where(shares > 0, sizes.effective, of_mean.effective).min(axis=0)
            of_mean = of_mean._replace(effective=fewest)
        return EntryTable(
            (shares * grid.task_means(estimates, sides)).sum(axis=0),
            np.where(all_lost, np.nan, mean).swapaxes(0, 1),
            of_mean,
            moments,
        )

    def _rules_of(self, grid: Grid) -> Sequence[IntervalRule | None]:
        rules = self.cell_scores.rules
        return rules if grid.task is None else [rules[grid.task]]

    def _of_finished_scores(self, grid: Grid, sides: Sides) -> EntryTable:
        """Their replicates, which no interval uses, are from redrawn tasks, or else run ids."""
        scores, shares = self.cell_scores.estimates[sides], grid.task_shares(sides)[..., None]
        by_task = grid.task_means(scores, sides)
        mean, counts = (shares * by_task).sum(axis=0), self._counts_of(grid)
        if grid.tasks_vary:
            parts = shares * (by_task - mean)
        else:
            coefficients = grid.run_shares(sides)[..., None] * shares[grid.task_of_slot]
            parts = grid.sums_by_run_id(coefficients * (scores - by_task[grid.task_of_slot]))
        ones = np.ones_like(mean)
        sizes, moments = Sizes(*[ones] * len(Sizes._fields)), moments_without_skew(ones, ones)
        return EntryTable(mean, mean + np.tensordot(counts, parts, 1), sizes, moments)

    def _counts_of(self, grid: Grid) -> Float[np.ndarray, "n_resamples units"]:
        """How often each task, or else each run id, is drawn. All the sides share the draws."""
        units = len(grid.task_weights if grid.tasks_vary else np.unique(grid.run_of_slot))
        if units not in self._counts:
            check_fits("The resamples", self.n_resamples * units, "Ask for fewer resamples.")
            draw = np.random.default_rng(self.seed).multinomial
            self._counts[units] = draw(units, np.full(units, 1 / units), self.n_resamples) * 1.0
        return self._counts[units]

    @cached_property
    def _counts(self) -> dict[int, np.ndarray]:
        return {}

    # With other runs, and other tasks.

    def _widened(
        self,
        fixed: AnyInterval,
        grid: Grid,
        rule: IntervalRule,
        sizes: Sizes,
        sides_of: Callable[[slice], tuple[Sides, Sides]],
    ) -> AnyInterval:
        """`sides_of` some entries are those that they add, and those that they take away."""
        count, has_items = len(fixed.estimate), self.cell_scores.replicates is not None
        variations = []
        if grid.tasks_vary:

            def over_tasks(entries: slice) -> Variation:
                return self._over_tasks(grid, *sides_of(entries))

            variations.append(self._in_chunks(grid, count, over_tasks))
        if grid.runs_vary:
            shown = np.asarray(sizes.varying)
            of_items = np.asarray(fixed.std_error, float) ** 2 if has_items else 0 * shown

            def over_runs(entries: slice) -> Variation:
                def pools(which: int) -> _PooledRuns:
                    is_pair = isinstance(fixed, Difference)
                    pool = self._pools_of_pairs[which] if is_pair else self._pool_of_models
                    return jax.tree.map(lambda x: x[entries], pool)

                first, second = sides_of(entries)
                return self._over_runs(
                    grid, first, second, pools, of_items[entries], shown[entries], rule
                )

            variations.append(self._in_chunks(grid, count, over_runs))
        if not variations:
            return fixed
        widened = fixed if has_items else variations[0].alone(fixed, rule)
        for variation in variations:
            widened = variation.wider_of(widened, rule)
        # A table then says how many there were, and so shows a task that has had just one run.
        n_units = np.broadcast_to(variations[0].n_units, fixed.estimate.shape)
        unit = "tasks" if grid.tasks_vary else "runs"
        return replace(changed(widened, n_units=n_units), unit=unit)

    def _over_tasks(self, grid: Grid, first: Sides, second: Sides) -> Variation:
        """Of the sides `first`, less the sides `second`. One task says nothing of others."""
        shares = grid.task_shares(first)[..., None]

        def by_task(x: np.ndarray) -> np.ndarray:
            return grid.task_means(x[first], first) - grid.task_means(x[second], second)

        scores = by_task(self.cell_scores.estimates)
        deviations = shares * (scores - (shares * scores).sum(axis=0))
        spread = self._unless_rounding((deviations**2 / (1 - shares)).sum(axis=0), first)
        variance, squared_shares = spread, (shares**2).sum(axis=0)
        if self.cell_scores.replicates is not None and (grid.unshared < 1).any():
            noise = shares[..., None] * by_task(self._item_noise)
            covariance = (noise.sum(axis=0) ** 2 - (noise**2).sum(axis=0)).sum(axis=1)
            variance = spread + np.maximum(covariance, 0) / (1 - squared_shares)
        # Kish's count of the tasks, less one. The covariance is taken as exact, and so raises it.
        df = np.maximum(1 / squared_shares - 1, 1) * (variance / spread) ** 2
        df = np.where(spread > 0, df, np.inf)
        if grid.shares_runs:
            of_runs = self._covariance_of_runs(grid, first, second) / (1 - squared_shares)
            most_runs = [grid.runs(x).max(axis=0) for x in (first, second)]
            df_of_runs = np.min([np.where(x > 1, x - 1, np.inf) for x in most_runs], axis=0)
            variance, df = added_variance(variance, df, of_runs, df_of_runs[:, None])
        n_tasks = (shares > 0).sum(axis=0)
        return Variation(np.where(n_tasks == 1, np.inf, variance), df, n_tasks)

    def _covariance_of_runs(
        self, grid: Grid, first: Sides, second: Sides
    ) -> Float[np.ndarray, "entries outputs"]:
        """What seeds that are good at all the tasks add, apart from what shared items add."""
        shares = np.nan_to_num(grid.task_shares(first))

        def between_tasks(values: np.ndarray) -> np.ndarray:
            total, by_task = _run_variance(grid, values, first, second, shares)
            return total - by_task.sum(axis=0)

        covariance = between_tasks(self._estimates)
        if self.cell_scores.replicates is not None and (grid.unshared < 1).any():
            covariance = covariance - between_tasks(self._item_noise)
        return self._unless_rounding(np.fmax(covariance, 0), first)

    def _over_runs(
        self,
        grid: Grid,
        first: Sides,
        second: Sides,
        pools: Callable[[int], _PooledRuns],
        of_items: Float[np.ndarray, "entries outputs"],
        shown: Float[np.ndarray, "entries outputs"],
        rule: IntervalRule,
    ) -> Variation:
        """`of_items` is V, which is the share `shown` of what the items add in truth.

        `pools` are of the first side, the second, and their differences.
        """
        paired, none = ((first >= 0) == (second >= 0)).all(axis=0), np.full_like(first, -1)
        # An entry has the spreads of its two sides, or if they are paired that of their difference.
        series = [
            (np.where(paired, -1, first), none),
            (np.where(paired, -1, second), none),
            (np.where(paired, first, -1), np.where(paired, second, -1)),
        ]
        total = _RunSpread(*np.zeros((3, *of_items.shape)))
        fewest = np.full(len(paired), np.inf)  # The run ids of the sides that show any spread.
        for which, (plus, minus) in enumerate(series):
            if (plus < 0).all():
                continue
            runs = grid.runs(plus)
            has_lone = (runs == 1).any() and (self.suite_grid.runs(self.suite_grid.cells) > 1).any()
            pool = pools(which) if has_lone else None
            spread = self._spread(grid, plus, minus, pool, rule)
            total = jax.tree.map(np.add, total, spread)
            ids = (grid.sums_by_run_id((plus >= 0) * 1) > 0).sum(axis=0)
            borrows = (runs == 1).any(axis=0) & (pool is not None and (pool.df > 0).any(axis=1))
            fewest = np.minimum(fewest, np.where((runs > 1).any(axis=0) | borrows, ids, np.inf))

        variance = total.variance + np.fmax(of_items - total.of_replicates, 0) / shown
        df = np.where(total.variance > 0, variance**2 / total.square_over_df, np.inf)
        is_fixed = np.isinf(fewest)[:, None]
        n_runs = np.where(is_fixed, 1, fewest[:, None])
        return Variation(np.where(is_fixed, np.nan, variance), df, n_runs)

    def _spread(
        self, grid: Grid, plus: Sides, minus: Sides, pool: _PooledRuns | None, rule: IntervalRule
    ) -> _RunSpread:
        """Of the sides `plus`, less the sides `minus`, which have the same runs or none."""
        runs, run_shares = grid.runs(plus), grid.run_shares(plus)
        shares = np.nan_to_num(grid.task_shares(plus))
        scales = shares * np.sqrt(1 + runs / (grid.n_folds - 1)) if grid.n_folds else shares
        variance, by_task = _run_variance(grid, self._estimates, plus, minus, scales)
        variance = self._unless_rounding(variance, plus)
        df = np.maximum(1 / grid.task_sums(run_shares**2) - 1, 1)[..., None]
        if (grid.run_sums((plus >= 0) * 1) > 1).any():  # The tasks' runs may be the same ones.
            df_of_mean = by_task.sum(axis=0) / (by_task / df).sum(axis=0)
        else:
            df_of_mean = by_task.sum(axis=0) ** 2 / (by_task**2 / df).sum(axis=0)

        of_replicates = np.zeros_like(variance)
        if self.cell_scores.replicates is not None:
            of_replicates, _ = _run_variance(grid, self._item_noise, plus, minus, shares)
            if not grid.n_folds and (grid.turnover[plus] > 1).any():
                hidden = by_task * self._hidden_by_folds(grid, plus, rule)
                variance = variance + hidden.sum(axis=0)
        over_df = np.where(variance > 0, variance / df_of_mean, 0)
        if pool is not None:  # Lone runs add the variance and the covariance that they borrow.
            coefficients = run_shares * shares[grid.task_of_slot]
            of_several = coefficients * (runs > 1)[grid.task_of_slot]
            overlap = _pairs_of_same_run(grid, coefficients) - _pairs_of_same_run(grid, of_several)
            lone = (scales**2 * (runs == 1)).sum(axis=0)
            borrowed = pool.variance * lone[:, None] + pool.covariance * overlap[:, None]
            variance = variance + borrowed
            over_df = over_df + borrowed / np.maximum(pool.df, 1)
        return _RunSpread(variance, variance * over_df, of_replicates)

    def _hidden_by_folds(
        self, grid: Grid, sides: Sides, rule: IntervalRule
    ) -> Float[np.ndarray, "tasks sides outputs"]:
        """What repeats of small folds share and no replicate shows, as a multiple of a task's B.

        J runs that each score 1 / k of the items, with the variance s², share s² (1 / k - 1 / J).
        A replicate moves an item only against the P others of its kind in its fold. Those are
        others in each repeat, so only (1 - 1 / P)² (1 - exp(-P))² of that is left in their mean.
        """
        sizes = self._sizes_of_a_run(grid, sides)
        trials = rule.traits.trials
        for_each_row = 4 if trials and trials.kind == "ranks" else 1  # As in `roc_trials`.
        rare = np.maximum(np.fmin(sizes.effective, sizes.trials * sizes.part / for_each_row), 1)
        hidden = 1 - ((1 - 1 / rare) * (1 - np.exp(-rare))) ** 2
        folds = np.maximum(grid.task_means(grid.turnover[sides], sides), 1)
        return hidden * (np.maximum(grid.runs(sides) / folds - 1, 0) * (1 - 1 / folds))[..., None]

    # A lone run borrows from the other tasks. These are of the whole suite, and found only then.

    @cached_property
    def _pool_of_models(self) -> _PooledRuns:
        grid = self.suite_grid
        cells, none = grid.cells, np.full_like(grid.cells, -1)
        return self._in_chunks(grid, cells.shape[1], lambda i: self._pool(cells[:, i], none[:, i]))

    @cached_property
    def _pools_of_pairs(self) -> tuple[_PooledRuns, _PooledRuns, _PooledRuns]:
        """Those of each pair's first model, of its second, and of their difference."""
        first = jax.tree.map(lambda x: x[self.pairs[:, 0]], self._pool_of_models)
        second = jax.tree.map(lambda x: x[self.pairs[:, 1]], self._pool_of_models)
        sides, pairs = self.suite_grid.sides_of(self.pairs)

        def of_differences(entries: slice) -> _PooledRuns:
            plus, minus = two_sides(sides, pairs[entries])
            paired = ((plus >= 0) == (minus >= 0)).all(axis=0)
            return self._pool(np.where(paired, plus, -1), np.where(paired, minus, -1))

        paired = self._in_chunks(self.suite_grid, len(pairs), of_differences)
        # Where no paired runs show how a difference varies, the two are taken as independent.
        both_vary = first.df * second.df > 0
        fewer = np.where(both_vary, np.minimum(first.df, second.df), first.df + second.df)
        apart = jax.tree.map(np.add, first, second)._replace(df=fewer)
        of_difference = jax.tree.map(lambda x, y: np.where(paired.df > 0, x, y), paired, apart)
        return first, second, of_difference

    def _pool(self, plus: Sides, minus: Sides) -> _PooledRuns:
        """The variance is the tasks' mean, by their degrees of freedom, less that of the items."""
        grid, run_shares = self.suite_grid, self.suite_grid.run_shares(plus)
        has_several, squared_shares = grid.runs(plus) > 1, grid.task_sums(run_shares**2)[..., None]
        overlap = _pairs_of_same_run(grid, run_shares * has_several[grid.task_of_slot])[:, None]
        is_defined = np.isfinite(grid.task_means(self.cell_scores.estimates[plus], plus))
        df = np.where(has_several[..., None] & is_defined, 1 / squared_shares - 1, 0)

        def moments(values: np.ndarray) -> np.ndarray:
            total, by_task = _run_variance(grid, values, plus, minus, has_several * 1.0)
            variance = np.nansum(by_task / squared_shares * df, axis=0) / df.sum(axis=0)
            return np.stack([variance, (total - by_task.sum(axis=0)) / overlap])

        pooled = moments(self._estimates)
        if self.cell_scores.replicates is not None:
            pooled = pooled - moments(self._item_noise)
        variance = np.where(df.sum(axis=0) > 0, np.maximum(pooled[0], 0), 0)
        # Where no two tasks can show how a run's scores go together, they may do so wholly.
        is_known = (overlap > 1e-9) & np.isfinite(pooled[1])
        covariance = np.where(is_known, np.clip(pooled[1], 0, variance), variance)
        # Tasks that have the same runs add no freedom to one another.
        pooled_df = np.where(overlap > 1e-9, df.max(axis=0), df.sum(axis=0))
        return _PooledRuns(variance, covariance, pooled_df)

    # What these share.

    def _sizes_of_a_run(self, grid: Grid, sides: Sides) -> Sizes:
        """For each task and side, the mean of its runs' sizes."""
        assert self.cell_scores.sizes is not None
        return Sizes(*np.moveaxis(grid.task_means(self.cell_scores.sizes[sides], sides), -1, 0))

    def _run_deviation(self, grid: Grid, sides: Sides) -> Float[np.ndarray, "sides outputs"]:
        """The standard deviation of the runs' means over the tasks."""
        shares, none = grid.task_shares(sides), np.full_like(sides, -1)
        runs = np.where(shares > 0, 1 / grid.task_sums(grid.run_shares(sides) ** 2), 0)
        variance, _ = _run_variance(grid, self._estimates, sides, none, shares * np.sqrt(runs))
        return np.where(grid.runs(sides).max(axis=0)[:, None] > 1, np.sqrt(variance), np.nan)

    @property
    def _estimates(self) -> Float[np.ndarray, "cells_and_none 1 outputs"]:
        """With the axes of `_item_noise`, so that `_run_variance` takes either."""
        return self.cell_scores.estimates[:, None]

    @cached_property
    def _item_noise(self) -> Float[np.ndarray, "cells_and_none replicates outputs"]:
        """Some replicates less their mean, scaled so that their squares sum to their variance."""
        assert self.cell_scores.replicates is not None
        replicates = self.cell_scores.replicates[:, :_REPLICATES_FOR_SPREADS]
        replicates = np.where(np.isnan(replicates), self._estimates, replicates)
        centred = replicates - replicates.mean(axis=1, keepdims=True, dtype=float)
        return centred / np.sqrt(max(centred.shape[1] - 1, 1))

    def _unless_rounding(self, variance: np.ndarray, sides: Sides) -> np.ndarray:
        """Scores that differ by the same amount every time must not seem to vary by rounding."""
        estimates = self.cell_scores.estimates
        size = np.abs(estimates[sides]).sum(axis=0, dtype=float) / (sides >= 0).sum(axis=0)[:, None]
        rounding = (np.finfo(estimates.dtype).eps / 2 + 4 * np.finfo(float).eps) * size
        return np.where(variance <= rounding**2, 0, variance)

    def _in_chunks(self, grid: Grid, entries: int, function: Callable[[slice], Tree]) -> Tree:
        """`function` of all the entries, of a few at a time so as to take little memory."""
        replicates = 1 if self.cell_scores.replicates is None else _REPLICATES_FOR_SPREADS
        size = len(grid.cells) * replicates * self.cell_scores.estimates.shape[1]
        return jax.tree.map(lambda *x: np.concatenate(x), *map(function, chunks(entries, size)))


# Sums over the runs, and the sizes and rules of a mean.


def _run_variance(
    grid: Grid,
    values: Float[np.ndarray, "cells_and_none k outputs"],
    plus: Sides,
    minus: Sides,
    scales: Float[np.ndarray, "tasks entries"],
) -> tuple[Float[np.ndarray, "entries outputs"], Float[np.ndarray, "tasks entries outputs"]]:
    """The variance that the runs show in a sum of task means with these `scales`, and in each term.

    It is the sum of the squares of `Grid.run_deviations`, over the middle axis of `values` too.
    """
    both = grid.run_deviations(values[plus], plus, scales)
    if (minus >= 0).any():
        both = both - grid.run_deviations(values[minus], minus, scales)
    return (grid.run_sums(both) ** 2).sum(axis=(0, 2)), grid.task_sums((both**2).sum(axis=2))


def _pairs_of_same_run(grid: Grid, coefficients: Float[np.ndarray, "slots entries"]) -> np.ndarray:
    """What multiplies the covariance of one run's scores on two tasks, in a weighted sum."""
    return (grid.run_sums(coefficients) ** 2).sum(axis=0) - (coefficients**2).sum(axis=0)


def _sizes_of_mean(
    sizes: Sizes,
    shares: Float[np.ndarray, "tasks sides 1"],
    variances: Float[np.ndarray, "tasks sides outputs"],
    turnover: Float[np.ndarray, "tasks sides 1"],
    unshared: Float[np.ndarray, "tasks sides 1"],
    design_effect: Float[np.ndarray, "sides outputs"],
) -> Sizes:
    """From those of one run of each task.

    As for a mean over classes, the trials are those in which one mistake costs most. Tasks that
    share items may share mistakes, as far as their replicates move together. If those do not move
    at all, nothing shows that they would not.
    """
    counted = shares > 0

    def total(x: AnyArray) -> np.ndarray:
        return np.maximum((x * turnover * unshared).sum(axis=0), (x * turnover).max(axis=0))

    trials = sizes.trials * turnover / shares
    worst = np.nan_to_num(trials, nan=np.inf).argmin(axis=0)[None]
    most_alike = 1 / np.where(counted, unshared, 1).min(axis=0)
    weights = np.where(variances.sum(axis=0) > 0, variances, shares)
    discount = np.fmin(np.maximum(design_effect, 1), most_alike)
    return Sizes(
        n_units=total(sizes.n_units),
        effective=total(sizes.effective),
        carrying=total(sizes.carrying),
        observations=total(sizes.observations),
        trials=np.take_along_axis(trials, worst, 0)[0] / discount,
        part=np.take_along_axis(sizes.part * shares, worst, 0)[0],
        varying=weights.sum(axis=0) / np.where(counted, weights / sizes.varying, 0).sum(axis=0),
        independent=np.where(counted, sizes.independent, 1).min(axis=0),
        estimated=sizes.estimated.max(axis=0),
    )


def _rule_of_mean(grid: Grid, rule: IntervalRule) -> IntervalRule:
    """A mean of proportions is none itself, and may vary more than one could."""
    trials = rule.traits.trials
    if len(grid.cells) == 1 or trials is None or trials.kind != "proportion":
        return rule
    return replace(rule, traits=replace(rule.traits, trials=trials._replace(kind="decisions")))


def differences_of(
    table: EntryTable, pairs: Int[np.ndarray, "pairs 2"], rule: IntervalRule
) -> Difference:
    """A pair is as uncertain as the one of them that has less data."""
    widening, df = table.moments.widening[pairs].max(axis=1), table.moments.df[pairs].min(axis=1)
    rule = replace(rule, skew_from_replicates=True)
    return table.differences(rule, pairs, moments_without_skew(widening, df))


def moments_without_skew(widening: AnyArray, df: AnyArray) -> InfluenceMoments:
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
