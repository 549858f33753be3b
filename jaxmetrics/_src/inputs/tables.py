"""Tables of named data: dicts of arrays, and pandas, polars and Arrow tables."""

from collections.abc import Hashable, Mapping, Sequence

from jaxmetrics._src.core.types import Data
from jaxmetrics._src.core.warnings import warn


def entry_names(table: Data) -> list[Hashable] | None:
    """The names of its entries, or None if it is no table."""
    if isinstance(table, Mapping):
        return list(table)
    names = getattr(table, "column_names", None) or getattr(table, "columns", None)
    return None if names is None else list(names)


def entry(tables: Sequence[Data], name: Hashable) -> Data:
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


def is_pandas(data: Data) -> bool:
    """Whether it is a series or a frame. Other array-likes have an `iloc` too, but no labels."""
    return hasattr(data, "iloc") and hasattr(getattr(data, "index", None), "equals")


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
