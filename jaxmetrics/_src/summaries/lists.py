"""Ranked lists of candidates, such as the documents that are retrieved for a query.

A metric of lists reads only a `Head`: the grades of relevance of the first k candidates, by falling
score. Lists come in two forms, `PaddedLists` and `FlatLists`. Both have the same methods, so that a
metric is written once. The functions that come first find the head of a padded list without sorting
all of it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped, UInt32

from jaxmetrics._src.core.backends import by_platform
from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.core.slices import WHOLE, OneSegment, Segmentation, Slices, Slicing
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.inputs.readers import TOP_BIT, SortKeys, dtype_keys
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.ranking import in_order, run_starts, sorted_in_slices

# --------------------------------------------------------------------------------------------------
# What stands at the head of each row's list, once its candidates are ranked by their scores.
#
# Among equal scores the less relevant candidate comes first, so a tie never helps. A score of -inf
# marks a candidate that was not retrieved.
# --------------------------------------------------------------------------------------------------


_HIGHEST = np.uint32(2**32 - 1)
# XLA's own top-k for a GPU takes lists this long and a k this small. Otherwise XLA sorts.
_TOP_K_LEAST_CANDIDATES, _TOP_K_LARGEST = 1024, 16


@exportable
class FloatKeys(NamedTuple):
    """The `SortKeys` of float scores. Among those of integers, the key of -inf is a real score."""

    words: AnyArray


ScoreKeys: TypeAlias = SortKeys | FloatKeys


def retrieved(first_words: UInt32[AnyArray, "*shape"], keys: ScoreKeys) -> Bool[Array, "*shape"]:
    """Whether each score is above -inf, by the first word of its key.

    It is asked only of the candidates that lead, which spares a pass over whole lists.
    """
    if not isinstance(keys, FloatKeys):
        return jnp.ones(first_words.shape, bool)
    lowest = dtype_keys(np.array([-np.inf], f"float{32 * keys.words.shape[-1]}"))
    return jnp.greater(first_words, lowest.words[0, 0])


def leading_grades(
    present: Bool[Array, "rows candidates"],
    grades: Float[Array, "rows candidates"],
    keys: ScoreKeys,
    k: int,
) -> Float[Array, "rows k"]:
    """The relevance of the first `k` candidates in their order, or 0 for one not retrieved."""
    bits = _grade_bits(grades)
    words = [jnp.where(present, x, 0) for x in jnp.unstack(keys.words, axis=-1)]
    # It is never 0 or `_HIGHEST`, which stand for out and in while selecting.
    tie_break = jnp.where(present, _HIGHEST - 1 - bits, 1)
    columns = [*words, tie_break, jnp.where(present, grades, 0)]  # The sort keys, then the grades.
    if 2 * k <= grades.shape[1]:
        chosen = _select(columns[:-1], k)
        columns = [jnp.take_along_axis(x, chosen, axis=1) for x in columns]
    ascending = lax.sort(columns, num_keys=len(columns) - 1, is_stable=False)
    first_words, *_, leading = (x[:, ::-1][:, :k] for x in ascending)
    return jnp.where(retrieved(first_words, keys), leading, 0)


def _grade_bits(grades: Float[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Integers that order as the grades do, since no grade is negative."""
    return jnp.abs(lax.stop_gradient(grades)).astype(jnp.float32).view(jnp.uint32)


def best_grades(grades: Float[Array, "rows candidates"], k: int) -> Float[Array, "rows k"]:
    """The relevance of the first `k` candidates in the best possible order."""
    if grades.dtype == jnp.float64 and _fits_top_k(grades, k):  # Its own `top_k` would sort.
        words = jnp.unstack(dtype_keys(lax.stop_gradient(grades)).words, axis=-1)
        # Equal grades need no tie-break, but selecting needs a last word that is never 0.
        chosen = _select([*words, jnp.ones(grades.shape, jnp.uint32)], k)
        grades = jnp.take_along_axis(grades, chosen, axis=1)
    best, _ = lax.top_k(grades, k)
    return best


def _fits_top_k(lists: Shaped[Array, "rows candidates"], k: int) -> bool:
    return lists.shape[1] >= _TOP_K_LEAST_CANDIDATES and k <= _TOP_K_LARGEST


def _select(words: list[Array], k: int) -> Int[Array, "rows k"]:
    """The places of the `k` greatest keys, in any order."""
    return by_platform(
        words,
        cpu=functools.partial(_select_by_word, k=k, comparable=_as_floats),
        accelerator=functools.partial(_select_on_accelerator, k=k),
    )


def _select_on_accelerator(words: list[Array], k: int) -> Int[Array, "rows k"]:
    """A GPU's top-k takes float32 but misorders NaNs, so it cannot be given a word's own bits.

    Half a word is a whole number that float32 holds exactly.
    """
    if not _fits_top_k(words[0], k):
        return _select_by_word(words, k, comparable=lambda x: x)
    # Adding 1 keeps the last half from being 0, which stands for a candidate that is out.
    halves = [half for word in words for half in (word >> 16, (word & 0xFFFF) + 1)]
    return _select_by_word(halves, k, comparable=lambda x: x.astype(jnp.float32))


def _select_by_word(
    words: list[Array], k: int, comparable: Callable[[Array], Array]
) -> Int[Array, "rows k"]:
    """`_select` by one `top_k` for each word. `comparable` must keep words in order.

    After each word, the candidates above the k-th are `inside` for good, and those that equal it
    are still `tied` for the last places. Only those compete by the next word.
    """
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


# --------------------------------------------------------------------------------------------------
# The two forms of lists
# --------------------------------------------------------------------------------------------------


class Head(NamedTuple):
    """The candidates of some lists in their order. Past the cut-off, every grade is 0."""

    grades: Float[Array, "*lists candidates"]
    ranks: Float[Array, "*_lists candidates"]  # From 1.
    segments: Segmentation

    @property
    def hits(self) -> Float[Array, "*lists candidates"]:
        return (self.grades > 0).astype(self.grades.dtype)

    @property
    def hits_so_far(self) -> Float[Array, "*lists candidates"]:
        return self.segments.sums_before(self.hits) + self.hits

    def total(self, x: Float[Array, "*lists candidates"]) -> Float[Array, "..."]:
        """The sum over each list."""
        return self.segments.total(x)


class PaddedLists(NamedTuple):
    """A list in each row. Only the head of a list is sorted."""

    present: Bool[Array, "lists candidates"]
    grades: Float[Array, "lists candidates"]  # 0 where no candidate is present.
    keys: ScoreKeys

    @property
    def n_relevant(self) -> Float[Array, " lists"]:
        return (self.grades > 0).sum(axis=1).astype(self.grades.dtype)

    def leading(self, k: int) -> Head:
        return self._head(leading_grades(*self, min(k, self.grades.shape[1])))

    def best(self, k: int) -> Head:
        """The head of the best possible order."""
        return self._head(best_grades(self.grades, min(k, self.grades.shape[1])))

    def leading_with_ties_averaged(self, k: int) -> Head:
        def of_list(present: Array, grades: Array, keys: ScoreKeys) -> Array:
            return FlatLists(present, grades, keys, WHOLE).leading_with_ties_averaged(k).grades

        return self._head(jax.vmap(of_list)(*self)[:, :k])

    def first_hit(self, k: int) -> Float[Array, " lists"]:
        """The rank of the first relevant candidate, or 0 if none is among the first `k`."""
        rank, is_hit = first_relevant_rank(self.present, self.grades > 0, self.keys)
        is_hit &= (self.grades > 0).any(axis=1) & (rank <= k)
        return jnp.where(is_hit, rank, 0).astype(self.grades.dtype)

    def _head(self, grades: Float[Array, "lists k"]) -> Head:
        ranks = jnp.arange(1, grades.shape[1] + 1, dtype=grades.dtype)[None]
        return Head(grades, ranks, OneSegment())


class FlatLists(NamedTuple):
    """A candidate in each row, and a list for each slice. All the rows are sorted together."""

    present: Bool[Array, " rows"]
    grades: Float[Array, " rows"]
    keys: ScoreKeys
    slices: Slicing

    @property
    def n_relevant(self) -> Float[Array, "*lists"]:
        return self.slices.totals((self.grades > 0).astype(self.grades.dtype))

    def leading(self, k: int) -> Head:
        head, _ = self._by_score()
        return _cut_off(head, k)

    def best(self, k: int) -> Head:
        order, segments = sorted_in_slices(SortKeys(~self._grade_keys), self.slices)
        return _cut_off(self._head(self.grades, order, segments), k)

    def leading_with_ties_averaged(self, k: int) -> Head:
        """Each candidate has the mean grade of those that share its score."""
        head, words = self._by_score()
        starts = run_starts(words) | (head.ranks == 1)
        ties = Slices(jnp.cumsum(starts, dtype=jnp.int32) - 1, len(starts))
        means = ratio(ties.totals(head.grades), ties.totals(jnp.ones_like(head.grades)), 0)
        return _cut_off(head._replace(grades=ties.spread(means)), k)

    def first_hit(self, k: int) -> Float[Array, "*lists"]:
        head = self.leading(k)
        return head.total(jnp.where(head.hits_so_far == 1, head.hits * head.ranks, 0))

    def _by_score(self) -> tuple[Head, UInt32[Array, "rows words"]]:
        """All the candidates from the highest score down, and keys that are equal for a tie."""
        # Rows that are not present come last, and tie with none that is.
        absent = ~self.present[:, None]
        words = jnp.where(absent, ~np.uint32(0), ~self.keys.words)
        keys = jnp.concatenate([words, jnp.where(absent, ~np.uint32(0), self._grade_keys)], axis=1)
        order, segments = sorted_in_slices(SortKeys(keys), self.slices)
        grades = jnp.where(retrieved(self.keys.words[:, 0], self.keys), self.grades, 0)
        ties = jnp.concatenate([words, absent.astype(words.dtype)], axis=1)
        return self._head(grades, order, segments), in_order(ties, order)

    @property
    def _grade_keys(self) -> UInt32[Array, "rows 1"]:
        return _grade_bits(self.grades)[:, None]

    def _head(self, grades: Array, order: Array | None, segments: Segmentation) -> Head:
        starts, _ = segments.bounds(len(grades))
        ranks = jnp.arange(1, len(grades) + 1, dtype=jnp.int32) - segments.spread(starts)
        return Head(in_order(grades, order), ranks.astype(grades.dtype), segments)


Lists: TypeAlias = PaddedLists | FlatLists


def _cut_off(head: Head, k: int) -> Head:
    return head._replace(grades=jnp.where(head.ranks <= k, head.grades, 0))


@dataclass(frozen=True)
class UnitLists(Summary[Array, Array]):
    """`ListMeans` for flat rows, where each slice is one list. It is evaluated only on the data.

    `features` is given the slices and which rows count, before the inputs.
    """

    features: Callable[..., Array]

    def prepare(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Array:
        return self.features(slices, weights > 0, *inputs)

    def finish(self, prepared: Array, weights: Array) -> Array:
        return prepared
