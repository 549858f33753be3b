"""One kind of PRNG key for whatever the caller passes."""

import functools
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from jaxmetrics._src.core.programs import run
from jaxmetrics._src.core.types import AnyArray, Key
from jaxmetrics._src.sampling.bits import derived_key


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
            return words if len(words) == 2 else run(_hashed, None, words)
        if key.dtype == np.uint32 and key.shape in ((2,), (4,)):  # Legacy: Threefry's, or rbg's.
            return key if len(key) == 2 else run(_hashed, None, key)
        if jnp.issubdtype(key.dtype, jnp.integer) and key.ndim == 0:
            return run(_of_seed, None, key) if isinstance(key, jax.Array) else key_words(int(key))
    shape = f" of shape {key.shape}" if hasattr(key, "shape") else ""
    raise ValueError(
        f"key must be one PRNG key or an integer seed, got a {type(key).__name__}{shape}. "
        "For several keys use jax.vmap."
    )


def _of_seed(_: None, seed: Array) -> UInt32[Array, " 2"]:
    high = seed >> 31 >> 1 if seed.dtype.itemsize > 4 else jnp.where(seed < 0, -1, 0)
    return jnp.stack([word.astype(jnp.uint32) for word in (high, seed)])


def _hashed(_: None, words: UInt32[Array, " words"]) -> UInt32[Array, " 2"]:
    """Other generators' keys are hashed, since under `vmap` some draw from the first key only."""
    first, *rest = jnp.pad(words, (0, len(words) % 2)).reshape(-1, 2)
    return functools.reduce(lambda key, pair: derived_key(key, *pair), rest, first)
