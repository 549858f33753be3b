"""One kind of PRNG key for whatever the caller passes."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt32

from jaxmetrics._src.types import AnyArray, Key


def key_words(key: Key) -> UInt32[AnyArray, " 2"]:
    """The data of a Threefry key. An integer seed stands for `jax.random.key(seed)`."""
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        if not -(2**63) <= int(key) < 2**64:
            raise ValueError(f"key is {key}, but an integer seed must fit in 64 bits.")
        # All 64 bits count with x64 off too, or seeds 0 and 2**32 would share their resamples.
        return np.array(divmod(int(key) % 2**64, 2**32), np.uint32)
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            words = jax.random.key_data(key)
            return words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
        if key.dtype == np.uint32 and key.shape == (2,):
            return key
        if jnp.issubdtype(key.dtype, jnp.integer) and key.ndim == 0:
            high = key >> 31 >> 1 if key.dtype.itemsize > 4 else jnp.where(key < 0, -1, 0)
            return jnp.stack([jnp.asarray(word).astype(jnp.uint32) for word in (high, key)])
    shape = f" of shape {key.shape}" if hasattr(key, "shape") else ""
    raise ValueError(
        f"key must be one PRNG key or an integer seed, got a {type(key).__name__}{shape}. "
        "For several keys use jax.vmap."
    )
