"""Rows cut into short blocks, so that a replicate's slow steps run once a block, not once a row.

A sum over the lanes of a block is unrolled. It compiles to one vectorised pass that also unpacks
the counts, which are drawn in blocks of the same size, so no array of all the weights is made.
"""

import functools
import operator
from collections.abc import Iterable

import jax.numpy as jnp
from jaxtyping import Array, Float, Integer, Shaped

from jaxmetrics._src.core.backends import written_out
from jaxmetrics._src.core.numerics import pad_rows
from jaxmetrics._src.core.units import Units

LANES = 8


def lanes(x: Shaped[Array, "rows *k"]) -> Shaped[Array, "lanes *k blocks"]:
    return jnp.moveaxis(pad_rows(x, LANES).reshape(-1, LANES, *x.shape[1:]), 0, -1)


def staggered(x: Shaped[Array, "*k blocks"]) -> Shaped[Array, "*k more_blocks"]:
    """Padded to an odd number of cache lines, or lanes read together would evict one another."""
    line = 64 // x.dtype.itemsize
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, (line - x.shape[-1]) % (2 * line))])


def weights_in_lanes(
    units: Units, counts: Integer[Array, " units"]
) -> Float[Array, "lanes blocks"]:
    """Weights that had to be gathered are written out first, since a gather is not vectorised."""
    by_lane = lanes(units.weigh(counts))
    return by_lane if units.of_row is None else written_out(by_lane)


def dot(weights: Iterable[Array], shares: Iterable[Array]) -> Float[Array, "*k blocks"]:
    """The sum over the lanes of weights times `staggered` shares."""

    def product(weight: Array, share: Array) -> Array:
        share = share[..., : len(weight)]
        return jnp.broadcast_to(weight, share.shape) * share

    return functools.reduce(operator.add, map(product, weights, shares))
