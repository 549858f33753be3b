"""What an accumulator learns from the example batch that it is created with."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxmetrics._src.core.types import Data
from jaxmetrics._src.engine.metric import Metric, data_names
from jaxmetrics._src.inputs.call import CallData
from jaxmetrics._src.inputs.columns import Column, as_column, is_floating, is_text
from jaxmetrics._src.inputs.slicers import UnitIds
from jaxmetrics._src.inputs.tables import RowOrder, entry


class Example(NamedTuple):
    """As much of a data argument, or of a table's entry, as decides how the metrics read it."""

    name: str
    row_shape: tuple[int, ...]
    dtype: str
    scalar: bool = False  # One number stands for all the rows of its batch.

    @classmethod
    def of(cls, column: Column, scalar: bool = False) -> Self:
        x = column.values
        number = "bool" if x.dtype == bool else "float32" if is_floating(x) else "int32"
        return cls(column.name, x.shape[1:], "str" if is_text(x) else number, scalar)

    @property
    def stand_in(self) -> np.ndarray:
        return np.broadcast_to(np.zeros((), self.dtype), (1, *self.row_shape))


class BatchData(CallData):
    """One batch of many."""

    is_complete = learns_from_values = False


class Examples(NamedTuple):
    arguments: tuple[Example, ...]
    entries: tuple[Hashable, ...]  # The name of each argument in a table. Empty without one.
    ids: tuple[tuple[Hashable, Example], ...]  # The table's entries that split it.

    @classmethod
    def of(cls, metrics: Mapping[str, Metric], data: Sequence[Data]) -> Self:
        entries = tuple(
            sorted({x for metric in metrics.values() for x in metric.entries}, key=repr)
        )
        _check_read_alike(metrics, bool(entries), len(data))
        names = CallData(data, data_names(metrics.values(), len(data))).names
        given = [_concrete(x) for x in (entries_of_batch(data, entries) if entries else data)]
        columns = as_columns(list(map(repr, entries)) or names, given, named=bool(entries))
        scalars = (bool(entries) and is_scalar(x) for x in given)
        keys = sorted({x for metric in metrics.values() for x in metric.id_entries}, key=repr)
        table = BatchData([{key: as_rows(_concrete(entry(data, key))) for key in keys}])
        ids = tuple(
            (key, Example(repr(key), table.column(UnitIds(key)).shape[1:], "int32")) for key in keys
        )
        return cls(tuple(map(Example.of, columns, scalars)), entries, ids)

    @property
    def scalars(self) -> tuple[Hashable, ...]:
        """The entries that may be one number for the whole batch. Any id may."""
        own = (key for key, x in zip(self.entries, self.arguments, strict=False) if x.scalar)
        return *own, *(key for key, _ in self.ids if key not in self.entries)

    def stand_ins(self) -> BatchData:
        """One masked row, to plan with."""
        arrays, mask = [x.stand_in for x in self.arguments], np.zeros(1, bool)
        if not self.entries:
            return BatchData(arrays, [x.name for x in self.arguments], mask=mask)
        # The ids are missing, since their type is not kept and must decide nothing.
        ids = {key: np.ma.masked_array(x.stand_in, True) for key, x in self.ids}
        table = ids | dict(zip(self.entries, arrays, strict=True))
        return BatchData([table], ["table"], mask=mask)


def _check_read_alike(metrics: Mapping[str, Metric], named: bool, count: int) -> None:
    for name, metric in metrics.items():
        if named and not metric.entries:
            raise ValueError(
                f"{name!r} does not say which entries of the table it reads, as the other metrics "
                "do. Name them with jaxmetrics.on."
            )
        if metric.data_names and not named and len(metric.data_names) != count:
            raise ValueError(
                f"{name!r} takes ({', '.join(metric.data_names)}), but {count} example "
                "arguments were given. Pass one batch to create. Give metrics that take other "
                "data an accumulator of their own, or name a table's entries with jaxmetrics.on."
            )


def _concrete(like: Data) -> Data:
    if not isinstance(like, jax.ShapeDtypeStruct):
        return like
    return np.zeros((0, *like.shape[1:]) if like.shape else (), like.dtype)


def entries_of_batch(data: Sequence[Data], keys: Iterable[Hashable]) -> list[Data]:
    if len(data) != 1:
        raise ValueError(
            f"These metrics read one table, but {len(data)} data arguments were given. Pass the "
            "batch as a dict, and sample_weight and mask by keyword."
        )
    return [entry(data, key) for key in keys]


def as_columns(
    names: Sequence[str], data: Sequence[Data], *, named: bool, order: RowOrder | None = None
) -> list[Column]:
    order = order or RowOrder()
    for name, x in zip(names, data, strict=True):
        order.check(name, x)
    columns = [as_column(name, as_rows(x)) for name, x in zip(names, data, strict=True)]
    flat = not named and all(x.ndim <= 2 for x in columns)
    return [x.squeezed() for x in columns] if flat else columns


def is_scalar(x: Data) -> bool:
    return isinstance(x, int | float | str) or getattr(x, "ndim", None) == 0


def as_rows(x: Data) -> Data:
    """A single number, such as a step's loss, is one row."""
    if isinstance(x, int | float | str):
        return [x]
    return x[None] if is_scalar(x) else x
