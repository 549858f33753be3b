"""The data of one call: where each column is found, and what planning may know of it.

A plan outlives the call that it was made for, so it holds no column. It holds a `Source`, which
says where to look: in the second argument, in the entry "logits" of a table, or in a leaf of a
pytree. `CallData` has the data of one call, and converts each source's column once. A `Scope` says
which axes of a metric's columns are observations, and which masks and weights apply to them.

After those come the sources in tables and in pytrees, and last `Facts`, through which a metric that
is being planned asks about the data.
"""

import abc
import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar, TypeVarTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxmetrics._src.core.limits import MAX_ROWS, check_count, warn
from jaxmetrics._src.core.numerics import along_rows
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import Data, PerRow
from jaxmetrics._src.inputs.columns import (
    Column,
    as_column,
    common_length,
    is_dataclass_table,
    is_pandas,
    is_scalar,
    is_text,
    side_by_side,
    with_stand_in,
)
from jaxmetrics._src.inputs.readers import reduced

Result = TypeVar("Result")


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
    def leaf_sources(self) -> tuple["Source", ...]:
        """The arrays of the caller's that it is made of."""
        return (self,)


@dataclass(frozen=True)
class Positional(Source):
    """One of the data arguments."""

    index: int
    parameter: str  # Its name, such as "y_true".

    @property
    def name(self) -> str:
        return self.parameter

    def column(self, data: "CallData") -> Column:
        return data.converted(self.name, self.given(data))

    def given(self, data: "CallData") -> Data:
        return data.given[self.index]


@dataclass(frozen=True)
class TableEntry(Source):
    """An entry of the table that was passed as the data, as `entry` finds it."""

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

        truth of shape            axes   has_columns   observations
        (rows,)                   1      False         rows
        (rows, tokens)            2      False         rows * tokens
        (rows, labels)            1      True          rows
    """

    truth: Source  # The metric's first argument, whose shape this speaks of.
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


@dataclass
class Shared:
    """What the models of a comparison learn from one another's data."""

    # The classes and the ids of slices that any model has shown so far, by what asked for them.
    labels: dict[Hashable, set[Any]] = field(default_factory=dict)
    row_order: RowOrder = field(default_factory=RowOrder)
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
    slice_codes: np.ndarray | None = None  # Set by `with_slice_codes`.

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
        self._memo: dict[Hashable, Any] = {}  # Columns by source, and the results of `once`.
        self.sample_weight = self._optional("sample_weight", sample_weight)
        self.mask = self._optional("mask", mask)

    @property
    def positional(self) -> tuple[Source, ...]:
        return tuple(Positional(i, name) for i, name in enumerate(self.names))

    def column(self, source: Source) -> Column:
        """The source's column, which is converted when it is first asked for."""
        if (column := self._memo.get(source)) is None:
            column = self._memo[source] = source.column(self)
            if 0 in column.shape[1:]:
                raise ValueError(
                    f"{column.name} has shape {column.shape}. Only the axis of rows may be empty."
                )
        return column

    def provide(self, source: Source, column: Column) -> None:
        """Take a column that was converted already."""
        self._memo[source] = column

    def with_slice_codes(self, codes: np.ndarray) -> Self:
        """With one more column, which no table holds: each row's slice, numbered from 0."""
        data = copy.copy(self)
        data.slice_codes, data._memo = codes, dict(self._memo)
        return data

    def once(self, key: Hashable, find: Callable[[], Result]) -> Result:
        """What `find` gives, which is looked for only once in a call."""
        if key not in self._memo:
            self._memo[key] = find()
        return self._memo[key]

    def converted(self, name: str, given: Data) -> Column:
        self.shared.row_order.check(name, given)
        return as_column(name, given)

    def resolved(self, given: PerRow | None) -> PerRow | None:
        """The value of an option such as `groups`, which may be the name of an entry."""
        return entry(self.given, given) if isinstance(given, str) else given

    def shape_of(self, scope: Scope) -> tuple[int, ...]:
        """The rows, any positions and any columns."""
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
            [x.values for x in columns]
            for columns in (self.masks_of(scope), self.weights_of(scope))
        )
        if is_traced(weights) or (counted := self.counted(scope)) is None:
            return None
        masks, weights = jax.device_get((masks, weights))
        product = np.ones(self.shape_of(scope))
        for factor in [*weights, counted, *(reduced(x != 0, scope.ndim) for x in masks)]:
            aligned = along_rows(factor, product)
            product = np.where(aligned > 0, product * aligned, 0)
        return product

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


# --------------------------------------------------------------------------------------------------
# Tables: data frames, and dicts, named tuples and dataclasses, which may nest
# --------------------------------------------------------------------------------------------------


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
    if is_dataclass_table(table):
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
    if (count := names.count(name)) > 1:
        raise ValueError(f"The table has {count} columns named {name!r}. Keep one of them.")
    if count:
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


# --------------------------------------------------------------------------------------------------
# Pytrees: each leaf is a column of its own, so the rest of the package sees only arrays
# --------------------------------------------------------------------------------------------------


class Nesting(NamedTuple):
    """Where a pytree has its arrays."""

    structure: PyTreeDef
    paths: tuple[str, ...]  # Of each leaf, such as "v/l2".

    @classmethod
    def of(cls, tree: Data) -> Self:
        """A list of numbers is one array, unless scalars stand beside it."""
        leaves, structure = jax.tree.flatten_with_path(tree, _lists_numbers)
        if any(is_scalar(leaf) for _, leaf in leaves):
            leaves, structure = jax.tree.flatten_with_path(tree)
        paths = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves)
        return cls(structure, tuple(paths))

    def sources(self, whole: Source) -> tuple["Leaf", ...]:
        return tuple(Leaf(whole, self.structure, i, path) for i, path in enumerate(self.paths))


def trees_among(arguments: Sequence[Data], *, sequences: bool) -> tuple[Nesting | None, ...]:
    """The tree of each argument, or None for one that is a single array.

    A plain tuple or list is an array of rows, as in NumPy. With `sequences`, for a JAX function, a
    tuple of arrays is a pytree. So is a list of them, unless it could well be a list of rows.
    """
    lengths = {len(x) for x in arguments if getattr(x, "ndim", 0) and not isinstance(x, Column)}

    def is_tree(x: Data) -> bool:
        if type(x) not in (list, tuple):
            return not jax.tree_util.all_leaves([x]) and x is not None
        if not sequences or _lists_numbers(x):
            return False
        shapes = {getattr(item, "shape", None) for item in x}
        if isinstance(x, tuple) or len(shapes) > 1 or None in shapes:
            return True
        return len(x) not in lengths and (len(x[0]) in lengths or len(x) < len(x[0]))

    return tuple(Nesting.of(x) if is_tree(x) else None for x in arguments)


def _lists_numbers(x: Data) -> bool:
    """Whether it is a list or tuple, perhaps of others, that starts with a number."""
    if type(x) not in (list, tuple):
        return False
    first = next((item for item in x if item is not None), 0)
    return is_scalar(first) or _lists_numbers(first)


def trees_of(
    data: CallData, sources: tuple[Source, ...], sequences: bool
) -> tuple[Nesting | None, ...]:
    """`trees_among`, as a question for a plan."""
    if data.trees is not None:
        return tuple(data.trees.get(source) for source in sources)
    return trees_among([x.given(data) for x in sources], sequences=sequences)


@dataclass(frozen=True)
class Leaf(Source):
    """One array of a pytree. A caller's function is given the tree again, of its leaves."""

    whole: Source  # Of the pytree.
    structure: PyTreeDef
    index: int  # Among the flattened leaves.
    path: str

    @property
    def name(self) -> str:
        return f"{self.whole.name}/{self.path}"

    def column(self, data: CallData) -> Column:
        return data.converted(self.name, self.given(data))

    def given(self, data: CallData) -> Data:
        def flatten() -> list[Data]:
            return self.structure.flatten_up_to(self.whole.given(data))  # type: ignore[attr-defined]

        return data.once((Leaf, self.whole), flatten)[self.index]


@dataclass(frozen=True)
class Stacked(Source):
    """The leaves of a pytree as one array, with a column for each."""

    whole: Source
    leaves: tuple[Leaf, ...]

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def leaf_sources(self) -> tuple[Source, ...]:
        return self.leaves

    def column(self, data: CallData) -> Column:
        named = {leaf.name: leaf.given(data) for leaf in self.leaves}
        if len(named) < len(self.leaves):
            paths = [leaf.path for leaf in self.leaves]
            raise ValueError(f"Two leaves of {self.name} have one path, in {paths}. Rename one.")
        for name, leaf in named.items():
            data.shared.row_order.check(name, leaf)
        return data.converted(self.name, side_by_side(named))


# --------------------------------------------------------------------------------------------------
# The questions that planning asks
# --------------------------------------------------------------------------------------------------


Answer = TypeVar("Answer", bound=Hashable)
Args = TypeVarTuple("Args")

# A function of a call's data, and the arguments that follow the data.
Question: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]

GLANCE = 64  # So many values nearly always show what kind of data it is not.


class Facts:
    """Answers the questions of one round of planning, and remembers them.

    Whatever a recipe learns from the data must come through `ask`, or a kept plan would be used
    for data that it does not fit. Whatever it reads from `data` directly must follow from those
    answers or from the context in `plan_for`, unless it only serves to raise an error.
    """

    def __init__(self, data: CallData) -> None:
        self.data = data
        self.asked: list[tuple[Question, Hashable]] = []  # In order, each with its answer.
        self.data_checks: list[Question] = []  # From `check_every_call`.

    def ask(self, function: Callable[[CallData, *Args], Answer], *args: *Args) -> Answer:
        """`function(data, *args)`, which a later call must find equal if it is to use this plan.

        A question is recorded once, however often it is asked. Arguments that have no `==`, such
        as arrays, go into a `functools.partial`, which equals only itself.
        """
        answer = function(self.data, *args)
        if all(question != (function, args) for question, _ in self.asked):
            self.asked.append(((function, args), answer))
        return answer

    def check_every_call(self, function: Callable[..., str | None], *args: Hashable) -> None:
        """Have each call of the plan run `function(data, *args)`, to raise or give a warning."""
        self.data_checks.append((function, args))


class ColumnType(NamedTuple):
    row_shape: tuple[int, ...]  # All its axes but the first.
    dtype: np.dtype
    on_host: bool
    has_missing: bool  # Whether it has `Column.missing`. A NaN does not count.


def type_of(data: CallData, source: Source) -> ColumnType:
    """All that most plans depend on. It leaves out the number of rows."""
    column = data.column(source)
    has_missing = column.missing is not None
    return ColumnType(column.shape[1:], column.values.dtype, column.on_host, has_missing)


def rows_of(data: CallData, source: Source) -> int:
    """Few metrics ask this, so that one plan serves data of any length."""
    return data.rows_at_once or len(data.column(source).values)


def check_size(data: CallData, source: Source, what: str) -> None:
    """Raise, unless the column's numbers could all be rows."""
    check_count(what, data.column(source).values.size, least=0, most=MAX_ROWS)


def only_zeros_and_ones(data: CallData, source: Source, scope: Scope) -> bool:
    """Whether the host can see that all the unmasked values are 0 or 1."""
    values = data.column(source).values
    if not (data.is_complete and isinstance(values, np.ndarray)) or is_text(values):
        return False
    others = ~np.isin(values.flat[:GLANCE], (0, 1))
    if others.any() and not (data.mask or scope.masks):
        return False
    masks = [x.values for x in data.masks_of(scope)]
    if is_traced(masks):
        return False
    others = (values != 0) & (values != 1)
    for mask in jax.device_get(masks):
        others &= along_rows(reduced(mask != 0, scope.ndim), others)
    return not others.any()
