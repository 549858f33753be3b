"""From the columns of a call to a `Batch`: the arrays that go into a compiled program.

Reading has two halves, since only the host can raise, and only a program can see a tracer.

1. `Inputs.batch_of` runs outside the program. It reads host data at once, into an `Encoded`, and
   raises at a bad value. A JAX array it leaves as a `Deferred`.
2. `Batch.rows` runs inside the program. It reads what was deferred, multiplies the masks and the
   weights, and zeroes what does not count. Bad values go into `Findings`, and make a result NaN.

For a metric of decisions, on host data:

                y_true       y_pred             mask
    columns     [1, 0, 1]    [0.9, 0.7, nan]    [True, True, False]
    Batch       [1, 0, 1]    [1, 1, 0]          [True, True, False]    the NaN is masked: no error
    Rows        [1, 0, 0]    [1, 1, 0]          weights [1, 1, 0]

From there on a mask is only a weight of 0, which is also how padding is left out. The file goes
from one column to a `Batch`, then to the `Inputs` that make one, and ends with padding.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxmetrics._src.core.limits import count_numbers
from jaxmetrics._src.core.loops import Mapper, each_apart
from jaxmetrics._src.core.numerics import along_rows, namespace, pad_rows, working_float
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import AnyArray, PerRow, Tree, bind
from jaxmetrics._src.inputs import readers
from jaxmetrics._src.inputs.call import CallData, Scope, Source
from jaxmetrics._src.inputs.columns import Column, common_length, is_floating, is_text
from jaxmetrics._src.inputs.readers import (
    DROP_MISSING,
    MISSING,
    NO_LABEL,
    BadValueError,
    Checks,
    Fault,
    Negatives,
    Reader,
    class_tables,
    reduced,
    shared_axes,
    with_sort_keys,
)

# --------------------------------------------------------------------------------------------------
# One column
# --------------------------------------------------------------------------------------------------


class Encoded(NamedTuple):
    """A reader's result in the argument's own leading axes, with the checks still to settle."""

    value: PyTree
    bad: AnyArray | None = None  # Where a check failed, unless the host has settled them all.
    negatives: Negatives | None = None  # For binary labels.

    def resolve(self, mask: Array | None) -> "Encoded":
        return self


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Deferred:
    """A column that the program is to read. The fields are the arguments of `read_column`."""

    x: AnyArray
    operands: tuple[float | AnyArray, ...]
    reader: Reader = field(metadata={"static": True})
    streaming: bool = field(metadata={"static": True})

    def resolve(self, mask: Array | None) -> Encoded:
        x = jnp.asarray(self.x)
        x = _constant_where_masked(x, mask) if mask is not None and is_floating(x) else x
        value, checks = _read(self.reader, x, self.operands, mask, self.streaming)
        return Encoded(value, _bad(checks.faults, self.reader.depth), checks.negatives)


Incoming: TypeAlias = Encoded | Deferred


def read_column(
    column: Column,
    reader: Reader,
    counted: np.ndarray | None,
    operands: tuple[float | Array, ...] = (),
    *,
    streaming: bool = False,
) -> Incoming:
    """Read a column now if it is on the host, and raise at a bad value that counts.

    `counted` is the column's mask, or None if only the device knows that. With `streaming`, what
    is read stays comparable with other batches.
    """
    column = column.with_nan() if reader.missing_as_nan else column
    if not column.on_host:
        tables = class_tables(reader.function, column.values)
        return Deferred(column.values, (*operands, *tables), reader, streaming)
    if is_traced(operands):
        # The host can check the values, but only the device can meet them with the operand.
        read_column(column, reader, counted, tuple(0.0 for _ in operands))
        return Deferred(column.with_nan().values, operands, reader, streaming)
    counted = None if counted is None else reduced(counted, reader.depth)
    operands = jax.device_get(operands) if operands else ()
    value, checks = _read(reader, column.values, operands, counted, streaming)
    if column.missing is not None and not (checks.allows_missing and not is_text(column.values)):
        checks.faults.insert(0, Fault(column.missing, MISSING, DROP_MISSING, likely=False))
    value = jax.tree.map(_narrow, value)
    if counted is None:
        return Encoded(value, _bad(checks.faults, reader.depth), checks.negatives)
    _raise_first_fault(column, reader, checks, counted)
    return Encoded(value, None, checks.negatives)


def _read(
    reader: Reader, x: AnyArray, operands: Sequence[object], mask: AnyArray | None, streaming: bool
) -> tuple[PyTree, Checks]:
    """Apply the reader with positions laid end to end, and give its results their axes back."""
    leading, checks = x.shape[: reader.axes], Checks(reader.name)
    if mask is not None and mask.shape == leading:
        checks.counted = mask.ravel()
    elif mask is not None and mask.ndim <= reader.axes:
        spread = mask.reshape(mask.shape + (1,) * (reader.axes - mask.ndim))
        checks.counted = namespace(mask).broadcast_to(spread, leading).ravel()
    if reader.axes > 1 and is_floating(x) and x.dtype.itemsize < 4:
        x = x.astype(np.float32)  # A CPU would copy half precision to reshape it.
    value = reader.apply(x.reshape(-1, *reader.tail(x.shape)), checks, operands)
    value = with_sort_keys(value, checks, streaming=streaming)
    if reader.axes == 1:
        return value, checks

    def by_row(x: AnyArray) -> AnyArray:
        return x.reshape(*leading, *x.shape[1:])

    checks.faults = [x._replace(entries=by_row(x.entries)) for x in checks.faults]
    value, checks.negatives = jax.tree.map(by_row, (value, checks.negatives))
    return value, checks


def _bad(faults: Sequence[Fault], depth: int) -> AnyArray | None:
    flags = [reduced(fault.entries, depth) for fault in faults]
    return functools.reduce(operator.or_, aligned(flags)) if flags else None


def _raise_first_fault(column: Column, reader: Reader, checks: Checks, counted: np.ndarray) -> None:
    for entries, cause, cure, _ in checks.faults:
        if not entries.any():
            continue
        faulty = np.logical_and(*aligned([reduced(entries, reader.depth), counted]))
        faulty = reduced(faulty, reader.axes)
        if faulty.any():
            row, *position = (int(i) for i in np.unravel_index(faulty.argmax(), faulty.shape))
            place = f"row {row}" + (f" at position {position}" if position else "")
            shown = np.array2string(np.asarray(column.values[row, *position]), threshold=6)
            place = place if cause == MISSING else f"{place} is {shown.removesuffix('.')}"
            raise BadValueError(f"{column.name} has {cause}: {place}", cure)


def _narrow(x: np.ndarray) -> np.ndarray:
    if x.dtype.itemsize <= 4:
        return x
    with np.errstate(over="ignore"):
        return x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)


def keep_rows(mask: Bool[Array, "rows *more"], tree: Tree) -> Tree:
    """Zero the other rows, positions or cells of every array."""
    return jax.tree.map(lambda x: jnp.where(along_rows(mask, x), x, jnp.zeros_like(x)), tree)


@jax.custom_jvp
def _constant_where_masked(x: Array, mask: Array) -> Array:
    """Keeps a masked NaN from the gradient, without the copy that zeroing it would take."""
    return x


@_constant_where_masked.defjvp
def _masked_tangent(
    primals: tuple[Array, Array], tangents: tuple[Array, object]
) -> tuple[Array, Array]:
    return primals[0], keep_rows(primals[1], tangents[0])


def aligned(arrays: Sequence[AnyArray]) -> list[Any]:
    """Arrays that each have a leading part of one shape, ready to broadcast."""
    longest = max(arrays, key=lambda x: x.ndim)
    return [along_rows(x, longest) for x in arrays]


# --------------------------------------------------------------------------------------------------
# A batch, and the clean rows that a program makes of it
# --------------------------------------------------------------------------------------------------


class Rows(NamedTuple):
    """What summaries get, with the rows on every array's first axis. What is masked is zero."""

    values: tuple[PyTree, ...]  # One for each input.
    weights: tuple[Array, ...]  # For each scope: by observation, or else by cell.
    mask: Bool[Array, " rows"]  # Whether anything of the row counts, in any scope.
    operands: Sequence[Sequence[AnyArray]] = ()  # Arrays that do not run along the rows.

    def map(self, function: Callable[[Array], Array]) -> Self:
        """With a function applied to each array that runs along the rows."""
        values, weights, mask = jax.tree.map(function, (self.values, self.weights, self.mask))
        return self._replace(values=values, weights=weights, mask=mask)


class Findings(NamedTuple):
    """What the device found wrong with a batch. On the host, it would have raised."""

    # For each input, False if it had a bad value. It is by column if the input has columns.
    intact: tuple[Array, ...]
    # For each input of binary labels, the least and the greatest label that is not the positive.
    negatives: tuple[tuple[Array, Array] | None, ...]

    def verdict(self, by_scope: Sequence[Sequence[int]]) -> tuple[Array, Array | np.int32]:
        """Whether a metric of these inputs is valid, and its negative label or else `NO_LABEL`."""
        if len(by_scope) > 1:  # Each scope is a problem of its own, with its own negative label.
            verdicts = (self.verdict([inputs]) for inputs in by_scope)
            return _all([valid.all() for valid, _ in verdicts]), np.int32(NO_LABEL)
        (inputs,) = by_scope
        flags = [self.intact[i] for i in inputs]
        label: Array | np.int32 = np.int32(NO_LABEL)
        if ranges := [ends for i in inputs if (ends := self.negatives[i])]:
            leasts, greatests = zip(*ranges, strict=True)
            label = functools.reduce(jnp.maximum, greatests)
            flags.append(functools.reduce(jnp.minimum, leasts) >= label)
        return _all(flags), label


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ResolvedFilter:
    """A `Filter` inside the program, with its masks combined and its weights multiplied."""

    mask: Bool[Array, "rows *more"]
    weights: Float[Array, "rows *positions_and_columns"]  # They are 0 where the mask is False.
    sound: list[Array]  # They are all set, unless the mask or the weights had a bad value.
    axes: int = field(metadata={"static": True})  # As in `Scope`.
    is_masked: bool = field(metadata={"static": True})  # If not, the mask is known to be all True.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Filter:
    """The masks and weights of one scope."""

    masks: tuple[Incoming, ...]  # An observation counts if all of them keep it.
    weights: tuple[Incoming, ...]  # Its weight is their product.
    shape: tuple[int, ...] = field(metadata={"static": True})  # Of the weights of one row.
    axes: int = field(metadata={"static": True})  # As in `Scope`.
    # Whether every row of the call has weight 1 throughout.
    uniform: bool = field(metadata={"static": True})
    # Whether all the rows are copies of one scalar, of which only the first is to count.
    counts_once: bool = field(default=False, metadata={"static": True})

    @property
    def by_cell(self) -> bool:
        return len(self.shape) == self.axes

    def resolve(self, length: int) -> _ResolvedFilter:
        given = [source.resolve(None) for source in self.masks]
        # Behind a barrier, or the compiler would work through constant weights itself, slowly.
        masks = [jnp.asarray(x.value) for x in given] or [
            lax.optimization_barrier(jnp.ones(length, bool))
        ]
        mask = functools.reduce(operator.and_, aligned(masks))
        sound = [~jnp.any(x.bad) for x in given if x.bad is not None]
        counts = mask & (jnp.arange(length) == mask.argmax()) if self.counts_once else mask
        factors = [counts.astype(working_float())]
        for source in self.weights:
            ndim = (source.value if isinstance(source, Encoded) else source.x).ndim
            encoded, bad = _cleaned(source, reduced(mask, ndim), masked=bool(given))
            factors.append(encoded.value)
            sound += [] if bad is None else [~jnp.any(bad)]
        weights = functools.reduce(operator.mul, aligned(factors))
        weights = weights.reshape(weights.shape + (1,) * (1 + len(self.shape) - weights.ndim))
        weights = jnp.broadcast_to(weights, (length, *self.shape))
        return _ResolvedFilter(mask, weights, sound, self.axes, bool(given))


class Masking(NamedTuple):
    """How an input meets its mask.

    A batch holds this and not the `Reader`, so that columns which the host has read in different
    ways still share a program.
    """

    scope: int  # The place of its filter.
    depth: int  # These two are its reader's.
    zeroed_where_masked: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """All the data of a compiled program, as a pytree."""

    inputs: tuple[Incoming, ...]  # One for each `Input` of the plan.
    filters: tuple[Filter, ...]  # One for each scope.
    length: int = field(metadata={"static": True})  # The rows, with any padding.
    maskings: tuple[Masking, ...] = field(metadata={"static": True})  # One for each input.
    operands: Sequence[Sequence[AnyArray]] = ()  # As in `Inputs`.

    @property
    def incoming(self) -> list[Incoming]:
        return [*self.inputs, *(x for f in self.filters for x in (*f.masks, *f.weights))]

    @property
    def is_weighted(self) -> bool:
        return any(x.weights for x in self.filters)

    def rows(self, each: Mapper = each_apart) -> tuple[Rows, Findings]:
        """Finish the deferred reads, and zero what must not count."""
        filters = each(_resolved, [(self.length, x) for x in self.filters])
        pairs = zip(self.inputs, self.maskings, strict=True)
        # Without the scope's number, so that like inputs of different scopes are traced once.
        items = [
            ((x.depth, x.zeroed_where_masked), (source, filters[x.scope])) for source, x in pairs
        ]
        values, intact, negatives = zip(*each(_clean_input, items), strict=True)
        masks = {id(x.mask): x.mask for x in filters}.values()
        present = functools.reduce(operator.or_, map(reduced, masks))
        rows = Rows(values, tuple(x.weights for x in filters), present, self.operands)
        return rows, Findings(intact, negatives)

    def checked_rows(self) -> tuple[Rows, Bool[Array, ""]]:
        """`rows`, and whether they are all valid, for a batch of one scope."""
        rows, findings = self.rows()
        valid, _ = findings.verdict([range(len(self.inputs))])
        return rows, valid


def _resolved(length: int, scope: Filter) -> _ResolvedFilter:
    return scope.resolve(length)


def _clean_input(
    masking: tuple[int, bool], arrays: tuple[Incoming, _ResolvedFilter]
) -> tuple[PyTree, Array, tuple[Array, Array] | None]:
    """An input's values, and its entries of the `Findings`."""
    (depth, zeroed_where_masked), (source, scope) = masking, arrays
    mask = reduced(scope.mask, depth)
    encoded, bad = _cleaned(source, mask, scope.is_masked, zeroed_where_masked)
    intact = [] if bad is None else [~bad.any(axis=tuple(range(min(scope.axes, bad.ndim))))]
    is_intact = _all(scope.sound + intact)
    return encoded.value, is_intact, encoded.negatives and encoded.negatives.range(mask)


def _all(flags: Sequence[Array]) -> Array:
    return functools.reduce(operator.and_, flags) if flags else jnp.array(True)


def _cleaned(
    source: Incoming, mask: Array, masked: bool, zeroed: bool = True
) -> tuple[Encoded, Array | None]:
    """The column with zeros where it is masked or bad, and the bad entries that are not masked."""
    encoded = source.resolve(mask if masked else None)
    kept, bad = mask, None
    if encoded.bad is not None:
        mask, bad = aligned([mask, encoded.bad])
        kept, bad = (mask & ~bad, mask & bad) if masked else (~bad, bad)
    if zeroed and (masked or bad is not None):
        return encoded._replace(value=keep_rows(kept, encoded.value)), bad
    return encoded._replace(value=jax.tree.map(jnp.asarray, encoded.value)), bad


# --------------------------------------------------------------------------------------------------
# What a plan reads, and the batch of one call
# --------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Input:
    """A column, read in some way for some scope."""

    source: Source
    scope: Scope
    reader: Reader
    # Options that may be traced, and never cause a compilation.
    operands: tuple[float | Array, ...] = ()
    levels: int | None = None  # Set if it reads one integer in range(levels) an observation.

    @property
    def identity(self) -> Hashable:
        """Equal for inputs that need be read only once."""
        operands = tuple(id(x) if isinstance(x, jax.Array) else x for x in self.operands)
        return self.source, self.scope, self.reader, operands


@dataclass(frozen=True)
class Inputs:
    """All that a plan reads."""

    each: tuple[Input, ...]  # No two have one identity.
    scopes: tuple[Scope, ...]  # The distinct ones among theirs.
    # The sets of inputs that make up one classification problem, and so must agree on their labels.
    problems: tuple[tuple[int, ...], ...]
    operands: Sequence[Sequence[AnyArray]] = ()  # The arrays in the caller's own functions.

    @cached_property
    def maskings(self) -> tuple[Masking, ...]:
        return tuple(
            Masking(self.scopes.index(x.scope), x.reader.depth, x.reader.zeroed_where_masked)
            for x in self.each
        )

    def batch_of(self, data: CallData, *, by_cell: bool = False) -> Batch:
        """With `by_cell`, scopes that have columns get a weight for each cell in any case."""
        columns = [data.column(x.source) for x in self.each]
        length = common_length(columns)
        read = [self._read_filter(data, scope, by_cell) for scope in self.scopes]
        filters, counted = zip(*read, strict=True)
        inputs = [
            read_column(
                column if length else _one_row(column),
                x.reader,
                counted[masking.scope],
                x.operands,
                streaming=not data.is_complete,
            )
            for x, column, masking in zip(self.each, columns, self.maskings, strict=True)
        ]
        for problem in self.problems if length else ():
            if (mask := counted[self.maskings[problem[0]].scope]) is not None:
                _check_two_classes([(columns[i], inputs[i]) for i in problem], mask)

        all_read = all(isinstance(x, Encoded) for x in inputs)
        if data.is_complete and all_read and all(mask is not None for mask in counted):
            inputs = [Encoded(x.resolve(None).value) for x in inputs]  # No check is left to make.
        return Batch(tuple(inputs), filters, length or 1, self.maskings, self.operands)

    def check_mask_fits(self, data: CallData) -> None:
        """A mask of tokens serves a metric of whole sequences only beside a metric of tokens."""
        if data.mask and data.mask.ndim > 1 and not data.scalars:
            data.fitted(max(self.scopes, key=lambda scope: scope.ndim), data.mask)

    def _read_filter(
        self, data: CallData, scope: Scope, by_cell: bool
    ) -> tuple[Filter, np.ndarray | None]:
        """The filter, and its mask if the host knows it."""
        length, *row_shape = full_shape = data.shape_of(scope)
        masks = [(x, bind(readers.row_mask, ndim=scope.ndim)) for x in data.masks_of(scope)]
        if scope.ignored:
            reader = bind(readers.other_than, labels=scope.ignored, ndim=scope.ndim)
            masks.append((data.column(scope.truth), reader))
        weights = data.weights_of(scope)

        # A row gets a weight for each position, and for each cell only if some factor needs that.
        factors = [*weights, *(x for x, _ in masks)]
        ndim = min(scope.ndim, max((x.ndim for x in factors), default=1))
        weight_axes = scope.ndim if by_cell else max(ndim, scope.axes)
        shape = tuple(row_shape[: weight_axes - 1])
        mask_differs = scope.masks or scope.ignored or not data.shared.same_mask
        once = self._counts_once(data, scope)
        varies_within_rows = ndim > 1 or len(shape) == scope.axes
        varies_between_rows = bool(weights or mask_differs or once)
        uniform = not (varies_within_rows or varies_between_rows)
        empty = Filter((), (), shape, scope.axes, uniform=uniform, counts_once=once)
        if not length:
            return replace(empty, masks=(Encoded(np.zeros(1, bool)),)), np.zeros(1, bool)

        counted: np.ndarray | None = np.ones(length, bool)
        if not (masks or weights):
            return empty, counted
        read = tuple(read_column(x, Reader(reader, x.name), counted) for x, reader in masks)
        if any(isinstance(x, Deferred) for x in read):
            counted = None
        elif read:  # The host joins the masks, so that it can refuse the bad values that count.
            kept = aligned([x.resolve(None).value for x in read])
            counted = functools.reduce(operator.and_, kept)
            read = (Encoded(counted),)

        def read_weights(column: Column) -> Incoming:
            depth = shared_axes(column.shape, full_shape)
            reader = Reader(readers.row_weights, column.name, depth=depth)
            return read_column(column, reader, counted)

        return replace(empty, masks=read, weights=tuple(map(read_weights, weights))), counted

    def _counts_once(self, data: CallData, scope: Scope) -> bool:
        """A scalar with a scalar weight is one observation, however many rows its batch has."""
        if not data.scalars:
            return False
        # Ids only say which slice a row is in.
        inputs = (x for x in self.each if x.scope == scope and x.reader.zeroed_where_masked)
        read = {leaf for x in inputs for leaf in x.source.leaf_sources}
        weighted = bool(scope.weights) and data.scalars.issuperset(scope.weights)
        return read <= data.scalars and (scope.scalar_counts_once or weighted)


def batch_of_columns(
    columns: Sequence[tuple[Column, Callable[..., PyTree]]],
    mask: PerRow | None = None,
    operands: tuple[float | Array, ...] = (),
) -> Batch:
    """A batch outside any plan, of columns with their reading functions, which get `operands`."""
    data = CallData([x for x, _ in columns], [x.name for x, _ in columns], mask=mask)
    sources = data.positional
    inputs = tuple(
        Input(source, Scope(sources[0]), Reader(function, source.name), operands)
        for source, (_, function) in zip(sources, columns, strict=True)
    )
    return Inputs(inputs, (inputs[0].scope,), (tuple(range(len(inputs))),)).batch_of(data)


def _one_row(column: Column) -> Column:
    """One masked row stands for none, since reductions need something to reduce."""
    return Column(column.name, pad_rows(column.values, 1))


def _check_two_classes(problem: Sequence[tuple[Column, Incoming]], counted: np.ndarray) -> None:
    """The truth and the predictions of a binary problem must have one negative label in all."""
    binary = [
        (column, source.negatives.range(counted))
        for column, source in problem
        if isinstance(source, Encoded) and source.negatives is not None
    ]
    if binary and min(least for _, (least, _) in binary) < max(most for _, (_, most) in binary):
        labels = {
            x.name: np.unique(x.values[np.broadcast_to(along_rows(counted, x.values), x.shape)])
            for x, _ in binary
        }
        listing = " and ".join(f"{name} has labels {x[:6].tolist()}" for name, x in labels.items())
        raise BadValueError(
            listing,
            "A binary task has pos_label (1 by default) and one other. Check pos_label. For more "
            "classes choose an average; an accumulator also needs labels or num_classes.",
        )


# --------------------------------------------------------------------------------------------------
# Padding: masked rows added to host data, so that nearby lengths share a compiled program
# --------------------------------------------------------------------------------------------------


Batches = TypeVar("Batches")

_WIDE = 48  # Numbers for each row, past which much padding costs more than it saves.
_FREE_PADDING = 2**20  # So many numbers cost too little to matter.


def padded(batches: Batches, bucket: Callable[[int], int]) -> Batches:
    """Batches of one length, padded alike. Padding JAX arrays would compile for each length."""
    listed, structure = jax.tree.flatten(batches, lambda node: isinstance(node, Batch))
    if any(isinstance(x, Deferred) for batch in listed for x in batch.incoming):
        return batches
    rows = listed[0].length
    width = max(count_numbers(batch.incoming, axis=1) for batch in listed)
    length = (fine_bucket if width > _WIDE else bucket)(rows)
    if (length - rows) * width > max(_FREE_PADDING, rows * width // 4):
        return batches

    def pad(batch: Batch) -> Batch:
        everything = (Encoded(np.ones(rows, bool)),)
        filters = tuple(replace(x, masks=x.masks or everything) for x in batch.filters)
        inputs, filters = jax.tree.map(lambda x: pad_rows(x, length), (batch.inputs, filters))
        return replace(batch, inputs=inputs, filters=filters, length=length)

    return jax.tree.unflatten(structure, map(pad, listed))


def coarse_bucket(length: int) -> int:
    """For a single evaluation, where a compilation costs more than many padded rows."""
    return next((size for size in (512, 4096, 16384) if length <= size), fine_bucket(length))


def fine_bucket(length: int) -> int:
    """For work that passes over the rows many times, where padding costs time and saves programs.

    Up to 2,048 rows it may double the length, up to 16,384 add a quarter, and then an eighth.
    So 1,000 rows become 1,024, and 5,000 become 5,120.
    """
    octave = 1 << (length - 1).bit_length()
    steps = next((n for most, n in ((2048, 1), (4096, 4), (16384, 8)) if length <= most), 16)
    step = max(octave // steps, 64)
    return -(-length // step) * step
