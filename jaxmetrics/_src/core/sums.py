"""Sums, gathers and scatters along the rows, in forms that are accurate and quick anywhere.

Each stands for a one-line `jax.numpy` call, and can be read as that: `total` for `x.sum(-1)`,
`segment_sums` for `jax.ops.segment_sum`, the `take`s for `x[indices]`, and `sums_before` for a
`cumsum` that leaves out the row itself. Plain float32 sums would not do: added one after another,
ones stop counting at 2**24.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Integer, Real, Shaped

from jaxmetrics._src.core.backends import by_platform, materialised
from jaxmetrics._src.core.numerics import along_rows, pad_rows, ratio, safe_scale

# --------------------------------------------------------------------------------------------------
# Sums over many rows whose accuracy does not depend on the order in which a backend adds.
# --------------------------------------------------------------------------------------------------


# A reduction, a matmul or a scatter may add its terms one after another, and a long run of float32
# additions drifts and at last stops counting. So they work on blocks, whose totals are then summed.
BLOCK = 2048
_SHORT_RUN = 256
_LONGEST_BLOCK = 2**22
_PARTS = 4


def total(x: Shaped[Array, "*k rows"]) -> Shaped[Array, "*k"]:
    """The sum along the last axis, as a tree of short runs."""
    # So few numbers in all XLA adds as a tree itself, and a barrier would cost more than the sum.
    while x.shape[-1] > _SHORT_RUN and x.size > BLOCK:
        if more := -x.shape[-1] % _SHORT_RUN:
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, more)])
        # The barrier keeps the compiler from joining the runs into one again.
        x = materialised(x.reshape(*x.shape[:-1], -1, _SHORT_RUN).sum(axis=-1))
    return x.sum(axis=-1)


def segment_sums(
    terms: Float[Array, "rows *k"], segments: Int[Array, " rows"], size: int
) -> Float[Array, "size *k"]:
    """`jax.ops.segment_sum`, as accurate for a long segment as for a short one."""

    def in_integers(terms: Array, segments: Array) -> Array:
        add_up = functools.partial(_in_pieces, _in_integers_by_part, segments=segments, size=size)
        return linear_map(add_up, lambda sums: sums[segments], terms, size)

    in_floats = functools.partial(_in_pieces, _in_floats, size=size)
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


def _in_pieces(add_up: Callable[..., Array], terms: Array, segments: Array, size: int) -> Array:
    """Sum a segment in pieces, which have few enough terms to be added one after another.

    A piece is the part of a segment that lies in one block of rows. So each block has a copy of the
    table of segments, and blocks as long as that table keep the copies linear in the rows.

    No block may be longer than 2**22, though. With more segments than that, only the long ones are
    cut. For n rows and blocks of b = 4√n, at most n / b segments have more than b terms, and they
    make at most (n / b)² = n / 16 pieces. Each piece then takes a place of its own in one table.
    """
    if min(size, len(terms)) <= _LONGEST_BLOCK:
        return add_up(terms, segments, size, None)
    block = 4 * math.isqrt(len(terms))
    count, rows = -(-len(terms) // block), jnp.arange(len(terms), dtype=jnp.int32)
    is_long = jax.ops.segment_sum(jnp.ones_like(rows), segments, size) > block
    among_long = jnp.where(is_long, jnp.cumsum(is_long, dtype=jnp.int32) - 1, -1)
    # A term that is in no segment goes past the last piece.
    place = among_long.at[segments].get(mode="fill", fill_value=count)
    pieces = jnp.where(place < 0, segments, size + place * count + rows // block)
    sums = add_up(terms, pieces, size + count**2, block)
    of_long = total(jnp.moveaxis(sums[size:].reshape(count, count, *terms.shape[1:]), 1, -1))
    return jnp.where(along_rows(is_long, sums[:size]), of_long[among_long], sums[:size])


def _in_floats(terms: Array, segments: Array, size: int, longest: int | None) -> Array:
    """`longest` is the most terms that a segment has, if that is known to be few enough."""
    # Short blocks drift least, but each has a copy of the table, so a large table gets long ones.
    block = min(max(_SHORT_RUN, min(8 * size, BLOCK), size), len(terms))
    block, run = (len(terms), longest) if longest else (block, block)
    if run <= BLOCK or terms.dtype == jnp.float64:
        return total(_by_block(terms, segments, size, block))
    # Whole multiples of `step` add up exactly, so only the small remainders can drift.
    step = safe_scale(terms, headroom=0)[None] * 2.0 ** (run.bit_length() - 23)
    whole = lax.stop_gradient(jnp.trunc(ratio(terms, step, 0)) * step)
    return total(
        _by_block(whole, segments, size, block) + _by_block(terms - whole, segments, size, block)
    )


def _in_integers_by_part(terms: Array, segments: Array, size: int, longest: int | None) -> Array:
    """The digits of a vast table take 6 times its room, so it is filled a part at a time.

    The loop also keeps the compiler from holding the digits of several sums at once.
    """
    if longest is None:
        return _in_integers(terms, segments, size, None)
    length = -(-size // _PARTS)

    def of_part(first: Array) -> Array:
        places = jnp.where(segments < first, length, segments - first)
        return _in_integers(terms, places, length, longest)

    return lax.collapse(lax.map(of_part, length * jnp.arange(_PARTS, dtype=jnp.int32)), 0, 2)[:size]


def _in_integers(terms: Array, segments: Array, size: int, longest: int | None) -> Array:
    """A GPU adds integers into a table natively, and in any order to the same result.

    Floats it may add by a compare-and-swap loop, which crawls when many go to one place. So each
    term is cut into whole digits, in a unit that suits the largest term of its segment.
    """
    info = jnp.finfo(terms.dtype)
    block = len(terms) if longest else min(max(BLOCK, size), len(terms))
    digit_bits = 30 - (longest or block).bit_length()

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
    while len(digits) * digit_bits < info.nmant + 3 + (longest or len(terms)).bit_length():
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
    if block >= len(terms):  # An index of one number takes half the room.
        table = jnp.zeros((size, *terms.shape[1:]), terms.dtype)
        return getattr(table.at[segments], how)(terms)[..., None]
    blocks = jnp.arange(len(terms), dtype=segments.dtype) // block
    table = jnp.zeros((-(-len(terms) // block), size, *terms.shape[1:]), terms.dtype)
    return jnp.moveaxis(getattr(table.at[blocks, segments], how)(terms), 0, -1)


# --------------------------------------------------------------------------------------------------
# Gathers, scatters and prefix sums, in the forms that compile to fast code.
# --------------------------------------------------------------------------------------------------


_SPAN = 16


def take(x: Shaped[Array, "rows *k"], indices: Int[Array, "*n"]) -> Shaped[Array, "..."]:
    """`x[indices]`, without the cost of wrapping or clamping them."""
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def take_weights(x: Shaped[Array, " rows"], indices: Int[Array, "*n"]) -> Shaped[Array, "*n"]:
    """`take` from numbers that differ between replicates, by indices that do not.

    Under `vmap` a CPU would transpose `x` and the result, which costs more than the gather. It does
    not if the indices seem to differ too, so they gain a zero that is made of `x`. On a GPU, the
    gradient must not be JAX's own scatter of floats.
    """

    def on_cpu(x: Array, indices: Array) -> Array:
        never = (x[0] < 0) & (x[0] > 0)
        return take(x, indices + never.astype(indices.dtype))

    def on_accelerator(x: Array, indices: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return take(x, indices)
        return linear_map(
            lambda x: take(x, indices.ravel()),
            lambda slopes: segment_sums(slopes, indices.ravel(), len(x)),
            x,
            indices.size,
        ).reshape(indices.shape)

    return by_platform(x, indices, cpu=on_cpu, accelerator=on_accelerator)


def take_along_rows(
    x: Shaped[Array, "replicates rows"], indices: Int[Array, "*n"]
) -> Shaped[Array, "replicates *n"]:
    """The same entries of each replicate. One flat gather is quicker than a batched one."""
    starts = np.arange(0, x.size, x.shape[1], dtype=np.int32).reshape(-1, *(1,) * indices.ndim)
    return take(x.ravel(), indices[None] + starts)


def add_at(
    x: Integer[Array, " n"], indices: Int[Array, " k"], added: Array
) -> Integer[Array, " n"]:
    return x.at[indices].add(added, mode="promise_in_bounds", wrap_negative_indices=False)


def invert(order: Int[Array, " rows"]) -> Int[Array, " rows"]:
    positions = jnp.arange(len(order), dtype=order.dtype)
    return jnp.zeros_like(order).at[order].set(positions, unique_indices=True)


def prefix_sums(x: Real[Array, " rows"]) -> Real[Array, " rows"]:
    """`jnp.cumsum` of finite numbers."""
    return sums_before(x) + x


def sums_before(x: Real[Array, "*k rows"], *, reverse: bool = False) -> Real[Array, "*k rows"]:
    """For each of some finite numbers, the sum of those before it, or with `reverse` after it."""

    def by_scan(x: Array) -> Array:
        shift = [(0, 0, 0)] * (x.ndim - 1) + [(-1, 1, 0) if reverse else (1, -1, 0)]
        return lax.cumsum(lax.pad(x, x.dtype.type(0), shift), x.ndim - 1, reverse)

    def by_matmuls(x: Array) -> Array:
        """A CPU runs these three times faster."""
        length = x.shape[-1]
        if length <= 4 * _SPAN:
            triangle = np.tri(length, k=-1, dtype=x.dtype)
            return jnp.dot(x, triangle if reverse else triangle.T, precision=lax.Precision.HIGHEST)
        spans = lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * (x.ndim - 1) + [(0, -length % _SPAN, 0)])
        spans = spans.reshape(*x.shape[:-1], -1, _SPAN)
        inside, end = by_matmuls(spans), 0 if reverse else _SPAN - 1
        outside = by_matmuls(inside[..., end] + spans[..., end])
        return lax.collapse(inside + outside[..., None], x.ndim - 1)[..., :length]

    return by_platform(x, cpu=by_matmuls, accelerator=by_scan)


def ranks_among(mask: Bool[Array, " rows"]) -> Int[Array, " rows"]:
    """How many unmasked rows come before each unmasked row."""
    return jnp.cumsum(mask, dtype=jnp.int32) - 1
