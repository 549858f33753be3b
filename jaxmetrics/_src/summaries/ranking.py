"""Rows sorted once, so that ranks under any weights are prefix sums."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real, Shaped, UInt32

from jaxmetrics._src.core.indexing import invert, sums_before, take, take_weights
from jaxmetrics._src.inputs.keys import TOP_BIT, SortKeys


def sort_order(words: UInt32[Array, "rows words"]) -> Int[Array, " rows"]:
    """The stable ascending order of keys."""
    order = jnp.arange(len(words), dtype=jnp.int32)
    # A pass for each word, because only sorts of one key and one value are fast on any backend.
    for word in reversed(range(words.shape[1])):
        _, order = lax.sort_key_val(take(words[:, word], order), order)
    return order


def sort_with_labels(
    keys: SortKeys, labels: Int[Array, " rows"], counted: Bool[Array, " rows"]
) -> tuple[SortKeys, Int[Array, " rows"], Bool[Array, " rows"]]:
    """Sort one-word keys with their 0/1 labels and their mask, by sorts that carry no values.

    Those are several times faster. A label takes the place of its key's top bit, so the keys with
    and without that bit are sorted apart, each among fillers that end up where the others belong.
    Among equal keys, label 0 comes first.
    """
    words = keys.words[:, 0]
    packed = (words << 1) | labels.astype(words.dtype)
    lower, upper = counted & (words < TOP_BIT), counted & (words >= TOP_BIT)
    positions = jnp.arange(len(words), dtype=jnp.int32)
    is_lower = positions < lower.sum(dtype=jnp.int32)
    is_upper = positions >= len(words) - upper.sum(dtype=jnp.int32)
    packed = jnp.where(
        is_upper,
        _sorted_if_any(upper, packed, np.uint32(0)),
        _sorted_if_any(lower, packed, ~np.uint32(0)),
    )
    words = jnp.where(is_upper, (packed >> 1) | TOP_BIT, packed >> 1)
    labels = (packed & 1).astype(labels.dtype)
    return SortKeys(words[:, None], presorted=True), labels, is_lower | is_upper


def _sorted_if_any(members: Bool[Array, " rows"], words: Array, filler: np.uint32) -> Array:
    """Scores of one sign need only one of the sorts. A stable one is the quicker on a CPU."""
    return lax.cond(members.any(), lax.sort, lambda x: x, jnp.where(members, words, filler))


def run_starts(words: Shaped[Array, "rows words"]) -> Bool[Array, " rows"]:
    """Whether each row differs from the one before."""
    return jnp.concatenate([jnp.ones(1, bool), jnp.any(words[1:] != words[:-1], axis=1)])


def run_bounds(starts: Bool[Array, " rows"]) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
    """The first and last position of each row's run."""
    positions = jnp.arange(len(starts), dtype=jnp.int32)
    # Read backwards, the ends are starts too, so one scan finds both.
    both = jnp.stack([starts, jnp.roll(starts, -1)[::-1]])
    first, from_the_end = lax.cummax(jnp.where(both, positions[None], 0), axis=1)
    return first, len(starts) - 1 - from_the_end[::-1]


class Ranking(NamedTuple):
    """Rows in ascending order of a score. Methods take and give arrays in that order."""

    order: Int[Array, " rows"] | None  # None if the rows came sorted.
    first: Int[Array, " rows"]  # Where each row's run of ties begins,
    last: Int[Array, " rows"]  # and where it ends.

    @classmethod
    def of(cls, keys: SortKeys) -> "Ranking":
        order = None if keys.presorted else sort_order(keys.words)
        words = keys.words if order is None else take(keys.words, order)
        return cls(order, *run_bounds(run_starts(words)))

    def arrange(self, x: Shaped[Array, " rows"]) -> Shaped[Array, " rows"]:
        """Bring `x` from the rows' own order into this one."""
        return x if self.order is None else take(x, self.order)

    def arrange_weights(self, weights: Float[Array, " rows"]) -> Float[Array, " rows"]:
        return weights if self.order is None else take_weights(weights, self.order)

    def answering_by_row(self) -> "Ranking":
        """The ranking whose methods still take sorted weights, but answer in the rows' order."""
        if self.order is None:
            return self
        places = invert(self.order)
        return Ranking(self.order, take(self.first, places), take(self.last, places))

    def midranks(self, weights: Real[Array, " rows"]) -> Float[Array, " rows"]:
        """The weight below each row, plus half the weight that ties with it, its own included."""
        before = sums_before(weights)
        return (take_weights(before, self.first) + take_weights(before + weights, self.last)) / 2

    def balance(self, weights: Float[Array, " rows"]) -> Float[Array, " rows"]:
        """The weight below each row less that above it: twice its midrank about their mean.

        The weight of its own run plays no part, so however large that is, nothing cancels.
        """
        below, above = sums_before(weights), sums_before(weights, reverse=True)
        return take_weights(below, self.first) - take_weights(above, self.last)

    def at_or_above(self, weights: Float[Array, " rows"]) -> Float[Array, " rows"]:
        return take_weights(sums_before(weights, reverse=True) + weights, self.first)
