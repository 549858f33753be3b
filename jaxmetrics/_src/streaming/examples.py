"""What an accumulator learns from the example batch that it is created with."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxmetrics._src.core.types import Data
from jaxmetrics._src.engine.metric import Metric, data_names
from jaxmetrics._src.inputs.call import (
    CallData,
    Nesting,
    Positional,
    RowOrder,
    Source,
    TableEntry,
    entry,
    trees_among,
)
from jaxmetrics._src.inputs.columns import (
    Column,
    as_column,
    as_rows,
    is_floating,
    is_scalar,
    is_text,
    with_stand_in,
)
from jaxmetrics._src.inputs.slicers import UnitIds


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
    arguments: tuple[Example, ...]  # One for each array: a pytree has one for each leaf.
    entries: tuple[Hashable, ...]  # The name of each argument in a table. Empty without one.
    ids: tuple[tuple[Hashable, Example], ...]  # The table's entries that split it.
    names: tuple[str, ...] = ()  # Of the data arguments, if there is no table.
    trees: tuple[Nesting | None, ...] = ()  # Of each data argument or entry.

    @classmethod
    def of(cls, metrics: Mapping[str, Metric], data: Sequence[Data]) -> Self:
        entries = tuple(
            sorted({x for metric in metrics.values() for x in metric.entries}, key=repr)
        )
        _check_read_alike(metrics, bool(entries), len(data))
        names = CallData(data, data_names(metrics.values(), len(data))).names
        given = entries_of_batch(data, entries) if entries else data
        trees = trees_among(given, sequences=any(x.takes_sequences for x in metrics.values()))
        keys = sorted({x for metric in metrics.values() for x in metric.id_entries}, key=repr)
        values = as_rows(with_stand_in(entry(data, key)) for key in keys)
        table = BatchData([dict(zip(keys, values, strict=True))])
        ids = tuple(
            (key, Example(repr(key), table.column(UnitIds(key)).shape[1:], "int32")) for key in keys
        )
        layout = cls((), entries, ids, () if entries else tuple(names), trees)
        leaves = list(map(with_stand_in, layout.leaves(given)))
        scalars = (bool(entries) and is_scalar(x) for x in leaves)
        return layout._replace(arguments=tuple(map(Example.of, layout.columns(leaves), scalars)))

    @property
    def wholes(self) -> list[Source]:
        """Where a plan finds each data argument or entry."""
        return [
            *map(TableEntry, self.entries),
            *itertools.starmap(Positional, enumerate(self.names)),
        ]

    @property
    def sources(self) -> list[Source]:
        """Where it finds each array."""
        pairs = zip(self.wholes, self.trees, strict=True)
        return [x for whole, tree in pairs for x in (tree.sources(whole) if tree else [whole])]

    def leaves(self, given: Sequence[Data]) -> list[Data]:
        """The arrays of a batch's data arguments or entries."""
        leaves: list[Data] = []
        for whole, tree, x in zip(self.wholes, self.trees, given, strict=True):
            try:
                leaves += tree.structure.flatten_up_to(x) if tree else [x]  # type: ignore[attr-defined]
            except ValueError:
                assert tree
                raise ValueError(
                    f"{whole.name} is another pytree than this accumulator was created for, which "
                    f"had the leaves {list(tree.paths)}. Pass the same leaves in every batch."
                ) from None
        return leaves

    def columns(self, leaves: Sequence[Data], order: RowOrder | None = None) -> list[Column]:
        order, names = order or RowOrder(), [x.name for x in self.sources]
        for name, x in zip(names, leaves, strict=True):
            order.check(name, x)
        columns = list(map(as_column, names, as_rows(leaves)))
        flat = not (self.entries or any(self.trees)) and all(x.ndim <= 2 for x in columns)
        return [x.squeezed() for x in columns] if flat else columns

    def batch_data(
        self, leaves: Sequence[Data], ids: Mapping[Hashable, Data], **options: Any
    ) -> BatchData:
        """From one array for each of the `arguments`, and the table's ids."""
        remaining = iter(leaves)
        given = [
            jax.tree.unflatten(x.structure, [next(remaining) for _ in x.paths])
            if x
            else next(remaining)
            for x in self.trees
        ]
        if self.entries:
            table = {**dict(zip(self.entries, given, strict=True)), **ids}
            data = BatchData([table], ["table"], **options)
        else:
            data = BatchData(given, self.names, **options)
        data.trees = dict(zip(self.wholes, self.trees, strict=True))
        return data

    def data_like(self) -> Sequence[Data]:
        """Data of no rows that `create` would learn these examples from."""

        def empty(x: Example) -> np.ndarray:
            return np.zeros(() if x.scalar else (0, *x.row_shape), x.dtype)

        ids = {key: empty(x) for key, x in self.ids if key not in self.entries}
        return self.batch_data(list(map(empty, self.arguments)), ids).given

    def stand_ins(self) -> BatchData:
        """One masked row, to plan with."""
        # The ids are missing, since their type is not kept and must decide nothing.
        ids = {
            key: np.ma.masked_array(x.stand_in, True)
            for key, x in self.ids
            if key not in self.entries
        }
        return self.batch_data([x.stand_in for x in self.arguments], ids, mask=np.zeros(1, bool))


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


def entries_of_batch(data: Sequence[Data], keys: Iterable[Hashable]) -> list[Data]:
    if len(data) != 1:
        raise ValueError(
            f"These metrics read one table, but {len(data)} data arguments were given. Pass the "
            "batch as a dict, and sample_weight and mask by keyword."
        )
    return [entry(data, key) for key in keys]
