"""Readers of real values, weights and masks."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmetrics._src.core.numerics import (
    Digits,
    DoubleFloat,
    namespace,
    smallest_safe,
    working_float,
)
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.inputs.readers import Checks

_RESCALE = "Rescale it, or enable JAX's x64 mode."


def real_values(x: AnyArray, checks: Checks) -> DoubleFloat:
    """Finite values as `(rows, columns)`, in twice the working precision."""
    return all_digits(x, checks).pair


def all_digits(x: AnyArray, checks: Checks, *, scale_free: bool = False) -> Digits:
    """Finite values as `(rows, columns)`, exactly."""
    xp, dtype = namespace(x), working_float()
    wide = checks.numbers(x)
    checks.reject(xp.isinf(wide), "an infinite value", "Remove such rows, or mask them.")
    high: Any = wide.astype(dtype)
    if x.dtype.kind in "iu" and x.dtype.itemsize >= 4:
        # Both parts of the integer convert exactly, which the whole may not.
        small = x & 0xFFF
        low = ((x - small).astype(wide.dtype) - high) + small.astype(wide.dtype)
    else:
        low = wide - high if xp is np else jnp.zeros_like(high)
    if xp is np:
        checks.reject(np.isinf(high), f"a value too large for {dtype}", _RESCALE)
    if scale_free:
        _reject_underflow(x, checks)
    rest = low - low.astype(dtype) if xp is np else jnp.zeros_like(high)
    high, low, rest = (part.astype(dtype).reshape(len(x), -1) for part in (high, low, rest))
    return Digits(DoubleFloat(high, low), rest)


def _reject_underflow(x: AnyArray, checks: Checks) -> None:
    """Refuse a column so small that flushing to zero would change a result that has no unit."""
    if isinstance(x, np.ndarray):
        size = np.abs(x.astype(np.float64, copy=False))
        tiny = (np.fmax.reduce(size, axis=0) < smallest_safe()) & (size > 0)
        checks.reject(tiny, f"only values too small for {working_float()}", _RESCALE)


def row_weights(x: AnyArray, checks: Checks) -> AnyArray:
    wide = checks.numbers(x)
    weights = wide.astype(working_float())
    checks.reject(wide < 0, "a negative weight", "Weights must be 0 or more.")
    # So that no total of weights, nor a small multiple of one, is infinite.
    largest = float(np.finfo(weights.dtype).max) / (8 * len(x))
    checks.reject(wide > largest, "a weight that is infinite or too large to add up", _RESCALE)
    _reject_underflow(x, checks)
    return weights


def row_mask(x: AnyArray, checks: Checks) -> AnyArray:
    if x.dtype == bool:
        return x
    x = checks.numbers(x)
    cure = "A mask is True for the rows that count; pass weights as sample_weight."
    checks.reject((x != 0) & (x != 1), "a value other than 0 or 1", cure)
    return x != 0
