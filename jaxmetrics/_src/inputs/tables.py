"""Tables of named data: dicts of arrays, and pandas, polars and Arrow tables."""

from collections.abc import Mapping, Sequence
from typing import Any


def entry_names(table: Any) -> list[Any] | None:
    """The names of its entries, or None if it is no table."""
    if isinstance(table, Mapping):
        return list(table)
    names = getattr(table, "column_names", None) or getattr(table, "columns", None)
    return None if names is None else list(names)


def entry(tables: Sequence[Any], name: Any) -> Any:
    """An entry of the last table that has it, so that a model's own come before the truth's."""
    listed = [(table, names) for table in tables if (names := entry_names(table)) is not None]
    for table, names in reversed(listed):
        if name in names:
            return table[name]
    if not listed:
        raise ValueError(
            f"{name!r} is the name of an entry, but the data is not a table. Pass one dict of "
            "arrays or one data frame as the data."
        )
    there = [x for _, names in listed for x in names]
    raise ValueError(f"The table has no entry {name!r}. Name one of {there}.")
