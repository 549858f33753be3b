"""Read which slice or which unit each observation belongs to, from an entry of a table.

`per` reports a value for each slice, so its slices are listed when it is planned, and each id is
read as its place in that list. `mean_over` reports only a mean, so its units need not be known.

    ids                              ["b", "a", "c", "b"]
    ListedSlices of ("a", "b")       [1, 0, 2, 1]            2 stands for no slice
    UnitIds                          two words for each id, which are equal for equal ids

A `Slicer` is a `Source` that also knows its reader. The two questions at the end tell a plan which
slices, or how many units, the data has.
"""

import abc
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics._src.core.numerics import along_rows
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import AnyArray, bind
from jaxmetrics._src.inputs.batch import Input, fine_bucket
from jaxmetrics._src.inputs.call import CallData, Facts, Scope, Source, entry, type_of
from jaxmetrics._src.inputs.columns import Column, as_column, common_length
from jaxmetrics._src.inputs.ids import (
    HostIds,
    check_integers,
    id_kind,
    id_words,
    identity,
    on_device,
)
from jaxmetrics._src.inputs.readers import Checks, Reader, class_places, reduced

_SPELLS_AN_INTEGER = re.compile(r"\s*[+-]?\d+(\.0*)?\s*")


def host_ids(data: CallData, key: Hashable) -> HostIds | None:
    """Those of an entry, or None if it is a JAX array."""

    def find() -> HostIds | None:
        if on_device(given := entry(data.given, key)):
            return None
        data.shared.row_order.check(repr(key), given)
        return HostIds.of(repr(key), given).without_floats()

    return data.once(("ids", key), find)


class Slicer(Source):
    """The source of the ids that split a metric's observations."""

    key: Hashable  # The name of the entry.

    @property
    def name(self) -> str:
        return repr(self.key)

    @abc.abstractmethod
    def function(self) -> Callable[..., AnyArray]:
        """The reader of its column."""

    @property
    def levels(self) -> int | None:
        """How many codes that reader gives, unless it gives words."""
        return None

    def read(self, facts: Facts, scope: Scope) -> Input:
        """For the observations of a scope, of whose shape the ids must have a leading part."""
        ndim = 1 + len(facts.ask(type_of, self).row_shape)
        ids, observations = facts.data.column(self), facts.data.shape_of(scope)[: scope.axes]
        if ids.shape[1:] != observations[1:ndim]:
            pooling = ", or pooled=True if the last axis is positions too"
            raise ValueError(
                f"{self.name} has shape {ids.shape}, but this metric sees {scope.truth.name} as "
                f"observations of shape {observations}. Pass a leading part of that shape"
                f"{pooling if scope.has_columns else ''}."
            )
        reader = Reader(self.function(), self.name, ndim, ndim, zeroed_where_masked=False)
        return Input(self, scope, reader, levels=self.levels)

    def _on_device(self, data: CallData) -> Column:
        column = as_column(self.name, entry(data.given, self.key))
        check_integers(self.name, column.values)
        return column.squeezed(max(column.ndim, 2))


@dataclass(frozen=True)
class ListedSlices(Slicer):
    """Each id's place among `values`. An id that is not listed comes after the last."""

    key: Hashable
    values: tuple[Hashable, ...]
    names_codes: bool = False  # The values are strings, which name 0, 1, 2... if the ids are those.

    @property
    def levels(self) -> int:
        return len(self.values) + 1

    def column(self, data: CallData) -> Column:
        if (ids := host_ids(data, self.key)) is None:
            self._matched_with([0])
            return self._on_device(data)
        return replace(ids.column, values=ids.places_among(self._matched_with(ids.examples())))

    def function(self) -> Callable[..., AnyArray]:
        if self.names_codes:
            return bind(_places, classes=range(len(self.values)))
        listed = tuple(map(identity, self.values))
        return bind(_places, classes=listed if all(isinstance(x, int) for x in listed) else None)

    def _matched_with(self, examples: Sequence[Hashable]) -> Sequence[Hashable]:
        """What ids like these are looked up in. It refuses what would mislabel or empty a slice."""
        if self.names_codes and examples and all(isinstance(x, int) for x in examples):
            for place, name in enumerate(map(str, self.values)):
                if _SPELLS_AN_INTEGER.fullmatch(name) and float(name) != place:
                    raise ValueError(
                        f"{self.name} holds integers, so the strings in values name 0, 1, 2 and "
                        f"so on, and {name!r} would name {place}. List the integers themselves, "
                        "or pass a dict of name to id."
                    )
            return range(len(self.values))
        kinds = set(map(id_kind, examples))
        if kinds and not any(id_kind(x) in kinds for x in self.values):
            raise ValueError(
                f"{self.name} holds {' and '.join(sorted(kinds))}, but the ids in values are "
                f"{list(self.values[:6])}, so every slice would be empty. List ids of the "
                "entry's type, or pass a dict of name to id."
            )
        return self.values


@dataclass(frozen=True)
class GivenSlices(ListedSlices):
    """Slices whose codes the entry point has put in `CallData.slice_codes`."""

    @property
    def name(self) -> str:
        return str(self.key)

    def column(self, data: CallData) -> Column:
        assert data.slice_codes is not None
        return Column(self.name, data.slice_codes)


def _places(
    x: AnyArray, checks: Checks, *table: AnyArray, classes: Sequence[int] | None
) -> AnyArray:
    if isinstance(x, np.ndarray):  # `ListedSlices.column` has found them already.
        return x
    if classes is None:
        raise ValueError(
            f"{checks.name} is a JAX array, so values must list integers, or strings that name "
            "the integers from 0."
        )
    if isinstance(classes, range):
        x = x.astype(np.int32) if x.dtype.itemsize < 4 else x
        return jnp.where((x >= 0) & (x < len(classes)), x, len(classes)).astype(np.int32)
    return class_places(x, checks, *table, classes=tuple(map(int, classes)), allow_others=True)


@dataclass(frozen=True)
class UnitIds(Slicer):
    """Ids whose values are not known beforehand. Each is read as two words."""

    key: Hashable

    def column(self, data: CallData) -> Column:
        if (ids := host_ids(data, self.key)) is None:
            return self._on_device(data)
        return ids.column if data.is_complete else replace(ids.column, values=ids.lasting_numbers())

    def function(self) -> Callable[..., AnyArray]:
        return id_words


@dataclass(frozen=True)
class NumberedUnits(UnitIds):
    """`UnitIds` that the host has numbered from 0, which spares the device a sort."""

    room: int  # No fewer than the units, and rounded up so that nearby numbers share a program.

    @property
    def levels(self) -> int:
        return self.room

    def function(self) -> Callable[..., AnyArray]:
        return bind(_places, classes=None)


@dataclass(frozen=True)
class RowNumbers(Slicer):
    """An id for each row of another column."""

    beside: Slicer  # That column.
    key: Hashable = "row"

    def column(self, data: CallData) -> Column:
        return Column("the row", np.arange(len(data.column(self.beside).values), dtype=np.int32))

    def function(self) -> Callable[..., AnyArray]:
        return id_words


def slice_values(data: CallData, key: Hashable) -> tuple[tuple[Hashable, type], ...] | None:
    """The ids that the unmasked rows have, in order, or None if the host cannot know."""
    ids, mask = host_ids(data, key), data.mask
    if ids is None or not data.is_complete:
        return None
    counted = None
    if mask and data.shared.same_mask and not is_traced(mask.values):
        common_length([ids.column, mask])
        kept = reduced(jax.device_get(mask.values) != 0, ids.codes.ndim)
        fits = kept.shape == ids.codes.shape[: kept.ndim]
        counted = along_rows(kept if fits else reduced(kept), ids.codes)
    values = ids.in_order(counted)
    shared = data.shared.labels.setdefault((slice_values, key), set())
    known = set(map(identity, shared))
    shared.update(x for x in values if not known or identity(x) not in known)
    if shared != set(values):  # Another model's table has more ids, or other forms of them.
        every = replace(ids, codes=np.arange(len(shared)), missing=None, distinct=list(shared))
        values = every.in_order()
    return tuple((x, type(x)) for x in values)  # With the types, since 1 == True.


def room_for_units(data: CallData, key: Hashable) -> int | None:
    """How many distinct ids there are, rounded up, or None if the host cannot know."""
    ids = host_ids(data, key)
    return fine_bucket(len(ids.distinct) or 1) if ids and data.is_complete else None
