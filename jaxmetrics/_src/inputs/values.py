"""Readers of real values, weights and masks."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics._src.core.limits import warn
from jaxmetrics._src.core.numerics import (
    Digits,
    DoubleFloat,
    namespace,
    smallest_safe,
    working_float,
)
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.inputs.columns import is_floating
from jaxmetrics._src.inputs.labels import equals
from jaxmetrics._src.inputs.readers import Checks, reduced

_RESCALE = "Rescale it, or enable JAX's x64 mode."
_SAMPLE = 2048


def real_values(x: AnyArray, checks: Checks) -> DoubleFloat:
    """Finite values as `(rows, columns)`, in twice the working precision."""
    return all_digits(x, checks).pair


def all_digits(x: AnyArray, checks: Checks, *, scale_free: bool = False) -> Digits:
    """Finite values as `(rows, columns)`, exactly."""
    xp, dtype = namespace(x), working_float()
    fits = is_floating(x) and x.dtype.itemsize <= dtype.itemsize
    wide = x.astype(dtype) if fits else checks.numbers(x)
    checks.reject(xp.isinf(wide), "an infinite value", "Remove such rows, or mask them.")
    high: Any = wide.astype(dtype, copy=False)
    zeros: Any = xp.zeros_like(high) if xp is jnp else np.zeros(x.shape, dtype)
    low = rest = zeros
    if x.dtype.kind in "iu" and x.dtype.itemsize >= 4:
        # Both parts of the integer convert exactly, which the whole may not.
        small = x & 0xFFF
        low = ((x - small).astype(wide.dtype) - high) + small.astype(wide.dtype)
    elif wide.dtype != dtype:
        low = wide - high
    if wide.dtype != dtype:
        checks.reject(xp.isinf(high), f"a value too large for {dtype}", _RESCALE)
        rest = low - low.astype(dtype)
    if scale_free:
        _reject_underflow(x, checks)
    parts = (part.astype(dtype, copy=False).reshape(len(x), -1) for part in (high, low, rest))
    high, low, rest = parts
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
    largest = float(np.finfo(weights.dtype).max) / (8 * x.size)
    checks.reject(wide > largest, "a weight that is infinite or too large to add up", _RESCALE)
    _reject_underflow(x, checks)
    return weights


def row_mask(x: AnyArray, checks: Checks, *, ndim: int) -> AnyArray:
    """A mask with more than `ndim` axes keeps whatever it keeps a part of."""
    if x.dtype != bool:
        x = checks.numbers(x)
        cure = "A mask is True for the rows that count; pass weights as sample_weight."
        checks.reject((x != 0) & (x != 1), "a value other than 0 or 1", cure)
        x = x != 0
    return reduced(x, ndim)


def other_than(x: AnyArray, checks: Checks, *, labels: tuple[int, ...], ndim: int) -> AnyArray:
    checks.refuse_text(x)
    checks.allows_missing = True  # Whether it matters is for the reader of the labels to say.
    return reduced(~functools.reduce(operator.or_, (equals(x, label) for label in labels)), ndim)


def as_given(x: AnyArray, checks: Checks, *, allows_missing: bool) -> AnyArray:
    """For the caller's own JAX code, which gets host data in JAX's default precision."""
    checks.refuse_text(x)
    checks.allows_missing = allows_missing
    narrow = jax.dtypes.canonicalize_dtype(x.dtype)
    if isinstance(x, np.ndarray) and narrow != x.dtype:
        narrowed = x.astype(narrow)
        lost = np.isinf(narrowed) & ~np.isinf(x) if is_floating(x) else narrowed != x
        checks.reject(lost, f"a value too large for {narrow}", "Enable JAX's x64 mode.")
        if is_floating(x) and merges_values(x if checks.counted is None else x[checks.counted]):
            warn(
                f"{checks.name} has many values that differ in float64 but not in float32, which "
                "is what your function is given. Enable JAX's x64 mode, or use python_metric."
            )
    return x.astype(widened(x.dtype)) if x.dtype.itemsize < 4 else x


def widened(dtype: np.dtype) -> np.dtype:
    """The caller's code is given float32 at least, since a sum of narrower floats drifts."""
    narrow = dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating)
    return np.dtype(np.float32) if narrow else dtype


def merges_values(x: np.ndarray) -> bool:
    """Whether float32 ties a share of the pairs that would show in a rank metric's third digit."""
    x = x.ravel()
    sample = x[:: len(x) // _SAMPLE + 1]

    def tied_pairs(values: np.ndarray) -> int:
        return int(np.sum(np.unique(values, return_counts=True)[1] ** 2))

    return tied_pairs(sample.astype(np.float32)) - tied_pairs(sample) > 1e-3 * len(sample) ** 2


def as_bytes(x: AnyArray, checks: Checks) -> AnyArray:
    """Host data of any dtype, in a form that passes through a program unchanged."""
    checks.allows_missing = True
    if not isinstance(x, np.ndarray):
        return x
    return np.ascontiguousarray(x)[..., None].view(np.uint8)
