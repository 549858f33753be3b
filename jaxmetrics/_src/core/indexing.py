"""Gathers, scatters and prefix sums, in the forms that compile to fast code."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Integer, Real, Shaped

from jaxmetrics._src.core.backends import by_platform
from jaxmetrics._src.core.sums import linear_map, segment_sums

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
