"""Readers of real values, sort keys, weights and masks."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from jaxmetrics._src.inputs.columns import is_floating, is_text, namespace
from jaxmetrics._src.inputs.readers import Checks
from jaxmetrics._src.numerics import Pair, working_float
from jaxmetrics._src.types import AnyArray

_SIGN = np.uint32(1 << 31)
_RESCALE = "Rescale it, or enable JAX's x64 mode."


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Keys:
    """Unsigned words, most significant first, that order as the values they were made from.

    Being bits, they keep float64 scores apart with x64 off, and denormals on any device.
    """

    words: UInt32[Array, "rows *columns words"]
    presorted: bool = field(default=False, metadata={"static": True})


def sort_keys(x: AnyArray, checks: Checks) -> Keys:
    xp = namespace(x)
    if is_text(x):
        checks.numbers(x)
    kind = "float" if is_floating(x) else "uint" if x.dtype.kind == "u" else "int"
    x = x.astype(f"{kind}{64 if x.dtype.itemsize > 4 else 32}")
    if x.dtype.itemsize == 4:
        words = [x.view(np.uint32)]
    else:
        bits = x.view(np.uint64)
        words = [(bits >> 32).astype(np.uint32), bits.astype(np.uint32)]
    first, *rest = words
    if kind == "float":
        # Sign and magnitude become an offset, and -0.0 counts as 0.0.
        negative = (first > _SIGN) | ((first == _SIGN) & (rest[0] != 0 if rest else False))
        words = [xp.where(negative, ~first, first | _SIGN)]
        words += [xp.where(negative, ~word, word) for word in rest]
    elif kind == "int":
        words = [first ^ _SIGN, *rest]
    return Keys(xp.stack(words, axis=-1))


def real_values(x: AnyArray, checks: Checks, *, scale_free: bool = False) -> Pair:
    """Finite values as `(rows, columns)`, with the digits that the working float cannot hold."""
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
    shape = (x.shape[0], -1)
    return Pair(high.reshape(shape), low.astype(dtype).reshape(shape))


def _reject_underflow(x: AnyArray, checks: Checks) -> None:
    """Refuse a column so small that flushing to zero would change a result that has no unit."""
    if isinstance(x, np.ndarray):
        info, size = np.finfo(working_float()), np.abs(x.astype(np.float64))
        all_tiny = np.fmax.reduce(size, axis=0) < info.tiny / info.eps
        checks.reject(all_tiny & (size > 0), f"only values too small for {info.dtype}", _RESCALE)


def row_weights(x: AnyArray, checks: Checks) -> AnyArray:
    wide = checks.numbers(x)
    weights = wide.astype(working_float())
    checks.reject(wide < 0, "a negative weight", "Weights must be 0 or more.")
    checks.reject(namespace(x).isinf(weights), "an infinite weight", "Rescale the weights.")
    _reject_underflow(x, checks)
    return weights


def row_mask(x: AnyArray, checks: Checks) -> AnyArray:
    if x.dtype == bool:
        return x
    x = checks.numbers(x)
    cure = "A mask is True for the rows that count; pass weights as sample_weight."
    checks.reject((x != 0) & (x != 1), "a value other than 0 or 1", cure)
    return x != 0
