"""One column on its way into a program: read on the host at once, or deferred to the device."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from jaxmetrics._src.core.numerics import along_rows, namespace
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import AnyArray, Tree
from jaxmetrics._src.inputs.columns import Column, is_floating, is_text
from jaxmetrics._src.inputs.keys import with_sort_keys
from jaxmetrics._src.inputs.labels import class_tables
from jaxmetrics._src.inputs.readers import (
    DROP_MISSING,
    MISSING,
    BadValueError,
    Checks,
    Fault,
    Negatives,
    Reader,
    reduced,
)


class Reading(NamedTuple):
    """A reader's result in the argument's own leading axes, with the checks still to settle."""

    value: PyTree
    bad: AnyArray | None = None
    negatives: Negatives | None = None

    def resolve(self, mask: Array | None) -> "Reading":
        return self


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Deferred:
    """A JAX array that is still to be read."""

    x: AnyArray
    operands: tuple[float | AnyArray, ...]
    reader: Reader = field(metadata={"static": True})
    streaming: bool = field(metadata={"static": True})

    def resolve(self, mask: Array | None) -> Reading:
        x = jnp.asarray(self.x)
        x = _constant_where_masked(x, mask) if mask is not None and is_floating(x) else x
        value, checks = _read(self.reader, x, self.operands, mask, self.streaming)
        return Reading(value, _bad(checks.faults, self.reader.depth), checks.negatives)


Incoming: TypeAlias = Reading | Deferred


def read_column(
    column: Column,
    reader: Reader,
    counted: np.ndarray | None,
    operands: tuple[float | Array, ...] = (),
    *,
    streaming: bool = False,
) -> Incoming:
    """`counted` is the column's mask, or None if only the device knows that.

    With `streaming`, what is read stays comparable with other batches.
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
        checks.faults.insert(0, Fault(column.missing, MISSING, DROP_MISSING))
    value = jax.tree.map(_narrow, value)
    if counted is None:
        return Reading(value, _bad(checks.faults, reader.depth), checks.negatives)
    _raise_first_fault(column, reader, checks, counted)
    return Reading(value, None, checks.negatives)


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
    tail = () if reader.squeezed else x.shape[reader.axes :]
    value = reader.apply(x.reshape(-1, *tail), checks, operands)
    value = with_sort_keys(value, checks, streaming=streaming)
    if reader.axes == 1:
        return value, checks

    def by_row(x: AnyArray) -> AnyArray:
        return x.reshape(*leading, *x.shape[1:])

    checks.faults = [x._replace(entries=by_row(x.entries)) for x in checks.faults]
    value, checks.negatives = jax.tree.map(by_row, (value, checks.negatives))
    return value, checks


def _bad(faults: Sequence[Fault], depth: int) -> AnyArray | None:
    found = [reduced(fault.entries, depth) for fault in faults]
    return functools.reduce(operator.or_, aligned(found)) if found else None


def _raise_first_fault(column: Column, reader: Reader, checks: Checks, counted: np.ndarray) -> None:
    for entries, cause, cure in checks.faults:
        if not entries.any():
            continue
        found = np.logical_and(*aligned([reduced(entries, reader.depth), counted]))
        found = reduced(found, reader.axes)
        if found.any():
            row, *position = (int(i) for i in np.unravel_index(found.argmax(), found.shape))
            place = f"row {row}" + (f" at position {position}" if position else "")
            shown = np.array2string(np.asarray(column.values[row, *position]), threshold=6)
            place = place if cause == MISSING else f"{place} is {shown}"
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
