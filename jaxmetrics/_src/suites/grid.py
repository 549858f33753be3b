"""Which runs each model of a benchmark has on each task, and what a pair of models has in common.

A *cell* is one run of one model on one task, and a *slot* is a task and a run id. Each mean that a
benchmark reports is over a *side*, which has a cell's number for each slot, or -1.

    slot (task, run)    (0, 0)  (0, 1)  (1, 0)  (1, 1)
    model a                0       1       4       5
    model b                2       3      -1      -1      b failed on task 1
    a, against b           0       1      -1      -1

If b lacks only some items of cell 0, then a's rows of the others get a number of their own, as one
more cell, and that stands in a's side against b. Arrays of cells have one further entry at their
end, of zeros, which -1 picks.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmetrics._src.suites.task_rows import TaskRows, crossed, distinct_codes

Sides: TypeAlias = Int[np.ndarray, "slots sides"]
# The rows of each cell of one task.
Cells: TypeAlias = list[Int[np.ndarray, " _rows"]]

_NUMBERS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Grid:
    """The cells of a suite, or of one task, and the weights with which they are averaged."""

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

    @cached_property
    def shares_runs(self) -> bool:
        """Whether some model that has several runs has one of their ids on two tasks."""
        has_several = (self.runs(self.cells) > 1).any(axis=0)
        is_shared = self.run_sums((self.cells >= 0) * 1) > 1
        return self.runs_vary and bool((is_shared & has_several).any())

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
            not np.array_equal(self._in_common(*pairs[i].T), two_sides(self.cells, pairs[i]))
            for i in chunks(len(pairs), len(self.cells))
        )

    def sides_of(
        self, pairs: Int[np.ndarray, "pairs 2"]
    ) -> tuple[Sides, Int[np.ndarray, "pairs 2"]]:
        """The distinct sides that these pairs of models are compared on, and each pair's two."""
        if not self.has_gaps:
            return self.cells, pairs
        places: dict[bytes, int] = {}  # Each distinct side, as its bytes.
        numbers = []
        for chunk in chunks(len(pairs), len(self.cells)):
            firsts, seconds = self._in_common(*pairs[chunk].T)
            for of_pair in zip(firsts.T, seconds.T, strict=True):
                numbers.append([places.setdefault(x.tobytes(), len(places)) for x in of_pair])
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
        """How many each side has on each task."""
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

    def run_deviations(
        self,
        x: Float[np.ndarray, "slots sides *k"],
        sides: Sides,
        scales: Float[np.ndarray, "tasks sides"],
    ) -> Float[np.ndarray, "slots sides *k"]:
        """Numbers whose squares add up to the variance of each task's mean, times its scale.

        A run with the share h of its task has h (x - mean) / sqrt(1 - h), so that J equal runs give
        s² / J, and a lone run nothing.
        """
        shares = self.run_shares(sides)
        factors = np.where(shares < 1, shares / np.sqrt(1 - shares), 0) * scales[self.task_of_slot]
        return along(factors, x) * (x - self.task_means(x, sides)[self.task_of_slot])

    def task_sums(self, x: np.ndarray) -> np.ndarray:
        return _segment_sums(x, self.task_of_slot)

    def run_sums(self, x: np.ndarray) -> np.ndarray:
        """Over the tasks that have each run. One task's folds have nothing to do with another's."""
        return x if self.n_folds else self.sums_by_run_id(x)

    def sums_by_run_id(self, x: np.ndarray) -> np.ndarray:
        order = np.argsort(self.run_of_slot, kind="stable")
        return _segment_sums(x[order], self.run_of_slot[order])


def two_sides(
    sides: Sides, pairs: Int[np.ndarray, "pairs 2"]
) -> tuple[Int[np.ndarray, "slots pairs"], Int[np.ndarray, "slots pairs"]]:
    """The first side of each pair, and the second."""
    first, second = sides.T[pairs.T].mT
    return first, second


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


# From the tasks' rows to their grid.


def grid_of(
    tasks: Sequence[TaskRows],
    n_models: int,
    pairs: Int[np.ndarray, "pairs 2"],
    task_weights: Float[np.ndarray, " tasks"],
    n_folds: int | None,
) -> tuple[Grid, list[Cells]]:
    """The tasks' cells, and the grid that numbers them from the first task's to the last one's."""
    cells_by_task, blocks, runs, turnovers = [], [], [], []
    narrowed: dict[tuple[int, int], int] = {}  # The entries of `against` that are not whole cells.
    first = 0  # The number of this task's first cell.
    for task in tasks:
        cells = _whole_cells(task)
        slot_runs, numbers = _slots(task, n_models)
        turnover = np.ones(len(cells))
        if not _have_same_items(task, cells):
            parts, part_against = _shared_parts(task, cells, numbers, pairs, n_folds)
            for (cell, other), number in part_against.items():
                narrowed[first + cell, other] = first + number if number >= 0 else -1
            cells += parts
            turnover = _turnover(task)[[task.model[rows[0]] for rows in cells]]
        cells_by_task.append(cells)
        blocks.append(np.where(numbers >= 0, first + numbers, -1))
        runs.append(slot_runs)
        turnovers.append(turnover)
        first += len(cells)

    grid = Grid(
        task_of_slot=np.repeat(np.arange(len(tasks)), list(map(len, runs))),
        run_of_slot=np.concatenate(runs),
        cells=np.concatenate(blocks),
        against=_against(narrowed, first, n_models) if narrowed else None,
        cell_weights=np.append(np.ones(first), 0),
        turnover=np.concatenate([*turnovers, [0]]),
        task_weights=task_weights,
        unshared=_unshared(tasks),
        n_folds=n_folds,
    )
    return grid, cells_by_task


def _whole_cells(task: TaskRows) -> Cells:
    rows = np.arange(len(task.source))
    bounds = [*task.cell_starts.tolist(), len(rows)]
    return [rows[start:end] for start, end in itertools.pairwise(bounds)]


def _slots(
    task: TaskRows, n_models: int
) -> tuple[Int[np.ndarray, " runs"], Int[np.ndarray, "runs models"]]:
    """A task's run ids, and for each the number within the task of each model's cell, or -1."""
    starts = task.cell_starts
    if not len(starts):  # A task that has no row still has a slot.
        return np.zeros(1, int), np.full((1, n_models), -1, np.int32)
    runs, slot = np.unique(task.run[starts], return_inverse=True)
    numbers = np.full((len(runs), n_models), -1, np.int32)
    numbers[slot, task.model[starts]] = np.arange(len(starts))
    return runs, numbers


def _against(
    narrowed: Mapping[tuple[int, int], int], n_cells: int, n_models: int
) -> Int[np.ndarray, "cells_and_none models"]:
    """`Grid.against`, in which a cell stands for itself wherever it is not `narrowed`."""
    themselves = np.append(np.arange(n_cells, dtype=np.int32), np.int32(-1))
    against = np.repeat(themselves[:, None], n_models, axis=1)
    cells, others = np.transpose(list(narrowed))
    against[cells, others] = list(narrowed.values())
    return against


def _have_same_items(task: TaskRows, cells: Cells) -> bool:
    if len(set(map(len, cells))) > 1:
        return False
    items = task.match.reshape(len(cells), -1) if cells else task.match
    return bool((items == items[:1]).all())


def _turnover(task: TaskRows) -> Float[np.ndarray, " models"]:
    """How many times as many units each model has as one of its runs."""

    def units_by_model(*codes: np.ndarray) -> np.ndarray:
        firsts = np.unique(crossed(task.model, *codes, task.unit), return_index=True)[1]
        return np.bincount(task.model[firsts])

    runs = np.bincount(task.model[task.cell_starts])
    return units_by_model() * runs / np.maximum(units_by_model(task.run), 1)


def _shared_parts(
    task: TaskRows,
    cells: Cells,
    numbers: Int[np.ndarray, "runs models"],
    pairs: Int[np.ndarray, "pairs 2"],
    n_folds: int | None,
) -> tuple[Cells, dict[tuple[int, int], int]]:
    """Each cell's part on the items that another model has too, where that is not the whole.

    It gives the distinct parts, which are numbered on from the `cells`, and for a cell and the
    other model the number of the part, or -1 if it is empty. A cell meets the other model's run of
    the same id if their runs are paired, and else all of its runs.
    """
    items = [np.unique(task.match[rows]) for rows in cells]
    # Two models have the same design if they have the same items in every run.
    item_set = np.array([*_numbered(x.tobytes() for x in items), -1])
    designs = _numbered(tuple(of_model) for of_model in item_set[numbers].T)

    parts: Cells = []
    number_of_part: dict[tuple[int, bytes], int] = {}
    part_against: dict[tuple[int, int], int] = {}
    for model, other in np.concatenate([pairs, pairs[:, ::-1]]).tolist():
        ours, theirs = numbers[:, model], numbers[:, other]
        if designs[model] == designs[other] or (theirs < 0).all():
            continue
        paired = n_folds or (ours >= 0).sum() == (theirs >= 0).sum()
        of_any_run = np.concatenate([items[i] for i in theirs[theirs >= 0]])
        for cell, partner in zip(ours[ours >= 0].tolist(), theirs[ours >= 0], strict=True):
            met = items[partner] if paired and partner >= 0 else of_any_run
            is_shared = np.isin(task.match[cells[cell]], met)
            if not is_shared.any():
                part_against[cell, other] = -1
            elif not is_shared.all():
                part = cell, is_shared.tobytes()
                if part not in number_of_part:
                    number_of_part[part] = len(cells) + len(parts)
                    parts.append(cells[cell][is_shared])
                part_against[cell, other] = number_of_part[part]
    return parts, part_against


def _numbered(values: Iterable[Hashable]) -> list[int]:
    """Equal values get the same number."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def _unshared(tasks: Sequence[TaskRows]) -> Float[np.ndarray, " tasks"]:
    """It is 1 for a task whose units no other has, and 0.1 for each of ten translations."""
    units = [distinct_codes(task.unit) for task in tasks]
    tasks_of_unit = np.bincount(np.concatenate(units))
    return np.array([np.mean(1 / tasks_of_unit[x]) if len(x) else 1 for x in units])
