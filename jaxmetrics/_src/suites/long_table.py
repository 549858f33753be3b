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
from typing import Any, NamedTuple, Self, TypeAlias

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

    @property
    def first_of_model(self) -> Hashable:
        """An entry that every table must have."""
        return self.model[0] if isinstance(self.model, list) else self.model


class RoleIds(NamedTuple):
    """Those of one role, for the unmasked rows. A list of names crosses its entries' ids."""

    codes: Int[np.ndarray, " rows"]  # They count from 0, in the ids' order.
    entries: Sequence[HostIds] = ()
    is_crossing: bool = False

    def names(self) -> list[Hashable]:
        """The id of each code: a tuple if entries are crossed, and None if there is no entry."""
        if not self.entries:
            return [None]
        rows = np.empty(self.codes.max() + 1, np.intp)
        rows[self.codes] = np.arange(len(self.codes))
        values = [tuple(x.value(x.codes[row]) for x in self.entries) for row in rows]
        return [x if self.is_crossing else x[0] for x in values]


class LongTable:
    """The caller's table, or a dict of each task's, whose rows are then taken end to end."""

    def __init__(self, table: Data, entries: IdEntries, mask: PerRow | None) -> None:
        self.is_split = is_table_of_tasks(table, entries)
        self.has_items = entries.item is not None
        tables = table.values() if self.is_split else [table]
        self._tables = [
            _GivenTable(x, len(entry([x], entries.first_of_model)), self.is_split) for x in tables
        ]
        if self.is_split:
            for task, given_table in zip(table, self._tables, strict=True):
                if not given_table.length:
                    raise ValueError(f"The table of the task {task!r} has no rows. Leave it out.")
        self._mask = self._option("mask", mask)
        self._kept = np.concatenate([x.unmasked(self._mask) for x in self._tables])
        if not self._kept.any():
            raise ValueError("The table has no unmasked row, so there is no model to score.")
        lengths = [given_table.length for given_table in self._tables]
        # The unmasked rows are numbered end to end. This is where each is in its own table.
        self._source = np.concatenate(list(map(np.arange, lengths)))[self._kept]

        self._model, self._task, self._run, self._item = map(self._role_ids, entries)
        self.models = self._model.names()
        self.runs = self._run.names()
        self.tasks = self._task.names()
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
        slices: dict[Hashable, set[Hashable]] = {}  # All the tasks hold it, and each adds its own.

        @functools.cache
        def ids_of_lists(name: Hashable) -> HostIds:
            return self._numbered(_Entry.named(name), is_everywhere=False)

        tasks = []
        for number, rows in self._rows_by_task().items():
            # The units of a `mean_over`, such as queries, are called lists here.
            list_entries = {x for metric in metrics[number].values() for x in unit_entries(metric)}
            lists = [ids_of_lists(x) for x in sorted(list_entries, key=repr) if self.has_items]
            rows, codes = self._arranged(rows, lists, group_ids)
            given_table = self._tables[number if self.is_split else 0]
            source = self._source[rows]
            table = given_table.task_table(metrics[number].values(), options, source)
            for name, ids in table.items():
                if isinstance(ids, HostIds) and name not in list_entries:
                    slices.setdefault(name, set()).update(ids.without_floats().in_order())
            task = TaskRows(
                name=self.tasks[number],
                given_metrics=metrics[number],
                metrics=metrics[number],
                table=table,
                slices=slices,
                unit_name="groups" if group_ids or lists else "rows",
                has_items=self.has_items,
                source=source,
                **codes,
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
        return [tables[x.name].reader(_Entry.named(name))(x.source) for x in tasks]

    def has_entry(self, name: Hashable) -> bool:
        return has_entry(self._tables[0].table, name)

    def _rows_by_task(self) -> dict[int, Int[np.ndarray, " _rows"]]:
        """By the number of each task that has any."""
        codes = self._task.codes
        # NumPy sorts integers of up to 16 bits in linear time.
        order = np.argsort(codes.astype(np.min_scalar_type(len(self.tasks))), kind="stable")
        by_task = np.split(order, np.cumsum(np.bincount(codes))[:-1])
        return {number: rows for number, rows in enumerate(by_task) if len(rows)}

    def _check_listed_names(self, metrics: Sequence[Mapping[str, Metric]]) -> None:
        """A task's own table may lack a name of a list, but if all do it is misspelt."""
        if not self.is_split:
            return
        entries = (name for by_name in metrics for x in by_name.values() for name in x.entries)
        tables = [x.table for x in self._tables]
        for listed in dict.fromkeys(x for x in entries if isinstance(x, NameList)):
            for name in listed.names:
                if not any(has_entry(x, name) or has_entry(x, listed) for x in tables):
                    raise ValueError(
                        f"No task's table has the entry {name!r} of {listed}. Correct that name, "
                        "or leave it out."
                    )

    def _arranged(
        self, rows: np.ndarray, lists: Sequence[HostIds], groups: HostIds | None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """One task's rows by model, run and item, and their codes as the fields of `TaskRows`."""
        for ids in lists:
            if (ids.codes[rows] < 0).any():
                row = self._source[rows[ids.codes[rows].argmin()]]
                raise ValueError(f"{ids.name} has {MISSING}: row {row}. {_MISSING_ID}")
        # Two queries may list one document, so an item of a list is known only within it.
        widest = min(lists, key=lambda ids: len(np.unique(ids.codes[rows])), default=None)
        outer_ids = widest or self._item
        outer = outer_ids.codes[rows]
        within = [self._item.codes[rows]] if widest else []
        place = crossed(self._run.codes[rows], outer, *within)
        order = self._order_without_repeats(rows, place)
        rows, outer_from_zero = rows[order], crossed(outer)[order]

        # Narrower lists must lie within the widest, and those, or the items, within the groups.
        nested = [(crossed(x.codes[rows]), widest) for x in lists if x is not widest]
        for inner, around in [*nested, (outer_from_zero, groups)]:
            if around and (strays := straying_rows(inner, around.codes[rows], inner >= 0)):
                first, second = self._source[rows[list(strays)]]
                raise ValueError(
                    f"Rows {first} and {second} are of one {'unit' if lists else 'item'} but "
                    f"differ in {around.name}. It is drawn once for all models and runs, so give "
                    "it one id there."
                )

        item = crossed(outer, *within)[order] if widest else outer_from_zero
        return rows, {
            "model": self._model.codes[rows],
            "run": self._run.codes[rows],
            "place": place[order],
            "item": item,
            "match": item,  # Until `matched_for` some metric.
            "unit": (groups or outer_ids).codes[rows],
        }

    def _order_without_repeats(self, rows: np.ndarray, place: np.ndarray) -> np.ndarray:
        """The order of the rows by model and then place. It refuses two that agree in both."""
        keys = self._model.codes[rows].astype(np.int64) * len(rows) + place
        order = np.argsort(keys)
        repeated = np.flatnonzero(np.diff(keys[order]) == 0)
        if len(repeated):
            first, second = np.sort(rows[order[repeated[0] : repeated[0] + 2]])
            raise ValueError(
                f"Rows {self._source[first]} and {self._source[second]} are both of "
                f"{self._described(first)}. Drop one, or name the entry that tells them apart as "
                "item=, run= or task=."
            )
        return order

    def _check_complete(self, task: TaskRows, rows: np.ndarray) -> None:
        lacking = task.lacking(len(self.models))
        if not lacking.any():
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
        described = ", ".join(ids)
        if self.is_split:
            described += f" in the task {self.tasks[self._task.codes[row]]!r}"
        return described

    def _option(self, option: str, given: PerRow | None) -> "_Entry | None":
        """An option that is the name of an entry, or else an array with a value for each row."""
        if given is None:
            return None
        if isinstance(given, str):
            return _Entry(option, given)
        if self.is_split:
            raise ValueError(f"With a table for each task, {option} must be the name of an entry.")
        return _Entry(option, None, given)

    def _role_ids(self, names: Names | None) -> RoleIds:
        if names is None:
            return RoleIds(np.zeros(len(self._source), np.int32))
        listed = names if isinstance(names, list) else [names]
        entries = [self._numbered(_Entry.named(name)) for name in listed]
        codes = crossed(*(x.codes for x in entries)) if len(entries) > 1 else entries[0].codes
        return RoleIds(codes, entries, isinstance(names, list))

    def _numbered(self, column: Any, is_everywhere: bool = True) -> HostIds:
        """The ids of the unmasked rows, in order. Unless `is_everywhere`, a missing one is -1."""
        each = []
        for given_table in self._tables:
            if is_everywhere or has_entry(given_table.table, column.key):
                each.append(given_table.ids(column))
            else:
                zeros = np.zeros(given_table.length, np.int32)
                all_missing = np.ones(given_table.length, bool)
                each.append(HostIds(column.name, zeros, all_missing, [0]))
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

    @classmethod
    def named(cls, key: Hashable) -> Self:
        return cls(repr(key), key)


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
            name: self.reader(_Entry.named(name))(rows) for x in metrics for name in x.entries
        }
        for metric in metrics:
            for name in metric.id_entries:
                ids = self.ids(_Entry.named(name)).rows(rows)
                # A `mean_over` makes room for every id that there is, so it is told only its own.
                is_whole = ids.missing is None or not ids.missing.any()
                is_list = is_whole and name in unit_entries(metric)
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
    if not isinstance(table, Mapping) or not table or has_entry(table, entries.first_of_model):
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
    if alike := [" and ".join(map(repr, x)) for x in spellings.values() if len(x) > 1]:
        warn(
            f"Some {what} differ only in spaces or case: {'; '.join(alike)}. Each spelling counts "
            "as one of its own. If they are the same, spell them alike."
        )
