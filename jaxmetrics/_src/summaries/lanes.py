"""Rows cut into short blocks, so that a replicate's slow steps run once a block, not once a row.

A sum over the lanes of a block is unrolled. It compiles to one vectorised pass that also unpacks
the counts, which are drawn in blocks of the same size, so no array of all the weights is made.
"""

import functools
import operator
from collections.abc import Iterable

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from jaxmetrics._src.backends import written_out
from jaxmetrics._src.numerics import pad_rows

LANES = 8


def lanes(x: Shaped[Array, "rows *k"]) -> Shaped[Array, "lanes *k blocks"]:
    return jnp.moveaxis(pad_rows(x, LANES).reshape(-1, LANES, *x.shape[1:]), 0, -1)


def staggered(x: Shaped[Array, "*k blocks"]) -> Shaped[Array, "*k more_blocks"]:
    """Padded to an odd number of cache lines, or lanes read together would evict one another."""
    line = 64 // x.dtype.itemsize
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, (line - x.shape[-1]) % (2 * line))])


def written_in_lanes(x: Float[Array, " rows"]) -> Float[Array, " rows"]:
    """`written_out` in the layout of `lanes`, for weights that were gathered."""
    return written_out(lanes(x)).T.ravel()[: len(x)]


def dot(weights: Iterable[Array], shares: Iterable[Array]) -> Float[Array, "*k blocks"]:
    """The sum over the lanes of weights times `staggered` shares."""

    def product(weight: Array, share: Array) -> Array:
        share = share[..., : len(weight)]
        return jnp.broadcast_to(weight, share.shape) * share

    return functools.reduce(operator.add, map(product, weights, shares))
