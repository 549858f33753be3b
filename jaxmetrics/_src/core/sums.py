"""Sums over many rows whose accuracy does not depend on the order in which a backend adds."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxmetrics._src.core.backends import by_platform, materialised
from jaxmetrics._src.core.numerics import along_rows, pad_rows, ratio, safe_scale

# A reduction, a matmul or a scatter may add its terms one after another, and a long run of float32
# additions drifts and at last stops counting. So they work on blocks, whose totals are then summed.
BLOCK = 2048
_SHORT_RUN = 256
_LONGEST_BLOCK = 2**22


def total(x: Shaped[Array, "*k rows"]) -> Shaped[Array, "*k"]:
    """The sum along the last axis, as a tree of short runs."""
    # So few numbers in all XLA adds as a tree itself, and a barrier would cost more than the sum.
    while x.shape[-1] > _SHORT_RUN and x.size > BLOCK:
        if more := -x.shape[-1] % _SHORT_RUN:
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, more)])
        # The barrier keeps the compiler from joining the runs into one again.
        x = materialised(x.reshape(*x.shape[:-1], -1, _SHORT_RUN).sum(axis=-1))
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

    def in_integers(terms: Array, segments: Array) -> Array:
        add_up = functools.partial(_in_integers, segments=segments, size=size)
        return linear_map(add_up, lambda sums: sums[segments], terms, size)

    in_floats = functools.partial(_in_floats, size=size)
    return by_platform(terms, segments, cpu=in_floats, accelerator=in_integers)


def linear_map(
    forward: Callable[[Array], Array],
    transposed: Callable[[Array], Array],
    x: Array,
    rows: int,
) -> Array:
    """`forward(x)`, which has that many rows, with a transpose of our own choice.

    Only a linear solve takes one and also works under `vmap`. It needs a square map, so the
    argument and the result are padded to one length.
    """
    length = max(len(x), rows)

    def square(function: Callable[[Array], Array], used: int) -> Callable[..., Array]:
        return lambda _, padded: pad_rows(function(padded[:used]), length)

    solvers = square(forward, len(x)), square(transposed, rows)
    return lax.custom_linear_solve(lambda x: x, pad_rows(x, length), *solvers)[:rows]


def _in_floats(terms: Array, segments: Array, size: int) -> Array:
    # Short blocks drift least, but each has a copy of the table, so a large table gets long ones.
    block = min(max(_SHORT_RUN, min(8 * size, BLOCK), size), _LONGEST_BLOCK, len(terms))
    if block <= BLOCK or terms.dtype == jnp.float64:
        return total(_by_block(terms, segments, size, block))
    # Whole multiples of `step` add up exactly, so only the small remainders can drift.
    step = safe_scale(terms, headroom=0)[None] * 2.0 ** (block.bit_length() - 23)
    whole = lax.stop_gradient(jnp.trunc(ratio(terms, step, 0)) * step)
    return total(
        _by_block(whole, segments, size, block) + _by_block(terms - whole, segments, size, block)
    )


def _in_integers(terms: Array, segments: Array, size: int) -> Array:
    """A GPU adds integers into a table natively, and in any order to the same result.

    Floats it may add by a compare-and-swap loop, which crawls when many go to one place. So each
    term is cut into whole digits, in a unit that suits the largest term of its segment.
    """
    info = jnp.finfo(terms.dtype)
    block = min(max(BLOCK, size), _LONGEST_BLOCK, len(terms))
    digit_bits = 30 - block.bit_length()

    # Floats of one sign order as their bits do, with infinity and then NaN at the top.
    bits = lax.bitcast_convert_type(jnp.abs(terms), f"int{info.bits}")
    sides = jnp.stack([jnp.where(terms < 0, 0, bits), jnp.where(terms < 0, bits, 0)], axis=-1)
    largest = _by_block(sides, segments, size, block, "max").max(axis=-1)
    above, below = jnp.unstack(lax.bitcast_convert_type(largest, terms.dtype), axis=-1)
    exponent = jnp.clip(largest.max(axis=-1) >> info.nmant, 1, -2 * info.minexp)
    unit, inverse = (
        lax.bitcast_convert_type(field << info.nmant, terms.dtype)
        for field in (exponent, 2 - 2 * info.minexp - exponent)
    )

    rest = terms * inverse[segments] / 4
    digits: list[Array] = []
    # Enough that what is cut from all the terms together is below one rounding of the largest.
    while len(digits) * digit_bits < info.nmant + 3 + len(terms).bit_length():
        rest *= 2.0**digit_bits
        digits.append(jnp.round(rest))
        rest -= digits[-1]
    whole = jnp.stack(digits, axis=-1).astype(jnp.int32)
    sums = jnp.unstack(_by_block(whole, segments, size, block).astype(terms.dtype), axis=-2)
    joined = functools.reduce(lambda low, high: low * 2.0**-digit_bits + high, reversed(sums))
    finite = jnp.isfinite(above) & jnp.isfinite(below)
    return jnp.where(finite, total(joined) * 2.0 ** (2 - digit_bits) * unit, above - below)


def _by_block(
    terms: Shaped[Array, "rows *k"], segments: Array, size: int, block: int, how: str = "add"
) -> Shaped[Array, "size *k blocks"]:
    blocks = jnp.arange(len(terms), dtype=segments.dtype) // block
    table = jnp.zeros((-(-len(terms) // block), size, *terms.shape[1:]), terms.dtype)
    return jnp.moveaxis(getattr(table.at[blocks, segments], how)(terms), 0, -1)
