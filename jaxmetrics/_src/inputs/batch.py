"""The door: from a call's arguments to clean rows inside a compiled program.

`read_batch` runs outside the program. It reads and checks host data at once, and defers JAX
arrays. `Batch.rows` runs inside, finishes the deferred reads and zeroes what must not count.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmetrics._src.core.compiling import HashablePartial, bind
from jaxmetrics._src.core.limits import cells
from jaxmetrics._src.core.numerics import along_rows, pad_rows, working_float
from jaxmetrics._src.core.types import AnyArray, PerRow
from jaxmetrics._src.inputs import values
from jaxmetrics._src.inputs.columns import Column, per_row_column
from jaxmetrics._src.inputs.keys import with_sort_keys
from jaxmetrics._src.inputs.readers import (
    DROP_MISSING,
    MISSING,
    BadValueError,
    Checks,
    Fault,
    InputSpec,
    Negatives,
    apply_reader,
    by_row,
    negative_range,
)

Batches = TypeVar("Batches")

_WIDE = 48  # Numbers for each row, past which much padding costs more than it saves.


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
    reader: HashablePartial = field(metadata={"static": True})
    streaming: bool = field(metadata={"static": True})

    def resolve(self, mask: Array | None) -> Reading:
        # Zeroed before the reader sees it, or a masked NaN would reach the gradient.
        x = jnp.asarray(self.x) if mask is None else keep_rows(mask, self.x)
        value, checks = apply_reader(self.name, self.reader, x, self.operands)
        value = with_sort_keys(value, checks, streaming=self.streaming)
        return Reading(value, _bad_rows(checks.faults), checks.negatives)


class Rows(NamedTuple):
    """What a kernel sees. Masked rows and bad values are zeros."""

    values: tuple[Any, ...]  # One for each input.
    weights: Float[Array, " rows"]  # Zero where masked.
    mask: Bool[Array, " rows"]
    valid: Any = None  # For each metric, False if it met a bad value.
    negative_label: Any = None  # For each metric, that of its binary task, or else `NO_LABEL`.
    operands: Any = ()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    inputs: tuple[Reading | Deferred, ...]
    weights: Reading | Deferred | None
    mask: Reading | Deferred | None
    length: int = field(metadata={"static": True})
    # For each metric, the inputs that it reads.
    needs: tuple[tuple[int, ...], ...] = field(metadata={"static": True})
    operands: Any = ()  # Arrays that do not run along the rows.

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

        def verdict(need: tuple[int, ...]) -> tuple[Array, Array]:
            least, most = negative_range([x for i in need if (x := cleaned[i][2])], mask)
            sound = functools.reduce(operator.and_, (cleaned[i][1] for i in need), shared)
            return sound & (least >= most), jnp.int32(most)

        valid, negative = map(jnp.array, zip(*map(verdict, self.needs), strict=True))
        return Rows(tuple(x for x, _, _ in cleaned), weights, mask, valid, negative, self.operands)


def keep_rows(mask: Bool[Array, " rows"], tree: Any) -> Any:
    """Zero the other rows of every array."""
    return jax.tree.map(lambda x: jnp.where(along_rows(mask, x), x, jnp.zeros_like(x)), tree)


def read_batch(
    specs: Sequence[InputSpec],
    needs: tuple[tuple[int, ...], ...],
    sample_weight: PerRow | None = None,
    mask: PerRow | None = None,
    *,
    streaming: bool = False,
) -> Batch:
    """Read a call's arguments. With `streaming`, they stay comparable with other batches."""
    weight_column = per_row_column("sample_weight", sample_weight)
    mask_column = per_row_column("mask", mask)
    columns = [spec.column for spec in specs] + [x for x in (weight_column, mask_column) if x]
    length = common_length(columns)
    if length == 0:  # One masked row stands for none, since reductions need something to reduce.
        specs = [
            replace(s, column=Column(s.column.name, pad_rows(s.column.values, 1))) for s in specs
        ]
        return read_batch(specs, needs, None, np.zeros(1, bool), streaming=streaming)

    counted: np.ndarray | None = np.ones(length, bool)
    given_mask = weights = None
    if mask_column is not None:
        given_mask = _read(InputSpec(mask_column, bind(values.row_mask)), counted)
        counted = given_mask.value if isinstance(given_mask, Reading) else None
    inputs = [_read(spec, counted, streaming) for spec in specs]
    if weight_column is not None:
        weights = _read(InputSpec(weight_column, bind(values.row_weights)), counted)
    if counted is not None:
        for need in dict.fromkeys(needs):
            _check_two_classes([(specs[i].column, inputs[i]) for i in need], counted)

    if not streaming and all(isinstance(x, Reading) for x in inputs) and counted is not None:
        inputs = [Reading(x.resolve(None).value) for x in inputs]  # Their labels are compared.
    return Batch(tuple(inputs), weights, given_mask, length, needs)


def padded(batches: Batches, bucket: Callable[[int], int]) -> Batches:
    """Batches of one length with masked rows added, so that nearby lengths share a program.

    Only host data is padded, since padding a JAX array would itself compile for each length.
    """
    found, structure = jax.tree.flatten(batches, lambda node: isinstance(node, Batch))
    if any(isinstance(x, Deferred) for b in found for x in (*b.inputs, b.weights, b.mask)):
        return batches
    wide = any(cells(b) > _WIDE * b.length for b in found)
    length = (fine_bucket if wide else bucket)(found[0].length)

    def pad(batch: Batch) -> Batch:
        mask = batch.mask or Reading(np.ones(batch.length, bool))
        return jax.tree.map(lambda x: pad_rows(x, length), replace(batch, mask=mask, length=length))

    return jax.tree.unflatten(structure, map(pad, found))


def coarse_bucket(length: int) -> int:
    """For a single evaluation, where a compilation costs more than many padded rows."""
    return next((size for size in (512, 4096, 16384) if length <= size), fine_bucket(length))


def fine_bucket(length: int) -> int:
    """For work that passes over the rows many times: past 4,096, at most an eighth is padding."""
    octave = 1 << (length - 1).bit_length()
    step = max(octave // (16 if length > 4096 else 4), 64)
    return -(-length // step) * step


def common_length(columns: Sequence[Column]) -> int:
    first = columns[0]
    for column in columns:
        if len(column.values) != len(first.values):
            raise ValueError(
                f"{column.name} has {len(column.values)} rows, but {first.name} has "
                f"{len(first.values)}. Every argument needs one entry per row."
            )
    return len(first.values)


def _read(
    spec: InputSpec, counted: np.ndarray | None, streaming: bool = False
) -> Reading | Deferred:
    """Read one argument. `counted` is the mask, or None if only the device knows it."""
    column, reader, operands = spec.column, spec.reader, spec.operands
    if not column.on_host:
        return Deferred(column.values, operands, column.name, reader, streaming)
    if any(isinstance(operand, jax.Array) for operand in operands):
        # The host can check the values, but only the device can meet them with the operand.
        _read(replace(spec, operands=tuple(0.0 for _ in operands)), counted)
        x = np.where(False if column.missing is None else column.missing, np.nan, column.values)
        return Deferred(x, operands, column.name, reader, streaming)
    value, checks = apply_reader(column.name, reader, column.values, operands)
    value = with_sort_keys(value, checks, streaming=streaming)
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
    least, most = negative_range([negatives for _, negatives in binary], counted)
    if least < most:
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
