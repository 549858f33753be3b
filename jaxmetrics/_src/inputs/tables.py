"""Tables of named data: data frames, and dicts, named tuples and dataclasses, which may nest."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

from jaxmetrics._src.core.limits import warn
from jaxmetrics._src.core.types import Data
from jaxmetrics._src.inputs.columns import is_pandas, side_by_side, with_stand_in

_ABSENT = object()


class NameList(str):
    """The name of several entries that make one array, with a column each.

    It is a string so that it can be a key of a dict, beside other names, in a pytree.
    """

    names: tuple[Hashable, ...]

    def __new__(cls, names: Sequence[Hashable]) -> Self:
        self = super().__new__(cls, repr(list(names)))
        self.names = tuple(names)
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.names,)

    def __repr__(self) -> str:
        return str(self)


def entry_names(table: Data) -> list[Hashable] | None:
    """The names of its entries, or None if it is no table."""
    if isinstance(table, Mapping):
        return list(table)
    if isinstance(table, tuple):
        return list(getattr(table, "_fields", ())) or None
    # A dataclass with a shape is an array of some kind.
    if dataclasses.is_dataclass(table) and not hasattr(type(table), "shape"):
        return [field.name for field in dataclasses.fields(table)]
    names = getattr(table, "column_names", None) or getattr(table, "columns", None)
    return None if names is None else list(names)


def has_entry(table: Data, name: Hashable) -> bool:
    return _looked_up(table, name) is not _ABSENT


def entry(tables: Sequence[Data], name: Hashable) -> Data:
    """An entry of the last table that has it, so that a model's own come before the truth's.

    A name that is not an entry is a path into nested tables, such as `"aux.loss"`.
    """
    for table in reversed(tables):
        if (value := _looked_up(table, name)) is not _ABSENT:
            return value
    if isinstance(name, NameList):
        return side_by_side({repr(x): with_stand_in(entry(tables, x)) for x in name.names})
    if all(entry_names(table) is None for table in tables):
        raise ValueError(
            f"{name!r} is the name of an entry, but the data is not a table. Pass one dict of "
            "arrays or one data frame as the data."
        )
    there = [path for table in tables for path in _paths(table)]
    raise ValueError(f"The table has no entry {name!r}. Name one of {there}.")


def _looked_up(table: Any, name: Hashable) -> Data:
    if (names := entry_names(table)) is None:
        return _ABSENT
    if name in names:
        return _child(table, name)
    # An entry's own name may hold dots, and a nested dict's keys need not be strings.
    for key in names if isinstance(name, str) else ():
        if (rest := str(name).removeprefix(f"{key}.")) != name:
            inner = _child(table, key)
            if isinstance(inner, list | tuple) and entry_names(inner) is None:
                inner = dict(enumerate(inner))
            spelt = {str(x): x for x in entry_names(inner) or ()}
            if (value := _looked_up(inner, spelt.get(rest, rest))) is not _ABSENT:
                return value
    return _ABSENT


def _child(table: Any, name: Any) -> Data:
    has_fields = isinstance(table, tuple) or dataclasses.is_dataclass(table)
    return getattr(table, name) if has_fields and not isinstance(table, Mapping) else table[name]


def _paths(table: Data) -> Iterator[Hashable]:
    for name in entry_names(table) or ():
        inner: list[Hashable] = [f"{name}.{path}" for path in _paths(_child(table, name))]
        yield from inner or [name]


class RowOrder:
    """Notices pandas objects with the same rows in different orders, as `pivot` leaves them."""

    def __init__(self) -> None:
        self._first: tuple[str, Data] | None = None

    def check(self, name: str, given: Data) -> None:
        if not is_pandas(given):
            return
        index = given.index
        first_name, first = self._first = self._first or (name, index)
        if len(index) != len(first) or index.equals(first):
            return
        if index.isin(first).all() and first.isin(index).all():
            warn(
                f"{name} has the index labels of {first_name}, in another order. Rows are "
                "matched by position, and not by label. Align them with .reindex, or pass "
                ".to_numpy() if the positions are right."
            )
