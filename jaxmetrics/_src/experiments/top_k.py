"""The running mean of the k highest values, carried from round to round at linear cost."""

from typing import TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

Gains: TypeAlias = Float[Array, "rounds batch"]  # Minus infinity where there is no value.
Counts: TypeAlias = Int[Array, " rounds"]
PerRound: TypeAlias = Float[Array, " rounds"]

# Insertion compiles code for each of the k, and takes a round's values one after another.
INSERTION_MAX_K = 32
INSERTION_MAX_BATCH = 1024


def running_top_k_mean(gains: Gains, acquired: Counts, k: int) -> PerRound:
    """`acquired` is how many values exist up to and including each round."""
    k = min(k, gains.size)
    counts = jnp.clip(acquired, 1, k)
    small = k <= INSERTION_MAX_K and gains.shape[1] <= INSERTION_MAX_BATCH
    totals, highest = (_by_insertion if small else _by_selection)(gains, counts, k)
    means = totals / counts.astype(totals.dtype)
    # Rounding must not lift the mean of equal values above the highest of them.
    excess = jnp.where(jnp.isfinite(means) & (means > highest), means - highest, 0)
    return means - lax.stop_gradient(excess)


def _by_selection(gains: Gains, counts: Counts, k: int) -> tuple[PerRound, PerRound]:
    """After each round, the sum of the `counts` highest values so far, and the very highest."""

    def step(best: Array, this_round: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        new, count = this_round
        best = lax.top_k(jnp.concatenate([best, new]), k)[0]
        return best, (best.sum(where=jnp.arange(k) < count), best[0])

    return lax.scan(step, _nothing(gains, (k,)), (gains, counts))[1]


def _by_insertion(gains: Gains, counts: Counts, k: int) -> tuple[PerRound, PerRound]:
    """The same with k scalars, which under `vmap` vectorise across runs as `top_k` does not."""

    def insert(best: list[Array], gain: Array) -> tuple[list[Array], None]:
        aboves = [jnp.full_like(gain, jnp.inf), *best[:-1]]
        return [
            jnp.where(gain <= held, held, jnp.where(gain <= above, gain, above))
            for above, held in zip(aboves, best, strict=True)
        ], None

    def step(best: list[Array], this_round: tuple[Array, Array]) -> tuple[list[Array], tuple]:
        new, count = this_round
        best = lax.scan(insert, best, new, unroll=2)[0]
        total = sum(jnp.where(rank < count, held, 0) for rank, held in enumerate(best))
        return best, (total, best[0])

    return lax.scan(step, [_nothing(gains, ())] * k, (gains, counts))[1]


def _nothing(gains: Gains, shape: tuple[int, ...]) -> Array:
    # Made from the data, so that inside shard_map it varies over the same axes.
    return jnp.full_like(gains, -jnp.inf, shape=shape)
