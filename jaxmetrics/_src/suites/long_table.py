"""Read a benchmark's long table, with a row for each model, task, run and item, task by task.

The ids of each role are numbered once for the whole table, so that a code means the same in every
task. Each task then gets its `TaskRows`, in the order of those codes. The order in which the rows
came has no effect.
"""

import functools
import itertools
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Mapping,
    Sequence,
    Sized,
)
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxmetrics._src.core.limits import warn
from jaxmetrics._src.core.types import Data, PerRow, bind
from jaxmetrics._src.engine.metric import Metric
from jaxmetrics._src.inputs.batch import read_column
from jaxmetrics._src.inputs.call import (
    NameList,
    RowOrder,
    entry,
    entry_names,
    has_entry,
    trees_among,
)
from jaxmetrics._src.inputs.columns import Column, as_column
from jaxmetrics._src.inputs.ids import HostIds, on_device
from jaxmetrics._src.inputs.readers import MISSING, Reader, row_mask
from jaxmetrics._src.metrics.wrappers import unit_entries
from jaxmetrics._src.sampling.samplers import straying_rows
from jaxmetrics._src.suites.task_columns import with_used_columns
from jaxmetrics._src.suites.task_rows import MASK, PASS_KEEP, WEIGHT, TaskRows, crossed, joined_ids

Names: TypeAlias = Hashable | list[Hashable]

_MISSING_ID = "Give such rows an id, or leave them out with mask=."


class IdEntries(NamedTuple):
    """The names of the entries that say whose result a row is. None stands for a single one."""

    model: Names
    task: Names | None
    run: Names | None
    item: Names | None


class RoleIds(NamedTuple):
    """Those of one role, for the unmasked rows. A list of names crosses its entries' ids."""

    codes: Int[np.ndarray, " rows"]  # They count from 0, in the ids' order.
    entries: Sequence[HostIds] = ()
    is_crossing: bool = False

    def names(self) -> list[Hashable]:
        rows = np.empty(self.codes.max() + 1, np.intp)
        rows[self.codes] = np.arange(len(self.codes))
        values = [tuple(x.value(x.codes[row]) for x in self.entries) for row in rows]
        return [x if self.is_crossing else x[0] if x else None for x in values]


class LongTable:
    """The caller's table, or a dict of each task's, whose rows are then taken end to end."""

    def __init__(self, table: Data, entries: IdEntries, mask: PerRow | None) -> None:
        self.is_split = is_table_of_tasks(table, entries)
        self.has_items = entries.item is not None
        first = entries.model[0] if isinstance(entries.model, list) else entries.model
        tables = table.values() if self.is_split else [table]
        self._tables = [_GivenTable(x, len(entry([x], first)), self.is_split) for x in tables]
        for task, given_table in zip(table, self._tables, strict=True) if self.is_split else ():
            if not given_table.length:
                raise ValueError(f"The table of the task {task!r} has no rows. Leave it out.")
        self._mask = self._option("mask", mask)
        self._kept = np.concatenate(
            [given_table.unmasked(self._mask) for given_table in self._tables]
        )
        if not self._kept.any():
            raise ValueError("The table has no unmasked row, so there is no model to score.")
        lengths = [given_table.length for given_table in self._tables]
        self._source = np.concatenate(list(map(np.arange, lengths)))[self._kept]

        self._model, self._task, self._run, self._item = map(self._role_ids, entries)
        self.models, self.runs, self.tasks = (
            x.names() for x in (self._model, self._run, self._task)
        )
        if self.is_split:
            codes = np.repeat(np.arange(len(table)), lengths)[self._kept]
            self.tasks, self._task = list(table), RoleIds(codes)
        _warn_of_spellings("models", self.models)
        _warn_of_spellings("tasks", self.tasks)

    def read_tasks(
        self,
        metrics: Sequence[Mapping[str, Metric]],
        sample_weight: PerRow | None,
        groups: PerRow | None,
        *,
        refuses_gaps: bool,
    ) -> list[TaskRows]:
        """`metrics` has those of each task. A task whose rows are all masked is left out."""
        self._check_listed_names(metrics)
        options = {WEIGHT: self._option("sample_weight", sample_weight), MASK: self._mask}
        group_ids = None if groups is None else self._numbered(self._option("groups", groups))
        unit_ids = functools.cache(lambda name: self._numbered(_Entry(repr(name), name), False))
        slices: dict[Hashable, set[Hashable]] = {}
        codes = self._task.codes
        order = np.argsort(codes.astype(np.min_scalar_type(len(self.tasks))), kind="stable")
        by_task = np.split(order, np.cumsum(np.bincount(codes))[:-1])

        tasks = []
        for number, rows in ((i, rows) for i, rows in enumerate(by_task) if len(rows)):
            lists = {x for metric in metrics[number].values() for x in unit_entries(metric)}
            list_ids = [unit_ids(name) for name in sorted(lists, key=repr) if self.has_items]
            rows, place, item, unit = self._arranged(rows, list_ids, group_ids)
            given_table, source = self._tables[number * self.is_split], self._source[rows]
            table = given_table.task_table(metrics[number].values(), options, source)
            for name, ids in table.items():
                if isinstance(ids, HostIds) and name not in lists:
                    slices.setdefault(name, set()).update(ids.without_floats().in_order())
            task = TaskRows(
                self.tasks[number],
                metrics[number],
                metrics[number],
                table,
                slices,
                "groups" if group_ids or list_ids else "rows",
                self.has_items,
                source,
                self._model.codes[rows],
                self._run.codes[rows],
                place,
                item,
                item,
                unit,
            )
            with task.blamed():
                table, narrowed = with_used_columns(table, task.metrics, options)
            task = replace(task, table=table, metrics=narrowed)
            if refuses_gaps and not task.is_complete(len(self.models)):
                for name in task.metrics:
                    self._check_complete(task.matched_for(name), rows)
            tasks.append(task)
        return tasks

    def task_values(self, name: Hashable, tasks: Sequence[TaskRows]) -> list[Column]:
        """Each task's rows of an entry."""
        tables = dict(zip(self.tasks, itertools.cycle(self._tables)))
        return [tables[x.name].reader(_Entry(repr(name), name))(x.source) for x in tasks]

    def has_entry(self, name: Hashable) -> bool:
        return has_entry(self._tables[0].table, name)

    def _check_listed_names(self, metrics: Sequence[Mapping[str, Metric]]) -> None:
        """A task's own table may lack a name of a list, but if all do it is misspelt."""
        entries = (name for by_name in metrics for x in by_name.values() for name in x.entries)
        for listed in dict.fromkeys(
            x for x in entries if self.is_split and isinstance(x, NameList)
        ):
            for name in listed.names:
                if not any(
                    has_entry(x.table, name) or has_entry(x.table, listed) for x in self._tables
                ):
                    raise ValueError(
                        f"No task's table has the entry {name!r} of {listed}. Correct that name, "
                        "or leave it out."
                    )

    def _arranged(
        self, rows: np.ndarray, lists: Sequence[HostIds], groups: HostIds | None
    ) -> tuple[np.ndarray, ...]:
        """One task's rows in order, with the `place`, `item` and `unit` of each."""
        for ids in lists:
            if (ids.codes[rows] < 0).any():
                row = self._source[rows[ids.codes[rows].argmin()]]
                raise ValueError(f"{ids.name} has {MISSING}: row {row}. {_MISSING_ID}")
        # Two queries may list one document, so an item of a list is known only within it.
        widest = min(lists, key=lambda ids: len(np.unique(ids.codes[rows])), default=None)
        matched = (widest or self._item).codes[rows]
        within = [self._item.codes[rows]] if widest else []
        place = crossed(self._run.codes[rows], matched, *within)
        keys = self._model.codes[rows].astype(np.int64) * len(rows) + place
        order = np.argsort(keys)
        if len(repeated := np.flatnonzero(np.diff(keys[order]) == 0)):
            first, second = np.sort(rows[order[repeated[0] : repeated[0] + 2]])
            raise ValueError(
                f"Rows {self._source[first]} and {self._source[second]} are both of "
                f"{self._described(first)}. Drop one, or name the entry that tells them apart as "
                "item=, run= or task=."
            )
        rows, outermost = rows[order], crossed(matched)[order]
        nested = [(crossed(x.codes[rows]), widest) for x in lists if x is not widest]
        for inner, outer in [*nested, (outermost, groups)]:
            if outer and (strays := straying_rows(inner, outer.codes[rows], inner >= 0)):
                first, second = self._source[rows[list(strays)]]
                raise ValueError(
                    f"Rows {first} and {second} are of one {'unit' if lists else 'item'} but "
                    f"differ in {outer.name}. It is drawn once for all models and runs, so give "
                    "it one id there."
                )
        item = crossed(matched, *within)[order] if widest else outermost
        return rows, place[order], item, (groups or widest or self._item).codes[rows]

    def _check_complete(self, task: TaskRows, rows: np.ndarray) -> None:
        if not (lacking := task.lacking(len(self.models))).any():
            return
        row = lacking.argmax()
        having = task.model[(task.run == task.run[row]) & (task.match == task.match[row])]
        model = self.models[np.setdiff1d(np.arange(len(self.models)), having)[0]]
        raise ValueError(
            f"Model {model!r} has no unmasked row like row {task.source[row]}, of "
            f"{self._described(rows[row])}. Add the row, or pass {PASS_KEEP}, or "
            'missing="drop" to keep only what all the models have.'
        )

    def _described(self, row: int | np.integer) -> str:
        roles = self._model, self._task, self._run, self._item
        ids = [f"{x.name} = {x.value(x.codes[row])!r}" for role in roles for x in role.entries]
        return (
            ", ".join(ids) + f" in the task {self.tasks[self._task.codes[row]]!r}" * self.is_split
        )

    def _option(self, option: str, given: PerRow | None) -> "_Entry | None":
        if given is None or isinstance(given, str):
            return None if given is None else _Entry(option, given)
        if self.is_split:
            raise ValueError(f"With a table for each task, {option} must be the name of an entry.")
        return _Entry(option, None, given)

    def _role_ids(self, names: Names | None) -> RoleIds:
        if names is None:
            return RoleIds(np.zeros(len(self._source), np.int32))
        listed = names if isinstance(names, list) else [names]
        entries = [self._numbered(_Entry(repr(name), name)) for name in listed]
        codes = crossed(*(x.codes for x in entries)) if entries[1:] else entries[0].codes
        return RoleIds(codes, entries, isinstance(names, list))

    def _numbered(self, column: Any, is_everywhere: bool = True) -> HostIds:
        """The ids of the unmasked rows, in order. Unless `is_everywhere`, a missing one is -1."""
        each = [
            given_table.ids(column)
            if is_everywhere or has_entry(given_table.table, column.key)
            else HostIds(
                column.name,
                np.zeros(given_table.length, np.int32),
                np.ones(given_table.length, bool),
                [0],
            )
            for given_table in self._tables
        ]
        if shapes := [x.codes.shape for x in each if x.codes.ndim > 1]:
            raise ValueError(f"{column.name} has shape {shapes[0]}. Pass one id for each row.")
        ids = joined_ids(each)
        if is_everywhere or ids.missing is None:
            ids.check_none_missing(self._kept, _MISSING_ID)
            return ids.renumbered(self._kept)
        known, codes = ids.renumbered(self._kept & ~ids.missing), np.full(len(self._source), -1)
        codes[~ids.missing[self._kept]] = known.codes
        return replace(known, codes=codes)


@dataclass(frozen=True)
class _Entry:
    """A column under the name that errors give it: a table's entry, or else one that was passed."""

    name: str
    key: Hashable
    passed: Data = field(default=None, compare=False)


class _GivenTable:
    """One of the caller's tables. It converts each entry once, however many tasks read it."""

    def __init__(self, table: Data, length: int, is_one_task: bool) -> None:
        self._is_one_task = is_one_task
        self.table, self.length, self._row_order = table, length, RowOrder()
        self.ids, self.reader = functools.cache(self._ids), functools.cache(self._reader)

    def unmasked(self, mask: _Entry | None) -> Bool[np.ndarray, " rows"]:
        every_row = np.ones(self.length, bool)
        if mask is None:
            return every_row
        column, reader = self.reader(mask)(every_row), Reader(bind(row_mask, ndim=1), "mask")
        return read_column(column, reader, every_row).resolve(None).value

    def task_table(
        self, metrics: Collection[Metric], options: Mapping[str, _Entry | None], rows: np.ndarray
    ) -> dict[Hashable, Any]:
        """These rows of all that the metrics read."""
        table: dict[Hashable, Any] = {
            name: self.reader(_Entry(repr(name), name))(rows) for x in metrics for name in x.entries
        }
        for metric in metrics:
            for name in metric.id_entries:
                ids = self.ids(_Entry(repr(name), name)).rows(rows)
                # A `mean_over` makes room for every id that there is, so it is told only its own.
                is_list = name in unit_entries(metric) and (
                    ids.missing is None or not ids.missing.any()
                )
                table[name] = ids.renumbered(rows >= 0) if is_list else ids
        table |= {name: self.reader(x)(rows) for name, x in options.items() if x}
        if MASK in table and table[MASK].ndim == 1:  # The rows that it masks have gone already.
            del table[MASK]
        return table

    def _given(self, column: _Entry) -> Data:
        absent = self._absent_columns(column.key) if self._is_one_task else {}
        tables = [absent, self.table] if absent else [self.table]
        given = entry(tables, column.key) if column.passed is None else column.passed
        self._row_order.check(column.name, given)
        return given

    def _absent_columns(self, key: Hashable) -> dict[Hashable, Column]:
        """Empty columns for the names of a list that only other tasks' tables have."""
        names = key.names if isinstance(key, NameList) else ()
        present = [name for name in names if has_entry(self.table, name)]
        if len(present) in (0, len(names)):
            return {}
        like = as_column(repr(present[0]), entry([self.table], present[0]))
        empty = replace(like, missing=np.ones(like.shape, bool))
        return {name: empty for name in names if name not in present}

    def _ids(self, column: _Entry) -> HostIds:
        given = self._given(column)
        ids = HostIds.of(column.name, jax.device_get(given) if on_device(given) else given)
        self._check_length(column.name, ids.codes)
        return ids

    def _reader(self, column: _Entry) -> Callable[[np.ndarray], Any]:
        """From some rows, to the entry's `Column` of them, or its pytree of those."""
        given = self._given(column)
        if (tree := trees_among([given], sequences=False)[0]) is None:
            return self._array_reader(column.name, given)
        names = (f"{column.name}/{path}" for path in tree.paths)
        readers = list(map(self._array_reader, names, tree.structure.flatten_up_to(given)))  # type: ignore[attr-defined]
        return lambda rows: jax.tree.unflatten(tree.structure, [read(rows) for read in readers])

    def _array_reader(self, name: str, given: Data) -> Callable[[np.ndarray], Column]:
        try:
            whole = as_column(name, given)
        except ValueError:
            if not hasattr(given, "__len__"):
                raise
            # One task's labels may be text and another's numbers, or their lists of unlike length.
            items = given.to_pylist() if hasattr(given, "to_pylist") else given
            objects = np.fromiter(items, np.dtype(object))
            self._check_length(name, objects)
            return lambda rows: as_column(name, [_plain(x) for x in objects[rows]])
        self._check_length(name, whole.values)
        return replace(whole, values=jax.device_get(whole.values)).rows

    def _check_length(self, name: str, values: Sized) -> None:
        if len(values) != self.length:
            raise ValueError(
                f"{name} has {len(values)} rows, but the table has {self.length}. Every entry "
                "needs one value per row."
            )


def is_table_of_tasks(table: Data, entries: IdEntries) -> bool:
    """Whether it is a dict of each task's table, and not a nested table."""
    model = entries.model[0] if isinstance(entries.model, list) else entries.model
    if not isinstance(table, Mapping) or not table or has_entry(table, model):
        return False
    return all(entry_names(x) is not None for x in table.values())


def _plain(item: Any) -> Any:
    return item.to_list() if hasattr(item, "to_list") else item  # A row of polars is a series.


def _warn_of_spellings(what: str, names: Sequence[Hashable]) -> None:
    def plain(name: Hashable) -> Hashable:
        if isinstance(name, tuple):
            return tuple(map(plain, name))
        return " ".join(name.split()).casefold() if isinstance(name, str) else name

    spellings: dict[Hashable, list[Hashable]] = {}
    for name in names:
        spellings.setdefault(plain(name), []).append(name)
    if alike := [" and ".join(map(repr, x)) for x in spellings.values() if x[1:]]:
        warn(
            f"Some {what} differ only in spaces or case: {'; '.join(alike)}. Each spelling counts "
            "as one of its own. If they are the same, spell them alike."
        )
