"""What stands at the head of each row's list, once its candidates are ranked by their scores.

Among equal scores the less relevant candidate comes first, so a tie never helps.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxmetrics._src.core.backends import by_platform
from jaxmetrics._src.inputs.keys import TOP_BIT, SortKeys

_HIGHEST = np.uint32(2**32 - 1)


def leading_grades(
    present: Bool[Array, "rows candidates"],
    grades: Float[Array, "rows candidates"],
    keys: SortKeys,
    k: int,
) -> Float[Array, "rows k"]:
    """The relevance of the first `k` candidates, in their order."""
    # The tie-break is never 0 or `_HIGHEST`, which stand for out and in while selecting.
    bits = jnp.abs(lax.stop_gradient(grades)).astype(jnp.float32).view(jnp.uint32)
    words = [jnp.where(present, x, 0) for x in jnp.unstack(keys.words, axis=-1)]
    columns = [*words, jnp.where(present, _HIGHEST - 1 - bits, 1), jnp.where(present, grades, 0)]
    if 2 * k <= grades.shape[1]:
        chosen = _select(columns[:-1], k)
        columns = [jnp.take_along_axis(x, chosen, axis=1) for x in columns]
    return lax.sort(columns, num_keys=len(columns) - 1, is_stable=False)[-1][:, ::-1][:, :k]


def _select(words: list[Array], k: int) -> Int[Array, "rows k"]:
    """The `k` greatest keys in any order. A later word settles only a tie for the last place."""
    inside, tied = jnp.zeros(words[0].shape, bool), jnp.ones(words[0].shape, bool)
    for word in words:
        contest = jnp.where(inside, _HIGHEST, jnp.where(tied, word, 0))
        chosen = by_platform(
            contest,
            cpu=lambda x: lax.top_k(_as_floats(x), k)[1],
            accelerator=lambda x: lax.top_k(x, k)[1],
        )
        # Slicing what `top_k` returns would make the compiler sort after all.
        last = jnp.take_along_axis(contest, chosen, axis=1).min(axis=1, keepdims=True)
        inside, tied = inside | (tied & (word > last)), tied & (word == last)
    return chosen


def _as_floats(words: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    """On a CPU only float32 has a `top_k` that does not sort. It orders NaNs by their bits too."""
    return jnp.where(words >= TOP_BIT, words ^ TOP_BIT, ~words).view(jnp.float32)


def first_relevant_rank(
    present: Bool[Array, "rows candidates"],
    relevant: Bool[Array, "rows candidates"],
    keys: SortKeys,
) -> Int[Array, " rows"]:
    """From 1. It counts the others that reach the best relevant score, which takes no sort."""
    above, level = jnp.zeros_like(present), present
    for word in jnp.unstack(keys.words, axis=-1):
        best = jnp.where(level & relevant, word, 0).max(axis=1, keepdims=True)
        above, level = above | (level & (word > best)), level & (word == best)
    return 1 + ((above | level) & ~relevant).sum(axis=1, dtype=jnp.int32)
