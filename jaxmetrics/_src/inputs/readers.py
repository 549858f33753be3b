"""The protocol for reading one argument: check its values and encode them for a summary.

A reader is a function `(x, checks, *operands, **options)` that works row by row, written once
against the array API. Host data is read on the host, in its own precision, before it is narrowed
for the device. A JAX array is read inside the compiled program.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics._src.core.compiling import HashablePartial
from jaxmetrics._src.core.numerics import along_rows, namespace, working_float
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.inputs.columns import Column, is_floating, is_text
from jaxmetrics._src.inputs.scopes import Observed

MISSING = "a missing value (NaN, None, NA or a masked entry)"
NO_LABEL = np.iinfo(np.int32).min
DROP_MISSING = "Remove such rows, or leave them out with mask=."


class BadValueError(ValueError):
    """Its `args` are the finding and the cure, which a caller with other options replaces."""

    def __str__(self) -> str:
        return ". ".join(self.args)


class Fault(NamedTuple):
    entries: AnyArray
    cause: str
    cure: str


class Negatives(NamedTuple):
    """The labels of a binary argument that are not the positive one. They must all be the same."""

    where: AnyArray
    codes: AnyArray


@dataclass
class Checks:
    """What a reader found wrong. The caller raises it on the host, and makes it NaN elsewhere."""

    name: str
    counted: Any = None  # Which observations count if not all, for a check of them together.
    allows_missing: bool = False
    found_nan: bool = False  # The reader has looked for NaN itself, in a cheaper way.
    faults: list[Fault] = field(default_factory=list)
    negatives: Negatives | None = None

    def reject(self, entries: AnyArray, cause: str, cure: str) -> None:
        self.faults.append(Fault(entries, cause, cure))

    def refuse_text(self, x: AnyArray) -> None:
        if is_text(x):
            raise ValueError(f"{self.name} holds strings, where numbers are needed. Convert it.")

    def numbers(self, x: AnyArray) -> AnyArray:
        """`x` widened for arithmetic."""
        self.refuse_text(x)
        if isinstance(x, np.ndarray):
            return x.astype(np.float64, copy=False)
        return x.astype(working_float())


@dataclass(frozen=True, eq=False)
class InputSpec:
    """A request to read an argument."""

    column: Column
    reader: HashablePartial
    operands: tuple[Any, ...] = ()  # Options that may be traced, and never cause a compilation.
    levels: int | None = None  # Set if it reads one integer in range(levels) an observation.

    @functools.cached_property
    def identity(self) -> Hashable:
        operands = tuple(id(x) if isinstance(x, jax.Array) else x for x in self.operands)
        scope = self.column.scope.identity if isinstance(self.column, Observed) else None
        return self.column.name, scope, self.reader, operands


def apply_reader(checks: Checks, reader: HashablePartial, x: AnyArray, operands: Any) -> Any:
    # Bad values are reported through `checks`, so NumPy need not warn of them as well.
    with np.errstate(all="ignore"):
        value = reader(x, checks, *operands)
        if is_floating(x) and not (checks.allows_missing or checks.found_nan):
            checks.faults.insert(0, Fault(namespace(x).isnan(x), MISSING, DROP_MISSING))
    return value


def reduced(flags: AnyArray, ndim: int = 1) -> Any:
    """Whether any entry is set, along all axes after the first `ndim`."""
    return flags.any(axis=tuple(range(ndim, flags.ndim))) if flags.ndim > ndim else flags


def negative_range(negatives: Sequence[tuple[Negatives, AnyArray]]) -> tuple[Any, Any]:
    """The least and the greatest negative label under each mask. They should not differ."""
    top = np.iinfo(np.int32).max
    least, most = top, NO_LABEL
    for (where, codes), mask in negatives:
        xp = namespace(mask)
        # By arithmetic, since NumPy's `where` stalls on labels that follow no pattern.
        counted = (where & along_rows(mask, where)).astype(np.int32)
        kept, others = codes * counted, 1 - counted
        least = xp.minimum(least, (kept + top * others).min())
        most = xp.maximum(most, (kept + NO_LABEL * others).max())
    return least, most
