"""Loops that compile their body once, and bound the memory that it takes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxmetrics._src.core.backends import written_out


def in_chunks(function: Callable[[Int[Array, " size"]], Any], count: int, most: int) -> Any:
    """Join the results of `function` for the numbers below `count`, in equal chunks.

    It is the one loop over replicates. The last chunk may repeat the last number.
    """
    chunks = -(-count // max(most, 1))
    size = -(-count // chunks)
    numbers = jnp.minimum(jnp.arange(chunks * size, dtype=jnp.int32), count - 1)
    if chunks == 1:
        return function(numbers)
    stacked = lax.map(function, numbers.reshape(chunks, size))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], stacked)


def in_turn(function: Callable[..., Any], *stacked: Any) -> Any:
    """Map over a leading axis of models or columns, one at a time."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return lax.map(lambda one: function(*written_out(one)), stacked)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], stacked)))
