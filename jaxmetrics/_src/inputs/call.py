"""The data of one call: converted once, and looked up by whatever reads it."""

import abc
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxmetrics._src.core.numerics import along_rows
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import Data, PerRow
from jaxmetrics._src.inputs.columns import Column, as_column, common_length
from jaxmetrics._src.inputs.readers import reduced
from jaxmetrics._src.inputs.tables import RowOrder, entry

Found = TypeVar("Found")


class Source(abc.ABC):
    """Where a call's data holds a column. Subclasses are frozen dataclasses."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """What errors call the column."""

    @abc.abstractmethod
    def column(self, data: "CallData") -> Column: ...

    def given(self, data: "CallData") -> Data:
        """As the caller passed it, which may be a pytree."""
        return self.column(data)

    @property
    def parts(self) -> tuple["Source", ...]:
        """The arrays of the caller's that it is made of."""
        return (self,)


@dataclass(frozen=True)
class Positional(Source):
    """One of the data arguments."""

    index: int
    parameter: str

    @property
    def name(self) -> str:
        return self.parameter

    def column(self, data: "CallData") -> Column:
        return data.converted(self.name, self.given(data))

    def given(self, data: "CallData") -> Data:
        return data.given[self.index]


@dataclass(frozen=True)
class TableEntry(Source):
    key: Hashable

    @property
    def name(self) -> str:
        return repr(self.key)

    def column(self, data: "CallData") -> Column:
        return data.converted(self.name, self.given(data))

    def given(self, data: "CallData") -> Data:
        return entry(data.given, self.key)


class Scope(NamedTuple):
    """Which axes of a metric's data are observations, and which of those count.

    The first axis is always the row, which is what a bootstrap draws. Further axes of the truth
    are positions in the row, such as tokens, and a metric sees them all as one long axis of
    observations. A last axis of labels or outputs makes columns, and one column of one
    observation is a cell.
    """

    truth: Source
    axes: int = 1  # How many leading axes of the truth are the row and its positions.
    has_columns: bool = False
    masks: tuple[Source, ...] = ()  # The metric's own, besides the call's.
    weights: tuple[Source, ...] = ()
    ignored: tuple[int, ...] = ()  # The labels of `ignore_index`.
    # Whether a scalar counts once for its batch. Otherwise it counts once for each of its rows.
    scalar_counts_once: bool = False

    @property
    def ndim(self) -> int:
        """A mask or weights may have up to this many axes."""
        return self.axes + self.has_columns


@dataclass
class Shared:
    """What the models of a comparison learn from one another's data."""

    labels: dict[Hashable, set[Any]] = field(default_factory=dict)
    row_order: RowOrder = field(default_factory=RowOrder)
    # The slices that an entry point has found for itself, and that no table holds.
    codes: dict[Hashable, np.ndarray] = field(default_factory=dict)
    same_mask: bool = True  # False if each model's table has a mask of its own.


class CallData:
    """The data arguments of a call, with its mask and weights."""

    # Whether the values at hand are all there is. An accumulator's later batches may hold others.
    is_complete = True
    learns_from_values = True  # Whether classes may be taken from the labels at hand.
    scalars: frozenset[Source] = frozenset()  # Those that were one number for the whole batch.
    trees: Mapping[Source, Any] | None = None  # Those that are pytrees, if that is settled.
    # The rows that a function of the caller's is traced on, if it will be given only some of them.
    rows_at_once: int | None = None

    def __init__(
        self,
        given: Sequence[Data],
        names: Sequence[str] = (),
        sample_weight: PerRow | None = None,
        mask: PerRow | None = None,
        shared: Shared | None = None,
    ) -> None:
        self.given, self.shared = given, shared or Shared()
        self.names = names or [f"data[{i}]" for i in range(len(given))]
        self._found: dict[Hashable, Any] = {}
        self.sample_weight = self._optional("sample_weight", sample_weight)
        self.mask = self._optional("mask", mask)

    @property
    def positional(self) -> tuple[Source, ...]:
        return tuple(Positional(i, name) for i, name in enumerate(self.names))

    def column(self, source: Source) -> Column:
        if (column := self._found.get(source)) is None:
            column = self._found[source] = source.column(self)
            if 0 in column.shape[1:]:
                raise ValueError(
                    f"{column.name} has shape {column.shape}. Only the axis of rows may be empty."
                )
        return column

    def provide(self, source: Source, column: Column) -> None:
        """Take a column that was converted already."""
        self._found[source] = column

    def once(self, key: Hashable, find: Callable[[], Found]) -> Found:
        """What `find` gives, which is looked for only once in a call."""
        if key not in self._found:
            self._found[key] = find()
        return self._found[key]

    def converted(self, name: str, given: Data) -> Column:
        self.shared.row_order.check(name, given)
        return as_column(name, given)

    def resolved(self, given: PerRow | None) -> PerRow | None:
        """The value of an option such as `groups`, which may be the name of an entry."""
        return entry(self.given, given) if isinstance(given, str) else given

    def shape_of(self, scope: Scope) -> tuple[int, ...]:
        return self.column(scope.truth).shape[: scope.ndim]

    def masks_of(self, scope: Scope) -> list[Column]:
        masks = [self.fitted(scope, self.column(x)) for x in scope.masks]
        return masks + ([self.fitted(scope, self.mask, longer=True)] if self.mask else [])

    def weights_of(self, scope: Scope) -> list[Column]:
        weights = (*map(self.column, scope.weights), self.sample_weight)
        return [self.fitted(scope, x) for x in weights if x]

    def fitted(self, scope: Scope, column: Column, *, longer: bool = False) -> Column:
        """A mask or weights, checked. With `longer` it may go on past the scope's last axis."""
        truth, shape = self.column(scope.truth), self.shape_of(scope)
        common_length([truth, column])
        if column.ndim > 1 and column.shape != shape[: column.ndim]:
            column = column.squeezed(column.ndim)
        depth = min(column.ndim, len(shape)) if longer else column.ndim
        if column.shape[:depth] != shape[:depth]:
            each = "one value per row" if len(shape) == 1 else "a leading part of that shape"
            raise ValueError(
                f"{column.name} has shape {column.shape}, but this metric sees {truth.name} "
                f"as observations of shape {shape}. Pass {each}."
            )
        return column

    def counted(self, scope: Scope) -> np.ndarray | None:
        """Which observations no mask leaves out, or None if that is only known inside a trace."""
        masks = [x.values for x in self.masks_of(scope)]
        labels = [self.column(scope.truth).values] if scope.ignored else []
        if is_traced((masks, labels)):
            return None
        counted = np.ones(self.shape_of(scope)[: scope.axes], bool)
        masks, labels = jax.device_get((masks, labels))
        for kept in [x != 0 for x in masks] + [~np.isin(x, scope.ignored) for x in labels]:
            counted &= along_rows(reduced(kept, scope.axes), counted)
        return counted

    def host_weights(self, scope: Scope) -> np.ndarray | None:
        """Of each cell, and 0 where it is masked. None if that is only known inside a trace."""
        masks, weights = (
            [x.values for x in own] for own in (self.masks_of(scope), self.weights_of(scope))
        )
        if is_traced(weights) or (counted := self.counted(scope)) is None:
            return None
        masks, weights = jax.device_get((masks, weights))
        found = np.ones(self.shape_of(scope))
        for factor in [*weights, counted, *(reduced(x != 0, scope.ndim) for x in masks)]:
            found = np.where(along_rows(factor, found) > 0, found * along_rows(factor, found), 0)
        return found

    def known_values(self, source: Source, scope: Scope) -> np.ndarray | None:
        """The unmasked observations of host data, or None if the host cannot know them all."""
        column = self.column(source)
        if not (self.learns_from_values and isinstance(column.values, np.ndarray)):
            return None
        common_length([self.column(scope.truth), column])
        values = column.values.reshape(-1, *column.shape[scope.axes :])
        kept = None if column.missing is None else ~reduced(column.missing, scope.axes).ravel()
        if self.mask or scope.masks or scope.ignored:
            if (counted := self.counted(scope)) is None:
                return None
            kept = counted.ravel() if kept is None else counted.ravel() & kept
        return values if kept is None else values[kept]

    def _optional(self, name: str, given: PerRow | None) -> Column | None:
        return None if given is None else self.converted(name, self.resolved(given))
