"""Random bits addressed by a counter, so that a draw does not depend on how many are made.

A cipher turns a key and a pair of counters into two random words. Replicate b gets its key from the
caller's key and b, and its i-th draw comes from that key and i. So any draw of any replicate can be
made alone, and more padding, more replicates or more devices change none of the others.
"""

import functools
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Int, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.programs import run
from jaxmetrics._src.core.types import AnyArray, Key

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
# `jax.random.split` and `fold_in` count from 0 in this word, so their keys are never ours.
_REPLICATES, _FITS = np.uint32(0xB0075742), np.uint32(0xB0075743)


def threefry(
    key: UInt32[Array, "2 *keys"], first: ArrayLike, second: ArrayLike
) -> tuple[Array, Array]:
    """Two random words for each pair of counters: Threefry-2x32-20 (Salmon et al., 2011).

    It is the cipher behind `jax.random`, which on a CPU runs the rounds as a loop over memory.
    Unrolled, they fuse with the code that uses the bits.
    """
    return _cipher(key, jnp.uint32(first), jnp.uint32(second))


@jax.jit  # Traced once for each shape, not once for each use.
def _cipher(key: Array, x: Array, y: Array) -> tuple[Array, Array]:
    shape = np.broadcast_shapes(key.shape[1:], x.shape, y.shape)
    x, y, low, high = (jnp.broadcast_to(word, shape) for word in (x, y, *key))
    schedule = (low, high, low ^ high ^ _PARITY)
    x, y = lax.add(x, schedule[0]), lax.add(y, schedule[1])
    for step in range(1, 6):
        for distance in _ROTATIONS[(step - 1) % 2]:
            x = lax.add(x, y)
            left = lax.shift_left(y, np.uint32(distance))
            right = lax.shift_right_logical(y, np.uint32(32 - distance))
            y = lax.bitwise_xor(lax.bitwise_or(left, right), x)
        x = lax.add(x, schedule[step % 3])
        y = lax.add(y, lax.add(schedule[(step + 1) % 3], np.uint32(step)))
    return x, y


def derived_key(key: UInt32[Array, " 2"], first: ArrayLike, second: ArrayLike) -> Array:
    """A key for each pair of counters, along the last axis.

    It is written out, since LLVM in JAX 0.10 never finishes compiling a loop that is fused with a
    cipher of constant inputs.
    """
    return materialised(jnp.stack(threefry(key, first, second), axis=-1))


def replicate_keys(key: UInt32[Array, " 2"], numbers: Int[Array, "*n"]) -> UInt32[Array, "*n 2"]:
    return derived_key(key, _REPLICATES, numbers)


def fit_keys(key: UInt32[Array, " 2"], numbers: Int[Array, "*n"]) -> UInt32[Array, "*n 2"]:
    """For the caller to use in each replicate. They are independent of its draws."""
    return derived_key(key, _FITS, numbers)


def below(words: tuple[Array, Array], span: Int[Array, "*spans"]) -> Int[Array, "*n"]:
    """A uniform integer in `range(span)`: the top word of 64 random bits times the span.

    With 32 bits, some of ten million rows would be 0.2% likelier than others.
    """
    high, low = words
    span = span.astype(jnp.uint32)
    middle = high * span
    carry = middle + _high_word(low, span) < middle
    return (_high_word(high, span) + carry.astype(jnp.uint32)).astype(jnp.int32)


def _high_word(a: Array, b: Array) -> Array:
    """Of the 64-bit product. `lax.mulhi` does not compile on a mesh in JAX 0.10."""
    (a_high, a_low), (b_high, b_low) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


# --------------------------------------------------------------------------------------------------
# The caller's key
# --------------------------------------------------------------------------------------------------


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
