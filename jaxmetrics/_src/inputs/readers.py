"""The protocol for reading one argument: check its values and encode them for a summary.

A reader is a function `(x, checks, *operands, **options)` that works row by row, written once
against the array API. Host data is read on the host, in its own precision, before it is narrowed
for the device. A JAX array is read inside the compiled program.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from jaxmetrics._src.core.numerics import along_rows, namespace, working_float
from jaxmetrics._src.core.types import AnyArray, HasDtype
from jaxmetrics._src.inputs.columns import is_floating, is_text

MISSING = "a missing value (NaN, None, NA or a masked entry)"
NO_LABEL, _TOP_LABEL = -(2**31), 2**31 - 1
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

    def range(self, mask: AnyArray) -> tuple[Any, Any]:
        """The least and the greatest of them under a mask. With none, the least is the greater."""
        if isinstance(mask, np.ndarray) and not (self.where & self.codes.astype(bool)).any():
            # The usual case on the host: all of them are 0.
            return (
                (0, 0)
                if (self.where & along_rows(mask, self.where)).any()
                else (_TOP_LABEL, NO_LABEL)
            )
        # By arithmetic, since NumPy's `where` stalls on labels that follow no pattern.
        counted = (self.where & along_rows(mask, self.where)).astype(np.int32)
        kept, others = self.codes * counted, 1 - counted
        return (kept + _TOP_LABEL * others).min(), (kept + NO_LABEL * others).max()


@dataclass
class Checks:
    """What a reader found wrong. The caller raises it on the host, and makes it NaN elsewhere."""

    name: str
    # Which observations count if not all, for a check of them together.
    counted: AnyArray | None = None
    allows_missing: bool = False
    found_nan: bool = False  # The reader has looked for NaN itself, in a cheaper way.
    faults: list[Fault] = field(default_factory=list)
    negatives: Negatives | None = None

    def reject(self, entries: AnyArray, cause: str, cure: str) -> None:
        self.faults.append(Fault(entries, cause, cure))

    def refuse_text(self, x: HasDtype) -> None:
        if is_text(x):
            raise ValueError(f"{self.name} holds strings, where numbers are needed. Convert it.")

    def numbers(self, x: AnyArray) -> AnyArray:
        """`x` widened for arithmetic."""
        self.refuse_text(x)
        if isinstance(x, np.ndarray):
            return x.astype(np.float64, copy=False)
        return x.astype(working_float())


@dataclass(frozen=True)
class Reader:
    """A reading function, and the shape in which it is given its column."""

    function: Callable[..., PyTree]
    name: str = field(compare=False)  # Only errors use it, so it makes no other program.
    axes: int = 1  # How many leading axes are laid end to end.
    depth: int = 1  # How many leading axes the column shares with its masks.
    squeezed: bool = False  # A last axis of length 1 is dropped.
    missing_as_nan: bool = False
    # Ids keep their values where they are masked, so that every metric numbers them alike.
    zeroed_where_masked: bool = True

    def apply(self, x: AnyArray, checks: Checks, operands: Sequence[object]) -> PyTree:
        """To `x` of shape `(observations, *tail)`."""
        # Bad values are reported through `checks`, so NumPy need not warn of them as well.
        with np.errstate(all="ignore"):
            value = self.function(x, checks, *operands)
            if is_floating(x) and not (checks.allows_missing or checks.found_nan):
                checks.faults.insert(0, Fault(namespace(x).isnan(x), MISSING, DROP_MISSING))
        return value


def reduced(flags: AnyArray, ndim: int = 1) -> Any:
    """Whether any entry is set, along all axes after the first `ndim`."""
    return flags.any(axis=tuple(range(ndim, flags.ndim))) if flags.ndim > ndim else flags


def shared_axes(shape: Sequence[int], other: Sequence[int]) -> int:
    """How many leading axes two shapes have in common. That of the rows always counts."""
    same = map(operator.eq, shape[1:], other[1:])
    return 1 + len(list(itertools.takewhile(bool, same)))
