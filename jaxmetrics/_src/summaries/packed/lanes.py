"""Features of the units in blocks of 8, to be summed under the counts of many resamples.

A sum over the lanes of a block is unrolled. It compiles to one vectorised pass that also unpacks
the counts, which are drawn in blocks of the same size, so no array of all the weights is made.
"""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped, UInt32

from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.units import LANES, UnitCounts, in_blocks, lane


def staggered(x: Shaped[Array, "units k"]) -> Shaped[Array, "lanes k more_blocks"]:
    """Padded to an odd number of cache lines, or lanes read together would evict one another."""
    by_lane, line = in_blocks(x.T).transpose(2, 0, 1), 64 // x.dtype.itemsize
    return jnp.pad(by_lane, [(0, 0), (0, 0), (0, (line - by_lane.shape[-1]) % (2 * line))])


def dot(
    counts: list[Float[Array, "replicates 1 blocks"]], features: Float[Array, "lanes k more_blocks"]
) -> Float[Array, "replicates k blocks"]:
    """The sum over the lanes of counts times `staggered` features."""
    return add_up(map(lax.mul, counts, jnp.split(features[..., : counts[0].shape[2]], LANES)))


def counts_by_lane(drawn: UnitCounts) -> list[Float[Array, "replicates 1 blocks"]]:
    if drawn.packed is not None:
        return unpacked(drawn.packed[:, None])
    counts = in_blocks(drawn.counts.astype(working_float())).swapaxes(1, 2)
    return jnp.split(counts, LANES, axis=1)


def unpacked(counts: UInt32[Array, "*k"]) -> list[Float[Array, "*k"]]:
    # Through a signed integer, which a CPU converts in one step.
    signed = (lax.convert_element_type(lane(counts, i), np.int32) for i in range(LANES))
    return [lax.convert_element_type(x, working_float()) for x in signed]


def add_up(by_lane: Iterable[Array]) -> Array:
    return functools.reduce(lax.add, by_lane)
