"""What stands at the head of each row's list, once its candidates are ranked by their scores.

Among equal scores the less relevant candidate comes first, so a tie never helps. A score of -inf
marks a candidate that was not retrieved.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxmetrics._src.core.backends import by_platform
from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.inputs.readers import TOP_BIT, SortKeys, own_bits

_HIGHEST = np.uint32(2**32 - 1)
# XLA's top-k kernel for a GPU takes lists this long and a k this small. Otherwise XLA sorts.
_KERNEL_LEAST_CANDIDATES, _KERNEL_MOST_K = 1024, 16


@exportable
class FloatKeys(NamedTuple):
    """The `SortKeys` of float scores. Among those of integers, the key of -inf is a real score."""

    words: AnyArray


ScoreKeys: TypeAlias = SortKeys | FloatKeys


def retrieved(first_words: UInt32[AnyArray, "*shape"], keys: ScoreKeys) -> Bool[Array, "*shape"]:
    """Asked only of the candidates that lead, which spares a pass over whole lists."""
    if not isinstance(keys, FloatKeys):
        return jnp.ones(first_words.shape, bool)
    lowest = own_bits(np.array([-np.inf], f"float{32 * keys.words.shape[-1]}"))
    return jnp.greater(first_words, lowest.words[0, 0])


def leading_grades(
    present: Bool[Array, "rows candidates"],
    grades: Float[Array, "rows candidates"],
    keys: ScoreKeys,
    k: int,
) -> Float[Array, "rows k"]:
    """The relevance of the first `k` candidates in their order, or 0 for one not retrieved."""
    # The tie-break is never 0 or `_HIGHEST`, which stand for out and in while selecting.
    bits = jnp.abs(lax.stop_gradient(grades)).astype(jnp.float32).view(jnp.uint32)
    words = [jnp.where(present, x, 0) for x in jnp.unstack(keys.words, axis=-1)]
    columns = [*words, jnp.where(present, _HIGHEST - 1 - bits, 1), jnp.where(present, grades, 0)]
    if 2 * k <= grades.shape[1]:
        chosen = _select(columns[:-1], k)
        columns = [jnp.take_along_axis(x, chosen, axis=1) for x in columns]
    ascending = lax.sort(columns, num_keys=len(columns) - 1, is_stable=False)
    first_words, *_, leading = (x[:, ::-1][:, :k] for x in ascending)
    return jnp.where(retrieved(first_words, keys), leading, 0)


def best_grades(grades: Float[Array, "rows candidates"], k: int) -> Float[Array, "rows k"]:
    """The relevance of the first `k` candidates in the best possible order."""
    if grades.dtype == jnp.float64 and _fits_kernel(grades, k):  # Its own `top_k` would sort.
        words = jnp.unstack(own_bits(lax.stop_gradient(grades)).words, axis=-1)
        # Equal grades need no tie-break, but selecting needs a last word that is never 0.
        chosen = _select([*words, jnp.ones(grades.shape, jnp.uint32)], k)
        grades = jnp.take_along_axis(grades, chosen, axis=1)
    best, _ = lax.top_k(grades, k)
    return best


def _fits_kernel(lists: Shaped[Array, "rows candidates"], k: int) -> bool:
    return lists.shape[1] >= _KERNEL_LEAST_CANDIDATES and k <= _KERNEL_MOST_K


def _select(words: list[Array], k: int) -> Int[Array, "rows k"]:
    """The places of the `k` greatest keys, in any order."""
    return by_platform(
        words,
        cpu=functools.partial(_select_by_word, k=k, comparable=_as_floats),
        accelerator=functools.partial(_select_on_accelerator, k=k),
    )


def _select_on_accelerator(words: list[Array], k: int) -> Int[Array, "rows k"]:
    """A GPU's kernel takes float32 but misorders NaNs, so it cannot be given a word's own bits.

    Half a word is a whole number that float32 holds exactly.
    """
    if not _fits_kernel(words[0], k):
        return _select_by_word(words, k, comparable=lambda x: x)
    # Adding 1 keeps the last half from being 0, which stands for a candidate that is out.
    halves = [half for word in words for half in (word >> 16, (word & 0xFFFF) + 1)]
    return _select_by_word(halves, k, comparable=lambda x: x.astype(jnp.float32))


def _select_by_word(
    words: list[Array], k: int, comparable: Callable[[Array], Array]
) -> Int[Array, "rows k"]:
    """A later word settles only a tie for the last place. `comparable` must keep words in order."""
    inside, tied = jnp.zeros(words[0].shape, bool), jnp.ones(words[0].shape, bool)
    for word in words:
        contest = jnp.where(inside, _HIGHEST, jnp.where(tied, word, 0))
        _, chosen = lax.top_k(comparable(contest), k)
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
    keys: ScoreKeys,
) -> tuple[Int[Array, " rows"], Bool[Array, " rows"]]:
    """The rank of the best relevant candidate, from 1, and whether it was retrieved.

    It counts the others that reach its score, which takes no sort.
    """
    above, level, best_key = jnp.zeros_like(present), present, []
    for word in jnp.unstack(keys.words, axis=-1):
        best = jnp.where(level & relevant, word, 0).max(axis=1, keepdims=True)
        above, level = above | (level & (word > best)), level & (word == best)
        best_key.append(best[:, 0])
    rank = 1 + ((above | level) & ~relevant).sum(axis=1, dtype=jnp.int32)
    return rank, retrieved(best_key[0], keys)
