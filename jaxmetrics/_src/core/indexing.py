"""Gathers, scatters and prefix sums, in the forms that compile to fast code."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Integer, Real, Shaped

from jaxmetrics._src.core.backends import by_platform
from jaxmetrics._src.core.numerics import pad_rows
from jaxmetrics._src.core.sums import linear_map, segment_sums

_TRIANGLE = np.tri(32, dtype=np.float32).T


def take(x: Shaped[Array, "rows *k"], indices: Int[Array, "*n"]) -> Shaped[Array, "..."]:
    """`x[indices]`, without the cost of wrapping or clamping them."""
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def take_weights(x: Shaped[Array, " rows"], indices: Int[Array, "*n"]) -> Shaped[Array, "*n"]:
    """`take` from numbers of 0 or more that differ between replicates, by indices that do not.

    On a CPU, adding a zero that does differ spares `vmap` two transposes, which cost more than the
    gather. On a GPU, the gradient must not be JAX's own scatter of floats.
    """

    def on_cpu(x: Array, indices: Array) -> Array:
        return take(x, indices + (x[0] < 0).astype(indices.dtype))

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


def add_at(
    x: Integer[Array, " n"], indices: Int[Array, " k"], added: Array
) -> Integer[Array, " n"]:
    return x.at[indices].add(added, mode="promise_in_bounds", wrap_negative_indices=False)


def invert(order: Int[Array, " rows"]) -> Int[Array, " rows"]:
    positions = jnp.arange(len(order), dtype=order.dtype)
    return jnp.zeros_like(order).at[order].set(positions, unique_indices=True)


def prefix_sums(x: Real[Array, " rows"]) -> Real[Array, " rows"]:
    """`jnp.cumsum` of finite numbers."""
    if len(x) <= len(_TRIANGLE):
        return jnp.cumsum(x)
    return by_platform(x, cpu=_by_matmuls, accelerator=jnp.cumsum)


def _by_matmuls(x: Array) -> Array:
    blocks = pad_rows(x, len(_TRIANGLE)).reshape(-1, len(_TRIANGLE))
    inside = jnp.dot(blocks, _TRIANGLE.astype(x.dtype), precision=lax.Precision.HIGHEST)
    before = jnp.pad(jnp.cumsum(inside[:-1, -1]), (1, 0))
    return (inside + before[:, None]).ravel()[: len(x)]


def ranks_among(mask: Bool[Array, " rows"]) -> Int[Array, " rows"]:
    """How many unmasked rows come before each unmasked row."""
    return jnp.cumsum(mask, dtype=jnp.int32) - 1
