"""Ranked lists of candidates, in the two forms that they come in: padded, and as flat rows.

Both have the same methods, so that a metric of lists is written once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree, UInt32

from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.core.slices import WHOLE, OneSegment, Segmentation, Slices, Slicing
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.heads import (
    ScoreKeys,
    best_grades,
    first_relevant_rank,
    leading_grades,
    retrieved,
)
from jaxmetrics._src.summaries.ranking import in_order, run_starts, sorted_in_slices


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
        """For each list."""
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
        rank, found = first_relevant_rank(self.present, self.grades > 0, self.keys)
        found &= (self.grades > 0).any(axis=1) & (rank <= k)
        return jnp.where(found, rank, 0).astype(self.grades.dtype)

    def _head(self, grades: Float[Array, "lists k"]) -> Head:
        return Head(
            grades, jnp.arange(1, grades.shape[1] + 1, dtype=grades.dtype)[None], OneSegment()
        )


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
        order, segments = sorted_in_slices(SortKeys(~self._grade_bits), self.slices)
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
        keys = jnp.concatenate([words, jnp.where(absent, ~np.uint32(0), self._grade_bits)], axis=1)
        order, segments = sorted_in_slices(SortKeys(keys), self.slices)
        found = jnp.where(retrieved(self.keys.words[:, 0], self.keys), self.grades, 0)
        ties = jnp.concatenate([words, absent.astype(words.dtype)], axis=1)
        return self._head(found, order, segments), in_order(ties, order)

    @property
    def _grade_bits(self) -> UInt32[Array, "rows 1"]:
        """They order as the grades do."""
        return jnp.abs(lax.stop_gradient(self.grades)).astype(jnp.float32).view(jnp.uint32)[:, None]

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
