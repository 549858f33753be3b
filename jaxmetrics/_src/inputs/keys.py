"""Sort keys: unsigned words that order as the values they were made from.

Being bits, they keep float64 scores apart with x64 off, and denormals on any device. A reader asks
for them by returning `Ranked` values. Which keys those become depends on what they will be compared
with, which the reader does not know.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree, UInt32

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.inputs.columns import is_floating
from jaxmetrics._src.inputs.readers import Checks

TOP_BIT = np.uint32(1 << 31)


class Ranked(NamedTuple):
    """Values of which only the order matters. A summary is given their `SortKeys`."""

    values: AnyArray


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SortKeys:
    words: AnyArray  # uint32 of shape (rows, *columns, words), the most significant first.
    presorted: bool = field(default=False, metadata={"static": True})


def ranked(x: AnyArray, checks: Checks) -> Ranked:
    return Ranked(x)


def with_sort_keys(value: PyTree, checks: Checks, *, streaming: bool) -> PyTree:
    """Turn every `Ranked` in a reader's result into keys."""

    def encode(node: PyTree) -> PyTree:
        if not isinstance(node, Ranked):
            return node
        checks.refuse_text(node.values)
        return float64_keys(node.values, checks) if streaming else _shortest_keys(node.values)

    return jax.tree.map(encode, value, is_leaf=lambda node: isinstance(node, Ranked))


def _shortest_keys(x: AnyArray) -> SortKeys:
    """Keys that compare within one array. Wide host values become ranks, which sort in one pass."""
    if isinstance(x, np.ndarray) and x.dtype.itemsize > 4 and x.size < 2**32:
        x = np.unique(x, return_inverse=True)[1].astype(np.uint32).reshape(x.shape)
    return own_bits(x)


def own_bits(x: AnyArray) -> SortKeys:
    """Keys that compare among arrays of this dtype."""
    xp = namespace(x)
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
    return SortKeys(xp.stack(words, axis=-1))


def float64_keys(x: AnyArray, checks: Checks) -> SortKeys:
    """Keys that compare across batches, which may be float64 in one and integers in the next."""
    if not isinstance(x, np.ndarray) and x.dtype.itemsize <= 4:
        return SortKeys(_widened_by_bits(x))
    wide = checks.numbers(x)
    if not is_floating(x):
        checks.reject(
            namespace(x).abs(wide) >= 2.0**53,
            "an integer of 2**53 or more, which an accumulator cannot rank exactly",
            "Subtract the same offset from every batch.",
        )
    return own_bits(wide)


def _widened_by_bits(x: Array) -> UInt32[Array, "rows *columns 2"]:
    """`own_bits(x.astype(float64))` with x64 off, and with no denormal flushed to zero."""
    # Each value is ±digits * 2**power.
    if is_floating(x):
        bits = x.astype(jnp.float32).view(jnp.uint32)
        negative, field = bits > TOP_BIT, (bits >> 23) & 0xFF
        digits = (bits & 0x7FFFFF) | (jnp.minimum(field, 1) << 23)
        # The power of an infinity is such that its exponent below has all bits set.
        power = jnp.where(field == 0xFF, 1001, jnp.maximum(field, 1).astype(jnp.int32) - 150)
    else:
        x = x.astype(jnp.uint32 if x.dtype.kind == "u" else jnp.int32)
        negative, digits, power = x < 0, jnp.abs(x).astype(jnp.uint32), jnp.zeros_like(x)
    zeros = lax.clz(digits)
    fraction = digits << zeros << 1
    exponent = power.astype(jnp.uint32) + (1023 + 31) - zeros
    high = jnp.where(digits == 0, 0, (exponent << 20) | (fraction >> 12))
    words = jnp.stack([high | TOP_BIT, fraction << 20], axis=-1)
    return jnp.where(negative[..., None], ~words, words)
