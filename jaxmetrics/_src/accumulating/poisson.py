"""The Poisson bootstrap: each row counts in each replicate an independent Poisson(1) times.

A row gets a random ticket when it arrives, and its count in any replicate follows from that
ticket. So a buffer keeps one ticket for each row rather than one count for each replicate, and
all metrics still see the same resamples.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxmetrics._src.accumulating.buffer import ranks_among
from jaxmetrics._src.backends import written_out
from jaxmetrics._src.resampling.bits import derived_key, threefry

# The largest 32-bit word that gives each count. Past 12, the chance is below 2**-32.
_CDF = np.cumsum([math.exp(-1) / math.factorial(count) for count in range(12)])
_LIMITS = (np.round(_CDF * 2**32) - 1).astype(np.uint32)
# How many numbers the replicates that run at once may take between them.
_CELLS_AT_ONCE = 2**22


def tickets(
    stream: UInt32[Array, " 2"], update: UInt32[Array, ""], mask: Bool[Array, " rows"]
) -> UInt32[Array, "rows 2"]:
    """They go by a row's place among the unmasked ones, so that padding changes no draw."""
    return derived_key(stream, update, ranks_among(mask))


def poisson_counts(
    drawn: UInt32[Array, "rows 2"], replicate: Int[Array, ""]
) -> Int[Array, " rows"]:
    key = jnp.full(2, replicate, jnp.uint32)  # The cipher mixes neighbouring keys as well as any.
    word, _ = threefry(key, drawn[:, 0], drawn[:, 1])
    return jnp.asarray(sum((word > limit).astype(jnp.int32) for limit in _LIMITS))


def over_replicates(
    function: Callable[[Float[Array, " rows"]], Any],
    weights: Float[Array, " rows"],
    drawn: UInt32[Array, "rows 2"],
    n_resamples: int,
    cells_each: int,
) -> Any:
    """Stack `function` of each replicate's weights, working through them in equal chunks."""

    def replicate(number: Array) -> Any:
        counts = written_out(poisson_counts(drawn, number))
        return function(weights * counts.astype(weights.dtype))

    chunks = -(-n_resamples // max(_CELLS_AT_ONCE // cells_each, 1))
    size = -(-n_resamples // chunks)
    numbers = jnp.arange(chunks * size, dtype=jnp.int32).reshape(chunks, size)
    stacked = lax.map(jax.vmap(replicate), numbers)
    return jax.tree.map(lambda x: x.reshape(chunks * size, *x.shape[2:])[:n_resamples], stacked)
