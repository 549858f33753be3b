"""A benchmark's runs: which each model has on each task, and Student's intervals over them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.results.distributions import normal_quantile, student_quantile, student_tail
from jaxmetrics._src.results.types import Difference, Interval

# --------------------------------------------------------------------------------------------------
# Which runs each model of a benchmark has on each task, and what a pair of models has in common.
#
# A *cell* is one run of one model on one task, and a *slot* is a task and a run id. Each mean that
# a benchmark reports is over a *side*: a column with a cell's number for each slot, or -1.
#
#     slot (task, run)    (0, 0)  (0, 1)  (1, 0)  (1, 1)
#     model a                0       1       4       5
#     model b                2       3      -1      -1      b failed on task 1
#     a, against b           0       1      -1      -1
#
# Arrays of cells have one further entry at their end, of zeros, which -1 then picks.
# --------------------------------------------------------------------------------------------------


Sides: TypeAlias = Int[np.ndarray, "slots sides"]

_NUMBERS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Grid:
    task_of_slot: Int[np.ndarray, " slots"]  # It rises, and every task has a slot.
    run_of_slot: Int[np.ndarray, " slots"]
    cells: Int[np.ndarray, "slots models"]
    # A cell's part on the items that each other model has too. None if that is always the whole.
    against: Int[np.ndarray, "cells_and_none models"] | None
    cell_weights: Float[np.ndarray, " cells_and_none"]  # Among the runs of its task.
    # How many times as many units the model has on the task as in one run. It is k for k folds.
    turnover: Float[np.ndarray, " cells_and_none"]
    task_weights: Float[np.ndarray, " tasks"]
    # The share of a task's units that are its own, where one that m tasks have counts 1 / m.
    unshared: Float[np.ndarray, " tasks"]
    n_folds: int | None
    runs_vary: bool = False
    tasks_vary: bool = False
    task: int | None = None  # Set if this is the grid of one task of a suite.

    def of_task(self, task: int) -> Self:
        slots = slice(*np.searchsorted(self.task_of_slot, [task, task + 1]))
        return replace(
            self,
            task_of_slot=self.task_of_slot[slots] * 0,
            run_of_slot=self.run_of_slot[slots],
            cells=self.cells[slots],
            task_weights=np.ones(1),
            unshared=np.ones(1),
            tasks_vary=False,
            task=task,
        )

    def of_weighted_tasks(self) -> Self:
        """Without the cells that have no say in the mean."""
        counted = self.task_weights[self.task_of_slot, None] > 0
        return replace(self, cells=np.where(counted, self.cells, -1))

    @cached_property
    def lacks_a_task(self) -> Bool[np.ndarray, " models"]:
        return ((self.runs(self.cells) == 0) & (self.task_weights > 0)[:, None]).any(axis=0)

    @property
    def has_gaps(self) -> bool:
        present = self.cells >= 0
        return self.against is not None or bool((present != present[:, :1]).any())

    @property
    def has_unlike_items(self) -> Bool[np.ndarray, " tasks"]:
        """Whether the models that have the task at all were tested on other items, or folds."""
        present = self.cells >= 0
        has_task = (self.runs(self.cells) > 0)[self.task_of_slot]
        differs = np.zeros(len(self.cells), bool)
        if self.n_folds:
            differs |= (has_task & ~present).any(axis=1) & present.any(axis=1)
        if self.against is not None:
            is_cut = (self.against[:-1] != np.arange(len(self.against) - 1)[:, None]).any(axis=1)
            differs |= (is_cut[self.cells] & present).any(axis=1)
        return (self.task_sums(differs * 1) > 0) & (self.task_weights > 0)

    # Pairs.

    def cuts_a_pair(self, pairs: Int[np.ndarray, "pairs 2"]) -> bool:
        """Whether two models that have scores are compared on less than those are of."""
        if self.against is None:
            present = self.cells[:, ~self.lacks_a_task] >= 0
            if (present == present[:, :1]).all():
                return False
        pairs = pairs[~self.lacks_a_task[pairs].any(axis=1)]
        return any(
            not np.array_equal(self._in_common(*pairs[i].T), self.cells.T[pairs[i].T].mT)
            for i in chunks(len(pairs), len(self.cells))
        )

    def sides_of(
        self, pairs: Int[np.ndarray, "pairs 2"]
    ) -> tuple[Sides, Int[np.ndarray, "pairs 2"]]:
        """The distinct sides that these pairs of models are compared on, and each pair's two."""
        if not self.has_gaps:
            return self.cells, pairs
        places: dict[bytes, int] = {}
        numbers = [
            [places.setdefault(side.tobytes(), len(places)) for side in sides]
            for chunk in chunks(len(pairs), len(self.cells))
            for sides in zip(*(x.T for x in self._in_common(*pairs[chunk].T)), strict=True)
        ]
        sides = np.frombuffer(b"".join(places), self.cells.dtype).reshape(len(places), -1)
        return sides.T, np.array(numbers)

    def _in_common(self, models: np.ndarray, others: np.ndarray) -> tuple[Sides, Sides]:
        """Two models meet on the tasks and items that both have.

        They meet on the runs that both have too, if those are folds, or if they have equally many
        and share some. Otherwise each keeps all its runs, since a seed is no part of the test.
        """
        first, second = self.cells[:, models], self.cells[:, others]
        if self.against is not None:
            first, second = self.against[first, others], self.against[second, models]
        both = (first >= 0) & (second >= 0)
        ours, theirs, common = self.runs(first), self.runs(second), self.task_sums(both * 1)
        are_paired = common > 0 if self.n_folds else (ours == theirs) & (common > 1)
        kept = both | (~are_paired & (ours > 0) & (theirs > 0))[self.task_of_slot]
        return np.where(kept, first, -1), np.where(kept, second, -1)

    # Sums over the slots.

    def runs(self, sides: Sides) -> Int[np.ndarray, "tasks sides"]:
        return self.task_sums((sides >= 0) * 1)

    def run_shares(self, sides: Sides) -> Float[np.ndarray, "slots sides"]:
        """Each cell's coefficient in the mean over its task's runs."""
        weights = self.cell_weights[sides]
        return weights / np.where(weights > 0, self.task_sums(weights)[self.task_of_slot], 1)

    def task_shares(self, sides: Sides) -> Float[np.ndarray, "tasks sides"]:
        """Each task's coefficient in the mean over tasks. They are NaN for a side with no cell."""
        weights = self.task_weights[:, None] * (self.runs(sides) > 0)
        return weights / weights.sum(axis=0)

    def task_means(
        self, x: Float[np.ndarray, "slots sides *k"], sides: Sides
    ) -> Float[np.ndarray, "tasks sides *k"]:
        """The mean over each task's runs, in float64. It is 0 where there are none."""
        return self.task_sums(along(self.run_shares(sides), x) * x)

    def task_sums(self, x: np.ndarray) -> np.ndarray:
        return _segment_sums(x, self.task_of_slot)

    def run_sums(self, x: np.ndarray) -> np.ndarray:
        """Over the tasks that have each run. One task's folds have nothing to do with another's."""
        return x if self.n_folds else self.sums_by_run_id(x)

    def sums_by_run_id(self, x: np.ndarray) -> np.ndarray:
        order = np.argsort(self.run_of_slot, kind="stable")
        return _segment_sums(x[order], self.run_of_slot[order])


def along(factors: np.ndarray, x: np.ndarray) -> np.ndarray:
    """With further last axes, so that it multiplies `x`."""
    return factors.reshape(*factors.shape, *[1] * (x.ndim - factors.ndim))


def chunks(count: int, numbers_of_each: int) -> Iterator[slice]:
    """Slices of so many things that together take little memory."""
    step = max(_NUMBERS_AT_ONCE // numbers_of_each, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _segment_sums(x: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Along the first axis, of the runs of equal codes."""
    starts = np.flatnonzero(np.diff(codes, prepend=-1))
    if len(starts) == len(x):
        return x
    if x[0].size < len(starts):
        return np.add.reduceat(x, starts)
    # `reduceat` passes over the other axes one entry at a time, which is slow if they are long.
    return np.stack([part.sum(axis=0) for part in np.split(x, starts[1:])])


# --------------------------------------------------------------------------------------------------
# Student's intervals for a benchmark's scores and differences, over its runs or its tasks.
# --------------------------------------------------------------------------------------------------


AnyInterval = TypeVar("AnyInterval", bound=Interval)


class Variation(NamedTuple):
    """How an estimate varies when other runs, or other tasks, are drawn too."""

    variance: Float[np.ndarray, "entries outputs"]  # NaN where they are held fixed.
    df: Float[np.ndarray, "entries outputs"]
    n_units: Int[np.ndarray, "entries 1"]

    def alone(self, point: AnyInterval, rule: IntervalRule) -> AnyInterval:
        """The interval of an estimate that varies in no other way.

        A difference that is the same every time has only the sign test to speak for it.
        """
        found = self._around(point, rule)
        if not isinstance(found, Difference):
            return found
        constant = found.degenerate & (found.estimate != 0)
        sign_test = np.where(constant, np.minimum(1, len(rule.sides) * 0.5**self.n_units), 0)
        undecided = sign_test > 1 - rule.level
        least, most = _limits(rule, found, unbounded=np.nan)
        p = np.maximum(found.p_value, sign_test)
        return changed(
            found,
            low=np.where(undecided, least, found.low),
            high=np.where(undecided, most, found.high),
            p_value=p,
            p_adjusted=p,
        )

    def wider_of(self, found: AnyInterval, rule: IntervalRule) -> AnyInterval:
        """The wider of this interval and one that held the runs or tasks fixed."""
        own = self._around(found, rule)
        changes = {
            "low": np.minimum(found.low, own.low),
            "high": np.maximum(found.high, own.high),
            "std_error": np.fmax(found.std_error, own.std_error),
            "degenerate": found.degenerate & own.degenerate,
        }
        if isinstance(found, Difference) and isinstance(own, Difference):
            p = np.maximum(found.p_value, own.p_value)
            changes |= {"p_value": p, "p_adjusted": p}
        is_fixed = np.isnan(self.variance)
        return changed(
            found, **{k: np.where(is_fixed, vars(found)[k], x) for k, x in changes.items()}
        )

    def _around(self, found: AnyInterval, rule: IntervalRule) -> AnyInterval:
        """Student's interval, and test, at the estimate of `found`."""
        estimate, error = np.asarray(found.estimate, float), np.sqrt(self.variance)
        df = np.clip(np.nan_to_num(self.df, nan=1), 1, _MANY)
        z = max(-float(normal_quantile(np.array((1 - rule.level) / len(rule.sides)))), 0)
        reach = error * student_quantile(np.full_like(df, z), df)

        least, most = _limits(rule, found, unbounded=np.inf)
        # The open end of a one-sided interval is the limit, unless the estimate is undefined.
        open_end = np.where(np.isnan(reach), np.nan, np.inf)
        changes = {
            "low": np.maximum(estimate - (reach if -1 in rule.sides else open_end), least),
            "high": np.minimum(estimate + (reach if 1 in rule.sides else open_end), most),
            "std_error": error,
            "degenerate": error == 0,
        }
        if isinstance(found, Difference):
            p = _p_value(np.where((estimate == 0) & (error == 0), 0, estimate / error), df, rule)
            changes |= {"p_value": p, "p_adjusted": p}
        return changed(found, **changes)


_MANY = 1e9  # Degrees of freedom at which Student's distribution is the normal one.


def _p_value(t: np.ndarray, df: np.ndarray, rule: IntervalRule) -> np.ndarray:
    tail = student_tail(np.abs(t), df)
    if len(rule.sides) == 2:
        return 2 * tail
    return np.where(rule.sides[0] * t < 0, tail, 1 - tail)


def _limits(rule: IntervalRule, found: Interval, unbounded: float) -> tuple[float, float]:
    """The least and the most that a score, or a difference, can be."""
    least, most = rule.traits.bounds
    if isinstance(found, Difference):
        least, most = least - most, most - least
    return (
        least if math.isfinite(least) else -unbounded,
        most if math.isfinite(most) else unbounded,
    )


def changed(found: AnyInterval, **changes: Any) -> AnyInterval:
    """With other arrays, each of which keeps the dtype that it had."""
    return replace(
        found, **{name: x.astype(vars(found)[name].dtype) for name, x in changes.items()}
    )
