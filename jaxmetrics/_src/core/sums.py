"""Sums over many rows whose accuracy does not depend on the order in which a backend adds."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxmetrics._src.core.backends import written_out
from jaxmetrics._src.core.numerics import along_rows, ratio, safe_scale

# A reduction, a matmul or a scatter may add its terms one after another, and a long run of float32
# additions drifts and at last stops counting. So they work on blocks, whose totals are then summed.
BLOCK = 2048
_SHORT_RUN = 256
_LONGEST_BLOCK = 2**22


def total(x: Shaped[Array, "*k rows"]) -> Shaped[Array, "*k"]:
    """The sum along the last axis, as a tree of short runs."""
    while x.shape[-1] > _SHORT_RUN:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _SHORT_RUN)])
        # The barrier keeps the compiler from joining the runs into one again.
        x = written_out(x.reshape(*x.shape[:-1], -1, _SHORT_RUN).sum(axis=-1))
    return x.sum(axis=-1)


def sum_rows(
    weights: Float[Array, "rows *columns"], features: Float[Array, "rows *k"]
) -> Float[Array, "*k"]:
    """The weighted sum over the rows. Weights may differ along the features' leading axes."""
    return total(jnp.moveaxis(features * along_rows(weights, features), 0, -1))


def segment_sums(
    terms: Float[Array, "rows *k"], segments: Int[Array, " rows"], size: int
) -> Float[Array, "size *k"]:
    """`jax.ops.segment_sum`, as accurate for a long segment as for a short one."""
    length = len(terms)
    # A large table gets long blocks, or its copies would outgrow the rows.
    block = min(max(BLOCK, size), _LONGEST_BLOCK, length)
    blocks = jnp.arange(length, dtype=segments.dtype) // block

    def add_up(terms: Array) -> Array:
        table = jnp.zeros((-(-length // block), size, *terms.shape[1:]), terms.dtype)
        return total(jnp.moveaxis(table.at[blocks, segments].add(terms), 0, -1))

    if block <= BLOCK or terms.dtype == jnp.float64:
        return add_up(terms)
    # Whole multiples of `step` add up exactly, so only the small remainders can drift.
    step = safe_scale(terms, headroom=0)[None] * 2.0 ** (block.bit_length() - 23)
    whole = lax.stop_gradient(jnp.trunc(ratio(terms, step, 0)) * step)
    return add_up(whole) + add_up(terms - whole)
