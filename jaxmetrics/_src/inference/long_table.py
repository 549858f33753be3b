"""Read a long table, with a row for each model, task, run and item, into one table for each model.

The rows are put in the order of their ids, so that the order in which they came has no effect.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxmetrics._src.core.limits import check_cells
from jaxmetrics._src.core.types import Data
from jaxmetrics._src.inputs.ids import HostIds, on_device
from jaxmetrics._src.inputs.tables import entry
from jaxmetrics._src.sampling.groups import straying_rows


class IdEntries(NamedTuple):
    """The names of the entries that say whose result a row is. None stands for a single one."""

    model: Hashable
    task: Hashable | None
    run: Hashable | None
    item: Hashable | None


@dataclass(frozen=True)
class LongTable:
    """A cell is one run on one task. Every model has the same rows, which are cell by cell."""

    models: tuple[Hashable, ...]
    tasks: tuple[Hashable, ...]
    rows: Int[np.ndarray, "models rows"]  # Where each model's rows are in the caller's table.
    cell_of_row: Int[np.ndarray, " rows"]
    item_of_row: Int[np.ndarray, " rows"]  # Equal ids in different tasks are different items.
    task_of_cell: Int[np.ndarray, " cells"]
    run_of_cell: Int[np.ndarray, " cells"]
    length: int  # Of the caller's table.
    n_dropped: int

    @classmethod
    def of(cls, table: Data, entries: IdEntries, kept: np.ndarray, drops_missing: bool) -> Self:
        """`kept` says which rows are not masked."""
        ids = [_ids(table, name, kept) for name in entries]
        models, tasks, runs, items = ids
        cells = _crossed(tasks.codes, runs.codes)
        places = _crossed(cells, items.codes)

        shape = len(models.distinct), int(places.max()) + 1
        check_cells("The models' rows", math.prod(shape), "Do the models share their item ids?")
        rows, numbers = np.full(shape, -1), np.arange(len(places))
        rows[models.codes, places] = numbers
        absent, caller_rows = rows < 0, np.flatnonzero(kept)
        if absent.size - absent.sum() < len(places):
            first = np.argmax(rows[models.codes, places] != numbers)
            last = rows[models.codes[first], places[first]]
            raise ValueError(
                f"Rows {caller_rows[first]} and {caller_rows[last]} are both of "
                f"{_described(ids, first)}. Drop one, or name the entry that tells them apart as "
                "item=, run= or task=."
            )
        complete = ~absent.any(axis=0)
        if not (complete.all() or (drops_missing and complete.any())):
            place = np.argmin(complete)
            model, row = models.value(int(absent[:, place].argmax())), rows[:, place].max()
            cure = 'Add the row, or pass missing="drop" to keep what all the models have.'
            raise ValueError(
                f"Model {model!r} has no unmasked row like row {caller_rows[row]}, of "
                f"{_described(ids, row)}. {cure if complete.any() else 'The models share no row.'}"
            )

        rows = rows[:, complete]
        tasks, cell_of_row = tasks.renumbered(rows[0]), _dense(cells[rows[0]])
        starts = np.flatnonzero(np.diff(cell_of_row, prepend=-1))
        return cls(
            models.in_order(),
            tasks.in_order(),
            caller_rows[rows],
            cell_of_row,
            _crossed(tasks.codes, items.codes[rows[0]]),
            tasks.codes[starts],
            _dense(runs.codes[rows[0, starts]]),
            len(kept),
            len(places) - rows.size,
        )

    @property
    def task_of_row(self) -> Int[np.ndarray, " rows"]:
        return self.task_of_cell[self.cell_of_row]

    @property
    def items_over_run(self) -> Float[np.ndarray, " tasks"]:
        """How many times as many items each task has as one of its runs. It is k for k folds."""
        task_of_item = np.zeros(self.item_of_row.max() + 1, np.intp)
        task_of_item[self.item_of_row] = self.task_of_row
        items, runs, rows = map(np.bincount, (task_of_item, self.task_of_cell, self.task_of_row))
        return items * runs / rows

    def within_tasks(self, ids: HostIds, of: str) -> Int[np.ndarray, " rows"]:
        """Codes for the ids that join items, such as their groups. Each task has its own."""
        used = self.rows.ravel()
        ids.check_none_missing(np.isin(np.arange(len(ids.codes)), used), _MISSING_CURE)
        if ids.codes.ndim > 1:
            raise ValueError(f"{ids.name} has shape {ids.codes.shape}. Pass one id for each row.")
        codes = ids.renumbered(used).codes
        items, everything = np.tile(self.item_of_row, len(self.rows)), np.ones(len(used), bool)
        if strays := straying_rows(items, codes, everything):
            raise ValueError(
                f"Rows {used[strays[0]]} and {used[strays[1]]} are of one item but differ in "
                f"{ids.name}. An item is drawn once for all models and runs, so give it one {of}."
            )
        return _crossed(self.task_of_row, codes[: self.rows.shape[1]])


_MISSING_CURE = "Give such rows an id, or leave them out with mask=."


def entry_ids(name: str, given: Data) -> HostIds:
    return HostIds.of(name, jax.device_get(given) if on_device(given) else given)


def _ids(table: Data, name: Hashable | None, kept: np.ndarray) -> HostIds:
    if name is None:
        return HostIds("", np.zeros(kept.sum(), np.int32), None, [None])
    ids = entry_ids(repr(name), entry([table], name))
    if ids.codes.shape != kept.shape:
        raise ValueError(
            f"{name!r} has shape {ids.codes.shape}, but the table has {len(kept)} rows. "
            "Pass one id for each row."
        )
    ids.check_none_missing(kept, _MISSING_CURE)
    return ids.renumbered(kept)


def _described(ids: Sequence[HostIds], row: int | np.integer) -> str:
    return ", ".join(f"{x.name} = {x.value(x.codes[row])!r}" for x in ids if x.name)


def _crossed(outer: np.ndarray, inner: np.ndarray) -> Int[np.ndarray, " rows"]:
    """A code for each pair of codes that occurs, in their order."""
    return _dense(outer.astype(np.int64) * (int(inner.max()) + 1) + inner)


def _dense(numbers: np.ndarray) -> Int[np.ndarray, " rows"]:
    """Each number's place among the distinct ones."""
    return HostIds.of("", numbers).codes
