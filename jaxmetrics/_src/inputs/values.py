"""Readers of real values, sort keys, weights and masks."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from jaxmetrics._src.inputs.columns import is_floating, namespace
from jaxmetrics._src.inputs.readers import Checks
from jaxmetrics._src.numerics import Digits, Pair, smallest_safe, working_float
from jaxmetrics._src.types import AnyArray

TOP_BIT = np.uint32(1 << 31)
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
    checks.refuse_text(x)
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
        negative = (first > TOP_BIT) | ((first == TOP_BIT) & (rest[0] != 0 if rest else False))
        words = [xp.where(negative, ~first, first | TOP_BIT)]
        words += [xp.where(negative, ~word, word) for word in rest]
    elif kind == "int":
        words = [first ^ TOP_BIT, *rest]
    return Keys(xp.stack(words, axis=-1))


def ranks_for_keys(keys: Keys) -> Keys:
    """Replace two-word keys on the host by their ranks, which the device sorts in one pass.

    Ranks compare only within one array, so they do not suit rows that come in batches.
    """
    words = keys.words
    if not isinstance(words, np.ndarray) or words.shape[-1] == 1 or words.size >= 2**32:
        return keys
    whole = (words[..., 0].astype(np.uint64) << 32) | words[..., 1]
    ranks = np.unique(whole, return_inverse=True)[1]
    return Keys(ranks.astype(np.uint32).reshape(*whole.shape, 1))


def real_values(x: AnyArray, checks: Checks) -> Pair:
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
    return Digits(Pair(high, low), rest)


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
