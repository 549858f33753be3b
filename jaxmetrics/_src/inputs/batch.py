"""The door: from a call's arguments to clean rows inside a compiled program.

`read_batch` runs outside the program. It reads and checks host data at once, and defers JAX
arrays. `Batch.rows` runs inside, finishes the deferred reads and zeroes what must not count.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmetrics._src.compiling import Bound, bind
from jaxmetrics._src.inputs import values
from jaxmetrics._src.inputs.columns import Column, as_column, namespace
from jaxmetrics._src.inputs.readers import (
    DROP_MISSING,
    MISSING,
    BadValueError,
    Checks,
    Fault,
    Negatives,
    Read,
    along_rows,
    apply_reader,
    by_row,
    negatives_differ,
)
from jaxmetrics._src.numerics import working_float
from jaxmetrics._src.types import AnyArray, PerRow


class Reading(NamedTuple):
    """A reader's result, with the checks that the host could not settle."""

    value: Any
    bad: AnyArray | None = None
    negatives: Negatives | None = None

    def resolve(self, mask: Array | None) -> "Reading":
        return self


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Deferred:
    """A JAX array that is still to be read."""

    x: AnyArray
    operands: tuple[Any, ...]
    name: str = field(metadata={"static": True})
    reader: Bound = field(metadata={"static": True})

    def resolve(self, mask: Array | None) -> Reading:
        # Zeroed before the reader sees it, or a masked NaN would reach the gradient.
        x = jnp.asarray(self.x) if mask is None else keep_rows(mask, self.x)
        value, checks = apply_reader(self.name, self.reader, x, self.operands)
        return Reading(value, _bad_rows(checks.faults), checks.negatives)


class Rows(NamedTuple):
    """What a kernel sees. Masked rows and bad values are zeros."""

    values: tuple[Any, ...]  # One for each read.
    weights: Float[Array, " rows"]  # Zero where masked.
    mask: Bool[Array, " rows"]
    valid: Bool[Array, " metrics"]  # False for a metric that met a bad value.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    inputs: tuple[Reading | Deferred, ...]
    weights: Reading | Deferred | None
    mask: Reading | Deferred | None
    length: int = field(metadata={"static": True})
    # For each metric, the inputs that it reads.
    needs: tuple[tuple[int, ...], ...] = field(metadata={"static": True})

    def rows(self) -> Rows:
        given = None if self.mask is None else self.mask.resolve(None)
        # Behind a barrier, or the compiler would work through constant weights itself, slowly.
        everything = lax.optimization_barrier(jnp.ones(self.length, bool))
        mask = everything if given is None else jnp.asarray(given.value)

        def clean(source: Reading | Deferred) -> tuple[Any, Array, Negatives | None]:
            value, bad, negatives = source.resolve(None if given is None else mask)
            bad = jnp.zeros_like(mask) if bad is None else bad
            return keep_rows(mask & ~bad, value), ~jnp.any(mask & bad), negatives

        weights, shared = mask.astype(working_float()), jnp.array(True)
        if self.weights is not None:
            weights, shared, _ = clean(self.weights)
        if given is not None and given.bad is not None:
            shared &= ~jnp.any(given.bad)
        cleaned = [clean(source) for source in self.inputs]

        def is_valid(need: tuple[int, ...]) -> Array:
            negatives = [found for i in need if (found := cleaned[i][2]) is not None]
            sound = functools.reduce(operator.and_, (cleaned[i][1] for i in need), shared)
            return sound & jnp.logical_not(negatives_differ(negatives, mask))

        valid = jnp.array([is_valid(need) for need in self.needs], bool)
        return Rows(tuple(value for value, _, _ in cleaned), weights, mask, valid)


def keep_rows(mask: Bool[Array, " rows"], tree: Any) -> Any:
    """Zero the other rows of every array."""
    return jax.tree.map(lambda x: jnp.where(along_rows(mask, x), x, jnp.zeros_like(x)), tree)


def per_row_column(name: str, data: PerRow | None) -> Column | None:
    if data is None:
        return None
    column = as_column(name, data).squeezed()
    if column.values.ndim != 1:
        raise ValueError(f"{name} has shape {column.values.shape}. Pass one value per row.")
    return column


def read_batch(
    reads: Sequence[Read],
    needs: tuple[tuple[int, ...], ...],
    data: Sequence[Column],
    sample_weight: PerRow | None,
    mask: PerRow | None,
    padded_length: Callable[[int], int] | None = None,
) -> Batch:
    """Read a call's arguments. Host data is padded, so that nearby lengths share a program."""
    weight_column = per_row_column("sample_weight", sample_weight)
    mask_column = per_row_column("mask", mask)
    columns = [column for column in (*data, weight_column, mask_column) if column is not None]
    length = _common_length(columns)
    if length == 0:  # One masked row stands for none, since reductions need something to reduce.
        stand_ins = [replace(column, values=_pad(column.values, 1)) for column in data]
        return read_batch(reads, needs, stand_ins, None, np.zeros(1, bool), padded_length)

    counted: np.ndarray | None = np.ones(length, bool)
    given_mask = None
    if mask_column is not None:
        given_mask = _read(mask_column, bind(values.row_mask), (), counted)
        counted = given_mask.value if isinstance(given_mask, Reading) else None
    inputs = [_read(data[read.argument], read.reader, read.operands, counted) for read in reads]
    weights = None
    if weight_column is not None:
        weights = _read(weight_column, bind(values.row_weights), (), counted)
    if counted is not None:
        for need in dict.fromkeys(needs):
            _check_two_classes([(data[reads[i].argument], inputs[i]) for i in need], counted)

    sources = (tuple(inputs), weights)
    on_host = all(isinstance(source, Reading | None) for source in (*inputs, weights, given_mask))
    if on_host and padded_length is not None:
        length = padded_length(length)
        settled = tuple(Reading(source.value) for source in inputs if isinstance(source, Reading))
        padded = jax.tree.map(lambda x: _pad(x, length), (settled, weights, Reading(counted)))
        sources, given_mask = padded[:2], padded[2]
    return Batch(*sources, given_mask, length, needs)


def coarse_bucket(length: int) -> int:
    """For a single evaluation, where a compilation costs more than many padded rows."""
    return next((size for size in (512, 4096, 16384) if length <= size), fine_bucket(length))


def fine_bucket(length: int) -> int:
    """For work that passes over the rows many times: past 4,096, at most an eighth is padding."""
    octave = 1 << (length - 1).bit_length()
    step = max(octave // (16 if length > 4096 else 4), 64)
    return -(-length // step) * step


def _common_length(columns: Sequence[Column]) -> int:
    first = columns[0]
    for column in columns:
        if len(column.values) != len(first.values):
            raise ValueError(
                f"{column.name} has {len(column.values)} rows, but {first.name} has "
                f"{len(first.values)}. Every argument needs one entry per row."
            )
    return len(first.values)


def _read(
    column: Column, reader: Bound, operands: tuple[Any, ...], counted: np.ndarray | None
) -> Reading | Deferred:
    """Read one argument. `counted` is the mask, or None if only the device knows it."""
    if not column.on_host:
        return Deferred(column.values, operands, column.name, reader)
    if any(isinstance(operand, jax.Array) for operand in operands):
        # The host can check the values, but only the device can meet them with the operand.
        _read(column, reader, tuple(0.0 for _ in operands), counted)
        absent = False if column.missing is None else column.missing
        return Deferred(np.where(absent, np.nan, column.values), operands, column.name, reader)
    value, checks = apply_reader(column.name, reader, column.values, operands)
    if column.missing is not None:
        checks.faults.insert(0, Fault(column.missing, MISSING, DROP_MISSING))
    with np.errstate(over="ignore"):
        value = jax.tree.map(_narrow, value)
    if counted is None:
        return Reading(value, _bad_rows(checks.faults), checks.negatives)
    _raise_first_fault(column, checks, counted)
    return Reading(value, None, checks.negatives)


def _raise_first_fault(column: Column, checks: Checks, counted: np.ndarray) -> None:
    for entries, cause, cure in checks.faults:
        if entries.any() and (rows := by_row(entries) & counted).any():
            row = int(rows.argmax())
            shown = np.array2string(np.asarray(column.values[row]), threshold=6)
            place = f"row {row}" if cause == MISSING else f"row {row} is {shown}"
            raise BadValueError(f"{column.name} has {cause}: {place}", cure)


def _check_two_classes(
    sources: Sequence[tuple[Column, Reading | Deferred]], counted: np.ndarray
) -> None:
    binary = [
        (column, source.negatives)
        for column, source in sources
        if isinstance(source, Reading) and source.negatives is not None
    ]
    if negatives_differ([negatives for _, negatives in binary], counted):
        found = {column.name: np.unique(column.values[counted]) for column, _ in binary}
        listing = " and ".join(f"{name} has labels {x[:6].tolist()}" for name, x in found.items())
        raise BadValueError(
            listing,
            "A binary task has pos_label (1 by default) and one other. Check pos_label, or number "
            "the classes from 0 and pass num_classes.",
        )


def _bad_rows(faults: Sequence[Fault]) -> AnyArray | None:
    rows = [by_row(fault.entries) for fault in faults]
    return functools.reduce(operator.or_, rows) if rows else None


def _narrow(x: np.ndarray) -> np.ndarray:
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)


def _pad(x: AnyArray, length: int) -> AnyArray:
    xp = namespace(x)
    return xp.concatenate([x, xp.zeros((length - len(x), *x.shape[1:]), x.dtype)])
