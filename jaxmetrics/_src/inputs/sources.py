"""One argument on its way into a program: read on the host at once, or deferred to the device."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxmetrics._src.core.compiling import HashablePartial
from jaxmetrics._src.core.numerics import along_rows, namespace
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.inputs.columns import is_floating, is_text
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
    reduced,
)
from jaxmetrics._src.inputs.scopes import Observed, Scope


class Reading(NamedTuple):
    """A reader's result in the argument's own leading axes, with the checks still to settle."""

    value: Any
    bad: AnyArray | None = None
    negatives: Negatives | None = None

    def resolve(self, mask: Array | None) -> "Reading":
        return self


@dataclass(frozen=True)
class Request:
    """The static part of an `InputSpec`, in the terms of `Observed`."""

    name: str
    reader: HashablePartial
    axes: int
    tail: tuple[int, ...]
    depth: int
    streaming: bool

    def read(self, x: AnyArray, operands: Any, mask: AnyArray | None) -> tuple[Any, Checks]:
        leading = x.shape[: self.axes]
        checks = Checks(self.name)
        if mask is not None and mask.ndim <= self.axes:
            spread = mask.reshape(mask.shape + (1,) * (self.axes - mask.ndim))
            checks.counted = namespace(mask).broadcast_to(spread, leading).ravel()
        if self.axes > 1 and is_floating(x) and x.dtype.itemsize < 4:
            x = x.astype(np.float32)  # A CPU would copy half precision to reshape it.
        value = apply_reader(checks, self.reader, x.reshape(-1, *self.tail), operands)
        value = with_sort_keys(value, checks, streaming=self.streaming)
        if self.axes == 1:
            return value, checks

        def by_row(x: AnyArray) -> AnyArray:
            return x.reshape(*leading, *x.shape[1:])

        checks.faults = [x._replace(entries=by_row(x.entries)) for x in checks.faults]
        value, checks.negatives = jax.tree.map(by_row, (value, checks.negatives))
        return value, checks

    def bad(self, faults: Sequence[Fault]) -> AnyArray | None:
        found = [reduced(fault.entries, self.depth) for fault in faults]
        return functools.reduce(operator.or_, aligned(found)) if found else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Deferred:
    """A JAX array that is still to be read."""

    x: AnyArray
    operands: tuple[Any, ...]
    request: Request = field(metadata={"static": True})

    def resolve(self, mask: Array | None) -> Reading:
        x = jnp.asarray(self.x)
        x = _constant_where_masked(x, mask) if mask is not None and is_floating(x) else x
        value, checks = self.request.read(x, self.operands, mask)
        return Reading(value, self.request.bad(checks.faults), checks.negatives)


Source: TypeAlias = Reading | Deferred


def keep_rows(mask: Bool[Array, "rows *more"], tree: Any) -> Any:
    """Zero the other rows, positions or cells of every array."""
    return jax.tree.map(lambda x: jnp.where(along_rows(mask, x), x, jnp.zeros_like(x)), tree)


@jax.custom_jvp
def _constant_where_masked(x: Array, mask: Array) -> Array:
    """Keeps a masked NaN from the gradient, without the copy that zeroing it would take."""
    return x


@_constant_where_masked.defjvp
def _masked_tangent(
    primals: tuple[Array, Array], tangents: tuple[Array, Any]
) -> tuple[Array, Array]:
    return primals[0], keep_rows(primals[1], tangents[0])


def aligned(arrays: Sequence[Any]) -> list[Any]:
    """Arrays that each have a leading part of one shape, ready to broadcast."""
    longest = max(arrays, key=lambda x: x.ndim)
    return [along_rows(x, longest) for x in arrays]


def read_source(spec: InputSpec, counted: np.ndarray | None, streaming: bool = False) -> Source:
    """Read one argument. `counted` is its scope's mask, or None if only the device knows that."""
    column, operands = spec.column, spec.operands
    if not isinstance(column, Observed):
        column = Observed.by_row(column, Scope(column))
    request = Request(column.name, spec.reader, column.axes, column.tail, column.depth, streaming)
    if not column.on_host:
        return Deferred(column.values, operands, request)
    if any(isinstance(operand, jax.Array) for operand in operands):
        # The host can check the values, but only the device can meet them with the operand.
        read_source(replace(spec, operands=tuple(0.0 for _ in operands)), counted)
        return Deferred(column.with_nan().values, operands, request)
    counted = None if counted is None else reduced(counted, column.depth)
    value, checks = request.read(column.values, operands, counted)
    if column.missing is not None and not (checks.allows_missing and not is_text(column.values)):
        checks.faults.insert(0, Fault(column.missing, MISSING, DROP_MISSING))
    with np.errstate(over="ignore"):
        value = jax.tree.map(_narrow, value)
    if counted is None:
        return Reading(value, request.bad(checks.faults), checks.negatives)
    _raise_first_fault(column, checks, counted)
    return Reading(value, None, checks.negatives)


def _raise_first_fault(column: Observed, checks: Checks, counted: np.ndarray) -> None:
    for entries, cause, cure in checks.faults:
        if not entries.any():
            continue
        found = np.logical_and(*aligned([reduced(entries, column.depth), counted]))
        found = reduced(found, column.scope.axes)
        if found.any():
            row, *position = (int(i) for i in np.unravel_index(found.argmax(), found.shape))
            place = f"row {row}" + (f" at position {position}" if position else "")
            shown = np.array2string(np.asarray(column.values[row, *position]), threshold=6)
            place = place if cause == MISSING else f"{place} is {shown}"
            raise BadValueError(f"{column.name} has {cause}: {place}", cure)


def _narrow(x: np.ndarray) -> np.ndarray:
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
