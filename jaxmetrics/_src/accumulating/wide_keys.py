"""Sort keys that compare across batches of any dtype.

One call keys its scores by their own bits. An accumulator may see NumPy float64 in one batch and
JAX float32 or integers in the next, so it keys every score by the float64 that equals it.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

from jaxmetrics._src.compiling import Bound, bind
from jaxmetrics._src.inputs.columns import is_floating, namespace
from jaxmetrics._src.inputs.readers import Checks, Read
from jaxmetrics._src.inputs.scores import ranking_keys, ranking_scores
from jaxmetrics._src.inputs.values import TOP_BIT, Keys, sort_keys
from jaxmetrics._src.types import AnyArray


def with_wide_keys(read: Read) -> Read:
    """The same read, giving float64 keys if it gives keys."""
    if read.reader.function is sort_keys:
        return replace(read, reader=bind(float64_keys))
    if read.reader.function is ranking_keys:
        return replace(read, reader=Bound(_float64_ranking_keys, read.reader.options))
    return read


def _float64_ranking_keys(x: AnyArray, checks: Checks, **options: Any) -> Keys:
    return float64_keys(ranking_scores(x, checks, **options), checks)


def float64_keys(x: AnyArray, checks: Checks) -> Keys:
    if not isinstance(x, np.ndarray) and x.dtype.itemsize <= 4:
        return Keys(_widened_by_bits(x))
    wide = checks.numbers(x)
    if not is_floating(x):
        checks.reject(
            namespace(x).abs(wide) >= 2.0**53,
            "an integer of 2**53 or more, which an accumulator cannot rank exactly",
            "Subtract the same offset from every batch.",
        )
    return sort_keys(wide, checks)


def _widened_by_bits(x: Array) -> UInt32[Array, "rows *columns 2"]:
    """`sort_keys(x.astype(float64))` with x64 off, and with no denormal flushed to zero."""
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
