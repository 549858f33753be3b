"""The largest sizes supported, the checks of options, and warnings.

Each check raises a `ValueError` that names the option, and what to pass instead.
"""

import math
import numbers
import os
import sys
import warnings
from collections.abc import Collection
from pathlib import Path

import jax
import numpy as np

# Row positions and counts are int32, with room left for padding.
MAX_ROWS = 2**30
MAX_CLASSES = 2**20
MAX_RESAMPLES = 10**7
# Numbers in any one table that the package allocates beyond the size of its input: a confusion
# matrix, the replicates of a call, the state of an accumulator.
MAX_NUMBERS = 2**28


def check_count(name: str, value: object, *, least: int = 1, most: int) -> int:
    """Return `value` as an `int`, if it is a whole number in range."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if whole and least <= (count := int(value)) <= most:  # type: ignore[call-overload]
        return count
    raise ValueError(f"{name} must be an integer from {least} to {most:,}, got {value!r}.")


def check_level(name: str, value: object) -> float:
    """Return a confidence level as a `float`."""
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise ValueError(
            f"{name} must be a number strictly between 0 and 1, got {value!r}. "
            f"For a 95% interval pass {name}=0.95."
        )
    return float(value)


def check_fraction(name: str, value: object) -> float:
    """Return a share above 0 and at most 1 as a `float`."""
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) and 0 < float(value) <= 1):
        raise ValueError(
            f"{name} must be a number above 0 and at most 1, and static under jit; got {value!r}. "
            f"For 5% pass {name}=0.05."
        )
    return float(value)


def check_number(name: str, value: object, *, finite: bool = False) -> float | jax.Array:
    """Return one number as a `float`, or as it is if it is a JAX scalar, which may be traced."""
    if isinstance(value, jax.Array) and value.ndim == 0:
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, numbers.Real) and not (
        math.isnan(value) or (finite and math.isinf(value))
    ):
        return float(value)
    raise ValueError(
        f"{name} must be one {'finite ' if finite else ''}number, got {value!r}. "
        "For several, use jax.vmap or a loop."
    )


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if not (isinstance(value, str | None) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_fits(what: str, size: int, cure: str) -> None:
    """Refuse a table of `size` numbers, if that is too many to allocate."""
    if size > MAX_NUMBERS:
        raise ValueError(
            f"{what} would hold {size:,} numbers; the limit is {MAX_NUMBERS:,}. {cure}"
        )


def count_numbers(tree: object, axis: int = 0) -> int:
    """How many numbers its arrays hold, counting from that axis on."""
    return sum(math.prod(x.shape[axis:]) for x in jax.tree.leaves(tree))


_PACKAGE = str(Path(__file__).parents[2]) + os.sep


def warn(message: str) -> None:
    """Warn at the caller's line: the innermost one outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
